//! Quotients of unknown types, server encodings, BigQuery views, and the time zone of a Databricks warehouse.

use std::path::Path;

use lakegate_columnar::FileSink;
use lakegate_config::file::NewRows;
use lakegate_postgres::{Session, Settings, SourceTable};
use lakegate_sql::Dialect;
use serde_json::json;

use crate::{
    engines::TestEngine,
    file_checks::{check_path, list_values},
    *,
};

#[tokio::test]
async fn quotient_of_an_unknown_type_keeps_its_fraction() {
    for dialect in [Dialect::Postgres, Dialect::Trino] {
        let engine = TestEngine::start(dialect, "UTC").await;
        let columns = [("n", "int"), ("code", "text"), ("price", "decimal(8,2)")];
        engine.create_table("t", &columns, &["1|a|0.01", "2|b|0", "3|b|0", "4|b|0"]).await;
        let table = format!("{}t", engine.prefix);
        let cases = [
            ("sum(strpos(code, 'a')) / count(*)".into(), 0.25),
            ("avg(mod(price, 1))".into(), 0.0025),
            (format!("max(0) + (select min(n) / max(n) from {table})"), 0.25),
            (format!("max(0) + (select n / 4 from {table} where n / 2 = 0)"), 0.25),
            (format!("max(0) + (select count(*) from (select n / 2 from {table} group by 1) buckets)"), 3.0),
        ];
        let build_case = |(sql, expected): (String, f64)| (json!({"metric": {"sql": sql, "min": 0}}), expected);
        engine.assert_measures("t", &cases.map(build_case)).await;
    }
}

#[tokio::test]
async fn citext_on_files_follows_the_locale_in_every_encoding() {
    let cluster = Cluster::start();
    let (icu, libc) = ("locale_provider icu icu_locale 'en'", "locale 'C'");
    for (index, (encoding, locale, words, duplicate_count)) in [
        ("LATIN2", icu, "Ł ł", 1),
        ("LATIN2", libc, "Ł ł", 0),
        ("LATIN5", icu, "Ş ş İ i", 1),
        ("KOI8R", icu, "Ж ж", 1),
        ("WIN1253", icu, "ΟΣ ος Δ δ", 2),
        ("EUC_JP", icu, "Ａ ａ", 1),
        ("WIN1256", icu, "Œ œ", 1),
        ("WIN874", libc, "A a ก", 1),
    ]
    .into_iter()
    .enumerate()
    {
        cluster.run_sql(&format!("create database db{index} encoding '{encoding}' {locale} template template0")).await;
        let url = cluster.url().replace("/postgres?", &format!("/db{index}?"));
        let secret = lakegate_core::secret::Secret::new("url".into(), &url);
        let session =
            Session::connect(Settings::new(&secret.unwrap(), &Default::default()).unwrap(), None).await.unwrap();
        let sql = format!(
            "create extension citext; create table t as select string_to_table('{words}', ' ')::citext as word; \
             do $$ begin assert (select count(*) - count(distinct word) from t) = {duplicate_count}; end $$"
        );
        cluster.run_tool("psql", &["-d", &url, "-c", "set client_encoding = 'UTF8'", "-c", &sql]);
        let (config, file) =
            (NewRows { table: "t".into(), ..Default::default() }, tempfile::NamedTempFile::new().unwrap());
        let mut sink = FileSink::new(file.reopen().unwrap());
        SourceTable::open_untracked(&session, &config).await.unwrap().copy_all_rows(&mut sink).await.unwrap();
        sink.finish().unwrap();
        let report = check_path(file.path(), "[duplicates: { columns: [word] }]").unwrap();
        assert_eq!(list_values(&report), [f64::from(duplicate_count)], "{encoding}, {locale}");
    }
}

#[tokio::test]
async fn bigquery_view_and_wildcard_table_work_with_policy_tags() {
    let engine = TestEngine::start(Dialect::BigQuery, "UTC").await;
    engine
        .execute_sql("CREATE VIEW analytics.email AS SELECT 'a' AS secret, 'b' AS email, 'c' AS day, 1 AS id".into())
        .await;
    // The view's stored schema now has the wrong type for `day`.
    let columns = [("secret", "text"), ("email", "text"), ("day", "date"), ("id", "bigint")];
    for table in ["email", "events_1"] {
        engine.create_table(table, &columns, &["a|~|2027-01-10|1", "b|b|2027-01-09|2"]).await;
    }
    engine.env.tenant.update_settings(json!({"tagged_columns": ["secret"]})).await;
    let cases = [
        (json!({"nulls": {"column": "email"}}), 1.0),
        (json!({"row_count": {"where": "day = {{ period.start }}"}}), 1.0),
        (json!({"range": {"column": "id", "from": 2}}), 1.0),
    ];
    for table in ["email", "events_*"] {
        engine.assert_measures(table, &cases).await;
    }
}

#[tokio::test]
async fn databricks_statement_is_rejected_if_an_unrelated_zone_would_convert_its_value() {
    let engine = TestEngine::start(Dialect::Databricks, "Europe/Berlin").await;
    let columns = [("day", "date"), ("wall", "timestamp"), ("seen", "timestamptz")];
    engine.create_table("t", &columns, &["2027-01-10|2027-01-10 00:30:00|2027-01-09 23:30:00+00:00"]).await;
    let run_statement = async |kind: &str, sql: String| {
        engine.run_steps(json!([{kind: {"connection": engine.connection, "sql": sql}}])).await
    };
    for (kind, sql, fix) in [
        ("query", "select * from t where day = {{ period.start }}", "day >= {{ date }}"),
        ("query", "with u as (select * from t) select * from u where wall < {{ period.end }}", "TIMESTAMP_NTZ '"),
        ("execute", "insert into t select * from t where seen >= {{ date }}", "seen >= {{ period.start }}"),
    ] {
        assert_error(
            get_failure(&run_statement(kind, sql.into()).await),
            ErrorKind::InvalidInput,
            &["Europe/Berlin", fix],
        );
    }
    let filter = "day = {{ date }} and wall >= TIMESTAMP_NTZ '{{ period.start }}' and seen < {{ period.start }}";
    assert_succeeded(&run_statement("execute", format!("insert into t select * from t where {filter}")).await);
    engine.assert_measures("t", &[(json!({"row_count": {}}), 2.0)]).await;

    let steps = json!([
        {"id": "q", "query": {"connection": engine.connection, "sql": "select * from t where seen >= {{ date }}"}},
        {"check": {"of": "q", "rules": [{"row_count": {"min": 2}}]}},
    ]);
    let pipeline =
        json!({"trigger": {"schedule": {"cron": "30 13 * * *", "timezone": "Europe/Paris"}}, "steps": steps});
    engine.env.deploy_pipelines(&format!("pipelines: {}", json!({"local": pipeline})));
    assert_succeeded(&engine.env.run_pipeline("local", engines::DATE).await);
}

#[test]
fn sql_on_files_is_parsed_before_any_run() {
    let validate_rules =
        |rules: &str| lakegate_config::Document::parse(Path::new("rules.yaml"), rules.into())?.parse_rules();
    for (rules, expected) in [
        ("[metric: { sql: sum(md5(a)), min: 0 }]", "files have no function md5"),
        ("[failed_rows: { condition: a > }]", "write it as for Postgres"),
        ("[nulls: { column: a, where: \"to_char(d, 'D') = '1'\" }]", "files have no function to_char"),
    ] {
        assert_contains(validate_rules(rules).unwrap_err(), &[expected]);
    }
    validate_rules(&format!("[metric: {{ sql: sum(a{}), min: 0 }}]", "+1".repeat(30_000))).unwrap();
}

#[test]
fn numerics_of_any_length_are_folded_across_batches() {
    let directory = tempfile::tempdir().unwrap();
    let (path, high) = (directory.path().join("long.csv"), format!("1{}", "0".repeat(34)));
    let rows: String = (100_000..400_000).map(|low| format!("{high}{low}\n")).collect();
    std::fs::write(&path, format!("n\n{rows}")).unwrap();
    let metrics = ["sum(n) - count(*) * BASE", "min(n) - BASE", "max(n) - BASE"];
    let rules = metrics.map(|sql| json!({"metric": {"sql": sql.replace("BASE", &format!("{high}000000")), "min": 0}}));
    let report = check_path(&path, &json!(rules).to_string()).unwrap();
    assert_eq!(list_values(&report), [74_999_850_000.0, 100_000.0, 399_999.0]);
}
