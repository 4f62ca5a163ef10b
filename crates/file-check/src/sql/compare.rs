//! Comparisons, and the keys that `duplicates`, `orphans` and DISTINCT compare.

use std::cmp::Ordering;

use lakegate_core::{Error, Result};
use lakegate_quality::{Numeric, interval::Interval, parse_utc, violation::is_iso_date};
use polars::prelude::*;

use super::{
    arithmetic::{Arithmetic, build_arithmetic},
    coerce::{find_common_type, parse_date, unify_terms},
    fault::Fault,
    logic::build_any,
    term::Term,
    types::Type,
};

/// Compares `left` with `right` by their common SQL type.
pub fn build_comparison(left: &Term, operator: Operator, right: &Term) -> Result<Term> {
    reject_ignored_offset(left, right).and(reject_ignored_offset(right, left))?;
    let is_exact = |term: &Term| matches!(term.kind, Type::Exact { .. });
    if let Some([dividend, divisor]) = left.ratio.as_deref().filter(|_| is_exact(right)) {
        let product = build_arithmetic(right, Arithmetic::Multiply, divisor)?;
        let difference = build_arithmetic(dividend, Arithmetic::Subtract, &product)?;
        if is_exact(&difference) && !matches!(operator, Operator::EqValidity | Operator::NotEqValidity) {
            let sign =
                when(divisor.expr.clone().neq(lit(0))).then(difference.expr.sign() * divisor.expr.clone().sign());
            let expr = binary_expr(sign.otherwise(lit(NULL)), operator, lit(0));
            return Ok(Term::new(expr, Type::Boolean, &[left, right]));
        }
    }
    let common = match find_common_type(&[left, right])? {
        // As in Postgres, 0.1 is not rounded to a `real`, but '0.1' is.
        Type::Real if [left, right].iter().any(|term| !matches!(term.kind, Type::Real | Type::Literal(_))) => {
            Type::Double
        }
        common => common,
    };
    let convert = |term: &Term| match term.kind {
        // Converting these to one type could overflow or round.
        Type::Date | Type::Timestamp { .. } => Ok(term.clone()),
        Type::Exact { .. } if common == Type::Numeric => Ok(term.clone()),
        _ => term.coerce_to(&common),
    };
    let (first, second) = (convert(left)?, convert(right)?);
    let (operands, is_ordering) =
        ([&first, &second], matches!(operator, Operator::Lt | Operator::LtEq | Operator::Gt | Operator::GtEq));
    let compare = |a, b| Term::new(binary_expr(a, operator, b), Type::Boolean, &operands);
    let compare_order = |order: Term| {
        let test = |operator| binary_expr(order.expr.clone(), operator, lit(0));
        let by_nulls = binary_expr(first.expr.clone().is_null(), operator, second.expr.clone().is_null());
        let expr = match operator {
            Operator::EqValidity => test(Operator::Eq).fill_null(by_nulls),
            Operator::NotEqValidity => test(Operator::NotEq).fill_null(by_nulls),
            _ => test(operator),
        };
        Term::new(expr, Type::Boolean, &[&order])
    };
    let culprit = if left.label.is_some() { left } else { right };
    Ok(match common {
        Type::Json | Type::Opaque => return Err(culprit.build_type_error("comparison")),
        Type::Label | Type::Native(_) if is_ordering => return Err(culprit.build_type_error("order")),
        Type::Numeric => {
            let (a, b, bound) = (first.kind.clone(), second.kind.clone(), right.number.as_ref().map(Numeric::to_f64));
            compare_order(Term::map_rows(&operands, Type::Days, move |row| {
                // Rounding keeps the order, so two different doubles decide it without exact arithmetic.
                let approximate = bound.and_then(|bound| row[0].get_str()?.parse::<f64>().ok()?.partial_cmp(&bound));
                let exact = || Some(a.read_numeric(&row[0])?.cmp(&b.read_numeric(&row[1])?));
                Some(approximate.filter(|order| order.is_ne()).or_else(exact)? as i64)
            }))
        }
        Type::Text | Type::Padded if is_ordering && !left.is_binary_collation && !right.is_binary_collation => {
            let (fault, order): (_, fn(&str, &str) -> _) = match left.is_postgres || right.is_postgres {
                true => (Fault::Collation, compare_in_any_collation),
                false => (Fault::NumericText, compare_as_text_and_value),
            };
            let texts = [&first.require_text("order")?, &second.require_text("order")?];
            let order =
                Term::map_rows(
                    &texts,
                    Type::Days,
                    move |row| Some(order(row[0].get_str()?, row[1].get_str()?)? as i64),
                );
            compare_order(order.with_fault_if_null(fault, &texts))
        }
        Type::Padded => compare(first.coerce_to(&Type::Text)?.expr, second.coerce_to(&Type::Text)?.expr),
        _ if first.kind.get_dtype() != second.kind.get_dtype() => {
            compare(first.to_nanoseconds(), second.to_nanoseconds())
        }
        _ => compare(first.expr.clone(), second.expr.clone()),
    })
}

/// Beside a timestamp without a zone, Postgres ignores the offset of a literal, which files would apply.
fn reject_ignored_offset(column: &Term, literal: &Term) -> Result<()> {
    let has_offset = |text: &str| {
        text.trim().parse::<jiff::civil::DateTime>().is_ok_and(|local| parse_utc(text).is_ok_and(|utc| utc != local))
    };
    match (&column.kind, literal.as_literal()) {
        (Type::Timestamp { is_naive: true, .. }, Some(text)) if column.is_postgres && has_offset(text) => {
            Err(Error::invalid(format!("'{text}' has an offset, but {}", column.describe_type()))
                .with_fix("remove the offset, or write timestamptz before the literal to read the column as UTC"))
        }
        _ => Ok(()),
    }
}

/// The byte order, if linguistic collations agree with it: the first difference is in digits or letters of one case.
fn compare_in_any_collation(left: &str, right: &str) -> Option<Ordering> {
    let is_ordered = |(a, b): (u8, u8)| {
        a.is_ascii_alphanumeric()
            && b.is_ascii_alphanumeric()
            && (a.is_ascii_digit() || b.is_ascii_digit() || a.is_ascii_lowercase() == b.is_ascii_lowercase())
    };
    left.bytes().zip(right.bytes()).find(|(a, b)| a != b).is_none_or(is_ordered).then(|| left.cmp(right))
}

/// The byte order, unless both are numbers or intervals that have another order, or only one is a date.
fn compare_as_text_and_value(left: &str, right: &str) -> Option<Ordering> {
    let numbers = Numeric::parse(left).and_then(|left| Some(left.cmp(&Numeric::parse(right)?)));
    let parse_length = |text| Interval::parse(text).map(Interval::to_microseconds);
    let typed = numbers.or_else(|| Some(parse_length(right)?.cmp(&parse_length(left)?).reverse()));
    Some(left.cmp(right))
        .filter(|order| typed.is_none_or(|typed| typed == *order) && is_iso_date(left) == is_iso_date(right))
}

/// Whether `subject` is in `set`. polars plans `Expr::is_in` as a join, beside which it buffers the other columns.
fn build_set_lookup(subject: &Term, set: Series) -> Term {
    let test_batch = move |batch: Column| {
        is_in(batch.as_materialized_series(), &set.implode()?.into_series(), false).map(IntoColumn::into_column)
    };
    let build_field = |_: &Schema, field: &Field| Ok(Field::new(field.name.clone(), DataType::Boolean));
    subject.map_expr(Type::Boolean, |expr| expr.map(test_batch, build_field))
}

/// `subject IN (items)`.
pub fn build_membership(subject: &Term, items: &[Term]) -> Result<Term> {
    let numbers: Option<Vec<Numeric>> = items.iter().map(|item| item.number.clone()).collect();
    let texts: Option<Vec<&str>> = items.iter().map(Term::as_literal).collect();
    Ok(match (&subject.kind, numbers, texts) {
        (Type::Text | Type::Label, _, Some(texts)) => build_set_lookup(subject, Series::new("".into(), texts)),
        (Type::Exact { scale, digits: ..=19, .. }, Some(numbers), _) => {
            let set: Vec<i128> = numbers.iter().filter_map(|number| number.to_units(*scale)).collect();
            // A literal that the column's type cannot hold becomes NULL, which matches nothing.
            let set = Series::new("".into(), set).cast(&subject.kind.get_dtype());
            build_set_lookup(subject, set.map_err(Error::internal)?)
        }
        (Type::Double, Some(numbers), _) => build_set_lookup(subject, numbers.iter().map(Numeric::to_f64).collect()),
        (Type::Date, _, Some(texts))
            if let Some(days) = texts.iter().copied().map(parse_date).collect::<Option<Vec<i32>>>() =>
        {
            build_set_lookup(subject, Series::new("".into(), days).into_date())
        }
        (kind @ (Type::Exact { .. } | Type::Numeric), Some(mut numbers), _) => {
            numbers.sort();
            let kind = kind.clone();
            Term::map_rows(&[subject], Type::Boolean, move |row| {
                Some(numbers.binary_search(&kind.read_numeric(&row[0])?).is_ok())
            })
        }
        _ => {
            // As in Postgres, a list of several numbers is rounded to a `real` subject.
            let is_real = subject.kind == Type::Real && items.len() > 1;
            let items = if is_real {
                unify_terms(&[subject].into_iter().chain(items).collect::<Vec<_>>())?.split_off(1)
            } else {
                items.to_vec()
            };
            build_any(
                &items.iter().map(|item| build_comparison(subject, Operator::Eq, item)).collect::<Result<Vec<_>>>()?,
            )
        }
    })
}

impl Term {
    /// A representation in which two values are identical exactly if they are equal in SQL.
    pub fn to_key(&self) -> Result<Self> {
        match self.kind {
            Type::Json | Type::Opaque => Err(self.build_type_error("equality")),
            Type::Padded => self.coerce_to(&Type::Text),
            Type::Numeric => Ok(self.to_number_key()),
            _ => Ok(self.clone()),
        }
    }

    /// The shortest text of a number of any type.
    pub fn to_number_key(&self) -> Self {
        let kind = self.kind.clone();
        Self::map_rows(&[self], Type::Text, move |row| Some(kind.read_numeric(&row[0])?.normalize().to_string()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_order_is_known_only_where_collations_agree() {
        for (left, right, expected) in [
            ("2026-01", "2026-02", Some(Ordering::Less)),
            ("b", "", Some(Ordering::Greater)),
            ("Z", "a", None),
            ("a b", "ab", None),
            ("é", "f", None),
        ] {
            assert_eq!(compare_in_any_collation(left, right), expected, "{left} and {right}");
        }
    }

    #[test]
    fn numbers_in_text_have_an_order_only_if_it_is_their_numeric_one() {
        assert_eq!(compare_as_text_and_value("100.00", "20.00"), None);
        assert_eq!(compare_as_text_and_value("007", "010"), Some(Ordering::Less));
    }
}
