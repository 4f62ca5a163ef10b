//! `report`: one HTML page that needs nothing else. It has no script, and the template escapes all text.

mod calendar;
mod chart;
mod runs;
mod section;
#[cfg(test)]
mod tests;
mod trend;

use std::path::Path;

use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use lakegate_config::deployment::Deployment;
use lakegate_core::{Error, Result};
use lakegate_runtime::journal;
use lakegate_state::{
    report::Verdict,
    run::{Outcome, RunSummary},
};
use serde::Serialize;
use serde_json::json;

use self::section::{Section, covers_days};
use crate::{
    capture::list_abandoned_slots,
    client::DeploymentClient,
    diff::edits::{list_pipeline_edits, list_setting_edits},
    output::{ExitStatus, Output},
    status::load_statuses,
};

/// How a run went, from best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
enum Mark {
    Passed,
    Warned,
    Skipped,
    Failed,
}

impl Mark {
    fn from_summary(summary: &RunSummary) -> Self {
        match summary.completion.outcome {
            Outcome::Failed => Self::Failed,
            Outcome::Skipped if !summary.is_batch => Self::Skipped,
            _ if summary.verdict == Some(Verdict::Warn) => Self::Warned,
            Outcome::Succeeded | Outcome::Skipped => Self::Passed,
        }
    }
}

/// `lakegate report`.
pub async fn write_report(client: &DeploymentClient, out: &Path, days: u16, output: Output) -> Result<ExitStatus> {
    // This comes first, as it explains a missing work bucket.
    let open_runs = client.load_open_runs().await?;
    let (statuses, slots) = futures::try_join!(load_statuses(client), list_abandoned_slots(client))?;
    let mut warnings: Vec<String> = slots.iter().map(ToString::to_string).collect();
    warnings.extend((!client.is_deployed).then(|| client.build_not_deployed_error().to_string()));
    let local = client.local.as_ref().filter(|_| !client.differences.is_empty());
    let differences = local.map(|local| describe_differences(&client.deployment, local)).unwrap_or_default();
    // An invalid file, or one that differs only in what the compiler derives.
    warnings.extend(client.describe_difference().filter(|_| differences.is_empty()));
    let reads = futures::stream::iter(&statuses).map(async |status| {
        let has_enough = |summaries: &[RunSummary]| covers_days(summaries, days);
        let summaries = journal::read_summaries(&client.aws, &status.pipeline, usize::MAX, has_enough).await?;
        Ok::<_, Error>(Section::new(&client.deployment, &client.aws, status, summaries, &open_runs, days))
    });
    let sections: Vec<Section> = reads.buffered(4).try_collect().await?;
    let page = Page {
        deployment: &client.deployment.name,
        sections: &sections,
        warnings,
        differences,
        diff_command: client.deployment.format_command("diff"),
    };
    std::fs::write(out, render_page(&page)?).map_err(|error| {
        Error::invalid(format!("cannot write {}: {error}", out.display())).with_fix("choose another file with --out")
    })?;
    let runs: usize = sections.iter().map(|section| section.run_count).sum();
    output.print_result(&json!({"file": out, "runs": runs}), || format!("Wrote {} ({runs} runs)", out.display()));
    Ok(ExitStatus::Success)
}

#[derive(Default, Serialize)]
struct Page<'a> {
    deployment: &'a str,
    sections: &'a [Section],
    /// Problems that belong to no deployed pipeline.
    warnings: Vec<String>,
    differences: Vec<String>,
    diff_command: String,
}

fn render_page(page: &Page) -> Result<String> {
    let mut templates = minijinja::Environment::new();
    templates.add_template("report.html", include_str!("report.html")).map_err(Error::internal)?;
    let mut context = json!(page);
    context["made"] = format_time(Timestamp::now()).into();
    context["style"] = include_str!("report.css").into();
    context["attention_count"] = page.sections.iter().filter(|section| section.status.needs_attention).count().into();
    templates
        .get_template("report.html")
        .and_then(|page| page.render(minijinja::value::Serde(&context)))
        .map_err(Error::internal)
}

/// The differences of `local` from `deployed`, as `diff` words them.
fn describe_differences(deployed: &Deployment, local: &Deployment) -> Vec<String> {
    let mut lines: Vec<String> = list_setting_edits(deployed, local).iter().map(ToString::to_string).collect();
    for (name, new) in &local.pipelines {
        match deployed.pipelines.get(name) {
            Some(old) => lines.extend(list_pipeline_edits(old, new).iter().map(|edit| format!("{name} {edit}"))),
            None => lines.push(format!("{name} is only in the file")),
        }
    }
    let removed = deployed.pipelines.keys().filter(|name| !local.pipelines.contains_key(*name));
    lines.extend(removed.map(|name| format!("{name} is only in the deployment")));
    lines
}

/// `time` in UTC, to the minute.
fn format_time(time: Timestamp) -> String {
    time.strftime("%F %R").to_string()
}

/// `count` with thousands separators.
fn format_count(count: u64) -> String {
    indicatif::HumanCount(count).to_string()
}
