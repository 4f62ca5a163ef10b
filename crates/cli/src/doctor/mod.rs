//! `doctor`: tries, with the caller's credentials, all that the file names. It only reads.

mod changes;
mod file_check;
mod load;
mod markers;

use std::time::Duration;

use jiff::Timestamp;
use lakegate_columnar::CollectingSink;
use lakegate_config::{
    deployment::{Action, Deployment, Pipeline, Step},
    file::{Connection, NewRows, Rule},
};
use lakegate_connector::engine::SqlEngine;
use lakegate_connector::source::{BatchSource, ChangeStatus};
use lakegate_core::{
    Error, ErrorKind, Result,
    error::Cause,
    location::{ObjectUrl, WorkspacePath},
    template::Template,
    value::{Value, Values},
};
use lakegate_databricks::{JobsClient, Workspace};
use lakegate_google::{DataprocClient, Google, SUBJECT_MAPPING};
use lakegate_postgres::{MaskKey, RowDeleter, Session, SourceTable};
use lakegate_quality::Scope;
use lakegate_query::TableCheck;
use lakegate_runtime::records;
use lakegate_sql::{Sql, SqlWriter};
use lakegate_state::{pipeline::PipelineState, progress::PartialResults, run::RunId};
use serde::Serialize;
use tokio::time::Instant;

use crate::{
    check::live::LiveRunner,
    client::DeploymentClient,
    local_secrets::LocalSecrets,
    output::{self, ExitStatus, Output, colorize_word, indent_lines},
};

/// Long enough for a stopped warehouse to start.
const QUERY_TIMEOUT: Duration = Duration::from_secs(300);

/// Starts the advice about anything that was not tried.
const NOT_CHECKED: &str = "not checked";
const KEYLESS_REASON: &str = "keyless access belongs to the function's role, so it cannot be tried from here";

#[derive(Serialize)]
struct Diagnosis {
    subject: String,
    /// ok, advice or problem.
    state: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<Error>,
}

struct Doctor<'a> {
    client: &'a DeploymentClient,
    output: Output,
    results: Vec<Diagnosis>,
    /// Connections that failed, so that what uses them does not repeat the problem.
    broken: Vec<&'a String>,
    claimed_targets: Vec<load::ClaimedTarget<'a>>,
}

/// `lakegate doctor`.
pub async fn run_doctor(mut deployment: Deployment, output: Output) -> Result<ExitStatus> {
    let local_secrets = LocalSecrets::attach_to(&mut deployment.connections)?;
    let (mut client, sign_in_error) = match DeploymentClient::connect(deployment.clone()).await {
        Err(error)
            if !local_secrets.is_empty()
                && (error.kind == ErrorKind::AccessDenied || error.cause == Some(Cause::MissingCredentials)) =>
        {
            (DeploymentClient::create_offline(deployment), Some(error))
        }
        client => (client?, None),
    };
    local_secrets.add_to_store(&mut client.aws.secrets);
    let client = &client;
    let mut doctor = Doctor { client, output, results: Vec::new(), broken: Vec::new(), claimed_targets: Vec::new() };
    if let Some(error) = sign_in_error {
        doctor.record_diagnosis("AWS".into(), Err(Error { cause: Some(Cause::MissingCredentials), ..error }));
    }
    for (name, connection) in &client.deployment.connections {
        let result = doctor.diagnose_connection(connection).await;
        doctor.broken.extend(result.is_err().then_some(name));
        doctor
            .record_diagnosis(format!("connection {name}"), result.map(|()| describe_unchecked_connection(connection)));
    }
    let topics = lakegate_statemachine::list_all_alarm_topics(&client.deployment);
    for (name, connection) in &client.deployment.connections {
        if let Connection::Sns(sns) = connection
            && topics.contains(&sns.topic)
            && !doctor.broken.contains(&name)
        {
            doctor.record_diagnosis(format!("alarms to {name}"), client.aws.diagnose_alarm_topic(&sns.topic).await);
        }
    }
    for pipeline in client.deployment.pipelines.values() {
        doctor.record_marker_diagnosis(pipeline).await;
        for step in pipeline.list_leaves() {
            if step.action.list_connections().iter().any(|name| doctor.broken.contains(name)) {
                continue;
            }
            let subject = format!("{}: {}", pipeline.name(), step.id);
            if let Action::ExtractChanges(settings) = &step.action {
                doctor.record_capture_diagnoses(&subject, pipeline, settings).await;
            } else if let Action::Load(load) = &step.action {
                doctor.record_load_diagnoses(&subject, pipeline, load).await;
            } else {
                let result = doctor.diagnose_step(pipeline, step).await;
                doctor.record_diagnosis(subject, result);
            }
        }
    }
    let problems = doctor.results.iter().filter(|result| result.state == "problem").count();
    let errors = doctor.results.iter().flat_map(|result| &result.error);
    let unchecked_count = errors.filter(|error| error.message.starts_with(NOT_CHECKED)).count();
    output.print_result(&doctor.results, || {
        let summary = if problems == 0 { "No problems.".into() } else { format!("{problems} problem(s).") };
        if unchecked_count == 0 { summary } else { format!("{summary} {unchecked_count} {NOT_CHECKED}.") }
    });
    Ok(ExitStatus::from_success(problems == 0))
}

impl Doctor<'_> {
    /// `Ok(Some(_))` is advice: it works, and could be better.
    fn record_diagnosis(&mut self, subject: String, result: Result<Option<Error>>) {
        let (state, error) = match result {
            Ok(None) => ("ok", None),
            Ok(advice) => ("advice", advice),
            Err(error) if error.cause == Some(Cause::MissingCredentials) => {
                ("advice", Some(error.with_context(NOT_CHECKED)))
            }
            Err(error) => ("problem", Some(error)),
        };
        let error = error.map(|error| error.with_environment(self.client.deployment.environment.as_deref()));
        if !self.output.json {
            output::print_stdout(format!(
                "{} {subject}\n{}",
                colorize_word(state, 8),
                error.as_ref().map(|error| indent_lines(error, 9)).unwrap_or_default()
            ));
        }
        self.results.push(Diagnosis { subject, state, error });
    }

    async fn diagnose_connection(&self, connection: &Connection) -> Result<()> {
        let aws = &self.client.aws;
        match connection {
            Connection::Slack(hook) | Connection::Discord(hook) => {
                lakegate_notify::parse_webhook_url(&aws.secrets.get_secret(&hook.secret).await?).map(drop)
            }
            Connection::Sns(sns) => aws.get_topic_attributes(&sns.topic).await.map(drop),
            Connection::Gcp(gcp) if gcp.secret.is_some() => {
                Google::open(&aws.secrets, gcp).await?.get_auth_headers().await.map(drop)
            }
            Connection::Gcp(_) => Ok(()),
            Connection::Iceberg(iceberg) => self.diagnose_catalog(iceberg).await,
            Connection::Databricks(databricks) => {
                Workspace::open(&aws.secrets, databricks).await?.require_access().await
            }
            Connection::Postgres(_) | Connection::Trino(_) => self.run_any_sql(connection).await,
        }
    }

    async fn run_any_sql(&self, connection: &Connection) -> Result<()> {
        let engine = lakegate_query::open_engine(&self.client.aws.secrets, connection).await?;
        collect_result(&engine, &Sql { text: "SELECT 1 AS one".into(), ..Sql::default() }).await.map(drop)
    }

    async fn diagnose_step(&self, pipeline: &Pipeline, step: &Step) -> Result<Option<Error>> {
        let (aws, values) = (&self.client.aws, build_sample_values(pipeline)?);
        let connection = step.action.list_connections().first().map(|name| &self.client.deployment.connections[*name]);
        let bucket =
            async |url: &Template| aws.objects().require_bucket(&ObjectUrl::parse_s3(url.fixed_prefix())?.bucket).await;
        match (&step.action, connection) {
            (_, Some(Connection::Gcp(gcp))) if gcp.secret.is_none() => {
                return Ok(Some(
                    build_unchecked_advice(KEYLESS_REASON)
                        .with_fix(format!("try it with `lakegate run`. A role's ARN can exceed Google's 127 bytes, so map `google.subject` to `{SUBJECT_MAPPING}`")),
                ));
            }
            (Action::Extract(source) | Action::DeleteRows(source), Some(Connection::Postgres(postgres))) => {
                let session = Session::open(&aws.secrets, postgres, Instant::now() + QUERY_TIMEOUT).await?;
                let result = self
                    .diagnose_source(pipeline, &session, source, matches!(step.action, Action::DeleteRows(_)))
                    .await;
                drop(session);
                lakegate_postgres::close_dropped_sessions().await;
                return result;
            }
            (Action::Archive(destination), _) => bucket(&destination.to).await?,
            (Action::Land(land), Some(Connection::Databricks(databricks))) => {
                Workspace::open(&aws.secrets, databricks)
                    .await?
                    .require_landing(&WorkspacePath::parse(land.to.fixed_prefix())?)
                    .await?;
            }
            (Action::DatabricksJob(job), Some(Connection::Databricks(databricks))) => {
                let jobs = JobsClient(Workspace::open(&aws.secrets, databricks).await?);
                return Ok(build_unused_parameter_advice(&jobs.find_unused_parameters(job).await?));
            }
            (Action::DataprocBatch(_), Some(Connection::Gcp(gcp))) => {
                DataprocClient::new(&Google::open(&aws.secrets, gcp).await?).await?.require_access().await?
            }
            (Action::Query(query), Some(connection)) => {
                if let Some(save) = &query.save {
                    bucket(&save.to).await?;
                }
                let engine = lakegate_query::open_engine(&aws.secrets, connection).await?;
                let Ok(sql) = SqlWriter::new(engine.dialect(), &values).render_statement(&query.sql) else {
                    return Ok(Some(build_untested_advice()));
                };
                match try_without_rows(&engine, sql).await {
                    // An earlier step may be what creates the table.
                    Err(error)
                        if pipeline.list_leaves()[0].id != step.id
                            && matches!(error.kind, ErrorKind::NotFound | ErrorKind::QueryFailed) =>
                    {
                        return Ok(Some(error));
                    }
                    result => drop(result?),
                }
            }
            (Action::Execute(_), Some(connection)) => {
                self.run_any_sql(connection).await?;
                return Ok(Some(build_unchecked_advice(
                    "the connection runs SQL, but the step's own SQL writes, so it was not sent",
                )));
            }
            (Action::Ready(ready), _) if ready.marker.is_some() => {
                let Some(Ok(marker)) = ready.marker.as_ref().map(|marker| marker.render(&values)) else {
                    return Ok(Some(build_untested_advice()));
                };
                match connection {
                    Some(Connection::Gcp(gcp)) => drop(
                        Google::open(&aws.secrets, gcp)
                            .await?
                            .get_creation_time(&ObjectUrl::parse(&marker, &["gs"])?)
                            .await?,
                    ),
                    _ => bucket(&Template(marker)).await?,
                }
            }
            (Action::Ready(ready), Some(connection)) => {
                return self
                    .diagnose_table(
                        connection,
                        &ready.table,
                        &ready.filter,
                        &ready.rules,
                        &values,
                        pipeline.metadata.calendar.get_zone()?,
                    )
                    .await;
            }
            (Action::Check(check), Some(connection)) => {
                return self
                    .diagnose_table(
                        connection,
                        &check.table,
                        &check.filter,
                        &check.rules,
                        &values,
                        pipeline.metadata.calendar.get_zone()?,
                    )
                    .await;
            }
            (Action::Check(check), None) => {
                if let Some(quarantine) = &check.quarantine {
                    bucket(&quarantine.to).await?;
                }
                let of = check.of.as_ref().ok_or_else(|| Error::internal(format!("`{}` has no input", step.id)))?;
                return self.diagnose_file_check(pipeline, check, of, &values).await;
            }
            (Action::ForEach(each), Some(connection)) => {
                let mut advice = None;
                for item in &each.items {
                    let values =
                        values.clone().into_iter().chain([("item".into(), Value::Scalar(item.clone()))]).collect();
                    let result = self
                        .diagnose_table(
                            connection,
                            &each.check.table,
                            &each.check.filter,
                            &each.check.rules,
                            &values,
                            pipeline.metadata.calendar.get_zone()?,
                        )
                        .await;
                    advice = advice.or(result.map_err(|error| error.with_context(item))?);
                }
                return Ok(advice);
            }
            (Action::Notify(_), _) => return Ok(Some(build_unchecked_advice("`doctor` sends no message"))),
            (Action::Reconcile(_), _) => {
                let advice = build_unchecked_advice(
                    "no rows were compared; the source and the targets are diagnosed under the pipeline that loads them",
                );
                return Ok(Some(advice.with_fix(format!("try it with `lakegate run {}`", pipeline.name()))));
            }
            (Action::Parallel(_), _) => return Err(Error::internal(format!("`{}` is not a leaf step", step.id))),
            (
                Action::Extract(_)
                | Action::ExtractChanges(_)
                | Action::DeleteRows(_)
                | Action::Land(_)
                | Action::Load(_)
                | Action::DatabricksJob(_)
                | Action::DataprocBatch(_)
                | Action::Query(_)
                | Action::Execute(_)
                | Action::Ready(_)
                | Action::ForEach(_),
                _,
            ) => {
                return Err(Error::internal(format!("`{}` has a connection of the wrong kind", step.id)));
            }
        }
        Ok(None)
    }

    /// Before the first deploy there is no bucket, and so no checkpoint.
    async fn load_state(&self, pipeline: &Pipeline) -> Result<PipelineState> {
        match records::load_state(&self.client.aws, pipeline.name()).await {
            Err(error) if error.kind == ErrorKind::NotFound || error.cause == Some(Cause::MissingCredentials) => {
                Ok(PipelineState::default())
            }
            state => state,
        }
    }

    async fn diagnose_source(
        &self,
        pipeline: &Pipeline,
        session: &Session,
        config: &NewRows,
        deletes: bool,
    ) -> Result<Option<Error>> {
        let source = SourceTable::open(session, config, true).await?;
        if deletes {
            RowDeleter::new(&source).await?;
            let (deployment, aws) = (&self.client.deployment, &self.client.aws);
            return lakegate_postgres::require_no_other_reader(
                &source,
                deployment,
                pipeline,
                aws,
                Instant::now() + QUERY_TIMEOUT,
            )
            .await
            .map(|()| build_destroyed_values_advice(config));
        }
        let advice = source.run_diagnostics().await?;
        let state = self.load_state(pipeline).await?;
        if let Some(name) = config.get_mask_secret()
            && let Some(key) = MaskKey::load(&self.client.aws.secrets, Some(name)).await?
            && let Some(change) = lakegate_postgres::detect_key_change(&state, name, &key.compute_id())
        {
            return Err(change
                .error
                .with_fix("restore the secret; or run `lakegate resync`, which hashes every row with the new key"));
        }
        lakegate_postgres::verify_steps(&source, pipeline)?;
        let poll_result = match state.find_permanent_change() {
            Some(change) => Err(change.error.clone()),
            None => {
                source.poll_changes(&state, 1).await.and_then(|poll_result| poll_result.map_err(|change| change.error))
            }
        };
        match poll_result.map_err(|error| self.client.deployment.add_resolution(pipeline.name(), error))?.status {
            ChangeStatus::Lagging => Ok(Some(
                ErrorKind::HorizonStuck.with_message("new rows are waiting: the standby is behind the checkpoint"),
            )),
            ChangeStatus::Blocked(cause) => {
                Ok(Some(ErrorKind::HorizonStuck.with_message(format!("new rows are waiting: {cause}"))))
            }
            ChangeStatus::Nothing | ChangeStatus::Rows(_) => Ok(advice),
        }
    }

    /// Reads the table's columns, fits the rules to them, and has the engine plan their query. No row is scanned.
    async fn diagnose_table(
        &self,
        connection: &Connection,
        table: &Option<Template>,
        filter: &Option<Template>,
        rules: &[Rule],
        values: &Values,
        zone: jiff::tz::TimeZone,
    ) -> Result<Option<Error>> {
        let engine = lakegate_query::open_engine(&self.client.aws.secrets, connection).await?;
        let Some(Ok(table)) = table.as_ref().map(|table| SqlWriter::new(engine.dialect(), values).render_table(table))
        else {
            return Ok(Some(build_untested_advice()));
        };
        let scope = Scope {
            dialect: engine.dialect(),
            table,
            filter: filter.as_ref(),
            rules,
            values,
            zone,
            now: Timestamp::now(),
        };
        let runner = LiveRunner { engine, deadline: (Instant::now() + QUERY_TIMEOUT).into() };
        let (check, mut known) =
            (TableCheck { runner: &runner, scope: &scope, samples: None }, PartialResults::default());
        let plan = async {
            check.load_columns(&mut known).await?;
            check.build_plan(&mut known).await
        };
        let queries = match plan.await {
            Err(error) if error.cause == Some(Cause::MissingTemplateValue) => return Ok(Some(build_untested_advice())),
            plan => plan?.list_queries(),
        };
        for query in queries {
            try_without_rows(&runner.engine, query).await?;
        }
        Ok(None)
    }
}

fn build_unused_parameter_advice(names: &[&str]) -> Option<Error> {
    let reference = ["{{job.parameters.", names.first()?, "}}"].concat();
    Some(Error::invalid(format!("no task of the job receives the parameter `{}`", names.join("` or `"))).with_fix(
        format!("in Databricks, add {reference} to the task's parameters: script and JAR tasks get no others"),
    ))
}

fn build_destroyed_values_advice(config: &NewRows) -> Option<Error> {
    let names: Vec<&str> = config.mask.keys().map(String::as_str).collect();
    (!names.is_empty()).then(|| {
        Error::invalid(format!("`delete_rows` destroys the original values of the masked `{}`", names.join("`, `")))
            .with_fix("if you need them, remove `delete_rows`")
    })
}

fn build_unchecked_advice(reason: &str) -> Error {
    Error::invalid(reason).with_context(NOT_CHECKED)
}

fn build_untested_advice() -> Error {
    build_unchecked_advice("it depends on a value that only a run has")
}

/// Advice for a connection to which [`Doctor::diagnose_connection`] sends no request.
fn describe_unchecked_connection(connection: &Connection) -> Option<Error> {
    let reason = match connection {
        Connection::Slack(_) | Connection::Discord(_) => {
            "the secret holds a webhook's URL, but `doctor` sends no message"
        }
        Connection::Gcp(gcp) if gcp.secret.is_none() => KEYLESS_REASON,
        Connection::Gcp(_)
        | Connection::Sns(_)
        | Connection::Iceberg(_)
        | Connection::Databricks(_)
        | Connection::Postgres(_)
        | Connection::Trino(_) => return None,
    };
    Some(build_unchecked_advice(reason))
}

fn build_sample_values(pipeline: &Pipeline) -> Result<Values> {
    let (metadata, now) = (&pipeline.metadata, Timestamp::now());
    metadata.build_run_values(
        &RunId::new("", &metadata.name, now, "").id,
        &metadata.calendar.find_period_at(now)?,
        &metadata.params,
    )
}

async fn try_without_rows(engine: &SqlEngine, sql: Sql) -> Result<CollectingSink> {
    collect_result(engine, &Sql { text: format!("SELECT * FROM ({}\n) AS tried LIMIT 0", sql.text), ..sql }).await
}

async fn collect_result(engine: &SqlEngine, sql: &Sql) -> Result<CollectingSink> {
    let mut result = CollectingSink::default();
    engine.read_result(sql, Instant::now() + QUERY_TIMEOUT, &mut result).await.map(|()| result)
}
