//! Compiles a deployment to one state machine a pipeline, and to the plan that CDK and Terraform map onto resources.

mod access;
mod history;
mod machine;
mod monitoring;
mod plan;
mod reconcile_access;
mod target_access;
mod triggers;

pub use history::{count_execution_events, select_poll_schedule};
pub use machine::compile_machine;
pub use monitoring::list_all_alarm_topics;
pub use plan::{Plan, build_plan};

/// Placeholders that CDK or Terraform substitutes.
const PARTITION: &str = "@@partition@@";
const REGION: &str = "@@region@@";
const ACCOUNT: &str = "@@account@@";

fn format_arn(service: &str, resource: &str) -> String {
    format!("arn:{PARTITION}:{service}:{REGION}:{ACCOUNT}:{resource}")
}

#[cfg(test)]
mod tests {
    use super::*;

    use std::path::Path;

    use lakegate_config::{Document, deployment::Deployment};

    /// Compiles a file with one connection of each kind, followed by `body`.
    pub fn compile_file(body: &str) -> Deployment {
        let text = format!(
            "version: 1\nname: shop\nconnections:
  db: {{ type: postgres, secret: db }}
  trino: {{ type: trino, secret: trino }}
  lakehouse: {{ type: databricks, secret: lakehouse, warehouse: w }}
  google: {{ type: gcp, secret: google, project: p, region: r }}
  lake: {{ type: iceberg, catalog: glue, location: s3://tables/warehouse }}
  table_bucket: {{ type: iceberg, catalog: s3tables, warehouse: 'arn:aws:s3tables:r:1:bucket/b' }}
  polaris: {{ type: iceberg, catalog: rest, url: 'https://example.com', secret: polaris }}
  nessie: {{ type: iceberg, catalog: rest, url: 'https://example.org', location: s3://tables/nessie/ }}
  slack: {{ type: slack, secret: slack }}
  email: {{ type: sns, topic: 'arn:aws:sns:r:1:ops' }}\n{body}"
        );
        Document::parse(Path::new("f.yaml"), text).unwrap().compile_deployment(None).unwrap()
    }

    /// Compiles a file whose one pipeline, `p`, has the given flow-style `keys`.
    pub fn compile_pipeline(keys: &str) -> Deployment {
        compile_file(&format!("pipelines:\n  p: {{ {keys} }}"))
    }

    #[test]
    fn examples_compile_to_their_snapshots() {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/lakegate.yaml");
        let deployment = Document::read(&path).unwrap().compile_deployment(None).unwrap();
        let plan = serde_json::json!(build_plan(&deployment).unwrap());
        let machines = deployment
            .pipelines
            .iter()
            .map(|(name, pipeline)| (format!("{name}.asl"), compile_machine(&deployment, pipeline)));
        insta::with_settings!({snapshot_path => "../snapshots", prepend_module_to_snapshot => false, omit_expression => true}, {
            for (name, json) in machines.chain([("plan".into(), plan)]) {
                assert!(!json.to_string().contains("arn:aws"), "{name} names a partition");
                insta::assert_snapshot!(name, format!("{json:#}"));
            }
        });
    }
}
