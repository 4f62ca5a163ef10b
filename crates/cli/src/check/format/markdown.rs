//! GitHub Flavored Markdown. Users' text is always in code spans, where it is neither markup nor a mention.

use lakegate_state::report::Verdict;

use super::{replace_control_characters, tabulate_samples};
use crate::check::result::{CheckResult, Findings, get_worst_verdict};

/// The document for `results`.
pub fn format_markdown(results: &[CheckResult]) -> String {
    let mut blocks = vec![format!("## Lakegate: {}", format_verdict(get_worst_verdict(results)))];
    for result in results {
        blocks.push(format!("### {}: {}", format_code(&result.format_title()), format_verdict(result.get_verdict())));
        match &result.findings {
            Ok(findings) => blocks.extend(format_findings(findings)),
            Err(error) => blocks.push(format_code_block("text", &error.to_string())),
        }
    }
    replace_control_characters(&blocks.join("\n\n"))
}

fn format_findings(findings: &Findings) -> Vec<String> {
    let reason = findings.describe_empty_scope().map(|reason| format!(": {reason}")).unwrap_or_default();
    let mut rules: Vec<_> = findings.list_rules().collect();
    rules.sort_by_key(|(rule, _)| std::cmp::Reverse(rule.verdict));
    let rows = rules.iter().map(|(rule, _)| {
        vec![format_verdict(rule.verdict), format_cell(&rule.name), format_cell(&rule.format_outcome())]
    });
    let header = ["Verdict", "Rule", "Measure and bounds"].map(String::from).to_vec();
    let mut blocks = vec![format!("{}{reason}.", findings.format_row_count()), format_table(header, rows)];
    blocks.extend(findings.notes.iter().map(|note| format!("Note: {}", format_code(note))));
    for (rule, evidence) in rules.iter().filter(|(_, evidence)| evidence.sql.is_some() || !evidence.samples.is_empty())
    {
        blocks.push(format!("Failing rows of {}:", format_code(&rule.name)));
        let (names, rows) = tabulate_samples(&evidence.samples);
        let format_cells = |cells: &Vec<String>| cells.iter().map(|cell| format_cell(cell)).collect();
        blocks.extend((!rows.is_empty()).then(|| format_table(format_cells(&names), rows.iter().map(format_cells))));
        blocks.extend(evidence.sql.iter().map(|sql| format_code_block("sql", sql)));
    }
    blocks
}

fn format_verdict(verdict: Verdict) -> String {
    if verdict == Verdict::Pass { verdict.to_string() } else { format!("**{verdict}**") }
}

fn format_table(header: Vec<String>, rows: impl Iterator<Item = Vec<String>>) -> String {
    let delimiters = vec!["---".into(); header.len()];
    let lines = [header, delimiters].into_iter().chain(rows).map(|cells| format!("| {} |", cells.join(" | ")));
    lines.collect::<Vec<_>>().join("\n")
}

/// At least `min_length` backticks, and more than any run of them in `text`.
fn build_fence(text: &str, min_length: usize) -> String {
    "`".repeat(text.split(|c| c != '`').map(|run| run.len() + 1).max().unwrap_or_default().max(min_length))
}

fn format_code(text: &str) -> String {
    format!("{0} {1} {0}", build_fence(text, 1), text.replace(['\n', '\r'], " "))
}

/// A table's cell ends at a `|`, even inside a code span.
fn format_cell(text: &str) -> String {
    format_code(text).replace('|', "\\|")
}

fn format_code_block(language: &str, text: &str) -> String {
    format!("{0}{language}\n{text}\n{0}", build_fence(text, 3))
}
