//! Converts users' CSV and JSON Lines files to Parquet. An ambiguous value is rejected with its line number.

mod cell_format;
mod convert;
mod csv;
mod file;
mod infer;
mod jsonl;
mod limits;
mod precision;
mod rows;
mod usage;

use std::{
    fs::File,
    io::{BufRead, BufReader, Read, Write},
    ops::Range,
    path::Path,
};

use lakegate_columnar::{DataFile, TextTable};
use lakegate_core::{Error, ErrorKind, Result};
use tempfile::{NamedTempFile, TempPath};

pub use self::usage::RuleUsage;
use self::{convert::Source, csv::Csv, file::TextFile, jsonl::JsonLines, rows::Rows};

/// The name of the only column of an empty file, because Parquet requires one.
pub const NO_COLUMNS: &str = "(no columns)";

const PARQUET_MAGIC: &[u8] = b"PAR1";
/// Each thread holds a row group, so memory would otherwise grow with the machine.
const MAX_THREADS: u64 = 4;
const MIN_BYTES_PER_THREAD: u64 = 1 << 20;

#[derive(Clone, Copy)]
enum Cell<'a> {
    Null,
    /// A CSV field, which can be of any type.
    Untyped(&'a str),
    /// A JSON string.
    Text(&'a str),
    /// A JSON number, boolean, array or object.
    Json(&'a str),
}

/// Where a range of bytes ended.
enum RangeEnd {
    BetweenRows,
    InsideValue,
}

trait Format: Sync {
    /// The columns that are known before any row, and the offset at which rows begin.
    fn get_header(&self) -> (&[String], u64);
    /// Whether the file may come from a locale that writes one thousand as 1.000.
    fn may_group_with_points(&self) -> bool;

    /// Whether a row appears to begin after the line break at `offset`. A false positive only costs another pass.
    fn is_likely_row_boundary(&self, offset: u64) -> Result<bool>;
    fn read_range(&self, range: Range<u64>, rows: &mut Rows) -> Result<RangeEnd>;
}

/// Converts the columns that `usage` reads of CSV or JSON Lines `files`, as one table. Parquet files are returned unchanged.
pub fn read_as_parquet(files: &[DataFile], usage: &RuleUsage) -> Result<TextTable> {
    let add_name = |file: &DataFile, error: Error| error.with_context(&file.name);
    let copies = files.iter().map(|file| copy_pipe(&file.path).map_err(|error| add_name(file, error)));
    let copies = copies.collect::<Result<Vec<_>>>()?;
    let paths: Vec<&Path> =
        files.iter().zip(&copies).map(|(file, copy)| copy.as_deref().unwrap_or(&file.path)).collect();
    let texts = paths.iter().zip(files).map(|(path, file)| TextFile::new(path).map_err(|error| add_name(file, error)));
    let (texts, mut sources) = (texts.collect::<Result<Vec<_>>>()?, Vec::new());
    for (file, text) in files.iter().zip(&texts) {
        let format = detect_format(text, &file.path).map_err(|error| add_name(file, error))?;
        sources.extend(format.map(|format| Source { name: &file.name, file: text, format }));
    }
    let mut table = if sources.is_empty() {
        let part_names = files.iter().map(|file| file.name.clone()).collect();
        TextTable { parts: paths.iter().map(Into::into).collect(), part_names, ..TextTable::default() }
    } else if sources.len() < files.len() {
        return Err(Error::invalid(format!("{} is not Parquet, and other files are", sources[0].name))
            .with_fix("select one format with a glob"));
    } else {
        let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u64);
        let bytes: u64 = texts.iter().map(|text| text.end).sum();
        let threads = (bytes / MIN_BYTES_PER_THREAD).clamp(1, cores.min(MAX_THREADS));
        convert::convert_to_parquet(&sources, usage, threads)?
    };
    drop(sources);
    table.temporary.extend(copies.into_iter().flatten());
    Ok(table)
}

/// A temporary copy of `path`, unless it is a regular file.
fn copy_pipe(path: &Path) -> Result<Option<TempPath>> {
    let convert_io_error = |error| ErrorKind::NotFound.with_message(error).with_fix("check the path");
    let source = File::open(path).map_err(convert_io_error)?;
    if source.metadata()?.is_file() {
        return Ok(None);
    }
    // A pipe can be read only once.
    let mut copy = NamedTempFile::new()?;
    let (mut source, mut line_bytes) = (BufReader::with_capacity(64 << 10, source), 0);
    let is_text = !source.fill_buf().map_err(convert_io_error)?.starts_with(PARQUET_MAGIC);
    while let chunk @ [_, ..] = source.fill_buf()? {
        let length = chunk.len();
        line_bytes = memchr::memrchr2(b'\n', b'\r', chunk).map_or(line_bytes + length, |index| length - index - 1);
        if is_text && line_bytes as u64 > limits::MAX_ROW_BYTES {
            return Err(limits::build_length_error("a line", limits::MAX_ROW_BYTES));
        }
        copy.write_all(chunk)?;
        source.consume(length);
    }
    Ok(Some(copy.into_temp_path()))
}

/// The format of `file`, by its content and the extension of `path`. `None` for Parquet.
fn detect_format<'a>(file: &'a TextFile, path: &Path) -> Result<Option<Box<dyn Format + 'a>>> {
    let (extension, mut start) = (path.extension().unwrap_or_default().to_string_lossy().to_lowercase(), Vec::new());
    file.open_range(file.start..file.start + 4096)?.read_to_end(&mut start)?;
    Ok(Some(match extension.as_str() {
        _ if start.starts_with(PARQUET_MAGIC) => return Ok(None),
        "parquet" => {
            return Err(Error::invalid("this is not a Parquet file")
                .with_fix("check that it is whole, or name it for what it is"));
        }
        "xlsx" | "xls" | "ods" | "gz" | "zip" | "zst" => {
            return Err(Error::invalid(format!("a .{extension} file cannot be read"))
                .with_fix("save or unpack it as CSV, JSON Lines or Parquet"));
        }
        "jsonl" | "ndjson" | "json" => Box::new(JsonLines(file)),
        _ if start.trim_ascii_start().starts_with(b"{") => Box::new(JsonLines(file)),
        _ => Box::new(Csv::new(file)?),
    }))
}

#[cfg(test)]
mod tests {
    use lakegate_columnar::{read_parquet, text::format_strings};

    use super::*;

    const ALL_COLUMNS: &str = r#"{"nulls": {}}"#;

    fn convert_text(text: &str, rule: &str) -> Result<TextTable> {
        let file = NamedTempFile::new()?;
        std::fs::write(&file, text)?;
        let mut usage = RuleUsage::new(&[serde_json::from_str(rule).unwrap()]);
        usage.quotes_values = true;
        read_as_parquet(&[DataFile { path: file.path().into(), name: "f".into() }], &usage)
    }

    /// Each stored column as `name type: values`, with `~` for NULL.
    fn describe_columns(text: &str, rule: &str) -> Vec<String> {
        let table = convert_text(text, rule).unwrap();
        let batch = read_parquet(&table.parts[0], None).unwrap().next().unwrap().unwrap();
        let describe = |(field, column): (&arrow_schema::FieldRef, &arrow_array::ArrayRef)| {
            let values: Vec<_> =
                format_strings(column).unwrap().into_iter().map(|value| value.unwrap_or("~".into())).collect();
            format!("{} {}: {}", field.name(), field.data_type(), values.join("|"))
        };
        batch.schema_ref().fields().iter().zip(batch.columns()).map(describe).collect()
    }

    fn get_error_message(text: &str, rule: &str) -> String {
        convert_text(text, rule).err().unwrap().message.strip_prefix("f: ").unwrap().into()
    }

    #[test]
    fn csv_separator_is_detected_from_the_header() {
        for text in ["a,b\n1,x\n", "a\tb\r\n1\tx", "\u{feff}sep=;\na;b\n\n1;x\n;\n", "a|b\n1|x\n", "a, b\n1, x\n"] {
            assert_eq!(describe_columns(text, ALL_COLUMNS), ["a Int64: 1", "b Utf8: x"], "{text}");
        }
    }

    #[test]
    fn csv_quotes_hold_separators_and_line_breaks() {
        assert_eq!(describe_columns(",b\n1,\"x,\"\"\ny\"\n", ALL_COLUMNS), ["column_1 Int64: 1", "b Utf8: x,\"\ny"]);
    }

    #[test]
    fn quoted_empty_line_is_a_row_only_in_a_file_of_one_column() {
        assert_eq!(describe_columns("a\r\n\"\"\r\n\r\n1\r\n\"\"", ALL_COLUMNS), ["a Int64: ~|1|~"]);
        assert_eq!(describe_columns("a,b\n\"\"\n1,2\n", ALL_COLUMNS), ["a Int64: 1", "b Int64: 2"]);
    }

    #[test]
    fn column_type_fits_every_value() {
        assert_eq!(
            describe_columns("a,b,c\n1,TRUE,1\n007,false,x\n", ALL_COLUMNS),
            ["a Utf8: 1|007", "b Boolean: true|false", "c Utf8: 1|x"]
        );
    }

    #[test]
    fn placeholder_is_null_unless_the_column_has_other_text() {
        assert_eq!(
            describe_columns("a,b,c\nNA,NA,NA\n1,DE,null\n", ALL_COLUMNS),
            ["a Int64: ~|1", "b Utf8: NA|DE", "c Utf8: ~|~"]
        );
        // The first batch has only placeholders.
        let late = describe_columns(&format!("a\n{}DE\n", "NA\n".repeat(9000)), ALL_COLUMNS);
        assert!(late[0].starts_with("a Utf8: NA|NA|"));
    }

    #[test]
    fn fractions_are_stored_without_rounding() {
        let text = "a;b;c\n0,1;12345678901234567,89;1e-3\n20; NA;0.5\n-3,25; 7 ;NaN\n";
        assert_eq!(
            describe_columns(text, ALL_COLUMNS)[..2],
            ["a Float64: 0.1|20.0|-3.25", "b Utf8: 12345678901234567.89|~|7"]
        );
        assert_eq!(convert_text(text, ALL_COLUMNS).unwrap().decimals, [("a".into(), 4, 2)]);
    }

    #[test]
    fn other_formats_are_not_csv() {
        for (text, expected) in [
            ("\n<!DOCTYPE html>\n<html>\n</html>\n", "line 2 begins HTML or XML"),
            ("<html>\n<body>502 Bad Gateway</body>\n</html>\n", "line 1 begins HTML or XML"),
            ("<p>a, b</p>\n<p>c, d</p>\n", "line 1 begins HTML or XML"),
            ("\u{feff}<?xml version=\"1.0\"?>\n<Error/>", "line 1 begins HTML or XML"),
            ("[\n  {\n    \"a\": 1\n  }\n]\n", "line 1 begins a JSON array"),
            ("[{\"a\": 1},\n {\"a\": 2}]", "line 1 begins a JSON array"),
            ("[1,2]\n[3,4]\n", "line 1 begins a JSON array"),
            ("[]", "line 1 begins a JSON array"),
            ("Obj\u{1}\u{4}\u{14}avro.codec\nrow\n", "line 1 is not UTF-8 text"),
            ("a\0,\0b\0\n\0", "line 1 is not UTF-8 text"),
        ] {
            let message = get_error_message(text, ALL_COLUMNS);
            assert!(message.starts_with(expected), "{text}: {message}");
        }
        for header in ["<DATE>,<OPEN>", "[id],[name]", "<5,5+"] {
            assert_eq!(describe_columns(&format!("{header}\n1,2\n"), ALL_COLUMNS).len(), 2, "{header}");
        }
    }

    #[test]
    fn input_past_a_limit_is_rejected_with_the_limit() {
        let long = "x".repeat(33 << 20);
        let join = |count, format: fn(usize) -> String| (0..count).map(format).collect::<String>();
        for (text, expected) in [
            (join(10_001, |n| format!("c{n},")), "the file has more columns than the limit of 10000"),
            (join(10_001, |n| format!("{{\"c{n}\":1}}\n")), "the file has more columns than the limit of 10000"),
            ("c,".repeat(1_000_000), "the row on line 1 is longer than the limit of 1 MB"),
            (format!("a\n1\n{long}"), "the row on line 3 is longer than the limit of 32 MB"),
            (format!("{{}}\n{{\"a\":\"{long}"), "line 2 is longer than the limit of 32 MB"),
            (format!("{{\"a\":{}", "[".repeat(100_000)), "line 1 is nested deeper than the limit of 200 levels"),
        ] {
            assert_eq!(get_error_message(&text, r#"{"row_count": {}}"#), expected);
        }
        let endless = read_as_parquet(&[Path::new("/dev/zero").into()], &RuleUsage::default()).err().unwrap();
        assert_eq!(endless.message, "/dev/zero: a line is longer than the limit of 32 MB");
    }

    #[test]
    fn comma_is_decimal_only_if_it_cannot_separate_thousands() {
        assert_eq!(
            describe_columns("a;b\n1,234;1,234\n2,5;2,500\n", ALL_COLUMNS),
            ["a Float64: 1.234|2.5", "b Utf8: 1,234|2,500"]
        );
    }

    #[test]
    fn ambiguous_value_is_rejected_only_if_a_rule_computes_with_it() {
        let text = "date,n\n01/02/2027,1\n";
        let message = get_error_message(text, r#"{"range": {"column": "date", "from": "2027-01-01"}}"#);
        assert!(message.starts_with("line 2: `01/02/2027` in column `date`"), "{message}");
        assert!(convert_text(text, r#"{"schema": {"columns": {"n": "date"}}}"#).is_ok());
    }

    #[test]
    fn word_among_numbers_is_rejected_only_in_a_comparison_of_columns() {
        let text = "a,b\n1,1\n2,2\nmany,many\n";
        assert!(get_error_message(text, r#"{"failed_rows": {"condition": "a > b"}}"#).ends_with("line 4 has `many`"));
        let table = convert_text(text, r#"{"metric": {"sql": "max(try_cast(a as int))"}}"#).unwrap();
        assert_eq!(table.text_causes, [("a".into(), "line 4 has `many`".into())]);
    }

    #[test]
    fn unreferenced_columns_are_not_stored() {
        let table = convert_text("a,b,c\n1,2,\n", r#"{"nulls": {"column": "C"}}"#).unwrap();
        assert_eq!((table.unread, table.untyped), (vec!["b".to_owned()], vec!["c".to_owned()]));
    }

    #[test]
    fn pattern_keeps_the_raw_text_of_numbers() {
        assert_eq!(
            describe_columns("n\n+1.50\n", r#"{"pattern": {"column": "n", "regex": "0$"}}"#),
            ["n Float64: 1.5", "lakegate_text_of_n Utf8: +1.50"]
        );
    }

    #[test]
    fn malformed_csv_is_reported_by_line() {
        for (text, expected) in [
            ("a,b\r\n\r\n1,2,3\r\n", "line 3 has 3 fields, and the header on line 1 has 2"),
            ("a,b\n1,2\na,b\n", "line 3 repeats the header"),
            ("a,b\n1,2\nTotal,2\n", "line 3, the last, looks like a row of totals"),
            ("a,b\n1,\"2\n3,4\n", "a quote that opens on line 2 is never closed"),
        ] {
            assert_eq!(get_error_message(text, ALL_COLUMNS), expected);
        }
    }

    #[test]
    fn json_keys_may_be_missing_or_reordered_and_strings_stay_text() {
        assert_eq!(
            describe_columns("{\"a\":1}\n{\"b\":\"2\",\"a\":null}\n\n{\"a\":3}", ALL_COLUMNS),
            ["a Int64: 1|~|3", "b Utf8: ~|2|~"]
        );
    }

    #[test]
    fn malformed_json_is_reported_by_line() {
        assert_eq!(get_error_message("{\"a\":1}\n{\"a\":1,\"a\":2}\n", ALL_COLUMNS), "line 2 has `a` twice");
        assert!(get_error_message("{\"a\":1}\n{\"a\":\n", ALL_COLUMNS).starts_with("line 2, column "));
    }
}
