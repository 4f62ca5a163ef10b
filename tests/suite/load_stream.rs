//! How polls and the operator's commands keep the targets of `load` in step with the pipeline's batches.

use lakegate_poll::PollOutcome;
use lakegate_runtime::recovery;
use lakegate_state::run::NextAction;
use lakegate_tests::Mirror;
use serde_json::json;

use crate::*;

const SETUP_SQL: &str =
    "create table t (id int primary key, v int); insert into t values (1, 1); create publication lake for table t";
const NEW_ROWS: &str = "new_rows: { connection: db, table: t }";
const CHANGES: &str = "changes: { connection: db, publication: lake }";
const ARCHIVE: &str = "archive: { to: 'LAKE/raw/' }";
const QUERY: &str = "query: { connection: db, sql: select 1 }";

fn format_pipeline(trigger: &str, steps: &str) -> String {
    format!("pipelines:\n  p: {{ trigger: {{ {trigger} }}, steps: [{steps}] }}\n")
}

fn format_load(keys: &str) -> String {
    format!("load: {{ connection: lake, into: 'NAMESPACE.{{{{ table.name }}}}', {keys} }}")
}

async fn start_delivered(trigger: &str, steps: &str) -> Mirror {
    let mirror = Mirror::start(17, SETUP_SQL, &format_pipeline(trigger, steps)).await;
    mirror.deliver_all().await;
    mirror
}

async fn describe_target(mirror: &Mirror) -> String {
    mirror.env.lake().describe_rows("t", &["id", "v"]).await
}

#[tokio::test]
async fn a_load_that_is_deployed_during_a_run_gets_every_row_of_an_idle_source() {
    // Under `changes`, the run in flight takes the first snapshots without the step, so they are requested again.
    for (trigger, warning_count) in [(NEW_ROWS, 1), (CHANGES, 2)] {
        let mirror = start_delivered(trigger, QUERY).await;
        mirror.run_sql("insert into t values (2, 2)").await;
        assert!(matches!(mirror.env.poll_once().await.unwrap(), PollOutcome::Started(_)));
        mirror.deploy_pipelines(&format_pipeline(trigger, &format_load("")));
        assert_eq!(mirror.env.poll_once().await.unwrap(), PollOutcome::Busy);
        mirror.env.run_all().await;
        assert_eq!(mirror.deliver_all().await.len(), 1, "{trigger}");
        assert_eq!(describe_target(&mirror).await, "[1,1] [2,2]");
        assert_eq!(mirror.read_alerts().await.matches("lack earlier rows").count(), warning_count, "{trigger}");
    }
}

#[tokio::test]
async fn a_new_load_starts_a_first_load_in_one_poll_unless_the_source_changed() {
    let mirror = start_delivered(NEW_ROWS, ARCHIVE).await;
    let env = &mirror.env;
    mirror.run_sql("alter table t rename v to w").await;
    mirror.deploy_pipelines(&format_pipeline(NEW_ROWS, &format_load("")));
    assert_eq!(env.expect_poll_fault().await.kind, ErrorKind::SchemaChanged);
    env.accept_change().await;
    assert!(env.load_state().await.has_unfilled_targets(&env.deployment().pipelines["p"]));
    assert_succeeded(&env.poll_and_run().await.unwrap());
    assert_eq!(env.lake().describe_rows("t", &["id", "w"]).await, "[1,1]");
    let state = env.load_state().await;
    assert!(state.fault.is_none() && !state.has_unfilled_targets(&env.deployment().pipelines["p"]));
}

#[tokio::test]
async fn a_gap_in_an_appended_table_cannot_be_accepted_and_resync_ends_it() {
    let loading = format_pipeline(NEW_ROWS, &format_load("mode: append"));
    let mirror = start_delivered(NEW_ROWS, &format_load("mode: append")).await;
    let env = &mirror.env;
    mirror.deploy_pipelines(&format_pipeline(NEW_ROWS, ARCHIVE));
    mirror.run_sql("insert into t values (2, 2)").await;
    mirror.deliver_all().await;
    mirror.deploy_pipelines(&loading);
    mirror.run_sql("insert into t values (3, 3)").await;
    assert_error(
        get_failure(&env.poll_and_run().await.unwrap()),
        ErrorKind::SourceChanged,
        &["lacks an earlier batch"],
    );
    assert_contains(mirror.read_alerts().await, &["lakegate resync p", "cannot help"]);
    let result = recovery::accept_change(&env.start_invocation(), &env.deployment().pipelines["p"]).await;
    assert_contains(result.unwrap_err(), &["`accept` cannot help", "lakegate resync"]);
    env.resync_pipeline().await;
    mirror.deliver_all().await;
    assert_eq!(describe_target(&mirror).await, "[1,1] [1,1] [2,2] [3,3]");
}

#[tokio::test]
async fn skip_of_a_held_batch_snapshots_its_table_and_max_deleted_holds_that_too() {
    let mirror = start_delivered(CHANGES, &format_load("max_deleted: 0")).await;
    let env = &mirror.env;
    mirror.run_sql("delete from t; insert into t values (2, 2)").await;
    let held = env.poll_and_run().await.unwrap();
    assert_contains(mirror.read_alerts().await, &["lakegate accept p", "--from extract"]);
    env.skip_run(&held.id).await.unwrap();
    assert_eq!(env.poll_and_run().await.unwrap().get_next_action(), Some(NextAction::Held));
    assert_eq!(describe_target(&mirror).await, "[1,1]");
    env.accept_change().await;
    assert_eq!(describe_target(&mirror).await, "[2,2]");
}

#[tokio::test]
async fn resync_of_one_table_takes_it_over_from_a_reported_stream() {
    let mirror = start_delivered(CHANGES, &format_load("")).await;
    let env = &mirror.env;
    let update = json!({"action": "set-properties", "updates": {"lakegate.stream-id": "other"}});
    env.lake().call_catalog("t", Some(json!({"requirements": [], "updates": [update]}))).await;
    mirror.run_sql("insert into t values (2, 2)").await;
    let held = env.poll_and_run().await.unwrap();
    recovery::resync_table(&env.start_invocation(), &env.deployment().pipelines["p"], "t").await.unwrap();
    assert_succeeded(&env.retry_run(&held, None).await);
    mirror.deliver_all().await;
    assert_eq!(describe_target(&mirror).await, "[1,1] [2,2]");
}

#[tokio::test]
async fn a_batch_that_is_wholly_quarantined_leaves_no_gap() {
    for (trigger, table, mode) in [(NEW_ROWS, "", "append"), (CHANGES, "table: t,", "merge")] {
        let check = format!(
            "check: {{ of: batch, {table} quarantine: {{ to: 'LAKE/bad/', max: 100% }}, rules: [range: {{ column: v, from: 0, severity: quarantine }}] }}"
        );
        let mirror = start_delivered(trigger, &format!("{check}, {}", format_load(&format!("mode: {mode}")))).await;
        for sql in ["insert into t values (2, -2)", "insert into t values (3, 3)"] {
            mirror.run_sql(sql).await;
            assert_eq!(mirror.deliver_all().await.len(), 1, "{trigger}: {sql}");
        }
        assert_eq!(describe_target(&mirror).await, "[1,1] [3,3]");
    }
}
