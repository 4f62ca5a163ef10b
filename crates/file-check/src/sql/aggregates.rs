//! Aggregate functions. They skip NULLs, so a filter is a mask on their argument.

use lakegate_core::Result;
use lakegate_quality::Numeric;
use polars::prelude::*;

use super::{
    arithmetic::{Arithmetic, build_arithmetic},
    delegate,
    logic::build_case,
    term::{Level, Term, build_units},
    types::Type,
};
use crate::reduction::{Pass, mark_reduction};

/// A file has fewer than 10^12 rows, so a sum has at most this many more digits than its terms.
const SUM_DIGITS: u32 = 12;
const COUNT: Type = Type::Exact { digits: SUM_DIGITS, scale: 0, is_integer: true };

/// The aggregate `name` of `arguments`. The first has one value per row.
pub fn build_aggregate(name: &str, arguments: &[Term], is_distinct: bool) -> Result<Term> {
    match (name, arguments) {
        ("count", [value]) if is_distinct => {
            let key = value.to_key()?;
            Ok(reduce_rows_in(Pass::Separate, &key, COUNT, |expr| expr.drop_nulls().n_unique()))
        }
        (_, [value, ..]) if is_distinct => Err(value.build_type_error(&format!("{name}(DISTINCT …)"))),
        ("count", [value]) => Ok(count_values(value)),
        ("sum" | "avg", [value]) if value.kind == Type::Boolean => {
            build_aggregate(name, &[value.map_expr(COUNT, |expr| expr.cast(DataType::Int64))], false)
        }
        // Postgres' sum of `real`s is a `real`, and its average a double.
        ("sum", [value]) if value.kind == Type::Real && value.is_postgres => sum_values(value)?.coerce_to(&Type::Real),
        ("sum", [value]) => sum_values(&value.require_number(name)?),
        ("total", [value]) => {
            let sum = sum_values(&value.require_number(name)?)?;
            build_case(&[(sum.test_not_null(), sum)], &Term::from_integer(0))
        }
        ("avg", [value]) => {
            let value = value.require_number(name)?;
            build_arithmetic(&sum_values(&value)?.cast_to_fraction(), Arithmetic::Divide, &count_values(&value))
        }
        ("bool_and" | "every" | "bool_or", [value]) => find_extreme(&value.require_boolean()?, name == "bool_or"),
        ("min" | "max", [value]) => find_extreme(value, name == "max"),
        _ => {
            let to_double =
                |value: &Term| if value.number.is_some() { Ok(value.clone()) } else { value.to_double(name) };
            let result = delegate::build_call(name, &arguments.iter().map(to_double).collect::<Result<Vec<_>>>()?)?;
            Ok(reduce_rows_in(Pass::Separate, &result, result.kind.clone(), |expr| expr))
        }
    }
}

/// The aggregate that `function` builds from `value` in `pass`. It has a fault if any row has one.
fn reduce_rows_in(pass: Pass, value: &Term, kind: Type, function: impl FnOnce(Expr) -> Expr) -> Term {
    let term = value.map_expr(kind.clone(), |expr| mark_reduction(function(expr), pass).cast(kind.get_dtype()));
    let fault = value.fault.clone().map(|fault| mark_reduction(fault.max(), Pass::Shared));
    Term { level: Level::Aggregate, fault, ..term }
}

fn reduce_rows(value: &Term, kind: Type, function: impl FnOnce(Expr) -> Expr) -> Term {
    reduce_rows_in(Pass::Shared, value, kind, function)
}

fn count_values(value: &Term) -> Term {
    reduce_rows(value, COUNT, Expr::count)
}

/// `count(*)`, which reads no column.
pub fn count_all_rows() -> Term {
    Term { level: Level::Aggregate, ..Term::new(mark_reduction(len(), Pass::Shared).cast(DataType::Int64), COUNT, &[]) }
}

/// The number of rows in which `condition` is true.
pub fn count_rows(condition: &Term) -> Term {
    reduce_rows(condition, COUNT, Expr::sum)
}

/// Folds the text of numbers. polars buffers the input of a custom aggregate, so each batch is first folded to one value.
fn fold_numerics(value: &Term, fold: fn(Numeric, Numeric) -> Numeric) -> Term {
    let evaluate = move |column: Column| {
        let result = column.str()?.iter().flatten().filter_map(Numeric::parse).reduce(fold);
        Ok(Column::new(column.name().clone(), [result.map(|number| number.to_string())]))
    };
    // An elementwise function must keep the length of its input.
    let fold_batch = move |batch: Column| match batch.len() {
        0 => Ok(batch),
        length => evaluate(batch)?.extend_constant(AnyValue::Null, length - 1),
    };
    reduce_rows_in(Pass::Separate, value, Type::Numeric, |expr| {
        let partial_results = expr.map(fold_batch, |_, field| Ok(field.clone())).drop_nulls();
        partial_results.agg_with_fmt_str(evaluate, |_, field| Ok(field.clone()), "fold")
    })
}

fn sum_values(value: &Term) -> Result<Term> {
    let sum = match value.kind {
        Type::Numeric => return Ok(fold_numerics(value, |a, b| a.add(&b))),
        Type::Exact { digits, scale, is_integer } => match Type::from_digits(digits + SUM_DIGITS, scale, is_integer) {
            Type::Numeric => {
                // The sums of the high and the low digits each fit 128 bits.
                let (kind, unit) = (Type::from_digits(19 + SUM_DIGITS, scale.min(19), false), 10_i128.pow(19));
                let high = reduce_rows(value, kind.clone(), |expr| expr.floor_div(build_units(unit)).sum());
                let low = reduce_rows(value, kind, |expr| (expr % build_units(unit)).sum());
                Term::map_rows(&[&high, &low], Type::Numeric, move |row| {
                    let high = Numeric::from_units(row[0].extract()?, scale).multiply(&Numeric::from_units(unit, 0));
                    Some(high.add(&Numeric::from_units(row[1].extract()?, scale)).to_string())
                })
            }
            kind => reduce_rows(value, kind.clone(), |expr| expr.cast(kind.get_dtype()).sum()),
        },
        _ => reduce_rows(value, Type::Double, |expr| expr.cast(DataType::Float64).sum()),
    };
    // polars' sum of no values is 0.
    Ok(sum.apply_mask(&count_values(value).map_expr(Type::Boolean, |count| count.gt(lit(0)))))
}

/// The maximum if `is_max`, and otherwise the minimum.
pub fn find_extreme(value: &Term, is_max: bool) -> Result<Term> {
    let kind = value.kind.clone();
    Ok(match value.kind {
        Type::Numeric => fold_numerics(value, if is_max { Ord::max } else { Ord::min }),
        // polars skips NaN, which is the highest value in SQL.
        Type::Real | Type::Double if is_max => {
            let has_nan = reduce_rows(value, Type::Boolean, |expr| expr.is_nan().any(true)).expr;
            reduce_rows(value, kind.clone(), Expr::max).map_expr(kind.clone(), |maximum| {
                when(has_nan).then(lit(f64::NAN)).otherwise(maximum).cast(kind.get_dtype())
            })
        }
        Type::Text | Type::Padded | Type::Label | Type::Json | Type::Opaque | Type::Native(_) => {
            return Err(value.build_type_error("min or max"));
        }
        _ => reduce_rows(value, kind, if is_max { Expr::max } else { Expr::min }),
    })
}
