//! Reads CSV with a comma, semicolon, tab or pipe separator. Skips empty rows, and rejects a row of the wrong width.

use std::{
    fs::File,
    io::{self, Chain, Read, Take},
    ops::Range,
};

use csv::{ErrorKind, Reader, ReaderBuilder, StringRecord};
use lakegate_core::{Error, Result};

use crate::{
    Cell, Format, RangeEnd,
    file::{BYTE_ORDER_MARK, TextFile},
    limits::{MAX_HEADER_BYTES, MAX_ROW_BYTES, build_length_error, check_column_count},
    rows::Rows,
};

const SEPARATORS: [u8; 4] = *b",;\t|";
/// Follows every range. It is a blank row of its own, unless a quote is open.
const END_SENTINEL: &[u8] = b"\n\x1a";
const BOUNDARY_PROBE_ROWS: usize = 8;

/// A CSV file whose separator and header have been detected.
pub struct Csv<'a> {
    file: &'a TextFile<'a>,
    separator: u8,
    header: StringRecord,
    header_range: Range<u64>,
    names: Vec<String>,
}

impl<'a> Csv<'a> {
    /// Takes the separator that splits the header into the most columns.
    pub fn new(file: &'a TextFile<'a>) -> Result<Self> {
        let mut best = Self::with_separator(file, SEPARATORS[0])?;
        for separator in &SEPARATORS[1..] {
            let other = Self::with_separator(file, *separator)?;
            if other.header.len() > best.header.len() {
                best = other;
            }
        }
        best.reject_other_formats()?;
        if best.header_range.end > file.end + 1 && !best.header.is_empty() {
            return Err(best.build_unclosed_quote_error(best.header_range.start));
        }
        Ok(best)
    }

    /// Almost any text parses as CSV, so the header must not be the start of another format.
    fn reject_other_formats(&self) -> Result<()> {
        if self.header.as_slice().contains(|c: char| c.is_ascii_control() && !c.is_ascii_whitespace()) {
            return Err(self.file.build_encoding_error(self.header_range.start));
        }
        // Some programs write column names as `<DATE>,<OPEN>` or `[id],[name]`.
        let first = self.names.first().map_or("", String::as_str);
        let is_bracketed_name = self.names.len() > 1 && first.ends_with('>') && first.matches('<').count() == 1;
        let format = match first.as_bytes() {
            [b'<', b'!' | b'?', ..] => "HTML or XML",
            [b'<', b'a'..=b'z' | b'A'..=b'Z', ..] if !is_bracketed_name => "HTML or XML",
            [b'[', rest @ ..]
                if rest.trim_ascii_start().first().is_none_or(|byte| b"{[]\"-0123456789".contains(byte)) =>
            {
                "a JSON array"
            }
            _ => return Ok(()),
        };
        Err(self
            .file
            .build_line_error(self.header_range.start, format!(" begins {format}, not a CSV header"))
            .with_fix("check that this is the right file, and save it as CSV, or as JSON Lines with one object a line"))
    }

    fn with_separator(file: &'a TextFile<'a>, separator: u8) -> Result<Self> {
        let (mut records, mut header) =
            (Records::open(file, file.start..file.end, separator, MAX_HEADER_BYTES)?, StringRecord::new());
        let start = loop {
            let (Next::Row(offset) | Next::Unclosed(offset)) = records.read_record(&mut header)? else {
                break file.end;
            };
            let text = header.as_slice().trim();
            // Excel reads a first line such as `sep=;` as a hint.
            let is_hint = offset == file.start && text.starts_with("sep=") && text.len() <= 5;
            // Under the wrong separator, an empty row is one field of punctuation.
            if !is_hint && !text.bytes().all(|byte| SEPARATORS.contains(&byte) || byte == b'"') {
                break offset;
            }
        };
        let name = |(index, name): (usize, &str)| {
            if name.trim().is_empty() { format!("column_{}", index + 1) } else { name.trim().into() }
        };
        let column_count = count_used_fields(&header);
        check_column_count(column_count)?;
        let names = header.iter().take(column_count).enumerate().map(name).collect();
        Ok(Self { file, separator, header, header_range: start..records.get_offset(), names })
    }

    fn validate_row(&self, offset: u64, record: &StringRecord) -> Result<()> {
        let (file, width) = (self.file, self.names.len());
        if record.len() < width || (record.len() > width && count_used_fields(record) > width) {
            let (fields, line) = (
                count_used_fields(record).max(record.len().min(width)),
                file.find_line_number(self.header_range.start),
            );
            return Err(file
                .build_line_error(offset, format!(" has {fields} fields, and the header on line {line} has {width}"))
                .with_fix(
                    "remove titles, notes and totals around the table, and quote values that hold the separator",
                ));
        }
        let text = record.as_slice();
        if text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text) == self.header.as_slice() && width > 1 {
            return Err(file.build_line_error(offset, " repeats the header").with_fix("remove it"));
        }
        Ok(())
    }

    fn build_unclosed_quote_error(&self, offset: u64) -> Error {
        Error::invalid(format!("a quote that opens on line {} is never closed", self.file.find_line_number(offset)))
            .with_fix("close it, or double it")
    }

    fn is_total(&self, record: &StringRecord, follows_number: bool) -> bool {
        let label = record.get(0).unwrap_or_default().trim_matches([' ', ':']);
        let has_only_sums = record.len() > 1
            && record.iter().skip(1).all(|field| field.trim().replace(',', ".").parse::<f64>().is_ok());
        ["total", "totals", "grand total", "sum"].iter().any(|word| label.eq_ignore_ascii_case(word))
            && (follows_number || has_only_sums || record.iter().take(self.names.len()).any(str::is_empty))
    }
}

impl Format for Csv<'_> {
    fn get_header(&self) -> (&[String], u64) {
        // Like every range, this one begins with a line break, after which a byte-order mark is text.
        (&self.names, self.header_range.end.saturating_sub(1).min(self.file.end))
    }

    fn may_group_with_points(&self) -> bool {
        self.separator == b';'
    }

    fn is_likely_row_boundary(&self, offset: u64) -> Result<bool> {
        let mut records = Records::open(self.file, offset..offset + (1 << 20), self.separator, MAX_ROW_BYTES)?;
        let rows = records.reader.byte_records().map_while(Result::ok).take(BOUNDARY_PROBE_ROWS);
        let whole = rows.filter(|row| row.len() >= self.names.len() && !row.as_slice().trim_ascii().is_empty());
        Ok(whole.count() == BOUNDARY_PROBE_ROWS)
    }

    fn read_range(&self, range: Range<u64>, rows: &mut Rows) -> Result<RangeEnd> {
        let (width, is_last) = (self.names.len(), range.end == self.file.end);
        // After `a, b, c` the space belongs to the separator.
        let is_padded = width > 1 && self.header.iter().take(width).skip(1).all(|name| name.starts_with(' '));
        // Another file of the table may have other columns, or another order.
        let columns = self.names.iter().map(|name| rows.add_column(name)).collect::<Result<Vec<_>>>()?;
        let read: Vec<_> = columns.into_iter().enumerate().filter(|(_, column)| rows.is_column_read(*column)).collect();
        let mut records = Records::open(self.file, range, self.separator, MAX_ROW_BYTES)?;
        let (mut record, mut last, mut last_offset, mut follows_number) =
            (StringRecord::new(), StringRecord::new(), 0, false);
        loop {
            let offset = match records.read_record(&mut record)? {
                Next::Row(_) if width > 1 && is_quoted_empty(&record) => continue,
                Next::Row(offset) if width > 0 => offset,
                Next::Unclosed(offset) if is_last => return Err(self.build_unclosed_quote_error(offset)),
                Next::Unclosed(_) => return Ok(RangeEnd::InsideValue),
                _ if is_last && self.is_total(&last, follows_number) => {
                    return Err(self
                        .file
                        .build_line_error(last_offset, ", the last, looks like a row of totals")
                        .with_fix("remove it, or move it up if it is data"));
                }
                _ => return Ok(RangeEnd::BetweenRows),
            };
            self.validate_row(offset, &record)?;
            for (field, column) in &read {
                let text = &record[*field];
                rows.push_cell(offset, *column, Cell::Untyped(if is_padded { text.trim() } else { text }));
            }
            (last_offset, follows_number) = (offset, last.as_slice().starts_with(|c: char| c.is_ascii_digit()));
            std::mem::swap(&mut record, &mut last);
            if !rows.end_row()? {
                return Ok(RangeEnd::BetweenRows);
            }
        }
    }
}

/// Offsets are those of the record.
enum Next {
    Row(u64),
    /// The range ends inside quotes.
    Unclosed(u64),
    End,
}

/// Fails once `remaining` bytes were read, because the csv crate buffers a record of any length.
struct LimitedSource {
    source: Chain<Take<File>, &'static [u8]>,
    remaining: u64,
}

impl Read for LimitedSource {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.remaining == 0 {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        let length = self.source.read(buffer)?;
        self.remaining = self.remaining.saturating_sub(length as u64);
        Ok(length)
    }
}

struct Records<'a> {
    file: &'a TextFile<'a>,
    range: Range<u64>,
    max_record_bytes: u64,
    reader: Reader<LimitedSource>,
}

impl<'a> Records<'a> {
    fn open(file: &'a TextFile<'a>, range: Range<u64>, separator: u8, max_record_bytes: u64) -> Result<Self> {
        let source = file.open_range(range.clone())?.chain(END_SENTINEL);
        let reader = ReaderBuilder::new()
            .delimiter(separator)
            .has_headers(false)
            .flexible(true)
            .buffer_capacity(128 << 10)
            .from_reader(LimitedSource { source, remaining: max_record_bytes });
        Ok(Self { file, range, max_record_bytes, reader })
    }

    fn get_offset(&self) -> u64 {
        self.range.start + self.reader.position().byte()
    }

    /// Reads the next non-empty row.
    fn read_record(&mut self, record: &mut StringRecord) -> Result<Next> {
        loop {
            let offset = self.get_offset();
            self.reader.get_mut().remaining = self.max_record_bytes;
            let has_more = self.reader.read_record(record).map_err(|error| match error.kind() {
                ErrorKind::Utf8 { .. } => self.file.build_encoding_error(offset),
                ErrorKind::Io(cause) if cause.kind() == io::ErrorKind::QuotaExceeded => {
                    let subject = format!("the row on line {}", self.file.find_line_number(offset));
                    build_length_error(&subject, self.max_record_bytes)
                }
                _ => Error::invalid(error),
            })?;
            if !has_more {
                return Ok(Next::End);
            }
            if self.get_offset() == self.range.end + END_SENTINEL.len() as u64
                && record.as_slice().len() >= END_SENTINEL.len()
            {
                return Ok(Next::Unclosed(offset));
            }
            if is_quoted_empty(record) || !record.as_slice().chars().all(|c| c.is_whitespace() || c == '\u{1a}') {
                return Ok(Next::Row(offset));
            }
        }
    }
}

/// A line of just `""`, which is how a one-column file has a NULL. The csv crate skips blank lines by itself.
fn is_quoted_empty(record: &StringRecord) -> bool {
    record.len() == 1 && record[0].is_empty()
}

/// Spreadsheets pad rows with empty fields.
fn count_used_fields(record: &StringRecord) -> usize {
    (0..record.len()).rfind(|index| !record[*index].trim().is_empty()).map_or(0, |last| last + 1)
}
