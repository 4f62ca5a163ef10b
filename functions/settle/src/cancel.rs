//! Stops the jobs and statements that an ended execution left running.

use lakegate_config::file::Connection;
use lakegate_connector::operation::OperationService;
use lakegate_core::{Result, duration::DurationSeconds};
use lakegate_databricks::{JobsClient, Warehouse, Workspace};
use lakegate_google::{BigQuery, DataprocClient, Google};
use lakegate_runtime::{Invocation, records};
use lakegate_state::run::{OperationKind, OperationState, RemoteOperation, Run};

/// How long a service that cannot be reached keeps a run unsettled.
const CANCELLATION_TIMEOUT: DurationSeconds = DurationSeconds::from_hours(6);

/// Returns a line for each job or statement that could not be cancelled, and will not be tried again.
pub async fn cancel_orphaned_operations(invocation: &Invocation<'_>, run: &Run) -> Result<Vec<String>> {
    let is_recent = run
        .completion
        .as_ref()
        .is_some_and(|completion| DurationSeconds::between(completion.at, invocation.now()) < CANCELLATION_TIMEOUT);
    let running = run
        .steps
        .iter()
        .filter(|step| !step.has_succeeded())
        .flat_map(|step| &step.operations)
        .filter(|operation| matches!(operation.state, OperationState::Running | OperationState::Cancelling));
    let mut result = Ok(Vec::new());
    for operation in running {
        let Some(id) = get_operation_id(operation) else { continue };
        // Noted first, and only while the run is still this attempt's: a retry may be following the job by now.
        let is_orphan = records::update_run(invocation.aws, &run.id, |latest| {
            let same = latest
                .steps
                .iter_mut()
                .flat_map(|step| &mut step.operations)
                .filter(|other| other.token == operation.token);
            let is_orphan = latest.attempt == run.attempt;
            same.filter(|_| is_orphan).for_each(|other| other.state = OperationState::Cancelling);
            Ok(is_orphan)
        });
        if !is_orphan.await? {
            return Ok(Vec::new());
        }
        if let Err(error) = invocation
            .aws
            .secrets
            .retry_with_fresh_secrets(|error| Some(error), async || cancel_operation(invocation, operation, &id).await)
            .await
        {
            tracing::warn!(pipeline = run.id.pipeline, run = run.id.id, id, cause = %error, "cannot cancel");
            if error.kind.is_transient() && is_recent {
                result = Err(error);
            } else if let Ok(lines) = &mut result {
                lines.push(format!(
                    "{} could not be cancelled and may still be running: {}",
                    operation.url.as_ref().unwrap_or(&id),
                    error.message
                ));
            }
        }
    }
    result
}

/// A Dataproc batch's id is known even if the response that held it was lost.
fn get_operation_id(operation: &RemoteOperation) -> Option<String> {
    let is_batch = operation.kind == OperationKind::Job && matches!(operation.connection, Connection::Gcp(_));
    operation.handle.clone().or(is_batch.then(|| DataprocClient::format_batch_id(&operation.token)))
}

async fn cancel_operation(invocation: &Invocation<'_>, operation: &RemoteOperation, id: &str) -> Result<()> {
    let secrets = &invocation.aws.secrets;
    match (&operation.connection, operation.kind) {
        (Connection::Databricks(connection), OperationKind::Job) => {
            JobsClient(Workspace::open(secrets, connection).await?).cancel_operation(id).await
        }
        (Connection::Databricks(connection), OperationKind::Statement) => {
            Warehouse::new(Workspace::open(secrets, connection).await?, connection).cancel_operation(id).await
        }
        (Connection::Gcp(connection), OperationKind::Job) => {
            DataprocClient::new(&Google::open(secrets, connection).await?).await?.cancel_operation(id).await
        }
        (Connection::Gcp(connection), OperationKind::Statement) => {
            BigQuery::new(&Google::open(secrets, connection).await?).await?.cancel_operation(id).await
        }
        // Their statements end with the invocation that sent them, or they run none.
        (
            Connection::Postgres(_)
            | Connection::Trino(_)
            | Connection::Iceberg(_)
            | Connection::Slack(_)
            | Connection::Discord(_)
            | Connection::Sns(_),
            _,
        ) => Ok(()),
    }
}
