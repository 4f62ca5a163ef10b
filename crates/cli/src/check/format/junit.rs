//! JUnit XML: a suite for each check, and a case for each rule. JUnit has no warnings, so one passes with its text.

use lakegate_core::{Error, Result};
use lakegate_state::report::Verdict;
use minijinja::{Environment, context, value::Serde};
use serde::Serialize;

use super::{replace_control_characters, text::format_evidence};
use crate::check::result::CheckResult;

#[derive(Serialize)]
struct Suite {
    name: String,
    cases: Vec<Case>,
    failures: usize,
    errors: usize,
}

#[derive(Serialize)]
struct Case {
    name: String,
    verdict: Verdict,
    message: String,
    details: String,
}

/// The XML document for `results`.
pub fn format_junit(results: &[CheckResult]) -> Result<String> {
    let suites: Vec<Suite> = results.iter().map(build_suite).collect();
    let sum = |count: fn(&Suite) -> usize| suites.iter().map(count).sum::<usize>();
    let (tests, failures, errors) =
        (sum(|suite| suite.cases.len()), sum(|suite| suite.failures), sum(|suite| suite.errors));
    let values = context! { suites => Serde(&suites), tests, failures, errors };
    // The extension turns escaping on.
    let xml = Environment::new().render_named_str("junit.xml", include_str!("junit.xml"), values);
    Ok(replace_control_characters(&xml.map_err(Error::internal)?))
}

fn build_suite(result: &CheckResult) -> Suite {
    let build_case =
        |name: &str, verdict, message: String| Case { name: name.into(), verdict, message, details: String::new() };
    let cases: Vec<Case> = match &result.findings {
        Err(error) => vec![build_case("check", Verdict::Error, error.to_string())],
        Ok(findings) => {
            let empty =
                findings.describe_empty_scope().map(|reason| build_case("rows in scope", Verdict::NoData, reason));
            let rules = findings.list_rules().map(|(rule, evidence)| Case {
                details: anstream::adapter::strip_str(&format_evidence(evidence)).to_string(),
                ..build_case(&rule.name, rule.verdict, rule.to_string())
            });
            let notes = findings.notes.iter().map(|note| build_case(note, Verdict::Warn, note.clone()));
            empty.into_iter().chain(rules).chain(notes).collect()
        }
    };
    let count = |expected: &[Verdict]| cases.iter().filter(|case| expected.contains(&case.verdict)).count();
    let (failures, errors) = (count(&[Verdict::Fail, Verdict::NoData]), count(&[Verdict::Error]));
    Suite { name: result.format_title(), cases, failures, errors }
}
