//! Asks a pipeline's source what is new, and starts a run for it. An idle poll is one S3 read and one Postgres connection.

mod abandoned;
mod changes;
mod new_rows;
mod teardown;

use std::time::Duration;

pub use abandoned::drop_abandoned_slot;
use lakegate_config::{
    deployment::{Deployment, Pipeline},
    file::{Connection, PostgresConnection, Trigger},
};
use lakegate_core::{Error, Result};
use lakegate_postgres::{Session, replication::ChangeLimits};
use lakegate_runtime::{Invocation, metrics, records};
use lakegate_state::{
    pipeline::PipelineState,
    run::{Batch, Run},
};
use serde::{Deserialize, Serialize};
pub use teardown::drop_slot_for_teardown;

/// What an invocation keeps for its writes after the last statement.
const DEADLINE_MARGIN: Duration = Duration::from_secs(20);

/// The payload of a poll's schedule.
#[derive(Deserialize)]
pub struct Event {
    pub pipeline: String,
}

/// The result of one poll.
#[derive(Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case", tag = "result", content = "detail")]
pub enum PollOutcome {
    Idle,
    /// Rows are there, but too few or not yet readable.
    Waiting,
    /// A batch is in flight or held.
    Busy,
    /// `lakegate pause` keeps it from claiming a batch.
    Paused,
    Started(String),
    Fault(Error),
}

/// Polls the source of one pipeline.
pub async fn handle_event(invocation: &Invocation<'_>, deployment: &Deployment, event: Event) -> Result<PollOutcome> {
    handle_event_with_limits(invocation, deployment, event, ChangeLimits::default()).await
}

/// Like [`handle_event`], with other `limits` for a `changes` trigger.
pub async fn handle_event_with_limits(
    invocation: &Invocation<'_>,
    deployment: &Deployment,
    event: Event,
    limits: ChangeLimits,
) -> Result<PollOutcome> {
    let pipeline = deployment.get_pipeline(&event.pipeline)?;
    let result = match &pipeline.trigger {
        Some(Trigger::NewRows(source)) => new_rows::poll_new_rows(invocation, deployment, pipeline, source).await,
        Some(Trigger::Changes(settings)) => {
            changes::poll_changes(invocation, deployment, pipeline, settings, limits).await
        }
        Some(Trigger::Schedule(_) | Trigger::After(_) | Trigger::Event(_) | Trigger::NewObject(_)) | None => {
            Err(Error::invalid(format!("`{}` has no `new_rows` or `changes` trigger", event.pipeline)))
        }
    };
    lakegate_postgres::close_dropped_sessions().await;
    result
}

fn get_postgres_connection<'a>(deployment: &'a Deployment, name: &str) -> Result<&'a PostgresConnection> {
    let Some(Connection::Postgres(connection)) = deployment.connections.get(name) else {
        return Err(Error::internal("the trigger's connection is not Postgres"));
    };
    Ok(connection)
}

/// Opens a session whose statements end `margin` before the invocation does.
async fn open_session(
    invocation: &Invocation<'_>,
    connection: &PostgresConnection,
    margin: Duration,
) -> Result<Session> {
    let (secrets, deadline) = (&invocation.aws.secrets, invocation.get_deadline(margin));
    secrets
        .retry_with_fresh_secrets(|error| Some(error), async || Session::open(secrets, connection, deadline).await)
        .await
}

/// Puts the next run in `state`. It starts once that is stored.
fn claim_batch(
    invocation: &Invocation<'_>,
    pipeline: &Pipeline,
    state: &mut PipelineState,
    cause: &str,
    batch: Batch,
    warnings: Vec<String>,
) -> Result<PollOutcome> {
    let (now, metadata) = (invocation.now(), &pipeline.metadata);
    let period = metadata.calendar.find_period_at(now)?;
    (state.claims, state.waiting_since, state.polled) = (state.claims + 1, None, Some(now));
    let id = invocation.aws.generate_run_id(&metadata.name, now, &PipelineState::format_batch_origin(state.claims));
    let run = Run::new(id.clone(), cause.into(), period, metadata.params.clone(), now);
    state.claim = Some(Run { batch: Some(batch), warnings, ..run });
    Ok(PollOutcome::Started(id.to_string()))
}

/// Reports the lag of the stored `state`, and starts the run that this poll claimed.
async fn finish_poll(
    invocation: &Invocation<'_>,
    deployment: &Deployment,
    pipeline: &Pipeline,
    state: PipelineState,
    outcome: PollOutcome,
) -> Result<PollOutcome> {
    metrics::emit_metric(
        &deployment.name,
        &[("Pipeline", pipeline.name())],
        "LagSeconds",
        state.compute_lag(invocation.now()).0 as f64,
        invocation.now(),
    );
    match (&outcome, state.claim) {
        (PollOutcome::Started(id), Some(run)) if *id == run.id.to_string() => {
            tracing::info!(pipeline = pipeline.name(), run = run.id.id, "claimed a batch");
            records::launch_run(invocation.aws, run).await?;
        }
        (PollOutcome::Fault(error), _) => {
            tracing::warn!(pipeline = pipeline.name(), kind = error.kind.name(), cause = %error, "cannot poll")
        }
        _ => {}
    }
    Ok(outcome)
}
