//! Folds the change log of one table: finds the rows that no later change supersedes.
//!
//! Memory holds two bits per row and the keys of one bucket. Disk holds 24 bytes per row that needs a comparison.

mod changes;
#[cfg(test)]
mod tests;

use std::{
    collections::{HashMap, HashSet},
    path::Path,
};

use arrow_buffer::{BooleanBuffer, BooleanBufferBuilder};
pub use changes::{Change, KeyHash, hash_key, visit_changes};
use lakegate_core::Result;
use lakegate_state::capture::{ManifestTable, Operation, OperationCounts};

use crate::spill::{self, Bucket};

/// The keys that are in memory at once. Their hash table takes under 40 MB.
const BUCKET_KEYS: usize = 800_000;

/// The net effect of a change log: a truncate if there is one, then `deletes`, then `rows`.
#[derive(Debug, PartialEq)]
pub struct Fold {
    /// One bit per row: whether it is a snapshot row, an insert or an update that the table has at the end.
    pub rows: BooleanBuffer,
    /// One bit per row: whether it is a delete that is the last change of its key or, without a key, cancels no row of
    /// the log. It applies to the rows of earlier batches.
    pub deletes: BooleanBuffer,
    /// The index of the last truncate. No bit before it is set.
    pub truncate_index: Option<usize>,
}

/// Folds `parts`, which are the change log of `table` in order. Rows of a table without a key are a multiset.
pub fn fold_changes(parts: &[impl AsRef<Path>], table: &ManifestTable) -> Result<Fold> {
    fold_in_buckets(parts, table, BUCKET_KEYS)
}

/// A fold in which each row counts until a comparison clears its bit.
struct FoldBuilder {
    rows: BooleanBufferBuilder,
    deletes: BooleanBufferBuilder,
    truncate_index: Option<usize>,
    /// Of the rows after the last truncate.
    counts: OperationCounts,
}

fn fold_in_buckets(parts: &[impl AsRef<Path>], table: &ManifestTable, bucket_keys: usize) -> Result<Fold> {
    let mut builder = FoldBuilder::read_operations(parts)?;
    let (counts, has_key) = (builder.counts, !table.key.is_empty());
    // Only these changes can supersede a row. A key is in two snapshot rows only if one of them has it too.
    let is_superseding =
        |operation| if has_key { operation != Operation::Snapshot } else { operation == Operation::Delete };
    let superseding_count = (counts.deletes + if has_key { counts.inserts + counts.updates } else { 0 }) as usize;
    if superseding_count > 0 {
        let (first_index, mut entry_count) =
            (builder.truncate_index.map_or(0, |index| index + 1), counts.count_rows() as usize);
        // Beside a large snapshot, only the few keys that changed need to be spilled.
        let mut changed_keys = None;
        if entry_count > bucket_keys && superseding_count <= bucket_keys {
            let keys = changed_keys.insert(HashSet::new());
            visit_changes(parts, table, |change| {
                if change.index >= first_index && is_superseding(change.operation) {
                    keys.insert(change.hash_key()?);
                }
                Ok(())
            })?;
            entry_count = superseding_count;
        }
        let mut buckets = spill::create_buckets(entry_count.div_ceil(bucket_keys))?;
        visit_changes(parts, table, |change| {
            if change.index < first_index {
                return Ok(());
            }
            let (hash, is_delete) = (change.hash_key()?, change.operation == Operation::Delete);
            let is_changed = changed_keys.as_ref().is_none_or(|keys| keys.contains(&hash));
            let value = (change.index as u64) << 1 | u64::from(is_delete);
            if is_changed { spill::add_entry(&mut buckets, &hash, value) } else { Ok(()) }
        })?;
        drop(changed_keys);
        for mut bucket in buckets {
            if has_key { builder.keep_last_changes(&mut bucket) } else { builder.cancel_equal_rows(&mut bucket) }?;
        }
    }
    Ok(Fold { rows: builder.rows.finish(), deletes: builder.deletes.finish(), truncate_index: builder.truncate_index })
}

impl FoldBuilder {
    /// Sets the bit of every row after the last truncate.
    fn read_operations(parts: &[impl AsRef<Path>]) -> Result<Self> {
        let (rows, deletes) = (BooleanBufferBuilder::new(0), BooleanBufferBuilder::new(0));
        let mut builder = Self { rows, deletes, truncate_index: None, counts: OperationCounts::default() };
        changes::visit_columns(parts, &[], |change| {
            builder.rows.append(change.operation.has_row());
            builder.deletes.append(change.operation == Operation::Delete);
            builder.counts.add_rows(change.operation, 1);
            if change.operation == Operation::Truncate {
                (builder.truncate_index.unwrap_or(0)..change.index).for_each(|index| builder.clear_row(index));
                (builder.truncate_index, builder.counts) = (Some(change.index), OperationCounts::default());
            }
            Ok(())
        })?;
        Ok(builder)
    }

    fn clear_row(&mut self, index: usize) {
        self.rows.set_bit(index, false);
        self.deletes.set_bit(index, false);
    }

    fn keep_last_changes(&mut self, bucket: &mut Bucket) -> Result<()> {
        let mut last_indices = HashMap::new();
        visit_entries(bucket, |entry| {
            if let Some(index) = last_indices.insert(entry.hash, entry.index) {
                self.clear_row(index);
            }
        })
    }

    /// Each delete cancels the oldest equal row that is left. Counts stand in for lists, as all rows can be equal.
    fn cancel_equal_rows(&mut self, bucket: &mut Bucket) -> Result<()> {
        let mut counts: HashMap<KeyHash, (u32, u32)> = HashMap::new();
        visit_entries(bucket, |entry| {
            let (row_count, cancelled_count) = counts.entry(entry.hash).or_default();
            if !entry.is_delete {
                *row_count += 1;
            } else if cancelled_count < row_count {
                *cancelled_count += 1;
                self.clear_row(entry.index);
            }
        })?;
        visit_entries(bucket, |entry| {
            if let Some((_, cancelled_count @ 1..)) = counts.get_mut(&entry.hash).filter(|_| !entry.is_delete) {
                *cancelled_count -= 1;
                self.clear_row(entry.index);
            }
        })
    }
}

/// One change of a key.
struct Entry {
    hash: KeyHash,
    /// The index of its row.
    index: usize,
    is_delete: bool,
}

fn visit_entries(bucket: &mut Bucket, mut visit: impl FnMut(Entry)) -> Result<()> {
    bucket.visit_entries(|hash, value| visit(Entry { hash, index: (value >> 1) as usize, is_delete: value & 1 == 1 }))
}
