//! The rows of a table that are in quarantine: their last version was set aside, and so was not delivered.

use serde::{Deserialize, Serialize};

use super::{CaptureState, CapturedTable, ChangeRange};
use crate::run::Run;

/// A set of key hashes of one table. Without a key, it is a multiset of the hashes of whole rows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct QuarantinedKeys {
    pub table_oid: u32,
    pub count: u64,
    /// The object with the sorted hashes, among the files of the run that wrote it. `None` if there are none.
    pub object_key: Option<String>,
}

impl Run {
    /// The sets that its finished quarantines left, in the order of their steps.
    pub fn list_quarantined_keys(&self) -> impl Iterator<Item = &QuarantinedKeys> {
        let records = self.outline.iter().filter_map(|step| self.find_step_by_id(&step.id));
        records.filter(|record| record.has_succeeded()).filter_map(|record| record.quarantined_keys.as_ref())
    }
}

impl CaptureState {
    /// Each published table that has rows in quarantine, with their number.
    pub fn count_quarantined_keys(&self) -> impl Iterator<Item = (&CapturedTable, u64)> {
        self.list_published_tables().filter_map(|table| {
            Some((table, self.quarantined_keys.iter().find(|keys| keys.table_oid == table.definition.oid)?.count))
        })
    }

    /// Adopts the sets of `run`, which delivered `range`. A truncate also clears a table that no check names any more.
    pub(crate) fn commit_quarantined_keys(&mut self, run: &Run, range: &ChangeRange) {
        let is_truncated = |oid| range.tables.iter().any(|table| table.oid == oid && table.counts.truncates > 0);
        // A table that joins the publication again gets a new snapshot.
        let is_published = |oid| self.tables.iter().any(|table| table.definition.oid == oid && !table.is_detached);
        self.quarantined_keys.retain(|keys| is_published(keys.table_oid) && !is_truncated(keys.table_oid));
        for keys in run.list_quarantined_keys() {
            self.quarantined_keys.retain(|old| old.table_oid != keys.table_oid);
            self.quarantined_keys.extend((keys.count > 0).then(|| keys.clone()));
        }
    }
}
