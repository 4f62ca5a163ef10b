//! Hashes columns on their way to a sink, so that the key never goes to Postgres.

use std::sync::Arc;

use arrow_array::{Array, ArrayRef, RecordBatch, builder::StringBuilder, cast::AsArray};
use arrow_schema::{DataType, Schema};
use async_trait::async_trait;
use lakegate_columnar::{RecordBatchSink, add_source_type, build_text_field, text::format_strings};
use lakegate_config::file::ColumnType;
use lakegate_core::{Error, Result};
use lakegate_state::column::TextType;

use crate::MaskKey;

/// Replaces the values of some columns with their hashes, and their fields with plain text.
pub struct MaskingSink<'a> {
    sink: &'a mut dyn RecordBatchSink,
    key: &'a MaskKey,
    hashed_names: &'a [String],
}

impl<'a> MaskingSink<'a> {
    /// Each of the columns `hashed_names` must have a type that [`Self::can_hash`] accepts.
    pub fn new(sink: &'a mut dyn RecordBatchSink, key: &'a MaskKey, hashed_names: &'a [String]) -> Self {
        Self { sink, key, hashed_names }
    }

    /// Whether a value of `data_type` shows its Postgres text.
    pub fn can_hash(data_type: &DataType) -> bool {
        *data_type == DataType::Utf8 || data_type.is_integer()
    }

    fn hash_column(&self, column: &ArrayRef) -> Result<ArrayRef> {
        let mut hashes = StringBuilder::with_capacity(column.len(), column.len() * 64);
        let mut append_hash = |text: Option<&str>| {
            let hash = text.map(|text| self.key.hash_value(text.as_bytes()));
            hashes.append_option(hash.as_ref().map(|hash| str::from_utf8(hash).expect("a hash is hexadecimal")));
        };
        match column.as_string_opt::<i32>() {
            Some(texts) => texts.iter().for_each(append_hash),
            None if Self::can_hash(column.data_type()) => {
                format_strings(column)?.iter().for_each(|text| append_hash(text.as_deref()));
            }
            None => return Err(Error::internal(format!("cannot hash a column of type {}", column.data_type()))),
        }
        Ok(Arc::new(hashes.finish()))
    }
}

#[async_trait(?Send)]
impl RecordBatchSink for MaskingSink<'_> {
    async fn write(&mut self, batch: RecordBatch) -> Result<()> {
        let (schema, mut columns, _) = batch.into_parts();
        let mut fields = schema.fields().to_vec();
        for name in self.hashed_names {
            let index = schema.index_of(name).map_err(Error::internal)?;
            columns[index] = self.hash_column(&columns[index])?;
            fields[index] =
                add_source_type(build_text_field(name, ColumnType::Text), "postgres", "text", TextType::Plain).into();
        }
        self.sink.write(RecordBatch::try_new(Schema::new(fields).into(), columns).map_err(Error::internal)?).await
    }
}

#[cfg(test)]
mod tests {
    use arrow_array::{Float64Array, Int32Array, StringArray};
    use futures::FutureExt;
    use lakegate_columnar::CollectingSink;

    use super::*;

    fn hash_array(column: impl Array + 'static) -> Result<Vec<Option<String>>> {
        let (mut output, key, names) = (CollectingSink::default(), MaskKey::new("key"), ["a".to_owned()]);
        let batch = RecordBatch::try_from_iter([("a", Arc::new(column) as ArrayRef)]).unwrap();
        MaskingSink::new(&mut output, &key, &names).write(batch).now_or_never().unwrap()?;
        format_strings(output.0[0].column(0))
    }

    #[test]
    fn an_integer_has_the_hash_of_its_text_and_null_stays_null() {
        let expected = [String::from_utf8(MaskKey::new("key").hash_value(b"-7").into()).ok(), None];
        assert_eq!(hash_array(StringArray::from(vec![Some("-7"), None])).unwrap(), expected);
        assert_eq!(hash_array(Int32Array::from(vec![Some(-7), None])).unwrap(), expected);
    }

    #[test]
    fn a_type_with_another_text_than_in_postgres_is_rejected() {
        assert!(hash_array(Float64Array::from(vec![1.0])).unwrap_err().message.contains("Float64"));
    }
}
