//! Rules on a table, measured by its own engine.

use async_trait::async_trait;
use lakegate_columnar::RecordBatchSink;
use lakegate_config::{
    deployment::CheckedTable,
    file::{Check, Samples},
};
use lakegate_connector::engine::SqlEngine;
use lakegate_runtime::{StatementRunner, StepContext, StepOutcome, StepResult, gate};
use lakegate_sql::{Sql, SqlWriter};
use lakegate_state::progress::{CheckProgress, PartialResults};
use lakegate_state::report::CheckReport;

use crate::{QueryRunner, TableCheck};

/// Runs a `check` step on a table.
pub async fn run_check(
    context: &StepContext<'_>,
    check: &Check,
    table: CheckedTable<'_>,
) -> Result<StepResult, StepOutcome> {
    Ok(gate::build_check_result(
        &table.name.render(&context.values)?,
        evaluate_check(context, check, table, true).await?,
    ))
}

/// Measures and evaluates the rules of `check`, resuming from the step's progress.
pub async fn evaluate_check(
    context: &StepContext<'_>,
    check: &Check,
    table: CheckedTable<'_>,
    keeps_samples: bool,
) -> Result<CheckReport, StepOutcome> {
    let mut known = context.get_progress::<CheckProgress>()?.results.unwrap_or_default();
    let result = resume_check(context, check, table, keeps_samples, &mut known).await;
    if matches!(result, Err(StepOutcome::Wait(_))) {
        context.update_progress(|progress: &mut CheckProgress| progress.results = Some(known.clone())).await?;
    }
    result
}

async fn resume_check(
    context: &StepContext<'_>,
    check: &Check,
    table: CheckedTable<'_>,
    keeps_samples: bool,
    known: &mut PartialResults,
) -> Result<CheckReport, StepOutcome> {
    let statements = crate::engine::open_runner(context, table.connection).await?;
    let dialect = statements.engine.dialect();
    let table = SqlWriter::new(dialect, &context.values).render_table(table.name)?;
    let scope = gate::build_scope(context, check, dialect, table)?;
    let table_check = TableCheck { runner: &statements, scope: &scope, samples: check.samples.as_ref() };
    let plan = table_check.build_plan(known).await?;
    let measurements = table_check.measure_rules(&plan, known).await?;
    let history = gate::load_history(context, &check.rules).await?;
    let mut report =
        gate::build_evaluator(context, check.allow_empty, history.as_ref()).build_report(&scope, &measurements)?;
    let keeps_samples = keeps_samples && !matches!(check.samples, Some(Samples::Off));
    let breached = if keeps_samples { gate::find_sampled_rules(&check.rules, &report) } else { Vec::new() };
    let pending = breached.get(known.samples.len()..).unwrap_or_default();
    for (rule, query) in pending.iter().zip(table_check.render_samples(&plan, pending, known).await?) {
        let Some(query) = query else {
            known.samples.push(None);
            continue;
        };
        let lines = match statements.read_sample(&format!("sample {rule}"), &query).await {
            Ok(lines) => Ok(lines),
            Err(StepOutcome::Failed(error)) => Err(error),
            Err(wait) => return Err(wait),
        };
        known.samples.push(gate::store_sample(context, *rule, lines).await);
    }
    for (rule, sample) in breached.into_iter().zip(&known.samples) {
        report.rules[rule].sample.clone_from(sample);
    }
    Ok(report)
}

#[async_trait(?Send)]
impl QueryRunner for StatementRunner<'_> {
    type Error = StepOutcome;

    fn add_context(outcome: StepOutcome, context: &str) -> StepOutcome {
        if let StepOutcome::Failed(error) = outcome { error.with_context(context).into() } else { outcome }
    }

    fn engine(&self) -> &SqlEngine {
        &self.engine
    }

    fn get_deadline(&self) -> tokio::time::Instant {
        self.context.get_deadline()
    }

    async fn run_query(&self, purpose: &str, sql: &Sql, sink: &mut dyn RecordBatchSink) -> Result<(), StepOutcome> {
        StatementRunner::run_query(self, purpose, sql, sink).await
    }
}
