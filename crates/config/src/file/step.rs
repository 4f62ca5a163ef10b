//! The closed set of steps.
//!
//! A step's JSON is its fingerprint, so a key that is added later must be left out of it while unset.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Load, Rule};
use lakegate_core::{duration::DurationSeconds, template::Template, value::Scalar};

/// A step: one action, and optionally `id`, `timeout` and `retries`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Step")]
pub struct StepEntry {
    /// Names the step in the console and in `{{ steps.ID.x }}`. Default: the action's name.
    pub id: Option<String>,
    /// Fails the step, and cancels its job or query, after this long. Default: 12h.
    pub timeout: Option<DurationSeconds>,
    /// For a job, how often a failed one is submitted again (default 0). Otherwise, retries of a transient error (default 3).
    pub retries: Option<u32>,
    /// Copies the batch to S3.
    pub archive: Option<Destination>,
    /// Copies the batch to Databricks.
    pub land: Option<Land>,
    /// Applies the batch to Iceberg tables.
    pub load: Option<Load>,
    /// Runs a Databricks job to its end.
    pub databricks_job: Option<DatabricksJob>,
    /// Runs a Dataproc Serverless PySpark batch to its end.
    pub dataproc_batch: Option<DataprocBatch>,
    /// Runs SQL that reads, and keeps the result.
    pub query: Option<Query>,
    /// Runs SQL that writes.
    pub execute: Option<Execute>,
    /// Evaluates rules on data.
    pub check: Option<Check>,
    /// Waits for data.
    pub ready: Option<Ready>,
    /// Deletes the batch's rows from the source table.
    pub delete_rows: Option<DeleteRows>,
    /// Proves that the tables of a pipeline equal its source.
    pub reconcile: Option<Reconcile>,
    /// Sends a message.
    pub notify: Option<Notify>,
    /// Runs steps concurrently.
    pub parallel: Option<Vec<StepEntry>>,
    /// Runs one check for each item.
    pub for_each: Option<ForEach>,
}

/// Compares the source of a pipeline with the tables that it merges into. Gives `rows`, `tables` and `verdict`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Reconcile {
    /// A pipeline with a `load` in `mode: merge`.
    pub pipeline: String,
    /// Takes a new snapshot of a table that differs. Under `new_rows`, deletes the rows that the source no longer has.
    #[serde(default)]
    pub repair: bool,
}

/// A file format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    #[default]
    Parquet,
    Jsonl,
    Csv,
}

impl Format {
    /// Every format.
    pub const ALL: [Self; 3] = [Self::Parquet, Self::Jsonl, Self::Csv];

    /// The file name extension, without the dot.
    pub fn extension(self) -> &'static str {
        match self {
            Self::Parquet => "parquet",
            Self::Jsonl => "jsonl",
            Self::Csv => "csv",
        }
    }
}

/// Files in S3, at `<to>/dt=YYYY-MM-DD/<run>/part-00000.<format>`, followed by `_SUCCESS`. Gives `path`, `rows` and `files`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Destination {
    /// `s3://bucket/prefix/`. For a batch of changes, it has `{{ table.name }}`.
    pub to: Template,
    /// Default: parquet.
    #[serde(default)]
    pub format: Format,
    /// Names the date directory, as in `dt=2027-01-31`. No column may have this name. Default: dt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partition_key: Option<String>,
}

/// Files in Databricks, laid out as in S3. Gives `path`, `rows` and `files`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Land {
    /// A databricks connection.
    pub connection: String,
    /// `/Volumes/catalog/schema/volume/directory/` or `dbfs:/directory/`. For a batch of changes, it has `{{ table.name }}`.
    pub to: Template,
    /// Default: parquet.
    #[serde(default)]
    pub format: Format,
    /// Names the date directory, as in `dt=2027-01-31`. No column may have this name. Default: dt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partition_key: Option<String>,
}

/// A run of a saved job. Gives `id` and `url`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DatabricksJob {
    /// A databricks connection.
    pub connection: String,
    /// A name that exactly one job has.
    pub job: Option<String>,
    /// The job's id, in place of `job`.
    pub job_id: Option<i64>,
    /// Job parameters.
    #[serde(default)]
    pub parameters: IndexMap<String, Template>,
}

/// A PySpark batch. Gives `id` and `url`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DataprocBatch {
    /// A gcp connection with a region.
    pub connection: String,
    /// The main file, `gs://….py`.
    pub pyspark: Template,
    /// Arguments for the main file.
    #[serde(default)]
    pub args: Vec<Template>,
    /// More `.py`, `.egg` or `.zip` files.
    #[serde(default)]
    pub python_files: Vec<Template>,
    /// Files for each executor's working directory.
    #[serde(default)]
    pub files: Vec<Template>,
    /// Jars for the class path.
    #[serde(default)]
    pub jars: Vec<Template>,
    /// Spark properties.
    #[serde(default)]
    pub properties: IndexMap<String, Template>,
    /// Such as `2.2`.
    pub runtime_version: Option<String>,
    /// The account that the batch runs as.
    pub service_account: Option<String>,
    /// The subnetwork's name or URI.
    pub subnet: Option<String>,
    /// Labels for the batch. A value with a template is lower-cased and cut to 63 characters, with `-` for each invalid one.
    #[serde(default)]
    pub labels: IndexMap<String, Template>,
    /// Dataproc ends the batch after this long, 10m to 14d. Default: the step's timeout.
    pub ttl: Option<DurationSeconds>,
}

/// SQL that reads. Gives `rows`, and with `save` also `path` and `files`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Query {
    /// A postgres, trino, databricks or gcp connection.
    pub connection: String,
    /// One statement.
    #[serde(default)]
    pub sql: Template,
    /// A file with the statement, relative to the pipeline file.
    pub sql_file: Option<String>,
    /// Also writes the result to S3.
    pub save: Option<Destination>,
}

/// SQL that writes. It is never sent again just because its response was lost.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Execute {
    /// A postgres, trino, databricks or gcp connection.
    pub connection: String,
    /// One statement; Postgres and BigQuery take several.
    #[serde(default)]
    pub sql: Template,
    /// A file with the statement, relative to the pipeline file.
    pub sql_file: Option<String>,
}

/// Rules on a table, the batch or a query's result. Gives `rows` and `verdict`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Check {
    /// `batch`, or the id of an earlier `query` step.
    pub of: Option<String>,
    /// With `table`, in place of `of`: a postgres, trino, databricks or gcp connection.
    pub connection: Option<String>,
    /// The table to check where it is; or under `changes`, with `of: batch`, the table of the batch.
    pub table: Option<Template>,
    /// A SQL condition that narrows the scope.
    #[serde(rename = "where")]
    pub filter: Option<Template>,
    /// Lets an empty scope pass, unless `row_count` has a minimum.
    #[serde(default)]
    pub allow_empty: bool,
    /// Where rules with `severity: quarantine` set rows aside. For `of: batch`.
    pub quarantine: Option<Quarantine>,
    /// At least one, here or in `rules_file`.
    #[serde(default)]
    pub rules: Vec<Rule>,
    /// A file with rules, relative to the pipeline file. They precede those of `rules`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rules_file: Option<String>,
    /// The columns in samples of bad rows. Default: the key and the rule's columns.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub samples: Option<Samples>,
}

/// The columns in samples of bad rows: one of these.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Samples {
    /// Whole rows.
    All,
    /// No samples.
    Off,
    /// Only these columns.
    Columns(Vec<String>),
}

/// Rows set aside get a `lakegate_broken_rules` column. The check also gives `quarantined`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Quarantine {
    /// `s3://bucket/prefix/`.
    pub to: Template,
    /// Default: parquet.
    #[serde(default)]
    pub format: Format,
    /// Names the date directory, as in `dt=2027-01-31`. No column may have this name. Default: dt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partition_key: Option<String>,
    /// More rows than this count or percentage fail the run.
    pub max: Template,
}

/// Polls with backoff until rules pass or a marker exists. With rules, gives `rows`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Ready {
    /// Where `table` or a `gs://` marker is.
    pub connection: Option<String>,
    /// The table to query.
    pub table: Option<Template>,
    /// A SQL condition that narrows the scope.
    #[serde(rename = "where")]
    pub filter: Option<Template>,
    /// What must hold. An empty scope is never ready.
    #[serde(default)]
    pub rules: Vec<Rule>,
    /// A file with rules, relative to the pipeline file. They precede those of `rules`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rules_file: Option<String>,
    /// An `s3://` or `gs://` object, in place of `table`. With a fixed name, one left from an earlier period does not count.
    pub marker: Option<Template>,
    /// Also waits until the row count has not changed for this long.
    pub stable_for: Option<DurationSeconds>,
    /// How long to keep polling. Default: one poll.
    pub wait: Option<DurationSeconds>,
    /// What the run does when `wait` runs out. Default: skip.
    #[serde(default)]
    pub otherwise: Otherwise,
}

impl Ready {
    /// The check that each poll makes of the table.
    pub fn to_check(&self) -> Check {
        Check { filter: self.filter.clone(), rules: self.rules.clone(), ..Check::default() }
    }
}

/// What a run does when its data is not ready.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Otherwise {
    #[default]
    Skip,
    Fail,
}

/// Deletes the row versions that the batch holds, and no others. Takes no keys. Gives `rows`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DeleteRows {}

/// A message of your own. One that cannot be sent does not fail the run.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Notify {
    /// Slack, Discord or SNS connections.
    pub to: Vec<String>,
    /// Plain text.
    pub text: Template,
}

/// Every item is checked and reported, even when one fails.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ForEach {
    /// The values of `{{ item }}`, at most 200.
    pub items: Vec<Scalar>,
    /// A check with `connection` and `table`.
    pub check: Check,
}
