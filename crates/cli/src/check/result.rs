//! What `check` found, before it is formatted.

use indexmap::IndexMap;
use lakegate_core::{Result, format_row_count};
use lakegate_state::report::{CheckReport, RuleResult, Verdict};
use serde::Serialize;
use serde_json::value::RawValue;

use crate::output;

/// The rows that are shown of each sample.
const SHOWN_ROWS: usize = 5;

/// Values by column, as JSON text, so that no number passes through a float.
pub type SampleRow = IndexMap<String, Box<RawValue>>;

/// What leads from a breach to its rows.
#[derive(Clone, Default, Serialize)]
pub struct Evidence {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub samples: Vec<SampleRow>,
    /// Lists the failing rows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sql: Option<String>,
}

/// A report, with the evidence for each of its rules.
pub struct Findings {
    pub report: CheckReport,
    pub evidence: Vec<Evidence>,
    /// What a reader must know of the data to trust the verdict.
    pub notes: Vec<String>,
}

impl Findings {
    /// `report` without evidence.
    pub fn new(report: CheckReport) -> Self {
        Self { evidence: vec![Evidence::default(); report.rules.len()], report, notes: Vec::new() }
    }

    /// Each rule's result and evidence.
    pub fn list_rules(&self) -> impl Iterator<Item = (&RuleResult, &Evidence)> {
        self.report.rules.iter().zip(&self.evidence)
    }

    /// Why the check fails although no rule does, if that is so.
    pub fn describe_empty_scope(&self) -> Option<String> {
        (self.report.verdict == Verdict::NoData && self.report.rows == 0).then(|| {
            let fix = self.report.format_empty_scope_fix("pass --allow-empty or set `allow_empty: true`");
            format!("there are no rows in scope; {fix}")
        })
    }

    /// The size of the scope.
    pub fn format_row_count(&self) -> String {
        format_row_count(self.report.rows)
    }
}

/// The outcome of one check.
pub struct CheckResult {
    /// The table or the files.
    pub subject: String,
    /// The step's id, under `--pipeline`.
    pub step: Option<String>,
    pub findings: Result<Findings>,
}

impl CheckResult {
    /// The report's verdict, or `error`.
    pub fn get_verdict(&self) -> Verdict {
        self.findings.as_ref().map_or(Verdict::Error, |findings| findings.report.verdict)
    }

    /// The step and the subject.
    pub fn format_title(&self) -> String {
        self.step.as_ref().map_or(self.subject.clone(), |step| format!("{step}: {}", self.subject))
    }
}

/// The worst verdict of `results`.
pub fn get_worst_verdict(results: &[CheckResult]) -> Verdict {
    results.iter().map(CheckResult::get_verdict).max().unwrap_or(Verdict::Error)
}

/// The first rows of the JSON Lines in `lines`. A sample that cannot be read changes no verdict.
pub fn parse_sample(lines: Result<Vec<u8>>) -> Vec<SampleRow> {
    let lines = lines.inspect_err(|error| output::print_stderr(format!("no sample was read: {}", error.message)));
    let lines = lines.unwrap_or_default();
    serde_json::Deserializer::from_slice(&lines).into_iter().map_while(Result::ok).take(SHOWN_ROWS).collect()
}
