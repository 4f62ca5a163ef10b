//! Starts runs for ticks, events and markers. A run's id comes from its cause, so one delivered twice runs once.

mod events;
mod marker_store;
mod markers;
mod ticks;

use futures::StreamExt;
use lakegate_config::{
    deployment::{Deployment, Pipeline},
    file::Trigger,
};
use lakegate_core::Result;
use lakegate_runtime::{Invocation, metrics, records};
use lakegate_state::run::RunId;
pub use marker_store::MarkerStore;
use serde::Deserialize;

/// A pipeline's own schedule names it, its rule adds the event, and the timer sends neither.
#[derive(Default, Deserialize)]
pub struct Event {
    pub pipeline: Option<String>,
    pub event: Option<serde_json::Value>,
}

/// Returns the runs that it started.
pub async fn handle_event(invocation: &Invocation<'_>, deployment: &Deployment, event: Event) -> Result<Vec<String>> {
    let pipelines = match &event.pipeline {
        Some(name) => vec![deployment.get_pipeline(name)?],
        None => deployment.pipelines.values().collect(),
    };
    let dispatched =
        futures::stream::iter(pipelines).map(|pipeline| dispatch_pipeline(invocation, deployment, pipeline, &event));
    // One pipeline's fault must not keep the others from their ticks.
    let results: Vec<Result<Vec<RunId>>> = dispatched.buffered(8).collect().await;
    Ok(results.into_iter().collect::<Result<Vec<_>>>()?.iter().flatten().map(ToString::to_string).collect())
}

async fn dispatch_pipeline(
    invocation: &Invocation<'_>,
    deployment: &Deployment,
    pipeline: &Pipeline,
    event: &Event,
) -> Result<Vec<RunId>> {
    if event.event.is_none() && lakegate_runtime::renaming::is_rename_pending(invocation.aws, pipeline).await? {
        return Ok(Vec::new());
    }
    let result = match (&pipeline.trigger, &event.event) {
        (Some(Trigger::Schedule(schedule)), None) => {
            ticks::start_due(invocation, deployment, pipeline, schedule, event.pipeline.is_some()).await
        }
        (Some(Trigger::Event(trigger)), Some(event)) if pipeline.enabled => {
            events::start_event_run(invocation, pipeline, trigger, event).await
        }
        (Some(Trigger::NewObject(trigger)), None) if pipeline.enabled && event.pipeline.is_some() => {
            markers::poll_markers(invocation, deployment, pipeline, trigger).await
        }
        (
            None
            | Some(
                Trigger::Schedule(_)
                | Trigger::Event(_)
                | Trigger::After(_)
                | Trigger::NewObject(_)
                | Trigger::NewRows(_)
                | Trigger::Changes(_),
            ),
            _,
        ) => {
            return Ok(Vec::new());
        }
    };
    let (name, now) = (pipeline.name(), invocation.now());
    match &result {
        Ok(runs) => runs.iter().for_each(|run| tracing::info!(pipeline = name, run = run.id, "dispatched")),
        Err(error) => tracing::warn!(pipeline = name, kind = error.kind.name(), cause = %error, "cannot dispatch"),
    }
    let lag = records::update_state(invocation.aws, name, |state| {
        state.record_fault(&pipeline.metadata, result.as_ref().err(), now);
        Ok(state.compute_lag(now))
    })
    .await?;
    if pipeline.enabled {
        metrics::emit_metric(&deployment.name, &[("Pipeline", name)], "LagSeconds", lag.0 as f64, now);
    }
    result
}
