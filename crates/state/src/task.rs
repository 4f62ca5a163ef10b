//! What a state machine and a function say to each other.

use indexmap::IndexMap;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use lakegate_config::deployment::PipelineMetadata;
use lakegate_core::{Error, Result, value::Scalar};

use crate::run::{Run, RunId};

/// The payload of a Task state.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Task {
    /// A `TaskDefinition` as JSON text, which keeps users' text out of JSONata's reach.
    pub definition: String,
    pub execution: Execution,
    /// The number of a slice or an item, inside a Map state.
    #[serde(default)]
    pub index: Option<usize>,
}

/// The execution that a task belongs to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Execution {
    pub name: String,
    pub started: Timestamp,
    pub redrives: u32,
    pub input: serde_json::Value,
}

/// An execution's input: Lakegate's own, or one that was typed in the console.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Input {
    run: Option<String>,
    date: Option<String>,
    params: IndexMap<String, Scalar>,
    /// The console fills this in by itself.
    #[serde(rename = "Comment")]
    _comment: Option<String>,
}

impl Execution {
    /// The run that Lakegate started this execution for, if it did.
    pub fn parse_run_id(&self, pipeline: &str) -> Option<RunId> {
        RunId::parse(&format!("{pipeline}/{}", self.input.get("run")?.as_str()?))
    }

    /// The run of an execution that was started from the console.
    pub fn build_console_run(&self, id: RunId, metadata: &PipelineMetadata) -> Result<Run> {
        if metadata.has_batches {
            return Err(Error::invalid(format!("`{}` runs only when a poll finds new rows or changes", metadata.name))
                .with_fix("wait for the next poll, or resume a failed run with `lakegate retry`"));
        }
        let usage = r#"start it with {} or {"date": "2027-01-31", "params": {…}}"#;
        let input: Input = serde_json::from_value(self.input.clone())
            .map_err(|error| Error::invalid(format!("cannot read the execution's input: {error}")).with_fix(usage))?;
        if let Some(run) = input.run {
            return Err(Error::invalid(format!("there is no run `{run}`")).with_fix(usage));
        }
        let period = match input.date {
            Some(date) => metadata.calendar.parse_period(&date, self.started)?,
            None => metadata.calendar.find_period_at(self.started)?,
        };
        let run = Run::new(id, "console".into(), period, metadata.resolve_params(&input.params)?, self.started);
        Ok(Run { owner: self.name.clone(), ..run })
    }
}

/// A task's result. It holds counts only, however large the run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TaskResponse {
    /// Seconds until the task should be invoked again; 0 when it is done.
    pub wait: i64,
    /// The run ends here, as skipped.
    pub skipped: bool,
    /// Slices that must be read before `extract` or `reconcile` can finish.
    pub slices: Vec<usize>,
    pub values: IndexMap<String, Scalar>,
}
