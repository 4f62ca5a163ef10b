//! The directories that steps write to: their `_SUCCESS` markers, and removing files that must not stay.

use futures::StreamExt;
use lakegate_aws::S3Destination;
use lakegate_config::{deployment::FileTarget, file::Format};
use lakegate_connector::destination::{BatchDestination, SUCCESS_MARKER};
use lakegate_core::{
    Error, Result,
    location::{ObjectUrl, WorkspacePath},
    value::Values,
};
use lakegate_state::run::{OutputDirectory, Run, StepRecord};

use crate::{Invocation, records};

/// The number of small files, or of directories, that a step works on at once.
pub(crate) const MAX_CONCURRENT_REQUESTS: usize = 8;

/// The result of `process` for each of `items`, in order. An error cancels nothing, so no request outlives the call.
pub(crate) async fn map_concurrently<T, R>(
    items: impl IntoIterator<Item = T>,
    process: impl AsyncFn(T) -> R,
) -> Vec<R> {
    futures::stream::iter(items).map(|item| process(item)).buffered(MAX_CONCURRENT_REQUESTS).collect().await
}

/// Like [`map_concurrently`], but returns only the first error.
pub(crate) async fn run_concurrently<T>(
    items: impl IntoIterator<Item = T>,
    process: impl AsyncFn(T) -> Result<()>,
) -> Result<()> {
    map_concurrently(items, process).await.into_iter().collect()
}

/// The file name of the part at `index`.
pub fn format_part_name(index: usize, format: Format) -> String {
    format!("part-{index:05}.{}", format.extension())
}

/// The directory that `run` writes to under `target`.
pub fn resolve_directory(run: &Run, target: &FileTarget, values: &Values) -> Result<String> {
    let (to, directory) = (target.to.render(values)?, run.format_directory(target.partition_key));
    Ok(match target.connection {
        None => ObjectUrl::parse_s3(&to)?.join(&directory).to_string(),
        Some(_) => WorkspacePath::parse(&to)?.join(&directory).to_string(),
    })
}

/// An output's directory in its destination.
pub struct Directory<'a>(pub Box<dyn BatchDestination + 'a>);

impl<'a> Directory<'a> {
    /// Connects to the destination of `output`.
    pub async fn open(invocation: &Invocation<'a>, output: &OutputDirectory) -> Result<Self> {
        Ok(Self(match (&output.connection, invocation.destinations) {
            (None, _) => Box::new(S3Destination {
                objects: invocation.aws.objects(),
                prefix: ObjectUrl::parse_s3(&output.directory)?,
            }),
            (Some(connection), Some(factory)) => factory.open_destination(connection, &output.directory).await?,
            (Some(connection), None) => {
                return Err(Error::internal(format!(
                    "this function cannot write to a {} connection",
                    connection.kind()
                )));
            }
        }))
    }

    async fn has_file(&self, name: &str) -> Result<bool> {
        // Without the right to list the bucket, S3 reports a missing key as forbidden.
        self.0.has_file(name).await.or_else(|error| if error.kind.is_transient() { Err(error) } else { Ok(false) })
    }

    /// Deletes the parts of `output` from `first_index` on.
    pub async fn delete_parts(&self, output: &OutputDirectory, first_index: usize) -> Result<()> {
        for index in (first_index..output.file_count).rev() {
            self.0.delete_file(&format_part_name(index, output.format)).await?;
        }
        Ok(())
    }

    /// The outputs that a format 1 step left in the directory of `template`, found by their names.
    pub async fn probe_outputs(&self, template: &OutputDirectory, formats: &[Format]) -> Result<Vec<OutputDirectory>> {
        let mut outputs = Vec::new();
        for format in formats {
            let mut file_count = 0;
            while self.has_file(&format_part_name(file_count, *format)).await? {
                file_count += 1;
            }
            outputs.extend((file_count > 0).then(|| OutputDirectory {
                format: *format,
                file_count,
                attempt: 0,
                ..template.clone()
            }));
        }
        Ok(outputs)
    }
}

/// Removes all files of `output`, the marker first.
pub async fn remove_output(invocation: &Invocation<'_>, output: &OutputDirectory, removes_marker: bool) -> Result<()> {
    let directory = Directory::open(invocation, output).await?;
    if removes_marker {
        directory.0.delete_file(SUCCESS_MARKER).await?;
    }
    directory.delete_parts(output, 0).await
}

/// What became of the incomplete directories of a run.
#[derive(Debug, Default, serde::Serialize)]
pub struct Removal {
    pub removed: Vec<String>,
    /// A warning for each directory that could not be cleared.
    pub leftovers: Vec<String>,
}

/// Removes the files that the `is_abandoned` steps of `run` wrote without ever succeeding.
pub async fn remove_abandoned_outputs(
    invocation: &Invocation<'_>,
    run: &Run,
    is_abandoned: impl Fn(&StepRecord) -> bool,
) -> Result<Removal> {
    let (mut removal, mut removed_outputs) = (Removal::default(), Vec::new());
    let outputs = run.steps.iter().filter(|record| is_abandoned(record)).flat_map(|record| &record.outputs);
    let remove = async |output| (output, remove_output(invocation, output, true).await);
    for (output, result) in map_concurrently(outputs.filter(|output| !output.is_delivered), remove).await {
        match result {
            Ok(()) => removed_outputs.push(output),
            Err(error) => removal.leftovers.push(format!("{} ({})", output.describe_leftover(), error.message)),
        }
    }
    if !removed_outputs.is_empty() {
        records::update_run(invocation.aws, &run.id, |run| {
            run.steps.iter_mut().for_each(|record| record.outputs.retain(|output| !removed_outputs.contains(&output)));
            Ok(())
        })
        .await?;
    }
    removal.removed = removed_outputs.iter().map(|output| output.directory.clone()).collect();
    Ok(removal)
}
