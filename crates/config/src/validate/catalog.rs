//! Validates an `iceberg` connection.

use lakegate_core::{arn::Arn, format_variant, location::ObjectUrl};
use url::{Host, Url};

use super::{Diagnostics, overlaps};
use crate::{
    deployment::Deployment,
    file::{CatalogKind, IcebergConnection},
    node::Node,
};

const TABLE_BUCKET_FORMAT: &str = "arn:PARTITION:s3tables:REGION:ACCOUNT:bucket/NAME";

pub(super) fn validate_catalog(
    diagnostics: &mut Diagnostics,
    deployment: &Deployment,
    connection: &IcebergConnection,
    node: &Node,
) {
    let IcebergConnection { catalog, location, warehouse, url, secret } = connection;
    let ((required_key, example), optional_keys): (_, &[&str]) = match catalog {
        CatalogKind::Glue => (("location", "s3://bucket/warehouse/"), &[]),
        CatalogKind::S3Tables => (("warehouse", TABLE_BUCKET_FORMAT), &[]),
        CatalogKind::Rest => (("url", "https://catalog.example.com/api/catalog"), &["location", "warehouse", "secret"]),
    };
    let name = format_variant(catalog);
    for (key, value) in [("location", location), ("warehouse", warehouse), ("url", url), ("secret", secret)] {
        if key == required_key {
            let (message, fix) = (format!("`catalog: {name}` needs `{key}`"), format!("add `{key}: {example}`"));
            diagnostics.require_that(value.is_some(), node, message, fix);
        } else {
            let message = format!("`catalog: {name}` takes no `{key}`");
            let is_allowed = value.is_none() || optional_keys.contains(&key);
            diagnostics.require_that(is_allowed, node.get_key(key), message, "remove it, or use `catalog: rest`");
        }
    }
    match (catalog, warehouse, url) {
        (CatalogKind::S3Tables, Some(arn), _) => {
            validate_table_bucket(diagnostics, deployment, arn, node.get_or_self("warehouse"));
        }
        (CatalogKind::Rest, _, Some(url)) => validate_url(diagnostics, url, node.get_or_self("url")),
        (CatalogKind::Glue | CatalogKind::S3Tables | CatalogKind::Rest, ..) => {}
    }
    if let Some(location) = location.as_ref().filter(|_| *catalog != CatalogKind::S3Tables) {
        let node = node.get_or_self("location");
        let is_fixed = !location.contains("{{");
        let fix = "write it out, or use `vars`; each table gets its own directory under it";
        diagnostics.require_that(is_fixed, node, "`location` must be known when deploying", fix);
        if is_fixed && diagnostics.record_result(node, ObjectUrl::parse_s3(location)).is_some() {
            overlaps::check_catalog_location(diagnostics, deployment, location, node);
        }
    }
}

fn validate_table_bucket(diagnostics: &mut Diagnostics, deployment: &Deployment, text: &str, node: &Node) {
    let is_plain = |name: &str| !name.is_empty() && name.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-'));
    let arn = Arn::parse(text).filter(|arn| {
        arn.service == "s3tables"
            && [arn.partition, arn.region, arn.account].into_iter().all(is_plain)
            && arn.resource.strip_prefix("bucket/").is_some_and(is_plain)
    });
    let fix = format!("write {TABLE_BUCKET_FORMAT}, which `aws s3tables list-table-buckets` prints");
    diagnostics.require_that(arn.is_some(), node, "`warehouse` is not the ARN of a table bucket", fix);
    if let Some((arn, region)) = arn.zip(deployment.hosting.region.as_ref()) {
        let message = format!("this table bucket is in {}, and the deployment in {region}", arn.region);
        let fix = format!("name a table bucket in {region}; `vars` can give each environment its own");
        diagnostics.require_that(arn.region == region, node, message, fix);
    }
}

/// The messages omit `text`, which may hold a credential.
fn validate_url(diagnostics: &mut Diagnostics, text: &str, node: &Node) {
    let is_loopback = |host: Host<&str>| match host {
        Host::Domain(name) => name == "localhost",
        Host::Ipv4(address) => address.is_loopback(),
        Host::Ipv6(address) => address.is_loopback(),
    };
    let url = Url::parse(text)
        .ok()
        .filter(|url| url.scheme() == "https" || (url.scheme() == "http" && url.host().is_some_and(is_loopback)));
    let fix = "write https://HOST/PATH; http:// is only for a loopback host";
    diagnostics.require_that(url.is_some(), node, "`url` is not an https:// URL", fix);
    let has_suffix = |url: Url| {
        let path = url.path().trim_end_matches('/');
        url.query().is_some() || url.fragment().is_some() || path.ends_with("/v1") || path.ends_with("/v1/config")
    };
    let fix = "end it before `/v1`, and give the warehouse as `warehouse`";
    diagnostics.require_that(!url.is_some_and(has_suffix), node, "`/v1/config` cannot be appended to this `url`", fix);
}

#[cfg(test)]
mod tests {
    use crate::test_support::*;

    const TABLE_BUCKET: &str = "arn:aws:s3tables:eu-west-1:123456789012:bucket/lake";

    fn compile_connection(keys: &str) -> lakegate_core::Result<()> {
        let text = format!(
            "version: 1\nname: shop\nenvironments: {{ prod: {{ region: eu-west-1 }} }}\nconnections:
  db: {{ type: postgres, secret: db }}
  lake: {{ type: iceberg, {keys} }}\npipelines:\n  p:\n{}",
            format_changes_pipeline("[archive: { to: 's3://lake/raw/{{ table.name }}/' }]")
        );
        crate::Document::parse("f.yaml".as_ref(), text)?.compile_deployment(Some("prod")).map(drop)
    }

    #[test]
    fn each_catalog_accepts_its_own_keys() {
        for keys in [
            "catalog: glue, location: s3://lake/raw_tables",
            &format!("catalog: s3tables, warehouse: '{TABLE_BUCKET}'"),
            "catalog: rest, url: 'https://example.com/api/', warehouse: w, secret: s, location: s3://other/",
            "catalog: rest, url: 'http://[::1]:8181'",
        ] {
            assert_eq!(compile_connection(keys), Ok(()), "{keys}");
        }
    }

    #[test]
    fn each_mistake_is_reported_once_with_position_cause_and_fix() {
        let format_bucket = |from, to| format!("catalog: s3tables, warehouse: '{}'", TABLE_BUCKET.replace(from, to));
        for (keys, expected) in [
            ("catalog: glue", ["needs `location`", "s3://bucket/"]),
            ("catalog: s3tables", ["needs `warehouse`", "bucket/NAME"]),
            ("catalog: rest, secret: s", ["needs `url`", "https://"]),
            ("catalog: glue, location: s3://other, secret: s", ["takes no `secret`", "remove it"]),
            ("catalog: glue, location: gs://other", ["has the scheme `gs`", "s3://bucket/path"]),
            ("catalog: glue, location: 's3://other/{{ table.name }}'", ["known when deploying", "`vars`"]),
            ("catalog: glue, location: s3://lake", ["overlaps", "`archive` in `p`"]),
            ("catalog: glue, location: s3://lake/raw/tables", ["overlaps", "beside"]),
            (&(format_bucket("", "") + ", location: s3://lake"), ["takes no `location`", "remove it"]),
            (&format_bucket("/lake", "/lake/table/1"), ["not the ARN", "list-table-buckets"]),
            (&format_bucket("/lake", "/*"), ["not the ARN", "list-table-buckets"]),
            (&format_bucket("eu-west-1", "us-east-1"), ["is in us-east-1", "in eu-west-1"]),
            ("catalog: rest, url: 'http://example.com'", ["not an https://", "loopback"]),
            ("catalog: rest, url: 'https://example.com/v1/'", ["cannot be appended", "before `/v1`"]),
            ("catalog: rest, url: 'https://user:marked@example.com'", ["has a password", "secret"]),
        ] {
            let error = compile_connection(keys).expect_err(keys).to_string();
            assert_contains(&error, &expected);
            assert!(error.matches("f.yaml:6:").count() == 1 && !error.contains("marked"), "{error}");
        }
    }
}
