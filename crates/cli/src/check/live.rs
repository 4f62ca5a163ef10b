//! A table that the CLI queries itself.

use std::{cell::Cell, time::Duration};

use async_trait::async_trait;
use jiff::{Timestamp, tz::TimeZone};
use lakegate_aws::SecretStore;
use lakegate_columnar::{CollectingSink, RecordBatchSink};
use lakegate_config::{
    deployment::Deployment,
    file::{Connection, Covers, Rule, Samples},
    period::{Calendar, Period},
};
use lakegate_connector::engine::SqlEngine;
use lakegate_core::{Error, ErrorKind, Result, template::Template, value::Values};
use lakegate_quality::{Column, RuleEvaluator, Scope};
use lakegate_query::{QueryRunner, TableCheck};
use lakegate_sql::{Dialect, Sql, SqlWriter};
use lakegate_state::{progress::PartialResults, report::CheckReport};
use tokio::time::Instant;

use crate::{
    arguments::{GlobalOptions, TableArguments},
    client::DeploymentClient,
    interrupt,
    local_secrets::{LocalSecrets, format_variable_name, infer_connection},
};

/// That of a step.
const DEFAULT_TIMEOUT: Duration = Duration::from_hours(12);

/// An engine whose queries an interrupt cancels.
pub struct LiveRunner {
    pub engine: SqlEngine,
    pub deadline: Cell<Instant>,
}

impl LiveRunner {
    /// Opens the connection `name`. AWS is used only if the environment lacks its secret.
    pub async fn open(name: &str, connection: &Connection, deployment: Option<&Deployment>) -> Result<Self> {
        let mut connection = connection.clone();
        if connection.dialect().is_none() {
            return Err(Error::invalid(format!("`{name}` is a {} connection, which runs no SQL", connection.kind()))
                .with_fix("name a postgres, trino, databricks or gcp connection"));
        }
        let (local, variable) =
            (LocalSecrets::attach_to([(&name.to_owned(), &mut connection)])?, format_variable_name(name));
        let mut secrets = match (connection.secret(), deployment.filter(|_| local.is_empty())) {
            (None, _) => {
                return Err(Error::invalid(format!(
                    "`{name}` has keyless access, which belongs to the functions' roles"
                ))
                .with_fix(format!("set {variable} to a service-account key")));
            }
            (Some(secret), Some(deployment)) => {
                let client = DeploymentClient::connect(deployment.clone()).await.map_err(|error| {
                    let fix = format!(
                        "set {variable} to what the secret `{secret}` would hold; or, to read it from Secrets Manager, {}",
                        error.fix.clone().unwrap_or_default()
                    );
                    error.with_context(format!("{variable} is not set")).with_fix(fix)
                })?;
                client.aws.secrets
            }
            (Some(_), None) => SecretStore::new(&lakegate_aws::build_offline_config()),
        };
        local.add_to_store(&mut secrets);
        let engine = lakegate_query::open_engine(&secrets, &connection).await?;
        Ok(Self { engine, deadline: Cell::new(Instant::now() + DEFAULT_TIMEOUT) })
    }
}

#[async_trait(?Send)]
impl QueryRunner for LiveRunner {
    type Error = Error;

    fn add_context(error: Error, context: &str) -> Error {
        error.with_context(context)
    }

    fn engine(&self) -> &SqlEngine {
        &self.engine
    }

    fn get_deadline(&self) -> Instant {
        self.deadline.get()
    }

    async fn run_query(&self, _: &str, sql: &Sql, sink: &mut dyn RecordBatchSink) -> Result<()> {
        let interrupted = Box::pin(interrupt::wait_for_interrupt());
        interrupt::track_query(self.engine.read_result_until(sql, self.get_deadline(), interrupted, sink)).await
    }
}

/// The table that `--connection`, `--table`, `--where` and `--date` select.
pub struct LiveTable {
    pub runner: LiveRunner,
    /// The quoted name.
    pub table: String,
    pub filter: Option<Template>,
    pub values: Values,
    pub zone: TimeZone,
}

impl LiveTable {
    /// Reads the connection's settings and secret. No statement is sent.
    pub async fn open(project: &GlobalOptions, arguments: &TableArguments) -> Result<Self> {
        let (Some(name), Some(table)) = (&arguments.connection, &arguments.table) else {
            return Err(Error::invalid("no table is named").with_fix("pass --connection and --table"));
        };
        let (runner, timezone) = match project.read_document() {
            Err(error) if error.kind == ErrorKind::NotFound && project.has_default_file() => {
                let connection = infer_connection(name)?.ok_or_else(|| build_undefined_error(name))?;
                (LiveRunner::open(name, &connection, None).await?, None)
            }
            document => {
                let (deployment, timezone) = document?.compile_connections(project.env.as_deref())?;
                let connection = deployment.connections.get(name).ok_or_else(|| {
                    let names: Vec<&str> = deployment.connections.keys().map(String::as_str).collect();
                    let fix =
                        if names.is_empty() { "add it".into() } else { format!("use one of {}", names.join(", ")) };
                    Error::invalid(format!("{} has no connection `{name}`", project.file.display())).with_fix(fix)
                })?;
                (LiveRunner::open(name, connection, Some(&deployment)).await?, timezone)
            }
        };
        let (zone, values) = build_date_values(timezone, arguments.date.as_deref())?;
        let table = SqlWriter::new(runner.engine.dialect(), &values).render_table(&Template(table.clone()))?;
        Ok(Self { runner, table, filter: arguments.filter.clone().map(Template), values, zone })
    }

    /// The dialect of the table's engine.
    pub fn dialect(&self) -> Dialect {
        self.runner.engine.dialect()
    }

    /// The selected rows, with `rules`.
    pub fn build_scope<'a>(&'a self, rules: &'a [Rule]) -> Scope<'a> {
        let (table, zone, now) = (self.table.clone(), self.zone.clone(), Timestamp::now());
        Scope { dialect: self.dialect(), table, filter: self.filter.as_ref(), rules, values: &self.values, zone, now }
    }

    /// The whole result of `sql`.
    pub async fn run_query(&self, sql: &Sql) -> Result<CollectingSink> {
        self.runner.collect_result("", sql).await
    }

    /// Every column of the table.
    pub async fn load_columns(&self) -> Result<Vec<Column>> {
        let check = TableCheck { runner: &self.runner, scope: &self.build_scope(&[]), samples: Some(&Samples::All) };
        Ok(check.load_columns(&mut PartialResults::default()).await?.to_vec())
    }

    /// Measures and evaluates `rules`.
    pub async fn evaluate_rules(&self, rules: &[Rule]) -> Result<CheckReport> {
        let (scope, mut known) = (self.build_scope(rules), PartialResults::default());
        let check = TableCheck { runner: &self.runner, scope: &scope, samples: None };
        let measurements = check.measure_rules(&check.build_plan(&mut known).await?, &mut known).await?;
        RuleEvaluator { at: scope.now, allow_empty: false, history: None }.build_report(&scope, &measurements)
    }
}

/// The zone `timezone` (default: UTC), and the template values for the day or hour `date` (default: today).
pub fn build_date_values(timezone: Option<String>, date: Option<&str>) -> Result<(TimeZone, Values)> {
    let covers = if date.is_some_and(|date| date.contains(':')) { Covers::CurrentHour } else { Covers::CurrentDay };
    let calendar = Calendar { timezone: timezone.unwrap_or("UTC".into()), covers, cron: None };
    let period: Period = calendar.resolve_period(date, Timestamp::now())?;
    Ok((calendar.get_zone()?, calendar.build_period_values(&period)?))
}

fn build_undefined_error(name: &str) -> Error {
    let variable = format_variable_name(name);
    Error::invalid(format!("the connection `{name}` is not defined: there is no lakegate.yaml, and {variable} holds no Postgres or Trino URL"))
        .with_fix(format!(
            "set {variable} to postgres://USER:PASSWORD@HOST/DATABASE or jdbc:trino://HOST:443/CATALOG?user=USER; \
             for other connections, list them under `connections` in lakegate.yaml"
        ))
}
