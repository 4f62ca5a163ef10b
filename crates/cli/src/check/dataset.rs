//! The files that paths, directories, globs and `s3://` prefixes stand for.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
};

use futures::{StreamExt, TryStreamExt};
use glob::{MatchOptions, Pattern};
use lakegate_aws::ObjectStore;
use lakegate_columnar::DataFile;
use lakegate_core::{Error, ErrorKind, Result, location::ObjectUrl};
use tempfile::TempDir;

use crate::client::load_aws_config;

const MAX_FILES: usize = 100_000;
const CONCURRENT_DOWNLOADS: usize = 8;
const WILDCARDS: [char; 3] = ['*', '?', '['];
const MATCH_OPTIONS: MatchOptions =
    MatchOptions { case_sensitive: true, require_literal_separator: true, require_literal_leading_dot: false };

/// Local files that form one table.
#[derive(Default)]
pub struct Dataset {
    pub files: Vec<DataFile>,
    /// Holds the objects from S3.
    downloads: Option<TempDir>,
}

impl Dataset {
    /// Lists the files of `sources`, each once, and downloads those in S3.
    pub async fn resolve(sources: &[String]) -> Result<Self> {
        let (mut dataset, mut seen) = (Self::default(), HashSet::new());
        for source in sources {
            let files = match source.split_once("://") {
                Some(_) if !Path::new(source).exists() => dataset.download_objects(source).await?,
                _ => list_local_files(source)?,
            };
            let identify = |file: &DataFile| Path::new(&file.name).canonicalize().unwrap_or(file.name.clone().into());
            dataset.files.extend(files.into_iter().filter(|file| seen.insert(identify(file))));
        }
        require_one_extension(&dataset.files)?;
        Ok(dataset)
    }

    async fn download_objects(&mut self, source: &str) -> Result<Vec<DataFile>> {
        let url = ObjectUrl::parse_s3(source)?;
        let store = ObjectStore::new(&load_aws_config(None).await?);
        let prefix =
            ObjectUrl { key: url.key[..url.key.find(WILDCARDS).unwrap_or(url.key.len())].into(), ..url.clone() };
        let objects = store.list_objects(&prefix, 3 * MAX_FILES).await.map_err(|error| {
            error.with_fix("check the bucket's name, AWS_PROFILE, and that AWS_REGION is the bucket's region")
        })?;
        if objects.len() == 3 * MAX_FILES {
            return Err(build_limit_error(source));
        }
        let keys = select_keys(&url.key, objects.into_iter().map(|object| object.key).collect())?;
        let names = keys.into_iter().map(|key| ObjectUrl { key, ..url.clone() }.to_string());
        let names = select_data_files(source, names.map(Ok))?;
        let directory = match &mut self.downloads {
            Some(directory) => directory,
            none => none.insert(TempDir::new()?),
        };
        let (directory, first_index) = (directory.path(), fastrand::u32(..));
        let download = async |(index, name): (usize, String)| {
            // The extension can decide the format.
            let path = directory.join(format!("{first_index}-{index}.{}", get_extension(&name)));
            let key = name[format!("s3://{}/", url.bucket).len()..].to_owned();
            store.copy_to_file(&ObjectUrl { key, ..url.clone() }, &mut std::fs::File::create_new(&path)?).await?;
            Ok::<_, Error>(DataFile { path, name })
        };
        futures::stream::iter(names.into_iter().enumerate())
            .map(download)
            .buffered(CONCURRENT_DOWNLOADS)
            .try_collect()
            .await
    }
}

/// The keys that `pattern` stands for: itself, or else those that it matches and those below a directory that it matches.
fn select_keys(pattern: &str, mut keys: Vec<String>) -> Result<Vec<String>> {
    keys.retain(|key| !key.ends_with('/'));
    if keys.iter().any(|key| key == pattern) {
        return Ok(vec![pattern.into()]);
    }
    if !pattern.is_empty() {
        let pattern = parse_pattern(pattern.trim_end_matches('/'))?;
        keys.retain(|key| Path::new(key).ancestors().any(|path| pattern.matches_path_with(path, MATCH_OPTIONS)));
    }
    Ok(keys)
}

fn list_local_files(source: &str) -> Result<Vec<DataFile>> {
    let path = Path::new(source);
    let names = match path.metadata() {
        Ok(metadata) if metadata.is_dir() => select_data_files(source, walk_pattern(&Pattern::escape(source))?)?,
        Err(_) if source.contains(WILDCARDS) => select_data_files(source, walk_pattern(source)?)?,
        // The reader reports a missing file.
        _ => vec![source.into()],
    };
    Ok(names.into_iter().map(|name| DataFile::from(Path::new(&name))).collect())
}

/// The files that match `pattern`, and those below a directory that does.
fn walk_pattern(pattern: &str) -> Result<impl Iterator<Item = Result<String>> + use<>> {
    parse_pattern(pattern)?;
    let pattern = pattern.trim_end_matches('/');
    let [matches, descendants] = [pattern.to_owned(), format!("{pattern}/**/*")]
        .map(|pattern| glob::glob_with(&pattern, MATCH_OPTIONS).map_err(Error::internal));
    let convert_entry = |entry: Result<PathBuf, glob::GlobError>| match entry {
        Ok(path) if path.is_dir() => None,
        Ok(path) => Some(Ok(path.display().to_string())),
        Err(error) => Some(Err(Error::invalid(error).with_fix("check the directory's permissions"))),
    };
    Ok(matches?.chain(descendants?).filter_map(convert_entry))
}

fn parse_pattern(pattern: &str) -> Result<Pattern> {
    Pattern::new(pattern).map_err(|error| {
        Error::invalid(format!("`{pattern}` is not a valid glob: {}", error.msg))
            .with_fix("write `*` for part of a name, and `**` alone for any directories")
    })
}

/// `names` without what is hidden below the fixed part of `source`, such as `_SUCCESS` or `.part.crc`.
fn select_data_files(source: &str, names: impl Iterator<Item = Result<String>>) -> Result<Vec<String>> {
    let count_segments = |path: &str| Path::new(path).components().filter(|part| part.as_os_str() != ".").count();
    let fixed = source.find(WILDCARDS).filter(|_| !Path::new(source).exists());
    let fixed = fixed.map_or(source, |index| &source[..source[..index].rfind('/').unwrap_or(0)]);
    let mut selected = Vec::new();
    for name in names {
        let name = name?;
        let segments = Path::new(&name).iter().filter(|segment| *segment != ".").skip(count_segments(fixed));
        let segments: Vec<_> = segments.map(|segment| segment.to_string_lossy()).collect();
        if segments
            .iter()
            .any(|segment| ["_delta_log", ".hoodie"].contains(&&**segment) || segment.ends_with(".metadata.json"))
        {
            return Err(Error::invalid(format!(
                "{source} is a Delta, Hudi or Iceberg table, whose files also hold deleted rows"
            ))
            .with_fix("check it through its engine, with --connection and --table"));
        }
        // A partition's column may start with `_`.
        if !segments
            .iter()
            .any(|segment| segment.starts_with('.') || (segment.starts_with('_') && !segment.contains('=')))
        {
            selected.push(name);
        }
        if selected.len() > MAX_FILES {
            return Err(build_limit_error(source));
        }
    }
    if selected.is_empty() {
        return Err(ErrorKind::NotFound
            .with_message(format!("{source} has no data files"))
            .with_fix("check the path; names that start with `_` or `.` are left out"));
    }
    selected.sort();
    Ok(selected)
}

fn build_limit_error(source: &str) -> Error {
    Error::invalid(format!("{source} has more files than the limit of {MAX_FILES}"))
        .with_fix("name a longer prefix, such as one partition")
}

fn get_extension(name: &str) -> String {
    Path::new(name).extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// One directory can hold the same rows in two formats, or a note beside its data.
fn require_one_extension(files: &[DataFile]) -> Result<()> {
    let Some(first) = files.first() else { return Ok(()) };
    match files.iter().find(|file| get_extension(&file.name) != get_extension(&first.name)) {
        Some(other) => Err(Error::invalid(format!("{} and {} have different extensions", first.name, other.name))
            .with_fix("select one format with a glob in quotes, as in 'DIRECTORY/**/*.parquet'")),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn select_names(source: &str, names: &[&str]) -> Result<Vec<String>> {
        select_data_files(source, names.iter().map(|name| Ok(name.to_string())))
    }

    #[test]
    fn prefix_selects_a_directory_and_not_its_siblings() {
        let keys = ["a/", "a/1/x.csv", "a/2/x.csv", "a/2/y.parquet", "a_old/x.csv"].map(String::from).to_vec();
        let select = |pattern| select_keys(pattern, keys.clone()).unwrap();
        assert_eq!(select("a"), keys[1..4]);
        assert_eq!(select("a/"), keys[1..4]);
        assert_eq!(select("a/**/*.csv"), keys[1..3]);
        assert_eq!(select("a/[2-9]"), keys[2..4]);
        assert_eq!(select("a/1/x.csv"), keys[1..2]);
        assert_eq!(select(""), keys[1..]);
    }

    #[test]
    fn only_names_below_the_fixed_part_are_hidden() {
        let names = ["_a/_SUCCESS", "_a/.x.crc", "_a/_temporary/x", "_a/_day=1/x", "_a/x"];
        for source in ["_a", "./_a/", "_a/*"] {
            assert_eq!(select_names(source, &names).unwrap(), names[3..], "{source}");
        }
        assert_eq!(select_names("_a", &names[..3]).unwrap_err().message, "_a has no data files");
    }

    #[test]
    fn table_formats_are_rejected() {
        for name in ["t/_delta_log/0.json", "t/metadata/1.metadata.json"] {
            assert!(select_names("t", &["t/x.parquet", name]).unwrap_err().message.contains("deleted rows"));
        }
    }
}
