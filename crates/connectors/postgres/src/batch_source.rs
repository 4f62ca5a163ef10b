//! A table or view, as a source of batches.

use async_trait::async_trait;
use lakegate_columnar::RecordBatchSink;
use lakegate_connector::source::{BatchSource, PollResult};
use lakegate_core::{Error, Result};
use lakegate_state::{
    pipeline::PipelineState,
    progress::SlicePlan,
    source::{BatchRange, Slice, SourceChange},
};

use crate::{SourceTable, polling, slices};

#[async_trait(?Send)]
impl BatchSource for SourceTable<'_> {
    async fn poll_changes(&self, state: &PipelineState, max_rows: u64) -> Result<Result<PollResult, SourceChange>> {
        polling::poll_changes(self, state, max_rows).await.map_err(|error| self.explain_error(error))
    }

    async fn detect_change_since(&self, range: &BatchRange) -> Result<Option<SourceChange>> {
        let BatchRange::Transactions(range) = range;
        polling::detect_change_since(self, range).await.map_err(|error| self.explain_error(error))
    }

    async fn plan_slices(&self, range: &BatchRange, target_bytes: u64) -> Result<SlicePlan> {
        let BatchRange::Transactions(range) = range;
        slices::plan_slices(self, range, target_bytes).await.map_err(|error| self.explain_error(error))
    }

    fn is_plan_valid(&self, plan: &SlicePlan) -> bool {
        slices::has_same_files(plan, &slices::list_file_nodes(self))
    }

    async fn read_slice(&self, range: &BatchRange, slice: &Slice, sink: &mut dyn RecordBatchSink) -> Result<()> {
        let BatchRange::Transactions(range) = range;
        self.copy_selection(&self.render_select(range, &slice.condition)?, &self.list_range_columns(range)?, sink).await
    }

    async fn run_diagnostics(&self) -> Result<Option<Error>> {
        self.session
            .execute(&format!("{} LIMIT 0", self.render_select_all()?))
            .await
            .map_err(|error| self.explain_error(error))?;
        Ok(self.find_grant_advice().or(self.find_performance_advice().await?))
    }
}
