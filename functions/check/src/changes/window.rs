//! The parts of a table that are on disk at once. A table that does not fit is read in windows, from its end.

use arrow_array::BooleanArray;
use arrow_buffer::{BooleanBuffer, BooleanBufferBuilder};
use arrow_select::filter::filter_record_batch;
use lakegate_columnar::{
    RecordBatchSink,
    fold::{Fold, fold_changes, visit_changes},
    read_parquet,
};
use lakegate_core::{Error, Result};
use lakegate_runtime::{PartWriter, StepContext};
use lakegate_state::{
    capture::{ManifestTable, OPERATION_COLUMN, Operation},
    source::Part,
};
use tempfile::TempPath;

use crate::inputs::download_parts;

/// Consecutive parts of a table, folded together with the changes that follow them.
pub struct Window<'a> {
    pub table: &'a ManifestTable,
    pub parts: &'a [Part],
    /// The files of `parts`, and then those of the later changes.
    pub files: Vec<TempPath>,
    /// Of the rows of `files`.
    pub fold: Fold,
    /// Whether `parts` begin with the table's first part, so that this is the last window to be read.
    pub is_final: bool,
}

impl<'a> Window<'a> {
    /// Downloads the last of `unread_parts` that take at most `max_bytes`, and at least one.
    pub async fn load(
        context: &StepContext<'_>,
        table: &'a ManifestTable,
        unread_parts: &'a [Part],
        later_changes: &[Part],
        max_bytes: u64,
    ) -> Result<Self> {
        let mut byte_count = 0;
        let fits = |part: &&Part| {
            byte_count += part.bytes;
            byte_count <= max_bytes
        };
        let start = unread_parts.len() - unread_parts.iter().rev().take_while(fits).count().max(1);
        let parts = &unread_parts[start..];
        let files = download_parts(context, parts.iter().chain(later_changes)).await?;
        Ok(Self { table, parts, fold: fold_changes(&files, table)?, files, is_final: start == 0 })
    }

    /// The files of `parts`.
    pub fn get_part_files(&self) -> &[TempPath] {
        &self.files[..self.parts.len()]
    }

    /// One bit per row of `parts`: whether it remains after the fold.
    pub fn get_remaining_rows(&self) -> BooleanBuffer {
        self.fold.rows.slice(0, self.parts.iter().map(|part| part.rows as usize).sum())
    }

    /// Stores the keys and the operations of the changes that can supersede rows of earlier parts.
    pub async fn store_later_changes(&self, context: &StepContext<'_>) -> Result<Vec<Part>> {
        let (mut flags, fold) = (BooleanBufferBuilder::new(0), &self.fold);
        visit_changes(&self.files, self.table, |change| {
            let is_upsert = !self.table.key.is_empty() && change.operation != Operation::Snapshot;
            flags.append(
                (is_upsert && fold.rows.value(change.index))
                    || fold.deletes.value(change.index)
                    || fold.truncate_index == Some(change.index),
            );
            Ok(())
        })?;
        let (flags, mut offset) = (flags.finish(), 0);
        if flags.count_set_bits() == 0 {
            return Ok(Vec::new());
        }
        let names = [self.table.get_identifying_columns(), &[OPERATION_COLUMN.into()]].concat();
        let mut writer = PartWriter::new(&context.aws.store, context.generate_unique_prefix());
        for file in &self.files {
            for rows in read_parquet(file, Some(&names))? {
                let rows = rows?;
                let mask = BooleanArray::from(flags.slice(offset, rows.num_rows()));
                offset += rows.num_rows();
                writer.write(filter_record_batch(&rows, &mask).map_err(Error::internal)?).await?;
            }
        }
        Ok(writer.finish().await?.parts)
    }
}
