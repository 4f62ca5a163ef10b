//! Chooses the S3 client for a table's files.

use lakegate_aws::{ObjectStore, StorageAccess};
use lakegate_config::file::CatalogKind;
use lakegate_connector::http::is_private;
use lakegate_core::{Error, Result};
use serde::Deserialize;
use url::Url;

use super::Catalog;
use crate::metadata::Properties;

/// Vended credentials for the locations that start with `prefix`.
#[derive(Deserialize)]
pub struct StorageCredential {
    prefix: String,
    config: Properties,
}

/// A client with the credentials that the catalog vends for `location`, or else with the function's role.
pub fn open_storage(
    catalog: &Catalog<'_>,
    mut properties: Properties,
    credentials: Vec<StorageCredential>,
    location: &str,
) -> Result<ObjectStore> {
    let matching = credentials.into_iter().filter(|credential| format!("{location}/").starts_with(&credential.prefix));
    properties
        .extend(matching.max_by_key(|credential| credential.prefix.len()).into_iter().flat_map(|found| found.config));
    let mut take = |name: &str| properties.remove(name).filter(|value| !value.is_empty());
    let access_key = take("s3.access-key-id").zip(take("s3.secret-access-key"));
    // A request that the role has signed goes only to S3 itself.
    if access_key.is_none() || catalog.connection.catalog != CatalogKind::Rest {
        return Ok(catalog.aws.objects().clone());
    }
    let access = StorageAccess {
        access_key,
        session_token: take("s3.session-token"),
        region: take("s3.region").or(take("client.region")),
        endpoint: take("s3.endpoint"),
        uses_path_style: take("s3.path-style-access").is_some_and(|value| value.eq_ignore_ascii_case("true")),
    };
    if access.endpoint.as_ref().is_some_and(|endpoint| !Url::parse(endpoint).is_ok_and(|url| is_private(&url))) {
        return Err(Error::invalid("the catalog names an `s3.endpoint` without TLS")
            .with_fix("give its storage an https:// endpoint"));
    }
    Ok(ObjectStore::with_access(catalog.aws.config(), access))
}
