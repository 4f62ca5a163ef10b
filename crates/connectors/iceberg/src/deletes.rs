//! Position delete files. Each of ours has all the deleted rows of one data file.

use std::{collections::BTreeSet, sync::Arc};

use arrow_array::{ArrayRef, Int64Array, RecordBatch, StringArray, cast::AsArray, types::Int64Type};
use arrow_buffer::{BooleanBuffer, BooleanBufferBuilder};
use lakegate_aws::ObjectStore;
use lakegate_core::{Error, Result};

use crate::{
    Column, DataFile, KeyFilter,
    files::FileReference,
    manifest::{Content, ContentFile},
    reader::ColumnReader,
    schema::{Primitive, Type, build_arrow_schema},
    writer::FileWriter,
};

pub const PATH_COLUMN_ID: i32 = 2_147_483_546;
const POSITION_COLUMN_ID: i32 = 2_147_483_545;
const BATCH_ROWS: usize = 4096;

fn build_columns() -> [Column; 2] {
    [(PATH_COLUMN_ID, "file_path", Primitive::String), (POSITION_COLUMN_ID, "pos", Primitive::Long)]
        .map(|(id, name, kind)| Column { required: true, ..Column::new(id, name, Type::Primitive(kind)) })
}

/// One bit for each row of `file`: whether it is deleted.
pub async fn read_deleted_rows(objects: &ObjectStore, file: &DataFile) -> Result<BooleanBuffer> {
    let mut bits = BooleanBufferBuilder::new(0);
    bits.append_n(file.count_rows() as usize, false);
    for deletes in &file.deletes {
        let columns = &build_columns()[usize::from(!deletes.is_shared)..];
        let mut reader = ColumnReader::open(objects, &deletes.object, columns, &KeyFilter::default()).await?;
        while let Some((_, batch)) = reader.next_batch().await? {
            let paths = batch.column(0).as_string_opt::<i32>();
            for (row, position) in
                batch.column(columns.len() - 1).as_primitive::<Int64Type>().values().iter().enumerate()
            {
                if paths.is_none_or(|paths| paths.value(row) == file.object.path) && (*position as usize) < bits.len() {
                    bits.set_bit(*position as usize, true);
                }
            }
        }
    }
    Ok(bits.finish())
}

/// The paths of the data files in the delete file `object`.
pub async fn list_referenced_paths(objects: &ObjectStore, object: &FileReference) -> Result<BTreeSet<String>> {
    let mut reader = ColumnReader::open(objects, object, &build_columns()[..1], &KeyFilter::default()).await?;
    let mut paths = BTreeSet::new();
    while let Some((_, batch)) = reader.next_batch().await? {
        let mut values: Vec<&str> = batch.column(0).as_string::<i32>().iter().flatten().collect();
        values.dedup();
        paths.extend(values.into_iter().map(String::from));
    }
    Ok(paths)
}

/// Writes the file at `path` that deletes the rows of `target` whose bit in `deleted_rows` is set. At least one is.
pub async fn write_delete_file(
    objects: &ObjectStore,
    path: String,
    target: &ContentFile,
    deleted_rows: &BooleanBuffer,
) -> Result<ContentFile> {
    let (columns, mut positions) = (build_columns(), deleted_rows.set_indices().map(|position| position as i64));
    let (schema, paths) = (build_arrow_schema(&columns)?, StringArray::new_repeated(&target.path, BATCH_ROWS));
    let mut take_batch = || {
        let positions = Int64Array::from_iter_values(positions.by_ref().take(BATCH_ROWS));
        let arrays: Vec<ArrayRef> = vec![Arc::new(paths.slice(0, positions.len())), Arc::new(positions)];
        RecordBatch::try_new(schema.clone(), arrays).map_err(Error::internal)
    };
    let mut batch = take_batch()?;
    let mut writer = FileWriter::new(objects, path, &batch)?;
    while batch.num_rows() > 0 {
        writer.write_rows(&batch).await?;
        batch = take_batch()?;
    }
    let mut file = writer.finish(&columns[1..]).await?;
    // Readers that predate `referenced_data_file` find the target by these bounds, which must not be truncated.
    for bounds in [&mut file.metrics.lower_bounds, &mut file.metrics.upper_bounds] {
        bounds.push((PATH_COLUMN_ID, target.path.clone().into()));
    }
    Ok(ContentFile {
        content: Content::PositionDeletes,
        spec_id: target.spec_id,
        partition: target.partition.clone(),
        referenced_path: Some(target.path.clone()),
        ..file
    })
}
