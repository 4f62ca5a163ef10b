//! Creates on the emulator what a real account would have before a deploy: secrets, buckets and table buckets.

use std::collections::BTreeSet;

use lakegate_aws::SignedEndpoint;
use lakegate_config::{
    deployment::Deployment,
    file::{CatalogKind, Connection},
};
use lakegate_core::{Error, Result, error::format_error_chain, location::ObjectUrl};
use reqwest::Method;
use serde_json::{Value, json};

use super::setup::SecretTexts;
use crate::client::DeploymentClient;

/// One request to the emulator.
struct EmulatorRequest<'a> {
    service: &'static str,
    method: Method,
    path: &'a str,
    /// The `X-Amz-Target` header of a JSON-RPC service.
    target: Option<&'a str>,
    body: Option<Value>,
}

impl EmulatorRequest<'_> {
    /// Returns the body of a successful response.
    async fn send(self, client: &DeploymentClient) -> Result<String> {
        let Self { service, method, path, target, body } = self;
        let convert_error = |error: reqwest::Error| {
            Error::unavailable(format!("the emulator failed {service} {path}: {}", format_error_chain(&error)))
        };
        let endpoint = SignedEndpoint::new(client.aws.config(), service, "");
        let (url, body) = (endpoint.format_url() + path, body.map(|body| body.to_string()).unwrap_or_default());
        let mut headers = endpoint.sign_request(method.as_str(), &url, &[], body.as_bytes()).await?;
        headers.extend(target.map(|target| ("x-amz-target".into(), target.into())));
        lakegate_connector::http::install_crypto();
        // A proxy from the environment must not see the secrets.
        let request = reqwest::Client::builder().no_proxy().build().map_err(convert_error)?.request(method, url);
        let request = headers.iter().fold(request.body(body), |request, (name, value)| request.header(name, value));
        let response = request.send().await.and_then(reqwest::Response::error_for_status).map_err(convert_error)?;
        response.text().await.map_err(convert_error)
    }
}

/// Creates `secrets`, and each bucket and table bucket that the deployment names.
pub async fn create_resources(client: &DeploymentClient, secrets: &SecretTexts) -> Result<()> {
    for (name, text) in secrets {
        let (target, body) = (Some("secretsmanager.CreateSecret"), Some(json!({"Name": name, "SecretString": text})));
        EmulatorRequest { service: "secretsmanager", method: Method::POST, path: "/", target, body }
            .send(client)
            .await?;
    }
    let (buckets, table_buckets) = list_buckets(&client.deployment);
    for bucket in buckets {
        if bucket.starts_with("iceberg") {
            return Err(Error::invalid(format!("the emulator cannot have the bucket `{bucket}`")).with_fix(
                "use a name that does not start with `iceberg`, for example through an environment's `vars`",
            ));
        }
        let path = &format!("/{bucket}");
        EmulatorRequest { service: "s3", method: Method::PUT, path, target: None, body: None }.send(client).await?;
    }
    for name in table_buckets {
        let (path, body) = ("/buckets", Some(json!({"name": name})));
        EmulatorRequest { service: "s3tables", method: Method::PUT, path, target: None, body }.send(client).await?;
    }
    Ok(())
}

/// The names of the S3 buckets, and of the table buckets.
fn list_buckets(deployment: &Deployment) -> (BTreeSet<String>, BTreeSet<String>) {
    let (mut buckets, mut table_buckets) = (BTreeSet::new(), BTreeSet::new());
    collect_buckets(&json!(deployment.pipelines), &mut buckets);
    for connection in deployment.connections.values() {
        let Connection::Iceberg(iceberg) = connection else { continue };
        match iceberg.catalog {
            CatalogKind::Glue => collect_buckets(&json!(iceberg.location), &mut buckets),
            CatalogKind::S3Tables => {
                table_buckets.extend(iceberg.warehouse.iter().filter_map(|arn| Some(arn.rsplit_once('/')?.1.into())));
            }
            // Its files belong in its own storage.
            CatalogKind::Rest => {}
        }
    }
    (buckets, table_buckets)
}

/// Adds the bucket of every text in `value` that is an `s3://` URL: targets, quarantines and markers.
fn collect_buckets(value: &Value, buckets: &mut BTreeSet<String>) {
    match value {
        Value::String(text) => {
            let root = text.strip_prefix("s3://").and_then(|rest| rest.split('/').next());
            buckets
                .extend(root.and_then(|name| ObjectUrl::parse_s3(&format!("s3://{name}/")).ok()).map(|url| url.bucket));
        }
        Value::Array(items) => items.iter().for_each(|item| collect_buckets(item, buckets)),
        Value::Object(fields) => fields.values().for_each(|field| collect_buckets(field, buckets)),
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
}

#[cfg(test)]
mod tests {
    use super::{super::setup::tests::adapt_file, *};

    #[test]
    fn buckets_of_targets_markers_and_catalogs_are_listed() {
        let pipelines = "
  p:
    trigger: { new_rows: { connection: db, table: t } }
    steps:
      - archive: { to: 's3://archive/t/' }
      - load: { connection: glue, into: a.t }
      - load: { connection: tables, into: a.t }
  q: { steps: [ready: { marker: 's3://markers/{{ date }}/_SUCCESS' }] }";
        let (buckets, table_buckets) = list_buckets(&adapt_file(pipelines, &[], &["db"]).unwrap().0);
        assert_eq!(Vec::from_iter(buckets), ["archive", "markers", "warehouse"]);
        assert_eq!(Vec::from_iter(table_buckets), ["lake"]);
    }
}
