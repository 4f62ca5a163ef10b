//! A polars expression with its SQL type.

use lakegate_core::Error;
use lakegate_quality::{Locale, Numeric};
use polars::prelude::*;

use super::{
    fault::{Fault, merge_faults},
    types::Type,
};

/// How many values an expression has. An operation has the highest level of its operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Constant,
    Aggregate,
    Row,
}

/// A typed expression.
#[derive(Clone)]
pub struct Term {
    /// Its polars type is `kind.get_dtype()`. It is NULL in a row that has a fault.
    pub expr: Expr,
    pub kind: Type,
    pub level: Level,
    /// The [`Fault`] of each row, or NULL. `None` if no row can have one.
    pub fault: Option<Expr>,
    /// The value of a number literal.
    pub number: Option<Numeric>,
    /// The column's name and source type, for error messages.
    pub label: Option<(String, Option<String>)>,
    /// The text that a column's values were parsed from.
    pub source_text: Option<Expr>,
    /// Whether it reads a column of a Postgres table, on which the same SQL must give the same result.
    pub is_postgres: bool,
    /// The locale of its collation in Postgres.
    pub locale: Locale,
    /// Whether it has `COLLATE "C"`.
    pub is_binary_collation: bool,
    /// Whether Postgres may give the same number with another count of trailing zeros, so that its text is unknown.
    pub has_other_scale: bool,
    /// The exact dividend and divisor of a quotient, which a comparison can use without dividing.
    pub ratio: Option<Box<[Term; 2]>>,
}

impl Term {
    /// The result of an operation on `operands`. It has their faults.
    pub fn new(expr: Expr, kind: Type, operands: &[&Self]) -> Self {
        // The collation of a column overrides that of a literal.
        let collated = operands.iter().filter(|operand| operand.locale != Locale::Unknown && kind != Type::Boolean);
        let locale = collated.map(|operand| (operand.is_postgres, operand.locale)).max().unwrap_or_default().1;
        Self {
            expr,
            locale,
            has_other_scale: matches!(kind, Type::Exact { scale: 1.., .. } | Type::Numeric)
                && operands.iter().any(|operand| operand.has_other_scale),
            is_binary_collation: kind.get_dtype().is_string()
                && operands.iter().any(|operand| operand.is_binary_collation),
            kind,
            level: operands.iter().map(|operand| operand.level).max().unwrap_or(Level::Constant),
            fault: merge_faults(operands.iter().map(|operand| operand.fault.clone())),
            number: None,
            label: None,
            source_text: None,
            is_postgres: operands.iter().any(|operand| operand.is_postgres),
            ratio: None,
        }
    }

    /// A constant of type `kind` with the physical value `value`.
    pub fn from_value(value: AnyValue<'static>, kind: Type) -> Self {
        Self::new(lit(Scalar::new(value.dtype(), value)).cast(kind.get_dtype()), kind, &[])
    }

    /// The literal NULL.
    pub fn build_null() -> Self {
        Self::from_value(AnyValue::Null, Type::Null)
    }

    /// A string literal.
    pub fn from_text(text: &str) -> Self {
        Self::new(lit(text), Type::Literal(text.into()), &[])
    }

    /// A number literal.
    pub fn from_number(number: Numeric, is_integer: bool) -> Self {
        let scale = number.scale();
        let exact = number.to_units(scale).map(|units| {
            let digits = units.unsigned_abs().checked_ilog10().unwrap_or(0) + 1;
            (units, Type::from_digits(digits.max(scale), scale, is_integer))
        });
        let term = match exact {
            Some((units, kind @ Type::Exact { .. })) => Self::from_value(AnyValue::Int128(units), kind),
            _ => Self::new(lit(number.to_string()), Type::Numeric, &[]),
        };
        Self { number: Some(number), ..term }
    }

    /// An integer literal.
    pub fn from_integer(value: i128) -> Self {
        Self::from_number(Numeric::from_units(value, 0), true)
    }

    /// Types `expr`, which has the polars type `dtype`.
    pub fn from_native(expr: Expr, dtype: &DataType, operands: &[&Self]) -> Self {
        let build_integer = |digits| Type::Exact { digits, scale: 0, is_integer: true };
        let to_microseconds = |unit: TimeUnit| {
            let nanoseconds = expr.clone().to_physical().cast(DataType::Int128) * build_units(count_nanoseconds(unit));
            nanoseconds.floor_div(build_units(1000))
        };
        let (expr, kind) = match dtype {
            DataType::Null => (expr, Type::Null),
            DataType::Boolean => (expr, Type::Boolean),
            DataType::Int8 | DataType::UInt8 | DataType::Int16 | DataType::UInt16 => (expr, build_integer(5)),
            DataType::Int32 | DataType::UInt32 => (expr, build_integer(10)),
            DataType::Int64 => (expr, Type::BIGINT),
            DataType::UInt64 => (expr, build_integer(20)),
            DataType::Int128 | DataType::UInt128 => (expr, Type::Numeric),
            DataType::Decimal(digits, scale) => {
                (expr.to_physical(), Type::from_digits(*digits as u32, *scale as u32, false))
            }
            DataType::Float16 | DataType::Float32 => (expr, Type::Real),
            DataType::Float64 => (expr, Type::Double),
            DataType::String | DataType::Categorical(..) | DataType::Enum(..) => (expr, Type::Text),
            DataType::Date => (expr, Type::Date),
            DataType::Datetime(unit, zone) => {
                (expr.to_physical(), Type::Timestamp { unit: *unit, is_naive: zone.is_none() })
            }
            DataType::Time => (to_microseconds(TimeUnit::Nanoseconds), Type::Time),
            DataType::Duration(unit) => (to_microseconds(*unit), Type::Interval { months: Some(0) }),
            other => return Self::new(expr, Type::Native(other.clone()), operands),
        };
        Self::new(expr.cast(kind.get_dtype()), kind, operands)
    }

    /// The result of `function` on this term alone. It keeps the label.
    pub fn map_expr(&self, kind: Type, function: impl FnOnce(Expr) -> Expr) -> Self {
        Self { label: self.label.clone(), ..Self::new(function(self.expr.clone()), kind, &[self]) }
    }

    /// Applies `function` to each row in which no operand is NULL. The other rows are NULL.
    pub fn map_rows<T>(
        operands: &[&Self],
        kind: Type,
        function: impl Fn(&[AnyValue]) -> Option<T> + Send + Sync + 'static,
    ) -> Self
    where
        Series: NamedFrom<Vec<Option<T>>, [Option<T>]>,
    {
        let (dtype, declared) = (kind.get_dtype(), kind.get_dtype());
        let evaluate = move |columns: &mut [Column]| {
            // A column of length 1 is a constant.
            let row_count = columns.iter().map(Column::len).find(|length| *length != 1).unwrap_or(1);
            let series: Vec<Series> =
                columns.iter().map(|column| column.as_materialized_series().to_physical_repr().rechunk()).collect();
            let mut iterators: Vec<_> = series.iter().map(|series| series.iter()).collect();
            let mut values = vec![AnyValue::Null; series.len()];
            let evaluate_row = |_| {
                for (value, iterator) in values.iter_mut().zip(&mut iterators) {
                    if let Some(next) = iterator.next() {
                        *value = next;
                    }
                }
                if values.iter().any(AnyValue::is_null) { None } else { function(&values) }
            };
            let results: Vec<Option<T>> = (0..row_count).map(evaluate_row).collect();
            Series::new(columns[0].name().clone(), results).cast(&dtype).map(Column::from)
        };
        let inputs: Vec<Expr> = operands.iter().map(|operand| operand.expr.clone()).collect();
        let expr =
            map_multiple(evaluate, inputs, move |_, fields| Ok(Field::new(fields[0].name.clone(), declared.clone())));
        Self::new(expr, kind, operands)
    }

    /// Sets [`Self::has_other_scale`].
    pub fn with_other_scale(self, has_other_scale: bool) -> Self {
        Self { has_other_scale, ..self }
    }

    /// Adds `fault` to the rows in which `condition` is true.
    pub fn with_fault(mut self, fault: Fault, condition: Expr) -> Self {
        let code = when(condition).then(lit(Scalar::from(fault as u8))).otherwise(lit(NULL));
        self.fault = merge_faults([self.fault, Some(code)]);
        self
    }

    /// Adds `fault` to the rows in which this term is NULL although no operand is.
    pub fn with_fault_if_null(self, fault: Fault, operands: &[&Self]) -> Self {
        let is_null = self.expr.clone().is_null();
        self.with_fault(
            fault,
            operands.iter().fold(is_null, |all, operand| all.and(operand.expr.clone().is_not_null())),
        )
    }

    /// NULL, without a fault, in the rows in which the condition `mask` is not true.
    pub fn apply_mask(&self, mask: &Self) -> Self {
        let restrict = |expr: Expr| when(mask.expr.clone()).then(expr).otherwise(lit(NULL));
        Self {
            fault: merge_faults([mask.fault.clone(), self.fault.clone().map(restrict)]),
            ..Self::new(restrict(self.expr.clone()), self.kind.clone(), &[self, mask])
        }
    }

    /// The value of an integer literal.
    pub fn as_integer(&self) -> Option<i64> {
        self.number.as_ref()?.to_units(0)?.try_into().ok()
    }

    /// The text of a string literal.
    pub fn as_literal(&self) -> Option<&str> {
        if let Type::Literal(text) = &self.kind { Some(text) } else { None }
    }

    /// A clause such as "`day` is a number".
    pub fn describe_type(&self) -> String {
        match &self.label {
            Some((name, Some(source_type))) => format!("`{name}` has the type {source_type}"),
            Some((name, None)) => format!("`{name}` is {}", self.kind.get_name()),
            None => format!("an operand is {}", self.kind.get_name()),
        }
    }

    /// The error for an `operation` that is not defined for this term's type.
    pub fn build_type_error(&self, operation: &str) -> Error {
        Error::invalid(format!("{}, for which {operation} is not defined on files", self.describe_type()))
            .with_fix("cast it, as in cast(amount as numeric), or check the table itself")
    }
}

/// A 128-bit constant.
pub fn build_units(units: i128) -> Expr {
    lit(Scalar::new(DataType::Int128, AnyValue::Int128(units)))
}

/// The length of `unit`.
pub fn count_nanoseconds(unit: TimeUnit) -> i128 {
    match unit {
        TimeUnit::Nanoseconds => 1,
        TimeUnit::Microseconds => 1000,
        TimeUnit::Milliseconds => 1_000_000,
    }
}
