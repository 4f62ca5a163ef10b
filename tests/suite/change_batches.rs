//! A batch of changes has many tables, and each is delivered to its own directory.

use lakegate_core::ErrorKind;
use lakegate_state::run::Run;
use lakegate_tests::{Mirror, TestDeployment};
use serde_json::{Value, json};

use crate::*;

pub const ARCHIVE: &str = "archive: { to: 'LAKE/changes/{{ table.name }}/' }";
const LAND: &str = "land: { connection: lakehouse, to: '/Volumes/main/raw/landing/first/{{ table.name }}' }";
const TWO_TABLES: &str = "create table a (id int primary key); create table b (id int primary key);
                          insert into a values (1); insert into b values (2)";

pub fn format_pipeline(steps: &str) -> String {
    format!(
        "pipelines:\n  p:\n    trigger: {{ changes: {{ connection: db, publication: lakegate, slice_mb: 1 }} }}\n    steps: [{steps}]\n"
    )
}

/// A pipeline with `steps` on all tables that `setup_sql` creates.
pub async fn start_mirror(setup_sql: &str, steps: &str) -> Mirror {
    Mirror::start(18, &format!("{setup_sql}; create publication lakegate for all tables"), &format_pipeline(steps))
        .await
}

/// The sorted `paths` of `run` behind `prefix`, without the run's two directories.
fn shorten_paths(paths: Vec<String>, prefix: &str, run: &Run) -> Vec<String> {
    let shorten = |path: String| {
        let (table, file) = path.split_once(prefix)?.1.split_once(&run.format_directory("dt"))?;
        Some(format!("{table}{file}"))
    };
    let mut paths: Vec<String> = paths.into_iter().filter_map(shorten).collect();
    paths.sort();
    paths
}

async fn list_landed(env: &TestDeployment, run: &Run) -> Vec<String> {
    let files = env.tenant.list_records("files").await;
    shorten_paths(files.iter().map(|file| file["path"].as_str().unwrap().to_owned()).collect(), "landing/", run)
}

#[tokio::test]
async fn each_changed_table_gets_every_change_in_each_format_and_a_job_gets_a_glob() {
    let setup = r#"create table a (id int primary key, note text); create table "../b c" (id int primary key);
                   create table unchanged (id int primary key)"#;
    let job = "databricks_job: { connection: lakehouse, job_id: 1, parameters: { path: '{{ steps.archive.path }}', rows: '{{ batch.rows }}' } }";
    let [csv, jsonl] = ["csv", "jsonl"].map(|format| ARCHIVE.replace("/' }", &format!("/', format: {format} }}")));
    let mirror = start_mirror(setup, &format!("{ARCHIVE}, {csv}, {jsonl}, {LAND}, {job}")).await;
    let env = &mirror.env;
    env.tenant.update_settings(json!({"jobs": [{"id": 1, "name": "job"}]})).await;
    mirror.deliver_all().await;
    let changes = r#"insert into a values (1, 'x'), (2, 'x'); update a set note = 'y' where id = 1; delete from a where id = 2;
                     insert into "../b c" values (3), (4)"#;
    mirror.cluster.run_sql(changes).await;
    let run = env.poll_and_run().await.unwrap();
    assert_succeeded(&run);

    let list_expected = |prefix: &str, files: &[&str]| -> Vec<String> {
        let list_files = |table| files.iter().map(move |file| format!("{prefix}{table}/{file}"));
        ["!2E!2E!2Fb!20c", "a"].into_iter().flat_map(list_files).collect()
    };
    let keys = env.list_keys("lake/").await;
    assert_eq!(
        shorten_paths(keys.clone(), "lake/changes/", &run),
        list_expected("", &["_SUCCESS", "part-00000.csv", "part-00000.jsonl", "part-00000.parquet"])
    );
    assert_eq!(list_landed(env, &run).await, list_expected("first/", &["_SUCCESS", "part-00000.parquet"]));
    let rows = env.read_rows(env.list_keys(&format!("lake/changes/a/{}", run.format_directory("dt"))).await).await;
    let changes: Vec<_> = rows.iter().map(|row| json!([row["_lakegate_operation"], row["id"]])).collect();
    assert_eq!(json!(changes), json!([["insert", 1], ["insert", 2], ["update", 1], ["delete", 2]]));

    let path = format!("s3://{}/lake/changes/*/{}", env.name, run.format_directory("dt"));
    assert_eq!(env.tenant.list_records("runs").await.last().unwrap()["parameters"], json!({"path": path, "rows": "6"}));
    assert_eq!(run.warnings, [""; 0]);
}

#[tokio::test]
async fn the_run_record_counts_the_operations_of_each_table_after_cleanup() {
    let mirror = start_mirror(TWO_TABLES, ARCHIVE).await;
    let env = &mirror.env;
    let first = env.poll_and_run().await.unwrap();
    mirror
        .cluster
        .run_sql("insert into a values (2), (3), (4); update a set id = id; delete from a where id < 3")
        .await;
    let second = env.poll_and_run().await.unwrap();
    env.advance_clock(lakegate_core::duration::DurationSeconds::from_days(8));
    env.run_timer().await.unwrap();
    assert_eq!(env.list_keys("files/").await, [""; 0]);

    let list_counts = async |run: &Run| -> Value {
        let record = json!(env.load_run(&run.id).await);
        let fields = ["name", "snapshot_rows", "inserts", "updates", "deletes", "truncates"];
        let tables = record["batch"]["changes"]["tables"].as_array().unwrap();
        tables.iter().map(|table| json!(fields.map(|field| &table[field]))).collect()
    };
    assert_eq!(list_counts(&first).await, json!([["public.a", 1, 0, 0, 0, 1], ["public.b", 1, 0, 0, 0, 1]]));
    assert_eq!(list_counts(&second).await, json!([["public.a", 0, 3, 4, 2, 0]]));
}

#[tokio::test]
async fn one_name_in_two_schemas_stops_the_step_before_any_file() {
    let mirror =
        start_mirror(&format!("{TWO_TABLES}; create schema eu; create table eu.b (like b including all)"), ARCHIVE)
            .await;
    let env = &mirror.env;
    let held = env.poll_and_run().await.unwrap();
    assert_error(
        get_failure(&held),
        ErrorKind::InvalidInput,
        &["public.b", "eu.b", "{{ table.schema }}/{{ table.name }}"],
    );
    assert_eq!(env.list_keys("lake/").await, [""; 0]);

    env.deploy_pipelines(&format_pipeline(&ARCHIVE.replace("{{ table.name }}", "{{ table.schema }}/{{ table.name }}")));
    assert_succeeded(&env.retry_run(&held, None).await);
    let mut markers = shorten_paths(env.list_keys("lake/").await, "changes/", &held);
    markers.retain(|path| path.ends_with("_SUCCESS"));
    assert_eq!(markers, ["eu/b/_SUCCESS", "public/a/_SUCCESS", "public/b/_SUCCESS"]);
}

#[tokio::test]
async fn a_table_that_is_dropped_and_created_again_keeps_its_directory_and_its_check() {
    let check = "check: { of: batch, table: a, rules: [range: { column: id, from: 0 }] }";
    let mirror = start_mirror(TWO_TABLES, &format!("{check}, {ARCHIVE}")).await;
    mirror.deliver_all().await;
    mirror.cluster.run_sql("insert into a values (-1)").await;
    let held = mirror.env.poll_and_run().await.unwrap();
    mirror.cluster.run_sql("drop table a; create table a (id int primary key); insert into a values (5), (6)").await;
    let run = mirror.env.retry_run(&held, Some("extract")).await;
    assert_succeeded(&run);
    assert_eq!(run.find_step_by_id("check").unwrap().report.as_ref().unwrap().rows, 2);
    mirror.assert_equal().await;
}

#[tokio::test]
async fn the_run_record_is_not_written_for_each_table() {
    let create = |index| format!("create table t{index} (id int primary key)");
    let mirror = start_mirror(&(0..40).map(create).collect::<Vec<_>>().join(";"), ARCHIVE).await;
    let env = &mirror.env;
    let run = env.poll_and_run().await.unwrap();
    env.try_retry(&run.id, Some("archive")).await.unwrap();
    env.lock_fake_aws().requests.clear();
    env.invoke_step(&env.list_running_executions()[0], "archive", None).await.unwrap();
    let count_writes = |text: &str| {
        env.lock_fake_aws()
            .requests
            .iter()
            .filter(|request| request.starts_with("PUT") && request.contains(text))
            .count()
    };
    assert_eq!(count_writes("_SUCCESS"), 40);
    // Five are fixed, and a slow machine saves its progress a few times.
    assert!((5..20).contains(&count_writes("/runs/")), "{}", count_writes("/runs/"));
    let outputs = env.load_run(&run.id).await.find_step_by_id("archive").unwrap().outputs.clone();
    assert_eq!(outputs.iter().map(|output| (output.attempt, output.is_delivered)).collect::<Vec<_>>(), [(2, true); 40]);
}

/// A batch that is held because `land` has written the table `a` and cannot write `b`.
async fn fail_on_second_table() -> (Mirror, Run) {
    let mirror = start_mirror(TWO_TABLES, LAND).await;
    let tenant = &mirror.env.tenant;
    tenant.post_control("faults", json!({"method": "PUT", "path": "/first/b/", "status": 403, "times": -1})).await;
    let held = mirror.env.poll_and_run().await.unwrap();
    let landed = list_landed(&mirror.env, &held).await;
    assert!(!landed.is_empty() && landed.iter().all(|path| path.starts_with("first/a/part-")), "{landed:?}");
    tenant.clear_faults().await;
    (mirror, held)
}

#[tokio::test]
async fn skip_removes_the_incomplete_directory_of_each_table() {
    let (mirror, held) = fail_on_second_table().await;
    assert_eq!(mirror.env.skip_run(&held.id).await.unwrap().removed.len(), 2);
    assert_eq!(list_landed(&mirror.env, &held).await, [""; 0]);
}

#[tokio::test]
async fn a_retry_on_an_edited_destination_leaves_one_copy_of_each_table() {
    let (mirror, held) = fail_on_second_table().await;
    mirror.env.deploy_pipelines(&format_pipeline(&LAND.replace("first", "second")));
    let run = mirror.env.retry_run(&held, None).await;
    assert_succeeded(&run);
    let (markers, parts): (Vec<_>, Vec<_>) =
        list_landed(&mirror.env, &run).await.into_iter().partition(|path| path.ends_with("_SUCCESS"));
    assert_eq!(markers, ["second/a/_SUCCESS", "second/b/_SUCCESS"]);
    assert!(parts.iter().all(|path| path.starts_with("second/")), "{parts:?}");
    assert_eq!(json!(parts.len()), json!(run.find_step_by_id("land").unwrap().values["files"]));
}
