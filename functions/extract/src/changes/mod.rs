//! Makes a batch of changes: the requested snapshots, and the segments that surround them.

mod assemble;
mod snapshot;

use lakegate_aws::Versioned;
use lakegate_config::file::{Changes, Connection, PostgresConnection};
use lakegate_core::{Error, Result, error::Cause};
use lakegate_postgres::{
    MaskKey, Session,
    replication::{Capture, ChangeLimits},
};
use lakegate_runtime::{StepContext, StepOutcome, StepResult};
use lakegate_state::{
    capture::{CaptureState, Segment},
    keys,
    pipeline::PipelineState,
};

/// The number of segments that a batch takes.
const MAX_BATCH_SEGMENTS: usize = 1000;
/// The compressed bytes and the segments after a retry, which extends the batch so that a correction supersedes the
/// version that held it.
const EXTENDED_LIMIT: (u64, usize) = (2 << 30, 20_000);

/// What the parts of one invocation share.
struct Extraction<'a> {
    context: &'a StepContext<'a>,
    settings: &'a Changes,
    connection: &'a PostgresConnection,
    session: Session,
    mask_key: Option<MaskKey>,
    limits: ChangeLimits,
}

/// Runs the `extract` step of a `changes` pipeline, or one slice of it.
pub async fn extract_changes(
    context: &StepContext<'_>,
    settings: &Changes,
    limits: ChangeLimits,
) -> Result<StepResult, StepOutcome> {
    let Connection::Postgres(connection) = context.get_connection(&settings.connection)? else {
        return Err(context.build_misrouted_error().into());
    };
    let secrets = &context.aws.secrets;
    let (session, mask_key) = futures::try_join!(
        Session::open(secrets, connection, context.get_deadline()),
        MaskKey::load(secrets, settings.get_mask_secret())
    )?;
    let extraction = Extraction { context, settings, connection, session, mask_key, limits };
    let result = match context.slice {
        Some(index) => extraction.read_slice(index).await.map(|()| StepResult::default())?,
        None => extraction.run_step().await?,
    };
    extraction.session.close().await;
    Ok(result)
}

impl Extraction<'_> {
    async fn run_step(&self) -> Result<StepResult, StepOutcome> {
        let state_key = keys::format_state_key(&self.context.entered.id.pipeline);
        let mut state = self.context.aws.store.read_versioned(&state_key).await?;
        let capture = self.get_own_capture(&state)?;
        let is_retry = self.context.entered.attempt > 1;
        if is_retry || capture.list_snapshot_tables().next().is_some() || !self.has_mask_key_of(capture) {
            self.capture_until_now(&mut state).await?;
            // A snapshot that this capture requested can start after its window.
            let capture = self.get_deliverable_capture(&state)?;
            if capture.list_ready_snapshot_tables().count() < capture.list_snapshot_tables().count() {
                self.capture_until_now(&mut state).await?;
            }
        }
        let capture = self.get_deliverable_capture(&state)?;
        let limit = if is_retry { EXTENDED_LIMIT } else { (self.limits.batch_bytes, MAX_BATCH_SEGMENTS) };
        let mut segment_count = count_batch_segments(&capture.segments, limit);
        // A snapshot must follow every change that precedes it, so a backlog is delivered first.
        let has_backlog = segment_count < capture.segments.len();
        let batch_number = state.value.as_ref().map_or(0, |state| state.claims);
        let snapshots = self.collect_snapshots(capture, batch_number, has_backlog).await?;
        if snapshots.is_some() {
            // Every change that a slice has seen, or missed by a row's move, must be in this batch.
            self.capture_until_now(&mut state).await?;
            segment_count = usize::MAX;
        }
        let capture = self.get_deliverable_capture(&state)?;
        let segments = &capture.segments[..segment_count.min(capture.segments.len())];
        let batch = self.assemble_batch(capture, segments, snapshots.as_ref(), batch_number).await;
        // The checkpoint must cover what was read from the source, or a restore could undo it unnoticed.
        if batch.as_ref().map_or_else(|error| error.cause == Some(Cause::TableChanged), |batch| batch.has_read_source) {
            self.capture_until_now(&mut state).await?;
        }
        Ok(self.publish_batch(batch?).await?)
    }

    fn has_mask_key_of(&self, capture: &CaptureState) -> bool {
        self.mask_key.as_ref().is_none_or(|key| Some(key.compute_id()) == capture.mask_key_id)
    }

    fn get_own_capture<'s>(&self, state: &'s Versioned<PipelineState>) -> Result<&'s CaptureState> {
        let has_claim =
            |state: &&PipelineState| state.claim.as_ref().is_some_and(|claim| claim.id == self.context.entered.id);
        let capture =
            state.value.as_ref().filter(has_claim).and_then(|state| state.capture.as_ref()).ok_or_else(|| {
                Error::invalid("this run has no claim on the captured changes")
                    .with_fix("the next poll starts a run for them")
            })?;
        capture.require_settings(self.settings)?;
        Ok(capture)
    }

    fn get_deliverable_capture<'s>(&self, state: &'s Versioned<PipelineState>) -> Result<&'s CaptureState> {
        let capture = self.get_own_capture(state)?;
        // A check that was deployed after this execution began releases the stored hold, and does not run here.
        let find_own_hold = || capture.list_check_problems(&self.context.step.checked_tables).next();
        capture.find_hold().or_else(find_own_hold).map_or(Ok(capture), Err)
    }

    async fn capture_until_now(&self, state: &mut Versioned<PipelineState>) -> Result<()> {
        let capture = Capture {
            aws: self.context.aws,
            session: &self.session,
            connection: self.connection,
            settings: self.settings,
            metadata: &self.context.definition.pipeline,
            mask_key: self.mask_key.as_ref(),
            checked_tables: &self.context.step.checked_tables,
            has_deployed_settings: false,
            limits: self.limits,
            now: self.context.invocation.now(),
        };
        capture.capture_until_now(state, || self.context.check_time_budget()).await
    }
}

fn count_batch_segments(segments: &[Segment], (max_bytes, max_count): (u64, usize)) -> usize {
    let totals = segments.iter().take(max_count).scan(0, |total, segment| {
        *total += segment.bytes;
        Some(*total)
    });
    totals.take_while(|total| *total <= max_bytes).count().max(1).min(segments.len())
}

/// Makes `extract` run again if the batch was made under other settings, which may have let private values through.
pub async fn apply_current_settings(context: &StepContext<'_>, settings: &Changes) -> Result<()> {
    let run = context.get_run();
    let range = run.batch.as_ref().and_then(|batch| batch.changes.as_ref());
    if run.attempt == 1 || range.is_none_or(|range| range.settings_digest == settings.compute_settings_digest()) {
        return Ok(());
    }
    if crate::narrow::discard_undelivered_batch(context).await? {
        return Ok(());
    }
    Err(Error::invalid(format!("the trigger's `tables` changed after a step began to deliver the batch of {}", run.id))
        .with_fix(format!("`lakegate skip {}` gives it up, and takes new snapshots of its tables", run.id)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_takes_segments_up_to_a_limit_and_at_least_one() {
        let count_segments = |sizes: &[u64]| {
            let build_segment = |bytes: &u64| Segment {
                number: 0,
                key: String::new(),
                bytes: *bytes,
                change_count: 1,
                captured: Default::default(),
            };
            count_batch_segments(&sizes.iter().map(build_segment).collect::<Vec<_>>(), (10, 3))
        };
        assert_eq!([&[][..], &[11, 1], &[4, 6, 1], &[1, 1, 1, 1]].map(count_segments), [0, 1, 2, 3]);
    }
}
