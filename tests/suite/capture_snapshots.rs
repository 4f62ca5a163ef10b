//! Snapshots of a `changes` trigger, and the DDL that needs one.

use lakegate_poll::PollOutcome;
use lakegate_runtime::recovery;
use lakegate_state::run::NextAction;
use lakegate_tests::{Mirror, format_mirror_pipeline};

use crate::{
    capture_stream::{LONG_TEXT, TABLE},
    *,
};

const PARTITIONS: &str =
    "create table t (id int, region int, v text, primary key (id, region)) partition by list (region);
    create table t1 partition of t for values in (1);
    create table t2 (v text, region int not null, id int not null); alter table t attach partition t2 for values in (2);
    insert into t values (1, 1, 'a'), (2, 2, 'b')";

async fn count_truncates(mirror: &Mirror, table: &str) -> usize {
    mirror.read_changes(table).await.iter().filter(|row| row["_lakegate_operation"] == "truncate").count()
}

/// Claims a batch, plans its slices, and returns its execution.
async fn plan_slices(mirror: &Mirror) -> (String, usize) {
    assert!(matches!(mirror.env.poll_once().await.unwrap(), PollOutcome::Started(_)));
    let arn = mirror.env.list_running_executions().remove(0);
    let slice_count = mirror.env.invoke_step(&arn, "extract", None).await.unwrap().slices.len();
    assert!(slice_count > 2, "{slice_count} slices");
    (arn, slice_count)
}

const LARGE_TABLE: &str = "create table t (id int primary key, v int, pad char(900) default 'x', body text);
    alter table t alter pad set storage plain; insert into t select i, 0 from generate_series(1, 3000) i";

#[tokio::test]
async fn a_snapshot_in_slices_has_no_gap_under_writers() {
    let setup = format!(
        "{LARGE_TABLE}; update t set body = {LONG_TEXT} where id = 2000; delete from t where id <= 50;
         create table whole (a int); alter table whole replica identity full; create publication lake for table t, whole"
    );
    let mirror = Mirror::start(17, &setup, &format_mirror_pipeline(", slice_mb: 1", "")).await;
    mirror.run_sql("vacuum t").await;
    let (arn, slice_count) = plan_slices(&mirror).await;
    for index in 0..slice_count {
        mirror.run_sql(&format!("insert into whole values ({index}), (0)")).await;
        mirror.env.invoke_step(&arn, "extract", Some(index)).await.unwrap();
        // Rows move both into slices that were read and into those that were not.
        mirror
            .run_sql(&format!(
                "update t set v = v + 1 where id in (2000, {}); delete from t where id = {}",
                60 + index,
                2990 - index
            ))
            .await;
        mirror.run_sql("delete from whole where ctid = (select min(ctid) from whole)").await;
    }
    mirror.env.run_all().await;
    mirror.assert_equal().await;
    assert_eq!(mirror.env.poll_once().await.unwrap(), PollOutcome::Idle);
}

#[tokio::test]
async fn a_table_that_is_rewritten_between_slices_is_read_again_and_does_not_hold_the_others() {
    for ddl in ["vacuum full t", "alter table t alter v type int using v + 100", "alter table t alter v type bigint"] {
        let setup = format!(
            "{LARGE_TABLE}; delete from t where id % 3 = 0; create table u as select 1 a; create publication lake for table t, u"
        );
        let mirror = Mirror::start(17, &setup, &format_mirror_pipeline(", slice_mb: 1", "")).await;
        let (arn, _) = plan_slices(&mirror).await;
        mirror.env.invoke_step(&arn, "extract", Some(0)).await.unwrap();
        mirror.run_sql(ddl).await;
        mirror.env.run_all().await;
        assert_eq!((count_truncates(&mirror, "t").await, count_truncates(&mirror, "u").await), (0, 1), "{ddl}");
        mirror.apply_and_compare(&[]).await;
    }
}

#[tokio::test]
async fn finished_slices_survive_a_retry_but_not_a_restart_of_the_server() {
    for (restarts, expected_read_count) in [(false, 1), (true, 0)] {
        let setup = format!("{LARGE_TABLE}; create publication lake for table t");
        let mirror = Mirror::start(17, &setup, &format_mirror_pipeline(", slice_mb: 1", "")).await;
        let (arn, slice_count) = plan_slices(&mirror).await;
        mirror.env.invoke_step(&arn, "extract", Some(0)).await.unwrap();
        mirror.env.abort_execution(&arn).await;
        if restarts {
            mirror.cluster.stop_server();
            mirror.cluster.start_server();
        }
        mirror.env.try_retry(&mirror.env.load_state().await.claim.unwrap().id, None).await.unwrap();
        let arn = mirror.env.list_running_executions().remove(0);
        assert_eq!(
            mirror.env.invoke_step(&arn, "extract", None).await.unwrap().slices.len(),
            slice_count - expected_read_count
        );
        mirror.apply_and_compare(&[]).await;
    }
}

#[tokio::test]
async fn a_table_that_joins_waits_for_the_writers_that_the_stream_lacks() {
    let mirror =
        Mirror::start_delivered(17, &format!("{TABLE}; create table u (id int primary key)"), ", start: now").await;
    let writer = mirror.cluster.connect().await;
    writer.run_sql("set application_name = 'slow job'; begin; insert into u values (1)").await;
    mirror.run_sql("alter publication lake add table u").await;
    mirror.env.poll_once().await.unwrap();
    let arn = mirror.env.list_running_executions().remove(0);
    assert_error(
        &mirror.env.invoke_step(&arn, "extract", None).await.unwrap_err(),
        ErrorKind::Unavailable,
        &["slow job"],
    );
    writer.run_sql("commit").await;
    mirror.deliver_all().await;
    assert_eq!(mirror.describe_last_batch("u", "id").await, "truncate null, snapshot 1");
}

#[tokio::test]
async fn ddl_that_keeps_the_values_needs_no_snapshot() {
    let setup = "create type mood as enum ('ok'); create table t (id int primary key, v varchar(5), m mood); insert into t values (1, 'a', 'ok'); create publication lake for table t";
    let mirror = Mirror::start_delivered(17, setup, "").await;
    for sql in [
        "insert into t values (2); alter table t add note text; insert into t values (3, 'b', 'ok', 'new')",
        "alter table t alter v type varchar(10); alter table t alter v set default 'x'; insert into t (id) values (4)",
        "alter type mood add value 'sad' before 'ok'",
        "create index on t (v)",
        "vacuum full t",
        "alter table t replica identity full; update t set m = 'sad'",
    ] {
        mirror.apply_and_compare(&[sql]).await;
    }
    assert_eq!((count_truncates(&mirror, "t").await, mirror.read_alerts().await), (1, String::new()));
}

#[tokio::test]
async fn ddl_that_changes_values_without_rows_in_the_stream_takes_a_snapshot() {
    let setup = "create type mood as enum ('ok'); create type pair as (a int);
        create table t (id int primary key, price int not null, m mood, p pair, twice int generated always as (id * 2) stored);
        insert into t values (1, 10, 'ok', row(1)), (2, 20, null, null); create publication lake for table t";
    let mirror = Mirror::start_delivered(17, setup, "").await;
    assert_contains(mirror.read_alerts().await, &["generated columns of public.t", "twice"]);
    let cases: [&[&str]; 10] = [
        &["alter table t alter twice drop expression"],
        &["alter table t add n int default 7"],
        &["alter table t add r float8 default random()"],
        &["update t set price = 12 where id = 1", "alter table t alter price type int using price * 100"],
        &["alter table t alter n type bigint"],
        &["alter type mood rename value 'ok' to 'fine'"],
        &["alter type pair add attribute b int"],
        &["alter table t drop constraint t_pkey, add primary key (price)", "delete from t where id = 2"],
        &["alter publication lake drop table t", "update t set n = 8", "alter publication lake add table t"],
        &["alter table t rename n to x; update t set x = 9; alter table t rename x to n"],
    ];
    for (index, statements) in cases.iter().enumerate() {
        mirror.apply_and_compare(statements).await;
        assert_eq!(count_truncates(&mirror, "t").await, index + 2, "{statements:?}");
    }
    assert_contains(mirror.read_alerts().await, &["public.t gets a new snapshot", "`n` has values in existing rows"]);
}

#[tokio::test]
async fn stored_generated_columns_are_delivered_where_they_are_published() {
    let setup =
        "create table t (id int primary key, twice int generated always as (id * 2) stored); insert into t values (1);
        create publication lake for table t with (publish_generated_columns = stored)";
    Mirror::start_delivered(18, setup, "").await.apply_and_compare(&["insert into t values (2)"]).await;
}

#[tokio::test]
async fn a_drop_a_rename_or_another_type_holds_delivery_until_accept() {
    let setup = "create table t (id int primary key, a int, b int, c int); insert into t values (1, 1, 1, 1); create publication lake for table t";
    let mirror = Mirror::start_delivered(17, setup, "").await;
    for (ddl, table, message, snapshot_count) in [
        ("alter table t drop a", "t", "`a` of public.t was dropped", 1),
        ("alter table t rename b to d", "t", "`b` of public.t was renamed to `d`", 2),
        ("alter table t alter c type text", "t", "from integer to text", 3),
        ("alter table t drop d, add d int", "t", "`d` of public.t was dropped", 4),
        ("alter table t rename to u", "u", "public.t was renamed to public.u", 1),
    ] {
        mirror
            .run_sql(&format!(
                "insert into t (id) select max(id) + 1 from t; {ddl}; update {table} set c = null where id = 1"
            ))
            .await;
        for _ in 0..2 {
            assert_error(&mirror.env.expect_poll_fault().await, ErrorKind::SchemaChanged, &[message, "accept"]);
        }
        mirror.env.accept_change().await;
        mirror.apply_and_compare(&[]).await;
        assert_eq!(count_truncates(&mirror, table).await, snapshot_count, "{ddl}");
    }
    assert!(!mirror.read_changes("u").await[1].contains_key("a"));
}

#[tokio::test]
async fn partitions_are_one_table_with_and_without_publish_via_partition_root() {
    for (version, via_root) in [(13, true), (13, false), (18, true), (18, false)] {
        let setup =
            format!("{PARTITIONS}; create publication lake for table t with (publish_via_partition_root = {via_root})");
        let mirror = Mirror::start_delivered(version, &setup, "").await;
        mirror.apply_and_compare(&["update t set region = 2 where id = 1", "update t set v = 'c' where id = 2"]).await;
        assert_eq!(mirror.describe_last_batch("t", "region").await, "delete 1, insert 2, update 2");

        mirror.run_sql("create table t3 partition of t for values in (3)").await;
        assert_eq!(mirror.env.poll_once().await.unwrap(), PollOutcome::Idle);
        mirror.apply_and_compare(&["create table t4 (like t); insert into t4 values (4, 4, 'd'); alter table t attach partition t4 for values in (4)"]).await;
        assert_eq!(mirror.describe_last_batch("t", "id").await, "snapshot 4");

        mirror.apply_and_compare(&["insert into t values (3, 3, 'e')", "truncate t3"]).await;
        mirror.apply_and_compare(&["alter table t detach partition t4"]).await;
        mirror.apply_and_compare(&["insert into t values (5, 2, 'f')", "drop table t2"]).await;
        assert_contains(mirror.describe_last_batch("t", "id").await, &["insert 5, truncate null"]);
        mirror
            .apply_and_compare(&[
                "create table t6 partition of t for values in (6)",
                "insert into t values (6, 6), (7, 1)",
                "drop table t6",
            ])
            .await;
        mirror.apply_and_compare(&["truncate t", "insert into t values (8, 1)"]).await;
    }
}

#[tokio::test]
async fn the_changes_of_a_table_before_it_became_a_partition_do_not_reach_the_root() {
    let mirror =
        Mirror::start_delivered(17, &format!("{PARTITIONS}; create publication lake for all tables"), "").await;
    mirror
        .apply_and_compare(&[
            "create table t4 (like t including all); insert into t4 values (1, 1, 'copy'), (4, 4, 'd')",
            "delete from t4 where region <> 4",
            "alter table t attach partition t4 for values in (4)",
        ])
        .await;
    assert_eq!(mirror.describe_last_batch("t", "id").await, "snapshot 4");
    mirror.apply_and_compare(&["update t set v = 'e' where id = 4"]).await;
}

#[tokio::test]
async fn full_identity_on_a_partitioned_table_does_not_reach_its_partitions() {
    let setup = format!(
        "{PARTITIONS}; alter table t add n int; update t set v = {LONG_TEXT}; alter table t replica identity full;
         create publication lake for table t with (publish_via_partition_root = true)"
    );
    let mirror = Mirror::start_delivered(17, &setup, "").await;
    mirror.apply_and_compare(&["update t set id = id + 10, n = 1"]).await;

    let leaf_key = "create table u (id int, region int) partition by list (region); create table u1 partition of u (primary key (id)) default";
    mirror.run_sql(&format!("{leaf_key}; insert into u values (1, 1); alter publication lake add table u")).await;
    assert_error(
        &mirror.env.expect_poll_fault().await,
        ErrorKind::InvalidInput,
        &["public.u", "REPLICA IDENTITY FULL", "doctor"],
    );
    mirror.apply_and_compare(&["alter table u1 replica identity full", "update u set region = 2"]).await;
}

#[tokio::test]
async fn a_publication_of_all_tables_follows_the_database() {
    let mirror =
        Mirror::start_delivered(17, "create table t (id int primary key); create publication lake for all tables", "")
            .await;
    mirror
        .apply_and_compare(&[r#"create table "NewTable" ("Id" int primary key); insert into "NewTable" values (1)"#])
        .await;
    mirror
        .apply_and_compare(&["alter table t set unlogged", "insert into t values (1)", "alter table t set logged"])
        .await;
    mirror.apply_and_compare(&["insert into t values (2)", "drop table t"]).await;
    assert_eq!(mirror.describe_last_batch("t", "id").await, "insert 2");
    assert!(mirror.load_capture().await.tables.iter().any(|table| table.is_detached && table.definition.name == "t"));
    assert_contains(mirror.read_alerts().await, &["public.t was dropped or left the publication"]);
    mirror.apply_and_compare(&["create table t (id int primary key); insert into t values (3)"]).await;
}

#[tokio::test]
async fn a_publication_that_a_snapshot_would_not_obey_is_rejected_by_table() {
    let mirror = Mirror::start_delivered(17, TABLE, "").await;
    for (ddl, message, undo) in [
        ("set table t where (id > 5)", "row filter or a column list for public.t", "set table t"),
        ("set table t (id)", "row filter or a column list for public.t", "set table t"),
        (
            "set (publish = 'insert')",
            "some operations on public.t",
            "set (publish = 'insert, update, delete, truncate')",
        ),
    ] {
        mirror.run_sql(&format!("alter publication lake {ddl}")).await;
        mirror.run_sql("update t set v = v + 1").await;
        assert_error(&mirror.env.expect_poll_fault().await, ErrorKind::InvalidInput, &[message]);
        mirror.apply_and_compare(&[&format!("alter publication lake {undo}")]).await;
    }
}

#[tokio::test]
async fn resync_of_a_table_and_skip_each_take_a_snapshot() {
    let setup = format!("{TABLE}; create table u (id int primary key); alter publication lake add table u");
    let check = "check: { of: batch, table: t, rules: [range: { column: v, from: 0 }] }, ";
    let mirror = Mirror::start(17, &setup, &format_mirror_pipeline("", check)).await;
    mirror.deliver_all().await;
    let (deployment, invocation) = (mirror.env.deployment(), mirror.env.start_invocation());
    let resync_table =
        async |name| recovery::resync_table(&invocation, deployment.get_pipeline("p").unwrap(), name).await;
    assert_contains(resync_table("v").await.unwrap_err(), &["`v`", "public.t, public.u"]);
    assert_eq!(resync_table("U").await.unwrap(), ["public.u"]);
    mirror.apply_and_compare(&[]).await;

    mirror.run_sql("insert into t values (2, -1), (3, 3)").await;
    let held = mirror.env.poll_and_run().await.unwrap();
    assert_eq!(held.get_next_action(), Some(NextAction::Held));
    mirror.env.skip_run(&held.id).await.unwrap();
    mirror.apply_and_compare(&["delete from t where v < 0"]).await;
    assert_eq!((count_truncates(&mirror, "t").await, count_truncates(&mirror, "u").await), (2, 2));

    mirror.run_sql("alter publication lake drop table t").await;
    assert_error(&mirror.env.expect_poll_fault().await, ErrorKind::InvalidInput, &["a check names the table `t`"]);
}

#[tokio::test]
async fn the_state_and_the_run_have_the_reason_of_a_snapshot() {
    let create = "create table t (id int primary key); insert into t values (1)";
    let setup = format!("{create}; create publication lake for all tables");
    let mirror = Mirror::start(17, &setup, &format_mirror_pipeline("", "")).await;
    for (sql, expected) in [
        ("select 1", "it is new to the pipeline"),
        ("alter table t add v int default 7", "its new column `v` has values in existing rows"),
        (&format!("drop table t; {create}"), "it was created again, or replaces a table of its name"),
    ] {
        mirror.run_sql(sql).await;
        mirror.env.poll_once().await.unwrap();
        assert_eq!(mirror.load_capture().await.tables[0].get_snapshot_reason(), Some(expected));
        let id = mirror.env.load_state().await.claim.unwrap().id;
        mirror.env.run_all().await;
        let range = mirror.env.load_run(&id).await.batch.unwrap().changes.unwrap();
        assert_eq!(range.tables[0].snapshot_reason.as_deref(), Some(expected));
    }
    assert_contains(mirror.read_alerts().await, &["public.t gets a new snapshot: it was created again"]);
}
