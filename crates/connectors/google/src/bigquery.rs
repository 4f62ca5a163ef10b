//! BigQuery jobs. Each gets an id made from its token, so a lost response never runs a statement twice.

use async_trait::async_trait;
use google_cloud_bigquery_v2::{
    client::{JobService, TableService},
    model::{DataFormatOptions, ErrorProto, GetQueryResultsResponse, Job, Table},
};
use google_cloud_gax::{options::RequestOptionsBuilder, retry_policy::NeverRetry};
use lakegate_connector::operation::{OperationHandle, OperationService, OperationStatus, OperationSubmitter};
use lakegate_core::{
    Error, ErrorKind, Result,
    value::{Scalar, Value},
};
use lakegate_sql::Sql;
use serde_json::json;

use crate::{
    Google,
    error::{self, build_client},
    resolve_endpoint,
};

const SERVICE: &str = "BigQuery";
const DEFAULT_ENDPOINT: &str = "https://bigquery.googleapis.com";
/// Most gates end within this; a slower query is waited for by the state machine.
const WAIT_MILLIS: u32 = 1000;

/// Runs query jobs in one project.
pub struct BigQuery {
    client: JobService,
    google: Google,
}

/// One page of a query's result.
pub type Page = GetQueryResultsResponse;

impl BigQuery {
    /// Creates a client without connecting.
    pub async fn new(google: &Google) -> Result<Self> {
        let address = resolve_endpoint(&google.endpoints.bigquery, DEFAULT_ENDPOINT);
        Ok(Self { client: build_client!(JobService, google, address)?, google: google.clone() })
    }

    fn project(&self) -> &str {
        &self.google.connection.project
    }

    /// The metadata of the quoted `table`, which may be a wildcard table, or `None` if the API has none.
    pub(crate) async fn fetch_table(&self, table: &str) -> Result<Option<Table>> {
        let path = table.replace('`', "");
        let mut parts = path.rsplitn(3, '.');
        let (Some(name), Some(dataset)) = (parts.next(), parts.next()) else { return Ok(None) };
        // An escape sequence.
        if path.contains('\\') {
            return Ok(None);
        }
        let address = resolve_endpoint(&self.google.endpoints.bigquery, DEFAULT_ENDPOINT);
        let request = build_client!(TableService, self.google, address)?.get_table();
        let request = request.set_project_id(parts.next().unwrap_or(self.project())).set_dataset_id(dataset);
        match request.set_table_id(name).send().await.map_err(convert_error) {
            Ok(table) => Ok(Some(table)),
            Err(error) if error.kind.is_transient() => Err(error),
            // INFORMATION_SCHEMA is no dataset, and a role may lack `bigquery.tables.get`. The query reports other causes.
            Err(_) => Ok(None),
        }
    }

    /// A page of a finished job's rows, with timestamps as microseconds.
    pub async fn fetch_page(&self, id: &str, token: &str) -> Result<Page> {
        let (location, job) = split_job_id(id);
        let request = self.client.get_query_results().set_project_id(self.project()).set_job_id(job);
        let request = request.set_location(location).set_page_token(token);
        let options = DataFormatOptions::new().set_use_int64_timestamp(true);
        let page = request.set_format_options(options).send().await.map_err(convert_error)?;
        if page.job_complete == Some(true) {
            Ok(page)
        } else {
            Err(Error::unavailable("BigQuery's result is not ready"))
        }
    }
}

/// A handle is `location/job`: outside the US and the EU, a job is found only with its location.
fn split_job_id(id: &str) -> (&str, &str) {
    id.split_once('/').unwrap_or(("", id))
}

fn build_parameter(index: usize, value: &Value) -> serde_json::Value {
    let (kind, text) = match value {
        Value::Scalar(Scalar::Bool(_)) => ("BOOL", value.to_string()),
        Value::Scalar(Scalar::Integer(_)) => ("INT64", value.to_string()),
        Value::Scalar(Scalar::Number(_)) => ("FLOAT64", value.to_string()),
        Value::Scalar(Scalar::Text(text)) => ("STRING", text.clone()),
        Value::Date(date) => ("DATE", date.to_string()),
        Value::Time(time) => ("TIMESTAMP", time.timestamp().strftime("%Y-%m-%d %H:%M:%S%.f+00:00").to_string()),
    };
    json!({"name": format!("p{index}"), "parameterType": {"type": kind}, "parameterValue": {"value": text}})
}

fn convert_error(error: google_cloud_gax::error::Error) -> Error {
    error::convert_error(SERVICE, &error)
}

#[async_trait(?Send)]
impl OperationSubmitter<Sql> for BigQuery {
    async fn submit_operation(&self, sql: &Sql, token: &str) -> Result<OperationHandle> {
        let (connection, id) = (&self.google.connection, format!("lakegate_{token}"));
        let used = sql.find_used_parameters(lakegate_sql::Dialect::BigQuery)?.into_iter();
        let parameters: Vec<_> = used.map(|(index, value)| build_parameter(index, value)).collect();
        let query = json!({
            "query": sql.text,
            "useLegacySql": false,
            // A cached answer could be from before the data arrived in an external table.
            "useQueryCache": false,
            "parameterMode": if parameters.is_empty() { "" } else { "NAMED" },
            "queryParameters": parameters,
            "maximumBytesBilled": connection.max_bytes_billed,
        });
        let job = json!({"jobReference": {"projectId": self.project(), "jobId": id, "location": connection.location}, "configuration": {"query": query}});
        let job: Job = serde_json::from_value(job).map_err(Error::internal)?;
        let insert = self.client.insert_job().set_project_id(self.project()).set_job(job);
        let location = match insert.send().await {
            Ok(job) => job.job_reference.and_then(|reference| reference.location),
            // "Already Exists: Job project:EU.id"
            Err(error) if error.http_status_code() == Some(409) => error::get_message(&error)
                .split_once(&format!(".{id}"))
                .and_then(|(before, _)| Some(before.rsplit_once(':')?.1.to_owned())),
            Err(error) => {
                let failure = error::convert_error(SERVICE, &error);
                let is_about_query = failure.kind == ErrorKind::InvalidInput && error.http_status_code().is_some();
                return Err(if is_about_query {
                    convert_query_error(&id, "invalidQuery", &error::get_message(&error))
                } else {
                    failure
                });
            }
        };
        Ok(OperationHandle {
            id: format!("{}/{id}", location.or(connection.location.clone()).unwrap_or_default()),
            url: None,
        })
    }
}

#[async_trait(?Send)]
impl OperationService for BigQuery {
    async fn poll_status(&self, id: &str) -> Result<(OperationStatus, Option<String>)> {
        let (location, job) = split_job_id(id);
        let results =
            self.client.get_query_results().set_project_id(self.project()).set_job_id(job).set_location(location);
        // A failed job makes this call fail, so it is not retried.
        match results.set_max_results(0_u32).set_timeout_ms(WAIT_MILLIS).with_retry_policy(NeverRetry).send().await {
            Ok(page) if page.job_complete != Some(true) => return Ok((OperationStatus::Running, None)),
            Ok(page) if page.errors.is_empty() => return Ok((OperationStatus::Succeeded, None)),
            // That may be the job's failure, a warning or an error of this call. The job's status decides.
            _ => {}
        }
        let job = self
            .client
            .get_job()
            .set_project_id(self.project())
            .set_job_id(job)
            .set_location(location)
            .send()
            .await
            .map_err(convert_error)?;
        let status = job.status.filter(|status| status.state == "DONE");
        Ok((
            status.map_or(OperationStatus::Running, |status| {
                status
                    .error_result
                    .map_or(OperationStatus::Succeeded, |error| OperationStatus::Failed(convert_job_error(id, &error)))
            }),
            None,
        ))
    }

    async fn cancel_operation(&self, id: &str) -> Result<()> {
        let (location, job) = split_job_id(id);
        self.client
            .cancel_job()
            .set_project_id(self.project())
            .set_job_id(job)
            .set_location(location)
            .send()
            .await
            .map_err(convert_error)
            .map(drop)
    }
}

/// How messages from BigQuery's analyzer begin. It runs before any row is read.
const ANALYSIS_PREFIXES: [&str; 14] = [
    "Aggregate function ",
    "Cannot query over table ",
    "Column name ",
    "Could not cast literal ",
    "Duplicate column names ",
    "Field name ",
    "Function not found: ",
    "Name ",
    "No matching signature ",
    "SELECT list expression ",
    "Syntax error: ",
    "Table \"",
    "Type not found: ",
    "Unrecognized name: ",
];

fn convert_query_error(id: &str, reason: &str, message: &str) -> Error {
    let text = message.strip_prefix("Query error: ").unwrap_or(message);
    if ANALYSIS_PREFIXES.iter().any(|prefix| text.starts_with(prefix)) {
        let error = ErrorKind::QueryFailed.with_message(format!("BigQuery: {message}"));
        let summary = text.lines().take(2).collect::<String>();
        if text.starts_with("No matching signature ") && summary.contains("TIMESTAMP") && summary.contains("DATE") {
            return error.with_fix(
                "give both sides one type: write {{ date }} beside a DATE, DATETIME({{ period.start }}) beside a DATETIME, \
                 and TIMESTAMP({{ date }}) beside a TIMESTAMP",
            );
        }
        error
    } else {
        Error::withheld(&format!("BigQuery job {id}"), reason)
    }
}

fn convert_job_error(id: &str, error: &ErrorProto) -> Error {
    let message = format!("BigQuery: {}", error.message);
    match error.reason.as_str() {
        "backendError"
        | "internalError"
        | "rateLimitExceeded"
        | "jobBackendError"
        | "jobInternalError"
        | "jobRateLimitExceeded" => Error::unavailable(message),
        "accessDenied" => ErrorKind::AccessDenied
            .with_message(message)
            .with_fix("grant the connection's service account a role that allows this"),
        "notFound" => ErrorKind::NotFound
            .with_message(message)
            .with_fix("check the name, and the connection's project and location"),
        "bytesBilledLimitExceeded" => {
            ErrorKind::QueryFailed.with_message(message).with_fix("narrow the query, or raise `max_bytes_billed`")
        }
        "billingTierLimitExceeded"
        | "duplicate"
        | "quotaExceeded"
        | "resourcesExceeded"
        | "responseTooLarge"
        | "stopped"
        | "timeout" => ErrorKind::QueryFailed.with_message(message),
        reason => convert_query_error(id, reason, &error.message),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_the_message_of_an_analysis_error() {
        assert!(convert_query_error("j", "invalidQuery", "Unrecognized name: nmae at [1:8]").message.contains("nmae"));
    }

    #[test]
    fn withholds_messages_from_evaluation() {
        for message in ["Invalid time string \"secret\"", "int64 overflow: secret + 1", "Query error: secret at [2:1]"]
        {
            assert!(!convert_query_error("j", "invalidQuery", message).to_string().contains("secret"));
        }
    }

    #[test]
    fn job_error_reason_decides_the_kind() {
        let classify = |reason| convert_job_error("j", &ErrorProto::new().set_reason(reason)).kind;
        use ErrorKind::*;
        assert_eq!(
            ["backendError", "accessDenied", "notFound", "quotaExceeded"].map(classify),
            [Unavailable, AccessDenied, NotFound, QueryFailed]
        );
    }

    #[test]
    fn time_parameter_is_sent_in_utc() {
        let parameter = build_parameter(2, &Value::Time("2027-01-01T00:00+01:00[Europe/Paris]".parse().unwrap()));
        assert_eq!(parameter["name"], "p2");
        assert_eq!(parameter["parameterValue"]["value"], "2026-12-31 23:00:00+00:00");
    }
}
