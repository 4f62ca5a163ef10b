//! Makes the batch. Parts get names unique to their invocation; conditional writes of manifests pick the winners.

use futures::{StreamExt, TryStreamExt};
use lakegate_config::file::NewRows;
use lakegate_connector::source::{BatchSource, ChangeStatus};
use lakegate_core::{Error, Result, compute_digest, to_json};
use lakegate_postgres::replication::DEFAULT_SLICE_MB;
use lakegate_runtime::{PartWriter, StepContext, StepOutcome, StepResult, records};
use lakegate_state::{
    keys,
    pipeline::PipelineState,
    progress::{SlicePlan, StepProgress},
    run::Batch,
    source::{BatchRange, Manifest, Slice},
};

use crate::batch_column::BatchColumnSink;

const MIN_SLICE_MB: u64 = 16;

/// Reads the run's range from `source`, in slices of about `config.slice_mb`.
pub async fn extract_batch(
    context: &StepContext<'_>,
    source: &dyn BatchSource,
    config: &NewRows,
) -> Result<StepResult, StepOutcome> {
    let store = &context.aws.store;
    // After a change of the source this slice is left unread, and the step resolves the range again.
    let Some(range) = resolve_range(context, source).await? else { return Ok(StepResult::default()) };
    let planned = Some(context.get_progress::<SlicePlan>()?).filter(|slice_plan| !slice_plan.slices.is_empty());
    let key = |slice_plan: &SlicePlan, name: &str| {
        let plan = compute_digest(&[&to_json(&range), &to_json(slice_plan), &context.entered.attempt.to_string()]);
        format!("{}extract/{}/{name}.json", keys::format_files_prefix(&context.entered.id), &plan[..16])
    };
    if let Some(index) = context.slice {
        // After a rewrite this slice is left unread, and the step plans again.
        let usable = planned.as_ref().filter(|slice_plan| source.is_plan_valid(slice_plan));
        if let Some((slice_plan, slice)) =
            usable.and_then(|slice_plan| Some((slice_plan, slice_plan.slices.get(index)?)))
        {
            let key = key(slice_plan, &format!("slice-{index}"));
            if store.get_record::<Manifest>(&key).await?.is_none() {
                store.create_record(&key, read_slice(context, source, config, &range, slice).await?).await?;
            }
        }
        return Ok(StepResult::default());
    }

    let mut whole = None;
    if let Some(slice_plan) = planned {
        let reads = futures::stream::iter(0..slice_plan.slices.len())
            .map(async |index| store.get_record::<Manifest>(&key(&slice_plan, &format!("slice-{index}"))).await);
        let slices: Vec<Option<Manifest>> = reads.buffered(16).try_collect().await?;
        let missing: Vec<usize> = (0..slices.len()).filter(|index| slices[*index].is_none()).collect();
        if missing.is_empty() {
            let mut manifest = Manifest::default();
            slices.into_iter().flatten().for_each(|slice| manifest.append_parts(slice));
            manifest.parts.retain(|part| part.rows > 0);
            whole = Some((slice_plan, manifest));
        } else if source.is_plan_valid(&slice_plan) {
            return Err(StepOutcome::Slices(missing));
        }
    }
    let (slice_plan, manifest) = match whole {
        Some(whole) => whole,
        None => {
            let slice_plan =
                source.plan_slices(&range, compute_slice_bytes(config.slice_mb, context.entered.attempt)).await?;
            if slice_plan.slices.len() > 1 {
                context.update_step_record(|record| record.progress = StepProgress::Slices(slice_plan.clone())).await?;
                return Err(StepOutcome::Slices((0..slice_plan.slices.len()).collect()));
            }
            let manifest = read_slice(context, source, config, &range, &slice_plan.slices[0]).await?;
            (slice_plan, manifest)
        }
    };
    let key = key(&slice_plan, "manifest");
    let manifest = store.create_record(&key, manifest).await?;
    let skipped = (manifest.row_count() == 0).then(|| "the rows were changed or deleted before they were read".into());
    Ok(StepResult { manifest: Some(key), skipped, ..StepResult::default() }
        .with_value("rows", manifest.row_count())
        .with_value("files", manifest.parts.len() as u64)
        .with_value("bytes", manifest.byte_count()))
}

/// The claimed range. After a retry or a change of the source it is a fresh one from the same checkpoint,
/// which only the step itself may choose: a slice gets `None`.
async fn resolve_range(context: &StepContext<'_>, source: &dyn BatchSource) -> Result<Option<BatchRange>> {
    let claimed = context.get_run().batch.and_then(|batch| batch.range);
    if let Some(range) = &claimed {
        match source.detect_change_since(range).await? {
            None => return Ok(claimed),
            // A restore leaves no trace once transaction ids have caught up.
            Some(change) if change.horizon.is_some() => return Err(crate::record_source_change(context, change).await),
            Some(_) => {}
        }
    }
    if context.slice.is_some() {
        return Ok(None);
    }
    let (id, state) = (&context.entered.id, records::load_state(context.aws, &context.entered.id.pipeline).await?);
    require_claim(context, &state)?;
    if let Some(change) = state.find_permanent_change() {
        return Err(change.error.clone());
    }
    let found = match source.poll_changes(&state, 1).await? {
        Ok(found) if found.status == ChangeStatus::Lagging => {
            return Err(Error::unavailable("this standby has not caught up with the checkpoint"));
        }
        Ok(found) => found,
        Err(change) => return Err(crate::record_source_change(context, change).await),
    };
    records::update_state(context.aws, &id.pipeline, |latest| {
        if latest.source_changes != state.source_changes || latest.claim != state.claim {
            return Err(Error::unavailable("the pipeline's state changed while its source was examined"));
        }
        latest.record_verified_range(&found.range);
        if found.has_backfilled_column {
            latest.stream.invalidate_targets();
        }
        latest
            .claim
            .iter_mut()
            .for_each(|claim| claim.batch = Some(Batch { range: Some(found.range.clone()), changes: None }));
        Ok(())
    })
    .await?;
    context
        .update_run(|run| {
            found.notices.iter().for_each(|notice| run.add_warning(notice.clone()));
            let batch = run.batch.as_mut().ok_or_else(|| Error::internal("the run has no batch"))?;
            if batch.range == claimed {
                batch.range = Some(found.range.clone());
                context.find_own_record(run)?.progress = StepProgress::Empty;
            }
            Ok(run.batch.as_ref().and_then(|batch| batch.range.clone()))
        })
        .await
}

/// Fails unless the run of `context` has the claim in `state`.
pub fn require_claim(context: &StepContext<'_>, state: &PipelineState) -> Result<()> {
    if state.claim.as_ref().is_some_and(|claim| claim.id == context.entered.id) {
        return Ok(());
    }
    Err(Error::invalid("this run has no claim on the table's rows").with_fix("the next poll starts a run for them"))
}

/// Each attempt takes smaller slices, in case the last ran out of time on a dense stretch of the table.
pub fn compute_slice_bytes(slice_mb: Option<u64>, attempt: u32) -> u64 {
    let configured = slice_mb.unwrap_or(DEFAULT_SLICE_MB);
    (configured >> (attempt - 1).min(16)).max(MIN_SLICE_MB.min(configured)) << 20
}

async fn read_slice(
    context: &StepContext<'_>,
    source: &dyn BatchSource,
    config: &NewRows,
    range: &BatchRange,
    slice: &Slice,
) -> Result<Manifest> {
    let mut parts = PartWriter::new(&context.aws.store, context.generate_unique_prefix());
    if config.metadata_columns {
        source.read_slice(range, slice, &mut BatchColumnSink::new(context, &mut parts).await?).await?;
    } else {
        source.read_slice(range, slice, &mut parts).await?;
    }
    parts.finish().await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_halve_with_each_attempt_down_to_a_minimum() {
        assert_eq!([1, 2, 5, 6, 100].map(|attempt| compute_slice_bytes(None, attempt) >> 20), [256, 128, 16, 16, 16]);
        assert_eq!(compute_slice_bytes(Some(1), 3), 1 << 20);
    }
}
