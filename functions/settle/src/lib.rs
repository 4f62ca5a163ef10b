//! Ends runs. It is invoked by an execution's status event and, since those can be lost, by a timer.
//! Every effect is idempotent, so a duplicate or a killed invocation is safe.

mod announce;
mod cancel;
mod capture;
mod clean;
mod completion;
mod followers;
mod removed;
mod rename;
mod sweep;

use lakegate_config::deployment::{Deployment, Route, SettleStep};
use lakegate_core::{Error, Result};
use lakegate_runtime::{Invocation, StepResult, outbox, run_step};
use lakegate_state::{
    pipeline::Message,
    task::{Task, TaskResponse},
};
use serde_json::Value;

/// Handles a status event, the timer or a `notify` step.
pub async fn handle_event(invocation: &Invocation<'_>, deployment: &Deployment, event: Value) -> Result<TaskResponse> {
    if event.get("definition").is_some() {
        return run_notify(invocation, serde_json::from_value(event).map_err(Error::internal)?).await;
    }
    match event["detail"]["executionArn"].as_str() {
        Some(arn) => {
            let detail = &event["detail"];
            let ended_redrive = detail["status"]
                .as_str()
                .is_some_and(|status| status != "RUNNING")
                .then(|| detail["redriveCount"].as_u64().unwrap_or_default() as u32);
            completion::handle_status_event(invocation, deployment, arn, ended_redrive).await?
        }
        None => sweep::sweep_deployment(invocation, deployment).await?,
    }
    Ok(TaskResponse::default())
}

/// The `notify` step is here because this is the function that may read every webhook.
async fn run_notify(invocation: &Invocation<'_>, task: Task) -> Result<TaskResponse> {
    run_step(invocation, task, async |context| {
        let Some(Route::Settle(step)) = context.step.action.route() else {
            return Err(context.build_misrouted_error().into());
        };
        let SettleStep::Notify(notify) = step;
        let message = Message {
            body: lakegate_core::truncate_text(&notify.text.render(&context.values)?, 4000),
            ..Message::default()
        };
        let key = format!("{} {} {}", context.entered.id, context.step.fingerprint, context.entered.attempt);
        outbox::send_once(context, &key, &notify.to, &message).await?;
        Ok(StepResult::default())
    })
    .await
}
