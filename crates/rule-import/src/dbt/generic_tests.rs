//! The meaning of dbt's built-in tests, and of those of dbt_utils and dbt_expectations.

use lakegate_core::Result;
use lakegate_sql::Dialect;

use super::{Project, arguments::Arguments, severity::Failures};
use crate::{
    fields::build_value_error,
    model::{
        Assertion, DuplicateCount, Measure, build_unknown_check_error, convert_to_numbers, convert_to_seconds,
        render_indicator, render_statistic,
    },
    predicate::{Column, Operand, Predicate, parenthesize},
    schema::{translate_column_names, translate_columns},
    threshold::{Interval, Threshold},
};

/// What the query of the test `kind` returns.
pub fn translate_test(project: &Project, kind: &str, arguments: &mut Arguments) -> Result<Failures> {
    let result = match kind.split_once('.').unwrap_or(("dbt", kind)) {
        ("dbt", name) => translate_builtin(project, name, arguments)?,
        ("dbt_utils", name) => translate_utility(project, name, arguments)?,
        ("dbt_expectations", name) => translate_expectation(name, arguments)?,
        _ => None,
    };
    result.ok_or_else(|| build_unknown_check_error(kind))
}

fn translate_builtin(project: &Project, name: &str, arguments: &mut Arguments) -> Result<Option<Failures>> {
    let column = arguments.require_column();
    let measure = match name {
        "not_null" => Measure::Rows(Predicate::IsNull(column?)),
        "unique" => Measure::from_key(vec![column?], DuplicateCount::Keys),
        "accepted_values" => {
            let is_listed = Predicate::In(column.clone()?, arguments.take_values("values", "quote")?);
            Measure::DistinctValues(column?, is_listed.negate())
        }
        "relationships" => {
            let table = project.resolve_relation(arguments.fields.take_node("to"))?;
            Measure::Orphans { columns: vec![column?], table, referenced: vec![arguments.take_column("field")?] }
        }
        _ => return Ok(None),
    };
    Ok(Some(measure.into()))
}

fn translate_utility(project: &Project, name: &str, arguments: &mut Arguments) -> Result<Option<Failures>> {
    let (column, fields) = (arguments.require_column(), &mut arguments.fields);
    Ok(Some(match name {
        "expression_is_true" => {
            let prefix = column.map_or(String::new(), |column| column.sql + " ");
            let measure = Measure::Rows(Predicate::Sql(prefix + &fields.require_text("expression")?).negate());
            let filter = fields.take_text("condition")?.map(Predicate::Sql);
            Failures::Counted(Assertion::expect_zero(measure).with_filter(filter))
        }
        "accepted_range" => {
            let is_inclusive = fields.take_flag("inclusive", true)?;
            Measure::Rows(Predicate::Within(column?, arguments.take_interval(is_inclusive)?).negate()).into()
        }
        "not_accepted_values" => {
            let is_listed = Predicate::In(column.clone()?, arguments.take_values("values", "quote")?);
            Measure::DistinctValues(column?, is_listed).into()
        }
        "not_empty_string" => {
            let text =
                if fields.take_flag("trim_whitespace", true)? { column?.apply_function("trim") } else { column? };
            Measure::Rows(Predicate::Sql(format!("{} = ''", text.sql))).into()
        }
        "unique_combination_of_columns" => {
            let columns = arguments.take_columns("combination_of_columns")?;
            Measure::Duplicates { columns, count: DuplicateCount::Keys, nulls_are_equal: true }.into()
        }
        "relationships_where" => translate_filtered_relationship(project, arguments)?,
        "at_least_one" => {
            expect_single(Measure::Aggregate(column?.apply_function("count").sql), Threshold::at_least(1))
        }
        "not_constant" => expect_single(count_distinct(&column?), Threshold::equal_to(1).negate()),
        "not_null_proportion" => {
            let fractions =
                Interval::inclusive(Some(fields.require_decimal("at_least")?), fields.take_decimal("at_most")?);
            Failures::Single(Assertion::from_non_null_fraction(column?, fractions).into())
        }
        "recency" => {
            let is_by_date = fields.take_flag("ignore_time_component", false)?;
            translate_recency(arguments.take_column("field")?, is_by_date, arguments)?
        }
        _ => return Ok(None),
    }))
}

fn translate_filtered_relationship(project: &Project, arguments: &mut Arguments) -> Result<Failures> {
    let (column, field) = (arguments.require_column()?, arguments.take_column("field")?);
    let table = project.resolve_relation(arguments.fields.take_node("to"))?;
    let mut take_condition = |key| -> Result<Option<String>> {
        Ok(arguments.fields.take_text(key)?.filter(|sql| sql.replace(' ', "") != "1=1"))
    };
    let measure = match take_condition("to_condition")? {
        None => Measure::Orphans { columns: vec![column], table, referenced: vec![field] },
        Some(condition) => {
            let (own, field, table) = (column.sql, field.sql, project.dialect.quote_table(&table)?);
            let keys =
                format!("SELECT {field} FROM {table} WHERE {field} IS NOT NULL AND {}", parenthesize(&condition));
            Measure::Rows(Predicate::Sql(format!("{own} IS NOT NULL AND {own} NOT IN ({keys})")))
        }
    };
    let filter = take_condition("from_condition")?.map(Predicate::Sql);
    Ok(Failures::Counted(Assertion::expect_zero(measure).with_filter(filter)))
}

fn translate_recency(column: Column, is_by_date: bool, arguments: &mut Arguments) -> Result<Failures> {
    let fields = &mut arguments.fields;
    let seconds = convert_to_seconds(&fields.require_decimal("interval")?, &fields.require_text("datepart")?)?;
    if !is_by_date {
        return Ok(expect_single(Measure::Freshness { column, is_end_of_day: false }, Threshold::at_most(seconds)));
    }
    // The oldest passing age then depends on the time of day.
    let quote = if arguments.dialect == Dialect::BigQuery { "" } else { "'" };
    let oldest = format!("current_timestamp - INTERVAL {quote}{}{quote} SECOND", seconds.to_plain_string());
    let is_stale = Predicate::Sql(format!("CAST(max({}) AS DATE) < CAST({oldest} AS DATE)", column.sql));
    Ok(expect_single(Measure::Aggregate(render_indicator(&is_stale, arguments.dialect)), Threshold::at_most(0)))
}

fn translate_expectation(name: &str, arguments: &mut Arguments) -> Result<Option<Failures>> {
    if let Some(is_bad) = translate_row_expectation(name, arguments)? {
        return Ok(Some(Measure::Rows(is_bad).into()));
    }
    let (column, dialect, fields) = (arguments.require_column(), arguments.dialect, &mut arguments.fields);
    let name_column = |column: Result<Column>| column?.require_name().map(String::from);
    Ok(Some(match name.strip_prefix("expect_").unwrap_or_default() {
        "column_values_to_be_unique" => Measure::from_key(vec![column?], DuplicateCount::Keys).into(),
        "compound_columns_to_be_unique" => {
            let ignored = fields.take_text("ignore_row_if")?.unwrap_or("all_values_are_missing".into());
            let columns = arguments.take_columns("column_list")?;
            let filter = match ignored.as_str() {
                "all_values_are_missing" => Some(Predicate::All(Predicate::list_null_tests(&columns)).negate()),
                "any_value_is_missing" => None,
                _ => return Err(build_value_error("ignore_row_if", &ignored)),
            };
            let measure =
                Measure::Duplicates { columns, count: DuplicateCount::Keys, nulls_are_equal: filter.is_some() };
            Failures::Counted(Assertion::expect_zero(measure).with_filter(filter))
        }
        "column_distinct_values_to_be_in_set" => {
            Failures::Uncounted(Assertion::expect_zero(Measure::Rows(take_set_violation(arguments)?)))
        }
        "table_row_count_to_be_between" => {
            expect_single(Measure::RowCount, convert_to_numbers(&arguments.take_strict_interval()?)?.into())
        }
        "table_row_count_to_equal" => {
            expect_single(Measure::RowCount, Threshold::equal_to(fields.require_decimal("value")?))
        }
        "column_distinct_count_to_equal" => expect_distinct_count("=", arguments)?,
        "column_distinct_count_to_be_greater_than" => expect_distinct_count(">", arguments)?,
        "column_distinct_count_to_be_less_than" => expect_distinct_count("<", arguments)?,
        "row_values_to_have_recent_data" => translate_recency(column?, false, arguments)?,
        "column_to_exist" => Failures::Single(translate_column_names(vec![name_column(column)?], false)),
        "table_columns_to_contain_set" => {
            Failures::Single(translate_column_names(fields.require_texts("column_list")?, false))
        }
        "table_columns_to_match_set" | "table_columns_to_match_ordered_list" => {
            Failures::Single(translate_column_names(fields.require_texts("column_list")?, true))
        }
        "column_values_to_be_of_type" => {
            Failures::Single(translate_columns([(name_column(column)?, Some(fields.require_text("column_type")?))]))
        }
        other => {
            let statistic = other.strip_prefix("column_").and_then(|name| name.strip_suffix("_to_be_between"));
            let Some(sql) =
                statistic.zip(column.ok()).and_then(|(name, column)| render_statistic(name, &column, dialect))
            else {
                return Ok(None);
            };
            Failures::Single(Assertion::from_aggregate(sql, arguments.take_strict_interval()?, dialect).into())
        }
    }))
}

/// The condition for a bad row, if `name` is a test of dbt_expectations that returns those.
fn translate_row_expectation(name: &str, arguments: &mut Arguments) -> Result<Option<Predicate>> {
    let column = arguments.require_column();
    let mut compare_pair = |operator| -> Result<Predicate> {
        let (first, second) = (arguments.take_column("column_A")?, arguments.take_column("column_B")?);
        let equals = if operator == ">" && arguments.fields.take_flag("or_equal", false)? { "=" } else { "" };
        Ok(Predicate::Sql(format!("{} {operator}{equals} {}", first.sql, second.sql)).negate())
    };
    Ok(Some(match name {
        "expect_column_pair_values_A_to_be_greater_than_B" => compare_pair(">")?,
        "expect_column_pair_values_to_be_equal" => compare_pair("=")?,
        "expect_column_values_to_not_be_null" => Predicate::IsNull(column?),
        "expect_column_values_to_be_null" => Predicate::IsNull(column?).negate(),
        "expect_column_values_to_be_between" => Predicate::Within(column?, arguments.take_strict_interval()?).negate(),
        "expect_column_values_to_be_in_set" => take_set_violation(arguments)?,
        "expect_column_values_to_not_be_in_set" => {
            Predicate::In(column?, arguments.take_values("value_set", "quote_values")?)
        }
        "expect_column_value_lengths_to_be_between" => {
            Predicate::has_length(&column?, arguments.take_strict_interval()?).negate()
        }
        "expect_column_value_lengths_to_equal" => {
            let length = Operand::Literal(arguments.fields.require_scalar("value")?);
            Predicate::In(column?.apply_function("length"), vec![length]).negate()
        }
        "expect_column_values_to_match_regex" => {
            let matches = take_regex_match(arguments)?;
            // Only the macro for Postgres counts a NULL as no match.
            let is_null = (arguments.dialect == Dialect::Postgres).then_some(Predicate::IsNull(column?));
            Predicate::Any(is_null.into_iter().chain([matches.negate()]).collect())
        }
        "expect_column_values_to_not_match_regex" => take_regex_match(arguments)?,
        "expect_column_values_to_match_like_pattern" => take_like_match(arguments)?.negate(),
        "expect_column_values_to_not_match_like_pattern" => take_like_match(arguments)?,
        _ => return Ok(None),
    }))
}

/// dbt_expectations joins the set, so a NULL is not in it.
fn take_set_violation(arguments: &mut Arguments) -> Result<Predicate> {
    let column = arguments.require_column()?;
    let is_listed = Predicate::In(column.clone(), arguments.take_values("value_set", "quote_values")?);
    Ok(Predicate::Any(vec![Predicate::IsNull(column), is_listed.negate()]))
}

fn take_regex_match(arguments: &mut Arguments) -> Result<Predicate> {
    let regex = arguments.fields.require_scalar("regex")?.to_string();
    let is_raw = arguments.fields.take_flag("is_raw", false)? && arguments.dialect == Dialect::BigQuery;
    let regex = if is_raw { regex } else { arguments.unescape_string(&regex)? };
    let prefix = match arguments.fields.take_text("flags")?.as_deref() {
        None => "",
        Some("i") if arguments.dialect == Dialect::Postgres => "(?i)",
        Some(flags) => return Err(build_value_error("flags", flags)),
    };
    Ok(Predicate::Matches(arguments.require_column()?, format!("{prefix}{regex}")))
}

fn take_like_match(arguments: &mut Arguments) -> Result<Predicate> {
    let pattern = arguments.fields.require_scalar("like_pattern")?.to_string();
    Ok(Predicate::is_like(&arguments.require_column()?, &arguments.unescape_string(&pattern)?, arguments.dialect))
}

fn expect_distinct_count(operator: &str, arguments: &mut Arguments) -> Result<Failures> {
    let passing = Threshold::from_comparison(operator, arguments.fields.require_decimal("value")?)?;
    Ok(expect_single(count_distinct(&arguments.require_column()?), passing))
}

fn count_distinct(column: &Column) -> Measure {
    Measure::Aggregate(format!("count(DISTINCT {})", column.sql))
}

fn expect_single(measure: Measure, passing: Threshold) -> Failures {
    Failures::Single(Assertion::new(measure, passing).into())
}

#[cfg(test)]
mod tests {
    use crate::test_support::*;

    const COLUMN: &str = "models: [{ name: t, columns: [{ name: c, tests: [CHECK] }] }]";

    #[test]
    fn builtin_tests_count_what_dbt_counts() {
        let cases = r#"
unique: { config: { error_if: ">2", warn_if: ">2" } }
  duplicates: { columns: [c], count: keys, max: 2 }
accepted_values: { values: [NO, "NO", 007, 1.10, "won''t", null] }
  allowed: { column: c, values: ["False", "NO", 7, 1.1, "won't", None] }
accepted_values: { values: [a, 'b\'], config: { severity: warn, warn_if: ">1" } }
  metric: { sql: "count(DISTINCT CASE WHEN c NOT IN ('a', E'b\\\\') THEN c END)", max: 1, severity: warn }
accepted_values: { values: ["'a'", current_user], quote: false }
  failed_rows: { condition: "c NOT IN ('a', (current_user))" }
accepted_values: { values: "{{ var('x') }}" }
  ! expected a list
is_positive
  ! `is_positive` has no equivalent"#;
        assert_cases(COLUMN, Postgres, cases);
    }

    #[test]
    fn dbt_utils_tests() {
        let cases = r#"
dbt_utils.expression_is_true: { expression: ">= 0 -- no refunds" }
  failed_rows: { condition: "NOT (c >= 0 -- no refunds\n)" }
dbt_utils.accepted_range: { min_value: -1, max_value: "5" }
  range: { column: c, from: -1, to: 5 }
dbt_utils.accepted_range: { min_value: "'2027-01-01'" }
  range: { column: c, from: "2027-01-01" }
dbt_utils.accepted_range: { min_value: -1, max_value: a + 1, inclusive: false }
  failed_rows: { condition: "NOT (c > (-1) AND c < (a + 1))" }
dbt_utils.unique_combination_of_columns: { combination_of_columns: [a, b] }
  duplicates: { columns: [a, b], count: keys, nulls: equal }
dbt_utils.not_null_proportion: { at_least: 0.93 }
  nulls: { column: c, max: 7% }
dbt_utils.not_null_proportion: { at_least: 0.9, group_by_columns: [a] }
  ! `group_by_columns` has no equivalent
dbt_utils.not_constant
  metric: { sql: "CASE WHEN (count(DISTINCT c)) >= 1 AND (count(DISTINCT c)) <= 1 THEN 1 ELSE 0 END", max: 0 }
dbt_utils.recency: { field: a, datepart: hour, interval: 36 }
  freshness: { column: a, max: "1d12h" }
dbt_utils.recency: { field: a, datepart: month, interval: 1 }
  ! `month` is not a known, fixed length
dbt_utils.relationships_where: { to: ref('u'), field: id, to_condition: ok, from_condition: new }
  failed_rows: { condition: 'c IS NOT NULL AND c NOT IN (SELECT id FROM "u" WHERE id IS NOT NULL AND (ok))', where: new }"#;
        assert_cases(COLUMN, Postgres, cases);
    }

    #[test]
    fn dbt_expectations_tests() {
        let cases = r#"
dbt_expectations.expect_column_values_to_be_in_set: { value_set: [a], row_condition: x }
  nulls: { column: c, where: x }
  allowed: { column: c, values: [a], where: x }
dbt_expectations.expect_column_values_to_be_in_set: { value_set: [a], severity: warn, warn_if: ">1" }
  failed_rows: { condition: "c IS NULL OR c NOT IN ('a')", max: 1, severity: warn }
dbt_expectations.expect_column_values_to_match_regex: { regex: '^\d', flags: i }
  nulls: { column: c }
  pattern: { column: c, regex: '(?i)^\d' }
dbt_expectations.expect_compound_columns_to_be_unique: { column_list: [a, b] }
  duplicates: { columns: [a, b], count: keys, nulls: equal, where: a IS NOT NULL OR b IS NOT NULL }
dbt_expectations.expect_column_mean_to_be_between: { min_value: 0.5, strictly: true }
  metric: { sql: avg(c), above: 0.5 }
dbt_expectations.expect_column_max_to_be_between: { max_value: current_date }
  metric: { sql: "CASE WHEN NOT (max(c) <= (current_date)) THEN 1 ELSE 0 END", max: 0 }
dbt_expectations.expect_table_row_count_to_be_between: { min_value: 0, strictly: true }
  row_count: { min: 1 }
dbt_expectations.expect_column_values_to_be_increasing
  ! has no equivalent"#;
        assert_cases(COLUMN, Postgres, cases);
    }

    #[test]
    fn bigquery_ignores_nulls_in_a_regex_test_and_reads_backslashes() {
        let cases = r#"
dbt_expectations.expect_column_values_to_match_regex: { regex: '^\\d' }
  pattern: { column: c, regex: '^\d' }
dbt_expectations.expect_column_values_to_not_match_regex: { regex: '\d', is_raw: true }
  failed_rows: { condition: "REGEXP_CONTAINS(c, '\\\\d')" }
accepted_values: { values: ['a\tb'] }
  ! escape sequence"#;
        assert_cases(COLUMN, BigQuery, cases);
    }
}
