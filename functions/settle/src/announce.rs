//! One message and one event for each completion. A repeated failure or warning is not alerted again.

use lakegate_config::{
    deployment::{Deployment, Pipeline},
    file::AlertEvent,
};
use lakegate_core::Result;
use lakegate_runtime::{Invocation, metrics, records};
use lakegate_state::{
    pipeline::{Message, OutboxContent, PipelineState},
    report::Verdict,
    run::{NextAction, Outcome, Run, RunCompletion},
};
use serde_json::json;

/// A batch of changes has a directory for each table.
const MAX_LISTED_DIRECTORIES: usize = 5;

/// Queues the alerts and the outcome event of an attempt, once.
pub async fn enqueue_announcements(
    invocation: &Invocation<'_>,
    deployment: &Deployment,
    pipeline: &Pipeline,
    run: &Run,
    completion: &RunCompletion,
    uncancelled: &[String],
) -> Result<()> {
    let (aws, now) = (invocation.aws, invocation.now());
    let is_final = !matches!(completion.next_action, NextAction::RetryAt(_));
    let is_first = records::update_state(aws, pipeline.name(), |state| {
        if !state.mark_announced(&format!("{} {}", run.id, run.attempt)) {
            return Ok(false);
        }
        let alert_events = find_alert_events(state, run, completion);
        let mut recipients: Vec<String> = alert_events
            .iter()
            .flat_map(|alert_event| pipeline.metadata.get_recipients(*alert_event))
            .cloned()
            .collect();
        recipients.sort();
        recipients.dedup();
        let mut message = build_message(deployment, run, completion, &alert_events);
        message.body.extend(uncancelled.iter().map(|line| format!("\n• {line}")));
        message.links.push(("Execution".into(), aws.executions.format_console_url(run)));
        state.enqueue_alert(&recipients, &message.with_environment(deployment.environment.as_deref()), now);
        if is_final {
            state.enqueue_entry(
                OutboxContent::Event(build_outcome_event(
                    deployment,
                    run,
                    completion,
                    aws.executions.format_arn(&run.id.pipeline, &run.owner),
                )),
                now,
            );
        }
        Ok(true)
    })
    .await?;
    if is_first && is_final {
        emit_run_metrics(deployment, run, completion);
    }
    Ok(())
}

fn list_rule_names(run: &Run, expected: fn(Verdict) -> bool) -> Vec<String> {
    let mut names: Vec<String> = run
        .list_rule_results()
        .filter(|(_, rule)| expected(rule.verdict))
        // A breach is news after a warning that the same rule was not judged.
        .map(|(step, rule)| {
            format!(
                "{step} {}{}",
                rule.name,
                if rule.not_judged.is_some() && rule.verdict == Verdict::Warn { " (not judged)" } else { "" }
            )
        })
        .collect();
    names.sort();
    names
}

/// The alert events of this completion. Records the last alerted failure and warning.
fn find_alert_events(state: &mut PipelineState, run: &Run, completion: &RunCompletion) -> Vec<AlertEvent> {
    let print = |parts: String| Some(lakegate_core::compute_digest(&[&parts]));
    match completion.outcome {
        Outcome::Failed => {
            // A hold or an unknown outcome always alerts: the operator must act on this run.
            let next_action = match completion.next_action {
                next_action
                    if next_action == NextAction::Held
                        || (next_action == NextAction::Finished && !run.find_unresolved_ids().is_empty()) =>
                {
                    format!("{} {}", run.id, run.attempt)
                }
                other => matches!(other, NextAction::RetryAt(_)).to_string(),
            };
            let kind = completion.error.as_ref().map(|error| error.kind);
            let failing = print(format!(
                "{kind:?} {:?} {:?} {next_action}",
                completion.failed_step,
                list_rule_names(run, Verdict::is_blocking)
            ));
            state.failed_period = state.failed_period.max(Some(run.period.start));
            let is_news = std::mem::replace(&mut state.failing, failing.clone()) != failing;
            if is_news || !run.warnings.is_empty() && run.attempt == 1 { vec![AlertEvent::Failed] } else { Vec::new() }
        }
        // An empty batch raises no alert.
        Outcome::Skipped if run.batch.is_some() => Vec::new(),
        Outcome::Skipped => vec![AlertEvent::Skipped],
        Outcome::Succeeded => {
            let warned = list_rule_names(run, |verdict| verdict == Verdict::Warn);
            let warning = print(format!("{warned:?}")).filter(|_| !warned.is_empty());
            let before = std::mem::replace(&mut state.warning, warning.clone());
            let has_recovered = state.failing.take_if(|_| state.failed_period <= Some(run.period.start)).is_some()
                || (state.failing.is_none() && before.is_some() && warning.is_none());
            state.failed_period.take_if(|_| state.failing.is_none());
            let has_warned = (warning.is_some() && warning != before) || !run.warnings.is_empty();
            [(has_recovered, AlertEvent::Recovered), (has_warned, AlertEvent::Warned), (true, AlertEvent::Succeeded)]
                .into_iter()
                .filter_map(|(applies, alert_event)| applies.then_some(alert_event))
                .collect()
        }
    }
}

fn build_message(
    deployment: &Deployment,
    run: &Run,
    completion: &RunCompletion,
    alert_events: &[AlertEvent],
) -> Message {
    let warned = run
        .list_rule_results()
        .filter(|(_, rule)| rule.verdict == Verdict::Warn)
        .map(|(step, rule)| format!("• warning in {step}: {rule}"));
    let warnings: Vec<String> = warned.chain(run.warnings.iter().map(|warning| format!("• {warning}"))).collect();
    let verb =
        if alert_events.contains(&AlertEvent::Recovered) { "recovered".into() } else { completion.outcome.to_string() };
    let mut title = format!("{} {verb} for {}", run.id.pipeline, run.period.format_label());
    let job = completion.failed_step.as_ref().and_then(|id| run.find_step_by_id(id)?.operations.last()?.url.clone());
    let mut lines = Vec::new();
    match &completion.error {
        Some(error) => {
            title += &format!(
                ": {}{}",
                error.kind.name(),
                completion.failed_step.as_ref().map(|step| format!(" in {step}")).unwrap_or_default()
            );
            // The job's page is among the links.
            lines.extend(error.message.lines().filter(|line| Some(*line) != job.as_deref()).map(String::from));
        }
        None => {
            title += if warnings.is_empty() { "" } else { ", with warnings" };
            lines.extend(run.skipped.clone().or(run.get_row_count().map(lakegate_core::format_row_count)));
        }
    }
    let mut incomplete = run
        .steps
        .iter()
        .flat_map(|record| &record.outputs)
        .filter(|output| !output.has_all_files && completion.error.is_some());
    let listed = incomplete.by_ref().take(MAX_LISTED_DIRECTORIES);
    lines.extend(listed.map(|output| format!("• {} is incomplete and has no _SUCCESS", output.directory)));
    if let unlisted_count @ 1.. = incomplete.count() {
        lines.push(format!("• Incomplete directories that are not listed: {unlisted_count}"));
    }
    lines.extend(warnings);
    let unjudged =
        run.list_rule_results().filter(|(_, rule)| rule.verdict == Verdict::Pass && rule.not_judged.is_some());
    lines.extend(unjudged.map(|(step, rule)| format!("• in {step}: {rule}")));
    let advice = match completion.outcome {
        Outcome::Failed => lakegate_state::advice::format_advice(deployment, &run.id, completion),
        Outcome::Skipped => lakegate_state::advice::format_rerun_advice(deployment, &run.id, &run.period),
        Outcome::Succeeded => String::new(),
    };
    Message {
        title,
        body: lakegate_core::truncate_text(&lines.join("\n"), 8000),
        advice,
        links: job.map(|url| ("Job".into(), url)).into_iter().collect(),
    }
}

fn build_outcome_event(
    deployment: &Deployment,
    run: &Run,
    completion: &RunCompletion,
    execution: String,
) -> serde_json::Value {
    json!({
        "deployment": deployment.name,
        "pipeline": run.id.pipeline,
        "run": run.id.id,
        "attempt": run.attempt,
        "outcome": completion.outcome,
        "date": run.period.date,
        "period": {"start": run.period.start, "end": run.period.end},
        "rows": run.get_row_count(),
        "verdict": run.get_verdict(),
        "error": completion.error.as_ref().map(|error| error.kind),
        "execution": execution,
    })
}

fn emit_run_metrics(deployment: &Deployment, run: &Run, completion: &RunCompletion) {
    let emit = |dimension: Option<(&str, &str)>, name, value| {
        let dimensions: Vec<_> = [("Pipeline", run.id.pipeline.as_str())].into_iter().chain(dimension).collect();
        metrics::emit_metric(&deployment.name, &dimensions, name, value, completion.at);
    };
    emit(Some(("Outcome", &completion.outcome.to_string())), "Runs", 1.0);
    // A held batch is counted when it is delivered.
    run.get_row_count()
        .filter(|_| completion.next_action == NextAction::Finished)
        .into_iter()
        .for_each(|rows| emit(None, "Rows", rows as f64));
    for (name, value) in metrics::list_published_measures(deployment, run) {
        emit(Some(("Rule", &name)), "Measure", value);
    }
}
