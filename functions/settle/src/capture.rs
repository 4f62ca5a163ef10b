//! Deletes delivered segments, and has `poll` drop the slot of a pipeline that no longer has a `changes` trigger.

use std::collections::{BTreeSet, HashSet};

use lakegate_aws::ObjectMetadata;
use lakegate_config::{deployment::Deployment, file::AlertEvent};
use lakegate_core::{Result, duration::DurationSeconds};
use lakegate_runtime::{Invocation, abandoned, records};
use lakegate_state::{
    abandoned::{AbandonedCapture, SLOT_ABANDONED_EVENT},
    keys,
    pipeline::{Message, PipelineState},
};
use serde_json::json;

/// Lets a deploy finish and `poll` try three times.
const DROP_TIMEOUT: DurationSeconds = DurationSeconds::from_minutes(15);
const ALERT_INTERVAL: DurationSeconds = DurationSeconds::from_days(1);
/// No invocation lasts this long, so an older upload can no longer be committed.
const UPLOAD_TIMEOUT: DurationSeconds = DurationSeconds::from_hours(1);
const PAGE_SIZE: usize = 1000;

/// Does what is due for the slot and the segments of the pipeline `name`, if it has ever captured.
pub async fn sweep_capture(
    invocation: &Invocation<'_>,
    deployment: &Deployment,
    name: &str,
    state: &PipelineState,
) -> Result<()> {
    if state.capture.is_none() {
        return Ok(());
    }
    let mut result = Ok(());
    if !deployment.captures_changes(name) {
        result = abandon_capture(invocation, deployment, name).await;
    } else if state.abandoned_capture.is_some() {
        records::update_state(invocation.aws, name, |state| Ok(state.abandoned_capture.take())).await?;
    }
    for directory in state.former_names.iter().map(String::as_str).chain([name]) {
        while delete_segment_page(invocation, name, directory).await? && !invocation.is_half_spent() {}
    }
    result
}

async fn abandon_capture(invocation: &Invocation<'_>, deployment: &Deployment, name: &str) -> Result<()> {
    let (aws, now) = (invocation.aws, invocation.now());
    let has_elapsed = |since, span| DurationSeconds::between(since, now) >= span;
    let can_drop_slot = records::update_state(aws, name, |state| {
        let Some(capture) = &mut state.capture else { return Ok(false) };
        let progress =
            state.abandoned_capture.get_or_insert(AbandonedCapture { since: now, error: None, alerted: None });
        if has_elapsed(progress.since, deployment.keep_files) {
            capture.expire_segments();
        }
        let can_drop_slot = capture.may_have_slot() && abandoned::can_connect(deployment, capture);
        if capture.may_have_slot()
            && has_elapsed(progress.since, DROP_TIMEOUT)
            && progress.alerted.is_none_or(|alerted| has_elapsed(alerted, ALERT_INTERVAL))
        {
            progress.alerted = Some(now);
            if let Some(error) = abandoned::describe_slot(aws, deployment, name, state) {
                tracing::warn!(pipeline = name, cause = %error, "a replication slot remains");
                let message = Message {
                    title: format!("{name} has left a replication slot"),
                    body: error.message,
                    advice: format!("Fix: {}", error.fix.unwrap_or_default()),
                    links: Vec::new(),
                }
                .with_environment(deployment.environment.as_deref());
                state.enqueue_alert(&list_recipients(deployment, name), &message, now);
            }
        }
        Ok(can_drop_slot)
    });
    if can_drop_slot.await? {
        aws.put_event(SLOT_ABANDONED_EVENT, &json!({"deployment": deployment.name, "pipeline": name})).await?;
    }
    Ok(())
}

/// The pipeline's recipients, or else the file's. A slot can fill the source's disk, so failing those, every pipeline's.
fn list_recipients(deployment: &Deployment, name: &str) -> Vec<String> {
    let own = deployment.pipelines.get(name).into_iter();
    let all_alerts = deployment.pipelines.values().flat_map(|pipeline| &pipeline.metadata.alert);
    let choices: [BTreeSet<&String>; 3] = [
        own.flat_map(|pipeline| pipeline.metadata.get_recipients(AlertEvent::Failed)).collect(),
        deployment.alert.iter().flat_map(|alert| &alert.to).collect(),
        all_alerts.flat_map(|alert| &alert.to).collect(),
    ];
    choices.into_iter().find(|recipients| !recipients.is_empty()).into_iter().flatten().cloned().collect()
}

/// Deletes the oldest objects in `directory` that the state does not list and never will. Returns whether more may follow.
async fn delete_segment_page(invocation: &Invocation<'_>, name: &str, directory: &str) -> Result<bool> {
    let aws = invocation.aws;
    let objects =
        aws.objects().list_objects(&aws.store.format_url(&keys::format_segment_prefix(directory)), PAGE_SIZE).await?;
    if objects.is_empty() {
        return Ok(false);
    }
    // The state is read after the listing, so it has every listed segment that is committed.
    let PipelineState { capture: Some(capture), reconcile, .. } = records::load_state(aws, name).await? else {
        return Ok(false);
    };
    let undelivered_keys: HashSet<&String> = capture.segments.iter().map(|segment| &segment.key).collect();
    let is_obsolete = |object: &&ObjectMetadata| {
        let is_stale = DurationSeconds::between(object.modified, invocation.now()) > UPLOAD_TIMEOUT;
        !undelivered_keys.contains(&object.key)
            && keys::parse_segment_number(&object.key)
                .filter(|number| !reconcile.needs_segment(*number, invocation.now()))
                .is_some_and(|number| number < capture.next_segment_number || (is_stale && capture.stop.is_some()))
    };
    let urls: Vec<_> = objects.iter().filter(is_obsolete).map(|object| aws.store.format_url(&object.key)).collect();
    let has_more = urls.len() == PAGE_SIZE;
    aws.objects().delete_objects(urls).await?;
    Ok(has_more)
}
