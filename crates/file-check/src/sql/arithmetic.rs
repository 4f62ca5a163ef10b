//! Arithmetic and rounding. Exact operands give exact results, however many digits those have.

use lakegate_core::Result;
use lakegate_quality::{Numeric, RoundingMode};
use polars::prelude::*;

use super::{
    coerce::find_common_type,
    fault::Fault,
    temporal,
    term::{Level, Term},
    types::Type,
};

/// A binary operator on numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}

/// Applies `operator` to two numbers, or to dates, timestamps and intervals.
pub fn build_arithmetic(left: &Term, operator: Arithmetic, right: &Term) -> Result<Term> {
    use Arithmetic::*;
    let is_temporal = |term: &Term| term.kind.is_calendar() || matches!(term.kind, Type::Interval { .. });
    if is_temporal(left) || is_temporal(right) {
        return temporal::build_arithmetic(left, operator, right);
    }
    if left.kind == Type::Null || right.kind == Type::Null {
        return Ok(Term::new(Term::build_null().expr, Type::Null, &[left, right]));
    }
    let (left, right) = (&left.require_number("arithmetic")?, &right.require_number("arithmetic")?);
    let common = find_common_type(&[left, right])?;
    let apply = |kind: Type, operator| -> Result<Term> {
        let (left, right) = (left.coerce_to(&kind)?, right.coerce_to(&kind)?);
        Ok(Term::new(binary_expr(left.expr.clone(), operator, right.expr.clone()), kind, &[&left, &right]))
    };
    let additive = if operator == Add { Operator::Plus } else { Operator::Minus };
    let result = match (operator, &common, &left.kind, &right.kind) {
        (_, Type::Real | Type::Double, ..) => {
            let kind = if left.kind == right.kind { common.clone() } else { Type::Double };
            let operands = [&left.coerce_to(&kind)?, &right.coerce_to(&kind)?];
            // polars would multiply by a constant's reciprocal, by which 35 / 100 is not 0.35.
            let divide = move |row: &[AnyValue]| {
                let (a, b) = (row[0].extract::<f64>()?, row[1].extract::<f64>()?);
                (b != 0.0 || a.is_nan()).then(|| if operator == Divide { a / b } else { a % b })
            };
            match operator {
                Add | Subtract => apply(kind, additive)?,
                Multiply => apply(kind, Operator::Multiply)?,
                Divide | Remainder => Term::map_rows(&operands, kind, divide),
            }
        }
        (Add | Subtract, &Type::Exact { digits, scale, is_integer }, ..)
            if let kind @ Type::Exact { .. } = Type::from_digits(digits + 1, scale, is_integer) =>
        {
            apply(kind, additive)?
        }
        (
            Multiply,
            _,
            &Type::Exact { digits: a, scale: s, is_integer: i },
            &Type::Exact { digits: b, scale: t, is_integer: j },
        ) if let kind @ Type::Exact { .. } = Type::from_digits(a + b, s + t, i && j) => {
            let product = left.expr.clone().cast(kind.get_dtype()) * right.expr.clone().cast(kind.get_dtype());
            Term::new(product, kind, &[left, right])
        }
        (Divide, &Type::Exact { digits, is_integer: true, .. }, ..) if is_postgres_row([left, right]) => {
            // The quotient is an integer too, and a remainder is a fault.
            let divide = |row: &[AnyValue]| row[0].extract::<i128>()?.checked_div(row[1].extract()?);
            Term::map_rows(&[left, right], Type::from_digits(digits, 0, true), divide)
        }
        (Remainder, Type::Exact { .. }, ..) => {
            let operands = [&left.coerce_to(&common)?, &right.coerce_to(&common)?];
            Term::map_rows(&operands, common.clone(), |row| row[0].extract::<i128>()?.checked_rem(row[1].extract()?))
        }
        _ => map_numerics(left, right, move |a, b| match operator {
            Add => Some(a.add(b)),
            Subtract => Some(a.subtract(b)),
            Multiply => Some(a.multiply(b)),
            Divide => a.divide(b),
            Remainder => a.compute_remainder(b),
        }),
    };
    match operator {
        Add | Subtract | Multiply => Ok(result),
        Divide | Remainder => guard_division(result, left, operator, right),
    }
}

/// Whether an operation on `operands` is computed per row of a Postgres table.
fn is_postgres_row(operands: [&Term; 2]) -> bool {
    operands.iter().any(|operand| operand.is_postgres) && operands.iter().any(|operand| operand.level == Level::Row)
}

fn map_numerics(
    left: &Term,
    right: &Term,
    function: impl Fn(&Numeric, &Numeric) -> Option<Numeric> + Send + Sync + 'static,
) -> Term {
    let (a, b) = (left.kind.clone(), right.kind.clone());
    Term::map_rows(&[left, right], Type::Numeric, move |row| {
        Some(function(&a.read_numeric(&row[0])?, &b.read_numeric(&row[1])?)?.to_string())
    })
}

/// Adds the faults of a quotient or remainder.
fn guard_division(mut result: Term, dividend: &Term, operator: Arithmetic, divisor: &Term) -> Result<Term> {
    let (Type::Exact { is_integer: a, .. }, Type::Exact { is_integer: b, .. }) = (&dividend.kind, &divisor.kind) else {
        return Ok(result.with_fault_if_null(Fault::DivisionByZero, &[dividend, divisor]));
    };
    if divisor.number.as_ref().is_none_or(|number| number.get_sign() == 0.0) {
        let is_zero = divisor.expr.clone().eq(lit(0));
        result = result.with_fault(Fault::DivisionByZero, is_zero.and(dividend.expr.clone().is_not_null()));
    }
    if operator == Arithmetic::Divide {
        if *a && *b && is_postgres_row([dividend, divisor]) {
            let remainder = build_arithmetic(dividend, Arithmetic::Remainder, divisor)?;
            result = result.with_fault(Fault::IntegerDivision, remainder.expr.neq(lit(0)));
        }
        result.ratio = Some(Box::new([dividend.clone(), divisor.clone()]));
    }
    Ok(result)
}

/// `div(dividend, divisor)`: the quotient without its fraction.
pub fn build_truncated_quotient(dividend: &Term, divisor: &Term) -> Result<Term> {
    let (dividend, divisor) = (&dividend.require_number("div")?, &divisor.require_number("div")?);
    let divide =
        |a: &Numeric, b: &Numeric| Some(a.subtract(&a.compute_remainder(b)?).divide(b)?.round(0, RoundingMode::Down));
    Ok(map_numerics(dividend, divisor, divide).with_fault_if_null(Fault::DivisionByZero, &[dividend, divisor]))
}

/// Rounds `value` to `digits` after the point.
pub fn build_rounding(value: &Term, digits: i64, mode: RoundingMode) -> Result<Term> {
    let (value, digits) = (value.require_number("rounding")?, digits.clamp(-1000, 1000));
    let kind = value.kind.clone();
    let round = move |row: &[AnyValue]| Some(kind.read_numeric(&row[0])?.round(digits, mode));
    let rounded = match value.kind {
        Type::Exact { digits: total, scale, .. } if (0..=scale.into()).contains(&digits) && total < 38 => {
            let unit = 10_i128.pow(scale - digits as u32);
            let kind =
                Type::Exact { digits: total - scale + digits as u32 + 1, scale: digits as u32, is_integer: false };
            Term::map_rows(&[&value], kind, move |row| {
                let units: i128 = row[0].extract()?;
                Some(match mode {
                    RoundingMode::Floor => units.div_euclid(unit),
                    RoundingMode::Ceiling => -(-units).div_euclid(unit),
                    RoundingMode::Down => units / unit,
                    _ => (units + units.signum() * (unit / 2)) / unit,
                })
            })
        }
        Type::Real | Type::Double => {
            // Postgres rounds a float's ties to even, and the warehouses away from zero.
            let is_even = value.is_postgres && mode == RoundingMode::HalfUp;
            Term::map_rows(&[&value], Type::Double, move |row| {
                let float: f64 = row[0].extract()?;
                Some(match mode {
                    _ if digits != 0 => round(row)?.to_f64(),
                    RoundingMode::Floor => float.floor(),
                    RoundingMode::Ceiling => float.ceil(),
                    RoundingMode::Down => float.trunc(),
                    _ if is_even => float.round_ties_even(),
                    _ => float.round(),
                })
            })
        }
        _ => Term::map_rows(&[&value], Type::Numeric, move |row| Some(round(row)?.to_string())),
    };
    Ok(rounded.with_other_scale(false))
}

/// `abs(value)`, or `sign(value)` if `is_sign`.
pub fn build_abs_or_sign(value: &Term, is_sign: bool) -> Result<Term> {
    let value = value.require_number(if is_sign { "sign" } else { "abs" })?;
    Ok(match value.kind {
        Type::Numeric => Term::map_rows(&[&value], Type::Numeric, move |row| {
            let number = Type::Numeric.read_numeric(&row[0])?;
            let sign = Numeric::from_f64(number.get_sign().clamp(-1.0, 1.0));
            Some(if is_sign { sign } else { number.multiply(&sign) }.to_string())
        }),
        Type::Exact { .. } if is_sign => {
            value.map_expr(Type::from_digits(1, 0, false), |expr| expr.sign().cast(DataType::Int64))
        }
        // The lowest 64-bit integer has no 64-bit magnitude.
        Type::BIGINT => value.map_expr(Type::from_digits(20, 0, true), |expr| expr.cast(DataType::Int128).abs()),
        _ => value.map_expr(value.kind.clone(), if is_sign { Expr::sign } else { Expr::abs }),
    })
}
