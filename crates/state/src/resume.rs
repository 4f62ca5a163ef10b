//! Decides which steps of a run are kept and which run again when it resumes, perhaps on an edited definition.

use jiff::Timestamp;
use lakegate_config::deployment::{EXTRACT, Pipeline, Step, StepKind, StepOutline};
use lakegate_core::{Error, ErrorKind, Result};

use crate::run::{Batch, NextAction, Run, RunId, StepRecord};

/// The operator's instructions for a retry.
#[derive(Clone, Debug, Default)]
pub struct RetryOptions {
    /// This step and all later ones run again.
    pub from: Option<String>,
    /// Steps with an unknown outcome that did take effect.
    pub done: Vec<String>,
    /// Allows writing a batch again after a newer one.
    pub force: bool,
}

/// How to resolve a write whose outcome is unknown.
pub fn describe_resolution(run: &RunId, step_id: &str) -> String {
    format!(
        "check whether it took effect. If not, `lakegate retry {run} --from {step_id}` sends it again; if so, pass `--done {step_id}` instead"
    )
}

/// For each step of the new outline, the index of its counterpart in the previous one.
struct Pairing<'a> {
    previous: &'a [StepOutline],
    current: &'a [StepOutline],
    pairs: Vec<Option<usize>>,
}

impl Pairing<'_> {
    fn find_unpaired_previous(&self, kind: StepKind) -> Vec<usize> {
        let is_unpaired = |index: &usize| self.previous[*index].kind == kind && !self.pairs.contains(&Some(*index));
        (0..self.previous.len()).filter(is_unpaired).collect()
    }

    fn find_unpaired_current(&self, kind: StepKind) -> Vec<usize> {
        (0..self.current.len())
            .filter(|index| self.current[*index].kind == kind && self.pairs[*index].is_none())
            .collect()
    }

    fn pair_by(&mut self, is_same: impl Fn(&StepOutline, &StepOutline) -> bool) {
        for (index, step) in self.current.iter().enumerate() {
            let mut candidates = self.find_unpaired_previous(step.kind).into_iter();
            self.pairs[index] = self.pairs[index].or(candidates.find(|old| is_same(&self.previous[*old], step)));
        }
    }

    /// Pairs the remaining steps of each kind if there is one on each side, or if they have the same ids in order.
    fn pair_by_position(&mut self) {
        for step in self.current {
            let (previous, current) = (self.find_unpaired_previous(step.kind), self.find_unpaired_current(step.kind));
            let keeps_ids =
                previous.iter().zip(&current).all(|(old, new)| self.previous[*old].id == self.current[*new].id);
            if previous.len() == current.len() && (keeps_ids || current.len() == 1) {
                current.into_iter().zip(previous).for_each(|(new, old)| self.pairs[new] = Some(old));
            }
        }
    }
}

/// The step or the `parallel` named `from`, and all later steps.
fn find_steps_from<'a>(pipeline: &Pipeline, outline: &'a [StepOutline], from: &str) -> Result<Vec<&'a StepOutline>> {
    let group_stage = pipeline.steps.iter().position(|step| step.id == from);
    let stage =
        group_stage.or(outline.iter().find(|step| step.id == from).map(|step| step.stage)).ok_or_else(|| {
            let ids: Vec<&str> = outline.iter().map(|step| step.id.as_str()).collect();
            Error::invalid(format!("`{}` has no step `{from}`", pipeline.name()))
                .with_fix(format!("use one of {}", ids.join(", ")))
        })?;
    Ok(outline.iter().filter(|step| step.stage > stage || step.id == from || Some(step.stage) == group_stage).collect())
}

fn require_replaceable_batch(run: &Run, is_claimed: bool) -> Result<()> {
    let reached: Vec<&str> = run.steps.iter().filter(|step| step.delivers).map(|step| step.id.as_str()).collect();
    if reached.is_empty() && is_claimed && run.get_next_action() != Some(NextAction::Finished) {
        return Ok(());
    }
    Err(Error::invalid(format!("the batch of {} may have been delivered ({}), so it cannot be replaced", run.id, reached.join(", ")))
        .with_fix("retry from a later step; or `lakegate resync` reads the whole table again, and `lakegate skip` drops the batch"))
}

impl Run {
    /// Begins the attempt that the operator asked for, and returns the ids of the edited steps that stay finished.
    pub(crate) fn prepare_retry(
        &mut self,
        pipeline: &Pipeline,
        options: &RetryOptions,
        is_claimed: bool,
        now: Timestamp,
    ) -> Result<Vec<String>> {
        let outline = pipeline.build_outline();
        let rerun = options
            .from
            .as_deref()
            .map(|from| find_steps_from(pipeline, &outline, from))
            .transpose()?
            .unwrap_or_default();
        let from_stage = rerun.first().map(|step| step.stage);
        if rerun.iter().any(|step| step.id == EXTRACT || step.rules_digest.is_some()) {
            require_replaceable_batch(self, is_claimed)?;
        }
        let mut kept_ids = self.adopt_outline(&outline, from_stage)?;
        kept_ids.retain(|id| rerun.iter().all(|step| step.id != *id));
        self.resolve_writes(&options.done, from_stage, now)?;
        self.assign_new_execution();
        if options.from.as_deref() == Some(EXTRACT) {
            self.discard_batch();
        }
        self.reset_steps(&rerun);
        Ok(kept_ids)
    }

    /// The stored outline, or for a format 1 record one that is derived from the order of its step records.
    fn get_outline(&self) -> Vec<StepOutline> {
        let derive = |(stage, record): (usize, &StepRecord)| StepOutline {
            id: record.id.clone(),
            kind: record.kind,
            fingerprint: record.fingerprint.clone(),
            rules_digest: None,
            stage,
            has_explicit_id: false,
        };
        if !self.outline.is_empty() {
            return self.outline.clone();
        }
        self.steps.iter().filter(|record| record.parent_id().is_none()).enumerate().map(derive).collect()
    }

    /// Moves the step records onto `outline`, and returns the ids of the edited steps that stay finished.
    /// Steps from `rerun_stage` on are about to be reset, so it does not matter which record is theirs.
    pub(crate) fn adopt_outline(&mut self, outline: &[StepOutline], rerun_stage: Option<usize>) -> Result<Vec<String>> {
        if self.outline == outline {
            return Ok(Vec::new());
        }
        let previous = self.get_outline();
        let mut pairing = Pairing { previous: &previous, current: outline, pairs: vec![None; outline.len()] };
        pairing.pair_by(|old, new| old.rules_digest.is_some() && old.rules_digest == new.rules_digest);
        pairing.pair_by(|old, new| old.fingerprint == new.fingerprint);
        pairing.pair_by(|old, new| old.id == new.id && (new.has_explicit_id || self.outline.is_empty()));
        pairing.pair_by_position();
        self.require_unambiguous(&pairing, rerun_stage)?;

        let delivering_fingerprints: Vec<String> =
            self.steps.iter().filter(|record| record.delivers).map(|record| record.fingerprint.clone()).collect();
        let mut kept_ids = Vec::new();
        for mut record in std::mem::take(&mut self.steps) {
            let old = previous.iter().position(|step| record.belongs_to(step));
            let new = old.and_then(|old| {
                Some((&previous[old], &outline[pairing.pairs.iter().position(|pair| *pair == Some(old))?]))
            });
            match new {
                Some((old, new)) if record.parent_id().is_some() => {
                    if old.fingerprint != new.fingerprint {
                        continue;
                    }
                    record.id = record.id.replacen(&old.id, &new.id, 1);
                }
                Some((old, new)) => {
                    let is_same_quarantine = new.rules_digest.is_some()
                        && (old.rules_digest.is_some() || old.fingerprint == new.fingerprint);
                    let is_edited = match old.rules_digest {
                        Some(_) => old.rules_digest != new.rules_digest,
                        None => old.fingerprint != new.fingerprint,
                    };
                    let is_final_split = is_same_quarantine
                        && delivering_fingerprints.iter().any(|fingerprint| {
                            previous.iter().all(|step| step.fingerprint != *fingerprint || step.stage > old.stage)
                        });
                    if is_edited && record.has_succeeded() && (record.kind.is_write() || is_final_split) {
                        kept_ids.push(new.id.clone());
                    } else if is_edited && record.has_succeeded() {
                        record.reset_for_rerun();
                    }
                    if is_edited && !record.has_succeeded() && record.has_unrecorded_files() {
                        self.add_warning(format!("`{}` was edited after it began to write. If its `to` changed, delete the directory {} under the earlier one.", new.id, self.id.id));
                    }
                    (record.id, record.fingerprint) = (new.id.clone(), new.fingerprint.clone());
                }
                None if !record.has_side_effects() => continue,
                None => {
                    record.is_removed = true;
                    for output in record.outputs.iter().filter(|output| output.is_delivered) {
                        self.add_warning(format!(
                            "`{}` is no longer in the pipeline. Its files stay in {}.",
                            record.id, output.directory
                        ));
                    }
                }
            }
            self.steps.push(record);
        }
        self.outline = outline.to_vec();
        self.reset_later_checks();
        Ok(kept_ids)
    }

    /// Fails if a write that may have taken effect could be any of several edited or added steps.
    fn require_unambiguous(&self, pairing: &Pairing, rerun_stage: Option<usize>) -> Result<()> {
        for step in pairing.current.iter().filter(|step| step.kind.is_write() && step.kind != StepKind::Notify) {
            let is_candidate =
                pairing.find_unpaired_current(step.kind).iter().any(|index| pairing.current[*index] == *step)
                    && rerun_stage.is_none_or(|stage| step.stage < stage);
            let may_have_written = |old: &&StepOutline| {
                self.steps
                    .iter()
                    .any(|record| record.belongs_to(old) && (record.has_succeeded() || record.has_unknown_outcome()))
            };
            let mut unpaired =
                pairing.find_unpaired_previous(step.kind).into_iter().map(|index| &pairing.previous[index]);
            if let Some(old) = unpaired.find(may_have_written).filter(|_| is_candidate) {
                return Err(Error::invalid(format!(
                    "{} already ran the step `{}`, and after the edits it is unclear which `{}` step that is now",
                    self.id, old.id, old.kind
                ))
                .with_fix(format!(
                    "write `id: {}` on that step and deploy; if you removed it, pass `--from {}`",
                    old.id, step.id
                )));
            }
        }
        Ok(())
    }

    /// Starts the next attempt. A failed check reads its query again, and checks after a pending step run again.
    pub(crate) fn begin_next_attempt(&mut self) {
        self.attempt += 1;
        self.completion = None;
        if !self.is_batch_extracted() {
            self.discard_batch();
        }
        let failed_checks = self.steps.iter().filter(|record| !record.has_succeeded() && !record.is_removed);
        let stale_ids: Vec<String> = failed_checks.flat_map(|record| record.examines.clone()).collect();
        let was_skipped = self.skipped.take().is_some();
        self.steps
            .iter_mut()
            .filter(|record| stale_ids.contains(&record.id) || (was_skipped && record.kind.is_condition()))
            .for_each(StepRecord::reset_for_rerun);
        self.reset_later_checks();
    }

    /// Resets every check after the first pending step, and the queries that those checks read.
    fn reset_later_checks(&mut self) {
        let outline = self.get_outline();
        let is_finished = |step: &StepOutline| {
            self.steps.iter().any(|record| record.fingerprint == step.fingerprint && record.has_succeeded())
        };
        let pending_stage = outline.iter().find(|step| !is_finished(step)).map_or(usize::MAX, |step| step.stage);
        let get_stage =
            |record: &StepRecord| outline.iter().find(|step| record.belongs_to(step)).map(|step| step.stage);
        let examined_ids: Vec<String> = self.steps.iter().flat_map(|record| record.examines.clone()).collect();
        let last_delivery_stage = self
            .steps
            .iter()
            .filter(|record| record.delivers)
            .map(|record| get_stage(record).unwrap_or(usize::MAX))
            .max();
        for record in &mut self.steps {
            let is_stale_query = record.kind == StepKind::Query
                && (examined_ids.contains(&record.id) || !record.values.contains_key("path"));
            let stage = get_stage(record);
            if stage > Some(pending_stage) && (record.kind.is_check() || is_stale_query) {
                // A split whose kept rows may have been delivered is final: the check can only confirm it.
                let final_split =
                    record.manifest.take().filter(|_| record.kind == StepKind::Check && last_delivery_stage > stage);
                record.reset_for_rerun();
                record.manifest = final_split;
            }
        }
        self.steps.retain(|record| record.attempt > 0 || record.has_side_effects() || record.manifest.is_some());
    }

    /// Hands the run to a new execution.
    pub(crate) fn assign_new_execution(&mut self) {
        self.begin_next_attempt();
        self.owner = format!("{}-{}", self.id.id, self.attempt);
        self.redrives = 0;
    }

    /// Makes `extract` read the source again, from the same checkpoint.
    pub fn discard_batch(&mut self) {
        if let Some(batch) = &mut self.batch {
            *batch = Batch::default();
            self.steps.retain(|record| !record.outputs.is_empty());
            self.steps.iter_mut().for_each(StepRecord::reset_for_rerun);
        }
    }

    /// Resets `steps`, which are the step named by `--from` and all later ones.
    fn reset_steps(&mut self, steps: &[&StepOutline]) {
        self.steps
            .iter_mut()
            .filter(|record| steps.iter().any(|step| record.belongs_to(step)))
            .for_each(StepRecord::reset_for_rerun);
        self.reset_later_checks();
    }

    /// The steps that sent a write and got no response.
    pub fn find_unresolved_ids(&self) -> Vec<&str> {
        self.steps
            .iter()
            .filter(|record| record.has_unknown_outcome() && !record.is_removed)
            .map(|record| record.id.as_str())
            .collect()
    }

    /// `error` with every unresolved write named. If the execution was stopped, those are the failure.
    pub(crate) fn add_unresolved_writes(&self, error: Error, failed_step: Option<&str>) -> Error {
        let ids = self.find_unresolved_ids();
        if ids.is_empty() || (error.kind == ErrorKind::OutcomeUnknown && ids == failed_step.as_slice()) {
            return error;
        }
        let is_stopped = matches!(error.kind, ErrorKind::Aborted | ErrorKind::TimedOut);
        let kind = if is_stopped { ErrorKind::OutcomeUnknown } else { error.kind };
        let message = format!(
            "{}\nOutcomeUnknown: the write of `{}` was sent and may have taken effect",
            error.message,
            ids.join("` and of `")
        );
        let fix = describe_resolution(&self.id, if let [id] = ids[..] { id } else { "STEP" });
        kind.with_message(message).with_fix(
            error
                .fix
                .filter(|_| kind != ErrorKind::OutcomeUnknown)
                .map_or(fix.clone(), |own| format!("{own}. Also {fix}")),
        )
    }

    /// Records that the writes of `done_ids` took effect. Naming a later step with `--from` says the same of a
    /// single unresolved step, but not of several: each needs the operator's own verdict.
    fn resolve_writes(&mut self, done_ids: &[String], from_stage: Option<usize>, now: Timestamp) -> Result<()> {
        let unresolved = self.find_unresolved_ids();
        if let Some(id) = done_ids.iter().find(|id| !unresolved.contains(&id.as_str())) {
            let fix = if unresolved.is_empty() {
                "leave out --done".into()
            } else {
                format!("use one of {}", unresolved.join(", "))
            };
            return Err(Error::invalid(format!("--done names `{id}`, which is not a step with an unknown outcome"))
                .with_fix(fix));
        }
        let is_earlier = |id: &&str| self.outline.iter().any(|step| step.id == *id && Some(step.stage) < from_stage);
        let earlier: Vec<String> = unresolved.into_iter().filter(is_earlier).map(Into::into).collect();
        if earlier.len() > 1 && !earlier.iter().all(|id| done_ids.contains(id)) {
            return Err(Error::invalid(format!("the outcomes of {} are all unknown", earlier.join(" and ")))
                .with_fix("resolve each: `--done STEP` if its write took effect, `--from STEP` to send it again"));
        }
        for record in &mut self.steps {
            if record.has_unknown_outcome() && (done_ids.contains(&record.id) || earlier.contains(&record.id)) {
                (record.finished, record.error) = (Some(now), None);
            }
        }
        Ok(())
    }

    /// Finds or creates the record of `step` for this attempt. The last record of an id is the current one.
    pub fn begin_step(&mut self, step: &Step, now: Timestamp) {
        let index = self.steps.iter().position(|record| record.fingerprint == step.fingerprint);
        if let Some(record) = index.map(|index| &self.steps[index])
            && (record.has_succeeded() || record.attempt == self.attempt)
            && !record.is_removed
            && self.find_step_by_id(&step.id) == Some(record)
        {
            return;
        }
        let fresh = StepRecord::new(step, self.attempt, now);
        let mut record = match index.map(|index| self.steps.remove(index)) {
            Some(done) if done.has_succeeded() => StepRecord { id: step.id.clone(), is_removed: false, ..done },
            Some(StepRecord { operations, delivers, outputs, manifest, .. }) => {
                StepRecord { operations, delivers, outputs, manifest, ..fresh }
            }
            None => fresh,
        };
        // `load` sets it before its first commit, so that a batch that it holds can be extracted again.
        record.delivers |= record.kind.is_write() && record.kind != StepKind::Load && step.action.is_delivery();
        self.steps.push(record);
    }
}
