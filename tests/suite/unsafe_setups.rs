//! A setup that cannot keep the promise is rejected by the first poll, and one that can is accepted.

use lakegate_core::ErrorKind;
use lakegate_poll::PollOutcome;
use lakegate_tests::{Cluster, TestDeployment};

use crate::*;

const TABLES: &str = "
    create table u (like t); create table lookup (id int); create schema util;
    create function util.reads_table(int) returns bool stable language sql as 'select $1 in (table lookup)';
    create function util.is_even(int) returns bool immutable language sql as 'select $1 % 2 = 0';
    create operator #%# (function = util.reads_table, rightarg = int);
    insert into t values (2, '2020-01-01', 'today', '{\"a\": 1}')";

async fn create_tables(cluster: &Cluster) -> TestDeployment {
    let env = create_source(cluster, "(id int, due timestamptz, status text, payload jsonb)", COLUMN, "").await;
    cluster.run_sql(TABLES).await;
    env
}

/// Asserts that the first poll fails with `problem`, or if that is empty delivers the one row.
async fn assert_first_poll(env: &TestDeployment, problem: &str, context: &str) {
    env.resync_pipeline().await;
    match env.poll_once().await.unwrap() {
        PollOutcome::Fault(error) => {
            assert!(!problem.is_empty() && error.message.contains(problem) && error.fix.is_some(), "{context}: {error}")
        }
        polled => assert!(problem.is_empty() && matches!(polled, PollOutcome::Started(_)), "{context}: {polled:?}"),
    }
    env.run_all().await;
}

#[tokio::test]
async fn a_filter_must_depend_on_the_row_alone() {
    let cluster = Cluster::start();
    let env = create_tables(&cluster).await;
    for (filter, problem) in [
        ("due between '2000-01-01' and 'now'", "clock through 'now'"),
        ("due::date <> 'Yesterday'", "clock"),
        ("due <@ '[2000-01-01,tomorrow)'::tstzrange", "clock"),
        ("random() < 2", "random()"),
        ("current_setting('app.tenant', true) is null", "current_setting()"),
        ("not util.reads_table(id)", "reads_table()"),
        ("not (#%# id)", "reads_table()"),
        ("status = 'today' and util.is_even(id)", ""),
        (
            "date_trunc('day', due) >= '2020-01-01' and extract(year from due) = 2020 and to_char(due, 'YYYY') = '2020'",
            "",
        ),
        ("age(due, '2019-01-01') > interval '1 day' and concat(lower(status), id) <> '' and payload ? 'a'", ""),
    ] {
        env.deploy_pipelines(&format_archive_pipeline(&format!("{COLUMN}, where: {filter:?}"), ""));
        assert_first_poll(&env, problem, filter).await;
    }
}

#[tokio::test]
async fn a_view_must_depend_on_the_tracked_row_alone_on_every_version() {
    for version in 13..=18 {
        let cluster = Cluster::of_version(version);
        let env = create_tables(&cluster).await;
        env.deploy_pipelines(&format_archive_pipeline(COLUMN, "").replace("table: t", "table: v"));
        cluster
            .run_sql(&format!("create table w (like u); {}", lakegate_postgres::render_tracking_ddl("w", "other_xid")))
            .await;
        for (query, problem) in [
            ("table t union all table u", "trigger sets `lakegate_xid` on each insert and update of public.u"),
            ("select id, lakegate_xid from t union all select id, lakegate_xid from w", "public.w"),
            ("table t union table t", "UNION ALL"),
            ("select t.* from t left join lookup using (id)", "a join"),
            ("select * from t where id not in (table lookup)", "a subquery"),
            ("select * from t where due < now()", "now()"),
            ("select * from t where due < current_date", "clock"),
            ("select * from t where due < 'now'::text::timestamptz", "clock"),
            ("select * from t where not util.reads_table(id)", "reads_table()"),
            ("select distinct on (id) * from t", "DISTINCT"),
            ("select *, count(*) over () from t", "window function"),
            ("select id, '5'::xid8 as lakegate_xid from t", "computed tracking column"),
            ("select id, lakegate_xid from t union all select id, other_xid from w", ""),
            (
                "select id as \"a (b}\", lakegate_xid from (table t) s where due::date >= '2020-01-01' and due > date '2019-01-01'",
                "",
            ),
            (
                "with s as (table t) select id, a, lakegate_xid from s cross join lateral jsonb_to_record(payload) as r(a int)",
                "",
            ),
        ] {
            cluster.run_sql(&format!("drop view if exists v; create view v as {query}")).await;
            assert_first_poll(&env, problem, &format!("{query} on {version}")).await;
        }
    }
}

#[tokio::test]
async fn delete_rows_is_rejected_beside_another_reader_of_its_rows() {
    let cluster = Cluster::start();
    let env = create_source(&cluster, "(id int primary key)", COLUMN, "").await;
    cluster.run_sql("create view v as table t; create table other (like t); insert into t values (1)").await;
    env.put_secret("replica", &cluster.url()).await;
    for (connection, table, problem) in
        [("db", "v", "pipeline `q`"), ("replica", "t", "pipeline `q`"), ("replica", "other", "")]
    {
        let reader = format!(
            "  q:\n    trigger: {{ new_rows: {{ connection: {connection}, table: {table} }} }}\n    steps: [archive: {{ to: LAKE/q/ }}]\n"
        );
        env.deploy_pipelines(&(format_archive_pipeline(COLUMN, ", delete_rows: {}") + &reader));
        assert_first_poll(&env, problem, &reader).await;
    }
    env.put_secret("replica", "postgres://etl@127.0.0.1:1/down").await;
    cluster.run_sql("insert into t values (2)").await;
    assert_eq!(env.deliver_next_ids().await, [2], "an unreachable server of another pipeline stops nothing");
}

#[tokio::test]
async fn delete_rows_is_rejected_if_a_child_table_has_more_columns() {
    let cluster = Cluster::start();
    let env = create_source(&cluster, "(id int primary key)", "", ", delete_rows: {}").await;
    cluster.run_sql("create table child (extra text) inherits (t); insert into child values (1, 'only here')").await;
    assert_error(&env.expect_poll_fault().await, ErrorKind::InvalidInput, &["public.child has more columns"]);
}

#[tokio::test]
async fn a_column_named_like_a_directory_needs_another_partition_key() {
    let cluster = Cluster::start();
    let env = create_source(&cluster, "(id int, \"DT\" date, region text)", "", "").await;
    cluster.run_sql("insert into t values (1, '2020-01-01')").await;
    assert_contains(env.expect_poll_fault().await, &["`DT`", "partition_key"]);
    env.deploy_pipelines(&format_archive_pipeline("", "").replace("LAKE/", "LAKE/region=eu/, partition_key: day"));
    assert_contains(env.expect_poll_fault().await, &["`region`"]);
    env.deploy_pipelines(&format_archive_pipeline("", "").replace("LAKE/", "LAKE/, partition_key: day"));
    assert_eq!(env.deliver_next_ids().await, [1]);
    assert!(env.list_keys("lake/").await.iter().all(|key| key.starts_with("lake/day=")));

    env.deploy_pipelines(
        "pipelines: { p: { steps: [query: { connection: db, sql: select 1 as dt, save: { to: LAKE/saved/ } }] } }",
    );
    assert_contains(get_failure(&env.run_pipeline("p", "2026-01-01").await), &["`dt`", "partition_key"]);
    assert_eq!(env.list_keys("lake/saved/").await, [""; 0]);
}

#[tokio::test]
async fn a_connection_parameter_is_honored_or_rejected() {
    let cluster = Cluster::start();
    let env = create_source(&cluster, "(id int)", "", "").await;
    cluster.run_sql("insert into t values (1); create schema tenant; create table tenant.t as select 2 id").await;
    for parameters in
        ["options=-csearch_path%3Dtenant", "options=-c%20search_path=tenant&connect_timeout=5", "schema=tenant"]
    {
        env.put_secret("db", &format!("{}&{parameters}", cluster.url())).await;
        env.resync_pipeline().await;
        assert_eq!(env.deliver_next_ids().await, [2], "{parameters}");
    }
    for (parameters, part) in [
        ("hostaddr=127.0.0.2", "`hostaddr`"),
        ("options=-cTimeZone%3DAsia/Tokyo", "`timezone`"),
        ("password=a&b", "%26"),
    ] {
        env.put_secret("db", &format!("{}&{parameters}", cluster.url())).await;
        assert_error(&env.expect_poll_fault().await, ErrorKind::BadSecret, &[part]);
    }
}
