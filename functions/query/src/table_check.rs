//! The queries of a check on a table. The `check` step, `lakegate check` and `doctor` all run them from here.

use arrow_array::RecordBatch;
use async_trait::async_trait;
use lakegate_columnar::{CollectingSink, RecordBatchSink, text};
use lakegate_config::file::{Format, Samples};
use lakegate_connector::engine::{SqlEngine, extract_single_row};
use lakegate_core::{Error, Result};
use lakegate_quality::{CheckPlan, Column, Measurements, Scope, select_sample_columns};
use lakegate_runtime::gate::SAMPLE_BYTES;
use lakegate_sql::Sql;
use lakegate_state::progress::PartialResults;
use tokio::time::Instant;

/// Runs read-only statements on an engine.
#[async_trait(?Send)]
pub trait QueryRunner {
    /// Why a query gave no result.
    type Error: From<Error>;

    /// Prefixes the message of `error`, if it has one, with `context`.
    fn add_context(error: Self::Error, context: &str) -> Self::Error;

    /// The engine that runs the statements.
    fn engine(&self) -> &SqlEngine;

    /// When a query must have ended.
    fn get_deadline(&self) -> Instant;

    /// Streams the result of `sql` into `sink`. `purpose` identifies the statement when a check is resumed.
    async fn run_query(&self, purpose: &str, sql: &Sql, sink: &mut dyn RecordBatchSink) -> Result<(), Self::Error>;

    /// The whole result of `sql`.
    async fn collect_result(&self, purpose: &str, sql: &Sql) -> Result<CollectingSink, Self::Error> {
        let mut result = CollectingSink::default();
        self.run_query(purpose, sql, &mut result).await.map(|()| result)
    }

    /// The first rows of the result of `sql`, as JSON Lines.
    async fn read_sample(&self, purpose: &str, sql: &Sql) -> Result<Vec<u8>, Self::Error> {
        let mut sample = Sample::default();
        self.run_query(purpose, sql, &mut sample).await.map(|()| sample.0)
    }
}

/// One check. Each method adds what it learns to `known`, and repeats no query whose result is there.
pub struct TableCheck<'a, Runner> {
    pub runner: &'a Runner,
    pub scope: &'a Scope<'a>,
    pub samples: Option<&'a Samples>,
}

impl<'a, Runner: QueryRunner> TableCheck<'a, Runner> {
    /// The table's columns.
    pub async fn load_columns<'k>(&self, known: &'k mut PartialResults) -> Result<&'k [Column], Runner::Error> {
        if known.columns.is_none() {
            let render_probe = |names: &[String]| self.scope.render_probe(self.samples, names);
            known.columns = Some(self.describe_table("description", &self.scope.table, &render_probe).await?);
        }
        Ok(known.columns.as_deref().unwrap_or_default())
    }

    async fn describe_table(
        &self,
        purpose: &str,
        table: &str,
        render_probe: &dyn Fn(&[String]) -> Sql,
    ) -> Result<Vec<Column>, Runner::Error> {
        let run_query = async |sql| self.runner.collect_result(purpose, &sql).await;
        self.runner.engine().load_columns(table, render_probe, self.runner.get_deadline(), run_query).await
    }

    /// Fits the rules to the table's columns. No row is scanned.
    pub async fn build_plan(&self, known: &mut PartialResults) -> Result<CheckPlan<'a>, Runner::Error> {
        let names_columns = matches!(self.samples, Some(Samples::Columns(_)));
        if self.scope.needs_columns() || names_columns {
            self.load_columns(known).await?;
        }
        for (index, reference) in self.scope.list_references()?.iter().enumerate().skip(known.referenced_columns.len())
        {
            let (purpose, context) = (format!("reference {index}"), format!("rule {}", reference.rule_name));
            let columns = self.describe_table(&purpose, &reference.table, &|_| reference.probe.clone()).await;
            let column = columns.and_then(|columns| Ok(reference.select_column(&columns)?));
            known.referenced_columns.push(column.map_err(|error| Runner::add_context(error, &context))?);
        }
        let columns = known.columns.as_deref().unwrap_or_default();
        let plan = CheckPlan::new(self.scope, columns, known.referenced_columns.clone())?;
        if names_columns {
            // A misspelt column is an error even if no rule fails.
            select_sample_columns(self.scope, 0, self.samples, columns, &[])?;
        }
        Ok(plan)
    }

    /// Runs the queries of `plan`.
    pub async fn measure_rules(
        &self,
        plan: &CheckPlan<'_>,
        known: &mut PartialResults,
    ) -> Result<Measurements, Runner::Error> {
        for (index, query) in plan.list_queries().into_iter().enumerate().skip(known.rows.len()) {
            let result = self.runner.collect_result(&format!("measures {index}"), &query).await?;
            known.rows.push(extract_single_row(&result)?);
        }
        Ok(plan.read_measurements(&known.rows)?)
    }

    /// The query for a sample of each row rule in `rule_indices`, or `None` where a sample would have no column.
    pub async fn render_samples(
        &self,
        plan: &CheckPlan<'_>,
        rule_indices: &[usize],
        known: &mut PartialResults,
    ) -> Result<Vec<Option<Sql>>, Runner::Error> {
        if rule_indices.is_empty() {
            return Ok(Vec::new());
        }
        let columns = self.load_columns(known).await?;
        let key = match self.runner.engine() {
            // A sample without the key is better than a lost verdict.
            SqlEngine::Synchronous(_, engine) => {
                engine.load_primary_key(&self.scope.table, self.runner.get_deadline()).await.unwrap_or_default()
            }
            SqlEngine::Asynchronous(..) => Vec::new(),
        };
        let render_sample = |index: &usize| {
            Ok(plan.render_sample(*index, &select_sample_columns(self.scope, *index, self.samples, columns, &key)?))
        };
        Ok(rule_indices.iter().map(render_sample).collect::<Result<_>>()?)
    }
}

/// JSON lines, until there are enough.
#[derive(Default)]
struct Sample(Vec<u8>);

#[async_trait(?Send)]
impl RecordBatchSink for Sample {
    async fn write(&mut self, batch: RecordBatch) -> Result<()> {
        if self.0.len() < SAMPLE_BYTES { text::write_lines(Format::Jsonl, &batch, &mut self.0) } else { Ok(()) }
    }
}
