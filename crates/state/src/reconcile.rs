//! What `reconcile` found, and what a pipeline remembers of it.

use std::{collections::BTreeSet, fmt};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    is_default,
    run::{Run, RunId},
};

/// The rows of a source table and its target, by the result of their comparison.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RowCounts {
    pub matching: u64,
    /// Only in the source.
    pub missing: u64,
    /// Only in the target, or there more than once.
    pub extra: u64,
    /// In both, with other values.
    pub different: u64,
    /// The target lacks the source's version because a check quarantined it.
    pub quarantined: u64,
    /// Changed since the target's snapshot, and so not compared.
    pub set_aside: u64,
}

impl RowCounts {
    /// The missing, extra and different rows.
    pub fn count_differences(&self) -> u64 {
        self.missing + self.extra + self.different
    }

    /// The rows that were not set aside.
    pub fn count_compared_rows(&self) -> u64 {
        self.matching + self.quarantined + self.count_differences()
    }

    /// Such as `1 missing and 2 different rows`.
    pub fn describe_differences(&self) -> String {
        let kinds = [(self.missing, "missing"), (self.extra, "extra"), (self.different, "different")];
        let parts = kinds.iter().filter(|(count, _)| *count > 0).map(|(count, kind)| format!("{count} {kind}"));
        let noun = if self.count_differences() == 1 { "row" } else { "rows" };
        format!("{} {noun}", parts.collect::<Vec<_>>().join(", "))
    }
}

impl std::ops::AddAssign for RowCounts {
    fn add_assign(&mut self, other: Self) {
        self.matching += other.matching;
        self.missing += other.missing;
        self.extra += other.extra;
        self.different += other.different;
        self.quarantined += other.quarantined;
        self.set_aside += other.set_aside;
    }
}

/// The verdict on one target table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "verdict", content = "reason", rename_all = "snake_case")]
pub enum Equality {
    /// Every row that is neither quarantined nor set aside matches.
    Equal,
    Different(String),
    NotProven(String),
}

impl Equality {
    /// Its word in tables.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Equal => "equal",
            Self::Different(_) => "differs",
            Self::NotProven(_) => "not proven",
        }
    }

    /// Why the table is not equal.
    pub fn get_reason(&self) -> Option<&str> {
        match self {
            Self::Equal => None,
            Self::Different(reason) | Self::NotProven(reason) => Some(reason),
        }
    }
}

/// A source table and one of its targets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TablePair {
    /// Of the source table, or [`crate::stream::SINGLE_TABLE_OID`].
    pub oid: u32,
    /// Of the `load` step.
    pub target_id: String,
    pub source: String,
    pub target: String,
}

impl fmt::Display for TablePair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.target)
    }
}

/// What one run of `reconcile` found for a pair of tables.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TableComparison {
    #[serde(flatten)]
    pub tables: TablePair,
    pub equality: Equality,
    pub rows: RowCounts,
    /// The extra rows that `repair` deleted.
    #[serde(default, skip_serializing_if = "is_default")]
    pub deleted_rows: u64,
    /// Whether `repair` requested a snapshot.
    #[serde(default, skip_serializing_if = "is_default")]
    pub requests_snapshot: bool,
    /// Where some of the keys that differ are kept.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sample: Option<String>,
}

impl TableComparison {
    /// A verdict for which no row was counted.
    pub fn new(tables: TablePair, equality: Equality) -> Self {
        Self { tables, equality, rows: RowCounts::default(), deleted_rows: 0, requests_snapshot: false, sample: None }
    }

    /// Whether the target differs from the source.
    pub fn is_different(&self) -> bool {
        matches!(self.equality, Equality::Different(_))
    }
}

impl Run {
    /// Whether one of its `reconcile` steps could not compare a table.
    pub fn has_unproven_table(&self) -> bool {
        let mut comparisons = self.steps.iter().flat_map(|record| &record.comparisons);
        comparisons.any(|comparison| matches!(comparison.equality, Equality::NotProven(_)))
    }
}

/// What all runs of `reconcile` have shown of a pair of tables.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TableProof {
    #[serde(flatten)]
    pub tables: TablePair,
    /// When the last run that found them equal began.
    pub proven: Option<Timestamp>,
    /// The rows as that run counted them.
    pub rows: RowCounts,
    /// A difference that no snapshot has repaired and no later run has disproven.
    #[serde(default, skip_serializing_if = "is_default")]
    pub difference: Option<String>,
    /// Why the last run could not compare them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub obstacle: Option<String>,
}

/// A `reconcile` step in progress.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReconcileLease {
    /// Names the run and the step.
    pub owner: String,
    pub attempt: u32,
    /// The end of the step's timeout.
    pub expires: Timestamp,
    /// Segments from this number on are not deleted.
    pub first_segment_number: u64,
    /// The tables of which a snapshot has been delivered since, in place of changes that no segment has.
    pub snapshot_oids: BTreeSet<u32>,
}

/// The part of a pipeline's state that `reconcile` owns.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ReconcileState {
    pub leases: Vec<ReconcileLease>,
    /// The run that `proofs` last came from, and when its comparison began.
    pub last_run: Option<(RunId, Timestamp)>,
    pub proofs: Vec<TableProof>,
}

impl ReconcileState {
    /// Adds `lease` unless its attempt has one, and drops the expired ones and those of earlier attempts.
    pub fn acquire_lease(&mut self, lease: ReconcileLease, now: Timestamp) {
        self.leases
            .retain(|other| other.expires > now && (other.owner != lease.owner || other.attempt >= lease.attempt));
        if self.find_lease(&lease.owner, lease.attempt).is_none() {
            self.leases.push(lease);
        }
    }

    /// The lease of this attempt of `owner`.
    pub fn find_lease(&self, owner: &str, attempt: u32) -> Option<&ReconcileLease> {
        self.leases.iter().find(|lease| lease.owner == owner && lease.attempt == attempt)
    }

    /// Removes and returns the lease of this attempt of `owner`.
    pub fn release_lease(&mut self, owner: &str, attempt: u32) -> Option<ReconcileLease> {
        self.leases.extract_if(.., |lease| lease.owner == owner && lease.attempt == attempt).next()
    }

    /// Whether a running step may still read the segment `number`.
    pub fn needs_segment(&self, number: u64, now: Timestamp) -> bool {
        self.leases.iter().any(|lease| lease.expires > now && number >= lease.first_segment_number)
    }

    /// Notes that a snapshot of the table `oid` was delivered. Only one of the whole table repairs it.
    pub fn record_snapshot(&mut self, oid: u32, is_whole: bool) {
        self.leases.iter_mut().for_each(|lease| lease.snapshot_oids.extend([oid]));
        for proof in self.proofs.iter_mut().filter(|proof| is_whole && proof.tables.oid == oid) {
            proof.difference = None;
        }
    }

    /// Notes that `load` found a reason why `tables` differ.
    pub fn record_difference(&mut self, tables: &TablePair, reason: &str) {
        let is_same =
            |proof: &mut TableProof| (proof.tables.oid, &proof.tables.target_id) == (tables.oid, &tables.target_id);
        let (proven, rows) =
            self.proofs.extract_if(.., is_same).last().map(|proof| (proof.proven, proof.rows)).unwrap_or_default();
        self.proofs.push(TableProof {
            tables: tables.clone(),
            proven,
            rows,
            difference: Some(reason.into()),
            obstacle: None,
        });
    }

    /// Adopts `comparisons`, which `run` began at `time`, unless a later run has finished first.
    pub fn record_comparisons(&mut self, run: &RunId, time: Timestamp, comparisons: &[TableComparison]) {
        if self.last_run.as_ref().is_some_and(|(_, last)| *last > time) {
            return;
        }
        let update_proof = |comparison: &TableComparison| {
            let tables = comparison.tables.clone();
            let is_same =
                |proof: &&TableProof| (proof.tables.oid, &proof.tables.target_id) == (tables.oid, &tables.target_id);
            let (proven, rows, difference) = match self.proofs.iter().find(is_same) {
                Some(proof) => (proof.proven, proof.rows, proof.difference.clone()),
                None => Default::default(),
            };
            let proof = TableProof { tables, proven, rows, difference: None, obstacle: None };
            match &comparison.equality {
                Equality::Equal => TableProof { proven: Some(time), rows: comparison.rows, ..proof },
                Equality::Different(reason) => TableProof { difference: Some(reason.clone()), ..proof },
                Equality::NotProven(reason) => TableProof { difference, obstacle: Some(reason.clone()), ..proof },
            }
        };
        self.proofs = comparisons.iter().map(update_proof).collect();
        self.last_run = Some((run.clone(), time));
    }
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;

    use super::*;
    use crate::testing::NOW;

    fn record_verdict(state: &mut ReconcileState, hours: i64, equality: Equality) -> TableProof {
        let tables = TablePair { oid: 7, target_id: "id".into(), source: "s.t".into(), target: "lake.t".into() };
        let comparison = TableComparison::new(tables, equality);
        state.record_comparisons(&RunId::parse("p/1").unwrap(), NOW + SignedDuration::from_hours(hours), &[comparison]);
        state.proofs[0].clone()
    }

    #[test]
    fn only_a_later_proof_or_a_whole_snapshot_clears_a_difference() {
        let (mut state, different) = (ReconcileState::default(), Equality::Different("1 extra row".into()));
        record_verdict(&mut state, 0, Equality::Equal);
        record_verdict(&mut state, 2, different.clone());
        assert!(record_verdict(&mut state, 1, Equality::Equal).difference.is_some());
        let proof = record_verdict(&mut state, 3, Equality::NotProven("it was truncated".into()));
        assert_eq!((proof.proven, proof.difference.as_deref()), (Some(NOW), Some("1 extra row")));
        assert_eq!(record_verdict(&mut state, 4, Equality::Equal).difference, None);

        record_verdict(&mut state, 5, different);
        for (oid, is_whole, has_difference) in [(8, true, true), (7, false, true), (7, true, false)] {
            state.record_snapshot(oid, is_whole);
            assert_eq!(state.proofs[0].difference.is_some(), has_difference);
        }
    }

    #[test]
    fn a_lease_keeps_segments_until_it_expires_or_a_later_attempt_replaces_it() {
        let (mut state, expires) = (ReconcileState::default(), NOW + SignedDuration::from_hours(1));
        for (attempt, first_segment_number, expected) in [(1, 5, 5), (1, 7, 5), (2, 8, 8)] {
            let snapshot_oids = BTreeSet::new();
            state.acquire_lease(
                ReconcileLease { owner: "a".into(), attempt, expires, first_segment_number, snapshot_oids },
                NOW,
            );
            assert_eq!((0..10).find(|number| state.needs_segment(*number, NOW)), Some(expected));
        }
        assert!(!state.needs_segment(9, expires));
    }
}
