//! `doctor` for a `changes` trigger: the SQL that it prints runs, fixes each problem, and never makes a write fail.

use lakegate_config::file::Connection;
use lakegate_postgres::{
    MaskKey, Session,
    replication::{CaptureSetup, Finding},
};
use lakegate_tests::Db;
use tokio::time::{Duration, Instant};

use crate::*;

const TABLES: &str = r#"
create role etl login;
create schema "Sales dept";
create table "a""b" (id int);
create table "Sales dept".customer (id int primary key, email text, password text, phone text);
create table keyless (id int);
create table keyless_child () inherits (keyless);
create table deferred (id int primary key deferrable);
create table nothing (id int primary key); alter table nothing replica identity nothing;
create table secured (id int primary key); alter table secured enable row level security;
create table computed (id int, doubled int generated always as (id * 2) stored);
create table events (id int) partition by list (id);
create table events_1 partition of events (primary key (id)) for values in (1);
create table events_rest partition of events default partition by list (id);
create table events_2 partition of events_rest for values in (2);
create unlogged table scratch (id int);
create table mixed (id int) partition by list (id);
create unlogged table mixed_1 partition of mixed for values in (1);
create foreign data wrapper wrapper; create server remote foreign data wrapper wrapper;
create foreign table distant (id int) server remote"#;
const ARCHIVE: &str = "archive: { to: 'LAKE/{{ table.name }}/' }";
const SETTINGS: &str =
    r#"mask_secret: SECRET, tables: { customer: { exclude: [password], mask: { email: hash, phone: redact } } }"#;

async fn create_deployment(url: &str, settings: &str) -> TestDeployment {
    let env = TestDeployment::new(&format_changes_pipeline(settings, ARCHIVE)).await;
    env.put_secret("db", url).await;
    env.put_secret("mask", "key").await;
    let settings = settings.replace("SECRET", &format!("{}/mask", env.name));
    env.deploy_pipelines(&format_changes_pipeline(&settings, ARCHIVE));
    env
}

fn format_changes_pipeline(settings: &str, steps: &str) -> String {
    format!(
        "pipelines: {{ p: {{ trigger: {{ changes: {{ connection: db, publication: Lake pub, {settings} }} }}, steps: [{steps}] }} }}"
    )
}

/// The problems and the advice.
async fn run_doctor(env: &TestDeployment) -> (Vec<Error>, Vec<Error>) {
    let (deployment, state) = (env.deployment(), env.load_state().await);
    let (pipeline, Connection::Postgres(connection)) = (&deployment.pipelines["p"], &deployment.connections["db"])
    else {
        panic!("`db` is not Postgres")
    };
    let settings = pipeline.changes().unwrap();
    let session = Session::open(&env.aws.secrets, connection, Instant::now() + Duration::from_secs(120)).await.unwrap();
    let mask_key = MaskKey::load(&env.aws.secrets, settings.get_mask_secret()).await.unwrap();
    let setup = CaptureSetup {
        settings,
        state: state.capture.as_ref(),
        slot_prefix: &env.aws.format_slot_prefix("p"),
        mask_key: mask_key.as_ref(),
        checked_tables: pipeline.list_checked_tables(),
    };
    let (mut problems, mut advice) = (Vec::new(), Vec::new());
    for finding in setup.list_findings(&session).await.unwrap() {
        match finding {
            Finding::Problem(error) => problems.push(error),
            Finding::Advice(error) => advice.push(error),
        }
    }
    session.close().await;
    (problems, advice)
}

fn format_errors(errors: &[Error]) -> String {
    errors.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n")
}

/// The tables on which UPDATE or DELETE fails. Postgres checks the replica identity even if no row matches.
async fn list_unwritable_tables(db: &Db) -> Vec<String> {
    db.run_sql(
        "create or replace function pg_temp.can_write(target regclass) returns bool language plpgsql as $$ begin
           execute format('update only %s set id = id where false; delete from only %1$s where false', target); return true;
         exception when others then return false; end $$;
         select relname from (select * from pg_class where relkind = 'r' and oid >= 16384 offset 0) tables
         where not pg_temp.can_write(oid) order by 1",
    )
    .await
}

/// Runs the SQL of each fix. After every statement, no table may have become unwritable.
async fn apply_fixes(cluster: &Cluster, errors: &[Error]) {
    let db = cluster.connect().await;
    let mut unwritable = list_unwritable_tables(&db).await;
    for (_, script) in errors.iter().filter_map(|error| error.fix.as_ref()?.split_once(":\n")) {
        for statement in script.split(";\n") {
            db.run_sql(statement).await;
            let now_unwritable = list_unwritable_tables(&db).await;
            assert!(
                now_unwritable.iter().all(|name| unwritable.contains(name)),
                "{statement} broke {now_unwritable:?}"
            );
            unwritable = now_unwritable;
        }
    }
}

async fn assert_no_problems(env: &TestDeployment) {
    assert_eq!(format_errors(&run_doctor(env).await.0), "");
}

#[tokio::test]
async fn the_printed_sql_prepares_a_default_server_and_keeps_every_table_writable() {
    for version in [13, 18] {
        let cluster = Cluster::of_version(version);
        cluster.run_sql(TABLES).await;
        if version == 18 {
            cluster.run_sql("create table derived (id int, doubled int generated always as (id * 2) virtual)").await;
        }
        let env = create_deployment(&cluster.url_as("etl"), SETTINGS).await;
        let (problems, advice) = run_doctor(&env).await;
        assert_contains(
            format_errors(&problems),
            &["`wal_level` is replica", "ALTER ROLE etl REPLICATION;", "does not exist"],
        );
        let expected_advice = [
            "`max_slot_wal_keep_size` is unset",
            "public.scratch",
            "public.distant",
            "public.mixed_1",
            "new partition of public.events",
        ];
        assert_contains(format_errors(&advice), &expected_advice);
        assert_eq!(format_errors(&advice).contains("public.derived"), version == 18);
        apply_fixes(&cluster, &[problems, advice].concat()).await;
        cluster.stop_server();
        cluster.start_server();
        let published = cluster
            .run_sql("select relname from pg_publication_rel join pg_class c on c.oid = prrelid order by 1")
            .await;
        assert_eq!(
            published,
            ["a\"b", "computed", "customer", "deferred", "events", "keyless", "keyless_child", "nothing", "secured"]
        );

        let (problems, advice) = run_doctor(&env).await;
        assert_contains(
            format_errors(&problems),
            &[r#"GRANT SELECT ("id", "email""#, r#"SCHEMA "Sales dept""#, "BYPASSRLS"],
        );
        assert!(!format_errors(&problems).contains("password") && !format_errors(&problems).contains("phone"));
        assert!(!format_errors(&advice).contains("max_slot_wal_keep_size"));
        apply_fixes(&cluster, &problems).await;
        assert_no_problems(&env).await;
        assert_eq!(list_unwritable_tables(&cluster.connect().await).await, [""; 0]);

        cluster
            .run_sql(r#"insert into "Sales dept".customer values (1, 'a'); insert into events values (1), (2)"#)
            .await;
        assert_succeeded(&env.poll_and_run().await.unwrap());
        assert_no_problems(&env).await;
        env.put_secret("mask", "another key").await;
        assert_contains(format_errors(&run_doctor(&env).await.0), &["`mask_secret` changed"]);
    }
}

#[tokio::test]
async fn an_existing_publication_is_completed_only_where_writes_go_on() {
    for version in [13, 18] {
        let cluster = Cluster::with_logical_wal(version);
        cluster.run_sql(TABLES).await;
        let env = create_deployment(&cluster.url(), "").await;
        let replace_publication = async |definition: &str| {
            cluster
                .run_sql(&format!(
                    r#"drop publication if exists "Lake pub"; create publication "Lake pub" {definition}"#
                ))
                .await;
            run_doctor(&env).await.0
        };
        let problems = replace_publication("for all tables with (publish = 'insert')").await;
        assert_contains(&problems[0], &["does not have all of", "a new name"]);
        for (definition, expected) in [
            ("for table keyless, computed with (publish = 'insert')", "does not have all of"),
            ("for table deferred, nothing, events", "identity: public.deferred, public.nothing, public.events"),
        ] {
            let problems = replace_publication(definition).await;
            assert_contains(&problems[0], &[expected]);
            apply_fixes(&cluster, &problems).await;
            assert_no_problems(&env).await;
            assert_eq!(list_unwritable_tables(&cluster.connect().await).await, [""; 0]);
        }

        let steps = "check: { of: batch, table: ordres, rules: [row_count] }";
        env.deploy_pipelines(&format_changes_pipeline(
            "tables: { absent: {}, nothing: { exclude: [pasword] } }",
            steps,
        ));
        assert_contains(format_errors(&run_doctor(&env).await.0), &["`absent`", "`pasword`", "`ordres`"]);
        if version < 18 {
            continue;
        }
        env.deploy_pipelines(&format_changes_pipeline("tables: { coded: { key: [code] } }", ARCHIVE));
        cluster
            .run_sql("create table coded (id int primary key, code int not null unique, doubled int generated always as (id * 2) stored)")
            .await;
        for (definition, expected) in [
            ("for table coded where (code > 0) with (publish = 'insert')", "public.coded has a row filter"),
            ("for table coded", "First set `publish_generated_columns = stored`"),
            ("for table coded (id, code)", "First remove its column list"),
        ] {
            let problems = format_errors(&replace_publication(definition).await);
            assert!(problems.contains(expected) && !problems.contains("ALTER PUBLICATION"), "{problems}");
            assert!(definition.contains("insert") || !problems.contains("ALTER TABLE"), "{problems}");
        }
    }
}

#[tokio::test]
async fn a_standby_and_the_slots_are_checked() {
    for (version, expected) in [(13, "connect to the primary"), (18, "`hot_standby_feedback` is off")] {
        let primary = Cluster::with_logical_wal(version);
        primary.run_sql(r#"create table t (id int primary key); create publication "Lake pub" for table t"#).await;
        primary.run_sql("alter system set hot_standby_feedback = off").await;
        let standby = primary.start_standby();
        let env = create_deployment(&standby.url(), "").await;
        let problems = run_doctor(&env).await.0;
        assert_eq!(problems.len(), 1, "{problems:?}");
        assert_contains(&problems[0], &[expected]);

        let env = create_deployment(&primary.url(), "").await;
        let fill_slots = "select pg_create_physical_replication_slot('other_' || i)
            from generate_series(1, current_setting('max_replication_slots')::int) i";
        primary.run_sql(fill_slots).await;
        assert_contains(format_errors(&run_doctor(&env).await.0), &["no replication slot is free"]);
        primary.run_sql("select pg_drop_replication_slot('other_1')").await;
        env.poll_once().await.unwrap();
        assert_eq!(
            primary.run_sql("select count(*) from pg_replication_slots where slot_type = 'logical'").await,
            ["1"]
        );
        assert_no_problems(&env).await;
    }
}
