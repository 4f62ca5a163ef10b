//! Where files go: S3, Cloud Storage, Unity Catalog volumes and DBFS.

use std::fmt;

use crate::{Error, Result};

/// A bucket and a key or key prefix.
#[derive(Clone, Debug, PartialEq)]
pub struct ObjectUrl {
    pub scheme: &'static str,
    pub bucket: String,
    pub key: String,
}

impl ObjectUrl {
    /// Parses an `s3://` URL.
    pub fn parse_s3(url: &str) -> Result<Self> {
        Self::parse(url, &["s3"])
    }

    /// Parses a URL with one of `schemes`. Rejects `.` and `..` segments.
    pub fn parse(url: &str, schemes: &[&'static str]) -> Result<Self> {
        let parsed = schemes.iter().find_map(|scheme| {
            let rest = url.strip_prefix(scheme)?.strip_prefix("://")?;
            let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
            let named =
                bucket.len() >= 3 && bucket.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '.' | '-' | '_'));
            named.then(|| Self { scheme, bucket: bucket.into(), key: key.into() })
        });
        let parsed = parsed.ok_or_else(|| {
            let forms = schemes.iter().map(|scheme| format!("{scheme}://bucket/path")).collect::<Vec<_>>();
            let problem = match url.split_once("://") {
                Some((scheme, _)) if !schemes.contains(&scheme) => {
                    format!("has the scheme `{scheme}`, and only `{}` is supported here", schemes.join("` or `"))
                }
                Some((_, rest)) if !rest.is_empty() && !rest.starts_with('/') => {
                    "has an invalid bucket name: expected at least 3 of a-z, 0-9, `.`, `-` and `_`".into()
                }
                _ => "names no bucket".into(),
            };
            Error::invalid(format!("`{url}` {problem}")).with_fix(format!("write {}", forms.join(" or ")))
        })?;
        reject_dot_segments(url)?;
        Ok(parsed)
    }

    /// Appends `name` to the key as a path segment.
    #[must_use]
    pub fn join(&self, name: &str) -> Self {
        Self { key: join_path(&self.key, name), ..self.clone() }
    }
}

impl fmt::Display for ObjectUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}/{}", self.scheme, self.bucket, self.key)
    }
}

/// An absolute path in a Databricks workspace.
#[derive(Clone, Debug, PartialEq)]
pub enum WorkspacePath {
    Volume(String),
    Dbfs(String),
}

impl WorkspacePath {
    /// Parses a `/Volumes/` or `dbfs:/` path. Rejects `.` and `..` segments.
    pub fn parse(text: &str) -> Result<Self> {
        reject_dot_segments(text)?;
        let dbfs = text.strip_prefix("dbfs:").filter(|path| path.starts_with('/'));
        let path = format!("/{}", dbfs.unwrap_or(text).trim_start_matches('/'));
        let depth = path.split('/').filter(|segment| !segment.is_empty()).count();
        match (path.starts_with("/Volumes/"), dbfs) {
            (true, _) if depth >= 4 => Ok(Self::Volume(path)),
            (false, Some(_)) => Ok(Self::Dbfs(path)),
            _ => Err(Error::invalid(format!("`{text}` is neither in a volume nor on DBFS"))
                .with_fix("write /Volumes/catalog/schema/volume/directory/ or dbfs:/directory/")),
        }
    }

    /// Appends `name` as a path segment.
    #[must_use]
    pub fn join(&self, name: &str) -> Self {
        match self {
            Self::Volume(path) => Self::Volume(join_path(path, name)),
            Self::Dbfs(path) => Self::Dbfs(join_path(path, name)),
        }
    }
}

impl fmt::Display for WorkspacePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Volume(path) => f.write_str(path),
            Self::Dbfs(path) => write!(f, "dbfs:{path}"),
        }
    }
}

/// `name` as one path segment: each byte of a character other than a letter, a digit, `_` and `-` becomes `!` and two
/// hexadecimal digits. `%` would be decoded by some HTTP APIs and readers, and not by others.
pub fn escape_path_segment(name: &str) -> String {
    let mut segment = String::new();
    for character in name.chars() {
        if character.is_alphanumeric() || matches!(character, '_' | '-') {
            segment.push(character);
        } else {
            segment.extend(character.to_string().bytes().map(|byte| format!("!{byte:02X}")));
        }
    }
    segment
}

fn join_path(directory: &str, name: &str) -> String {
    if directory.is_empty() || directory.ends_with('/') {
        format!("{directory}{name}")
    } else {
        format!("{directory}/{name}")
    }
}

/// HTTP clients resolve `..`, which would let a value escape the directory that the file names.
fn reject_dot_segments(path: &str) -> Result<()> {
    if path.split('/').any(|segment| matches!(segment, "." | "..")) {
        return Err(Error::invalid(format!("`{path}` has a `.` or `..` segment")).with_fix("write the path in full"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn splits_url_into_bucket_and_key() {
        let url = ObjectUrl::parse("gs://my.lake/a/b", &["s3", "gs"]).unwrap();
        assert_eq!(url, ObjectUrl { scheme: "gs", bucket: "my.lake".into(), key: "a/b".into() });
    }

    #[test]
    fn rejects_other_schemes_and_invalid_buckets() {
        for url in ["gs://lake/a", "s3://ab/a", "s3://Lake/a", "s3:/lake", "lake/a"] {
            assert!(ObjectUrl::parse_s3(url).is_err(), "{url}");
        }
    }

    #[test]
    fn rejects_dot_segments_but_not_dots_in_names() {
        assert!(ObjectUrl::parse_s3("s3://lake/a/../b").is_err());
        assert!(WorkspacePath::parse("dbfs:/a/./b").is_err());
        assert_eq!(ObjectUrl::parse_s3("s3://lake/a..b").unwrap().key, "a..b");
    }

    #[test]
    fn an_escaped_name_is_one_plain_segment() {
        for (name, expected) in [
            ("Order_items-2", "Order_items-2"),
            ("größe", "größe"),
            ("..", "!2E!2E"),
            ("a/b c", "a!2Fb!20c"),
            ("a!2Fb", "a!212Fb"),
            ("k=*\n%\u{202e}", "k!3D!2A!0A!25!E2!80!AE"),
        ] {
            assert_eq!(escape_path_segment(name), expected);
        }
    }

    #[test]
    fn join_inserts_exactly_one_slash() {
        for (url, expected) in
            [("s3://lake", "s3://lake/f"), ("s3://lake/a", "s3://lake/a/f"), ("s3://lake/a/", "s3://lake/a/f")]
        {
            assert_eq!(ObjectUrl::parse_s3(url).unwrap().join("f").to_string(), expected);
        }
    }

    #[test]
    fn volume_path_needs_catalog_schema_and_volume() {
        assert_eq!(
            WorkspacePath::parse("dbfs:/Volumes/c/s/v").unwrap(),
            WorkspacePath::Volume("/Volumes/c/s/v".into())
        );
        assert!(WorkspacePath::parse("/Volumes/c/s/").is_err());
    }

    #[test]
    fn dbfs_path_needs_its_scheme() {
        assert_eq!(WorkspacePath::parse("dbfs:///raw").unwrap().join("f").to_string(), "dbfs:/raw/f");
        assert!(WorkspacePath::parse("/raw").is_err());
    }

    #[test]
    fn an_invalid_url_names_its_invalid_part() {
        for (url, expected) in [
            ("gs://x/", "has the scheme `gs`, and only `s3` is supported"),
            ("s3://Lake/", "invalid bucket name"),
            ("s3:///a", "names no bucket"),
            ("lake/a", "names no bucket"),
        ] {
            assert!(ObjectUrl::parse_s3(url).unwrap_err().message.contains(expected), "{url}");
        }
    }
}
