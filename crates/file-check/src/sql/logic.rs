//! AND, OR and CASE. A fault in an operand that does not decide the result is dropped.

use lakegate_core::Result;
use polars::prelude::*;

use super::{coerce::unify_choices, fault::merge_faults, term::Term, types::Type};

/// Higher than every fault's code.
const DECIDED: u8 = u8::MAX;

/// Joins `operands` with `join` as a balanced tree, which keeps the recursion in polars shallow.
fn join_balanced(mut operands: Vec<Expr>, join: fn(Expr, Expr) -> Expr) -> Option<Expr> {
    if operands.len() <= 1 {
        return operands.pop();
    }
    let right = operands.split_off(operands.len() / 2);
    Some(join(join_balanced(operands, join)?, join_balanced(right, join)?))
}

/// The disjunction of boolean `operands`.
pub fn build_any(operands: &[Term]) -> Term {
    let expr = join_balanced(operands.iter().map(|operand| operand.expr.clone()).collect(), |a, b| a.or(b));
    let mut term = Term::new(expr.unwrap_or(lit(false)), Type::Boolean, &operands.iter().collect::<Vec<_>>());
    if term.fault.is_some() {
        let to_code = |operand: &Term| {
            let decided = when(operand.expr.clone()).then(lit(Scalar::from(DECIDED))).otherwise(lit(NULL));
            merge_faults([operand.fault.clone(), Some(decided)])
        };
        let codes: Vec<Expr> = operands.iter().filter_map(to_code).collect();
        let drop_decided =
            |codes: Column| Ok(codes.u8()?.apply(|code| code.filter(|code| *code != DECIDED)).into_column());
        term.fault = polars::lazy::dsl::max_horizontal(codes)
            .ok()
            .map(|code| code.map(drop_decided, |_, field| Ok(field.clone())));
    }
    term
}

/// The conjunction of boolean `operands`.
pub fn build_all(operands: &[Term]) -> Term {
    let expr = join_balanced(operands.iter().map(|operand| operand.expr.clone()).collect(), |a, b| a.and(b));
    Term { expr: expr.unwrap_or(lit(true)), ..build_any(&operands.iter().map(Term::negate).collect::<Vec<_>>()) }
}

/// The result of the first branch whose condition is true, or else `default`.
pub fn build_case(branches: &[(Term, Term)], default: &Term) -> Result<Term> {
    let results: Vec<&Term> = branches.iter().map(|(_, result)| result).chain([default]).collect();
    let mut results = unify_choices(&results)?;
    let mut term = results.pop().unwrap_or_else(Term::build_null);
    for ((condition, _), result) in branches.iter().zip(&results).rev() {
        let choose = |chosen, other| when(condition.expr.clone()).then(chosen).otherwise(other);
        let or_null = |fault: &Option<Expr>| fault.clone().unwrap_or(lit(NULL).cast(DataType::UInt8));
        let fault = (result.fault.is_some() || term.fault.is_some())
            .then(|| choose(or_null(&result.fault), or_null(&term.fault)));
        let kind = if result.kind == term.kind {
            term.kind.clone()
        } else {
            super::coerce::find_common_type(&[result, &term])?
        };
        term = Term {
            fault: merge_faults([condition.fault.clone(), fault]),
            ..Term::new(choose(result.expr.clone(), term.expr.clone()), kind, &[condition, result, &term])
        };
    }
    Ok(term)
}

impl Term {
    /// NOT of a boolean.
    pub fn negate(&self) -> Self {
        self.map_expr(Type::Boolean, Expr::not)
    }

    /// NOT of a boolean, if `is_negated`.
    pub fn negate_if(self, is_negated: bool) -> Self {
        if is_negated { self.negate() } else { self }
    }

    /// IS NOT NULL.
    pub fn test_not_null(&self) -> Self {
        self.map_expr(Type::Boolean, Expr::is_not_null)
    }
}
