//! A source table inside one snapshot: its columns as configured, and the SQL for a window's rows.

use lakegate_columnar::RecordBatchSink;
use lakegate_config::file::{Mask, NewRows, Track};
use lakegate_core::{Error, Result, error::Cause, value::Values};
use lakegate_sql::{Dialect, SqlWriter};
use lakegate_state::{
    capture::BATCH_COLUMN,
    source::{SourceColumn, TransactionPosition, TransactionRange},
};

use crate::{
    MaskKey, MaskingSink, Session,
    catalog::Catalog,
    copy::{CopyOptions, copy_rows},
    error::RECOVERY_CONFLICT_FIX,
    quote_identifier, quote_string, tracking,
};

const OPEN_ATTEMPTS: u32 = 3;
/// Above this, scanning at every poll is worth a word from `doctor`.
pub(crate) const LARGE_TABLE_BYTES: u64 = 1 << 30;

pub(crate) fn render_filter(config: &NewRows) -> Result<String> {
    config
        .filter
        .as_ref()
        .map_or(Ok("true".into()), |filter| SqlWriter::new(Dialect::Postgres, &Values::new()).render_expression(filter))
}

/// A table or view with its catalog, in the session's snapshot.
pub struct SourceTable<'a> {
    pub session: &'a Session,
    pub config: &'a NewRows,
    pub(crate) catalog: Catalog,
    /// Whether rows are selected by their transaction ids.
    pub(crate) is_tracked: bool,
    mask_key: Option<MaskKey>,
}

impl<'a> SourceTable<'a> {
    /// Begins a transaction in which the table's rows are all visible.
    pub async fn open(session: &'a Session, config: &'a NewRows, read_only: bool) -> Result<Self> {
        Self::open_with_tracking(session, config, read_only, true).await
    }

    /// The same, read-only, for a caller that ignores `config.track`.
    pub async fn open_untracked(session: &'a Session, config: &'a NewRows) -> Result<Self> {
        Self::open_with_tracking(session, config, true, false).await
    }

    async fn open_with_tracking(
        session: &'a Session,
        config: &'a NewRows,
        read_only: bool,
        is_tracked: bool,
    ) -> Result<Self> {
        let table = Dialect::Postgres.quote_table(&config.table)?;
        for _ in 0..OPEN_ATTEMPTS {
            let catalog = match Catalog::begin_and_load(session, &table, read_only).await {
                Ok(catalog) => catalog,
                Err(error) if error.cause == Some(Cause::MissingPrivilege) => {
                    let restart = format!("ROLLBACK; {}", session.format_begin_statement(true));
                    // This fails too if the role lacks USAGE on the schema.
                    let Ok(catalog) = Catalog::load_after(session, &restart, &table).await else { return Err(error) };
                    return Err(Self { session, config, catalog, is_tracked, mask_key: None }.explain_error(error));
                }
                Err(error) => return Err(error),
            };
            if !catalog.heaps.iter().any(|heap| heap.was_rewritten) {
                return Ok(Self { session, config, catalog, is_tracked, mask_key: None });
            }
            session.commit().await?;
        }
        Err(Error::unavailable(format!("{table} keeps being rewritten")))
    }

    /// Sets the key without which no hashed column can be read.
    #[must_use]
    pub fn with_mask_key(self, mask_key: Option<MaskKey>) -> Self {
        Self { mask_key, ..self }
    }

    /// Adds to the `error` of a statement on this table what the catalog shows of its cause.
    pub(crate) fn explain_error(&self, error: Error) -> Error {
        match error.cause {
            Some(Cause::MissingPrivilege) => match self.format_grant_fix() {
                Ok(Some(fix)) => error.with_fix(fix),
                Ok(None) => error,
                Err(config_error) => config_error,
            },
            Some(Cause::InvalidEncoding) => error.with_context(format!("cannot read {}", self.table())),
            // A backend that is blocked on the socket is terminated without a message.
            Some(Cause::ConnectionLost) if self.catalog.server.is_standby => {
                error.with_fix(format!("a conflict with recovery can close the connection: {RECOVERY_CONFLICT_FIX}"))
            }
            _ => error,
        }
    }

    /// Copies every row that the configuration lets through into `sink`, and commits.
    pub async fn copy_all_rows(&self, sink: &mut dyn RecordBatchSink) -> Result<()> {
        self.copy_selection(&self.render_select_all()?, &self.list_delivered_columns()?, sink).await
    }

    /// Gives `sink` the schema of a batch and no row, and commits.
    pub async fn copy_schema(&self, sink: &mut dyn RecordBatchSink) -> Result<()> {
        self.copy_selection(&(self.render_select_all()? + " LIMIT 0"), &self.list_delivered_columns()?, sink).await
    }

    /// Copies the columns `names` of the rows that were written from `position` on into `sink`, and commits.
    pub async fn copy_rows_since(
        &self,
        position: &TransactionPosition,
        names: &[String],
        sink: &mut dyn RecordBatchSink,
    ) -> Result<()> {
        let delivered = self.list_delivered_columns()?;
        let columns: Vec<SourceColumn> = delivered.into_iter().filter(|column| names.contains(&column.name)).collect();
        let select = format!(
            "{} WHERE {} AND {}",
            self.render_select_list(columns.iter()),
            tracking::render_since(Some(position), self.catalog.server.snapshot_xmax),
            self.render_filter()?
        );
        self.copy_selection(&select, &columns, sink).await
    }

    /// Copies the result of `select`, which has `columns`, into `sink`.
    pub(crate) async fn copy_selection(
        &self,
        select: &str,
        columns: &[SourceColumn],
        sink: &mut dyn RecordBatchSink,
    ) -> Result<()> {
        let mut options = CopyOptions::from_source(self)?;
        // Errors name a row by these columns.
        options.key.retain(|name| self.find_mask(name).is_none());
        let hashed = columns.iter().filter(|column| column.mask == Some(Mask::Hash));
        let hashed_names: Vec<String> = hashed.map(|column| column.name.clone()).collect();
        let result = match &self.mask_key {
            _ if hashed_names.is_empty() => copy_rows(self.session, select, &options, sink).await,
            Some(key) => {
                copy_rows(self.session, select, &options, &mut MaskingSink::new(sink, key, &hashed_names)).await
            }
            None => Err(Error::internal("a `hash` mask has no key")),
        };
        result.map_err(|error| self.explain_error(error))
    }

    /// Every transaction below this id has ended in this snapshot.
    pub fn get_horizon(&self) -> u64 {
        self.catalog.server.horizon
    }

    /// The quoted name, with its schema.
    pub fn table(&self) -> &str {
        &self.catalog.table
    }

    /// A name from the file: as spelled, or else as Postgres would fold it.
    pub(crate) fn resolve_column(&self, name: &str, key: &str) -> Result<String> {
        let column = self.catalog.find_column(name).or_else(|| self.catalog.find_column(&name.to_lowercase()));
        column.map(|column| column.identity.name.clone()).ok_or_else(|| {
            let known: Vec<&str> = self.catalog.columns.iter().map(|column| column.identity.name.as_str()).collect();
            Error::invalid(format!("`{key}` names `{name}`, which is no column of {}", self.table()))
                .with_fix(format!("use one of {}", lakegate_core::truncate_text(&known.join(", "), 400)))
        })
    }

    fn resolve_columns(&self, names: &[String], key: &str) -> Result<Vec<String>> {
        names.iter().map(|name| self.resolve_column(name, key)).collect()
    }

    /// The columns that identify a row.
    pub fn resolve_key(&self) -> Result<Vec<String>> {
        self.config
            .key
            .as_ref()
            .map_or_else(|| Ok(self.catalog.primary_key.clone()), |key| self.resolve_columns(key, "key"))
    }

    /// The columns that are delivered as text.
    pub fn resolve_text_columns(&self) -> Result<Vec<String>> {
        self.resolve_columns(&self.config.as_text, "as_text")
    }

    /// The columns to deliver. A misspelt `exclude` is an error, or the column it meant would leak.
    pub fn list_delivered_columns(&self) -> Result<Vec<SourceColumn>> {
        self.verify_mask_settings()?;
        let mut left_out = self.resolve_columns(&self.config.exclude, "exclude")?;
        if let Track::Column(name) = &self.config.track {
            left_out.push(name.clone());
        }
        let names = match &self.config.columns {
            Some(names) => self.resolve_columns(names, "columns")?,
            None => self
                .catalog
                .columns
                .iter()
                .map(|column| column.identity.name.clone())
                .filter(|name| !left_out.contains(name))
                .collect(),
        };
        if names.is_empty() {
            return Err(
                Error::invalid(format!("no column of {} is left to deliver", self.table())).with_fix("exclude fewer")
            );
        }
        // Spark and Trino ignore the case of a name.
        if let Some(name) =
            names.iter().find(|name| self.config.metadata_columns && name.eq_ignore_ascii_case(BATCH_COLUMN))
        {
            return Err(Error::invalid(format!(
                "{} has a column `{name}`, which `metadata_columns` also adds",
                self.table()
            ))
            .with_fix("leave that column out with `exclude`, or remove `metadata_columns`"));
        }
        let columns = names.iter().filter_map(|name| self.catalog.find_column(name));
        Ok(columns
            .map(|column| SourceColumn {
                name: column.identity.name.clone(),
                type_name: column.type_name.clone(),
                mask: self.find_mask(&column.identity.name),
            })
            .collect())
    }

    pub(crate) fn render_filter(&self) -> Result<String> {
        render_filter(self.config)
    }

    /// The condition for the window's rows. [`Self::detect_change_since`] must have found nothing.
    pub(crate) fn render_range_condition(&self, range: &TransactionRange) -> Result<String> {
        Ok(format!(
            "{} AND {}",
            tracking::render_range(range, self.catalog.server.snapshot_xmax),
            self.render_filter()?
        ))
    }

    /// The columns of the window, with their current masks. One that was excluded since the claim stays out.
    pub(crate) fn list_range_columns(&self, range: &TransactionRange) -> Result<Vec<SourceColumn>> {
        let selected = self.list_delivered_columns()?;
        let find_selected = |column: &SourceColumn| selected.iter().find(|other| other.name == column.name).cloned();
        Ok(range.identity.columns.iter().filter_map(find_selected).collect())
    }

    /// The window's rows, or those of one slice.
    pub(crate) fn render_select(&self, range: &TransactionRange, slice: &str) -> Result<String> {
        let select = self.render_select_list(self.list_range_columns(range)?.iter());
        Ok(format!("{select} WHERE {} AND {slice}", self.render_range_condition(range)?))
    }

    /// Every row that the configuration lets through.
    pub fn render_select_all(&self) -> Result<String> {
        Ok(format!(
            "{} WHERE {}",
            self.render_select_list(self.list_delivered_columns()?.iter()),
            self.render_filter()?
        ))
    }

    fn render_select_list<'c>(&self, columns: impl Iterator<Item = &'c SourceColumn>) -> String {
        format!(
            "SELECT {} FROM {}",
            columns.map(|column| self.render_column(&column.name)).collect::<Vec<_>>().join(", "),
            self.table()
        )
    }

    /// The heaps' oids, as a SQL array.
    pub(crate) fn format_heap_oids(&self) -> String {
        crate::format_oid_array(self.catalog.heaps.iter().map(|heap| heap.storage.oid)) + "::oid[]"
    }

    /// The bytes that a scan of the source reads.
    pub async fn measure_heap_bytes(&self) -> Result<u64> {
        let heaps = self.format_heap_oids();
        self.session
            .query_value(&format!("SELECT coalesce(sum(pg_relation_size(oid)), 0) FROM unnest({heaps}) oid"))
            .await
    }

    /// What would make polls slow, with the remedy.
    pub async fn find_performance_advice(&self) -> Result<Option<Error>> {
        let (table, heaps) = (self.table(), self.format_heap_oids());
        let Track::Column(column) = &self.config.track else {
            let bytes = self.measure_heap_bytes().await?;
            let fix = format!(
                "set `track: {{ column: {} }}` after running:\n{}",
                tracking::DEFAULT_COLUMN,
                tracking::render_tracking_ddl(table, tracking::DEFAULT_COLUMN)
            );
            return Ok((bytes > LARGE_TABLE_BYTES)
                .then(|| Error::invalid(format!("every poll scans {} MB of {table}", bytes >> 20)).with_fix(fix)));
        };
        let indexed = format!(
            "EXISTS (SELECT FROM pg_index i JOIN pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = i.indkey[0] \
             WHERE i.indrelid = ANY ({heaps}) AND i.indisvalid AND (a.attname = {} OR a.atttypid = 'xid8'::regtype))",
            quote_string(column)
        );
        let fix = format!("CREATE INDEX CONCURRENTLY ON {table} ({})", quote_identifier(column));
        Ok((!self.session.query_value::<bool>(&indexed).await?)
            .then(|| Error::invalid(format!("`{column}` has no index, so every poll scans {table}")).with_fix(fix)))
    }
}
