//! The column that `metadata_columns` adds to the rows of a `new_rows` trigger.

use std::sync::Arc;

use arrow_array::{Int64Array, RecordBatch};
use arrow_schema::{DataType, Field, Schema};
use async_trait::async_trait;
use lakegate_columnar::RecordBatchSink;
use lakegate_core::{Error, Result};
use lakegate_runtime::{StepContext, records};
use lakegate_state::capture::BATCH_COLUMN;

/// Appends [`BATCH_COLUMN`] to each record batch.
pub struct BatchColumnSink<'a> {
    sink: &'a mut dyn RecordBatchSink,
    batch_number: i64,
}

impl<'a> BatchColumnSink<'a> {
    /// The number is the pipeline's count of claims, which is constant while the run has the claim.
    pub async fn new(context: &StepContext<'_>, sink: &'a mut dyn RecordBatchSink) -> Result<Self> {
        let state = records::load_state(context.aws, &context.entered.id.pipeline).await?;
        crate::extract::require_claim(context, &state)?;
        Ok(Self { sink, batch_number: state.claims.cast_signed() })
    }
}

#[async_trait(?Send)]
impl RecordBatchSink for BatchColumnSink<'_> {
    async fn write(&mut self, batch: RecordBatch) -> Result<()> {
        let (schema, mut columns, row_count) = batch.into_parts();
        let mut fields = schema.fields().to_vec();
        fields.push(Field::new(BATCH_COLUMN, DataType::Int64, true).into());
        columns.push(Arc::new(Int64Array::from_value(self.batch_number, row_count)));
        self.sink.write(RecordBatch::try_new(Schema::new(fields).into(), columns).map_err(Error::internal)?).await
    }
}
