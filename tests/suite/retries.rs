//! What a retry repeats, what it keeps, and what stays unknown.

use lakegate_core::ErrorKind;
use lakegate_poll::PollOutcome;
use lakegate_state::{
    resume::RetryOptions,
    run::{NextAction, Run},
};
use lakegate_tests::{Cluster, TestDeployment};
use serde_json::json;

use crate::*;

const DAY: &str = "2026-01-01";
const FAILING_STEP: &str = "{ id: publish, execute: { connection: db, sql: insert into published table t } }";

fn format_pipeline(steps: &[&str]) -> String {
    format!("pipelines: {{ p: {{ steps: [{}] }} }}", steps.join(", "))
}

fn format_insert(id: &str, value: &str) -> String {
    format!("{{ {id} execute: {{ connection: db, sql: 'insert into t values ({value})' }} }}")
}

async fn run_steps(cluster: &Cluster, steps: &[&str]) -> (TestDeployment, Run) {
    let env = create_source(cluster, "(id int); drop table if exists published", "", "").await;
    env.deploy_pipelines(&format_pipeline(steps));
    let run = env.run_pipeline("p", DAY).await;
    (env, run)
}

async fn wait_for_sleeping_backend(cluster: &Cluster) {
    while cluster.run_sql("select count(*) from pg_stat_activity where wait_event = 'PgSleep'").await == ["0"] {}
}

#[tokio::test]
async fn an_edited_write_is_kept_and_with_from_its_check_runs_again() {
    let cluster = Cluster::start();
    let check = "check: { connection: db, table: t, rules: [range: { column: id, from: 0 }] }";
    let (env, failed) = run_steps(&cluster, &[&format_insert("id: build,", "5"), check, FAILING_STEP]).await;
    env.deploy_pipelines(&format_pipeline(&[&format_insert("id: build,", "-5"), check, FAILING_STEP]));
    assert_eq!(env.try_retry(&failed.id, None).await.unwrap().kept_ids, ["build"]);
    env.run_all().await;
    assert_eq!(cluster.run_sql("table t").await, ["5"]);

    cluster.run_sql("create table published (id int)").await;
    assert_eq!(get_failure(&env.retry_run(&failed, Some("build")).await).kind, ErrorKind::QualityBreach);
    assert_eq!(cluster.run_sql("table published").await, [""; 0]);
}

#[tokio::test]
async fn a_new_write_makes_later_checks_and_their_queries_run_again() {
    let cluster = Cluster::start();
    let rules = "rules: [range: { column: id, from: 0 }]";
    for gate in [
        format!("check: {{ connection: db, table: t, {rules} }}"),
        format!("for_each: {{ items: [t], check: {{ connection: db, table: '{{{{ item }}}}', {rules} }} }}"),
        format!("{{ id: q, query: {{ connection: db, sql: table t }} }}, check: {{ of: q, {rules} }}"),
    ] {
        let build = format_insert("id: build,", "5");
        let (env, failed) = run_steps(&cluster, &[&build, &gate, FAILING_STEP]).await;
        cluster.run_sql("create table published (id int)").await;
        env.deploy_pipelines(&format_pipeline(&[&build, &format_insert("id: added,", "-5"), &gate, FAILING_STEP]));
        assert_eq!(get_failure(&env.retry_run(&failed, None).await).kind, ErrorKind::QualityBreach, "{gate}");
    }
}

#[tokio::test]
async fn a_query_that_is_read_again_is_judged_by_all_its_checks() {
    let cluster = Cluster::start();
    for is_redrive in [false, true] {
        let steps = [
            &format_insert("", "5"),
            "{ id: q, query: { connection: db, sql: table t } }",
            "{ id: a, check: { of: q, rules: [range: { column: id, from: 0 }] } }",
            "{ id: b, check: { of: q, rules: [row_count: { min: 2 }] } }",
        ];
        let (env, failed) = run_steps(&cluster, &steps).await;
        cluster.run_sql("insert into t values (-5)").await;
        if is_redrive {
            env.redrive_execution(&env.format_execution_arn(&failed))
        } else {
            drop(env.try_retry(&failed.id, None).await.unwrap())
        }
        env.run_all().await;
        assert_eq!(env.load_run(&failed.id).await.completion.unwrap().failed_step.as_deref(), Some("a"));
    }
}

#[tokio::test]
async fn a_job_named_another_way_is_not_submitted_again() {
    let cluster = Cluster::start();
    let env = create_source(&cluster, "(id int)", "", "").await;
    env.tenant.update_settings(json!({"jobs": [{"id": 1, "name": "Nightly"}]})).await;
    env.deploy_pipelines(&format_pipeline(&["databricks_job: { connection: lakehouse, job: Nightly }", FAILING_STEP]));
    let failed = env.run_pipeline("p", DAY).await;
    env.deploy_pipelines(&format_pipeline(&["{ id: renamed, databricks_job: { connection: lakehouse, job_id: 1 } }"]));
    assert_succeeded(&env.retry_run(&failed, None).await);
    assert_eq!(env.tenant.list_records("runs").await.len(), 1);
}

#[tokio::test]
async fn an_edit_that_leaves_unclear_which_write_ran_is_rejected() {
    let cluster = Cluster::start();
    let (env, failed) = run_steps(&cluster, &[&format_insert("", "1"), FAILING_STEP]).await;
    env.deploy_pipelines(&format_pipeline(&[&format_insert("", "2"), &format_insert("", "1 /* edited */")]));
    assert_contains(env.try_retry(&failed.id, None).await.unwrap_err(), &["unclear", "`id: execute`"]);
    env.deploy_pipelines(&format_pipeline(&[
        &format_insert("", "2"),
        &format_insert("id: execute,", "1 /* edited */"),
    ]));
    assert_succeeded(&env.retry_run(&failed, None).await);
    assert_eq!(cluster.run_sql("table t").await, ["1", "2"]);
}

#[tokio::test]
async fn an_old_batch_is_written_again_only_with_force_and_the_latest_blocks_polls() {
    let cluster = Cluster::start();
    let env = create_source(
        &cluster,
        "(id int); create table merges (id int)",
        "",
        ", { id: merge, execute: { connection: db, sql: insert into merges values (1) } }",
    )
    .await;
    let mut runs = Vec::new();
    for id in 1..=2 {
        cluster.run_sql(&format!("insert into t values ({id})")).await;
        runs.push(env.poll_and_run().await.unwrap());
    }
    assert_contains(env.try_retry(&runs[0].id, Some("merge")).await.unwrap_err(), &["newer batch", "--force"]);

    let forced = RetryOptions { from: Some("merge".into()), force: true, ..Default::default() };
    cluster.run_sql("insert into t values (3)").await;
    for (run, options) in [(&runs[1], RetryOptions { force: false, ..forced.clone() }), (&runs[0], forced)] {
        env.retry_with(&run.id, &options).await.unwrap();
        assert_eq!(env.poll_once().await.unwrap(), PollOutcome::Busy);
        env.run_all().await;
    }
    assert_eq!(cluster.run_sql("select count(*) from merges").await, ["4"]);
    assert_eq!(env.deliver_next_ids().await, [3], "the checkpoint did not move back");
}

#[tokio::test]
async fn each_unknown_outcome_stays_until_its_own_step_is_resolved() {
    let cluster = Cluster::start();
    let write = |id: &str, value: u8| {
        format!(
            "{{ id: {id}, execute: {{ connection: db, sql: 'insert into t values ({value}); commit; table published' }} }}"
        )
    };
    let (env, failed) =
        run_steps(&cluster, &[&format!("parallel: [{}, {}]", write("a", 1), write("b", 2)), FAILING_STEP]).await;
    assert_error(get_failure(&failed), ErrorKind::OutcomeUnknown, &["`a`", "`b`", "--done"]);
    assert_contains(env.try_retry(&failed.id, Some("publish")).await.unwrap_err(), &["all unknown", "--done"]);

    cluster.run_sql("create table published (id int)").await;
    let retried = env.retry_run(&failed, Some("a")).await;
    assert_eq!((get_failure(&retried).kind, retried.find_unresolved_ids()), (ErrorKind::OutcomeUnknown, vec!["b"]));
    env.retry_with(&failed.id, &RetryOptions { done: vec!["b".into()], ..Default::default() }).await.unwrap();
    env.run_all().await;
    assert_eq!(cluster.run_sql("select id from published order by id").await, ["1", "1", "2"]);
}

#[tokio::test]
async fn a_stopped_execute_is_cancelled_or_reported_as_unknown() {
    let cluster = Cluster::start();
    for (sql, kind, row_count) in [
        ("select pg_sleep(600); insert into t values (1)", ErrorKind::Aborted, "0"),
        // It ends before the function notices the stop, and is fenced at its commit.
        ("select pg_sleep(1); insert into t values (1)", ErrorKind::Aborted, "0"),
        ("insert into t values (1); commit; select pg_sleep(600)", ErrorKind::OutcomeUnknown, "1"),
    ] {
        let env = create_source(&cluster, "(id int)", "", "").await;
        env.deploy_pipelines(&format_pipeline(&[&format!("execute: {{ connection: db, sql: '{sql}' }}")]));
        let (id, arn) = (env.start_run("p", DAY).await, env.list_running_executions().remove(0));
        let stop = async {
            wait_for_sleeping_backend(&cluster).await;
            env.abort_execution(&arn).await;
        };
        assert!(tokio::join!(env.invoke_step(&arn, "execute", None), stop).0.is_err());
        assert_eq!(cluster.count_lakegate_backends().await, 0, "{sql}");
        assert_eq!(cluster.run_sql("select count(*) from t").await, [row_count], "{sql}");
        assert_eq!(env.load_run(&id).await.get_next_action(), Some(NextAction::Finished));
        assert_contains(&env.tenant.list_messages().await[0], &[&kind.name()]);
    }
}

#[tokio::test]
async fn no_backend_outlives_a_handler_that_fails_in_the_middle_of_a_copy() {
    let cluster = Cluster::start();
    let env = create_source(&cluster, "(id int, day date, padding text default repeat('x', 1000))", "", "").await;
    cluster.run_sql("insert into t values (0, 'infinity'); insert into t select generate_series(1, 30000)").await;
    env.poll_once().await.unwrap();
    assert_eq!(
        env.invoke_step(&env.list_running_executions()[0], "extract", None).await.unwrap_err().kind,
        ErrorKind::ValueOutOfRange
    );
    // A blocking call, so that no task of this thread runs in between, as in a frozen function.
    cluster.run_tool("psql", &["-d", &cluster.url(), "-c", "begin; lock t nowait"]);
    assert_eq!(cluster.count_lakegate_backends().await, 0);
}

#[tokio::test]
async fn a_rule_added_to_a_finished_quarantine_is_evaluated_before_anything_is_delivered() {
    let cluster = Cluster::start();
    let env = create_source(&cluster, "(id int, email text)", "", "").await;
    let format_steps = |rule: &str| {
        let check = format!(
            "check: {{ of: batch, quarantine: {{ to: LAKE/bad/, max: 9 }}, rules: [range: {{ column: id, from: 0, severity: quarantine }}{rule}] }}"
        );
        format_archive_pipeline("", "").replace(
            "archive: { to: LAKE/ }",
            &format!("{check}, query: {{ connection: db, sql: table missing }}, archive: {{ to: LAKE/raw/ }}"),
        )
    };
    env.deploy_pipelines(&format_steps(""));
    cluster.run_sql("insert into t values (1), (-1)").await;
    let held = env.poll_and_run().await.unwrap();
    env.deploy_pipelines(&format_steps(", nulls: { column: email }"));
    assert_eq!(get_failure(&env.retry_run(&held, None).await).kind, ErrorKind::QualityBreach);
}
