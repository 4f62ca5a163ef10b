//! The replication slot: it loses nothing, retains little, and is never trusted after the server's history changes.

use lakegate_poll::PollOutcome;
use lakegate_tests::{Cluster, Mirror, format_mirror_pipeline};

use crate::{capture_stream::TABLE, *};

async fn get_slot_name(mirror: &Mirror) -> String {
    mirror.load_capture().await.slot.unwrap()
}

async fn assert_stopped_until_resync(mirror: &Mirror, message: &str) {
    for _ in 0..2 {
        assert_error(&mirror.env.expect_poll_fault().await, ErrorKind::SourceChanged, &[message, "resync"]);
    }
    mirror.env.resync_pipeline().await;
    mirror.apply_and_compare(&[]).await;
    assert_eq!(mirror.run_sql("select slot_name from pg_replication_slots").await, [get_slot_name(mirror).await]);
}

/// Writes about 40 MB of WAL to a table that is not published.
async fn write_other_table(cluster: &Cluster) {
    cluster
        .run_sql("create table other as select repeat('x', 1000) from generate_series(1, 40000); drop table other")
        .await;
    cluster.run_sql("checkpoint").await;
}

#[tokio::test]
async fn an_idle_poll_writes_nothing_and_writes_to_other_tables_retain_no_wal() {
    let mirror = Mirror::start_delivered(17, TABLE, "").await;
    write_other_table(&mirror.cluster).await;
    for _ in 0..3 {
        assert_eq!(mirror.env.poll_once().await.unwrap(), PollOutcome::Idle);
    }
    let retained = mirror.run_sql("select pg_current_wal_lsn() - restart_lsn from pg_replication_slots").await;
    assert!(retained[0].parse::<u64>().unwrap() < 1 << 20, "{retained:?}");

    // The background writer logs a record at most every 15 seconds, so one of these finds no new WAL.
    let mut request_counts = Vec::new();
    for _ in 0..4 {
        mirror.env.lock_fake_aws().requests.clear();
        mirror.env.poll_once().await.unwrap();
        request_counts.push(mirror.env.lock_fake_aws().requests.len());
    }
    assert_eq!(request_counts.iter().min(), Some(&1));
}

#[tokio::test]
async fn a_commit_that_is_not_yet_flushed_is_left_for_the_next_window() {
    let mirror = Mirror::start_delivered(17, TABLE, "").await;
    mirror.run_sql("alter system set wal_writer_delay = '1s'").await;
    mirror.run_sql("select pg_reload_conf()").await;
    for id in 2..8 {
        mirror.run_sql(&format!("set synchronous_commit = off; insert into t values ({id})")).await;
        mirror.env.poll_once().await.unwrap();
    }
    mirror.apply_and_compare(&["checkpoint"]).await;
}

#[tokio::test]
async fn a_commit_that_is_flushed_but_not_visible_ends_the_window() {
    let mirror = Mirror::start_delivered(17, TABLE, "").await;
    let set_standby_names = async |names| {
        mirror.run_sql(&format!("alter system set synchronous_standby_names = '{names}'")).await;
        mirror.cluster.run_tool("pg_ctl", &["reload"]);
    };
    mirror.cluster.append_config("postgresql.conf", "synchronous_standby_names = 'missing'");
    mirror.cluster.stop_server();
    mirror.cluster.start_server();
    let observe = async {
        while mirror.run_sql("select 1 from pg_stat_activity where wait_event = 'SyncRep'").await.is_empty() {
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
        assert_eq!(mirror.env.poll_once().await.unwrap(), PollOutcome::Idle);
        set_standby_names("").await;
    };
    tokio::join!(mirror.run_sql("alter table t add note text; insert into t values (2, 2, 'kept')"), observe);
    mirror.apply_and_compare(&[]).await;
}

#[tokio::test]
async fn polls_at_the_same_time_capture_each_change_once_and_send_no_alert() {
    let mirror = Mirror::start(17, TABLE, &format_mirror_pipeline(", start: now", "")).await;
    for id in 2..8 {
        let outcomes = futures::future::join_all((0..3).map(|_| mirror.env.poll_once())).await;
        assert!(outcomes.iter().all(|outcome| !matches!(outcome, Ok(PollOutcome::Fault(_)) | Err(_))), "{outcomes:?}");
        mirror.run_sql(&format!("insert into t values ({id})")).await;
    }
    mirror.deliver_all().await;
    assert_eq!((mirror.read_changes("t").await.len(), mirror.read_alerts().await), (6, String::new()));
    assert_eq!(mirror.run_sql("select count(*) from pg_replication_slots").await, ["1"]);
}

#[tokio::test]
async fn a_slot_that_moves_back_in_a_crash_repeats_nothing() {
    let mirror = Mirror::start_delivered(17, TABLE, "").await;
    let name = get_slot_name(&mirror).await;
    mirror.run_sql(&format!("select pg_copy_logical_replication_slot('{name}', 'earlier')")).await;
    mirror.apply_and_compare(&["insert into t values (2)", "insert into t values (3)"]).await;
    mirror
        .run_sql(&format!(
            "select pg_drop_replication_slot('{name}'); select pg_copy_logical_replication_slot('earlier', '{name}')"
        ))
        .await;
    mirror.cluster.run_tool("pg_ctl", &["stop", "--wait", "--mode=immediate"]);
    mirror.cluster.start_server();
    mirror.apply_and_compare(&["insert into t values (4)"]).await;
    assert_eq!(mirror.describe_last_batch("t", "id").await, "insert 4");
}

#[tokio::test]
async fn a_restore_of_the_disk_is_noticed_also_once_the_wal_has_caught_up() {
    for catches_up in [false, true] {
        let mirror = Mirror::start_delivered(17, TABLE, "").await;
        let snapshot = mirror.cluster.take_snapshot();
        mirror.apply_and_compare(&["insert into t select generate_series(2, 1000)"]).await;
        mirror.cluster.restore_snapshot(&snapshot);
        if catches_up {
            mirror.run_sql("insert into t values (-1)").await;
            write_other_table(&mirror.cluster).await;
        }
        assert_stopped_until_resync(&mirror, "restore").await;
    }
}

#[tokio::test]
async fn a_slot_that_is_lost_dropped_or_created_again_stops_the_pipeline() {
    let mirror = Mirror::start_delivered(17, TABLE, "").await;
    mirror.run_sql("select pg_drop_replication_slot(slot_name) from pg_replication_slots; update t set v = 2").await;
    assert_stopped_until_resync(&mirror, "is gone").await;

    let name = get_slot_name(&mirror).await;
    mirror.run_sql(&format!("select pg_drop_replication_slot('{name}'); update t set v = 3")).await;
    mirror.run_sql(&format!("select pg_create_logical_replication_slot('{name}', 'pgoutput')")).await;
    assert_stopped_until_resync(&mirror, "past the checkpoint").await;

    mirror.run_sql("alter system set max_slot_wal_keep_size = '1MB'").await;
    mirror.run_sql("select pg_reload_conf(); update t set v = 4").await;
    write_other_table(&mirror.cluster).await;
    assert_stopped_until_resync(&mirror, "max_slot_wal_keep_size").await;
}

#[tokio::test]
async fn no_slot_is_created_before_the_publication_and_a_dropped_one_stops_the_pipeline() {
    for version in [15, 18] {
        let mirror =
            Mirror::start(version, "create table t (id int primary key)", &format_mirror_pipeline("", "")).await;
        assert_error(&mirror.env.expect_poll_fault().await, ErrorKind::NotFound, &["`lake`", "doctor"]);
        assert_eq!(mirror.run_sql("select count(*) from pg_replication_slots").await, ["0"]);
        mirror.apply_and_compare(&["create publication lake for table t"]).await;

        mirror.run_sql("drop publication lake").await;
        mirror.run_sql("insert into t values (1)").await;
        mirror.env.expect_poll_fault().await;
        mirror.run_sql("create publication lake for table t").await;
        assert_stopped_until_resync(&mirror, "does not exist").await;

        // The same between two polls: 15 fails to decode, and 18 skips the change.
        for sql in ["drop publication lake", "insert into t values (2)", "create publication lake for table t"] {
            mirror.run_sql(sql).await;
        }
        if version == 15 {
            assert_stopped_until_resync(&mirror, "does not exist").await;
        }
        mirror.apply_and_compare(&[]).await;
    }
}

#[tokio::test]
async fn an_open_writer_that_blocks_the_creation_of_the_slot_is_named() {
    let mirror = Mirror::start(17, TABLE, &format_mirror_pipeline("", "")).await;
    let writer = mirror.cluster.connect().await;
    writer.run_sql("set application_name = 'slow job'; begin; insert into t values (2)").await;
    assert_error(&mirror.env.expect_poll_fault().await, ErrorKind::Unavailable, &["replication slot", "slow job"]);
    writer.run_sql("commit").await;
    mirror.apply_and_compare(&[]).await;
}

#[tokio::test]
async fn a_transaction_past_temp_file_limit_is_named_and_loses_nothing() {
    let mirror = Mirror::start_delivered(17, TABLE, "").await;
    mirror.run_sql("alter role postgres set temp_file_limit = '64kB'; alter role postgres set work_mem = '64kB'").await;
    mirror.run_sql("insert into t select generate_series(2, 5000)").await;
    assert_error(&mirror.env.expect_poll_fault().await, ErrorKind::InvalidInput, &["temp_file_limit", "resync"]);
    mirror.env.resync_pipeline().await;
    mirror.deliver_all().await;
    mirror.assert_equal().await;
}

#[tokio::test]
async fn a_publication_past_the_limit_of_tables_is_named_and_loses_nothing() {
    let mirror = Mirror::start_delivered(17, TABLE, "").await;
    let create_tables =
        "do $$ begin for i in 1..2000 loop execute format('create table many.t%s ()', i); end loop; end $$";
    mirror.run_sql(&format!("create schema many; {create_tables}; alter publication lake add tables in schema many; insert into t values (2)")).await;
    assert_error(&mirror.env.expect_poll_fault().await, ErrorKind::InvalidInput, &["2001 tables", "limit is 2000"]);
    mirror.apply_and_compare(&["alter publication lake drop tables in schema many"]).await;
    assert_eq!(mirror.describe_last_batch("t", "id").await, "insert 2");
}

#[tokio::test]
async fn a_disabled_pipeline_goes_on_capturing_but_creates_no_slot() {
    let enabled = format_mirror_pipeline("", "");
    let disabled = format!("{enabled}    enabled: false\n");
    let mirror = Mirror::start(17, TABLE, &disabled).await;
    assert_eq!(
        (mirror.env.poll_once().await.unwrap(), mirror.env.load_state().await.capture),
        (PollOutcome::Idle, None)
    );
    mirror.deploy_pipelines(&enabled);
    mirror.deliver_all().await;
    mirror.deploy_pipelines(&disabled);
    mirror.run_sql("insert into t values (2)").await;
    assert_eq!(mirror.env.poll_once().await.unwrap(), PollOutcome::Waiting);
    assert_eq!(mirror.load_capture().await.count_pending_changes(), 1);
}

#[tokio::test]
async fn a_role_with_only_replication_and_select_works_through_pgbouncer() {
    let setup = format!(
        "{TABLE}; create role reader login replication; grant select on t to reader; alter role reader set default_transaction_read_only = on"
    );
    let mirror = Mirror::start(17, &setup, &format_mirror_pipeline("", "")).await;
    mirror.env.put_secret("db", &mirror.cluster.url_as("reader")).await;
    mirror.apply_and_compare(&[]).await;
    let pooler = mirror.cluster.start_pooler().await;
    mirror.env.put_secret("db", &pooler.url).await;
    mirror.apply_and_compare(&["insert into t values (2)", "alter table t add n int default 7"]).await;
    assert_eq!(
        pooler.connect().await.run_sql("select count(*) from pg_locks where locktype = 'advisory'").await,
        ["0"]
    );
}

#[tokio::test]
async fn a_standby_is_a_source_and_stays_one_when_it_is_promoted() {
    let setup = format!(
        "{TABLE}; create table whole as select 1 a; alter table whole replica identity full; alter publication lake add table whole"
    );
    let mut mirror = Mirror::start(16, &setup, &format_mirror_pipeline("", "")).await;
    mirror.cluster.append_config("postgresql.conf", "hot_standby_feedback = on");
    let standby = mirror.cluster.start_standby();
    mirror.env.put_secret("db", &standby.url()).await;
    let log_snapshots = async {
        loop {
            mirror.run_sql("select pg_log_standby_snapshot()").await;
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
    };
    tokio::select! { _ = mirror.deliver_all() => {}, () = log_snapshots => {} }
    mirror.run_sql("update t set v = 2; insert into whole values (2)").await;
    standby.catch_up_with(&mirror.cluster).await;
    mirror.apply_and_compare(&[]).await;

    standby.run_tool("pg_ctl", &["promote", "--wait"]);
    mirror.cluster = standby;
    mirror.apply_and_compare(&["update t set v = 3"]).await;
    assert_eq!(mirror.describe_last_batch("t", "v").await, "update 3");
}

#[tokio::test]
async fn a_failover_goes_on_with_a_synchronized_slot_only_if_no_captured_commit_was_lost() {
    for loses_commit in [false, true] {
        let mut mirror = Mirror::start_delivered(17, TABLE, "").await;
        mirror.run_sql("select pg_create_physical_replication_slot('standby', true)").await;
        let standby = mirror.cluster.start_standby();
        let settings = format!(
            "hot_standby_feedback = on\nprimary_slot_name = standby\nprimary_conninfo = '{}'",
            mirror.cluster.url()
        );
        standby.append_config("postgresql.auto.conf", &settings);
        standby.stop_server();
        standby.start_server();
        let syncer = standby.connect().await;
        for attempt in 0.. {
            assert!(attempt < 50, "the slot was not synchronized");
            mirror.apply_and_compare(&["update t set v = v + 1", "select pg_log_standby_snapshot()"]).await;
            standby.catch_up_with(&mirror.cluster).await;
            syncer.run_sql("select pg_sync_replication_slots()").await;
            if !standby.run_sql("select 1 from pg_replication_slots where synced and not temporary").await.is_empty() {
                break;
            }
        }
        standby.run_tool("pg_ctl", &["promote", "--wait"]);
        if loses_commit {
            mirror.apply_and_compare(&["insert into t values (2)"]).await;
        }
        // An idle poll may have moved the checkpoint past the standby's WAL.
        write_other_table(&standby).await;
        mirror.env.put_secret("db", &standby.url()).await;
        mirror.cluster = standby;
        if loses_commit {
            assert_stopped_until_resync(&mirror, "failover").await;
        }
        mirror.apply_and_compare(&["insert into t values (3)"]).await;
        assert_eq!(mirror.describe_last_batch("t", "id").await, "insert 3");
    }
}
