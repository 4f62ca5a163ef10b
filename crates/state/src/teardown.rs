//! What `lakegate destroy` leaves in a pipeline's state, and how a later deployment removes it.

use jiff::Timestamp;
use lakegate_config::file::PostgresConnection;
use lakegate_core::ErrorKind;
use serde::{Deserialize, Serialize};

use crate::{capture::CaptureState, pipeline::PipelineState};

/// Marks a pause that `destroy` set.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Teardown {
    /// The creation time of the pipeline's state machine. One with another time belongs to a later deployment.
    pub machine_created: Option<Timestamp>,
}

impl PipelineState {
    /// Pauses the pipeline. `changes_connection` is that of its `changes` trigger, which must not create a first slot.
    pub fn begin_teardown(
        &mut self,
        teardown: Teardown,
        changes_connection: Option<&PostgresConnection>,
        now: Timestamp,
    ) {
        self.paused_at.get_or_insert(now);
        self.teardown = Some(teardown);
        if let (None, Some(connection)) = (&self.capture, changes_connection) {
            self.capture.insert(CaptureState::new(connection.clone())).record_dropped_slot();
        }
    }

    /// Ends the pause of `destroy`. A pipeline that captured from a slot that is now gone still needs `resync`.
    pub fn end_teardown(&mut self) {
        if self.teardown.take().is_some() {
            self.paused_at = None;
            self.capture.take_if(|capture| capture.origin.is_none() && !capture.may_have_slot());
        }
    }
}

impl CaptureState {
    /// Makes every capture fail, also one that has read the state already, so that none creates a slot after the drop.
    pub fn stop_for_teardown(&mut self) {
        self.slot = None;
        self.stop =
            Some(ErrorKind::SourceChanged.with_message("`lakegate destroy` began to drop the replication slot"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::NOW;

    #[test]
    fn a_pipeline_that_never_captured_cannot_during_a_teardown_and_starts_normally_after_it() {
        let mut state = PipelineState::default();
        state.begin_teardown(Teardown { machine_created: None }, Some(&Default::default()), NOW);
        assert!(state.paused_at.is_some() && state.capture.as_ref().unwrap().stop.is_some());
        state.end_teardown();
        assert_eq!(state, PipelineState::default());
    }

    #[test]
    fn a_dropped_slot_holds_the_next_deployment_and_an_ordinary_pause_stays() {
        let mut capture = CaptureState { origin: Some("db".into()), ..CaptureState::new(Default::default()) };
        capture.record_dropped_slot();
        let mut state = PipelineState { capture: Some(capture), paused_at: Some(NOW), ..Default::default() };
        state.end_teardown();
        assert_eq!(state.paused_at, Some(NOW));
        state.begin_teardown(Teardown { machine_created: None }, None, NOW);
        state.end_teardown();
        assert_eq!((state.paused_at, state.capture.unwrap().find_hold().is_some()), (None, true));
    }
}
