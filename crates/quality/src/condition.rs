//! Renders a [`Violation`] as a SQL condition. Every dialect must give the same result for the same row.

use lakegate_config::file::ColumnType;
use lakegate_core::{Result, value::Value};
use lakegate_sql::{ConditionSyntax, Dialect, SqlWriter, regex::convert_regex};

use crate::{
    Column, TextType,
    number_sql::{NumberComparer, RangeEnd},
    violation::{Constraint, DATE_PATTERN, Literal, NUMBER_PATTERN, Violation},
};

/// The text of `column` that a pattern tests. It is the text that a batch holds, without the padding of a `char(n)`.
pub fn render_text(dialect: Dialect, syntax: &dyn ConditionSyntax, column: &Column) -> String {
    let name = dialect.quote_identifier(&column.name);
    let source_type = column.source_type.as_deref().unwrap_or_default().to_lowercase();
    let text = syntax.render_as_text(&name, source_type.split(['(', '<', ' ']).next().unwrap_or_default());
    match column.text_type {
        TextType::Padded => format!("trim(TRAILING ' ' FROM {text})"),
        // A cast can differ from the type's output, as for `inet`. `concat` alone makes NULL empty text.
        TextType::Canonical | TextType::Opaque if column.is_postgres => {
            format!("CASE WHEN num_nulls({name}) = 0 THEN concat({name}) END")
        }
        _ => text,
    }
}

/// `column` in a form that compares with the literals of a rule.
pub fn render_subject(dialect: Dialect, syntax: &dyn ConditionSyntax, column: &Column) -> String {
    let name = dialect.quote_identifier(&column.name);
    match (column.kind, column.text_type) {
        (ColumnType::Timestamp, _) => syntax.render_as_timestamp(&name, column.is_naive),
        (_, TextType::Time | TextType::Interval) => name,
        // `citext` ignores the collation of its column.
        (_, TextType::CaseInsensitive) => {
            format!("lower({} COLLATE \"default\")", render_text(dialect, syntax, column))
        }
        (ColumnType::Text, _) => render_text(dialect, syntax, column),
        _ => name,
    }
}

/// The condition that is true for a row with `violation`.
pub fn render_violation(writer: &mut SqlWriter, syntax: &dyn ConditionSyntax, violation: &Violation) -> Result<String> {
    let dialect = writer.dialect;
    let (column, constraint) = match violation {
        Violation::Null(columns) => {
            let tests = columns.iter().map(|column| syntax.render_is_null(&dialect.quote_identifier(&column.name)));
            return Ok(render_any(&tests.collect::<Vec<_>>()));
        }
        Violation::Invalid(column, constraint) => (column, constraint),
    };
    let name = dialect.quote_identifier(&column.name);
    // The column's own collation could ignore case or accents.
    let text = syntax.render_binary_collation(&render_text(dialect, syntax, column));
    let mut subject = render_subject(dialect, syntax, column);
    if column.kind == ColumnType::Text && !matches!(column.text_type, TextType::Time | TextType::Interval) {
        subject = syntax.render_binary_collation(&subject);
    }
    let numbers = NumberComparer { dialect, syntax, column };
    let render_match = |writer: &mut SqlWriter, regex: &str| -> Result<String> {
        Ok(syntax.render_regex_match(&text, &writer.render_value(&Value::from_text(convert_regex(dialect, regex)?))))
    };
    let mut conditions = Vec::new();
    match constraint {
        Constraint::Pattern(regex) => conditions.push(render_match(writer, regex)?),
        Constraint::Allowed(literals) => {
            let mut values = Vec::new();
            for literal in literals {
                match literal {
                    Literal::Number(digits) => values.extend(numbers.render_equal_literal(digits)?),
                    Literal::Boolean(value) => values.push(value.to_string()),
                    Literal::Value(value) if column.text_type == TextType::CaseInsensitive => {
                        values.push(format!("lower({})", writer.render_value(value)));
                    }
                    Literal::Value(value) => values.push(writer.render_value(value)),
                }
            }
            conditions.push(if values.is_empty() {
                "false".into()
            } else {
                format!("{subject} IN ({})", values.join(", "))
            });
        }
        Constraint::Range(bounds) | Constraint::NumericText(bounds) | Constraint::DateText(bounds) => {
            if matches!(constraint, Constraint::DateText(_)) {
                conditions.push(render_match(writer, DATE_PATTERN)?);
            }
            let is_text = matches!(constraint, Constraint::NumericText(_));
            let is_numeric = is_text.then(|| render_match(writer, NUMBER_PATTERN)).transpose()?;
            conditions.extend(is_numeric.clone());
            for (bound, end) in bounds.iter().zip([RangeEnd::From, RangeEnd::To]) {
                let operator = end.get_operator();
                conditions.push(match (bound, &is_numeric) {
                    (None, _) => continue,
                    (Some(Literal::Number(digits)), Some(test)) => {
                        numbers.render_text_bound(&text, test, end, digits)?
                    }
                    (Some(Literal::Number(digits)), None) => numbers.render_bound(&subject, end, digits)?,
                    (Some(Literal::Boolean(value)), _) => format!("{subject} {operator} {value}"),
                    (Some(Literal::Value(value)), _) => format!("{subject} {operator} {}", writer.render_value(value)),
                });
            }
            if matches!(column.kind, ColumnType::Float | ColumnType::Decimal) {
                conditions.extend(syntax.render_not_nan(&subject, column.kind == ColumnType::Float));
            }
        }
    }
    // A record that has a NULL field is neither NULL nor NOT NULL.
    let has_value = if column.text_type == TextType::Opaque {
        format!("NOT {}", syntax.render_is_null(&name))
    } else {
        format!("{name} IS NOT NULL")
    };
    Ok(format!("({has_value} AND NOT ({}))", conditions.join(" AND ")))
}

/// Joins `conditions` with OR as a balanced tree, because a chain of 300 is too deep for some parsers.
fn render_any(conditions: &[String]) -> String {
    match conditions {
        [] => "false".into(),
        [condition] => condition.clone(),
        _ => {
            let (left, right) = conditions.split_at(conditions.len() / 2);
            format!("({} OR {})", render_any(left), render_any(right))
        }
    }
}

#[cfg(test)]
mod tests {
    use lakegate_sql::Dialect::*;

    use super::*;
    use crate::fixtures::{build_columns, parse_rule};

    fn try_render(dialect: Dialect, rule: &str) -> Result<String> {
        let values = Default::default();
        let violation = Violation::from_rule(&parse_rule(rule), &build_columns(), &values)?.unwrap();
        render_violation(&mut SqlWriter::new(dialect, &values), dialect.get_condition_syntax().unwrap(), &violation)
    }

    /// The condition, without identifier quotes.
    fn render_rule(dialect: Dialect, rule: &str) -> String {
        try_render(dialect, rule).unwrap().replace(['"', '`'], "")
    }

    #[test]
    fn disjunction_is_balanced() {
        assert_eq!(render_any(&["a", "b", "c", "d"].map(String::from)), "((a OR b) OR (c OR d))");
        assert_eq!(render_any(&[]), "false");
    }

    #[test]
    fn nulls_resolves_the_column_in_any_case() {
        let rule = r#"{"nulls": {"column": "ID"}}"#;
        assert_eq!(render_rule(Postgres, rule), "num_nulls(id) = 1");
        assert_eq!(render_rule(Trino, rule), "id IS NULL");
    }

    #[test]
    fn float_range_excludes_nan_in_every_dialect() {
        for (dialect, not_nan) in [
            (Postgres, "score <> 'NaN'"),
            (Trino, "NOT is_nan(score)"),
            (BigQuery, "NOT is_nan(score)"),
            (Databricks, "NOT isnan(score)"),
        ] {
            assert_eq!(
                render_rule(dialect, r#"{"range": {"column": "score", "from": "-1"}}"#),
                format!("(score IS NOT NULL AND NOT (score >= (-1e0) AND {not_nan}))")
            );
        }
    }

    #[test]
    fn decimal_range_tests_for_nan_only_where_decimals_have_it() {
        let rule = r#"{"range": {"column": "price", "to": "9.5"}}"#;
        assert_eq!(render_rule(Postgres, rule), "(price IS NOT NULL AND NOT (price <= 9.5 AND price <> 'NaN'))");
        for (dialect, bound) in [(Trino, "DECIMAL '9.5'"), (Databricks, "9.5BD"), (BigQuery, "BIGNUMERIC '9.5'")] {
            assert_eq!(render_rule(dialect, rule), format!("(price IS NOT NULL AND NOT (price <= {bound}))"));
        }
    }

    #[test]
    fn text_range_compares_bytes_unless_its_bounds_are_numbers() {
        let (words, numbers) =
            (r#"{"range": {"column": "code", "to": "m"}}"#, r#"{"range": {"column": "code", "to": "5"}}"#);
        assert_eq!(render_rule(Postgres, words), "(code IS NOT NULL AND NOT (CAST(code AS varchar) COLLATE C <= 'm'))");
        assert_eq!(
            render_rule(BigQuery, words),
            "(code IS NOT NULL AND NOT (COLLATE(CAST(code AS STRING), '') <= @p0))"
        );
        assert!(render_rule(Postgres, numbers).ends_with("AS numeric) END <= 5))"));
    }

    #[test]
    fn timestamp_bound_is_converted_to_utc() {
        let rule = r#"{"range": {"column": "seen", "from": "2027-01-01T01:00:00+01:00"}}"#;
        assert_eq!(
            render_rule(Trino, rule),
            "(seen IS NOT NULL AND NOT (seen >= TIMESTAMP '2027-01-01 00:00:00 UTC'))"
        );
        assert_eq!(render_rule(BigQuery, rule), "(seen IS NOT NULL AND NOT (CAST(seen AS TIMESTAMP) >= @p0))");
    }

    #[test]
    fn allowed_value_must_have_the_type_of_the_column() {
        for (column, expected) in [("id", "is not a number"), ("day", "is not a date")] {
            let rule = format!(r#"{{"allowed": {{"column": "{column}", "values": ["1 or 1"]}}}}"#);
            assert!(try_render(Postgres, &rule).unwrap_err().message.contains(expected), "{column}");
        }
    }

    #[test]
    fn pattern_casts_other_types_to_text() {
        assert_eq!(
            render_rule(Databricks, r#"{"pattern": {"column": "id", "regex": "^1$"}}"#),
            r"(id IS NOT NULL AND NOT (regexp_like(CAST(id AS STRING) COLLATE UTF8_BINARY, '\\A1\\z')))"
        );
    }
}
