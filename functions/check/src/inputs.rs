//! Downloads the Parquet parts that a check reads.

use indexmap::{IndexMap, IndexSet};
use lakegate_config::file::Format;
use lakegate_core::{Error, Result};
use lakegate_file_check::Table;
use lakegate_runtime::{StepContext, delivery};
use lakegate_state::source::{Manifest, Part};
use tempfile::TempPath;

/// The manifest and the local parts of each distinct source: `batch`, or the id of a query.
pub struct Inputs<'a>(pub IndexMap<&'a str, (Manifest, Vec<TempPath>)>);

impl<'a> Inputs<'a> {
    /// Fails if `sources` take more than `disk_bytes`.
    pub async fn download(
        context: &StepContext<'_>,
        sources: impl Iterator<Item = &'a str>,
        disk_bytes: u64,
    ) -> Result<Self> {
        let mut inputs = Self(IndexMap::new());
        for source in sources.collect::<IndexSet<_>>() {
            inputs.0.insert(source, (context.load_input_manifest(source).await?, Vec::new()));
        }
        if inputs.count_bytes() > disk_bytes {
            return Err(Error::invalid(format!(
                "the check reads {} of Parquet from `{}`, and a check on files takes at most 9",
                format_gigabytes(inputs.count_bytes()),
                inputs.0.keys().copied().collect::<Vec<_>>().join("` and `")
            ))
            .with_fix("check the table where it is, with `connection` and `table`"));
        }
        for (manifest, files) in inputs.0.values_mut() {
            *files = download_parts(context, manifest.parts.iter()).await?;
        }
        Ok(inputs)
    }

    /// The size of all parts.
    pub fn count_bytes(&self) -> u64 {
        self.0.values().map(|(manifest, _)| manifest.byte_count()).sum()
    }

    /// Opens each of `sources`.
    pub fn open_tables(&self, sources: IndexSet<&'a str>) -> Result<IndexMap<&'a str, Table>> {
        sources.into_iter().map(|source| Ok((source, Table::open(&self.0[source].1)?))).collect()
    }
}

/// The files are closed, since a batch can have more parts than a function has descriptors, and are deleted on drop.
pub async fn download_parts(context: &StepContext<'_>, parts: impl Iterator<Item = &Part>) -> Result<Vec<TempPath>> {
    let mut files = Vec::new();
    for part in parts {
        files.push(delivery::download_part(context, part, Format::Parquet).await?.into_temp_path());
    }
    Ok(files)
}

/// `byte_count` as in `9.3 GB`.
pub fn format_gigabytes(byte_count: u64) -> String {
    format!("{:.1} GB", byte_count as f64 / f64::from(1 << 30))
}
