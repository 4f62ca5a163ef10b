//! The last task of a `for_each`: one verdict from those of all items.

use lakegate_config::file::ForEach;
use lakegate_core::{Error, ErrorKind, Result, truncate_text};
use lakegate_runtime::{StepContext, StepResult};

/// The maximum length of all items' errors together.
const MESSAGE_CHARS: usize = 5000;

/// Fails if any item failed, with the errors of all.
pub async fn aggregate_item_results(context: &StepContext<'_>, each: &ForEach) -> Result<StepResult> {
    let run = context.get_run();
    let records = each.items.iter().map(|item| (item, run.find_step_record(&context.step.for_item(each, item))));
    let unfinished: Vec<_> =
        records.filter(|(_, record)| !record.is_some_and(|record| record.has_succeeded())).collect();
    // A Redrive resumes here, so the items that failed before are sent back to be checked again, once.
    let is_stale = unfinished.iter().any(|(_, record)| record.is_none_or(|record| record.attempt < run.attempt));
    if is_stale && run.attempt > 1 && !context.get_progress::<bool>()? {
        context.update_progress(|is_requeued| *is_requeued = true).await?;
        return Err(ErrorKind::StaleResult.with_message("the failed items must be checked again"));
    }
    let crashed = Error::unavailable("its check did not finish");
    let failures: Vec<_> = unfinished
        .iter()
        .map(|(item, record)| (item, record.and_then(|record| record.error.as_ref()).unwrap_or(&crashed)))
        .collect();
    // A permanent error decides the kind, and a breach before the rest.
    let Some((_, worst)) =
        failures.iter().min_by_key(|(_, error)| (error.kind.is_transient(), error.kind != ErrorKind::QualityBreach))
    else {
        return Ok(StepResult::default());
    };
    let max_length = (MESSAGE_CHARS / failures.len()).max(24);
    let lines: Vec<String> =
        failures.iter().map(|(item, error)| truncate_text(&format!("{item}: {}", error.message), max_length)).collect();
    let error = worst.kind.with_message(format!(
        "{} of {} items failed\n{}",
        failures.len(),
        each.items.len(),
        lines.join("\n")
    ));
    Err(Error { fix: worst.fix.clone(), ..error })
}
