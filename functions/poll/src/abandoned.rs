//! Drops the slot of a pipeline that no longer has a `changes` trigger. `settle` asks for it, and cannot reach Postgres.

use lakegate_config::{deployment::Deployment, file::PostgresConnection};
use lakegate_core::Result;
use lakegate_postgres::replication;
use lakegate_runtime::{Invocation, abandoned, records};

use crate::{DEADLINE_MARGIN, PollOutcome, open_session};

/// A failure is stored for the alert of `settle`, which also repeats the request.
pub async fn drop_abandoned_slot(
    invocation: &Invocation<'_>,
    deployment: &Deployment,
    name: &str,
) -> Result<PollOutcome> {
    let aws = invocation.aws;
    let state = records::load_state(aws, name).await?;
    // During a deploy, `settle` can have another version of the file, so both functions must agree.
    let is_abandoned = state.abandoned_capture.is_some() && !deployment.captures_changes(name);
    let Some(capture) = state.capture.as_ref().filter(|capture| is_abandoned && capture.may_have_slot()) else {
        return Ok(PollOutcome::Idle);
    };
    let result = drop_slots(invocation, &capture.connection, state.get_slot_owner(name)).await;
    lakegate_postgres::close_dropped_sessions().await;
    if let Err(error) = result {
        tracing::warn!(pipeline = name, kind = error.kind.name(), cause = %error, "cannot drop the slot");
        records::update_state(aws, name, |state| {
            state.abandoned_capture.iter_mut().for_each(|progress| progress.error = Some(error.clone()));
            Ok(())
        })
        .await?;
        return Ok(PollOutcome::Fault(error));
    }
    tracing::info!(pipeline = name, "dropped the slot");
    abandoned::record_dropped_slot(aws, deployment, name).await.map(|()| PollOutcome::Idle)
}

async fn drop_slots(invocation: &Invocation<'_>, connection: &PostgresConnection, name: &str) -> Result<()> {
    let session = open_session(invocation, connection, DEADLINE_MARGIN).await?;
    replication::drop_abandoned_slots(&session, &invocation.aws.format_slot_prefix(name)).await?;
    session.close().await;
    Ok(())
}
