//! Binary COPY's rows, gathered into record batches.

use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::{Schema, SchemaRef};
use lakegate_core::{Error, ErrorKind, Result, truncate_text};

use crate::{
    HEADER_BYTES,
    copy::{
        CopyOptions,
        column::{ColumnDecoder, DecodeError, MALFORMED, read_next_value},
        types::ColumnPlan,
    },
};

/// Small enough to stay in the processor's cache between decoding and encoding.
const BATCH_BYTES: usize = 512 << 10;
/// The start of a binary COPY.
pub const SIGNATURE: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";

/// The bytes of input that fill a record batch. A wide table needs more, for each column to get a fair run of values.
pub fn compute_batch_bytes(column_count: usize) -> usize {
    BATCH_BYTES.max(column_count * 8192)
}

/// The error for a value of the column `name` of `subject`, in the row that `row` describes.
pub fn build_value_error(name: &str, subject: &str, cause: DecodeError, row: &str) -> Error {
    ErrorKind::ValueOutOfRange
        .with_message(format!(
            "column `{name}` of {subject} holds {cause} in {row}, which its Parquet type cannot hold"
        ))
        .with_fix(format!("fix the row, or deliver the column as text with `as_text: [{name}]` (in a query, cast it)"))
}

/// Accumulates rows until they fill a record batch.
pub struct RowDecoder<'a> {
    plans: &'a [ColumnPlan],
    options: &'a CopyOptions,
    schema: SchemaRef,
    columns: Vec<ColumnDecoder>,
    bytes: usize,
    count: u64,
    has_ended: bool,
}

impl<'a> RowDecoder<'a> {
    /// A decoder for the columns of `plans`.
    pub fn new(plans: &'a [ColumnPlan], options: &'a CopyOptions) -> Self {
        let schema = Arc::new(Schema::new(plans.iter().map(|plan| plan.field.clone()).collect::<Vec<_>>()));
        let columns = plans.iter().map(|plan| ColumnDecoder::new(&plan.wire)).collect();
        Self { plans, options, schema, columns, bytes: 0, count: 0, has_ended: false }
    }

    /// Takes whole rows, with a message header between each and the next.
    pub fn push_chunk(&mut self, mut chunk: &[u8]) -> Result<()> {
        self.bytes += chunk.len();
        if self.count == 0 {
            chunk = chunk.strip_prefix(SIGNATURE).unwrap_or(chunk);
        }
        while let Some((fields, row)) = chunk.split_first_chunk() {
            let mut rest = row;
            match usize::try_from(i16::from_be_bytes(*fields)) {
                Err(_) => self.has_ended = true,
                Ok(fields) if fields == self.columns.len() => {
                    self.count += 1;
                    for (index, column) in self.columns.iter_mut().enumerate() {
                        if let Err(decode_error) =
                            read_next_value(&mut rest).ok_or(MALFORMED).and_then(|value| column.push_value(value))
                        {
                            return Err(self.build_decode_error(index, decode_error, row));
                        }
                    }
                }
                Ok(_) => return Err(Error::internal("a row of the COPY has the wrong number of columns")),
            }
            chunk = rest.get(HEADER_BYTES..).unwrap_or_default();
        }
        Ok(())
    }

    /// Whether the rows so far fill a batch.
    pub fn is_full(&self) -> bool {
        self.bytes >= compute_batch_bytes(self.columns.len())
    }

    /// The rows since the last batch.
    pub fn take_batch(&mut self) -> Result<RecordBatch> {
        self.bytes = 0;
        let columns = self.columns.iter_mut().map(ColumnDecoder::take_array).collect::<Result<_, _>>();
        columns.and_then(|columns| RecordBatch::try_new(self.schema.clone(), columns)).map_err(Error::internal)
    }

    /// The last batch. Fails if the COPY's trailer is missing.
    pub fn finish(mut self) -> Result<RecordBatch> {
        if self.has_ended { self.take_batch() } else { Err(Error::unavailable("the COPY ended early")) }
    }

    #[cold]
    fn build_decode_error(&self, column: usize, decode_error: DecodeError, row: &[u8]) -> Error {
        build_value_error(self.plans[column].field.name(), &self.options.subject, decode_error, &self.describe_row(row))
    }

    /// The row by its key, or failing that by its number.
    fn describe_row(&self, mut row: &[u8]) -> String {
        let part = |plan: &ColumnPlan| {
            let value = read_next_value(&mut row)?;
            let mut column = ColumnDecoder::new(&plan.wire);
            self.options.key.contains(plan.field.name()).then(|| column.push_value(value).ok())??;
            let text = lakegate_columnar::text::format_strings(&column.take_array().ok()?).ok()?.pop()?;
            Some(format!("{} = {}", plan.field.name(), truncate_text(text.as_deref().unwrap_or("NULL"), 100)))
        };
        let key: Vec<String> = self.plans.iter().filter_map(part).collect();
        if key.is_empty() {
            format!("row {} (there is no key to name it by)", self.count)
        } else {
            format!("the row with {}", key.join(", "))
        }
    }
}
