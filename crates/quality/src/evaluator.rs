//! Evaluates query results against the bounds of the rules. A rule passes only if its value is shown to be in bounds.

use std::cmp::Ordering;

use jiff::Timestamp;
use lakegate_config::{
    bound::{Bound, BoundKind, Unit},
    file::{Range, Rule, Severity},
};
use lakegate_core::{Error, Result, duration::DurationSeconds, template::Template, value::Values};
use lakegate_state::report::{CheckReport, RuleResult, Verdict};
use serde_json::Number;

use crate::{History, Measured, Measurement, Measurements, Numeric, Scope};

/// Turns measurements into a report.
pub struct RuleEvaluator<'a> {
    /// The time at which freshness is measured.
    pub at: Timestamp,
    /// Whether a scope without rows passes.
    pub allow_empty: bool,
    /// The earlier runs for `usual` bounds. Without it, those bounds are not evaluated.
    pub history: Option<&'a History>,
}

impl RuleEvaluator<'_> {
    /// Evaluates every rule of `scope`.
    pub fn build_report(&self, scope: &Scope, measurements: &Measurements) -> Result<CheckReport> {
        let total = measurements.row_count;
        let rules = scope.rules.iter().zip(Rule::generate_names(scope.rules)).zip(&measurements.rules);
        let rule_results = rules.map(|((rule, name), measurement)| {
            self.evaluate_rule(scope, rule, &name, measurement, total)
                .map_err(|error| error.with_context(format!("rule {name}")))
        });
        let rules = rule_results.collect::<Result<Vec<_>>>()?;
        let worst = rules.iter().map(|rule| rule.verdict).max().unwrap_or(Verdict::Error);
        // A failed rule takes precedence over a rule without data.
        let worst = if rules.iter().any(|rule| rule.verdict == Verdict::Fail) { Verdict::Fail } else { worst };
        Ok(CheckReport {
            verdict: if total == 0 && !self.allow_empty { Verdict::NoData } else { worst },
            rows: total,
            rules,
        })
    }

    fn evaluate_rule(
        &self,
        scope: &Scope,
        rule: &Rule,
        name: &str,
        measurement: &Measurement,
        scope_rows: u64,
    ) -> Result<RuleResult> {
        let (settings, unit, is_row_count) =
            (rule.settings(), Unit::from_rule(rule), matches!(rule, Rule::RowCount(_)));
        // The percentage of a row count is relative to the scope of the whole check.
        let total = if is_row_count { scope_rows } else { measurement.row_count };
        let (exact, mut note) = self.compute_value(&measurement.value)?;
        let value = exact.as_ref().map(Numeric::to_f64);
        let parse_bound = |template: &Template, unit| Bound::parse(&template.render(scope.values)?, unit);
        let zero = Template::from("0");
        let default_bound = (rule.counts_violations() && !settings.has_bound()).then_some((BoundKind::Max, &zero));
        let fixed_bounds = (settings.list_bounds().chain(default_bound))
            .map(|(kind, template)| Ok((kind, parse_bound(template, unit)?)))
            .collect::<Result<Vec<_>>>()?;
        let mut bounds: Vec<String> = fixed_bounds.iter().map(|(kind, bound)| format_bound(*kind, bound)).collect();
        let list_levels = |is_lower: bool| {
            let bounds = fixed_bounds.iter().filter(move |(kind, _)| kind.is_lower() == is_lower);
            bounds.map(|(kind, bound)| resolve_level(*kind, bound, unit, total))
        };
        let (mut low, mut high) = (list_levels(true).reduce(f64::max), list_levels(false).reduce(f64::min));
        // A double cannot tell numbers apart that differ after their 16th digit.
        let compare = |bound: &Bound, value: &Numeric| match Numeric::parse(&bound.to_string().replace('_', "")) {
            Some(number) if unit == Unit::Number => value.cmp(&number),
            _ => bound.compare_value(value.to_f64(), total),
        };
        let mut passes = exact.as_ref().is_none_or(|value| {
            value.is_finite() && fixed_bounds.iter().all(|(kind, bound)| kind.accepts(compare(bound, value)))
        });
        let (is_empty, mut not_judged, mut awaits_history) = (scope_rows == 0, None, false);
        let has_no_rows = total == 0 && !matches!(rule, Rule::Schema(_));
        if has_no_rows && (!is_row_count || settings.usual.is_some()) {
            not_judged = Some("0 rows were examined".to_owned());
        } else if let Some(usual) = settings.usual {
            let within = parse_bound(&usual.within, unit.to_distance_unit())?;
            match self.history.map_or(Err(0), |history| history.compute_median(name, usual)) {
                Ok(median) => {
                    let distance = within.resolve_against(median.abs());
                    passes &= value.is_none_or(|value| (value - median).abs() <= distance);
                    low = Some(low.map_or(median - distance, |low| low.max(median - distance)));
                    high = Some(high.map_or(median + distance, |high| high.min(median + distance)));
                    let baseline = if unit == Unit::Time {
                        DurationSeconds(median as i64).to_string()
                    } else {
                        median.to_string()
                    };
                    bounds.push(format!("within {within} of the usual {baseline}"));
                }
                Err(run_count) => {
                    not_judged = Some(format!("{run_count} of {} runs", usual.run_count()));
                    awaits_history = bounds.is_empty() && passes && value.is_some();
                }
            }
        }
        if let Some(reason) = &not_judged {
            let subject = if has_no_rows || bounds.is_empty() { "" } else { "`usual` " };
            note =
                Some(note.into_iter().chain([format!("{subject}not judged: {reason}")]).collect::<Vec<_>>().join("; "));
        }

        let is_minimum = is_row_count
            && fixed_bounds
                .iter()
                .any(|(kind, bound)| kind.is_lower() && !kind.accepts(bound.compare_value(0.0, total)));
        let apply_severity = |verdict| if settings.severity == Severity::Fail { verdict } else { Verdict::Warn };
        let verdict = match value {
            _ if !passes && (!is_empty || is_minimum || matches!(rule, Rule::Schema(_))) => {
                apply_severity(Verdict::Fail)
            }
            _ if is_empty && self.allow_empty => Verdict::Pass,
            _ if is_empty => Verdict::NoData,
            None => apply_severity(Verdict::NoData),
            Some(_) if awaits_history || (has_no_rows && !self.allow_empty) => Verdict::Warn,
            Some(_) => Verdict::Pass,
        };
        if settings.severity == Severity::Quarantine {
            (bounds, high, note) = (Vec::new(), None, (!passes).then(|| "set aside".into()).or(note));
        }
        let of = (unit == Unit::Rows && (rule.counts_violations() || settings.filter.is_some())).then_some(total);
        let value = exact.as_ref().and_then(to_json_number);
        Ok(RuleResult {
            name: name.into(),
            description: rule.format_description(),
            measure: rule.measure().into(),
            violation: if let Rule::Range(rule) = rule { format_range_violation(rule, scope.values)? } else { None },
            value,
            verdict,
            of,
            bounds: bounds.join(", "),
            low,
            high,
            note,
            not_judged,
            awaits_history,
            sample: None,
        })
    }

    /// The measure as a number, and a note on it.
    fn compute_value(&self, measured: &Measured) -> Result<(Option<Numeric>, Option<String>)> {
        let from_count = |count: u64| Some(Numeric::from_units(count.into(), 0));
        Ok(match measured {
            Measured::Count(count) => (from_count(*count), None),
            Measured::Schema(violations) => (
                from_count(violations.len() as u64),
                (!violations.is_empty()).then(|| lakegate_core::truncate_text(&violations.join("; "), 500)),
            ),
            Measured::Newest { time, future_count } => (
                time.map(|time| Numeric::from_f64(self.at.duration_since(time).as_secs_f64())),
                (*future_count > 0).then(|| format!("values in the future left out: {future_count}")),
            ),
            Measured::Number(None) => (None, None),
            Measured::Number(Some(text)) => {
                let number = Numeric::parse(text)
                    .ok_or_else(|| Error::invalid("its SQL does not give a number").with_fix("cast it to one"))?;
                // A double shows every integer below 2^53, and the leading digits of a fraction.
                let is_shown = number.to_f64().abs() < 9e15
                    || to_json_number(&number)
                        .is_some_and(|shown| Numeric::parse(&shown.to_string()).as_ref() == Some(&number));
                let note = (!is_shown)
                    .then(|| format!("the value is {}", lakegate_core::truncate_text(&number.to_string(), 80)));
                (Some(number), note)
            }
        })
    }
}

fn format_bound(kind: BoundKind, bound: &Bound) -> String {
    match kind {
        BoundKind::Min | BoundKind::Max => format!("{} {bound}", kind.key()),
        // `below 5` alone would read as a statement about the value.
        BoundKind::Above | BoundKind::Below => format!("must be {} {bound}", kind.key()),
    }
}

/// `bound` in the measure's unit. For an exclusive bound on rows, that is the nearest count that passes.
fn resolve_level(kind: BoundKind, bound: &Bound, unit: Unit, total: u64) -> f64 {
    let level = bound.resolve_against(total as f64);
    match kind {
        BoundKind::Above if unit == Unit::Rows => level.floor() + 1.0,
        BoundKind::Below if unit == Unit::Rows => (level.ceil() - 1.0).max(0.0),
        BoundKind::Min | BoundKind::Max | BoundKind::Above | BoundKind::Below => level,
    }
}

/// Where the values that `rule` counts lie, such as `below 0`.
fn format_range_violation(rule: &Range, values: &Values) -> Result<Option<String>> {
    let render = |end: &Option<Template>| {
        end.as_ref().map(|end| end.render(values).map(|text| lakegate_core::truncate_text(&text, 60))).transpose()
    };
    Ok(match (render(&rule.from)?, render(&rule.to)?) {
        (Some(from), Some(to)) => Some(format!("outside {from} to {to}")),
        (Some(from), None) => Some(format!("below {from}")),
        (None, Some(to)) => Some(format!("above {to}")),
        (None, None) => None,
    })
}

fn to_json_number(value: &Numeric) -> Option<Number> {
    value.to_units(0).and_then(Number::from_i128).or_else(|| Number::from_f64(value.to_f64()))
}

/// Compares `quarantined_rows`, out of `total`, with the quarantine's `max`.
pub fn evaluate_quarantine(quarantined_rows: u64, total: u64, max: &Bound) -> RuleResult {
    let is_over = max.compare_value(quarantined_rows as f64, total) == Ordering::Greater;
    RuleResult {
        name: "quarantined".into(),
        description: None,
        measure: "quarantine".into(),
        violation: None,
        value: Some(quarantined_rows.into()),
        verdict: if is_over { Verdict::Fail } else { Verdict::Pass },
        of: Some(total),
        bounds: format!("max {max}"),
        low: None,
        high: Some(max.resolve_against(total as f64)),
        note: None,
        not_judged: None,
        awaits_history: false,
        sample: None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{build_columns, build_scope, parse_rule};
    use lakegate_sql::Dialect;

    const EVALUATOR: RuleEvaluator = RuleEvaluator { at: Timestamp::UNIX_EPOCH, allow_empty: false, history: None };
    const NULLS: &str = r#"{"nulls": {"column": "id"}}"#;
    const METRIC: &str = r#"{"metric": {"sql": "avg(id)", "min": "0"}}"#;

    /// `cells` is the row of the main query: the row count, then each aggregate. An empty cell is NULL.
    fn try_evaluate(evaluator: &RuleEvaluator, rules: &[&str], cells: &[&str]) -> Result<CheckReport> {
        let rules: Vec<Rule> = rules.iter().copied().map(parse_rule).collect();
        let row = cells.iter().map(|cell| (!cell.is_empty()).then(|| cell.to_string())).collect();
        let scope = build_scope(Dialect::Trino, &rules);
        evaluator.build_report(
            &scope,
            &crate::CheckPlan::new(&scope, &build_columns(), Vec::new())?.read_measurements(&[row])?,
        )
    }

    fn evaluate_one(rule: &str, cells: &[&str]) -> RuleResult {
        try_evaluate(&EVALUATOR, &[rule], cells).unwrap().rules.remove(0)
    }

    #[test]
    fn violation_count_defaults_to_max_zero() {
        assert_eq!(evaluate_one(NULLS, &["10", "0"]).verdict, Verdict::Pass);
        let result = evaluate_one(NULLS, &["10", "1"]);
        assert_eq!((result.verdict, result.bounds.as_str(), result.of), (Verdict::Fail, "max 0", Some(10)));
    }

    #[test]
    fn percentage_is_inclusive_and_relative_to_the_rule_filter() {
        let rule = r#"{"nulls": {"column": "id", "where": "c", "max": "10%"}}"#;
        assert_eq!(evaluate_one(rule, &["1000", "30", "3"]).verdict, Verdict::Pass);
        assert_eq!(evaluate_one(rule, &["1000", "30", "4"]).verdict, Verdict::Fail);
    }

    #[test]
    fn exclusive_bounds_reject_equality_and_replace_the_default() {
        let rule = r#"{"nulls": {"column": "id", "above": "1", "below": "7%"}}"#;
        let verdicts = ["1", "2", "6", "7"].map(|count| evaluate_one(rule, &["100", count]).verdict);
        assert_eq!(verdicts, [Verdict::Fail, Verdict::Pass, Verdict::Pass, Verdict::Fail]);
        let result = evaluate_one(rule, &["100", "2"]);
        assert_eq!((result.low, result.high), (Some(2.0), Some(6.0)));
        assert_eq!(result.bounds, "must be above 1, must be below 7%");
        let evaluator = RuleEvaluator { allow_empty: true, ..EVALUATOR };
        let report = try_evaluate(&evaluator, &[r#"{"row_count": {"above": "0"}}"#], &["0"]).unwrap();
        assert_eq!(report.verdict, Verdict::Fail);
    }

    #[test]
    fn range_result_states_the_range() {
        for (ends, count, expected) in [
            (r#""from": "0""#, "1", "1 of 4 rows (25%) below 0"),
            (r#""to": "9""#, "0", "0 rows above 9"),
            (r#""from": "0", "to": "9""#, "2", "2 of 4 rows (50%) outside 0 to 9"),
        ] {
            let result = evaluate_one(&format!(r#"{{"range": {{"column": "id", {ends}}}}}"#), &["4", count]);
            assert_eq!(result.to_string(), format!("range(id): {expected}; max 0"));
        }
    }

    #[test]
    fn breach_error_has_the_description_on_one_line() {
        let rule = r#"{"nulls": {"column": "id", "description": "Required\n by\u001b billing\n"}}"#;
        let error = try_evaluate(&EVALUATOR, &[rule], &["4", "1"]).unwrap().to_breach_error("t").unwrap();
        assert_eq!(error.message, "t breaks its rules\n• nulls(id): 1 of 4 rows (25%); max 0 — Required by billing");
    }

    #[test]
    fn warn_and_quarantine_severities_do_not_block() {
        assert_eq!(evaluate_one(r#"{"nulls": {"severity": "warn"}}"#, &["10", "1"]).verdict, Verdict::Warn);
        let result = evaluate_one(r#"{"nulls": {"severity": "quarantine"}}"#, &["10", "1"]);
        assert_eq!((result.verdict, result.high), (Verdict::Warn, None));
    }

    #[test]
    fn empty_scope_is_no_data_unless_allowed() {
        assert_eq!(try_evaluate(&EVALUATOR, &[NULLS], &["0", "0"]).unwrap().verdict, Verdict::NoData);
        let evaluator = RuleEvaluator { allow_empty: true, ..EVALUATOR };
        assert_eq!(try_evaluate(&evaluator, &[NULLS, METRIC], &["0", "0", ""]).unwrap().verdict, Verdict::Pass);
    }

    #[test]
    fn minimum_row_count_fails_even_if_empty_is_allowed() {
        let evaluator = RuleEvaluator { allow_empty: true, ..EVALUATOR };
        assert_eq!(
            try_evaluate(&evaluator, &[r#"{"row_count": {"min": "1"}}"#], &["0"]).unwrap().verdict,
            Verdict::Fail
        );
    }

    #[test]
    fn null_or_non_finite_metric_does_not_pass() {
        assert_eq!(evaluate_one(METRIC, &["10", ""]).verdict, Verdict::NoData);
        for value in ["NaN", "Infinity"] {
            assert_eq!(evaluate_one(METRIC, &["10", value]).verdict, Verdict::Fail, "{value}");
        }
    }

    #[test]
    fn failure_takes_precedence_over_no_data() {
        assert_eq!(try_evaluate(&EVALUATOR, &[NULLS, METRIC], &["10", "1", ""]).unwrap().verdict, Verdict::Fail);
    }

    #[test]
    fn malformed_result_is_an_error() {
        for cells in [&["10"][..], &["10", ""], &["10", "1.5"]] {
            assert!(try_evaluate(&EVALUATOR, &[NULLS], cells).is_err(), "{cells:?}");
        }
    }

    #[test]
    fn freshness_is_the_age_in_seconds() {
        let result =
            evaluate_one(r#"{"freshness": {"column": "seen", "max": "1h"}}"#, &["1", "1969-12-31T22:30:00Z", "2"]);
        assert_eq!((result.as_f64(), result.verdict), (Some(5400.0), Verdict::Fail));
        assert_eq!(result.note.unwrap(), "values in the future left out: 2");
    }

    #[test]
    fn metric_is_compared_with_every_digit() {
        let rule = r#"{"metric": {"sql": "max(id)", "max": "9007199254740992"}}"#;
        assert_eq!(evaluate_one(rule, &["1", "9007199254740992"]).verdict, Verdict::Pass);
        let result = evaluate_one(rule, &["1", "9007199254740993"]);
        assert_eq!((result.verdict, result.value.unwrap().as_u64()), (Verdict::Fail, Some(9_007_199_254_740_993)));
        assert_eq!(evaluate_one(rule, &["1", "9007199254740992.1"]).note.unwrap(), "the value is 9007199254740992.1");
    }

    #[test]
    fn rule_that_examined_no_rows_warns_unless_empty_is_allowed() {
        let (rule, cells) = (r#"{"nulls": {"column": "id", "where": "c"}}"#, ["10", "0", "0"]);
        let result = evaluate_one(rule, &cells);
        assert_eq!((result.verdict, result.awaits_history), (Verdict::Warn, false));
        assert_eq!(result.note.unwrap(), "not judged: 0 rows were examined");
        let report = try_evaluate(&RuleEvaluator { allow_empty: true, ..EVALUATOR }, &[rule], &cells).unwrap();
        assert!(report.verdict == Verdict::Pass && report.rules[0].not_judged.is_some());
    }

    #[test]
    fn rule_without_history_warns_only_if_it_has_no_other_bound() {
        let history = History::from_daily_row_counts(&[1.0, 1.0]);
        let evaluate = |rule| {
            let evaluator = RuleEvaluator { history: Some(&history), ..EVALUATOR };
            let result = try_evaluate(&evaluator, &[rule], &["5"]).unwrap().rules.remove(0);
            (result.verdict, result.awaits_history, result.note.unwrap_or_default())
        };
        assert_eq!(
            evaluate(r#"{"row_count": {"usual": {"within": "1"}}}"#),
            (Verdict::Warn, true, "not judged: 2 of 7 runs".into())
        );
        assert_eq!(
            evaluate(r#"{"row_count": {"min": "1", "usual": {"within": "1"}}}"#),
            (Verdict::Pass, false, "`usual` not judged: 2 of 7 runs".into())
        );
        assert_eq!(evaluate(r#"{"row_count": {}}"#), (Verdict::Pass, false, String::new()));
    }

    #[test]
    fn duplicates_are_keys_minus_distinct_keys() {
        assert_eq!(evaluate_one(r#"{"duplicates": {"columns": ["id"]}}"#, &["10", "9", "6"]).as_f64(), Some(3.0));
    }

    #[test]
    fn schema_lists_missing_and_mistyped_columns() {
        let result = evaluate_one(r#"{"schema": {"columns": {"id": "text", "code": "any", "x": "any"}}}"#, &["1"]);
        assert_eq!(result.note.unwrap(), "`id` is integer, not text; `x` is missing");
    }

    #[test]
    fn usual_bound_surrounds_the_median_once_there_is_history() {
        let rule = r#"{"row_count": {"usual": {"within": "10%", "of_last": 3}}}"#;
        assert_eq!(evaluate_one(rule, &["500"]).verdict, Verdict::Warn);
        let history = History::from_daily_row_counts(&[100.0, 900.0, 50.0]);
        let evaluator = RuleEvaluator { history: Some(&history), ..EVALUATOR };
        for (rows, expected) in
            [("89", Verdict::Fail), ("90", Verdict::Pass), ("110", Verdict::Pass), ("111", Verdict::Fail)]
        {
            let result = try_evaluate(&evaluator, &[rule], &[rows]).unwrap().rules.remove(0);
            assert_eq!((result.verdict, result.low, result.high), (expected, Some(90.0), Some(110.0)), "{rows}");
        }
    }

    #[test]
    fn quarantine_fails_only_above_its_maximum() {
        let max = Bound::parse("5%", Unit::Rows).unwrap();
        assert_eq!([10, 11].map(|rows| evaluate_quarantine(rows, 200, &max).verdict), [Verdict::Pass, Verdict::Fail]);
    }
}
