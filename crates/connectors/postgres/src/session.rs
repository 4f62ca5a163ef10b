//! One connection. Every setting is local to a transaction or is reset, so a pooler's server connection is left as it was.

use std::{
    os::fd::AsFd,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use lakegate_aws::SecretStore;
use lakegate_config::file::{PostgresConnection, SslMode};
use lakegate_core::{Error, Result};
use serde::de::DeserializeOwned;
use socket2::{SockRef, TcpKeepalive};
use tokio::{io::BufReader, net::TcpStream, time::Instant};
use tokio_postgres::{Client, Config, NoTls, SimpleQueryMessage, config};

use crate::{
    Settings, convert_error,
    error::{build_encoding_error, convert_login_error, is_encoding_error},
    parameters::ServerSetting,
    socket::CopyCoalescingStream,
    teardown::Backend,
    tls,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// A NAT gateway drops a flow that is idle for 350 seconds, as it is during a long statement.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10));
/// With these, no row is hidden and values have the same text on every server.
const FIXED_SETTINGS: [(&str, &str); 8] = [
    ("row_security", "off"),
    ("TimeZone", "'UTC'"),
    ("DateStyle", "'ISO, YMD'"),
    ("IntervalStyle", "postgres"),
    ("extra_float_digits", "3"),
    ("bytea_output", "hex"),
    ("standard_conforming_strings", "on"),
    ("jit", "off"),
];
/// The first major version with the setting `transaction_timeout`.
const TRANSACTION_TIMEOUT_VERSION: u32 = 17;

/// Dropping it cancels its statement and rolls back whatever is open; see [`crate::close_dropped_sessions`].
pub struct Session {
    pub client: Client,
    pub settings: Settings,
    met_large_row: Arc<AtomicBool>,
    backend: BackendGuard,
    deadline: Option<Instant>,
    server: ServerParameters,
}

/// What the server reports at login.
struct ServerParameters {
    major_version: Option<u32>,
    encoding: Option<String>,
}

impl ServerParameters {
    fn new<'a>(get_parameter: impl Fn(&str) -> Option<&'a str>) -> Self {
        let parse_major = |version: &str| version.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok();
        Self {
            major_version: get_parameter("server_version").and_then(parse_major),
            encoding: get_parameter("server_encoding").map(Into::into),
        }
    }
}

struct BackendGuard(Option<Backend>);

impl Drop for BackendGuard {
    fn drop(&mut self) {
        if let Some(backend) = self.0.take() {
            backend.spawn_teardown();
        }
    }
}

impl Session {
    /// Connects with the secret of `connection`. Statements end by `deadline`.
    pub async fn open(secrets: &SecretStore, connection: &PostgresConnection, deadline: Instant) -> Result<Self> {
        Self::connect(Settings::new(&secrets.get_secret(&connection.secret).await?, connection)?, Some(deadline)).await
    }

    /// The server ends any statement that would outlast `deadline`. The role's own timeouts do not apply.
    pub async fn connect(settings: Settings, deadline: Option<Instant>) -> Result<Self> {
        let position = format!("cannot connect to Postgres at {}:{}", settings.host, settings.port);
        let unreachable = |cause: String| {
            Error::unavailable(cause)
                .with_fix("check host and port, and that `vpc` and its security groups reach the server")
        };
        let attempt = async {
            let stream = TcpStream::connect((settings.host.as_str(), settings.port))
                .await
                .map_err(|error| unreachable(error.to_string()))?;
            stream.set_nodelay(true)?;
            SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
            Self::log_in(stream, settings, deadline).await
        };
        let result = tokio::time::timeout(CONNECT_TIMEOUT, attempt).await;
        result.unwrap_or_else(|_| Err(unreachable("no answer".into()))).map_err(|error| error.with_context(position))
    }

    async fn log_in(stream: TcpStream, settings: Settings, deadline: Option<Instant>) -> Result<Self> {
        let met_large_row = Arc::<AtomicBool>::default();
        let socket = stream.as_fd().try_clone_to_owned()?.into();
        let mut config = Config::new();
        config.user(&settings.user).dbname(&settings.database).application_name("lakegate");
        if let Some(password) = &settings.password {
            config.password(password);
        }
        let rejected = |error| convert_login_error(error, &settings);
        let (client, server, driver) = if settings.sslmode == SslMode::Disable {
            let socket = CopyCoalescingStream::new(stream, met_large_row.clone());
            let (client, connection) =
                config.ssl_mode(config::SslMode::Disable).connect_raw(socket, NoTls).await.map_err(rejected)?;
            (client, ServerParameters::new(|name| connection.parameter(name)), tokio::spawn(connection))
        } else {
            let tls = tls::Handshake::new(&settings, met_large_row.clone())?;
            // rustls reads 4 kB at a time.
            let socket = BufReader::with_capacity(128 << 10, stream);
            let (client, connection) =
                config.ssl_mode(config::SslMode::Require).connect_raw(socket, tls).await.map_err(rejected)?;
            (client, ServerParameters::new(|name| connection.parameter(name)), tokio::spawn(connection))
        };
        let backend = Backend { driver, cancel_token: client.cancel_token(), socket, settings: settings.clone() };
        Ok(Self { client, settings, met_large_row, backend: BackendGuard(Some(backend)), deadline, server })
    }

    /// A second connection to the same server.
    pub async fn open_another(&self) -> Result<Self> {
        Self::connect(self.settings.clone(), self.deadline).await
    }

    /// Starts a transaction with one snapshot, in which values have the same text on every server.
    pub async fn begin_transaction(&self, read_only: bool) -> Result<()> {
        self.execute(&self.format_begin_statement(read_only)).await.map(drop)
    }

    pub(crate) fn format_begin_statement(&self, read_only: bool) -> String {
        let access = if read_only { "READ ONLY" } else { "" };
        let settings: String =
            self.list_settings().iter().map(|(name, value)| format!("; SET LOCAL {name} = {value}")).collect();
        format!("BEGIN ISOLATION LEVEL REPEATABLE READ {access}{settings}")
    }

    /// Starts a read-only transaction in which each statement takes a new snapshot.
    pub(crate) fn format_begin_read_committed(&self) -> String {
        format!("{}; SET TRANSACTION ISOLATION LEVEL READ COMMITTED", self.format_begin_statement(true))
    }

    /// The server's major version, or 0 if it reported none.
    pub(crate) fn get_major_version(&self) -> u32 {
        self.server.major_version.unwrap_or_default()
    }

    /// The settings for the next statement. The last one of a name applies.
    pub(crate) fn list_settings(&self) -> Vec<ServerSetting> {
        let format_timeouts = |statement_millis: u128, idle_millis: u128| {
            [("statement_timeout", statement_millis), ("idle_in_transaction_session_timeout", idle_millis)]
                .map(|(name, millis)| (name.to_owned(), millis.to_string()))
        };
        let mut settings = Vec::new();
        if self.get_major_version() >= TRANSACTION_TIMEOUT_VERSION {
            settings.push(("transaction_timeout".into(), "0".into()));
        }
        if self.deadline.is_none() {
            settings.extend(format_timeouts(0, 0));
        }
        settings.extend(self.settings.server_settings.iter().cloned());
        settings.extend(FIXED_SETTINGS.map(|(name, value)| (name.into(), value.into())));
        if let Some(deadline) = self.deadline {
            let remaining_millis = deadline.saturating_duration_since(Instant::now()).as_millis().max(1);
            settings.extend(format_timeouts(remaining_millis, remaining_millis + 1000));
        }
        settings
    }

    /// Like [`convert_error`], and names the database's encoding if that is the cause.
    pub(crate) fn convert_error(&self, error: tokio_postgres::Error, sql: &str) -> Error {
        match self.server.encoding.as_deref() {
            Some(encoding) if encoding != "UTF8" && is_encoding_error(&error) => build_encoding_error(encoding),
            _ => convert_error(error, sql),
        }
    }

    /// Commits the open transaction.
    pub async fn commit(&self) -> Result<()> {
        self.execute("COMMIT").await.map(drop)
    }

    /// Runs statements and returns how many rows the last one touched.
    pub async fn execute(&self, sql: &str) -> Result<u64> {
        let messages = self.client.simple_query(sql).await.map_err(|error| self.convert_error(error, sql))?;
        Ok(messages
            .iter()
            .rev()
            .find_map(
                |message| if let SimpleQueryMessage::CommandComplete(rows) = message { Some(*rows) } else { None },
            )
            .unwrap_or_default())
    }

    /// The value of a SQL expression. It travels as JSON, so no statement is prepared and none can collide.
    pub async fn query_value<T: DeserializeOwned>(&self, expression: &str) -> Result<T> {
        self.query_value_after("", expression).await
    }

    /// The same, in one round trip with `statements` that give no rows.
    pub(crate) async fn query_value_after<T: DeserializeOwned>(&self, statements: &str, expression: &str) -> Result<T> {
        let sql = format!("{statements}; SELECT to_json(({expression}))");
        Self::parse_first_value(&self.client.simple_query(&sql).await.map_err(|error| self.convert_error(error, &sql))?)
    }

    /// The JSON in the first row of `messages`, or `null` if there is none.
    pub(crate) fn parse_first_value<T: DeserializeOwned>(messages: &[SimpleQueryMessage]) -> Result<T> {
        let text = messages
            .iter()
            .find_map(|message| if let SimpleQueryMessage::Row(row) = message { row.get(0) } else { None });
        serde_json::from_str(text.unwrap_or("null"))
            .map_err(|error| Error::internal(format!("unexpected response from Postgres at byte {}", error.column())))
    }

    /// Whether the connection was cut because the next row is past [`crate::ROW_LIMIT`].
    pub fn has_oversized_row(&self) -> bool {
        self.met_large_row.load(Relaxed)
    }

    /// Closes a session whose transaction has ended, without waiting for the backend: it holds nothing.
    pub async fn close(mut self) {
        drop(self.client);
        if let Some(backend) = self.backend.0.take() {
            let _ = tokio::time::timeout(Duration::from_secs(1), backend.driver).await;
        }
    }
}
