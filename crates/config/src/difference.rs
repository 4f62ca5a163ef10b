//! How two definitions of a deployment differ.

use indexmap::IndexSet;
use serde::Serialize;
use serde_json::Value;

use crate::deployment::Deployment;

/// One value that differs. `None` is a missing value.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Difference {
    /// `None` for a setting of the whole deployment.
    pub pipeline: Option<String>,
    /// Keys joined by `.`, from the pipeline or else from the deployment. Empty for a pipeline that only one has.
    pub path: String,
    pub old: Option<Value>,
    pub new: Option<Value>,
}

/// What deploying `local` over `deployed` would change. The order of mappings does not count.
pub fn list_differences(deployed: &Deployment, local: &Deployment) -> Vec<Difference> {
    let [mut old, mut new] = [deployed, local].map(|deployment| serde_json::to_value(deployment).unwrap_or_default());
    let (old_pipelines, new_pipelines) = (old["pipelines"].take(), new["pipelines"].take());
    let mut differences = Vec::new();
    compare_values(None, "", &old, &new, &mut differences);
    for name in local.pipelines.keys().chain(deployed.pipelines.keys()).collect::<IndexSet<_>>() {
        compare_values(Some(name), "", &old_pipelines[name], &new_pipelines[name], &mut differences);
    }
    differences
}

/// The pipelines and top-level settings that `differences` are in, as a phrase.
pub fn summarize_differences(differences: &[Difference]) -> String {
    let format_subject = |difference: &Difference| {
        let keys = difference.path.trim_start_matches("hosting.").split('.').take(2);
        format!("`{}`", difference.pipeline.clone().unwrap_or_else(|| keys.collect::<Vec<_>>().join(".")))
    };
    let subjects: IndexSet<String> = differences.iter().map(format_subject).collect();
    lakegate_core::truncate_text(&Vec::from_iter(subjects).join(", "), 300)
}

fn compare_values(pipeline: Option<&String>, path: &str, old: &Value, new: &Value, differences: &mut Vec<Difference>) {
    let mut compare_children = |key: &str, old: &Value, new: &Value| {
        compare_values(pipeline, format!("{path}.{key}").trim_start_matches('.'), old, new, differences);
    };
    match (old, new) {
        _ if old == new => {}
        (Value::Object(old_entries), Value::Object(new_entries)) => {
            for key in new_entries.keys().chain(old_entries.keys()).collect::<IndexSet<_>>() {
                compare_children(key, &old[key], &new[key]);
            }
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() && old.iter().all(Value::is_object) => {
            for (index, (old, new)) in old.iter().zip(new).enumerate() {
                compare_children(&index.to_string(), old, new);
            }
        }
        _ => {
            let [old, new] = [old, new].map(|value| (!value.is_null()).then(|| value.clone()));
            differences.push(Difference { pipeline: pipeline.cloned(), path: path.into(), old, new });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::*;

    fn compile_with_bound(max: u32) -> Deployment {
        load_deployment(&format!("{HEAD}{}", format_check(&format!("rules: [nulls: {{ column: a, max: {max} }}]"))))
            .unwrap()
    }

    #[test]
    fn edited_rule_and_removed_pipeline_are_found() {
        let (deployed, mut local) = (compile_with_bound(5), compile_with_bound(1));
        let differences = list_differences(&deployed, &local);
        let bound = differences.iter().find(|difference| difference.path.ends_with("rules.0.nulls.max")).unwrap();
        assert_eq!((&bound.old, &bound.new), (&Some("5".into()), &Some("1".into())));
        local.pipelines.clear();
        local.hosting.log_retention_days = 1;
        assert_eq!(summarize_differences(&list_differences(&deployed, &local)), "`log_retention_days`, `p`");
    }

    #[test]
    fn every_example_equals_its_bundled_form() {
        let path = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/reference.yaml");
        let local = crate::Document::read(&path).unwrap().compile_deployment(Some("prod")).unwrap();
        let bundled = serde_json::from_str(&lakegate_core::to_json(&local)).unwrap();
        assert_eq!(list_differences(&bundled, &local), []);
    }

    #[test]
    fn keys_of_release_0_1_0_are_read() {
        let local = compile_with_bound(5);
        let text = lakegate_core::to_json(&local).replace(r#""metadata":"#, r#""header":"#);
        let bundled = serde_json::from_str(&text.replace(r#""max_measure_metrics":100,"#, "")).unwrap();
        assert_eq!(summarize_differences(&list_differences(&bundled, &local)), "`max_measure_metrics`");
    }
}
