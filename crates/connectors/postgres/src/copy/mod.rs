//! Streams a SELECT out of Postgres as binary COPY and into Arrow. Memory is bounded by bytes, not rows.

pub(crate) mod column;
pub(crate) mod locale;
pub(crate) mod rows;
mod stream;
mod text;
pub(crate) mod types;

use std::pin::pin;

use futures::StreamExt;
use lakegate_columnar::RecordBatchSink;
use lakegate_core::{Error, ErrorKind, Result};
use lakegate_sql::Dialect;
pub(crate) use stream::RowStream;

use crate::{
    ROW_LIMIT, Session, SourceTable,
    copy::{rows::RowDecoder, types::ColumnPlan},
};

/// How to treat the rows, and how to name one in an error.
#[derive(Default)]
pub struct CopyOptions {
    pub subject: String,
    pub key: Vec<String>,
    pub as_text: Vec<String>,
}

impl CopyOptions {
    /// The options that the trigger of `source` sets.
    pub fn from_source(source: &SourceTable) -> Result<Self> {
        Ok(Self { subject: source.table().into(), key: source.resolve_key()?, as_text: source.resolve_text_columns()? })
    }
}

/// The fields of the quoted `table`. Preparing a statement needs no privilege on its columns.
pub async fn describe_table(session: &Session, table: &str) -> Result<Vec<arrow_schema::Field>> {
    session.begin_transaction(true).await?;
    let plans = plan_columns(session, &format!("SELECT * FROM {table}"), &CopyOptions::default()).await?;
    session.execute("DEALLOCATE ALL; COMMIT").await?;
    Ok(plans.into_iter().map(|plan| plan.field).collect())
}

async fn plan_columns(session: &Session, select: &str, options: &CopyOptions) -> Result<Vec<ColumnPlan>> {
    let described = session.client.prepare(select).await.map_err(|error| session.convert_error(error, ""))?;
    lakegate_columnar::require_distinct_names(described.columns().iter().map(|column| column.name()))?;
    let mut plans = Vec::new();
    for column in described.columns() {
        // The description has the modifier of a domain, but not that of a domain in an array.
        let modifier = match types::find_element_domain(column.type_()) {
            Some(oid) => session.query_value(&format!("SELECT typtypmod FROM pg_type WHERE oid = {oid}")).await?,
            None => column.type_modifier(),
        };
        plans.push(ColumnPlan::new(
            column.name(),
            column.type_(),
            modifier,
            options.as_text.iter().any(|name| name == column.name()),
        ));
    }
    Ok(plans)
}

/// Copies the result of `select` into `sink`, inside the session's open transaction, and commits.
pub async fn copy_rows(
    session: &Session,
    select: &str,
    options: &CopyOptions,
    sink: &mut dyn RecordBatchSink,
) -> Result<()> {
    let mut plans = plan_columns(session, select, options).await?;
    locale::record_locales(session, select, &mut plans).await?;
    copy_planned_rows(session, select, &plans, options, sink).await
}

/// Like [`copy_rows`], with a plan for each column of the result.
pub(crate) async fn copy_planned_rows(
    session: &Session,
    select: &str,
    plans: &[ColumnPlan],
    options: &CopyOptions,
    sink: &mut dyn RecordBatchSink,
) -> Result<()> {
    let expressions: Vec<&str> = plans.iter().map(|plan| plan.expression.as_str()).collect();
    let statement =
        format!("COPY (SELECT {} FROM ({select}\n) selected) TO STDOUT (FORMAT binary)", expressions.join(", "));

    let failure = |error| session.convert_error(error, &statement);
    let mut rows = RowDecoder::new(plans, options);
    let mut chunks = pin!(session.client.copy_out(&statement).await.map_err(failure)?);
    while let Some(chunk) = chunks.next().await {
        match chunk {
            Err(_) if session.has_oversized_row() => {
                return Err(describe_largest_row(session, select, plans, options).await);
            }
            chunk => rows.push_chunk(&chunk.map_err(failure)?)?,
        }
        if rows.is_full() {
            sink.write(rows.take_batch()?).await?;
        }
    }
    sink.write(rows.finish()?).await?;
    // Looking up a custom type prepares statements, which a pooler would pass on to its next client.
    session.execute("DEALLOCATE ALL; COMMIT").await.map(drop)
}

/// The connection was cut before the row could fill memory, so its key takes a second query.
async fn describe_largest_row(session: &Session, select: &str, plans: &[ColumnPlan], options: &CopyOptions) -> Error {
    let key = options.key.iter().filter(|name| plans.iter().any(|plan| plan.field.name() == *name));
    let key: Vec<String> = key
        .map(|name| {
            format!(
                "{} || {}::text",
                Dialect::Postgres.quote_string(&format!("{name} = ")),
                Dialect::Postgres.quote_identifier(name)
            )
        })
        .collect();
    let sizes: Vec<String> = plans
        .iter()
        .map(|plan| {
            format!(
                "coalesce(octet_length({}::text), 0)::bigint",
                Dialect::Postgres.quote_identifier(plan.field.name())
            )
        })
        .collect();
    let lookup = async {
        let session = session.open_another().await?;
        session.begin_transaction(true).await?;
        let sql = format!(
            "SELECT concat_ws(', ', {}) FROM ({select}\n) selected ORDER BY {} DESC LIMIT 1",
            key.join(", "),
            sizes.join(" + ")
        );
        session.query_value::<String>(&sql).await
    };
    let named = if key.is_empty() { None } else { lookup.await.ok() };
    let row = named.map_or("a row".into(), |key| format!("the row with {}", lakegate_core::truncate_text(&key, 200)));
    ErrorKind::ValueOutOfRange
        .with_message(format!("{row} of {} is larger than the limit of {} MB", options.subject, ROW_LIMIT >> 20))
        .with_fix("shrink the row, or leave it or its large column out with `where` or `exclude`")
}
