//! Quarantines rows of one table in a batch of changes, and tracks their keys from batch to batch.

use arrow_buffer::{BooleanBuffer, BooleanBufferBuilder};
use lakegate_columnar::fold::visit_changes;
use lakegate_config::file::Quarantine;
use lakegate_core::Result;
use lakegate_runtime::{StepContext, StepResult, records};
use lakegate_state::{
    capture::{ManifestTable, OperationCounts, QuarantinedKeys},
    report::CheckReport,
    source::{Manifest, Part},
};
use serde::{Deserialize, Serialize};

use super::{key_set::KeySet, window::Window};
use crate::quarantine::{self, RuleFlags};

/// In place of rule names, for an earlier version of a quarantined key.
const SUPERSEDED: &str = "superseded by a quarantined version";

/// What the quarantine has made of the windows that were read.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct TableSplit {
    kept_parts: Vec<Part>,
    rejected_parts: Vec<Part>,
    rejected_counts: OperationCounts,
    /// The keys that were in quarantine before this step, less those that the batch resolves.
    earlier_keys: QuarantinedKeys,
    /// The keys that this step quarantines.
    new_keys: QuarantinedKeys,
    /// False behind another quarantine of the table. That one has resolved keys, and its own are missing from the batch.
    resolves_keys: bool,
}

impl TableSplit {
    /// The state before the first window of `table`.
    pub async fn start(context: &StepContext<'_>, table: &ManifestTable) -> Result<Self> {
        let is_own = |keys: &&QuarantinedKeys| keys.table_oid == table.oid;
        let new_keys = QuarantinedKeys { table_oid: table.oid, ..QuarantinedKeys::default() };
        if let Some(keys) = context.entered.list_quarantined_keys().filter(is_own).last() {
            return Ok(Self { earlier_keys: keys.clone(), new_keys, ..Self::default() });
        }
        let state = records::load_state(context.aws, &context.entered.id.pipeline).await?;
        let earlier_keys = state.capture.iter().flat_map(|capture| &capture.quarantined_keys).find(is_own);
        let earlier_keys = earlier_keys.unwrap_or(&new_keys).clone();
        Ok(Self { earlier_keys, new_keys, resolves_keys: true, ..Self::default() })
    }

    /// Splits the parts of `window`. `flags` has one bit per row that remains after the fold.
    pub async fn add_window(&mut self, context: &StepContext<'_>, window: &Window<'_>, flags: RuleFlags) -> Result<()> {
        let remaining = window.get_remaining_rows();
        let mut flags: RuleFlags =
            flags.into_iter().map(|(name, bits)| (name, expand_flags(&bits, &remaining))).collect();
        let mut new_keys = KeySet::load(context, &self.new_keys).await?;
        let (has_key, files) = (!window.table.key.is_empty(), window.get_part_files());
        if !flags.is_empty() {
            visit_changes(files, window.table, |change| {
                if flags.iter().any(|(_, bits)| bits.value(change.index)) {
                    new_keys.insert(change.hash_key()?, !has_key);
                    self.rejected_counts.add_rows(change.operation, 1);
                }
                Ok(())
            })?;
        }
        // Without a key, an earlier equal row must stay for the delete that cancels it.
        if has_key && !new_keys.is_empty() {
            let mut superseded = BooleanBufferBuilder::new(remaining.len());
            visit_changes(files, window.table, |change| {
                let is_superseded = change.operation.has_row()
                    && !remaining.value(change.index)
                    && new_keys.contains(&change.hash_key()?);
                superseded.append(is_superseded);
                self.rejected_counts.add_rows(change.operation, is_superseded.into());
                Ok(())
            })?;
            flags.push((SUPERSEDED.into(), superseded.finish()));
        }
        self.new_keys = new_keys.store(context).await?;
        if self.resolves_keys && self.earlier_keys.count > 0 {
            self.resolve_keys(context, window).await?;
        }
        let (kept_parts, rejected) = quarantine::split_parts(context, window.parts, files, &flags).await?;
        self.kept_parts.splice(..0, kept_parts);
        self.rejected_parts.splice(..0, rejected.parts);
        Ok(())
    }

    /// Removes from `earlier_keys` those that have a new version, or are deleted or truncated.
    async fn resolve_keys(&mut self, context: &StepContext<'_>, window: &Window<'_>) -> Result<()> {
        let fold = &window.fold;
        if fold.truncate_index.is_some() {
            self.earlier_keys = QuarantinedKeys { table_oid: window.table.oid, ..QuarantinedKeys::default() };
            return Ok(());
        }
        let mut keys = KeySet::load(context, &self.earlier_keys).await?;
        visit_changes(&window.files, window.table, |change| {
            // Each window has the deletes of the later ones, and a delete must count once.
            if (window.is_final && fold.deletes.value(change.index))
                || (!window.table.key.is_empty() && fold.rows.value(change.index))
            {
                keys.remove(&change.hash_key()?);
            }
            Ok(())
        })?;
        self.earlier_keys = keys.store(context).await?;
        Ok(())
    }

    /// Replaces the parts of the table at `table_index` of `batch` with those that were kept, and delivers the others.
    pub async fn finish(
        self,
        context: &StepContext<'_>,
        quarantine: &Quarantine,
        batch: &Manifest,
        table_index: usize,
        report: CheckReport,
    ) -> Result<StepResult> {
        let (table, mut kept) = (&batch.tables[table_index], batch.clone());
        kept.parts.retain(|part| part.table_index != table_index);
        kept.parts.extend(self.kept_parts);
        kept.tables[table_index].counts.subtract_counts(&self.rejected_counts);
        let rejected = Manifest {
            parts: self.rejected_parts.into_iter().map(|part| Part { table_index: 0, ..part }).collect(),
            tables: vec![ManifestTable { counts: self.rejected_counts, ..table.clone() }],
            ..Manifest::default()
        };
        let (subject, violating_count) = (super::format_subject(table), self.new_keys.count);
        let split = quarantine::Split { kept, rejected, violating_count, batch_rows: batch.row_count() };
        let result = quarantine::deliver_split(context, quarantine, &subject, split, report).await?;

        let mut keys = self.earlier_keys;
        if violating_count > 0 && result.breach.is_none() {
            let mut all_keys = KeySet::load(context, &keys).await?;
            all_keys.insert_all(KeySet::load(context, &self.new_keys).await?, table.key.is_empty());
            keys = all_keys.store(context).await?;
        }
        let superseded_count = self.rejected_counts.count_rows() - violating_count;
        Ok(StepResult { quarantined_keys: Some(keys), ..result }.with_value("superseded", superseded_count))
    }
}

/// Moves bit `n` of `flags` to the position of the `n`th set bit of `positions`.
fn expand_flags(flags: &BooleanBuffer, positions: &BooleanBuffer) -> BooleanBuffer {
    let mut flags = flags.iter();
    positions.iter().map(|is_set| is_set && flags.next() == Some(true)).collect()
}
