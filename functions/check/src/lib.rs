//! Rules on the batch or on a query's result, with polars.

mod changes;
mod inputs;
mod quarantine;
mod samples;

use lakegate_config::{
    deployment::{CheckStep, Route},
    file::Check,
};
use lakegate_core::Result;
use lakegate_file_check::{FileCheck, Table};
use lakegate_runtime::{Invocation, StepContext, StepResult, gate, run_step};
use lakegate_sql::Dialect;
use lakegate_state::{
    source::Manifest,
    task::{Task, TaskResponse},
};

use crate::{inputs::Inputs, quarantine::Split, samples::Sampler};

/// The function's disk, less space for temporary files.
const DISK_BYTES: u64 = 9 << 30;

/// Runs a `check` step on a batch or a query's result.
pub async fn handle_task(invocation: &Invocation<'_>, task: Task) -> Result<TaskResponse> {
    handle_task_with_disk(invocation, task, DISK_BYTES).await
}

/// Like [`handle_task`], with at most `disk_bytes` of parts on disk at once.
pub async fn handle_task_with_disk(invocation: &Invocation<'_>, task: Task, disk_bytes: u64) -> Result<TaskResponse> {
    run_step(invocation, task, async |context| {
        let Some(Route::Check(step)) = context.step.action.route() else {
            return Err(context.build_misrouted_error().into());
        };
        let CheckStep::Check { check, of } = step;
        Ok(match context.step.action.get_checked_table() {
            Some(table) => changes::check_table(context, check, table, disk_bytes).await?,
            None => run_check(context, check, of, disk_bytes).await?,
        })
    })
    .await
}

async fn run_check(context: &StepContext<'_>, check: &Check, of: &str, disk_bytes: u64) -> Result<StepResult> {
    let reference_names = lakegate_file_check::find_references(&check.rules);
    let sources = std::iter::once(of).chain(reference_names.iter().copied());
    let inputs = Inputs::download(context, sources, disk_bytes).await?;
    let (manifest, files) = &inputs.0[of];
    let (table, references) = (Table::open(files)?, inputs.open_tables(reference_names)?);
    let scope = gate::build_scope(context, check, Dialect::Polars, String::new())?;
    let file_check = FileCheck::new(&scope, &table, &references)?;
    let range = context.entered.batch.as_ref().and_then(|batch| batch.range.as_ref()).filter(|_| of == "batch");
    let sampler = Sampler::new(check, &scope, &table, range.map_or(&[], |range| range.get_key()))?;
    let history = gate::load_history(context, &check.rules).await?;
    let evaluator = gate::build_evaluator(context, check.allow_empty, history.as_ref());
    let mut report = evaluator.build_report(&scope, &file_check.measure_rules()?)?;
    for rule in gate::find_sampled_rules(&check.rules, &report) {
        report.rules[rule].sample = sampler.store_sample(context, &file_check, rule).await;
    }
    if context.is_overdue() {
        return Err(context.build_timeout_error());
    }
    let subject = if of == "batch" { "the batch".into() } else { format!("the result of `{of}`") };
    let Some(quarantine) = check.quarantine.as_ref().filter(|_| !report.verdict.is_blocking()) else {
        return Ok(gate::build_check_result(&subject, report));
    };
    let flags = quarantine::flag_rows(check, &file_check, |rule| report.rules[rule].as_f64() > Some(0.0))?;
    let (parts, rejected) = quarantine::split_parts(context, &manifest.parts, files, &flags).await?;
    let (violating_count, batch_rows) = (rejected.row_count(), manifest.row_count());
    let split = Split { kept: Manifest { parts, ..manifest.clone() }, rejected, violating_count, batch_rows };
    quarantine::deliver_split(context, quarantine, &subject, split, report).await
}
