//! Keys of two types, quotients, scales, `real` sums and letter case, in which a table and its files could disagree.

use lakegate_sql::Dialect;
use serde_json::{Value, json};

use crate::{
    engines::TestEngine,
    file_checks::{check_path, list_values},
    *,
};

/// Each column of the table of keys, its type, and its values.
const KEYS: &[(&str, &str, &str)] = &[
    ("price", "numeric(5,2)", "1.5|7|0|~"),
    ("bare", "numeric", "1.50|7.0|1.5|NaN"),
    ("n", "int4", "7|0|1|~"),
    ("paid", "bool", "true|false|~|~"),
    ("day", "date", "2027-01-01|2027-01-02|~|~"),
    ("code", "char(4)", "a|7|1.50|~"),
    ("id", "uuid", "A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11|00000000-0000-0000-0000-000000000000|~|~"),
    ("name", "citext", "Ann|A|~|~"),
    ("wait", "interval", "24 hours|1 day|~|~"),
    ("host", "inet", "10.0.0.1|::1|~|~"),
];
/// The values of the text column `label`.
const LABELS: &str =
    "1.50|7|7.0|NaN|true|f|2027-01-01|2027-1-2|a|a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11|ann|Ann|1 day|10.0.0.1|";

fn build_orphans(column: &str, table: &str, referenced: &str) -> Value {
    json!({"orphans": {"column": column, "references": {"table": table, "column": referenced}}})
}

fn build_metric(sql: &str) -> Value {
    json!({"metric": {"name": sql, "sql": sql, "min": 0}})
}

#[tokio::test]
async fn keys_of_two_types_match_by_the_text_that_postgres_prints() {
    let engine = TestEngine::start(Dialect::Postgres, "UTC").await;
    let cluster = engine.cluster.as_ref().unwrap();
    cluster.run_sql("create extension citext").await;
    let columns = [KEYS, &[("label", "text", LABELS)]].concat();
    let format_row = |index| {
        columns.iter().map(|(.., values)| values.split('|').nth(index).unwrap_or("~")).collect::<Vec<_>>().join("|")
    };
    let rows: Vec<String> = (0..LABELS.split('|').count()).map(format_row).collect();
    engine.create_table("t", &columns.iter().map(|(name, kind, _)| (*name, *kind)).collect::<Vec<_>>(), &rows).await;
    let file = types::export_table(cluster, "t", &[]).await.unwrap();
    let cases = [
        ("price", "label", 2.0),
        ("label", "price", 14.0),
        ("bare", "label", 1.0),
        ("label", "bare", 12.0),
        ("n", "label", 2.0),
        ("paid", "label", 1.0),
        ("day", "label", 1.0),
        ("label", "day", 14.0),
        ("code", "label", 0.0),
        ("price", "code", 2.0),
        ("id", "label", 1.0),
        ("name", "label", 1.0),
        ("label", "name", 14.0),
        ("wait", "label", 1.0),
        ("label", "host", 14.0),
        // Numbers match by value.
        ("bare", "price", 1.0),
        ("n", "price", 1.0),
    ];
    engine.assert_measures("t", &cases.map(|(own, other, count)| (build_orphans(own, "t", other), count))).await;
    let path = file.path().to_str().unwrap();
    let check = |own, other| check_path(file.path(), &json!([build_orphans(own, path, other)]).to_string());
    for (own, other, expected) in cases {
        assert_eq!(list_values(&check(own, other).unwrap()), [expected], "{own} in {other}");
    }
    assert_contains(check("paid", "n").unwrap_err(), &["`paid` has the type bool", "`n` has the type int4"]);
}

#[tokio::test]
async fn decimal_key_has_the_text_of_its_own_engine_on_files() {
    // BigQuery prints no trailing zeros.
    for (dialect, expected) in [(Dialect::Trino, 1.0), (Dialect::BigQuery, 2.0)] {
        let engine = TestEngine::start(dialect, "UTC").await;
        let rows = ["1.5|1.50", "2.5|2.50", "3.5|3.5"];
        engine.create_table("t", &[("price", "decimal(8,2)"), ("label", "text")], &rows).await;
        let table = format!("{}t", engine.prefix);
        engine.assert_measures("t", &[(build_orphans("price", &table, "label"), expected)]).await;
        engine.assert_result_measures("t", &[(build_orphans("price", "q", "label"), expected)]).await;
    }
}

#[tokio::test]
async fn metric_that_would_lose_its_fraction_is_rejected() {
    for (dialect, fix, accepted, rejected) in [
        (Dialect::Postgres, "a * 1.0 / b", "sum(big) / 16", "sum(n) / 16"),
        (Dialect::Trino, "a * 1e0 / b", "sum(big) / 16e0", "sum(big) / 16"),
    ] {
        let engine = TestEngine::start(dialect, "UTC").await;
        engine.create_table("t", &[("n", "int"), ("big", "bigint")], &["1|1", "~|~", "~|~", "~|~"]).await;
        let cases = [(build_metric(accepted), 0.0625), (build_metric("count(n) * 1e0 / count(*)"), 0.25)];
        engine.assert_measures("t", &cases).await;
        let sql = lakegate_sql::Sql { text: "select 1 where 1.0 / 25 = 0".into(), ..Default::default() };
        let row = lakegate_connector::engine::extract_single_row(&engine.collect_result(sql).await.unwrap());
        assert_eq!(row.is_ok(), dialect == Dialect::Trino, "only Trino rounds to the scale of the literal");
        let run = engine.run_check("t", vec![build_metric(rejected)], None).await;
        assert_contains(get_failure(&run), &[&format!("rule {rejected}"), "would drop digits", fix]);
        engine.assert_result_measures("t", &[(build_metric("count(n) / count(*)"), 0.25)]).await;
    }
}

#[tokio::test]
async fn scales_real_sums_and_letter_case_are_those_of_postgres_or_errors() {
    let cluster = Cluster::start();
    cluster
        .run_sql(
            "create table t (n int, price numeric(5,2), single real, word text collate pg_c_utf8);
             insert into t values (6, 1.5, 0.7, 'Straße'), (12, null, null, 'ſé'), (18, 2, null, 'İ')",
        )
        .await;
    let file = types::export_table(&cluster, "t", &[]).await.unwrap();
    let evaluate = |sql: &str| check_path(file.path(), &json!([build_metric(sql)]).to_string());
    let count_rows = |condition| format!("count(*) filter (where {condition})");
    for (sql, expected) in [
        ("sum(single)".into(), "0.7"),
        ("sum(coalesce(price, 0))".into(), "3.50"),
        (count_rows("coalesce(price, 0.00)::text = '0.00'"), "1"),
        (count_rows("round(coalesce(price, 0), 1)::text = '0.0'"), "1"),
        (count_rows("coalesce(price, 0)::numeric(5,2)::text = '0.00'"), "1"),
        (count_rows("(n / 2)::text = '3'"), "1"),
        (count_rows("n > 6 and upper(word) = 'SÉ'"), "1"),
        (count_rows("n < 18 and lower(word) = 'straße'"), "1"),
        (count_rows("upper(word collate \"C\") in ('STRAßE', 'ſé')"), "2"),
        (count_rows("n < 18 and word ilike 'S%'"), "1"),
        (count_rows("n < 18 and word ilike '_É'"), "1"),
        (count_rows("n = 6 and word ~* '^straßE$'"), "1"),
    ] {
        assert_eq!(cluster.run_sql(&format!("select {sql} from t")).await, [expected], "{sql}");
        assert_eq!(list_values(&evaluate(&sql).unwrap()), [expected.parse::<f64>().unwrap()], "{sql}");
    }
    for (condition, expected) in [
        ("coalesce(price, 0)::text = '0'", "numeric(12,2)"),
        ("greatest(price, 1.755) || '' = '2.00'", "numeric(12,2)"),
        ("concat(case when n > 6 then 1 else price end * 2) = '2'", "numeric(12,2)"),
        ("power(price, 2)::text = '4.0000'", "numeric(12,2)"),
        ("n / 2 / 2 = 1", "with a remainder"),
        ("upper(word) = 'STRASSE'", "letter case"),
        ("lower(word) = 'i'", "letter case"),
        ("word ilike 'i'", "letter case"),
        ("n = 12 and word ~* '^s'", "letter case"),
    ] {
        assert_contains(evaluate(&count_rows(condition)).unwrap_err(), &[expected]);
    }
}

#[tokio::test]
async fn decimals_keep_their_fraction_and_unparsed_quotients_are_rejected() {
    // The parser's recursion limit is 50.
    let count = format!("{}count(price){}", "(".repeat(52), ")".repeat(52));
    for dialect in [Dialect::Postgres, Dialect::Trino] {
        let engine = TestEngine::start(dialect, "UTC").await;
        engine.create_table("t", &[("price", "decimal(8,2)")], &["0.01", "0", "0", "0"]).await;
        let cases = [
            (build_metric("avg(1e0 * price)"), 0.0025),
            (build_metric("sum(price) * 1e0 / count(*)"), 0.0025),
            (build_metric("avg(cast(price as double precision))"), 0.0025),
            (build_metric(&format!("{count} * 1e0 / 16 + length('/')")), 1.25),
        ];
        engine.assert_measures("t", &cases).await;
        // This needs no column, so `validate` rejects it before a check can run.
        let result = lakegate_sql::division::preserve_fractions(dialect, format!("{count} / 16"), &|_| None);
        assert_contains(result.unwrap_err(), &["cannot be parsed", "a * 1e0 / b"]);
        let rounded = ["avg(price)", "round(sum(price), 2) / count(*)", "max(price / 4)", "count(price) * 1.0 / 1600"];
        engine.assert_measures("t", &rounded.map(|sql| (build_metric(sql), 0.0025))).await;
    }
}

#[tokio::test]
async fn files_follow_the_locale_of_the_database_or_stop() {
    let engine = TestEngine::start(Dialect::Postgres, "UTC").await;
    let cluster = engine.cluster.as_ref().unwrap();
    cluster.run_sql("create extension citext; create collation turkish (provider = icu, locale = 'tr')").await;
    let columns = [
        ("n", "int"),
        ("plain", "text"),
        ("turkish", "text"),
        ("unicode", "text"),
        ("name", "citext"),
        ("other", "citext"),
    ];
    engine.create_table("t", &columns, &["1|a|a|a|É|é", "2|é|i|é|A|a"]).await;
    cluster
        .run_sql("alter table t alter turkish type text collate turkish, alter unicode type text collate pg_c_utf8")
        .await;
    let file = types::export_table(cluster, "t", &[]).await.unwrap();
    let check = |rule: &Value| check_path(file.path(), &json!([rule]).to_string());
    let build_rule = |condition: &str| json!({"failed_rows": {"name": "letters", "condition": condition}});
    let cases = [
        (build_rule("n = 1 and upper(plain) = 'A' and upper(turkish) = 'A' and plain ~ '\\w'"), 1.0),
        (build_rule("upper(plain collate \"C\") = 'é'"), 1.0),
        (build_rule("upper(unicode || 'x') = 'ÉX' and unicode ~ '\\w'"), 1.0),
        (build_rule("plain ~ '^[a-zé]$'"), 2.0),
        (json!({"allowed": {"column": "name", "values": ["é", "a"]}}), 1.0),
        (json!({"allowed": {"column": "name", "values": ["É", "a"]}}), 0.0),
    ];
    engine.assert_measures("t", &cases).await;
    for (rule, expected) in cases {
        assert_eq!(list_values(&check(&rule).unwrap()), [expected], "{rule}");
    }
    engine.assert_measures("t", &[(build_orphans("name", "t", "other"), 1.0)]).await;
    assert_eq!(list_values(&check(&build_orphans("name", file.path().to_str().unwrap(), "other")).unwrap()), [1.0]);
    for condition in [
        "upper(plain) = 'é'",
        "plain not ilike 'É' and n = 2",
        "plain !~* 'É' and n = 2",
        "plain ~ '\\W'",
        "plain = upper('é')",
        "upper(turkish) = 'İ'",
        "unicode ~ '[[:alpha:]]' and n = 2",
    ] {
        engine.assert_measures("t", &[(build_rule(condition), 1.0)]).await;
        assert_contains(check(&build_rule(condition)).unwrap_err(), &["letters", "locale of the database"]);
    }
}

#[tokio::test]
async fn boolean_exported_as_text_has_the_text_of_its_cast() {
    let engine = TestEngine::start(Dialect::Postgres, "UTC").await;
    engine.create_table("t", &[("paid", "bool"), ("label", "text")], &["true|t", "false|f", "~|false"]).await;
    let file = types::export_table(engine.cluster.as_ref().unwrap(), "t", &["paid"]).await.unwrap();
    let build_rules = |table| {
        let pattern = json!({"pattern": {"column": "paid", "regex": "^[tf]$"}});
        [(build_orphans("paid", table, "label"), 1.0), (build_orphans("label", table, "paid"), 2.0), (pattern, 2.0)]
    };
    engine.assert_measures("t", &build_rules("t")).await;
    for (rule, expected) in build_rules(file.path().to_str().unwrap()) {
        assert_eq!(list_values(&check_path(file.path(), &json!([rule]).to_string()).unwrap()), [expected], "{rule}");
    }
}
