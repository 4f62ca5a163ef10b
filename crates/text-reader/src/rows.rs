//! Collects cells into typed columns, and writes them to Parquet a batch at a time.

use std::{fs::File, sync::Arc};

use arrow_array::{
    ArrayRef, RecordBatch,
    builder::{
        ArrayBuilder, BooleanBuilder, Date32Builder, Float64Builder, Int64Builder, StringBuilder,
        TimestampMicrosecondBuilder,
    },
};
use arrow_schema::{DataType, Field, Schema, SchemaRef};
use indexmap::IndexMap;
use lakegate_columnar::FileSink;
use lakegate_core::{Error, Result};

use crate::{
    Cell, NO_COLUMNS,
    cell_format::Value,
    infer::{ColumnInferences, TextContent, TypeInference},
    limits::check_column_count,
    usage::RuleUsage,
};

const BATCH_ROWS: usize = 8192;
/// A missing JSON key takes no bytes in the file, but it does in a batch.
const BATCH_CELLS: usize = 1 << 21;
const BATCH_BYTES: usize = 2 << 20;
const MICROSECONDS_PER_DAY: i64 = 86_400_000_000;

/// The first column is stored even if it is not read, so that there are rows to count.
pub fn is_stored(index: usize, inference: &TypeInference) -> bool {
    index == 0 || inference.usage.is_read
}

/// What is stored of a column: nothing, its values, or those and their text.
fn build_stored_fields(
    (index, (name, inference)): (usize, (&String, &TypeInference)),
) -> impl Iterator<Item = (Field, TextContent)> + use<> {
    let values = is_stored(index, inference).then(|| (inference.build_field(name), inference.get_text_content()));
    let raw_text = inference.get_raw_text_name(name).map(|name| Field::new(name, DataType::Utf8, true));
    values.into_iter().chain(raw_text.map(|field| (field, TextContent::Original)))
}

/// The Parquet fields for `inferences`, each with its content if it is text.
pub fn list_stored_fields(inferences: &ColumnInferences) -> Vec<(Field, TextContent)> {
    inferences.iter().enumerate().flat_map(build_stored_fields).collect()
}

/// Builds record batches from cells, and refines the inferred types as it does.
pub struct Rows<'a> {
    /// Added to the offset of each cell.
    pub base_offset: u64,
    usage: &'a RuleUsage,
    columns: IndexMap<String, Column>,
    schema: SchemaRef,
    /// If `None`, reading stops after the first batch.
    sink: Option<FileSink>,
    max_rows: usize,
    count: usize,
    bytes: usize,
}

struct Column {
    inference: TypeInference,
    /// One for each of its fields.
    values: Vec<Values>,
    /// How many of the batch's rows it has.
    filled: usize,
    /// Whether the file has it.
    is_present: bool,
}

impl<'a> Rows<'a> {
    /// Columns get the current types of `inferences`. A value that does not fit becomes NULL and updates the inference.
    pub fn new(usage: &'a RuleUsage, inferences: &ColumnInferences, part: Option<File>) -> Self {
        let column = |column @ (_, (name, inference)): (usize, (&String, &TypeInference))| {
            let values =
                build_stored_fields(column).map(|(field, content)| Values::new(field.data_type(), content)).collect();
            (name.clone(), Column { inference: inference.clone_for_next_pass(), values, filled: 0, is_present: false })
        };
        let fields = if inferences.is_empty() {
            vec![Field::new(NO_COLUMNS, DataType::Utf8, true)]
        } else {
            list_stored_fields(inferences).into_iter().map(|(field, _)| field).collect()
        };
        Self {
            base_offset: 0,
            usage,
            columns: inferences.iter().enumerate().map(column).collect(),
            max_rows: BATCH_ROWS.min(BATCH_CELLS / fields.len()),
            schema: Arc::new(Schema::new(fields)),
            sink: part.map(FileSink::without_compression),
            count: 0,
            bytes: 0,
        }
    }

    /// The column of that name, which is added if it is new.
    pub fn add_column(&mut self, name: &str) -> Result<usize> {
        if let Some(index) = self.columns.get_index_of(name) {
            self.columns[index].is_present = true;
            return Ok(index);
        }
        check_column_count(self.columns.len() + 1)?;
        let inference = TypeInference::new(self.usage.get_column_usage(name));
        Ok(self
            .columns
            .insert_full(name.into(), Column { inference, values: Vec::new(), filled: 0, is_present: true })
            .0)
    }

    /// The columns that the rows so far have.
    pub fn list_present_columns(&self) -> Vec<String> {
        self.columns.iter().filter(|(_, column)| column.is_present).map(|(name, _)| name.clone()).collect()
    }

    /// Whether a rule refers to the column at index `column`.
    #[inline]
    pub fn is_column_read(&self, column: usize) -> bool {
        self.columns[column].inference.usage.is_read
    }

    /// The column's name, if this row has a cell of it already.
    #[inline]
    pub fn find_duplicate_key(&self, column: usize) -> Option<&str> {
        self.columns.get_index(column).filter(|(_, column)| column.filled > self.count).map(|(name, _)| name.as_str())
    }

    /// Adds `cell` to the current row, which starts at byte `offset`.
    #[inline]
    pub fn push_cell(&mut self, offset: u64, column: usize, cell: Cell) {
        let (Column { inference, values, filled, .. }, text) = (&mut self.columns[column], cell.as_text());
        let value = inference.observe_cell(self.base_offset + offset, cell);
        for values in values {
            if *filled < self.count {
                values.push_nulls(self.count - *filled);
            }
            values.push_cell(value, text);
        }
        *filled = self.count + 1;
        self.bytes += 4 + text.map_or(0, str::len);
    }

    /// Ends the current row, and returns whether reading should continue.
    #[inline]
    pub fn end_row(&mut self) -> Result<bool> {
        self.count += 1;
        if self.count < self.max_rows && self.bytes < BATCH_BYTES {
            return Ok(true);
        }
        self.write_batch().map(|()| self.sink.is_some())
    }

    fn write_batch(&mut self) -> Result<()> {
        let mut arrays = Vec::new();
        for column in self.columns.values_mut() {
            let missing = self.count.saturating_sub(std::mem::take(&mut column.filled));
            arrays.extend(column.values.iter_mut().map(|values| values.take_array(missing)));
        }
        if arrays.is_empty() {
            arrays.push(arrow_array::new_null_array(&DataType::Utf8, self.count));
        }
        (self.count, self.bytes) = (0, 0);
        let Some(sink) = &mut self.sink else { return Ok(()) };
        sink.push(&RecordBatch::try_new(self.schema.clone(), arrays).map_err(Error::internal)?)
    }

    /// Closes the part, and returns the types inferred from its cells.
    pub fn finish(mut self) -> Result<ColumnInferences> {
        self.write_batch()?;
        self.sink.map(FileSink::finish).transpose()?;
        Ok(self.columns.into_iter().map(|(name, column)| (name, column.inference)).collect())
    }
}

enum Values {
    Integer(Int64Builder),
    Float(Float64Builder),
    Boolean(BooleanBuilder),
    Date(Date32Builder),
    Timestamp(TimestampMicrosecondBuilder),
    Text(StringBuilder),
    NumberText(StringBuilder),
}

impl Values {
    fn new(data_type: &DataType, content: TextContent) -> Self {
        match data_type {
            DataType::Int64 => Self::Integer(Default::default()),
            DataType::Float64 => Self::Float(Default::default()),
            DataType::Boolean => Self::Boolean(Default::default()),
            DataType::Date32 => Self::Date(Default::default()),
            DataType::Timestamp(..) => {
                Self::Timestamp(TimestampMicrosecondBuilder::new().with_data_type(data_type.clone()))
            }
            _ if content == TextContent::Number => Self::NumberText(Default::default()),
            _ => Self::Text(Default::default()),
        }
    }

    #[inline]
    fn push_cell(&mut self, value: Value, text: Option<&str>) {
        match (self, value) {
            (Self::Text(column), _) => column.append_option(text),
            (Self::NumberText(column), Value::Integer(_) | Value::Float(_)) => {
                column.append_option(text.map(|text| text.trim().replace(',', ".")))
            }
            (Self::Integer(column), Value::Integer(number)) => column.append_value(number),
            (Self::Float(column), Value::Integer(number)) => column.append_value(number as f64),
            (Self::Float(column), Value::Float(number)) => column.append_value(number),
            (Self::Boolean(column), Value::Boolean(value)) => column.append_value(value),
            (Self::Date(column), Value::Date(days)) => column.append_value(days),
            (Self::Timestamp(column), Value::Date(days)) => column.append_value(i64::from(days) * MICROSECONDS_PER_DAY),
            (Self::Timestamp(column), Value::Timestamp(time)) => column.append_value(time),
            (column, _) => column.push_nulls(1),
        }
    }

    fn push_nulls(&mut self, count: usize) {
        match self {
            Self::Integer(column) => column.append_nulls(count),
            Self::Float(column) => column.append_nulls(count),
            Self::Boolean(column) => column.append_nulls(count),
            Self::Date(column) => column.append_nulls(count),
            Self::Timestamp(column) => column.append_nulls(count),
            Self::Text(column) | Self::NumberText(column) => column.append_nulls(count),
        }
    }

    /// The values so far, and then NULL for the last `missing` rows.
    fn take_array(&mut self, missing: usize) -> ArrayRef {
        if missing > 0 {
            self.push_nulls(missing);
        }
        let builder: &mut dyn ArrayBuilder = match self {
            Self::Integer(column) => column,
            Self::Float(column) => column,
            Self::Boolean(column) => column,
            Self::Date(column) => column,
            Self::Timestamp(column) => column,
            Self::Text(column) | Self::NumberText(column) => column,
        };
        builder.finish()
    }
}
