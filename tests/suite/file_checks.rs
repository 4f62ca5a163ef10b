//! `lakegate check` on text files as people save them: the clean file's result, or a message that names the cause.

use std::{io::Write, os::fd::AsRawFd, path::Path};

use lakegate_core::Result;
use lakegate_quality::RuleEvaluator;
use lakegate_state::report::{CheckReport, Verdict};

use crate::*;

const RULES: &str = "
- row_count
- nulls: { column: price }
- range: { column: price, from: 0 }
- duplicates: { columns: [id] }
- pattern: { column: zip, regex: '^[0-9]{5}$' }
- allowed: { column: country, values: [NA, 'a,b'] }
- metric: { sql: sum(price), min: 0 }
- freshness: { column: day, max: 1d }
";
const EXPECTED: [f64; 8] = [3.0, 1.0, 1.0, 1.0, 0.0, 1.0, 1232.25, 86_400.0];
const CSV: &str = "id,price,zip,country,day\n1,1234.5,01234,NA,2027-01-01\n2,-2.25,99999,\"a,b\",2026-12-31\n2,,00001,DE,2026-12-30\n";
const JSON_LINES: &str = r#"{"id":1,"price":1234.5,"zip":"01234","country":"NA","day":"2027-01-01"}
{"day":"2026-12-31","id":2,"price":-2.25,"zip":"99999","country":"a,b","extra":[1]}
{"id":2,"zip":"00001","country":"DE","day":"2026-12-30"}
"#;

fn check_content(name: &str, content: impl AsRef<[u8]>, rules: &str) -> Result<CheckReport> {
    let directory = tempfile::tempdir()?;
    std::fs::write(directory.path().join(name), content)?;
    check_path(&directory.path().join(name), rules)
}

pub fn list_values(report: &CheckReport) -> Vec<f64> {
    report.rules.iter().map(|rule| rule.as_f64().unwrap()).collect()
}

pub fn check_path(path: &Path, rules: &str) -> Result<CheckReport> {
    let rules = lakegate_config::Document::parse(Path::new("rules.yaml"), rules.into())?.parse_rules()?;
    lakegate::check_files(
        &[path.into()],
        &rules,
        &RuleEvaluator { at: "2027-01-02T00:00:00Z".parse().unwrap(), allow_empty: false, history: None },
    )
}

#[test]
fn format_variants_give_the_same_measures() {
    let with = |separator: &str| CSV.replace(',', separator).replace(&format!("a{separator}b"), "a,b");
    let csv = [
        CSV.into(),
        format!("\u{feff}{}", CSV.replace('\n', "\r\n")),
        CSV.replace('\n', "\r"),
        CSV.trim_end().into(),
        with("\t"),
        format!("sep=;\n{}", with(";")),
        with(";").replace('.', ","),
        format!("\n;;;;\n{};;;;\n\n", with(";").replace('\n', "\n\n")),
        CSV.replace('\n', ",,\n"),
        CSV.replace("2,,", "2,N/A,").replace("id,price", "ID, Price "),
        CSV.replace("2027-01-01", "2027-01-01 00:00"),
        CSV.replace("2027-01-01", "2027-01-01 00:00:00 UTC"),
        CSV.replace("2027-01-01", "2027-01-01T01:00:00+01:00"),
    ];
    let json = [
        JSON_LINES.into(),
        format!("\u{feff}\n{}", JSON_LINES.replace('\n', "\r\n\r\n")),
        JSON_LINES.replace("[1]", "NaN").replace("price", "pric\\u0065"),
    ];
    for (name, content) in csv.iter().map(|text| ("a [1].csv", text)).chain(json.iter().map(|text| ("a.jsonl", text))) {
        let report = check_content(name, content, RULES).unwrap_or_else(|error| panic!("{error}\n{content}"));
        assert_eq!(list_values(&report), EXPECTED, "{content}");
    }
}

#[test]
fn ambiguous_or_malformed_input_is_rejected_with_its_line_number() {
    let latin: Vec<u8> = CSV.bytes().map(|byte| if byte == b'D' { 0xe9 } else { byte }).collect();
    for (name, content, parts) in [
        ("a.csv", format!("Orders of the week\n{CSV}").into_bytes(), ["line 2", "titles"]),
        ("a.csv", format!("{CSV}Total,1232.25\n").into(), ["line 5", "totals"]),
        ("a.csv", format!("{CSV}Total,1232.25,,,\n").into(), ["line 5", "totals"]),
        ("a.csv", CSV.replace("2,,", "2,#REF!,").into(), ["line 4", "`#REF!`"]),
        ("a.csv", CSV.replace("2,,", "2,#REF!,").replace('\n', "\r\n\r\n").into(), ["line 7", "`#REF!`"]),
        ("a.csv", CSV.replace("2,,", "2,#REF!,").replace('\n', "\r").into(), ["line 4", "`#REF!`"]),
        ("a.jsonl", JSON_LINES.replace("extra", "id").into(), ["line 2", "`id` twice"]),
        ("a.jsonl", JSON_LINES.replace("2026-12-31", "2026/12/31").into(), ["line 2", "`2026/12/31`"]),
        ("a.csv", format!("{CSV}{CSV}").into(), ["line 5", "repeats the header"]),
        ("a.csv", CSV.replace("1234.5", "\"1,234.5\"").into(), ["line 2", "`1,234.5`"]),
        ("a.csv", CSV.replace("2027-01-01", "01/02/2027").into(), ["line 2", "`01/02/2027`"]),
        ("a.csv", CSV.replace(",2027", ",\"2027").replace("\"a,b\"", "x").into(), ["line 2", "never closed"]),
        ("a.csv", CSV.replace("zip", "id").into(), ["two columns", "`id`"]),
        ("a.csv", latin, ["line 4", "UTF-8"]),
        ("a.json", format!("[{}]", JSON_LINES.replace('\n', ",")).into(), ["line 1", "no array"]),
        ("a.jsonl", JSON_LINES[..100].into(), ["line 2", "whole object"]),
        ("a.csv", b"<!DOCTYPE html>\n<html>\n<p>Sign in</p>\n</html>\n".into(), ["line 1", "HTML"]),
        ("a.csv", b"[\n  {\n    \"id\": 1\n  }\n]\n".into(), ["line 1", "JSON array"]),
        ("a.parquet", CSV.into(), ["a.parquet", "not a Parquet file"]),
    ] {
        assert_contains(
            check_content(name, content, RULES).err().unwrap_or_else(|| panic!("accepted, not {parts:?}")),
            &parts,
        );
    }
}

#[test]
fn type_inference_covers_the_whole_file() {
    let late = |last: &str| format!("id,n\n{}1,{last}\n", "1,1\n".repeat(6000));
    assert_eq!(
        check_content("a.csv", late("0.5"), "- metric: { sql: sum(n), min: 0 }").unwrap().rules[0].as_f64(),
        Some(6000.5)
    );
    let lines = format!("{}{{\"id\":1,\"n\":7}}\n", "{\"id\":1}\n".repeat(6000));
    assert_eq!(check_content("a.jsonl", lines, "- nulls: { column: n }").unwrap().rules[0].as_f64(), Some(6000.0));
}

#[test]
fn parallel_read_returns_each_row_once_and_reports_line_numbers() {
    // The note's lines look like rows, so a thread may well begin inside one.
    let row = |id| format!("{id},\"{}\"\n", "1,x\n".repeat(99));
    let rows: String = (0..8000).map(row).collect();
    let report =
        check_content("a.csv", format!("id,note\n{rows}"), "[row_count, metric: { sql: sum(id), min: 0 }]").unwrap();
    assert_eq!(list_values(&report), [8000.0, 31_996_000.0]);
    let plain = "1,x\n".repeat(600_000);
    assert_contains(
        check_content("a.csv", format!("id,note\n{plain}1\n"), "- row_count").unwrap_err(),
        &["line 600002"],
    );
}

#[test]
fn a_pipe_is_read_like_a_file() {
    let (pipe, mut writer) = std::io::pipe().unwrap();
    writer.write_all(CSV.as_bytes()).unwrap();
    drop(writer);
    assert_eq!(list_values(&check_path(format!("/dev/fd/{}", pipe.as_raw_fd()).as_ref(), RULES).unwrap()), EXPECTED);
}

#[test]
fn unknown_column_error_lists_the_columns_of_the_file() {
    for (name, content) in [("a.csv", CSV), ("a.jsonl", JSON_LINES)] {
        assert_contains(
            check_content(name, content, "- nulls: { column: cuontry }").unwrap_err(),
            &["`cuontry`", "country"],
        );
    }
}

#[test]
fn column_without_values_is_valid_in_any_sql() {
    for (condition, broken) in [
        ("gap < 0 or gap > id", 0.0),
        ("gap < date '2027-01-01'", 0.0),
        ("coalesce(gap, 0) < 1", 2.0),
        ("length(gap) > 2", 0.0),
        ("abs(gap) > 1", 0.0),
    ] {
        let rules = format!("[failed_rows: {{ condition: {condition:?} }}, pattern: {{ column: gap, regex: x }}]");
        for (name, content) in [("a.csv", "id,gap\n1,\n2,\n"), ("a.jsonl", "{\"id\":1,\"gap\":null}\n{\"id\":2}")] {
            assert_eq!(
                list_values(&check_content(name, content, &rules).unwrap()),
                [broken, 0.0],
                "{name}: {condition}"
            );
        }
        assert_eq!(check_content("a.csv", "id,gap\n", &rules).unwrap().verdict, Verdict::NoData, "{condition}");
    }
}

/// The measure of each of `rules` on a file with `content`.
#[track_caller]
fn measure_rules(name: &str, content: &str, rules: &str) -> Vec<f64> {
    list_values(&check_content(name, content, rules).unwrap())
}

#[test]
fn column_of_only_placeholders_is_null() {
    let rules = "[nulls: { column: a }, failed_rows: { condition: a > 0 }, allowed: { column: a, values: [DE] }]";
    for placeholder in ["NA", "null", "N/A", "None", "-", " "] {
        assert_eq!(measure_rules("a.csv", &format!("id,a\n1,{placeholder}\n2,\n"), rules), [2.0, 0.0, 0.0]);
    }
    let rules = "[nulls: { column: a }, allowed: { column: a, values: [DE] }]";
    assert_eq!(measure_rules("a.csv", "a\nNA\nDE\n", rules), [0.0, 1.0]);
}

#[test]
fn fractions_are_compared_exactly() {
    let rules = "[failed_rows: { condition: a + b <> total }, schema: { columns: { a: float } }]";
    for (name, content, expected) in [
        ("a.csv", "a,b,total\n0.1,0.2,0.3\n1.1,2,3.10\n-0.7,0.1,-0.6\n", 0.0),
        ("a.csv", "a;b;total\n0,1;0,2;0,3\n0,1;0,2;0,31\n", 1.0),
        ("a.jsonl", r#"{"a":0.1,"b":0.2,"total":0.3}"#, 0.0),
        ("a.csv", "a,b,total\n12345678901234567.89,0.01,12345678901234567.90\nNA,1,2\n", 0.0),
        ("a.csv", "a;b;total\n12345678901234567,89;0,01;12345678901234567,91\n", 1.0),
        ("a.csv", "a,b,total\n123456789012345.1,0.2,123456789012345.3\n.1,0.2,+0.3\n", 0.0),
        ("a.jsonl", r#"{"a":100000000000000000000,"b":1,"total":100000000000000000002}"#, 1.0),
        ("a.csv", "a,b,total\n1.000000E-01,2e-1,0.3\n1.2345E+03,0.1,1234.6\n", 0.0),
        ("a.csv", "a,b,total\n0.1,0.2,0.3\nNaN,1,2\n-inf,1,2\n", 2.0),
        // A program computed these as doubles.
        ("a.csv", "a,b,total\n0.1,0.2,0.30000000000000004\n0.3333333333333333,1,1.3333333333333333\n", 0.0),
    ] {
        assert_eq!(measure_rules(name, content, rules), [expected, 0.0], "{content}");
    }
    let rules = "[range: { column: n, to: '12345678901234567.88' }, duplicates: { columns: [n] }, \
                 allowed: { column: n, values: ['12345678901234567.88'] }, pattern: { column: n, regex: '0$' }]";
    let content = "n\n12345678901234567.89\n12345678901234567.88\n12345678901234567.880\n";
    assert_eq!(measure_rules("a.csv", content, rules), [1.0, 1.0, 1.0, 2.0]);
}

#[test]
fn numbers_in_text_are_never_compared_as_text() {
    let refund = r#"{"refunded":"100.00","total":"20.00","status":"paid"}"#;
    let errors = "refunded,total\n100,20\n5,7\n#REF!,#REF!\n";
    let format_rule = |condition: &str| format!("- failed_rows: {{ condition: {condition:?} }}");
    for (name, content, condition, expected) in [
        ("a.jsonl", refund, "refunded > total and status = 'paid'", "written as text"),
        ("a.jsonl", refund, "refunded > 20 and status = 'paid'", "written as text"),
        ("a.jsonl", refund, "coalesce(refunded, '0') > total", "stored as text"),
        ("a.csv", errors, "refunded = total and total is not null", "line 4 has `#REF!`"),
        ("a.csv", errors, "refunded > 50 and total is not null", "line 4 has `#REF!`"),
        ("a.csv", errors, "abs(refunded) * 2 > 50", "line 4 has `#REF!`"),
    ] {
        assert_contains(check_content(name, content, &format_rule(condition)).unwrap_err(), &[expected]);
    }
    for (name, content, condition) in [
        ("a.jsonl", refund, "refunded::numeric > total::numeric and status = 'paid'"),
        ("a.csv", errors, "try_cast(refunded as int) > 50"),
        ("a.csv", "zip\n01234\n99999\n123\n", "length(zip) <> 5"),
    ] {
        assert_eq!(measure_rules(name, content, &format_rule(condition)), [1.0], "{condition}");
    }
}

#[test]
fn json_operators_read_nested_values() {
    let rules = r#"- failed_rows: { condition: "(payload->>'kind') is null" }"#;
    let format_lines =
        |payloads: &[&str]| payloads.iter().map(|payload| format!("{{\"payload\":{payload}}}\n")).collect::<String>();
    for (payloads, expected) in [
        (&[r#"{"kind":"NaN"}"#, r#"{"kind":null}"#, "{}", "null", "[1]"][..], 4.0),
        (&[r#"{"kind":"a"}"#, r#""plain text""#, "7"], 2.0),
    ] {
        assert_eq!(measure_rules("a.jsonl", &format_lines(payloads), rules), [expected], "{payloads:?}");
    }
    // Python's NaN is not JSON, so `kind` cannot be extracted. It must not count as missing.
    let invalid = format_lines(&[r#"{"kind":"a","score":NaN}"#]);
    assert_contains(check_content("a.jsonl", invalid, rules).unwrap_err(), &["cannot read"]);
    // Equal objects can differ in their text.
    let reordered = format_lines(&[r#"{"a":1,"b":2}"#, r#"{"b":2,"a":1}"#]);
    let error = check_content("a.jsonl", reordered, "- duplicates: { columns: [payload] }").unwrap_err();
    assert_contains(error, &["`payload` has the type json"]);
}

#[test]
fn freshness_timezone_applies_to_timestamps_without_an_offset() {
    let rules = "- freshness: { column: at, timezone: Asia/Tokyo, max: 1h }";
    for (time, hours) in [("2027-01-01 23:30:00", 9.5), ("2027-01-01T23:30:00Z", 0.5), ("2027-01-01 23:30 UTC", 0.5)] {
        assert_eq!(measure_rules("a.csv", &format!("at\n2026-12-01\n{time}\n"), rules), [hours * 3600.0], "{time}");
        assert_eq!(measure_rules("a.jsonl", &format!("{{\"at\":\"{time}\"}}"), rules), [hours * 3600.0], "{time}");
    }
}

#[test]
fn a_date_saved_as_a_number_is_not_compared_with_a_date() {
    for rule in [
        "failed_rows: { condition: day < date '2026-12-31' }",
        "failed_rows: { condition: timestamp '2026-12-31 00:00:00' > \"day\" }",
        "row_count: { where: day between date '2026-01-01' and date '2026-12-31' }",
        "duplicates: { columns: [id], where: day = date '2026-12-30' }",
    ] {
        let check = |day| check_content("a.csv", format!("id,DAY\n1,{day}\n1,{day}\n"), &format!("- {rule}"));
        assert!(list_values(&check("2026-12-30").unwrap())[0] > 0.0, "{rule}");
        let rejection = check("46386").unwrap_err().to_string().replace('"', "");
        assert_contains(rejection, &["`DAY` is a number", "write dates as"]);
    }
}

#[test]
fn a_pattern_sees_the_text_of_a_number_and_long_ids_stay_apart() {
    let rules = r"[pattern: { column: n, regex: '^\+\d\.\d0$' }, metric: { sql: sum(n), min: 0 }, nulls: {}]";
    assert_eq!(list_values(&check_content("a.csv", "n\n+1.50\n+2.00\n3.5\nNA\n", rules).unwrap()), [1.0, 7.0, 1.0]);
    for ids in ["9007199254740992\n9007199254740993\n1.5", "1.5\n9007199254740992\n9007199254740993"] {
        assert_eq!(
            list_values(&check_content("a.csv", format!("id\n{ids}"), "- duplicates: { columns: [id] }").unwrap()),
            [0.0]
        );
    }
}

#[test]
fn orphans_are_found_whatever_type_the_other_file_has() {
    let orphans = |own: &str, theirs: &str| {
        let directory = tempfile::tempdir()?;
        std::fs::write(directory.path().join("a.csv"), format!("buyer\n{own}"))?;
        std::fs::write(directory.path().join("b.csv"), format!("ID\n{theirs}"))?;
        let rules = "- orphans: { column: buyer, references: { table: b.csv, column: id } }";
        check_path(&directory.path().join("a.csv"), rules).map(|report| list_values(&report)[0])
    };
    for (own, theirs, expected) in [
        ("1\n2\n7", "1\nGUEST\n007", 2.0),
        ("1\nGUEST", "1\n2", 1.0),
        ("1\n2", "1.0\n2.5", 1.0),
        ("1\n2", "", 2.0),
        ("2027-01-01", "", 1.0),
    ] {
        assert_eq!(orphans(own, theirs).unwrap(), expected, "{own} in {theirs}");
    }
    assert_contains(orphans("2027-01-01", "20819").unwrap_err(), &["`buyer`", "b.csv", "dates or times"]);
}

#[test]
fn duplicates_are_counted_among_integers_however_far_apart() {
    let report = check_content(
        "a.csv",
        format!("n\n{0}\n5\n{1}\n{0}\n5\n", i64::MIN, i64::MAX),
        "- duplicates: { columns: [n] }",
    )
    .unwrap();
    assert_eq!(report.rules[0].as_f64(), Some(2.0));
}

#[test]
fn a_file_without_rows_is_no_data_and_a_word_among_numbers_is_out_of_range() {
    for (name, content) in [("a.csv", CSV.lines().next().unwrap()), ("a.csv", ""), ("a.jsonl", "\n")] {
        assert_eq!(check_content(name, content, RULES).unwrap().verdict, Verdict::NoData, "{name}: {content}");
    }
    let report = check_content("a.csv", "n\n9\n10\nmany\n", "- range: { column: n, from: 2, to: 50 }").unwrap();
    assert_eq!(report.rules[0].as_f64(), Some(1.0));
}
