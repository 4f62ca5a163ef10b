//! Delivers the messages and events that a pipeline owes. Nothing that goes wrong here changes a run.

use indexmap::IndexMap;
use lakegate_config::file::Connection;
use lakegate_core::{Error, ErrorKind, Result, duration::DurationSeconds};
use lakegate_state::pipeline::{Message, OutboxContent, OutboxEntry};

use crate::{Invocation, StepContext, records};

/// After this a message is old news. Until then a missing secret or a dead webhook can still be fixed.
const MESSAGE_TTL: DurationSeconds = DurationSeconds::from_days(1);
const BUS: &str = "the event bus";
const OUTCOME_EVENT: &str = "Lakegate Run Outcome";

/// Queues a step's message, unless `key` has been announced, and tries to deliver it now.
pub async fn send_once(context: &StepContext<'_>, key: &str, recipients: &[String], message: &Message) -> Result<()> {
    let (pipeline, now) = (&context.definition.pipeline.name, context.invocation.now());
    records::update_state(context.aws, pipeline, |state| {
        if state.mark_announced(key) {
            state.enqueue_alert(recipients, message, now);
        }
        Ok(())
    })
    .await?;
    let is_ours =
        |content: &OutboxContent| matches!(content, OutboxContent::Message { to, .. } if recipients.contains(to));
    flush_outbox(context.invocation, pipeline, &context.definition.connections, is_ours).await
}

/// Sends each entry that `select` picks and no other invocation has leased, oldest first.
pub async fn flush_outbox(
    invocation: &Invocation<'_>,
    pipeline: &str,
    connections: &IndexMap<String, Connection>,
    select: impl Fn(&OutboxContent) -> bool,
) -> Result<()> {
    let aws = invocation.aws;
    let entries: Vec<OutboxEntry> = records::update_state(aws, pipeline, |state| {
        let now = invocation.now();
        let free = state
            .outbox
            .iter_mut()
            .filter(|entry| select(&entry.content) && entry.leased_until.is_none_or(|until| until <= now));
        Ok(free
            .map(|entry| {
                entry.leased_until = Some(invocation.get_expiry());
                entry.clone()
            })
            .collect())
    })
    .await?;
    let mut down: Vec<&str> = Vec::new();
    for entry in &entries {
        let to = if let OutboxContent::Message { to, .. } = &entry.content { to.as_str() } else { BUS };
        // Later entries for a channel that is down wait too, and so keep their order.
        let result = if down.contains(&to) || invocation.is_half_spent() {
            None
        } else {
            Some(
                aws.secrets
                    .retry_with_fresh_secrets(
                        |error| Some(error),
                        async || deliver_entry(invocation, entry, connections).await,
                    )
                    .await,
            )
        };
        let mut is_settled = result.is_some();
        if let Some(Err(error)) = &result {
            tracing::warn!(pipeline, to, cause = %error, "a message could not be sent");
            // A webhook that rejects for good must not be asked again: Discord bans callers that do.
            is_settled = error.kind == ErrorKind::InvalidInput && to != BUS;
            down.extend((!is_settled).then_some(to));
        }
        let is_stale = to != BUS && DurationSeconds::between(entry.queued, invocation.now()) > MESSAGE_TTL;
        records::update_state(aws, pipeline, |state| {
            match &result {
                Some(Ok(())) => drop(state.delivery_errors.remove(to)),
                Some(Err(error)) => drop(state.delivery_errors.insert(to.into(), error.clone())),
                None => {}
            }
            state.outbox.retain(|other| other.id != entry.id || !(is_settled || is_stale));
            state.outbox.iter_mut().filter(|other| other.id == entry.id).for_each(|other| other.leased_until = None);
            Ok(())
        })
        .await?;
    }
    Ok(())
}

async fn deliver_entry(
    invocation: &Invocation<'_>,
    entry: &OutboxEntry,
    connections: &IndexMap<String, Connection>,
) -> Result<()> {
    match &entry.content {
        OutboxContent::Event(detail) => invocation.aws.put_event(OUTCOME_EVENT, detail).await,
        OutboxContent::Message { to, message } => {
            let connection =
                connections.get(to).ok_or_else(|| Error::invalid(format!("the connection `{to}` is gone")))?;
            lakegate_notify::send_message(invocation.aws, connection, message).await
        }
    }
}
