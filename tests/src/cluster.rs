//! A Postgres server of one test's own, since an open transaction holds back a whole cluster.

use std::{
    net::TcpListener,
    path::{Path, PathBuf},
    process::{Child, Command},
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use tempfile::TempDir;
use tokio_postgres::{Client, NoTls, SimpleQueryMessage};

use crate::get_stack_setting;

pub struct Cluster {
    pub port: u16,
    version: u32,
    directory: TempDir,
}

/// A port that no other call returns. It is below the ephemeral range, where any connection could take it meanwhile.
pub fn find_free_port() -> u16 {
    static CALL_COUNT: AtomicU32 = AtomicU32::new(0);
    let next_port = || (10_000 + (std::process::id() % 20 * 1000 + CALL_COUNT.fetch_add(1, Relaxed)) % 20_000) as u16;
    std::iter::repeat_with(next_port).find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

fn copy_directory(from: &Path, to: &Path) {
    assert!(Command::new("cp").arg("-a").args([from, to]).status().unwrap().success());
}

impl Cluster {
    pub fn start() -> Self {
        Self::of_version(17)
    }

    pub fn of_version(version: u32) -> Self {
        Self::with_settings(version, "")
    }

    pub fn with_logical_wal(version: u32) -> Self {
        Self::with_settings(version, "wal_level = logical")
    }

    fn with_settings(version: u32, settings: &str) -> Self {
        let cluster = Self { port: find_free_port(), version, directory: TempDir::new().unwrap() };
        cluster
            .run_tool("initdb", &["--no-sync", "--auth=trust", "--username=postgres", "--encoding=UTF8", "--locale=C"]);
        cluster.append_config("postgresql.conf", "listen_addresses = '127.0.0.1'\nunix_socket_directories = ''\nfsync = off\nautovacuum = off\nshared_buffers = 16MB\nmax_prepared_transactions = 2");
        cluster.append_config("postgresql.conf", settings);
        cluster.start_server();
        cluster
    }

    pub fn start_standby(&self) -> Self {
        let standby = Self { port: find_free_port(), version: self.version, directory: TempDir::new().unwrap() };
        standby.run_tool(
            "pg_basebackup",
            &[
                "--no-sync",
                "--checkpoint=fast",
                "--write-recovery-conf",
                "-D",
                &standby.get_data_directory().to_string_lossy(),
                "-d",
                &self.url(),
            ],
        );
        standby.start_server();
        standby
    }

    /// Starts PgBouncer in transaction mode, with one server connection.
    pub async fn start_pooler(&self) -> Pooler {
        let (settings, port) = (self.get_data_directory().join("pgbouncer.ini"), find_free_port());
        let ini = format!(
            "[databases]\npostgres = host=127.0.0.1 port={} user=postgres\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\n\
             unix_socket_dir =\nauth_type = any\npool_mode = transaction\ndefault_pool_size = 1\n",
            self.port
        );
        std::fs::write(&settings, ini).unwrap();
        let mut pooler = Pooler {
            url: self.url().replace(&self.port.to_string(), &port.to_string()),
            process: Command::new(get_stack_setting("/pgbouncer")).arg(&settings).arg("--quiet").spawn().unwrap(),
        };
        while std::net::TcpStream::connect(("127.0.0.1", port)).is_err() {
            assert_eq!(pooler.process.try_wait().unwrap(), None, "pgbouncer did not start");
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        pooler
    }

    pub fn get_data_directory(&self) -> PathBuf {
        self.directory.path().join("data")
    }

    pub fn append_config(&self, file: &str, lines: &str) {
        let path = self.get_data_directory().join(file);
        std::fs::write(&path, std::fs::read_to_string(&path).unwrap() + lines + "\n").unwrap();
    }

    fn build_command(&self, program: &str) -> Command {
        let mut command =
            Command::new(Path::new(get_stack_setting(&format!("/postgres_bin/{}", self.version))).join(program));
        command.env("PGDATA", self.get_data_directory()).current_dir(self.directory.path());
        command
    }

    pub fn run_tool(&self, program: &str, arguments: &[&str]) {
        let output = self.build_command(program).args(arguments).output().unwrap();
        let log = std::fs::read_to_string(self.directory.path().join("log")).unwrap_or_default();
        assert!(output.status.success(), "{program}: {}\n{log}", String::from_utf8_lossy(&output.stderr));
    }

    pub fn start_server(&self) {
        self.run_tool("pg_ctl", &["start", "--wait", "--timeout=300", "--log=log", "-o", &format!("-p {}", self.port)]);
    }

    pub fn stop_server(&self) {
        self.run_tool("pg_ctl", &["stop", "--wait", "--timeout=300", "--mode=fast"]);
    }

    /// Copies the data directory, as a disk snapshot does.
    pub fn take_snapshot(&self) -> TempDir {
        let snapshot = TempDir::new().unwrap();
        self.stop_server();
        copy_directory(&self.get_data_directory(), &snapshot.path().join("data"));
        self.start_server();
        snapshot
    }

    /// The cluster keeps its identifier and its timeline, and its transaction ids go back.
    pub fn restore_snapshot(&self, snapshot: &TempDir) {
        self.stop_server();
        std::fs::remove_dir_all(self.get_data_directory()).unwrap();
        copy_directory(&snapshot.path().join("data"), &self.get_data_directory());
        self.start_server();
    }

    pub async fn consume_transaction_ids(&self, count: u32) {
        self.run_sql(&format!(
            "do $$ begin for i in 1..{count} loop perform pg_current_xact_id(); commit; end loop; end $$"
        ))
        .await;
    }

    pub async fn count_lakegate_backends(&self) -> usize {
        self.run_sql("select pid from pg_stat_activity where application_name = 'lakegate'").await.len()
    }

    pub fn url(&self) -> String {
        self.url_as("postgres")
    }

    pub fn url_as(&self, user: &str) -> String {
        format!("postgres://{user}@127.0.0.1:{}/postgres?sslmode=disable", self.port)
    }

    pub async fn connect(&self) -> Db {
        Db::connect(&self.url()).await
    }

    /// Runs SQL on a connection of its own, and returns the first column.
    pub async fn run_sql(&self, sql: &str) -> Vec<String> {
        self.connect().await.run_sql(sql).await
    }

    pub async fn catch_up_with(&self, primary: &Self) {
        let position = primary.run_sql("checkpoint; select pg_current_wal_lsn()").await.remove(0);
        let sql = format!("select where pg_last_wal_replay_lsn() >= '{position}'");
        // The replay can cancel this query too, as a recovery conflict.
        while self.connect().await.0.execute(&sql, &[]).await.ok() != Some(1) {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // It may have been stopped by the test.
        let _ = self.build_command("pg_ctl").args(["stop", "--wait", "--mode=immediate"]).output();
    }
}

pub struct Pooler {
    pub url: String,
    process: Child,
}

impl Pooler {
    pub async fn connect(&self) -> Db {
        Db::connect(&self.url).await
    }
}

impl Drop for Pooler {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

pub struct Db(pub Client);

impl Db {
    async fn connect(url: &str) -> Self {
        let (client, connection) = tokio_postgres::connect(url, NoTls).await.unwrap();
        tokio::spawn(connection);
        Self(client)
    }

    pub async fn run_sql(&self, sql: &str) -> Vec<String> {
        let messages = self
            .0
            .simple_query(sql)
            .await
            .unwrap_or_else(|error| panic!("{error:?} in {}", lakegate_core::truncate_text(sql, 300)));
        let first = |message: &SimpleQueryMessage| {
            if let SimpleQueryMessage::Row(row) = message {
                Some(row.get(0).unwrap_or("NULL").to_owned())
            } else {
                None
            }
        };
        messages.iter().filter_map(first).collect()
    }
}
