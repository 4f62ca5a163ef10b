//! The text format of each Arrow type.

use std::{borrow::Cow, io::Write};

use arrow_array::{Array, ArrowPrimitiveType, cast::AsArray, types::*};
use arrow_cast::display::ArrayFormatter;
use arrow_schema::{DataType, TimeUnit};
use lakegate_core::{Error, Result};

use super::calendar;

type ValueWriter<'a> = Box<dyn Fn(usize, &mut Vec<u8>) + 'a>;

#[derive(Clone, Copy, PartialEq)]
enum Style {
    /// Is JSON as it stands, and has nothing that CSV quotes.
    Bare,
    /// Bare, but for `NaN`, `Infinity` and `-Infinity`, which are JSON strings.
    Float,
    /// A JSON string, with nothing to escape or quote.
    Word,
    Text,
    /// JSON in either format.
    Nested,
}

/// A column with the writer for its type.
pub struct Cell<'a> {
    column: &'a dyn Array,
    style: Style,
    write_value: ValueWriter<'a>,
}

impl<'a> Cell<'a> {
    /// Selects the writer for `column`'s type.
    pub fn new(column: &'a dyn Array) -> Result<Self> {
        let (style, write_value): (Style, ValueWriter) = match column.data_type() {
            DataType::Boolean => {
                let values = column.as_boolean();
                (
                    Style::Bare,
                    Box::new(|row, out| out.extend_from_slice(if values.value(row) { b"true" } else { b"false" })),
                )
            }
            DataType::Int8 => (Style::Bare, build_cell_writer::<Int8Type>(column, write_integer)),
            DataType::Int16 => (Style::Bare, build_cell_writer::<Int16Type>(column, write_integer)),
            DataType::Int32 => (Style::Bare, build_cell_writer::<Int32Type>(column, write_integer)),
            DataType::Int64 => (Style::Bare, build_cell_writer::<Int64Type>(column, write_integer)),
            DataType::Float32 => (Style::Float, build_cell_writer::<Float32Type>(column, write_float)),
            DataType::Float64 => (Style::Float, build_cell_writer::<Float64Type>(column, write_float)),
            &DataType::Decimal128(_, scale @ 0..) => (
                Style::Bare,
                build_cell_writer::<Decimal128Type>(column, move |value, out| {
                    write_decimal(value, scale as usize, out)
                }),
            ),
            DataType::Date32 => (
                Style::Word,
                build_cell_writer::<Date32Type>(column, |days, out| calendar::write_date(days.into(), out)),
            ),
            DataType::Timestamp(TimeUnit::Microsecond, zone) => (
                Style::Word,
                build_cell_writer::<TimestampMicrosecondType>(column, |micros, out| {
                    calendar::write_timestamp(micros, zone.is_some(), out)
                }),
            ),
            DataType::Utf8 => {
                let values = column.as_string::<i32>();
                (Style::Text, Box::new(|row, out| out.extend_from_slice(values.value(row).as_bytes())))
            }
            DataType::Binary => {
                let values = column.as_binary::<i32>();
                (Style::Text, Box::new(|row, out| write_hex(values.value(row), out)))
            }
            DataType::List(_) => {
                let list = column.as_list::<i32>();
                let items = Self::new(list.values())?;
                (Style::Nested, build_array_writer(list.value_offsets(), move |item, out| items.write_json(item, out)))
            }
            DataType::Map(..) => {
                let map = column.as_map();
                let entries = Self::new(map.entries())?;
                (
                    Style::Nested,
                    build_array_writer(map.value_offsets(), move |entry, out| entries.write_json(entry, out)),
                )
            }
            DataType::Struct(fields) => {
                let cells = column
                    .as_struct()
                    .columns()
                    .iter()
                    .map(|column| Self::new(column.as_ref()))
                    .collect::<Result<_>>()?;
                (Style::Nested, build_object_writer(fields.iter().map(|field| field.name().as_str()), cells))
            }
            _ => {
                let formatter = ArrayFormatter::try_new(column, &Default::default()).map_err(Error::internal)?;
                (Style::Text, Box::new(move |row, out| drop(write!(out, "{}", formatter.value(row)))))
            }
        };
        Ok(Self { column, style, write_value })
    }

    /// Whether the value at `row` is NULL.
    pub fn is_null(&self, row: usize) -> bool {
        self.column.is_null(row) || self.column.data_type().is_null()
    }

    /// Whether a value can be empty or contain a character that CSV quotes.
    pub fn may_need_quotes(&self) -> bool {
        matches!(self.style, Style::Text | Style::Nested)
    }

    /// Appends the non-NULL value at `row`, without quotes.
    pub fn write_plain(&self, row: usize, out: &mut Vec<u8>) {
        (self.write_value)(row, out);
    }

    fn write_json(&self, row: usize, out: &mut Vec<u8>) {
        if self.is_null(row) {
            return out.extend_from_slice(b"null");
        }
        let start = out.len();
        out.extend(matches!(self.style, Style::Word | Style::Text).then_some(b'"'));
        self.write_plain(row, out);
        match self.style {
            Style::Text
                if out[start + 1..].iter().fold(false, |found, byte| found | matches!(byte, ..0x20 | b'"' | b'\\')) =>
            {
                let text = match self.column.as_string_opt::<i32>() {
                    Some(texts) => Cow::Borrowed(texts.value(row)),
                    None => String::from_utf8_lossy(&out[start + 1..]).into_owned().into(),
                };
                out.truncate(start);
                write_json_string(&text, out);
            }
            Style::Word | Style::Text => out.push(b'"'),
            Style::Float if !out.last().is_some_and(u8::is_ascii_digit) => {
                out.insert(start, b'"');
                out.push(b'"');
            }
            _ => {}
        }
    }
}

/// Appends `text` as a JSON string.
pub fn write_json_string(text: &str, out: &mut Vec<u8>) {
    serde_json::to_writer(out, text).expect("writing to memory cannot fail");
}

/// Returns a writer of JSON objects with `names` as keys.
pub fn build_object_writer<'a, 'n>(names: impl Iterator<Item = &'n str>, cells: Vec<Cell<'a>>) -> ValueWriter<'a> {
    let key = |(index, name)| {
        let mut key = if index == 0 { Vec::new() } else { vec![b','] };
        write_json_string(name, &mut key);
        key.push(b':');
        key
    };
    let keys: Vec<Vec<u8>> = names.enumerate().map(key).collect();
    Box::new(move |row, out| {
        out.push(b'{');
        for (key, cell) in keys.iter().zip(&cells) {
            out.extend_from_slice(key);
            cell.write_json(row, out);
        }
        out.push(b'}');
    })
}

fn build_array_writer<'a>(offsets: &'a [i32], item: impl Fn(usize, &mut Vec<u8>) + 'a) -> ValueWriter<'a> {
    Box::new(move |row, out| {
        out.push(b'[');
        for index in offsets[row]..offsets[row + 1] {
            out.extend((index > offsets[row]).then_some(b','));
            item(index as usize, out);
        }
        out.push(b']');
    })
}

fn build_cell_writer<'a, T: ArrowPrimitiveType>(
    column: &'a dyn Array,
    write_value: impl Fn(T::Native, &mut Vec<u8>) + 'a,
) -> ValueWriter<'a> {
    let values = column.as_primitive::<T>().values();
    Box::new(move |row, out| write_value(values[row], out))
}

fn write_integer(value: impl itoa::Integer, out: &mut Vec<u8>) {
    out.extend_from_slice(itoa::Buffer::new().format(value).as_bytes());
}

/// The shortest digits that read back as the same float.
fn write_float(value: impl ryu::Float, out: &mut Vec<u8>) {
    out.extend_from_slice(match ryu::Buffer::new().format(value) {
        "inf" => b"Infinity",
        "-inf" => b"-Infinity",
        digits => digits.as_bytes(),
    });
}

fn write_decimal(value: i128, scale: usize, out: &mut Vec<u8>) {
    let mut buffer = itoa::Buffer::new();
    let digits = buffer.format(value.unsigned_abs()).as_bytes();
    let (whole, fraction) = digits.split_at(digits.len().saturating_sub(scale));
    out.extend((value < 0).then_some(b'-'));
    out.extend_from_slice(if whole.is_empty() { b"0" } else { whole });
    out.extend((scale > 0).then_some(b'.'));
    out.extend(std::iter::repeat_n(b'0', scale - fraction.len()));
    out.extend_from_slice(fraction);
}

/// Postgres's hex format for bytea.
fn write_hex(bytes: &[u8], out: &mut Vec<u8>) {
    const DIGITS: &[u8; 16] = b"0123456789abcdef";
    out.extend_from_slice(b"\\x");
    out.extend(bytes.iter().flat_map(|byte| [DIGITS[usize::from(byte >> 4)], DIGITS[usize::from(byte & 15)]]));
}
