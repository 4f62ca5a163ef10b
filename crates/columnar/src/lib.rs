//! Rows in flight are Arrow record batches; rows at rest are Parquet parts in the work bucket.

mod compatibility;
mod encode;
mod encoding;
pub mod fold;
pub mod hash;
mod metadata;
mod parse;
mod read;
pub mod spill;
pub mod text;

use arrow_array::RecordBatch;
use arrow_schema::{DataType, SchemaRef};
use async_trait::async_trait;
pub use encode::{FileSink, ParquetEncoder};
use lakegate_core::{Error, Result};
pub use metadata::{add_locales, add_source_type, build_text_field, describe_column, get_column_type};
pub use parse::{TextBatchBuilder, cast_column};
pub use read::{
    DataFile, FileLayout, TextTable, convert_read_error, read_batches, read_parquet, read_row_groups, read_schema,
};

/// A destination for record batches.
#[async_trait(?Send)]
pub trait RecordBatchSink {
    /// Called at least once, so that even no rows have a schema.
    async fn write(&mut self, batch: RecordBatch) -> Result<()>;
}

/// Keeps a result that is known to be small.
#[derive(Default)]
pub struct CollectingSink(pub Vec<RecordBatch>);

#[async_trait(?Send)]
impl RecordBatchSink for CollectingSink {
    async fn write(&mut self, batch: RecordBatch) -> Result<()> {
        self.0.push(batch);
        Ok(())
    }
}

impl CollectingSink {
    /// The schema of the first batch. Fails if there is none.
    pub fn get_schema(&self) -> Result<SchemaRef> {
        self.0.first().map(RecordBatch::schema).ok_or_else(|| Error::invalid("the statement gave no result"))
    }
}

/// Microseconds, which is what Spark reads. Only an instant carries the UTC flag.
pub fn build_timestamp_type(is_instant: bool) -> DataType {
    DataType::Timestamp(arrow_schema::TimeUnit::Microsecond, is_instant.then(|| "+00:00".into()))
}

/// Parquet and its readers need each column to have a name of its own.
pub fn require_distinct_names<'a>(names: impl IntoIterator<Item = &'a str>) -> Result<()> {
    let mut seen = std::collections::HashSet::new();
    match names.into_iter().find(|name| !seen.insert(*name)) {
        Some(name) => {
            Err(Error::invalid(format!("two columns are named `{name}`")).with_fix("rename one, in SQL with AS"))
        }
        None => Ok(()),
    }
}

/// `decimal(12, 2)` as its Arrow type, if Parquet's readers can hold it.
pub fn parse_decimal_type(type_text: &str) -> Option<DataType> {
    let (precision, scale) = type_text.split_once('(')?.1.strip_suffix(')')?.split_once(',')?;
    Some(DataType::Decimal128(
        precision.trim().parse().ok().filter(|digits| *digits <= 38)?,
        scale.trim().parse().ok()?,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decimal_type_needs_a_scale_and_at_most_38_digits() {
        assert_eq!(parse_decimal_type("decimal(12, 2)"), Some(DataType::Decimal128(12, 2)));
        assert_eq!(["decimal(39,0)", "decimal(12)", "decimal"].map(parse_decimal_type), [None, None, None]);
    }

    #[test]
    fn duplicate_column_name_is_rejected() {
        assert_eq!(require_distinct_names(["a", "A", "a"]).unwrap_err().message, "two columns are named `a`");
    }
}
