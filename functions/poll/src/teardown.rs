//! Drops a pipeline's slots for `lakegate destroy`, which may be unable to reach Postgres itself.

use lakegate_core::{Error, Result};
use lakegate_postgres::replication;
use lakegate_runtime::{Invocation, records};
use lakegate_state::capture::CaptureState;

use crate::{DEADLINE_MARGIN, PollOutcome, open_session};

/// Returns `Idle` once the pipeline `name` has no slot, and otherwise the fault.
pub async fn drop_slot_for_teardown(invocation: &Invocation<'_>, name: &str) -> Result<PollOutcome> {
    let result = stop_and_drop_slot(invocation, name).await;
    lakegate_postgres::close_dropped_sessions().await;
    Ok(result.map_or_else(PollOutcome::Fault, |()| PollOutcome::Idle))
}

async fn stop_and_drop_slot(invocation: &Invocation<'_>, name: &str) -> Result<()> {
    let aws = invocation.aws;
    let state = records::load_state(aws, name).await?;
    if state.teardown.is_none() {
        return Err(Error::invalid(format!("`lakegate destroy` has not stopped `{name}`")));
    }
    let Some(capture) = state.capture.as_ref().filter(|capture| capture.may_have_slot()) else { return Ok(()) };
    let update_capture = async |change: fn(&mut CaptureState)| {
        records::update_state(aws, name, |state| Ok(state.capture.as_mut().map(change))).await.map(drop)
    };
    // Connecting comes first, so that an unreachable server leaves the capture intact.
    let session = open_session(invocation, &capture.connection, DEADLINE_MARGIN).await?;
    update_capture(CaptureState::stop_for_teardown).await?;
    replication::drop_abandoned_slots(&session, &aws.format_slot_prefix(state.get_slot_owner(name))).await?;
    session.close().await;
    update_capture(CaptureState::record_dropped_slot).await
}
