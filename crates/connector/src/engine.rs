//! The interface of a SQL engine. Every result becomes Arrow.

use std::time::Duration;

use arrow_schema::Field;
use async_trait::async_trait;
use futures::future::LocalBoxFuture;
use lakegate_columnar::{CollectingSink, RecordBatchSink, describe_column, text};
use lakegate_core::{Error, ErrorKind, Result};
pub use lakegate_quality::TextType;
use lakegate_quality::{Column, Row};
use lakegate_sql::{Dialect, Sql};
use tokio::time::Instant;

use crate::operation::{OperationStatus, OperationSubmitter};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(2);

/// How a step bounds a write on a [`SyncEngine`].
pub struct WriteControl<'a> {
    pub deadline: Instant,
    /// Completes when the run has ended, which cancels the statement.
    pub stopped: LocalBoxFuture<'a, ()>,
    /// Must succeed before a deferred commit is sent.
    pub before_commit: LocalBoxFuture<'a, Result<()>>,
}

/// How to get a table's columns. A role that may read only some of them cannot run `SELECT *`.
pub enum TableDescription {
    /// The engine's catalog has these.
    Fields(Vec<Field>),
    /// `DESCRIBE` lists each name and type, which this function converts.
    Statement(fn(&str, &str) -> Field),
    /// Only a query's result has them. The catalog has these names, which may be none or out of date.
    Probe(Vec<String>),
}

/// An engine whose statements end with the connection, and so within one invocation.
#[async_trait(?Send)]
pub trait SyncEngine {
    /// Streams the result of `sql` into `sink`. The query is cancelled when `interrupt` completes.
    async fn run_query(
        &self,
        sql: &Sql,
        deadline: Instant,
        interrupt: LocalBoxFuture<'_, ()>,
        sink: &mut dyn RecordBatchSink,
    ) -> Result<()>;

    /// Whether `sql` takes effect only after [`Self::run_write`] has awaited `before_commit`.
    fn defers_commit(&self, sql: &Sql) -> Result<bool>;

    /// Sends `sql` once. Any error but `OutcomeUnknown` means that it did not take effect.
    async fn run_write(&self, sql: &Sql, control: WriteControl<'_>) -> Result<()>;

    /// Describes the quoted `table` without selecting from it.
    async fn describe_table(&self, table: &str, deadline: Instant) -> Result<TableDescription>;

    /// The columns of the quoted `table`'s primary key that the role may read, if the engine enforces one.
    async fn load_primary_key(&self, table: &str, deadline: Instant) -> Result<Vec<String>>;
}

/// An engine whose statements outlive an invocation, and whose results can be fetched later.
#[async_trait(?Send)]
pub trait AsyncEngine: OperationSubmitter<Sql> {
    /// Streams the result of the finished statement `id` into `sink`.
    async fn fetch_result(&self, id: &str, sink: &mut dyn RecordBatchSink) -> Result<()>;

    /// Describes the quoted `table` without selecting from it.
    async fn describe_table(&self, table: &str) -> Result<TableDescription>;
}

/// An open SQL engine, with its dialect.
pub enum SqlEngine {
    Synchronous(Dialect, Box<dyn SyncEngine>),
    Asynchronous(Dialect, Box<dyn AsyncEngine>),
}

impl SqlEngine {
    /// The dialect that statements must be written in.
    pub fn dialect(&self) -> Dialect {
        let (Self::Synchronous(dialect, _) | Self::Asynchronous(dialect, _)) = self;
        *dialect
    }

    /// The columns of the quoted `table`. `run_query` gets any statement that this takes, such as the one that
    /// `render_probe` builds from the names in [`TableDescription::Probe`].
    pub async fn load_columns<E: From<Error>>(
        &self,
        table: &str,
        render_probe: &dyn Fn(&[String]) -> Sql,
        deadline: Instant,
        run_query: impl AsyncFnOnce(Sql) -> Result<CollectingSink, E>,
    ) -> Result<Vec<Column>, E> {
        let description = match self {
            Self::Synchronous(_, engine) => engine.describe_table(table, deadline).await?,
            Self::Asynchronous(_, engine) => engine.describe_table(table).await?,
        };
        Ok(match description {
            TableDescription::Fields(fields) => fields.iter().map(describe_column).collect(),
            TableDescription::Statement(build_field) => {
                let result = run_query(Sql { text: format!("DESCRIBE {table}"), ..Sql::default() }).await?;
                parse_description(&result, build_field)?
            }
            TableDescription::Probe(names) => extract_columns(&run_query(render_probe(&names)).await?)?,
        })
    }

    /// Reads to the end without leaving this process.
    pub async fn read_result(&self, sql: &Sql, deadline: Instant, sink: &mut dyn RecordBatchSink) -> Result<()> {
        self.read_result_until(sql, deadline, Box::pin(std::future::pending()), sink).await
    }

    /// Like [`Self::read_result`], but cancels the query when `interrupt` completes.
    pub async fn read_result_until(
        &self,
        sql: &Sql,
        deadline: Instant,
        interrupt: LocalBoxFuture<'_, ()>,
        sink: &mut dyn RecordBatchSink,
    ) -> Result<()> {
        let engine = match self {
            Self::Synchronous(_, engine) => return engine.run_query(sql, deadline, interrupt, sink).await,
            Self::Asynchronous(_, engine) => engine,
        };
        let token = lakegate_core::compute_digest(&[&sql.text, &jiff::Timestamp::now().to_string()]);
        let id = engine.submit_operation(sql, &token).await?.id;
        let wait_for_end = async {
            for poll_count in 1.. {
                match engine.poll_status(&id).await?.0 {
                    OperationStatus::Running => {
                        tokio::time::sleep((POLL_INTERVAL * poll_count).min(MAX_POLL_INTERVAL)).await
                    }
                    OperationStatus::Succeeded => break,
                    OperationStatus::Failed(error) => return Ok(Some(error)),
                }
            }
            Ok(None)
        };
        let error = tokio::select! {
            ended = wait_for_end => match ended {
                Ok(None) => return engine.fetch_result(&id, sink).await,
                Ok(Some(error)) => return Err(error),
                // The statement may still be running.
                Err(error) => error,
            },
            () = tokio::time::sleep_until(deadline) => ErrorKind::TimedOut.with_message("the query took too long and was cancelled"),
            () = interrupt => build_interrupted_error(),
        };
        if let Err(failure) = engine.cancel_operation(&id).await {
            return Err(error.with_fix(format!("cancel the statement {id} yourself: {}", failure.message)));
        }
        Err(error)
    }
}

/// The error of a query whose `interrupt` completed.
pub fn build_interrupted_error() -> Error {
    ErrorKind::Aborted.with_message("the query was interrupted")
}

/// The columns of a probe's result.
pub fn extract_columns(result: &CollectingSink) -> Result<Vec<Column>> {
    Ok(result.get_schema()?.fields().iter().map(|field| describe_column(field)).collect())
}

/// The columns that the result of `DESCRIBE` lists.
fn parse_description(result: &CollectingSink, build_field: fn(&str, &str) -> Field) -> Result<Vec<Column>> {
    let mut columns = Vec::new();
    for batch in &result.0 {
        let [names, types, ..] = batch.columns() else { return Err(Error::internal("DESCRIBE gave no types")) };
        for row in text::format_strings(names)?.into_iter().zip(text::format_strings(types)?) {
            match row {
                (Some(name), Some(type_text)) if !type_text.is_empty() => {
                    columns.push(describe_column(&build_field(&name, &type_text)));
                }
                // On Databricks, a heading without a type starts the sections on partitions and clustering.
                _ => return Ok(columns),
            }
        }
    }
    Ok(columns)
}

/// The one row of an aggregate query's result.
pub fn extract_single_row(result: &CollectingSink) -> Result<Row> {
    let mut filled = result.0.iter().filter(|batch| batch.num_rows() > 0);
    match (filled.next(), filled.next()) {
        (Some(batch), None) if batch.num_rows() == 1 => {
            batch.columns().iter().map(|column| Ok(text::format_strings(column)?.pop().flatten())).collect()
        }
        _ => Err(lakegate_quality::build_row_count_error()),
    }
}

/// Fails if a result that was read in pages has another row count than `engine` announced.
pub fn require_all_rows(engine: &str, read: u64, promised: Option<u64>) -> Result<()> {
    match promised {
        Some(promised) if promised != read => {
            Err(Error::unavailable(format!("{engine} promised {promised} rows and gave {read}")))
        }
        _ => Ok(()),
    }
}
