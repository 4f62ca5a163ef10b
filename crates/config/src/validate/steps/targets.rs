//! Validates the locations that steps write files to.

use super::*;

impl StepValidator<'_> {
    pub(super) fn check_partition_key(&mut self, step: &Step, node: &Node) {
        let Some(target) = step.action.file_target() else { return };
        // Spark and Hive skip directories whose names begin with an underscore.
        let key = target.partition_key;
        let is_name = key.starts_with(|c: char| c.is_ascii_alphabetic())
            && key.len() <= 64
            && key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let fix = "start with a letter and use at most 64 of A-Z, a-z, 0-9 and _";
        self.require_that(
            is_name,
            node.get_or_self("partition_key"),
            format!("`{key}` cannot be a partition key"),
            fix,
        );
        let columns =
            self.pipeline.new_rows().and_then(|source| source.columns.as_ref()).filter(|_| step.action.is_delivery());
        self.record_result(node.get_or_self("to"), target.require_no_shadowed_column(columns.into_iter().flatten()));
    }

    /// Validates the `to` at `node`, if `action` writes files.
    pub(super) fn validate_target(&mut self, action: &Action, node: &Node) {
        let Some(target) = action.file_target() else { return };
        let to = target.connection.map_or(target.to.to_string(), |connection| format!("{connection} {}", target.to));
        let destination =
            (to.trim_end_matches('/').to_owned(), target.format, action.get_directory_table().map(String::from));
        self.require_that(
            !self.destinations.contains(&destination),
            node,
            "another step writes the same files here, so one would overwrite the other",
            "give each its own directory",
        );
        self.destinations.push(destination);

        let has_tables = self.pipeline.changes().is_some() && action.is_delivery();
        let values = if has_tables { add_table_values(&self.values, UNKNOWN, UNKNOWN) } else { self.values.clone() };
        let Some(to) = self.record_result(node, target.to.render(&values)) else { return };
        if target.connection.is_some() {
            self.record_result(node, WorkspacePath::parse(&to));
        } else if self.record_result(node, ObjectUrl::parse_s3(&to)).is_some() {
            self.require_fixed_bucket(target.to, node);
        }
        overlaps::check_shared_change_target(self.diagnostics, self.deployment, self.pipeline, action, node);
        self.require_that(
            !has_tables || action.has_quarantine() || target.has_table_name(),
            node,
            "a batch of changes has many tables, and this `to` gives them all one directory",
            format!("write \"{}/{{{{ {TABLE_NAME} }}}}/\"", target.to.0.trim_end_matches('/')),
        );
    }

    pub(super) fn require_fixed_bucket(&mut self, url: &Template, node: &Node) {
        let is_fixed = url.is_fixed() || url.fixed_prefix().matches('/').count() >= 3;
        let fix = "write it out, or use `vars`";
        self.require_that(is_fixed, node, "the bucket must be known when deploying, to grant access to it", fix);
    }
}

#[cfg(test)]
mod tests {
    use crate::test_support::*;

    #[test]
    fn bucket_cannot_depend_on_a_run_value() {
        let error =
            compile_pipeline(&format_batch_pipeline("[archive: { to: 's3://lake-{{ date }}/a' }]")).unwrap_err();
        assert_contains(error, &["bucket must be known"]);
    }

    #[test]
    fn a_batch_of_changes_needs_the_table_name_in_its_directory() {
        compile_pipeline(&format_changes_pipeline("[archive: { to: 's3://lake/{{ table.schema }}.{{table.name}}' }]"))
            .unwrap();
        for (to, expected) in [
            ("s3://lake/raw/", r#"write "s3://lake/raw/{{ table.name }}/""#),
            ("s3://lake/{{ table.schema }}", "gives them all one directory"),
            ("s3://lake-{{ table.name }}/", "bucket must be known"),
        ] {
            let error = compile_pipeline(&format_changes_pipeline(&format!("[archive: {{ to: '{to}' }}]")));
            assert_contains(error.unwrap_err(), &[expected]);
        }
    }

    #[test]
    fn table_values_exist_only_in_the_directories_of_a_batch_of_changes() {
        for pipeline in [
            format_batch_pipeline("[archive: { to: 's3://lake/{{ table.name }}' }]"),
            format_changes_pipeline("[notify: { to: slack, text: '{{ table.name }}' }]"),
            format_changes_pipeline("[execute: { connection: db, sql: 'select {{ table.schema }}' }]"),
            format_changes_pipeline(
                "[query: { connection: db, sql: table t, save: { to: 's3://lake/{{ table.name }}' } }]",
            ),
        ] {
            assert_contains(compile_pipeline(&pipeline).unwrap_err(), &["no value `table.", "run once for all tables"]);
        }
    }

    #[test]
    fn quarantines_of_two_tables_can_share_a_template_outside_the_archive() {
        let compile = |prefix: &str, second_table: &str| {
            let format_check = |table: &str| {
                format!(
                    "check: {{ of: batch, table: {table}, quarantine: {{ to: 's3://lake/{prefix}/{{{{ table.name }}}}', max: 1 }}, rules: [nulls: {{ severity: quarantine }}] }}"
                )
            };
            let archive = "archive: { to: 's3://lake/raw/{{ table.name }}' }";
            let steps = format!("[{}, {}, {archive}]", format_check("a"), format_check(second_table));
            compile_pipeline(&format_changes_pipeline(&steps))
        };
        let pipeline = compile("bad", "b").unwrap();
        assert_eq!(pipeline.list_checked_tables(), ["a", "b"]);
        assert!(pipeline.steps.iter().all(|step| step.directory_peers.is_empty()));
        assert_contains(compile("bad", "eu.a").unwrap_err(), &["would overwrite"]);
        compile("bad/{{ table.schema }}", "eu.a").unwrap();
        assert_contains(compile("raw/bad", "b").unwrap_err(), &["inside the prefix"]);
    }
}
