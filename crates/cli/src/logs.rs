//! `logs`: a run's lines from the log groups of all functions.

use std::{collections::HashSet, time::Duration};

use futures::{StreamExt, TryStreamExt};
use jiff::{SignedDuration, Timestamp};
use lakegate_config::deployment::Function;
use lakegate_core::{Error, Result};
use lakegate_runtime::records;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::{
    client::DeploymentClient,
    output::{self, ExitStatus, Output, colorize_word},
};

const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// How long a line may take to appear in CloudWatch Logs.
const INGESTION_DELAY: SignedDuration = SignedDuration::from_secs(10);
/// How far a line can be from the run's recorded start and end: one invocation, and `settle`'s timer.
const MARGIN: SignedDuration = SignedDuration::from_mins(20);

#[derive(Serialize)]
struct LogLine {
    time: Timestamp,
    function: String,
    step: Option<String>,
    level: String,
    message: String,
    #[serde(flatten)]
    fields: Map<String, Value>,
}

impl LogLine {
    /// `None` unless `text` is a line that a function logged for the run `id`.
    fn parse(function: Function, text: &str, id: &str) -> Option<Self> {
        let mut fields: Map<String, Value> = serde_json::from_str(&text[text.find('{')?..]).ok()?;
        if let Some(Value::Object(span)) = fields.shift_remove("span") {
            fields.extend(span.into_iter().filter(|(key, _)| key != "name"));
        }
        let mut take_text = |key: &str| fields.shift_remove(key)?.as_str().map(String::from);
        take_text("pipeline");
        take_text("run").filter(|run| run == id)?;
        Some(Self {
            time: take_text("timestamp")?.parse().ok()?,
            function: function.to_string(),
            step: take_text("step"),
            level: take_text("level")?.to_lowercase(),
            message: take_text("message")?,
            fields,
        })
    }

    fn format_text(&self) -> String {
        let fields: String = self.fields.iter().map(|(key, value)| format!(" {key}={value}")).collect();
        let (step, level) = (self.step.as_deref().unwrap_or("-"), colorize_word(&self.level, 5));
        format!("{:.3} {level} {:<10} {step:<14} {}{fields}", self.time, self.function, self.message)
    }
}

/// `lakegate logs`.
pub async fn print_logs(client: &DeploymentClient, name: &str, follows: bool, output: Output) -> Result<ExitStatus> {
    let (_, id) = client.resolve_run(name).await?;
    let (mut printed, mut last_search) = (HashSet::new(), None);
    loop {
        let (run, now) = (records::load_run(&client.aws, &id).await?, Timestamp::now());
        let ended = run.completion.as_ref().filter(|completion| completion.settled).map(|completion| completion.at);
        // An invocation's lines have their own times, and are all in CloudWatch soon after them.
        let (start, end) = (last_search.unwrap_or(run.created) - MARGIN, ended.unwrap_or(now) + MARGIN);
        // Every function, since the run may have had steps that are no longer deployed.
        let searches = futures::stream::iter(Function::ALL).map(async |function| {
            let name = client.deployment.format_function_name(function);
            let events = client.functions.search_logs(&name, &id.id, start, end).await?;
            let texts = events.iter().flat_map(|event| event.message.lines());
            Ok::<_, Error>(texts.filter_map(|text| LogLine::parse(function, text, &id.id)).collect::<Vec<_>>())
        });
        let mut lines: Vec<LogLine> = searches.buffered(4).try_concat().await?;
        lines.sort_by_key(|line| line.time);
        for line in lines.iter().filter(|line| printed.insert(line.format_text())) {
            output::print_stdout(if output.json { lakegate_core::to_json(line) } else { line.format_text() });
        }
        if !follows || ended.is_some_and(|ended| now > ended + INGESTION_DELAY) {
            break;
        }
        last_search = Some(now);
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    if printed.is_empty() {
        let days = client.deployment.hosting.log_retention_days;
        output::print_stderr(format!(
            "{id} has no log lines. They arrive within seconds, and are kept for {days} days."
        ));
    }
    Ok(ExitStatus::Success)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_runs_own_lines_are_parsed() {
        let text = r#"{"timestamp":"2027-01-31T06:00:00.123456Z","level":"WARN","message":"step failed","cause":"a\nb",
            "span":{"name":"task","pipeline":"p","run":"r1","step":"gate"}}"#;
        let line = LogLine::parse(Function::Query, text, "r1").unwrap().format_text();
        assert!(
            line.starts_with("2027-01-31T06:00:00.123Z")
                && line.ends_with(r#"query      gate           step failed cause="a\nb""#)
        );
        for other in [text, "REPORT RequestId: r", r#"{"_aws": {}, "run": "r"}"#] {
            assert!(LogLine::parse(Function::Query, other, "r").is_none());
        }
    }
}
