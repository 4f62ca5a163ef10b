//! What the report shows of one pipeline.

use lakegate_aws::Aws;
use lakegate_config::{
    deployment::{Deployment, Pipeline},
    file::Rule,
};
use lakegate_core::duration::DurationSeconds;
use lakegate_state::{
    reconcile::TableProof,
    run::{Run, RunSummary},
};
use serde::Serialize;

use super::{
    Mark,
    calendar::Calendar,
    chart::{Chart, Descriptions},
    format_count,
    runs::RunList,
    trend::Trend,
};
use crate::{
    output::{format_age, format_duration},
    status::PipelineStatus,
};

/// The runs in a pipeline's row of the overview.
const MAX_LATEST_MARKS: usize = 40;

/// A [`PipelineStatus`] as text.
#[derive(Serialize)]
pub struct StatusView {
    state: &'static str,
    /// A class of the style sheet.
    color: &'static str,
    pub needs_attention: bool,
    last_delivery: Option<String>,
    lag: Option<String>,
    reasons: Vec<String>,
}

impl StatusView {
    fn from_status(status: &PipelineStatus) -> Self {
        let color = match status.state {
            "held" | "failed" | "differs" => "failed",
            _ if status.needs_attention() => "warned",
            "ok" => "passed",
            "retrying" => "warned",
            "running" | "snapshot" => "running",
            _ => "skipped",
        };
        let mut reasons = status.list_details();
        if status.state == "unproven" {
            reasons.push("The last `reconcile` could not prove that every table equals its source.".into());
        }
        Self {
            state: status.state,
            color,
            needs_attention: status.needs_attention(),
            last_delivery: status.last_delivery.map(format_age),
            lag: (status.lag_seconds > 0).then(|| format_duration(DurationSeconds(status.lag_seconds))),
            reasons,
        }
    }
}

/// One pipeline. Its size does not depend on the number of runs.
#[derive(Serialize)]
pub struct Section {
    pipeline: String,
    pub status: StatusView,
    pub run_count: usize,
    summary: String,
    latest_marks: Vec<Mark>,
    trends: Vec<Trend>,
    run_list: RunList,
    calendar: Option<Calendar>,
    charts: Vec<Chart>,
    omitted_chart_count: usize,
    reconciled: Vec<TableProof>,
}

impl Section {
    /// The last `days` of `summaries`, which has the most recently ended run first.
    pub fn new(
        deployment: &Deployment,
        aws: &Aws,
        status: &PipelineStatus,
        mut summaries: Vec<RunSummary>,
        open_runs: &[Run],
        days: u16,
    ) -> Self {
        let name = &status.pipeline;
        if let Some(last) = summaries.iter().map(|summary| summary.period.date).max() {
            summaries.retain(|summary| summary.period.date.duration_until(last).as_hours() / 24 < i64::from(days));
        }
        let open_runs: Vec<&Run> = open_runs.iter().filter(|run| run.id.pipeline == *name).collect();
        let run_list = RunList::new(deployment, aws, &summaries, &open_runs);
        // The latest run of a period is the one that counts, and the sort is stable.
        summaries.sort_by_key(RunSummary::get_sort_time);
        summaries.dedup_by(|later, earlier| !later.is_batch && later.get_sort_time() == earlier.get_sort_time());
        let marks: Vec<Mark> = summaries.iter().map(Mark::from_summary).collect();
        let failed_count = marks.iter().filter(|mark| **mark == Mark::Failed).count();
        let descriptions = deployment.pipelines.get(name).map(collect_descriptions).unwrap_or_default();
        let (charts, omitted_chart_count) = Chart::build_charts(&summaries, &descriptions);
        Self {
            pipeline: name.clone(),
            status: StatusView::from_status(status),
            run_count: summaries.len(),
            summary: match &summaries[..] {
                [] => "no run has ended".into(),
                [only] => format!("1 run, for {}", only.period.date),
                [first, ..] => format!(
                    "{} runs since {}, {} failed",
                    format_count(summaries.len() as u64),
                    first.period.date,
                    format_count(failed_count as u64)
                ),
            },
            latest_marks: marks[marks.len().saturating_sub(MAX_LATEST_MARKS)..].to_vec(),
            trends: Trend::build_trends(&summaries),
            run_list,
            calendar: Calendar::from_summaries(&summaries),
            charts,
            omitted_chart_count,
            reconciled: status.reconciled.clone(),
        }
    }
}

/// Whether the runs that ended before `summaries` are all outside the last `days`, so that they need not be read.
pub fn covers_days(summaries: &[RunSummary], days: u16) -> bool {
    let latest_start = summaries.iter().map(|summary| summary.period.start).max();
    latest_start.zip(summaries.last()).is_some_and(|(start, oldest)| {
        DurationSeconds::between(oldest.completion.at, start) > DurationSeconds::from_days(i64::from(days) + 1)
    })
}

/// The journal does not repeat descriptions, so they are those of today's `pipeline`.
fn collect_descriptions(pipeline: &Pipeline) -> Descriptions {
    let mut descriptions = Descriptions::new();
    for step in pipeline.list_leaves() {
        let rules = step.action.rules();
        for (rule, name) in rules.iter().zip(Rule::generate_names(rules)) {
            let Some(description) = rule.format_description() else { continue };
            descriptions.extend(step.list_report_ids().into_iter().map(|id| ((id, name.clone()), description.clone())));
        }
    }
    descriptions
}
