//! The pipeline file as users write it. The JSON Schema and the reference page come from these types.

mod changes;
mod connection;
mod load;
mod rule;
mod step;
mod trigger;

pub use changes::*;
pub use connection::*;
use indexmap::IndexMap;
pub use load::*;
pub use rule::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
pub use step::*;
pub use trigger::*;

use lakegate_core::{duration::DurationSeconds, template::Template, value::Scalar};

/// A pipeline file.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct File {
    /// The format's version: 1.
    pub version: u32,
    /// Names the deployment's AWS resources: lower-case letters, digits and hyphens.
    pub name: String,
    /// An IANA time zone for dates and schedules. Default: UTC.
    pub timezone: Option<String>,
    /// Text for `{{ vars.x }}`, filled in by `synth`.
    #[serde(default)]
    pub vars: IndexMap<String, Template>,
    /// Deployments of this file, chosen with `--env`. Without it there is one deployment.
    #[serde(default)]
    pub environments: IndexMap<String, Environment>,
    /// Where functions that talk to Postgres, Trino or a `rest` catalog run, unless the environment says otherwise.
    pub vpc: Option<Vpc>,
    /// Tags for every resource.
    #[serde(default)]
    pub tags: IndexMap<String, String>,
    /// The functions' processor. Default: x86_64.
    #[serde(default)]
    pub architecture: Architecture,
    /// Memory in MB by function name, in place of the defaults.
    #[serde(default)]
    pub memory: IndexMap<String, u32>,
    /// Customer-managed KMS keys (key ARNs, not aliases) that protect the secrets and buckets named here.
    #[serde(default)]
    pub kms_keys: Vec<String>,
    /// Days to keep logs. Default: 30.
    pub log_retention_days: Option<u32>,
    /// How many rules publish their value as a CloudWatch metric, each of which is billed. Default: 100.
    pub max_measure_metrics: Option<usize>,
    /// How long the work bucket keeps the files of a finished run. Default: 7d.
    pub keep_files: Option<DurationSeconds>,
    /// External systems, by the name that steps use.
    #[serde(default)]
    pub connections: IndexMap<String, Connection>,
    /// Alerts for pipelines without their own.
    pub alert: Option<Alert>,
    /// Pipelines by name: letters, digits, `_` and `-`.
    pub pipelines: IndexMap<String, PipelineEntry>,
}

/// One deployment of the file.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Environment {
    /// `false` deploys with every trigger off.
    pub enabled: Option<bool>,
    /// Deploying to another AWS account is rejected.
    pub account: Option<String>,
    /// The AWS region. Default: that of your AWS settings.
    pub region: Option<String>,
    /// Replaces the file's `vars` of the same names.
    #[serde(default)]
    pub vars: IndexMap<String, Template>,
    /// Where functions that talk to Postgres, Trino or a `rest` catalog run.
    pub vpc: Option<Vpc>,
    /// Added to the file's tags.
    #[serde(default)]
    pub tags: IndexMap<String, String>,
}

/// Placement in a VPC.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Vpc {
    /// Subnet ids.
    pub subnets: Vec<String>,
    /// Security group ids.
    pub security_groups: Vec<String>,
}

/// The functions' processor architecture.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Architecture {
    #[default]
    X86_64,
    Arm64,
}

/// A pipeline.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Pipeline")]
pub struct PipelineEntry {
    /// Makes a pipeline for each combination of these values; its name must use `{{ matrix.x }}`.
    #[serde(default)]
    pub matrix: IndexMap<String, Vec<Template>>,
    /// What starts a run. Without one, only `lakegate run` and the console do.
    pub trigger: Option<Trigger>,
    /// `false` deploys the pipeline with its trigger off.
    pub enabled: Option<bool>,
    /// The pipeline's previous name, whose checkpoint, slot and history it keeps.
    pub renamed_from: Option<String>,
    /// Replaces the file's alerts.
    pub alert: Option<Alert>,
    /// Defaults for `{{ params.x }}`, which a run may override.
    #[serde(default)]
    pub params: IndexMap<String, Scalar>,
    /// Run in order.
    pub steps: Vec<StepEntry>,
}

/// Alert recipients and events.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Alert {
    /// Slack, Discord or SNS connections.
    pub to: Vec<String>,
    /// Default: failed, warned, skipped, recovered.
    #[serde(default = "get_default_alert_events")]
    pub when: Vec<AlertEvent>,
}

/// An event that can send an alert.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum AlertEvent {
    Submitted,
    Skipped,
    Warned,
    Failed,
    Recovered,
    Succeeded,
}

fn get_default_alert_events() -> Vec<AlertEvent> {
    vec![AlertEvent::Failed, AlertEvent::Warned, AlertEvent::Skipped, AlertEvent::Recovered]
}
