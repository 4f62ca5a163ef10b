//! Reading and changing runs and pipeline states.

use lakegate_aws::Aws;
use lakegate_core::{Error, ErrorKind, Result};
use lakegate_state::{
    keys,
    pipeline::PipelineState,
    run::{Run, RunId},
    source::Manifest,
    task::Execution,
};

use crate::renaming;

/// The pipeline's state, or the default if it has none.
pub async fn load_state(aws: &Aws, pipeline: &str) -> Result<PipelineState> {
    Ok(aws.store.get_record(&keys::format_state_key(pipeline)).await?.unwrap_or_default())
}

/// Changes the pipeline's state. `change` runs again after a conflict.
pub async fn update_state<R>(
    aws: &Aws,
    pipeline: &str,
    mut change: impl FnMut(&mut PipelineState) -> Result<R>,
) -> Result<R> {
    aws.store.update_record(&keys::format_state_key(pipeline), |slot| change(slot.get_or_insert_default())).await
}

/// The run `id`, or `NotFound`.
pub async fn load_run(aws: &Aws, id: &RunId) -> Result<Run> {
    find_run(aws, id).await?.ok_or_else(|| build_missing_run_error(id))
}

/// The run `id`, also if a former name of its pipeline recorded it.
pub async fn find_run(aws: &Aws, id: &RunId) -> Result<Option<Run>> {
    match aws.store.get_record(&keys::format_run_key(id)).await? {
        Some(run) => Ok(Some(run)),
        None => renaming::find_former_run(aws, id).await,
    }
}

/// Changes the run `id`. `change` runs again after a conflict.
pub async fn update_run<R>(aws: &Aws, id: &RunId, mut change: impl FnMut(&mut Run) -> Result<R>) -> Result<R> {
    let key = keys::format_run_key(id);
    let mut stored = aws.store.read_versioned(&key).await?;
    let former = if stored.value.is_none() { renaming::find_former_run(aws, id).await? } else { None };
    aws.store
        .update_from(&key, &mut stored, |slot| {
            *slot = slot.take().or_else(|| former.clone());
            change(slot.as_mut().ok_or_else(|| build_missing_run_error(id))?)
        })
        .await
}

pub(crate) fn build_missing_run_error(id: &RunId) -> Error {
    ErrorKind::NotFound.with_message(format!("there is no run {id}")).with_fix("`lakegate runs` lists them")
}

/// Puts an attempt where the timer finds it. This comes before the attempt exists, so that none is ever unseen.
pub async fn mark_open(aws: &Aws, id: &RunId, attempt: u32) -> Result<()> {
    aws.objects().put_object(&aws.store.format_url(&keys::format_open_key(id, attempt)), Default::default()).await
}

/// The runs that are unsettled, or waiting to be tried again.
pub async fn list_open_runs(aws: &Aws) -> Result<Vec<(RunId, u32, jiff::Timestamp)>> {
    let markers = aws.objects().list_objects(&aws.store.format_url(keys::OPEN), usize::MAX).await?;
    Ok(markers
        .iter()
        .filter_map(|marker| keys::parse_open_key(&marker.key).map(|(id, attempt)| (id, attempt, marker.modified)))
        .collect())
}

/// The id of the run for `origin`. A run that a former name of `pipeline` started for it keeps its id.
pub async fn resolve_run_id(aws: &Aws, pipeline: &str, time: jiff::Timestamp, origin: &str) -> Result<RunId> {
    match renaming::import_former_run(aws, pipeline, time, origin).await? {
        Some(id) => Ok(id),
        None => resolve_own_run_id(aws, pipeline, time, origin).await,
    }
}

/// A run that format 1 recorded for `origin` keeps its id, so that it runs only once.
async fn resolve_own_run_id(aws: &Aws, pipeline: &str, time: jiff::Timestamp, origin: &str) -> Result<RunId> {
    let earlier = RunId::in_format_1(pipeline, time, origin);
    let exists = aws.objects().head_object(&aws.store.format_url(&keys::format_run_key(&earlier))).await?.is_some();
    Ok(if exists { earlier } else { aws.generate_run_id(pipeline, time, origin) })
}

/// The id of the run that `execution` works on, whether Lakegate or the console started it.
pub async fn resolve_execution_run_id(aws: &Aws, pipeline: &str, execution: &Execution) -> Result<RunId> {
    match execution.parse_run_id(pipeline) {
        Some(id) => Ok(id),
        None => resolve_own_run_id(aws, pipeline, execution.started, &execution.name).await,
    }
}

/// Whether `run` has the last batch that was claimed, whose number is [`PipelineState::claims`].
pub fn is_latest_batch(aws: &Aws, state: &PipelineState, run: &Run) -> bool {
    let origin = PipelineState::format_batch_origin(state.claims);
    let list_ids = |name: &String| {
        [aws.generate_run_id(name, run.created, &origin), RunId::in_format_1(name, run.created, &origin)]
    };
    state.former_names.iter().chain([&run.id.pipeline]).flat_map(list_ids).any(|id| id.id == run.id.id)
}

/// Whether a run of another pipeline has the same id, as it can in format 1.
pub async fn is_id_shared(aws: &Aws, id: &RunId) -> Result<bool> {
    for pipeline in aws.objects().list_directories(&aws.store.format_url(keys::RUNS), None, usize::MAX).await? {
        let other = RunId { pipeline, id: id.id.clone() };
        if other != *id
            && aws.objects().head_object(&aws.store.format_url(&keys::format_run_key(&other))).await?.is_some()
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Records `run` and starts it. However often this is called with one id, there is one run.
pub async fn launch_run(aws: &Aws, run: Run) -> Result<Run> {
    mark_open(aws, &run.id, 1).await?;
    let run = aws.store.create_record(&keys::format_run_key(&run.id), run).await?;
    if run.completion.is_none() && run.steps.is_empty() {
        aws.executions.start_execution(&run).await?;
    }
    Ok(run)
}

/// The rows that a step left in the work bucket.
pub async fn load_step_manifest(aws: &Aws, run: &Run, step: &str) -> Result<Manifest> {
    let key =
        run.find_step_by_id(step).filter(|record| record.has_succeeded()).and_then(|record| record.manifest.as_ref());
    let key = key.ok_or_else(|| ErrorKind::StaleResult.with_message(format!("`{step}` must run again first")))?;
    load_manifest(aws, key).await
}

/// The manifest at `key`, or `NotFound` after cleanup.
pub async fn load_manifest(aws: &Aws, key: &str) -> Result<Manifest> {
    aws.store.get_record(key).await?.ok_or_else(|| {
        ErrorKind::NotFound
            .with_message("the run's rows have been cleaned up")
            .with_fix("raise `keep_files` to retry runs this old")
    })
}
