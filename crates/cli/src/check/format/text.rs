//! Text for a terminal.

use lakegate_state::report::{CheckReport, RuleResult};

use super::{replace_control_characters, tabulate_samples};
use crate::{
    check::result::{CheckResult, Evidence, get_worst_verdict},
    output::{colorize_word, format_table, indent_lines},
};

/// The width of the verdict's column.
const INDENT: usize = 9;

/// Each rule on a line, with the evidence of a breach below it if `shows_evidence`.
pub fn format_text(results: &[CheckResult], shows_evidence: bool) -> String {
    let mut lines = Vec::new();
    for result in results {
        lines.extend(result.step.as_ref().map(|_| result.format_title()));
        let verdict = colorize_word(result.get_verdict(), 0);
        match &result.findings {
            Ok(findings) => {
                for (rule, evidence) in findings.list_rules() {
                    lines.push(format_rule(rule));
                    let evidence = Some(format_evidence(evidence)).filter(|text| shows_evidence && !text.is_empty());
                    lines.extend(evidence.map(|text| indent_lines(text, INDENT)));
                }
                lines.extend(
                    findings.notes.iter().map(|note| format!("{:INDENT$}{}", "note", replace_control_characters(note))),
                );
                lines.push(format!("{verdict}: {}", findings.format_row_count()));
                lines.extend(findings.describe_empty_scope().map(|reason| indent_lines(reason, INDENT)));
            }
            Err(error) => lines.push(format!("{verdict}: {error}")),
        }
        lines.push(String::new());
    }
    if results.len() > 1 {
        let passed = results.iter().filter(|result| !result.get_verdict().is_blocking()).count();
        lines.push(format!(
            "{}: {passed} of {} checks passed",
            colorize_word(get_worst_verdict(results), 0),
            results.len()
        ));
    }
    lines.join("\n")
}

/// The samples as a table, and then the SQL.
pub fn format_evidence(evidence: &Evidence) -> String {
    let (names, rows) = tabulate_samples(&evidence.samples);
    let table = (!rows.is_empty()).then(|| format_table(&names.iter().map(String::as_str).collect::<Vec<_>>(), &rows));
    table.into_iter().chain(evidence.sql.as_deref().map(replace_control_characters)).collect::<Vec<_>>().join("\n")
}

fn format_rule(rule: &RuleResult) -> String {
    let sample = rule.sample.as_ref().map(|url| format!("\n{:INDENT$}bad rows: {url}", "")).unwrap_or_default();
    format!("{}  {rule}{sample}", colorize_word(rule.verdict, INDENT - 2))
}

/// Formats each rule result on a line, followed by the URL of its sample.
pub fn format_measures(report: &CheckReport) -> String {
    report.rules.iter().map(format_rule).collect::<Vec<_>>().join("\n")
}
