//! Layouts that only a low-level writer produces. `tests/e2e/test_other_writers.py` has the files of other tools.

use std::{io::Write, sync::Arc};

use arrow_array::{types::Int32Type as ArrowInt32, *};
use lakegate_columnar::FileSink;
use lakegate_quality::TextType;
use parquet::{
    data_type::{ByteArrayType, DataType, Int32Type, Int96, Int96Type},
    file::writer::SerializedFileWriter,
    schema::parser::parse_message_type,
};
use tempfile::NamedTempFile;

use super::*;
use crate::engine::collect_frame;

/// Writes a file with one leaf, from its values and its definition and repetition levels.
fn write_leaf<T: DataType>(field: &str, values: &[T::T], levels: [&[i16]; 2]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    let schema = Arc::new(parse_message_type(&format!("message m {{ {field} }}")).unwrap());
    let mut writer = SerializedFileWriter::new(file.reopen().unwrap(), schema, Default::default()).unwrap();
    let mut group = writer.next_row_group().unwrap();
    let mut column = group.next_column().unwrap().unwrap();
    let [definition, repetition] = levels.map(|levels| Some(levels).filter(|levels| !levels.is_empty()));
    column.typed::<T>().write_batch(values, definition, repetition).unwrap();
    column.close().unwrap();
    group.close().unwrap();
    writer.close().unwrap();
    file
}

fn scan_file(file: &NamedTempFile) -> Scan {
    scan_parquet(&[file.path()], &|_| true, false).unwrap()
}

/// The values of the first column, as polars prints them.
fn list_values(scan: &Scan) -> Vec<String> {
    let frame = run_off_runtime(|| collect_frame(scan.frame.clone())).unwrap();
    let format_value = |value| match value {
        polars::prelude::AnyValue::List(items) => format!("{} items", items.len()),
        value => value.str_value().into_owned(),
    };
    frame.columns()[0].as_materialized_series().rechunk().iter().map(format_value).collect()
}

#[test]
fn own_files_are_scanned_directly() {
    let columns: [(&str, ArrayRef); _] = [
        ("a", Arc::new(BooleanArray::from(vec![true]))),
        ("b", Arc::new(Int16Array::from(vec![1]))),
        ("c", Arc::new(Float32Array::from(vec![1.0]))),
        ("d", Arc::new(Decimal128Array::from(vec![1]))),
        ("e", Arc::new(Date32Array::from(vec![1]))),
        ("f", Arc::new(TimestampMicrosecondArray::from(vec![1]).with_timezone("+00:00"))),
        ("g", Arc::new(StringArray::from(vec!["PAR1"]))),
        ("h", Arc::new(BinaryArray::from(vec![&b"x"[..]]))),
        ("i", Arc::new(ListArray::from_iter_primitive::<ArrowInt32, _, _>([Some([Some(1)])]))),
    ];
    let file = NamedTempFile::new().unwrap();
    let mut sink = FileSink::new(file.reopen().unwrap());
    sink.push(&RecordBatch::try_from_iter(columns).unwrap()).unwrap();
    sink.finish().unwrap();
    let scan = scan_file(&file);
    assert_eq!((scan.transcoded.is_none(), scan.schema.len()), (true, 9));
}

#[test]
fn repeated_field_without_annotation_is_a_list() {
    for field in ["repeated int32 a;", "repeated group a { required int32 b; }"] {
        let file = write_leaf::<Int32Type>(field, &[1, 2, 3], [&[1, 1, 0, 1], &[0, 1, 0, 0]]);
        assert_eq!(list_values(&scan_file(&file)), ["2 items", "0 items", "1 items"], "{field}");
    }
}

#[test]
fn row_groups_decide_the_row_count() {
    let file = write_leaf::<Int32Type>("required int32 a;", &[1, 2], [&[], &[]]);
    let mut bytes = std::fs::read(&file).unwrap();
    let footer = &mut bytes[ParquetFile::open(file.path()).unwrap().footer_offset as usize..];
    // `num_rows` is the `i64` field before the list of one row group.
    let index = footer.windows(4).position(|window| window == [0x16, 4, 0x19, 0x1c]).unwrap();
    footer[index + 1] = 0;
    file.reopen().unwrap().write_all(&bytes).unwrap();
    assert_eq!(ParquetFile::open(file.path()).unwrap().metadata.file_metadata().num_rows(), 0);
    let scan = scan_parquet(&[file.path()], &|_| false, false).unwrap();
    assert_eq!(list_values(&scan).len(), 2);
}

#[test]
fn variable_length_decimal_keeps_its_sign_and_scale() {
    let values = [vec![0x01, 0x00].into(), vec![0xff].into()];
    let file = write_leaf::<ByteArrayType>("required binary a (DECIMAL(4,2));", &values, [&[], &[]]);
    assert_eq!(list_values(&scan_file(&file)), ["2.56", "-0.01"]);
}

#[test]
fn enum_annotation_is_a_label() {
    let scan = scan_file(&write_leaf::<ByteArrayType>("optional binary a (ENUM);", &["x".into()], [&[1, 0], &[]]));
    assert_eq!((scan.columns[0].text_type, list_values(&scan)), (TextType::Label, vec!["x".into(), "null".into()]));
}

#[test]
fn unsupported_type_keeps_only_its_nulls() {
    for (annotation, expected) in [("BSON", "BSON"), ("DECIMAL(90,0)", "DECIMAL(90,0)")] {
        let field = format!("optional binary a ({annotation});");
        let scan = scan_file(&write_leaf::<ByteArrayType>(&field, &[vec![1; 36].into()], [&[1, 0], &[]]));
        assert_eq!((scan.columns[0].format_type().as_str(), &scan.unsupported[..]), (expected, &["a".to_owned()][..]));
        assert_eq!(list_values(&scan), ["true", "null"]);
    }
}

#[test]
fn int96_that_fits_no_unit_is_unsupported() {
    let [year_1, with_nanosecond] = [vec![0, 0, 1_721_426], vec![1, 0, 2_440_588]].map(Int96::from);
    let count_unsupported = |values: &[Int96]| {
        scan_file(&write_leaf::<Int96Type>("required int96 a;", values, [&[], &[]])).unsupported.len()
    };
    assert_eq!([&[year_1][..], &[with_nanosecond], &[year_1, with_nanosecond]].map(count_unsupported), [0, 0, 1]);
}
