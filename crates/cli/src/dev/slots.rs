//! The replication slots of a session, which are all that it leaves on a source.

use std::time::Duration;

use lakegate_config::{
    deployment::Deployment,
    file::{Connection, PostgresConnection},
};
use lakegate_core::{Error, Result};
use lakegate_postgres::{Session, Settings, replication};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{emulator, session::SessionRecord};
use crate::{local_secrets::parse_secret, output::print_stderr};

/// The backend of a killed function keeps its slot until it notices the closed connection.
const DROP_TIMEOUT: Duration = Duration::from_secs(30);

/// Where the slot of one pipeline can exist.
#[derive(Serialize, Deserialize)]
pub struct SlotRecord {
    connection: String,
    /// `host:port/database`. The variable of `connection` can name another server by the next start.
    address: String,
    prefix: String,
}

fn load_settings(connection: &PostgresConnection) -> Result<Settings> {
    let variable = &connection.secret;
    let text = std::env::var(variable).map_err(|_| Error::invalid(format!("{variable} is not set")))?;
    Settings::new(&parse_secret(variable, &text)?, connection)
}

fn format_address(settings: &Settings) -> String {
    format!("{}:{}/{}", settings.host, settings.port, settings.database)
}

/// Logs in to each Postgres connection of the adapted `deployment`, and returns the slots that it can create there.
pub async fn connect_to_sources(deployment: &Deployment) -> Result<Vec<SlotRecord>> {
    let aws = emulator::create_aws(deployment, &lakegate_aws::build_offline_config());
    let mut slots = Vec::new();
    for (name, connection) in deployment.list_postgres_connections() {
        let settings = load_settings(connection)?;
        let address = format_address(&settings);
        Session::connect(settings, None).await.map_err(|error| error.with_context(&connection.secret))?.close().await;
        let pipelines = deployment.pipelines.values();
        let capturing =
            pipelines.filter(|pipeline| pipeline.changes().is_some_and(|source| source.connection == *name));
        slots.extend(capturing.map(|pipeline| SlotRecord {
            connection: name.clone(),
            address: address.clone(),
            prefix: aws.format_slot_prefix(pipeline.name()),
        }));
    }
    Ok(slots)
}

/// Drops every slot of `record` that it can. The error has the SQL that drops the others.
pub async fn drop_slots(record: &SessionRecord) -> Result<()> {
    let (mut causes, mut statements) = (Vec::new(), Vec::new());
    for slot @ SlotRecord { address, prefix, .. } in &record.slots {
        let deadline = Instant::now() + DROP_TIMEOUT;
        let result = loop {
            let result = drop_slot(record, slot).await;
            lakegate_postgres::close_dropped_sessions().await;
            match result {
                Ok(Err(error)) if error.kind.is_transient() && Instant::now() < deadline => {
                    tokio::time::sleep(Duration::from_millis(250)).await;
                }
                result => break result.flatten(),
            }
        };
        match result {
            Ok(()) => print_stderr(format!("No replication slot {prefix}* remains on {address}.")),
            Err(error) => {
                causes.push(format!("the slot {prefix}* may still retain WAL on {address}: {}", error.message));
                statements.push(format!(
                    "`SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE starts_with(slot_name, '{prefix}')`"
                ));
            }
        }
    }
    if causes.is_empty() {
        return Ok(());
    }
    Err(Error::unavailable(causes.join("; ")).with_fix(format!(
        "start `lakegate dev` again with that server in the connection's variable; or run {} there",
        statements.join(" and ")
    )))
}

/// The outer error is of the login, and the inner one of the drop.
async fn drop_slot(record: &SessionRecord, slot: &SlotRecord) -> Result<Result<()>> {
    let Some(Connection::Postgres(connection)) = record.setup.connections.get(&slot.connection) else {
        return Err(Error::internal(format!("the session has no Postgres connection `{}`", slot.connection)));
    };
    let settings = load_settings(connection)?;
    if format_address(&settings) != slot.address {
        return Err(Error::invalid(format!("{} now names {}", connection.secret, format_address(&settings))));
    }
    let session = Session::connect(settings, Some(Instant::now() + DROP_TIMEOUT)).await?;
    let result = replication::drop_abandoned_slots(&session, &slot.prefix).await;
    session.close().await;
    Ok(result)
}
