//! `run`, `backfill` and `retry`: commands that start executions and follow them.

use std::{collections::HashSet, time::Duration};

use futures::{StreamExt, TryStreamExt};
use indexmap::IndexMap;
use indicatif::{ProgressBar, ProgressStyle};
use jiff::Timestamp;
use lakegate_config::{
    deployment::Pipeline,
    period::{Period, parse_date},
};
use lakegate_core::{Error, Result, duration::DurationSeconds, value::Scalar};
use lakegate_runtime::{journal, records, recovery};
use lakegate_state::{
    resume::RetryOptions,
    run::{Outcome, Run},
};
use serde_json::json;

use crate::{
    arguments::Backfill,
    client::DeploymentClient,
    inspect::RunRow,
    output::{self, ExitStatus, Output, colorize_word},
    recovery::describe_removal,
    show,
};

const BACKFILL_LIMIT: usize = 10_000;

fn get_startable_pipeline<'a>(client: &'a DeploymentClient, name: &str) -> Result<&'a Pipeline> {
    let pipeline = client.deployment.get_pipeline(name)?;
    if pipeline.metadata.has_batches {
        return Err(Error::invalid(format!("`{name}` runs only when a poll finds new rows or changes"))
            .with_fix(format!("poll now with `{}`", client.deployment.format_command(format!("poll {name}")))));
    }
    Ok(pipeline)
}

fn resolve_params(
    client: &DeploymentClient,
    pipeline: &Pipeline,
    overrides: Vec<(String, Scalar)>,
) -> Result<IndexMap<String, Scalar>> {
    let params = pipeline.metadata.resolve_params(&overrides.into_iter().collect())?;
    lakegate_config::validate_params(&client.deployment, pipeline, &params).map(|()| params)
}

async fn launch_manual_run(
    client: &DeploymentClient,
    pipeline: &Pipeline,
    cause: &str,
    period: Period,
    params: &IndexMap<String, Scalar>,
) -> Result<Run> {
    let now = Timestamp::now();
    let id = client.aws.generate_run_id(
        pipeline.name(),
        now,
        &format!("{cause} {now} {} {}", period.start, std::process::id()),
    );
    records::launch_run(&client.aws, Run::new(id, cause.into(), period, params.clone(), now))
        .await
        .map_err(|error| client.explain_missing_bucket(error))
}

/// `lakegate run`.
pub async fn run_pipeline(
    client: &DeploymentClient,
    name: &str,
    date: Option<String>,
    params: Vec<(String, Scalar)>,
    waits: bool,
    output: Output,
) -> Result<ExitStatus> {
    let pipeline = get_startable_pipeline(client, name)?;
    let period = pipeline.metadata.calendar.resolve_period(date.as_deref(), Timestamp::now())?;
    let run =
        launch_manual_run(client, pipeline, "lakegate run", period, &resolve_params(client, pipeline, params)?).await?;
    report_run(client, run, waits, output).await
}

/// `lakegate retry`.
pub async fn retry_run(
    client: &DeploymentClient,
    name: &str,
    options: &RetryOptions,
    waits: bool,
    output: Output,
) -> Result<ExitStatus> {
    let (pipeline, id) = client.resolve_run(name).await?;
    let retried =
        client.invoke_command(async |invocation| recovery::retry_run(invocation, pipeline, &id, options).await).await?;
    for id in &retried.kept_ids {
        output::print_stderr(format!("Keeping `{id}`: it was edited, but had finished. `--from {id}` runs it again."));
    }
    describe_removal(&retried.removal).into_iter().for_each(output::print_stderr);
    report_run(client, retried.run, waits, output).await
}

/// Prints where `run` is, and follows it if `waits`.
pub async fn report_run(client: &DeploymentClient, run: Run, waits: bool, output: Output) -> Result<ExitStatus> {
    output::print_stderr(format!(
        "Started {} for {}\n{}",
        run.id,
        run.period.format_label(),
        client.aws.executions.format_console_url(&run)
    ));
    if !waits {
        output.print_result(&run, || run.id.to_string());
        return Ok(ExitStatus::Success);
    }
    follow_run(client, run, output).await
}

/// Prints the steps of `run` as they start and end, and then its result.
pub async fn follow_run(client: &DeploymentClient, run: Run, output: Output) -> Result<ExitStatus> {
    let spinner = output::start_spinner("Starting".into());
    let mut reported_steps: HashSet<(String, bool)> =
        run.steps.iter().filter(|step| step.has_succeeded()).map(|step| (step.id.clone(), true)).collect();
    let narrate = |run: &Run| {
        for step in run.steps.iter().filter(|step| {
            step.attempt == run.attempt && reported_steps.insert((step.id.clone(), step.has_succeeded()))
        }) {
            let line = format!("  {} {}", colorize_word(show::get_step_state(run, step), 8), step.id);
            spinner.suspend(|| output::print_stderr(line));
        }
        let running = run.steps.iter().filter(|step| show::get_step_state(run, step) == "running");
        spinner.set_message(running.map(|step| step.id.as_str()).collect::<Vec<_>>().join(", "));
    };
    let run = wait_for_run(client, &run, narrate).await;
    spinner.finish_and_clear();
    let run = run?;
    output.print_result(&run, || show::describe_run(client, &run));
    Ok(ExitStatus::from_success(has_succeeded(&run)))
}

/// A skipped run did not pass its gate, so `lakegate run … && next` must stop there too.
fn has_succeeded(run: &Run) -> bool {
    run.completion.as_ref().is_some_and(|completion| completion.outcome == Outcome::Succeeded)
}

async fn wait_for_run(client: &DeploymentClient, started: &Run, mut watch: impl FnMut(&Run)) -> Result<Run> {
    let mut pause = Duration::from_millis(100);
    loop {
        match records::load_run(&client.aws, &started.id).await {
            Ok(run) => {
                watch(&run);
                // Once it is settled, the next command sees all of its effects.
                if run.completion.as_ref().is_some_and(|completion| {
                    completion.settled
                        || DurationSeconds::between(completion.at, Timestamp::now()) > DurationSeconds(20)
                }) {
                    return Ok(run);
                }
            }
            Err(error) if error.kind.is_transient() => output::print_stderr(&error),
            Err(error) => return Err(error),
        }
        tokio::time::sleep(pause).await;
        pause = pause.mul_f32(1.2).min(Duration::from_secs(3));
    }
}

/// `lakegate backfill`.
pub async fn backfill_periods(client: &DeploymentClient, range: Backfill, output: Output) -> Result<ExitStatus> {
    let pipeline = get_startable_pipeline(client, &range.pipeline)?;
    let params = resolve_params(client, pipeline, range.params)?;
    let (first, last) = (parse_date(&range.from)?, parse_date(&range.to)?);
    let per_day = if pipeline.metadata.calendar.covers.is_hourly() { 24 } else { 1 };
    if first > last {
        return Err(Error::invalid(format!("--from {first} is after --to {last}")).with_fix("swap them"));
    }
    if first.duration_until(last).as_hours() / 24 * per_day >= BACKFILL_LIMIT as i64 {
        return Err(Error::invalid(format!("{first} to {last} is over {BACKFILL_LIMIT} periods"))
            .with_fix("check --from and --to"));
    }
    let mut periods = pipeline.metadata.calendar.list_periods(first, last, Timestamp::now())?;
    if periods.is_empty() {
        return Err(Error::invalid(format!("no tick that has passed covers {first} to {last}"))
            .with_fix("`lakegate run --date` runs any one date"));
    }
    let active_runs: Vec<Run> = client
        .load_open_runs()
        .await?
        .into_iter()
        .filter(|run| run.id.pipeline == pipeline.name() && run.completion.is_none())
        .collect();
    let mut latest = std::collections::HashMap::new();
    for summary in journal::read_summaries(&client.aws, pipeline.name(), usize::MAX, |_| false).await? {
        latest.entry(summary.period.start).or_insert(summary.completion.outcome);
    }
    let all = periods.len();
    periods.retain(|period| latest.get(&period.start) != Some(&Outcome::Succeeded));
    let left_out = all - periods.len();
    output::print_stderr(format!("{} to run; {left_out} have already succeeded", periods.len()));

    let style = ProgressStyle::with_template("{bar:30} {pos}/{len}, {eta} left").map_err(Error::internal)?;
    let bar = ProgressBar::new(periods.len() as u64).with_style(style);
    let one = async |period: Period| {
        // After an interrupted backfill, its runs are picked up and not doubled.
        let started = match active_runs.iter().find(|run| run.period.start == period.start) {
            Some(run) => run.clone(),
            None => launch_manual_run(client, pipeline, "lakegate backfill", period, &params).await?,
        };
        let run = wait_for_run(client, &started, |_| {}).await?;
        bar.suspend(|| {
            output::print_stderr(format!(
                "  {} {}",
                colorize_word(RunRow::from_run(&run).outcome, 9),
                run.period.format_label()
            ))
        });
        bar.inc(1);
        Ok::<_, Error>(run)
    };
    // Each period is judged by those before it, so they must have ended.
    let concurrency = if pipeline.has_usual_bound() { 1 } else { range.concurrency.into() };
    let mut runs: Vec<Run> =
        futures::stream::iter(periods).map(one).buffer_unordered(concurrency).try_collect().await?;
    bar.finish_and_clear();
    runs.sort_by_key(|run| run.period.start);
    let rows: Vec<RunRow> = runs.iter().map(RunRow::from_run).collect();
    output.print_result(&json!({"runs": rows, "left_out": left_out}), || RunRow::format_table(&rows));
    Ok(ExitStatus::from_success(runs.iter().all(has_succeeded)))
}
