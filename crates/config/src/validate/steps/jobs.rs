//! Validates `databricks_job` and `dataproc_batch` steps.

use super::*;

impl StepValidator<'_> {
    pub(super) fn validate_databricks_job(&mut self, job: &DatabricksJob, node: &Node) {
        self.resolve_connection(node, &job.connection, &["databricks"]);
        self.require_that(
            job.job.is_some() != job.job_id.is_some(),
            node,
            "this step needs either `job` or `job_id`",
            "give exactly one of them",
        );
        self.validate_templates(&job.parameters, node.get_or_self("parameters"));
    }

    pub(super) fn validate_dataproc_batch(&mut self, batch: &DataprocBatch, node: &Node) {
        if let Some(Connection::Gcp(gcp)) = self.resolve_connection(node, &batch.connection, &["gcp"]) {
            let fix = "add `region:` to the connection";
            self.require_that(gcp.region.is_some(), node.get_or_self("connection"), "Dataproc needs a region", fix);
        }
        let main = self.record_result(node.get_or_self("pyspark"), batch.pyspark.render(&self.values));
        self.require_that(
            main.is_none_or(|uri| uri.ends_with(".py")),
            node.get_or_self("pyspark"),
            "the main file must be a .py file",
            "write gs://bucket/job.py",
        );
        for (key, list) in [
            ("args", &batch.args),
            ("python_files", &batch.python_files),
            ("files", &batch.files),
            ("jars", &batch.jars),
        ] {
            for (index, text) in list.iter().enumerate() {
                self.record_result(node.get_or_self(key).get_item(index), text.render(&self.values));
            }
        }
        self.validate_templates(&batch.properties, node.get_or_self("properties"));
        self.validate_templates(&batch.labels, node.get_or_self("labels"));
        let is_label =
            |text: &str| text.len() <= 63 && text.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-' | '_'));
        let fits = |(key, value): (&String, &Template)| {
            key.starts_with(|c: char| c.is_ascii_lowercase())
                && is_label(key)
                && (!value.is_fixed() || is_label(&value.0))
        };
        let fix = "use at most 30, of up to 63 lower-case letters, digits, - and _";
        self.require_that(
            batch.labels.len() <= 30 && batch.labels.iter().all(fits),
            node.get_or_self("labels"),
            "Dataproc would reject these labels",
            fix,
        );
        let in_range = batch
            .ttl
            .is_none_or(|ttl| (DurationSeconds::from_minutes(10)..=DurationSeconds::from_days(14)).contains(&ttl));
        self.require_that(in_range, node.get_or_self("ttl"), "`ttl` is out of range", "use 10m to 14d");
    }
    fn validate_templates(&mut self, texts: &IndexMap<String, Template>, node: &Node) {
        for (key, text) in texts {
            self.record_result(node.get_or_self(key), text.render(&self.values));
        }
    }
}
