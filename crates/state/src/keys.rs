//! The layout of the work bucket.

use lakegate_config::period::Period;

use crate::{run::RunId, triggers::RunRequest};

/// The prefix of open markers.
pub const OPEN: &str = "open/";
/// The prefix of run records.
pub const RUNS: &str = "runs/";
/// The prefix of pipeline states.
pub const PIPELINES: &str = "pipelines/";
/// The prefix of row data.
pub const FILES: &str = "files/";
/// The prefix of captured segments.
pub const CHANGES: &str = "changes/";

/// The prefix of a pipeline's segments.
pub fn format_segment_prefix(pipeline: &str) -> String {
    format!("{CHANGES}{pipeline}/")
}

/// `nonce` tells apart the uploads of polls that compete for `number`.
pub fn format_segment_key(pipeline: &str, number: u64, nonce: u64) -> String {
    format!("{}{number:012}-{nonce:016x}", format_segment_prefix(pipeline))
}

/// The number in a key of [`format_segment_key`].
pub fn parse_segment_number(key: &str) -> Option<u64> {
    key.rsplit_once('/')?.1.split_once('-')?.0.parse().ok()
}

/// The key of a pipeline's state.
pub fn format_state_key(pipeline: &str) -> String {
    format!("{PIPELINES}{pipeline}/state.json")
}

/// The prefix of a pipeline's queued runs.
pub fn format_queue_prefix(pipeline: &str) -> String {
    format!("{PIPELINES}{pipeline}/queue/")
}

/// Keys sort by the time of `request`.
pub fn format_queue_key(request: &RunRequest) -> String {
    let (id, time) = (&request.id, request.time);
    let (prefix, nanoseconds) = (format_queue_prefix(&id.pipeline), time.subsec_nanosecond());
    format!("{prefix}{}.{nanoseconds:09}-{}.json", time.strftime("%Y%m%dT%H%M%S"), id.id)
}

/// The key of the successes for `period` that a pipeline with `after: [a, b]` has recorded.
pub fn format_join_key(pipeline: &str, period: &Period) -> String {
    format!("{PIPELINES}{pipeline}/after/{}-{}.json", period.start.as_second(), period.end.as_second())
}

/// The key of a run's record.
pub fn format_run_key(run: &RunId) -> String {
    format!("{RUNS}{run}.json")
}

/// Exists while an attempt is unsettled, so that the timer need not read every run.
pub fn format_open_key(run: &RunId, attempt: u32) -> String {
    format!("{OPEN}{run}/{attempt}")
}

/// The inverse of [`format_open_key`].
pub fn parse_open_key(key: &str) -> Option<(RunId, u32)> {
    let (run, attempt) = key.strip_prefix(OPEN)?.rsplit_once('/')?;
    Some((RunId::parse(run)?, attempt.parse().ok()?))
}

/// The prefix of a pipeline's journal pages.
pub fn format_journal_prefix(pipeline: &str) -> String {
    format!("journal/{pipeline}/")
}

/// Pages count down, since S3 lists in ascending order and readers need the newest first.
pub fn format_journal_key(pipeline: &str, countdown: u32) -> String {
    format!("{}{countdown:07}.json", format_journal_prefix(pipeline))
}

/// Everything that holds row values: batches, results and samples.
pub fn format_files_prefix(run: &RunId) -> String {
    format!("{FILES}{run}/")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_open_key_parses_to_its_run_and_attempt() {
        let id = RunId::parse("orders/20270115T080000Z-0a").unwrap();
        assert_eq!(format_open_key(&id, 3), "open/orders/20270115T080000Z-0a/3");
        assert_eq!(parse_open_key(&format_open_key(&id, 3)), Some((id, 3)));
    }

    #[test]
    fn other_keys_are_not_open_keys() {
        for key in ["runs/p/1/1", "open/p/1/x", "open/p/1", "open/p/../1"] {
            assert_eq!(parse_open_key(key), None, "{key}");
        }
    }
}
