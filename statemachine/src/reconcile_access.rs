//! IAM for `reconcile`, which acts on another pipeline than its own.

use lakegate_config::deployment::{Action, Deployment, ReconciledPipeline, ReconciledSource};
use serde_json::Value;

use crate::target_access::allow_targets;

/// The pipeline that each `reconcile` step examines, and whether that step deletes rows of its targets.
pub fn list_reconciled_pipelines(deployment: &Deployment) -> Vec<(&ReconciledPipeline, bool)> {
    let steps = deployment.pipelines.values().flat_map(|pipeline| pipeline.list_leaves());
    let actions =
        steps.filter_map(|step| if let Action::Reconcile(action) = &step.action { Some(action) } else { None });
    let subjects =
        actions.filter_map(|action| action.subject.as_ref().map(|subject| (subject, action.settings.repair)));
    subjects
        .map(|(subject, repairs)| (subject, repairs && matches!(subject.source, ReconciledSource::NewRows(_))))
        .collect()
}

/// The statements for the targets of the reconciled pipelines. They allow writes only where rows are deleted.
pub fn allow_reconciled_targets(deployment: &Deployment) -> Vec<Option<Value>> {
    let subjects = list_reconciled_pipelines(deployment);
    let allow_subjects = |can_write: bool| {
        let selected = subjects.iter().filter(|(_, deletes_rows)| *deletes_rows == can_write);
        allow_targets(deployment, selected.map(|(subject, _)| &deployment.pipelines[&subject.metadata.name]), can_write)
    };
    [allow_subjects(false), allow_subjects(true)].concat()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::{build_plan, compile_machine, tests::compile_file};

    const CHANGES: &str =
        "changes: { connection: db, publication: all, mask_secret: mask-key, tables: { t: { mask: { a: hash } } } }";
    const NEW_ROWS: &str = "new_rows: { connection: db, table: t, mask_secret: mask-key, mask: { a: hash } }";

    fn compile_reconcile(trigger: &str, repair: bool) -> lakegate_config::deployment::Deployment {
        compile_file(&format!(
            "vpc: {{ subnets: a, security_groups: b }}\npipelines:
  p: {{ trigger: {{ {trigger} }}, steps: [load: {{ connection: lake, into: 'shop.{{{{ table.name }}}}' }}] }}
  verify: {{ steps: [reconcile: {{ pipeline: p, repair: {repair} }}] }}"
        ))
    }

    #[test]
    fn reconcile_captures_only_under_changes_and_writes_targets_only_to_delete_rows() {
        for (trigger, repair, expected) in
            [(CHANGES, true, [true, false]), (NEW_ROWS, false, [false, false]), (NEW_ROWS, true, [false, true])]
        {
            let plan = build_plan(&compile_reconcile(trigger, repair)).unwrap();
            let (function, policy) =
                (&plan.functions["reconcile"], json!(plan.functions["reconcile"].policy).to_string());
            assert_eq!(["/changes/*", "glue:UpdateTable"].map(|part| policy.contains(part)), expected, "{trigger}");
            assert!(
                [":db-??????", ":mask-key-??????", "glue:GetTable"].iter().all(|part| policy.contains(part)),
                "{policy}"
            );
            assert!(function.vpc.is_some());
        }
    }

    #[test]
    fn reconcile_returns_to_its_task_after_each_round_of_slices() {
        let deployment = compile_reconcile(CHANGES, false);
        let states = &compile_machine(&deployment, &deployment.pipelines["verify"])["States"];
        let choices = &states["reconcile: complete?"]["Choices"];
        assert_eq!((choices[0]["Next"].as_str(), choices.as_array().unwrap().len()), (Some("reconcile: slices"), 1));
        assert_eq!(states["reconcile: slices"]["Next"], "reconcile");
    }
}
