//! Scalar functions. A function that is not listed here is rejected.

use jiff::{Timestamp, tz::Offset};
use lakegate_core::{Error, Result};
use lakegate_quality::Locale;
use lakegate_quality::RoundingMode;
use lakegate_sql::file_sql::{FLOAT_FUNCTIONS, OTHER_FUNCTIONS, TEXT_FUNCTIONS, is_listed};
use polars::prelude::*;

use super::{
    arithmetic::{Arithmetic, build_abs_or_sign, build_arithmetic, build_rounding, build_truncated_quotient},
    coerce::{count_microseconds, unify_choices},
    compare::build_comparison,
    delegate,
    fault::Fault,
    letter_case::{add_regex_fault, build_case_mapping, build_caseless_match},
    logic::{build_all, build_any, build_case},
    regex_replace::build_regex_replace,
    temporal::{build_extraction, build_truncation},
    term::Term,
    text,
    types::Type,
};

/// The call of the scalar function `name`, which is in lower case.
pub fn build_call(name: &str, arguments: &[Term], now: Timestamp) -> Result<Term> {
    if let Some(term) = text::build_call(name, arguments)? {
        return Ok(term);
    }
    let get_now = || Term::from_value(AnyValue::Int64(count_microseconds(Offset::UTC.to_datetime(now))), Type::INSTANT);
    let mode = match name {
        "floor" => RoundingMode::Floor,
        "ceil" | "ceiling" => RoundingMode::Ceiling,
        "trunc" | "truncate" => RoundingMode::Down,
        _ => RoundingMode::HalfUp,
    };
    match (name, arguments) {
        ("now" | "current_timestamp", []) => Ok(get_now()),
        ("current_date", []) => get_now().cast_to(&Type::Date),
        ("date", [value]) if value.kind.is_calendar() => value.cast_to(&Type::Date),
        ("date_part", [field, value]) if let Some(field) = field.as_literal() => build_extraction(field, value),
        ("date_trunc", [field, value]) if let Some(field) = field.as_literal() => build_truncation(field, value),
        ("regexp_replace", [subject, literals @ ..])
            if let Some(literals) = literals.iter().map(Term::as_literal).collect::<Option<Vec<_>>>()
                && let [regex, replacement] | [regex, replacement, "" | "g"] = literals[..] =>
        {
            build_regex_replace(subject, regex, replacement, literals.get(2) == Some(&"g"))
        }
        ("abs" | "sign", [value]) => build_abs_or_sign(value, name == "sign"),
        ("mod", [dividend, divisor]) => build_arithmetic(dividend, Arithmetic::Remainder, divisor),
        ("div", [dividend, divisor]) => build_truncated_quotient(dividend, divisor),
        ("round" | "floor" | "ceil" | "ceiling" | "trunc" | "truncate", [value]) => build_rounding(value, 0, mode),
        ("round" | "trunc" | "truncate", [value, digits]) if let Some(digits) = digits.as_integer() => {
            build_rounding(value, digits, mode)
        }
        ("pow" | "power", [base, exponent])
            if let (Type::Exact { .. } | Type::Numeric, Some(count @ 1..=8)) = (&base.kind, exponent.as_integer()) =>
        {
            let base = base.cast_to_fraction();
            let multiply = |product, _| build_arithmetic(&product, Arithmetic::Multiply, &base);
            Ok((1..count).try_fold(base.clone(), multiply)?.with_other_scale(base.is_postgres || base.has_other_scale))
        }
        ("if", [condition, result, default]) => build_case(&[(condition.require_boolean()?, result.clone())], default),
        ("nullif", [value, other]) => {
            let is_equal = build_comparison(value, Operator::Eq, other)?;
            build_case(&[(is_equal, Term::build_null())], value)
        }
        ("coalesce" | "ifnull", [values @ .., default]) => {
            build_case(&values.iter().map(|value| (value.test_not_null(), value.clone())).collect::<Vec<_>>(), default)
        }
        ("greatest", [_, ..]) => build_extreme(arguments, Operator::GtEq),
        ("least", [_, ..]) => build_extreme(arguments, Operator::LtEq),
        ("regexp_like", [subject, regex] | [subject, regex, _]) if let Some(regex) = regex.as_literal() => {
            if subject.is_postgres && [r"\b", r"\B", "[:<:]", "[:>:]"].iter().any(|syntax| regex.contains(syntax)) {
                return Err(Error::invalid("Postgres and files write a word boundary differently")
                    .with_fix(r"write it as (^|\W) or (\W|$), or use a `pattern` rule"));
            }
            let flags = arguments.get(2).map_or(Some(""), Term::as_literal).unwrap_or("?");
            let is_caseless = subject.is_postgres && (flags.contains('i') || regex.starts_with("(?i"));
            let build_match = if is_caseless { build_caseless_match } else { text::build_regex_match };
            let is_match = build_match(subject, &format!("(?s{}){regex}", flags.replace('s', "")))?;
            Ok(add_regex_fault(is_match, subject, regex, is_caseless))
        }
        ("regexp_like", [subject, regex]) => {
            let is_match = delegate::build_call(name, &[subject.require_text(name)?, regex.require_text(name)?])?;
            // A computed pattern can have any class.
            Ok(add_regex_fault(is_match, subject, "[[:alpha:]]", true))
        }
        ("concat" | "concat_ws", [_, ..]) => {
            // These use a type's output function, which keeps padding and abbreviates booleans.
            let to_text = |value: &Term| match value.kind {
                Type::Literal(_) => Ok(value.clone()),
                Type::Padded => Ok(value.map_expr(Type::Text, |expr| expr)),
                Type::Boolean if value.is_postgres => {
                    Ok(value.cast_to_text()?.map_expr(Type::Text, |text| text.str().slice(lit(0), lit(1))))
                }
                _ => value.cast_to_text(),
            };
            delegate::build_call(name, &arguments.iter().map(to_text).collect::<Result<Vec<_>>>()?)
        }
        ("string_to_array", [text, separator])
            if separator.as_literal().is_some_and(|separator| !separator.is_empty()) =>
        {
            // polars splits empty text into one empty element.
            let text = text.require_text(name)?;
            let length = when(text.expr.clone().eq(lit(""))).then(lit(0)).otherwise(lit(i32::MAX));
            let array = delegate::build_call(name, &[text, separator.clone()])?;
            Ok(array.map_expr(array.kind.clone(), |expr| expr.list().slice(lit(0), length)))
        }
        ("lower" | "upper", [text]) if text.is_postgres || text.locale != Locale::Unknown => {
            Ok(build_case_mapping(&Term { locale: text.locale, ..text.require_text(name)? }, name == "upper"))
        }
        ("cardinality", [array]) => delegate::build_call("array_length", std::slice::from_ref(array)),
        ("octet_length", [value]) if value.kind == Type::Padded => {
            delegate::build_call(name, &[value.map_expr(Type::Text, |expr| expr)])
        }
        _ if is_listed(FLOAT_FUNCTIONS, name) => {
            let floats = arguments.iter().map(|value| value.to_double(name)).collect::<Result<Vec<_>>>()?;
            let result = delegate::build_call(name, &floats)?;
            // Postgres raises an error where polars returns NaN or an infinity.
            let is_finite = |term: &Term| term.map_expr(Type::Boolean, Expr::is_finite);
            let tests: Vec<Term> = floats.iter().map(is_finite).chain([is_finite(&result).negate()]).collect();
            Ok(result.with_fault(Fault::OutOfRange, build_all(&tests).expr))
        }
        (_, [first, rest @ ..]) if is_listed(TEXT_FUNCTIONS, name) => {
            delegate::build_call(name, &[&[first.require_text(name)?], rest].concat())
        }
        _ if is_listed(OTHER_FUNCTIONS, name) => delegate::build_call(name, arguments),
        _ => Err(Error::invalid(format!("files have no function {name} for these {} arguments", arguments.len()))
            .with_fix("use a function that the page on rules lists, or check the table itself")),
    }
}

/// `greatest` or `least`: the first value that satisfies `operator` against every other one. NULLs are ignored.
fn build_extreme(arguments: &[Term], operator: Operator) -> Result<Term> {
    let values = unify_choices(&arguments.iter().collect::<Vec<_>>())?;
    let build_branch = |(index, value): (usize, &Term)| {
        let wins = values[index + 1..]
            .iter()
            .map(|other| Ok(build_any(&[other.test_not_null().negate(), build_comparison(value, operator, other)?])));
        Ok((build_all(&wins.chain([Ok(value.test_not_null())]).collect::<Result<Vec<_>>>()?), value.clone()))
    };
    build_case(&values.iter().enumerate().map(build_branch).collect::<Result<Vec<_>>>()?, &Term::build_null())
}

impl Term {
    /// The operand of a function that is defined on doubles.
    pub fn to_double(&self, function: &str) -> Result<Self> {
        self.require_number(function)?.coerce_to(&Type::Double)
    }

    /// The same exact number, in a type whose quotients are not integer quotients.
    pub fn cast_to_fraction(&self) -> Self {
        match self.kind {
            Type::Exact { digits, scale, .. } => {
                let kind = Type::from_digits(digits, scale, false);
                self.map_expr(kind.clone(), |expr| expr.cast(kind.get_dtype()))
            }
            _ => self.clone(),
        }
    }
}
