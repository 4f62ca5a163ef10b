//! Explicit casts, with the results that Postgres gives.

use lakegate_core::{Error, Result};
use lakegate_quality::{
    Numeric, RoundingMode,
    interval::{DAY, Interval, parse_time},
    parse_utc,
    violation::{parse_boolean, parse_uuid},
};
use polars::prelude::*;
use sqlparser::ast::{self, CharacterLength, ExactNumberInfo, TimezoneInfo};

use super::{
    coerce::{convert_microseconds, count_microseconds, parse_date},
    fault::Fault,
    term::{Term, build_units},
    types::Type,
};

/// Casts `value` to `target`. A value that does not convert is NULL if `is_try`, and otherwise a fault.
pub fn build_cast(value: &Term, target: &ast::DataType, is_try: bool) -> Result<Term> {
    use ast::DataType as Sql;
    let to_integer = |bits: u32| {
        let max = i128::MAX >> (128 - bits);
        cast_to_exact(value, Type::Exact { digits: max.ilog10() + 1, scale: 0, is_integer: true }, max)
    };
    let result = match target {
        Sql::Text | Sql::String(None) | Sql::Varchar(None) | Sql::CharacterVarying(None) => {
            return value.cast_to_text();
        }
        Sql::Varchar(Some(CharacterLength::IntegerLength { length, .. }))
        | Sql::CharacterVarying(Some(CharacterLength::IntegerLength { length, .. })) => {
            return Ok(value.cast_to_text()?.map_expr(Type::Text, |text| text.str().slice(lit(0), lit(*length))));
        }
        Sql::TinyInt(_) => to_integer(8),
        Sql::SmallInt(_) | Sql::Int2(_) => to_integer(16),
        Sql::Int(_) | Sql::Integer(_) | Sql::Int4(_) | Sql::Int32 => to_integer(32),
        Sql::BigInt(_) | Sql::Int8(_) | Sql::Int64 => to_integer(64),
        Sql::HugeInt | Sql::Int128 => to_integer(126),
        Sql::Numeric(size) | Sql::Decimal(size) | Sql::Dec(size) => {
            let (digits, scale) = match *size {
                ExactNumberInfo::None => return Ok(guard_cast(cast_to_numeric(value)?, value, is_try)),
                ExactNumberInfo::Precision(digits) => (digits, 0),
                ExactNumberInfo::PrecisionAndScale(digits, scale) => (digits, scale as u64),
            };
            if !(scale.max(1)..=38).contains(&digits) {
                return Err(
                    Error::invalid(format!("files have no type {target}")).with_fix("cast to numeric, and round")
                );
            }
            cast_to_exact(value, Type::from_digits(digits as u32, scale as u32, false), 10_i128.pow(digits as u32) - 1)
                .map(|result| result.with_other_scale(false))
        }
        Sql::Real | Sql::Float4 | Sql::Float(ExactNumberInfo::Precision(..=24)) => value.cast_to(&Type::Real),
        Sql::Double(_) | Sql::DoublePrecision | Sql::Float8 | Sql::Float64 | Sql::Float(_) => {
            value.cast_to(&Type::Double)
        }
        Sql::Boolean | Sql::Bool => value.cast_to(&Type::Boolean),
        Sql::Date => value.cast_to(&Type::Date),
        Sql::Timestamp(None | Some(6..), TimezoneInfo::Tz | TimezoneInfo::WithTimeZone) => {
            value.cast_to(&Type::INSTANT)
        }
        Sql::Timestamp(None | Some(6..), _) | Sql::Datetime(None | Some(6..)) => {
            value.cast_to(&Type::Timestamp { unit: TimeUnit::Microseconds, is_naive: true })
        }
        Sql::Time(None, TimezoneInfo::None) => value.cast_to(&Type::Time),
        Sql::Interval { fields: None, precision: None } => value.cast_to(&Type::Interval { months: None }),
        Sql::Uuid => value.cast_to(&Type::Uuid),
        Sql::JSON | Sql::JSONB => value.cast_to(&Type::Json),
        _ => Err(Error::invalid(format!("files have no cast to {target}"))
            .with_fix("cast to text, an integer, numeric, double precision, boolean, date or timestamp")),
    };
    Ok(guard_cast(result?, value, is_try))
}

fn guard_cast(result: Term, value: &Term, is_try: bool) -> Term {
    // A conversion that keeps the label cannot fail.
    let is_total = result.label.is_some() || value.as_literal().is_some();
    if is_try || is_total { result } else { result.with_fault_if_null(Fault::InvalidValue, &[value]) }
}

fn cast_to_numeric(value: &Term) -> Result<Term> {
    let digits = if value.kind == Type::Real { 5 } else { 14 };
    Ok(match value.kind {
        Type::Exact { .. } => value.cast_to_fraction(),
        // Postgres keeps the 6 or 15 digits that a float is sure to hold.
        Type::Real | Type::Double => Term::map_rows(&[value], Type::Numeric, move |row| {
            Some(Numeric::parse(&format!("{:.digits$e}", row[0].extract::<f64>()?))?.normalize().to_string())
        }),
        Type::Text | Type::Padded | Type::Json => {
            Term::map_rows(&[value], Type::Numeric, |row| Some(Numeric::parse(row[0].get_str()?)?.to_string()))
        }
        Type::Null | Type::Literal(_) | Type::Days => cast_to_numeric(&value.require_number("this cast")?)?,
        _ => value.require_number("this cast")?,
    })
}

/// Rounds to the scale of the exact type `target`, whose units are at most `max`.
fn cast_to_exact(value: &Term, target: Type, max: i128) -> Result<Term> {
    let Type::Exact { digits, scale, is_integer } = target else { return Err(value.build_type_error("this cast")) };
    let (source, mode) = match value.kind {
        Type::BIGINT if target == Type::BIGINT => return Ok(value.clone()),
        Type::Null | Type::Boolean => return Ok(value.map_expr(target.clone(), |expr| expr.cast(target.get_dtype()))),
        Type::Exact { digits: d, scale: s, .. } if s <= scale && d - s + u32::from(is_integer) <= digits - scale => {
            return value.coerce_to(&target);
        }
        Type::Text | Type::Padded if is_integer => {
            let parse = move |row: &[AnyValue]| {
                row[0].get_str()?.trim().parse::<i128>().ok().filter(|n| (-max - 1..=max).contains(n))
            };
            return Ok(Term::map_rows(&[value], target, parse));
        }
        Type::Real | Type::Double if is_integer => (value.clone(), RoundingMode::HalfEven),
        _ => (cast_to_numeric(value)?, RoundingMode::HalfUp),
    };
    let (kind, min) = (source.kind.clone(), -max - i128::from(is_integer));
    if !is_integer && (value.kind == Type::Numeric || value.kind.is_float()) {
        // Every `numeric(p,s)` holds NaN, and units do not.
        return Ok(Term::map_rows(&[&source], Type::Numeric, move |row| {
            let number = kind.read_numeric(&row[0])?.round(scale.into(), mode);
            let fits = number == Numeric::NaN || number.to_units(scale).is_some_and(|units| units.abs() <= max);
            fits.then(|| number.to_string())
        }));
    }
    let result = Term::map_rows(&[&source], target, move |row| {
        kind.read_numeric(&row[0])?
            .round(scale.into(), mode)
            .to_units(scale)
            .filter(|units| (min..=max).contains(units))
    });
    Ok(if value.as_literal().is_some() { result.with_fault_if_null(Fault::InvalidValue, &[value]) } else { result })
}

impl Term {
    /// Converts to `target`, which is neither text nor exact. A value that does not convert is NULL.
    pub fn cast_to(&self, target: &Type) -> Result<Self> {
        let (kind, is_text) = (target.clone(), matches!(self.kind, Type::Text | Type::Padded | Type::Json));
        Ok(match (&self.kind, target) {
            (Type::Interval { .. }, Type::Interval { .. }) => self.clone(),
            (Type::Null | Type::Literal(_), _) | (Type::Date | Type::Timestamp { .. }, Type::Timestamp { .. }) => {
                self.coerce_to(target)?
            }
            (source, _) if source == target || (source.is_number() && target.is_float()) => self.coerce_to(target)?,
            (Type::Exact { is_integer: true, .. }, Type::Boolean) => self.map_expr(kind, |expr| expr.neq(lit(0))),
            (Type::Timestamp { .. }, Type::Date) => self.map_expr(kind, |_| {
                self.to_nanoseconds().floor_div(build_units(DAY * 1000)).cast(DataType::Int32).cast(DataType::Date)
            }),
            (Type::Timestamp { .. }, Type::Time) => {
                self.map_expr(kind, |_| self.to_nanoseconds().floor_div(build_units(1000)) % build_units(DAY))
            }
            (_, Type::Json) if is_text => self.map_expr(kind, |expr| expr),
            (_, Type::Real) if is_text => self.parse_rows(kind, |text| text.parse::<f32>().ok()),
            (_, Type::Double) if is_text => self.parse_rows(kind, |text| text.parse::<f64>().ok()),
            (_, Type::Boolean) if is_text => self.parse_rows(kind, parse_boolean),
            (_, Type::Uuid) if is_text => self.parse_rows(kind, parse_uuid),
            (_, Type::Time) if is_text => self.parse_rows(kind, parse_time),
            (_, Type::Interval { .. }) if is_text => {
                self.parse_rows(kind, |text| Interval::parse(text).map(Interval::to_microseconds))
            }
            (_, Type::Date) if is_text => self.parse_rows(kind, parse_date),
            (_, Type::Timestamp { .. }) if is_text => {
                self.parse_rows(kind, |text| parse_utc(text).ok().map(count_microseconds))
            }
            _ => return Err(self.build_type_error(&format!("a cast to {}", target.get_name()))),
        })
    }

    fn parse_rows<T>(&self, kind: Type, parse: impl Fn(&str) -> Option<T> + Send + Sync + 'static) -> Self
    where
        Series: NamedFrom<Vec<Option<T>>, [Option<T>]>,
    {
        Self::map_rows(&[self], kind, move |row| parse(row[0].get_str()?.trim()))
    }

    /// The text that Postgres gives for a cast.
    pub fn cast_to_text(&self) -> Result<Self> {
        let kind = self.kind.clone();
        Ok(match self.kind {
            _ if let Some(text) = &self.source_text => self.map_expr(Type::Text, |_| text.clone()),
            _ if self.has_other_scale => {
                return Err(Error::invalid(
                    "a `power`, or a choice among decimals of different scales, is cast to text",
                )
                .with_fix("give it one scale first, as in cast(coalesce(price, 0) as numeric(12,2))"));
            }
            Type::Exact { scale: 1.., .. } => self.coerce_to(&Type::Numeric)?.map_expr(Type::Text, |expr| expr),
            Type::Real => Self::map_rows(&[self], Type::Text, |row| Some(format_float(row[0].extract::<f32>()?, 6))),
            Type::Double => Self::map_rows(&[self], Type::Text, |row| Some(format_float(row[0].extract::<f64>()?, 15))),
            Type::Date | Type::Timestamp { .. } => {
                let time = self.coerce_to(&Type::INSTANT)?;
                Self::map_rows(&[&time], Type::Text, move |row| format_time(row[0].extract()?, &kind))
                    .with_fault_if_null(Fault::OutOfRange, &[self])
            }
            Type::Time | Type::Interval { .. } | Type::Native(_) => return Err(self.build_type_error("a cast to text")),
            _ => self.coerce_to(&Type::Text)?,
        })
    }
}

/// The shortest text that reads back as `value`, with an exponent from 10^`max_digits` and below 10^-4.
fn format_float(value: impl std::fmt::Display + std::fmt::LowerExp, max_digits: i32) -> String {
    let scientific = format!("{value:e}");
    match scientific.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) if !(-4..max_digits).contains(&exponent) => format!("{digits}e{exponent:+03}"),
        _ => value.to_string().replace("inf", "Infinity"),
    }
}

fn format_time(microseconds: i64, kind: &Type) -> Option<String> {
    let time = convert_microseconds(microseconds)?;
    let (year, era) = if time.year() > 0 { (time.year(), "") } else { (1 - time.year(), " BC") };
    let format = match kind {
        Type::Timestamp { is_naive: true, .. } => "%m-%d %T%.f",
        Type::Timestamp { is_naive: false, .. } => "%m-%d %T%.f+00",
        _ => "%m-%d",
    };
    Some(format!("{year:04}-{}{era}", time.strftime(format)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn float_text_is_that_of_postgres() {
        let texts = [1.0, 1e15, 1.5e-5, f64::NEG_INFINITY, f64::NAN].map(|value| format_float(value, 15));
        assert_eq!(texts, ["1", "1e+15", "1.5e-05", "-Infinity", "NaN"]);
    }

    #[test]
    fn time_text_has_the_era_and_no_trailing_zeros() {
        assert_eq!(format_time(1_500_000, &Type::INSTANT).unwrap(), "1970-01-01 00:00:01.5+00");
        assert_eq!(format_time(-719_163 * DAY as i64, &Type::Date).unwrap(), "0001-12-31 BC");
    }
}
