//! `doctor` for a `check` with `of`: its rules are evaluated on a file that has the input's columns and no row.

use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::{DataType, Field, Schema};
use indexmap::IndexMap;
use jiff::Timestamp;
use lakegate_columnar::{CollectingSink, FileSink};
use lakegate_config::{
    deployment::{Action, Pipeline},
    file::{Check, Connection, Samples, is_same_table},
};
use lakegate_core::{Error, Result, error::Cause, value::Values};
use lakegate_file_check::{FileCheck, Table, find_references};
use lakegate_postgres::{
    MaskKey, Session, SourceTable,
    replication::{BlockRange, SnapshotRead, TableColumns},
};
use lakegate_quality::{Scope, select_sample_columns};
use lakegate_sql::SqlWriter;
use lakegate_state::capture::BATCH_COLUMN;
use tempfile::NamedTempFile;
use tokio::time::Instant;

use super::{Doctor, QUERY_TIMEOUT, build_unchecked_advice, build_untested_advice, try_without_rows};

impl Doctor<'_> {
    /// Fails if a rule of `check` does not fit its input `of`. Returns advice if the input's columns are unknown.
    pub(super) async fn diagnose_file_check(
        &self,
        pipeline: &Pipeline,
        check: &Check,
        of: &str,
        values: &Values,
    ) -> Result<Option<Error>> {
        let (mut tables, mut files) = (IndexMap::new(), Vec::new());
        for input in find_references(&check.rules).into_iter().chain([of]) {
            let schema = match input {
                "batch" => self.load_batch_schema(pipeline, check).await,
                step_id => self.load_query_schema(pipeline, step_id, values).await,
            };
            lakegate_postgres::close_dropped_sessions().await;
            let schema = match schema {
                Ok(schema) => schema,
                Err(error) => {
                    let reason = format!("the columns of `{input}` cannot be read yet: {}", error.message);
                    return Ok(Some(build_unchecked_advice(&reason)));
                }
            };
            let file = NamedTempFile::with_suffix(".parquet")?;
            let mut sink = FileSink::without_compression(file.as_file().try_clone()?);
            sink.push(&RecordBatch::new_empty(Arc::new(schema)))?;
            sink.finish()?;
            tables.insert(input, Table::open(&[file.path()])?);
            files.push(file);
        }
        let scope = Scope {
            filter: check.filter.as_ref(),
            zone: pipeline.metadata.calendar.get_zone()?,
            ..lakegate::build_file_scope(&check.rules, values, Timestamp::now())
        };
        if matches!(check.samples, Some(Samples::Columns(_))) {
            select_sample_columns(&scope, 0, check.samples.as_ref(), tables[of].columns(), &[])?;
        }
        match FileCheck::new(&scope, &tables[of], &tables).and_then(|file_check| file_check.measure_rules()) {
            Err(error) if error.cause == Some(Cause::MissingTemplateValue) => Ok(Some(build_untested_advice())),
            result => result.map(|_| None),
        }
    }

    async fn load_query_schema(&self, pipeline: &Pipeline, step_id: &str, values: &Values) -> Result<Schema> {
        let step = pipeline.list_leaves().into_iter().find(|step| step.id == step_id);
        let Some(Action::Query(query)) = step.map(|step| &step.action) else {
            return Err(Error::internal(format!("`{step_id}` is not a `query` step")));
        };
        let connection = self.get_working_connection(&query.connection)?;
        let engine = lakegate_query::open_engine(&self.client.aws.secrets, connection).await?;
        let sql = SqlWriter::new(engine.dialect(), values).render_statement(&query.sql)?;
        Ok(Arc::unwrap_or_clone(try_without_rows(&engine, sql).await?.get_schema()?))
    }

    /// The columns that the rules of `check` see in a batch, with the trigger's masks and exclusions applied.
    async fn load_batch_schema(&self, pipeline: &Pipeline, check: &Check) -> Result<Schema> {
        let (aws, mut sink) = (&self.client.aws, CollectingSink::default());
        let session = self.open_source_session(pipeline).await?;
        let Some(settings) = pipeline.changes() else {
            let config = pipeline.new_rows().ok_or_else(|| Error::internal("the pipeline has no batch"))?;
            let mask_key = MaskKey::load(&aws.secrets, config.get_mask_secret()).await?;
            SourceTable::open_untracked(&session, config).await?.with_mask_key(mask_key).copy_schema(&mut sink).await?;
            let mut fields = sink.get_schema()?.fields().to_vec();
            fields.extend(config.metadata_columns.then(|| Field::new(BATCH_COLUMN, DataType::Int64, true).into()));
            return Ok(Schema::new(fields));
        };
        let mask_key = MaskKey::load(&aws.secrets, settings.get_mask_secret()).await?;
        let capture = self.preview_capture(pipeline, settings, &session).await?;
        let written = check.table.as_ref().map_or("", |table| table.0.as_str());
        let table = capture
            .list_published_tables()
            .find(|table| is_same_table(written, &table.definition.schema, &table.definition.name))
            .ok_or_else(|| capture.build_unknown_table_error("the check", written))?;
        let read = SnapshotRead {
            columns: &TableColumns::load(&session, table, 0).await?,
            blocks: BlockRange { start: 0, end: Some(0) },
            mask_key: mask_key.as_ref(),
            first_sequence: 0,
            time: Timestamp::now(),
        };
        read.copy_values(&session, &mut sink).await?;
        Ok(Arc::unwrap_or_clone(sink.get_schema()?))
    }

    /// A session on the database that the trigger of `pipeline` polls.
    pub(super) async fn open_source_session(&self, pipeline: &Pipeline) -> Result<Session> {
        let source = pipeline.trigger.as_ref().and_then(|trigger| trigger.get_polled_source());
        let Some(Connection::Postgres(connection)) =
            source.map(|(name, _)| self.get_working_connection(name)).transpose()?
        else {
            return Err(Error::internal("the trigger's connection is not Postgres"));
        };
        Session::open(&self.client.aws.secrets, connection, Instant::now() + QUERY_TIMEOUT).await
    }

    fn get_working_connection(&self, name: &str) -> Result<&Connection> {
        let connection = self.client.deployment.connections.get(name);
        connection
            .filter(|_| !self.broken.iter().any(|broken| *broken == name))
            .ok_or_else(|| Error::unavailable(format!("the connection `{name}` does not work")))
    }
}
