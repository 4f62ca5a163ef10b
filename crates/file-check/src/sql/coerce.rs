//! Implicit conversions: the common type of several operands, and text for the string functions.

use jiff::civil::DateTime;
use lakegate_core::{Error, Result};
use lakegate_quality::{
    Numeric,
    interval::{DAY, Interval, parse_time},
    parse_utc,
    violation::{parse_boolean, parse_uuid},
};
use polars::prelude::*;

use super::{
    fault::Fault,
    term::{Term, build_units},
    types::{TIMESTAMP, Type},
};

const EPOCH: DateTime = DateTime::constant(1970, 1, 1, 0, 0, 0, 0);

/// The type that holds the values of all `terms`.
pub fn find_common_type(terms: &[&Term]) -> Result<Type> {
    let mut typed = terms.iter().filter(|term| !matches!(term.kind, Type::Null | Type::Literal(_)));
    let Some(first) = typed.next() else {
        return Ok(if terms.iter().all(|term| term.kind == Type::Null) { Type::Null } else { Type::Text });
    };
    let common = typed.try_fold(first.kind.clone(), |common, term| {
        merge_types(&common, &term.kind).or_else(|| merge_types(&term.kind, &common)).ok_or_else(|| {
            let fix = if common.is_calendar() || term.kind.is_calendar() {
                "write dates as 2027-01-31 in the data, and as date '2027-01-31' or interval '1 day' in SQL"
            } else {
                "cast one of them, as in cast(amount as numeric)"
            };
            Error::invalid(format!("{}, but {}", first.describe_type(), term.describe_type())).with_fix(fix)
        })
    })?;
    // A literal can have more digits than the other operands.
    let literals = terms.iter().filter_map(|term| Numeric::parse(term.as_literal()?)).filter(|_| common.is_number());
    Ok(literals.fold(common.clone(), |common, number| {
        let kind = Term::from_number(number, true).kind;
        merge_types(&common, &kind).or_else(|| merge_types(&kind, &common)).unwrap_or(common)
    }))
}

/// The common type, for one of the two orders of the arguments.
fn merge_types(left: &Type, right: &Type) -> Option<Type> {
    use Type::*;
    Some(match (left, right) {
        _ if left == right => left.clone(),
        (&Type::BIGINT, Exact { digits: ..=18, scale: 0, is_integer: true })
        | (Exact { digits: ..=18, scale: 0, is_integer: true }, &Type::BIGINT) => Type::BIGINT,
        (Exact { digits: a, scale: s, is_integer: i }, Exact { digits: b, scale: t, is_integer: j }) => {
            Type::from_digits((a - s).max(b - t) + s.max(t), *s.max(t), *i && *j)
        }
        (Days, Exact { .. }) => return merge_types(&Type::BIGINT, right),
        (Numeric | Real | Double, Exact { .. } | Numeric | Days) | (Double, Real) | (Text, Padded | Uuid) => {
            left.clone()
        }
        (Timestamp { is_naive, .. }, Date) => Timestamp { unit: TimeUnit::Microseconds, is_naive: *is_naive },
        (Timestamp { .. }, Timestamp { .. }) => Type::INSTANT,
        (Interval { .. }, Interval { .. } | Days) => Interval { months: None },
        _ => return None,
    })
}

/// Converts `terms` to their common type.
pub fn unify_terms(terms: &[&Term]) -> Result<Vec<Term>> {
    let common = find_common_type(terms)?;
    terms.iter().map(|term| term.coerce_to(&common)).collect()
}

/// Like [`unify_terms`], for `terms` of which each row chooses one. In Postgres, that one keeps its own scale.
pub fn unify_choices(terms: &[&Term]) -> Result<Vec<Term>> {
    let get_scale = |term: &Term| if let Type::Exact { scale, .. } = term.kind { scale } else { 0 };
    let mark = |(unified, term): (Term, &&Term)| {
        let is_rescaled = term.kind != Type::Null && get_scale(&unified) > get_scale(term);
        if is_rescaled { unified.with_other_scale(true) } else { unified }
    };
    Ok(unify_terms(terms)?.into_iter().zip(terms).map(mark).collect())
}

impl Term {
    /// Converts to `target`, which [`find_common_type`] chose.
    pub fn coerce_to(&self, target: &Type) -> Result<Self> {
        let (source, kind) = (self.kind.clone(), target.clone());
        let cast = |expr: Expr| expr.cast(target.get_dtype());
        Ok(match (&self.kind, target) {
            _ if self.kind == *target => self.clone(),
            (Type::Literal(text), _) => parse_literal(text, target)?,
            (Type::Exact { scale: from, .. }, Type::Exact { scale: to, .. }) if from < to => {
                self.map_expr(kind, |expr| cast(expr) * cast(build_units(10_i128.pow(to - from))))
            }
            (Type::Days, Type::Exact { .. }) => self.map_expr(Type::BIGINT, |expr| expr).coerce_to(target)?,
            (Type::Days, Type::Interval { .. }) => self.map_expr(kind, |expr| cast(expr) * build_units(DAY)),
            (Type::Exact { .. } | Type::Days, Type::Numeric) => {
                Self::map_rows(&[self], kind, move |row| Some(source.read_numeric(&row[0])?.to_string()))
            }
            (Type::Exact { scale: 1.., .. } | Type::Numeric, Type::Real) => {
                Self::map_rows(&[self], kind, move |row| source.read_numeric(&row[0])?.to_string().parse::<f32>().ok())
            }
            (Type::Exact { scale: scale @ 1..=22, digits: ..=15, .. }, Type::Double) => {
                // Both operands are exact as doubles, so the quotient is the nearest one.
                let divisor = 10_f64.powi(*scale as i32);
                Self::map_rows(&[self], kind, move |row| Some(row[0].extract::<f64>()? / divisor))
            }
            (Type::Exact { scale: 1.., .. } | Type::Numeric, Type::Double) => {
                Self::map_rows(&[self], kind, move |row| Some(source.read_numeric(&row[0])?.to_f64()))
            }
            (Type::Padded, Type::Text) => self.map_expr(kind, |expr| expr.str().strip_chars_end(lit(" "))),
            (Type::Date | Type::Timestamp { .. }, Type::Timestamp { .. }) if source.get_dtype() != TIMESTAMP => {
                let microseconds = self.to_nanoseconds().floor_div(build_units(1000)).cast(DataType::Int64);
                self.map_expr(kind, |_| cast(microseconds)).with_fault_if_null(Fault::OutOfRange, &[self])
            }
            _ => self.map_expr(kind, cast),
        })
    }

    /// The operand of a string function or operator.
    pub fn require_text(&self, operation: &str) -> Result<Self> {
        match self.kind {
            Type::Null | Type::Literal(_) | Type::Text | Type::Padded => self.coerce_to(&Type::Text),
            Type::Uuid | Type::Label | Type::Json => self.coerce_to(&Type::Text),
            _ => Err(self.build_type_error(operation)),
        }
    }

    /// The operand of a numeric function or operator.
    pub fn require_number(&self, operation: &str) -> Result<Self> {
        match &self.kind {
            Type::Null | Type::Days => Ok(self.map_expr(Type::BIGINT, |expr| expr.cast(DataType::Int64))),
            Type::Literal(text) => parse_number(text),
            kind if kind.is_number() => Ok(self.clone()),
            _ => Err(self.build_type_error(operation)),
        }
    }

    /// The operand of a logical operator.
    pub fn require_boolean(&self) -> Result<Self> {
        match self.kind {
            Type::Null | Type::Literal(_) | Type::Boolean => self.coerce_to(&Type::Boolean),
            _ => Err(Error::invalid(format!("{} where a condition is expected", self.describe_type()))
                .with_fix("compare it with a value, as in amount > 0")),
        }
    }
}

/// Parses a number literal.
pub fn parse_number(text: &str) -> Result<Term> {
    let number = Numeric::parse(text).ok_or_else(|| build_literal_error(text, &Type::Numeric))?;
    Ok(Term::from_number(number, text.trim().parse::<i64>().is_ok()))
}

fn build_literal_error(text: &str, kind: &Type) -> Error {
    Error::invalid(format!("'{}' is not {}", lakegate_core::truncate_text(text, 60), kind.get_name()))
        .with_fix("correct the literal, or cast the other operand to text")
}

/// Microseconds since 1970 of a UTC time.
pub fn count_microseconds(time: DateTime) -> i64 {
    time.duration_since(EPOCH).as_nanos().div_euclid(1000) as i64
}

/// Parses a date to days since 1970. A time after it is ignored.
pub fn parse_date(text: &str) -> Option<i32> {
    Some((count_microseconds(text.trim().parse::<jiff::civil::Date>().ok()?.into()) / DAY as i64) as i32)
}

/// The inverse of [`count_microseconds`], within the years -9999 to 9999.
pub fn convert_microseconds(microseconds: i64) -> Option<DateTime> {
    EPOCH.checked_add(jiff::SignedDuration::from_micros(microseconds)).ok()
}

/// Reads a string literal as a value of type `kind`.
fn parse_literal(text: &str, kind: &Type) -> Result<Term> {
    let from_text = |text: &str| AnyValue::StringOwned(text.into());
    let value = match kind {
        Type::Exact { .. } | Type::Numeric | Type::Real | Type::Double | Type::Days => {
            return parse_number(text)?.coerce_to(kind);
        }
        Type::Interval { .. } => {
            let interval = Interval::parse(text).ok_or_else(|| build_literal_error(text, kind))?;
            let kind = Type::Interval { months: Some(interval.months) };
            return Ok(Term::from_value(AnyValue::Int128(interval.to_microseconds()), kind));
        }
        Type::Boolean => parse_boolean(text).map(AnyValue::Boolean),
        Type::Uuid => parse_uuid(text).map(|uuid| from_text(&uuid)),
        Type::Time => parse_time(text).map(AnyValue::Int128),
        Type::Date => parse_date(text).map(AnyValue::Int32),
        Type::Timestamp { is_naive, .. } => {
            let kind = Type::Timestamp { unit: TimeUnit::Microseconds, is_naive: *is_naive };
            return Ok(Term::from_value(AnyValue::Int64(count_microseconds(parse_utc(text)?)), kind));
        }
        Type::Null | Type::Literal(_) | Type::Text | Type::Padded | Type::Label | Type::Json | Type::Opaque => {
            Some(from_text(text))
        }
        Type::Native(_) => None,
    };
    Ok(Term::from_value(value.ok_or_else(|| build_literal_error(text, kind))?, kind.clone()))
}
