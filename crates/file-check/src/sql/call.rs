//! Compiles a function call as a scalar function, an aggregate or a window function.

use lakegate_core::Result;
use lakegate_sql::file_sql::{is_aggregate, is_listed};
use polars::prelude::{len, lit};
use sqlparser::ast::{
    DuplicateTreatment, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArguments, WindowSpec, WindowType,
};

use super::{
    Compiler, aggregates, build_syntax_error,
    delegate::Operands,
    fault::Fault,
    functions,
    logic::{build_all, build_any},
    term::{Level, Term},
    types::Type,
};
use crate::engine::convert_planning_error;

impl Compiler<'_> {
    pub(super) fn compile_call(self, function: &Function) -> Result<Term> {
        let name = function.name.to_string().to_lowercase();
        let (list, is_distinct) = match &function.args {
            _ if !function.within_group.is_empty() || function.null_treatment.is_some() => {
                Err(build_syntax_error(function))
            }
            FunctionArguments::None => Ok((&[][..], false)),
            FunctionArguments::List(list) if list.clauses.is_empty() => {
                Ok((&list.args[..], list.duplicate_treatment == Some(DuplicateTreatment::Distinct)))
            }
            FunctionArguments::List(_) | FunctionArguments::Subquery(_) => Err(build_syntax_error(function)),
        }?;
        let compile_argument = |argument: &FunctionArg| match argument {
            FunctionArg::Unnamed(FunctionArgExpr::Expr(expression)) => self.compile_expression(expression),
            FunctionArg::Unnamed(FunctionArgExpr::Wildcard) if name == "count" => Ok(self.table.select_all_rows()),
            _ => Err(build_syntax_error(function)),
        };
        let mut arguments = list.iter().map(compile_argument).collect::<Result<Vec<_>>>()?;
        match (&function.over, &function.filter) {
            (None, filter) if is_aggregate(&name) && !arguments.is_empty() => {
                let filter = filter.as_deref().map(|filter| self.compile_expression(filter)?.require_boolean());
                let masks: Vec<Term> = self.mask.cloned().into_iter().chain(filter.transpose()?).collect();
                if let [FunctionArg::Unnamed(FunctionArgExpr::Wildcard)] = list {
                    return Ok(if masks.is_empty() {
                        aggregates::count_all_rows()
                    } else {
                        aggregates::count_rows(&self.table.broadcast_condition(&build_all(&masks)))
                    });
                }
                if arguments[0].level != Level::Row || !masks.is_empty() {
                    // polars would aggregate a constant as one row.
                    let mask = self.table.broadcast_condition(&build_all(&masks));
                    arguments[0] = arguments[0].apply_mask(&mask);
                }
                aggregates::build_aggregate(&name, &arguments, is_distinct)
            }
            (None, None) if !is_distinct => functions::build_call(&name, &arguments, self.now),
            (Some(WindowType::WindowSpec(window)), None) if !is_distinct && window.window_name.is_none() => {
                let is_cumulative = is_listed("count max min sum", &name);
                let is_positional = is_listed("lag lead row_number", &name);
                // polars ignores ORDER BY in any other aggregate.
                if is_cumulative || is_positional || (is_aggregate(&name) && window.order_by.is_empty()) {
                    self.compile_window(&name, arguments, window.clone(), is_cumulative)
                } else {
                    Err(build_syntax_error(function))
                }
            }
            _ => Err(build_syntax_error(function)),
        }
    }

    fn compile_window(
        self,
        name: &str,
        arguments: Vec<Term>,
        mut window: WindowSpec,
        is_cumulative: bool,
    ) -> Result<Term> {
        let (mut operands, mut keys, partition_count) = (Operands::default(), Vec::new(), window.partition_by.len());
        let sort_keys = window.order_by.iter_mut().map(|key| &mut key.expr);
        for key in window.partition_by.iter_mut().chain(sort_keys) {
            let term = self.compile_expression(key)?;
            let term =
                if keys.len() < partition_count && term.kind == Type::Label { term.cast_to_text()? } else { term };
            *key = Expr::Identifier(operands.add_operand(term.clone())?.as_str().into());
            keys.push(term);
        }
        let list = arguments.into_iter().map(|argument| operands.add_operand(argument));
        let sql = format!("{name}({}) OVER ({window})", list.collect::<Result<Vec<_>>>()?.join(", "));
        // polars sorts NULLs first, and ends the default frame at the current row, not at its last tie.
        let mut hazards: Vec<Term> = keys[partition_count..].iter().map(|key| key.test_not_null().negate()).collect();
        if is_cumulative && window.window_frame.is_none() && !hazards.is_empty() {
            let peers = len().over(keys.iter().map(|key| key.expr.clone()).collect::<Vec<_>>());
            hazards.push(Term::new(peers.map_err(convert_planning_error)?.gt(lit(1)), Type::Boolean, &[]));
        }
        Ok(operands.translate_call(&sql, Level::Row)?.with_fault(Fault::WindowOrder, build_any(&hazards).expr))
    }
}
