//! Validates `check`, `for_each` and `ready` steps.

use super::*;

impl StepValidator<'_> {
    fn validate_rules(&mut self, rules: &[Rule], node: &Node, dialect: Dialect, can_quarantine: bool) {
        let context = rules::RuleContext { dialect, values: &self.values, can_quarantine, has_history: true };
        rules::validate_rules(self.diagnostics, rules, node.get_or_self("rules"), &context);
    }

    pub(super) fn validate_check(&mut self, check: &Check, node: &Node) {
        let dialect = match &check.of {
            None => self.validate_table(check.connection.as_ref(), check.table.as_ref(), check.filter.as_ref(), node),
            Some(of) => {
                let has_tables = self.pipeline.changes().is_some();
                let needs_table = has_tables && of == "batch";
                self.require_that(
                    check.connection.is_none() && (needs_table || check.table.is_none()),
                    node.get_or_self("of"),
                    "`of` cannot be combined with `connection` and `table`",
                    "keep one or the other; only `of: batch` under `changes` takes a `table`",
                );
                if needs_table {
                    self.validate_batch_table(check.table.as_ref(), node);
                    metadata_columns::reject_metadata_columns(self.diagnostics, check, &self.values, node);
                }
                self.validate_input(of, node.get_or_self("of"));
                for (index, rule) in check.rules.iter().enumerate() {
                    if let Rule::Orphans(orphans) = rule {
                        let input = &orphans.references.table.0;
                        let node =
                            node.get_or_self("rules").get_item(index).get_or_self("orphans").get_or_self("references");
                        self.validate_input(input, node);
                        self.require_that(
                            !has_tables || input != "batch",
                            node,
                            "a batch of changes has only the changed rows, so a reference to any other row would be an orphan",
                            "select the referenced column in an earlier `query`, and write its `id` as `table`",
                        );
                    }
                }
                self.validate_filter(Dialect::Polars, check.filter.as_ref(), node);
                Some(Dialect::Polars)
            }
        };
        let is_empty = matches!(&check.samples, Some(Samples::Columns(columns)) if columns.is_empty());
        let fix = "name some, or write `samples: off`";
        self.require_that(!is_empty, node.get_or_self("samples"), "`columns` is empty", fix);
        if let Some(quarantine) = &check.quarantine {
            let node = node.get_or_self("quarantine");
            self.require_that(
                check.of.as_deref() == Some("batch"),
                node,
                "only the batch's rows can be set aside",
                "use `of: batch`",
            );
            let is_used = check.rules.iter().any(|rule| rule.settings().severity == Severity::Quarantine);
            self.require_that(is_used, node, "no rule sets rows aside", "give one `severity: quarantine`");
            overlaps::check_quarantine_prefix(
                self.diagnostics,
                self.deployment,
                &quarantine.to,
                node.get_or_self("to"),
            );
            self.record_result(
                node.get_or_self("max"),
                quarantine.max.render(&self.values).and_then(|max| Bound::parse(&max, Unit::Rows)),
            );
        }
        dialect
            .into_iter()
            .for_each(|dialect| self.validate_rules(&check.rules, node, dialect, check.quarantine.is_some()));
    }

    fn validate_batch_table(&mut self, table: Option<&Template>, node: &Node) {
        let message = "a batch of changes has many tables, and this check names none";
        let fix = "add `table`, as in `table: public.orders`; each table needs its own check";
        self.require_that(table.is_some(), node.get_or_self("of"), message, fix);
        let message = "`table` must be known when deploying, so that a poll can find it in the publication";
        let is_fixed = table.is_none_or(Template::is_fixed);
        self.require_that(is_fixed, node.get_or_self("table"), message, "write it out, or use `vars`");
    }

    fn validate_input(&mut self, name: &str, node: &Node) {
        if name == "batch" {
            return self.require_batch(node);
        }
        let queries: Vec<&str> = self
            .earlier
            .iter()
            .filter(|step| step.action.kind() == StepKind::Query)
            .map(|step| step.id.as_str())
            .collect();
        let fix = if queries.is_empty() {
            "write `batch`, or give an earlier `query` an `id`".into()
        } else {
            suggest_name(name, &queries)
        };
        self.require_that(queries.contains(&name), node, format!("no earlier `query` has the id `{name}`"), fix);
    }

    pub(super) fn validate_for_each(&mut self, each: &ForEach, node: &Node) {
        let items: Vec<String> = each.items.iter().map(ToString::to_string).collect();
        let distinct = items.iter().collect::<std::collections::HashSet<_>>().len();
        let message = format!("`items` needs 1 to {ITEM_LIMIT} different values");
        self.require_that(
            (1..=ITEM_LIMIT).contains(&items.len()) && distinct == items.len(),
            node.get_or_self("items"),
            message,
            "list each table once",
        );
        let fix = "give `connection` and `table`";
        self.require_that(each.check.of.is_none(), node.get_or_self("check"), "`for_each` checks tables", fix);
        for item in each.items.iter().take(ITEM_LIMIT) {
            self.values.insert("item".into(), Value::Scalar(item.clone()));
            self.validate_check(&each.check, node.get_or_self("check"));
        }
        self.values.remove("item");
    }

    pub(super) fn validate_ready(&mut self, ready: &Ready, node: &Node) {
        let would_drop_rows = self.pipeline.metadata.has_batches && ready.otherwise == Otherwise::Skip;
        let fix = "add `otherwise: fail`, which holds the batch";
        self.require_that(!would_drop_rows, node, "skipping the run would leave its batch undelivered", fix);
        let wait = ready.wait.unwrap_or(DurationSeconds(0));
        let fix = "use at most 7d";
        self.require_that(wait <= DurationSeconds::from_days(7), node.get_or_self("wait"), "`wait` is too long", fix);
        let can_settle = ready.stable_for.is_none_or(|stable| stable <= wait);
        let fix = "wait at least as long";
        self.require_that(can_settle, node.get_or_self("stable_for"), "`stable_for` is longer than `wait`", fix);
        let Some(marker) = &ready.marker else {
            let dialect =
                self.validate_table(ready.connection.as_ref(), ready.table.as_ref(), ready.filter.as_ref(), node);
            return dialect.into_iter().for_each(|dialect| self.validate_rules(&ready.rules, node, dialect, false));
        };
        let alone =
            ready.table.is_none() && ready.filter.is_none() && ready.rules.is_empty() && ready.stable_for.is_none();
        let fix = "use two `ready` steps";
        self.require_that(alone, node.get_or_self("marker"), "a marker has no table, rules or count", fix);
        let url = marker.render(&self.values).and_then(|url| ObjectUrl::parse(&url, &["s3", "gs"]));
        let Some(url) = self.record_result(node.get_or_self("marker"), url) else { return };
        self.require_that(
            !url.key.is_empty() && !url.key.ends_with('/'),
            node.get_or_self("marker"),
            "a marker is one object",
            "end it with the object's name, such as _SUCCESS",
        );
        match (url.scheme, &ready.connection) {
            ("gs", Some(connection)) => drop(self.resolve_connection(node, connection, &["gcp"])),
            ("s3", None) => self.require_fixed_bucket(marker, node.get_or_self("marker")),
            _ => self.require_that(
                false,
                node,
                "a gs:// marker needs a gcp connection, and an s3:// one none",
                "add or remove `connection`",
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::test_support::*;

    #[test]
    fn check_input_must_be_an_earlier_query() {
        let error = compile_pipeline(
            "    steps: [{ id: totals, query: { connection: db, sql: select 1 } }, check: { of: total, rules: [nulls] }]",
        );
        assert_contains(error.unwrap_err(), &["no earlier `query` has the id `total`", "did you mean `totals`"]);
    }

    #[test]
    fn a_check_of_changes_names_one_table_and_does_not_refer_to_the_batch() {
        let format_steps = |keys: &str| format!("[check: {{ of: batch, {keys} }}]");
        compile_pipeline(&format_changes_pipeline(&format_steps("table: public.t, rules: [nulls]"))).unwrap();
        for (keys, expected) in [
            ("rules: [nulls]", "add `table`"),
            ("table: 't_{{ date }}', rules: [nulls]", "known when deploying"),
            ("table: t, connection: db, rules: [nulls]", "cannot be combined"),
            ("table: t, rules: [orphans: { column: a, references: { table: batch, column: b } }]", "earlier `query`"),
        ] {
            assert_contains(compile_pipeline(&format_changes_pipeline(&format_steps(keys))).unwrap_err(), &[expected]);
        }
        let error = compile_pipeline(&format_batch_pipeline(&format_steps("table: t, rules: [nulls]"))).unwrap_err();
        assert_contains(error, &["under `changes`"]);
    }

    #[test]
    fn cloud_storage_marker_needs_a_connection() {
        assert_contains(
            compile_pipeline("    steps: [ready: { marker: gs://lake/_SUCCESS }]").unwrap_err(),
            &["needs a gcp connection"],
        );
    }
}
