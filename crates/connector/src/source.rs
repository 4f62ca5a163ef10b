//! The interface of a source of batches.

use async_trait::async_trait;
use lakegate_columnar::RecordBatchSink;
use lakegate_core::{Error, Result};
use lakegate_state::{
    pipeline::PipelineState,
    progress::SlicePlan,
    source::{BatchRange, Slice, SourceChange},
};

/// A source in one consistent snapshot.
#[async_trait(?Send)]
pub trait BatchSource {
    /// The range from the checkpoint of `state` to now, or the change that stops the pipeline.
    /// Counting may stop at `max_rows`.
    async fn poll_changes(&self, state: &PipelineState, max_rows: u64) -> Result<Result<PollResult, SourceChange>>;

    /// The change of the source, if any, that invalidates `range`.
    async fn detect_change_since(&self, range: &BatchRange) -> Result<Option<SourceChange>>;

    /// Splits `range` into slices of about `target_bytes`, which can be read in different snapshots.
    async fn plan_slices(&self, range: &BatchRange, target_bytes: u64) -> Result<SlicePlan>;

    /// Whether the slices of `plan` still cover every row once.
    fn is_plan_valid(&self, plan: &SlicePlan) -> bool;

    /// Writes the rows of one slice of `range` to `sink`.
    async fn read_slice(&self, range: &BatchRange, slice: &Slice, sink: &mut dyn RecordBatchSink) -> Result<()>;

    /// Fails if the source cannot be read. Otherwise returns any advice for `lakegate doctor`.
    async fn run_diagnostics(&self) -> Result<Option<Error>>;
}

/// What a poll found after the checkpoint.
#[derive(Clone)]
pub struct PollResult {
    pub range: BatchRange,
    pub status: ChangeStatus,
    /// Changes that do not stop the pipeline and become warnings.
    pub notices: Vec<String>,
    /// Rows of earlier batches have values in a column that those batches lacked.
    pub has_backfilled_column: bool,
}

/// Whether a range has rows to read.
#[derive(Clone, Debug, PartialEq)]
pub enum ChangeStatus {
    Nothing,
    /// The number of rows in the range, counted at least to `max_rows`.
    Rows(u64),
    /// Committed rows that cannot be read yet, and the cause.
    Blocked(String),
    /// The server is a standby that has not reached the checkpoint.
    Lagging,
}
