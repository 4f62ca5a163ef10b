//! Stores a run's transitions, and applies the effects that need only the work bucket and Step Functions.

use lakegate_core::{Error, Result};
use lakegate_state::{
    keys,
    run::{Run, RunId, RunSummary},
    transition::{Effect, RunEvent},
};

use crate::{Invocation, journal, records};

/// Applies `event` to the stored run with one conditional write. The caller must apply the returned effects.
pub async fn store_event(invocation: &Invocation<'_>, id: &RunId, event: RunEvent<'_>) -> Result<(Run, Vec<Effect>)> {
    records::update_run(invocation.aws, id, |run| {
        run.apply_event(event, invocation.now()).map(|effects| (run.clone(), effects))
    })
    .await
}

/// Stores `event`, applies its effects, and returns the run.
pub async fn dispatch_event(invocation: &Invocation<'_>, id: &RunId, event: RunEvent<'_>) -> Result<Run> {
    if let RunEvent::RetryDue { attempt } | RunEvent::RetryRequested { attempt, .. } = event {
        records::mark_open(invocation.aws, id, attempt + 1).await?;
    }
    let (run, effects) = store_event(invocation, id, event).await?;
    for effect in &effects {
        apply_effect(invocation, &run, effect).await?;
    }
    Ok(run)
}

/// Applies one effect of a transition of `run`.
pub async fn apply_effect(invocation: &Invocation<'_>, run: &Run, effect: &Effect) -> Result<()> {
    let (aws, attempt) = (invocation.aws, run.attempt);
    let dispatch = async |event| Box::pin(dispatch_event(invocation, &run.id, event)).await.map(drop);
    match effect {
        Effect::StartExecution => aws.executions.start_execution(run).await,
        Effect::CommitCheckpoint => {
            records::update_state(aws, &run.id.pipeline, |state| {
                state.release_claim(run);
                Ok(())
            })
            .await
        }
        Effect::AppendJournal => journal::append_summary(aws, &RunSummary::from_run(run, run.get_completion()?)).await,
        Effect::MarkSettled => dispatch(RunEvent::CompletionSettled { attempt }).await,
        Effect::Retry => dispatch(RunEvent::RetryDue { attempt }).await,
        Effect::CloseAttempt => {
            aws.objects().delete_object(&aws.store.format_url(&keys::format_open_key(&run.id, attempt))).await
        }
        Effect::RemoveIncompleteFiles => Err(Error::internal(format!("only `skip` and `resync` can apply {effect:?}"))),
        Effect::AnnounceSkip => Err(Error::internal(format!("only `skip` and `settle` can apply {effect:?}"))),
        Effect::CancelOperations | Effect::Announce | Effect::StartFollowers => {
            Err(Error::internal(format!("only `settle` can apply {effect:?}")))
        }
    }
}
