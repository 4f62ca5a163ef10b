//! The slot and the segments of a pipeline that was removed, or whose trigger is no longer `changes`.

use jiff::Timestamp;
use lakegate_core::{Error, ErrorKind};
use serde::{Deserialize, Serialize};

use crate::capture::CaptureState;

/// The type of the event with which `settle` asks `poll` to drop a slot.
pub const SLOT_ABANDONED_EVENT: &str = "Lakegate Slot Abandoned";
const SLOT_DROPPED: &str =
    "the replication slot was dropped when the pipeline's `changes` trigger or its deployment was removed";
const SEGMENTS_EXPIRED: &str = "undelivered changes passed `keep_files` while the pipeline had no `changes` trigger";

/// How far the removal of an abandoned capture has got.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AbandonedCapture {
    /// When `settle` first found no `changes` trigger for it.
    pub since: Timestamp,
    /// Why the last attempt to drop the slot failed.
    pub error: Option<Error>,
    /// The last alert that the slot remains.
    pub alerted: Option<Timestamp>,
}

impl CaptureState {
    /// Whether the server can have a slot of this pipeline. `slot` does not tell: after `resync` the old one remains.
    pub fn may_have_slot(&self) -> bool {
        self.stop.as_ref().is_none_or(|stop| stop.message != SLOT_DROPPED)
    }

    /// Records that the slot is gone, so that a pipeline that returns needs `resync`.
    pub fn record_dropped_slot(&mut self) {
        (self.slot, self.retained_wal_bytes) = (None, 0);
        self.stop = Some(ErrorKind::SourceChanged.with_message(SLOT_DROPPED));
    }

    /// Forgets the undelivered segments, so that they can be deleted and a pipeline that returns needs `resync`.
    /// The quarantined keys expire with the files of the runs.
    pub fn expire_segments(&mut self) {
        self.quarantined_keys.clear();
        if !std::mem::take(&mut self.segments).is_empty() {
            self.stop.get_or_insert_with(|| ErrorKind::SourceChanged.with_message(SEGMENTS_EXPIRED));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_recorded_drop_rules_out_a_slot_and_resync_undoes_it() {
        let mut capture = CaptureState::new(Default::default());
        capture.stop = Some(ErrorKind::SourceChanged.with_message("cause"));
        assert!(capture.may_have_slot());
        capture.record_dropped_slot();
        assert_eq!((capture.may_have_slot(), capture.find_hold().unwrap().kind), (false, ErrorKind::SourceChanged));
        capture.request_all_snapshots(true);
        assert!(capture.may_have_slot());
    }
}
