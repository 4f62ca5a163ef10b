//! Splits a large window into slices that can be read in different snapshots.
//!
//! A window's rows are versions that no longer change, so each stays in its slice until it is replaced or deleted.

use lakegate_config::{deployment::MAX_SLICES, file::Track};
use lakegate_core::Result;
use lakegate_state::{
    progress::SlicePlan,
    source::{Slice, SourceLayout, TransactionRange},
};

use crate::{SourceTable, quote_identifier, quote_string};

/// Splits a table by position, and a view by its first key column.
pub async fn plan_slices(source: &SourceTable<'_>, range: &TransactionRange, slice_bytes: u64) -> Result<SlicePlan> {
    let (session, table, rows) = (source.session, source.table(), source.render_range_condition(range)?);
    let (mut bytes, blocks, tuples): (u64, u64, u64) = session
            .query_value(&format!(
                "SELECT ARRAY[coalesce(sum(pg_table_size(oid)), 0), coalesce(max(pg_relation_size(oid)), 0) / current_setting('block_size')::int, \
                 coalesce(sum(greatest(reltuples, 0)), 0)]::bigint[] FROM pg_class WHERE oid = ANY ({})",
                source.format_heap_oids()
            ))
            .await?;
    // With an index, a small window of a large table is a small job.
    if bytes > slice_bytes && range.from.as_ref().is_some_and(|from| from.track != Track::Xmin) {
        let matching = slice_bytes / (bytes / tuples.max(blocks).max(1)).max(1) + 1;
        let found: u64 = session
            .query_value(&format!("SELECT count(*) FROM (SELECT FROM {table} WHERE {rows} LIMIT {matching}) inside"))
            .await?;
        bytes = if found < matching { 0 } else { bytes };
    }
    let count = bytes.div_ceil(slice_bytes).clamp(1, MAX_SLICES).min(blocks.max(1));
    if count == 1 {
        return Ok(build_plan("", &[]));
    }
    if !source.catalog.is_view() {
        let boundaries: Vec<String> = (1..count).map(|slice| format!("({},0)", blocks * slice / count)).collect();
        return Ok(SlicePlan {
            layout: SourceLayout::FileNodes(list_file_nodes(source)),
            ..build_plan("ctid", &boundaries)
        });
    }
    let Some(name) = source.resolve_key()?.into_iter().next() else {
        return Ok(build_plan("", &[]));
    };
    let key = quote_identifier(&name);
    // Boundaries are stored with the run, so they must not be values of a private column.
    if source.find_mask(&name).is_some() || !source.config.selects_column(&name) {
        let format_condition = |index| format!("abs(hashtext(concat({key}))::bigint) % {count} = {index}");
        return Ok(SlicePlan {
            slices: (0..count).map(format_condition).map(|condition| Slice { condition }).collect(),
            ..SlicePlan::default()
        });
    }
    let fractions: Vec<String> = (1..count).map(|slice| (slice as f64 / count as f64).to_string()).collect();
    let boundaries = format!(
        "SELECT (percentile_disc('{{{}}}'::float8[]) WITHIN GROUP (ORDER BY {key}))::text[] FROM {table} WHERE {rows}",
        fractions.join(",")
    );
    let mut boundaries: Vec<String> = session.query_value::<Option<_>>(&boundaries).await?.unwrap_or_default();
    boundaries.dedup();
    let mut slice_plan = build_plan(&key, &boundaries);
    if !boundaries.is_empty() {
        slice_plan.slices.push(Slice { condition: format!("{key} IS NULL") });
    }
    Ok(slice_plan)
}

/// The first and last slices are open-ended, so none depends on the table's size.
fn build_plan(column: &str, boundaries: &[String]) -> SlicePlan {
    let side = |operator: &str, boundary: Option<&String>| {
        boundary.map_or("true".into(), |boundary| format!("{column} {operator} {}", quote_string(boundary)))
    };
    let slice = |index: usize| {
        format!(
            "{} AND {}",
            side(">=", index.checked_sub(1).map(|before| &boundaries[before])),
            side("<", boundaries.get(index))
        )
    };
    SlicePlan {
        slices: (0..=boundaries.len()).map(slice).map(|condition| Slice { condition }).collect(),
        ..SlicePlan::default()
    }
}

/// False once `VACUUM FULL` or another rewrite has moved rows between slices.
pub fn has_same_files(plan: &SlicePlan, current: &[(u32, u32)]) -> bool {
    let SourceLayout::FileNodes(planned) = &plan.layout;
    planned.iter().all(|(oid, node)| current.iter().all(|(other, other_node)| other != oid || other_node == node))
}

/// The OID and the file node of each table of `source`.
pub fn list_file_nodes(source: &SourceTable<'_>) -> Vec<(u32, u32)> {
    source.catalog.heaps.iter().map(|heap| (heap.storage.oid, heap.storage.file_node)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_are_adjacent_and_open_at_both_ends() {
        let plan = build_plan("k", &["a".into(), "m".into()]);
        assert_eq!(
            plan.slices,
            ["true AND k < 'a'", "k >= 'a' AND k < 'm'", "k >= 'm' AND true"]
                .map(|condition| Slice { condition: condition.into() })
        );
    }

    #[test]
    fn a_rewrite_invalidates_a_plan_and_a_new_partition_does_not() {
        let plan = SlicePlan { layout: SourceLayout::FileNodes(vec![(1, 10)]), ..SlicePlan::default() };
        assert!(has_same_files(&plan, &[(1, 10), (2, 20)]));
        assert!(!has_same_files(&plan, &[(1, 11)]));
    }
}
