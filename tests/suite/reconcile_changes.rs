//! `reconcile` of a `changes` pipeline: it finds each kind of difference, and none where there is none.

use fastrand::Rng;
use lakegate_core::ErrorKind;
use lakegate_state::{reconcile::Equality, report::Verdict};
use lakegate_tests::{Mirror, format_load_pipeline};
use serde_json::json;

use crate::{
    assert_contains, assert_error, assert_succeeded,
    capture_workload::{SETUP_SQL, Workload},
    get_failure,
    reconcile_support::*,
};

const SLICED: &str = ", slice_mb: 1";
const ROW_COUNT: u64 = 30_000;

async fn start_mirror(setup_sql: &str, trigger_keys: &str, earlier_steps: &str) -> Mirror {
    let pipelines = format_load_pipeline(trigger_keys, earlier_steps, "") + RECONCILE_PIPELINES;
    let mirror = Mirror::start(17, setup_sql, &pipelines).await;
    mirror.deliver_all().await;
    mirror
}

#[tokio::test]
async fn one_changed_missing_extra_and_duplicate_row_are_counted_and_repaired() {
    let (row_count, keys) =
        if std::env::var_os("LAKEGATE_SOAK").is_some() { (1_000_000, ", slice_mb: 8") } else { (50_000, SLICED) };
    let mirror = start_mirror(&format_table_sql(row_count), keys, "").await;
    let (env, run) = (&mirror.env, run_reconcile(&mirror, "verify").await);
    assert_succeeded(&run);
    assert_eq!(get_result(&run, "t"), ("equal", [row_count, 0, 0, 0, 0, 0]));
    assert!(env.list_keys(&format!("files/{}/", run.id)).await.iter().any(|key| key.ends_with("/entries-1")));
    let proven = env.load_state().await.reconcile.proofs[0].proven.unwrap();

    edit_target(env, "t", &[7, 20_000], &[(7, "changed"), (-1, "extra"), (30_000, "note 30000")]).await;
    for (pipeline, snapshot_count) in [("verify", 0), ("repair", 1)] {
        let run = run_reconcile(&mirror, pipeline).await;
        assert_eq!(get_result(&run, "t"), ("differs", [row_count - 2, 1, 2, 1, 0, 0]));
        assert_error(get_failure(&run), ErrorKind::QualityBreach, &[".t: 1 missing, 2 extra, 1 different rows"]);
        let expected = [(-1, "extra"), (20_000, "missing"), (30_000, "duplicate"), (7, "different")];
        let expected = expected.map(|(id, kind)| json!({"id": id, "lakegate_difference": kind}).to_string());
        assert_eq!(read_sample(env, &run, "t").await, expected);
        assert_eq!(mirror.load_capture().await.list_snapshot_tables().count(), snapshot_count);
    }
    assert_contains(mirror.read_alerts().await, &["verify failed", "1 missing, 2 extra, 1 different rows"]);

    // A table that waits for its snapshot is not proven, which clears nothing.
    assert_error(get_failure(&run_reconcile(&mirror, "verify").await), ErrorKind::NoData, &["snapshot is not loaded"]);
    let state = env.load_state().await.reconcile;
    assert_eq!((state.proofs[0].proven, list_differences(env).await.len(), state.leases.len()), (Some(proven), 1, 0));
    mirror.deliver_all().await;
    assert_eq!(list_differences(env).await, [""; 0]);
    assert_eq!(get_result(&run_reconcile(&mirror, "verify").await, "t"), ("equal", [row_count, 0, 0, 0, 0, 0]));
}

#[tokio::test]
async fn changes_that_are_delivered_between_slices_are_set_aside() {
    let mirror = start_mirror(&format_table_sql(ROW_COUNT), SLICED, "").await;
    mirror.run_sql("delete from t where id between 2 and 300").await;
    mirror.deliver_all().await;
    mirror.run_sql("vacuum (index_cleanup on) t").await;
    mirror.run_sql("update t set note = 'before the pin' where id = 400").await;
    let reconcile = ReconcileRun::start(&mirror.env, "verify").await;
    let slices = reconcile.plan_slices().await;
    reconcile.run_slices(&slices[..1]).await;
    // The first row moves from an unread slice to one that was read, and most of the next 400 the other way.
    for sql in [
        "update t set note = repeat('m', 200) where id = 29000",
        "update t set note = repeat('m', 200) where id between 1000 and 1399",
        "update t set id = -5 where id = 25000",
        "delete from t where id in (500, 26000)",
        "insert into t values (40000, 'new')",
    ] {
        mirror.run_sql(sql).await;
        assert_succeeded(&deliver_batch(&mirror.env).await.unwrap());
    }
    assert_eq!(mirror.run_sql("select (ctid::text::point)[0] < 5 from t where id = 29000").await, ["t"]);
    assert_eq!(mirror.env.list_keys("changes/p/").await.len(), 6);
    let run = reconcile.finish_run().await;
    assert_eq!(get_result(&run, "t"), ("equal", [ROW_COUNT - 299 - 405, 0, 0, 0, 0, 407]));
    mirror.env.run_timer().await.unwrap();
    assert_eq!(mirror.env.list_keys("changes/p/").await, [""; 0]);
}

#[tokio::test]
async fn concurrent_writers_and_loads_cause_no_false_alarm() {
    let setup_sql = format!("{SETUP_SQL}; alter publication lake drop table tallies");
    let mirror = start_mirror(&setup_sql, SLICED, "").await;
    let mut workload = Workload::new(&mirror.cluster);
    workload.has_keyless_writes = false;
    let load_batches = async {
        while !workload.is_stopped.get() {
            deliver_batch(&mirror.env).await.iter().for_each(assert_succeeded);
        }
    };
    let reconcile = async {
        let (mut run_count, mut set_aside_count) = (0, 0);
        while run_count < 5 || set_aside_count < 30 {
            let run = run_reconcile(&mirror, "verify").await;
            assert_succeeded(&run);
            assert_eq!(get_result(&run, "accounts").0, "equal");
            set_aside_count += get_comparisons(&run).iter().map(|table| table.rows.set_aside).sum::<u64>();
            run_count += 1;
        }
        workload.is_stopped.set(true);
    };
    let writers = futures::future::join_all((0..3).map(|seed| workload.run_writer(Rng::with_seed(seed))));
    futures::join!(writers, Box::pin(load_batches), Box::pin(reconcile));
    mirror.deliver_all().await;
    let run = run_reconcile(&mirror, "verify").await;
    assert!(get_comparisons(&run).iter().all(|table| table.equality == Equality::Equal && table.rows.set_aside == 0));
}

#[tokio::test]
async fn a_table_that_changes_without_naming_keys_is_not_proven() {
    let tables = ["truncated", "rewritten", "altered", "replaced", "busy", "idle"];
    let create_table =
        |name| format!("create table {name} (like t including all); insert into {name} values (1, 'a');");
    let mirror = start_mirror(&(format_table_sql(ROW_COUNT) + &tables.map(create_table).concat()), SLICED, "").await;
    mirror.run_sql("truncate truncated").await;
    let reconcile = ReconcileRun::start(&mirror.env, "verify").await;
    reconcile.plan_slices().await;
    for sql in
        ["vacuum full rewritten", "alter table altered alter id type bigint using id + 1", "update busy set note = 'b'"]
    {
        mirror.run_sql(sql).await;
    }
    let (invocation, deployment) = (mirror.env.start_invocation(), mirror.env.deployment());
    lakegate_runtime::recovery::resync_table(&invocation, &deployment.pipelines["p"], "replaced").await.unwrap();
    assert_succeeded(&deliver_batch(&mirror.env).await.unwrap());
    let run = reconcile.finish_run().await;
    assert_succeeded(&run);
    assert_eq!(tables.map(|name| get_result(&run, name).0)[..], [&["not proven"; 5][..], &["equal"]].concat());
    assert_eq!((run.get_verdict(), run.has_unproven_table()), (Some(Verdict::Warn), true));
    assert_contains(mirror.read_alerts().await, &["verify succeeded", "with warnings", ".busy: all its rows"]);
    let proofs = mirror.env.load_state().await.reconcile.proofs;
    assert_eq!(proofs.iter().filter(|proof| proof.proven.is_some()).count(), 2);
}

#[tokio::test]
async fn a_target_that_was_rolled_back_or_has_other_columns_never_passes() {
    let tables = ["rolled_back", "retyped", "extended", "narrowed"];
    let create_table =
        |name| format!("create table {name} (id int primary key, a int); insert into {name} values (1, 1);");
    let mirror = start_mirror(&(format_table_sql(1) + &tables.map(create_table).concat()), "", "").await;
    let lake = mirror.env.lake();
    let first_id = lake.load_metadata("rolled_back").await["current-snapshot-id"].take();
    mirror.load_and_compare(&["update rolled_back set a = a"]).await;
    let rollback = json!({"action": "set-snapshot-ref", "ref-name": "main", "type": "branch", "snapshot-id": first_id});
    lake.call_catalog("rolled_back", Some(json!({"requirements": [], "updates": [rollback]}))).await;
    let mut schema = lake.load_metadata("retyped").await["schemas"][0].take();
    (schema["schema-id"], schema["fields"][1]["type"]) = (json!(1), json!("long"));
    let updates =
        json!([{"action": "add-schema", "schema": schema}, {"action": "set-current-schema", "schema-id": -1}]);
    lake.call_catalog("retyped", Some(json!({"requirements": [], "updates": updates}))).await;
    mirror.run_sql("alter table extended add b text; alter table narrowed drop a").await;
    let run = run_reconcile(&mirror, "repair").await;
    assert_error(get_failure(&run), ErrorKind::NoData, &["the pipeline is held"]);
    mirror.env.accept_change().await;

    let run = run_reconcile(&mirror, "repair").await;
    assert_eq!(tables.map(|name| get_result(&run, name).0), ["differs", "differs", "not proven", "equal"]);
    assert_contains(get_failure(&run), &["rolled back", "`a` has another type"]);
    mirror.deliver_all().await;
    let run = run_reconcile(&mirror, "verify").await;
    assert_eq!((tables.map(|name| get_result(&run, name).0), run.get_verdict()), (["equal"; 4], Some(Verdict::Pass)));
}

#[tokio::test]
async fn masks_apply_to_the_source_and_no_private_value_is_stored() {
    let setup_sql = "
        create table t (email text primary key, id bigint, phone text, password text, tags smallint[], price numeric);
        insert into t select 'private' || id, id, 'private', 'private', '{1,null}', 1.50 from generate_series(1, 9) id;
        create publication lake for all tables";
    let keys = ", mask_secret: MASK, tables: { t: { exclude: [password], as_text: [price], mask: { email: hash, phone: redact } } }";
    let mirror = start_mirror(&format!("{setup_sql}; alter table t replica identity full"), keys, "").await;
    mirror.run_sql("update t set id = 10 where id = 9").await;
    assert_eq!(get_result(&run_reconcile(&mirror, "verify").await, "t"), ("equal", [8, 0, 0, 0, 0, 1]));

    edit_target(&mirror.env, "t", &[3], &[]).await;
    let run = run_reconcile(&mirror, "verify").await;
    let hash = lakegate_postgres::MaskKey::new(lakegate_tests::MASK_KEY).hash_value(b"private3");
    let expected = json!({"email": str::from_utf8(&hash).unwrap(), "lakegate_difference": "missing"});
    assert_eq!(read_sample(&mirror.env, &run, "t").await, [expected.to_string()]);
    let aws = &mirror.env.aws;
    for key in mirror.env.list_keys("").await {
        let bytes = std::fs::read(aws.objects().download_object(&aws.store.format_url(&key)).await.unwrap()).unwrap();
        assert!(!String::from_utf8_lossy(&bytes).contains("private"), "{key}");
    }
    assert!(!mirror.read_alerts().await.contains(str::from_utf8(&hash).unwrap()));
}

#[tokio::test]
async fn quarantined_keys_and_those_of_a_held_batch_are_counted_apart() {
    let steps = "check: { of: batch, table: t, quarantine: { to: LAKE/bad/, max: 2 }, \
                 rules: [nulls: { column: note, severity: quarantine }] }, ";
    let mirror = start_mirror(&format_table_sql(10), "", steps).await;
    mirror.run_sql("update t set note = null where id = 1; insert into t values (11, null)").await;
    mirror.deliver_all().await;
    let run = run_reconcile(&mirror, "repair").await;
    assert_succeeded(&run);
    assert_eq!(get_result(&run, "t"), ("equal", [9, 0, 0, 0, 2, 0]));
    assert_eq!(mirror.env.load_state().await.reconcile.proofs[0].rows.quarantined, 2);

    mirror.run_sql("update t set note = null where id in (2, 3, 4)").await;
    assert_eq!(get_failure(&deliver_batch(&mirror.env).await.unwrap()).kind, ErrorKind::QualityBreach);
    edit_target(&mirror.env, "t", &[5], &[]).await;
    assert_eq!(get_result(&run_reconcile(&mirror, "verify").await, "t"), ("differs", [5, 1, 0, 0, 2, 3]));
}

#[tokio::test]
async fn every_merging_load_is_compared_and_many_tables_take_one_invocation() {
    let create_table = |index| format!("create table t{index} (like t including all); insert into t{index} table t;");
    let setup_sql = format_table_sql(3) + &(0..11).map(create_table).collect::<String>();
    let steps = "load: { connection: glue, into: 'NAMESPACE.copy_{{ table.name }}' }, ";
    let mirror = start_mirror(&setup_sql, "", steps).await;
    edit_target(&mirror.env, "t4", &[2], &[]).await;
    let run = run_reconcile(&mirror, "verify").await;
    let differing: Vec<_> = get_comparisons(&run).iter().filter(|table| table.equality != Equality::Equal).collect();
    assert_eq!((get_comparisons(&run).len(), differing), (24, vec![find_comparison(&run, "t4")]));
    let event_count = mirror.env.lock_fake_aws().executions[&mirror.env.format_execution_arn(&run)].event_count;
    assert!(event_count < 10, "{event_count}");
}

#[tokio::test]
async fn keys_and_values_of_many_types_hash_alike_in_segments_the_source_and_each_catalog() {
    let setup_sql = r#"
        create type mood as enum ('ok');
        create table t (
            "Id" smallint, code uuid, price numeric(8, 2), day date, at timestamptz, tag bytea, mood mood, is_new bool,
            ratio real, total float8, times timestamp[], sizes smallint[], body jsonb, span interval, address inet, exact numeric,
            primary key (is_new, mood, tag, at, day, price, code, "Id"));
        insert into t select n, gen_random_uuid(), n / 3.0, current_date, now(), '\x00ff', 'ok', true, 'NaN', '-0',
            array[localtimestamp, null], '{}', '{"a": 1}', '1 day', '10.0.0.1', 1.50 from generate_series(1, 4) n;
        create publication lake for all tables"#;
    let steps = ["glue", "table_bucket"]
        .map(|name| format!("load: {{ connection: {name}, into: 'NAMESPACE.{name}_{{{{ table.name }}}}' }}, "));
    let mirror = start_mirror(setup_sql, "", &steps.concat()).await;
    mirror.run_sql(r#"update t set ratio = 0.1, sizes = null where "Id" = 1"#).await;
    mirror.deliver_all().await;
    mirror.run_sql(r#"update t set "Id" = 5 where "Id" = 2"#).await;
    let run = run_reconcile(&mirror, "verify").await;
    assert_eq!(
        ["t", "glue_t", "table_bucket_t"].map(|name| get_result(&run, name)),
        [("equal", [3, 0, 0, 0, 0, 2]); 3]
    );
}
