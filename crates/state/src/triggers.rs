//! What triggers store: the pause, the queue of runs, the markers seen, and the successes that `after` waits for.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use jiff::{Timestamp, civil::DateTime};
use lakegate_config::{deployment::PipelineMetadata, period::Period};
use lakegate_core::value::Scalar;
use serde::{Deserialize, Serialize};

use crate::{
    pipeline::PipelineState,
    run::{Run, RunId},
};

/// Bounds the size of the state, at about 50 bytes for each range.
const MAX_SEEN_RANGES: usize = 1000;

/// A run that a trigger has requested. In the queue, each is an object of its own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunRequest {
    pub id: RunId,
    /// The queue's sort key.
    pub time: Timestamp,
    pub cause: String,
    pub period: Period,
    /// Only those of the event, so that the defaults are the ones deployed when the run starts.
    pub params: IndexMap<String, Scalar>,
}

impl RunRequest {
    /// The run, as it starts at `now`.
    pub fn into_run(self, metadata: &PipelineMetadata, now: Timestamp) -> Run {
        let params = metadata.params.clone().into_iter().chain(self.params).collect();
        Run::new(self.id, self.cause, self.period, params, now)
    }
}

/// Present while the pipeline's queue may have entries, so that an empty queue is never listed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct QueueState {
    pub since: Timestamp,
    /// Changes after entries are added, which invalidates an earlier empty listing.
    pub nonce: u32,
}

/// The progress of a `new_object` trigger. Times of periods are local.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MarkerState {
    pub pattern: String,
    /// The time of the first poll, until one scan is complete. Markers written by then start no run.
    pub baseline: Option<Timestamp>,
    /// The periods whose marker was seen, as sorted and disjoint ranges with exclusive ends.
    pub seen: Vec<(DateTime, DateTime)>,
    /// The scan of old periods continues before this time.
    pub scan_cursor: Option<DateTime>,
}

impl MarkerState {
    /// Whether every period from `start` to `end` has had its marker.
    pub fn has_seen(&self, (start, end): (DateTime, DateTime)) -> bool {
        let index = self.seen.partition_point(|range| range.1 < end);
        self.seen.get(index).is_some_and(|range| range.0 <= start)
    }

    /// Adds `ranges`. Above `MAX_SEEN_RANGES`, the oldest gaps count as seen.
    pub fn mark_seen(&mut self, ranges: impl IntoIterator<Item = (DateTime, DateTime)>) {
        self.seen.extend(ranges);
        self.seen.sort_unstable();
        self.seen.dedup_by(|next, previous| {
            let is_adjacent = next.0 <= previous.1;
            if is_adjacent {
                previous.1 = previous.1.max(next.1);
            }
            is_adjacent
        });
        if let excess_count @ 1.. = self.seen.len().saturating_sub(MAX_SEEN_RANGES) {
            self.seen[excess_count].0 = self.seen[0].0;
            self.seen.drain(..excess_count);
        }
    }
}

/// For one period of a pipeline with `after: [a, b]`, the members that have succeeded.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JoinRecord {
    /// The period of each member's first success, by its name.
    pub successes: BTreeMap<String, Period>,
    /// The run and the attempt whose success completed the list. Only its settlement requests the run.
    pub completed_by: Option<(RunId, u32)>,
}

impl PipelineState {
    /// Sets the pause, and returns whether it is new.
    pub fn pause_trigger(&mut self, now: Timestamp) -> bool {
        let is_new = self.paused_at.is_none();
        self.paused_at.get_or_insert(now);
        is_new
    }

    /// Ends the pause, and returns whether there was one.
    pub fn resume_trigger(&mut self, now: Timestamp) -> bool {
        let Some(paused_at) = self.paused_at.take() else { return false };
        self.end_teardown();
        // The ticks of an earlier pause stay exempt from `catch_up` until the cursor has passed them.
        let pending = self.last_pause.filter(|(_, end)| self.cursor.as_ref().is_some_and(|cursor| cursor.time < *end));
        self.last_pause = Some((pending.map_or(paused_at, |(start, _)| start), now));
        if let Some(queue) = &mut self.queue {
            queue.nonce = queue.nonce.wrapping_add(1);
        }
        true
    }

    /// Whether `time` is within the current pause or the last one.
    pub fn was_paused_at(&self, time: Timestamp) -> bool {
        self.paused_at.is_some_and(|start| start <= time)
            || self.last_pause.is_some_and(|(start, end)| (start..=end).contains(&time))
    }

    /// Records that entries were added to the queue. During a pause only the first changes the state, as
    /// [`Self::resume_trigger`] changes the nonce.
    pub fn mark_queued(&mut self, nonce: u32, now: Timestamp) {
        if self.paused_at.is_none() || self.queue.is_none() {
            self.queue = Some(QueueState { since: self.queue.map_or(now, |queue| queue.since), nonce });
        }
    }

    /// Records that the queue was empty when its state was `listed`, unless entries may have been added since.
    pub fn mark_queue_empty(&mut self, listed: QueueState) {
        self.queue.take_if(|queue| *queue == listed && self.paused_at.is_none());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Timestamp = Timestamp::UNIX_EPOCH;

    fn build_range(first_day: i64, end_day: i64) -> (DateTime, DateTime) {
        let add_days = |count| jiff::civil::datetime(2020, 1, 1, 0, 0, 0, 0) + jiff::Span::new().days(count);
        (add_days(first_day), add_days(end_day))
    }

    fn build_markers(days: impl IntoIterator<Item = i64>) -> MarkerState {
        let mut markers = MarkerState { pattern: String::new(), baseline: None, seen: Vec::new(), scan_cursor: None };
        markers.mark_seen(days.into_iter().map(|day| build_range(day, day + 1)));
        markers
    }

    #[test]
    fn adjacent_periods_merge_and_gaps_stay_unseen() {
        let markers = build_markers([4, 1, 2, 2, 0]);
        assert_eq!(markers.seen, [build_range(0, 3), build_range(4, 5)]);
        let seen_days: Vec<_> = (-1..6).filter(|day| markers.has_seen(build_range(*day, day + 1))).collect();
        assert_eq!(seen_days, [0, 1, 2, 4]);
        assert!(markers.has_seen(build_range(0, 3)) && !markers.has_seen(build_range(0, 5)));
    }

    #[test]
    fn ranges_above_the_limit_close_the_oldest_gaps() {
        let markers = build_markers((0..1002).map(|index| index * 2));
        assert_eq!((markers.seen.len(), markers.seen[0]), (MAX_SEEN_RANGES, build_range(0, 5)));
    }

    #[test]
    fn stale_empty_listing_does_not_clear_the_queue() {
        let mut state = PipelineState::default();
        state.mark_queued(1, NOW);
        let listed = state.queue.unwrap();
        state.pause_trigger(NOW);
        state.mark_queued(7, NOW);
        state.mark_queue_empty(listed);
        assert_eq!(state.queue, Some(listed));
        state.resume_trigger(NOW);
        state.mark_queue_empty(listed);
        state.mark_queue_empty(state.queue.unwrap());
        assert_eq!(state.queue, None);
    }
}
