//! Starts the first polls, and prints runs, steps, verdicts and trigger faults as their records change.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use jiff::Timestamp;
use lakegate_config::deployment::Pipeline;
use lakegate_core::{Error, Result};
use lakegate_runtime::records;
use lakegate_state::{
    keys,
    run::{Outcome, Run, StepRecord},
};
use serde_json::json;

use crate::{
    check::format_measures,
    client::DeploymentClient,
    inspect::RunRow,
    output::{colorize_word, indent_lines, print_stderr},
    proofs::format_comparisons,
    show::get_step_state,
};

const REFRESH_INTERVAL: Duration = Duration::from_millis(500);
/// A first poll is repeated while rows are not yet readable, instead of waiting for the schedule.
const MAX_FIRST_POLLS: usize = 15;
const FIRST_POLL_INTERVAL: Duration = Duration::from_secs(2);

/// Runs until an error that is not transient.
pub async fn print_progress(client: &DeploymentClient) -> Result<()> {
    let polled = client.deployment.pipelines.values().filter(|pipeline| pipeline.enabled && is_polled(pipeline));
    let first_polls = futures::future::join_all(polled.map(async |pipeline| {
        if let Err(error) = run_first_poll(client, pipeline).await {
            print_stderr(format!("warning: the first poll of `{}` failed: {error}", pipeline.name()));
        }
    }));
    let watch = async {
        let mut printer = ProgressPrinter::default();
        loop {
            match printer.print_changes(client).await {
                Err(error) if !error.kind.is_transient() => return Err::<(), Error>(error),
                Ok(()) | Err(_) => tokio::time::sleep(REFRESH_INTERVAL).await,
            }
        }
    };
    futures::try_join!(async { Ok(first_polls.await) }, watch).map(drop)
}

/// Whether the trigger of `pipeline` has `every`.
pub fn is_polled(pipeline: &Pipeline) -> bool {
    pipeline.trigger.as_ref().is_some_and(|trigger| trigger.get_poll_interval().is_some())
}

async fn run_first_poll(client: &DeploymentClient, pipeline: &Pipeline) -> Result<()> {
    let function = crate::poll::select_function(client, pipeline)?;
    let (function, pipeline) = (client.deployment.format_function_name(function), pipeline.name());
    for _ in 0..MAX_FIRST_POLLS {
        let response = client.functions.invoke_function(&function, &json!({"pipeline": pipeline})).await?;
        match response["result"].as_str() {
            Some("waiting") => tokio::time::sleep(FIRST_POLL_INTERVAL).await,
            Some("idle") => {
                print_stderr(format!("{pipeline}: nothing new to deliver"));
                return Ok(());
            }
            // The records show a run or a fault.
            _ => return Ok(()),
        }
    }
    print_stderr(format!("{pipeline}: rows are waiting for `min_rows` or for an open transaction"));
    Ok(())
}

#[derive(Default)]
struct ProgressPrinter {
    /// By key, the modification time and size of each settled run's record. `retry` changes them.
    settled_runs: HashMap<String, (Timestamp, u64)>,
    printed_events: HashSet<String>,
    /// By pipeline, the message of its trigger's current fault.
    faults: HashMap<String, String>,
}

impl ProgressPrinter {
    async fn print_changes(&mut self, client: &DeploymentClient) -> Result<()> {
        let aws = &client.aws;
        for object in aws.objects().list_objects(&aws.store.format_url(keys::RUNS), usize::MAX).await? {
            let version = (object.modified, object.bytes);
            if self.settled_runs.get(&object.key) == Some(&version) {
                continue;
            }
            let Some(run) = aws.store.get_record::<Run>(&object.key).await? else { continue };
            self.print_run(client, &run);
            if run.completion.is_some_and(|completion| completion.settled) {
                self.settled_runs.insert(object.key, version);
            }
        }
        for name in client.deployment.pipelines.keys() {
            let Some(fault) = records::load_state(aws, name).await?.fault else {
                self.faults.remove(name);
                continue;
            };
            if self.faults.insert(name.clone(), fault.error.message.clone()).as_ref() != Some(&fault.error.message) {
                print_stderr(format!("{name}: trigger {}: {}", colorize_word("failed", 0), fault.error));
            }
        }
        Ok(())
    }

    fn print_run(&mut self, client: &DeploymentClient, run: &Run) {
        let (id, attempt) = (&run.id, run.attempt);
        let mut print_once = |event: &str, text: String| {
            if self.printed_events.insert(format!("{id} {attempt} {event}")) {
                print_stderr(text);
            }
        };
        let suffix = if attempt > 1 { format!(", attempt {attempt}") } else { String::new() };
        print_once("start", format!("{id} started for {}{suffix}", run.period.format_label()));
        for step in run.steps.iter().filter(|step| step.attempt == attempt) {
            let state = get_step_state(run, step);
            print_once(&format!("{} {state}", step.id), format_step(run, step, state));
        }
        let Some(completion) = &run.completion else { return };
        let mut lines = vec![format!("{id} {}", colorize_word(RunRow::from_run(run).outcome, 0))];
        lines.extend(run.warnings.iter().chain(&run.skipped).map(|text| indent_lines(text, 4)));
        if completion.outcome == Outcome::Failed {
            lines.extend(completion.error.iter().map(|error| indent_lines(&error.message, 4)));
            lines.push(indent_lines(lakegate_state::advice::format_advice(&client.deployment, id, completion), 4));
        }
        print_once("end", lines.join("\n"));
    }
}

fn format_step(run: &Run, step: &StepRecord, state: &str) -> String {
    let values: String = step.values.iter().map(|(name, value)| format!("  {name}={value}")).collect();
    let mut lines = vec![format!("  {} {}/{}{values}", colorize_word(state, 8), run.id.pipeline, step.id)];
    if state != "running" {
        lines.extend(step.report.iter().map(|report| indent_lines(format_measures(report), 4)));
        lines.extend((!step.comparisons.is_empty()).then(|| indent_lines(format_comparisons(&step.comparisons), 4)));
    }
    lines.join("\n")
}
