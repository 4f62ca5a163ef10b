//! Compiles users' SQL to polars expressions that give the results of Postgres.
//!
//! polars' own SQL wraps integers, rounds decimal products, compares dates with numbers and evaluates both branches of
//! a CASE. So each node of the syntax tree is typed here, and whatever is not known to be right is rejected.

pub mod aggregates;
mod arithmetic;
mod call;
mod cast;
pub mod coerce;
pub mod compare;
mod delegate;
pub mod fault;
mod functions;
mod json;
pub mod letter_case;
pub mod logic;
mod operators;
mod regex_replace;
mod temporal;
pub mod term;
pub mod text;
pub mod types;

use jiff::Timestamp;
use lakegate_core::{Error, Result, truncate_text};
use lakegate_sql::file_sql::{MAX_DEPTH, build_depth_error, build_limit_error, parse_file_sql};
use polars::prelude::{AnyValue, DataType, Operator, lit};
use sqlparser::ast::{
    self, AccessExpr, BinaryOperator, CastKind, Expr, InTarget, Subscript, TrimWhereField, UnaryOperator, Value,
};

use self::{
    arithmetic::{Arithmetic, build_arithmetic},
    compare::{build_comparison, build_membership},
    logic::{build_all, build_any, build_case},
    term::Term,
    types::Type,
};
use crate::table::Table;

/// Some operators repeat an operand, so nesting them multiplies the nodes of the polars expression.
const MAX_NODES: usize = 50_000;

/// Compiles expressions on one table.
#[derive(Clone, Copy)]
pub struct Compiler<'a> {
    pub table: &'a Table,
    /// The value of `now()`.
    pub now: Timestamp,
    /// The rows that aggregates see. Default: all.
    pub mask: Option<&'a Term>,
    pub depth: usize,
}

impl Compiler<'_> {
    /// Parses and compiles the expression `sql`.
    pub fn compile_sql(self, sql: &str) -> Result<Term> {
        self.compile_expression(&parse_file_sql(sql)?)
    }

    fn compile_expression(self, expression: &Expr) -> Result<Term> {
        if self.depth > MAX_DEPTH {
            return Err(build_depth_error());
        }
        require_bounded_size(Self { depth: self.depth + 1, ..self }.compile_node(expression)?)
    }

    fn compile_all<'e>(self, expressions: impl IntoIterator<Item = &'e Expr>) -> Result<Vec<Term>> {
        expressions.into_iter().map(|expression| self.compile_expression(expression)).collect()
    }

    fn compile_node(self, node: &Expr) -> Result<Term> {
        let compile = |expression: &Expr| self.compile_expression(expression);
        let compare = |left, operator, right| build_comparison(&compile(left)?, operator, &compile(right)?);
        let call = |name, arguments: Vec<&Expr>| functions::build_call(name, &self.compile_all(arguments)?, self.now);
        let test_boolean = |operand: &Expr, value: bool| {
            Ok(compile(operand)?.require_boolean()?.map_expr(Type::Boolean, |expr| expr.eq_missing(lit(value))))
        };
        match node {
            Expr::Nested(inner) => compile(inner),
            Expr::Identifier(name) => self.table.select_column(&name.value),
            Expr::CompoundIdentifier(path) => {
                path[1..].iter().try_fold(self.table.select_column(&path[0].value)?, |parent, name| {
                    json::access_field(&parent, &name.value)
                })
            }
            Expr::CompoundFieldAccess { root, access_chain }
                if let [AccessExpr::Subscript(Subscript::Index { index })] = &access_chain[..] =>
            {
                let index = compile(index)?;
                // polars would count a negative index from the end.
                let is_positive = build_comparison(&index, Operator::Gt, &Term::from_integer(0))?;
                Ok(functions::build_call("array_get", &[compile(root)?, index], self.now)?.apply_mask(&is_positive))
            }
            Expr::Value(literal) => match &literal.value {
                Value::Null => Ok(Term::build_null()),
                Value::Boolean(value) => Ok(Term::from_value(AnyValue::Boolean(*value), Type::Boolean)),
                Value::Number(digits, _) => coerce::parse_number(digits),
                Value::SingleQuotedString(text) => {
                    Ok(Term { locale: self.table.get_locale(), ..Term::from_text(text) })
                }
                _ => Err(build_syntax_error(node)),
            },
            Expr::TypedString(literal) => {
                cast::build_cast(&compile(&Expr::Value(literal.value.clone()))?, &literal.data_type, false)
            }
            Expr::Interval(ast::Interval { value, leading_field, last_field: None, .. })
                if let Some(amount) = compile(value)?.as_literal() =>
            {
                let unit = leading_field.as_ref().map(ToString::to_string).unwrap_or_default();
                Term::from_text(&format!("{amount} {unit}")).coerce_to(&Type::Interval { months: None })
            }
            Expr::Cast { kind, expr, data_type, format: None } => {
                cast::build_cast(&compile(expr)?, data_type, matches!(kind, CastKind::TryCast | CastKind::SafeCast))
            }
            Expr::Collate { expr, collation } if collation.to_string() == "\"C\"" => {
                Ok(Term { is_binary_collation: true, ..compile(expr)? })
            }

            Expr::IsNull(operand) | Expr::IsUnknown(operand) => Ok(compile(operand)?.test_not_null().negate()),
            Expr::IsNotNull(operand) | Expr::IsNotUnknown(operand) => Ok(compile(operand)?.test_not_null()),
            Expr::IsTrue(operand) => test_boolean(operand, true),
            Expr::IsFalse(operand) => test_boolean(operand, false),
            Expr::IsNotTrue(operand) => test_boolean(operand, true).map(|term: Term| term.negate()),
            Expr::IsNotFalse(operand) => test_boolean(operand, false).map(|term: Term| term.negate()),
            Expr::IsDistinctFrom(left, right) => compare(left, Operator::NotEqValidity, right),
            Expr::IsNotDistinctFrom(left, right) => compare(left, Operator::EqValidity, right),
            Expr::Between { expr, negated, low, high } => {
                let subject = compile(expr)?;
                let from = build_comparison(&subject, Operator::GtEq, &compile(low)?)?;
                Ok(build_all(&[from, build_comparison(&subject, Operator::LtEq, &compile(high)?)?]).negate_if(*negated))
            }
            Expr::In { expr, target: InTarget::List(items), negated, .. } => {
                Ok(build_membership(&compile(expr)?, &self.compile_all(items)?)?.negate_if(*negated))
            }
            Expr::AnyOp { left, compare_op: BinaryOperator::Eq, right, .. } => match &**right {
                Expr::Array(array) => build_membership(&compile(left)?, &self.compile_all(&array.elem)?),
                _ => self.compile_array_membership(left, right),
            },
            Expr::Like { negated, any: false, expr, pattern, escape_char }
            | Expr::ILike { negated, any: false, expr, pattern, escape_char } => {
                let escape = escape_char.as_ref().map_or(Ok("\\".into()), |escape| self.compile_literal(escape))?;
                let is_ilike = matches!(node, Expr::ILike { .. });
                let (subject, pattern, escape) =
                    (compile(expr)?, self.compile_literal(pattern)?, escape.chars().next());
                let is_match = match is_ilike && subject.is_postgres {
                    true => letter_case::build_ilike(&subject, &pattern, escape),
                    false => text::build_regex_match(&subject, &text::convert_like_pattern(&pattern, escape, is_ilike)),
                };
                Ok(is_match?.negate_if(*negated))
            }
            Expr::RLike { negated, expr, pattern, .. } => {
                Ok(call("regexp_like", vec![expr, pattern])?.negate_if(*negated))
            }

            Expr::UnaryOp { op: UnaryOperator::Not, expr } => Ok(compile(expr)?.require_boolean()?.negate()),
            Expr::UnaryOp { op: UnaryOperator::Plus, expr } => compile(expr)?.require_number("a sign"),
            // Postgres reads `-a ^ 2` as `(-a) ^ 2`, and the parser does not.
            Expr::UnaryOp { op: UnaryOperator::Minus, expr } if matches!(**expr, Expr::BinaryOp { .. }) => {
                Err(build_syntax_error(node).with_fix("add brackets, as in -(a ^ 2)"))
            }
            Expr::UnaryOp { op: UnaryOperator::Minus, expr } => match compile(expr)? {
                Term { number: Some(number), .. } => {
                    coerce::parse_number(&lakegate_quality::Numeric::from_units(0, 0).subtract(&number).to_string())
                }
                operand if operand.kind.is_float() => Ok(operand.map_expr(operand.kind.clone(), |expr| -expr)),
                operand => build_arithmetic(&operand, Arithmetic::Multiply, &Term::from_integer(-1)),
            },
            Expr::BinaryOp { .. } => self.compile_chain(node),
            Expr::Case { operand, conditions, else_result, .. } => {
                let subject = operand.as_deref().map(compile).transpose()?;
                let compile_branch = |branch: &ast::CaseWhen| {
                    let test = compile(&branch.condition)?;
                    let condition = match &subject {
                        Some(subject) => build_comparison(subject, Operator::Eq, &test)?,
                        None => test.require_boolean()?,
                    };
                    Ok((condition, compile(&branch.result)?))
                };
                let default = else_result.as_deref().map_or_else(|| Ok(Term::build_null()), compile)?;
                build_case(&conditions.iter().map(compile_branch).collect::<Result<Vec<_>>>()?, &default)
            }

            Expr::Function(function) => self.compile_call(function),
            Expr::Extract { field, expr, .. } => {
                temporal::build_extraction(field.to_string().trim_matches('\''), &compile(expr)?)
            }
            Expr::Ceil { expr, field: ast::CeilFloorKind::DateTimeField(ast::DateTimeField::NoDateTime) } => {
                call("ceil", vec![expr])
            }
            Expr::Floor { expr, field: ast::CeilFloorKind::DateTimeField(ast::DateTimeField::NoDateTime) } => {
                call("floor", vec![expr])
            }
            Expr::Position { expr, r#in } => call("strpos", vec![r#in, expr]),
            Expr::Substring { expr, substring_from: Some(from), substring_for, .. } => {
                call("substr", [&**expr, from].into_iter().chain(substring_for.as_deref()).collect())
            }
            Expr::Trim { expr, trim_where, trim_what, trim_characters } => {
                let name = match trim_where {
                    Some(TrimWhereField::Leading) => "ltrim",
                    Some(TrimWhereField::Trailing) => "rtrim",
                    Some(TrimWhereField::Both) | None => "btrim",
                };
                call(
                    name,
                    [&**expr].into_iter().chain(trim_what.as_deref()).chain(trim_characters.iter().flatten()).collect(),
                )
            }
            _ => Err(build_syntax_error(node)),
        }
    }

    fn compile_literal(self, expression: &Expr) -> Result<String> {
        let term = self.compile_expression(expression)?;
        term.as_literal().map(String::from).ok_or_else(|| build_syntax_error(expression))
    }

    /// `value = ANY(array)`, which is NULL if only a NULL element could match.
    fn compile_array_membership(self, value: &Expr, array: &Expr) -> Result<Term> {
        let (value, array) = (self.compile_expression(value)?, self.compile_expression(array)?);
        let Type::Native(DataType::List(_)) = array.kind else { return Err(array.build_type_error("ANY")) };
        let has_null = array.map_expr(Type::Boolean, |expr| {
            expr.list().eval(polars::prelude::element().is_null()).list().contains(lit(true), false)
        });
        let is_unknown = build_all(&[has_null, Term::build_null().require_boolean()?]);
        Ok(build_any(&[
            delegate::build_call("array_contains", &[array, value.clone()])?.apply_mask(&value.test_not_null()),
            is_unknown,
        ]))
    }
}

fn require_bounded_size(term: Term) -> Result<Term> {
    let is_too_large = [&term.expr].into_iter().chain(&term.fault).flatten().nth(MAX_NODES).is_some();
    if is_too_large { Err(build_limit_error("expands to over 50,000 operations")) } else { Ok(term) }
}

fn build_syntax_error(node: &impl std::fmt::Display) -> Error {
    Error::invalid(format!("`{}` cannot be evaluated on files", truncate_text(&node.to_string(), 80)))
        .with_fix("use SQL that the page on rules lists, or check the table itself")
}
