//! A compiled pipeline and its steps.

use indexmap::IndexMap;
use lakegate_core::{
    Error, Result,
    duration::DurationSeconds,
    value::{Scalar, Value, Values},
};
use serde::{Deserialize, Serialize};

use super::{Action, LoadAction, StepKind};
use crate::{
    file::{Alert, AlertEvent, Changes, ForEach, NewObject, NewRows, Trigger},
    period::{Calendar, Period},
};

/// A compiled pipeline. With a `new_rows` or `changes` trigger, its first step is `extract`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pipeline {
    /// The alias is the key that release 0.1.0 deployed.
    #[serde(alias = "header")]
    pub metadata: PipelineMetadata,
    pub enabled: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub renamed_from: Option<String>,
    pub trigger: Option<Trigger>,
    pub steps: Vec<Step>,
}

/// The pipeline's settings that are passed with every task.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PipelineMetadata {
    pub name: String,
    pub calendar: Calendar,
    pub params: IndexMap<String, Scalar>,
    /// Parameters without a default, which an event or the caller must give.
    pub required_params: Vec<String>,
    pub has_batches: bool,
    pub alert: Option<Alert>,
    /// The deployment's, for the commands that messages quote.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub environment: Option<String>,
}

impl PipelineMetadata {
    /// The defaults with `overrides` applied.
    pub fn resolve_params(&self, overrides: &IndexMap<String, Scalar>) -> Result<IndexMap<String, Scalar>> {
        let mut params = self.params.clone();
        for (name, given) in overrides {
            let value = match self.params.get(name) {
                Some(default) => {
                    default.coerce_override(given).map_err(|error| error.with_context(format!("parameter `{name}`")))?
                }
                None if self.required_params.contains(name) => given.clone(),
                None => {
                    return Err(Error::invalid(format!("pipeline `{}` has no parameter `{name}`", self.name))
                        .with_fix("check the spelling, or add it under `params:`"));
                }
            };
            params.insert(name.clone(), value);
        }
        match self.required_params.iter().find(|name| !params.contains_key(*name)) {
            Some(name) => Err(Error::invalid(format!("parameter `{name}` has no default"))
                .with_fix(format!("give it, as in --param {name}=VALUE"))),
            None => Ok(params),
        }
    }

    /// The template values that a run has from its start. `params` override the defaults.
    pub fn build_run_values(&self, run_id: &str, period: &Period, params: &IndexMap<String, Scalar>) -> Result<Values> {
        let mut values = self.calendar.build_period_values(period)?;
        values.insert("run.id".into(), Value::from_text(run_id));
        values.extend(
            self.params
                .iter()
                .chain(params)
                .map(|(name, value)| (format!("params.{name}"), Value::Scalar(value.clone()))),
        );
        Ok(values)
    }

    /// The names of the connections that are alerted on `alert_event`.
    pub fn get_recipients(&self, alert_event: AlertEvent) -> &[String] {
        self.alert.as_ref().filter(|alert| alert.when.contains(&alert_event)).map_or(&[], |alert| &alert.to)
    }
}

impl Pipeline {
    /// The pipeline's name.
    pub fn name(&self) -> &str {
        &self.metadata.name
    }

    /// The source, if the trigger is `new_rows`.
    pub fn new_rows(&self) -> Option<&NewRows> {
        if let Trigger::NewRows(source) = self.trigger.as_ref()? { Some(source) } else { None }
    }

    /// The source, if the trigger is `changes`.
    pub fn changes(&self) -> Option<&Changes> {
        if let Trigger::Changes(source) = self.trigger.as_ref()? { Some(source) } else { None }
    }

    /// The settings, if the trigger is `new_object`.
    pub fn new_object(&self) -> Option<&NewObject> {
        if let Trigger::NewObject(source) = self.trigger.as_ref()? { Some(source) } else { None }
    }

    /// The tables that checks with `of: batch` name, as the file writes them.
    pub fn list_checked_tables(&self) -> &[String] {
        self.steps.first().map_or(&[], |extract| &extract.checked_tables)
    }

    /// The `load` steps, in order.
    pub fn list_loads(&self) -> Vec<(&Step, &LoadAction)> {
        let leaves = self.list_leaves().into_iter();
        leaves
            .filter_map(|step| if let Action::Load(load) = &step.action { Some((step, &**load)) } else { None })
            .collect()
    }

    /// Whether its trigger runs. A disabled `changes` pipeline goes on capturing, so that its slot retains no WAL.
    pub fn has_active_trigger(&self) -> bool {
        self.enabled || self.changes().is_some()
    }

    /// Whether any rule compares with earlier runs.
    pub fn has_usual_bound(&self) -> bool {
        self.list_leaves().iter().flat_map(|step| step.action.rules()).any(|rule| rule.settings().usual.is_some())
    }

    /// Returns the position and identity of each leaf step.
    pub fn build_outline(&self) -> Vec<StepOutline> {
        let outline_leaf = |stage: usize, step: &Step| StepOutline {
            id: step.id.clone(),
            kind: step.action.kind(),
            fingerprint: step.fingerprint.clone(),
            rules_digest: step.action.has_quarantine().then(|| {
                lakegate_core::compute_digest(&[&lakegate_core::to_json(&step.action.without_descriptions())])
            }),
            stage,
            has_explicit_id: step.has_explicit_id,
        };
        let stages = self.steps.iter().enumerate();
        stages
            .flat_map(|(stage, step)| step.list_leaves().into_iter().map(move |leaf| outline_leaf(stage, leaf)))
            .collect()
    }

    /// Whether it has a `delete_rows` step.
    pub fn deletes_rows(&self) -> bool {
        self.steps.iter().any(|step| step.action.kind() == StepKind::DeleteRows)
    }

    /// The steps that do work, in order, with `parallel` flattened.
    pub fn list_leaves(&self) -> Vec<&Step> {
        self.steps.iter().flat_map(Step::list_leaves).collect()
    }
}

/// A compiled step: an action with its id and limits.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Step {
    pub id: String,
    /// Identifies the work, so that a retry on a changed definition knows what has been done.
    pub fingerprint: String,
    pub timeout: DurationSeconds,
    pub retries: Option<u32>,
    /// The step whose files are the batch here: `extract`, or the last check with a quarantine.
    pub batch_from: Option<String>,
    pub action: Action,
    /// The ids of the other steps that write to the same directory, in other formats.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub directory_peers: Vec<String>,
    /// For `extract`, the tables that the checks of its execution name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub checked_tables: Vec<String>,
    /// Whether the file gives the id. Only the outline needs this.
    #[serde(skip)]
    pub has_explicit_id: bool,
}

impl Step {
    /// The branches of a `parallel`, or else the step itself.
    pub fn list_leaves(&self) -> Vec<&Self> {
        let Action::Parallel(branches) = &self.action else { return vec![self] };
        branches.iter().flat_map(Self::list_leaves).collect()
    }

    /// The `wait` of a `ready` step.
    pub fn get_ready_wait(&self) -> Option<DurationSeconds> {
        if let Action::Ready(ready) = &self.action { ready.wait } else { None }
    }

    /// The elapsed time at which the step times out. A `ready` step's timeout starts where its `wait` ends.
    pub fn get_time_limit(&self) -> DurationSeconds {
        DurationSeconds(self.timeout.0 + self.get_ready_wait().map_or(0, |wait| wait.0))
    }

    /// The id of the record of one `for_each` item.
    pub fn format_item_id(&self, item: &Scalar) -> String {
        format!("{}[{item}]", self.id)
    }

    /// The check that a `for_each` step makes of one item.
    #[must_use]
    pub fn for_item(&self, each: &ForEach, item: &Scalar) -> Self {
        Self {
            id: self.format_item_id(item),
            fingerprint: lakegate_core::compute_digest(&[&self.fingerprint, &item.to_string()]),
            action: Action::Check(each.check.clone()),
            ..self.clone()
        }
    }
}

/// A step's position and identity in the definition that a run last used.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StepOutline {
    pub id: String,
    pub kind: StepKind,
    pub fingerprint: String,
    /// A digest of the rules of a check with a quarantine, whose fingerprint ignores edits.
    pub rules_digest: Option<String>,
    /// The index of the top-level step. The branches of a `parallel` share one.
    pub stage: usize,
    pub has_explicit_id: bool,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::*;

    #[test]
    fn parameter_overrides_are_coerced_and_must_be_declared() {
        let pipeline = compile_pipeline("    params: { n: 1 }\n    steps: [notify: { to: slack, text: hi }]").unwrap();
        let resolve = |name: &str| pipeline.metadata.resolve_params(&[(name.into(), Scalar::Text("7".into()))].into());
        assert_eq!(resolve("n").unwrap()["n"], Scalar::Integer(7));
        assert_contains(resolve("m").unwrap_err(), &["no parameter `m`"]);
    }

    #[test]
    fn outline_gives_parallel_branches_one_stage() {
        let pipeline = compile_pipeline(&format_batch_pipeline(
            "[parallel: [archive: { to: s3://lake/a }, archive: { to: s3://lake/b }], delete_rows: {}]",
        ));
        assert_eq!(pipeline.unwrap().build_outline().iter().map(|step| step.stage).collect::<Vec<_>>(), [0, 1, 1, 2]);
    }
}
