//! Under `changes`, the undelivered segments name the keys that a target may lack. The lease keeps them readable.

use std::collections::{BTreeSet, HashMap, hash_map::Entry};

use arrow_array::ArrayRef;
use futures::{StreamExt, TryStreamExt};
use lakegate_columnar::RecordBatchSink;
use lakegate_config::{deployment::ReconciledSource, file::Changes};
use lakegate_core::{Error, ErrorKind, Result};
use lakegate_postgres::{
    MaskKey, Session,
    replication::{
        BlockRange, Capture, SnapshotRead, TableColumns, decode_changed_keys, measure_snapshots,
        segment::{list_blocks, read_block},
    },
};
use lakegate_state::{
    capture::{CaptureState, CapturedTable},
    keys,
    pipeline::PipelineState,
};
use serde::{Deserialize, Serialize};

use super::{DescribedTable, Obstacles, SNAPSHOT_OBSTACLE, SourceReader, TriggerPlan, build_table_changed_error};
use crate::{Reconciliation, plan::PlannedTable};

/// The published tables, in the order of the plan's, and the first change that their targets may lack.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ChangesPlan {
    tables: Vec<CapturedTable>,
    first_segment_number: u64,
}

/// The capture of `state`, or why its segments may lack changes.
fn get_complete_capture(state: &PipelineState) -> Result<&CaptureState, String> {
    let capture = state.capture.as_ref().filter(|capture| capture.checkpoint.is_some());
    let capture = capture.ok_or("the pipeline has no replication slot yet")?;
    capture.find_hold().map_or(Ok(capture), |hold| Err(format!("the pipeline is held: {}", hold.message)))
}

impl Reconciliation<'_> {
    /// Stores all changes so far, and the catalog as it is now. It leaves creating a slot to `poll`.
    async fn capture_until_now(&self, session: &Session, settings: &Changes, mask_key: Option<&MaskKey>) -> Result<()> {
        let context = self.context;
        let key = keys::format_state_key(&self.settings.pipeline);
        let mut state = context.aws.store.read_versioned::<PipelineState>(&key).await?;
        if state.value.as_ref().and_then(|state| state.capture.as_ref()?.checkpoint.as_ref()).is_none() {
            return Ok(());
        }
        let capture = Capture {
            aws: context.aws,
            session,
            connection: self.get_postgres_connection()?,
            settings,
            metadata: &self.subject.metadata,
            mask_key,
            // Only `poll` records them.
            checked_tables: &[],
            limits: Default::default(),
            has_deployed_settings: false,
            now: context.invocation.now(),
        };
        match capture.capture_until_now(&mut state, || context.check_time_budget()).await {
            // The state now has it as a hold, whose fix names the right pipeline.
            Err(error) if error.kind == ErrorKind::SourceChanged => Ok(()),
            result => result,
        }
    }

    pub(super) async fn plan_changes(
        &self,
        session: &Session,
        settings: &Changes,
        mask_key: Option<&MaskKey>,
    ) -> Result<(PipelineState, TriggerPlan, Vec<DescribedTable>)> {
        self.capture_until_now(session, settings, mask_key).await?;
        get_complete_capture(&self.load_subject_state().await?).map_err(|cause| self.build_unready_error(cause))?;
        let state = self.acquire_lease().await?;
        let capture = get_complete_capture(&state).map_err(|cause| self.build_unready_error(cause))?;
        capture.require_settings(settings)?;
        let published: Vec<&CapturedTable> = capture.list_published_tables().collect();
        if published.is_empty() {
            return Err(self.build_unready_error("its publication has no table"));
        }
        let mut tables = Vec::new();
        for (captured, size) in published.iter().zip(measure_snapshots(session, &published).await?) {
            let (definition, columns) = (&captured.definition, TableColumns::load(session, captured, 0).await?);
            let mut table = PlannedTable {
                oid: definition.oid,
                schema: definition.schema.clone(),
                name: definition.name.clone(),
                quarantine_key: self.copy_quarantined_keys(capture, definition.oid).await?,
                size,
                obstacle: find_obstacle(captured).map(Into::into),
                ..PlannedTable::default()
            };
            let fields = columns.plans.iter().map(|plan| &plan.field);
            table.set_columns(fields.clone().map(|field| field.name()), &captured.key);
            let types = fields.map(|field| (field.name().clone(), field.data_type().clone())).collect();
            tables.push(DescribedTable { table, types });
        }
        let plan = ChangesPlan {
            tables: published.into_iter().cloned().collect(),
            first_segment_number: capture.get_first_undelivered_number(),
        };
        Ok((state, TriggerPlan::Changes(plan), tables))
    }

    /// Cleanup can delete the original once a later batch has replaced it.
    async fn copy_quarantined_keys(&self, capture: &CaptureState, oid: u32) -> Result<Option<String>> {
        let stored = capture.quarantined_keys.iter().find(|keys| keys.table_oid == oid);
        let Some(original) = stored.and_then(|keys| keys.object_key.as_ref()) else { return Ok(None) };
        let (aws, key) = (self.context.aws, format!("{}quarantined-keys", self.context.generate_unique_prefix()));
        aws.objects().copy_object(&aws.store.format_url(original), &aws.store.format_url(&key)).await?;
        Ok(Some(key))
    }
}

impl SourceReader<'_> {
    pub(super) async fn copy_published_rows(
        &self,
        plan: &ChangesPlan,
        table_index: usize,
        blocks: BlockRange,
        sink: &mut dyn RecordBatchSink,
    ) -> Result<()> {
        let read = SnapshotRead {
            columns: &TableColumns::load(&self.session, &plan.tables[table_index], 0).await?,
            blocks,
            mask_key: self.mask_key.as_ref(),
            first_sequence: 0,
            time: self.plan.started,
        };
        read.copy_values(&self.session, sink).await.map(drop)
    }

    /// Captures up to now, and decodes the keys of every segment since the plan.
    pub(super) async fn visit_segment_keys(
        &self,
        plan: &ChangesPlan,
        mut visit: impl FnMut(usize, &[ArrayRef]) -> Result<()>,
    ) -> Result<Obstacles> {
        let (reconciliation, aws) = (self.reconciliation, self.reconciliation.context.aws);
        let ReconciledSource::Changes(settings) = &reconciliation.subject.source else {
            return Err(reconciliation.context.build_misrouted_error());
        };
        reconciliation.capture_until_now(&self.session, settings, self.mask_key.as_ref()).await?;
        let state = reconciliation.load_subject_state().await?;
        let snapshot_oids = &reconciliation.require_lease(&state)?.snapshot_oids;
        let capture = get_complete_capture(&state).map_err(|cause| build_table_changed_error(&cause))?;
        let (mut obstacles, mut indices) = (Obstacles::new(), HashMap::new());
        for (index, planned) in plan.tables.iter().enumerate() {
            match find_table_change(planned, capture, snapshot_oids) {
                Some(obstacle) => obstacles.extend([(index, obstacle.into())]),
                None if self.plan.list_compared_pairs(index).is_empty() => {}
                None => indices.extend([(planned.definition.oid, index)]),
            }
        }

        let segment_keys = self.list_segment_keys(plan.first_segment_number..capture.next_segment_number).await?;
        let downloads = futures::stream::iter(segment_keys)
            .map(async |key| aws.objects().download_object(&aws.store.format_url(&key)).await);
        let (mut downloads, mut table_columns) = (std::pin::pin!(downloads.buffered(2)), HashMap::new());
        while let Some(segment) = downloads.try_next().await? {
            for location in list_blocks(segment.path())? {
                let Some(&index) = indices.get(&location.oid) else { continue };
                let columns = match table_columns.entry(index) {
                    Entry::Occupied(entry) => entry.into_mut(),
                    Entry::Vacant(entry) => {
                        entry.insert(TableColumns::load(&self.session, &plan.tables[index], 0).await?)
                    }
                };
                let block = read_block(segment.path(), location)?;
                match decode_changed_keys(columns, self.plan.tables[index].get_key(), &block)? {
                    Some(key_columns) => visit(index, &key_columns)?,
                    None => obstacles.extend([(index, "it was truncated, so all its rows are set aside".into())]),
                }
            }
        }
        Ok(obstacles)
    }

    /// The keys of the segments `numbers`, delivered or not. An upload that lost a race only repeats changes.
    async fn list_segment_keys(&self, numbers: std::ops::Range<u64>) -> Result<Vec<String>> {
        let (aws, pipeline) = (self.reconciliation.context.aws, &self.reconciliation.settings.pipeline);
        let prefix = aws.store.format_url(&keys::format_segment_prefix(pipeline));
        let objects = aws.objects().list_objects(&prefix, usize::MAX).await?.into_iter();
        let numbered = objects.filter_map(|object| Some((keys::parse_segment_number(&object.key)?, object.key)));
        let (found, segment_keys): (BTreeSet<u64>, _) = numbered.filter(|(number, _)| numbers.contains(number)).unzip();
        match numbers.into_iter().find(|number| !found.contains(number)) {
            Some(number) => Err(Error::internal(format!("the segment {number} of `{pipeline}` is gone"))),
            None => Ok(segment_keys),
        }
    }
}

/// Why no target can be expected to equal `table` now.
fn find_obstacle(table: &CapturedTable) -> Option<&'static str> {
    let lacks_key = table.key.is_empty().then_some("it has no key, which `mode: merge` needs");
    lacks_key.or(table.snapshot.as_ref().map(|_| "its snapshot is not loaded yet"))
}

/// Why the segments do not describe all that has happened to `planned`.
fn find_table_change(
    planned: &CapturedTable,
    capture: &CaptureState,
    snapshot_oids: &BTreeSet<u32>,
) -> Option<&'static str> {
    let oid = planned.definition.oid;
    let Some(current) = capture.list_published_tables().find(|table| table.definition.oid == oid) else {
        return Some("it left the publication while it was read");
    };
    if (&planned.definition, &planned.columns, &planned.key) != (&current.definition, &current.columns, &current.key) {
        return Some("it was altered, truncated or rewritten while it was read");
    }
    (current.snapshot.is_some() || snapshot_oids.contains(&oid)).then_some(SNAPSHOT_OBSTACLE)
}
