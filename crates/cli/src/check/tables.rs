//! `check` on live tables: one that the arguments name, or those of a pipeline.

use std::time::Duration;

use indexmap::IndexMap;
use jiff::Timestamp;
use lakegate_config::{
    Document,
    deployment::{CheckedTable, Deployment, QueryStep, ReadySubject, Route, Step},
    file::{Check, Rule, Samples},
};
use lakegate_connector::engine::SqlEngine;
use lakegate_core::{
    Error, ErrorKind, Result,
    error::Cause,
    value::{Value, Values},
};
use lakegate_quality::{CheckPlan, Measurements, RuleEvaluator, SAMPLE_ROWS, Scope};
use lakegate_query::{QueryRunner, TableCheck};
use lakegate_runtime::gate::find_breached_rules;
use lakegate_sql::{Sql, SqlWriter};
use lakegate_state::{progress::PartialResults, run::RunId};
use tokio::time::Instant;

use super::{
    live::{LiveRunner, LiveTable},
    result::{CheckResult, Findings, parse_sample},
};
use crate::{
    arguments::{CheckArguments, GlobalOptions},
    interrupt, output,
};

const BISECTION_TIMEOUT: Duration = Duration::from_secs(30);

/// Evaluates the rules file `rules` on the table that `arguments` name.
pub async fn check_table(
    project: &GlobalOptions,
    arguments: &CheckArguments,
    rules: &Document,
    reads_samples: bool,
) -> Result<Findings> {
    let table = LiveTable::open(project, &arguments.table).await?;
    let rules = rules.parse_table_rules(table.dialect())?;
    let scope = table.build_scope(&rules);
    let evaluator = RuleEvaluator { at: scope.now, allow_empty: arguments.allow_empty, history: None };
    examine_table(TableCheck { runner: &table.runner, scope: &scope, samples: None }, &evaluator, reads_samples).await
}

async fn examine_table(
    check: TableCheck<'_, LiveRunner>,
    evaluator: &RuleEvaluator<'_>,
    reads_samples: bool,
) -> Result<Findings> {
    let mut known = PartialResults::default();
    let (plan, measurements) = match measure_table(&check, &mut known).await {
        Err(error) => return Err(name_failing_rule(&check, error).await),
        Ok(measured) => measured,
    };
    let mut findings = Findings::new(evaluator.build_report(check.scope, &measurements)?);
    let mut breached = find_breached_rules(&findings.report);
    for index in &breached {
        let sql = plan.render_failing_rows(*index).or_else(|| plan.render_failing_keys(*index));
        findings.evidence[*index].sql = sql.map(|sql| sql.inline_parameters(check.scope.dialect)).transpose()?;
    }
    breached.retain(|_| reads_samples && !matches!(check.samples, Some(Samples::Off)));
    for (index, query) in breached.iter().zip(check.render_samples(&plan, &breached, &mut known).await?) {
        // A list of columns may leave out the key on purpose.
        let keys = plan.render_failing_keys(*index).filter(|_| !matches!(check.samples, Some(Samples::Columns(_))));
        let keys = keys.map(|sql| Sql { text: format!("{} LIMIT {SAMPLE_ROWS}", sql.text), ..sql });
        if let Some(query) = query.or(keys).filter(|_| !interrupt::is_interrupted()) {
            findings.evidence[*index].samples = parse_sample(check.runner.read_sample("", &query).await);
        }
    }
    Ok(findings)
}

async fn measure_table<'a, Runner: QueryRunner>(
    check: &TableCheck<'a, Runner>,
    known: &mut PartialResults,
) -> Result<(CheckPlan<'a>, Measurements), Runner::Error> {
    let plan = check.build_plan(known).await?;
    check.measure_rules(&plan, known).await.map(|measurements| (plan, measurements))
}

/// Adds the rule to an engine's `error`, since one query measures them all. Only where queries are not billed.
async fn name_failing_rule(check: &TableCheck<'_, LiveRunner>, error: Error) -> Error {
    let Scope { rules, .. } = check.scope;
    if error.kind != ErrorKind::QueryFailed || matches!(check.runner.engine, SqlEngine::Asynchronous(..)) {
        return error;
    }
    let deadline = check.runner.deadline.replace(Instant::now() + BISECTION_TIMEOUT);
    let reproduces = async |rules: &[Rule]| {
        let scope = Scope { rules, table: check.scope.table.clone(), zone: check.scope.zone.clone(), ..*check.scope };
        let check = TableCheck { runner: check.runner, scope: &scope, samples: None };
        measure_table(&check, &mut PartialResults::default()).await.is_err_and(|other| other == error)
    };
    let mut range = 0..rules.len();
    while range.len() > 1 {
        let middle = range.start + range.len() / 2;
        range = if reproduces(&rules[range.start..middle]).await { range.start..middle } else { middle..range.end };
    }
    // The table or the filter is the cause if a bare count fails too.
    let count: Vec<Rule> = serde_json::from_str(r#"[{"row_count": {}}]"#).unwrap_or_default();
    let is_cause = reproduces(&rules[range.clone()]).await && !reproduces(&count).await;
    check.runner.deadline.set(deadline);
    let context = format!("rule {}", Rule::generate_names(rules).swap_remove(range.start));
    if is_cause && !error.message.starts_with(&context) { error.with_context(context) } else { error }
}

/// One check of a pipeline, or one item of a `for_each`.
struct PipelineCheck<'a> {
    id: String,
    step: &'a Step,
    check: Check,
    table: CheckedTable<'a>,
    values: Values,
}

/// Evaluates the table checks of the pipeline `name`. An error in one does not stop the others.
pub async fn check_pipeline(
    deployment: &Deployment,
    name: &str,
    arguments: &CheckArguments,
    reads_samples: bool,
) -> Result<Vec<CheckResult>> {
    let (pipeline, now) = (deployment.get_pipeline(name)?, Timestamp::now());
    let metadata = &pipeline.metadata;
    let period = metadata.calendar.resolve_period(arguments.table.date.as_deref(), now)?;
    let params = metadata.resolve_params(&arguments.params.iter().cloned().collect())?;
    lakegate_config::validate_params(deployment, pipeline, &params)?;
    let values = metadata.build_run_values(&RunId::new("", name, now, "").id, &period, &params)?;
    let mut runners = IndexMap::new();
    let mut results = Vec::new();
    for PipelineCheck { id, step, check, table, values } in
        select_checks(name, &pipeline.list_leaves(), arguments.step.as_deref(), &values)?
    {
        if !runners.contains_key(table.connection) {
            let connection = &deployment.connections[table.connection];
            runners.insert(table.connection, LiveRunner::open(table.connection, connection, Some(deployment)).await);
        }
        let findings = async {
            let runner = runners[table.connection].as_ref().map_err(|error| error.clone())?;
            runner.deadline.set(Instant::now() + step.timeout.to_signed_duration().unsigned_abs());
            let dialect = runner.engine.dialect();
            let scope = Scope {
                dialect,
                table: SqlWriter::new(dialect, &values).render_table(table.name)?,
                filter: check.filter.as_ref(),
                rules: &check.rules,
                values: &values,
                zone: metadata.calendar.get_zone()?,
                now,
            };
            let allow_empty = check.allow_empty || arguments.allow_empty;
            let evaluator = RuleEvaluator { at: period.tick.unwrap_or(now), allow_empty, history: None };
            let check = TableCheck { runner, scope: &scope, samples: check.samples.as_ref() };
            examine_table(check, &evaluator, reads_samples).await
        };
        let findings = findings.await.map_err(|error| match error.cause {
            Some(Cause::MissingTemplateValue) => {
                error.with_fix("only a run has that value; select another check with --step")
            }
            _ => error,
        });
        if let (true, Err(error)) = (interrupt::is_interrupted(), &findings) {
            return Err(error.clone());
        }
        let subject = table.name.render(&values).unwrap_or(table.name.0.clone());
        results.push(CheckResult { subject, step: Some(id), findings });
    }
    Ok(results)
}

/// The checks of `steps`. A `ready` step is among them only if `selected_id` names it, since waiting is no breach.
fn select_checks<'a>(
    pipeline: &str,
    steps: &[&'a Step],
    selected_id: Option<&str>,
    values: &Values,
) -> Result<Vec<PipelineCheck<'a>>> {
    let (mut checks, mut selectable_ids) = (Vec::new(), Vec::new());
    for step in steps.iter().copied() {
        let mut add_check = |id, check, table, item: Option<Value>| {
            let values = values.clone().into_iter().chain(item.map(|item| ("item".into(), item))).collect();
            if selected_id.is_none_or(|selected| selected == step.id) {
                checks.push(PipelineCheck { id, step, check, table, values });
            }
        };
        match step.action.route() {
            Some(Route::Query(QueryStep::Check(check, table))) => {
                add_check(step.id.clone(), check.clone(), table, None)
            }
            Some(Route::Query(QueryStep::ForEach(each))) => {
                let (Some(connection), Some(name)) = (&each.check.connection, &each.check.table) else { continue };
                for item in &each.items {
                    let table = CheckedTable { connection, name };
                    add_check(step.format_item_id(item), each.check.clone(), table, Some(Value::Scalar(item.clone())));
                }
            }
            Some(Route::Query(QueryStep::Ready(ready, ReadySubject::Table(table)))) if selected_id.is_some() => {
                add_check(step.id.clone(), ready.to_check(), table, None);
            }
            Some(Route::Query(QueryStep::Ready(_, ReadySubject::Table(_)))) => {
                output::print_stderr(format!("Not run: `{0}` waits for data. `--step {0}` tests it once.", step.id));
            }
            Some(Route::Check(_)) if selected_id.is_none() => {
                output::print_stderr(format!("Not run: `{}` checks files that only a run has.", step.id));
                continue;
            }
            _ => continue,
        }
        selectable_ids.push(step.id.as_str());
    }
    if checks.is_empty() {
        let id = selected_id.map(|id| format!(" with the id `{id}`")).unwrap_or_default();
        return Err(Error::invalid(format!("`{pipeline}` has no check on a table{id}")).with_fix(
            if selectable_ids.is_empty() {
                "try rules on any table with --connection, --table and --rules".into()
            } else {
                format!("pass --step with one of {}", selectable_ids.join(", "))
            },
        ));
    }
    Ok(checks)
}
