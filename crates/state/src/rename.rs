//! The state of a pipeline that takes over the state of its former name.

use jiff::Timestamp;
use lakegate_config::deployment::Pipeline;
use lakegate_core::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::{pipeline::PipelineState, run::Run};

/// A rename that `settle` has begun. It is stored, so that it completes even if `renamed_from` is removed meanwhile.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PendingRename {
    pub from: String,
    pub since: Timestamp,
}

/// The error for a rename of `from` to `to` when each has a checkpoint.
pub fn build_conflict_error(from: &str, to: &str) -> Error {
    Error::invalid(format!("`{to}` has its own checkpoint, so it cannot take over that of `{from}`")).with_fix(format!(
        "remove `renamed_from` to keep the checkpoint of `{to}`, or choose a new name to keep that of `{from}`"
    ))
}

impl PipelineState {
    /// Whether the pipeline has read from a source.
    pub fn has_source_position(&self) -> bool {
        self.claims > 0 || self.checkpoint.is_some() || self.capture.is_some()
    }

    /// The name whose state `pipeline` has yet to take over. Until then its trigger must start nothing.
    pub fn find_rename_source<'a>(&'a self, pipeline: &'a Pipeline) -> Option<&'a str> {
        let declared = pipeline.renamed_from.as_ref().filter(|name| !self.former_names.contains(name));
        self.pending_rename.as_ref().map(|pending| &pending.from).or(declared).map(String::as_str)
    }

    /// The name from which the names of the slots of the pipeline `name` are derived.
    pub fn get_slot_owner<'a>(&'a self, name: &'a str) -> &'a str {
        self.slot_owner.as_deref().unwrap_or(name)
    }

    /// Takes over `previous`, the final state of `from`, for the pipeline `to`. A second call changes nothing.
    pub fn adopt_state(&mut self, previous: &Self, from: &str, to: &str) -> Result<()> {
        if self.former_names.iter().any(|name| name == from) {
            return Ok(());
        }
        let own_names = std::mem::take(&mut self.former_names);
        if !self.has_source_position() {
            let own = std::mem::replace(self, previous.clone());
            self.slot_owner = previous.capture.as_ref().map(|_| previous.get_slot_owner(from).into());
            self.claim.iter_mut().for_each(|claim| claim.id.pipeline = to.into());
            self.outbox.extend(own.outbox);
            self.announced.extend(own.announced);
            self.paused_at = self.paused_at.or(own.paused_at);
            self.usual_from = self.usual_from.max(own.usual_from);
            self.cursor = self.cursor.take().or(own.cursor);
            self.markers = self.markers.take().or(own.markers);
            self.queue = own.queue.or(self.queue);
            self.teardown = own.teardown.or(self.teardown.take());
            (self.removed_at, self.abandoned_capture) = (None, None);
        } else if previous.has_source_position() {
            return Err(build_conflict_error(from, to));
        }
        self.former_names = [vec![from.into()], previous.former_names.clone(), own_names].concat();
        self.pending_rename = None;
        Ok(())
    }
}

impl Run {
    /// Begins a new attempt if one is running, so that every task of the former name's execution is superseded.
    pub fn supersede_execution(&mut self) {
        if self.completion.is_none() {
            self.assign_new_execution();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{capture::CaptureState, testing::*};

    const STEPS: &str = "steps: [notify: { to: chat, text: hi }]";

    #[test]
    fn two_renames_keep_the_position_the_pause_and_the_first_slot_owner() {
        let capture = Some(CaptureState::new(Default::default()));
        let claim = Some(build_run(&compile_pipeline(STEPS)));
        let first = PipelineState { claims: 7, claim, capture, paused_at: Some(NOW), ..Default::default() };
        let [mut second, mut third] = <[PipelineState; 2]>::default();
        second.adopt_state(&first, "a", "b").unwrap();
        third.adopt_state(&second, "b", "c").unwrap();
        assert_eq!((third.claims, third.paused_at, third.get_slot_owner("c")), (7, Some(NOW), "a"));
        assert_eq!(third.former_names, ["b", "a"]);
        assert_eq!(third.claim.as_ref().unwrap().id.pipeline, "c");

        third.claims = 8;
        third.adopt_state(&second, "b", "c").unwrap();
        assert_eq!(third.claims, 8);
    }

    #[test]
    fn an_own_position_is_never_replaced() {
        let build_state = |claims| PipelineState { claims, ..Default::default() };
        assert!(build_state(1).adopt_state(&build_state(2), "a", "b").is_err());
        let mut state = build_state(1);
        state.adopt_state(&build_state(0), "a", "b").unwrap();
        assert_eq!((state.claims, state.get_slot_owner("b")), (1, "b"));
    }

    #[test]
    fn a_rename_is_pending_from_the_key_or_from_the_state() {
        let (renamed, plain) = (compile_pipeline(&format!("renamed_from: a, {STEPS}")), compile_pipeline(STEPS));
        let mut state = PipelineState::default();
        assert_eq!([&renamed, &plain].map(|pipeline| state.find_rename_source(pipeline)), [Some("a"), None]);
        state.pending_rename = Some(PendingRename { from: "a".into(), since: NOW });
        assert_eq!(state.find_rename_source(&plain), Some("a"));
        state.adopt_state(&PipelineState::default(), "a", "p").unwrap();
        assert_eq!(state.find_rename_source(&renamed), None);
    }
}
