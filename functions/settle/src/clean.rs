//! Removes files that no run needs any more. A run that can still deliver is never touched.

use std::collections::{BTreeSet, HashSet};

use jiff::Timestamp;
use lakegate_aws::Aws;
use lakegate_config::deployment::Deployment;
use lakegate_core::{Result, duration::DurationSeconds};
use lakegate_runtime::{Invocation, records, renaming};
use lakegate_state::{
    keys,
    pipeline::PipelineState,
    run::{NextAction, Run, RunId},
};

const CLEANUP_INTERVAL: DurationSeconds = DurationSeconds::from_hours(1);
const PAGE_SIZE: usize = 1000;

/// Examines the runs of `pipeline` that have files, oldest first. A pass that runs out of time resumes at its cursor.
pub async fn clean_when_due(
    invocation: &Invocation<'_>,
    deployment: &Deployment,
    pipeline: &str,
    state: &PipelineState,
) -> Result<()> {
    let (aws, now) = (invocation.aws, invocation.now());
    let is_expired = |time| DurationSeconds::between(time, now) >= deployment.keep_files;
    let is_recent = state.cleaned.is_some_and(|last| {
        DurationSeconds::between(last, now) < CLEANUP_INTERVAL
            && state.removed_at.is_none_or(|removed| !is_expired(removed))
    });
    if is_recent || invocation.is_half_spent() {
        return Ok(());
    }
    let mut cursor = state.cleanup_cursor.clone();
    let is_complete = 'pass: loop {
        let mut ids = BTreeSet::new();
        for name in state.former_names.iter().map(String::as_str).chain([pipeline]) {
            let prefix = aws.store.format_url(&format!("{}{name}/", keys::FILES));
            ids.extend(aws.objects().list_directories(&prefix, cursor.as_deref(), PAGE_SIZE).await?);
        }
        for id in ids.iter().take(PAGE_SIZE) {
            let id = RunId { pipeline: pipeline.into(), id: id.clone() };
            // Ids sort by time, and no run ends before the time in its id.
            if id.parse_time().is_some_and(|time| !is_expired(time)) {
                break 'pass true;
            }
            if let Err(error) = clean_run(invocation, &id, state, is_expired).await {
                tracing::warn!(pipeline, run = id.id, cause = %error, "cannot clean up");
            }
            if invocation.is_half_spent() {
                break 'pass false;
            }
            cursor = Some(id.id);
        }
        if ids.len() < PAGE_SIZE {
            break true;
        }
    };
    records::update_state(aws, pipeline, |state| {
        state.cleanup_cursor = cursor.clone().filter(|_| !is_complete);
        state.cleaned = is_complete.then_some(now);
        Ok(())
    })
    .await
}

async fn clean_run(
    invocation: &Invocation<'_>,
    id: &RunId,
    state: &PipelineState,
    is_expired: impl Fn(Timestamp) -> bool,
) -> Result<()> {
    let aws = invocation.aws;
    let Some(run) = records::find_run(aws, id).await? else { return Ok(()) };
    let is_removed = state.removed_at.is_some_and(&is_expired);
    let mut kept_keys = match run
        .completion
        .as_ref()
        .filter(|completion| is_expired(completion.at))
        .map(|completion| completion.next_action)
    {
        Some(NextAction::Finished) => HashSet::new(),
        Some(_) if is_removed => HashSet::new(),
        Some(NextAction::Abandoned) => find_referenced_keys(aws, &run).await?,
        Some(NextAction::Held | NextAction::RetryAt(_)) | None => return Ok(()),
    };
    if !is_removed {
        // A run that still has the claim is about to commit its sets.
        let uncommitted =
            run.list_quarantined_keys().filter(|_| state.claim.as_ref().is_some_and(|claim| claim.id == *id));
        let committed = state.capture.iter().flat_map(|capture| &capture.quarantined_keys);
        kept_keys.extend(committed.chain(uncommitted).filter_map(|keys| keys.object_key.clone()));
    }
    let files = renaming::list_run_files(aws, state, id).await?;
    let urls: Vec<_> = files
        .iter()
        .filter(|file| !kept_keys.contains(&file.key))
        .map(|file| aws.store.format_url(&file.key))
        .collect();
    for page in urls.chunks(PAGE_SIZE).take_while(|_| !invocation.is_half_spent()) {
        aws.objects().delete_objects(page.iter().cloned()).await?;
    }
    Ok(())
}

/// A batch that was given up is kept; only the parts of invocations that lost or died go.
async fn find_referenced_keys(aws: &Aws, run: &Run) -> Result<HashSet<String>> {
    let mut keys = HashSet::new();
    for key in run.steps.iter().filter_map(|step| step.manifest.as_ref()) {
        keys.extend(records::load_manifest(aws, key).await?.parts.into_iter().map(|part| part.key));
        keys.insert(key.clone());
    }
    Ok(keys)
}
