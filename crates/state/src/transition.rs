//! The state machine of a run: a pure function from a record and an event to the effects that the caller owes.

use indexmap::IndexMap;
use jiff::Timestamp;
use lakegate_config::deployment::{EXTRACT, Pipeline, Step, StepOutline};
use lakegate_core::{Error, ErrorKind, Result, duration::DurationSeconds, value::Scalar};

use crate::{
    capture::QuarantinedKeys,
    progress::StepProgress,
    reconcile::TableComparison,
    report::CheckReport,
    resume::RetryOptions,
    run::{NextAction, Outcome, OutputDirectory, Run, RunCompletion, StepRecord},
    task::Execution,
};

/// The attempts that a run gets after transient errors, unless it has an undelivered batch.
const MAX_AUTOMATIC_ATTEMPTS: u32 = 4;

/// What a step leaves in the record when it ends.
#[derive(Debug, Default)]
pub struct StepResult {
    /// The values of `{{ steps.ID.x }}`.
    pub values: IndexMap<String, Scalar>,
    /// The key of the manifest of the step's rows.
    pub manifest: Option<String>,
    pub report: Option<CheckReport>,
    /// Fails the step, though its measures are kept.
    pub breach: Option<Error>,
    /// Ends the run as skipped, for this reason.
    pub skipped: Option<String>,
    /// See [`StepRecord::quarantined_keys`].
    pub quarantined_keys: Option<QuarantinedKeys>,
    /// See [`StepRecord::comparisons`].
    pub comparisons: Vec<TableComparison>,
}

impl StepResult {
    /// Adds the value of `{{ steps.ID.name }}`.
    #[must_use]
    pub fn with_value(mut self, name: &str, value: impl Into<Scalar>) -> Self {
        self.values.insert(name.into(), value.into());
        self
    }
}

/// Something that happened to a run. Any event can arrive late or twice; `attempt` is the one that its sender saw.
#[derive(Clone, Copy, Debug)]
pub enum RunEvent<'a> {
    /// A task of `execution` enters `step`. The first task of a definition carries its `outline`.
    TaskStarted { execution: &'a Execution, step: &'a Step, outline: Option<&'a [StepOutline]> },
    /// The handler of `step` returned a result.
    StepFinished { attempt: u32, step: &'a Step, result: &'a StepResult },
    /// The handler of `step` returned an error.
    StepFailed { attempt: u32, step: &'a Step, error: &'a Error },
    /// Step Functions reports that `execution` has ended.
    ExecutionEnded { pipeline: &'a Pipeline, execution: &'a Execution, error: Option<&'a Error> },
    /// The run's pipeline is no longer in the deployment.
    PipelineRemoved,
    /// `lakegate destroy`, which leaves the effects to `settle`.
    DestroyRequested,
    /// The effects of the attempt's completion have been applied.
    CompletionSettled { attempt: u32 },
    /// The time of [`NextAction::RetryAt`] has come.
    RetryDue { attempt: u32 },
    /// `lakegate retry`. `is_claimed` is whether the checkpoint is still before the run's batch.
    RetryRequested { attempt: u32, pipeline: &'a Pipeline, options: &'a RetryOptions, is_claimed: bool },
    /// `lakegate skip`.
    SkipRequested,
    /// `lakegate resync`, which reads the rows again and so needs no copy of them.
    ResyncRequested,
}

/// Work that follows from a transition. Each effect is idempotent, and they are applied in order.
#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    /// Start the execution that owns the run.
    StartExecution,
    /// Release the pipeline's claim, and move the checkpoint past a batch that was extracted.
    CommitCheckpoint,
    /// Cancel the jobs and statements that still run.
    CancelOperations,
    /// Add the attempt to the journal.
    AppendJournal,
    /// Queue the alerts and the outcome event.
    Announce,
    /// Queue the alert of `skip`, and clear [`Run::owes_skip_alert`].
    AnnounceSkip,
    /// Start the pipelines that have this one under `after`.
    StartFollowers,
    /// Send [`RunEvent::CompletionSettled`].
    MarkSettled,
    /// Send [`RunEvent::RetryDue`].
    Retry,
    /// Delete the attempt's open marker.
    CloseAttempt,
    /// Delete the incomplete directories of an abandoned run.
    RemoveIncompleteFiles,
}

impl Run {
    /// Applies `event`. After an error the record may be partly changed, and the caller must discard it.
    pub fn apply_event(&mut self, event: RunEvent<'_>, now: Timestamp) -> Result<Vec<Effect>> {
        let mut effects = Vec::new();
        match event {
            RunEvent::TaskStarted { execution, step, outline } => {
                self.take_ownership(execution)?;
                outline.map(|outline| self.adopt_outline(outline, None)).transpose()?;
                self.begin_step(step, now);
            }
            RunEvent::StepFinished { attempt, step, result } => self.finish_step(attempt, step, result, now)?,
            RunEvent::StepFailed { attempt, step, error } => {
                self.require_active_attempt(attempt)?;
                let record = self.get_step_record_mut(step)?;
                record.error = (!record.has_succeeded()).then(|| error.clone());
            }
            RunEvent::ExecutionEnded { pipeline, execution, error } => {
                if self.completion.is_none() && self.owner == execution.name && self.redrives <= execution.redrives {
                    self.redrives = execution.redrives;
                    self.complete_attempt(pipeline, error, now);
                }
                effects = self.list_pending_effects(now);
            }
            RunEvent::PipelineRemoved => effects = self.abort_removed(now),
            RunEvent::DestroyRequested => self.abort_unfinished("`lakegate destroy` cancelled the run", now),
            RunEvent::CompletionSettled { attempt } => {
                if let Some(completion) = self.completion.as_mut().filter(|_| self.attempt == attempt) {
                    completion.settled = true;
                }
            }
            RunEvent::RetryDue { attempt } => {
                if self.attempt == attempt && matches!(self.get_next_action(), Some(NextAction::RetryAt(_))) {
                    self.assign_new_execution();
                    effects.push(Effect::StartExecution);
                }
            }
            RunEvent::RetryRequested { attempt, pipeline, options, is_claimed } => {
                self.require_retryable(attempt, options)?;
                self.prepare_retry(pipeline, options, is_claimed, now)?;
                effects.push(Effect::StartExecution);
            }
            RunEvent::SkipRequested | RunEvent::ResyncRequested => {
                let is_skip = matches!(event, RunEvent::SkipRequested);
                let is_repeated = self.get_next_action() == Some(NextAction::Abandoned);
                self.abandon_run(is_skip)?;
                self.owes_skip_alert |= is_skip && !is_repeated;
                effects.extend([Effect::AppendJournal, Effect::RemoveIncompleteFiles]);
                effects.extend(is_skip.then_some(Effect::CommitCheckpoint));
                effects.extend(self.owes_skip_alert.then_some(Effect::AnnounceSkip));
                effects.extend((is_skip && self.get_completion()?.settled).then_some(Effect::CloseAttempt));
            }
        }
        Ok(effects)
    }

    /// The run as [`RunEvent::RetryRequested`] would leave it, and the ids of the edited steps that stay finished.
    pub fn preview_retry(
        mut self,
        pipeline: &Pipeline,
        options: &RetryOptions,
        is_claimed: bool,
        now: Timestamp,
    ) -> Result<(Self, Vec<String>)> {
        self.require_retryable(self.attempt, options)?;
        let kept_ids = self.prepare_retry(pipeline, options, is_claimed, now)?;
        Ok((self, kept_ids))
    }

    /// What a completed attempt still needs. It depends only on the record, so it can resume after a crash.
    pub fn list_pending_effects(&self, now: Timestamp) -> Vec<Effect> {
        let Some(completion) = &self.completion else { return Vec::new() };
        let (releases_claim, is_retried, last_effect) = match completion.next_action {
            NextAction::Finished | NextAction::Abandoned => (true, false, Some(Effect::CloseAttempt)),
            NextAction::Held => (false, false, Some(Effect::CloseAttempt)),
            NextAction::RetryAt(time) => (false, true, (time <= now).then_some(Effect::Retry)),
        };
        let mut effects = Vec::from_iter((releases_claim && self.batch.is_some()).then_some(Effect::CommitCheckpoint));
        if !completion.settled {
            // A job is left running only for the attempt that will follow it.
            effects.extend((!is_retried).then_some(Effect::CancelOperations));
            effects.extend([Effect::AppendJournal, Effect::Announce]);
            effects.extend((completion.outcome == Outcome::Succeeded).then_some(Effect::StartFollowers));
            effects.push(Effect::MarkSettled);
        }
        if self.owes_skip_alert {
            effects.extend([Effect::AppendJournal, Effect::AnnounceSkip]);
        }
        effects.extend(last_effect);
        effects
    }

    /// Fails with `Superseded` unless `attempt` is the current one and has not ended.
    pub fn require_active_attempt(&self, attempt: u32) -> Result<()> {
        if self.attempt == attempt && self.completion.is_none() { Ok(()) } else { Err(self.build_superseded_error()) }
    }

    /// The record of `step`. Fails with `Superseded` if a reset has removed it.
    pub fn get_step_record_mut(&mut self, step: &Step) -> Result<&mut StepRecord> {
        let index = self.steps.iter().position(|record| record.fingerprint == step.fingerprint);
        let index = index.ok_or_else(|| self.build_superseded_error())?;
        Ok(&mut self.steps[index])
    }

    fn build_superseded_error(&self) -> Error {
        ErrorKind::Superseded
            .with_message(format!("this execution no longer owns the run {}", self.id))
            .with_fix(format!("see `lakegate show {}`", self.id))
    }

    fn take_ownership(&mut self, execution: &Execution) -> Result<()> {
        if self.owner != execution.name
            || self.get_next_action() == Some(NextAction::Abandoned)
            || execution.redrives < self.redrives
        {
            return Err(self.build_superseded_error());
        }
        if execution.redrives > self.redrives {
            self.begin_next_attempt();
            self.redrives = execution.redrives;
        }
        self.require_active_attempt(self.attempt)
    }

    fn finish_step(&mut self, attempt: u32, step: &Step, result: &StepResult, now: Timestamp) -> Result<()> {
        self.require_active_attempt(attempt)?;
        let record = self.get_step_record_mut(step)?;
        // Of two concurrent invocations, the first to finish wins.
        if !record.has_succeeded() {
            record.values.clone_from(&result.values);
            record.quarantined_keys.clone_from(&result.quarantined_keys);
            record.comparisons.clone_from(&result.comparisons);
            record.manifest = result.manifest.clone().or(record.manifest.take());
            (record.report, record.error) = (result.report.clone(), result.breach.clone());
            (record.progress, record.finished) = (StepProgress::Empty, result.breach.is_none().then_some(now));
            let leftovers = if record.has_succeeded() { record.deliver_outputs() } else { Vec::new() };
            leftovers.iter().for_each(|output| self.add_warning(output.describe_leftover()));
            self.skipped.clone_from(&result.skipped);
        }
        Ok(())
    }

    fn complete_attempt(&mut self, pipeline: &Pipeline, error: Option<&Error>, now: Timestamp) {
        let Some(error) = error.cloned() else {
            let outputs = self.steps.iter().flat_map(|record| &record.outputs).filter(|output| !output.is_delivered);
            let leftovers: Vec<String> = outputs.map(OutputDirectory::describe_leftover).collect();
            leftovers.into_iter().for_each(|warning| self.add_warning(warning));
            let outcome = if self.skipped.is_some() { Outcome::Skipped } else { Outcome::Succeeded };
            self.completion = Some(RunCompletion { outcome, ..RunCompletion::new(None, NextAction::Finished, now) });
            return;
        };
        let mut unfinished =
            self.steps.iter().rev().filter(|step| !step.has_succeeded() && step.attempt == self.attempt);
        let failed = unfinished.clone().find(|step| step.error.as_ref().is_some_and(|own| own.kind == error.kind));
        let failed_step = failed.or(unfinished.next()).map(|step| step.id.clone());
        let is_undelivered = self.batch.is_some() && !self.list_undelivered_steps(pipeline).is_empty();
        let completion = if error.kind.is_transient() && (is_undelivered || self.attempt < MAX_AUTOMATIC_ATTEMPTS) {
            let delay = DurationSeconds::from_minutes(1 << (self.attempt - 1).min(6));
            RunCompletion::new(Some(error), NextAction::RetryAt(now + delay.to_signed_duration()), now)
        } else {
            let next_action = if is_undelivered { NextAction::Held } else { NextAction::Finished };
            RunCompletion::new(Some(self.add_unresolved_writes(error, failed_step.as_deref())), next_action, now)
        };
        self.completion = Some(RunCompletion { failed_step, ..completion });
    }

    /// A batch stays held, so that `retry` can resume it if the pipeline comes back within `keep_files`.
    fn abort_unfinished(&mut self, cause: &str, now: Timestamp) {
        if matches!(self.get_next_action(), None | Some(NextAction::RetryAt(_))) {
            let error = ErrorKind::Aborted.with_message(cause);
            let next_action = if self.batch.is_some() { NextAction::Held } else { NextAction::Finished };
            self.completion = Some(RunCompletion::new(Some(error), next_action, now));
        }
    }

    fn abort_removed(&mut self, now: Timestamp) -> Vec<Effect> {
        self.abort_unfinished("the pipeline was removed from the deployment", now);
        let release = (self.get_next_action() != Some(NextAction::Held)).then_some(Effect::CommitCheckpoint);
        release.into_iter().chain([Effect::CancelOperations, Effect::AppendJournal, Effect::Announce]).collect()
    }

    fn require_retryable(&self, attempt: u32, options: &RetryOptions) -> Result<()> {
        let completion = self.completion.as_ref().filter(|_| self.attempt == attempt);
        let completion = completion.ok_or_else(|| self.id.build_active_error())?;
        if completion.next_action == NextAction::Abandoned {
            return Err(Error::invalid(format!("{} was given up", self.id))
                .with_fix("start a new run with `lakegate run`, or for a table with `lakegate resync`"));
        }
        if completion.outcome == Outcome::Succeeded && options.from.is_none() {
            return Err(
                Error::invalid(format!("{} succeeded", self.id)).with_fix("to do part of it again, pass --from STEP")
            );
        }
        Ok(())
    }

    fn abandon_run(&mut self, requires_copy: bool) -> Result<()> {
        let (id, lacks_copy) = (&self.id, self.batch.is_some() && !self.is_batch_extracted());
        let completion = self.completion.as_mut().ok_or_else(|| id.build_active_error())?;
        if completion.outcome != Outcome::Failed {
            return Err(Error::invalid(format!("{id} {}, so there is nothing to give up", completion.outcome)));
        }
        if requires_copy && lacks_copy {
            return Err(Error::invalid(format!(
                "{id} made no batch, so giving it up would drop its rows without a copy"
            ))
            .with_fix("fix the cause and `lakegate retry`; `as_text`, `exclude` and `where` get past bad values"));
        }
        completion.next_action = NextAction::Abandoned;
        Ok(())
    }

    /// Whether the work bucket has the rows of the batch.
    pub fn is_batch_extracted(&self) -> bool {
        self.find_step_by_id(EXTRACT).is_some_and(StepRecord::has_succeeded)
    }
}

#[cfg(test)]
pub(crate) mod tests;
