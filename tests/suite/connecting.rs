//! Secrets' shapes, TLS, rotation and pgbouncer, against real servers.

use lakegate_config::file::PostgresConnection;
use lakegate_core::{ErrorKind, Result, secret::Secret};
use lakegate_poll::{Event, PollOutcome};
use lakegate_postgres::{Session, Settings};
use lakegate_runtime::Invocation;
use lakegate_tests::{Cluster, get_stack_setting};
use serde_json::json;

use crate::*;

async fn describe_login(secret: &str, connection: &PostgresConnection) -> Result<String> {
    let session =
        Session::connect(Settings::new(&Secret::new("the secret".into(), secret)?, connection)?, None).await?;
    session.query_value("SELECT usename || ' ' || ssl FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE pid = pg_backend_pid()").await
}

async fn with_password(cluster: &Cluster, password: &str) {
    cluster.run_sql(&format!("create role etl login superuser password '{password}'")).await;
    std::fs::write(
        cluster.get_data_directory().join("pg_hba.conf"),
        "host all etl 127.0.0.1/32 scram-sha-256\nhost all postgres 127.0.0.1/32 trust\n",
    )
    .unwrap();
    cluster.stop_server();
    cluster.start_server();
}

#[tokio::test]
async fn every_shape_of_secret_connects_over_verified_tls() {
    let cluster = Cluster::start();
    let (port, password, encoded) = (cluster.port, "p@ss/w#rd+?", "p%40ss%2Fw%23rd%2B%3F");
    let url = format!("postgres://etl:{encoded}@localhost:{port}/postgres");
    let nothing = PostgresConnection::default();
    assert_error(
        &describe_login(&url, &nothing).await.unwrap_err(),
        ErrorKind::AccessDenied,
        &["does not support TLS", "sslmode=disable"],
    );

    cluster.append_config(
        "postgresql.conf",
        &format!(
            "ssl = on\nssl_cert_file = '{}'\nssl_key_file = '{}'",
            get_stack_setting("/server_cert_file"),
            get_stack_setting("/server_key_file")
        ),
    );
    with_password(&cluster, password).await;
    let trusting = PostgresConnection {
        ca: Some(std::fs::read_to_string(get_stack_setting("/ca_file")).unwrap()),
        ..Default::default()
    };
    let placed = PostgresConnection { host: Some("localhost".into()), port: Some(port), ..trusting.clone() };
    let jdbc = format!("jdbc:postgresql://localhost:{port}/postgres");
    for (secret, connection) in [
        (format!("{url}\n"), &trusting),
        (format!("{url}?sslmode=require&sslrootcert={}", get_stack_setting("/ca_file")), &nothing),
        (format!("{jdbc}?user=etl&password={encoded}&ssl=true"), &trusting),
        (json!({"url": jdbc, "user": "etl", "password": password}).to_string(), &trusting),
        (json!({"engine": "postgres", "host": "localhost", "port": port, "username": "etl", "password": password, "dbname": "postgres"}).to_string(), &trusting),
        (json!({"username": "etl", "password": password}).to_string(), &placed),
    ] {
        assert_eq!(describe_login(&secret, connection).await.unwrap(), "etl true");
    }

    for (secret, connection, part) in [
        (format!("{url}?sslmode=require"), &nothing, "also as sslrootcert=FILE in the URL). On Amazon RDS"),
        (url.replace(encoded, "marked-wrong"), &trusting, "password authentication failed"),
        (format!("postgres://etl:12/marked@localhost:{port}/postgres"), &trusting, "percent-encode"),
        ("{username: etl, password: marked}".into(), &trusting, "not valid JSON"),
    ] {
        let error = describe_login(&secret, connection).await.unwrap_err().to_string();
        assert!(error.contains(part) && !error.contains("marked"), "{error}");
    }
}

#[tokio::test]
async fn a_rotated_secret_is_fetched_again() {
    let cluster = Cluster::start();
    with_password(&cluster, "old").await;
    let env = create_source(&cluster, "(id int)", "", "").await;
    // `env.aws` keeps its cache, as a warm function does.
    let poll = async || {
        let invocation = Invocation::new(&env.aws, env.now(), std::time::Duration::from_secs(60));
        lakegate_poll::handle_event(&invocation, &env.deployment(), Event { pipeline: "p".into() }).await.unwrap()
    };
    env.put_secret("db", &cluster.url_as("etl:old")).await;
    assert_eq!(poll().await, PollOutcome::Idle);
    cluster.run_sql("alter role etl password 'new'").await;
    env.put_secret("db", &cluster.url_as("etl:new")).await;
    assert_eq!(poll().await, PollOutcome::Idle);
}

#[tokio::test]
async fn two_pipelines_share_one_pgbouncer_connection_and_leave_it_clean() {
    let cluster = Cluster::start();
    let pooler = cluster.start_pooler().await;
    cluster.run_sql("create type mood as enum ('fine')").await;
    let first = create_source(&cluster, "(id int primary key, mood mood default 'fine')", "", "").await;
    let second = TestDeployment::new(&format_archive_pipeline("", "")).await;
    for env in [&first, &second] {
        env.put_secret("db", &pooler.url).await;
    }
    for id in 1..=3 {
        cluster.run_sql(&format!("insert into t values ({id})")).await;
        assert_eq!(tokio::join!(first.deliver_next_ids(), second.deliver_next_ids()), (vec![id], vec![id]));
    }
    let left = "select name from pg_prepared_statements union all select name from pg_settings where source = 'session' and name in ('row_security', 'statement_timeout', 'jit', 'extra_float_digits')";
    assert_eq!(pooler.connect().await.run_sql(left).await, [""; 0]);
}
