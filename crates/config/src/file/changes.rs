//! The `changes` trigger.

use indexmap::IndexMap;
use lakegate_core::{compute_digest, duration::DurationSeconds, to_json};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{NewColumns, Start};

/// The column with the operation of a row.
pub const OPERATION_COLUMN: &str = "_lakegate_operation";
/// The column with the number of the batch.
pub const BATCH_COLUMN: &str = "_lakegate_batch";
/// The column that orders the rows of all tables within a batch.
pub const SEQUENCE_COLUMN: &str = "_lakegate_sequence";
/// The column with the time at which the change committed, or the snapshot was read.
pub const COMMIT_TIME_COLUMN: &str = "_lakegate_commit_time";
/// The columns that follow a table's own, in their order.
pub const METADATA_COLUMNS: [&str; 4] = [OPERATION_COLUMN, BATCH_COLUMN, SEQUENCE_COLUMN, COMMIT_TIME_COLUMN];

/// Captures every change of the tables of a Postgres publication, and makes batches of them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Changes {
    /// A postgres connection.
    pub connection: String,
    /// The publication that decides the tables; `lakegate doctor` prints the SQL that creates it.
    pub publication: String,
    /// How often to poll, in whole minutes. Default: 5m.
    pub every: Option<DurationSeconds>,
    /// `now` leaves out the first snapshots. Default: beginning.
    #[serde(default)]
    pub start: Start,
    /// Waits for this many changes, but no longer than `max_wait`.
    pub min_rows: Option<u64>,
    /// The longest that changes wait for `min_rows`.
    pub max_wait: Option<DurationSeconds>,
    /// The secret whose text is the key of `hash` masks.
    pub mask_secret: Option<String>,
    /// Settings by table, as in `public.customer`. A table needs no entry.
    #[serde(default)]
    pub tables: IndexMap<String, TableSettings>,
    /// Megabytes of table that one invocation reads in a snapshot. Default: 256.
    pub slice_mb: Option<u64>,
}

/// What is delivered of one table.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TableSettings {
    /// Only these columns.
    pub columns: Option<Vec<String>>,
    /// Every column but these.
    #[serde(default)]
    pub exclude: Vec<String>,
    /// Columns whose values are replaced, each with its method.
    #[serde(default)]
    pub mask: IndexMap<String, Mask>,
    /// What a new column does. Default: `hold` with `exclude` or `mask`, otherwise `deliver`.
    pub new_columns: Option<NewColumns>,
    /// Columns to deliver as their Postgres text.
    #[serde(default)]
    pub as_text: Vec<String>,
    /// Under `REPLICA IDENTITY FULL`, the columns of a unique index. Default: the primary key.
    pub key: Option<Vec<String>>,
}

/// What replaces a value. NULL stays NULL.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Mask {
    /// The hexadecimal HMAC-SHA-256 of its Postgres text, keyed by `mask_secret`.
    Hash,
    /// NULL.
    Redact,
}

impl Changes {
    /// The time between polls.
    pub fn interval(&self) -> DurationSeconds {
        self.every.unwrap_or(DurationSeconds::from_minutes(5))
    }

    /// `mask_secret`, if a mask needs it.
    pub fn get_mask_secret(&self) -> Option<&str> {
        let has_hash = self.tables.values().flat_map(|table| table.mask.values()).any(|mask| *mask == Mask::Hash);
        self.mask_secret.as_deref().filter(|_| has_hash)
    }

    /// A digest of the settings that decide which values a batch holds.
    pub fn compute_settings_digest(&self) -> String {
        compute_digest(&[&to_json(&(&self.publication, &self.mask_secret, &self.tables))])
    }
}

impl TableSettings {
    /// Whether some values of the table must not be stored.
    pub fn has_private_columns(&self) -> bool {
        self.columns.is_some() || !self.exclude.is_empty() || !self.mask.is_empty()
    }

    /// Whether a new column holds delivery instead of being delivered.
    pub fn holds_new_columns(&self) -> bool {
        self.new_columns.map_or(self.has_private_columns(), |policy| policy == NewColumns::Hold)
    }
}

/// Whether `written`, from the file, is `name`: as written, in lower case, or without its double quotes.
pub fn is_same_name(written: &str, name: &str) -> bool {
    written == name || fold_name(written) == name
}

/// `written` without its double quotes, or in lower case if it has none.
pub fn fold_name(written: &str) -> String {
    if written.contains('"') {
        written.split("\"\"").map(|part| part.replace('"', "")).collect::<Vec<_>>().join("\"")
    } else {
        written.to_lowercase()
    }
}

/// Whether `written` names the table. Without a schema, it names that table of every schema.
pub fn is_same_table(written: &str, schema: &str, name: &str) -> bool {
    is_same_name(written, name) || is_same_name(written, &format!("{schema}.{name}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_matches_as_written_folded_or_quoted() {
        for written in ["shop.orders", "SHOP.Orders", "orders", r#""shop"."orders""#] {
            assert!(is_same_table(written, "shop", "orders"), "{written}");
        }
        assert!(is_same_table(r#"shop."a""b""#, "shop", r#"a"b"#));
        assert!(is_same_table("shop.Orders", "shop", "Orders"));
        for written in ["public.orders", r#"shop."Orders""#, "shop"] {
            assert!(!is_same_table(written, "shop", "orders"), "{written}");
        }
    }
}
