//! What a pipeline has left undone, however its latest run went.

use std::collections::HashSet;

use jiff::Timestamp;
use lakegate_config::{deployment::Pipeline, file::Trigger};
use lakegate_state::{
    pipeline::PipelineState,
    run::{NextAction, Outcome, RunSummary},
};
use serde::Serialize;

/// A period without a successful run, or a batch that was given up.
#[derive(Debug, PartialEq, Serialize)]
pub struct Gap {
    pub run: String,
    /// `None` for a batch.
    pub date: Option<String>,
    /// failed or skipped.
    pub outcome: &'static str,
}

/// The gaps that `accept --gaps` has not accepted, oldest first. `summaries` are the most recently ended first.
pub fn list_gaps(pipeline: &Pipeline, state: &PipelineState, summaries: &[RunSummary]) -> Vec<Gap> {
    if pipeline.metadata.has_batches {
        return state
            .skipped_batches
            .iter()
            .map(|id| Gap { run: format!("{}/{}", pipeline.name(), id.id), date: None, outcome: "skipped" })
            .collect();
    }
    // Each event is work of its own, which the success of another does not replace.
    let is_by_run = matches!(pipeline.trigger, Some(Trigger::Event(_)));
    find_unresolved(summaries, is_by_run, state.gaps_accepted_at)
}

fn find_unresolved(summaries: &[RunSummary], is_by_run: bool, accepted_at: Option<Timestamp>) -> Vec<Gap> {
    let mut periods = HashSet::new();
    let latest = summaries.iter().filter(|summary| is_by_run || periods.insert(summary.period.start));
    let mut unresolved: Vec<&RunSummary> = latest
        .filter(|summary| summary.completion.outcome != Outcome::Succeeded && Some(summary.completion.at) > accepted_at)
        .collect();
    unresolved.sort_by_key(|summary| summary.period.start);
    let build_gap = |summary: &RunSummary| {
        let is_skipped =
            summary.completion.outcome == Outcome::Skipped || summary.completion.next_action == NextAction::Abandoned;
        let outcome = if is_skipped { "skipped" } else { "failed" };
        Gap { run: summary.id.to_string(), date: Some(summary.period.format_label()), outcome }
    };
    unresolved.into_iter().map(build_gap).collect()
}

/// Whether the run delivered its batch, or else succeeded.
pub fn is_delivery(summary: &RunSummary) -> bool {
    let completion = &summary.completion;
    completion.outcome == Outcome::Succeeded
        || (summary.is_batch && completion.outcome == Outcome::Failed && completion.next_action == NextAction::Finished)
}

#[cfg(test)]
mod tests {
    use lakegate_config::{file::Covers, period::Calendar};
    use lakegate_core::Error;
    use lakegate_state::run::{Run, RunCompletion, RunId};

    use super::*;

    /// Runs for these days of January, which ended at the seconds 1, 2, ….
    fn build_summaries(runs: &[(u8, bool)]) -> Vec<RunSummary> {
        let calendar = Calendar { timezone: "UTC".into(), covers: Covers::CurrentDay, cron: None };
        let build_summary = |(index, (day, has_succeeded)): (usize, &(u8, bool))| {
            let time = Timestamp::from_second(index as i64 + 1).unwrap();
            let period = calendar.parse_period(&format!("2027-01-{day:02}"), time).unwrap();
            let run = Run::new(RunId::new("", "p", time, ""), String::new(), period, Default::default(), time);
            let error = (!has_succeeded).then(|| Error::invalid("cause"));
            RunSummary::from_run(&run, &RunCompletion::new(error, NextAction::Finished, time))
        };
        runs.iter().enumerate().map(build_summary).rev().collect()
    }

    #[test]
    fn only_the_latest_run_of_a_period_counts() {
        let summaries = build_summaries(&[(2, false), (1, false), (3, true), (3, false), (1, true), (4, true)]);
        let list_days = |is_by_run, accepted_at: Option<i64>| {
            let gaps = find_unresolved(
                &summaries,
                is_by_run,
                accepted_at.map(|second| Timestamp::from_second(second).unwrap()),
            );
            gaps.into_iter().map(|gap| gap.date.unwrap().split_off(8)).collect::<Vec<_>>()
        };
        assert_eq!(list_days(false, None), ["02", "03"]);
        assert_eq!(list_days(true, None), ["01", "02", "03"]);
        assert_eq!(list_days(false, Some(1)), ["03"]);
    }
}
