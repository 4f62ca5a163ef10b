//! Runs `reconcile` whole or slice by slice, and changes a target as another writer would.

use std::sync::Arc;

use arrow_array::{ArrayRef, Int64Array, RecordBatch, StringArray, cast::AsArray, types::Int64Type};
use lakegate_config::{deployment::TargetName, file::Connection};
use lakegate_core::location::ObjectUrl;
use lakegate_iceberg::{Catalog, KeyFilter, Transaction};
use lakegate_poll::PollOutcome;
use lakegate_state::{
    reconcile::TableComparison,
    run::{Run, RunId},
};
use lakegate_tests::{Mirror, TestDeployment};

/// The pipelines `verify` and `repair`, which reconcile `p`.
pub const RECONCILE_PIPELINES: &str = "  verify: { steps: [reconcile: { pipeline: p }] }
  repair: { steps: [reconcile: { pipeline: p, repair: true }] }\n";

/// The published table `t`. With `slice_mb: 1`, 30,000 rows take several slices.
pub fn format_table_sql(row_count: u64) -> String {
    format!(
        "create table t (id bigint primary key, note text);
         insert into t select id, 'note ' || id from generate_series(1, {row_count}) id;
         create publication lake for all tables;"
    )
}

/// An execution of `reconcile` that runs only when the test says so.
pub struct ReconcileRun<'a> {
    env: &'a TestDeployment,
    id: RunId,
    arn: String,
}

impl<'a> ReconcileRun<'a> {
    pub async fn start(env: &'a TestDeployment, pipeline: &str) -> Self {
        let id = env.start_run(pipeline, "2027-01-01").await;
        Self { env, arn: env.format_execution_arn(&env.load_run(&id).await), id }
    }

    /// Invokes the step once, and returns the slices that it asks for, which must be several.
    pub async fn plan_slices(&self) -> Vec<usize> {
        let slices = self.env.invoke_step(&self.arn, "reconcile", None).await.unwrap().slices;
        assert!(slices.len() > 1, "{slices:?}");
        slices
    }

    pub async fn run_slices(&self, indices: &[usize]) {
        for index in indices {
            self.env.invoke_step(&self.arn, "reconcile", Some(*index)).await.unwrap();
        }
    }

    pub async fn finish_run(self) -> Run {
        self.env.run_execution(&self.arn).await;
        self.env.send_status_event(&self.arn).await.unwrap();
        self.env.load_run(&self.id).await
    }
}

pub async fn run_reconcile(mirror: &Mirror, pipeline: &str) -> Run {
    ReconcileRun::start(&mirror.env, pipeline).await.finish_run().await
}

/// Delivers a batch of `p` if it has one, and lets `settle` delete segments. No other execution goes on.
pub async fn deliver_batch(env: &TestDeployment) -> Option<Run> {
    let outcome = env.poll_once().await.unwrap();
    env.run_timer().await.unwrap();
    let PollOutcome::Started(id) = outcome else { return None };
    let id = RunId::parse(&id).unwrap();
    let arn = env.format_execution_arn(&env.load_run(&id).await);
    env.run_execution(&arn).await;
    env.send_status_event(&arn).await.unwrap();
    env.run_timer().await.unwrap();
    Some(env.load_run(&id).await)
}

#[track_caller]
pub fn get_comparisons(run: &Run) -> &[TableComparison] {
    let comparisons = &run.find_step_by_id("reconcile").unwrap().comparisons;
    assert!(!comparisons.is_empty(), "{:?}", run.completion);
    comparisons
}

/// The verdict on `table`, and its matching, missing, extra, different, quarantined and set-aside rows.
#[track_caller]
pub fn get_result(run: &Run, table: &str) -> (&'static str, [u64; 6]) {
    let TableComparison { equality, rows, .. } = find_comparison(run, table);
    (equality.name(), [rows.matching, rows.missing, rows.extra, rows.different, rows.quarantined, rows.set_aside])
}

#[track_caller]
pub fn find_comparison<'r>(run: &'r Run, table: &str) -> &'r TableComparison {
    get_comparisons(run).iter().find(|found| found.tables.target.ends_with(&format!(".{table}"))).unwrap()
}

/// The sorted lines of the sample of `table`.
pub async fn read_sample(env: &TestDeployment, run: &Run, table: &str) -> Vec<String> {
    let url = ObjectUrl::parse_s3(find_comparison(run, table).sample.as_ref().unwrap()).unwrap();
    let text = std::fs::read_to_string(env.aws.objects().download_object(&url).await.unwrap()).unwrap();
    let mut lines: Vec<String> = text.lines().map(String::from).collect();
    lines.sort();
    lines
}

/// Deletes the rows with `deleted_ids` from the target `table`, and adds `rows` of `id` and `note`.
pub async fn edit_target(env: &TestDeployment, table: &str, deleted_ids: &[i64], rows: &[(i64, &str)]) {
    let Connection::Iceberg(connection) = &env.deployment().connections["lake"] else { unreachable!() };
    let catalog = Catalog::open(&env.aws, connection).await.unwrap();
    let name = TargetName { namespace: vec![env.name.clone()], table: table.into() };
    let table = catalog.load_table(&name).await.unwrap().unwrap();
    let (key, batch_number) = (["id".to_owned()], table.get_mark().unwrap().batch.unwrap());
    let key_columns = table.find_columns(&key).unwrap();
    let mut transaction = Transaction::begin(table, batch_number, false).await.unwrap();
    let flag_rows = |batch: &RecordBatch, _| {
        Ok(batch.column(0).as_primitive::<Int64Type>().values().iter().map(|id| deleted_ids.contains(id)).collect())
    };
    transaction.delete_rows(&key_columns, &KeyFilter::default(), flag_rows).await.unwrap();
    if !rows.is_empty() {
        let ids: ArrayRef = Arc::new(Int64Array::from_iter_values(rows.iter().map(|row| row.0)));
        let notes: ArrayRef = Arc::new(StringArray::from_iter_values(rows.iter().map(|row| row.1)));
        let batch = RecordBatch::try_from_iter([("id", ids), ("note", notes)]).unwrap();
        transaction.append_rows(&batch, &key).await.unwrap();
    }
    assert!(transaction.commit(None).await.unwrap());
}

/// The tables of `p` that keep it from being `ok`.
pub async fn list_differences(env: &TestDeployment) -> Vec<String> {
    env.load_state().await.reconcile.proofs.into_iter().filter_map(|proof| proof.difference).collect()
}
