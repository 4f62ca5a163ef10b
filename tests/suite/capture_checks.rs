//! No change of the catalog lets the rows of a checked table be delivered unchecked.

use lakegate_tests::{Mirror, format_mirror_pipeline};

use crate::*;

const SWAP: &str = "alter table t rename to old; create table t (id int primary key)";

/// A pipeline in which each of `tables` has a check that rejects an `id` above 2.
fn format_checked_pipeline(tables: &[&str]) -> String {
    let format_check =
        |table| format!("check: {{ of: batch, table: {table}, rules: [range: {{ column: id, to: 2 }}] }}, ");
    format_mirror_pipeline("", &tables.iter().map(format_check).collect::<String>())
}

async fn start_checked_mirror() -> Mirror {
    let setup = "create table t (id int primary key); insert into t values (1); create publication lake for all tables";
    let mirror = Mirror::start(17, setup, &format_checked_pipeline(&["t"])).await;
    mirror.deliver_all().await;
    mirror
}

async fn assert_undelivered(mirror: &Mirror, table: &str) {
    assert_eq!(mirror.env.list_keys(&format!("lake/changes/{table}/")).await, [""; 0]);
}

#[tokio::test]
async fn a_swap_that_extract_captures_first_is_held_until_the_new_name_has_a_check() {
    let mirror = start_checked_mirror().await;
    let env = &mirror.env;
    // A pending snapshot makes `extract` capture.
    env.resync_pipeline().await;
    env.poll_once().await.unwrap();
    let id = env.load_state().await.claim.unwrap().id;
    mirror.run_sql(&format!("insert into t values (3); {SWAP}")).await;
    env.run_all().await;
    assert_error(get_failure(&env.load_run(&id).await), ErrorKind::SchemaChanged, &["renamed to public.old"]);

    env.accept_change().await;
    assert_undelivered(&mirror, "old").await;
    let held = env.load_run(&id).await;
    assert_error(get_failure(&held), ErrorKind::InvalidInput, &["add a check of public.old"]);

    mirror.deploy_pipelines(&format_checked_pipeline(&["t", "old"]));
    let held = env.retry_run(&held, None).await;
    assert_error(get_failure(&held), ErrorKind::QualityBreach, &["public.old"]);
    mirror.run_sql("delete from old where id = 3").await;
    assert_succeeded(&env.retry_run(&held, Some("extract")).await);
    mirror.assert_equal().await;
}

#[tokio::test]
async fn a_check_that_is_deployed_during_an_execution_does_not_release_that_execution() {
    let mirror = start_checked_mirror().await;
    let env = &mirror.env;
    mirror.run_sql("insert into t values (3)").await;
    env.poll_once().await.unwrap();
    let id = env.load_state().await.claim.unwrap().id;
    mirror.run_sql(SWAP).await;
    env.expect_poll_fault().await;
    let deployment = env.deployment();
    let (invocation, pipeline) = (env.start_invocation(), deployment.get_pipeline("p").unwrap());
    lakegate_runtime::recovery::accept_change(&invocation, pipeline).await.unwrap();
    mirror.deploy_pipelines(&format_checked_pipeline(&["t", "old"]));
    env.poll_once().await.unwrap();
    env.run_all().await;
    assert_undelivered(&mirror, "old").await;
    let retried = env.retry_run(&env.load_run(&id).await, None).await;
    assert_error(get_failure(&retried), ErrorKind::QualityBreach, &["public.old"]);
}

#[tokio::test]
async fn a_replaced_table_that_is_dropped_without_a_check_delivers_no_pending_change() {
    let mirror = start_checked_mirror().await;
    mirror.run_sql(&format!("insert into t values (3); {SWAP}")).await;
    mirror.env.expect_poll_fault().await;
    mirror.env.accept_change().await;
    assert_error(&mirror.env.expect_poll_fault().await, ErrorKind::InvalidInput, &["add a check of public.old"]);
    mirror.run_sql("drop table old").await;
    let runs = mirror.deliver_all().await;
    assert_undelivered(&mirror, "old").await;
    assert_contains(runs[0].warnings.concat(), &["last changes of public.old are left out"]);
    mirror.assert_equal().await;
}

#[tokio::test]
async fn a_descendant_of_a_checked_table_is_held_until_it_has_a_check() {
    let mirror = start_checked_mirror().await;
    let create = "create table child (primary key (id)) inherits (t); create table grandchild (primary key (id)) inherits (child)";
    mirror.run_sql(&format!("{create}; insert into grandchild values (3)")).await;
    for (checked_tables, name) in [(&["t"][..], "public.child"), (&["t", "child"], "public.grandchild")] {
        mirror.deploy_pipelines(&format_checked_pipeline(checked_tables));
        assert_error(
            &mirror.env.expect_poll_fault().await,
            ErrorKind::InvalidInput,
            &[&format!("{name} inherits from")],
        );
    }
    mirror.deploy_pipelines(&format_checked_pipeline(&["t", "child", "grandchild"]));
    let held = mirror.env.poll_and_run().await.unwrap();
    assert_error(get_failure(&held), ErrorKind::QualityBreach, &["public.grandchild"]);
    assert_undelivered(&mirror, "grandchild").await;
}

#[tokio::test]
async fn a_checked_table_that_becomes_a_partition_holds_its_root() {
    let mirror = start_checked_mirror().await;
    let attach =
        "create table root (id int primary key) partition by range (id); alter table root attach partition old default";
    mirror.run_sql(&format!("{SWAP}; {attach}")).await;
    assert_error(&mirror.env.expect_poll_fault().await, ErrorKind::InvalidInput, &["add a check of public.root"]);
}
