//! The two steps that work on the source table.

mod batch_column;
mod changes;
mod delete;
mod extract;
mod mask_key;
mod narrow;

use lakegate_config::{
    deployment::{ExtractStep, Route},
    file::{Connection, NewRows},
};
use lakegate_core::{Error, Result};
use lakegate_postgres::{Session, SourceTable, replication::ChangeLimits};
use lakegate_runtime::{Invocation, StepContext, StepOutcome, StepResult, records, run_step_after_review};
use lakegate_state::{
    source::SourceChange,
    task::{Task, TaskResponse},
};

/// Runs an `extract` or `delete_rows` step.
pub async fn handle_task(invocation: &Invocation<'_>, task: Task) -> Result<TaskResponse> {
    handle_task_with_limits(invocation, task, ChangeLimits::default()).await
}

/// Like [`handle_task`], with other `limits` for a `changes` trigger.
pub async fn handle_task_with_limits(
    invocation: &Invocation<'_>,
    task: Task,
    limits: ChangeLimits,
) -> Result<TaskResponse> {
    let review = async |context: &StepContext| match get_step(context)? {
        ExtractStep::Extract(source) => narrow::apply_current_settings(context, source).await,
        ExtractStep::ExtractChanges(settings) => changes::apply_current_settings(context, settings).await,
        ExtractStep::DeleteRows(_) => Ok(()),
    };
    let result = run_step_after_review(invocation, task, review, async |context| {
        let result = match get_step(context)? {
            ExtractStep::Extract(config) => run_extract(context, config).await,
            ExtractStep::ExtractChanges(settings) => changes::extract_changes(context, settings, limits).await,
            ExtractStep::DeleteRows(source) => {
                delete::delete_batch_rows(context, source).await.map_err(StepOutcome::from)
            }
        };
        // After a timeout, the next attempt takes smaller slices.
        result.map_err(|outcome| context.convert_statement_timeout(outcome))
    })
    .await;
    lakegate_postgres::close_dropped_sessions().await;
    result
}

fn get_step<'a>(context: &'a StepContext<'_>) -> Result<ExtractStep<'a>> {
    let Some(Route::Extract(step)) = context.step.action.route() else { return Err(context.build_misrouted_error()) };
    Ok(step)
}

async fn run_extract(context: &StepContext<'_>, config: &NewRows) -> Result<StepResult, StepOutcome> {
    let key = mask_key::load_verified_key(context, config).await?;
    let session = open_session(context, config).await?;
    extract::extract_batch(context, &SourceTable::open(&session, config, true).await?.with_mask_key(key), config).await
}

/// Stops the pipeline until `accept` or `resync`, and returns the error for the step.
async fn record_source_change(context: &StepContext<'_>, change: SourceChange) -> Error {
    let result = records::update_state(context.aws, &context.entered.id.pipeline, |state| {
        Ok(state.record_source_change(&change))
    })
    .await;
    result.err().unwrap_or(change.error)
}

async fn open_session(context: &StepContext<'_>, source: &NewRows) -> Result<Session> {
    let Connection::Postgres(connection) = context.get_connection(&source.connection)? else {
        return Err(context.build_misrouted_error());
    };
    Session::open(&context.aws.secrets, connection, context.get_deadline()).await
}
