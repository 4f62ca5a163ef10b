//! Turns the messages of one peek into a segment: whole transactions, of known tables, with private values removed.

use std::collections::{BTreeMap, HashMap};

use lakegate_core::{ErrorKind, Result};
use lakegate_state::capture::{CapturedTable, Commit, Lsn, PendingChanges, StreamCheckpoint, Treatment};

use super::{
    limits::format_byte_limit,
    pgoutput::{Message, Relation, RowChange, build_protocol_error, write_tuple},
    segment::{Layout, SegmentWriter, TRUNCATE_TAG},
    wal::TransactionSnapshot,
};
use crate::MaskKey;

/// A table whose changes in the window are incomplete, with the reason.
pub type Gaps = BTreeMap<u32, (&'static str, PendingChanges)>;

/// How the changes of one relation are stored.
struct Route<'a> {
    table: &'a CapturedTable,
    /// `None` if the relation's columns cannot be paired with the table's.
    layout: Option<Layout>,
    /// For each position, whether its value is hashed. `None` if tuples are stored as they are.
    hashed_positions: Option<Vec<bool>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// The slot is behind the checkpoint, and sends this transaction again.
    Repeated,
    New,
    /// The window has ended.
    Later,
}

/// The state of one peek.
pub struct Router<'a> {
    /// The table and the column names of each root and heap.
    relations: HashMap<u32, (&'a CapturedTable, Option<&'a [String]>)>,
    routes: HashMap<u32, Route<'a>>,
    mask_key: Option<&'a MaskKey>,
    catalog_snapshot: &'a TransactionSnapshot,
    start: &'a StreamCheckpoint,
    transaction: Option<(Commit, Phase)>,
    /// Set if the previous message described a partitioned table.
    described_root: Option<&'a CapturedTable>,
    last_repeated_commit: Option<Commit>,
    scratch: Vec<u8>,
    max_transaction_bytes: u64,
    /// The size of the segment before the current transaction.
    transaction_offset: u64,
    /// The size of the segment ended the window early.
    pub is_full: bool,
    /// Where the window ends so far.
    pub end: StreamCheckpoint,
    pub segment: SegmentWriter,
    pub gaps: Gaps,
}

impl<'a> Router<'a> {
    /// A router for the commits from `start` to `end`. `previous_tables` has the partitions that were just removed.
    pub fn new(
        tables: &'a [CapturedTable],
        previous_tables: &'a [CapturedTable],
        mask_key: Option<&'a MaskKey>,
        catalog_snapshot: &'a TransactionSnapshot,
        start: &'a StreamCheckpoint,
        end: Lsn,
        max_transaction_bytes: u64,
    ) -> Self {
        let by_oid: HashMap<u32, _> = tables.iter().map(|table| (table.definition.oid, table)).collect();
        let mut relations = HashMap::new();
        // Later entries replace earlier ones, and detached tables come last in `tables`.
        for known in previous_tables.iter().chain(tables.iter().rev()) {
            let Some(table) = by_oid.get(&known.definition.oid).copied() else { continue };
            relations.insert(known.definition.oid, (table, None));
            relations
                .extend(known.definition.heaps.iter().map(|heap| (heap.oid, (table, heap.column_names.as_deref()))));
        }
        // No catalog shows that the columns of a detached table kept their names.
        relations.retain(|_, (table, _)| {
            !table.is_detached || table.columns.iter().all(|column| column.is_stored_as_sent())
        });
        Self {
            relations,
            routes: HashMap::new(),
            mask_key,
            catalog_snapshot,
            start,
            transaction: None,
            described_root: None,
            last_repeated_commit: None,
            scratch: Vec::new(),
            max_transaction_bytes,
            transaction_offset: 0,
            is_full: false,
            end: StreamCheckpoint { position: end, last_commit: start.last_commit },
            segment: SegmentWriter::default(),
            gaps: Gaps::new(),
        }
    }

    /// Takes the next message.
    pub fn route_message(&mut self, bytes: &[u8]) -> Result<()> {
        let described_root = self.described_root.take();
        match Message::parse(bytes)? {
            Message::Row { tag, oid, tuples } => {
                if let Some(commit) = self.record_change()? {
                    self.store_row(commit, tag, oid, tuples)?;
                }
            }
            Message::Begin(commit) => self.begin_transaction(commit),
            Message::Relation(relation) => self.describe_relation(&relation, described_root),
            Message::Truncate(oids) => {
                let Some(commit) = self.record_change()? else { return Ok(()) };
                // The catalog shows the truncation of a partition, and a snapshot follows.
                for (oid, (table, _)) in oids.iter().filter_map(|oid| self.relations.get_key_value(oid)) {
                    if table.definition.oid == *oid && !is_discarded(table, commit) {
                        self.segment.add_change(*oid, commit, None, TRUNCATE_TAG, &[]);
                    }
                }
            }
            Message::Oversized(oid) => {
                if let Some((_, (table, _))) = self.record_change()?.zip(self.relations.get(&oid).copied()) {
                    self.record_gap(table, "a change is larger than the limit of 32 MB", PendingChanges::Discard);
                }
            }
            Message::Other => self.described_root = described_root,
        }
        if self.segment.byte_count - self.transaction_offset > self.max_transaction_bytes {
            return Err(ErrorKind::SourceChanged.with_message(format!(
                "the changes of a transaction are larger than the limit of {}, compressed",
                format_byte_limit(self.max_transaction_bytes)
            )));
        }
        Ok(())
    }

    fn begin_transaction(&mut self, commit: Commit) {
        self.transaction_offset = self.segment.byte_count;
        self.is_full |= commit.lsn < self.end.position && self.transaction_offset > self.max_transaction_bytes / 4;
        // A commit is in the WAL before it is visible. The catalog may lack its DDL, so the next window takes it.
        let is_invisible = || self.catalog_snapshot.includes_transaction(commit.transaction_id) == Some(false);
        let phase = if commit.lsn < self.start.position {
            Phase::Repeated
        } else if commit.lsn >= self.end.position || self.is_full || is_invisible() {
            self.end.position = self.end.position.min(commit.lsn);
            Phase::Later
        } else {
            Phase::New
        };
        self.transaction = Some((commit, phase));
    }

    /// Notes that the transaction has a change, and returns its commit if the window includes it.
    fn record_change(&mut self) -> Result<Option<Commit>> {
        let (commit, phase) = self.transaction.ok_or_else(build_protocol_error)?;
        match phase {
            Phase::Repeated => self.last_repeated_commit = Some(commit),
            Phase::New => self.end.last_commit = Some(commit),
            Phase::Later => {}
        }
        Ok((phase == Phase::New).then_some(commit))
    }

    fn record_gap(&mut self, table: &CapturedTable, reason: &'static str, pending_changes: PendingChanges) {
        if self.transaction.is_some_and(|(commit, phase)| phase == Phase::New && !is_discarded(table, commit)) {
            let gap = self.gaps.entry(table.definition.oid).or_insert((reason, pending_changes));
            gap.1 = gap.1.max(pending_changes);
        }
    }

    fn describe_relation(&mut self, relation: &Relation<'_>, described_root: Option<&'a CapturedTable>) {
        let Some((table, names)) = self.relations.get(&relation.oid).copied() else {
            // Under `publish_via_partition_root`, a partition is described right after its root.
            if let Some(root) = described_root {
                self.record_gap(root, "a partition was added and removed between two polls", PendingChanges::Deliver);
            }
            return;
        };
        let is_root = table.definition.is_partitioned && table.definition.oid == relation.oid;
        self.described_root = is_root.then_some(table);
        let route = plan_route(table, names, relation, is_root);
        if route.layout.is_none() {
            self.record_gap(table, UNPAIRED, PendingChanges::Discard);
        }
        self.routes.insert(relation.oid, route);
    }

    fn store_row(&mut self, commit: Commit, tag: u8, oid: u32, tuples: &[u8]) -> Result<()> {
        // An unknown table has left the publication, or gets a snapshot once the catalog shows it.
        let Some(route) = self.routes.get(&oid).filter(|route| !is_discarded(route.table, commit)) else {
            return Ok(());
        };
        // The snapshot of the partition has what these leave.
        if route.table.adopted_partitions.iter().any(|(partition, start)| *partition == oid && commit.lsn < *start) {
            return Ok(());
        }
        let Some(layout) = &route.layout else {
            self.record_gap(route.table, UNPAIRED, PendingChanges::Discard);
            return Ok(());
        };
        if let Some(hashed_positions) = &route.hashed_positions {
            let mut change = RowChange::default();
            change.parse(tuples)?;
            let is_stored = |index: usize| {
                layout.get(index).is_some_and(|number| *number != 0)
                    && (self.mask_key.is_some() || !hashed_positions[index])
            };
            let write_text = |index: usize, text: &[u8], output: &mut Vec<u8>| match self.mask_key {
                Some(key) if hashed_positions[index] => output.extend(key.hash_value(text)),
                _ => output.extend_from_slice(text),
            };
            self.scratch.clear();
            write_tuple(&mut self.scratch, b'O', &change.old, is_stored, write_text);
            write_tuple(&mut self.scratch, b'N', &change.new, is_stored, write_text);
        }
        let tuples = if route.hashed_positions.is_some() { &self.scratch } else { tuples };
        self.segment.add_change(route.table.definition.oid, commit, Some(layout), tag, tuples);
        Ok(())
    }

    /// Fails unless the WAL from `slot_position` up to the checkpoint ended with the checkpoint's last commit.
    pub fn require_same_history(&self, slot_position: Lsn) -> Result<()> {
        let expected = self.start.last_commit.filter(|commit| commit.lsn >= slot_position);
        if self.last_repeated_commit == expected {
            return Ok(());
        }
        Err(ErrorKind::SourceChanged.with_message(format!(
            "the WAL before {} has other transactions than were captured, as after a restore or a failover",
            self.start.position
        )))
    }
}

const UNPAIRED: &str = "some changes have other columns or another key than the table has now";

fn is_discarded(table: &CapturedTable, commit: Commit) -> bool {
    let start = table.snapshot.as_ref().and_then(|request| request.start);
    table.discards_pending_changes() && (table.is_detached || start.is_none_or(|start| commit.lsn < start.lsn))
}

/// pgoutput sends names, in the order of the columns' numbers. They pair with the table's only if the differences can
/// be explained by dropped columns alone, or by added ones alone.
fn plan_route<'a>(
    table: &'a CapturedTable,
    names: Option<&[String]>,
    relation: &Relation<'_>,
    is_root: bool,
) -> Route<'a> {
    let find_column = |name: &[u8]| table.list_columns().find(|(column, _)| column.identity.name.as_bytes() == name);
    let columns: Vec<_> = relation.columns.iter().map(|(name, _)| find_column(name)).collect();
    let paired: Vec<&String> = columns.iter().flatten().map(|(column, _)| &column.identity.name).collect();
    let expected: Vec<&String> = match names {
        Some(names) => names.iter().collect(),
        None => table.definition.columns.iter().map(|column| &column.identity.name).collect(),
    };
    let has_columns = paired == expected || (paired.len() == columns.len() && expected.starts_with(&paired));
    let identity: Vec<&[u8]> = relation.columns.iter().filter(|(_, is_key)| *is_key).map(|(name, _)| *name).collect();
    let is_key = identity.len() == table.key.len() && table.key.iter().all(|name| identity.contains(&name.as_bytes()));
    let has_key = table.key.iter().all(|name| paired.contains(&name))
        && (is_root || relation.has_full_identity || identity.is_empty() || is_key);
    let stored = columns
        .iter()
        .map(|column| column.filter(|(_, policy)| policy.is_delivered() && policy.treatment != Treatment::Redact));
    let is_private = !table.columns.iter().all(|policy| policy.is_stored_as_sent()) || paired.len() < columns.len();
    Route {
        table,
        layout: (has_columns && has_key)
            .then(|| stored.clone().map(|column| column.map_or(0, |(column, _)| column.identity.number)).collect()),
        hashed_positions: is_private.then(|| {
            stored.map(|column| column.is_some_and(|(_, policy)| policy.treatment == Treatment::Hash)).collect()
        }),
    }
}
