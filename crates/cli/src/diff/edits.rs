//! Compares definitions in the terms of the pipeline file, without what the compiler derives.

use std::fmt;

use indexmap::IndexSet;
use lakegate_config::deployment::{Action, Deployment, Pipeline, Step};
use serde::Serialize;
use serde_json::{Map, Value, json};

const MAX_VALUE_BYTES: usize = 240;

/// One key whose value changes, or one item that a list gains or loses. Values are flow-style YAML.
#[derive(Debug, PartialEq, Serialize)]
pub struct Edit {
    pub key: String,
    pub old: Option<String>,
    pub new: Option<String>,
}

impl fmt::Display for Edit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shorten = |text: &Option<String>| {
            text.as_ref().map(|text| lakegate_core::truncate_text(text, MAX_VALUE_BYTES).replace(char::is_control, " "))
        };
        match (shorten(&self.old), shorten(&self.new)) {
            (Some(old), Some(new)) => write!(f, "~ {}: {old} -> {new}", self.key),
            (Some(old), None) => write!(f, "- {}: {old}", self.key),
            (None, new) => write!(f, "+ {}: {}", self.key, new.unwrap_or_default()),
        }
    }
}

/// The edits of the keys outside `pipelines`.
pub fn list_setting_edits(old: &Deployment, new: &Deployment) -> Vec<Edit> {
    let [old, new] = [old, new].map(|deployment| {
        let mut settings = json!(deployment.hosting);
        settings["keep_files"] = json!(deployment.keep_files);
        settings["max_measure_metrics"] = json!(deployment.max_measure_metrics);
        settings["alert"] = json!(deployment.alert);
        settings["connections"] = json!(deployment.connections);
        settings
    });
    list_edits(&old, &new)
}

/// The edits of a pipeline's keys. Steps are matched by id.
pub fn list_pipeline_edits(old: &Pipeline, new: &Pipeline) -> Vec<Edit> {
    let mut edits = list_edits(&describe_pipeline(old), &describe_pipeline(new));
    let list_shared_ids = |own: &Pipeline, other: &Pipeline| {
        let ids = own.steps.iter().map(|step| step.id.as_str());
        ids.filter(|id| other.steps.iter().any(|step| step.id == *id)).collect::<Vec<_>>().join(", ")
    };
    let (old_order, new_order) = (list_shared_ids(old, new), list_shared_ids(new, old));
    if old_order != new_order {
        edits.push(Edit { key: "order of steps".into(), old: Some(old_order), new: Some(new_order) });
    }
    edits
}

/// The edits from `old` to `new`, with keys joined by `.`.
pub fn list_edits(old: &Value, new: &Value) -> Vec<Edit> {
    let mut edits = Vec::new();
    compare_values("", old, new, &mut edits);
    edits
}

fn describe_pipeline(pipeline: &Pipeline) -> Value {
    let mut steps = Map::new();
    pipeline.steps.iter().for_each(|step| describe_step(step, &mut steps));
    json!({
        "renamed_from": pipeline.renamed_from,
        "enabled": pipeline.enabled,
        "trigger": pipeline.trigger,
        "timezone": pipeline.metadata.calendar.timezone,
        "params": pipeline.metadata.params,
        "alert": pipeline.metadata.alert,
        "steps": steps,
    })
}

fn describe_step(step: &Step, steps: &mut Map<String, Value>) {
    let settings = match &step.action {
        // These have the trigger's settings.
        Action::Extract(_) | Action::ExtractChanges(_) => return,
        Action::DeleteRows(_) => json!({}),
        Action::Load(load) => json!(load.settings),
        Action::Reconcile(reconcile) => json!(reconcile.settings),
        Action::Parallel(branches) => {
            branches.iter().for_each(|branch| describe_step(branch, steps));
            branches.iter().map(|branch| branch.id.clone()).collect()
        }
        action => json!(action).as_object().and_then(|tagged| tagged.values().next().cloned()).unwrap_or_default(),
    };
    let kind = step.action.kind().to_string();
    steps.insert(step.id.clone(), json!({kind: settings, "timeout": step.timeout, "retries": step.retries}));
}

fn compare_values(key: &str, old: &Value, new: &Value, edits: &mut Vec<Edit>) {
    let (old_items, new_items) = match (old, new) {
        _ if old == new => return,
        (Value::Object(old_entries), Value::Object(new_entries)) => {
            for name in new_entries.keys().chain(old_entries.keys()).collect::<IndexSet<_>>() {
                // A step's default id is its kind, which need not be said twice.
                let is_repeated = key.strip_prefix("steps.") == Some(name);
                let child = if is_repeated { key.into() } else { format!("{key}.{name}") };
                compare_values(child.trim_start_matches('.'), &old[name], &new[name], edits);
            }
            return;
        }
        (Value::Array(old), Value::Array(new)) => {
            (old.iter().map(format_value).collect(), new.iter().map(format_value).collect())
        }
        (Value::String(old), Value::String(new)) if old.contains('\n') || new.contains('\n') => {
            (old.lines().map(String::from).collect(), new.lines().map(String::from).collect())
        }
        _ => (IndexSet::new(), IndexSet::new()),
    };
    let count = edits.len();
    let build_edit =
        |old: Option<&String>, new: Option<&String>| Edit { key: key.into(), old: old.cloned(), new: new.cloned() };
    edits.extend(old_items.difference(&new_items).map(|item| build_edit(Some(item), None)));
    edits.extend(new_items.difference(&old_items).map(|item| build_edit(None, Some(item))));
    if edits.len() == count {
        let [old, new] = [old, new].map(|value| (!value.is_null()).then(|| format_value(value)));
        edits.push(Edit { key: key.into(), old, new });
    }
}

/// Flow-style YAML without the keys that are unset.
fn format_value(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => format!("[{}]", items.iter().map(format_value).collect::<Vec<_>>().join(", ")),
        Value::Object(entries) => {
            let is_set = |value: &Value| !value.is_null() && *value != json!([]) && *value != json!(false);
            let entries = entries.iter().filter(|(_, value)| is_set(value));
            let entries: Vec<String> = entries.map(|(key, value)| format!("{key}: {}", format_value(value))).collect();
            if entries.is_empty() { "{}".into() } else { format!("{{ {} }}", entries.join(", ")) }
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => value.to_string(),
    }
}
