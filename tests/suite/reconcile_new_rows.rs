//! `reconcile` of a `new_rows` pipeline, where `repair` is also how deletes reach the target.

use lakegate_core::ErrorKind;
use lakegate_tests::Mirror;

use crate::{COLUMN, MODES, assert_error, assert_succeeded, get_failure, reconcile_support::*};

const ROW_COUNT: u64 = 50_000;

async fn start_loaded(row_count: u64, trigger_keys: &str, load_keys: &str) -> Mirror {
    let pipelines = format!(
        "pipelines:\n  p:\n    trigger: {{ new_rows: {{ connection: db, table: t, slice_mb: 1{trigger_keys} }} }}\n    \
         steps: [load: {{ connection: lake, into: 'NAMESPACE.{{{{ table.name }}}}'{load_keys} }}]\n{RECONCILE_PIPELINES}"
    );
    let mirror = Mirror::start(17, &format_table_sql(row_count), &pipelines).await;
    if trigger_keys.contains(COLUMN) {
        mirror.run_sql(&lakegate_postgres::render_tracking_ddl("t", "lakegate_xid")).await;
    }
    assert_error(get_failure(&run_reconcile(&mirror, "verify").await), ErrorKind::NoData, &["first load"]);
    mirror.deliver_all().await;
    mirror
}

#[tokio::test]
async fn rows_that_are_written_between_slices_are_set_aside_and_never_deleted() {
    for keys in MODES {
        let mirror = start_loaded(ROW_COUNT, keys, "").await;
        mirror.run_sql("delete from t where id <= 300").await;
        mirror.run_sql("vacuum (index_cleanup on) t").await;
        mirror.run_sql("update t set note = 'before the pin' where id = 400").await;
        let reconcile = ReconcileRun::start(&mirror.env, "repair").await;
        reconcile.run_slices(&reconcile.plan_slices().await[..1]).await;
        // The first row moves to a slice that was read. Row 500 was read before it is deleted, and so matches.
        mirror
            .run_sql("update t set note = repeat('m', 200) where id = 49000; delete from t where id in (500, 48000)")
            .await;
        assert_eq!(mirror.run_sql("select (ctid::text::point)[0] < 5 from t where id = 49000").await, ["t"]);
        assert_succeeded(&deliver_batch(&mirror.env).await.unwrap());
        reconcile.run_slices(&reconcile.plan_slices().await).await;

        // Two keys that were found absent return before they are deleted, and one of them is loaded.
        reconcile.run_slices(&reconcile.plan_slices().await).await;
        mirror.run_sql("insert into t values (1, 'note 1')").await;
        assert_succeeded(&deliver_batch(&mirror.env).await.unwrap());
        mirror.run_sql("insert into t values (2, 'note 2')").await;
        let run = reconcile.finish_run().await;
        assert_succeeded(&run);
        assert_eq!(get_result(&run, "t"), ("equal", [ROW_COUNT - 303, 0, 301, 0, 0, 2]), "{keys}");
        assert_eq!(find_comparison(&run, "t").deleted_rows, 299);

        mirror.deliver_all().await;
        let run = run_reconcile(&mirror, "verify").await;
        assert_eq!(get_result(&run, "t"), ("differs", [ROW_COUNT - 300, 0, 1, 0, 0, 0]));
        assert_eq!(read_sample(&mirror.env, &run, "t").await, [r#"{"id":500,"lakegate_difference":"extra"}"#]);
        assert_succeeded(&run_reconcile(&mirror, "repair").await);
        assert_eq!(list_differences(&mirror.env).await, [""; 0]);
    }
}

#[tokio::test]
async fn a_rewrite_between_slices_proves_and_deletes_nothing() {
    let mirror = start_loaded(ROW_COUNT, "", "").await;
    mirror.run_sql("delete from t where id <= 5000").await;
    let reconcile = ReconcileRun::start(&mirror.env, "repair").await;
    reconcile.run_slices(&reconcile.plan_slices().await[..1]).await;
    mirror.run_sql("vacuum full t").await;
    assert_error(get_failure(&reconcile.finish_run().await), ErrorKind::NoData, &["rewritten"]);
    assert_eq!(mirror.env.lake().read_rows("t").await.len() as u64, ROW_COUNT);
}

#[tokio::test]
async fn a_duplicate_or_a_changed_value_is_repaired_by_a_first_load() {
    let keys = ", where: id > 2, mask_secret: MASK, mask: { note: hash }, metadata_columns: true";
    let mirror = start_loaded(10, keys, "").await;
    assert_eq!(get_result(&run_reconcile(&mirror, "verify").await, "t"), ("equal", [8, 0, 0, 0, 0, 0]));
    for (deleted_ids, expected) in [(&[][..], [8, 0, 1, 0, 0, 0]), (&[3, 4], [6, 1, 0, 1, 0, 0])] {
        edit_target(&mirror.env, "t", deleted_ids, &[(3, "changed")]).await;
        let run = run_reconcile(&mirror, "repair").await;
        assert_eq!((get_result(&run, "t"), get_failure(&run).kind), (("differs", expected), ErrorKind::QualityBreach));
        assert_eq!(list_differences(&mirror.env).await.len(), 1);
        mirror.deliver_all().await;
        assert_eq!(list_differences(&mirror.env).await, [""; 0]);
        assert_eq!(get_result(&run_reconcile(&mirror, "verify").await, "t"), ("equal", [8, 0, 0, 0, 0, 0]));
    }
}

#[tokio::test]
async fn repair_deletes_no_more_than_max_deleted() {
    let mirror = start_loaded(10, "", ", max_deleted: 20%").await;
    mirror.run_sql("delete from t where id <= 2").await;
    assert_eq!(find_comparison(&run_reconcile(&mirror, "repair").await, "t").deleted_rows, 2);
    mirror.run_sql("delete from t where id <= 4").await;
    assert_error(get_failure(&run_reconcile(&mirror, "repair").await), ErrorKind::QualityBreach, &["`max_deleted`"]);
    assert_eq!(get_failure(&deliver_batch(&mirror.env).await.unwrap()).kind, ErrorKind::QualityBreach);
    assert_eq!(mirror.env.lake().read_rows("t").await.len(), 8);
    mirror.env.accept_change().await;
    assert_eq!(get_result(&run_reconcile(&mirror, "verify").await, "t"), ("equal", [6, 0, 0, 0, 0, 0]));
}
