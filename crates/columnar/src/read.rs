//! Reads Parquet back, a few megabytes at a time.

use std::{fs::File, path::Path};

use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
use lakegate_core::{Error, Result};
use parquet::{
    arrow::{
        ProjectionMask,
        arrow_reader::{ArrowReaderMetadata, ParquetRecordBatchReaderBuilder},
    },
    file::metadata::ColumnChunkMetaData,
};

const BATCH_BYTES: i64 = 2 << 20;

/// The error for a file that cannot be decoded.
pub fn convert_read_error(error: impl std::fmt::Display) -> Error {
    Error::invalid(format!("cannot read Parquet: {error}")).with_fix("check that the file is whole")
}

/// Reads the Arrow schema from a Parquet file's footer.
pub fn read_schema(path: &Path) -> Result<SchemaRef> {
    Ok(ArrowReaderMetadata::load(&File::open(path)?, Default::default()).map_err(convert_read_error)?.schema().clone())
}

/// The file's rows in order, with every column or only those named.
pub fn read_parquet(
    path: &Path,
    columns: Option<&[String]>,
) -> Result<impl Iterator<Item = Result<RecordBatch>> + use<>> {
    let file = File::open(path)?;
    let metadata = ArrowReaderMetadata::load(&file, Default::default()).map_err(convert_read_error)?;
    let mask = match columns {
        None => ProjectionMask::all(),
        Some(names) => {
            let indices = names.iter().map(|name| metadata.schema().index_of(name)).collect::<Result<Vec<_>, _>>();
            ProjectionMask::roots(metadata.parquet_schema(), indices.map_err(convert_read_error)?)
        }
    };
    Ok(read_batches(file, metadata, mask))
}

/// The rows of `file` in order, with the types that `metadata` gives and the columns in `mask`.
pub fn read_batches(
    file: File,
    metadata: ArrowReaderMetadata,
    mask: ProjectionMask,
) -> impl Iterator<Item = Result<RecordBatch>> {
    let groups = 0..metadata.metadata().num_row_groups();
    read_row_groups(file, metadata, mask, groups)
}

/// Like [`read_batches`], for the row groups at the indices `groups`.
pub fn read_row_groups(
    file: File,
    metadata: ArrowReaderMetadata,
    mask: ProjectionMask,
    groups: impl Iterator<Item = usize>,
) -> impl Iterator<Item = Result<RecordBatch>> {
    let open = move |index: usize| {
        let group = metadata.metadata().row_group(index);
        // A dictionary can make a column far larger in memory than in the file.
        let count_bytes = |column: &ColumnChunkMetaData| {
            let decoded_bytes = column.unencoded_byte_array_data_bytes().unwrap_or_default();
            decoded_bytes.max(column.num_values() * 8).max(column.uncompressed_size())
        };
        let columns = group.columns().iter().enumerate().filter(|(leaf, _)| mask.leaf_included(*leaf));
        let bytes: i64 = columns.map(|(_, column)| count_bytes(column)).sum();
        let rows = (BATCH_BYTES * group.num_rows() / bytes.max(1)).clamp(1, 8192);
        let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(file.try_clone()?, metadata.clone());
        builder
            .with_row_groups(vec![index])
            .with_projection(mask.clone())
            .with_batch_size(rows as usize)
            .build()
            .map_err(convert_read_error)
    };
    groups.map(open).flat_map(|reader| -> Box<dyn Iterator<Item = Result<RecordBatch>>> {
        match reader {
            Ok(reader) => Box::new(reader.map(|batch| batch.map_err(convert_read_error))),
            Err(error) => Box::new(std::iter::once(Err(error))),
        }
    })
}

/// A text file's rows as Parquet.
#[derive(Default)]
pub struct TextTable {
    pub parts: Vec<std::path::PathBuf>,
    /// For each part, the name of the file that it comes from.
    pub part_names: Vec<String>,
    /// The columns of the text files, in their order.
    pub layouts: Vec<FileLayout>,
    /// Columns that no rule mentions, and that the parts lack.
    pub unread: Vec<String>,
    /// Columns that are text only because they have no value.
    pub untyped: Vec<String>,
    /// Columns of numbers or times, each with the extra column that has their text.
    pub as_written: Vec<(String, String)>,
    /// Columns of doubles that are exactly decimals of at most 15 digits, each with its total digits and its scale.
    pub decimals: Vec<(String, u32, u32)>,
    /// Text columns in which most values are numbers, each with the cause, such as "line 4 has `many`".
    pub text_causes: Vec<(String, String)>,
    /// Columns of numbers or dates that can be read in more than one way, such as `01/02/2027`.
    pub ambiguous: Vec<String>,
    /// Whether the columns' types were inferred from text, and not declared by Parquet files.
    pub has_inferred_types: bool,
    /// The files among `parts` that are deleted with it.
    pub temporary: Vec<tempfile::TempPath>,
}

/// Consecutive files with the same columns.
#[derive(Debug)]
pub struct FileLayout {
    /// The name of the first file.
    pub name: String,
    pub file_count: usize,
    pub columns: Vec<String>,
}

/// One of the user's data files.
#[derive(Clone, Debug)]
pub struct DataFile {
    pub path: std::path::PathBuf,
    /// Its path or URL, as messages give it.
    pub name: String,
}

impl From<&std::path::Path> for DataFile {
    fn from(path: &std::path::Path) -> Self {
        Self { path: path.into(), name: path.display().to_string() }
    }
}
