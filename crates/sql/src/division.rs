//! Keeps the engine from dropping digits of a `metric`'s quotient, by which a ratio of 0.4 would pass `max: 0.01`.

use std::ops::ControlFlow;

use lakegate_core::{Error, Result, truncate_text};
use sqlparser::ast::{
    BinaryOperator, DataType, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArguments, Query, SelectItem,
    SetExpr, TypedString, UnaryOperator, Value, VisitMut, VisitorMut, visit_expressions,
};

use crate::{Dialect, lexer::tokenize_sql, parser};

/// Bounds the recursion. The type of a deeper operand is unknown.
const MAX_DEPTH: usize = 256;
/// The parser's tree for a chain of operators is as deep as the chain is long.
const MAX_SQL_BYTES: usize = 64 << 10;
/// The aggregates of Postgres and Trino that take numbers or conditions, except the `regr_` family.
const AGGREGATES: &str = "any_value approx_distinct approx_most_frequent approx_percentile approx_set arbitrary \
    array_agg avg bit_and bit_or bit_xor bitwise_and_agg bitwise_or_agg bitwise_xor_agg bool_and bool_or checksum corr \
    count count_if covar_pop covar_samp every geometric_mean histogram json_agg jsonb_agg kurtosis listagg map_agg max \
    max_by min min_by multimap_agg skewness stddev stddev_pop stddev_samp string_agg sum var_pop var_samp variance";

/// How a type divides. On Postgres, only the sum of a narrow integer is an integer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum NumberType {
    /// Up to 32 bits.
    NarrowInteger,
    WideInteger,
    /// Only in a dialect that rounds a quotient to the scale of its operands.
    Decimal,
    /// A float, or a decimal in another dialect. It keeps the fraction beside any other number.
    Fractional,
}

/// Gives the type of the column with a name, or `None` unless it is known to be a number.
pub type ColumnTypes<'a> = &'a dyn Fn(&str) -> Option<NumberType>;

/// Whether [`preserve_fractions`] has anything to test in `sql`.
pub fn may_truncate_quotient(dialect: Dialect, sql: &str) -> bool {
    dialect.get_features().integer_division && sql.contains('/')
        || rounds_decimals(dialect) && sql.to_ascii_lowercase().contains("avg")
}

/// The aggregate expression `sql`, with eight more digits in each quotient of decimals that `dialect` would round.
/// Fails on a quotient of integers that it would truncate, since that may be what was meant. A quotient of an unknown
/// type is made to keep its fraction, unless it is computed per row.
pub fn preserve_fractions(dialect: Dialect, sql: String, columns: ColumnTypes) -> Result<String> {
    if !may_truncate_quotient(dialect, &sql) {
        return Ok(sql);
    }
    if sql.len() > MAX_SQL_BYTES {
        return Err(Error::invalid("the SQL of a `metric` that divides is longer than 64 KB").with_fix("use a view"));
    }
    let Some(mut root) = parser::parse_for_reading(dialect, &sql) else {
        return reject_unparsed_division(dialect, &sql).map(|()| sql);
    };
    let can_rewrite = parser::parse_expression(dialect, &sql).is_some();
    let mut finder =
        QuotientFinder { dialect, columns, query_depth: 0, row_depth: 0, can_rewrite, is_rewritten: false };
    root.visit(&mut finder).break_value().map_or(Ok(()), Err)?;
    match (finder.is_rewritten, can_rewrite) {
        (true, true) => Ok(root.to_string()),
        (true, false) => reject_unparsed_division(dialect, &sql).map(|()| sql),
        (false, _) => Ok(sql),
    }
}

/// Whether `dialect` rounds a quotient or an average of decimals to the scale of the operands.
fn rounds_decimals(dialect: Dialect) -> bool {
    dialect.get_features().integer_division && !dialect.get_features().unbounded_decimals
}

/// Without a syntax tree no type is known, so each quotient and rounded average must have the factor `1e0`.
fn reject_unparsed_division(dialect: Dialect, sql: &str) -> Result<()> {
    let tokens = tokenize_sql(dialect, sql)?.into_iter().filter(|token| !token.is_blank());
    let texts: Vec<String> = tokens.map(|token| token.text.to_ascii_lowercase()).collect();
    let texts: Vec<&str> = texts.iter().map(String::as_str).collect();
    let is_safe = |index| match texts.split_at(index) {
        ([.., "*", "1e0"], ["/", ..]) | (_, ["avg", "(", "1e0", "*", ..]) => true,
        ([.., "*", "1", ".", "0"], ["/", ..]) | (_, ["avg", "(", ..]) => !rounds_decimals(dialect),
        (_, rest) => !matches!(rest, ["/", ..]),
    };
    if (0..texts.len()).all(is_safe) {
        return Ok(());
    }
    Err(Error::invalid(format!("the SQL cannot be parsed to test whether {dialect:?} would drop digits of a fraction"))
        .with_fix("correct any syntax error; write each quotient as `a * 1e0 / b`, and on Trino `avg(1e0 * a)`"))
}

fn build_quotient_error(dialect: Dialect, node: &Expr, kind: NumberType) -> Error {
    let (cause, fix) = match (kind, rounds_decimals(dialect)) {
        (NumberType::Decimal, _) => {
            ("divides decimals", "write `a * 1e0 / b` or `avg(1e0 * a)`, or cast an operand to double")
        }
        (_, true) => ("divides integers", "write `a * 1e0 / b`, or `floor(a * 1e0 / b)` to drop the fraction"),
        (_, false) => ("divides integers", "write `a * 1.0 / b` to keep the fraction, or `div(a, b)` to drop it"),
    };
    let sql = node.to_string();
    Error::invalid(format!("`{}` {cause}, so {dialect:?} would drop digits of the fraction", truncate_text(&sql, 120)))
        .with_fix(fix)
}

/// Stops at a quotient of integers that is not computed per row, and widens those that may lose digits.
struct QuotientFinder<'a> {
    dialect: Dialect,
    columns: ColumnTypes<'a>,
    /// Inside a subquery, a name may be that of another table's column.
    query_depth: usize,
    /// The number of enclosing aggregates and subqueries. Within one, a quotient without an aggregate is per row.
    row_depth: usize,
    /// Whether the tree prints as the SQL that it was parsed from.
    can_rewrite: bool,
    is_rewritten: bool,
}

impl VisitorMut for QuotientFinder<'_> {
    type Break = Error;

    fn pre_visit_query(&mut self, _: &mut Query) -> ControlFlow<Error> {
        self.query_depth += 1;
        self.row_depth += 1;
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &mut Query) -> ControlFlow<Error> {
        self.query_depth -= 1;
        self.row_depth -= 1;
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, node: &mut Expr) -> ControlFlow<Error> {
        self.protect_fraction(node)?;
        if let Expr::Subquery(query) = node
            && self.row_depth == 0
            && let SetExpr::Select(select) = &mut *query.body
        {
            // The result of a scalar subquery is part of the metric, even if it divides two columns.
            self.query_depth += 1;
            VisitMut::visit(&mut select.projection, self)?;
            self.query_depth -= 1;
        }
        self.row_depth += usize::from(is_aggregate(node));
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, node: &mut Expr) -> ControlFlow<Error> {
        self.row_depth -= usize::from(is_aggregate(node));
        ControlFlow::Continue(())
    }
}

impl QuotientFinder<'_> {
    /// Widens or rejects `node`, if it is a quotient or an average that may lose digits.
    fn protect_fraction(&mut self, node: &mut Expr) -> ControlFlow<Error> {
        let columns: ColumnTypes = if self.query_depth == 0 { self.columns } else { &|_| None };
        let infer_type =
            |is_per_row| Inference { dialect: self.dialect, columns, is_per_row, depth: 0 }.infer_type(node);
        let (kind, widens_unknown) = match &*node {
            Expr::BinaryOp { left, op: BinaryOperator::Divide, right } => {
                if parse_integer(left).and_then(|dividend| dividend.checked_rem(parse_integer(right)?)) == Some(0) {
                    return ControlFlow::Continue(());
                }
                let kind = infer_type(false).or_else(|| infer_type(true).filter(|kind| *kind >= NumberType::Decimal));
                (kind, self.row_depth == 0 || contains_aggregate(node))
            }
            Expr::Function(call) if rounds_decimals(self.dialect) && get_name(call).as_deref() == Some("avg") => {
                (infer_type(true), true)
            }
            _ => return ControlFlow::Continue(()),
        };
        match kind {
            None if widens_unknown => self.is_rewritten |= widen_dividend(node, "1e0"),
            None | Some(NumberType::Fractional) => {}
            Some(NumberType::Decimal) if self.can_rewrite && widen_dividend(node, "1.00000000") => {
                self.is_rewritten = true
            }
            Some(kind) => return ControlFlow::Break(build_quotient_error(self.dialect, node, kind)),
        }
        ControlFlow::Continue(())
    }
}

/// Multiplies the dividend of a quotient, or the argument of an average, by the literal `factor`.
fn widen_dividend(node: &mut Expr, factor: &str) -> bool {
    let dividend = match node {
        Expr::BinaryOp { left, .. } => &mut **left,
        Expr::Function(Function { args: FunctionArguments::List(list), .. }) => match &mut list.args[..] {
            [FunctionArg::Unnamed(FunctionArgExpr::Expr(argument))] => argument,
            _ => return false,
        },
        _ => return false,
    };
    let right = Box::new(Expr::value(Value::Number(factor.into(), false)));
    // The result of a scalar subquery is visited twice.
    if !matches!(dividend, Expr::BinaryOp { op: BinaryOperator::Multiply, right: last, .. } if *last == right) {
        let left = Expr::Nested(std::mem::replace(dividend, Expr::value(Value::Null)).into()).into();
        *dividend = Expr::BinaryOp { left, op: BinaryOperator::Multiply, right };
    }
    true
}

fn parse_integer(node: &Expr) -> Option<i64> {
    let Expr::Value(literal) = node else { return None };
    if let Value::Number(digits, _) = &literal.value { digits.parse().ok() } else { None }
}

fn get_name(function: &Function) -> Option<String> {
    Some(function.name.0.last()?.as_ident()?.value.to_lowercase())
}

fn is_aggregate(node: &Expr) -> bool {
    let Expr::Function(call) = node else { return false };
    let is_listed = |name: String| name.starts_with("regr_") || AGGREGATES.split(' ').any(|listed| listed == name);
    call.filter.is_some() || !call.within_group.is_empty() || get_name(call).is_some_and(is_listed)
}

fn contains_aggregate(root: &Expr) -> bool {
    let visit = |node: &Expr| if is_aggregate(node) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
    visit_expressions(root, visit).is_break()
}

#[derive(Clone, Copy)]
struct Inference<'a> {
    dialect: Dialect,
    columns: ColumnTypes<'a>,
    /// Whether the node is in the argument of an aggregate.
    is_per_row: bool,
    depth: usize,
}

impl Inference<'_> {
    /// The type of `node`, or `None` unless it is known to be a [`NumberType`].
    fn infer_type(mut self, node: &Expr) -> Option<NumberType> {
        use BinaryOperator::{Divide, Minus, Modulo, Multiply, Plus};
        self.depth = Some(self.depth + 1).filter(|depth| *depth <= MAX_DEPTH)?;
        match node {
            Expr::Value(literal) => match &literal.value {
                Value::Null => Some(NumberType::NarrowInteger),
                Value::Number(digits, _) if digits.parse::<i32>().is_ok() => Some(NumberType::NarrowInteger),
                Value::Number(digits, _) if digits.parse::<i64>().is_ok() => Some(NumberType::WideInteger),
                // Trino rounds a quotient to the scale of such a literal, so `1.0 * 4 / 100` is 0.0.
                Value::Number(digits, _) if !digits.contains(['e', 'E']) => Some(self.get_decimal_type()),
                Value::Number(..) => Some(NumberType::Fractional),
                _ => None,
            },
            Expr::Identifier(name) if self.is_per_row => self.get_column_type(&name.value),
            Expr::CompoundIdentifier(path) if self.is_per_row => self.get_column_type(&path.last()?.value),
            Expr::Cast { data_type, .. } | Expr::TypedString(TypedString { data_type, .. })
                if matches!(data_type, DataType::Decimal(_) | DataType::Dec(_) | DataType::Numeric(_)) =>
            {
                Some(self.get_decimal_type())
            }
            Expr::Cast {
                data_type:
                    DataType::Real
                    | DataType::Float4
                    | DataType::Float8
                    | DataType::Float(_)
                    | DataType::Double(_)
                    | DataType::DoublePrecision,
                ..
            } => Some(NumberType::Fractional),
            Expr::Floor { expr, .. } | Expr::Ceil { expr, .. } if rounds_decimals(self.dialect) => {
                self.infer_type(expr)
            }
            Expr::Nested(inner) | Expr::UnaryOp { op: UnaryOperator::Plus | UnaryOperator::Minus, expr: inner } => {
                self.infer_type(inner)
            }
            Expr::BinaryOp { left, op: Plus | Minus | Multiply | Divide | Modulo, right } => {
                self.infer_widest([&**right, left])
            }
            Expr::Case { conditions, else_result, .. } => {
                self.infer_widest(conditions.iter().map(|branch| &branch.result).chain(else_result.as_deref()))
            }
            Expr::Cast { expr, data_type, .. } if self.is_per_row || contains_aggregate(expr) => match data_type {
                DataType::TinyInt(_) | DataType::SmallInt(_) | DataType::Int2(_) => Some(NumberType::NarrowInteger),
                DataType::Int(_) | DataType::Integer(_) | DataType::Int4(_) => Some(NumberType::NarrowInteger),
                DataType::BigInt(_) | DataType::Int8(_) => Some(NumberType::WideInteger),
                _ => None,
            },
            Expr::Subquery(query)
                if !self.is_per_row
                    && let SetExpr::Select(select) = &*query.body
                    && let [SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. }] =
                        &select.projection[..] =>
            {
                Self { columns: &|_| None, ..self }.infer_type(expr)
            }
            Expr::Function(function) => self.infer_call(function),
            _ => None,
        }
    }

    fn get_column_type(self, name: &str) -> Option<NumberType> {
        (self.columns)(name).map(|kind| if kind == NumberType::Decimal { self.get_decimal_type() } else { kind })
    }

    fn get_decimal_type(self) -> NumberType {
        if rounds_decimals(self.dialect) { NumberType::Decimal } else { NumberType::Fractional }
    }

    fn infer_widest<'e>(self, nodes: impl IntoIterator<Item = &'e Expr>) -> Option<NumberType> {
        let kinds: Vec<_> = nodes.into_iter().map(|node| self.infer_type(node)).collect();
        let widest = kinds.iter().flatten().copied().max().unwrap_or(NumberType::NarrowInteger);
        (widest == NumberType::Fractional || !kinds.contains(&None)).then_some(widest)
    }

    fn infer_call(self, function: &Function) -> Option<NumberType> {
        let FunctionArguments::List(list) = &function.args else { return None };
        let arguments = list.args.iter().filter_map(|argument| match argument {
            FunctionArg::Unnamed(FunctionArgExpr::Expr(argument)) => Some(argument),
            _ => None,
        });
        let per_row = Self { is_per_row: true, ..self };
        match get_name(function)?.as_str() {
            "count" | "count_if" | "approx_distinct" => Some(NumberType::WideInteger),
            "min" | "max" => per_row.infer_widest(arguments),
            "sum" => per_row.infer_widest(arguments).map(|kind| match kind {
                NumberType::WideInteger if !rounds_decimals(self.dialect) => NumberType::Fractional,
                kind => kind.max(NumberType::WideInteger),
            }),
            "avg" if rounds_decimals(self.dialect) => per_row
                .infer_widest(arguments)
                .map(|kind| if kind == NumberType::Decimal { kind } else { NumberType::Fractional }),
            "avg" => Some(NumberType::Fractional),
            "round" | "truncate" | "ceiling" | "try" if rounds_decimals(self.dialect) => self.infer_widest(arguments),
            "abs" | "coalesce" | "greatest" | "least" | "nullif" => self.infer_widest(arguments),
            "if" => self.infer_widest(arguments.skip(1)),
            "length" | "char_length" | "cardinality" if self.is_per_row => Some(NumberType::NarrowInteger),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Dialect::*;

    fn is_rejected(dialect: Dialect, sql: &str) -> bool {
        let columns = |name: &str| match name {
            "n" => Some(NumberType::NarrowInteger),
            "cost" => Some(NumberType::Decimal),
            "big" => Some(NumberType::WideInteger),
            _ => None,
        };
        preserve_fractions(dialect, sql.into(), &columns).is_err()
    }

    #[test]
    fn quotient_of_integers_is_rejected_only_where_it_is_truncated() {
        for sql in [
            "count(*) filter (where bad) / count(*)",
            "100 * (COUNT(*) - count(a)) / nullif(count(*), 0)",
            "round(count(a) / count(*) * 100.0, 2)",
            "sum(case when bad then 1 else 0 end) / count(*)",
            "sum(cast(bad as int)) / count(*)",
            "coalesce(sum(t.n), 0) / max(big)",
            "count(*) / (select count(*) from u)",
            "count(*) * (1 / 100)",
            "cast(sum(price) as bigint) / count(*)",
        ] {
            let rejected = [Postgres, Trino, Databricks, BigQuery, Polars].map(|dialect| is_rejected(dialect, sql));
            assert_eq!(rejected, [true, true, false, false, false], "{sql}");
        }
    }

    #[test]
    fn other_quotients_are_accepted() {
        for sql in [
            "count(a) * 1e0 / count(*)",
            "cast(count(a) as real) / count(*)",
            "sum(price) / count(*)",
            "avg(n) / 2",
            "max(n / 2)",
            "max(cast(price * 10 as int) / 2)",
            "count(*) filter (where n > 10 / 2)",
            "(select sum(n) / count(*) from u)",
        ] {
            assert!(!is_rejected(Postgres, sql) && !is_rejected(Trino, sql), "{sql}");
        }
    }

    #[test]
    fn quotient_of_an_unknown_type_keeps_its_fraction() {
        for (sql, widened) in [
            ("sum(sign(n)) / count(*)", "(sum(sign(n))) * 1e0 / count(*)"),
            ("round(f(max(n)) / 2, 1)", "round((f(max(n))) * 1e0 / 2, 1)"),
            ("(SELECT bad / total FROM u WHERE id / 2 = 1)", "(SELECT (bad) * 1e0 / total FROM u WHERE id / 2 = 1)"),
            (
                "(SELECT r FROM (SELECT sum(n) / 2 AS r FROM u))",
                "(SELECT r FROM (SELECT (sum(n)) * 1e0 / 2 AS r FROM u))",
            ),
        ] {
            for dialect in [Postgres, Trino] {
                assert_eq!(preserve_fractions(dialect, sql.into(), &|_| None).unwrap(), widened);
            }
        }
        assert_eq!(preserve_fractions(Trino, "avg(f(n))".into(), &|_| None).unwrap(), "avg((f(n)) * 1e0)");
    }

    #[test]
    fn quotient_that_is_per_row_or_fractional_is_not_rewritten() {
        for sql in [
            "bit_or(f(n) / 2)",
            "(select count(*) from (select id / 10 from u group by 1) buckets)",
            "f(max(n)) * 1e0 / count(*)",
            "max(weight) / f(max(n))",
        ] {
            let columns = |name: &str| (name == "weight").then_some(NumberType::Fractional);
            for dialect in [Postgres, Trino] {
                assert_eq!(preserve_fractions(dialect, sql.into(), &columns).unwrap(), sql);
            }
        }
    }

    #[test]
    fn quotient_of_an_unknown_type_is_rejected_if_it_cannot_be_rewritten() {
        assert!(is_rejected(Postgres, r"max(strpos(a, E'\x41')) / 2"));
        assert!(!is_rejected(Postgres, r"max(strpos(a, E'\x41')) * 1.0 / 2"));
    }

    #[test]
    fn only_postgres_widens_a_sum_of_bigints() {
        assert_eq!([Postgres, Trino].map(|dialect| is_rejected(dialect, "sum(big) / count(*)")), [false, true]);
    }

    #[test]
    fn quotient_of_decimals_gets_more_digits_only_on_trino() {
        for (sql, widened) in [
            ("100.0 * count(a) / count(*)", "(100.0 * count(a)) * 1.00000000 / count(*)"),
            ("AVG(DISTINCT cost + 1)", "AVG(DISTINCT (cost + 1) * 1.00000000)"),
            ("max(cost / 2) + max(x / 2)", "max((cost) * 1.00000000 / 2) + max(x / 2)"),
        ] {
            let rewrite = |dialect| {
                preserve_fractions(dialect, sql.into(), &|name| (name == "cost").then_some(NumberType::Decimal))
            };
            assert_eq!([Postgres, Trino].map(|dialect| rewrite(dialect).unwrap()), [sql, widened]);
        }
    }
}
