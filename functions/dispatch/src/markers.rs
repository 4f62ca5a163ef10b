//! Polls a `new_object` trigger. It lists directories of dates, never their files, and skips those already seen.

use jiff::{SignedDuration, civil::DateTime};
use lakegate_config::{
    deployment::{Deployment, Pipeline},
    file::NewObject,
};
use lakegate_core::Result;
use lakegate_runtime::{Invocation, queue, records};
use lakegate_state::{
    pipeline::PipelineState,
    run::RunId,
    triggers::{MarkerState, RunRequest},
};

use crate::MarkerStore;

/// Every poll examines the periods that ended within this time.
const RECENT_DURATION: SignedDuration = SignedDuration::from_hours(7 * 24);
/// The listings and missing markers of older periods in one poll. The next poll continues at `scan_cursor`.
const MAX_OLD_REQUESTS: usize = 100;
/// Leaves time to queue them.
const MAX_NEW_MARKERS: usize = 1000;

#[derive(Default)]
struct Scan {
    /// The periods whose marker was found.
    ranges: Vec<(DateTime, DateTime)>,
    /// Oldest first.
    requests: Vec<RunRequest>,
    /// `None` if the scan reached the oldest period.
    cursor: Option<DateTime>,
}

/// Requests a run for each new marker, and returns the runs that have started.
pub async fn poll_markers(
    invocation: &Invocation<'_>,
    deployment: &Deployment,
    pipeline: &Pipeline,
    trigger: &NewObject,
) -> Result<Vec<RunId>> {
    let (aws, name) = (invocation.aws, pipeline.name());
    // The baseline is stored before the first listing, so markers that appear while listings fail are not lost.
    let load_markers = |state: &mut PipelineState| {
        state.markers.take_if(|markers| markers.pattern != trigger.pattern.0);
        let markers = state.markers.get_or_insert_with(|| MarkerState {
            pattern: trigger.pattern.0.clone(),
            baseline: Some(invocation.now()),
            seen: Vec::new(),
            scan_cursor: None,
        });
        Ok(markers.clone())
    };
    let known = records::update_state(aws, name, load_markers).await?;
    let store = MarkerStore::open(aws, deployment, trigger).await?;
    let scan = scan_markers(invocation, pipeline, &store, &known).await?;
    let started = queue::enqueue_runs(invocation, pipeline, scan.requests).await?;
    if scan.ranges.is_empty() && scan.cursor == known.scan_cursor && known.baseline.is_none() {
        return Ok(started);
    }
    records::update_state(aws, name, |state| {
        if let Some(markers) = state.markers.as_mut().filter(|markers| markers.pattern == known.pattern) {
            markers.mark_seen(scan.ranges.iter().copied());
            markers.scan_cursor = scan.cursor;
            markers.baseline.take_if(|_| scan.cursor.is_none());
        }
        Ok(())
    })
    .await?;
    Ok(started)
}

/// Traverses the pattern's directories depth first, from the newest period to the oldest.
async fn scan_markers(
    invocation: &Invocation<'_>,
    pipeline: &Pipeline,
    store: &MarkerStore<'_>,
    known: &MarkerState,
) -> Result<Scan> {
    let calendar = &pipeline.metadata.calendar;
    let recent_start = (invocation.now() - RECENT_DURATION).to_zoned_datetime(calendar.get_zone()?).datetime();
    let (mut scan, mut old_request_count) = (Scan::default(), 0);
    let mut pending = store.list_matches(&store.pattern.match_root()).await?;
    while let Some(matched) = pending.pop() {
        let Some((start, end)) = matched.compute_range().filter(|range| !known.has_seen(*range)) else { continue };
        let is_old = end <= recent_start;
        if is_old && known.scan_cursor.is_some_and(|cursor| cursor <= start) {
            continue;
        }
        if old_request_count == MAX_OLD_REQUESTS || scan.requests.len() == MAX_NEW_MARKERS || invocation.is_half_spent()
        {
            scan.cursor = Some(end);
            break;
        }
        if !store.pattern.is_marker(&matched) {
            pending.extend(store.list_matches(&matched).await?);
            old_request_count += usize::from(is_old);
            continue;
        }
        let Some(written) = store.get_write_time(&matched).await? else {
            old_request_count += usize::from(is_old);
            continue;
        };
        scan.ranges.push((start, end));
        if known.baseline.is_none_or(|baseline| written > baseline) {
            let label = if store.pattern.is_hourly() { start.to_string() } else { start.date().to_string() };
            let (period, url) = (calendar.parse_period(&label, invocation.now())?, store.format_url(&matched));
            // The id does not depend on `written`, which changes when the marker is rewritten.
            let id = invocation.aws.generate_run_id(pipeline.name(), period.start, &url.to_string());
            let cause = format!("marker {url}");
            scan.requests.push(RunRequest { id, time: period.start, cause, period, params: Default::default() });
        }
    }
    scan.requests.reverse();
    Ok(scan)
}
