//! The SQL that samples a table and counts its values. Each query reads the table once.

use lakegate_core::{Error, Result};
use lakegate_quality::{CheckPlan, Column};
use lakegate_sql::{Dialect, Sql};

use crate::{ColumnSample, MAX_CATEGORIES, MAX_VALUE_CHARS, ValueCounts};

/// The truncated text of each of `columns`, which compares by its bytes.
fn render_cells(plan: &CheckPlan, columns: &[&Column]) -> Vec<String> {
    columns.iter().map(|column| format!("substr({}, 1, {MAX_VALUE_CHARS})", plan.render_column_text(column))).collect()
}

/// A query for the text of `columns` in `row_limit` rows of the scope of `plan`.
pub fn render_sample_query(plan: &CheckPlan, columns: &[&Column], row_limit: usize) -> Sql {
    let cells = render_cells(plan, columns).into_iter().enumerate().map(|(index, cell)| format!("{cell} AS c{index}"));
    let rows = plan.render_projection(&cells.collect::<Vec<_>>().join(", "));
    Sql { text: format!("{} LIMIT {row_limit}", rows.text), ..rows }
}

/// A query for the column index, value and row count of each value of those `columns` that have few.
pub fn render_value_count_query(plan: &CheckPlan, dialect: Dialect, columns: &[&Column]) -> Result<Sql> {
    let ([open, close], unnest, first_index) = match dialect {
        Dialect::Postgres | Dialect::Trino => {
            (["ARRAY[", "]"], "CROSS JOIN UNNEST(cells) WITH ORDINALITY AS unnested(cell, ordinal)", 1)
        }
        Dialect::BigQuery => (["[", "]"], "CROSS JOIN UNNEST(cells) AS cell WITH OFFSET AS ordinal", 0),
        Dialect::Databricks => (["array(", ")"], "LATERAL VIEW posexplode(cells) unnested AS ordinal, cell", 0),
        Dialect::Polars => return Err(Error::internal("files have no queries")),
    };
    let rows = plan.render_projection(&format!("{open}{}{close} AS cells", render_cells(plan, columns).join(", ")));
    let text = format!(
        "SELECT ordinal - {first_index} AS column_index, cell, row_count FROM (\
         SELECT ordinal, cell, count(*) AS row_count, count(*) OVER (PARTITION BY ordinal) AS value_count \
         FROM ({}) AS source_rows {unnest} WHERE cell IS NOT NULL GROUP BY ordinal, cell\
         ) AS counts WHERE value_count <= {MAX_CATEGORIES}",
        rows.text
    );
    Ok(Sql { text, ..rows })
}

/// Reads the `result` of [`render_value_count_query`], which is given column by column.
pub fn parse_value_counts(result: &[ColumnSample], column_count: usize) -> Result<Vec<ValueCounts>> {
    let mut counts = vec![ValueCounts::new(); column_count];
    let [indices, values, row_counts] = result else { return Ok(counts) };
    for ((index, value), row_count) in indices.iter().zip(values).zip(row_counts) {
        let mut add_value = || {
            let column = counts.get_mut(index.as_ref()?.parse::<usize>().ok()?)?;
            column.push((value.clone()?, row_count.as_ref()?.parse().ok()?));
            Some(())
        };
        add_value().ok_or_else(|| Error::internal("the engine gave a value count that cannot be read"))?;
    }
    Ok(counts)
}
