//! Checks a pipeline's steps in order, rendering each template with a sample of every value known by then.

mod checks;
mod jobs;
mod load;
mod reconcile;
mod sql;
mod targets;

use std::fmt::Display;

use indexmap::IndexMap;
use jiff::Timestamp;
use lakegate_core::{Error, Result, duration::DurationSeconds, location::*, template::Template, value::*};
use lakegate_sql::{Dialect, SqlWriter, lexer};

use super::{Diagnostics, ENGINES, metadata_columns, overlaps, rules};
use crate::{bound::*, deployment::*, file::*, node::Node, problem::suggest_name};

/// The sample of a value that only a run knows.
pub(super) const UNKNOWN: &str = "unknown";
const ITEM_LIMIT: usize = 200;

struct StepValidator<'a> {
    diagnostics: &'a mut Diagnostics,
    deployment: &'a Deployment,
    pipeline: &'a Pipeline,
    values: Values,
    /// Steps that finish before the current one starts.
    earlier: Vec<&'a Step>,
    ids: Vec<&'a str>,
    /// Where steps write files, in which format, and for which table if only for one.
    destinations: Vec<(String, Format, Option<String>)>,
}

pub(super) fn validate_steps(diagnostics: &mut Diagnostics, deployment: &Deployment, pipeline: &Pipeline, node: &Node) {
    let own = &pipeline.steps[usize::from(pipeline.metadata.has_batches)..];
    diagnostics.require_that(!own.is_empty(), node, "there are no steps", "add at least one");
    let Some(values) = diagnostics.record_result(node, build_sample_values(pipeline)) else { return };
    let mut steps = StepValidator {
        diagnostics,
        deployment,
        pipeline,
        values,
        earlier: Vec::new(),
        ids: vec![EXTRACT, "batch"],
        destinations: Vec::new(),
    };
    for (index, step) in own.iter().enumerate() {
        steps.validate_step(step, node.get_item(index));
        for leaf in step.list_leaves() {
            steps.values.extend(
                leaf.action
                    .spec()
                    .outputs
                    .iter()
                    .map(|name| (format!("steps.{}.{name}", leaf.id), Value::from_text(UNKNOWN))),
            );
            steps.earlier.push(leaf);
        }
    }
}

/// A sample of each template value that every step of `pipeline` has.
pub(super) fn build_sample_values(pipeline: &Pipeline) -> Result<Values> {
    let (metadata, time) = (&pipeline.metadata, Timestamp::UNIX_EPOCH);
    let params = metadata.required_params.iter().map(|name| (name.clone(), UNKNOWN.to_owned().into())).collect();
    let mut values =
        metadata.build_run_values("19700101T000000Z-0000000000", &metadata.calendar.find_period_at(time)?, &params)?;
    if metadata.has_batches {
        values.insert("batch.rows".into(), Value::from_text(UNKNOWN));
    }
    Ok(values)
}

impl<'a> StepValidator<'a> {
    fn validate_step(&mut self, step: &'a Step, entry: &Node) {
        self.diagnostics.validate_name(entry.get_or_self("id"), &step.id, 40);
        self.require_that(
            !self.ids.contains(&step.id.as_str()),
            entry.get_or_self("id"),
            format!("the id `{}` is taken", step.id),
            "choose another",
        );
        self.ids.push(&step.id);
        self.require_that(
            (DurationSeconds(1)..=DurationSeconds::from_days(14)).contains(&step.timeout),
            entry.get_or_self("timeout"),
            "`timeout` is out of range",
            "use 1s to 14d",
        );
        self.require_that(
            step.retries.is_none_or(|count| count <= 10),
            entry.get_or_self("retries"),
            "`retries` is too large",
            "use at most 10",
        );
        let kind = step.action.kind().to_string();
        let node = entry.get_or_self(&kind);
        self.check_partition_key(step, node.get("save").or(node.get("quarantine")).unwrap_or(node));
        if [BatchRole::Copies, BatchRole::Deletes].contains(&step.action.spec().batch_role) {
            self.require_batch(entry.get_key(&kind));
        }
        match &step.action {
            Action::Extract(_) | Action::ExtractChanges(_) => {}
            Action::Archive(_) => self.validate_target(&step.action, node.get_or_self("to")),
            Action::Land(land) => {
                self.resolve_connection(node, &land.connection, &["databricks"]);
                self.validate_target(&step.action, node.get_or_self("to"));
            }
            Action::Load(load) => self.validate_load(load, node),
            Action::DatabricksJob(job) => self.validate_databricks_job(job, node),
            Action::DataprocBatch(batch) => self.validate_dataproc_batch(batch, node),
            Action::Query(query) => {
                self.validate_statement(&query.connection, &query.sql, node, true);
                self.validate_target(&step.action, node.get_or_self("save").get_or_self("to"));
            }
            Action::Execute(execute) => self.validate_statement(&execute.connection, &execute.sql, node, false),
            Action::Check(check) => {
                self.validate_check(check, node);
                self.validate_target(&step.action, node.get_or_self("quarantine").get_or_self("to"));
            }
            Action::Ready(ready) => self.validate_ready(ready, node),
            Action::DeleteRows(_) if self.pipeline.changes().is_some() => {
                let message = "`delete_rows` cannot follow a `changes` trigger, which would capture its deletes";
                self.require_that(false, entry, message, "remove this step, or use `new_rows`");
            }
            Action::DeleteRows(_) => {
                let copied = self.earlier.iter().any(|step| step.action.spec().batch_role == BatchRole::Copies);
                let fix = "put `archive`, `land` or `load` before `delete_rows`";
                self.require_that(copied, entry, "these rows have been copied nowhere yet", fix);
                overlaps::check_other_readers(self.diagnostics, self.deployment, self.pipeline, entry);
            }
            Action::Reconcile(action) => self.validate_reconcile(action, node),
            Action::Notify(notify) => {
                self.require_that(!notify.to.is_empty(), node.get_or_self("to"), "`to` is empty", "name a connection");
                self.diagnostics.validate_channels(self.deployment, node.get_or_self("to"), &notify.to);
                self.record_result(node.get_or_self("text"), notify.text.render(&self.values));
            }
            Action::Parallel(steps) => {
                self.require_that(!steps.is_empty(), node, "`parallel` is empty", "list its steps");
                self.check_parallel_gates(steps, node);
                steps.iter().enumerate().for_each(|(index, step)| self.validate_step(step, node.get_item(index)));
            }
            Action::ForEach(each) => self.validate_for_each(each, node),
        }
    }

    /// A check that can fail must end before the batch that it examines is delivered.
    fn check_parallel_gates(&mut self, steps: &[Step], node: &Node) {
        let Some(delivery) = steps.iter().find(|step| step.action.spec().batch_role == BatchRole::Copies) else {
            return;
        };
        for (index, step) in steps.iter().enumerate() {
            let is_gate = matches!(&step.action, Action::Check(check) if check.of.as_deref() == Some("batch"))
                && step.action.rules().iter().any(|rule| rule.settings().severity == Severity::Fail);
            let message = format!(
                "this check runs in `parallel` with `{}`, which would deliver the batch even if the check fails",
                delivery.id
            );
            let fix = "move the check before `parallel`, or give its rules `severity: warn`";
            self.require_that(!is_gate, node.get_item(index), message, fix);
        }
    }

    fn require_batch(&mut self, node: &Node) {
        let fix = "use one of those triggers, or `query` with `save`";
        self.require_that(
            self.pipeline.metadata.has_batches,
            node,
            "only a `new_rows` or `changes` pipeline has a batch",
            fix,
        );
    }

    fn resolve_connection(&mut self, node: &Node, name: &str, kinds: &[&str]) -> Option<&'a Connection> {
        self.diagnostics.resolve_connection(self.deployment, node.get_or_self("connection"), name, kinds)
    }

    fn require_that(&mut self, holds: bool, node: &Node, message: impl Display, fix: impl Into<String>) {
        self.diagnostics.require_that(holds, node, message, fix);
    }

    fn record_result<T>(&mut self, node: &Node, result: Result<T>) -> Option<T> {
        self.diagnostics.record_result(node, result.map_err(explain_table_value))
    }
}

/// Replaces the list of known values with where `{{ table.name }}` and `{{ table.schema }}` have a value.
fn explain_table_value(error: Error) -> Error {
    if [TABLE_NAME, TABLE_SCHEMA].iter().any(|name| error.message.contains(&format!("no value `{name}`"))) {
        return error.with_fix(
            "use it in the `into` of `load`, or under `changes` in the `to` of `archive`, `land` or a quarantine; other steps run once for all tables, and `{{ steps.ID.path }}` gives them the files",
        );
    }
    error
}

#[cfg(test)]
mod tests {
    use crate::test_support::*;

    #[test]
    fn step_output_is_available_only_to_later_steps() {
        let (query, notify) =
            ("query: { connection: db, sql: select 1 }", "notify: { to: slack, text: '{{ steps.query.rows }}' }");
        compile_pipeline(&format!("    steps: [{query}, {notify}]")).unwrap();
        for steps in [format!("[{notify}, {query}]"), format!("[parallel: [{query}, {notify}]]")] {
            assert_contains(
                compile_pipeline(&format!("    steps: {steps}")).unwrap_err(),
                &["no value `steps.query.rows`"],
            );
        }
    }

    #[test]
    fn delete_rows_needs_an_earlier_copy() {
        let error =
            compile_pipeline(&format_batch_pipeline("[delete_rows: {}, archive: { to: s3://lake }]")).unwrap_err();
        assert_contains(error, &["copied nowhere"]);
    }

    #[test]
    fn rejects_a_reserved_id_and_a_timeout_over_14_days() {
        let error =
            compile_pipeline("    steps: [{ id: batch, timeout: 15d, notify: { to: slack, text: hi } }]").unwrap_err();
        assert_contains(error, &["the id `batch` is taken", "`timeout` is out of range"]);
    }
}
