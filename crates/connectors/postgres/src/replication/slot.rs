//! The replication slot, used through SQL functions only.

use lakegate_core::{Error, ErrorKind, Result};
use lakegate_state::capture::Lsn;
use serde::Deserialize;
use tokio_postgres::error::SqlState;

use super::{
    pgoutput::OVERSIZED_TAG,
    wal::{FLUSH_LSN, describe_open_writer},
};
use crate::{ROW_LIMIT, Session, copy::RowStream, quote_identifier, quote_string};

/// The first major version with failover slots.
const FAILOVER_VERSION: u32 = 17;
const DOCTOR_FIX: &str = "`lakegate doctor` prints the setting or the grant that is missing";

/// The server and the slot at the start of a capture.
#[derive(Deserialize)]
pub struct SlotStatus {
    /// False while another capture of the pipeline runs.
    pub has_lock: bool,
    pub is_standby: bool,
    pub flush_lsn: Lsn,
    pub slot: Option<Slot>,
}

/// A row of `pg_replication_slots`.
#[derive(Deserialize)]
pub struct Slot {
    pub confirmed_lsn: Option<Lsn>,
    pub restart_lsn: Option<Lsn>,
    pub is_lost: bool,
}

impl SlotStatus {
    /// Begins a transaction, takes the lock of the slots that start with `prefix` until it ends, and describes `name`.
    pub async fn begin_and_load(session: &Session, prefix: &str, name: Option<&str>) -> Result<Self> {
        let query = format!(
            "json_build_object('has_lock', pg_try_advisory_xact_lock(hashtextextended({}, 0)), 'is_standby', pg_is_in_recovery(),
               'slot', (SELECT json_build_object('confirmed_lsn', confirmed_flush_lsn, 'restart_lsn', restart_lsn,
                          'is_lost', wal_status IS NOT DISTINCT FROM 'lost')
                        FROM pg_replication_slots WHERE slot_name = {} AND database = current_database()),
               'flush_lsn', {FLUSH_LSN})",
            quote_string(prefix),
            quote_string(name.unwrap_or_default())
        );
        session.query_value_after(&session.format_begin_read_committed(), &query).await
    }

    /// The WAL that the server keeps for the slot.
    pub fn compute_retained_bytes(&self) -> u64 {
        let restart_lsn = self.slot.as_ref().and_then(|slot| slot.restart_lsn);
        restart_lsn.map_or(0, |restart_lsn| self.flush_lsn.0.saturating_sub(restart_lsn.0))
    }
}

/// Converts the error of a slot function, whose messages quote no row.
fn convert_slot_error(session: &Session, error: tokio_postgres::Error) -> Error {
    let code = error.code().cloned();
    let error = session.convert_error(error, "");
    let reword = |kind: ErrorKind, fix: &str| kind.with_message(&error.message).with_fix(fix);
    match code {
        Some(SqlState::OBJECT_IN_USE) => reword(ErrorKind::Unavailable, "let no other client use Lakegate's slot"),
        Some(SqlState::INSUFFICIENT_PRIVILEGE) => reword(ErrorKind::AccessDenied, DOCTOR_FIX),
        Some(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE) => reword(ErrorKind::InvalidInput, DOCTOR_FIX),
        // The publication did not exist when a change was made.
        Some(SqlState::UNDEFINED_OBJECT) => reword(ErrorKind::SourceChanged, "`lakegate resync` replaces the slot"),
        Some(SqlState::CONFIGURATION_LIMIT_EXCEEDED) => reword(
            ErrorKind::InvalidInput,
            "raise that limit. For `temp_file_limit`, `lakegate resync` goes on with snapshots instead",
        ),
        Some(SqlState::QUERY_CANCELED) => reword(
            ErrorKind::TimedOut,
            "a transaction must be decoded within one invocation; past that, `lakegate resync` goes on with snapshots",
        ),
        _ => error,
    }
}

async fn execute_slot_function(session: &Session, sql: &str) -> Result<()> {
    session.client.batch_execute(sql).await.map_err(|error| convert_slot_error(session, error))
}

/// Creates the slot `name`.
pub async fn create_slot(session: &Session, name: &str, is_standby: bool) -> Result<()> {
    let failover =
        if session.get_major_version() >= FAILOVER_VERSION && !is_standby { ", failover => true" } else { "" };
    // A standby waits for a record that the primary writes every 15 seconds.
    let timeout_seconds = if is_standby { 20 } else { 5 };
    let sql = format!(
        "SET LOCAL statement_timeout = '{timeout_seconds}s'; SELECT pg_create_logical_replication_slot({}, 'pgoutput'{failover})",
        quote_string(name)
    );
    match execute_slot_function(session, &sql).await {
        Err(error) if error.kind == ErrorKind::TimedOut => {
            session.execute("ROLLBACK").await?;
            Err(describe_open_writer(session, "the creation of the replication slot").await?)
        }
        result => result,
    }
}

/// Drops the slots whose names start with `prefix`, in a transaction of its own, unless a capture has their lock.
pub async fn drop_abandoned_slots(session: &Session, prefix: &str) -> Result<()> {
    if !SlotStatus::begin_and_load(session, prefix, None).await?.has_lock {
        return Err(Error::unavailable("a capture is still using the replication slot"));
    }
    drop_slots_by_prefix(session, prefix).await?;
    session.commit().await
}

/// Drops the slots whose names start with `prefix`.
pub async fn drop_slots_by_prefix(session: &Session, prefix: &str) -> Result<()> {
    let sql = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE starts_with(slot_name, ";
    execute_slot_function(session, &format!("{sql}{})", quote_string(prefix))).await
}

/// Lets the server discard the changes that committed before `position`.
pub async fn advance_slot(session: &Session, name: &str, position: Lsn) -> Result<()> {
    execute_slot_function(session, &format!("SELECT pg_replication_slot_advance({}, '{position}')", quote_string(name)))
        .await
}

/// The pgoutput messages from the slot's position to at least `end`, one in each row. The slot does not move.
pub async fn peek_messages<'a>(session: &'a Session, name: &str, publication: &str, end: Lsn) -> Result<RowStream<'a>> {
    let statement = format!(
        "COPY (SELECT CASE WHEN length(data) < {} THEN data ELSE '\\x{OVERSIZED_TAG:02x}'::bytea || substr(data, 1, 5) END
         FROM pg_logical_slot_peek_binary_changes({}, '{end}', NULL, 'proto_version', '1', 'publication_names', {}))
         TO STDOUT (FORMAT binary)",
        ROW_LIMIT - 64,
        quote_string(name),
        quote_string(&quote_identifier(publication))
    );
    RowStream::open(session, &statement, convert_slot_error).await
}
