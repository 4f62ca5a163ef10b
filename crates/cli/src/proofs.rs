//! What `status`, `show` and the report say about the comparison of targets with their source.

use jiff::Timestamp;
use lakegate_config::{deployment::Pipeline, file::LoadMode};
use lakegate_state::{
    pipeline::PipelineState,
    reconcile::{TableComparison, TableProof},
    stream::SINGLE_TABLE_OID,
};

use crate::output::{format_age, format_optional, format_table};

const MAX_LISTED_TABLES: usize = 10;

/// The proofs of the tables that `pipeline` still loads.
pub fn list_current_proofs(pipeline: &Pipeline, state: &PipelineState) -> Vec<TableProof> {
    let loads = pipeline.list_loads();
    let is_current = |proof: &&TableProof| {
        let mut published = state.capture.iter().flat_map(|capture| capture.list_published_tables());
        let has_source = match pipeline.changes() {
            Some(_) => published.any(|table| table.definition.oid == proof.tables.oid),
            None => proof.tables.oid == SINGLE_TABLE_OID,
        };
        let mut merges = loads.iter().filter(|(_, load)| load.settings.mode == LoadMode::Merge);
        has_source && merges.any(|(_, load)| load.target_id == proof.tables.target_id)
    };
    state.reconcile.proofs.iter().filter(is_current).cloned().collect()
}

fn describe_proof(proof: &TableProof) -> String {
    let proven = proof.proven.map(|time| format!("last proven equal {}", format_age(time)));
    let (proven, rows) = (proven.unwrap_or("never proven equal".into()), &proof.rows);
    let text = match (&proof.difference, &proof.obstacle) {
        (Some(difference), _) => format!("differs ({difference}); {proven}"),
        (None, Some(obstacle)) => format!("not proven ({obstacle}); {proven}"),
        (None, None) if rows.quarantined > 0 => format!("{proven}, apart from {} quarantined rows", rows.quarantined),
        (None, None) => proven,
    };
    format!("  {}: {text}", proof.tables).replace(char::is_control, "\u{fffd}")
}

/// The lines of `status`. The tables that need attention come first, and then those proven longest ago.
pub fn format_proof_lines(proofs: &[TableProof]) -> Vec<String> {
    let mut sorted: Vec<&TableProof> = proofs.iter().collect();
    sorted.sort_by_key(|proof| {
        (proof.difference.is_none(), proof.obstacle.is_none(), proof.rows.quarantined == 0, proof.proven)
    });
    let mut lines = Vec::from_iter((!proofs.is_empty()).then(|| "Reconciled tables:".to_owned()));
    lines.extend(sorted.iter().take(MAX_LISTED_TABLES).map(|proof| describe_proof(proof)));
    if let Some(omitted @ [_, ..]) = sorted.get(MAX_LISTED_TABLES..) {
        let oldest: Option<Timestamp> = omitted.iter().map(|proof| proof.proven).min().flatten();
        let proven = oldest.map(|time| format!(", each proven equal {} or later", format_age(time)));
        lines.push(format!("  {} more{}; --json lists them", omitted.len(), proven.unwrap_or_default()));
    }
    lines
}

/// The result of a `reconcile` step: a row for each table, and then what the counts do not say.
pub fn format_comparisons(comparisons: &[TableComparison]) -> String {
    let format_cells = |TableComparison { tables, equality, rows, .. }: &TableComparison| {
        let counts = [rows.matching, rows.missing, rows.extra, rows.different, rows.quarantined, rows.set_aside];
        let is_counted = counts != [0; 6] || equality.get_reason().is_none();
        let cells = counts.map(|count| format_optional(is_counted.then_some(count)));
        [tables.to_string(), equality.name().into()].into_iter().chain(cells).collect::<Vec<_>>()
    };
    let header = ["TABLE", "VERDICT", "MATCHING", "MISSING", "EXTRA", "DIFFERENT", "QUARANTINED", "SET ASIDE"];
    let mut lines = vec![format_table(&header, &comparisons.iter().map(format_cells).collect::<Vec<_>>())];
    for table in comparisons {
        let notes = [
            table.equality.get_reason().map(String::from),
            (table.deleted_rows > 0).then(|| format!("extra rows deleted: {}", table.deleted_rows)),
            table.requests_snapshot.then(|| "a new snapshot is requested".into()),
            table.sample.as_ref().map(|url| format!("keys: {url}")),
        ];
        let notes: Vec<String> = notes.into_iter().flatten().collect();
        let line = format!("{}: {}", table.tables, notes.join("; ")).replace(char::is_control, "\u{fffd}");
        lines.extend((!notes.is_empty()).then_some(line));
    }
    lines.join("\n")
}

#[cfg(test)]
mod tests {
    use lakegate_state::reconcile::{Equality, RowCounts, TablePair};

    use super::*;

    fn build_pair(name: &str) -> TablePair {
        TablePair { oid: 1, target_id: String::new(), source: String::new(), target: format!("lake.{name}") }
    }

    #[test]
    fn status_lists_a_difference_before_any_number_of_equal_tables() {
        let build_proof = |index: usize| TableProof {
            tables: build_pair(&format!("t{index}")),
            proven: (index < 29).then(Timestamp::now),
            rows: RowCounts { quarantined: if index == 20 { 3 } else { 0 }, ..RowCounts::default() },
            difference: (index == 29).then(|| "1 missing row".into()),
            obstacle: (index == 25).then(|| "it was truncated".into()),
        };
        let lines = format_proof_lines(&(0..30).map(build_proof).collect::<Vec<_>>());
        assert_eq!(lines[1], "  lake.t29: differs (1 missing row); never proven equal");
        assert!(lines[2].starts_with("  lake.t25: not proven (it was truncated); last proven equal"), "{lines:?}");
        assert!(lines[3].ends_with("apart from 3 quarantined rows"), "{lines:?}");
        assert!(lines[11].starts_with("  20 more, each proven equal"), "{lines:?}");
    }

    #[test]
    fn a_table_that_was_not_compared_shows_no_counts() {
        let text = format_comparisons(&[TableComparison::new(build_pair("t"), Equality::NotProven("why".into()))]);
        assert!(!text.contains(" 0") && text.ends_with("\nlake.t: why"), "{text}");
    }
}
