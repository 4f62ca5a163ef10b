//! Builds the built-in row rules as polars expressions.

use lakegate_core::{Result, value::Value};
use lakegate_quality::{
    Column, Numeric, TextType,
    violation::{Constraint, DATE_PATTERN, Literal, NUMBER_PATTERN, Violation},
};
use polars::prelude::{AnyValue, Expr, Operator};

use crate::{
    Table,
    sql::{
        coerce::parse_number,
        compare::{build_comparison, build_membership},
        letter_case::fold_case,
        logic::{build_all, build_any},
        term::{Level, Term},
        text::build_regex_match,
        types::Type,
    },
};

/// The condition that is true for a row of `table` with `violation`.
pub fn build_condition(table: &Table, violation: &Violation) -> Result<Term> {
    let test_null = |column: &Column| Term {
        level: Level::Row,
        ..Term::new(Expr::Column(column.name.as_str().into()).is_null(), Type::Boolean, &[])
    };
    let (column, constraint) = match violation {
        Violation::Null(columns) => return Ok(build_any(&columns.iter().map(test_null).collect::<Vec<_>>())),
        Violation::Invalid(column, constraint) => (column, constraint),
    };
    let value = Term { is_binary_collation: true, ..table.select_column(&column.name)? };
    let select_text = || value.cast_to_text();
    let is_valid = match constraint {
        Constraint::Pattern(regex) => build_regex_match(
            &select_text()?,
            &lakegate_sql::regex::convert_regex(lakegate_sql::Dialect::Polars, regex)?,
        )?,
        Constraint::Allowed(literals) => {
            let subject = if column.text_type == TextType::CaseInsensitive {
                table.select_key(&column.name)?
            } else {
                value.clone()
            };
            let items = literals.iter().map(|literal| match literal {
                Literal::Value(text) if column.text_type == TextType::CaseInsensitive => {
                    Ok(Term::from_text(&fold_case(&text.to_string(), column.database_locale)))
                }
                _ => build_literal(literal, &subject),
            });
            build_membership(&subject, &items.collect::<Result<Vec<_>>>()?)?
        }
        Constraint::Range(bounds) => build_range(&value, bounds)?,
        Constraint::DateText(bounds) => {
            build_all(&[build_regex_match(&select_text()?, DATE_PATTERN)?, build_range(&value, bounds)?])
        }
        Constraint::NumericText(bounds) => {
            let text = select_text()?;
            build_all(&[
                build_regex_match(&text, NUMBER_PATTERN)?,
                build_range(&text.map_expr(Type::Numeric, |expr| expr), bounds)?,
            ])
        }
    };
    Ok(build_all(&[test_null(column).negate(), is_valid.negate()]))
}

fn build_range(value: &Term, [from, to]: &[Option<Literal>; 2]) -> Result<Term> {
    let bounds = [(from, Operator::GtEq), (to, Operator::LtEq)].into_iter();
    let compare = |(bound, operator): (&Option<Literal>, _)| {
        bound.as_ref().map(|bound| build_comparison(value, operator, &build_literal(bound, value)?))
    };
    // NaN sorts above every number, so a lower bound alone would accept it.
    let is_number = (to.is_none() && (value.kind.is_float() || value.kind == Type::Numeric))
        .then(|| build_comparison(value, Operator::LtEq, &Term::from_number(Numeric::Infinity, false)));
    Ok(build_all(&bounds.filter_map(compare).chain(is_number).collect::<Result<Vec<_>>>()?))
}

/// `literal` as a constant to compare with `subject`.
fn build_literal(literal: &Literal, subject: &Term) -> Result<Term> {
    Ok(match literal {
        Literal::Number(digits) if subject.kind == Type::Real => parse_number(digits)?.coerce_to(&Type::Real)?,
        Literal::Number(digits) => parse_number(digits)?,
        Literal::Boolean(value) => Term::from_value(AnyValue::Boolean(*value), Type::Boolean),
        Literal::Value(value) => build_constant(value)?,
    })
}

/// Text, a date or an instant as a constant.
pub fn build_constant(value: &Value) -> Result<Term> {
    match value {
        Value::Time(time) => Term::from_text(&time.timestamp().to_string()).coerce_to(&Type::INSTANT),
        Value::Date(_) | Value::Scalar(_) => Ok(Term::from_text(&value.to_string())),
    }
}
