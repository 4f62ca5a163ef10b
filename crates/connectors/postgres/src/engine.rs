//! Postgres as a SQL engine. Each statement gets a session of its own.

use async_trait::async_trait;
use futures::future::LocalBoxFuture;
use lakegate_columnar::RecordBatchSink;
use lakegate_config::file::NewRows;
use lakegate_connector::engine::{SyncEngine, TableDescription, WriteControl, build_interrupted_error};
use lakegate_core::Result;
use lakegate_sql::Sql;
use tokio::time::Instant;

use crate::{
    Session, Settings, SourceTable,
    copy::{self, CopyOptions, copy_rows},
    script,
};

/// Runs `query`, `execute` and `check` steps on the server that the settings name.
pub struct PostgresEngine(pub Settings);

#[async_trait(?Send)]
impl SyncEngine for PostgresEngine {
    async fn run_query(
        &self,
        sql: &Sql,
        deadline: Instant,
        interrupt: LocalBoxFuture<'_, ()>,
        sink: &mut dyn RecordBatchSink,
    ) -> Result<()> {
        let read_rows = async {
            let session = Session::connect(self.0.clone(), Some(deadline)).await?;
            session.begin_transaction(true).await?;
            let options = CopyOptions { subject: "the result".into(), ..Default::default() };
            copy_rows(&session, &sql.text, &options, sink).await?;
            session.close().await;
            Ok(())
        };
        // Dropping the session cancels its statement.
        tokio::select! { result = read_rows => result, () = interrupt => Err(build_interrupted_error()) }
    }

    fn defers_commit(&self, _: &Sql) -> Result<bool> {
        Ok(true)
    }

    async fn run_write(&self, sql: &Sql, control: WriteControl<'_>) -> Result<()> {
        let statements = script::split_statements(&sql.text)?;
        let session = Session::connect(self.0.clone(), Some(control.deadline)).await?;
        script::run_statements(&session, &statements, control).await?;
        session.close().await;
        Ok(())
    }

    async fn describe_table(&self, table: &str, deadline: Instant) -> Result<TableDescription> {
        let session = Session::connect(self.0.clone(), Some(deadline)).await?;
        let fields = copy::describe_table(&session, table).await?;
        session.close().await;
        Ok(TableDescription::Fields(fields))
    }

    async fn load_primary_key(&self, table: &str, deadline: Instant) -> Result<Vec<String>> {
        let session = Session::connect(self.0.clone(), Some(deadline)).await?;
        let config = NewRows { table: table.into(), ..Default::default() };
        let source = SourceTable::open_untracked(&session, &config).await?;
        Ok(source.resolve_key()?.into_iter().filter(|name| source.catalog.can_select(name)).collect())
    }
}
