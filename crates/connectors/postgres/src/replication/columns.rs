//! The columns of one table in a batch. The stream and snapshots share them, and so give the same Parquet types.

use std::sync::Arc;

use arrow_array::{ArrayRef, Int64Array, RecordBatch, StringArray, TimestampMicrosecondArray};
use arrow_schema::{DataType, Field, Schema, SchemaRef};
use lakegate_columnar::build_timestamp_type;
use lakegate_core::{Error, Result};
use lakegate_state::capture::{
    BATCH_COLUMN, COMMIT_TIME_COLUMN, CapturedTable, ColumnDefinition, OPERATION_COLUMN, Operation, SEQUENCE_COLUMN,
    Treatment,
};
use tokio_postgres::types::{Kind, Type};

use crate::{
    Session,
    column_types::resolve_type,
    copy::{
        locale::record_locales,
        types::{ColumnPlan, WireFormat},
    },
    quote_identifier,
};

/// How `column` is selected and stored under `treatment`. The expression of a hashed column gives its text.
pub fn plan_column(column: &ColumnDefinition, treatment: Treatment) -> ColumnPlan {
    let (name, base) = (&column.identity.name, resolve_type(&column.identity));
    let kind = if column.is_enum { Kind::Enum(Vec::new()) } else { Kind::Simple };
    let item = Type::from_oid(base.oid).unwrap_or_else(|| Type::new(base.name, base.oid, kind, String::new()));
    let delimiter = if item == Type::BOX && base.array_depth == 1 { ';' } else { column.delimiter.unwrap_or(',') };
    let declared =
        (0..base.array_depth).fold(item, |item, _| Type::new(String::new(), 0, Kind::Array(item), String::new()));
    let (plan, text) =
        (ColumnPlan::new(name, &declared, base.modifier, false), ColumnPlan::new(name, &declared, base.modifier, true));
    // A cast to `text[]` can differ from the output that the stream sends, as for `inet`.
    let plan = match (&plan.wire, WireFormat::from_type(&declared, base.modifier)) {
        (WireFormat::Array(_), None) => {
            ColumnPlan { expression: text.expression.clone(), wire: WireFormat::ArrayText(delimiter as u8), ..plan }
        }
        _ => plan,
    };
    match treatment {
        Treatment::Value => plan,
        Treatment::Text => text,
        Treatment::Hash => ColumnPlan { expression: text.expression, ..ColumnPlan::new(name, &Type::TEXT, -1, false) },
        Treatment::Redact | Treatment::Exclude => ColumnPlan { expression: "NULL".into(), ..plan },
    }
}

/// The delivered columns of one table.
pub struct TableColumns<'a> {
    pub table: &'a CapturedTable,
    pub columns: Vec<(&'a ColumnDefinition, Treatment)>,
    pub plans: Vec<ColumnPlan>,
    /// The indices of the key in `columns`.
    pub key_indices: Vec<usize>,
    schema: SchemaRef,
    batch_number: i64,
}

/// The metadata columns of some rows.
#[derive(Default)]
pub struct RowMetadata {
    pub operations: Vec<Operation>,
    pub sequences: Vec<i64>,
    /// Microseconds since 1970.
    pub times: Vec<i64>,
}

impl<'a> TableColumns<'a> {
    /// The columns of `table` in the batch `batch_number`.
    pub async fn load(session: &Session, table: &'a CapturedTable, batch_number: u64) -> Result<Self> {
        let delivered = table.list_columns().filter(|(_, policy)| policy.is_delivered());
        let columns: Vec<_> = delivered.map(|(column, policy)| (column, policy.treatment)).collect();
        let mut plans: Vec<_> = columns.iter().map(|(column, treatment)| plan_column(column, *treatment)).collect();
        // The table itself may have been altered since, and a detached one dropped with its collations.
        let format_column = |(column, _): &(&ColumnDefinition, _)| {
            let collation = column.collation.as_deref().filter(|_| !table.is_detached).unwrap_or(r#""default""#);
            format!("NULL::text COLLATE {collation} AS {}", quote_identifier(&column.identity.name))
        };
        let select = format!("SELECT {}", columns.iter().map(format_column).collect::<Vec<_>>().join(", "));
        record_locales(session, &select, &mut plans).await?;
        let key_indices =
            (0..columns.len()).filter(|index| table.key.contains(&columns[*index].0.identity.name)).collect();
        let fields = plans.iter().map(|plan| plan.field.clone()).chain([
            Field::new(OPERATION_COLUMN, DataType::Utf8, false),
            Field::new(BATCH_COLUMN, DataType::Int64, false),
            Field::new(SEQUENCE_COLUMN, DataType::Int64, false),
            Field::new(COMMIT_TIME_COLUMN, build_timestamp_type(true), false),
        ]);
        let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
        Ok(Self { table, columns, plans, key_indices, schema, batch_number: batch_number as i64 })
    }

    /// The table's name in a `FROM`. Tables that inherit from it are published as tables of their own.
    pub fn format_source(&self) -> String {
        let only = if self.table.definition.is_partitioned { "" } else { "ONLY " };
        format!("{only}{}", self.format_name())
    }

    /// The quoted name, with its schema.
    pub fn format_name(&self) -> String {
        format!("{}.{}", quote_identifier(&self.table.definition.schema), quote_identifier(&self.table.definition.name))
    }

    /// Joins `values`, one array for each column, with `metadata`.
    pub fn build_batch(&self, mut values: Vec<ArrayRef>, metadata: RowMetadata) -> Result<RecordBatch> {
        let RowMetadata { operations, sequences, times } = metadata;
        values.extend([
            Arc::new(StringArray::from_iter_values(operations.iter().map(|operation| operation.name()))) as ArrayRef,
            Arc::new(Int64Array::from_value(self.batch_number, operations.len())),
            Arc::new(Int64Array::from(sequences)),
            Arc::new(TimestampMicrosecondArray::from(times).with_data_type(build_timestamp_type(true))),
        ]);
        RecordBatch::try_new(self.schema.clone(), values).map_err(Error::internal)
    }
}
