//! Positions in the WAL, and which transactions a snapshot sees.

use std::time::Duration;

use lakegate_core::{Error, Result};
use lakegate_state::capture::Lsn;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use crate::Session;

/// The end of the WAL that a peek can read. Past it, a commit could be missed and then discarded by the advance.
pub(super) const FLUSH_LSN: &str =
    "CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_flush_lsn() END";
/// The end of every commit that is visible, also with `synchronous_commit = off`.
pub(super) const INSERT_LSN: &str =
    "CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_insert_lsn() END";
/// The next transaction id. `age` counts from it without using one, and so works on a standby.
pub(super) const NEXT_TRANSACTION_ID: &str =
    "(SELECT id::text::bigint + age(id::xid) FROM pg_snapshot_xmax(pg_current_snapshot()) id)";
/// A [`TransactionSnapshot`] of the statement.
pub(super) const SNAPSHOT: &str = "(SELECT json_build_object(
  'xmin', pg_snapshot_xmin(s)::text::bigint, 'xmax', pg_snapshot_xmax(s)::text::bigint,
  'running', ARRAY(SELECT pg_snapshot_xip(s)::text::bigint), 'is_standby', pg_is_in_recovery()) FROM pg_current_snapshot() s)";

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// The longest `wal_writer_delay` is 10 seconds, and a commit is flushed within three.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(30);
/// A longer wait is left to a later attempt, which costs nothing meanwhile.
const WRITER_TIMEOUT: Duration = Duration::from_secs(3);

/// The transactions whose changes a statement sees.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TransactionSnapshot {
    xmin: u64,
    xmax: u64,
    running: Vec<u64>,
    is_standby: bool,
}

impl TransactionSnapshot {
    /// Whether it sees the committed transaction `id`. `None` where a standby cannot tell, as it lists no running ones.
    pub fn includes_transaction(&self, id: u32) -> Option<bool> {
        let id = self.xmax.wrapping_add_signed(i64::from(id.wrapping_sub(self.xmax as u32) as i32));
        if (self.xmin..self.xmax).contains(&id) {
            (!self.is_standby).then(|| !self.running.contains(&id))
        } else {
            Some(id < self.xmin)
        }
    }
}

/// Returns once all that this session has seen is in the flushed WAL, where a crash cannot undo it and a peek finds it.
pub async fn wait_until_flushed(session: &Session) -> Result<Lsn> {
    let query = format!("json_build_array({INSERT_LSN}, {FLUSH_LSN})");
    let (target, mut flushed): (Lsn, Lsn) = session.query_value(&query).await?;
    if flushed < target {
        // The WAL writer leaves a partial page unflushed unless a commit ends in it.
        session.execute("SELECT pg_current_xact_id() WHERE NOT pg_is_in_recovery()").await?;
    }
    let deadline = Instant::now() + FLUSH_TIMEOUT;
    while flushed < target {
        if Instant::now() > deadline {
            return Err(Error::unavailable(format!("Postgres has not flushed its WAL up to {target}")));
        }
        sleep(POLL_INTERVAL).await;
        flushed = session.query_value(FLUSH_LSN).await?;
    }
    Ok(target)
}

/// The time at which the server started.
pub async fn load_server_start(session: &Session) -> Result<String> {
    session.query_value("extract(epoch FROM pg_postmaster_start_time())::text").await
}

/// Returns once every transaction with an id below `next_id` has ended, and otherwise names the oldest.
pub async fn wait_for_writers(session: &Session, next_id: u64) -> Result<()> {
    // After a crash, the server can be below an id that it never made durable.
    let query =
        format!("pg_snapshot_xmin(pg_current_snapshot())::text::bigint >= least({next_id}, {NEXT_TRANSACTION_ID})");
    let deadline = Instant::now() + WRITER_TIMEOUT;
    while !session.query_value::<bool>(&query).await? {
        if Instant::now() > deadline {
            return Err(describe_open_writer(session, "a snapshot").await?);
        }
        sleep(POLL_INTERVAL).await;
    }
    Ok(())
}

/// The error for `subject`, which waits for the oldest transaction that has written.
pub(super) async fn describe_open_writer(session: &Session, subject: &str) -> Result<Error> {
    let writer: Option<String> = session
        .query_value(
            "SELECT description FROM (
               SELECT backend_xid, format('the transaction of process %s (user %s, application %L)', pid, usename, application_name)
               FROM pg_stat_activity WHERE backend_xid IS NOT NULL
               UNION ALL SELECT transaction, format('the prepared transaction %L', gid) FROM pg_prepared_xacts
             ) writers(id, description) ORDER BY age(id) DESC LIMIT 1",
        )
        .await?;
    Ok(match writer {
        Some(writer) => Error::unavailable(format!("{subject} waits for {writer}"))
            .with_fix("commit or end that transaction; no change is lost meanwhile"),
        None => Error::unavailable(format!("{subject} waits for the open transactions of the primary"))
            .with_fix("end them, and run `SELECT pg_log_standby_snapshot()` on the primary if it is idle"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn visibility_holds_across_a_wraparound_of_transaction_ids() {
        let epoch = 1 << 32;
        let snapshot =
            TransactionSnapshot { xmin: epoch - 5, xmax: epoch + 5, running: vec![epoch - 5], is_standby: false };
        let ids = [u32::MAX - 5, u32::MAX - 4, u32::MAX, 4, 5];
        assert_eq!(ids.map(|id| snapshot.includes_transaction(id)), [true, false, true, true, false].map(Some));
        let standby = TransactionSnapshot { is_standby: true, ..snapshot };
        assert_eq!(ids.map(|id| standby.includes_transaction(id)), [Some(true), None, None, None, Some(false)]);
    }
}
