//! The operator's commands for a held pipeline. Each is one conditional write of the run's record, so only one of them can win.

use lakegate_config::deployment::{Deployment, Pipeline};
use lakegate_core::{Error, ErrorKind, Result};
use lakegate_state::{
    pipeline::PipelineState,
    resume::RetryOptions,
    run::{OutputDirectory, Run, RunId, StepRecord},
    source::SourceChange,
    transition::{Effect, RunEvent},
};

use crate::{
    Invocation,
    effects::{apply_effect, dispatch_event, store_event},
    outputs::{self, Directory, Removal},
    records,
};

/// What `retry` started.
#[derive(Debug)]
pub struct Retried {
    pub run: Run,
    /// Finished steps that were edited, and are not repeated.
    pub kept_ids: Vec<String>,
    /// The incomplete files of steps that are no longer in the pipeline.
    pub removal: Removal,
}

/// Starts a new execution for an ended run. It resumes at the failed step, or goes back to `options.from`.
pub async fn retry_run(
    invocation: &Invocation<'_>,
    pipeline: &Pipeline,
    id: &RunId,
    options: &RetryOptions,
) -> Result<Retried> {
    let aws = invocation.aws;
    let (stored, state) = (records::load_run(aws, id).await?, records::load_state(aws, &id.pipeline).await?);
    let claim = state.claim.as_ref().filter(|claim| claim.id == *id);
    let is_claimed = claim.is_some_and(|claim| claim.attempt == 1);
    let event = RunEvent::RetryRequested { attempt: stored.attempt, pipeline, options, is_claimed };
    // A dry run first, so that a rejection leaves no marker.
    let (planned, kept_ids) = stored.preview_retry(pipeline, options, is_claimed, invocation.now())?;
    if planned.batch.is_some() && claim.is_none() && !planned.list_undelivered_steps(pipeline).is_empty() {
        claim_delivered_batch(invocation, &planned, options.force).await?;
    }
    if let Some(settings) = pipeline.changes() {
        // The new execution has these settings, and need not wait for a poll to record them.
        let digest = settings.compute_settings_digest();
        records::update_state(aws, &id.pipeline, |state| {
            if let Some(capture) = &mut state.capture {
                capture.settings_digest.clone_from(&digest);
                capture.checked_tables = pipeline.list_checked_tables().to_vec();
            }
            Ok(())
        })
        .await?;
    }
    let run = dispatch_event(invocation, id, event).await?;
    let removal = outputs::remove_abandoned_outputs(invocation, &run, |record| record.is_removed).await?;
    Ok(Retried { run, kept_ids, removal })
}

/// Makes polls wait while `run` writes a delivered batch again, so that its rows cannot overwrite newer ones.
async fn claim_delivered_batch(invocation: &Invocation<'_>, run: &Run, force: bool) -> Result<()> {
    let (aws, name) = (invocation.aws, &run.id.pipeline);
    records::update_state(aws, name, |state| {
        let is_latest = records::is_latest_batch(aws, state, run);
        if !force && (!is_latest || state.claim.as_ref().is_some_and(|other| other.id != run.id)) {
            return Err(Error::invalid(format!(
                "a newer batch followed {}, so writing its rows again could overwrite newer ones",
                run.id
            ))
            .with_fix(
                "pass --force if these steps are safe to run out of order; `lakegate resync` delivers the current rows",
            ));
        }
        state.claim.get_or_insert_with(|| Run {
            created: invocation.now(),
            batch: None,
            steps: Vec::new(),
            outline: Vec::new(),
            ..run.clone()
        });
        Ok(())
    })
    .await
}

/// Removes the incomplete directories of a run that was given up.
async fn remove_incomplete_files(invocation: &Invocation<'_>, deployment: &Deployment, run: &Run) -> Result<Removal> {
    let (mut run, mut leftovers) = (run.clone(), Vec::new());
    for index in 0..run.steps.len() {
        let record = &run.steps[index];
        if !run.has_unique_id && !record.has_succeeded() && record.has_unrecorded_files() {
            match find_format_1_outputs(invocation, deployment, &run, record).await {
                Some(outputs) => run.steps[index].outputs = outputs,
                None => leftovers.push(format!(
                    "`{}` may have left incomplete files in the directory {} under its `to`; delete them.",
                    record.id, run.id.id
                )),
            }
        }
    }
    let mut removal = outputs::remove_abandoned_outputs(invocation, &run, |record| !record.has_succeeded()).await?;
    removal.leftovers.extend(leftovers);
    Ok(removal)
}

/// What an unedited step wrote in format 1. `None` if that is unknown, or if the files could be another run's.
async fn find_format_1_outputs(
    invocation: &Invocation<'_>,
    deployment: &Deployment,
    run: &Run,
    record: &StepRecord,
) -> Option<Vec<OutputDirectory>> {
    let pipeline = deployment.pipelines.get(&run.id.pipeline)?;
    let step = pipeline.list_leaves().into_iter().find(|step| step.fingerprint == record.fingerprint)?;
    let target = step.action.file_target()?;
    let directory =
        outputs::resolve_directory(run, &target, &run.build_template_values(&pipeline.metadata, step).ok()?).ok()?;
    let template = OutputDirectory::new(
        directory,
        target.connection.map(|name| deployment.connections[name].clone()),
        target.format,
        0,
        0,
    );
    let outputs =
        Directory::open(invocation, &template).await.ok()?.probe_outputs(&template, &[target.format]).await.ok()?;
    (outputs.is_empty() || !records::is_id_shared(invocation.aws, &run.id).await.ok()?).then_some(outputs)
}

/// Gives up a failed run. Its files are kept, and the pipeline goes on behind it.
pub async fn skip_run(invocation: &Invocation<'_>, deployment: &Deployment, id: &RunId) -> Result<(Run, Removal)> {
    // A dry run first, so that a rejection leaves no marker.
    let mut planned = records::load_run(invocation.aws, id).await?;
    planned.apply_event(RunEvent::SkipRequested, invocation.now())?;
    // With the marker, the timer queues the alert if this process dies.
    records::mark_open(invocation.aws, id, planned.attempt).await?;
    let (run, removal) = abandon_run(invocation, deployment, id, RunEvent::SkipRequested).await?;
    Ok((Run { owes_skip_alert: false, ..run }, removal))
}

async fn abandon_run(
    invocation: &Invocation<'_>,
    deployment: &Deployment,
    id: &RunId,
    event: RunEvent<'_>,
) -> Result<(Run, Removal)> {
    let (run, effects) = store_event(invocation, id, event).await?;
    let mut removal = Removal::default();
    for effect in &effects {
        match effect {
            Effect::RemoveIncompleteFiles => removal = remove_incomplete_files(invocation, deployment, &run).await?,
            Effect::AnnounceSkip => crate::skip_alert::enqueue_skip_alert(invocation, deployment, &run).await?,
            effect => apply_effect(invocation, &run, effect).await?,
        }
    }
    Ok((run, removal))
}

/// What `accept` did.
#[derive(Debug, PartialEq)]
pub enum Accepted {
    /// This change of the source no longer stops the pipeline.
    Source(SourceChange),
    /// The batch that `max_deleted` held with this error is loaded.
    Deletions(Error),
    /// History starts again.
    Level,
}

/// Retries `run` without `max_deleted` if that is the `error` with which `load` holds it.
async fn accept_load_hold(
    invocation: &Invocation<'_>,
    pipeline: &Pipeline,
    run: &Run,
    error: &Error,
) -> Result<Accepted> {
    if error.kind != ErrorKind::QualityBreach {
        let fix = if error.kind.is_source_change() {
            "`lakegate resync` gives the batch up and loads a new snapshot"
        } else {
            "fix the cause, and run `lakegate retry`"
        };
        return Err(error.kind.with_message(format!("`accept` cannot help: {}", error.message)).with_fix(fix));
    }
    records::update_run(invocation.aws, &run.id, |stored| stored.accept_deletions(run.attempt)).await?;
    retry_run(invocation, pipeline, &run.id, &RetryOptions::default()).await?;
    Ok(Accepted::Deletions(error.clone()))
}

/// Accepts a changed source or the deletions of a batch if they hold the pipeline, and otherwise a new usual level.
pub async fn accept_change(invocation: &Invocation<'_>, pipeline: &Pipeline) -> Result<Accepted> {
    let (aws, name) = (invocation.aws, pipeline.name());
    let state = records::load_state(aws, name).await?;
    let held = match &state.claim {
        Some(claim) => aws.store.get_record::<Run>(&lakegate_state::keys::format_run_key(&claim.id)).await?,
        None => None,
    };
    let load_hold = held.as_ref().and_then(|run| Some((run, run.find_load_hold()?)));
    let held_error = held
        .iter()
        .filter(|_| load_hold.is_none())
        .flat_map(|run| &run.completion)
        .flat_map(|completion| &completion.error)
        .find(|error| error.kind.is_source_change());
    let accepted = records::update_state(aws, name, |state| {
        state.adopt_format_1_stop(held_error);
        Ok(state.accept_source_change())
    });
    if let Some(change) = accepted.await? {
        if let Some(run) = held.as_ref().filter(|_| held_error.is_some()) {
            retry_run(invocation, pipeline, &run.id, &RetryOptions::default()).await?;
        }
        return Ok(Accepted::Source(change));
    }
    if let Some((run, error)) = load_hold {
        return accept_load_hold(invocation, pipeline, run, error).await;
    }
    if let Some(error) =
        held_error.or(state.fault.as_ref().map(|fault| &fault.error)).filter(|error| error.kind.is_source_change())
    {
        return Err(build_accept_error(pipeline, &state, error));
    }
    if !pipeline.has_usual_bound() {
        return Err(Error::invalid(format!("`{name}` has no changed source and no `usual` bound to accept"))
            .with_fix("`lakegate status` says what holds it"));
    }
    let now = invocation.now();
    records::update_state(aws, name, |state| Ok(state.usual_from.replace(now))).await?;
    Ok(Accepted::Level)
}

/// Why `accept` does nothing about the change of the source that `reported` describes.
fn build_accept_error(pipeline: &Pipeline, state: &PipelineState, reported: &Error) -> Error {
    const ACCEPTED: &str = "is accepted already, and the next poll or `lakegate retry` goes on";
    const UNACCEPTABLE: &str = "cannot be accepted";
    let describe =
        |error: &Error, problem: &str| error.kind.with_message(format!("this change {problem}: {}", error.message));
    let Some(capture) = state.capture.as_ref().filter(|_| pipeline.changes().is_some()) else {
        let is_accepted = state.accepted_changes.iter().any(|change| change.error.message == reported.message);
        let error = describe(reported, if is_accepted { ACCEPTED } else { UNACCEPTABLE });
        return error.with_fix("`lakegate resync` reads the table again");
    };
    if let Some(stop) = &capture.stop {
        let fix =
            stop.fix.as_deref().unwrap_or("`lakegate resync` replaces the slot and takes a snapshot of every table");
        return describe(stop, UNACCEPTABLE).with_fix(fix);
    }
    capture.find_hold().unwrap_or_else(|| {
        describe(reported, "no longer holds the pipeline").with_fix("wait for the next poll, or run `lakegate retry`")
    })
}

/// Makes the next batch a first load. A held batch is given up; it is returned.
pub async fn resync_pipeline(
    invocation: &Invocation<'_>,
    deployment: &Deployment,
    pipeline: &Pipeline,
) -> Result<(Option<Run>, Removal)> {
    let (aws, name) = (invocation.aws, pipeline.name());
    if !pipeline.metadata.has_batches {
        return Err(Error::invalid(format!("`{name}` reads no table")).with_fix("use `lakegate backfill` for dates"));
    }
    let state = records::load_state(aws, name).await?;
    if let Some(from) = state.find_rename_source(pipeline) {
        return Err(Error::invalid(format!("`{name}` has yet to take over the state of `{from}`"))
            .with_fix("try again in five minutes; `lakegate status` shows any fault"));
    }
    let claim = state.claim.map(|claim| claim.id);
    let (given_up, removal) = match &claim {
        Some(id) => {
            let (run, removal) = abandon_run(invocation, deployment, id, RunEvent::ResyncRequested).await?;
            (Some(run), removal)
        }
        None => Default::default(),
    };
    records::update_state(aws, name, |state| match &state.claim {
        Some(other) if Some(&other.id) != claim.as_ref() => Err(other.id.build_active_error()),
        _ => {
            state.claim = None;
            state.restart_source();
            state.stream.allow_reported_streams();
            if let Some(capture) = &mut state.capture {
                // A slot that works is kept, and with it the changes since the last poll.
                let is_failing = state
                    .fault
                    .as_ref()
                    .is_some_and(|fault| capture.find_hold().is_none_or(|hold| hold.message != fault.error.message));
                capture.request_all_snapshots(is_failing || capture.stop.is_some());
            }
            // Reading the table again is also a way to take the new columns that were reported.
            while state.capture.is_none() && state.accept_source_change().is_some() {}
            state.accepted_changes.clear();
            Ok(())
        }
    })
    .await?;
    Ok((given_up, removal))
}

/// Requests a snapshot of each table of a `changes` pipeline that `written` names, and returns their names.
pub async fn resync_table(invocation: &Invocation<'_>, pipeline: &Pipeline, written: &str) -> Result<Vec<String>> {
    let name = pipeline.name();
    pipeline
        .changes()
        .ok_or_else(|| Error::invalid(format!("`{name}` has no `changes` trigger")).with_fix("leave out --table"))?;
    records::update_state(invocation.aws, name, |state| {
        state.stream.allow_reported_streams();
        let capture = state.capture.as_mut().filter(|capture| capture.origin.is_some());
        capture
            .ok_or_else(|| {
                Error::invalid(format!("`{name}` has not read its publication yet")).with_fix("wait for its first poll")
            })?
            .request_named_snapshots(written)
    })
    .await
}
