//! A dbt test's config, which turns the number of rows that its query returns into a verdict.

use bigdecimal::BigDecimal;
use lakegate_core::{Error, Result};
use regex::regex;

use crate::{
    fields::{Fields, build_value_error},
    model::{Assertion, Measure, Translation},
    scalar::parse_decimal,
    threshold::{Threshold, Unit},
};

/// These say where the failures are stored, and how the test is selected.
const STORAGE_KEYS: [&str; 9] =
    ["tags", "meta", "store_failures", "store_failures_as", "alias", "schema", "database", "group", "docs"];

/// What a test's query returns.
pub enum Failures {
    /// One row for each unit of the assertion's measure.
    Counted(Assertion),
    /// One row if the translation fails, and otherwise none.
    Single(Translation),
    /// Some rows if the assertion fails, in a number that no measure has.
    Uncounted(Assertion),
}

impl From<Measure> for Failures {
    fn from(measure: Measure) -> Self {
        Self::Counted(Assertion::expect_zero(measure))
    }
}

/// The counts of failures that give no error and no warning; `None` if every count does.
pub struct TestConfig {
    fail: Option<Threshold>,
    warn: Option<Threshold>,
    filters: [Option<String>; 2],
}

impl TestConfig {
    /// Reads the config's keys, and the `row_condition` that dbt_expectations has on every test of rows.
    pub fn from_fields(fields: &mut Fields) -> Result<Self> {
        fields.ignore_keys(&STORAGE_KEYS);
        let limit = fields.take_decimal("limit")?;
        let severity = fields.take_text("severity")?.unwrap_or("error".into());
        let fail = match severity.to_lowercase().as_str() {
            "error" => take_threshold(fields, "error_if", limit.as_ref())?,
            "warn" => None,
            _ => return Err(build_value_error("severity", &severity)),
        };
        fields.ignore_keys(&["error_if"]);
        if let Some(sql) = fields.take_text("fail_calc")?.filter(|sql| !sql.eq_ignore_ascii_case("count(*)")) {
            return Err(build_value_error("fail_calc", &sql).with_fix("write the aggregate as a `metric`"));
        }
        let warn = take_threshold(fields, "warn_if", limit.as_ref())?;
        Ok(Self { fail, warn, filters: [fields.take_text("where")?, fields.take_text("row_condition")?] })
    }

    /// The meaning of a test whose query returns `failures`.
    pub fn apply_to(self, failures: Failures) -> Result<Translation> {
        let Self { fail, warn, filters } = self;
        let is_breached = |threshold: &Option<Threshold>, count| threshold.as_ref().is_some_and(|t| !t.contains(count));
        let is_zero_tolerance = [&fail, &warn].into_iter().flatten().all(|t| *t == Threshold::at_most(0));
        let translation = match failures {
            _ if fail.is_none() && warn.is_none() => return Err(build_unreachable_error()),
            Failures::Counted(assertion) => Assertion { fail, warn, ..assertion }.into(),
            Failures::Uncounted(assertion) if is_zero_tolerance => Assertion { fail, warn, ..assertion }.into(),
            Failures::Uncounted(_) => {
                return Err(Error::invalid("no measure counts its failures as dbt does")
                    .with_fix("remove `error_if` and `warn_if`, import again, and bound the rows with `max`"));
            }
            Failures::Single(translation) => match [0, 1].map(|n| (is_breached(&fail, n), is_breached(&warn, n))) {
                [(false, false), (true, _)] => translation,
                [(false, false), (false, true)] => translation.with_warning(true),
                _ => return Err(build_unreachable_error()),
            },
        };
        Ok(filters.into_iter().fold(translation, Translation::with_filter))
    }
}

fn build_unreachable_error() -> Error {
    Error::invalid("its `error_if`, `warn_if` and `limit` do not tell bad data from good").with_fix("remove them")
}

/// The counts for which the condition under `key` is false, after `limit` has capped them.
fn take_threshold(fields: &mut Fields, key: &str, limit: Option<&BigDecimal>) -> Result<Option<Threshold>> {
    let condition = fields.take_text(key)?.unwrap_or("!= 0".into());
    let captures = regex!(r"^([<>=!]+)\s*([0-9.]+)$").captures(&condition);
    let captures = captures.ok_or_else(|| build_value_error(key, &condition).with_fix("write it as in `>10`"))?;
    let passing = Threshold::from_comparison(&captures[1], parse_decimal(&captures[2])?)?.negate();
    let passing = passing.normalize_for_rows(Unit::Absolute)?;
    match limit {
        None => Ok(Some(passing)),
        Some(limit) if passing.interval.lower.is_none() => Ok((!passing.contains(limit.clone())).then_some(passing)),
        Some(_) => Err(Error::invalid(format!("`limit` has no equivalent beside `{key}: {condition}`"))),
    }
}

#[cfg(test)]
mod tests {
    use crate::test_support::*;

    #[test]
    fn config_decides_bounds_and_severity() {
        let cases = r#"
not_null: { config: { error_if: ">5" } }
  nulls: { column: c, max: 5 }
  nulls: { column: c, severity: warn }
not_null: { severity: warn, warn_if: ">= 10", error_if: "{{ var('x') }}" }
  nulls: { column: c, max: 9, severity: warn }
not_null: { config: { limit: 5, error_if: ">5" } }
  nulls: { column: c, severity: warn }
not_null: { config: { limit: 5, where: "a or b", store_failures: true } }
  nulls: { column: c, where: a or b }
not_null: { config: { enabled: no } }
dbt_utils.at_least_one: { config: { error_if: ">1" } }
  metric: { sql: count(c), min: 1, severity: warn }
dbt_utils.at_least_one: { config: { error_if: ">1", warn_if: ">1" } }
  ! do not tell bad data from good
dbt_expectations.expect_column_distinct_values_to_be_in_set: { value_set: [a], config: { error_if: ">1" } }
  ! no measure counts
not_null: { config: { error_if: ">{{ var('x') }}" } }
  ! has a template
not_null: { config: { error_if: "between 1 and 5" } }
  ! `error_if: between 1 and 5` has no equivalent
not_null: { config: { fail_calc: sum(n) } }
  ! `fail_calc: sum(n)`
not_null: { config: { sql_header: x } }
  ! `sql_header` has no equivalent"#;
        assert_cases("models: [{ name: t, columns: [{ name: c, tests: [CHECK] }] }]", Postgres, cases);
    }

    #[test]
    fn warning_beside_a_failure_has_a_suffix() {
        let import =
            import_text("models: [{ name: t, tests: [not_null: { name: n, column_name: c, error_if: '>1' }] }]");
        assert_eq!(list_names(&import), ["n", "n (warn)"]);
    }
}
