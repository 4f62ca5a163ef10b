//! `pause` and `resume`: a flag in the pipeline's state, which needs no deploy and survives one.

use clap::Args;
use lakegate_config::deployment::{Deployment, Pipeline};
use lakegate_core::Result;
use lakegate_runtime::queue;
use serde::Serialize;

use crate::{
    client::DeploymentClient,
    output::{ExitStatus, Output},
};

/// The pipelines to pause or resume.
#[derive(Args)]
pub struct PipelineSelection {
    #[arg(value_name = "PIPELINE", required_unless_present = "all")]
    pipelines: Vec<String>,
    /// Every deployed pipeline
    #[arg(long, conflicts_with = "pipelines")]
    all: bool,
}

impl PipelineSelection {
    /// Fails on an unknown name, before any pipeline is changed.
    fn resolve_pipelines<'a>(&self, deployment: &'a Deployment) -> Result<Vec<&'a Pipeline>> {
        if self.all {
            return Ok(deployment.pipelines.values().collect());
        }
        self.pipelines.iter().map(|name| deployment.get_pipeline(name)).collect()
    }
}

#[derive(Serialize)]
struct PauseResult<'a> {
    pipeline: &'a str,
    paused: bool,
    /// False if it was in that state already.
    changed: bool,
    /// The queued runs that `resume` started.
    started: Vec<String>,
}

impl PauseResult<'_> {
    fn format_lines(&self) -> String {
        let state = match (self.paused, self.changed) {
            (true, true) => "is paused",
            (true, false) => "was already paused",
            (false, true) => "is resumed",
            (false, false) => "was not paused",
        };
        self.started.iter().fold(format!("{} {state}.", self.pipeline), |text, run| format!("{text}\n  started {run}"))
    }
}

/// `lakegate pause`.
pub async fn pause_pipelines(
    client: &DeploymentClient,
    selection: &PipelineSelection,
    output: Output,
) -> Result<ExitStatus> {
    let mut results = Vec::new();
    for pipeline in selection.resolve_pipelines(&client.deployment)? {
        let changed =
            client.invoke_command(async |invocation| queue::pause_pipeline(invocation, pipeline).await).await?;
        results.push(PauseResult { pipeline: pipeline.name(), paused: true, changed, started: Vec::new() });
    }
    let names = if selection.all { "--all".into() } else { selection.pipelines.join(" ") };
    let command = client.deployment.format_command(format!("resume {names}"));
    print_results(&results, Some(format!("Runs in flight finish. New work waits for `{command}`.")), output)
}

/// `lakegate resume`.
pub async fn resume_pipelines(
    client: &DeploymentClient,
    selection: &PipelineSelection,
    output: Output,
) -> Result<ExitStatus> {
    let mut results = Vec::new();
    for pipeline in selection.resolve_pipelines(&client.deployment)? {
        let (changed, started) =
            client.invoke_command(async |invocation| queue::resume_pipeline(invocation, pipeline).await).await?;
        let started = started.iter().map(ToString::to_string).collect();
        results.push(PauseResult { pipeline: pipeline.name(), paused: false, changed, started });
    }
    let has_started = results.iter().any(|result| !result.started.is_empty());
    print_results(&results, has_started.then(|| "Any other queued runs start as these end.".into()), output)
}

fn print_results(results: &[PauseResult], footer: Option<String>, output: Output) -> Result<ExitStatus> {
    output.print_result(&results, || {
        results.iter().map(PauseResult::format_lines).chain(footer).collect::<Vec<_>>().join("\n")
    });
    Ok(ExitStatus::Success)
}
