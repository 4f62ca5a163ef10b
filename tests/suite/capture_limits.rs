//! Past a size limit of a `changes` trigger, the error names the limit and its fix loses nothing.

use lakegate_postgres::replication::ChangeLimits;
use lakegate_state::run::NextAction;
use lakegate_tests::Mirror;

use crate::*;

const LIMITS: ChangeLimits =
    ChangeLimits { transaction_bytes: 1 << 20, batch_bytes: 1 << 20, snapshot_batch_bytes: 2 << 20 };

async fn start_limited_mirror() -> Mirror {
    let setup = "create table t (id serial primary key, body text); create publication lake for all tables";
    let mirror = Mirror::start_delivered(17, setup, ", slice_mb: 1").await;
    mirror.env.change_limits.set(LIMITS);
    mirror
}

/// Inserts `row_count` rows in one transaction. Each has 1 kB that LZ4 cannot compress.
async fn insert_rows(mirror: &Mirror, table: &str, row_count: usize) {
    let body = "string_agg(md5(random()::text), '')";
    let rows = format!("generate_series(1, {row_count}) n, generate_series(1, 32) part group by n");
    mirror.run_sql(&format!("insert into {table} (body) select {body} from {rows}")).await;
}

async fn count_inserts(mirror: &Mirror) -> usize {
    mirror.read_changes("t").await.iter().filter(|row| row["_lakegate_operation"] == "insert").count()
}

#[tokio::test]
async fn transactions_that_pass_the_limit_only_together_are_captured_in_one_poll() {
    let mirror = start_limited_mirror().await;
    for _ in 0..4 {
        insert_rows(&mirror, "t", 700).await;
    }
    mirror.env.poll_once().await.unwrap();
    let capture = mirror.load_capture().await;
    assert_eq!((capture.segments.len(), capture.count_pending_changes()), (4, 2800));
    mirror.apply_and_compare(&[]).await;
    assert_eq!(count_inserts(&mirror).await, 2800);
}

#[tokio::test]
async fn a_transaction_past_the_limit_stops_capture_until_resync() {
    let mirror = start_limited_mirror().await;
    insert_rows(&mirror, "t", 700).await;
    insert_rows(&mirror, "t", 2000).await;
    insert_rows(&mirror, "t", 1).await;
    for _ in 0..2 {
        let expected = ["a transaction", "the limit of 1 MB", "`lakegate resync p`"];
        assert_error(&mirror.env.expect_poll_fault().await, ErrorKind::SourceChanged, &expected);
    }
    let (deployment, invocation) = (mirror.env.deployment(), mirror.env.start_invocation());
    let accepted = lakegate_runtime::recovery::accept_change(&invocation, deployment.get_pipeline("p").unwrap()).await;
    assert_contains(accepted.unwrap_err(), &["cannot be accepted", "the limit of 1 MB", "replaces the slot"]);

    mirror.env.resync_pipeline().await;
    mirror.apply_and_compare(&[]).await;
    assert_eq!(count_inserts(&mirror).await, 700);
    mirror.apply_and_compare(&["delete from t where id = 1"]).await;
}

#[tokio::test]
async fn changes_past_the_limit_during_a_snapshot_hold_the_batch_and_resync_delivers_them() {
    let mirror = start_limited_mirror().await;
    let env = &mirror.env;
    mirror.run_sql("create table large (id serial primary key, body text)").await;
    insert_rows(&mirror, "large", 2000).await;
    env.poll_once().await.unwrap();
    let (arn, id) = (&env.list_running_executions()[0], env.load_state().await.claim.unwrap().id);
    assert!(env.invoke_step(arn, "extract", None).await.unwrap().slices.len() > 1);
    for _ in 0..4 {
        insert_rows(&mirror, "t", 700).await;
    }
    mirror.run_sql("delete from large where id = 1").await;
    env.run_all().await;
    let held = env.load_run(&id).await;
    assert_eq!(held.get_next_action(), Some(NextAction::Held));
    assert_error(get_failure(&held), ErrorKind::InvalidInput, &["the limit of 2 MB", "`lakegate resync`"]);

    env.resync_pipeline().await;
    mirror.apply_and_compare(&[]).await;
    assert_eq!(count_inserts(&mirror).await, 2800);
}
