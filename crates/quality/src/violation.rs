//! What makes a row violate a built-in rule, with its column and values resolved, independent of any engine.

use jiff::tz::{Offset, TimeZone};
use lakegate_config::file::{ColumnType, Range, Rule};
use lakegate_core::{
    Error, Result,
    value::{Value, Values},
};

use crate::{
    Column, Numeric, TextType,
    interval::{DAY, Interval, format_time, parse_time},
    parse_utc, require_column,
};

/// Matches text that is a number.
pub const NUMBER_PATTERN: &str = r"^[[:space:]]*[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?[[:space:]]*$";

/// Matches text that begins with an ISO 8601 date.
pub const DATE_PATTERN: &str = "^[0-9]{4}-[0-9]{2}-[0-9]{2}";

/// The test that a `nulls`, `range`, `allowed` or `pattern` rule applies to each row.
pub enum Violation {
    /// Any of these columns is NULL.
    Null(Vec<Column>),
    /// The column is not NULL and does not satisfy the constraint.
    Invalid(Column, Constraint),
}

/// What a valid value satisfies. A range has an optional lower and upper bound, both inclusive.
pub enum Constraint {
    /// The value is in the range, and is not NaN.
    Range([Option<Literal>; 2]),
    /// The text matches [`NUMBER_PATTERN`], and its number is in the range.
    NumericText([Option<Literal>; 2]),
    /// The text matches [`DATE_PATTERN`], and is in the range.
    DateText([Option<Literal>; 2]),
    /// The value equals one of these.
    Allowed(Vec<Literal>),
    /// The regular expression matches somewhere in the text of the value.
    Pattern(String),
}

/// A value from a rule, in the type of its column.
pub enum Literal {
    /// A finite number as written, so that a decimal loses no digits.
    Number(String),
    Boolean(bool),
    /// Text, a date or a time.
    Value(Value),
}

impl Violation {
    /// Resolves `rule` against `columns`. Returns `None` unless it is a built-in row rule.
    pub fn from_rule(rule: &Rule, columns: &[Column], values: &Values) -> Result<Option<Self>> {
        let resolve = |name: &str| require_column(columns, name).cloned();
        Ok(Some(match rule {
            Rule::Nulls(rule) => Self::Null(match &rule.column {
                Some(name) => vec![resolve(name)?],
                None => columns.to_vec(),
            }),
            Rule::Range(rule) => {
                let column = resolve(&rule.column)?;
                require_order(&column)?;
                let constraint = resolve_range(rule, &column, values)?;
                Self::Invalid(column, constraint)
            }
            Rule::Allowed(rule) => {
                let column = resolve(&rule.column)?;
                let literals = rule.values.iter().map(|value| parse_literal(&value.render(values)?, &column));
                let constraint = Constraint::Allowed(literals.collect::<Result<_>>()?);
                Self::Invalid(column, constraint)
            }
            Rule::Pattern(rule) => {
                let column = resolve(&rule.column)?;
                require_portable_text(&column)?;
                Self::Invalid(column, Constraint::Pattern(rule.regex.clone()))
            }
            Rule::FailedRows(_)
            | Rule::RowCount(_)
            | Rule::Duplicates(_)
            | Rule::Freshness(_)
            | Rule::Orphans(_)
            | Rule::Schema(_)
            | Rule::Metric(_) => return Ok(None),
        }))
    }
}

/// The error for a rule that is not defined for the type of `column`.
pub fn build_type_error(column: &Column, fix: &str) -> Error {
    Error::invalid(format!(
        "`{}` has the type {}, for which this rule is not defined",
        column.name,
        column.format_type()
    ))
    .with_fix(fix)
}

const COMPARISON_FIX: &str = "use `pattern` to test its text, or `failed_rows` with a cast";

/// Fails for the types whose order is not that of their text. [`parse_literal`] rejects those without equality.
fn require_order(column: &Column) -> Result<()> {
    match column.text_type {
        TextType::Label => Err(build_type_error(column, "list the good values in an `allowed` rule")),
        TextType::CaseInsensitive => Err(build_type_error(column, COMPARISON_FIX)),
        _ => Ok(()),
    }
}

/// Fails for the types that engines print differently.
fn require_portable_text(column: &Column) -> Result<()> {
    match column.kind {
        _ if column.as_written.is_some() => Ok(()),
        ColumnType::Text | ColumnType::Integer | ColumnType::Decimal | ColumnType::Boolean | ColumnType::Date => Ok(()),
        ColumnType::Float | ColumnType::Timestamp | ColumnType::Binary | ColumnType::Array | ColumnType::Any => {
            Err(build_type_error(column, "use `range`, or `failed_rows` with a cast to text"))
        }
    }
}

fn is_number(text: &str) -> bool {
    Numeric::parse(text).is_some_and(|number| number.is_finite())
}

/// Parses a boolean as SQL spells it.
pub fn parse_boolean(text: &str) -> Option<bool> {
    match text.trim().to_lowercase().as_str() {
        "true" | "t" | "yes" | "y" | "on" | "1" => Some(true),
        "false" | "f" | "no" | "n" | "off" | "0" => Some(false),
        _ => None,
    }
}

/// A UUID in its canonical form: lower case, with hyphens.
pub fn parse_uuid(text: &str) -> Option<String> {
    uuid::Uuid::parse_str(text.trim()).ok().map(|uuid| uuid.to_string())
}

fn resolve_range(rule: &Range, column: &Column, values: &Values) -> Result<Constraint> {
    let [from, to] = [&rule.from, &rule.to].map(|bound| bound.as_ref().map(|bound| bound.render(values)).transpose());
    let bounds = [from?, to?];
    let is_text = column.kind == ColumnType::Text && matches!(column.text_type, TextType::Plain | TextType::Padded);
    let are_all = |test: fn(&str) -> bool| is_text && bounds.iter().flatten().all(|bound| test(bound));
    if are_all(is_number) {
        return Ok(Constraint::NumericText(bounds.map(|bound| bound.map(Literal::Number))));
    }
    if are_all(|bound| Interval::parse(bound).is_some()) {
        return Err(Error::invalid(format!("`{}` is text, in which 10 hours sorts before 2 hours", column.name))
            .with_fix("use `failed_rows` with a cast, as in cast(duration as interval) > interval '2 hours'"));
    }
    let are_dates = are_all(is_iso_date);
    let [from, to] = bounds.map(|bound| bound.map(|text| parse_literal(&text, column)).transpose());
    Ok(if are_dates { Constraint::DateText([from?, to?]) } else { Constraint::Range([from?, to?]) })
}

/// Whether `text` begins with a date such as 2027-01-31.
pub fn is_iso_date(text: &str) -> bool {
    text.get(..10).is_some_and(|date| date.as_bytes()[4] == b'-' && date.parse::<jiff::civil::Date>().is_ok())
}

fn parse_literal(text: &str, column: &Column) -> Result<Literal> {
    let build_value_error = |expected: &str| {
        Error::invalid(format!("`{text}` is not {expected}, as the values of `{}` are", column.name))
            .with_fix("correct the rule")
    };
    Ok(match column.kind {
        ColumnType::Integer | ColumnType::Decimal | ColumnType::Float => Literal::Number(
            is_number(text.trim()).then(|| text.trim().into()).ok_or_else(|| build_value_error("a number"))?,
        ),
        ColumnType::Boolean => {
            Literal::Boolean(text.trim().to_lowercase().parse().map_err(|_| build_value_error("true or false"))?)
        }
        ColumnType::Date => Literal::Value(Value::Date(text.trim().parse().map_err(|_| build_value_error("a date"))?)),
        ColumnType::Timestamp => {
            let time = Offset::UTC.to_timestamp(parse_utc(text)?).map_err(|_| {
                Error::invalid(format!("`{text}` is too late for a bound")).with_fix("use 9999-12-30, or `failed_rows`")
            })?;
            Literal::Value(Value::Time(time.to_zoned_datetime(TimeZone::UTC)))
        }
        ColumnType::Text => Literal::Value(Value::from_text(match column.text_type {
            TextType::Plain | TextType::Label | TextType::CaseInsensitive => text.into(),
            TextType::Padded => text.trim_end_matches(' ').into(),
            TextType::Uuid => parse_uuid(text).ok_or_else(|| build_value_error("a UUID"))?,
            TextType::Time => {
                let time = parse_time(text).filter(|time| (0..=DAY).contains(time));
                format_time(time.ok_or_else(|| build_value_error("a time of day"))?)
            }
            TextType::Interval => Interval::parse(text).ok_or_else(|| build_value_error("an interval"))?.to_string(),
            TextType::Json | TextType::Canonical | TextType::Opaque => {
                return Err(build_type_error(column, COMPARISON_FIX));
            }
        })),
        ColumnType::Any | ColumnType::Binary | ColumnType::Array => {
            return Err(build_type_error(column, COMPARISON_FIX));
        }
    })
}
