//! `poll`: makes the deployed function look for work now, and follows the run that it starts.

use lakegate_config::deployment::{Function, Pipeline};
use lakegate_core::{Error, Result};
use lakegate_runtime::records;
use lakegate_state::run::RunId;
use serde_json::{Value, json};

use crate::{
    client::DeploymentClient,
    output::{self, ExitStatus, Output},
    status::{PipelineStatus, load_status},
};

/// `lakegate poll`.
pub async fn poll_pipeline(client: &DeploymentClient, name: &str, waits: bool, output: Output) -> Result<ExitStatus> {
    let pipeline = client.deployment.get_pipeline(name)?;
    let function = client.deployment.format_function_name(select_function(client, pipeline)?);
    let spinner = output::start_spinner(format!("Polling {name}"));
    let response = client.functions.invoke_function(&function, &json!({"pipeline": name})).await;
    spinner.finish_and_clear();
    let response = response?;
    let started = response.as_array().map_or(std::slice::from_ref(&response["detail"]), Vec::as_slice);
    let mut ids: Vec<RunId> = started.iter().filter_map(Value::as_str).filter_map(RunId::parse).collect();
    if ids.is_empty() {
        let status = load_status(client, pipeline, &client.load_open_runs().await?).await?;
        // A scheduled poll was first, and its run is the one to wait for.
        ids.extend(
            status.last_run.iter().filter(|run| run.outcome == "running").filter_map(|run| RunId::parse(&run.run)),
        );
        if ids.is_empty() {
            return Ok(explain_no_run(client, &status, &response, output));
        }
    }
    let mut has_failed = false;
    for id in ids {
        let run = records::load_run(&client.aws, &id).await?;
        has_failed |= !matches!(crate::start::report_run(client, run, waits, output).await?, ExitStatus::Success);
    }
    Ok(ExitStatus::from_success(!has_failed))
}

/// Prints why the poll that gave `response` has no run to follow.
fn explain_no_run(client: &DeploymentClient, status: &PipelineStatus, response: &Value, output: Output) -> ExitStatus {
    let name = &status.pipeline;
    let is_stopped = matches!(response["result"].as_str(), Some("fault" | "busy")) && status.why.is_some();
    let text = match response["result"].as_str() {
        _ if status.paused_since.is_some() => {
            format!("{name} is paused. `{}` lets it go on.", client.deployment.format_command(format!("resume {name}")))
        }
        _ if status.state == "renaming" => format!("{name} waits for its rename, which takes up to five minutes."),
        _ if is_stopped => format!("{name} is {}\n{}", status.state, status.list_details().join("\n")),
        Some("busy") => format!("{name} is still settling its last batch. Poll again in a moment."),
        Some("waiting") => format!("{name} has new rows, which wait for `min_rows` or for an open transaction."),
        _ => format!("{name} has nothing new."),
    };
    let result = response["result"].as_str().unwrap_or("idle");
    output.print_result(&json!({"pipeline": name, "result": result, "why": status.why}), || text);
    ExitStatus::from_success(!is_stopped && result != "fault" && !matches!(status.state, "paused" | "renaming"))
}

/// The function that polls the trigger of `pipeline`.
pub fn select_function(client: &DeploymentClient, pipeline: &Pipeline) -> Result<Function> {
    let name = pipeline.name();
    // A disabled `new_rows` trigger only lacks its schedule.
    if !pipeline.enabled && (pipeline.changes().is_some() || pipeline.new_object().is_some()) {
        return Err(Error::invalid(format!("`{name}` is deployed with `enabled: false`, so a poll starts no run"))
            .with_fix("enable it and deploy"));
    }
    if pipeline.metadata.has_batches {
        return Ok(Function::Poll);
    }
    if pipeline.new_object().is_some() {
        return Ok(Function::Dispatch);
    }
    Err(Error::invalid(format!("`{name}` has no trigger that polls"))
        .with_fix(format!("start it with `{}`", client.deployment.format_command(format!("run {name}")))))
}
