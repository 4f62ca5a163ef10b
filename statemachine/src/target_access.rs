//! IAM for the tables that `load` fills.

use std::collections::{BTreeMap, BTreeSet};

use lakegate_config::{
    deployment::{Deployment, Pipeline, TargetName},
    file::CatalogKind,
};
use serde_json::{Value, json};

use crate::{
    access::{build_allow_statement, format_s3_arn, widen_prefixes},
    format_arn,
};

/// A matrix can name more tables than a policy holds. Above this, a role gets every table of their namespaces.
const MAX_GLUE_TABLES: usize = 40;

/// The statements that let a role read the targets of the `load` steps of `pipelines`, and if `can_write` also create
/// and change them. A `rest` catalog's secret is not among them, since it is granted with its connection.
pub fn allow_targets<'a>(
    deployment: &'a Deployment,
    pipelines: impl IntoIterator<Item = &'a Pipeline>,
    can_write: bool,
) -> Vec<Option<Value>> {
    let (mut glue_tables, mut directories) = (Vec::new(), Vec::new());
    let mut bucket_namespaces: BTreeMap<&str, BTreeSet<String>> = BTreeMap::new();
    for pipeline in pipelines {
        for (_, load) in pipeline.list_loads() {
            let Some(connection) = deployment.find_catalog(load) else { continue };
            let pattern = load.build_target_pattern(pipeline);
            let namespace = pattern.namespace.join(".");
            let location = connection.location.as_ref().and_then(|location| location.strip_prefix("s3://"));
            let location = location.map(|location| format!("{}/", location.trim_end_matches('/')));
            match connection.catalog {
                CatalogKind::Glue => {
                    // A table that is taken over can be in any directory.
                    let directory = if load.settings.take_over { "*".into() } else { format!("{namespace}/") };
                    let directory = directory.split('*').next().unwrap_or_default();
                    directories.extend(location.map(|location| location + directory));
                    glue_tables.push(pattern);
                }
                CatalogKind::S3Tables => {
                    let bucket = connection.warehouse.as_deref().unwrap_or_default();
                    bucket_namespaces.entry(bucket).or_default().insert(namespace);
                }
                // The catalog may choose a table's directory.
                CatalogKind::Rest => directories.extend(location),
            }
        }
    }
    let allow = |reads: &[&str], writes: &[&str], resources: Vec<String>| {
        build_allow_statement(&[reads, if can_write { writes } else { &[] }].concat(), resources)
    };
    let directories = widen_prefixes(directories);
    let buckets = directories.iter().map(|path| format_s3_arn(path.split('/').next().unwrap_or_default()));
    let mut statements = vec![
        allow(
            &["glue:GetCatalog", "glue:GetDatabase", "glue:GetTable"],
            &["glue:CreateDatabase", "glue:CreateTable", "glue:UpdateTable"],
            list_glue_resources(&glue_tables),
        ),
        allow(
            &["s3:GetObject"],
            &["s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"],
            directories.iter().map(|path| format_s3_arn(path) + "*").collect(),
        ),
        // Also for a reader: without this, S3 answers a missing key with 403.
        allow(&["s3:ListBucket"], &[], buckets.collect()),
    ];
    for (bucket, namespaces) in bucket_namespaces {
        statements.push(allow(
            &["s3tables:GetTableBucket", "s3tables:GetNamespace"],
            &["s3tables:CreateNamespace", "s3tables:CreateTable"],
            vec![bucket.into()],
        ));
        let mut tables = allow(
            &["s3tables:GetTableMetadataLocation", "s3tables:GetTableData"],
            &["s3tables:UpdateTableMetadataLocation", "s3tables:PutTableData"],
            vec![format!("{bucket}/table/*")],
        );
        // A table's ARN has a generated id in place of its name.
        tables
            .iter_mut()
            .for_each(|tables| tables["Condition"] = json!({"StringLike": {"s3tables:namespace": namespaces}}));
        statements.push(tables);
    }
    statements
}

/// Glue authorizes an action on a table against the table, its database and the catalog.
fn list_glue_resources(patterns: &[TargetName]) -> Vec<String> {
    let list_resources = |pattern: &TargetName| {
        let (database, table) =
            (pattern.namespace.join("."), if patterns.len() > MAX_GLUE_TABLES { "*" } else { &pattern.table });
        ["catalog".into(), format!("database/{database}"), format!("table/{database}/{table}")]
    };
    patterns.iter().flat_map(list_resources).map(|resource| format_arn("glue", &resource)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        build_plan,
        tests::{compile_file, compile_pipeline},
    };

    fn compile_load(keys: &str) -> Deployment {
        compile_pipeline(&format!(
            "trigger: {{ changes: {{ connection: db, publication: all }} }}, steps: [load: {{ {keys} }}]"
        ))
    }

    /// The resources on which the writer of the targets may call `action`, without their service, region and account.
    fn list_resources(deployment: &Deployment, action: &str) -> Vec<String> {
        let statements = allow_targets(deployment, deployment.pipelines.values(), true).into_iter().flatten();
        let statements =
            statements.filter(|statement| statement["Action"].as_array().unwrap().contains(&action.into()));
        let resources = statements.flat_map(|statement| statement["Resource"].as_array().unwrap().clone());
        resources.map(|arn| arn.as_str().unwrap().rsplit(':').next().unwrap().to_owned()).collect()
    }

    #[test]
    fn policies_of_all_catalogs_match_their_snapshot() {
        let steps = ["lake", "table_bucket", "polaris", "nessie"]
            .map(|name| format!("load: {{ connection: {name}, into: 'shop.{{{{ table.name }}}}' }}"));
        let trigger = "trigger: { changes: { connection: db, publication: all } }";
        let deployment = compile_pipeline(&format!("{trigger}, steps: [{}]", steps.join(", ")));
        let reader: Vec<Value> =
            allow_targets(&deployment, deployment.pipelines.values(), false).into_iter().flatten().collect();
        let json = json!({"load": build_plan(&deployment).unwrap().functions["load"], "reader": reader});
        insta::with_settings!({snapshot_path => "../snapshots", prepend_module_to_snapshot => false, omit_expression => true}, {
            insta::assert_snapshot!("load", format!("{json:#}"));
        });
    }

    #[test]
    fn access_to_files_ends_at_the_fixed_part_of_the_namespace() {
        for (keys, expected) in [
            ("connection: lake, into: 'shop.{{ table.name }}'", &["tables/warehouse/shop/*"][..]),
            ("connection: lake, into: 'eu_{{ table.schema }}.{{ table.name }}'", &["tables/warehouse/eu_*"]),
            ("connection: lake, into: 'shop.{{ table.name }}', take_over: true", &["tables/warehouse/*"]),
            ("connection: nessie, into: 'shop.{{ table.name }}'", &["tables/nessie/*"]),
            ("connection: polaris, into: 'shop.{{ table.name }}'", &[]),
            ("connection: table_bucket, into: 'shop.{{ table.name }}'", &[]),
        ] {
            assert_eq!(list_resources(&compile_load(keys), "s3:DeleteObject"), expected, "{keys}");
        }
    }

    #[test]
    fn glue_tables_are_listed_by_name_until_a_policy_cannot_hold_them() {
        let compile_matrix = |count| {
            let tables = json!((0..count).map(|index| format!("T{index}")).collect::<Vec<_>>());
            compile_file(&format!(
                "pipelines:\n  'p_{{{{ matrix.t }}}}':\n    matrix: {{ t: {tables} }}
    trigger: {{ new_rows: {{ connection: db, table: '{{{{ matrix.t }}}}' }} }}
    steps: [load: {{ connection: lake, into: 'shop.{{{{ table.name }}}}' }}]"
            ))
        };
        for (count, expected) in [(1, "table/shop/t0"), (140, "table/shop/*")] {
            let deployment = compile_matrix(count);
            assert_eq!(list_resources(&deployment, "glue:UpdateTable"), ["catalog", "database/shop", expected]);
            build_plan(&deployment).unwrap();
        }
    }

    #[test]
    fn load_joins_the_vpc_only_for_a_rest_catalog() {
        for (connection, expected) in [("lake", false), ("table_bucket", false), ("polaris", true)] {
            let deployment = compile_file(&format!(
                "vpc: {{ subnets: a, security_groups: b }}\npipelines:\n  p:
    trigger: {{ new_rows: {{ connection: db, table: t }} }}
    steps: [load: {{ connection: {connection}, into: a.b }}]"
            ));
            assert_eq!(build_plan(&deployment).unwrap().functions["load"].vpc.is_some(), expected, "{connection}");
        }
    }
}
