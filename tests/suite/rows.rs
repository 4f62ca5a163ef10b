//! Every row version arrives once, on real Postgres servers.

use lakegate_core::{ErrorKind, duration::DurationSeconds};
use lakegate_poll::PollOutcome;
use lakegate_state::run::Outcome;
use lakegate_tests::{Cluster, TestDeployment};

use crate::*;

const PLAIN: &str = "(id int primary key, note text)";

#[tokio::test]
async fn a_row_that_commits_late_arrives_once_on_every_version() {
    for version in 13..=18 {
        let cluster = Cluster::of_version(version);
        cluster.run_sql("create role reader login").await;
        for mode in MODES {
            let env = create_source(&cluster, PLAIN, mode, "").await;
            cluster.run_sql("grant select on t to reader; insert into t values (1)").await;
            env.put_secret("db", &cluster.url_as("reader")).await;
            assert_eq!(env.deliver_next_ids().await, [1]);

            let slow = cluster.connect().await;
            slow.run_sql("begin; savepoint a; insert into t values (2); release a; savepoint b; insert into t values (9); rollback to b").await;
            cluster.run_sql("insert into t values (3)").await;
            assert_eq!(env.poll_once().await.unwrap(), PollOutcome::Waiting, "Postgres {version}{mode}");
            slow.run_sql("commit").await;
            assert_eq!(env.deliver_next_ids().await, [2, 3], "Postgres {version}{mode}");
            assert_eq!(env.poll_once().await.unwrap(), PollOutcome::Idle);
        }
    }
}

#[tokio::test]
async fn ties_nulls_and_updates_each_arrive_once_and_idle_polls_do_nothing() {
    let cluster = Cluster::start();
    for mode in MODES {
        let env = create_source(&cluster, "(id int primary key, at timestamptz)", mode, "").await;
        for _ in 0..3 {
            assert_eq!(env.poll_once().await.unwrap(), PollOutcome::Idle);
        }
        for (sql, id) in [
            ("insert into t values (1, 'epoch')", 1),
            ("insert into t values (2, 'epoch')", 2),
            ("insert into t values (3, null)", 3),
            ("update t set at = now() where id = 1", 1),
        ] {
            cluster.run_sql(sql).await;
            assert_eq!(env.deliver_next_ids().await, [id]);
        }
        cluster.run_sql("vacuum (freeze, full) t").await;
        assert_eq!(env.poll_once().await.unwrap(), PollOutcome::Idle);

        env.lock_fake_aws().requests.clear();
        assert_eq!(env.poll_once().await.unwrap(), PollOutcome::Idle);
        let requests = env.lock_fake_aws().requests.clone();
        assert!(matches!(&requests[..], [only] if only.starts_with("GET")), "{requests:?}");
        assert_eq!(env.lock_fake_aws().executions.len(), 4);
        assert_eq!(env.list_keys("lake/").await.len(), 8);
        assert_eq!(env.tenant.list_messages().await, [""; 0]);
    }
}

#[tokio::test]
async fn a_standby_loses_no_late_row_and_a_lagging_one_is_not_read() {
    let primary = Cluster::start();
    let (standby, lagging) = (primary.start_standby(), primary.start_standby());
    for mode in MODES {
        let env = create_source(&primary, PLAIN, mode, "").await;
        env.put_secret("db", &standby.url()).await;
        let slow = primary.connect().await;
        primary.run_sql("insert into t values (1)").await;
        slow.run_sql("begin; insert into t values (2)").await;
        primary.run_sql("insert into t values (3)").await;
        standby.catch_up_with(&primary).await;
        assert_eq!(env.deliver_next_ids().await, [1]);

        lagging.catch_up_with(&primary).await;
        lagging.run_sql("select pg_wal_replay_pause()").await;
        while lagging.run_sql("select pg_get_wal_replay_pause_state()").await != ["paused"] {}
        slow.run_sql("commit").await;
        standby.catch_up_with(&primary).await;
        assert!(matches!(env.poll_once().await.unwrap(), PollOutcome::Started(_)));
        env.put_secret("db", &lagging.url()).await;
        let arn = env.list_running_executions().remove(0);
        assert_error(
            &env.invoke_step(&arn, "extract", None).await.unwrap_err(),
            ErrorKind::Unavailable,
            &["not caught up"],
        );

        lagging.run_sql("select pg_wal_replay_resume()").await;
        lagging.catch_up_with(&primary).await;
        env.run_all().await;
        assert_eq!(env.read_rows(env.list_keys("lake/").await).await.len(), 3);
    }
}

#[tokio::test]
async fn an_open_transaction_is_named_once_and_recovery_is_told() {
    let cluster = Cluster::start();
    let env = create_source(&cluster, PLAIN, "", "").await;
    let idler = cluster.connect().await;
    let pid = idler.run_sql("begin; create table elsewhere (); select pg_backend_pid()").await.remove(0);
    cluster.run_sql("insert into t values (1)").await;
    assert_eq!(env.poll_once().await.unwrap(), PollOutcome::Waiting);
    for _ in 0..3 {
        env.advance_clock(DurationSeconds::from_minutes(20));
        assert_error(&env.expect_poll_fault().await, ErrorKind::HorizonStuck, &[&format!("pid {pid}")]);
        env.run_timer().await.unwrap();
    }
    idler.run_sql("rollback").await;
    assert_eq!(env.deliver_next_ids().await, [1]);
    let messages = env.tenant.list_messages().await;
    assert_eq!(messages.len(), 2, "{messages:?}");
    assert_contains(&messages[1], &["recovered"]);
}

#[tokio::test]
async fn a_rewrite_during_the_read_does_not_look_like_an_empty_table() {
    let cluster = Cluster::start();
    let env = create_source(&cluster, PLAIN, COLUMN, "").await;
    cluster.run_sql("insert into t values (1), (2)").await;
    env.poll_once().await.unwrap();
    let rewriter = cluster.connect().await;
    rewriter.run_sql("begin; alter table t alter note type text using note || ''").await;
    let commit_once_awaited = async {
        while cluster.run_sql("select count(*) from pg_locks where not granted").await == ["0"] {}
        rewriter.run_sql("commit").await
    };
    tokio::join!(env.run_all(), commit_once_awaited);
    assert_eq!(env.read_rows(env.list_keys("lake/").await).await.len(), 2);
}

async fn load_in_slices(cluster: &Cluster, env: &TestDeployment, meanwhile: &str) -> Vec<lakegate_tests::Row> {
    cluster.run_sql("insert into t select id, repeat('x', 500) from generate_series(1, 6000) id").await;
    cluster.run_sql("delete from t where id <= 1000").await;
    env.poll_once().await.unwrap();
    let arn = env.list_running_executions().remove(0);
    assert!(env.invoke_step(&arn, "extract", None).await.unwrap().slices.len() >= 3);
    for slice in [0, 1] {
        env.invoke_step(&arn, "extract", Some(slice)).await.unwrap();
    }
    cluster.run_sql(meanwhile).await;
    env.run_all().await;
    env.poll_and_run().await;
    env.read_rows(env.list_keys("lake/").await).await
}

#[tokio::test]
async fn slices_miss_nothing_when_rows_change_or_move_between_them() {
    let cluster = Cluster::start();
    let ids = |rows: &[lakegate_tests::Row]| {
        let mut ids: Vec<i64> = rows.iter().map(|row| row["id"].as_i64().unwrap()).collect();
        ids.sort_unstable();
        ids
    };
    for (mode, table) in [("", "t"), (COLUMN, "t"), (COLUMN, "v, key: [id]")] {
        for meanwhile in ["vacuum full t", "update t set note = 'new' where id in (1001, 6000)"] {
            let env = create_source(&cluster, PLAIN, mode, "").await;
            cluster.run_sql("create view v as select * from t").await;
            env.deploy_pipelines(
                &format_archive_pipeline(&format!("{mode}, slice_mb: 1"), "")
                    .replace("table: t", &format!("table: {table}")),
            );
            let (updated, rest): (Vec<_>, Vec<_>) =
                load_in_slices(&cluster, &env, meanwhile).await.into_iter().partition(|row| row["note"] == "new");
            if meanwhile.starts_with("vacuum") {
                assert_eq!(ids(&rest), (1001..=6000).collect::<Vec<_>>(), "{table}{mode}");
            } else {
                assert_eq!(ids(&updated), [1001, 6000]);
                assert_eq!(ids(&rest), (1001..6000).collect::<Vec<_>>(), "{table}{mode}");
            }
        }
    }
}

#[tokio::test]
async fn moving_from_xmin_to_a_column_loses_and_repeats_nothing() {
    let cluster = Cluster::start();
    let env = create_source(&cluster, PLAIN, "", "").await;
    cluster.run_sql("insert into t values (1)").await;
    assert_eq!(env.deliver_next_ids().await, [1]);
    cluster.run_sql("insert into t values (2)").await;
    cluster.run_sql(&lakegate_postgres::render_tracking_ddl("t", "lakegate_xid")).await;

    // Row 3's column is below the next horizon and its xmin above it.
    let (saver, holder) = (cluster.connect().await, cluster.connect().await);
    saver.run_sql("begin; select pg_current_xact_id()").await;
    holder.run_sql("begin; select pg_current_xact_id()").await;
    saver.run_sql("savepoint a; insert into t values (3); commit").await;
    assert_eq!(env.deliver_next_ids().await, [2]);
    holder.run_sql("insert into t values (4); commit").await;

    env.deploy_pipelines(&format_archive_pipeline(COLUMN, ""));
    assert_eq!(env.deliver_next_ids().await, [3, 4]);
    cluster.run_sql("insert into t values (5)").await;
    assert_eq!(env.deliver_next_ids().await, [5]);

    env.deploy_pipelines(&format_archive_pipeline("", ""));
    assert_error(&env.expect_poll_fault().await, ErrorKind::SourceChanged, &["lakegate resync p"]);
}

#[tokio::test]
async fn columns_filters_start_and_min_rows_narrow_what_is_delivered() {
    let cluster = Cluster::start();
    let keys = ", start: now, exclude: [card], where: \"status <> 'draft'\", min_rows: 3, max_wait: 15m";
    let env = create_source(&cluster, "(id int, status text, card text)", keys, "").await;
    cluster.run_sql("create role narrow login; grant select (id, status, xmin, ctid, tableoid) on t to narrow").await;
    env.put_secret("db", &cluster.url_as("narrow")).await;
    cluster.run_sql("insert into t values (1, 'paid')").await;
    assert_eq!(env.poll_once().await.unwrap(), PollOutcome::Idle);

    cluster.run_sql("insert into t values (2, 'paid', '4111'), (3, 'draft', ''), (4, 'paid', '')").await;
    assert_eq!(env.poll_once().await.unwrap(), PollOutcome::Waiting);
    env.advance_clock(DurationSeconds::from_minutes(15));
    let rows = env.read_archived_rows(&env.poll_and_run().await.unwrap()).await;
    assert_eq!(serde_json::json!(rows), serde_json::json!([{"id": 2, "status": "paid"}, {"id": 4, "status": "paid"}]));
    cluster.run_sql("insert into t select id, 'paid' from generate_series(5, 7) id").await;
    assert_eq!(env.deliver_next_ids().await, [5, 6, 7]);

    env.deploy_pipelines(&format_archive_pipeline(", exclude: [crad]", ""));
    assert_error(&env.expect_poll_fault().await, ErrorKind::InvalidInput, &["`crad`", "card"]);
}

#[tokio::test]
async fn delete_rows_takes_the_exported_versions_and_no_others() {
    let cluster = Cluster::start();
    for mode in MODES {
        let keys = format!("{mode}, where: note <> 'keep'");
        let env = create_source(
            &cluster,
            "(id int, tag text, note text default '', primary key (id, tag))",
            &keys,
            ", delete_rows: {}",
        )
        .await;
        cluster
            .run_sql(
                r#"insert into t values (1, 'a"\{,'), (2, 'NULL'), (3, 'x'); insert into t values (4, 'x', 'keep')"#,
            )
            .await;
        env.poll_once().await.unwrap();
        env.invoke_step(&env.list_running_executions()[0], "extract", None).await.unwrap();
        cluster.run_sql("insert into t values (5, 'x'); update t set note = 'changed' where id = 3").await;
        env.run_all().await;
        assert_eq!(cluster.run_sql("select id from t order by id").await, ["3", "4", "5"]);
        assert_eq!(env.deliver_next_ids().await, [3, 5]);
        assert_eq!(cluster.run_sql("select id from t").await, ["4"]);
    }
}

#[tokio::test]
async fn delete_rows_rejects_whatever_could_touch_other_rows() {
    let cluster = Cluster::start();
    cluster.run_sql("create function noop() returns trigger language plpgsql as $$ begin return old; end $$").await;
    for (setup, reason) in [
        ("create table child (id int references t on delete cascade)", "cascades"),
        ("create trigger audit after delete on t execute function noop()", "fires on delete"),
        ("alter table t drop constraint t_pkey", "no key"),
    ] {
        let env = create_source(&cluster, PLAIN, "", ", delete_rows: {}").await;
        cluster.run_sql(&format!("{setup}; insert into t values (1)")).await;
        assert_contains(get_failure(&env.poll_and_run().await.unwrap()), &[reason]);
        assert_eq!(cluster.run_sql("select count(*) from t").await, ["1"]);
    }
    let env = create_source(&cluster, PLAIN, COLUMN, "").await;
    cluster.run_sql("create view v as select * from t; insert into t values (1)").await;
    env.deploy_pipelines(&format_archive_pipeline(COLUMN, ", delete_rows: {}").replace("table: t", "table: v"));
    assert_contains(get_failure(&env.poll_and_run().await.unwrap()), &["it is a view"]);

    let env = create_source(&cluster, PLAIN, "", ", delete_rows: {}").await;
    cluster.run_sql("insert into t values (1)").await;
    let standby = cluster.start_standby();
    env.put_secret("db", &standby.url()).await;
    assert_contains(get_failure(&env.poll_and_run().await.unwrap()), &["standby"]);
}

#[tokio::test]
async fn rows_that_change_before_they_are_read_make_no_empty_batch() {
    let cluster = Cluster::start();
    let env = create_source(&cluster, PLAIN, "", "").await;
    cluster.run_sql("insert into t values (1)").await;
    env.poll_once().await.unwrap();
    cluster.run_sql("update t set note = 'again'").await;
    env.run_all().await;
    assert_eq!(env.lock_fake_aws().events[0]["outcome"], Outcome::Skipped.to_string());
    assert_eq!((env.list_keys("lake/").await, env.tenant.list_messages().await), (vec![], vec![]));
    assert_eq!(env.deliver_next_ids().await, [1]);
}
