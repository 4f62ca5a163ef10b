//! JSON Lines and CSV that lose nothing: every digit is kept, and NULL differs from empty text.

mod calendar;
mod cell;

use std::io::Write;

use arrow_array::RecordBatch;
use arrow_schema::Schema;
use async_trait::async_trait;
use lakegate_config::file::Format;
use lakegate_core::Result;

use self::cell::{Cell, build_object_writer};
use crate::RecordBatchSink;

/// Appends the header line if `format` is CSV.
pub fn write_header(format: Format, schema: &Schema, out: &mut Vec<u8>) {
    if format == Format::Csv {
        for (index, field) in schema.fields().iter().enumerate() {
            out.extend((index > 0).then_some(b','));
            write_csv_field(field.name().as_bytes(), out);
        }
        out.push(b'\n');
    }
}

/// Appends a line a row, as CSV if that is the format and otherwise as JSON.
pub fn write_lines(format: Format, batch: &RecordBatch, out: &mut Vec<u8>) -> Result<()> {
    let cells = batch.columns().iter().map(|column| Cell::new(column.as_ref())).collect::<Result<Vec<_>>>()?;
    if format != Format::Csv {
        let names = batch.schema_ref().fields().iter().map(|field| field.name().as_str());
        let object = build_object_writer(names, cells);
        for row in 0..batch.num_rows() {
            object(row, out);
            out.push(b'\n');
        }
        return Ok(());
    }
    let mut scratch = Vec::new();
    for row in 0..batch.num_rows() {
        for (index, cell) in cells.iter().enumerate() {
            out.extend((index > 0).then_some(b','));
            if cell.is_null(row) {
                // Readers drop a blank line.
                if cells.len() == 1 {
                    out.extend_from_slice(b"\"\"");
                }
                continue;
            }
            if cell.may_need_quotes() {
                scratch.clear();
                cell.write_plain(row, &mut scratch);
                write_csv_field(&scratch, out);
            } else {
                cell.write_plain(row, out);
            }
        }
        out.push(b'\n');
    }
    Ok(())
}

/// Each value of a column as it stands in CSV, without quoting.
pub fn format_strings(column: &dyn arrow_array::Array) -> Result<Vec<Option<String>>> {
    let cell = Cell::new(column)?;
    let text = |row| {
        let mut bytes = Vec::new();
        cell.write_plain(row, &mut bytes);
        String::from_utf8_lossy(&bytes).into_owned()
    };
    Ok((0..column.len()).map(|row| (!cell.is_null(row)).then(|| text(row))).collect())
}

/// Quotes as Postgres does, and also text of only white space, which readers take for a blank line if it stands alone.
fn write_csv_field(text: &[u8], out: &mut Vec<u8>) {
    let is_special = |byte: &u8| matches!(byte, b',' | b'"' | b'\n' | b'\r');
    if text.iter().any(|byte| *byte > b' ') && text != b"\\." && !text.iter().any(is_special) {
        return out.extend_from_slice(text);
    }
    out.push(b'"');
    for piece in text.split_inclusive(|byte| *byte == b'"') {
        out.extend_from_slice(piece);
        out.extend(piece.last().filter(|last| **last == b'"'));
    }
    out.push(b'"');
}

/// Writes record batches as one CSV or JSON Lines file.
pub struct TextSink<W> {
    out: W,
    format: Format,
    has_header: bool,
    buffer: Vec<u8>,
    row_count: u64,
}

impl<W: Write> TextSink<W> {
    /// Writes `format` to `out`.
    pub fn new(out: W, format: Format) -> Self {
        Self { out, format, has_header: false, buffer: Vec::new(), row_count: 0 }
    }

    /// Appends `batch`. The first batch decides the header.
    pub fn push(&mut self, batch: &RecordBatch) -> Result<()> {
        self.buffer.clear();
        if !std::mem::replace(&mut self.has_header, true) {
            write_header(self.format, batch.schema_ref(), &mut self.buffer);
        }
        write_lines(self.format, batch, &mut self.buffer)?;
        self.row_count += batch.num_rows() as u64;
        Ok(self.out.write_all(&self.buffer)?)
    }

    /// The number of rows written.
    pub fn row_count(&self) -> u64 {
        self.row_count
    }
}

#[async_trait(?Send)]
impl<W: Write> RecordBatchSink for TextSink<W> {
    async fn write(&mut self, batch: RecordBatch) -> Result<()> {
        self.push(&batch)
    }
}

/// Writes a Parquet file's rows as text, and returns how many there were.
pub fn convert_parquet(parquet: &std::path::Path, format: Format, out: impl Write) -> Result<u64> {
    let mut sink = TextSink::new(out, format);
    sink.push(&RecordBatch::new_empty(crate::read_schema(parquet)?))?;
    for batch in crate::read_parquet(parquet, None)? {
        sink.push(&batch?)?;
    }
    Ok(sink.row_count)
}

/// The columns `key` of `row`, as in `id = 7, region = eu`, for an error that must identify the row.
pub fn describe_key(batch: &RecordBatch, key: &[String], row: usize) -> String {
    let describe_column = |name: &String| {
        let value = format_strings(&batch.column_by_name(name)?.slice(row, 1)).ok()?.pop()?;
        Some(format!("{name} = {}", lakegate_core::truncate_text(value.as_deref().unwrap_or("NULL"), 80)))
    };
    let parts: Vec<String> = key.iter().filter_map(describe_column).collect();
    if parts.is_empty() { "no key".into() } else { parts.join(", ") }
}

#[cfg(test)]
mod tests {
    use super::*;
    use arrow_array::{types::Int32Type, *};

    /// Writes `column`, named `a`, with the format's header.
    fn write_column(format: Format, column: impl Array + 'static) -> String {
        let batch = RecordBatch::try_from_iter([("a", std::sync::Arc::new(column) as ArrayRef)]).unwrap();
        let mut out = Vec::new();
        write_header(format, batch.schema_ref(), &mut out);
        write_lines(format, &batch, &mut out).unwrap();
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn csv_distinguishes_null_from_empty_text() {
        let column: ArrayRef = std::sync::Arc::new(StringArray::from(vec![None, Some(""), Some("x")]));
        let batch = RecordBatch::try_from_iter([("a", column.clone()), ("b", column)]).unwrap();
        let mut out = Vec::new();
        write_lines(Format::Csv, &batch, &mut out).unwrap();
        assert_eq!(out, b",\n\"\",\"\"\nx,x\n");
    }

    #[test]
    fn one_column_csv_has_no_blank_line() {
        let column = StringArray::from(vec![None, Some(" \t"), Some(" x")]);
        assert_eq!(write_column(Format::Csv, column), "a\n\"\"\n\" \t\"\n x\n");
    }

    #[test]
    fn csv_quotes_delimiters_quotes_line_breaks_and_the_end_of_data_marker() {
        let column = StringArray::from(vec!["a,b", "\"q\"", "a\rb", "\\."]);
        assert_eq!(write_column(Format::Csv, column), "a\n\"a,b\"\n\"\"\"q\"\"\"\n\"a\rb\"\n\"\\.\"\n");
    }

    #[test]
    fn json_escapes_control_characters_and_keeps_unicode() {
        let column = StringArray::from(vec![Some("é\n\"\u{1}"), None]);
        assert_eq!(write_column(Format::Jsonl, column), "{\"a\":\"é\\n\\\"\\u0001\"}\n{\"a\":null}\n");
    }

    #[test]
    fn json_writes_non_finite_floats_as_strings() {
        let column = Float64Array::from(vec![0.1, f64::NAN, f64::NEG_INFINITY]);
        assert_eq!(write_column(Format::Jsonl, column), "{\"a\":0.1}\n{\"a\":\"NaN\"}\n{\"a\":\"-Infinity\"}\n");
    }

    #[test]
    fn decimals_keep_every_digit_of_their_scale() {
        let column =
            Decimal128Array::from(vec![-5, 0, 12_300, 10_i128.pow(30) + 1]).with_precision_and_scale(38, 3).unwrap();
        assert_eq!(write_column(Format::Csv, column), "a\n-0.005\n0.000\n12.300\n1000000000000000000000000000.001\n");
    }

    #[test]
    fn binary_is_postgres_hex_in_both_formats() {
        let column = BinaryArray::from(vec![&[0_u8, 0xab][..]]);
        assert_eq!(write_column(Format::Csv, column.clone()), "a\n\\x00ab\n");
        assert_eq!(write_column(Format::Jsonl, column), "{\"a\":\"\\\\x00ab\"}\n");
    }

    #[test]
    fn sliced_list_is_json_in_csv() {
        let rows = [Some(vec![Some(9)]), Some(vec![Some(1), None]), Some(vec![]), None];
        let column = ListArray::from_iter_primitive::<Int32Type, _, _>(rows).slice(1, 3);
        assert_eq!(write_column(Format::Csv, column), "a\n\"[1,null]\"\n[]\n\"\"\n");
    }
}
