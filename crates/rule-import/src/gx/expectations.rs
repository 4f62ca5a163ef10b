//! The meaning of each expectation on a SQL table.

use bigdecimal::BigDecimal;
use lakegate_core::{Error, Result};
use lakegate_sql::Dialect;

use crate::{
    fields::{Fields, build_value_error},
    model::{
        Assertion, DuplicateCount, Measure, Translation, build_unknown_check_error, convert_to_numbers,
        render_statistic,
    },
    predicate::{Column, Operand, Predicate, list_literals},
    query::translate_row_query,
    schema::{find_type_family, translate_column_names, translate_columns},
    threshold::{Interval, Threshold, Unit},
};

/// The unread arguments of one expectation.
pub struct Expectation<'a> {
    pub fields: Fields<'a>,
    pub dialect: Dialect,
    /// Since GX 1.25, a row with a NULL can be a duplicate of a compound key, and fails a sum or a `>` of columns.
    pub tests_nulls: bool,
}

impl Expectation<'_> {
    /// Reads the arguments of the expectation `kind`.
    pub fn translate_kind(&mut self, kind: &str) -> Result<Translation> {
        // Suites of version 0 spell these defaults out.
        for key in ["parse_strings_as_datetimes", "allow_cross_type_comparisons"] {
            if self.fields.take_flag(key, false)? {
                return Err(build_value_error(key, "true"));
            }
        }
        let name = kind.strip_prefix("expect_").unwrap_or(kind);
        if let Some(translation) = self.translate_schema(name)? {
            return Ok(translation);
        }
        let assertion = match self.translate_table(name)? {
            Some(assertion) => Some(assertion),
            None if self.fields.has_key("column") => self.translate_column(name)?,
            None => None,
        };
        assertion.map(Into::into).ok_or_else(|| match name {
            "column_values_to_match_strftime_format" => Error::invalid(format!("`{kind}` has no equivalent"))
                .with_fix("write a `pattern` rule, or require `timestamp` in a `schema` rule"),
            _ if name.starts_with("table_column") => {
                Error::invalid("no rule counts the columns").with_fix("list the required ones in a `schema` rule")
            }
            _ => build_unknown_check_error(kind),
        })
    }

    fn translate_schema(&mut self, name: &str) -> Result<Option<Translation>> {
        let fields = &mut self.fields;
        Ok(Some(match name {
            "column_to_exist" => translate_column_names(vec![fields.require_text("column")?], false),
            "table_columns_to_match_set" => {
                translate_column_names(fields.require_texts("column_set")?, fields.take_flag("exact_match", true)?)
            }
            "table_columns_to_match_ordered_list" => translate_column_names(fields.require_texts("column_list")?, true),
            "column_values_to_be_of_type" => {
                translate_columns([(fields.require_text("column")?, Some(fields.require_text("type_")?))])
            }
            "column_values_to_be_in_type_list" => {
                let types = fields.require_texts("type_list")?;
                let mut known = types.iter().filter(|name| find_type_family(name).is_some());
                let first = known.next().unwrap_or(&types[0]);
                if known.any(|other| find_type_family(other) != find_type_family(first)) {
                    return Err(
                        Error::invalid("`schema` takes one family of types for a column").with_fix("choose one")
                    );
                }
                let mut translation = translate_columns([(fields.require_text("column")?, Some(first.clone()))]);
                if translation.omissions.is_empty() && types.iter().any(|name| find_type_family(name).is_none()) {
                    translation.omissions.push(Error::invalid(format!("`schema` accepts only `{first}` of its types")));
                }
                translation
            }
            _ => return Ok(None),
        }))
    }

    fn translate_table(&mut self, name: &str) -> Result<Option<Assertion>> {
        let dialect = self.dialect;
        Ok(Some(match name {
            "table_row_count_to_be_between" => {
                Assertion::new(Measure::RowCount, convert_to_numbers(&self.take_interval()?)?)
            }
            "table_row_count_to_equal" => {
                Assertion::new(Measure::RowCount, Threshold::equal_to(self.fields.require_decimal("value")?))
            }
            "unexpected_rows_expectation" => {
                let sql = self.fields.require_text("unexpected_rows_query")?;
                if sql.matches("{batch}").count() > 1 {
                    return Err(Error::invalid("its query reads `{batch}` more than once"));
                }
                Assertion::expect_zero(translate_row_query(&sql.replace("{batch}", "batch"), "batch", dialect)?)
            }
            "compound_columns_to_be_unique" => {
                let columns = self.take_columns("column_list")?;
                let filter = self.take_row_filter(&columns)?;
                let measure =
                    Measure::Duplicates { columns, count: DuplicateCount::Rows, nulls_are_equal: self.tests_nulls };
                match self.tests_nulls {
                    true => self.apply_mostly(measure, None)?.with_filter(filter),
                    false => self.apply_mostly(measure, filter)?,
                }
            }
            "multicolumn_sum_to_equal" => {
                let columns = self.take_columns("column_list")?;
                let sum = columns.iter().map(|column| column.sql.as_str()).collect::<Vec<_>>().join(" + ");
                let total = Operand::Literal(self.fields.require_scalar("sum_total")?).render_sql(dialect);
                self.expect_on_columns(&columns, format!("{sum} = {total}"), self.tests_nulls)?
            }
            "column_pair_values_to_be_equal" | "column_pair_values_a_to_be_greater_than_b" => {
                let columns = [self.take_column("column_A")?, self.take_column("column_B")?];
                let [first, second] = columns.each_ref().map(|column| &column.sql);
                let condition = match name.ends_with("equal") {
                    true => format!("{first} = {second}"),
                    false if self.fields.take_flag("or_equal", false)? => {
                        format!("{first} >= {second} OR ({first} IS NULL AND {second} IS NULL)")
                    }
                    false => format!("{first} > {second}"),
                };
                self.expect_on_columns(&columns, condition, self.tests_nulls || name.ends_with("equal"))?
            }
            _ => return Ok(None),
        }))
    }

    fn translate_column(&mut self, name: &str) -> Result<Option<Assertion>> {
        let (column, dialect) = (self.take_column("column")?, self.dialect);
        let is_null = Predicate::IsNull(column.clone());
        let non_null = Some(is_null.clone().negate());
        if let Some(is_good) = self.take_value_condition(name, &column)? {
            return self.apply_mostly(Measure::Rows(is_good.negate()), non_null).map(Some);
        }
        Ok(Some(match name {
            "column_values_to_not_be_null" => self.apply_mostly(Measure::Rows(is_null), None)?,
            "column_values_to_be_null" => self.apply_mostly(Measure::Rows(is_null.negate()), None)?,
            "column_values_to_be_unique" => {
                self.apply_mostly(Measure::from_key(vec![column], DuplicateCount::Rows), non_null)?
            }
            "column_distinct_values_to_be_in_set" => {
                Assertion::expect_zero(Measure::Rows(self.take_set(&column)?.negate()))
            }
            "column_proportion_of_non_null_values_to_be_between" => {
                Assertion::from_non_null_fraction(column, convert_to_numbers(&self.take_interval()?)?)
            }
            _ => {
                let statistic = name.strip_prefix("column_").and_then(|name| name.strip_suffix("_to_be_between"));
                let Some(sql) = statistic.and_then(|name| render_statistic(name, &column, dialect)) else {
                    return Ok(None);
                };
                Assertion::from_aggregate(sql, self.take_interval()?, dialect)
            }
        }))
    }

    /// The condition for a good value, if the expectation `name` tests each non-NULL value.
    fn take_value_condition(&mut self, name: &str, column: &Column) -> Result<Option<Predicate>> {
        let Some(test) = name.strip_prefix("column_values_to_").or(name.strip_prefix("column_value_")) else {
            return Ok(None);
        };
        let (is_negated, test) = test.strip_prefix("not_").map_or((false, test), |test| (true, test));
        let dialect = self.dialect;
        let build_match = |pattern: String| match test.contains("regex") {
            true => Predicate::Matches(column.clone(), pattern),
            false => Predicate::is_like(column, &pattern, dialect),
        };
        let condition = match test {
            "be_between" => Predicate::Within(column.clone(), self.take_interval()?),
            "be_in_set" => self.take_set(column)?,
            "lengths_to_be_between" => Predicate::has_length(column, self.take_interval()?),
            "lengths_to_equal" => Predicate::In(
                column.apply_function("length"),
                vec![Operand::Literal(self.fields.require_scalar("value")?)],
            ),
            "match_regex" | "match_like_pattern" => {
                build_match(self.fields.require_scalar(&test["match_".len()..])?.to_string())
            }
            "match_regex_list" | "match_like_pattern_list" => {
                let matches =
                    self.fields.require_texts(&test["match_".len()..])?.into_iter().map(build_match).collect();
                match self.fields.take_text("match_on")?.as_deref() {
                    None | Some("any") => Predicate::Any(matches),
                    Some("all") if !is_negated => Predicate::All(matches),
                    Some(other) => return Err(build_value_error("match_on", other)),
                }
            }
            _ => return Ok(None),
        };
        Ok(Some(if is_negated { condition.negate() } else { condition }))
    }

    /// A row is bad if `condition` is false, and with `rejects_unknown` also if a NULL makes it unknown.
    fn expect_on_columns(&mut self, columns: &[Column], condition: String, rejects_unknown: bool) -> Result<Assertion> {
        let filter = self.take_row_filter(columns)?;
        let is_bad = match rejects_unknown {
            true => Predicate::Sql(format!("NOT coalesce({condition}, false)")),
            false => Predicate::Sql(condition).negate(),
        };
        let assertion = self.apply_mostly(Measure::Rows(is_bad), None)?;
        Ok(assertion.with_filter(filter))
    }

    /// `mostly` is a fraction of the rows that meet `denominator`. The measure counts none of the others.
    fn apply_mostly(&mut self, measure: Measure, denominator: Option<Predicate>) -> Result<Assertion> {
        let Some(mostly) = self.fields.take_decimal("mostly")?.filter(|mostly| *mostly != 1) else {
            return Ok(Assertion::expect_zero(measure));
        };
        let passing = Threshold::at_most((BigDecimal::from(1) - mostly) * BigDecimal::from(100));
        Ok(Assertion::new(measure, passing).with_unit(Unit::Percent).with_filter(denominator))
    }

    /// The rows that `ignore_row_if` leaves.
    fn take_row_filter(&mut self, columns: &[Column]) -> Result<Option<Predicate>> {
        let null_tests = Predicate::list_null_tests(columns);
        match self.fields.take_text("ignore_row_if")?.as_deref() {
            None | Some("all_values_are_missing" | "both_values_are_missing") => {
                Ok(Some(Predicate::All(null_tests).negate()))
            }
            Some("any_value_is_missing" | "either_value_is_missing") => Ok(Some(Predicate::Any(null_tests).negate())),
            Some("never" | "neither") => Ok(None),
            Some(other) => Err(build_value_error("ignore_row_if", other)),
        }
    }

    fn take_set(&mut self, column: &Column) -> Result<Predicate> {
        let values = list_literals(self.fields.require_list("value_set")?);
        if values.is_empty() {
            return Err(Error::invalid("`value_set` has only nulls").with_fix("write a `nulls` rule"));
        }
        Ok(Predicate::In(column.clone(), values))
    }

    fn take_interval(&mut self) -> Result<Interval<Operand>> {
        let mut take_end = |key, strict_key| -> Result<_> {
            Ok((self.fields.take_scalar(key)?.map(Operand::Literal), !self.fields.take_flag(strict_key, false)?))
        };
        let ((lower, has_lower), (upper, has_upper)) =
            (take_end("min_value", "strict_min")?, take_end("max_value", "strict_max")?);
        Interval::new(lower, has_lower, upper, has_upper).require_limit()
    }

    fn take_column(&mut self, key: &str) -> Result<Column> {
        Ok(Column::from_name(&self.fields.require_scalar(key)?.to_string(), self.dialect))
    }

    fn take_columns(&mut self, key: &str) -> Result<Vec<Column>> {
        Ok(self.fields.require_texts(key)?.iter().map(|name| Column::from_name(name, self.dialect)).collect())
    }
}

#[cfg(test)]
mod tests {
    use crate::test_support::*;

    const SUITE: &str = "expectations: [{ type: expect_CHECK } }]";

    #[test]
    fn mostly_is_a_fraction_of_the_rows_that_are_tested() {
        let cases = r#"
column_values_to_not_be_null, kwargs: { column: c, mostly: 0.93
  nulls: { column: c, max: 7% }
column_values_to_be_null, kwargs: { column: c, mostly: 0.2
  failed_rows: { condition: '"c" IS NOT NULL', max: 80% }
column_values_to_be_in_set, kwargs: { column: c, value_set: [a, null, true], mostly: 0.999
  allowed: { column: c, values: [a, "true"], where: '"c" IS NOT NULL', max: 0.1% }
column_values_to_be_unique, kwargs: { column: c, mostly: 1.0
  duplicates: { columns: [c], count: rows }
column_values_to_match_regex, kwargs: { column: c, regex: a, mostly: 0
  pattern: { column: c, regex: a, where: '"c" IS NOT NULL', min: 0 }
compound_columns_to_be_unique, kwargs: { column_list: [a, b], mostly: 0.5
  duplicates: { columns: [a, b], count: rows, nulls: equal, where: '"a" IS NOT NULL OR "b" IS NOT NULL', max: 50% }
column_pair_values_to_be_equal, kwargs: { column_A: a, column_B: b, ignore_row_if: neither
  failed_rows: { condition: 'NOT coalesce("a" = "b", false)' }"#;
        assert_cases(SUITE, Postgres, cases);
    }

    #[test]
    fn bounds_patterns_and_schemas() {
        let cases = r#"
column_values_to_be_between, kwargs: { column: c, min_value: 1.0, max_value: null, strict_max: true
  range: { column: c, from: 1.0 }
column_values_to_be_between, kwargs: { column: c, min_value: 0, strict_min: true
  failed_rows: { condition: 'NOT ("c" > 0)' }
column_values_to_be_between, kwargs: { column: c, min_value: { $PARAMETER: x }
  ! expected a single value
column_values_to_match_regex_list, kwargs: { column: c, regex_list: [a, b], match_on: all
  pattern: { column: c, regex: a }
  pattern: { column: c, regex: b }
column_values_to_not_match_like_pattern, kwargs: { column: c, like_pattern: "it's%"
  failed_rows: { condition: "\"c\" LIKE 'it''s%'" }
column_unique_value_count_to_be_between, kwargs: { column: c, max_value: 3, strict_max: true
  metric: { sql: 'count(DISTINCT "c")', below: 3 }
column_values_to_be_of_type, kwargs: { column: c, type_: str
  schema: { columns: { c: text } }
  ! any width or variant
table_columns_to_match_set, kwargs: { column_set: [a]
  schema: { columns: { a: any } }
  ! accepts extra columns
column_values_to_not_be_in_set, kwargs: { column: c, value_set: [null]
  ! has only nulls
column_to_exist, kwargs: { column: c, column_index: 0
  ! `column_index` has no equivalent
column_kl_divergence_to_be_less_than, kwargs: { column: c
  ! has no equivalent"#;
        assert_cases(SUITE, Postgres, cases);
    }
}
