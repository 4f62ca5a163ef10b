//! The modes of `duplicates`, composite `orphans`, `columns` and exclusive bounds, on every engine and on files.

use lakegate_config::Document;
use lakegate_quality::{CheckPlan, Scope};
use lakegate_sql::Dialect;
use lakegate_state::report::{CheckReport, Verdict};

use crate::{
    engines::{DATE, TestEngine, get_deadline},
    *,
};

const COLUMNS: [(&str, &str); 6] =
    [("id", "bigint"), ("code", "text"), ("x", "text"), ("order", "bigint"), ("score", "float8"), ("unset", "text")];
const ROWS: [&str; 10] = [
    "1|a|a|1|NaN|~",
    "2|a|a|1|NaN|~",
    "3|a|a|1|0.5|~",
    "4|b|b|~|0.5|~",
    "5|b|b|~|1|~",
    "6|c|~|~|2|~",
    "7|d|~|~|3|~",
    "8|e|a|2|4|~",
    "9|~|c|1|5|~",
    "10|~|~|1|~|~",
];
const PARENT_COLUMNS: [(&str, &str); 2] = [("p", "text"), ("q", "decimal(8,2)")];
/// Each column alone has every value of the keys (a, 2) and (c, 1).
const PARENT_ROWS: [&str; 5] = ["a|1.00", "a|1.00", "c|2.00", "b|~", "~|1.00"];

const ORPHANS: &str = "orphans: { columns: [x, order], references: { table: PARENT, columns: [p, q] } }";

/// A rule, and the value of each of its results with whether it passes.
const CASES: &[(&str, &[(f64, bool)])] = &[
    ("duplicates: { columns: [code] }", &[(3.0, false)]),
    ("duplicates: { columns: [code], count: keys }", &[(2.0, false)]),
    ("duplicates: { columns: [code], count: rows, max: 50% }", &[(5.0, true)]),
    ("duplicates: { columns: [code], count: rows, below: 50% }", &[(5.0, false)]),
    ("duplicates: { columns: [code], nulls: equal }", &[(4.0, false)]),
    ("duplicates: { columns: [code], nulls: equal, count: keys }", &[(3.0, false)]),
    ("duplicates: { columns: [code], nulls: equal, count: rows }", &[(7.0, false)]),
    ("duplicates: { columns: [code], count: rows, where: id > 2, min: 25%, max: 25% }", &[(2.0, true)]),
    ("duplicates: { columns: [code], nulls: equal, where: id > 4 }", &[(1.0, false)]),
    ("duplicates: { columns: [x, order] }", &[(2.0, false)]),
    ("duplicates: { columns: [x, order], count: keys }", &[(1.0, false)]),
    ("duplicates: { columns: [x, order], count: rows }", &[(3.0, false)]),
    ("duplicates: { columns: [x, order], nulls: equal }", &[(4.0, false)]),
    ("duplicates: { columns: [x, order], nulls: equal, count: keys }", &[(3.0, false)]),
    ("duplicates: { columns: [x, order], nulls: equal, count: rows }", &[(7.0, false)]),
    ("duplicates: { columns: [id], nulls: equal }", &[(0.0, true)]),
    ("duplicates: { columns: [id], count: rows }", &[(0.0, true)]),
    ("duplicates: { columns: [score], count: rows }", &[(4.0, false)]),
    ("duplicates: { columns: [unset], count: keys }", &[(0.0, true)]),
    ("duplicates: { columns: [unset], nulls: equal }", &[(9.0, false)]),
    (ORPHANS, &[(2.0, false)]),
    (
        "orphans: { columns: [order, x], references: { table: PARENT, columns: [q, p] }, where: id > 8 }",
        &[(1.0, false)],
    ),
    ("orphans: { columns: [x, unset], references: { table: PARENT, columns: [p, p] } }", &[(0.0, true)]),
    ("orphans: { columns: [code], references: { table: PARENT, column: p } }", &[(2.0, false)]),
    ("nulls: { columns: [id, code, x], below: 30% }", &[(0.0, true), (2.0, true), (3.0, false)]),
    ("range: { columns: [id, order], to: 2 }", &[(8.0, false), (0.0, true)]),
    ("row_count: { above: 9, below: 11 }", &[(10.0, true)]),
    ("row_count: { above: 10 }", &[(10.0, false)]),
    ("metric: { sql: sum(id), above: 55 }", &[(55.0, false)]),
    ("metric: { sql: sum(id), below: 55.000000000000001 }", &[(55.0, true)]),
];

fn format_rules(parent_table: &str) -> String {
    format!("[{}]", CASES.iter().map(|(rule, _)| rule.replace("PARENT", parent_table)).collect::<Vec<_>>().join(", "))
}

fn assert_expected_results(report: &CheckReport) {
    let expected: Vec<_> = CASES.iter().flat_map(|(_, results)| *results).collect();
    assert_eq!(report.rules.len(), expected.len());
    let mismatches = report.rules.iter().zip(expected).filter(|(result, (value, passes))| {
        result.as_f64() != Some(*value) || (result.verdict == Verdict::Pass) != *passes
    });
    assert_eq!(mismatches.map(|(result, expected)| format!("{result}: {expected:?}")).collect::<Vec<_>>(), [""; 0]);
}

async fn start_engine(dialect: Dialect) -> TestEngine {
    let engine = TestEngine::start(dialect, "UTC").await;
    engine.create_table("keyed", &COLUMNS, &ROWS).await;
    engine.create_table("parent", &PARENT_COLUMNS, &PARENT_ROWS).await;
    engine
}

/// The sorted CSV lines of `render_failing_keys` for `rule`, in the scope `id > 1`.
async fn list_failing_keys(engine: &TestEngine, rule: &str) -> Vec<String> {
    let text = format!("- {}", rule.replace("PARENT", &format!("{}parent", engine.prefix)));
    let rules = Document::parse("rules.yaml".as_ref(), text).unwrap().parse_table_rules(engine.dialect).unwrap();
    let scope = Scope {
        dialect: engine.dialect,
        table: format!("{}keyed", engine.prefix),
        filter: Some(&"id > 1".into()),
        rules: &rules,
        values: &Default::default(),
        zone: jiff::tz::TimeZone::UTC,
        now: jiff::Timestamp::now(),
    };
    let run_query = async |sql| engine.collect_result(sql).await;
    let render_probe = |names: &[String]| scope.render_probe(None, names);
    let columns = engine.engine.load_columns(&scope.table, &render_probe, get_deadline(), run_query).await.unwrap();
    let mut referenced_columns = Vec::new();
    for reference in scope.list_references().unwrap() {
        let render_probe = |_: &[String]| reference.probe.clone();
        let columns = engine.engine.load_columns(&reference.table, &render_probe, get_deadline(), run_query).await;
        referenced_columns.push(reference.select_column(&columns.unwrap()).unwrap());
    }
    let query = CheckPlan::new(&scope, &columns, referenced_columns).unwrap().render_failing_keys(0).unwrap();
    let mut csv = Vec::new();
    for batch in engine.collect_result(query).await.unwrap().0 {
        lakegate_columnar::text::write_lines(lakegate_config::file::Format::Csv, &batch, &mut csv).unwrap();
    }
    let mut lines: Vec<String> = String::from_utf8(csv).unwrap().lines().map(String::from).collect();
    lines.sort();
    lines
}

async fn assert_engine_conforms(dialect: Dialect) {
    let engine = start_engine(dialect).await;
    let (connection, prefix) = (engine.connection, &engine.prefix);
    let rules = format_rules(&format!("{prefix}parent"));
    let check = format!("connection: {connection}, table: {prefix}keyed, samples: off, rules: {rules}");
    engine.env.deploy_pipelines(&format!("pipelines: {{ p: {{ steps: [check: {{ {check} }}] }} }}"));
    let run = engine.env.run_pipeline("p", DATE).await;
    assert_expected_results(run.steps[0].report.as_ref().unwrap_or_else(|| panic!("{}", get_failure(&run))));

    assert_eq!(list_failing_keys(&engine, "duplicates: { columns: [code] }").await, ["a,2", "b,2"]);
    let rule = "duplicates: { columns: [x, order], nulls: equal, where: id <> 4 }";
    assert_eq!(list_failing_keys(&engine, rule).await, [",,2", "a,1,2"]);
    assert_eq!(list_failing_keys(&engine, ORPHANS).await, ["a,2", "c,1"]);
}

#[tokio::test]
async fn postgres_conforms() {
    assert_engine_conforms(Dialect::Postgres).await;
}

#[tokio::test]
async fn trino_conforms() {
    assert_engine_conforms(Dialect::Trino).await;
}

#[tokio::test]
async fn spark_conforms() {
    assert_engine_conforms(Dialect::Databricks).await;
}

#[tokio::test]
async fn zetasql_conforms() {
    assert_engine_conforms(Dialect::BigQuery).await;
}

#[tokio::test]
async fn parquet_conforms() {
    let cluster = start_engine(Dialect::Postgres).await.cluster.unwrap();
    let parent = types::export_table(&cluster, "parent", &[]).await.unwrap();
    let file = types::export_table(&cluster, "keyed", &[]).await.unwrap();
    let rules = format_rules(&parent.path().to_string_lossy());
    assert_expected_results(&file_checks::check_path(file.path(), &rules).unwrap());
}

#[test]
fn csv_conforms() {
    let directory = tempfile::tempdir().unwrap();
    let write_csv = |name: &str, columns: &[(&str, &str)], rows: &[&str]| {
        let header = columns.iter().map(|(name, _)| *name).collect::<Vec<_>>().join("|");
        std::fs::write(directory.path().join(name), format!("{header}\n{}\n", rows.join("\n").replace('~', "")))
            .unwrap();
    };
    write_csv("keyed.csv", &COLUMNS, &ROWS);
    write_csv("parent.csv", &PARENT_COLUMNS, &PARENT_ROWS);
    let report = file_checks::check_path(&directory.path().join("keyed.csv"), &format_rules("parent.csv"));
    assert_expected_results(&report.unwrap());
}
