//! `load` under one fault at a time, and what the audit of the seeded test in `capture_faults` detects.

use lakegate_config::file::LoadMode;
use lakegate_core::{duration::DurationSeconds, location::ObjectUrl};
use lakegate_runtime::records;
use lakegate_state::resume::RetryOptions;
use lakegate_tests::{Mirror, format_audited_pipeline};
use serde_json::json;

use crate::*;

const SETUP_SQL: &str = "create table t (id int primary key, body text); create publication lake for table t";
const BOTH_MODES: [LoadMode; 2] = [LoadMode::Merge, LoadMode::Append];

async fn start_mirror(modes: &[LoadMode]) -> Mirror {
    let mirror = Mirror::start_with_catalog_proxy(17, SETUP_SQL, &format_audited_pipeline("", modes, "1h")).await;
    mirror.deliver_all().await;
    mirror
}

async fn deliver_batch(mirror: &Mirror, sql: &str) -> Run {
    mirror.run_sql(sql).await;
    let run = mirror.env.poll_and_run().await.unwrap();
    assert_succeeded(&run);
    run
}

/// Each batch inserts 100 rows with `body_sql`, and deletes half of the previous batch's rows and the rest of earlier ones.
async fn kill_at_each_side_effect(mode: LoadMode, body_sql: &str, min_commit_count: u32) {
    let mirror = start_mirror(&[mode]).await;
    let format_batch = |number: u32| {
        format!(
            "delete from t where id / 100 < {number} - 1 or id % 2 = 0;
             insert into t select n, {body_sql} from generate_series({number} * 100, {number} * 100 + 99) n"
        )
    };
    let (env, mut kill_count) = (&mirror.env, 0);
    // Every commit then expires all earlier snapshots, and deletes their files.
    env.advance_clock(DurationSeconds::from_hours(2));
    deliver_batch(&mirror, &format_batch(0)).await;
    loop {
        env.lock_fake_aws().faults.load_kill_countdown = Some(kill_count);
        deliver_batch(&mirror, &format_batch(2 * kill_count + 1)).await;
        let is_past_last_point = env.lock_fake_aws().faults.load_kill_countdown.take().is_some();
        if mode == LoadMode::Merge {
            assert_eq!(mirror.audit_targets(&[mode]).await, [""; 0], "after the kill at point {kill_count}");
        }
        // It completes the interrupted maintenance, so that each killed invocation has the same side effects.
        deliver_batch(&mirror, &format_batch(2 * kill_count + 2)).await;
        if is_past_last_point {
            break;
        }
        kill_count += 1;
    }
    let injected = env.lock_fake_aws().faults.injected.clone();
    println!("{mode:?}, {kill_count} kill points: {injected:?}");
    assert_eq!(mirror.audit_targets(&[mode]).await, [""; 0]);
    for kind in ["killed before a commit", "killed after a commit"] {
        assert!(injected[kind] >= min_commit_count, "{injected:?}");
    }
}

/// Its commits are the batch, the compaction of a file of over 256 KB that is half deleted, and the expiry.
#[tokio::test]
async fn a_kill_at_each_side_effect_of_a_merge_leaves_the_rows_of_the_source() {
    let body_sql = "(select string_agg(md5(n || ' ' || index), '') from generate_series(1, 200) index)";
    kill_at_each_side_effect(LoadMode::Merge, body_sql, 3).await;
}

#[tokio::test]
async fn a_kill_at_each_side_effect_of_an_append_leaves_each_change_once() {
    kill_at_each_side_effect(LoadMode::Append, "'text'", 2).await;
}

async fn replay_run(mirror: &Mirror, run: &Run) {
    let options = RetryOptions { from: Some("merge".into()), force: true, ..Default::default() };
    mirror.env.retry_with(&run.id, &options).await.unwrap();
    mirror.env.run_all().await;
    assert_succeeded(&mirror.env.load_run(&run.id).await);
}

/// Makes the pipeline's latest batch `latest_number`, and the batch of each target `loaded_number`.
async fn set_batch_numbers(mirror: &Mirror, latest_number: u64, loaded_number: u64) {
    let update = json!({"action": "set-properties", "updates": {"lakegate.batch": loaded_number.to_string()}});
    for target in ["t_merge", "t_append"] {
        mirror.env.lake().call_catalog(target, Some(json!({"requirements": [], "updates": [update]}))).await;
    }
    let update_state = records::update_state(&mirror.env.aws, "p", |state| {
        state.claims = latest_number;
        state.stream.last_batches.values_mut().for_each(|number| *number = loaded_number);
        Ok(())
    });
    update_state.await.unwrap();
}

#[tokio::test]
async fn the_audit_fails_when_a_replay_passes_the_sequence_check() {
    let mirror = start_mirror(&BOTH_MODES).await;
    let older = deliver_batch(&mirror, "insert into t values (1, 'a'), (2, 'a')").await;
    let latest = deliver_batch(&mirror, "delete from t where id = 1").await;
    let latest_number = mirror.env.load_state().await.claims;
    for run in [&latest, &older] {
        replay_run(&mirror, run).await;
    }
    assert_eq!(mirror.audit_targets(&BOTH_MODES).await, [""; 0]);

    // With these numbers the check accepts the batch, as if it were not there.
    set_batch_numbers(&mirror, latest_number, latest_number - 1).await;
    replay_run(&mirror, &latest).await;
    assert_eq!(mirror.audit_targets(&BOTH_MODES).await, ["t has 4 archived changes and 5 appended ones"]);
    set_batch_numbers(&mirror, latest_number - 1, latest_number - 2).await;
    replay_run(&mirror, &older).await;
    let violations = mirror.audit_targets(&BOTH_MODES).await.join("\n");
    assert_contains(violations, &["t has 1 rows and its merged target 2", "4 archived changes and 7 appended ones"]);
}

#[tokio::test]
async fn the_audit_fails_when_a_file_of_an_earlier_snapshot_is_deleted() {
    let mirror = start_mirror(&[LoadMode::Merge]).await;
    deliver_batch(&mirror, "insert into t values (1, 'a')").await;
    let lake = mirror.env.lake();
    let location = ObjectUrl::parse_s3(lake.load_metadata("t_merge").await["location"].as_str().unwrap()).unwrap();
    let keys = lake.list_objects("t_merge").await.into_iter().filter(|key| key.ends_with(".parquet"));
    deliver_batch(&mirror, "truncate t").await;
    mirror.env.aws.objects().delete_objects(keys.map(|key| ObjectUrl { key, ..location.clone() })).await.unwrap();
    let violations = mirror.audit_targets(&[LoadMode::Merge]).await.join("\n");
    assert_contains(violations, &["a retained snapshot of t_merge cannot be read"]);
}
