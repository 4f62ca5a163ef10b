//! Delivered directories are whole, belong to one run, and hold no excluded column.

use lakegate_core::{ErrorKind, duration::DurationSeconds};
use lakegate_poll::PollOutcome;
use lakegate_state::run::Run;
use lakegate_tests::{Cluster, TestDeployment};
use serde_json::json;

use crate::*;

const LAND: &str = "land: { connection: lakehouse, to: /Volumes/main/raw/landing/a/ }";
const FAILING_STEP: &str = ", execute: { connection: db, sql: table missing }";

fn format_pipeline(keys: &str, steps: &str) -> String {
    format_archive_pipeline(keys, "").replace("archive: { to: LAKE/ }", steps)
}

/// The last two segments of each path, without the run's directories.
fn shorten_paths(paths: Vec<String>) -> Vec<String> {
    let shorten = |path: String| {
        let segments: Vec<&str> = path.rsplit('/').collect();
        format!("{}/{}", segments[3], segments[0])
    };
    let mut paths: Vec<String> = paths.into_iter().map(shorten).collect();
    paths.sort();
    paths
}

async fn list_landed(env: &TestDeployment) -> Vec<String> {
    shorten_paths(
        env.tenant.list_records("files").await.iter().map(|file| file["path"].as_str().unwrap().to_owned()).collect(),
    )
}

/// A batch of several parts, held because `land` fails on the second.
async fn fail_on_second_part(cluster: &Cluster) -> (TestDeployment, Run) {
    let env = create_source(cluster, "(id int, padding text default repeat('x', 500))", "", "").await;
    env.deploy_pipelines(&format_pipeline(", slice_mb: 1", LAND));
    cluster.run_sql("insert into t select generate_series(1, 3000)").await;
    env.tenant.post_control("faults", json!({"method": "PUT", "path": "part-00001", "status": 403, "times": -1})).await;
    let held = env.poll_and_run().await.unwrap();
    assert_eq!(list_landed(&env).await, ["a/part-00000.parquet"]);
    env.tenant.clear_faults().await;
    (env, held)
}

#[tokio::test]
async fn pipelines_and_deployments_that_share_a_prefix_and_a_second_share_no_file() {
    let cluster = Cluster::start();
    let env = create_source(&cluster, "(id int primary key); create table u (like t including all)", "", "").await;
    let pipelines = format_archive_pipeline("", ", delete_rows: {}");
    env.deploy_pipelines(&format!(
        "{pipelines}{}",
        pipelines.replace("pipelines:\n  p:", "  q:").replace("table: t", "table: u")
    ));
    let other =
        TestDeployment::new(&format_archive_pipeline("", "").replace("LAKE", &format!("s3://{}/lake", env.name))).await;
    other.put_secret("db", &cluster.url()).await;
    cluster.run_sql("insert into t values (1); insert into u values (2)").await;
    for (env, pipeline) in [(&env, "p"), (&env, "q"), (&other, "p")] {
        env.set_clock("2027-01-01T06:00:00Z");
        assert!(matches!(env.poll_pipeline(pipeline).await, Ok(PollOutcome::Started(id)) if id.contains("T060000Z")));
    }
    other.run_all().await;
    env.run_all().await;
    assert_eq!(env.read_rows(env.list_keys("lake/").await).await.len(), 3);
}

#[tokio::test]
async fn giving_up_a_batch_removes_its_incomplete_files_or_names_them() {
    let cluster = Cluster::start();
    let (env, _) = fail_on_second_part(&cluster).await;
    assert_contains(&env.tenant.list_messages().await[0], &["is incomplete and has no _SUCCESS"]);
    assert_eq!(env.resync_pipeline().await.removed.len(), 1);
    assert_eq!(list_landed(&env).await, [""; 0]);

    let (env, held) = fail_on_second_part(&cluster).await;
    env.tenant.post_control("faults", json!({"method": "DELETE", "status": 403, "times": -1})).await;
    assert_contains(&env.skip_run(&held.id).await.unwrap().leftovers[0], &["could not be removed", &held.id.id]);
}

#[tokio::test]
async fn a_retry_on_an_edited_destination_leaves_one_copy() {
    let cluster = Cluster::start();
    for (edit, directory, extension) in [("/a/, format: csv", "a", "csv"), ("/b/", "b", "parquet")] {
        let (env, held) = fail_on_second_part(&cluster).await;
        env.deploy_pipelines(&format_pipeline("", &LAND.replace("/a/", edit)));
        assert_succeeded(&env.retry_run(&held, None).await);
        let expected = ["_SUCCESS".into(), format!("part-00000.{extension}"), format!("part-00001.{extension}")];
        assert_eq!(list_landed(&env).await, expected.map(|name| format!("{directory}/{name}")));
    }
}

#[tokio::test]
async fn a_finished_archive_moves_only_with_from() {
    let cluster = Cluster::start();
    let env = create_source(&cluster, "(id int)", "", FAILING_STEP).await;
    cluster.run_sql("insert into t values (1)").await;
    let held = env.poll_and_run().await.unwrap();
    env.deploy_pipelines(&format_archive_pipeline("", FAILING_STEP).replace("LAKE/", "LAKE/moved/, format: jsonl"));
    env.retry_run(&held, None).await;
    assert_eq!(shorten_paths(env.list_keys("lake/").await), ["lake/_SUCCESS", "lake/part-00000.parquet"]);
    env.retry_run(&held, Some("archive")).await;
    assert_eq!(shorten_paths(env.list_keys("lake/").await), ["moved/_SUCCESS", "moved/part-00000.jsonl"]);
}

#[tokio::test]
async fn every_kind_of_directory_ends_with_a_marker_after_its_last_writer() {
    let cluster = Cluster::start();
    let env = create_source(&cluster, "(id int)", "", "").await;
    let steps = "check: { of: batch, quarantine: { to: LAKE/bad/, max: 1 }, rules: [range: { column: id, from: 0, severity: quarantine }] }, \
                 query: { connection: db, sql: table t, save: { to: LAKE/saved/ } }, \
                 archive: { to: LAKE/raw/ }, execute: { connection: db, sql: table missing }, archive: { to: LAKE/raw, format: csv }";
    env.deploy_pipelines(&format_pipeline("", steps));
    cluster.run_sql("insert into t values (1), (-1)").await;
    let held = env.poll_and_run().await.unwrap();
    let list_markers = async || {
        shorten_paths(env.list_keys("lake/").await.into_iter().filter(|key| key.ends_with("_SUCCESS")).collect())
    };
    assert_eq!(list_markers().await, ["bad/_SUCCESS", "saved/_SUCCESS"]);
    cluster.run_sql("create table missing ()").await;
    assert_succeeded(&env.retry_run(&held, None).await);
    assert_eq!(list_markers().await, ["bad/_SUCCESS", "raw/_SUCCESS", "saved/_SUCCESS"]);
}

#[tokio::test]
async fn two_templates_that_give_one_path_fail_before_a_file_is_replaced() {
    let cluster = Cluster::start();
    let env = create_source(&cluster, "(id int)", "", "").await;
    let save = |value: &str| {
        format!(
            "query: {{ connection: db, sql: select 1 as {value}, save: {{ to: 'LAKE/{{{{ params.{value} }}}}/' }} }}"
        )
    };
    env.deploy_pipelines(&format!(
        "pipelines: {{ p: {{ params: {{ a: x, b: x }}, steps: [{}, {}] }} }}",
        save("a"),
        save("b")
    ));
    assert_contains(get_failure(&env.run_pipeline("p", "2026-01-01").await), &["would overwrite"]);
    assert_eq!(json!(env.read_rows(env.list_keys("lake/").await).await), json!([{"a": 1}]));
}

#[tokio::test]
async fn a_column_excluded_while_the_batch_is_held_is_not_delivered() {
    let cluster = Cluster::start();
    let gate = "check: { connection: db, table: gate, rules: [row_count] }, archive: { to: LAKE/late/ }";
    for (earlier_steps, expected_note) in [("", "updated"), ("archive: { to: LAKE/early/ }, ", "first")] {
        let env = create_source(&cluster, "(id int, note text, card text); drop table if exists gate", "", "").await;
        env.deploy_pipelines(&format_pipeline("", &format!("{earlier_steps}{gate}")));
        cluster.run_sql("insert into t values (1, 'first', '4111')").await;
        let held = env.poll_and_run().await.unwrap();
        cluster.run_sql("create table gate as select 1; update t set note = 'updated'").await;
        env.deploy_pipelines(&format_pipeline(", exclude: [card]", &format!("{earlier_steps}{gate}")));
        let run = env.retry_run(&held, None).await;
        assert_succeeded(&run);
        assert_eq!(
            json!(env.read_rows(env.list_keys("lake/late/").await).await),
            json!([{"id": 1, "note": expected_note}])
        );
        assert_eq!(run.warnings.iter().any(|warning| warning.contains("lake/early/")), !earlier_steps.is_empty());
    }
}

#[tokio::test]
async fn with_exclude_a_new_column_holds_the_pipeline() {
    let cluster = Cluster::start();
    let env = create_source(&cluster, "(id int, email text)", ", exclude: [email]", "").await;
    assert_eq!(env.poll_once().await.unwrap(), PollOutcome::Idle);
    let add_column =
        async |name: &str| cluster.run_sql(&format!("alter table t add {name} text; insert into t values (1)")).await;
    let get_delivered_columns = async || {
        env.read_archived_rows(&env.poll_and_run().await.unwrap()).await[0].keys().cloned().collect::<Vec<_>>()
    };

    add_column("backup_email").await;
    assert_error(
        &env.expect_poll_fault().await,
        ErrorKind::SchemaChanged,
        &["`backup_email`", "`exclude`", "lakegate accept p"],
    );
    env.deploy_pipelines(&format_archive_pipeline(", exclude: [email, backup_email]", ""));
    assert_eq!(get_delivered_columns().await, ["id"]);

    add_column("color").await;
    env.expect_poll_fault().await;
    env.accept_change().await;
    assert_eq!(get_delivered_columns().await, ["id", "color"]);

    env.deploy_pipelines(&format_archive_pipeline(", exclude: [email, backup_email], new_columns: deliver", ""));
    add_column("size").await;
    assert_eq!(get_delivered_columns().await, ["id", "color", "size"]);
}

#[tokio::test]
async fn cleanup_gets_past_a_damaged_run_and_many_abandoned_files() {
    let cluster = Cluster::start();
    let env = create_source(&cluster, "(id int)", "", FAILING_STEP).await;
    cluster.run_sql("insert into t values (1)").await;
    let abandoned = env.poll_and_run().await.unwrap();
    env.skip_run(&abandoned.id).await.unwrap();
    let (objects, store) = (env.aws.objects(), &env.aws.store);
    objects.delete_object(&store.format_url(abandoned.steps[0].manifest.as_ref().unwrap())).await.unwrap();
    // More directories than one page lists, all older than the run that must be cleaned.
    for chunk in (0..1010).collect::<Vec<_>>().chunks(50) {
        let put = async |index| {
            objects
                .put_object(&store.format_url(&format!("files/p/20200101T000000Z-{index:010}/part")), "".into())
                .await
                .unwrap()
        };
        futures::future::join_all(chunk.iter().map(put)).await;
    }
    env.deploy_pipelines(&format_archive_pipeline("", ""));
    env.advance_clock(DurationSeconds::from_minutes(1));
    cluster.run_sql("insert into t values (2)").await;
    let finished = env.poll_and_run().await.unwrap();

    env.advance_clock(DurationSeconds::from_days(8));
    env.run_timer().await.unwrap();
    assert_eq!(env.list_keys(&format!("files/{}/", finished.id)).await, [""; 0]);
    assert_eq!(env.list_keys(&format!("files/{}/", abandoned.id)).await.len(), 1);
}

#[tokio::test]
async fn a_removed_pipeline_has_its_job_cancelled_and_its_rows_cleaned_up() {
    let cluster = Cluster::start();
    let env = create_source(&cluster, "(id int)", "", ", databricks_job: { connection: lakehouse, job_id: 1 }").await;
    env.tenant.update_settings(json!({"jobs": [{"id": 1, "name": "job", "plans": [{"until_told": true}]}]})).await;
    cluster.run_sql("insert into t values (1)").await;
    env.poll_once().await.unwrap();
    for step in ["extract", "archive", "databricks_job"] {
        env.invoke_step(&env.list_running_executions()[0], step, None).await.unwrap();
    }
    let machine = env.lock_fake_aws().machines["p"].clone();
    env.deploy_pipelines(&format_archive_pipeline("", "").replace("  p:", "  q:"));
    for is_deleted in [false, true] {
        if is_deleted {
            env.lock_fake_aws().machines.remove("p")
        } else {
            env.lock_fake_aws().machines.insert("p".into(), machine.clone())
        };
        env.run_timer().await.unwrap();
        assert_eq!(env.tenant.list_records("runs").await[0]["cancel_requested"], is_deleted);
    }
    assert_contains(&env.tenant.list_messages().await[0], &["p was removed"]);
    assert_eq!(env.list_keys("files/p/").await.len(), 2);
    env.advance_clock(DurationSeconds::from_days(8));
    env.run_timer().await.unwrap();
    assert_eq!([env.list_keys("files/").await, env.list_keys("open/").await].concat(), [""; 0]);
}
