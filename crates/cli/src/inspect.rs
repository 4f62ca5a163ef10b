//! `runs`, and the rows of any list of runs.

use std::cmp::Reverse;

use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use lakegate_core::Result;
use lakegate_runtime::journal;
use lakegate_state::{
    report::Verdict,
    run::{Run, RunCompletion, RunSummary},
};
use serde::Serialize;

use crate::{
    client::DeploymentClient,
    output::{self, ExitStatus, Output, format_age, format_optional},
};

/// A run in a list.
#[derive(Serialize)]
pub struct RunRow {
    pub run: String,
    pipeline: String,
    date: String,
    pub started: Timestamp,
    pub outcome: String,
    pub rows: Option<u64>,
    pub verdict: Option<Verdict>,
    #[serde(skip)]
    pub completion: Option<RunCompletion>,
}

impl RunRow {
    /// The table row of `run`.
    pub fn from_run(run: &Run) -> Self {
        Self {
            run: run.id.to_string(),
            pipeline: run.id.pipeline.clone(),
            date: run.period.format_label(),
            started: run.created,
            outcome: run.completion.as_ref().map_or("running".into(), |completion| completion.outcome.to_string()),
            rows: run.get_row_count(),
            verdict: run.get_verdict(),
            completion: run.completion.clone(),
        }
    }

    fn from_summary(summary: RunSummary) -> Self {
        Self {
            run: summary.id.to_string(),
            pipeline: summary.id.pipeline,
            date: summary.period.format_label(),
            started: summary.created,
            outcome: summary.completion.outcome.to_string(),
            rows: summary.rows,
            verdict: summary.verdict,
            completion: Some(summary.completion),
        }
    }

    /// Aligns `rows` in columns.
    pub fn format_table(rows: &[Self]) -> String {
        let cells = |row: &Self| {
            vec![
                row.run.clone(),
                row.date.clone(),
                format_age(row.started),
                row.outcome.clone(),
                format_optional(row.rows),
                format_optional(row.verdict),
            ]
        };
        output::format_table(
            &["RUN", "FOR", "STARTED", "OUTCOME", "ROWS", "VERDICT"],
            &rows.iter().map(cells).collect::<Vec<_>>(),
        )
    }
}

/// The `limit` runs of `pipeline` that were started last, newest first.
pub async fn load_latest_runs(
    client: &DeploymentClient,
    pipeline: &str,
    open: &[Run],
    limit: usize,
) -> Result<Vec<RunRow>> {
    let ended = journal::read_summaries(&client.aws, pipeline, limit, |summaries| summaries.len() >= limit).await?;
    Ok(merge_runs(pipeline, open, ended, limit))
}

/// The latest `limit` runs of `pipeline`, where an `open` one replaces its summary in `ended`.
pub fn merge_runs(pipeline: &str, open: &[Run], ended: Vec<RunSummary>, limit: usize) -> Vec<RunRow> {
    let open = open.iter().filter(|run| run.id.pipeline == pipeline);
    let ended = ended.into_iter().filter(|summary| !open.clone().any(|run| run.id == summary.id));
    let mut rows: Vec<RunRow> = open.clone().map(RunRow::from_run).chain(ended.map(RunRow::from_summary)).collect();
    rows.sort_by_key(|row| Reverse(row.started));
    rows.truncate(limit);
    rows
}

/// `lakegate runs`.
pub async fn list_runs(
    client: &DeploymentClient,
    pipeline: Option<String>,
    limit: usize,
    output: Output,
) -> Result<ExitStatus> {
    let pipelines = match &pipeline {
        Some(name) => vec![client.deployment.get_pipeline(name)?],
        None => client.deployment.pipelines.values().collect(),
    };
    let open = client.load_open_runs().await?;
    let lists =
        futures::stream::iter(pipelines).map(|pipeline| load_latest_runs(client, pipeline.name(), &open, limit));
    let mut rows: Vec<RunRow> = lists.buffered(16).try_concat().await?;
    rows.sort_by_key(|row| Reverse(row.started));
    rows.truncate(limit);
    output.print_result(&rows, || RunRow::format_table(&rows));
    Ok(ExitStatus::Success)
}
