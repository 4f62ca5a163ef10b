//! What a check found.

use std::fmt;

use serde::{Deserialize, Serialize};

use lakegate_core::{Error, ErrorKind, duration::DurationSeconds};

/// Ordered from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Pass,
    Warn,
    Fail,
    NoData,
    Error,
}

impl Verdict {
    /// Whether it fails the step.
    pub fn is_blocking(self) -> bool {
        self >= Self::Fail
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&lakegate_core::format_variant(self))
    }
}

/// The results of one check.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CheckReport {
    pub verdict: Verdict,
    /// Rows in the check's scope.
    pub rows: u64,
    pub rules: Vec<RuleResult>,
}

/// The measured value of one rule, and its verdict.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RuleResult {
    pub name: String,
    /// The rule's `description`, on one line.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    pub measure: String,
    /// For a `range`, where the counted values lie, such as `below 0`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub violation: Option<String>,
    /// A count, seconds for freshness, or a metric. `None` where there was nothing to measure.
    pub value: Option<serde_json::Number>,
    pub verdict: Verdict,
    /// The rows that a share is taken of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub of: Option<u64>,
    /// The bounds as they were written, and the usual level if it was judged.
    pub bounds: String,
    /// The tightest bounds, in the unit of `value`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub low: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub high: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    /// Why a bound was not applied to the value, such as `2 of 7 runs`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub not_judged: Option<String>,
    /// Whether its only bound is `usual` and lacks history. The value joins the baseline although it did not pass.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub awaits_history: bool,
    /// Where some of the bad rows are kept.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sample: Option<String>,
}

impl RuleResult {
    /// The value as a float.
    pub fn as_f64(&self) -> Option<f64> {
        self.value.as_ref()?.as_f64()
    }

    fn format_value(&self) -> String {
        match (&self.value, self.as_f64(), self.of) {
            (_, Some(seconds), _) if self.measure == "freshness" => {
                format!("{} old", DurationSeconds(seconds.ceil() as i64))
            }
            (Some(count), Some(number), Some(of)) if of > 0 && number > 0.0 => {
                let percentage = number * 100.0 / of as f64;
                // Enough digits that a percentage just past its bound does not print as equal to it.
                let digits = of.ilog10().saturating_sub(1).max(2) as usize;
                let percentage = format!("{percentage:.digits$}");
                format!("{count} of {of} rows ({}%)", percentage.trim_end_matches('0').trim_end_matches('.'))
            }
            (Some(count), ..) if self.violation.is_some() => format!("{count} rows"),
            (Some(value), ..) => value.to_string(),
            _ => "no value".into(),
        }
    }
}

impl RuleResult {
    /// The line of [`fmt::Display`] without the rule's name.
    pub fn format_outcome(&self) -> String {
        self.to_string().split_off(self.name.len() + ": ".len())
    }
}

impl fmt::Display for RuleResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.name, self.format_value())?;
        self.violation.iter().try_for_each(|violation| write!(f, " {violation}"))?;
        if !self.bounds.is_empty() {
            write!(f, "; {}", self.bounds)?;
        }
        self.note.iter().try_for_each(|note| write!(f, " ({note})"))?;
        self.description.iter().try_for_each(|description| write!(f, " — {description}"))
    }
}

impl CheckReport {
    /// The results whose verdict satisfies `expected`.
    pub fn filter_by_verdict(&self, expected: impl Fn(Verdict) -> bool) -> impl Iterator<Item = &RuleResult> {
        self.rules.iter().filter(move |rule| expected(rule.verdict))
    }

    /// The fix for a scope without rows. `allowance` tells how to let one pass.
    pub fn format_empty_scope_fix(&self, allowance: &str) -> String {
        let names: Vec<&str> =
            self.filter_by_verdict(|verdict| verdict == Verdict::Fail).map(|rule| rule.name.as_str()).collect();
        if names.is_empty() {
            return format!("load the data, or {allowance} if none is expected");
        }
        format!("load the data, or check `where`: an empty scope always breaks `{}`", names.join("` and `"))
    }

    /// The failure that this report amounts to, with each value beside its bound.
    pub fn to_breach_error(&self, subject: &str) -> Option<Error> {
        let list = |expected: fn(Verdict) -> bool| {
            self.filter_by_verdict(expected).map(|rule| format!("\n• {rule}")).collect::<String>()
        };
        match self.verdict {
            Verdict::Pass | Verdict::Warn => None,
            Verdict::NoData if self.rows == 0 => Some(
                ErrorKind::NoData
                    .with_message(format!("{subject} has no rows in scope{}", list(|verdict| verdict == Verdict::Fail)))
                    .with_fix(self.format_empty_scope_fix("set `allow_empty: true`")),
            ),
            Verdict::NoData => Some(
                ErrorKind::NoData
                    .with_message(format!("{subject} lacks data for its rules{}", list(Verdict::is_blocking))),
            ),
            Verdict::Fail | Verdict::Error => Some(
                ErrorKind::QualityBreach
                    .with_message(format!("{subject} breaks its rules{}", list(Verdict::is_blocking))),
            ),
        }
    }
}
