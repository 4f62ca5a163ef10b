//! Plans the requested snapshots as slices, and reads them. The plan and each finished slice outlast the attempt.

use futures::{StreamExt, TryStreamExt};
use lakegate_config::deployment::MAX_SLICES;
use lakegate_core::{Error, Result, error::Cause};
use lakegate_postgres::replication::{
    Piece, SEQUENCES_PER_CHANGE, SnapshotRead, TableColumns, TransactionSnapshot, load_server_start, measure_snapshots,
    split_tables, wait_for_writers, wait_until_flushed,
};
use lakegate_runtime::{PartWriter, StepOutcome};
use lakegate_state::{
    capture::{CaptureState, CapturedTable, Operation, OperationCounts},
    keys,
    progress::SnapshotProgress,
    source::Part,
};
use serde::{Deserialize, Serialize};

use super::Extraction;
use crate::extract::compute_slice_bytes;

/// The sequence numbers that each piece reserves.
const SEQUENCES_PER_PIECE: i64 = 1 << 32;

/// The snapshots of one run.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct SnapshotPlan {
    /// The prefix of the slices' results.
    directory: String,
    attempt: u32,
    slice_mb: Option<u64>,
    batch_number: u64,
    mask_key_id: Option<String>,
    /// A restore needs a restart, and could undo what a slice has read.
    server_start: String,
    /// The segments below this number precede the snapshots, and the others are replayed over them.
    pub first_replayed_segment: u64,
    first_sequence: i64,
    pub tables: Vec<CapturedTable>,
    pieces: Vec<Piece>,
}

/// The rows of one piece.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct PieceRows {
    pub table_oid: u32,
    /// The table no longer had its planned definition.
    pub is_stale: bool,
    pub parts: Vec<Part>,
    pub counts: OperationCounts,
    /// For a table without a key, the transactions that the rows include.
    pub included: Option<TransactionSnapshot>,
}

/// A plan whose slices are all read.
pub struct Snapshots {
    pub plan: SnapshotPlan,
    pub pieces: Vec<PieceRows>,
}

impl SnapshotPlan {
    fn count_slices(&self) -> usize {
        self.pieces.last().map_or(0, |piece| piece.slice_index + 1)
    }

    fn format_slice_key(&self, index: usize) -> String {
        format!("{}slice-{index}.json", self.directory)
    }

    /// The sequence numbers that the snapshots reserve.
    pub fn count_sequences(&self) -> i64 {
        self.pieces.len() as i64 * SEQUENCES_PER_PIECE
    }
}

/// Whether slices that were read of `planned` are the snapshot that `current` asks for.
pub fn is_current(planned: &CapturedTable, current: &CapturedTable) -> bool {
    let get_request_id = |table: &CapturedTable| table.snapshot.as_ref().map(|request| request.id);
    (&planned.definition, &planned.columns, get_request_id(planned), planned.is_detached)
        == (&current.definition, &current.columns, get_request_id(current), current.is_detached)
}

impl Extraction<'_> {
    fn format_plan_key(&self) -> String {
        format!("{}extract/snapshots.json", keys::format_files_prefix(&self.context.entered.id))
    }

    /// The snapshots of this batch, or the slices that must be read first.
    pub(super) async fn collect_snapshots(
        &self,
        capture: &CaptureState,
        batch_number: u64,
        has_backlog: bool,
    ) -> Result<Option<Snapshots>, StepOutcome> {
        let store = &self.context.aws.store;
        let tables: Vec<&CapturedTable> = capture.list_ready_snapshot_tables().collect();
        if tables.is_empty() {
            return Ok(None);
        }
        let (server_start, attempt) = (load_server_start(&self.session).await?, self.context.entered.attempt);
        let mut stored = store.read_versioned::<SnapshotPlan>(&self.format_plan_key()).await?;
        // Within an attempt, a table that changes is left to the next batch, so that it cannot starve the others.
        let is_usable = |plan: &SnapshotPlan| {
            let has_same_tables = || {
                plan.tables.len() == tables.len()
                    && plan.tables.iter().zip(&tables).all(|(planned, current)| is_current(planned, current))
            };
            plan.server_start == server_start
                && (plan.attempt == attempt || (plan.slice_mb == self.settings.slice_mb && has_same_tables()))
        };
        let plan = match stored.value.clone().filter(is_usable) {
            Some(plan) => SnapshotPlan { attempt, ..plan },
            None if has_backlog => return Ok(None),
            None => self.plan_snapshots(capture, &tables, batch_number, server_start.clone()).await?,
        };
        let replaced = stored.value.clone();
        let store_plan = |slot: &mut Option<SnapshotPlan>| {
            slot.take_if(|latest| Some(&*latest) == replaced.as_ref());
            Ok(slot.get_or_insert_with(|| plan.clone()).clone())
        };
        let plan = store.update_from(&self.format_plan_key(), &mut stored, store_plan).await?;

        let reads = futures::stream::iter(0..plan.count_slices())
            .map(async |index| store.get_record(&plan.format_slice_key(index)).await);
        let mut slices: Vec<Option<Vec<PieceRows>>> = reads.buffered(16).try_collect().await?;
        if let [slice @ None] = &mut slices[..] {
            *slice = Some(self.read_pieces(&plan, 0).await?);
        }
        let missing: Vec<usize> = (0..slices.len()).filter(|index| slices[*index].is_none()).collect();
        if !missing.is_empty() {
            let progress = SnapshotProgress { slice_count: slices.len(), directory: plan.directory.clone() };
            self.context.update_progress(|stored: &mut SnapshotProgress| *stored = progress.clone()).await?;
            return Err(StepOutcome::Slices(missing));
        }
        Ok(Some(Snapshots { plan, pieces: slices.into_iter().flatten().flatten().collect() }))
    }

    async fn plan_snapshots(
        &self,
        capture: &CaptureState,
        tables: &[&CapturedTable],
        batch_number: u64,
        server_start: String,
    ) -> Result<SnapshotPlan> {
        let starts = tables.iter().filter_map(|table| table.snapshot.as_ref()?.start);
        wait_for_writers(&self.session, starts.map(|start| start.next_transaction_id).max().unwrap_or(0)).await?;
        let mut sizes = measure_snapshots(&self.session, tables).await?;
        // Without a key, only one statement's snapshot tells which changes the rows include.
        sizes
            .iter_mut()
            .zip(tables)
            .filter(|(_, table)| table.key.is_empty())
            .for_each(|((_, block_count), _)| *block_count = 1);
        Ok(SnapshotPlan {
            directory: self.context.generate_unique_prefix(),
            attempt: self.context.entered.attempt,
            slice_mb: self.settings.slice_mb,
            batch_number,
            mask_key_id: capture.mask_key_id.clone(),
            server_start,
            first_replayed_segment: capture.next_segment_number,
            first_sequence: 1 + capture.count_pending_changes() as i64 * SEQUENCES_PER_CHANGE,
            tables: tables.iter().copied().cloned().collect(),
            pieces: split_tables(&sizes, compute_slice_bytes(self.settings.slice_mb, 1), MAX_SLICES),
        })
    }

    /// Reads the slice at `index` of the run's plan, unless that was done.
    pub(super) async fn read_slice(&self, index: usize) -> Result<()> {
        let store = &self.context.aws.store;
        if let Some(plan) = store.get_record::<SnapshotPlan>(&self.format_plan_key()).await?
            && index < plan.count_slices()
            && store.get_record::<Vec<PieceRows>>(&plan.format_slice_key(index)).await?.is_none()
        {
            self.read_pieces(&plan, index).await?;
        }
        Ok(())
    }

    async fn read_pieces(&self, plan: &SnapshotPlan, slice_index: usize) -> Result<Vec<PieceRows>> {
        let (store, mut results) = (&self.context.aws.store, Vec::new());
        let is_other_key = self.mask_key.as_ref().is_some_and(|key| Some(key.compute_id()) != plan.mask_key_id);
        for (index, piece) in plan.pieces.iter().enumerate().filter(|(_, piece)| piece.slice_index == slice_index) {
            let table = &plan.tables[piece.table_index];
            let mut rows =
                PieceRows { table_oid: table.definition.oid, is_stale: is_other_key, ..PieceRows::default() };
            let read = SnapshotRead {
                columns: &TableColumns::load(&self.session, table, plan.batch_number).await?,
                blocks: piece.blocks,
                mask_key: self.mask_key.as_ref(),
                first_sequence: plan.first_sequence + index as i64 * SEQUENCES_PER_PIECE,
                time: self.context.invocation.now(),
            };
            let mut writer = PartWriter::new(store, self.context.generate_unique_prefix());
            match read.copy_rows(&self.session, &mut writer).await {
                Ok(included) => (rows.included, rows.parts) = (included, writer.finish_parts().await?),
                Err(Error { cause: Some(Cause::TableChanged), .. }) => rows.is_stale = true,
                Err(error) => return Err(error),
            }
            let truncate_count = u64::from(read.starts_with_truncate() && !rows.parts.is_empty());
            rows.counts.add_rows(Operation::Truncate, truncate_count);
            rows.counts
                .add_rows(Operation::Snapshot, rows.parts.iter().map(|part| part.rows).sum::<u64>() - truncate_count);
            results.push(rows);
        }
        wait_until_flushed(&self.session).await?;
        store.create_record(&plan.format_slice_key(slice_index), results).await
    }
}
