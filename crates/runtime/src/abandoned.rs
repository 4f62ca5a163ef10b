//! Finds and describes the slots of pipelines that no longer have a `changes` trigger.

use futures::StreamExt;
use lakegate_aws::Aws;
use lakegate_config::deployment::Deployment;
use lakegate_core::{Error, Result};
use lakegate_state::{capture::CaptureState, keys, pipeline::PipelineState};

use crate::{records, renaming};

/// The pipelines that have a state and are not in `deployment`, under that name or a new one.
pub async fn list_removed_pipelines(aws: &Aws, deployment: &Deployment) -> Result<Vec<String>> {
    let mut names = aws.objects().list_directories(&aws.store.format_url(keys::PIPELINES), None, usize::MAX).await?;
    names.retain(|name| !deployment.has_current_or_former_name(name));
    let reads =
        futures::stream::iter(names).map(async |name| (!renaming::is_former_name(aws, &name).await).then_some(name));
    Ok(reads.buffered(16).collect::<Vec<_>>().await.into_iter().flatten().collect())
}

/// Whether the role of `poll` can read the secret of the slot's connection.
pub fn can_connect(deployment: &Deployment, capture: &CaptureState) -> bool {
    deployment.list_postgres_connections().any(|(_, connection)| connection.secret == capture.connection.secret)
}

/// Why the pipeline `name` may still have an abandoned slot, with the SQL that drops it as the fix.
pub fn describe_slot(aws: &Aws, deployment: &Deployment, name: &str, state: &PipelineState) -> Option<Error> {
    let capture =
        state.capture.as_ref().filter(|capture| capture.may_have_slot() && !deployment.captures_changes(name))?;
    let cause = match state.abandoned_capture.as_ref().and_then(|progress| progress.error.as_ref()) {
        _ if !can_connect(deployment, capture) => {
            format!("Lakegate cannot drop it, because no connection has the secret `{}`", capture.connection.secret)
        }
        Some(error) => format!("Lakegate could not drop it: {}", error.message),
        None => "Lakegate tries to drop it every five minutes".into(),
    };
    let message = format!(
        "`{name}` no longer has a `changes` trigger, and its replication slot retains WAL, which can fill the disk of Postgres. {cause}"
    );
    Some(Error::invalid(message).with_fix(format_drop_instructions(aws, deployment, name, state)))
}

/// How to drop the slots of the pipeline `name` by hand.
pub fn format_drop_instructions(aws: &Aws, deployment: &Deployment, name: &str, state: &PipelineState) -> String {
    let accept = deployment.format_command(format!("accept {name} --slot-dropped"));
    format!("run `{}` on the source, and then `{accept}`", format_drop_statement(aws, name, state))
}

/// The SQL that drops the slots of the pipeline `name`.
pub fn format_drop_statement(aws: &Aws, name: &str, state: &PipelineState) -> String {
    let prefix = aws.format_slot_prefix(state.get_slot_owner(name));
    format!(
        "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE starts_with(slot_name, '{prefix}')"
    )
}

/// Records that the abandoned slot of the pipeline `name` is gone. Fails if it has none.
pub async fn record_dropped_slot(aws: &Aws, deployment: &Deployment, name: &str) -> Result<()> {
    records::update_state(aws, name, |state| {
        let is_abandoned = state.teardown.is_some() || !deployment.captures_changes(name);
        let capture = state.capture.as_mut().filter(|_| is_abandoned).ok_or_else(|| {
            Error::invalid(format!("`{name}` has no abandoned replication slot"))
                .with_fix("`lakegate status` names the pipelines that have one")
        })?;
        capture.record_dropped_slot();
        Ok(())
    })
    .await
}
