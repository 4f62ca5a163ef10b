//! Parses SQL with sqlparser. The `poll` function must not call this module, which links the whole parser.

use sqlparser::{ast::Expr, dialect, parser::Parser, tokenizer::Token};

use crate::{
    Dialect,
    lexer::{self, TokenKind},
};

/// The syntax tree of `sql`, if it parses. It may print as different SQL.
pub fn parse_for_reading(dialect: Dialect, sql: &str) -> Option<Expr> {
    let grammar: &dyn dialect::Dialect = match dialect {
        Dialect::Postgres => &dialect::PostgreSqlDialect {},
        Dialect::Databricks => &dialect::DatabricksDialect {},
        Dialect::BigQuery => &dialect::BigQueryDialect {},
        Dialect::Trino | Dialect::Polars => &dialect::GenericDialect {},
    };
    let mut parser = Parser::new(grammar).try_with_sql(sql).ok()?;
    parser.parse_expr().ok().filter(|_| parser.consume_token(&Token::EOF))
}

/// The syntax tree of `sql`, or `None` unless it parses and prints as the same tokens, so that a rewrite is safe.
pub fn parse_expression(dialect: Dialect, sql: &str) -> Option<Expr> {
    let normalize_sql = |sql: &str| {
        let tokens = lexer::tokenize_sql(dialect, sql).ok()?.into_iter().filter(|token| !token.is_blank());
        let parts =
            tokens.map(
                |token| if token.kind == TokenKind::Word { token.text.to_ascii_lowercase() } else { token.text.into() },
            );
        // sqlparser prints `!=` as `<>`.
        Some(parts.collect::<Vec<_>>().join("\0").replace("!\0=", "<\0>"))
    };
    let expression = parse_for_reading(dialect, sql)?;
    (normalize_sql(sql)? == normalize_sql(&expression.to_string())?).then_some(expression)
}
