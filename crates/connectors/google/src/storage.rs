//! Marker objects in Cloud Storage.

use jiff::Timestamp;
use lakegate_connector::http::{self, ErrorResponse, Idempotency};
use lakegate_core::{Error, ErrorKind, Result, location::ObjectUrl};
use serde_json::Value;

use crate::{Google, error::RATE_LIMIT_REASONS, resolve_endpoint};

const SERVICE: &str = "Cloud Storage";

impl Google {
    /// When the object's content was last written, or `None` if its bucket is there and it is not.
    pub async fn get_creation_time(&self, object: &ObjectUrl) -> Result<Option<Timestamp>> {
        let url = self.build_storage_url(&[&object.bucket, "o", &object.key])?;
        match self.get_storage_resource(&url).await? {
            Ok(metadata) => {
                // `updated` also moves when only the metadata changes.
                let created = metadata["timeCreated"].as_str().and_then(|time| time.parse().ok());
                created.map(Some).ok_or_else(|| Error::unavailable("Cloud Storage gave no time for the marker"))
            }
            Err(response) => {
                let error = response.to_error(SERVICE);
                // A missing bucket has the status and the reason of a missing object; only the service's message differs.
                if error.kind == ErrorKind::NotFound && !response.detail.contains("bucket does not exist") {
                    return Ok(None);
                }
                Err(error.with_context(object).with_fix("check the bucket's name, and grant storage.objects.get on it"))
            }
        }
    }

    /// Calls `visit` with each name and each directory, with its final `/`, that is one level below `prefix`.
    pub async fn visit_entries(&self, prefix: &ObjectUrl, mut visit: impl FnMut(&str)) -> Result<()> {
        let mut page_token: Option<String> = None;
        loop {
            let mut url = self.build_storage_url(&[&prefix.bucket, "o"])?;
            url.query_pairs_mut()
                .append_pair("prefix", &prefix.key)
                .append_pair("delimiter", "/")
                .append_pair("fields", "prefixes,items(name),nextPageToken")
                .extend_pairs(page_token.map(|token| ("pageToken", token)));
            let page = self.get_storage_resource(&url).await?.map_err(|response| {
                let fix = "check the bucket's name, and grant storage.objects.list on it";
                response.to_error(SERVICE).with_context(prefix).with_fix(fix)
            })?;
            // An empty list is omitted, and a short page can have a successor.
            let names = page["items"].as_array().into_iter().flatten().map(|item| &item["name"]);
            page["prefixes"]
                .as_array()
                .into_iter()
                .flatten()
                .chain(names)
                .filter_map(Value::as_str)
                .for_each(&mut visit);
            page_token = page["nextPageToken"].as_str().map(String::from);
            if page_token.is_none() {
                return Ok(());
            }
        }
    }

    fn build_storage_url(&self, segments: &[&str]) -> Result<url::Url> {
        let mut url = url::Url::parse(&resolve_endpoint(&self.endpoints.storage, "https://storage.googleapis.com"))
            .map_err(Error::invalid)?;
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(["storage", "v1", "b"]).extend(segments);
        }
        Ok(url)
    }

    /// The inner error is a rejection other than a rate limit.
    async fn get_storage_resource(&self, url: &url::Url) -> Result<Result<Value, ErrorResponse>> {
        let client = http::get_shared_client()?;
        let request = async || Ok(client.get(url.clone()).headers(self.get_auth_headers().await?));
        let mut response = http::send_with_retries(SERVICE, Idempotency::Idempotent, &request).await?;
        if response.status() == ::http::StatusCode::UNAUTHORIZED {
            crate::auth::clear_tokens();
            response = http::send_with_retries(SERVICE, Idempotency::Idempotent, &request).await?;
        }
        if response.status().is_success() {
            return http::read_json(SERVICE, response).await.map(Ok);
        }
        let response = ErrorResponse::from_response(response).await;
        if response.code.as_deref().is_some_and(|reason| RATE_LIMIT_REASONS.contains(&reason)) {
            return Err(Error::unavailable(response.to_error(SERVICE).message));
        }
        Ok(Err(response))
    }
}
