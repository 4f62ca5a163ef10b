//! Under `new_rows`, the slices read the rows below the checkpoint, and those at or past it are set aside.
//!
//! A row that is updated meanwhile passes the checkpoint, and one last statement finds it in whichever slice it is.
//! A row that is deleted meanwhile either matches, or is extra, as it is from then on.

use lakegate_columnar::{CollectingSink, RecordBatchSink};
use lakegate_config::{deployment::ReconciledSource, file::NewRows};
use lakegate_connector::source::BatchSource;
use lakegate_core::{Error, ErrorKind, Result};
use lakegate_postgres::{MaskKey, Session, SourceTable, detect_key_change, replication::BlockRange};
use lakegate_sql::Dialect;
use lakegate_state::{
    pipeline::PipelineState,
    progress::SlicePlan,
    source::{BatchRange, Slice, SourceCursor, TransactionRange},
    stream::SINGLE_TABLE_OID,
};
use serde::{Deserialize, Serialize};

use super::{DescribedTable, SNAPSHOT_OBSTACLE, SourceReader, TriggerPlan, build_table_changed_error};
use crate::{Reconciliation, plan::PlannedTable};

/// The delivered rows, and their slices.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct NewRowsPlan {
    /// From the beginning to the checkpoint.
    range: TransactionRange,
    slice_plan: SlicePlan,
}

/// The rows that `state` has delivered, or why its targets need not have them.
fn get_delivered_range(state: &PipelineState) -> Result<TransactionRange, String> {
    if let Some(change) = state.source_changes.first() {
        return Err(format!("the pipeline is held: {}", change.error.message));
    }
    let checkpoint = state.checkpoint.as_ref().filter(|_| !state.stream.needs_snapshot && !state.resync);
    let SourceCursor::Transactions(cursor) = checkpoint.ok_or("its first load is not delivered yet")?;
    let identity = cursor.identity.clone().ok_or("its source has not been polled since the upgrade")?;
    Ok(TransactionRange { from: None, to: cursor.to_position(), identity })
}

/// How `source` differs from the one that `range` was delivered from.
async fn describe_source_change(source: &SourceTable<'_>, range: &TransactionRange) -> Result<Option<String>> {
    let since = TransactionRange { from: Some(range.to.clone()), ..range.clone() };
    Ok(source.detect_change_since(&BatchRange::Transactions(since)).await?.map(|change| change.error.message))
}

impl Reconciliation<'_> {
    pub(super) async fn plan_new_rows(
        &self,
        session: &Session,
        config: &NewRows,
        mask_key: Option<MaskKey>,
    ) -> Result<(PipelineState, TriggerPlan, Vec<DescribedTable>)> {
        let state = self.acquire_lease().await?;
        let range = get_delivered_range(&state).map_err(|cause| self.build_unready_error(cause))?;
        if let Some((name, key)) = config.get_mask_secret().zip(mask_key.as_ref())
            && let Some(change) = detect_key_change(&state, name, &key.compute_id())
        {
            return Err(self.build_unready_error(change.error.message));
        }
        let source = SourceTable::open(session, config, true).await?.with_mask_key(mask_key);
        if let Some(change) = describe_source_change(&source, &range).await? {
            return Err(self.build_unready_error(change));
        }
        let rows = BatchRange::Transactions(range.clone());
        let slice_plan = source.plan_slices(&rows, self.get_slice_bytes()).await?;
        let size = (source.measure_heap_bytes().await?, slice_plan.slices.len() as u64);
        let mut no_rows = CollectingSink::default();
        source.read_slice(&rows, &Slice { condition: "false".into() }, &mut no_rows).await?;

        let (schema, key) = (no_rows.get_schema()?, rows.get_key());
        if key.is_empty() || key.iter().any(|name| schema.index_of(name).is_err()) {
            return Err(ErrorKind::NoData
                .with_message(format!("{} has no delivered key to compare its rows by", range.identity.table))
                .with_fix("set the trigger's `key` to columns that it delivers"));
        }
        let [schema_name, name] = Dialect::Postgres
            .split_name(rows.get_table_name())
            .and_then(|parts| <[String; 2]>::try_from(parts).ok())
            .ok_or_else(|| Error::internal(format!("{} has no schema", rows.get_table_name())))?;
        let mut table =
            PlannedTable { oid: SINGLE_TABLE_OID, schema: schema_name, name, size, ..PlannedTable::default() };
        table.set_columns(schema.fields().iter().map(|field| field.name()), key);
        let types = schema.fields().iter().map(|field| (field.name().clone(), field.data_type().clone())).collect();
        let described = DescribedTable { table, types };
        Ok((state, TriggerPlan::NewRows(Box::new(NewRowsPlan { range, slice_plan })), vec![described]))
    }
}

impl SourceReader<'_> {
    /// Begins a transaction, provided that the source and the positions of its rows are the planned ones.
    async fn open_table(&self, plan: &NewRowsPlan) -> Result<SourceTable<'_>> {
        let ReconciledSource::NewRows(config) = &self.reconciliation.subject.source else {
            return Err(self.reconciliation.context.build_misrouted_error());
        };
        let source = SourceTable::open(&self.session, config, true).await?.with_mask_key(self.mask_key.clone());
        let rewrite = (!source.is_plan_valid(&plan.slice_plan)).then(|| "it was rewritten while it was read".into());
        match describe_source_change(&source, &plan.range).await?.or(rewrite) {
            Some(obstacle) => Err(build_table_changed_error(&obstacle)),
            None => Ok(source),
        }
    }

    /// Here `blocks` is a range of the plan's slices.
    pub(super) async fn copy_delivered_rows(
        &self,
        plan: &NewRowsPlan,
        blocks: BlockRange,
        sink: &mut dyn RecordBatchSink,
    ) -> Result<()> {
        let (slices, rows) = (&plan.slice_plan.slices, BatchRange::Transactions(plan.range.clone()));
        for slice in &slices[blocks.start as usize..blocks.end.map_or(slices.len(), |end| end as usize)] {
            self.open_table(plan).await?.read_slice(&rows, slice, sink).await?;
        }
        Ok(())
    }

    /// Copies the keys of the rows that are now at or past the planned checkpoint.
    pub(super) async fn copy_recent_keys(&self, plan: &NewRowsPlan, sink: &mut dyn RecordBatchSink) -> Result<()> {
        let state = self.reconciliation.load_subject_state().await?;
        if self.reconciliation.require_lease(&state)?.snapshot_oids.contains(&SINGLE_TABLE_OID) {
            return Err(build_table_changed_error(SNAPSHOT_OBSTACLE));
        }
        let delivered = get_delivered_range(&state).map_err(|cause| build_table_changed_error(&cause))?;
        let claimed = state.claim.iter().flat_map(|claim| &claim.batch).flat_map(|batch| &batch.range);
        let source = self.open_table(plan).await?;
        // A standby that lacks a loaded row would make it look deleted.
        if source.get_horizon() < claimed.map(BatchRange::end_position).fold(delivered.to.horizon, u64::max) {
            return Err(Error::unavailable("this standby has not caught up with the last batch"));
        }
        source.copy_rows_since(&plan.range.to, self.plan.tables[0].get_key(), sink).await
    }
}
