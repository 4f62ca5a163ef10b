//! Moves a pipeline's state and open runs to its new name. Its other records and files are read where they are.

use futures::{StreamExt, TryStreamExt};
use lakegate_aws::{Aws, ObjectMetadata, Retirement};
use lakegate_config::deployment::{Deployment, Pipeline};
use lakegate_core::{Error, Result};
use lakegate_state::{
    keys,
    pipeline::PipelineState,
    rename::build_conflict_error,
    run::{Run, RunId},
    triggers::RunRequest,
};

use crate::{abandoned, records};

/// The state of `name`, and the name that it was renamed to, if any.
pub async fn inspect_state(aws: &Aws, name: &str) -> Result<Option<(PipelineState, Option<String>)>> {
    let stored = aws.store.inspect_record(&keys::format_state_key(name)).await?;
    Ok(stored.map(|(state, retirement)| (state, retirement.map(|retirement| retirement.successor))))
}

/// Whether `name` is a former name of some pipeline.
pub async fn is_former_name(aws: &Aws, name: &str) -> bool {
    // Whoever goes on to load an unreadable state reports it.
    matches!(inspect_state(aws, name).await, Ok(Some((_, Some(_)))))
}

/// Whether `pipeline` has `renamed_from` and has yet to take over that state.
pub async fn is_rename_pending(aws: &Aws, pipeline: &Pipeline) -> Result<bool> {
    Ok(pipeline.renamed_from.is_some()
        && records::load_state(aws, pipeline.name()).await?.find_rename_source(pipeline).is_some())
}

/// The name that now has the state of `from`, and that state. Fails if `to`, whose state is `own`, must not take it over.
pub async fn resolve_source(
    aws: &Aws,
    deployment: &Deployment,
    from: &str,
    to: &str,
    own: &PipelineState,
) -> Result<(String, PipelineState)> {
    let mut source = from.to_owned();
    let stored = loop {
        match inspect_state(aws, &source).await? {
            Some((_, Some(successor))) if successor != to => source = successor,
            stored => break stored.map(|(state, _)| state),
        }
    };
    if deployment.pipelines.contains_key(&source) {
        return Err(Error::invalid(format!("the state of `{from}` belongs to `{source}`, which is still in the file"))
            .with_fix(format!("remove `{source}`, or the `renamed_from` of `{to}`")));
    }
    match &stored {
        Some(state) if state.has_source_position() && own.has_source_position() => {
            return Err(build_conflict_error(&source, to));
        }
        None if !own.has_source_position() => require_no_unclaimed_state(aws, deployment, from, to).await?,
        Some(_) | None => {}
    }
    Ok((source, stored.unwrap_or_default()))
}

/// A new environment has no state of `from`. Beside a pipeline that has just disappeared, `from` is probably misspelled.
async fn require_no_unclaimed_state(aws: &Aws, deployment: &Deployment, from: &str, to: &str) -> Result<()> {
    for name in abandoned::list_removed_pipelines(aws, deployment).await? {
        let state = records::load_state(aws, &name).await?;
        if state.removed_at.is_none() && (state.has_source_position() || state.pending_rename.is_some()) {
            return Err(Error::invalid(format!(
                "`renamed_from` of `{to}` names `{from}`, which has no state, and `{name}` has left the file"
            ))
            .with_fix(format!("write `renamed_from: {name}`, or remove the key to start without a checkpoint")));
        }
    }
    Ok(())
}

/// Gives `to` the state and the open runs of `from`. Every write can be repeated, so a crash anywhere is safe.
/// Returns false while `from` has a state machine, since the deploy can still be rolled back.
pub async fn move_pipeline(aws: &Aws, from: &str, to: &str) -> Result<bool> {
    if aws.executions.has_state_machine(from).await? {
        return Ok(false);
    }
    if let Some((PipelineState { pending_rename: Some(earlier), .. }, None)) = inspect_state(aws, from).await?
        && !Box::pin(move_pipeline(aws, &earlier.from, from)).await?
    {
        return Ok(false);
    }
    let error =
        Error::invalid(format!("the pipeline `{from}` was renamed to `{to}`, and a former name cannot be used again"))
            .with_fix(format!("use another name; to continue `{to}` under it, add `renamed_from: {to}`"));
    // From here on, no function that still knows `from` can change its state.
    let (previous, retirement): (PipelineState, _) =
        aws.store.retire_record(&keys::format_state_key(from), &Retirement { successor: to.into(), error }).await?;
    if retirement.successor != to {
        return Err(retirement.error);
    }
    let markers = records::list_open_runs(aws).await?.into_iter().map(|(id, ..)| id);
    let mut ids: Vec<RunId> = markers.filter(|id| id.pipeline == from).collect();
    ids.extend(previous.claim.iter().map(|claim| claim.id.clone()));
    for id in ids {
        let supersede = |slot: &mut Option<Run>| {
            slot.iter_mut().for_each(Run::supersede_execution);
            Ok(slot.clone())
        };
        if let Some(mut run) = aws.store.update_record(&keys::format_run_key(&id), supersede).await? {
            run.id.pipeline = to.into();
            let run = aws.store.create_record(&keys::format_run_key(&run.id), run).await?;
            records::mark_open(aws, &run.id, run.attempt).await?;
        }
    }
    move_queue(aws, from, to).await?;
    records::update_state(aws, to, |state| state.adopt_state(&previous, from, to)).await?;
    close_markers(aws, from).await.map(|()| true)
}

async fn move_queue(aws: &Aws, from: &str, to: &str) -> Result<()> {
    let entries =
        aws.objects().list_objects(&aws.store.format_url(&keys::format_queue_prefix(from)), usize::MAX).await?;
    let moves = futures::stream::iter(entries).map(async |entry| {
        // An entry can outlive the start of its run.
        if let Some(mut request) = aws.store.get_record::<RunRequest>(&entry.key).await?
            && aws.store.get_record::<Run>(&keys::format_run_key(&request.id)).await?.is_none()
        {
            request.id.pipeline = to.into();
            aws.store.create_record(&keys::format_queue_key(&request), request).await?;
        }
        aws.objects().delete_object(&aws.store.format_url(&entry.key)).await
    });
    moves.buffered(16).try_collect().await
}

/// The record at the key that `format_key` gives for the latest former name of `pipeline` that has one.
pub async fn find_former_record<T: serde::de::DeserializeOwned>(
    aws: &Aws,
    pipeline: &Pipeline,
    format_key: impl Fn(&str) -> String,
) -> Result<Option<T>> {
    let state = records::load_state(aws, pipeline.name()).await?;
    for name in state.find_rename_source(pipeline).into_iter().chain(state.former_names.iter().map(String::as_str)) {
        if let Some(record) = aws.store.get_record(&format_key(name)).await? {
            return Ok(Some(record));
        }
    }
    Ok(None)
}

/// Deletes the open markers under `former_name`.
pub async fn close_markers(aws: &Aws, former_name: &str) -> Result<()> {
    let prefix = aws.store.format_url(&format!("{}{former_name}/", keys::OPEN));
    for marker in aws.objects().list_objects(&prefix, usize::MAX).await? {
        aws.objects().delete_object(&aws.store.format_url(&marker.key)).await?;
    }
    Ok(())
}

/// The run `id` as a former name of its pipeline recorded it.
pub async fn find_former_run(aws: &Aws, id: &RunId) -> Result<Option<Run>> {
    for pipeline in records::load_state(aws, &id.pipeline).await?.former_names {
        let key = keys::format_run_key(&RunId { pipeline, id: id.id.clone() });
        if let Some(run) = aws.store.get_record::<Run>(&key).await? {
            return Ok(Some(Run { id: id.clone(), ..run }));
        }
    }
    Ok(None)
}

/// Copies the run that a former name of `pipeline` started for `origin`, so that it does not start again. Returns its id.
pub async fn import_former_run(
    aws: &Aws,
    pipeline: &str,
    time: jiff::Timestamp,
    origin: &str,
) -> Result<Option<RunId>> {
    for name in records::load_state(aws, pipeline).await?.former_names {
        let id = RunId { pipeline: pipeline.into(), ..aws.generate_run_id(&name, time, origin) };
        if let Some(run) = find_former_run(aws, &id).await? {
            return Ok(Some(aws.store.create_record(&keys::format_run_key(&id), run).await?.id));
        }
    }
    Ok(None)
}

/// The files of the run `id` in the work bucket, under every name that its pipeline has had.
pub async fn list_run_files(aws: &Aws, state: &PipelineState, id: &RunId) -> Result<Vec<ObjectMetadata>> {
    let mut files = Vec::new();
    for pipeline in state.former_names.iter().chain([&id.pipeline]).cloned() {
        let prefix = keys::format_files_prefix(&RunId { pipeline, id: id.id.clone() });
        files.extend(aws.objects().list_objects(&aws.store.format_url(&prefix), usize::MAX).await?);
    }
    Ok(files)
}
