//! The metrics of SodaCL, and their thresholds.

use bigdecimal::BigDecimal;
use lakegate_core::{Error, Result};
use lakegate_sql::Dialect;
use regex::regex;

use super::validity::Validity;
use crate::{
    fields::Fields,
    model::{
        Assertion, DuplicateCount, Measure, Translation, build_unknown_check_error, convert_to_seconds,
        render_statistic,
    },
    predicate::Column,
    query::translate_metric_query,
    scalar::parse_decimal,
    threshold::{Interval, Threshold, Unit},
};

/// The measure, unit and filters of the metric `name` of `columns`. The caller sets the thresholds.
pub fn translate_metric(
    name: &str,
    columns: &[Column],
    fields: &mut Fields,
    table: &str,
    dialect: Dialect,
) -> Result<Assertion> {
    let unit = if name.ends_with("_percent") { Unit::RoundedPercent } else { Unit::Absolute };
    if let Some(sql) = fields.take_text(&format!("{name}_expression"))? {
        return Ok(Assertion::expect_zero(Measure::Aggregate(sql)));
    }
    if let Some(sql) = fields.take_text(&format!("{name}_query"))? {
        let (measure, filter) = translate_metric_query(&sql, table, dialect)?;
        return Ok(Assertion::expect_zero(measure).with_filter(filter));
    }
    let (measure, filter) = match (name, columns) {
        ("row_count", []) => (Measure::RowCount, None),
        ("freshness", [column]) => (Measure::Freshness { column: column.clone(), is_end_of_day: true }, None),
        ("duplicate_count" | "duplicate_percent", [_, ..]) => {
            (Measure::from_key(columns.to_vec(), DuplicateCount::Keys), None)
        }
        (_, [column]) | ("percentile", [column, _]) => {
            let validity = Validity::from_fields(fields, column, true)?;
            let is_filtered = validity.has_missing_values() || validity.has_invalid_values();
            let filter = is_filtered.then(|| validity.build_valid_condition());
            match (name, columns) {
                ("missing_count" | "missing_percent", _) => (Measure::Rows(validity.build_missing_condition()), None),
                ("invalid_count" | "invalid_percent", _) => {
                    // An unread key such as `valid format` explains the lack of a condition best.
                    let condition =
                        validity.build_invalid_condition().or_else(|error| fields.reject_unread().and(Err(error)));
                    (Measure::Rows(condition?), None)
                }
                ("valid_count", _) => (Measure::RowCount, Some(validity.build_valid_condition())),
                ("percentile", [_, fraction]) if dialect == Dialect::Postgres => {
                    let sql = format!("percentile_disc({}) WITHIN GROUP (ORDER BY {})", fraction.sql, column.sql);
                    (Measure::Aggregate(sql), filter)
                }
                _ => {
                    let sql = render_statistic(name, column, dialect).ok_or_else(|| build_unknown_check_error(name))?;
                    (Measure::Aggregate(sql), filter)
                }
            }
        }
        _ => return Err(build_unknown_check_error(name)),
    };
    Ok(Assertion::expect_zero(measure).with_unit(unit).with_filter(filter))
}

/// Sets the thresholds of `assertion`: the passing condition `inline`, or else the `fail` and `warn` settings.
pub fn apply_thresholds(mut assertion: Assertion, inline: &str, fields: &mut Fields) -> Result<Translation> {
    let is_age = matches!(assertion.measure, Measure::Freshness { .. });
    let mut omissions = Vec::new();
    let mut take_passing = |key: &str| -> Result<Option<Threshold>> {
        let Some(text) = fields.take_text(key)? else { return Ok(None) };
        if !inline.is_empty() {
            return Err(Error::invalid(format!("Soda ignores `{key}: {text}` beside the threshold `{inline}`"))
                .with_fix("to warn instead of failing, add `severity: warn` to the rule"));
        }
        let condition = text.strip_prefix("when").unwrap_or("");
        let failing = parse_threshold(condition, is_age).map_err(|_| {
            Error::invalid(format!("`{key}: {text}` is not one condition"))
                .with_fix("write it as `when > 5` or `when not between 2 and 20`, and import again")
        });
        Ok(Some(failing?.negate()))
    };
    let [fail, warn] = ["fail", "warn"].map(|key| {
        take_passing(key).unwrap_or_else(|error| {
            omissions.push(error);
            None
        })
    });
    if !inline.is_empty() {
        assertion.fail = Some(parse_threshold(inline, is_age)?);
    } else if fail.is_some() || warn.is_some() {
        (assertion.fail, assertion.warn) = (fail, warn);
    } else {
        return Err(omissions.into_iter().next().unwrap_or_else(|| Error::invalid("it has no threshold")));
    }
    if is_age {
        // Soda takes the duration as a maximum, whatever the operator.
        for threshold in assertion.fail.iter_mut().chain(&mut assertion.warn) {
            let upper = threshold.interval.upper.clone().filter(|_| threshold.interval.lower.is_none());
            *threshold =
                Threshold::at_most(upper.ok_or_else(|| Error::invalid("its threshold is not a maximum age"))?.value);
        }
    }
    Ok(Translation { omissions, ..assertion.into() })
}

/// Parses a comparison such as `< 5%`, or a range such as `not between (1 and 5]`.
fn parse_threshold(text: &str, is_age: bool) -> Result<Threshold> {
    let text = text.trim();
    // Soda ignores a percent sign.
    let parse_value =
        |text: &str| if is_age { parse_age(text.trim()) } else { parse_decimal(text.trim().trim_end_matches('%')) };
    if let Some(comparison) = regex!(r"^([<>=!]+)(.+)$").captures(text) {
        return Threshold::from_comparison(&comparison[1], parse_value(&comparison[2])?);
    }
    let range = regex!(r"^(not\s+)?between\s*([(\[]?)(.+?)\sand\s(.+?)([)\]]?)$").captures(text);
    let range = range.ok_or_else(|| Error::invalid(format!("`{text}` is not a threshold")))?;
    let (lower, upper) = (parse_value(&range[3])?, parse_value(&range[4])?);
    let interval = Interval::new(Some(lower), &range[2] != "(", Some(upper), &range[5] != ")");
    Ok(Threshold { interval, is_complement: range.get(1).is_some() })
}

/// The seconds in an age such as `1d6h`.
fn parse_age(text: &str) -> Result<BigDecimal> {
    if !regex!("^([0-9]+[dhms])+$").is_match(text) {
        return Err(Error::invalid(format!("`{text}` is not an age such as 1d6h")));
    }
    let convert_part = |part: &str| {
        let (count, unit) = part.split_at(part.len() - 1);
        convert_to_seconds(&parse_decimal(count)?, if unit == "m" { "minute" } else { unit })
    };
    text.split_inclusive(char::is_alphabetic).map(convert_part).sum()
}

#[cfg(test)]
mod tests {
    use crate::test_support::*;

    const CHECKS: &str = "checks for t:\n  - CHECK";

    #[test]
    fn thresholds_keep_their_ends_and_severity() {
        let cases = r#"
row_count between (10 and 20]
  row_count: { min: 11, max: 20 }
missing_count(c) < 5%
  nulls: { column: c, max: 4 }
missing_percent(c) = 0
  nulls: { column: c, below: 0.005% }
avg(c) < -1.5
  metric: { sql: avg(c), below: -1.5 }
row_count != 0
  row_count: { min: 1 }
duplicate_count(a, "b c"): { warn: when between 1 and 10, fail: when > 10 }
  duplicates: { columns: [a, b c], count: keys, max: 10 }
  duplicates: { columns: [a, b c], count: keys, severity: warn }
row_count not between 5 and 7
  metric: { sql: "CASE WHEN count(*) >= 5 AND count(*) <= 7 THEN 1 ELSE 0 END", max: 0 }
missing_percent(c) not between 5 and 7
  ! both sides of a range
freshness(c): { warn: when > 90m, fail: when > 1d6h }
  freshness: { column: c, end_of_day: true, max: "1d6h" }
  freshness: { column: c, end_of_day: true, max: "1h30m", severity: warn }
row_count > 5: { warn: when fail }
  row_count: { min: 6 }
  ! partly translated: row_count > 5: Soda ignores `warn: when fail`
avg(c): { warn: when < 2 when > 20 }
  ! not translated: avg(c): `warn: when < 2 when > 20` is not one condition
row_count > ${MIN}
  ! has a template or a variable
missing_count(c) < 0
  ! no number of rows could pass"#;
        assert_cases(CHECKS, Postgres, cases);
    }

    #[test]
    fn validity_keys_make_one_count() {
        let cases = r#"
invalid_count(c) = 0: { valid values: [NO, 007, "it''s {{ a }}"], valid min length: 2 }
  allowed: { column: c, values: ["NO", 7, "it's {{ '{{' }} a }}"] }
  failed_rows: { condition: "NOT (length(c) >= 2)" }
invalid_count(c) <= 1: { valid regex: ^a, valid max length: 2 }
  failed_rows: { condition: "NOT (c ~ '^a') OR NOT (length(c) <= 2)", max: 1 }
invalid_count(c) = 0: { valid regex: '^\w$' }
  failed_rows: { condition: "NOT (c ~ E'^\\\\w$')" }
invalid_count(c) = 0: { valid min: 1, missing values: [-1], filter: a = 1 }
  failed_rows: { condition: "c NOT IN ((-1)) AND (NOT (c >= 1))", where: "a = 1" }
missing_count(c) <= 1: { missing values: [n/a, null] }
  failed_rows: { condition: "c IS NULL OR c IN ('n/a')", max: 1 }
avg(c) >= 1: { valid max: 9 }
  metric: { sql: avg(c), where: "(c IS NOT NULL) AND (c <= 9)", min: 1 }
invalid_count(c) = 0: { valid format: email }
  ! `valid_format: email` has no equivalent
invalid_count(c) = 0: { valid min: 1, include null: true }
  ! `include_null` has no equivalent
total_percent >= 1: { total_percent expression: sum(a) }
  metric: { sql: sum(a), min: 1 }
late = 0: { late query: select count(*) from t where a > b }
  failed_rows: { condition: "a > b" }"#;
        assert_cases(CHECKS, Postgres, cases);
    }
}
