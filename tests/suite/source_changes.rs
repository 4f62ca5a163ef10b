//! Whatever invalidates a checkpoint stops the pipeline, and has a resolution.

use lakegate_core::ErrorKind;
use lakegate_poll::PollOutcome;
use lakegate_state::run::NextAction;
use lakegate_tests::Cluster;

use crate::*;

const PLAIN: &str = "(id int primary key, note int)";

#[tokio::test]
async fn a_failover_holds_until_accepted() {
    let primary = Cluster::start();
    let env = create_source(&primary, PLAIN, "", "").await;
    primary.run_sql("insert into t values (1)").await;
    assert_eq!(env.deliver_next_ids().await, [1]);
    let standby = primary.start_standby();
    standby.catch_up_with(&primary).await;
    standby.run_sql("select pg_promote()").await;
    standby.run_sql("insert into t values (2)").await;
    env.put_secret("db", &standby.url()).await;
    assert_error(&env.expect_poll_fault().await, ErrorKind::SourceChanged, &["timeline 2", "lakegate resync p"]);
    env.accept_change().await;
    assert_eq!(env.deliver_next_ids().await, [2]);
}

#[tokio::test]
async fn a_restore_into_a_fresh_cluster_is_never_taken_for_no_new_rows() {
    let (old, fresh) = (Cluster::start(), Cluster::start());
    let env = create_source(&old, PLAIN, COLUMN, "").await;
    old.run_sql("do $$ begin for i in 1..200 loop perform pg_current_xact_id(); commit; end loop; end $$").await;
    old.run_sql("insert into t values (1)").await;
    assert_eq!(env.deliver_next_ids().await, [1]);

    let dump = tempfile::NamedTempFile::new().unwrap();
    old.run_tool("pg_dump", &["-Fc", "-d", &old.url(), "-f", &dump.path().to_string_lossy()]);
    fresh.run_tool("pg_restore", &["-d", &fresh.url(), &dump.path().to_string_lossy()]);
    fresh.run_sql("insert into t values (2)").await;
    env.put_secret("db", &fresh.url()).await;
    assert_error(&env.expect_poll_fault().await, ErrorKind::SourceChanged, &["source changed"]);

    env.resync_pipeline().await;
    let error = env.expect_poll_fault().await;
    assert_error(&error, ErrorKind::SourceChanged, &["future"]);
    fresh.run_sql(error.fix.unwrap().strip_prefix("run ").unwrap().split(';').next().unwrap()).await;
    assert_eq!(env.deliver_next_ids().await, [1, 2]);
}

#[tokio::test]
async fn past_wraparound_xmin_stops_with_the_ddl_unless_repeats_are_allowed() {
    let cluster = Cluster::start();
    let env = create_source(&cluster, PLAIN, "", "").await;
    cluster.run_sql("do $$ begin for i in 1..50 loop perform pg_current_xact_id(); commit; end loop; end $$").await;
    cluster.run_sql("insert into t values (1)").await;
    let frozen: u32 = cluster.run_sql("select xmin from t").await[0].parse().unwrap();
    cluster.run_sql("vacuum freeze").await;
    cluster.stop_server();
    cluster.run_tool(
        "pg_resetwal",
        &["-e", "1", "-x", &(frozen - 2).to_string(), "-D", &cluster.get_data_directory().to_string_lossy()],
    );
    cluster.start_server();
    assert_contains(env.expect_poll_fault().await, &["2^32", "ADD COLUMN", "ENABLE ALWAYS"]);

    env.deploy_pipelines(&format_archive_pipeline(", allow_repeats: true", ""));
    assert_eq!(env.deliver_next_ids().await, [1], "a first load takes frozen rows whatever their xmin");
    for id in 2..=5 {
        cluster.run_sql(&format!("insert into t values ({id})")).await;
    }
    assert_eq!(env.deliver_next_ids().await, [1, 2, 3, 4, 5]);
}

#[tokio::test]
async fn an_attached_partition_with_old_rows_is_noticed_and_a_new_one_is_not() {
    let cluster = Cluster::start();
    for (mode, table) in [("", "t"), (COLUMN, "t"), (COLUMN, "v")] {
        let env = create_source(&cluster, "(id int) partition by list (id)", mode, "").await;
        cluster.run_sql("create view v as select * from t; create table t1 partition of t for values in (1); insert into t values (1)").await;
        cluster.run_sql("create table t3 (like t including defaults); insert into t3 values (3)").await;
        env.deploy_pipelines(&format_archive_pipeline(mode, "").replace("table: t", &format!("table: {table}")));
        assert_eq!(env.deliver_next_ids().await, [1]);
        cluster.run_sql("create table t2 partition of t for values in (2); insert into t values (2)").await;
        assert_eq!(env.deliver_next_ids().await, [2]);

        cluster.run_sql("alter table t attach partition t3 for values in (3)").await;
        assert_error(&env.expect_poll_fault().await, ErrorKind::SourceChanged, &["public.t3"]);
        env.resync_pipeline().await;
        assert_eq!(env.deliver_next_ids().await, [1, 2, 3]);
    }
}

#[tokio::test]
async fn a_rewriting_alter_and_another_table_are_noticed_but_truncate_and_load_is_not() {
    let cluster = Cluster::start();
    let env = create_source(&cluster, PLAIN, "", "").await;
    cluster.run_sql("insert into t values (1)").await;
    assert_eq!(env.deliver_next_ids().await, [1]);
    cluster.run_sql("truncate t; insert into t values (2)").await;
    assert_eq!(env.deliver_next_ids().await, [2]);

    cluster.run_sql("alter table t add stamp float default random()").await;
    assert_error(&env.expect_poll_fault().await, ErrorKind::SourceChanged, &["rewrote"]);
    env.accept_change().await;
    assert_eq!(env.deliver_next_ids().await, [2]);

    cluster.run_sql("create table other (like t)").await;
    env.deploy_pipelines(&format_archive_pipeline("", "").replace("table: t", "table: other"));
    assert_error(&env.expect_poll_fault().await, ErrorKind::SourceChanged, &["public.t", "public.other"]);
}

#[tokio::test]
async fn an_added_column_is_reported_and_a_dropped_or_retyped_one_holds() {
    let cluster = Cluster::start();
    let env = create_source(&cluster, PLAIN, COLUMN, "").await;
    cluster.run_sql("insert into t values (1)").await;
    assert_eq!(env.deliver_next_ids().await, [1]);

    cluster.run_sql("alter table t add c int default 7").await;
    for _ in 0..2 {
        assert_eq!(env.poll_once().await.unwrap(), PollOutcome::Idle);
        env.run_timer().await.unwrap();
    }
    let messages = env.tenant.list_messages().await;
    assert_eq!(messages.len(), 1);
    assert_contains(&messages[0], &["`c`", "Earlier batches lack it", "resync"]);

    cluster.run_sql("alter table t alter note type text; insert into t values (2, 'x')").await;
    assert_error(
        &env.expect_poll_fault().await,
        ErrorKind::SchemaChanged,
        &["`note` was integer and is now text", "lakegate accept p"],
    );
    env.accept_change().await;
    assert_eq!(
        serde_json::json!(env.read_archived_rows(&env.poll_and_run().await.unwrap()).await),
        serde_json::json!([{"id": 2, "note": "x", "c": 7}])
    );

    // Between the poll and the read.
    cluster.run_sql("insert into t values (3)").await;
    env.poll_once().await.unwrap();
    cluster.run_sql("alter table t drop c").await;
    env.run_all().await;
    let held = env.load_run(&env.load_state().await.claim.unwrap().id).await;
    assert_error(get_failure(&held), ErrorKind::SchemaChanged, &["`c` was dropped"]);
    assert_eq!(held.get_next_action(), Some(NextAction::Held));
    env.accept_change().await;
    assert_eq!(env.read_archived_rows(&env.load_run(&held.id).await).await.len(), 1);
}

#[tokio::test]
async fn accepting_new_columns_does_not_accept_an_attached_partition_too() {
    let cluster = Cluster::start();
    let env = create_source(&cluster, "(id int, note int) partition by list (id)", "", "").await;
    cluster.run_sql("create table old as select 3 id").await;
    assert_eq!(env.poll_once().await.unwrap(), PollOutcome::Idle);
    cluster.run_sql("alter table t drop note; alter table t attach partition old for values in (3)").await;
    assert_eq!(env.expect_poll_fault().await.kind, ErrorKind::SchemaChanged);
    env.accept_change().await;
    assert_error(&env.expect_poll_fault().await, ErrorKind::SourceChanged, &["public.old"]);
}

#[tokio::test]
async fn what_would_hide_rows_is_rejected() {
    let cluster = Cluster::start();
    cluster.run_sql("create role reader login").await;
    for (mode, sabotage, parts) in [
        ("", "alter table t enable row level security", ["row-level security", "BYPASSRLS"]),
        (COLUMN, "alter table t alter lakegate_xid drop not null", ["allows NULL", "NOT NULL"]),
        (COLUMN, "alter table t enable trigger stamp_lakegate_xid", ["no ENABLE ALWAYS trigger", "CREATE TRIGGER"]),
        (COLUMN, "alter table t drop lakegate_xid; alter table t add lakegate_xid bigint", ["not xid8", "commit late"]),
        ("", "drop table t; create view t as select 1 id; grant select on t to reader", ["is a view", "track"]),
    ] {
        let env = create_source(&cluster, PLAIN, mode, "").await;
        cluster.run_sql(&format!("grant select on t to reader; insert into t values (1); {sabotage}")).await;
        env.put_secret("db", &cluster.url_as("reader")).await;
        assert_contains(env.expect_poll_fault().await, &parts);
        assert_eq!(env.load_state().await.checkpoint, None);
    }
}
