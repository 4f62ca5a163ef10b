//! A `reconcile` step with what it must know of the pipeline that it examines.

use serde::{Deserialize, Serialize};

use super::{EXTRACT, LoadAction, Pipeline, PipelineMetadata, Step};
use crate::file::{Changes, LoadMode, NewRows, Reconcile, Trigger};

/// The maximum number of slices in which `reconcile` reads rows. Each costs events of the execution's history.
pub const MAX_READ_SLICES: usize = 400;
/// The maximum number of slices in which it then compares their hashes.
pub const MAX_PARTITIONS: usize = 100;

/// A compiled `reconcile` step.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReconcileAction {
    pub settings: Reconcile,
    /// Set once all pipelines are compiled, so it is no part of the step's fingerprint.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub subject: Option<ReconciledPipeline>,
}

/// The source and the merging loads of a pipeline.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReconciledPipeline {
    pub metadata: PipelineMetadata,
    pub source: ReconciledSource,
    pub loads: Vec<ReconciledLoad>,
    /// The source's connection, and then those of `loads`.
    pub connections: Vec<String>,
}

/// The trigger of a pipeline that has batches.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReconciledSource {
    NewRows(Box<NewRows>),
    Changes(Box<Changes>),
}

/// A `load` step with `mode: merge`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReconciledLoad {
    pub action: LoadAction,
    /// Its batches lack the rows that a check quarantined.
    pub follows_quarantine: bool,
}

impl ReconciledPipeline {
    /// `None` unless `pipeline` has batches.
    pub fn from_pipeline(pipeline: &Pipeline) -> Option<Self> {
        let source = match pipeline.trigger.as_ref()? {
            Trigger::NewRows(source) => ReconciledSource::NewRows(source.clone()),
            Trigger::Changes(source) => ReconciledSource::Changes(source.clone()),
            Trigger::Schedule(_) | Trigger::After(_) | Trigger::Event(_) | Trigger::NewObject(_) => return None,
        };
        let describe_load = |(step, action): (&Step, &LoadAction)| ReconciledLoad {
            action: action.clone(),
            follows_quarantine: step.batch_from.as_deref().is_some_and(|id| id != EXTRACT),
        };
        let merges = pipeline.list_loads().into_iter().filter(|(_, load)| load.settings.mode == LoadMode::Merge);
        let loads: Vec<ReconciledLoad> = merges.map(describe_load).collect();
        let mut connections = vec![source.get_connection().to_owned()];
        connections.extend(loads.iter().map(|load| load.action.settings.connection.clone()));
        Some(Self { metadata: pipeline.metadata.clone(), source, loads, connections })
    }
}

impl ReconciledSource {
    /// The name of its Postgres connection.
    pub fn get_connection(&self) -> &str {
        match self {
            Self::NewRows(source) => &source.connection,
            Self::Changes(source) => &source.connection,
        }
    }

    /// `mask_secret`, if a mask needs it.
    pub fn get_mask_secret(&self) -> Option<&str> {
        match self {
            Self::NewRows(source) => source.get_mask_secret(),
            Self::Changes(source) => source.get_mask_secret(),
        }
    }

    /// Megabytes of table that one invocation reads, if the trigger sets that.
    pub fn get_slice_mb(&self) -> Option<u64> {
        match self {
            Self::NewRows(source) => source.slice_mb,
            Self::Changes(source) => source.slice_mb,
        }
    }
}
