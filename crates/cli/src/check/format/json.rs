//! `--json`.

use lakegate_core::Error;
use lakegate_state::report::{RuleResult, Verdict};
use serde::Serialize;

use crate::check::result::{CheckResult, Evidence, get_worst_verdict};

#[derive(Serialize)]
#[serde(untagged)]
enum Document<'a> {
    Single(Entry<'a>),
    Pipeline { verdict: Verdict, checks: Vec<Entry<'a>> },
}

#[derive(Serialize)]
struct Entry<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    step: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    table: Option<&'a str>,
    verdict: Verdict,
    #[serde(skip_serializing_if = "Option::is_none")]
    rows: Option<u64>,
    rules: Vec<RuleEntry<'a>>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    notes: &'a [String],
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'a Error>,
}

#[derive(Serialize)]
struct RuleEntry<'a> {
    #[serde(flatten)]
    result: &'a RuleResult,
    #[serde(flatten)]
    evidence: &'a Evidence,
}

/// One check's report, or for a pipeline a list of them.
pub fn build_json(results: &[CheckResult]) -> impl Serialize {
    match results {
        [result @ CheckResult { step: None, .. }] => Document::Single(build_entry(result)),
        _ => Document::Pipeline {
            verdict: get_worst_verdict(results),
            checks: results.iter().map(build_entry).collect(),
        },
    }
}

fn build_entry(result: &CheckResult) -> Entry<'_> {
    let rules = result.findings.iter().flat_map(|findings| findings.list_rules());
    Entry {
        step: result.step.as_deref(),
        table: result.step.as_ref().map(|_| result.subject.as_str()),
        verdict: result.get_verdict(),
        rows: result.findings.as_ref().ok().map(|findings| findings.report.rows),
        rules: rules.map(|(result, evidence)| RuleEntry { result, evidence }).collect(),
        notes: result.findings.as_ref().map_or(&[], |findings| &findings.notes),
        error: result.findings.as_ref().err(),
    }
}
