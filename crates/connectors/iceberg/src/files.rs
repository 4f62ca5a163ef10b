//! The files of one snapshot, and which delete files apply to which data file.

use std::collections::{BTreeSet, HashMap};

use futures::{StreamExt, TryStreamExt};
use lakegate_core::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::{
    Table,
    deletes::{PATH_COLUMN_ID, list_referenced_paths},
    manifest::{Content, ContentFile, ManifestFile, decode_manifest, decode_manifest_list},
    metadata::Snapshot,
    table::parse_path,
};

/// How many small objects are read or written at once.
pub const REQUEST_CONCURRENCY: usize = 16;

/// The manifests of a snapshot, each with its live files.
#[derive(Default)]
pub struct FileSet {
    pub manifests: Vec<(ManifestFile, Vec<ContentFile>)>,
    /// For each delete file of another writer that does not name one data file, the paths that it has.
    referenced_paths: HashMap<String, BTreeSet<String>>,
}

/// A data file with the files that delete rows of it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DataFile {
    pub(crate) object: FileReference,
    pub(crate) deletes: Vec<DeleteFile>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FileReference {
    pub path: String,
    pub row_count: u64,
    pub byte_count: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DeleteFile {
    pub object: FileReference,
    /// It also deletes rows of other data files.
    pub is_shared: bool,
}

/// A data file with its manifest entry.
pub struct LiveFile<'a> {
    pub entry: &'a ContentFile,
    pub data_file: DataFile,
}

impl DataFile {
    /// Its rows, deleted ones too.
    pub fn count_rows(&self) -> u64 {
        self.object.row_count
    }

    /// Its size.
    pub fn count_bytes(&self) -> u64 {
        self.object.byte_count
    }

    /// The number of its deleted rows, unless another writer has left several delete files or a shared one.
    pub(crate) fn count_deleted_rows(&self) -> Option<u64> {
        match &self.deletes[..] {
            [] => Some(0),
            [DeleteFile { object, is_shared: false }] => Some(object.row_count.min(self.count_rows())),
            _ => None,
        }
    }
}

impl From<&ContentFile> for FileReference {
    fn from(file: &ContentFile) -> Self {
        Self { path: file.path.clone(), row_count: file.row_count, byte_count: file.byte_count }
    }
}

impl Table<'_> {
    pub(crate) async fn read_manifest_list(&self, snapshot: &Snapshot) -> Result<Vec<ManifestFile>> {
        let path = &snapshot.manifest_list;
        decode_manifest_list(path, &self.objects.get_object(&parse_path(path)?).await?)
    }

    pub(crate) async fn read_manifest(&self, manifest: &ManifestFile) -> Result<Vec<ContentFile>> {
        decode_manifest(manifest, &self.objects.get_object(&parse_path(&manifest.path)?).await?)
    }
}

impl FileSet {
    pub async fn load(table: &Table<'_>, snapshot_id: Option<i64>) -> Result<Self> {
        let Some(id) = snapshot_id else { return Ok(Self::default()) };
        let snapshot = table.metadata.find_snapshot(id).ok_or_else(|| {
            Error::invalid(format!("the snapshot {id} of {} has expired", table.name))
                .with_fix("raise `keep_snapshots`")
        })?;
        let reads = futures::stream::iter(table.read_manifest_list(snapshot).await?)
            .map(async |manifest| table.read_manifest(&manifest).await.map(|files| (manifest, files)));
        let mut set = Self { manifests: reads.buffered(REQUEST_CONCURRENCY).try_collect().await?, ..Self::default() };
        let is_unscoped = |file: &&ContentFile| file.content == Content::PositionDeletes && find_scope(file).is_none();
        let reads = futures::stream::iter(set.list_files().filter(is_unscoped)).map(async |file| {
            list_referenced_paths(&table.objects, &file.into()).await.map(|paths| (file.path.clone(), paths))
        });
        let referenced_paths = reads.buffered(REQUEST_CONCURRENCY).try_collect().await?;
        set.referenced_paths = referenced_paths;
        Ok(set)
    }

    /// The set of a later snapshot of ours.
    pub fn with_manifests(&self, manifests: Vec<(ManifestFile, Vec<ContentFile>)>) -> Self {
        Self { manifests, referenced_paths: self.referenced_paths.clone() }
    }

    pub fn list_files(&self) -> impl Iterator<Item = &ContentFile> + Clone {
        self.manifests.iter().flat_map(|(_, files)| files)
    }

    /// The paths of the data files whose rows the position delete file `file` deletes.
    pub fn list_targets<'a>(&'a self, file: &'a ContentFile) -> Vec<&'a str> {
        let listed = self.referenced_paths.get(&file.path).into_iter().flatten().map(String::as_str);
        find_scope(file).into_iter().chain(listed).collect()
    }
}

/// The one data file that the manifest names for the delete file `file`.
fn find_scope(file: &ContentFile) -> Option<&str> {
    let bound = file.find_bounds(PATH_COLUMN_ID).filter(|[lower, upper]| lower == upper);
    file.referenced_path.as_deref().or_else(|| str::from_utf8(bound?[0]).ok())
}

/// The data files among `files`. Those that are no part of `set` must be ours.
pub fn list_live_files<'a>(
    files: impl Iterator<Item = &'a ContentFile> + Clone,
    set: &'a FileSet,
) -> Result<Vec<LiveFile<'a>>> {
    let mut deletes: HashMap<&str, Vec<DeleteFile>> = HashMap::new();
    for file in files.clone() {
        if file.content == Content::EqualityDeletes || !file.format.eq_ignore_ascii_case("parquet") {
            return Err(Error::invalid(format!(
                "another writer added {}, which is not Parquet or deletes by equality",
                file.path
            ))
            .with_fix(
                "compact the table to Parquet with that engine and run `lakegate retry`, or run `lakegate resync`",
            ));
        }
        if file.content == Content::PositionDeletes {
            let targets = set.list_targets(file);
            let delete_file = DeleteFile { object: file.into(), is_shared: targets.len() > 1 };
            targets.into_iter().for_each(|path| deletes.entry(path).or_default().push(delete_file.clone()));
        }
    }
    let build_live_file = |entry: &'a ContentFile| {
        let deletes = deletes.remove(entry.path.as_str()).unwrap_or_default();
        LiveFile { entry, data_file: DataFile { object: entry.into(), deletes } }
    };
    Ok(files.filter(|file| file.content == Content::Data).map(build_live_file).collect())
}
