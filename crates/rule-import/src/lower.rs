//! Turns assertions into rules: built-in ones where they are exact, and otherwise SQL.

use bigdecimal::{BigDecimal, ToPrimitive};
use lakegate_config::rules_text::RuleLine;
use lakegate_core::{Error, Result, duration::DurationSeconds};
use lakegate_sql::Dialect;
use serde_json::json;

use crate::{
    model::{Assertion, Check, DuplicateCount, Measure, render_indicator},
    predicate::{Column, Operand, Predicate},
    scalar::Scalar,
    threshold::{Threshold, Unit},
};

/// The rules for the `assertions` of `check`. Each has the check's name, with a suffix if that would not be unique.
pub fn lower_assertions(check: &Check, assertions: &[Assertion], dialect: Dialect) -> Result<Vec<RuleLine>> {
    let (mut failures, mut warnings) = (Vec::new(), Vec::new());
    for assertion in assertions {
        let counts_rows = !matches!(assertion.measure, Measure::Aggregate(_) | Measure::Freshness { .. });
        let normalize = |threshold: &Threshold| match counts_rows {
            true => threshold.normalize_for_rows(assertion.unit),
            false => Ok(threshold.clone()),
        };
        let warn = assertion.warn.clone().map(|warn| assertion.fail.iter().fold(warn, Threshold::exclude_failing));
        let fail = assertion.fail.as_ref().map(normalize).transpose()?;
        let warn = warn.as_ref().map(normalize).transpose()?.filter(|warn| Some(warn) != fail.as_ref());
        for (threshold, rules) in [(fail, &mut failures), (warn, &mut warnings)] {
            if let Some(threshold) = threshold {
                rules.extend(lower_assertion(assertion, &threshold, dialect)?);
            }
        }
    }
    let mut named = Vec::new();
    for (rules, is_warning) in [(&failures, false), (&warnings, true)] {
        for (index, rule) in rules.iter().enumerate() {
            let is_repeated = rules.iter().filter(|other| other.measure == rule.measure).count() > 1;
            let suffixes = [
                (rules.len() > 1).then(|| rule.measure.to_owned()),
                is_repeated.then(|| (index + 1).to_string()),
                (is_warning && !failures.is_empty()).then(|| "warn".to_owned()),
            ];
            let suffix = suffixes.into_iter().flatten().collect::<Vec<_>>().join(" ");
            let name = if suffix.is_empty() { check.name.clone() } else { format!("{} ({suffix})", check.name) };
            let rule = rule.clone().with_setting("severity", is_warning.then_some("warn"));
            named.push(rule.with_setting("name", name).with_setting("description", check.description.clone()));
        }
    }
    Ok(named)
}

fn lower_assertion(assertion: &Assertion, threshold: &Threshold, dialect: Dialect) -> Result<Vec<RuleLine>> {
    let has_filter = !assertion.filters.is_empty() && !matches!(assertion.measure, Measure::Schema(_));
    let filter = has_filter.then(|| Predicate::All(assertion.filters.clone()).render_sql(dialect));
    let zero = Threshold::at_most(0);
    let (rules, threshold) = if threshold.is_complement {
        (vec![lower_complement(assertion, threshold, dialect)?], &zero)
    } else {
        (lower_measure(&assertion.measure, *threshold == zero, dialect)?, threshold)
    };
    let complete_rule =
        |rule: RuleLine| add_bounds(rule.with_setting("where", filter.clone()), threshold, assertion.unit);
    rules.into_iter().map(complete_rule).collect()
}

/// A rule's bounds cannot exclude a range, so this gives a metric that is 1 inside it.
fn lower_complement(assertion: &Assertion, threshold: &Threshold, dialect: Dialect) -> Result<RuleLine> {
    let sql = render_aggregate(&assertion.measure, dialect).filter(|_| assertion.unit == Unit::Absolute).ok_or_else(
        || {
            Error::invalid("its threshold passes values on both sides of a range")
                .with_fix("keep one side as `min` or `max`")
        },
    )?;
    let interval = threshold.interval.try_map(|value| Ok(Operand::Literal(Scalar::Number(format_decimal(value)))))?;
    Ok(build_metric(render_indicator(&Predicate::Within(Column { name: None, sql }, interval), dialect)))
}

fn render_aggregate(measure: &Measure, dialect: Dialect) -> Option<String> {
    match measure {
        Measure::RowCount => Some("count(*)".into()),
        Measure::Rows(condition) => Some(format!("sum({})", render_indicator(condition, dialect))),
        Measure::DistinctValues(column, condition) => Some(render_distinct_count(column, condition, dialect)),
        Measure::Aggregate(sql) => Some(Column::from_sql(sql, dialect).sql),
        Measure::Duplicates { .. } | Measure::Orphans { .. } | Measure::Freshness { .. } | Measure::Schema(_) => None,
    }
}

fn render_distinct_count(column: &Column, condition: &Predicate, dialect: Dialect) -> String {
    format!("count(DISTINCT CASE WHEN {} THEN {} END)", condition.render_sql(dialect), column.sql)
}

/// If `is_zero_tolerance`, only whether the count is zero matters, so it may be split or counted in another way.
fn lower_measure(measure: &Measure, is_zero_tolerance: bool, dialect: Dialect) -> Result<Vec<RuleLine>> {
    let lower_condition = |condition: &Predicate| {
        let build_sql_rule = || RuleLine::new("failed_rows").with_setting("condition", condition.render_sql(dialect));
        condition.to_builtin_rule().unwrap_or_else(build_sql_rule)
    };
    let list_names = |columns: &[Column]| -> Result<Vec<String>> {
        columns.iter().map(|column| column.require_name().map(String::from)).collect()
    };
    Ok(vec![match measure {
        Measure::RowCount => RuleLine::new("row_count"),
        Measure::Rows(condition) | Measure::DistinctValues(_, condition) if is_zero_tolerance => {
            let alternatives = condition.list_alternatives();
            if alternatives.iter().any(|alternative| alternative.to_builtin_rule().is_some()) {
                return Ok(alternatives.into_iter().map(lower_condition).collect());
            }
            lower_condition(condition)
        }
        Measure::Rows(condition) => lower_condition(condition),
        Measure::DistinctValues(column, condition) => build_metric(render_distinct_count(column, condition, dialect)),
        Measure::Duplicates { columns, count, nulls_are_equal } => match columns.as_slice() {
            [Column { name: None, sql }] if is_zero_tolerance && !nulls_are_equal => {
                build_metric(format!("count({sql}) - count(DISTINCT {sql})"))
            }
            _ => {
                let count = match count {
                    DuplicateCount::Surplus => None,
                    DuplicateCount::Keys => Some("keys"),
                    DuplicateCount::Rows => Some("rows"),
                };
                RuleLine::new("duplicates")
                    .with_setting("columns", list_names(columns)?)
                    .with_setting("count", count)
                    .with_setting("nulls", nulls_are_equal.then_some("equal"))
            }
        },
        Measure::Orphans { columns, table, referenced } => {
            let (key, own, referenced) = match (list_names(columns)?.as_slice(), list_names(referenced)?.as_slice()) {
                ([own], [referenced]) => ("column", json!(own), json!(referenced)),
                (own, referenced) => ("columns", json!(own), json!(referenced)),
            };
            RuleLine::new("orphans")
                .with_setting(key, own)
                .with_setting("references", json!({"table": table, key: referenced}))
        }
        Measure::Freshness { column, is_end_of_day } => RuleLine::new("freshness")
            .with_setting("column", column.require_name()?)
            .with_setting("end_of_day", is_end_of_day.then_some(true)),
        Measure::Schema(columns) => RuleLine::new("schema").with_setting("columns", json!(columns)),
        Measure::Aggregate(sql) => build_metric(sql.clone()),
    }])
}

fn build_metric(sql: String) -> RuleLine {
    RuleLine::new("metric").with_setting("sql", sql)
}

fn add_bounds(mut rule: RuleLine, threshold: &Threshold, unit: Unit) -> Result<RuleLine> {
    let measure = rule.measure;
    if *threshold == Threshold::at_most(0) && !["row_count", "freshness", "metric"].contains(&measure) {
        return Ok(rule);
    }
    let format_bound = |value: &BigDecimal| match (measure, unit) {
        ("freshness", _) => (value.to_i64().filter(|_| value.is_integer()))
            .map(|seconds| DurationSeconds(seconds).to_string())
            .ok_or_else(|| Error::invalid("its threshold is not a whole number of seconds")),
        ("metric", _) | (_, Unit::Absolute) => Ok(format_decimal(value)),
        (_, Unit::Percent | Unit::RoundedPercent) => Ok(format!("{}%", format_decimal(value))),
    };
    let bounds = threshold.interval.try_map(format_bound)?;
    // Every count passes. Without a bound, the default `max: 0` would apply.
    if bounds.list_limits().next().is_none() {
        return Ok(rule.with_setting("min", 0));
    }
    for (end, inclusive_key, exclusive_key) in [(bounds.lower, "min", "above"), (bounds.upper, "max", "below")] {
        if let Some(end) = end {
            rule = rule.with_setting(if end.is_inclusive { inclusive_key } else { exclusive_key }, end.value);
        }
    }
    Ok(rule)
}

fn format_decimal(value: &BigDecimal) -> String {
    value.normalized().to_plain_string()
}
