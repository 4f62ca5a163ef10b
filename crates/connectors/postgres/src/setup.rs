//! Rejects pipelines that cannot keep their promise for a reason that only Postgres knows.

use lakegate_aws::Aws;
use lakegate_config::{
    deployment::{Deployment, Pipeline},
    file::Connection,
};
use lakegate_core::{Error, Result};
use lakegate_sql::Dialect;
use lakegate_state::{
    keys,
    pipeline::PipelineState,
    source::{SourceCursor, TransactionCursor},
};
use tokio::time::Instant;

use crate::{Session, Settings, SourceTable, catalog::RELATED_RELATIONS, quote_string};

/// Checks the steps of `pipeline` against the columns of its source. It sends no query.
pub fn verify_steps(source: &SourceTable<'_>, pipeline: &Pipeline) -> Result<()> {
    let columns = source.list_delivered_columns()?;
    for step in pipeline.list_leaves().into_iter().filter(|step| step.action.is_delivery()) {
        if let Some(target) = step.action.file_target() {
            target.require_no_shadowed_column(columns.iter().map(|column| &column.name))?;
        }
    }
    if pipeline.deletes_rows() {
        crate::delete::require_no_extra_columns(source)?;
        source.require_unmasked_key()?;
    }
    Ok(())
}

/// Fails if another pipeline of `deployment` reads rows that `pipeline` deletes, under whatever name or connection.
pub async fn require_no_other_reader(
    source: &SourceTable<'_>,
    deployment: &Deployment,
    pipeline: &Pipeline,
    aws: &Aws,
    deadline: Instant,
) -> Result<()> {
    for (name, connection) in &deployment.connections {
        let others = deployment.pipelines.values().filter(|other| other.name() != pipeline.name());
        let readers =
            others.filter_map(|other| Some((other.name(), other.new_rows().filter(|rows| rows.connection == *name)?)));
        let tables = readers.clone().map(|(reader, rows)| {
            Ok(format!("({}, {})", quote_string(reader), quote_string(&Dialect::Postgres.quote_table(&rows.table)?)))
        });
        let tables = tables.collect::<Result<Vec<String>>>()?;
        let (Connection::Postgres(connection), false) = (connection, tables.is_empty()) else { continue };
        let query = format!(
            "SELECT reader FROM (VALUES {}) readers(reader, name) WHERE current_database() = {} \
             AND (SELECT system_identifier::text FROM pg_control_system()) = {} \
             AND EXISTS ({} SELECT FROM related WHERE oid = ANY ({})) LIMIT 1",
            tables.join(", "),
            quote_string(&source.catalog.database),
            quote_string(&source.catalog.server.system),
            RELATED_RELATIONS.replace("$table::regclass", "to_regclass(name)"),
            source.format_heap_oids()
        );
        let reader: Option<String> = if *name == source.config.connection {
            source.session.query_value(&query).await?
        } else {
            let ask_server = async {
                let settings = Settings::new(&aws.secrets.fetch_secret(&connection.secret).await?, connection)?;
                let session = Session::connect(settings, Some(deadline)).await?;
                session.begin_transaction(true).await?;
                session.query_value(&query).await
            };
            match ask_server.await {
                Ok(reader) => reader,
                // Another server's outage must not stop this pipeline. A reader without a checkpoint has no rows to miss.
                Err(_) => find_recorded_reader(source, aws, readers.map(|(reader, _)| reader)).await?,
            }
        };
        if let Some(reader) = reader {
            return Err(Error::invalid(format!(
                "`delete_rows` removes rows of {} that the pipeline `{reader}` also reads, so it would miss them",
                source.table()
            ))
            .with_fix("move the steps of both into one pipeline, or remove `delete_rows`"));
        }
    }
    Ok(())
}

/// The first of `pipelines` whose checkpoint is on one of the tables of `source`.
async fn find_recorded_reader(
    source: &SourceTable<'_>,
    aws: &Aws,
    pipelines: impl Iterator<Item = &str>,
) -> Result<Option<String>> {
    let catalog = &source.catalog;
    for name in pipelines {
        let state: Option<PipelineState> = aws.store.get_record(&keys::format_state_key(name)).await?;
        let Some(SourceCursor::Transactions(TransactionCursor { identity: Some(identity), .. })) =
            state.and_then(|state| state.checkpoint)
        else {
            continue;
        };
        let overlaps =
            identity.storage.iter().any(|other| catalog.heaps.iter().any(|heap| heap.storage.oid == other.oid));
        if overlaps && (&identity.system, &identity.database) == (&catalog.server.system, &catalog.database) {
            return Ok(Some(name.into()));
        }
    }
    Ok(None)
}
