//! Arithmetic on dates, timestamps and intervals, and EXTRACT.

use jiff::{SignedDuration, civil::Date};
use lakegate_core::Result;
use lakegate_quality::interval::{DAY, Interval};
use polars::prelude::*;

use super::{
    arithmetic::Arithmetic,
    coerce::find_common_type,
    delegate,
    fault::Fault,
    term::{Term, build_units, count_nanoseconds},
    types::{TIMESTAMP, Type},
};

impl Term {
    /// A date or timestamp as 128-bit nanoseconds since 1970, which holds every value of every unit.
    pub fn to_nanoseconds(&self) -> Expr {
        let unit = if let Type::Timestamp { unit, .. } = self.kind { count_nanoseconds(unit) } else { DAY * 1000 };
        self.expr.clone().to_physical().cast(DataType::Int128) * build_units(unit)
    }

    fn to_microseconds(&self) -> Expr {
        if self.kind.is_calendar() { self.to_nanoseconds().floor_div(build_units(1000)) } else { self.expr.clone() }
    }
}

/// Applies `operator` to operands of which at least one is a date, a timestamp or an interval.
pub fn build_arithmetic(left: &Term, operator: Arithmetic, right: &Term) -> Result<Term> {
    use Arithmetic::*;
    let (operands, sign) = ([left, right], if operator == Add { 1 } else { -1 });
    let add = |a: Expr, b: Expr| if operator == Add { a + b } else { a - b };
    let to_days = |term: &Term| term.expr.clone().to_physical().cast(DataType::Int128);
    Ok(match (&left.kind, operator, &right.kind) {
        (Type::Null, ..) | (.., Type::Null) => Term::new(Term::build_null().expr, Type::Null, &operands),
        (Type::Literal(_), Subtract, kind) => return build_arithmetic(&left.coerce_to(kind)?, operator, right),
        (kind, Subtract, Type::Literal(_)) => return build_arithmetic(left, operator, &right.coerce_to(kind)?),
        (Type::Exact { .. } | Type::Interval { .. }, Add, Type::Date | Type::Timestamp { .. })
        | (Type::Exact { .. }, Multiply, Type::Interval { .. }) => return build_arithmetic(right, operator, left),
        (Type::Date, Subtract, Type::Date) => {
            Term::new((to_days(left) - to_days(right)).cast(DataType::Int64), Type::Days, &operands)
        }
        (Type::Date | Type::Timestamp { .. }, Subtract, Type::Date | Type::Timestamp { .. }) => {
            Term::new(left.to_microseconds() - right.to_microseconds(), Type::Interval { months: Some(0) }, &operands)
        }
        (Type::Date, Add | Subtract, Type::Exact { is_integer: true, digits: ..=20, .. } | Type::Days) => {
            let date = add(to_days(left), to_days(right)).cast(DataType::Int32).cast(DataType::Date);
            Term::new(date, Type::Date, &operands).with_fault_if_null(Fault::OutOfRange, &operands)
        }
        (Type::Date | Type::Timestamp { .. }, Add | Subtract, &Type::Interval { months: Some(months) }) => {
            let is_naive = !matches!(left.kind, Type::Timestamp { is_naive: false, .. });
            let kind = Type::Timestamp { unit: TimeUnit::Microseconds, is_naive };
            let mut start = left.coerce_to(&kind)?.expr;
            if months != 0 {
                start = start.dt().offset_by(lit(format!("{}mo", sign * months)));
            }
            let rest = right.expr.clone() - build_units(i128::from(months) * 30 * DAY);
            let end = add(start.to_physical().cast(DataType::Int128), rest).cast(DataType::Int64).cast(TIMESTAMP);
            Term::new(end, kind, &operands).with_fault_if_null(Fault::OutOfRange, &operands)
        }
        (Type::Interval { months: a }, Add | Subtract, Type::Interval { months: b }) => {
            let kind = Type::Interval { months: a.zip(*b).map(|(a, b)| a + sign * b) };
            Term::new(add(left.expr.clone(), right.expr.clone()), kind, &operands)
        }
        (Type::Interval { months }, Multiply, Type::Exact { is_integer: true, .. }) => {
            let kind = Type::Interval { months: months.filter(|months| *months == 0) };
            Term::map_rows(&operands, kind, |row| row[0].extract::<i128>()?.checked_mul(row[1].extract()?))
                .with_fault_if_null(Fault::OutOfRange, &operands)
        }
        _ => {
            find_common_type(&operands)?;
            return Err(right.build_type_error("this arithmetic"));
        }
    })
}

/// `date_trunc(field, value)`, in UTC. As in Postgres, a date gives an instant.
pub fn build_truncation(field: &str, value: &Term) -> Result<Term> {
    const EPOCH: Date = Date::constant(1970, 1, 1);
    /// The first Monday of 1970.
    const WEEK_ORIGIN: i128 = 4 * DAY;
    let is_naive = matches!(value.kind, Type::Timestamp { is_naive: true, .. });
    let kind = Type::Timestamp { unit: TimeUnit::Microseconds, is_naive };
    let floor_to_unit = |unit: i128, origin: i128| {
        (value.to_microseconds() - build_units(origin)).floor_div(build_units(unit)) * build_units(unit)
            + build_units(origin)
    };
    let floor_to_months = |month_count: i8| {
        let days =
            value.map_expr(Type::Days, |_| value.to_microseconds().floor_div(build_units(DAY)).cast(DataType::Int64));
        let start = Term::map_rows(&[&days], Type::Days, move |row| {
            let date = EPOCH.checked_add(SignedDuration::try_from_hours(row[0].extract::<i64>()? * 24)?).ok()?;
            let first = Date::new(date.year(), date.month() - (date.month() - 1) % month_count, 1).ok()?;
            i64::try_from(first.duration_since(EPOCH).as_micros()).ok()
        });
        start.expr
    };
    let microseconds = match field.to_lowercase().trim_end_matches('s') {
        _ if value.kind == Type::Null => return Ok(value.clone()),
        _ if !value.kind.is_calendar() => return Err(value.build_type_error("date_trunc")),
        "microsecond" => floor_to_unit(1, 0),
        "millisecond" => floor_to_unit(1000, 0),
        "second" => floor_to_unit(1_000_000, 0),
        "minute" => floor_to_unit(60_000_000, 0),
        "hour" => floor_to_unit(DAY / 24, 0),
        "day" => floor_to_unit(DAY, 0),
        "week" => floor_to_unit(7 * DAY, WEEK_ORIGIN),
        "month" => floor_to_months(1),
        "quarter" => floor_to_months(3),
        "year" => floor_to_months(12),
        _ => return Err(value.build_type_error(&format!("date_trunc('{field}', …)"))),
    };
    let start = Term::new(microseconds.cast(DataType::Int64).cast(TIMESTAMP), kind, &[value]);
    Ok(start.with_fault_if_null(Fault::OutOfRange, &[value]))
}

/// `extract(field from value)`.
pub fn build_extraction(field: &str, value: &Term) -> Result<Term> {
    let build_seconds = |expr: Expr, scale| Term::new(expr, Type::from_digits(26, scale, false), &[value]);
    let has_clock = value.kind.is_calendar() || value.kind == Type::Time;
    let get_clock_field =
        |unit: i128, count: i128| value.to_microseconds().floor_div(build_units(unit)) % build_units(count);
    Ok(match field.to_lowercase().trim_end_matches('s') {
        _ if value.kind == Type::Null => value.clone(),
        "epoch" if has_clock || value.kind == (Type::Interval { months: Some(0) }) => {
            build_seconds(value.to_microseconds(), 6)
        }
        "epoch" if matches!(value.kind, Type::Interval { .. }) && value.source_text.is_some() => {
            // Here a year has 365.25 days, not twelve months of 30.
            Term::map_rows(&[&value.cast_to_text()?], Type::from_digits(26, 6, false), |row| {
                let interval = Interval::parse(row[0].get_str()?)?;
                Some(interval.to_microseconds() + i128::from(interval.months / 12) * 21 * DAY / 4)
            })
        }
        "hour" if has_clock => {
            build_seconds(get_clock_field(DAY / 24, if value.kind == Type::Time { 25 } else { 24 }), 0)
        }
        "minute" if has_clock => build_seconds(get_clock_field(60_000_000, 60), 0),
        "second" if has_clock => build_seconds(get_clock_field(1, 60_000_000), 6),
        "millisecond" if has_clock => build_seconds(get_clock_field(1, 60_000_000), 3),
        "microsecond" if has_clock => build_seconds(get_clock_field(1, 60_000_000), 0),
        name if value.kind.is_calendar() => {
            let part = delegate::build_call("date_part", &[Term::from_text(field), value.clone()])?;
            // The calendar has no year 0, and Postgres returns a `numeric`, which divides without truncation.
            let is_year = name == "year";
            let adjust =
                move |row: &[AnyValue]| row[0].extract::<i64>().map(|part| part - i64::from(is_year && part <= 0));
            match part.kind {
                Type::Exact { .. } => Term::map_rows(&[&part], Type::from_digits(10, 0, false), adjust),
                _ => part,
            }
            .with_fault_if_null(Fault::OutOfRange, &[value])
        }
        _ => return Err(value.build_type_error(&format!("extract({field})"))),
    })
}
