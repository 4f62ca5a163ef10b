//! Verdicts: absent data, history, and alerts that neither repeat nor decide anything.

use lakegate_core::{ErrorKind, duration::DurationSeconds};
use lakegate_state::{report::Verdict, run::Run};
use lakegate_tests::{Cluster, TestDeployment};
use serde_json::json;

use crate::*;

fn format_gate(keys: &str) -> String {
    format!(
        "pipelines:\n  p:\n    steps: [check: {{ connection: db, table: t, where: 'day = {{{{ date }}}}', {keys} }}]\n"
    )
}

async fn deploy_gate(cluster: &Cluster, keys: &str) -> TestDeployment {
    let env = create_source(cluster, "(day date, id int)", "", "").await;
    env.deploy_pipelines(&format_gate(keys));
    env
}

/// Runs the gate on a day of January with this many rows.
async fn run_day(cluster: &Cluster, env: &TestDeployment, day: u32, rows: u32) -> Run {
    let date = format!("2026-01-{day:02}");
    cluster
        .run_sql(&format!(
            "delete from t where day = '{date}'; insert into t select '{date}', generate_series(1, {rows})"
        ))
        .await;
    env.run_pipeline("p", &date).await
}

#[tokio::test]
async fn no_data_blocks_unless_allowed_and_never_passes_a_minimum() {
    let cluster = Cluster::start();
    for (keys, verdict) in [
        ("rules: [nulls: { column: id, max: 5% }]", Verdict::NoData),
        ("rules: [nulls: { column: id, severity: warn }]", Verdict::NoData),
        ("allow_empty: true, rules: [nulls: { column: id }, metric: { sql: avg(id), min: 1 }]", Verdict::Pass),
        ("allow_empty: true, rules: [row_count: { min: 1 }]", Verdict::Fail),
    ] {
        let run = run_day(&cluster, &deploy_gate(&cluster, keys).await, 1, 0).await;
        assert_eq!(
            (run.get_verdict(), run.completion.unwrap().error.is_some()),
            (Some(verdict), verdict.is_blocking()),
            "{keys}"
        );
    }
}

#[tokio::test]
async fn no_data_suggests_allow_empty_only_where_that_would_pass() {
    let cluster = Cluster::start();
    for (rule, expected) in [("nulls: { column: id }", "allow_empty"), ("row_count: { min: 1 }", "breaks `row_count`")]
    {
        let run = run_day(&cluster, &deploy_gate(&cluster, &format!("rules: [{rule}]")).await, 1, 0).await;
        assert_error(get_failure(&run), ErrorKind::NoData, &[expected]);
        assert_eq!(get_failure(&run).to_string().contains("allow_empty"), expected == "allow_empty");
    }
}

#[tokio::test]
async fn what_could_not_be_measured_does_not_pass() {
    let cluster = Cluster::start();
    for (rule, kind, part) in [
        ("metric: { sql: avg(id), where: id < 0, max: 5 }", ErrorKind::NoData, "no value"),
        ("metric: { sql: \"min('NaN'::float8)\", min: 0 }", ErrorKind::QualityBreach, "NaN"),
        ("metric: { sql: \"min('many')\", min: 0 }", ErrorKind::InvalidInput, "does not give a number"),
        ("nulls: { column: di }", ErrorKind::QueryFailed, "no column `di`"),
        (
            "orphans: { name: fk, column: id, references: { table: absent, column: id } }",
            ErrorKind::NotFound,
            "rule fk: ",
        ),
        ("failed_rows: { condition: \"('private' || id)::int > 0\" }", ErrorKind::QueryFailed, "22P02"),
    ] {
        let run = run_day(&cluster, &deploy_gate(&cluster, &format!("rules: [{rule}]")).await, 1, 3).await;
        assert_error(get_failure(&run), kind, &[part]);
        assert!(!get_failure(&run).message.contains("private1"));
    }
}

#[tokio::test]
async fn usual_fails_a_half_loaded_day_until_a_new_level_is_accepted() {
    let cluster = Cluster::start();
    let env = deploy_gate(&cluster, "rules: [row_count: { min: 10, usual: { within: 30%, of_last: 3 } }]").await;
    // The failed day and the day that ran twice add nothing to the history.
    for (date, rows) in [(1, 100), (2, 5), (3, 900), (3, 90), (4, 110)] {
        assert_contains(
            &run_day(&cluster, &env, date, rows).await.steps[0].report.as_ref().unwrap().rules[0],
            &["`usual` not judged"],
        );
    }
    assert_error(
        get_failure(&run_day(&cluster, &env, 5, 69).await),
        ErrorKind::QualityBreach,
        &["69", "within 30% of the usual 100"],
    );
    assert_succeeded(&run_day(&cluster, &env, 5, 70).await);

    let doubled = run_day(&cluster, &env, 6, 200).await;
    assert_eq!(get_failure(&doubled).kind, ErrorKind::QualityBreach);
    env.accept_change().await;
    assert_succeeded(&env.retry_run(&doubled, None).await);
}

#[tokio::test]
async fn an_allowed_empty_day_is_not_called_usual() {
    let cluster = Cluster::start();
    let env =
        deploy_gate(&cluster, "allow_empty: true, rules: [row_count: { usual: { within: 10%, of_last: 1 } }]").await;
    assert_succeeded(&run_day(&cluster, &env, 1, 100).await);
    let empty = run_day(&cluster, &env, 2, 0).await;
    assert_succeeded(&empty);
    let rule_result = &empty.steps[0].report.as_ref().unwrap().rules[0];
    assert_contains(rule_result, &["not judged", "0 rows"]);
    assert_eq!(rule_result.bounds, "");
}

#[tokio::test]
async fn a_local_period_bounds_instants_and_is_rejected_beside_a_date() {
    let cluster = Cluster::start();
    cluster.run_sql("create table t as select date '2027-01-02' as day, timestamptz '2027-01-02 03:00Z' as at").await;
    let gate = |column: &str| {
        format!(
            "  {column}:\n    trigger: {{ schedule: {{ cron: 0 6 * * *, timezone: America/New_York }} }}\n    steps: [check: {{ \
             connection: db, table: t, where: '{column} >= {{{{ period.start }}}} and {column} < {{{{ period.end }}}}', rules: [row_count] }}]\n"
        )
    };
    let env = TestDeployment::new(&format!("pipelines:\n{}{}", gate("day"), gate("at"))).await;
    env.put_secret("db", &cluster.url()).await;
    assert_succeeded(&env.run_pipeline("at", "2027-01-01").await);
    assert_contains(
        get_failure(&env.run_pipeline("day", "2027-01-01").await),
        &["`day` is a date", "day = {{ date }}"],
    );
}

#[tokio::test]
async fn usual_can_compare_like_weekdays() {
    let cluster = Cluster::start();
    let env = deploy_gate(&cluster, "rules: [row_count: { usual: { within: 10%, of_last: 1, same: weekday } }]").await;
    for (date, rows) in [(4, 10), (5, 100), (11, 10), (12, 100)] {
        assert_succeeded(&run_day(&cluster, &env, date, rows).await);
    }
    assert_contains(get_failure(&run_day(&cluster, &env, 18, 100).await), &["usual 10"]);
}

#[tokio::test]
async fn thirty_breaches_and_a_pass_are_one_alert_and_one_recovery() {
    let cluster = Cluster::start();
    let env = deploy_gate(&cluster, "rules: [row_count: { min: 50 }]").await;
    env.tenant.post_control("faults", json!({"path": "/slack/", "action": "rate_limit", "seconds": 1})).await;
    for date in 1..=30 {
        assert_eq!(get_failure(&run_day(&cluster, &env, date, date).await).kind, ErrorKind::QualityBreach);
    }
    assert_succeeded(&run_day(&cluster, &env, 2, 50).await);
    assert_eq!(env.tenant.list_messages().await.len(), 1, "fixing an earlier day is no recovery");
    assert_succeeded(&run_day(&cluster, &env, 31, 50).await);
    let messages = env.tenant.list_messages().await;
    assert_eq!(messages.len(), 2, "{messages:?}");
    assert_contains(&messages[0], &["row_count: 1; min 50", "console.aws.amazon.com"]);
    assert_contains(&messages[1], &["recovered"]);
    assert_eq!(env.lock_fake_aws().events.len(), 32);
}

#[tokio::test]
async fn an_alert_outlasts_a_webhook_that_is_down() {
    let cluster = Cluster::start();
    let env = deploy_gate(&cluster, "rules: [row_count: { min: 50, severity: warn }]").await;
    env.tenant.post_control("faults", json!({"path": "/slack/", "times": -1, "headers": {"Retry-After": "60"}})).await;
    assert_succeeded(&run_day(&cluster, &env, 1, 1).await);
    env.tenant.clear_faults().await;
    for _ in 0..2 {
        env.advance_clock(DurationSeconds::from_minutes(5));
        env.run_timer().await.unwrap();
    }
    assert_eq!(env.tenant.list_messages().await.len(), 1);
}

#[tokio::test]
async fn a_redrive_checks_failed_items_again_and_refreshes_an_examined_query() {
    let cluster = Cluster::start();
    for steps in [
        "[for_each: { items: [t, public.good], check: { connection: db, table: '{{ item }}', rules: [range: { column: id, from: 0 }] } }]",
        "[{ id: q, query: { connection: db, sql: select sum(id) as total from t } }, check: { of: q, rules: [failed_rows: { condition: total < 0 }] }]",
    ] {
        let env = deploy_gate(&cluster, "rules: [row_count]").await;
        cluster.run_sql("insert into t values (null, -1); create table if not exists good as select 1 id").await;
        env.deploy_pipelines(&format!("pipelines: {{ p: {{ steps: {steps} }} }}"));
        let failed = env.run_pipeline("p", "2026-01-01").await;
        assert_eq!(get_failure(&failed).kind, ErrorKind::QualityBreach);
        cluster.run_sql("update t set id = 1").await;
        env.redrive_execution(&env.format_execution_arn(&failed));
        env.run_all().await;
        assert_succeeded(&env.load_run(&failed.id).await);
    }
}

#[tokio::test]
async fn each_statement_of_a_slow_check_runs_once_and_is_fetched_once() {
    let env = TestDeployment::new(
        "pipelines: { p: { steps: [check: { connection: lakehouse, table: t, rules: [nulls: { column: id }] }] } }",
    )
    .await;
    let slow = |expected: &str, columns, rows| json!({"match": expected, "columns": columns, "rows": rows, "plan": {"looks": 6}});
    let results = [
        slow("count(*)", json!([["m0", "BIGINT"], ["m1", "BIGINT"]]), json!([[2, 1]])),
        slow("DESCRIBE", json!([["col_name", "STRING"], ["data_type", "STRING"]]), json!([["id", "bigint"]])),
        slow("LIMIT", json!([["id", "BIGINT"]]), json!([[null]])),
    ];
    env.tenant.update_settings(json!({"results": results})).await;
    let run = env.run_pipeline("p", "2026-01-01").await;
    assert_contains(get_failure(&run), &["1 of 2 rows"]);
    assert!(run.list_rule_results().all(|(_, rule)| rule.sample.is_some()));
    let fetches = env
        .tenant
        .list_records("requests")
        .await
        .into_iter()
        .filter(|request| request["path"].to_string().contains("/chunks/"));
    assert_eq!((env.tenant.list_records("statements").await.len(), fetches.count()), (3, 3));
}

#[tokio::test]
async fn numbers_that_travel_as_text_are_compared_as_numbers() {
    let cluster = Cluster::start();
    let check = ", check: { of: batch, rules: [failed_rows: { condition: refunded > total }, range: { column: total, to: 50 }, range: { column: refunded, from: 0 }] }";
    let env = create_source(&cluster, "(id int, refunded numeric, total numeric)", "", check).await;
    cluster.run_sql("insert into t values (1, 9, 10), (2, 100, 20), (3, 0, 100), (4, 'NaN', null)").await;
    let run = env.poll_and_run().await.unwrap();
    assert_eq!(run.list_rule_results().map(|(_, rule)| rule.as_f64().unwrap()).collect::<Vec<_>>(), [1.0, 1.0, 1.0]);
}

#[tokio::test]
async fn editing_the_file_before_a_retry_neither_skips_a_check_nor_splits_a_batch_again() {
    let cluster = Cluster::start();
    let steps = |total: i32, lowest: i32| {
        format_archive_pipeline("", &format!(", {{ id: q, query: {{ connection: db, sql: select {total} as n }} }}, check: {{ of: q, rules: [range: {{ column: n, from: 0 }}] }}, execute: {{ connection: db, sql: table missing }}"))
            .replace("LAKE/ ", "LAKE/raw/ ")
            .replace("steps: [", &format!("steps: [check: {{ of: batch, quarantine: {{ to: LAKE/bad/, max: 9 }}, rules: [range: {{ column: id, from: {lowest}, severity: quarantine }}] }}, "))
    };
    let env = create_source(&cluster, "(id int)", "", "").await;
    cluster.run_sql("insert into t values (1), (2), (3)").await;
    env.deploy_pipelines(&steps(1, 3));
    let held = env.poll_and_run().await.unwrap();
    assert_eq!(get_failure(&held).kind, ErrorKind::NotFound);
    env.deploy_pipelines(&steps(-1, 2));
    assert_eq!(get_failure(&env.retry_run(&held, None).await).kind, ErrorKind::QualityBreach);
    assert_eq!(
        (env.read_rows(env.list_keys("lake/bad/").await).await.len(), env.read_archived_rows(&held).await.len()),
        (2, 1)
    );
}

#[tokio::test]
async fn a_script_that_fails_after_its_own_commit_is_not_sent_again() {
    let cluster = Cluster::start();
    let env = create_source(&cluster, "(id int)", "", "").await;
    env.deploy_pipelines("pipelines: { p: { steps: [execute: { connection: db, sql: 'insert into t values (1); commit; table missing' }] } }");
    let run = env.run_pipeline("p", "2026-01-01").await;
    assert_error(get_failure(&env.retry_run(&run, None).await), ErrorKind::OutcomeUnknown, &["--from execute"]);
    assert_eq!(cluster.run_sql("select count(*) from t").await, ["1"]);
}

#[tokio::test]
async fn rule_without_history_alerts_and_still_builds_its_baseline() {
    let cluster = Cluster::start();
    let env = deploy_gate(&cluster, "rules: [row_count: { usual: { within: 10%, of_last: 2 }, severity: warn }]").await;
    for (date, rows) in [(1, 100), (2, 100), (3, 10)] {
        assert_eq!(run_day(&cluster, &env, date, rows).await.get_verdict(), Some(Verdict::Warn));
    }
    let messages = env.tenant.list_messages().await;
    assert_eq!(messages.len(), 2, "{messages:?}");
    assert_contains(&messages[0], &["not judged: 0 of 2 runs"]);
    assert_contains(&messages[1], &["within 10% of the usual 100"]);
}

#[tokio::test]
async fn rule_that_examined_no_rows_alerts() {
    let cluster = Cluster::start();
    let env = deploy_gate(&cluster, "rules: [nulls: { column: id, where: id < 0 }]").await;
    assert_eq!(run_day(&cluster, &env, 1, 3).await.get_verdict(), Some(Verdict::Warn));
    assert_contains(&env.tenant.list_messages().await[0], &["not judged: 0 rows were examined"]);
}

#[tokio::test]
async fn freshness_outside_utc_needs_the_zone_of_a_column_without_one() {
    let cluster = Cluster::start();
    cluster.run_sql("create table t as select timestamp '2027-01-01 23:30' as seen").await;
    let format_pipeline = |name: &str, keys: &str| {
        format!(
            "  {name}:\n    trigger: {{ schedule: {{ cron: 0 9 * * *, timezone: Asia/Tokyo }} }}\n    steps: [check: {{ \
             connection: db, table: t, rules: [freshness: {{ column: seen, max: 1h{keys} }}] }}]\n"
        )
    };
    let pipelines = [format_pipeline("unstated", ""), format_pipeline("stated", ", timezone: Asia/Tokyo")];
    let env = TestDeployment::new(&format!("pipelines:\n{}", pipelines.concat())).await;
    env.put_secret("db", &cluster.url()).await;
    env.set_clock("2027-01-02T00:00:00Z");
    assert_contains(
        get_failure(&env.run_pipeline("unstated", "2027-01-02").await),
        &["`seen`", "timezone: Asia/Tokyo"],
    );
    assert_contains(get_failure(&env.run_pipeline("stated", "2027-01-02").await), &["9h30m old"]);
}
