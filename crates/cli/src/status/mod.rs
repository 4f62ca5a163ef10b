//! `status`.

mod gaps;
mod pipeline;

use futures::{StreamExt, TryStreamExt};
use lakegate_core::{Result, duration::DurationSeconds};

pub use self::pipeline::{PipelineStatus, load_status};
use crate::{
    capture,
    client::DeploymentClient,
    output::{self, ExitStatus, Output, format_age, format_duration, format_optional, indent_lines},
};

/// The arguments of `lakegate status`.
#[derive(clap::Args)]
pub struct StatusArguments {
    /// Only these pipelines
    pipelines: Vec<String>,
    /// Exit with 1 if a pipeline needs attention, or nothing is deployed
    #[arg(long)]
    check: bool,
    /// With --check, a lag above this needs attention too, unless the pipeline is paused or off
    #[arg(long, value_name = "DURATION", requires = "check", value_parser = parse_duration)]
    max_lag: Option<DurationSeconds>,
}

fn parse_duration(text: &str) -> Result<DurationSeconds, &'static str> {
    text.parse().map_err(|_| "write a length of time, such as 30m or 2h")
}

/// The status of each deployed pipeline, followed by those that only the file has.
pub async fn load_statuses(client: &DeploymentClient) -> Result<Vec<PipelineStatus>> {
    let mut statuses = Vec::new();
    if client.is_deployed {
        let open = client.load_open_runs().await?;
        let reads = futures::stream::iter(client.deployment.pipelines.values())
            .map(|pipeline| load_status(client, pipeline, &open));
        statuses = reads.buffered(16).try_collect().await?;
    }
    let local_names = client.local.iter().flat_map(|local| local.pipelines.keys());
    for name in local_names.filter(|name| !client.is_deployed || !client.deployment.pipelines.contains_key(*name)) {
        statuses.push(PipelineStatus {
            pipeline: name.clone(),
            state: "not deployed",
            needs_attention: !client.is_deployed,
            differs_from_file: true,
            ..PipelineStatus::default()
        });
    }
    Ok(statuses)
}

/// `lakegate status`.
pub async fn print_status(client: DeploymentClient, arguments: StatusArguments, output: Output) -> Result<ExitStatus> {
    let client = &client.select_pipelines(&arguments.pipelines)?;
    let (mut all, mut warnings) = (load_statuses(client).await?, Vec::new());
    if !client.is_deployed {
        output::print_stderr(format!("warning: {}", client.build_not_deployed_error()));
    } else if arguments.pipelines.is_empty() {
        warnings = capture::list_abandoned_slots(client).await?;
    }
    for status in all.iter_mut().filter(|status| !matches!(status.state, "paused" | "off")) {
        status.exceeded_max_lag = arguments.max_lag.filter(|max| status.lag_seconds > max.0);
        status.needs_attention |= status.exceeded_max_lag.is_some();
    }
    let format_details = |status: &PipelineStatus| {
        let lines = status.list_details();
        (!lines.is_empty()).then(|| format!("\n\n{}\n{}", status.pipeline, indent_lines(lines.join("\n"), 2)))
    };
    output.print_result(&all, || {
        let header = ["PIPELINE", "STATE", "LAST RUN", "ROWS", "DELIVERED", "LAG", "WHY"];
        let table = output::format_table(&header, &all.iter().map(format_cells).collect::<Vec<_>>());
        let details: String = all.iter().filter_map(format_details).collect();
        if all.is_empty() { format!("{}: not deployed", client.deployment.name) } else { table + &details }
    });
    warnings.iter().for_each(|warning| output::print_stderr(format!("warning: {warning}")));
    let is_healthy = client.is_deployed && warnings.is_empty() && !all.iter().any(PipelineStatus::needs_attention);
    Ok(ExitStatus::from_success(is_healthy || !arguments.check))
}

fn format_cells(status: &PipelineStatus) -> Vec<String> {
    let last = status.last_run.as_ref();
    let why = (status.why.as_ref().map(|error| error.kind.name()))
        .or((!status.unresolved.is_empty()).then(|| format!("{} unresolved", status.unresolved.len())))
        .or((!status.delivery_errors.is_empty()).then(|| "an alert did not arrive".into()))
        .or(status.exceeded_max_lag.map(|max| format!("lag above {max}")));
    vec![
        status.pipeline.clone(),
        status.state.into(),
        format_optional(last.map(|row| format_age(row.started))),
        format_optional(last.and_then(|row| row.rows)),
        format_optional(status.last_delivery.map(format_age)),
        format_optional((status.lag_seconds > 0).then(|| format_duration(DurationSeconds(status.lag_seconds)))),
        format_optional(why),
    ]
}
