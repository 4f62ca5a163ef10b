//! What is stored about a source table: how far it has been read, and what a batch of it holds.

use serde::{Deserialize, Serialize};

use lakegate_config::file::{Mask, Track};
use lakegate_core::Error;

use crate::{capture::ManifestTable, is_default};

/// How far a source has been delivered. It is stored without a tag, so each variant needs its own JSON shape.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "the cursor of a source")]
pub enum SourceCursor {
    /// Of a `new_rows` trigger.
    Transactions(TransactionCursor),
}

/// The changes that one batch covers. It is stored without a tag, like [`SourceCursor`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "the range of a batch")]
pub enum BatchRange {
    /// Of a `new_rows` trigger.
    Transactions(TransactionRange),
}

/// The physical layout that the slices of a plan rely on. It is stored without a tag, like [`SourceCursor`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "the layout of a source")]
pub enum SourceLayout {
    /// The OID and the file node of each Postgres table that is sliced by position.
    FileNodes(Vec<(u32, u32)>),
}

impl Default for SourceLayout {
    /// The layout of slices that no rewrite invalidates.
    fn default() -> Self {
        Self::FileNodes(Vec::new())
    }
}

/// The rows that one invocation reads.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Slice {
    /// Selects the rows, in the source's own syntax.
    pub condition: String,
}

impl BatchRange {
    /// The checkpoint once the batch is delivered.
    pub fn to_cursor(&self) -> SourceCursor {
        let Self::Transactions(TransactionRange { to, identity, .. }) = self;
        SourceCursor::Transactions(TransactionCursor {
            horizon: to.horizon,
            track: to.track.clone(),
            identity: Some(identity.clone()),
        })
    }

    /// The quoted name of the table, with its schema.
    pub fn get_table_name(&self) -> &str {
        let Self::Transactions(range) = self;
        &range.identity.table
    }

    /// The columns that identify a row. Empty in format 1.
    pub fn get_key(&self) -> &[String] {
        let Self::Transactions(range) = self;
        range.identity.catalog.as_ref().map_or(&[], |catalog| &catalog.key)
    }

    /// A number that increases as the source advances.
    pub fn end_position(&self) -> u64 {
        let Self::Transactions(range) = self;
        range.to.horizon
    }

    /// Whether `cursor` differs from the end of this range only in its position.
    pub fn has_same_source(&self, cursor: &SourceCursor) -> bool {
        let (Self::Transactions(range), SourceCursor::Transactions(cursor)) = (self, cursor);
        cursor.identity.as_ref() == Some(&range.identity) && cursor.track == range.to.track
    }
}

impl std::fmt::Display for BatchRange {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self::Transactions(TransactionRange { from, to, identity }) = self;
        let track = if let Track::Column(name) = &to.track { name } else { "xmin" };
        let from = from.as_ref().map(|from| format!("{} <= ", from.horizon)).unwrap_or_default();
        write!(f, "{} in {}, where {from}{track} < {}", identity.table, identity.database, to.horizon)
    }
}

/// Everything below `horizon` has been delivered, on the source that the other fields describe.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TransactionCursor {
    /// A 64-bit transaction id.
    pub horizon: u64,
    pub track: Track,
    /// Format 1 set this to `None` after `accept`.
    #[serde(rename = "shape")]
    pub identity: Option<SourceIdentity>,
}

/// What must stay the same for a horizon to keep its meaning.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SourceIdentity {
    pub system: String,
    pub timeline: u32,
    pub database: String,
    /// Quoted, with its schema.
    pub table: String,
    /// The tables that hold the rows: the table itself, its partitions, or what a view reads.
    pub storage: Vec<Storage>,
    /// The columns that are delivered. Format 1 left this empty after `accept`.
    pub columns: Vec<SourceColumn>,
    /// `None` in format 1. The first poll adopts the current values.
    #[serde(default)]
    pub catalog: Option<CatalogIdentity>,
}

/// One table that holds rows of the source.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Storage {
    pub oid: u32,
    pub file_node: u32,
    /// Persistence, access method and the sum of the column versions, separated by colons.
    pub definition: String,
    /// The OID of its TOAST table, or 0. A rewrite by `ALTER` replaces it; `TRUNCATE` and `VACUUM FULL` do not.
    #[serde(default)]
    pub toast_oid: u32,
    /// The versions of the `pg_inherits` rows that link it to the source.
    #[serde(default)]
    pub attachment: Vec<u32>,
    /// For each tracking trigger: a digest of its function's text, its OID and its version, separated by colons.
    #[serde(default)]
    pub triggers: Vec<String>,
}

/// The catalog rows behind a source. A version is the row's `xmin`, which also changes when a change is undone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CatalogIdentity {
    pub neon_timeline: Option<String>,
    pub relation_oid: u32,
    /// A digest of the trigger's `where`.
    pub filter: String,
    /// A digest of the user-defined functions and locale settings that the filter and the views depend on.
    pub functions: String,
    /// The columns that identify a row.
    pub key: Vec<String>,
    /// All columns, delivered or not.
    pub columns: Vec<ColumnIdentity>,
    pub enum_labels: Vec<EnumLabel>,
    pub composite_types: Vec<CompositeType>,
    /// The OID and the version of each view's `pg_rewrite` row.
    pub views: Vec<(u32, u32)>,
}

/// A `pg_attribute` row.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ColumnIdentity {
    pub name: String,
    pub number: i16,
    pub type_oid: u32,
    pub type_modifier: i32,
    /// Set if the type is user-defined, since a domain can be dropped once the column has another type.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base_type: Option<BaseType>,
    /// Set unless it is the database's default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub collation_oid: Option<u32>,
    /// The OID of its `pg_attrdef` row, which `ALTER … TYPE` replaces.
    pub default_oid: Option<u32>,
    pub version: u32,
}

/// The type that remains when domains and arrays are resolved.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BaseType {
    pub oid: u32,
    /// As in `pg_type`.
    pub name: String,
    /// The modifier that a domain gives it, or -1.
    pub modifier: i32,
    /// The number of array types around it.
    pub array_depth: u32,
}

/// A row type. Its values are delivered as text that lists the attributes by position.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CompositeType {
    pub oid: u32,
    pub type_name: String,
    pub attribute_numbers: Vec<i16>,
}

/// A `pg_enum` row.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EnumLabel {
    pub oid: u32,
    pub type_name: String,
    /// A digest, since labels are row values.
    pub label: String,
    pub sort_order: String,
    pub version: u32,
}

/// A change of the source that stops the pipeline until the operator runs `accept` or `resync`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SourceChange {
    /// What changed. `accept` waives these and nothing else.
    pub subjects: Vec<ChangeSubject>,
    pub error: Error,
    /// The server's horizon when it was first seen below the checkpoint. `accept` resumes from there.
    pub horizon: Option<u64>,
}

/// The part of a source's identity that changed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeSubject {
    Server,
    TransactionIds,
    Relation,
    Filter,
    Functions,
    View,
    Trigger,
    Rewrite,
    Column(String),
    NewColumn(String),
    /// A column, and the mask that it would now have.
    Mask(String, Option<Mask>),
    /// The id of the new key of `hash` masks.
    MaskKey(String),
    Type(String),
    Partition(u32),
    /// A stop that format 1 recorded, which names no subject.
    Unspecified,
}

impl SourceChange {
    /// Whether it outlasts its cause. A new column, mask or mask key loses nothing, so an edit also clears that stop.
    pub fn is_permanent(&self) -> bool {
        use ChangeSubject::{Mask, MaskKey, NewColumn};
        !self.subjects.iter().all(|subject| matches!(subject, NewColumn(_) | Mask(..) | MaskKey(_)))
    }
}

/// A delivered column.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SourceColumn {
    pub name: String,
    /// As `format_type` gives it.
    pub type_name: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub mask: Option<Mask>,
}

/// The rows of one batch: those from checkpoint `from` (all, for a first load) up to `to`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TransactionRange {
    pub from: Option<TransactionPosition>,
    pub to: TransactionPosition,
    #[serde(rename = "shape")]
    pub identity: SourceIdentity,
}

/// One end of a [`TransactionRange`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TransactionPosition {
    pub horizon: u64,
    pub track: Track,
}

impl TransactionCursor {
    /// The start of the next range.
    pub fn to_position(&self) -> TransactionPosition {
        TransactionPosition { horizon: self.horizon, track: self.track.clone() }
    }
}

/// Parquet files in the work bucket: a batch, a slice of one, or a query's result. It never changes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub parts: Vec<Part>,
    /// The names of the columns. Empty in format 1, and beside `tables`.
    #[serde(default)]
    pub columns: Vec<String>,
    /// In a batch of changes, every table of the publication. The parts of each are in the order of its changes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub tables: Vec<ManifestTable>,
}

/// One Parquet file of a manifest.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub key: String,
    pub rows: u64,
    pub bytes: u64,
    /// An index into [`Manifest::tables`], or 0 if that is empty.
    #[serde(rename = "table", default, skip_serializing_if = "is_default")]
    pub table_index: usize,
}

impl Manifest {
    /// Adds the parts of `other`, which has the same columns.
    pub fn append_parts(&mut self, other: Self) {
        self.parts.extend(other.parts);
        self.columns = other.columns;
    }

    /// The rows in all parts.
    pub fn row_count(&self) -> u64 {
        self.parts.iter().map(|part| part.rows).sum()
    }

    /// The bytes in all parts.
    pub fn byte_count(&self) -> u64 {
        self.parts.iter().map(|part| part.bytes).sum()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_part_stores_its_table_index_unless_it_is_zero() {
        for (table_index, stored) in [
            (0, json!({"key": "k", "rows": 1, "bytes": 2})),
            (3, json!({"key": "k", "rows": 1, "bytes": 2, "table": 3})),
        ] {
            let part = Part { key: "k".into(), rows: 1, bytes: 2, table_index };
            assert_eq!(json!(part), stored);
            assert_eq!(serde_json::from_value::<Part>(stored).unwrap(), part);
        }
    }
}
