//! Runs that wait for the end of a pause, or for earlier runs that waited.
//!
//! An entry is written before the state points to the queue, and deleted after its run has started. A run's id is
//! fixed in its request, so a crash or a concurrent invocation can only repeat a start that has no effect.

use futures::{StreamExt, TryStreamExt};
use lakegate_config::deployment::Pipeline;
use lakegate_core::Result;
use lakegate_state::{keys, pipeline::PipelineState, run::RunId, triggers::RunRequest};

use crate::{Invocation, records};

/// Queued runs start while their pipeline has fewer open runs than this.
pub const MAX_OPEN_RUNS: usize = 4;
/// Each arrival starts this many regardless, so that the queue of a pipeline that is always busy still shrinks.
const STARTS_PER_ARRIVAL: usize = 2;

/// Starts `requests` in order, or queues them if `state` has a pause or a queue. Returns the runs that it started.
pub async fn submit_runs(
    invocation: &Invocation<'_>,
    pipeline: &Pipeline,
    state: &PipelineState,
    requests: Vec<RunRequest>,
) -> Result<Vec<RunId>> {
    if state.paused_at.is_some() || state.queue.is_some() || state.find_rename_source(pipeline).is_some() {
        return enqueue_runs(invocation, pipeline, requests).await;
    }
    let mut started = Vec::new();
    for request in requests {
        started.push(launch_request(invocation, pipeline, request).await?);
    }
    Ok(started)
}

/// Queues those of `requests` that have no run yet, and then starts the oldest entries, which it returns.
pub async fn enqueue_runs(
    invocation: &Invocation<'_>,
    pipeline: &Pipeline,
    requests: Vec<RunRequest>,
) -> Result<Vec<RunId>> {
    let aws = invocation.aws;
    let writes = futures::stream::iter(requests).map(async |request| -> Result<bool> {
        let is_new =
            aws.objects().head_object(&aws.store.format_url(&keys::format_run_key(&request.id))).await?.is_none();
        if is_new {
            aws.store.create_record(&keys::format_queue_key(&request), request).await?;
        }
        Ok(is_new)
    });
    if !writes.buffered(16).try_collect::<Vec<_>>().await?.contains(&true) {
        return Ok(Vec::new());
    }
    let state = records::update_state(aws, pipeline.name(), |state| {
        state.mark_queued(fastrand::u32(..), invocation.now());
        Ok(state.clone())
    })
    .await?;
    start_oldest_entries(invocation, pipeline, &state, STARTS_PER_ARRIVAL).await
}

/// Starts queued runs until [`MAX_OPEN_RUNS`] are open. Makes no request if `state` has a pause or no queue.
pub async fn start_queued_runs(
    invocation: &Invocation<'_>,
    pipeline: &Pipeline,
    state: &PipelineState,
) -> Result<Vec<RunId>> {
    start_oldest_entries(invocation, pipeline, state, 0).await
}

async fn start_oldest_entries(
    invocation: &Invocation<'_>,
    pipeline: &Pipeline,
    state: &PipelineState,
    min_count: usize,
) -> Result<Vec<RunId>> {
    let (aws, name) = (invocation.aws, pipeline.name());
    let is_blocked = state.paused_at.is_some() || state.find_rename_source(pipeline).is_some();
    let can_start = !is_blocked && pipeline.enabled && !pipeline.metadata.has_batches;
    let Some(queue) = state.queue.filter(|_| can_start) else { return Ok(Vec::new()) };
    let list_keys =
        async |prefix: String, limit| aws.objects().list_objects(&aws.store.format_url(&prefix), limit).await;
    // In this order, a run that a concurrent invocation starts is in at least one listing.
    let entries = list_keys(keys::format_queue_prefix(name), MAX_OPEN_RUNS + 1).await?;
    let open_count = list_keys(format!("{}{name}/", keys::OPEN), MAX_OPEN_RUNS).await?.len();
    let (start_count, mut started) = (min_count.max(MAX_OPEN_RUNS - open_count), Vec::new());
    for entry in entries.iter().take(start_count) {
        if let Some(request) = aws.store.get_record(&entry.key).await? {
            started.push(launch_request(invocation, pipeline, request).await?);
            aws.objects().delete_object(&aws.store.format_url(&entry.key)).await?;
        }
    }
    if entries.len() <= start_count {
        records::update_state(aws, name, |state| {
            state.mark_queue_empty(queue);
            Ok(())
        })
        .await?;
    }
    Ok(started)
}

async fn launch_request(invocation: &Invocation<'_>, pipeline: &Pipeline, request: RunRequest) -> Result<RunId> {
    Ok(records::launch_run(invocation.aws, request.into_run(&pipeline.metadata, invocation.now())).await?.id)
}

/// Pauses `pipeline`, and returns whether it was not paused before.
pub async fn pause_pipeline(invocation: &Invocation<'_>, pipeline: &Pipeline) -> Result<bool> {
    records::update_state(invocation.aws, pipeline.name(), |state| Ok(state.pause_trigger(invocation.now()))).await
}

/// Resumes `pipeline`. Returns whether it was paused, and the queued runs that have started.
pub async fn resume_pipeline(invocation: &Invocation<'_>, pipeline: &Pipeline) -> Result<(bool, Vec<RunId>)> {
    let resume = |state: &mut PipelineState| Ok((state.resume_trigger(invocation.now()), state.clone()));
    let (was_paused, state) = records::update_state(invocation.aws, pipeline.name(), resume).await?;
    Ok((was_paused, start_queued_runs(invocation, pipeline, &state).await?))
}
