//! Builds the SQL engine for a connection.

use lakegate_aws::SecretStore;
use lakegate_config::file::Connection;
use lakegate_connector::engine::SqlEngine;
use lakegate_core::{Error, Result};
use lakegate_databricks::{Warehouse, Workspace};
use lakegate_google::{BigQuery, Google};
use lakegate_postgres::{PostgresEngine, Settings};
use lakegate_runtime::{StatementRunner, StepContext};
use lakegate_sql::Dialect;
use lakegate_trino::Trino;

/// Reads the connection's secret and builds its client. No statement is sent.
pub async fn open_engine(secrets: &SecretStore, connection: &Connection) -> Result<SqlEngine> {
    Ok(match connection {
        Connection::Postgres(postgres) => {
            let settings = Settings::new(&secrets.get_secret(&postgres.secret).await?, postgres)?;
            SqlEngine::Synchronous(Dialect::Postgres, Box::new(PostgresEngine(settings)))
        }
        Connection::Trino(trino) => SqlEngine::Synchronous(
            Dialect::Trino,
            Box::new(Trino::new(&secrets.get_secret(&trino.secret).await?, trino)?),
        ),
        Connection::Databricks(databricks) => SqlEngine::Asynchronous(
            Dialect::Databricks,
            Box::new(Warehouse::new(Workspace::open(secrets, databricks).await?, databricks)),
        ),
        Connection::Gcp(gcp) => SqlEngine::Asynchronous(
            Dialect::BigQuery,
            Box::new(BigQuery::new(&Google::open(secrets, gcp).await?).await?),
        ),
        Connection::Iceberg(_) | Connection::Slack(_) | Connection::Discord(_) | Connection::Sns(_) => {
            return Err(Error::invalid(format!("a {} connection runs no SQL", connection.kind())));
        }
    })
}

pub(crate) async fn open_runner<'a>(context: &'a StepContext<'a>, connection: &'a str) -> Result<StatementRunner<'a>> {
    let engine = open_engine(&context.aws.secrets, context.get_connection(connection)?).await?;
    Ok(StatementRunner { context, connection, engine })
}
