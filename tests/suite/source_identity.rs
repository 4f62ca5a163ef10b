//! Each part of a source's identity: a change stops the pipeline until `accept` or `resync`, unless it is safe.

use lakegate_core::ErrorKind;
use lakegate_poll::PollOutcome;
use lakegate_state::run::NextAction;
use lakegate_tests::{Cluster, TestDeployment};

use crate::*;

const PRICED: &str =
    "(id int primary key, price bigint default 12, code varchar(5), mood mood default 'fine', pair pair)";
const PARTITIONED: &str = "(id int) partition by range (id); create table t1 partition of t for values from (0) to (10); \
                           create table t2 partition of t for values from (10) to (20)";

/// A pipeline on `t` that has delivered the row with id 1.
async fn deliver_first_row(cluster: &Cluster, columns: &str, keys: &str) -> TestDeployment {
    cluster.run_sql("drop schema public cascade; create schema public; create type mood as enum ('fine', 'low'); create type pair as (a int, b int)").await;
    let env = create_source(cluster, columns, keys, "").await;
    cluster.run_sql("insert into t values (1)").await;
    assert_eq!(env.deliver_next_ids().await, [1]);
    env
}

/// Asserts that polls keep failing with `kind`, and that after `accept` only a new row arrives.
async fn assert_stops_until_accepted(cluster: &Cluster, env: &TestDeployment, kind: ErrorKind, part: &str) {
    for _ in 0..2 {
        assert_error(&env.expect_poll_fault().await, kind, &[part, "lakegate accept p"]);
    }
    env.accept_change().await;
    cluster.run_sql("insert into t (id) values (9)").await;
    assert_eq!(env.deliver_next_ids().await, [9], "{part}");
    assert_eq!(env.poll_once().await.unwrap(), PollOutcome::Idle);
}

#[tokio::test]
async fn ddl_that_changes_delivered_rows_stops_the_pipeline() {
    let cluster = Cluster::start();
    let (schema, changed) = (ErrorKind::SchemaChanged, ErrorKind::SourceChanged);
    let noop = "create or replace function stamp_lakegate_xid() returns trigger language plpgsql as $$ begin";
    for (keys, ddl, kind, part) in [
        (
            "",
            "alter table t drop price; alter table t add price bigint default 5",
            schema,
            "`price` was dropped and added again",
        ),
        ("", "alter table t rename price to old; alter table t add price bigint", schema, "`price`"),
        (COLUMN, "alter table t alter price type bigint using price * 100", changed, "an ALTER of `price` rewrote"),
        (COLUMN, "alter table t alter code type varchar(9) using upper(code)", changed, "an ALTER of `code` rewrote"),
        (COLUMN, "alter table t alter code type varchar(2)", schema, "`code` was character varying(5)"),
        (COLUMN, "alter type mood rename value 'fine' to 'good'", changed, "enum mood"),
        (
            "",
            "alter type mood rename value 'low' to 'x'; alter type mood rename value 'x' to 'low'",
            changed,
            "enum mood",
        ),
        (
            COLUMN,
            "alter table t disable trigger user; insert into t values (2); alter table t enable always trigger stamp_lakegate_xid",
            changed,
            "tracking trigger",
        ),
        (
            COLUMN,
            &format!("{noop} perform 1; new.lakegate_xid := pg_current_xact_id(); return new; end $$"),
            changed,
            "tracking trigger",
        ),
        (
            COLUMN,
            "alter table t drop lakegate_xid; alter table t add lakegate_xid xid8 not null default '0'",
            changed,
            "selects the rows",
        ),
        (
            ", columns: [id], where: price > 0",
            "alter table t drop price; alter table t add price bigint default 5",
            changed,
            "selects the rows",
        ),
        ("", "alter type pair drop attribute a", changed, "attribute of the type pair"),
        (
            ", exclude: [code]",
            "alter table t rename code to x; alter table t rename price to code; alter table t rename x to price",
            schema,
            "was named `code`",
        ),
        ("", "alter table t rename to old; create table t (like old including all)", changed, "created again"),
    ] {
        let env = deliver_first_row(&cluster, PRICED, keys).await;
        cluster.run_sql(ddl).await;
        assert_stops_until_accepted(&cluster, &env, kind, part).await;
    }
}

#[tokio::test]
async fn safe_ddl_neither_stops_nor_repeats_rows() {
    for version in [13, 18] {
        let cluster = Cluster::of_version(version);
        for keys in MODES {
            let env = deliver_first_row(&cluster, PRICED, keys).await;
            let replace_function =
                lakegate_postgres::render_tracking_ddl("t", "lakegate_xid").lines().nth(1).unwrap().to_owned();
            let migrations: [&[&str]; 9] = [
                &["alter table t alter code type varchar(50)", "vacuum full t"],
                &[
                    "alter table t alter code type text",
                    "alter table t alter price set default 1",
                    "cluster t using t_pkey",
                ],
                &["alter type mood add value 'great' before 'fine'", "alter type mood rename to feeling"],
                &["alter table t add extra int default 7", "alter table t alter extra set not null"],
                &["create index on t (price)", "analyze t", "reindex table t", "grant select (id) on t to public"],
                &["vacuum (full, freeze)"],
                &[&replace_function],
                &["comment on table t is 'x'", "alter table t set (fillfactor = 90)"],
                &["truncate t"],
            ];
            for (id, statements) in (2..).zip(migrations) {
                for statement in statements {
                    cluster.run_sql(statement).await;
                }
                cluster.run_sql(&format!("insert into t values ({id})")).await;
                assert_eq!(env.deliver_next_ids().await, [id], "{statements:?} on {version}{keys}");
            }
        }
    }
}

#[tokio::test]
async fn a_copy_behind_the_same_relation_is_told_from_a_truncate() {
    let cluster = Cluster::start();
    // What pg_repack does: fill a new file, then swap it in.
    let swap = "update pg_class a set relfilenode = b.relfilenode, reltoastrelid = b.reltoastrelid from pg_class b \
                where (a.relname, b.relname) in (('t', 'copy'), ('copy', 't'), ('t_pkey', 'copy_pkey'), ('copy_pkey', 't_pkey'))";
    for columns in ["(id int primary key)", "(id int primary key, note text)"] {
        let env = deliver_first_row(&cluster, columns, "").await;
        cluster.run_sql("truncate t; insert into t values (2)").await;
        cluster.run_sql("alter table t add extra int").await;
        assert_eq!(env.deliver_next_ids().await, [2], "{columns}");

        cluster.run_sql("create table copy (like t including all); insert into copy table t").await;
        cluster.run_sql(swap).await;
        assert_error(&env.expect_poll_fault().await, ErrorKind::SourceChanged, &["repack"]);
        cluster.run_sql(swap).await;
    }
}

#[tokio::test]
async fn an_edited_filter_view_or_function_stops_the_pipeline() {
    let cluster = Cluster::start();
    let env = deliver_first_row(&cluster, PRICED, ", where: id > 0").await;
    env.deploy_pipelines(&format_archive_pipeline(", where: ID>0 /* same */", ""));
    assert_eq!(env.poll_once().await.unwrap(), PollOutcome::Idle);
    env.deploy_pipelines(&format_archive_pipeline(", where: id > -5", ""));
    env.expect_poll_fault().await;
    env.deploy_pipelines(&format_archive_pipeline(", where: id > 0", ""));
    assert_stops_until_accepted(&cluster, &env, ErrorKind::SourceChanged, "`where` was edited").await;

    let function = "create or replace function is_kept(int) returns bool immutable language sql as 'select $1 > 0'";
    for (ddl, part) in [
        ("create or replace view inner_view as select * from t", "redefined"),
        (&function.replace('0', "-5"), "a function"),
    ] {
        let env = deliver_first_row(&cluster, PRICED, COLUMN).await;
        cluster
            .run_sql(&format!(
                "{function}; create function wrapper(int) returns bool immutable language sql as 'select is_kept($1)'; \
                create view inner_view as select * from t where wrapper(id); create view v as table inner_view"
            ))
            .await;
        env.deploy_pipelines(&format_archive_pipeline(COLUMN, "").replace("table: t", "table: v"));
        env.resync_pipeline().await;
        assert_eq!(env.deliver_next_ids().await, [1]);
        cluster.run_sql(ddl).await;
        assert_stops_until_accepted(&cluster, &env, ErrorKind::SourceChanged, part).await;
    }
}

#[tokio::test]
async fn a_partition_detached_between_poll_and_extract_holds_the_batch() {
    let cluster = Cluster::start();
    for keys in MODES {
        let env = deliver_first_row(&cluster, PARTITIONED, keys).await;
        cluster.run_sql("insert into t values (2), (12)").await;
        env.poll_once().await.unwrap();
        cluster.run_sql("alter table t detach partition t2").await;
        env.run_all().await;
        cluster.run_sql("alter table t attach partition t2 for values from (10) to (20)").await;
        let held = env.load_run(&env.load_state().await.claim.unwrap().id).await;
        assert_error(
            get_failure(&env.retry_run(&held, None).await),
            ErrorKind::SourceChanged,
            &["public.t2 was detached"],
        );

        env.accept_change().await;
        assert_eq!(env.read_archived_rows(&env.load_run(&held.id).await).await.len(), 2);
    }
}

#[tokio::test]
async fn removing_a_delivered_partition_flows_on_and_attaching_it_again_does_not() {
    let cluster = Cluster::start();
    let env = deliver_first_row(&cluster, PARTITIONED, "").await;
    cluster
        .run_sql("alter table t detach partition t1; alter table t attach partition t1 for values from (0) to (10)")
        .await;
    assert_stops_until_accepted(&cluster, &env, ErrorKind::SourceChanged, "detached and attached again").await;
    cluster.run_sql("alter table t detach partition t1; drop table t2").await;
    assert_eq!(env.poll_once().await.unwrap(), PollOutcome::Idle);
}

#[tokio::test]
async fn a_disabled_trigger_stays_an_error_after_it_is_enabled() {
    let cluster = Cluster::start();
    let env = deliver_first_row(&cluster, PRICED, COLUMN).await;
    cluster.run_sql("alter table t disable trigger user; insert into t values (2)").await;
    assert_contains(env.expect_poll_fault().await, &["tracking trigger", "ENABLE ALWAYS"]);
    env.accept_change().await;
    let error = env.expect_poll_fault().await;
    cluster.run_sql(error.message.split_once('\n').unwrap().1).await;
    assert_eq!(env.expect_poll_fault().await.kind, ErrorKind::SourceChanged);
    env.resync_pipeline().await;
    assert_eq!(env.deliver_next_ids().await, [1, 2]);
}

#[tokio::test]
async fn a_restore_stays_an_error_after_ids_pass_the_checkpoint() {
    let cluster = Cluster::start();
    for is_held in [false, true] {
        let env = deliver_first_row(&cluster, PRICED, "").await;
        let snapshot = cluster.take_snapshot();
        cluster.consume_transaction_ids(50).await;
        cluster.run_sql("insert into t values (2)").await;
        if is_held {
            env.deploy_pipelines(&format_archive_pipeline("", ", execute: { connection: db, sql: table missing }"));
        }
        let run = env.poll_and_run().await.unwrap();
        assert_eq!(run.get_next_action() == Some(NextAction::Held), is_held);

        cluster.restore_snapshot(&snapshot);
        cluster.run_sql("insert into t values (3)").await;
        assert_error(&env.expect_poll_fault().await, ErrorKind::SourceChanged, &["ids went back"]);
        cluster.run_sql("insert into t values (4)").await;
        cluster.consume_transaction_ids(100).await;
        if is_held {
            env.deploy_pipelines(&format_archive_pipeline("", ""));
            assert_succeeded(&env.retry_run(&run, None).await);
        }
        assert_error(&env.expect_poll_fault().await, ErrorKind::SourceChanged, &["ids went back"]);
        env.accept_change().await;
        assert_eq!(env.deliver_next_ids().await, [4], "only the row from before the alert is waived");
    }
}

#[tokio::test]
async fn another_neon_timeline_stops_the_pipeline() {
    let cluster = Cluster::start();
    cluster.run_sql("alter database postgres set neon.timeline_id = 'a'").await;
    let env = deliver_first_row(&cluster, PRICED, "").await;
    cluster.run_sql("alter database postgres set neon.timeline_id = 'b'").await;
    assert_stops_until_accepted(&cluster, &env, ErrorKind::SourceChanged, "Neon timeline").await;
}

#[tokio::test]
async fn accept_waives_only_the_change_that_was_reported_and_each_one_alerts() {
    let cluster = Cluster::start();
    let env = deliver_first_row(&cluster, PRICED, ", where: id > 0").await;
    cluster.run_sql("alter type mood rename value 'low' to 'sad'").await;
    env.expect_poll_fault().await;
    env.deploy_pipelines(&format_archive_pipeline("", ""));
    env.expect_poll_fault().await;
    env.accept_change().await;
    assert_stops_until_accepted(&cluster, &env, ErrorKind::SourceChanged, "`where` was edited").await;
    let messages = env.tenant.list_messages().await;
    assert!(
        matches!(&messages[..], [first, second, _] if first.contains("enum") && second.contains("`where`")),
        "{messages:?}"
    );
}

#[tokio::test]
async fn delete_rows_deletes_nothing_after_a_change_of_the_source() {
    let cluster = Cluster::start();
    let env = create_source(&cluster, "(id int primary key, note int)", COLUMN, ", delete_rows: {}").await;
    cluster.run_sql("insert into t values (1, 1)").await;
    env.poll_once().await.unwrap();
    env.invoke_step(&env.list_running_executions()[0], "extract", None).await.unwrap();
    cluster.run_sql("alter table t disable trigger user; update t set note = 2; alter table t enable always trigger stamp_lakegate_xid").await;
    env.run_all().await;
    let held = env.load_run(&env.load_state().await.claim.unwrap().id).await;
    assert_eq!(get_failure(&held).kind, ErrorKind::SourceChanged);
    env.accept_change().await;
    assert_succeeded(&env.load_run(&held.id).await);
    assert_eq!(cluster.run_sql("select note from t").await, ["2"]);
}

#[tokio::test]
async fn a_later_trigger_that_replaces_the_row_stops_the_pipeline() {
    let cluster = Cluster::start();
    let env = deliver_first_row(&cluster, PRICED, COLUMN).await;
    let function = "create function only_price() returns trigger language plpgsql as 'begin old.price := new.price; return old; end'";
    cluster
        .run_sql(&format!("{function}; create trigger a before update on t for each row execute function only_price()"))
        .await;
    assert_eq!(env.poll_once().await.unwrap(), PollOutcome::Idle);
    cluster.run_sql("alter trigger a on t rename to z").await;
    assert_error(&env.expect_poll_fault().await, ErrorKind::SourceChanged, &["later trigger"]);
}

#[tokio::test]
async fn delete_rows_keeps_rows_that_gained_a_value_after_the_read() {
    let cluster = Cluster::start();
    let env = create_source(&cluster, "(id int primary key)", "", ", delete_rows: {}").await;
    cluster.run_sql("insert into t values (1)").await;
    env.poll_once().await.unwrap();
    env.invoke_step(&env.list_running_executions()[0], "extract", None).await.unwrap();
    cluster.run_sql("alter table t add extra text default 'unread'").await;
    env.run_all().await;
    assert_eq!(cluster.run_sql("select extra from t").await, ["unread"]);
    assert_contains(&env.tenant.list_messages().await[0], &["`extra`", "resync"]);
}
