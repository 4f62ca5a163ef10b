//! `init`: a pipeline file to start from, its schema for editors, and the commands that create its secrets.

use std::{io::Write, path::Path};

use lakegate_config::{Document, file::Connection};
use lakegate_core::{Error, Result};
use serde_json::json;

use crate::{
    compile,
    local_secrets::format_variable_name,
    output::{ExitStatus, Output},
};

const SCHEMA_FILE: &str = "lakegate.schema.json";

/// A starter pipeline file.
#[derive(Clone, Copy, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Template {
    /// New Postgres rows are checked and copied to S3
    Archive,
    /// New Postgres rows go to S3 and Databricks, a job aggregates them, and the result is checked
    Orders,
    /// A Trino partition is checked, and a breach alerts Slack
    EventsGate,
    /// A Dataproc batch starts once BigQuery has the day's data
    DailyRollup,
    /// The tables of a Postgres publication are checked, and kept equal in Iceberg
    Mirror,
}

/// `lakegate init`.
pub fn write_template(path: &Path, template: Template, name: String, output: Output) -> Result<ExitStatus> {
    let body = match template {
        Template::Archive => include_str!("../templates/archive.yaml"),
        Template::Orders => include_str!("../templates/orders.yaml"),
        Template::EventsGate => include_str!("../templates/events_gate.yaml"),
        Template::DailyRollup => include_str!("../templates/daily_rollup.yaml"),
        Template::Mirror => include_str!("../templates/mirror.yaml"),
    };
    let body =
        body.replace("name: shop\n", &format!("name: {name}\n")).replace("secret: shop/", &format!("secret: {name}/"));
    let text = format!("# yaml-language-server: $schema=./{SCHEMA_FILE}\n{body}");
    let deployment = Document::parse(path, text.clone())?.compile_deployment(None)?;
    let created = std::fs::File::create_new(path).and_then(|mut file| file.write_all(text.as_bytes()));
    created.map_err(|error| {
        Error::invalid(format!("cannot create {}: {error}", path.display())).with_fix("name another file with -f")
    })?;
    std::fs::write(path.with_file_name(SCHEMA_FILE), compile::schema_text())?;
    let commands: Vec<String> = deployment.connections.values().filter_map(create_secret).collect();
    output.print_result(&json!({"file": path, "secrets": commands}), || {
        let engines = deployment.connections.iter().filter(|(_, connection)| connection.dialect().is_some());
        let variables = engines.map(|(name, _)| format_variable_name(name)).collect::<Vec<_>>().join(", ");
        let commands = commands.join("\n  ");
        format!("Wrote {}. Put your own names in it. To run it on this machine, set {variables} and run `lakegate dev`.\nTo deploy it, create its secrets:\n\n  {commands}\n\nThen run `lakegate doctor` and `lakegate deploy`.", path.display())
    });
    Ok(ExitStatus::Success)
}

fn create_secret(connection: &Connection) -> Option<String> {
    let value = match connection {
        Connection::Postgres(_) => "'postgres://USER:PASSWORD@HOST:5432/DATABASE'",
        Connection::Databricks(_) => r#"'{"host": "https://WORKSPACE.cloud.databricks.com", "token": "TOKEN"}'"#,
        Connection::Trino(_) => r#"'{"url": "https://HOST:443", "user": "USER", "password": "PASSWORD"}'"#,
        Connection::Gcp(_) => "file://service-account-key.json",
        Connection::Iceberg(_) => r#"'{"client_id": "CLIENT_ID", "client_secret": "CLIENT_SECRET"}'"#,
        Connection::Slack(_) => "'https://hooks.slack.com/services/…'",
        Connection::Discord(_) => "'https://discord.com/api/webhooks/…'",
        Connection::Sns(_) => return None,
    };
    Some(format!("aws secretsmanager create-secret --name {} --secret-string {value}", connection.secret()?))
}
