//! The syntax and the function names of SQL on files, which `validate` can test without the files' columns.

use std::ops::ControlFlow;

use lakegate_core::{Error, ErrorKind, Result, truncate_text};
use sqlparser::{
    ast::{Expr, visit_expressions},
    dialect::PostgreSqlDialect,
    parser::Parser,
    tokenizer::Token,
};

const MAX_SQL_BYTES: usize = 64 << 10;
/// The limit of nesting. A chain of AND or OR is one level.
pub const MAX_DEPTH: usize = 64;

const EXACT_AGGREGATES: &str = "avg bool_and bool_or count every max min sum total";
/// These are estimates, which polars computes on doubles.
const STATISTICS: &str = "corr covar covar_pop covar_samp median quantile_cont quantile_disc stddev stddev_samp stdev \
    stdev_samp var var_samp variance";
/// Each of these has its own implementation.
const COMPILED_FUNCTIONS: &str = "abs btrim cardinality ceil ceiling coalesce concat concat_ws current_date \
    current_timestamp date_part date_trunc div floor greatest if ifnull lag lead least left ltrim mod now nullif \
    regexp_like regexp_replace replace right round row_number rtrim sign split_part string_to_array strpos substr \
    substring trunc truncate";
/// polars computes these on doubles, as Postgres does.
pub const FLOAT_FUNCTIONS: &str = "acos acosd asin asind atan atan2 atan2d atand cbrt cos cosd cot cotd degrees exp ln log10 \
    log1p log2 pi pow power radians sin sind sqrt tan tand";
/// polars defines these as Postgres does, and their first argument is text.
pub const TEXT_FUNCTIONS: &str = "bit_length char_length character_length ends_with length lower lpad normalize octet_length \
    reverse rpad starts_with strptime time timestamp datetime date upper";
/// Postgres lacks these, or has them with the same meaning.
pub const OTHER_FUNCTIONS: &str = "array_contains array_get array_length array_mean array_reverse array_sum array_to_string \
    array_unique bit_and bit_not bit_or bit_xor bitand bitnot bitor bitxor strftime xor";

/// Whether the space-separated `names` include `name`.
pub fn is_listed(names: &str, name: &str) -> bool {
    names.split(' ').any(|listed| listed == name)
}

/// Whether `name`, in lower case, is an aggregate function.
pub fn is_aggregate(name: &str) -> bool {
    is_listed(EXACT_AGGREGATES, name) || is_listed(STATISTICS, name)
}

/// The syntax tree of the expression `sql`. Fails on a syntax error, and on a function that files do not have.
pub fn parse_file_sql(sql: &str) -> Result<Expr> {
    if sql.len() > MAX_SQL_BYTES {
        return Err(build_limit_error("is longer than 64 KB"));
    }
    let parse = || {
        let mut parser = Parser::new(&PostgreSqlDialect {}).with_recursion_limit(2 * MAX_DEPTH).try_with_sql(sql)?;
        let expression = parser.parse_expr()?;
        parser.expect_token(&Token::EOF).map(|_| expression)
    };
    let expression = parse().map_err(|error| match error {
        sqlparser::parser::ParserError::RecursionLimitExceeded => build_depth_error(),
        error => ErrorKind::QueryFailed
            .with_message(error)
            .with_fix("write it as for Postgres; names with spaces need double quotes"),
    })?;
    let find_unknown_function = |node: &Expr| {
        let Expr::Function(function) = node else { return ControlFlow::Continue(()) };
        let name = function.name.to_string().to_lowercase();
        let lists = [COMPILED_FUNCTIONS, FLOAT_FUNCTIONS, TEXT_FUNCTIONS, OTHER_FUNCTIONS];
        let is_known = is_aggregate(&name) || lists.iter().any(|names| is_listed(names, &name));
        if is_known { ControlFlow::Continue(()) } else { ControlFlow::Break(name) }
    };
    match visit_expressions(&expression, find_unknown_function).break_value() {
        Some(name) => Err(Error::invalid(format!("files have no function {}", truncate_text(&name, 80)))
            .with_fix("use a function that the page on rules lists, or check the table itself")),
        None => Ok(expression),
    }
}

/// The error for SQL that is nested deeper than [`MAX_DEPTH`].
pub fn build_depth_error() -> Error {
    build_limit_error("is nested over 64 levels deep")
}

/// The error for SQL that exceeds a limit, which `excess` describes.
pub fn build_limit_error(excess: &str) -> Error {
    Error::invalid(format!("the SQL {excess}")).with_fix("split it into several rules")
}
