//! The catalog queries for declared constraints. They read no row of the table.

use lakegate_core::{Error, Result};
use lakegate_sql::{Dialect, Sql};

use crate::{ColumnSample, Constraint};

/// A query with one JSON [`Constraint`] a row for the quoted `table`, if the dialect has one.
pub fn render_constraint_query(dialect: Dialect, table: &str) -> Option<Sql> {
    let text = match dialect {
        Dialect::Postgres => format!(
            "WITH target AS (SELECT CAST({} AS regclass) AS oid),\n{}",
            dialect.quote_string(table),
            include_str!("postgres_constraints.sql")
        ),
        Dialect::Trino => {
            let mut parts = dialect.split_name(table)?;
            let mut pop_literal = || parts.pop().map(|part| dialect.quote_string(&part.to_lowercase()));
            let (name, schema) = (pop_literal()?, pop_literal().unwrap_or("current_schema".into()));
            let catalog = parts.pop().map(|name| dialect.quote_identifier(&name) + ".").unwrap_or_default();
            format!(
                "SELECT '{{\"kind\": \"not_null\", \"name\": \"\", \"columns\": ' \
                 || json_format(CAST(ARRAY[column_name] AS json)) || '}}' AS definition \
                 FROM {catalog}information_schema.columns \
                 WHERE table_schema = {schema} AND table_name = {name} AND is_nullable = 'NO'"
            )
        }
        Dialect::BigQuery | Dialect::Databricks | Dialect::Polars => return None,
    };
    Some(Sql { text, ..Sql::default() })
}

/// Reads the `result` of [`render_constraint_query`], which is given column by column.
pub fn parse_constraints(result: &[ColumnSample]) -> Result<Vec<Constraint>> {
    let parse = |text: &String| {
        serde_json::from_str(text).map_err(|error| Error::internal(format!("cannot read a constraint: {error}")))
    };
    result.iter().flatten().flatten().map(parse).collect()
}
