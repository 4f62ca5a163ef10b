//! The timer's round: whatever a lost event or a killed function left undone.

use std::cell::Cell;

use futures::StreamExt;
use jiff::Timestamp;
use lakegate_config::deployment::{Deployment, Pipeline};
use lakegate_core::{Result, duration::DurationSeconds};
use lakegate_runtime::{Invocation, metrics, outbox, queue, records};
use lakegate_state::{
    keys,
    run::{Run, RunId},
};

use crate::{capture, clean, completion, removed, rename};

/// A marker is written just before its attempt. One with no attempt after this long never will have.
const MARKER_TIMEOUT: DurationSeconds = DurationSeconds::from_hours(1);

/// The run, the attempt and the modification time of an open marker.
pub type Marker = (RunId, u32, Timestamp);

/// Settles open runs, flushes outboxes and cleans up.
pub async fn sweep_deployment(invocation: &Invocation<'_>, deployment: &Deployment) -> Result<()> {
    let markers = records::list_open_runs(invocation.aws).await?;
    let has_pending_rename = Cell::new(false);
    let rounds = futures::stream::iter(deployment.pipelines.values()).map(async |pipeline| {
        let result = sweep_pipeline(invocation, deployment, pipeline, &markers, &has_pending_rename).await;
        result.inspect_err(|error| tracing::warn!(pipeline = pipeline.name(), kind = error.kind.name(), cause = %error, "cannot settle"))
    });
    let mut results: Vec<Result<()>> = rounds.buffer_unordered(8).collect().await;
    for name in removed::find_pipelines(invocation, deployment, &markers).await? {
        results.push(removed::sweep_pipeline(invocation, deployment, &name, &markers, has_pending_rename.get()).await);
    }
    results.into_iter().collect::<Result<()>>()?;
    metrics::emit_metric(&deployment.name, &[], "Sweeps", 1.0, invocation.now());
    Ok(())
}

async fn sweep_pipeline(
    invocation: &Invocation<'_>,
    deployment: &Deployment,
    pipeline: &Pipeline,
    markers: &[Marker],
    has_pending_rename: &Cell<bool>,
) -> Result<()> {
    let (aws, name) = (invocation.aws, pipeline.name());
    let mut state = records::load_state(aws, name).await?;
    if let Some(from) = state.find_rename_source(pipeline) {
        has_pending_rename.set(true);
        if !rename::continue_rename(invocation, deployment, pipeline, &state, from).await? {
            return Ok(());
        }
        let markers = records::list_open_runs(aws).await?;
        return Box::pin(sweep_pipeline(invocation, deployment, pipeline, &markers, has_pending_rename)).await;
    }
    if let Some(teardown) = &state.teardown
        && aws
            .executions
            .get_machine_creation_time(name)
            .await?
            .is_some_and(|time| Some(time) != teardown.machine_created)
    {
        state = records::update_state(aws, name, |state| {
            state.end_teardown();
            Ok(state.clone())
        })
        .await?;
    }
    if state.removed_at.take().is_some() {
        records::update_state(aws, name, |state| Ok(state.removed_at.take())).await?;
    }
    // One run's trouble must not keep back the others, or the alerts.
    let mut results = Vec::new();
    let own: Vec<&Marker> = markers.iter().filter(|(id, ..)| id.pipeline == name).collect();
    for marker in &own {
        results.push(process_marker(invocation, deployment, pipeline, marker).await);
    }
    if let Some(claim) = state.claim.clone() {
        results.push(match aws.store.get_record::<Run>(&keys::format_run_key(&claim.id)).await? {
            // A `retry` claimed the batch and failed before it began the attempt.
            Some(run)
                if run.attempt < claim.attempt
                    && DurationSeconds::between(claim.created, invocation.now()) > MARKER_TIMEOUT =>
            {
                records::update_state(aws, name, |state| Ok(state.claim.take_if(|latest| *latest == claim)))
                    .await
                    .map(drop)
            }
            Some(_) if own.iter().any(|(id, ..)| *id == claim.id) => Ok(()),
            Some(run) => completion::settle_run(invocation, deployment, pipeline, run, None).await,
            None => records::launch_run(aws, claim).await.map(drop),
        });
    }
    if state.queue.is_some() {
        results.push(queue::start_queued_runs(invocation, pipeline, &state).await.map(drop));
    }
    if !results.is_empty() || !state.outbox.is_empty() {
        results.push(outbox::flush_outbox(invocation, name, &deployment.connections, |_| true).await);
    }
    results.push(capture::sweep_capture(invocation, deployment, name, &state).await);
    results.push(clean::clean_when_due(invocation, deployment, name, &state).await);
    results.into_iter().collect()
}

async fn process_marker(
    invocation: &Invocation<'_>,
    deployment: &Deployment,
    pipeline: &Pipeline,
    (id, attempt, written): &Marker,
) -> Result<()> {
    let aws = invocation.aws;
    let is_obsolete = match aws.store.get_record::<Run>(&keys::format_run_key(id)).await? {
        Some(run) if run.attempt == *attempt => {
            return completion::settle_run(invocation, deployment, pipeline, run, None).await;
        }
        Some(run) if run.attempt > *attempt => true,
        _ => DurationSeconds::between(*written, invocation.now()) > MARKER_TIMEOUT,
    };
    if is_obsolete {
        aws.objects().delete_object(&aws.store.format_url(&keys::format_open_key(id, *attempt))).await
    } else {
        Ok(())
    }
}
