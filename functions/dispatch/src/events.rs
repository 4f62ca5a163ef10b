//! A run for an EventBridge event.

use lakegate_config::{deployment::Pipeline, file::EventTrigger};
use lakegate_core::{
    Error, Result,
    template::{Piece, Template},
    value::{Scalar, Value, Values},
};
use lakegate_runtime::{Invocation, queue, records};
use lakegate_state::{run::RunId, triggers::RunRequest};

/// Starts or queues the run for one event, and returns the runs that have started.
pub async fn start_event_run(
    invocation: &Invocation<'_>,
    pipeline: &Pipeline,
    trigger: &EventTrigger,
    event: &serde_json::Value,
) -> Result<Vec<RunId>> {
    let metadata = &pipeline.metadata;
    let identity = event["id"].as_str().zip(event["time"].as_str().and_then(|time| time.parse().ok()));
    let (id, time) = identity.ok_or_else(|| Error::invalid("the event has no id and time"))?;
    let params = trigger.params.iter().map(|(name, template)| {
        Ok((name.clone(), render_param(template, event).map_err(|error| error.with_context(format!("event {id}")))?))
    });
    let mut params = metadata.resolve_params(&params.collect::<Result<_>>()?)?;
    params.retain(|name, _| trigger.params.contains_key(name));
    let (cause, period) = (format!("event {id}"), metadata.calendar.find_period_at(time)?);
    let id = records::resolve_run_id(invocation.aws, &metadata.name, time, id).await?;
    let state = records::load_state(invocation.aws, &metadata.name).await?;
    queue::submit_runs(invocation, pipeline, &state, vec![RunRequest { id, time, cause, period, params }]).await
}

fn render_param(template: &Template, event: &serde_json::Value) -> Result<Scalar> {
    let mut values = Values::new();
    for name in template.list_names()? {
        let pointer = name.trim_start_matches("event").replace('.', "/");
        let found = event.pointer(&pointer).filter(|value| !value.is_null());
        let found = found.ok_or_else(|| {
            Error::invalid(format!("it has no `{name}`")).with_fix("make the trigger's pattern require that field")
        })?;
        values.insert(
            name.into(),
            Value::Scalar(serde_json::from_value(found.clone()).unwrap_or_else(|_| found.to_string().into())),
        );
    }
    // A value that stands alone keeps its type.
    if let [Piece::Text(""), Piece::Slot(slot), Piece::Text("")] = &template.parse_pieces()?[..]
        && let Value::Scalar(scalar) = slot.resolve_value(&values)?
    {
        return Ok(scalar);
    }
    template.render(&values).map(Scalar::Text)
}
