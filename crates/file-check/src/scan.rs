//! Opens Parquet files as a polars frame.
//!
//! polars scans the files themselves if it is known to read every used column correctly. Otherwise the `parquet` crate
//! transcodes the used columns to a temporary file, in types that polars does read correctly.

mod footer;
mod integrity;
mod plan;
#[cfg(test)]
mod tests;
mod transcode;

use std::{panic::AssertUnwindSafe, path::Path};

use lakegate_columnar::{convert_read_error, require_distinct_names};
use lakegate_core::{Error, Result};
use lakegate_quality::Column;
use polars::prelude::{LazyFrame, PlRefPath, PolarsResult, ScanArgsParquet, Schema, SchemaExt, SchemaRef};
use tempfile::TempPath;

use self::{
    footer::ParquetFile,
    plan::{ColumnPlan, Conversion},
};
use crate::engine::{convert_planning_error, run_off_runtime};

/// Whether the rules may read the column with a given name.
pub type ColumnFilter<'a> = &'a (dyn Fn(&str) -> bool + Sync);

/// Parquet files, opened.
pub struct Scan {
    pub frame: LazyFrame,
    /// The polars types of the columns that may be read from `frame`. It has at least one.
    pub schema: SchemaRef,
    /// Every column, as rules see it.
    pub columns: Vec<Column>,
    /// Columns of the type NULL.
    pub untyped: Vec<String>,
    /// Columns of which `frame` shows only whether they are NULL.
    pub unsupported: Vec<String>,
    /// The temporary file that `frame` reads, if any.
    pub transcoded: Option<TempPath>,
}

/// Opens `files`, which share a schema, for reading the columns that pass `is_used`. Fails if a file is corrupt.
/// With `merges`, those columns are first copied into one file.
pub fn scan_parquet(files: &[&Path], is_used: ColumnFilter, merges: bool) -> Result<Scan> {
    // The `parquet` crate panics on some corrupt input.
    run_off_runtime(|| {
        std::panic::catch_unwind(AssertUnwindSafe(|| scan_files(files, is_used, merges)))
            .unwrap_or_else(|_| Err(convert_read_error("the file is corrupt")))
    })
}

/// A value that is equal for files that [`scan_parquet`] can open together, and the row count of `path`.
pub fn describe_file(path: &Path) -> Result<(impl PartialEq + use<>, u64)> {
    let describe = || {
        let file = ParquetFile::open(path)?;
        let fields = file.metadata.file_metadata().schema().get_fields().to_vec();
        Ok(((fields, file.read_arrow_fields()?), file.count_rows() as u64))
    };
    std::panic::catch_unwind(describe).unwrap_or_else(|_| Err(convert_read_error("the file is corrupt")))
}

fn scan_files(files: &[&Path], is_used: ColumnFilter, merges: bool) -> Result<Scan> {
    if files.is_empty() {
        return Err(Error::internal("a table has no files"));
    }
    let mut plans: Vec<ColumnPlan> = Vec::new();
    for (index, path) in files.iter().enumerate() {
        let file = ParquetFile::open(path)?;
        integrity::verify_file(&file)?;
        if index == 0 {
            plans = plan::plan_columns(&file)?;
        }
        plans.iter_mut().for_each(|plan| plan.is_native &= plan::has_native_chunks(&file, plan.index));
    }
    let list_used = || plans.iter().filter(|plan| is_used(&plan.column.name));
    require_distinct_names(list_used().map(|plan| plan.column.name.as_str()))?;
    let is_native = !merges && list_used().all(|plan| plan.is_native);
    let ((frame, schema), transcoded) = match is_native.then(|| open_native_columns(files, &plans)).flatten() {
        Some(opened) => (opened, None),
        None => {
            let mut used: Vec<&mut ColumnPlan> = plans.iter_mut().filter(|plan| is_used(&plan.column.name)).collect();
            let path = transcode::transcode_columns(files, &mut used)?;
            (open_frame(&[&path])?, Some(path))
        }
    };
    let list_names = |conversion: Conversion| {
        plans.iter().filter(|plan| plan.conversion == conversion).map(|plan| plan.column.name.clone()).collect()
    };
    let (untyped, unsupported) = (list_names(Conversion::Null), list_names(Conversion::Validity));
    let columns = plans.into_iter().map(|plan| plan.column).collect();
    Ok(Scan { frame, schema, columns, untyped, unsupported, transcoded })
}

/// The files and their native columns. `None` if there is no such column, or polars rejects the type of another.
fn open_native_columns(files: &[&Path], plans: &[ColumnPlan]) -> Option<(LazyFrame, SchemaRef)> {
    let (frame, schema) = open_frame(files).ok().filter(|(_, schema)| schema.len() == plans.len())?;
    let fields = plans.iter().filter(|plan| plan.is_native).map(|plan| schema.get_field(&plan.column.name));
    let native: Schema = fields.collect::<Option<_>>()?;
    (!native.is_empty()).then(|| (frame, native.into()))
}

fn open_frame(files: &[&Path]) -> Result<(LazyFrame, SchemaRef)> {
    let arguments = ScanArgsParquet {
        glob: false,
        cache: false,
        // A writer's bounds leave out NaN, so pruning by them would lose rows.
        use_statistics: false,
        hive_options: polars::io::HiveOptions::new_disabled(),
        ..Default::default()
    };
    let open = || {
        let paths = files.iter().map(|path| PlRefPath::try_from_path(path)).collect::<PolarsResult<_>>()?;
        let mut frame = LazyFrame::scan_parquet_files(paths, arguments)?;
        frame.collect_schema().map(|schema| (frame, schema))
    };
    run_off_runtime(|| open().map_err(convert_planning_error))
}
