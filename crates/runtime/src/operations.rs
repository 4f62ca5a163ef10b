//! Submit and follow, for every job and every statement that outlives an invocation.
//!
//! The token is on record before anything is sent, so whatever is retried finds the same work again.

use lakegate_config::file::AlertEvent;
use lakegate_connector::operation::{OperationHandle, OperationService, OperationStatus, OperationSubmitter};
use lakegate_core::{Error, ErrorKind, Result, compute_digest, duration::DurationSeconds};
use lakegate_state::{
    pipeline::Message,
    resume::describe_resolution,
    run::{OperationKind, OperationState, RemoteOperation},
};

use crate::{StepContext, StepOutcome, StepResult, outbox, records};

const MAX_POLL_INTERVAL: DurationSeconds = DurationSeconds::from_minutes(1);

/// Runs the step's job to its end.
pub async fn run_job<R>(
    context: &StepContext<'_>,
    connection: &str,
    service: &impl OperationSubmitter<R>,
    request: &R,
) -> Result<StepResult, StepOutcome> {
    let attempt = context.entered.attempt;
    loop {
        let jobs = context.get_step_record().operations;
        let mut job = match jobs.last() {
            Some(job @ RemoteOperation { state: OperationState::Failed(error), .. }) if !job.is_lost() => {
                let failures = jobs.iter().filter(|job| job.attempt == attempt).count();
                if job.attempt == attempt && failures > context.step.retries.unwrap_or_default() as usize {
                    return Err(add_job_link(error.clone(), job).into());
                }
                register_operation(context, OperationKind::Job, OperationState::Running, connection, None, jobs.len())
                    .await?
                    .0
            }
            Some(job) => job.clone(),
            None => {
                register_operation(context, OperationKind::Job, OperationState::Running, connection, None, 0).await?.0
            }
        };
        let id = submit_once(context, service, request, &mut job).await?;
        let status = poll_operation_status(context, service, &id, &mut job).await;
        announce_submission(context, &job).await?;
        match status? {
            OperationStatus::Running => return Err(wait_or_cancel(context, service, &id, &mut job).await?),
            OperationStatus::Succeeded => {
                return Ok(StepResult::default().with_value("id", id).with_value("url", job.url.unwrap_or_default()));
            }
            OperationStatus::Failed(_) => {}
        }
    }
}

/// Puts a new piece of remote work on record, unless another invocation has done so since `known` were seen.
/// Also returns whether this call did.
pub async fn register_operation(
    context: &StepContext<'_>,
    kind: OperationKind,
    state: OperationState,
    connection: &str,
    purpose: Option<&str>,
    known: usize,
) -> Result<(RemoteOperation, bool)> {
    let connection = context.get_connection(connection)?;
    context
        .update_run(|run| {
            if let Some(other) = context.find_own_record(run)?.operations.get(known) {
                return Ok((other.clone(), false));
            }
            run.tokens += 1;
            let operation = RemoteOperation {
                kind,
                purpose: purpose.map(Into::into),
                token: compute_digest(&[
                    &context.aws.store.bucket,
                    &run.id.to_string(),
                    &context.step.id,
                    &run.tokens.to_string(),
                ]),
                attempt: run.attempt,
                connection: connection.clone(),
                handle: None,
                url: None,
                state: state.clone(),
            };
            context.find_own_record(run)?.operations.push(operation.clone());
            Ok((operation, true))
        })
        .await
}

/// Stores `operation` in the step's record.
pub async fn save_operation(context: &StepContext<'_>, operation: &RemoteOperation) -> Result<()> {
    context
        .update_step_record(|record| {
            record
                .operations
                .iter_mut()
                .filter(|other| other.token == operation.token)
                .for_each(|other| *other = operation.clone())
        })
        .await
}

/// Records the state of `remote`, even if the attempt has ended meanwhile: only this invocation knows it.
pub async fn record_state(context: &StepContext<'_>, operation: &RemoteOperation, state: OperationState) -> Result<()> {
    records::update_run(context.aws, &context.entered.id, |run| {
        let all = run.steps.iter_mut().flat_map(|step| &mut step.operations);
        all.filter(|other| other.token == operation.token).for_each(|other| other.state = state.clone());
        Ok(())
    })
    .await
}

/// The service's id for the work, submitting it first if that is not known.
pub async fn submit_once<R>(
    context: &StepContext<'_>,
    service: &(impl OperationSubmitter<R> + ?Sized),
    request: &R,
    operation: &mut RemoteOperation,
) -> Result<String> {
    if let Some(id) = &operation.handle {
        return Ok(id.clone());
    }
    let OperationHandle { id, url } = service.submit_operation(request, &operation.token).await?;
    (operation.handle, operation.url) = (Some(id.clone()), url);
    if let Err(error) = save_operation(context, operation).await {
        // The execution was stopped meanwhile, and `settle` could not know what to cancel.
        if error.kind == ErrorKind::Superseded && context.get_run().completion.is_some() {
            service.cancel_operation(&id).await?;
            record_state(context, operation, OperationState::Cancelling).await?;
        }
        return Err(error);
    }
    Ok(id)
}

/// Asks the service for an operation's status. Fails with `OutcomeUnknown` if the service has no record of it.
pub async fn poll_operation_status(
    context: &StepContext<'_>,
    service: &(impl OperationService + ?Sized),
    id: &str,
    operation: &mut RemoteOperation,
) -> Result<OperationStatus> {
    let (status, url) = match service.poll_status(id).await {
        // Databricks removes a statement about 12 hours after it ends, and a run after 60 days. Users can delete jobs.
        Err(error) if error.kind == ErrorKind::NotFound => {
            let error = ErrorKind::OutcomeUnknown
                .with_message(format!("{id} was submitted, and its status is no longer available: {}", error.message));
            operation.state = OperationState::Failed(error.clone());
            save_operation(context, operation).await?;
            return Err(error.with_fix(describe_resolution(&context.entered.id, &context.step.id)));
        }
        result => result?,
    };
    operation.url = url.or(operation.url.take());
    match &status {
        OperationStatus::Running if operation.is_lost() => operation.state = OperationState::Running,
        OperationStatus::Running => {}
        OperationStatus::Succeeded => operation.state = OperationState::Succeeded,
        OperationStatus::Failed(error) => {
            // A cancellation that an earlier attempt requested is no failure of this one.
            if operation.state != OperationState::Cancelling {
                operation.attempt = context.entered.attempt;
            }
            operation.state = OperationState::Failed(error.clone());
        }
    }
    save_operation(context, operation).await?;
    Ok(status)
}

/// For work that is still running: waits, or cancels it once the step's time is up.
pub async fn wait_or_cancel(
    context: &StepContext<'_>,
    service: &(impl OperationService + ?Sized),
    id: &str,
    operation: &mut RemoteOperation,
) -> Result<StepOutcome> {
    if !context.is_overdue() {
        return Ok(context.compute_backoff(MAX_POLL_INTERVAL));
    }
    service.cancel_operation(id).await?;
    (operation.state, operation.attempt) = (OperationState::Cancelling, context.entered.attempt);
    save_operation(context, operation).await?;
    Err(add_job_link(context.build_timeout_error(), operation))
}

fn add_job_link(error: Error, operation: &RemoteOperation) -> Error {
    match &operation.url {
        Some(url) => {
            Error { message: format!("{}\n{url}", lakegate_core::truncate_text(&error.message, 1500)), ..error }
        }
        None => error,
    }
}

/// Sends the `submitted` message, once a job.
async fn announce_submission(context: &StepContext<'_>, job: &RemoteOperation) -> Result<()> {
    let (header, run) = (&context.definition.pipeline, &context.entered);
    let recipients = header.get_recipients(AlertEvent::Submitted);
    if recipients.is_empty() || context.get_progress::<String>()? == job.token {
        return Ok(());
    }
    let message = Message {
        title: format!("{} submitted {} for {}", header.name, context.step.id, run.period.format_label()),
        body: run.get_row_count().map(lakegate_core::format_row_count).unwrap_or_default(),
        advice: String::new(),
        links: job
            .url
            .iter()
            .map(|url| ("Job".into(), url.clone()))
            .chain([("Execution".into(), context.aws.executions.format_console_url(run))])
            .collect(),
    }
    .with_environment(header.environment.as_deref());
    outbox::send_once(context, &job.token, recipients, &message).await?;
    context.update_progress(|token: &mut String| token.clone_from(&job.token)).await
}
