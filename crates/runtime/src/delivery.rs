//! Copies a manifest's parts to a step's directories, removes what they supersede, and marks the directories complete.

use std::time::Duration;

use async_trait::async_trait;
use lakegate_columnar::text;
use lakegate_config::{deployment::FileTarget, file::Format};
use lakegate_connector::destination::{PartContent, SUCCESS_MARKER};
use lakegate_core::{Error, ErrorKind, Result, location::ObjectUrl};
use lakegate_state::{
    progress::PartProgress,
    run::{NextAction, OutputDirectory, Run},
    source::{Manifest, Part},
};
use tempfile::NamedTempFile;
use tokio::time::Instant;

use crate::{
    StepContext, StepResult,
    layout::{Layout, format_directory_glob},
    outputs::{self, Directory, MAX_CONCURRENT_REQUESTS, format_part_name, map_concurrently, run_concurrently},
    records,
};

/// Parts of a batch of changes up to this size are processed concurrently.
const SMALL_PART_BYTES: u64 = 1 << 20;
/// The time between saves of progress through a batch of changes, whose run record grows with its tables.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

/// The part on local disk, in `format`, checked against the manifest.
pub async fn download_part(context: &StepContext<'_>, part: &Part, format: Format) -> Result<NamedTempFile> {
    let parquet = context.aws.objects().download_object(&context.aws.store.format_url(&part.key)).await?;
    if parquet.as_file().metadata()?.len() != part.bytes {
        return Err(Error::unavailable(format!("{} arrived incomplete", part.key)));
    }
    if format == Format::Parquet {
        return Ok(parquet);
    }
    let converted = NamedTempFile::new()?;
    match text::convert_parquet(parquet.path(), format, converted.as_file())? {
        rows if rows == part.rows => Ok(converted),
        rows => Err(Error::internal(format!("{} has {rows} rows, not {}", part.key, part.rows))),
    }
}

/// Calls `process` with each part and its index. A large manifest takes several invocations.
pub async fn for_each_part(
    context: &StepContext<'_>,
    manifest: &Manifest,
    process: impl AsyncFn(&Part, usize) -> Result<()>,
) -> Result<()> {
    let has_tables = !manifest.tables.is_empty();
    let (mut index, mut last_save) =
        (context.get_progress::<PartProgress>()?.finished_count.unwrap_or(0), Instant::now());
    while index < manifest.parts.len() {
        let candidates = manifest.parts[index..].iter().take(MAX_CONCURRENT_REQUESTS);
        let end = index + candidates.take_while(|part| has_tables && part.bytes <= SMALL_PART_BYTES).count().max(1);
        run_concurrently(index..end, async |index| process(&manifest.parts[index], index).await).await?;
        index = end;
        let is_save_due =
            !has_tables || last_save.elapsed() >= PROGRESS_INTERVAL || context.check_time_budget().is_err();
        if index < manifest.parts.len() && is_save_due {
            context.update_progress(|progress: &mut PartProgress| progress.finished_count = Some(index)).await?;
            last_save = Instant::now();
            context.check_time_budget()?;
        }
    }
    Ok(())
}

/// What a step that wrote files gives to later ones.
pub fn build_delivery_result(directory: String, manifest: &Manifest) -> StepResult {
    StepResult::default()
        .with_value("path", directory)
        .with_value("rows", manifest.row_count())
        .with_value("files", manifest.parts.len() as u64)
}

/// Writes `manifest` to the step's `to`. Returns the directory, or for a copy of a batch of changes a glob of them all.
pub async fn write_directory(context: &StepContext<'_>, manifest: &Manifest) -> Result<String> {
    let target = context.step.action.file_target().ok_or_else(|| context.build_misrouted_error())?;
    let layout = Layout::new(&context.entered, &target, &context.values, manifest)?;
    let outputs = register_outputs(context, &target, &layout).await?;
    let mut directories = Vec::new();
    for output in &outputs {
        directories.push(Directory::open(context.invocation, output).await?);
    }
    let result = async {
        for_each_part(context, manifest, async |part, index| {
            let (directory_index, file_index) = layout.positions[index];
            let format = outputs[directory_index].format;
            let content = StoredPart { context, part, format };
            directories[directory_index].0.write_part(&format_part_name(file_index, format), &content).await
        })
        .await?;
        remove_superseded_outputs(context, &outputs).await?;
        mark_complete(context, &directories).await
    }
    .await;
    // A stopped invocation can write a part after `skip` or `resync` has cleared the directory.
    if result.as_ref().is_err_and(|error| error.kind == ErrorKind::Superseded)
        && records::load_run(context.aws, &context.entered.id).await?.get_next_action() == Some(NextAction::Abandoned)
    {
        let undelivered = outputs.iter().filter(|output| !output.is_delivered);
        run_concurrently(undelivered, async |output| outputs::remove_output(context.invocation, output, true).await)
            .await?;
    }
    result?;
    match &outputs[..] {
        [output] if manifest.tables.is_empty() || context.step.action.has_quarantine() => Ok(output.directory.clone()),
        _ => format_directory_glob(&context.entered, &target, &context.values),
    }
}

/// A part in the work bucket, to be delivered in `format`.
struct StoredPart<'a> {
    context: &'a StepContext<'a>,
    part: &'a Part,
    format: Format,
}

#[async_trait(?Send)]
impl PartContent for StoredPart<'_> {
    fn find_stored_object(&self) -> Option<(ObjectUrl, u64)> {
        (self.format == Format::Parquet).then(|| (self.context.aws.store.format_url(&self.part.key), self.part.bytes))
    }

    async fn download_file(&self) -> Result<NamedTempFile> {
        download_part(self.context, self.part, self.format).await
    }
}

/// Records this attempt's directories before their first file, and withdraws markers that an earlier attempt left there.
async fn register_outputs(
    context: &StepContext<'_>,
    target: &FileTarget<'_>,
    layout: &Layout,
) -> Result<Vec<OutputDirectory>> {
    let (record, run, attempt) = (context.get_step_record(), context.get_run(), context.entered.attempt);
    let mut outputs: Vec<_> = record.outputs.iter().filter(|output| output.attempt == attempt).cloned().collect();
    if !outputs.is_empty() {
        return Ok(outputs);
    }
    let connection = target.connection.map(|name| context.get_connection(name).cloned()).transpose()?;
    let mut unrecorded = Vec::new();
    for (directory, file_count) in &layout.directories {
        let mut output =
            OutputDirectory::new(directory.clone(), connection.clone(), target.format, *file_count, attempt);
        if !context.entered.has_unique_id {
            unrecorded.extend(adapt_to_format_1(context, &mut output).await?);
        }
        output.is_delivered =
            record.outputs.iter().any(|other| other.is_in_directory_of(&output) && other.is_delivered);
        outputs.push(output);
    }
    let may_have_marker = |output: &&OutputDirectory| {
        let mut others = run.steps.iter().flat_map(|record| &record.outputs);
        others.any(|other| other.has_all_files && other.attempt < attempt && other.is_in_directory_of(output))
    };
    run_concurrently(outputs.iter().filter(may_have_marker), async |output| {
        Directory::open(context.invocation, output).await?.0.delete_file(SUCCESS_MARKER).await
    })
    .await?;
    context
        .update_run(|run| {
            outputs.iter().try_for_each(|output| require_own_files(context, run, output))?;
            let recorded = &mut context.find_own_record(run)?.outputs;
            if recorded.iter().all(|other| other.attempt != attempt) {
                recorded.extend(unrecorded.iter().chain(&outputs).cloned());
            }
            Ok(())
        })
        .await?;
    Ok(outputs)
}

/// Fails if another step of the run writes the same files, as when two templates give one path.
fn require_own_files(context: &StepContext<'_>, run: &Run, output: &OutputDirectory) -> Result<()> {
    let is_same = |other: &OutputDirectory| other.is_in_directory_of(output) && other.format == output.format;
    let mut others = run.steps.iter().filter(|record| record.fingerprint != context.step.fingerprint);
    match others.find(|record| record.outputs.iter().any(is_same)) {
        Some(other) => Err(Error::invalid(format!(
            "`{}` would overwrite the files of `{}` in {}",
            context.step.id, other.id, output.directory
        ))
        .with_fix("give each step its own `to`")),
        None => Ok(()),
    }
}

/// A format 1 run shares its id with runs of other pipelines, and did not record what it wrote. Moves `output` to a
/// directory of its own if the id is shared, and otherwise returns the files that earlier attempts left there.
async fn adapt_to_format_1(context: &StepContext<'_>, output: &mut OutputDirectory) -> Result<Vec<OutputDirectory>> {
    let (aws, id) = (context.aws, &context.entered.id);
    let has_own_directory = context.get_step_record().outputs.iter().any(|other| other.is_in_directory_of(output));
    if has_own_directory {
        return Ok(Vec::new());
    }
    let formats = if context.step.directory_peers.is_empty() { &Format::ALL[..] } else { &[output.format] };
    let existing = Directory::open(context.invocation, output).await?.probe_outputs(output, formats).await?;
    if !records::is_id_shared(aws, id).await? {
        return Ok(existing);
    }
    let shared_directory = output.directory.clone();
    output.directory = format!("{}-{}/", shared_directory.trim_end_matches('/'), id.pipeline);
    if !existing.is_empty() {
        let warning = format!(
            "{shared_directory} has files of this run's earlier attempts or of another pipeline's run with the same id. They were left; this run's files are in {}.",
            output.directory
        );
        context.add_warning(&warning).await?;
    }
    Ok(Vec::new())
}

/// Removes the files of this step's earlier attempts that `current` has not replaced.
/// An output that cannot be removed stays on record, and becomes a warning when the step finishes.
pub async fn remove_superseded_outputs(context: &StepContext<'_>, current: &[OutputDirectory]) -> Result<()> {
    let (run, record) = (context.get_run(), context.get_step_record());
    // Whether `old` is gone.
    let remove = async |old: &OutputDirectory| {
        let replacement = current.iter().find(|current| current.is_in_directory_of(old));
        let result = match replacement {
            Some(replacement) => {
                let first_index = if replacement.format == old.format { replacement.file_count } else { 0 };
                Directory::open(context.invocation, old).await?.delete_parts(old, first_index).await
            }
            None => {
                let others = run.steps.iter().filter(|record| record.fingerprint != context.step.fingerprint);
                let is_shared = others.flat_map(|record| &record.outputs).any(|other| other.is_in_directory_of(old));
                outputs::remove_output(context.invocation, old, !is_shared).await
            }
        };
        match result {
            Ok(()) => Ok(true),
            // The marker must not cover stale files.
            Err(error) if error.kind.is_transient() || replacement.is_some() => Err(error),
            Err(error) => {
                tracing::warn!(cause = error.message, "cannot remove superseded files");
                Ok(false)
            }
        }
    };
    let superseded = record.outputs.iter().filter(|output| output.attempt < context.entered.attempt);
    let results = map_concurrently(superseded.clone(), remove).await;
    let removed: Vec<_> =
        superseded.zip(&results).filter(|(_, result)| matches!(result, Ok(true))).map(|(old, _)| old).collect();
    if !removed.is_empty() {
        context.update_step_record(|record| record.outputs.retain(|output| !removed.contains(&output))).await?;
    }
    results.into_iter().try_for_each(|result| result.map(drop))
}

/// Writes the markers once this step and every other that shares its directories have written all their files.
async fn mark_complete(context: &StepContext<'_>, directories: &[Directory<'_>]) -> Result<()> {
    let attempt = context.entered.attempt;
    let is_complete = context
        .update_run(|run| {
            let outputs = context.find_own_record(run)?.outputs.iter_mut();
            outputs.filter(|own| own.attempt == attempt).for_each(|own| own.has_all_files = true);
            let has_written = |id: &String| {
                run.find_step_by_id(id).is_some_and(|peer| {
                    peer.has_succeeded()
                        || peer.outputs.iter().any(|other| other.has_all_files && other.attempt == attempt)
                })
            };
            Ok(context.step.directory_peers.iter().all(has_written))
        })
        .await?;
    if !is_complete {
        return Ok(());
    }
    run_concurrently(directories, async |directory| directory.0.commit_batch().await).await?;
    // Writing many markers takes long enough for the run to be given up meanwhile.
    if directories.len() > 1 {
        records::load_run(context.aws, &context.entered.id).await?.require_active_attempt(attempt)?;
    }
    Ok(())
}
