//! A pipeline's latest runs, each with its links, its error and its next command.

use std::{cmp::Reverse, collections::HashSet};

use jiff::Timestamp;
use lakegate_aws::Aws;
use lakegate_config::deployment::Deployment;
use lakegate_core::duration::DurationSeconds;
use lakegate_state::{
    advice::{format_advice, format_rerun_advice},
    report::Verdict,
    run::{NextAction, Outcome, Run, RunCompletion, RunSummary},
};
use serde::Serialize;

use super::{Mark, format_count, format_time};
use crate::output::format_duration;

/// The latest runs are listed whatever their outcome.
const MAX_LATEST_RUNS: usize = 5;
/// Earlier ones are listed if they failed or were skipped.
const MAX_EARLIER_RUNS: usize = 15;
const MAX_WARNED_RULES: usize = 5;

/// One listed run.
#[derive(Serialize)]
pub struct RunEntry {
    id: String,
    /// `None` while it is running.
    mark: Option<Mark>,
    outcome: String,
    /// Of a run that is not a batch.
    period: Option<String>,
    started: String,
    duration: Option<String>,
    attempt: u32,
    rows: Option<String>,
    /// Labels and `http` or `https` URLs.
    links: Vec<(String, String)>,
    error: Option<String>,
    advice: Option<String>,
}

/// The runs of one pipeline that the report lists, newest first.
#[derive(Default, Serialize)]
pub struct RunList {
    latest: Vec<RunEntry>,
    earlier: Vec<RunEntry>,
    /// The failed or skipped runs that neither list has.
    omitted_count: usize,
}

/// A job's URL comes from another service, so any other scheme is left out.
fn is_web_url(url: &str) -> bool {
    url.starts_with("https://") || url.starts_with("http://")
}

impl RunList {
    /// `summaries` has the most recently ended run first. `open_runs` replace their summaries.
    pub fn new(deployment: &Deployment, aws: &Aws, summaries: &[RunSummary], open_runs: &[&Run]) -> Self {
        let placeholder = RunCompletion::new(None, NextAction::Finished, Timestamp::MAX);
        let open: Vec<RunSummary> = open_runs
            .iter()
            .map(|run| RunSummary::from_run(run, run.completion.as_ref().unwrap_or(&placeholder)))
            .collect();
        let open_ids: HashSet<_> = open.iter().map(|summary| &summary.id).collect();
        let mut runs: Vec<&RunSummary> =
            open.iter().chain(summaries.iter().filter(|summary| !open_ids.contains(&summary.id))).collect();
        runs.sort_by_key(|run| Reverse(run.created));
        let build_entry = |run: &&RunSummary| {
            let is_replacement = |other: &RunSummary| {
                other.period.start == run.period.start
                    && other.completion.outcome == Outcome::Succeeded
                    && other.completion.at > run.completion.at
            };
            let is_replaced = !run.is_batch && summaries.iter().any(is_replacement);
            RunEntry::new(deployment, aws, run, run.completion == placeholder, is_replaced)
        };
        let (latest, earlier) = runs.split_at(runs.len().min(MAX_LATEST_RUNS));
        let mut unsuccessful = earlier.iter().filter(|run| Mark::from_summary(run) >= Mark::Skipped);
        Self {
            latest: latest.iter().map(build_entry).collect(),
            earlier: unsuccessful.by_ref().take(MAX_EARLIER_RUNS).map(build_entry).collect(),
            omitted_count: unsuccessful.count(),
        }
    }
}

impl RunEntry {
    fn new(deployment: &Deployment, aws: &Aws, run: &RunSummary, is_running: bool, is_replaced: bool) -> Self {
        let (completion, mark) = (&run.completion, (!is_running).then(|| Mark::from_summary(run)));
        let execution =
            run.execution.iter().map(|name| ("Execution".into(), aws.executions.format_url(&run.id.pipeline, name)));
        let format_job_label = |step: &str| if run.job_urls.len() == 1 { "Job".into() } else { format!("Job {step}") };
        let jobs = run.job_urls.iter().map(|(step, url)| (format_job_label(step), url.clone()));
        let outcome = match (mark, completion.next_action) {
            (None, _) => "running".into(),
            (_, NextAction::Held) => "held".into(),
            (_, NextAction::RetryAt(_)) => "retrying".into(),
            (_, NextAction::Abandoned) => "given up".into(),
            (Some(Mark::Warned), NextAction::Finished) => "warned".into(),
            (_, NextAction::Finished) => completion.outcome.to_string(),
        };
        let advice = match mark {
            None | Some(Mark::Passed | Mark::Warned) => None,
            Some(_) if is_replaced => Some("A later run for this period succeeded.".into()),
            Some(Mark::Failed) if completion.next_action != NextAction::Abandoned => {
                Some(format_advice(deployment, &run.id, completion))
            }
            Some(_) => (!run.is_batch).then(|| format_rerun_advice(deployment, &run.id, &run.period)),
        };
        Self {
            id: run.id.to_string(),
            mark,
            outcome,
            period: (!run.is_batch).then(|| run.period.format_label()),
            started: format_time(run.created),
            duration: mark.map(|_| format_duration(DurationSeconds::between(run.created, completion.at))),
            attempt: run.attempt,
            rows: run.rows.map(format_count),
            links: execution.chain(jobs).filter(|(_, url)| is_web_url(url)).collect(),
            error: describe_problem(run).map(|text| deployment.add_environment(&text)),
            advice,
        }
    }
}

/// Why `run` failed, was skipped or warned.
fn describe_problem(run: &RunSummary) -> Option<String> {
    if let Some(error) = &run.completion.error {
        let step = run.completion.failed_step.as_ref().map(|step| format!(" in {step}")).unwrap_or_default();
        return Some(format!("{}{step}: {}", error.kind.name(), error.message));
    }
    let mut warned = run.measures.iter().filter(|point| point.verdict == Verdict::Warn);
    let mut names: Vec<String> =
        warned.by_ref().take(MAX_WARNED_RULES).map(|point| format!("{} in {}", point.name, point.step)).collect();
    if let omitted_count @ 1.. = warned.count() {
        names.push(format!("and {omitted_count} more"));
    }
    run.skipped.clone().or((!names.is_empty()).then(|| format!("Warning: {}", names.join(", "))))
}
