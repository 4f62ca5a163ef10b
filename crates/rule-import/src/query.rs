//! Reads a query of the form `SELECT … FROM table [WHERE …]`, which a rule can express.

use lakegate_core::{Error, Result};
use lakegate_sql::{
    Dialect,
    file_sql::is_aggregate,
    lexer::{Token, TokenKind, tokenize_sql},
};

use crate::{model::Measure, predicate::Predicate};

const OTHER_CLAUSES: [&str; 15] = [
    "distinct",
    "except",
    "fetch",
    "group",
    "having",
    "intersect",
    "join",
    "limit",
    "minus",
    "offset",
    "order",
    "qualify",
    "top",
    "union",
    "window",
];

/// Whether two table names are equal in all the parts that both have, ignoring case and quotes.
pub fn is_same_table(first: &str, second: &str) -> bool {
    let [first, second] = [first, second].map(|name| name.replace(['"', '`'], "").to_lowercase());
    first.rsplit('.').zip(second.rsplit('.')).all(|(first, second)| first == second)
}

/// The measure of a query on `table` that returns the bad rows.
pub fn translate_row_query(sql: &str, table: &str, dialect: Dialect) -> Result<Measure> {
    let (selected, condition) = split_query(sql, table, dialect)?;
    match condition {
        Some(condition) if selected.iter().all(|token| token.text != "(") => Ok(Measure::Rows(condition)),
        _ => Err(build_query_error()),
    }
}

/// The measure and the filter of a query on `table` that returns one number.
pub fn translate_metric_query(sql: &str, table: &str, dialect: Dialect) -> Result<(Measure, Option<Predicate>)> {
    let (mut selected, condition) = split_query(sql, table, dialect)?;
    let top_level = list_top_level(&selected);
    if top_level.iter().any(|index| selected[*index].text == ",") {
        return Err(build_query_error());
    }
    if let [.., keyword, _alias] = top_level[..]
        && selected[keyword].is_any_keyword(&["as"])
    {
        selected.truncate(keyword);
    }
    let expression = join_tokens(&selected);
    if ["count(*)", "count(1)"].contains(&expression.to_lowercase().replace(' ', "").as_str()) {
        return Ok((condition.map_or(Measure::RowCount, Measure::Rows), None));
    }
    let has_aggregate = selected.iter().any(|token| is_aggregate(&token.text.to_lowercase()));
    if !has_aggregate || lakegate_sql::parser::parse_for_reading(dialect, &expression).is_none() {
        return Err(build_query_error());
    }
    Ok((Measure::Aggregate(expression), condition))
}

/// The tokens of the select list, and the condition.
fn split_query<'a>(sql: &'a str, table: &str, dialect: Dialect) -> Result<(Vec<Token<'a>>, Option<Predicate>)> {
    let tokens = tokenize_sql(dialect, sql.trim().trim_end_matches(';'))?;
    let top_level = list_top_level(&tokens);
    let find_keyword = |keyword| top_level.iter().copied().find(|index| tokens[*index].is_any_keyword(&[keyword]));
    // These keywords also occur in `IS DISTINCT FROM` and `WITHIN GROUP`.
    let has_other_clause = top_level.array_windows().any(|[previous, index]| {
        tokens[*index].is_any_keyword(&OTHER_CLAUSES) && !tokens[*previous].is_any_keyword(&["is", "not", "within"])
    });
    let (Some(select), Some(from)) = (find_keyword("select"), find_keyword("from")) else {
        return Err(build_query_error());
    };
    let filter = find_keyword("where");
    let table_end = filter.unwrap_or(tokens.len());
    if has_other_clause || top_level[0] != select || table_end < from {
        return Err(build_query_error());
    }
    let source = join_tokens(&tokens[from + 1..table_end]);
    if dialect.split_name(&source).is_none() || !is_same_table(&source, table) {
        return Err(build_query_error());
    }
    let condition = filter.map(|index| Predicate::Sql(join_tokens(&tokens[index + 1..])));
    Ok((tokens[select + 1..from].to_vec(), condition))
}

/// The indices of the tokens that are neither blank nor inside parentheses.
fn list_top_level(tokens: &[Token]) -> Vec<usize> {
    let mut depth = 0;
    let is_top_level = |index: &usize| {
        let token = tokens[*index];
        depth += i32::from(token.text == "(") - i32::from(token.text == ")");
        depth == 0 && !token.is_blank()
    };
    (0..tokens.len()).filter(is_top_level).collect()
}

fn join_tokens(tokens: &[Token]) -> String {
    let text: String =
        tokens.iter().map(|token| if token.kind == TokenKind::Comment { " " } else { token.text }).collect();
    text.trim().into()
}

fn build_query_error() -> Error {
    Error::invalid("its query is not a plain `SELECT … FROM table WHERE …` on this table, without an alias")
        .with_fix("in a pipeline, run it as a `query` step and check that step's result with `of`")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plain_query_on_the_table_is_translated() {
        let translate = |sql| translate_row_query(sql, "orders", Dialect::Postgres);
        let Ok(Measure::Rows(Predicate::Sql(condition))) =
            translate("select a, b -- from\nFROM s.\"Orders\" where a is distinct from (select 1 limit 1);")
        else {
            panic!("expected a condition")
        };
        assert_eq!(condition, "a is distinct from (select 1 limit 1)");
        for sql in [
            "select * from other where a",
            "select * from orders o where o.a",
            "select * from orders, other where a",
            "select distinct a from orders where a",
            "select count(*) from orders where a",
            "select a from orders where a group by a having count(*) > 1",
            "select * from orders where a union select * from orders",
            "with x as (select 1) select * from orders where a",
            "where from select",
            "",
        ] {
            assert!(translate(sql).is_err(), "{sql}");
        }
    }

    #[test]
    fn metric_query_has_one_aggregate() {
        let translate = |sql| translate_metric_query(sql, "t", Dialect::Postgres);
        assert!(matches!(translate("select COUNT(*) as n from t where a"), Ok((Measure::Rows(_), None))));
        assert!(matches!(translate("select avg(a) from t where b"), Ok((Measure::Aggregate(_), Some(_)))));
        for sql in ["select a from t", "select min(a), max(a) from t", "select max(a) m from t"] {
            assert!(translate(sql).is_err(), "{sql}");
        }
    }
}
