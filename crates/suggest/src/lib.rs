//! Derives rules from a table's constraints and a profile of its data. Does no I/O.
//!
//! The caller makes three passes over the data, whatever the number of columns:
//!
//! 1. It reads the sample that [`Subject::plan_sample`] asks for, from which [`ProfilePlan::new`] selects candidates.
//! 2. It evaluates [`ProfilePlan::list_rules`] on all rows, with the engine that `lakegate check` uses.
//! 3. It counts the values of [`ProfilePlan::list_category_columns`].
//!
//! [`ProfilePlan::render_rules`] then keeps the candidates that the [`Profile`] supports.

pub mod catalog;
mod categories;
mod constraints;
mod decision;
mod keys;
mod names;
mod output;
mod plan;
pub mod queries;
#[cfg(test)]
mod tests;

pub use categories::MAX_CATEGORIES;
pub use constraints::{Constraint, ConstraintKind};
use lakegate_config::file::ColumnType;
use lakegate_quality::{Column, TextType};
pub use plan::ProfilePlan;

/// A profile has only this many characters of a value.
pub const MAX_VALUE_CHARS: usize = 100;
/// Each column takes up to two aggregates, and Postgres allows 1,664 in one query, including those of constraints.
const MAX_PROFILED_COLUMNS: usize = 500;
const MAX_SAMPLE_ROWS: usize = 10_000;
const MAX_SAMPLE_CELLS: usize = 1_000_000;

/// The text of one column in the first rows, in order.
pub type ColumnSample = Vec<Option<String>>;
/// Each non-NULL value of one column, with its row count.
pub type ValueCounts = Vec<(String, u64)>;

/// What is known of a table or of files before any row is profiled.
#[derive(Default)]
pub struct Subject {
    /// The unqualified name of the table, or the stem of the file name.
    pub name: String,
    pub columns: Vec<Column>,
    /// Whether the types were inferred from the values of a text file, so that other rows can change them.
    pub has_inferred_types: bool,
    /// The columns on which every rule but `nulls` could be rejected.
    pub opaque_columns: Vec<String>,
    pub constraints: Vec<Constraint>,
}

impl Subject {
    /// The columns of the sample, and its maximum row count.
    pub fn plan_sample(&self) -> (Vec<&Column>, usize) {
        let is_sampled = |column: &&Column| match column.kind {
            _ if self.opaque_columns.contains(&column.name) => false,
            ColumnType::Integer | ColumnType::Decimal | ColumnType::Date | ColumnType::Timestamp => true,
            ColumnType::Text => matches!(
                column.text_type,
                TextType::Plain | TextType::Padded | TextType::CaseInsensitive | TextType::Uuid | TextType::Label
            ),
            ColumnType::Float | ColumnType::Boolean | ColumnType::Binary | ColumnType::Array | ColumnType::Any => false,
        };
        let columns: Vec<&Column> = self.list_profiled_columns().iter().filter(is_sampled).collect();
        let row_limit = MAX_SAMPLE_ROWS.min(MAX_SAMPLE_CELLS / columns.len().max(1));
        (columns, row_limit)
    }

    fn list_profiled_columns(&self) -> &[Column] {
        &self.columns[..self.columns.len().min(MAX_PROFILED_COLUMNS)]
    }
}

/// The measures of a [`ProfilePlan`] on all rows.
pub struct Profile {
    pub row_count: u64,
    /// The measure of each of [`ProfilePlan::list_rules`].
    pub violation_counts: Vec<u64>,
    /// For each of [`ProfilePlan::list_category_columns`]. Empty if it has more than [`MAX_CATEGORIES`] values.
    pub value_counts: Vec<ValueCounts>,
}
