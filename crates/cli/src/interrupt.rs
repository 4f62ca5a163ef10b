//! Ctrl-C and SIGTERM during a command that runs queries: the query is cancelled on its server before the process exits.

use std::time::Duration;

use lakegate_core::{ErrorKind, Result};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{RwLock, SetOnce},
};

const CANCELLATION_TIMEOUT: Duration = Duration::from_secs(10);

static INTERRUPTED: SetOnce<()> = SetOnce::const_new();
/// Each query holds it for reading until it has ended or been cancelled.
static QUERIES: RwLock<()> = RwLock::const_new(());

/// Runs `command` until it ends or the process is interrupted.
pub async fn run_interruptible<T>(command: impl Future<Output = Result<T>>) -> Result<T> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let cancel_queries = async {
        tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
        let _ = INTERRUPTED.set(());
        tokio::select! { _ = tokio::time::timeout(CANCELLATION_TIMEOUT, QUERIES.write()) => {}, _ = interrupt.recv() => {} }
    };
    let result = tokio::select! { result = command => Some(result), () = cancel_queries => None };
    lakegate_postgres::close_dropped_sessions().await;
    result.filter(|_| !is_interrupted()).unwrap_or_else(|| Err(ErrorKind::Aborted.with_message("interrupted")))
}

/// Whether a signal has arrived.
pub fn is_interrupted() -> bool {
    INTERRUPTED.initialized()
}

/// Completes when a signal arrives.
pub async fn wait_for_interrupt() {
    INTERRUPTED.wait().await;
}

/// Delays the exit until `query` has ended. It must cancel itself at [`wait_for_interrupt`].
pub async fn track_query<T>(query: impl Future<Output = T>) -> T {
    let _guard = QUERIES.read().await;
    query.await
}
