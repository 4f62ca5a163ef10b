//! `show`: a run's whole lineage.

use lakegate_core::{Result, duration::DurationSeconds};
use lakegate_runtime::records;
use lakegate_state::{
    capture::ChangedTable,
    run::{OperationKind, Outcome, Run, StepRecord},
};

use crate::{
    capture::format_snapshot_reasons,
    check::format_measures,
    client::DeploymentClient,
    inspect::RunRow,
    output::{ExitStatus, Output, colorize_word, format_age, format_table, indent_lines},
    proofs::format_comparisons,
};

/// `lakegate show`.
pub async fn show_run(client: &DeploymentClient, name: &str, output: Output) -> Result<ExitStatus> {
    let (_, id) = client.resolve_run(name).await?;
    let run = records::load_run(&client.aws, &id).await.map_err(|error| client.explain_missing_bucket(error))?;
    output.print_result(&run, || describe_run(client, &run));
    Ok(ExitStatus::Success)
}

/// The word for the state of `step`.
pub fn get_step_state(run: &Run, step: &StepRecord) -> &'static str {
    match (step.has_succeeded(), &step.error, &run.completion) {
        _ if step.is_removed => "removed",
        (true, ..) => "done",
        _ if step.attempt == 0 => "pending",
        (_, Some(_), _) => "failed",
        (_, _, Some(_)) => "stopped",
        _ => "running",
    }
}

/// The rows of each table of a batch of changes, by operation.
fn format_changed_tables(tables: &[ChangedTable]) -> String {
    let format_cells = |ChangedTable { name, counts, .. }: &ChangedTable| {
        let counts = [counts.snapshot_rows, counts.inserts, counts.updates, counts.deletes, counts.truncates];
        let name = name.replace(char::is_control, "\u{fffd}");
        std::iter::once(name).chain(counts.map(|count| count.to_string())).collect::<Vec<_>>()
    };
    let header = ["TABLE", "SNAPSHOT ROWS", "INSERTS", "UPDATES", "DELETES", "TRUNCATES"];
    format_table(&header, &tables.iter().map(format_cells).collect::<Vec<_>>())
}

/// The text that `show` prints.
pub fn describe_run(client: &DeploymentClient, run: &Run) -> String {
    let mut lines = vec![format!("{}  {}", run.id, colorize_word(RunRow::from_run(run).outcome, 0))];
    let mut fact = |name: &str, value: String| lines.push(format!("  {name:<10} {value}"));
    fact("for", format!("{} ({} to {})", run.period.format_label(), run.period.start, run.period.end));
    fact("started", format!("{}, by {}; attempt {}", format_age(run.created), run.cause, run.attempt));
    run.params.iter().for_each(|(name, value)| fact("param", format!("{name} = {value}")));
    run.batch.iter().flat_map(|batch| &batch.range).for_each(|range| fact("source", range.to_string()));
    run.get_verdict().into_iter().for_each(|verdict| fact("verdict", colorize_word(verdict, 0)));
    run.warnings.iter().for_each(|warning| fact("warning", warning.clone()));
    run.skipped.iter().for_each(|reason| fact("skipped", reason.clone()));
    let tables = run.batch.iter().flat_map(|batch| &batch.changes).flat_map(|range| &range.tables);
    let reasons = tables.filter_map(|table| Some((table.name.as_str(), table.snapshot_reason.as_deref()?)));
    format_snapshot_reasons(reasons).into_iter().for_each(|line| fact("snapshot", line));
    fact("execution", client.aws.executions.format_console_url(run));
    lines.push(String::new());
    let changes = run.batch.iter().flat_map(|batch| &batch.changes).filter(|range| !range.tables.is_empty());
    lines.extend(changes.map(|range| format_changed_tables(&range.tables) + "\n"));
    for step in &run.steps {
        let took =
            step.finished.map(|end| format!(" in {}", DurationSeconds::between(step.started, end))).unwrap_or_default();
        lines.push(format!("{}  {}{took}", step.id, colorize_word(get_step_state(run, step), 0)));
        let values = step.values.iter().filter(|(name, _)| !["id", "url", "verdict"].contains(&name.as_str()));
        lines.extend(values.map(|(name, value)| format!("  {name:<10} {value}")));
        lines.extend(
            step.manifest.iter().map(|key| format!("  {:<10} {}", "manifest", client.aws.store.format_url(key))),
        );
        let jobs = step.operations.iter().filter(|job| job.kind == OperationKind::Job);
        lines.extend(jobs.filter_map(|job| {
            Some(format!("  {:<10} {} {}", "job", job.handle.as_ref()?, job.url.as_deref().unwrap_or_default()))
        }));
        lines.extend(step.report.iter().map(|report| indent_lines(format_measures(report), 2)));
        lines.extend((!step.comparisons.is_empty()).then(|| indent_lines(format_comparisons(&step.comparisons), 2)));
    }
    if let Some(completion) = run.completion.as_ref().filter(|completion| completion.outcome == Outcome::Failed) {
        lines.extend(completion.error.iter().map(|error| format!("\n{}: {}", error.kind.name(), error.message)));
        lines.push(lakegate_state::advice::format_advice(&client.deployment, &run.id, completion));
    }
    client.deployment.add_environment(&lines.join("\n"))
}

#[cfg(test)]
mod tests {
    use lakegate_state::capture::OperationCounts;

    use super::*;

    #[test]
    fn each_changed_table_takes_one_line() {
        let counts = OperationCounts { snapshot_rows: 1, inserts: 2, updates: 3, deletes: 4, truncates: 5 };
        assert_eq!(
            format_changed_tables(&[ChangedTable { oid: 1, name: "a.b\nc".into(), counts, ..ChangedTable::default() }]),
            "TABLE  SNAPSHOT ROWS  INSERTS  UPDATES  DELETES  TRUNCATES\na.b\u{fffd}c  1              2        3        4        5"
        );
    }
}
