//! Decides how an attempt ended, and does what follows from that.

use lakegate_aws::ExecutionState;
use lakegate_config::{
    deployment::{Deployment, Pipeline},
    file::Trigger,
};
use lakegate_core::Result;
use lakegate_runtime::{
    Invocation,
    effects::{apply_effect, store_event},
    outbox, queue, records,
};
use lakegate_state::{
    keys,
    run::{NextAction, Run, RunCompletion},
    transition::{Effect, RunEvent},
};

use crate::{announce, cancel, followers::start_followers};

/// Settles the run of the execution `arn`. `ended_redrive` is the event's redrive count, if its status is terminal.
pub async fn handle_status_event(
    invocation: &Invocation<'_>,
    deployment: &Deployment,
    arn: &str,
    ended_redrive: Option<u32>,
) -> Result<()> {
    let aws = invocation.aws;
    let Some((name, execution)) = aws.executions.parse_arn(arn) else { return Ok(()) };
    let Some(pipeline) = deployment.pipelines.get(name) else { return Ok(()) };
    // The event may be late, duplicated or outdated by a Redrive. On an error, Lambda delivers it again.
    let status = aws.executions.get_consistent_status(name, execution, ended_redrive).await?;
    let ExecutionState::Ended(ended) = status else { return Ok(()) };
    let id = records::resolve_execution_run_id(aws, name, &ended.execution).await?;
    let run = match aws.store.get_record::<Run>(&keys::format_run_key(&id)).await? {
        Some(run) => run,
        None if ended.execution.parse_run_id(name).is_some() => return Ok(()),
        // Started from the console, it failed before any task could record it.
        None => {
            let (metadata, started) = (&pipeline.metadata, ended.execution.started);
            let plain = Run::new(
                id.clone(),
                "console".into(),
                metadata.calendar.find_period_at(started)?,
                metadata.params.clone(),
                started,
            );
            // With invalid input the period and the params are unknown, so the run must never be resumed.
            let run = ended.execution.build_console_run(id.clone(), metadata).unwrap_or_else(|error| Run {
                owner: execution.into(),
                completion: Some(RunCompletion::new(Some(error), NextAction::Abandoned, invocation.now())),
                ..plain
            });
            records::mark_open(aws, &id, 1).await?;
            aws.store.create_record(&keys::format_run_key(&id), run).await?
        }
    };
    let status = (run.owner == execution).then_some(ExecutionState::Ended(ended));
    let result = async {
        settle_run(invocation, deployment, pipeline, run, status).await?;
        if !pipeline.metadata.has_batches {
            queue::start_queued_runs(invocation, pipeline, &records::load_state(aws, name).await?).await?;
        }
        Ok(())
    }
    .await;
    outbox::flush_outbox(invocation, name, &deployment.connections, |_| true).await.and(result)
}

/// Moves `run` on as far as it can go now. `status` is its owner's, if that is known.
pub async fn settle_run(
    invocation: &Invocation<'_>,
    deployment: &Deployment,
    pipeline: &Pipeline,
    mut run: Run,
    status: Option<ExecutionState>,
) -> Result<()> {
    let aws = invocation.aws;
    let mut effects = run.list_pending_effects(invocation.now());
    if run.completion.is_none() {
        let ended = match status {
            Some(status) => status,
            None => aws.executions.get_status(&run.id.pipeline, &run.owner).await?,
        };
        let ended = match ended {
            ExecutionState::Running => return Ok(()),
            // It was claimed or retried, and whoever did that died before starting it.
            ExecutionState::Missing => return start_missing_execution(invocation, pipeline, &run).await,
            ExecutionState::Ended(ended) => ended,
        };
        let event = RunEvent::ExecutionEnded { pipeline, execution: &ended.execution, error: ended.error.as_ref() };
        (run, effects) = store_event(invocation, &run.id, event).await?;
    }
    // A failed cancellation keeps the run unsettled, but must not delay its alert.
    let mut uncancelled = Ok(Vec::new());
    for effect in &effects {
        match effect {
            Effect::CancelOperations => uncancelled = cancel::cancel_orphaned_operations(invocation, &run).await,
            Effect::Announce => {
                let (completion, notes) = (run.get_completion()?, uncancelled.as_deref().unwrap_or_default());
                tracing::info!(pipeline = run.id.pipeline, run = run.id.id, step = completion.failed_step, outcome = %completion.outcome, "run ended");
                announce::enqueue_announcements(invocation, deployment, pipeline, &run, completion, notes).await?;
            }
            Effect::StartFollowers => start_followers(invocation, deployment, &run).await?,
            Effect::AnnounceSkip => {
                lakegate_runtime::skip_alert::enqueue_skip_alert(invocation, deployment, &run).await?
            }
            Effect::MarkSettled if let Err(error) = uncancelled => return Err(error),
            // The attempt's open marker stays, so the first timer after `resume` retries it.
            Effect::Retry if records::load_state(aws, pipeline.name()).await?.paused_at.is_some() => {}
            effect => apply_effect(invocation, &run, effect).await?,
        }
    }
    Ok(())
}

async fn start_missing_execution(invocation: &Invocation<'_>, pipeline: &Pipeline, run: &Run) -> Result<()> {
    let result = invocation.aws.executions.start_execution(run).await;
    // This alerts as a fault of `poll` or `dispatch` does. Where neither comes by to clear it, that is done here too.
    let error = result.as_ref().err();
    if error.map_or(matches!(pipeline.trigger, None | Some(Trigger::After(_))), |error| !error.kind.is_transient()) {
        records::update_state(invocation.aws, pipeline.name(), |state| {
            state.record_fault(&pipeline.metadata, error, invocation.now());
            Ok(())
        })
        .await?;
    }
    result
}
