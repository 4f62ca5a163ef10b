//! `reconcile` needs a pipeline whose targets are meant to equal its source.

use lakegate_core::Error;

use super::StepValidator;
use crate::{deployment::*, node::Node, problem::suggest_name};

impl StepValidator<'_> {
    pub(super) fn validate_reconcile(&mut self, action: &ReconcileAction, node: &Node) {
        if let Some(error) = self.find_reconcile_problem(action) {
            self.diagnostics.add_error(node.get_or_self("pipeline"), error);
        }
    }

    fn find_reconcile_problem(&self, action: &ReconcileAction) -> Option<Error> {
        let name = &action.settings.pipeline;
        let reject = |problem: &str, fix: &str| Some(Error::invalid(format!("`{name}` {problem}")).with_fix(fix));
        if !self.deployment.pipelines.contains_key(name) {
            let known: Vec<&String> = self.deployment.pipelines.keys().collect();
            return Some(Error::invalid(format!("there is no pipeline `{name}`")).with_fix(suggest_name(name, &known)));
        }
        let Some(subject) = action.subject.as_ref().filter(|subject| !subject.loads.is_empty()) else {
            return reject("has no `load` with `mode: merge`", "name a pipeline that merges its batches into tables");
        };
        let has_load = |test: fn(&ReconciledLoad) -> bool| subject.loads.iter().any(test);
        if name == self.pipeline.name() {
            reject("cannot reconcile itself, as its batches would wait", "move this step to a scheduled pipeline")
        } else if has_load(|load| load.action.deletes_source_rows) {
            reject("has `delete_rows`, so its target has the only copy of rows", "remove this step")
        } else if has_load(|load| load.action.starts_now) {
            reject("has `start: now`, so its target lacks older rows", "remove `start: now` there, or this step")
        } else if matches!(subject.source, ReconciledSource::NewRows(_)) && has_load(|load| load.follows_quarantine) {
            reject(
                "quarantines rows, and `new_rows` does not record their keys, so they would count as differences",
                "use a `changes` trigger there, or give the rules `severity: fail`",
            )
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use lakegate_core::Result;

    use crate::{deployment::*, test_support::*};

    const LOAD: &str = "load: { connection: lake, into: shop.t }";

    fn compile_reconcile(trigger_keys: &str, steps: &str, name: &str) -> Result<Step> {
        let lake = "connections:\n  lake: { type: iceberg, catalog: glue, location: 's3://lake/w/' }\n";
        let text = format!(
            "{}    trigger: {{ new_rows: {{ connection: db, table: t{trigger_keys} }} }}\n    steps: [{steps}]\n  \
             verify:\n    steps: [reconcile: {{ pipeline: {name} }}]\n",
            HEAD.replace("connections:\n", lake)
        );
        Ok(load_deployment(&text)?.pipelines["verify"].steps[0].clone())
    }

    #[test]
    fn reconcile_covers_the_merging_loads_and_opens_their_connections() {
        let append = "load: { connection: lake, into: shop.log, mode: append }";
        let step = compile_reconcile("", &format!("{append}, {LOAD}"), "p").unwrap();
        assert_eq!(step.action.list_connections(), ["db", "lake"]);
        assert_eq!(step.action.function(), Some(Function::Reconcile));
        assert_eq!(step.fingerprint, compile_reconcile(", exclude: [a]", LOAD, "p").unwrap().fingerprint);
    }

    #[test]
    fn a_pipeline_whose_target_is_not_meant_to_equal_its_source_is_rejected() {
        let quarantine =
            "check: { of: batch, quarantine: { to: s3://bad, max: 1 }, rules: [nulls: { severity: quarantine }] }";
        for (keys, steps, name, expected) in [
            ("", LOAD.into(), "q", "there is no pipeline `q`"),
            ("", LOAD.into(), "verify", "has no `load` with `mode: merge`"),
            ("", "load: { connection: lake, into: a.b, mode: append }".into(), "p", "has no `load` with `mode: merge`"),
            ("", format!("{LOAD}, delete_rows: {{}}"), "p", "the only copy"),
            (", start: now", LOAD.into(), "p", "lacks older rows"),
            ("", format!("{quarantine}, {LOAD}"), "p", "does not record their keys"),
            ("", format!("{LOAD}, reconcile: {{ pipeline: p }}"), "p", "cannot reconcile itself"),
        ] {
            assert_contains(compile_reconcile(keys, &steps, name).unwrap_err(), &[expected]);
        }
    }
}
