//! Reads rows from a published table: a range for a snapshot, or single rows whose TOAST values the stream lacks.

use arrow_array::{ArrayRef, RecordBatch, new_null_array};
use async_trait::async_trait;
use jiff::Timestamp;
use lakegate_columnar::RecordBatchSink;
use lakegate_core::{Error, Result, error::Cause};
use lakegate_state::capture::{CapturedTable, Operation, Treatment};
use serde::{Deserialize, Serialize};
use tokio_postgres::error::SqlState;

use super::{
    columns::{RowMetadata, TableColumns, plan_column},
    wal::{SNAPSHOT, TransactionSnapshot},
};
use crate::{
    MaskKey, Session,
    copy::{CopyOptions, RowStream, copy_planned_rows},
    format_oid_array,
    masking_sink::MaskingSink,
    quote_identifier, quote_string,
};

/// The blocks of a table, and of each of its partitions, that one statement reads.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct BlockRange {
    pub start: u64,
    /// `None` reaches the end, however the table has grown.
    pub end: Option<u64>,
}

/// Begins a transaction that locks the table against DDL, and returns its snapshot. Fails with [`Cause::TableChanged`]
/// if a name now means another table or column, whose values could be private.
async fn begin_reading(session: &Session, columns: &TableColumns<'_>, begin: &str) -> Result<TransactionSnapshot> {
    let (definition, name) = (&columns.table.definition, columns.format_name());
    let read = columns.columns.iter().filter(|(_, treatment)| *treatment != Treatment::Redact);
    // These functions see the latest catalog, whatever the transaction's snapshot.
    let conditions = read.map(|(column, _)| &column.identity).map(|column| {
        format!(
            " AND pg_typeof(t.{}) = {}::regtype AND (pg_identify_object_as_address('pg_class'::regclass, {}, {})).object_names[3] = {}",
            quote_identifier(&column.name),
            column.type_oid,
            definition.oid,
            column.number,
            quote_string(&column.name)
        )
    });
    let sql = format!(
        "{begin}; SET LOCAL lock_timeout = '30s';
         SELECT {SNAPSHOT} FROM (SELECT) one LEFT JOIN {} t ON false WHERE CASE WHEN to_regclass({})::oid = {} THEN true{} END",
        columns.format_source(),
        quote_string(&name),
        definition.oid,
        conditions.collect::<String>()
    );
    let is_missing = |code: &SqlState| {
        [SqlState::UNDEFINED_TABLE, SqlState::UNDEFINED_COLUMN, SqlState::INVALID_SCHEMA_NAME].contains(code)
    };
    let snapshot = match session.client.simple_query(&sql).await {
        Ok(messages) => Session::parse_first_value(&messages)?,
        Err(error) if error.code().is_some_and(is_missing) => None,
        Err(error) => return Err(session.convert_error(error, &sql).with_context(format!("cannot read {definition}"))),
    };
    if snapshot.is_none() {
        session.execute("ROLLBACK").await?;
    }
    snapshot.ok_or_else(|| {
        Error::unavailable(format!("{definition} was altered while it was being read")).with_cause(Cause::TableChanged)
    })
}

/// For each table, the bytes that its snapshot reads, and the blocks of its largest file.
pub async fn measure_snapshots(session: &Session, tables: &[&CapturedTable]) -> Result<Vec<(u64, u64)>> {
    let format_row = |(index, table): (usize, &&CapturedTable)| {
        let partitions = table.snapshot.as_ref().and_then(|request| request.partitions.clone());
        let oids = partitions.unwrap_or_else(|| table.definition.heaps.iter().map(|heap| heap.oid).collect());
        format!("({index}, {}::oid[])", format_oid_array(oids))
    };
    let query = format!(
        "ARRAY(SELECT (SELECT json_build_array(coalesce(sum(pg_table_size(id)), 0),
           coalesce(max(pg_relation_size(id)), 0) / current_setting('block_size')::int) FROM unnest(oids) id)
         FROM (VALUES {}) tables(index, oids) ORDER BY index)",
        tables.iter().enumerate().map(format_row).collect::<Vec<_>>().join(", ")
    );
    let begin = format!("{}; SET LOCAL lock_timeout = '30s'", session.format_begin_read_committed());
    let sizes = session.query_value_after(&begin, &query).await?;
    session.commit().await.map(|()| sizes)
}

/// One statement of a table's snapshot.
pub struct SnapshotRead<'a> {
    pub columns: &'a TableColumns<'a>,
    pub blocks: BlockRange,
    pub mask_key: Option<&'a MaskKey>,
    pub first_sequence: i64,
    pub time: Timestamp,
}

impl SnapshotRead<'_> {
    fn get_partitions(&self) -> Option<&[u32]> {
        self.columns.table.snapshot.as_ref()?.partitions.as_deref()
    }

    /// Whether its first row is a `truncate`.
    pub fn starts_with_truncate(&self) -> bool {
        self.blocks.start == 0 && self.get_partitions().is_none()
    }

    /// Writes the rows to `sink`. For a table without a key, returns the transactions that they include.
    pub async fn copy_rows(
        &self,
        session: &Session,
        sink: &mut dyn RecordBatchSink,
    ) -> Result<Option<TransactionSnapshot>> {
        self.copy_values(session, &mut SnapshotSink { read: self, sink, next_sequence: self.first_sequence }).await
    }

    /// Like [`Self::copy_rows`], without the `truncate` and the metadata columns.
    pub async fn copy_values(
        &self,
        session: &Session,
        sink: &mut dyn RecordBatchSink,
    ) -> Result<Option<TransactionSnapshot>> {
        let (columns, table) = (self.columns, self.columns.table);
        // A snapshot that is older than the lock finds a rewritten table empty, so only a table without a key keeps one.
        let begin = if table.key.is_empty() {
            session.format_begin_statement(true)
        } else {
            session.format_begin_read_committed()
        };
        let snapshot = begin_reading(session, columns, &begin).await?;
        // Postgres 13 would scan the table for an empty range.
        let mut conditions = vec![(self.blocks.end != Some(0)).to_string()];
        conditions.extend((self.blocks.start > 0).then(|| format!("ctid >= '({},0)'", self.blocks.start)));
        conditions.extend(self.blocks.end.map(|end| format!("ctid < '({end},0)'")));
        if let Some(oids) = self.get_partitions().map(|oids| format_oid_array(oids.iter().copied())) {
            // The bounds let the planner skip the other partitions.
            let bounds = format!(
                "SELECT string_agg(coalesce(pg_get_partition_constraintdef(id), 'true'), ' OR ') FROM unnest({oids}::oid[]) id"
            );
            conditions.push(format!("tableoid = ANY ({oids}) AND ({})", session.query_value::<String>(&bounds).await?));
        }
        let read = columns.columns.iter().filter(|(_, treatment)| *treatment != Treatment::Redact);
        let names: Vec<String> = read.map(|(column, _)| quote_identifier(&column.identity.name)).collect();
        let select =
            format!("SELECT {} FROM {} WHERE {}", names.join(", "), columns.format_source(), conditions.join(" AND "));
        // Errors name a row by its key, before it is hashed.
        let plain_key = columns
            .key_indices
            .iter()
            .map(|index| columns.columns[*index])
            .filter(|(_, treatment)| *treatment != Treatment::Hash);
        let key = plain_key.map(|(column, _)| column.identity.name.clone()).collect();
        let options = CopyOptions { subject: table.definition.to_string(), key, as_text: Vec::new() };
        let hashed = columns.columns.iter().filter(|(_, treatment)| *treatment == Treatment::Hash);
        let hashed_names: Vec<String> = hashed.map(|(column, _)| column.identity.name.clone()).collect();
        let sink: &mut dyn RecordBatchSink = match &hashed_names[..] {
            [] => sink,
            names => &mut MaskingSink::new(sink, require_mask_key(self.mask_key)?, names),
        };
        copy_planned_rows(session, &select, &columns.plans, &options, sink).await?;
        Ok(table.key.is_empty().then_some(snapshot))
    }
}

/// Adds the metadata columns to the rows of a snapshot.
struct SnapshotSink<'a> {
    read: &'a SnapshotRead<'a>,
    sink: &'a mut dyn RecordBatchSink,
    next_sequence: i64,
}

#[async_trait(?Send)]
impl RecordBatchSink for SnapshotSink<'_> {
    async fn write(&mut self, batch: RecordBatch) -> Result<()> {
        let has_truncate = self.read.starts_with_truncate() && self.next_sequence == self.read.first_sequence;
        // The truncate shares a record batch with the rows, because the first batch decides the encodings.
        let prepend_null =
            |array: &ArrayRef| arrow_select::concat::concat(&[&new_null_array(array.data_type(), 1), array]);
        let values =
            batch.columns().iter().map(|array| if has_truncate { prepend_null(array) } else { Ok(array.clone()) });
        let values = values.collect::<Result<_, _>>().map_err(Error::internal)?;
        let mut operations = vec![Operation::Truncate; usize::from(has_truncate)];
        operations.resize(operations.len() + batch.num_rows(), Operation::Snapshot);
        let sequences = (self.next_sequence..).take(operations.len()).collect();
        self.next_sequence += operations.len() as i64;
        let metadata =
            RowMetadata { times: vec![self.read.time.as_microsecond(); operations.len()], operations, sequences };
        self.sink.write(self.read.columns.build_batch(values, metadata)?).await
    }
}

/// The key, for a table that has a hashed column.
pub(super) fn require_mask_key(key: Option<&MaskKey>) -> Result<&MaskKey> {
    key.ok_or_else(|| Error::invalid("a column has the mask `hash`, and the trigger has no `mask_secret`"))
}

/// One row for each of `keys`, in order: NULL if the key is gone, and then the text of each column. Commit afterwards.
pub(super) async fn read_rows_by_key<'a>(
    session: &'a Session,
    columns: &TableColumns<'_>,
    keys: &[Vec<&str>],
) -> Result<RowStream<'a>> {
    begin_reading(session, columns, &session.format_begin_read_committed()).await?;
    let format_row = |(index, key): (usize, &Vec<&str>)| {
        format!("({index}, {})", key.iter().map(|text| quote_string(text)).collect::<Vec<_>>().join(", "))
    };
    let conditions = columns.key_indices.iter().enumerate().map(|(position, index)| {
        let column = columns.columns[*index].0;
        format!("t.{} = keys.column{}::{}", quote_identifier(&column.identity.name), position + 2, column.type_name)
    });
    let expressions = columns.columns.iter().map(|(column, treatment)| match treatment {
        Treatment::Redact => ", NULL".into(),
        _ => format!(", {}", plan_column(column, Treatment::Text).expression),
    });
    // `LIMIT` keeps a lookup for each key, so that the server need not sort large values.
    let statement = format!(
        "COPY (SELECT found.* FROM (SELECT * FROM (VALUES {}) v ORDER BY 1) keys
         LEFT JOIN LATERAL (SELECT true{} FROM {} t WHERE {} LIMIT 1) found ON true ORDER BY keys.column1) TO STDOUT (FORMAT binary)",
        keys.iter().enumerate().map(format_row).collect::<Vec<_>>().join(", "),
        expressions.collect::<String>(),
        columns.format_source(),
        conditions.collect::<Vec<_>>().join(" AND ")
    );
    RowStream::open(session, &statement, |session, error| session.convert_error(error, "COPY")).await
}
