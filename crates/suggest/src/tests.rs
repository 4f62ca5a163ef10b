//! The decisions from a profile to rules, on columns that are profiled in memory.

use std::collections::{BTreeMap, HashSet};

use lakegate_config::{
    Document,
    file::ColumnType::{self, *},
    rules_text::RuleLine,
};

use super::*;

type TestColumn = (Column, ColumnSample);

/// A column whose value in each row is `generate` of the row's index, with `~` for NULL.
fn build_column<T: ToString>(
    name: &str,
    kind: ColumnType,
    row_count: usize,
    generate: impl Fn(usize) -> T,
) -> TestColumn {
    let values = (0..row_count).map(|row| Some(generate(row).to_string()).filter(|text| text != "~"));
    (Column::new(name, kind), values.collect())
}

fn build_cycle(name: &str, row_count: usize, values: &[&str]) -> TestColumn {
    build_column(name, Text, row_count, |row| values[row % values.len()])
}

/// The output for a table `orders`, after the real parser has accepted it.
fn suggest_rules(columns: &[TestColumn], constraints: &str) -> String {
    let subject = Subject {
        name: "orders".into(),
        columns: columns.iter().map(|(column, _)| column.clone()).collect(),
        constraints: serde_json::from_str(&format!("[{constraints}]")).unwrap(),
        ..Subject::default()
    };
    let get_values = |name: &str| &columns.iter().find(|(column, _)| column.name == name).unwrap().1;
    let row_count = columns.first().map_or(0, |(_, values)| values.len());
    let (sampled, row_limit) = subject.plan_sample();
    let sample = sampled.iter().map(|column| get_values(&column.name)[..row_limit.min(row_count)].to_vec());
    let plan = ProfilePlan::new(&subject, sample.collect());
    let count_violations = |rule: &RuleLine| {
        let list_cells = || get_values(rule.settings["column"].as_str().unwrap()).iter();
        (match rule.measure {
            "nulls" => list_cells().filter(|cell| cell.is_none()).count(),
            "range" => list_cells().flatten().filter(|cell| cell.starts_with('-')).count(),
            "duplicates" => {
                let names = rule.settings["columns"].as_array().unwrap();
                let get_key = |row: usize| names.iter().map(|name| &get_values(name.as_str().unwrap())[row]).collect();
                row_count - (0..row_count).map(get_key).collect::<HashSet<Vec<_>>>().len()
            }
            _ => 0,
        }) as u64
    };
    let count_values = |column: &Column| {
        let mut counts = BTreeMap::new();
        get_values(&column.name).iter().flatten().for_each(|value| *counts.entry(value.clone()).or_default() += 1);
        counts.into_iter().collect()
    };
    let text = plan.render_rules(&Profile {
        row_count: row_count as u64,
        violation_counts: plan.list_rules().into_iter().map(count_violations).collect(),
        value_counts: plan.list_category_columns().into_iter().map(count_values).collect(),
    });
    Document::parse("rules.yaml".as_ref(), text.clone()).unwrap().parse_rules().unwrap();
    text
}

/// The suggested rules of `measure`, without their key.
fn list_rules(columns: &[TestColumn], constraints: &str, measure: &str) -> Vec<String> {
    let (text, prefix) = (suggest_rules(columns, constraints), format!("- {measure}: "));
    text.lines().filter_map(|line| line.strip_prefix(&prefix)).map(String::from).collect()
}

#[test]
fn typical_table_gets_each_kind_of_rule_with_its_evidence() {
    let columns = [
        build_column("id", Integer, 600, |row| row + 1),
        build_cycle("status", 600, &["paid", "new", "NO"]),
        build_column("amount", Decimal, 600, |row| row * 7),
        build_column("coupon", Text, 600, |row| if row % 10 == 0 { "~".into() } else { format!("c{row}") }),
    ];
    let expected = r#"# Suggested from 600 rows. Review each rule before use.
# This file contains column values, in its `allowed` rules. Read them before you share it.

# The current columns and their types.
- schema: { columns: { id: integer, status: text, amount: decimal, coupon: text } }

# No duplicate in 600 rows, and it is named as the id of a row.
- duplicates: { columns: [id] }

# 3 values in 600 rows; the rarest is in 200 rows.
- allowed: { column: status, values: ["NO", new, paid] }

# NULL in 0 of 600 rows.
- nulls: { columns: [id, status, amount] }

# NULL in 60 of 600 rows. The bound is twice that rate, plus a margin.
- nulls: { column: coupon, max: 29% }

# Negative or NaN in 0 of 600 rows.
- range: { column: amount, from: 0 }

# No `range` for `id`: the name suggests an id or a signed quantity.
# No `allowed` for `coupon`: the name suggests private data or an open set of values.
"#;
    assert_eq!(suggest_rules(&columns, ""), expected);
}

#[test]
fn repeated_secrets_addresses_names_and_periods_are_not_printed() {
    for (name, values) in [
        ("password", ["correcthorse", "batterystaple"]),
        ("owner", ["alice", "bob"]),
        ("status", ["ada@example.com", "bob@example.com"]),
        ("x", ["Ada Lovelace", "Alan Turing"]),
        ("x", ["sk_live_9fQ2xLp7", "sk_live_Zt41mmW0"]),
        ("x", ["2027-01", "2027-02"]),
        ("x", ["January", "February"]),
        ("x", ["shard_1", "shard_2"]),
        ("x", ["constant", "constant"]),
        ("store_id", ["north", "south"]),
    ] {
        let text = suggest_rules(&[build_cycle(name, 1000, &values)], "");
        assert!(!text.contains(values[0]), "{text}");
    }
}

#[test]
fn small_table_prints_no_value_and_has_no_observed_rule_but_its_id() {
    let columns = [build_column("id", Integer, 12, |row| row + 4711), build_cycle("status", 12, &["paid", "open"])];
    let text = suggest_rules(&columns, "");
    assert!(!text.contains("paid") && !text.contains("471") && !text.contains("- nulls"), "{text}");
    assert!(text.contains("\n- duplicates: { columns: [id] }"), "{text}");
}

#[test]
fn growing_or_long_tailed_values_get_no_allowed() {
    let sorted = |name| build_column(name, Text, 30_000, |row| ["red", "green", "blue"][row / 10_000]);
    let rare = build_column("color", Text, 900, |row| if row == 7 { "blue" } else { ["red", "green"][row % 2] });
    assert!(suggest_rules(&[sorted("color")], "").contains("new values keep appearing"));
    assert!(suggest_rules(&[rare], "").contains("so rare"));
    assert_eq!(list_rules(&[sorted("status")], "", "allowed"), ["{ column: status, values: [blue, green, red] }"]);
}

#[test]
fn integers_are_categories_only_by_name() {
    let columns = ["quantity", "month", "priority"].map(|name| build_column(name, Integer, 300, |row| row % 3 * 5));
    assert_eq!(list_rules(&columns, "", "allowed"), ["{ column: priority, values: [0, 5, 10] }"]);
}

#[test]
fn coincidental_uniqueness_is_no_key() {
    let columns = [
        build_column("created_at", Timestamp, 500, |row| row),
        build_column("customer_id", Integer, 500, |row| row * 7919),
        build_column("amount", Integer, 500, |row| row),
        build_column("email", Text, 500, |row| format!("{row}@example.com")),
        build_column("invoice_no", Integer, 500, |row| row + 100),
    ];
    assert_eq!(list_rules(&columns, "", "duplicates"), ["{ columns: [invoice_no] }"]);
}

#[test]
fn leading_columns_are_a_key_if_they_would_otherwise_collide() {
    let build_lines = |line: fn(usize) -> usize| {
        [build_column("cart_id", Integer, 900, |row| row / 3), build_column("line", Integer, 900, line)]
    };
    assert_eq!(list_rules(&build_lines(|row| row % 3), "", "duplicates"), ["{ columns: [cart_id, line] }"]);
    assert!(list_rules(&build_lines(|row| row % 800), "", "duplicates").is_empty());
}

#[test]
fn key_that_repeats_after_the_sample_is_a_comment() {
    let text = suggest_rules(&[build_column("id", Integer, 10_002, |row| row % 10_001)], "");
    assert!(text.contains("but 1 of") && text.contains("\n# - duplicates"), "{text}");
}

#[test]
fn signed_and_empty_columns_get_no_range() {
    let columns = [
        build_column("temperature", Float, 1000, |row| row),
        build_column("x", Integer, 1000, |row| row as i64 - 500),
        build_column("unused", Float, 1000, |_| "~"),
        build_column("amount", Integer, 1000, |row| row as i64 - 10),
    ];
    assert_eq!(list_rules(&columns, "", "range"), ["{ column: amount, from: 0, max: 8% }"]);
}

#[test]
fn declared_constraints_replace_observed_rules() {
    let columns = [build_cycle("status", 600, &["paid", "new"]), build_column("level", Decimal, 600, |row| row)];
    let constraints = r#"
        {"kind": "enum", "name": "e", "columns": ["status"], "labels": ["new", "paid", "{{ void }}"]},
        {"kind": "check", "name": "c", "columns": ["level"], "expression": "(level > -5)", "is_validated": true, "is_builtin": true}"#;
    let expected = r#"{ column: status, values: [new, paid, "{{ '{{' }} void }}"] }"#;
    assert_eq!(list_rules(&columns, constraints, "allowed"), [expected]);
    assert_eq!(list_rules(&columns, constraints, "failed_rows"), [r#"{ name: c, condition: "NOT ((level > -5))" }"#]);
    assert!(list_rules(&columns, constraints, "range").is_empty());
}

#[test]
fn violated_constraint_is_a_comment() {
    let constraint = r#"{"kind": "not_null", "name": "", "columns": ["a\nb"]}"#;
    let text = suggest_rules(&[build_cycle("a\nb", 30, &["x", "~"])], constraint);
    assert!(text.contains("is violated by 15 of 30 rows") && !text.contains("\n- nulls"), "{text}");
}

#[test]
fn empty_input_gets_a_valid_file() {
    assert_eq!(list_rules(&[], "", "row_count"), ["{}"]);
    let constraint = r#"{"kind": "primary_key", "name": "k", "columns": ["a"]}"#;
    assert_eq!(list_rules(&[build_cycle("a", 0, &["x"])], constraint, "duplicates"), ["{ columns: [a] }"]);
}

#[test]
fn wide_table_stays_within_the_limits_of_a_query_and_a_check() {
    let columns: Vec<_> = (0..1600).map(|index| build_column(&format!("c{index}"), Float, 20, |row| row)).collect();
    let subject = Subject { columns: columns.iter().map(|(column, _)| column.clone()).collect(), ..Subject::default() };
    assert_eq!(ProfilePlan::new(&subject, Vec::new()).list_rules().len(), 1000);
    assert!(suggest_rules(&columns, "").contains("Only the first 500 of 1600 columns"));
}

#[test]
fn special_categories_of_personal_data_are_not_printed() {
    let names = "diagnosis religion Ethnicity race sexual_orientation political_party union_membership criminal_record \
        blood_type hivStatus disability_status is_pregnant healthstatus";
    for name in names.split(' ') {
        let text = suggest_rules(&[build_cycle(name, 600, &["alpha", "beta"])], "");
        assert!(!text.contains("alpha") && !text.contains("contains column values"), "{text}");
        assert!(text.contains(&format!("No `allowed` for `{name}`")), "{text}");
    }
    assert_eq!(list_rules(&[build_cycle("trace_level", 600, &["alpha", "beta"])], "", "allowed").len(), 1);
}

#[test]
fn skipped_columns_share_one_comment_for_each_reason() {
    let columns = [
        build_column("unused", Float, 600, |_| "~"),
        build_column("sparse", Float, 600, |row| if row % 20 == 0 { "1" } else { "~" }),
        build_column("x", Integer, 600, |row| row as i64 % 7 - 3),
        build_cycle("city", 600, &["Oslo", "Rome"]),
        build_cycle("owner", 600, &["ada", "bob"]),
        build_column("body", Text, 600, |row| row % 99),
    ];
    let text = suggest_rules(&columns, "");
    for expected in [
        "`nulls` for `unused`",
        "`nulls` for `sparse`",
        "`range` for `x`",
        "`allowed` for `city`, `owner`",
        "`allowed` for `body`",
    ] {
        assert!(text.contains(&format!("# No {expected}: ")), "{text}");
    }
}

#[test]
fn opaque_column_is_named_in_a_comment() {
    let (columns, opaque_columns) = (vec![Column::new("release", Text)], vec!["release".into()]);
    let subject = Subject { columns, opaque_columns, ..Subject::default() };
    let profile = Profile { row_count: 400, violation_counts: vec![0], value_counts: Vec::new() };
    assert!(ProfilePlan::new(&subject, Vec::new()).render_rules(&profile).contains("# No `schema` for `release`"));
}
