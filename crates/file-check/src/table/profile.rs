//! Reads the text of the first rows, and counts the values of columns that have few, both in bounded memory.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use lakegate_core::{Error, Result};
use polars::prelude::*;

use crate::{
    Table,
    engine::{collect_frame, convert_planning_error, run_off_runtime},
};

/// The row count of each value.
type Counter = Arc<Mutex<BTreeMap<String, u64>>>;

impl Table {
    /// The columns on which only `nulls` and `schema` are defined.
    pub fn unsupported_columns(&self) -> &[String] {
        &self.unsupported
    }

    /// The text of each of `columns` in the first `row_limit` rows, truncated to `max_chars`.
    pub fn read_first_rows(
        &self,
        columns: &[&lakegate_quality::Column],
        row_limit: usize,
        max_chars: usize,
    ) -> Result<Vec<Vec<Option<String>>>> {
        run_off_runtime(|| {
            let rows = self.frame.clone().limit(row_limit as IdxSize);
            let frame = collect_frame(rows.select(self.select_texts(columns, max_chars)?))?;
            let to_strings = |column: &Column| Ok(column.str()?.iter().map(|text| text.map(String::from)).collect());
            frame.columns().iter().map(to_strings).collect::<PolarsResult<_>>().map_err(convert_planning_error)
        })
    }

    /// The row count of each non-NULL value of each of `columns`, in one pass. Values are truncated to `max_chars`.
    /// A column with more than `max_values` values has an empty list.
    pub fn count_values(
        &self,
        columns: &[&lakegate_quality::Column],
        max_values: usize,
        max_chars: usize,
    ) -> Result<Vec<Vec<(String, u64)>>> {
        let counters: Vec<Counter> = columns.iter().map(|_| Counter::default()).collect();
        // A `group_by` would take a pass for each column, and keep every distinct value.
        let count_batches = |(text, counter): (Expr, &Counter)| {
            let counter = counter.clone();
            let count_batch = move |batch: Column| {
                let mut counts = counter.lock().map_err(|_| polars_err!(ComputeError: "poisoned lock"))?;
                for value in batch.str()?.iter().flatten() {
                    if let Some(count) = counts.get_mut(value) {
                        *count += 1;
                    } else if counts.len() <= max_values {
                        counts.insert(value.into(), 1);
                    }
                }
                Ok(batch)
            };
            text.map(count_batch, |_, field| Ok(field.clone())).count()
        };
        run_off_runtime(|| {
            let texts = self.select_texts(columns, max_chars)?.into_iter();
            collect_frame(self.frame.clone().select(texts.zip(&counters).map(count_batches).collect::<Vec<_>>()))
        })?;
        let take_counts = |counter: &Counter| {
            let counts = std::mem::take(&mut *counter.lock().map_err(|_| Error::internal("a value count stopped"))?);
            Ok(if counts.len() > max_values { Vec::new() } else { counts.into_iter().collect() })
        };
        counters.iter().map(take_counts).collect()
    }

    fn select_texts(&self, columns: &[&lakegate_quality::Column], max_chars: usize) -> Result<Vec<Expr>> {
        let select_text = |(index, column): (usize, &&lakegate_quality::Column)| {
            let text = self.select_column(&column.name)?.cast_to_text()?.expr.cast(DataType::String);
            Ok(text.str().head(lit(max_chars as i64)).alias(index.to_string()))
        };
        columns.iter().enumerate().map(select_text).collect()
    }
}
