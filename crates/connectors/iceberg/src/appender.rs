//! Turns the rows of a batch into data files of a table's layout.

use arrow_array::{Array, RecordBatch, new_null_array};
use arrow_schema::SchemaRef;
use futures::{StreamExt, TryStreamExt};
use lakegate_columnar::text::describe_key;
use lakegate_config::file::Transform;
use lakegate_core::{Error, ErrorKind, Result};

use crate::{
    Column, Table,
    datum::Datum,
    evolution::Layout,
    manifest::ContentFile,
    partition::{Partition, apply_transform},
    schema::{Primitive, build_arrow_schema},
    sorter::PartitionSorter,
    writer::FileWriter,
};

/// Bounds the size of a manifest entry. Key columns have metrics in any position.
const MAX_MEASURED_COLUMNS: usize = 64;
const MAX_PARTITIONS: usize = 10_000;
const PARTITION_CONCURRENCY: usize = 4;
const MAX_SPILLED_BYTES: u64 = 2 << 30;

/// Writes rows under one layout.
pub struct Appender {
    options: FileOptions,
    schema: SchemaRef,
    columns: Vec<Column>,
    key: Vec<String>,
    /// For each partition field, its transform, and the index and the type of its column.
    partitioning: Vec<(Transform, usize, Primitive)>,
    sorter: PartitionSorter,
    /// Takes the rows of a table without partitions, in place of `sorter`.
    unpartitioned: FileSeries,
    files: Vec<ContentFile>,
}

/// What all files of an appender share.
struct FileOptions {
    batch_number: u64,
    spec_id: i32,
    measured_columns: Vec<Column>,
}

/// The files of one partition, each begun when the previous one is full.
#[derive(Default)]
struct FileSeries {
    writer: Option<FileWriter>,
    files: Vec<ContentFile>,
}

impl Appender {
    /// `key` names the source columns that identify a row.
    pub fn new(layout: &Layout, key: &[String], batch_number: u64) -> Result<Self> {
        let columns = &layout.schema.fields;
        let resolve_field = |field: &crate::partition::PartitionField| {
            let index = columns.iter().position(|column| column.id == field.source_id)?;
            Some((field.parse_transform()?, index, columns[index].kind.as_primitive()?))
        };
        let partitioning = layout.spec.fields.iter().map(resolve_field).collect::<Option<_>>();
        let is_measured = |(index, column): &(usize, &Column)| {
            *index < MAX_MEASURED_COLUMNS || key.iter().any(|name| column.has_name(name))
        };
        let measured_columns =
            columns.iter().enumerate().filter(is_measured).map(|(_, column)| column.clone()).collect();
        Ok(Self {
            options: FileOptions { batch_number, spec_id: layout.spec.spec_id, measured_columns },
            schema: build_arrow_schema(columns)?,
            columns: columns.clone(),
            key: key.into(),
            partitioning: partitioning
                .ok_or_else(|| Error::invalid("the target has a partition field that Lakegate does not handle"))?,
            sorter: PartitionSorter::default(),
            unpartitioned: FileSeries::default(),
            files: Vec::new(),
        })
    }

    /// Writes the columns of `rows` that the table has.
    pub async fn append_rows(&mut self, table: &Table<'_>, rows: &RecordBatch) -> Result<()> {
        if rows.num_rows() == 0 {
            return Ok(());
        }
        let batch = self.convert_rows(rows)?;
        if self.partitioning.is_empty() {
            return self.unpartitioned.write_rows(table, &self.options, &batch).await;
        }
        self.sorter.add_rows(batch.clone(), |row, partition| {
            for &(transform, index, kind) in &self.partitioning {
                let build_error = || {
                    let (name, key) = (&self.columns[index].name, describe_key(rows, &self.key, row));
                    ErrorKind::ValueOutOfRange
                        .with_message(format!(
                            "the partition field {transform} cannot hold the value of `{name}` in the row with {key}"
                        ))
                        .with_fix("correct the row and run `lakegate retry --from extract`, or change `partition_by`")
                };
                let apply = |value| apply_transform(transform, kind, value).ok_or_else(build_error);
                partition.push(Datum::from_array(batch.column(index), row).map(apply).transpose()?);
            }
            Ok(())
        })?;
        if self.sorter.count_partitions() > MAX_PARTITIONS {
            return Err(Error::invalid(format!("the batch has more than the limit of {MAX_PARTITIONS} partitions"))
                .with_fix("make `partition_by` coarser, as with month(column) or bucket(column, 16); deploy, and run `lakegate retry`"));
        }
        if self.sorter.count_spilled_bytes() >= MAX_SPILLED_BYTES { self.write_partitions(table).await } else { Ok(()) }
    }

    /// Completes the files, and returns them.
    pub async fn finish(mut self, table: &Table<'_>) -> Result<Vec<ContentFile>> {
        self.write_partitions(table).await?;
        self.files.extend(self.unpartitioned.finish(&self.options, &Partition::new()).await?);
        Ok(self.files)
    }

    fn convert_rows(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        let (mut arrays, fields) = (Vec::new(), rows.schema_ref().fields());
        for (column, field) in self.columns.iter().zip(self.schema.fields()) {
            let index = fields.iter().position(|field| *field.name() == column.name);
            let array = match index.or_else(|| fields.iter().position(|field| column.has_name(field.name()))) {
                Some(index) => arrow_cast::cast(rows.column(index), field.data_type()).map_err(Error::internal)?,
                None => new_null_array(field.data_type(), rows.num_rows()),
            };
            if column.required
                && let Some(row) = (0..array.len()).find(|row| array.is_null(*row))
            {
                let key = describe_key(rows, &self.key, row);
                return Err(ErrorKind::ValueOutOfRange
                    .with_message(format!("the required column `{}` cannot hold the NULL in the row with {key}", column.name))
                    .with_fix("drop the NOT NULL of the target's column and run `lakegate retry`, or correct the row and add `--from extract`"));
            }
            arrays.push(array);
        }
        RecordBatch::try_new(self.schema.clone(), arrays).map_err(Error::internal)
    }

    async fn write_partitions(&mut self, table: &Table<'_>) -> Result<()> {
        let sorter = std::mem::take(&mut self.sorter);
        let writes = futures::stream::iter(sorter.list_partitions()).map(async |(partition, batches)| {
            let mut series = FileSeries::default();
            for batch in batches {
                series.write_rows(table, &self.options, &batch?).await?;
            }
            series.finish(&self.options, partition).await
        });
        let files: Vec<ContentFile> = writes.buffered(PARTITION_CONCURRENCY).try_concat().await?;
        self.files.extend(files);
        Ok(())
    }
}

impl FileSeries {
    async fn write_rows(&mut self, table: &Table<'_>, options: &FileOptions, batch: &RecordBatch) -> Result<()> {
        let generate_path = || table.generate_path("data", options.batch_number, ".parquet");
        let writer = match &mut self.writer {
            Some(writer) => writer,
            none => none.insert(FileWriter::new(&table.objects, generate_path(), batch)?),
        };
        writer.write_rows(batch).await?;
        if writer.is_full() { self.close_file(options).await } else { Ok(()) }
    }

    async fn close_file(&mut self, options: &FileOptions) -> Result<()> {
        if let Some(writer) = self.writer.take() {
            self.files.push(writer.finish(&options.measured_columns).await?);
        }
        Ok(())
    }

    async fn finish(mut self, options: &FileOptions, partition: &Partition) -> Result<Vec<ContentFile>> {
        self.close_file(options).await?;
        let add_partition = |file| ContentFile { spec_id: options.spec_id, partition: partition.clone(), ..file };
        Ok(self.files.into_iter().map(add_partition).collect())
    }
}
