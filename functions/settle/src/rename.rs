//! Carries out `renamed_from`, and reports a rename that cannot be made.

use lakegate_config::deployment::{Deployment, Pipeline};
use lakegate_core::{Error, Result, duration::DurationSeconds};
use lakegate_runtime::{Invocation, outbox, records, renaming};
use lakegate_state::{pipeline::PipelineState, rename::PendingRename};

/// Longer than a deploy takes to delete the state machine of the former name.
const DEPLOY_TIMEOUT: DurationSeconds = DurationSeconds::from_minutes(30);

/// Takes the rename of `from` to `pipeline`, whose state is `state`, as far as it can go. Returns whether it is complete.
pub async fn continue_rename(
    invocation: &Invocation<'_>,
    deployment: &Deployment,
    pipeline: &Pipeline,
    state: &PipelineState,
    from: &str,
) -> Result<bool> {
    match try_rename(invocation, deployment, pipeline, state, from).await {
        Err(error) if !error.kind.is_transient() => {
            records::update_state(invocation.aws, pipeline.name(), |state| {
                state.record_fault(&pipeline.metadata, Some(&error), invocation.now());
                Ok(())
            })
            .await?;
            outbox::flush_outbox(invocation, pipeline.name(), &deployment.connections, |_| true).await.map(|()| false)
        }
        result => result,
    }
}

async fn try_rename(
    invocation: &Invocation<'_>,
    deployment: &Deployment,
    pipeline: &Pipeline,
    state: &PipelineState,
    from: &str,
) -> Result<bool> {
    let (aws, name, now) = (invocation.aws, pipeline.name(), invocation.now());
    let (source, _) = renaming::resolve_source(aws, deployment, from, name, state).await?;
    let pending = records::update_state(aws, name, |state| {
        // A concurrent invocation may have completed it.
        let since = state.pending_rename.as_ref().map_or(now, |pending| pending.since);
        state.pending_rename =
            (!state.former_names.contains(&source)).then(|| PendingRename { from: source.clone(), since });
        Ok(state.pending_rename.clone())
    });
    let Some(pending) = pending.await? else { return Ok(true) };
    if renaming::move_pipeline(aws, &source, name).await? {
        tracing::info!(pipeline = name, from = source, "renamed");
        return Ok(true);
    }
    if DurationSeconds::between(pending.since, now) < DEPLOY_TIMEOUT {
        return Ok(false);
    }
    Err(Error::invalid(format!("`{name}` cannot take over from `{source}`, which still has a state machine"))
        .with_fix("complete the deploy, which deletes that state machine"))
}
