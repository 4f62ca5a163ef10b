//! Checks and quarantines on one table of a batch of changes.

use std::cell::RefCell;

use lakegate_core::{ErrorKind, Result, duration::DurationSeconds, location::ObjectUrl};
use lakegate_runtime::records;
use lakegate_state::run::{Run, RunId, RunSummary};
use lakegate_tests::{Mirror, StateError, TestDeployment};
use serde_json::{Value, json};

use crate::{
    change_batches::{ARCHIVE, format_pipeline, start_mirror},
    *,
};

const TABLES: &str =
    "create table t (id int primary key, amount int, note text default ''); create table other (like t including all)";
const CHECK: &str = "check: { of: batch, table: public.t, rules: [range: { column: amount, from: 0 }, nulls, duplicates: { columns: [id] }] }";
const QUARANTINE: &str = "check: { of: batch, table: t, quarantine: { to: 'LAKE/bad/{{ table.name }}', max: 10 }, \
                          rules: [range: { column: amount, from: 0, severity: quarantine }] }";

async fn run_batch(mirror: &Mirror, sql: &str) -> Run {
    mirror.cluster.run_sql(sql).await;
    mirror.env.poll_and_run().await.unwrap()
}

fn get_values(run: &Run, step_id: &str, names: &[&str]) -> Value {
    names.iter().map(|name| json!(run.find_step_by_id(step_id).unwrap().values.get(*name))).collect()
}

/// The operation, `id` and `amount` of each row that `run` wrote under `directory`.
async fn read_changes(env: &TestDeployment, directory: &str, run: &Run) -> Vec<Value> {
    let rows = env.read_rows(env.list_keys(&format!("lake/{directory}/{}", run.format_directory("dt"))).await).await;
    rows.iter().map(|row| json!([row["_lakegate_operation"], row["id"], row["amount"]])).collect()
}

async fn count_quarantined_keys(env: &TestDeployment) -> u64 {
    env.load_state().await.capture.unwrap().count_quarantined_keys().map(|(_, count)| count).sum()
}

#[tokio::test]
async fn a_check_sees_the_last_version_of_each_row_and_a_correction_resumes_the_batch() {
    let mirror = start_mirror(TABLES, &format!("{CHECK}, {ARCHIVE}")).await;
    let env = &mirror.env;
    mirror.deliver_all().await;
    let run = run_batch(
        &mirror,
        "insert into t values (0, -1); truncate t; insert into t values (1, -1), (2, -1), (3, 3); insert into other values (1, -1);
         update t set amount = 1 where id = 1; delete from t where id = 2; update t set id = 4 where id = 3",
    )
    .await;
    assert_succeeded(&run);
    assert_eq!(get_values(&run, "check", &["rows", "verdict"]), json!([2, "pass"]));

    let held = run_batch(&mirror, "insert into t values (5, 5), (6, 6); update t set amount = -6 where id = 6").await;
    assert_error(get_failure(&held), ErrorKind::QualityBreach, &["public.t", "range(amount): 1 of 2 rows"]);
    assert_eq!(read_changes(env, "changes/t", &held).await.len(), 0);
    let sample = held.list_rule_results().find_map(|(_, rule)| rule.sample.clone()).unwrap();
    let sample = env.aws.objects().download_object(&ObjectUrl::parse_s3(&sample).unwrap()).await.unwrap();
    assert_eq!(std::fs::read_to_string(sample).unwrap(), "{\"id\":6,\"amount\":-6}\n");

    mirror.cluster.run_sql("update t set amount = 7 where id = 6").await;
    assert_succeeded(&env.retry_run(&held, Some("extract")).await);
    mirror.assert_equal().await;
}

#[tokio::test]
async fn a_table_without_remaining_rows_passes_and_adds_no_history() {
    let mirror = start_mirror(&format!("{TABLES}; insert into t values (1, 1)"), &format!("{CHECK}, {ARCHIVE}")).await;
    mirror.deliver_all().await;
    for sql in ["insert into other values (1, -1)", "insert into t values (2, -1); delete from t"] {
        let run = run_batch(&mirror, sql).await;
        assert_succeeded(&run);
        assert_contains(
            get_values(&run, "check", &["rows", "verdict", "note"]),
            &[r#"[0,"pass","no rule ran"#, "public.t"],
        );
        assert_eq!(RunSummary::from_run(&run, run.get_completion().unwrap()).measures, []);
    }
}

#[tokio::test]
async fn a_check_on_an_unknown_table_or_column_is_an_error() {
    let mirror = start_mirror(&format!("{TABLES}; insert into t values (1, -1)"), &format!("{CHECK}, {ARCHIVE}")).await;
    let held = mirror.env.poll_and_run().await.unwrap();
    for (check, expected) in [
        (CHECK.replace("public.t", "public.u"), ["`public.u` is not in the publication", "public.other"]),
        (CHECK.replace("amount", "total"), ["no column `total`", "use one of id, amount, note"]),
    ] {
        mirror.env.deploy_pipelines(&format_pipeline(&format!("{check}, {ARCHIVE}")));
        assert_contains(get_failure(&mirror.env.retry_run(&held, None).await), &expected);
    }
}

#[tokio::test]
async fn a_quarantined_key_loses_all_its_versions_and_is_counted_until_it_is_resolved() {
    let setup = format!("{TABLES}; insert into t values (1, 1), (9, 9)");
    let mirror = start_mirror(&setup, &format!("{QUARANTINE}, {ARCHIVE}")).await;
    let env = &mirror.env;
    mirror.deliver_all().await;
    let run = run_batch(
        &mirror,
        "update t set amount = 2 where id = 1; update t set amount = -1 where id = 1; insert into t values (2, 2);
         delete from t where id = 2; insert into t values (2, -2), (3, -3), (4, -4), (5, -5); update t set amount = 5 where id = 5;
         delete from t where id = 9; insert into other values (1, -1)",
    )
    .await;
    assert_succeeded(&run);
    assert_eq!(get_values(&run, "extract", &["rows"]), json!([11]));
    assert_eq!(get_values(&run, "check", &["rows", "kept", "quarantined", "superseded"]), json!([5, 5, 4, 2]));
    assert_eq!(
        json!(read_changes(env, "changes/t", &run).await),
        json!([["delete", 2, null], ["insert", 5, -5], ["update", 5, 5], ["delete", 9, null]])
    );
    assert_eq!(json!(read_changes(env, "changes/other", &run).await), json!([["insert", 1, -1]]));
    let rejected = env.read_rows(env.list_keys("lake/bad/t/").await).await;
    let reasons: Vec<_> = rejected.iter().map(|row| json!([row["amount"], row["lakegate_broken_rules"]])).collect();
    let (old, bad) = ("superseded by a quarantined version", "range(amount)");
    assert_eq!(json!(reasons), json!([[2, old], [-1, bad], [2, old], [-2, bad], [-3, bad], [-4, bad]]));
    assert_eq!(count_quarantined_keys(env).await, 4);

    let list_files_after_cleanup = async || {
        env.advance_clock(DurationSeconds::from_days(8));
        env.run_timer().await.unwrap();
        env.list_keys("files/").await
    };
    assert_eq!(list_files_after_cleanup().await.len(), 1);
    for (sql, expected_count) in [
        ("insert into other values (2, 2)", 4),
        ("update t set amount = -7 where id = 1", 4),
        ("update t set amount = 7 where id = 1", 3),
        ("delete from t where id in (2, 5)", 2),
        ("truncate t; insert into t values (8, -8)", 1),
        ("update t set amount = 8", 0),
    ] {
        assert_succeeded(&run_batch(&mirror, sql).await);
        assert_eq!(count_quarantined_keys(env).await, expected_count, "{sql}");
    }
    assert_eq!(list_files_after_cleanup().await, [""; 0]);
    mirror.assert_equal().await;
}

#[tokio::test]
async fn a_batch_that_is_given_up_changes_no_quarantined_key() {
    let gate = "check: { of: batch, table: other, rules: [range: { column: amount, from: 0 }] }";
    let setup = format!("{TABLES}; insert into t values (1, -1)");
    let mirror = start_mirror(&setup, &format!("{QUARANTINE}, {gate}, {ARCHIVE}")).await;
    mirror.deliver_all().await;
    let committed = mirror.env.load_state().await.capture.unwrap().quarantined_keys;
    assert_eq!(committed[0].count, 1);
    let held = run_batch(&mirror, "insert into t values (2, -2); insert into other values (1, -1)").await;
    assert_eq!(get_values(&held, "check", &["quarantined"]), json!([1]));
    mirror.env.skip_run(&held.id).await.unwrap();
    assert_eq!(mirror.env.load_state().await.capture.unwrap().quarantined_keys, committed);
}

#[tokio::test]
async fn a_second_quarantine_of_a_table_keeps_the_keys_of_the_first() {
    let second = QUARANTINE.replace("bad", "large").replace("from: 0", "to: 100");
    let mirror = start_mirror(
        &format!("{TABLES}; insert into t values (1, -1), (2, 200)"),
        &format!("{QUARANTINE}, {second}, {ARCHIVE}"),
    )
    .await;
    mirror.deliver_all().await;
    assert_eq!(count_quarantined_keys(&mirror.env).await, 2);
    run_batch(&mirror, "delete from t; insert into t values (1, 100), (2, -2), (3, 300)").await;
    assert_eq!(count_quarantined_keys(&mirror.env).await, 2);
}

#[tokio::test]
async fn without_a_key_a_quarantine_counts_equal_rows_and_keeps_those_that_a_delete_cancels() {
    let setup = "create table t (id int, amount int); alter table t replica identity full";
    let mirror = start_mirror(setup, &format!("{QUARANTINE}, {ARCHIVE}")).await;
    mirror.deliver_all().await;
    let delete_one = "delete from t where ctid = (select min(ctid) from t where amount < 0)";
    let run =
        run_batch(&mirror, &format!("insert into t values (1, -1), (1, -1), (1, -1), (2, 2); {delete_one}")).await;
    assert_eq!(
        json!(read_changes(&mirror.env, "changes/t", &run).await),
        json!([["insert", 1, -1], ["insert", 2, 2], ["delete", 1, -1]])
    );
    assert_eq!(count_quarantined_keys(&mirror.env).await, 2);
    run_batch(&mirror, delete_one).await;
    assert_eq!(count_quarantined_keys(&mirror.env).await, 1);
}

/// Extracts a snapshot of several parts and the changes of `sql`, and runs `check` with too small a disk for them.
async fn check_in_windows(rules: &str, sql: &str) -> (Mirror, RunId, Result<()>) {
    let setup = format!(
        "{TABLES}; insert into t select id, case when id % 2000 = 1 then -1 else 1 end, repeat('x', 500) from generate_series(1, 8000) id"
    );
    let check = QUARANTINE.replace("rules: [", &format!("rules: [{rules}, "));
    let mirror = start_mirror(&setup, &format!("{check}, {ARCHIVE}")).await;
    let env = &mirror.env;
    env.poll_once().await.unwrap();
    let (arn, id) = (&env.list_running_executions()[0], env.load_state().await.claim.unwrap().id);
    for index in env.invoke_step(arn, "extract", None).await.unwrap().slices {
        env.invoke_step(arn, "extract", Some(index)).await.unwrap();
    }
    mirror.cluster.run_sql(sql).await;
    let check_task = RefCell::new(None);
    env.run_intercepted_execution(arn, &|task| {
        let is_check = serde_json::from_str::<Value>(&task.definition).unwrap()["step"]["id"] == "check";
        is_check.then(|| {
            check_task.replace(Some(task.clone()));
            Err(StateError { name: "Paused".into(), cause: String::new() })
        })
    })
    .await;
    let batch = records::load_step_manifest(&env.aws, &env.load_run(&id).await, "extract").await.unwrap();
    assert!(batch.parts.len() > 4, "{:?}", batch.parts);
    let task = check_task.take().unwrap();
    let result = lakegate_check::handle_task_with_disk(&env.start_invocation(), task, 1000).await.map(drop);
    env.lock_fake_aws().executions[arn].status = "RUNNING";
    (mirror, id, result)
}

#[tokio::test]
async fn a_table_past_the_disk_limit_is_measured_and_split_part_by_part() {
    let sql = "update t set amount = 2 where id = 1; delete from t where id in (2001, 3); update t set amount = -2 where id = 2";
    let (mirror, id, result) = check_in_windows("row_count, nulls, schema: { columns: { id: integer } }", sql).await;
    result.unwrap();
    mirror.env.run_all().await;
    let run = mirror.env.load_run(&id).await;
    assert_succeeded(&run);
    let measures: Vec<_> =
        run.list_rule_results().map(|(_, rule)| json!([rule.value, rule.sample.is_some()])).collect();
    assert_eq!(json!(measures), json!([[7998, false], [0, false], [0, false], [3, true], [3, false]]));
    assert_eq!(
        json!(read_changes(&mirror.env, "bad/t", &run).await),
        json!([["snapshot", 2, 1], ["snapshot", 4001, -1], ["snapshot", 6001, -1], ["update", 2, -2]])
    );
    assert_eq!(count_quarantined_keys(&mirror.env).await, 3);
    run_batch(&mirror, "update t set amount = 0 where amount < 0").await;
    assert_eq!(count_quarantined_keys(&mirror.env).await, 0);
    mirror.assert_equal().await;
}

#[tokio::test]
async fn past_the_disk_limit_a_rule_that_needs_all_rows_is_rejected_by_name() {
    let rules = "duplicates: { columns: [note] }, metric: { sql: avg(amount), min: 0 }";
    let (_, _, result) = check_in_windows(rules, "select 1").await;
    assert_error(
        &result.unwrap_err(),
        ErrorKind::InvalidInput,
        &["public.t", "`duplicates(note)` and `metric(avg(amount))`"],
    );
}
