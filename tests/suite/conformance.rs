//! The same table and rules on every engine, with the same expected values.
//!
//! Postgres and Trino are the real servers. Databricks SQL runs on local Spark, and BigQuery's on ZetaSQL.

use std::path::Path;

use lakegate_config::file::Rule;
use lakegate_quality::{CheckPlan, RuleEvaluator, Scope};
use lakegate_sql::{Dialect, Sql};
use lakegate_state::report::{CheckReport, Verdict};
use serde_json::json;

use crate::{
    engines::{DATE, TestEngine, get_deadline},
    *,
};

/// A rule, its value, and whether it passes.
const CASES: &[(&str, f64, bool)] = &[
    ("row_count: { min: 10, max: 10 }", 10.0, true),
    ("row_count: { where: id > 7, min: 30% }", 3.0, true),
    ("row_count: { where: id > 99, min: 1 }", 0.0, false),
    ("nulls: { column: code, max: 20% }", 2.0, true),
    ("nulls: { column: code, max: 19.999% }", 2.0, false),
    ("nulls: { column: code, where: id > 4, max: 2 }", 2.0, true),
    ("nulls: { column: ORDER }", 1.0, false),
    ("nulls: {}", 4.0, false),
    ("duplicates: { columns: [code] }", 2.0, false),
    ("duplicates: { columns: [code, order] }", 1.0, false),
    ("duplicates: { columns: [id] }", 0.0, true),
    ("duplicates: { columns: [order], where: id > 1 }", 5.0, false),
    ("duplicates: { columns: [id], where: id > 99 }", 0.0, false),
    ("range: { column: score, from: 0 }", 2.0, false),
    ("range: { column: score, to: 100 }", 2.0, false),
    ("range: { column: price, from: 0.10, to: 99.99 }", 1.0, false),
    ("range: { column: day, from: 2027-01-02, to: 2027-01-09 }", 2.0, false),
    ("range: { column: odd name, from: 2, to: 10 }", 2.0, false),
    ("allowed: { column: code, values: [a, NO, \"it's\", 'back\\slash'] }", 2.0, false),
    ("allowed: { column: order, values: [1, 2] }", 1.0, false),
    ("pattern: { column: code, regex: \"^[a-z']+$\" }", 3.0, false),
    ("pattern: { column: code, regex: '\\\\' }", 7.0, false),
    ("failed_rows: { condition: \"price > 50 or code = 'NO'\", max: 30% }", 3.0, true),
    ("failed_rows: { condition: score is null and id < 0 }", 0.0, true),
    ("orphans: { column: order, references: { table: OTHER, column: id } }", 1.0, false),
    (
        "schema: { columns: { id: integer, score: float, price: decimal, code: text, day: date, seen: timestamp } }",
        0.0,
        true,
    ),
    ("schema: { columns: { id: text, gone: any } }", 2.0, false),
    ("metric: { name: total, sql: sum(price), min: 210.08 }", 210.08, true),
    ("metric: { name: some, sql: sum(id) * 2 + count(*), where: id <= 3, max: 14 }", 15.0, false),
    ("metric: { name: odd, sql: sign(min(id)), where: id > 5, min: 1 }", 1.0, true),
    ("metric: { name: kinds, sql: count(distinct code), where: id < 5, max: 2 }", 2.0, true),
];

const ROWS: [&str; 10] = [
    "1|a|1|0.5|0.10|2",
    "2|a|1|NaN|99.99|10",
    "3|a|2|-1|100.00|9",
    "4|it's|1|Infinity|1.00|11",
    "5|~|1|100|1.00|x",
    "6|~|1|~|1.00|3",
    "7|NO|~|1|1.00|3",
    "8|back\\slash|3|1|~|3",
    "9|b\n|2|1|4.99|3",
    "10|c|2|1|1.00|3",
];
/// The run's tick, at which the newest row is 90 minutes old.
const TICK: &str = "2027-01-10T13:30:00Z";

/// Creates the tables `t` and `other`.
async fn create_tables(engine: &TestEngine) {
    let columns = [
        ("id", "bigint"),
        ("code", "text"),
        ("order", "bigint"),
        ("score", "float8"),
        ("price", "decimal(8,2)"),
        ("odd name", "text"),
        ("day", "date"),
        ("seen", "timestamptz"),
    ];
    let rows = (1..).zip(ROWS).map(|(day, row)| format!("{row}|2027-01-{day:02}|2027-01-{day:02} 12:00:00+00:00"));
    engine.create_table("t", &columns, &rows.collect::<Vec<_>>()).await;
    engine.create_table("other", &[("id", "bigint")], &["1", "1", "2", "~"]).await;
}

fn format_rules(other: &str) -> String {
    let cases = CASES.iter().map(|(rule, ..)| rule.replace("OTHER", other));
    format!(
        "[{}, freshness: {{ column: seen, max: 90m }}, freshness: {{ column: day, max: 1h }}]",
        cases.collect::<Vec<_>>().join(", ")
    )
}

fn assert_conforms(report: &CheckReport) {
    let expected = CASES
        .iter()
        .copied()
        .chain([("freshness of a timestamp", 5400.0, true), ("freshness of a date", 48_600.0, false)]);
    let differs = |((rule, value, passes), rule_result): ((&str, f64, bool), &lakegate_state::report::RuleResult)| {
        (rule_result.as_f64() != Some(value) || (rule_result.verdict == Verdict::Pass) != passes)
            .then(|| format!("{rule} gave {} {rule_result}", rule_result.verdict))
    };
    assert_eq!(expected.zip(&report.rules).filter_map(differs).collect::<Vec<_>>(), [""; 0]);
    assert_eq!((report.rules.len(), report.rows, report.verdict), (CASES.len() + 2, 10, Verdict::Fail));
}

fn assert_empty_is_no_data(report: &CheckReport) {
    assert_eq!((report.verdict, report.rows), (Verdict::NoData, 0));
    assert!(report.rules.iter().all(|rule| rule.verdict != Verdict::Pass), "{report:?}");
}

fn format_gates(connection: &str, table: &str, other: &str) -> String {
    let check = |name: &str, scope: &str| {
        format!(
            "  {name}:\n    trigger: {{ schedule: {{ cron: 30 13 * * * }} }}\n    steps: [check: {{ connection: {connection}, table: {table}, where: \"{scope}\", rules: {} }}]\n",
            format_rules(other)
        )
    };
    let echo = format!(
        "  echo:\n    params: {{ text: \"it's \\\\ ${{x}} -- ;\", n: -2 }}\n    steps:\n\
         \x20   - execute: {{ connection: {connection}, sql: \"create table {table}_copy as select id, code from {table} where id < 3\" }}\n\
         \x20   - query: {{ connection: {connection}, sql: \"select id -{{{{ params.n }}}} as n, '{{{{ params.text }}}}' as echo, {{{{ date }}}} as d from {table}_copy order by id\" }}\n"
    );
    format!(
        "pipelines:\n{}{}{echo}",
        check("all", "day <= {{ date }} and seen < {{ period.end }}"),
        check("none", "day > '{{ date }}'")
    )
}

async fn assert_engine_conforms(engine: &TestEngine) {
    let (env, prefix) = (&engine.env, &engine.prefix);
    create_tables(engine).await;
    env.deploy_pipelines(&format_gates(engine.connection, &format!("{prefix}t"), &format!("{prefix}other")));
    let report = async |name| {
        let run = env.run_pipeline(name, DATE).await;
        run.steps[0].report.clone().unwrap_or_else(|| panic!("{}", get_failure(&run)))
    };
    let all = report("all").await;
    assert_conforms(&all);
    assert!(all.rules[4].sample.is_some(), "{:?}", all.rules[4]);
    assert_empty_is_no_data(&report("none").await);

    let echo = env.run_pipeline("echo", DATE).await;
    assert_succeeded(&echo);
    let parts = lakegate_runtime::records::load_step_manifest(&env.aws, &echo, "query").await.unwrap().parts;
    let row = |n| json!({"n": n, "echo": "it's \\ ${x} -- ;", "d": "2027-01-10"});
    assert_eq!(json!(env.read_rows(parts.into_iter().map(|part| part.key)).await), json!([row(3), row(4)]));
}

fn parse_rules(other: &str) -> Vec<Rule> {
    lakegate_config::Document::parse(Path::new("rules.yaml"), format_rules(other)).unwrap().parse_rules().unwrap()
}

async fn plan_single_query(engine: &TestEngine) -> String {
    let (rules, values) = (parse_rules(&format!("{}other", engine.prefix)), Default::default());
    let scope = Scope {
        dialect: engine.dialect,
        table: format!("{}t", engine.prefix),
        filter: None,
        rules: &rules,
        values: &values,
        zone: jiff::tz::TimeZone::UTC,
        now: jiff::Timestamp::now(),
    };
    let run_query = async |sql| engine.collect_result(sql).await;
    let columns = engine
        .engine
        .load_columns(&scope.table, &|names| scope.render_probe(None, names), get_deadline(), run_query)
        .await
        .unwrap();
    // Both tables have this `id`.
    let referenced = vec![columns[0].clone()];
    let [query] = &CheckPlan::new(&scope, &columns, referenced).unwrap().list_queries()[..] else {
        panic!("there are several queries")
    };
    query.text.clone()
}

/// The second table is the one that `orphans` refers to.
fn assert_scans_each_table_once(plan: &str, scan: &str) {
    assert_eq!(plan.matches(scan).count(), 2, "{plan}");
}

#[tokio::test]
async fn trino_conforms() {
    let engine = TestEngine::start(Dialect::Trino, "UTC").await;
    assert_engine_conforms(&engine).await;
    let explain = Sql { text: format!("EXPLAIN {}", plan_single_query(&engine).await), ..Sql::default() };
    let plan = lakegate_connector::engine::extract_single_row(&engine.collect_result(explain).await.unwrap()).unwrap();
    assert_scans_each_table_once(plan[0].as_ref().unwrap(), "[table = ");
}

#[tokio::test]
async fn spark_conforms() {
    assert_engine_conforms(&TestEngine::start(Dialect::Databricks, "America/Los_Angeles").await).await;
}

#[tokio::test]
async fn zetasql_conforms() {
    assert_engine_conforms(&TestEngine::start(Dialect::BigQuery, "UTC").await).await;
}

/// The emulator is another implementation of the REST API than the fake in front of ZetaSQL.
#[tokio::test]
async fn bigquery_emulator_conforms() {
    let mut engine = TestEngine::start(Dialect::BigQuery, "UTC").await;
    engine.env.tenant.update_settings(json!({"zetasql": false})).await;
    engine.execute_sql(format!("CREATE SCHEMA {}", engine.env.name)).await;
    engine.prefix = format!("{}.", engine.env.name);
    assert_engine_conforms(&engine).await;
}

#[tokio::test]
async fn postgres_conforms() {
    let engine = TestEngine::start(Dialect::Postgres, "America/Los_Angeles").await;
    assert_engine_conforms(&engine).await;
    let plan = engine.cluster.as_ref().unwrap().run_sql(&format!("EXPLAIN {}", plan_single_query(&engine).await)).await;
    assert_scans_each_table_once(&plan.join("\n"), "Scan on");
}

#[tokio::test]
async fn polars_conforms() {
    let engine = TestEngine::start(Dialect::Postgres, "UTC").await;
    create_tables(&engine).await;
    let cluster = engine.cluster.unwrap();
    cluster.run_sql("create table empty (like t)").await;
    let other = types::export_table(&cluster, "other", &[]).await.unwrap();
    let rules = parse_rules(&other.path().to_string_lossy());
    let check = async |table| {
        let file = types::export_table(&cluster, table, &[]).await.unwrap();
        lakegate::check_files(
            &[file.path().into()],
            &rules,
            &RuleEvaluator { at: TICK.parse().unwrap(), allow_empty: false, history: None },
        )
        .unwrap()
    };
    assert_conforms(&check("t").await);
    assert_empty_is_no_data(&check("empty").await);
}
