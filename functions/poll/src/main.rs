use lakegate_poll::Event;

#[derive(serde::Deserialize)]
#[serde(untagged)]
enum Request {
    Schedule(Event),
    /// The EventBridge event of `settle` about an abandoned slot.
    DropSlot {
        detail: Event,
    },
    /// The request of `lakegate destroy`, with a pipeline's name.
    Teardown {
        teardown: String,
    },
}

fn main() -> lakegate_core::Result<()> {
    let deployment = lakegate_runtime::load_bundled_deployment()?;
    lakegate_runtime::serve_invocations(async |invocation, request| match request {
        Request::Schedule(event) => lakegate_poll::handle_event(invocation, &deployment, event).await,
        Request::Teardown { teardown } => lakegate_poll::drop_slot_for_teardown(invocation, &teardown).await,
        Request::DropSlot { detail } => {
            lakegate_poll::drop_abandoned_slot(invocation, &deployment, &detail.pipeline).await
        }
    })
}
