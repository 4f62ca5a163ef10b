//! Ends the backend of a dropped session. Lambda freezes the process after each invocation, and a backend that is
//! still running by then would keep its locks and its snapshot.

use std::{cell::RefCell, time::Duration};

use tokio::{
    io::{AsyncWriteExt, BufReader},
    net::TcpStream,
    task::JoinHandle,
    time::timeout,
};
use tokio_postgres::{CancelToken, NoTls};

use crate::{Settings, tls::Handshake};

/// An idle session's driver ends as soon as its client is dropped.
const IDLE_TIMEOUT: Duration = Duration::from_millis(20);
/// Less than the time that a function reserves at the end of an invocation.
const TEARDOWN_TIMEOUT: Duration = Duration::from_secs(2);

thread_local! {
    static TEARDOWNS: RefCell<Vec<JoinHandle<()>>> = RefCell::default();
}

/// What is needed to end a session's backend without its client.
pub(crate) struct Backend {
    pub driver: JoinHandle<Result<(), tokio_postgres::Error>>,
    pub cancel_token: CancelToken,
    /// A second descriptor of the session's socket. The server closes its end only when the backend has exited.
    pub socket: std::net::TcpStream,
    pub settings: Settings,
}

impl Backend {
    /// Starts the teardown, which [`close_dropped_sessions`] waits for.
    pub fn spawn_teardown(self) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let task = runtime.spawn(self.tear_down());
            TEARDOWNS.with_borrow_mut(|tasks| tasks.push(task));
        }
    }

    async fn cancel_statement(&self) -> Option<()> {
        let stream = TcpStream::connect(self.socket.peer_addr().ok()?).await.ok()?;
        if self.settings.sslmode == lakegate_config::file::SslMode::Disable {
            return self.cancel_token.cancel_query_raw(stream, NoTls).await.ok();
        }
        let tls = Handshake::new(&self.settings, Default::default()).ok()?;
        self.cancel_token.cancel_query_raw(BufReader::new(stream), tls).await.ok()
    }

    async fn tear_down(mut self) {
        let abort_handle = self.driver.abort_handle();
        let wait_for_exit = async {
            if !matches!(timeout(IDLE_TIMEOUT, &mut self.driver).await, Ok(Ok(Ok(())))) {
                self.cancel_statement().await;
                self.driver.abort();
            }
            let mut socket = TcpStream::from_std(self.socket)?;
            socket.shutdown().await?;
            tokio::io::copy(&mut socket, &mut tokio::io::sink()).await
        };
        // After a failure the socket is closed all the same, which the backend notices at its next write.
        let _ = timeout(TEARDOWN_TIMEOUT, wait_for_exit).await;
        abort_handle.abort();
        tokio::task::yield_now().await;
    }
}

/// Waits until the backends of the sessions that this thread dropped have exited. A handler calls this before it returns.
pub async fn close_dropped_sessions() {
    futures::future::join_all(TEARDOWNS.take()).await;
}
