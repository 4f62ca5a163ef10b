//! Ends the runs of pipelines that are no longer in the deployment, and cleans up after them.

use std::collections::BTreeSet;

use futures::StreamExt;
use lakegate_config::deployment::Deployment;
use lakegate_core::Result;
use lakegate_runtime::{Invocation, abandoned, effects::apply_effect, outbox, records, renaming};
use lakegate_state::{
    keys,
    pipeline::{Message, PipelineState},
    run::{Outcome, Run},
    transition::{Effect, RunEvent},
};

use crate::{cancel, capture, clean, sweep::Marker};

/// The pipelines outside `deployment` that still have open runs, files, segments, a slot or unsent alerts.
pub async fn find_pipelines(
    invocation: &Invocation<'_>,
    deployment: &Deployment,
    markers: &[Marker],
) -> Result<BTreeSet<String>> {
    let aws = invocation.aws;
    let mut names: BTreeSet<String> = markers.iter().map(|(id, ..)| id.pipeline.clone()).collect();
    // A run has a marker until its pipeline has a state, so without a removed state there are no other files.
    let removed_names = abandoned::list_removed_pipelines(aws, deployment).await?;
    if !removed_names.is_empty() {
        for prefix in [keys::FILES, keys::CHANGES] {
            names.extend(aws.objects().list_directories(&aws.store.format_url(prefix), None, usize::MAX).await?);
        }
    }
    let reads = futures::stream::iter(removed_names.iter().filter(|name| !names.contains(*name))).map(async |name| {
        let is_unfinished = |state: PipelineState| {
            !state.outbox.is_empty() || state.capture.is_some_and(|capture| capture.may_have_slot())
        };
        // The sweep of an unreadable state reports it, without keeping back the other pipelines.
        records::load_state(aws, name).await.map_or(true, is_unfinished).then(|| name.clone())
    });
    let unfinished_names: Vec<Option<String>> = reads.buffered(16).collect().await;
    names.extend(unfinished_names.into_iter().flatten());
    names.retain(|name| !deployment.pipelines.contains_key(name));
    Ok(names)
}

/// Ends the open runs of the removed pipeline `name`, and cleans up when due.
pub async fn sweep_pipeline(
    invocation: &Invocation<'_>,
    deployment: &Deployment,
    name: &str,
    markers: &[Marker],
    has_pending_rename: bool,
) -> Result<()> {
    let (aws, now) = (invocation.aws, invocation.now());
    if renaming::is_former_name(aws, name).await {
        // A crash can leave markers behind, and until a rename is complete they list the runs to move.
        return if has_pending_rename { Ok(()) } else { renaming::close_markers(aws, name).await };
    }
    // A pipeline that has only just disappeared can be the source of that rename.
    let is_reserved = deployment.has_current_or_former_name(name)
        || (has_pending_rename && records::load_state(aws, name).await?.removed_at.is_none());
    // During a deploy, a new pipeline can run before this function knows of it.
    if is_reserved || aws.executions.has_state_machine(name).await? {
        return Ok(());
    }
    let state = records::update_state(aws, name, |state| {
        state.removed_at.get_or_insert(now);
        Ok(state.clone())
    })
    .await?;
    let mut results = Vec::new();
    for marker in markers.iter().filter(|(id, ..)| id.pipeline == name) {
        results.push(end_run(invocation, deployment, marker).await);
    }
    results.push(capture::sweep_capture(invocation, deployment, name, &state).await);
    results.push(outbox::flush_outbox(invocation, name, &deployment.connections, |_| true).await);
    results.push(clean::clean_when_due(invocation, deployment, name, &state).await);
    results.into_iter().collect()
}

async fn end_run(invocation: &Invocation<'_>, deployment: &Deployment, (id, attempt, _): &Marker) -> Result<()> {
    let aws = invocation.aws;
    let abort_run = |slot: &mut Option<Run>| {
        let Some(run) = slot else { return Ok(None) };
        run.apply_event(RunEvent::PipelineRemoved, invocation.now()).map(|effects| Some((run.clone(), effects)))
    };
    if let Some((run, effects)) = aws.store.update_record(&keys::format_run_key(id), abort_run).await? {
        let title = format!("{} was removed while {id} was unfinished", id.pipeline);
        let mut message = Message { title, ..Message::default() }.with_environment(deployment.environment.as_deref());
        let recipients = deployment.alert.as_ref().map_or(&[][..], |alert| &alert.to);
        for effect in &effects {
            match effect {
                Effect::CancelOperations => {
                    message.body = deployment
                        .add_environment(&cancel::cancel_orphaned_operations(invocation, &run).await?.join("\n"))
                }
                Effect::Announce => {
                    records::update_state(aws, &id.pipeline, |state| {
                        if state.mark_announced(&format!("{id} {}", run.attempt))
                            && run.get_completion()?.outcome == Outcome::Failed
                        {
                            state.enqueue_alert(recipients, &message, invocation.now());
                        }
                        Ok(())
                    })
                    .await?
                }
                effect => apply_effect(invocation, &run, effect).await?,
            }
        }
    }
    aws.objects().delete_object(&aws.store.format_url(&keys::format_open_key(id, *attempt))).await
}
