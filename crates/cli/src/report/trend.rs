//! Row counts and lag over time, as bars whose number does not depend on the number of runs.

use jiff::{Timestamp, tz::TimeZone};
use lakegate_core::duration::DurationSeconds;
use lakegate_state::run::{Outcome, RunSummary};
use serde::Serialize;

use super::{format_count, format_time};
use crate::output::format_duration;

/// Half a year has a bar for each day.
const MAX_BARS: i64 = 190;
/// Keeps the bars of a short history narrow.
const MIN_BARS: i64 = 24;
const DAY: i64 = 86_400;
/// The seconds that one bar can stand for. The last suffices for any `--days`.
const INTERVALS: [(i64, &str); 8] = [
    (60, "minute"),
    (600, "10 minutes"),
    (3600, "hour"),
    (6 * 3600, "6 hours"),
    (DAY, "day"),
    (7 * DAY, "week"),
    (28 * DAY, "4 weeks"),
    (364 * DAY, "52 weeks"),
];

/// One bar chart.
#[derive(Serialize)]
pub struct Trend {
    title: String,
    note: String,
    width: i64,
    bars: Vec<Bar>,
    top: String,
    start: String,
    end: String,
}

#[derive(Serialize)]
struct Bar {
    x: i64,
    /// From 2, which keeps a zero visible, to 100.
    height: u64,
    is_failed: bool,
    label: String,
}

/// Runs grouped by interval, of which the first has the number `first` since 1970.
struct Buckets<'a> {
    seconds: i64,
    first: i64,
    runs: Vec<Vec<&'a RunSummary>>,
}

/// A day is the pipeline's own, whatever its time zone.
fn compute_bucket_number(summary: &RunSummary, seconds: i64) -> i64 {
    let midnight = TimeZone::UTC.to_timestamp(summary.period.date.into()).ok().filter(|_| seconds >= DAY);
    midnight.unwrap_or(summary.get_sort_time()).as_second().div_euclid(seconds)
}

impl<'a> Buckets<'a> {
    /// `None` if there is no run, or if an interval of `seconds` is too short for `summaries`.
    fn from_summaries(summaries: &'a [RunSummary], seconds: i64) -> Option<Self> {
        let latest = summaries.last()?;
        let period_seconds = latest.period.end.as_second() - latest.period.start.as_second();
        let numbers = || summaries.iter().map(|summary| compute_bucket_number(summary, seconds));
        let last = numbers().max()?;
        let first = numbers().min()?.min(last + 1 - MIN_BARS);
        // A day can have 25 hours.
        if last - first >= MAX_BARS || (!latest.is_batch && seconds < period_seconds.min(DAY)) {
            return None;
        }
        let mut runs = vec![Vec::new(); (last - first + 1) as usize];
        numbers().zip(summaries).for_each(|(number, summary)| runs[(number - first) as usize].push(summary));
        Some(Self { seconds, first, runs })
    }

    fn format_start(&self, index: usize) -> String {
        let time = Timestamp::from_second((self.first + index as i64) * self.seconds).unwrap_or_default();
        if self.seconds >= DAY { time.strftime("%F").to_string() } else { format_time(time) }
    }

    /// `measure` gives a bucket's value, and whether it is that of failed runs.
    fn build_trend(
        &self,
        [title, note]: [String; 2],
        measure: impl Fn(&[&RunSummary]) -> Option<(u64, bool)>,
        format_value: impl Fn(u64) -> String,
    ) -> Option<Trend> {
        let values: Vec<_> = (0..).zip(&self.runs).filter_map(|(index, runs)| Some((index, measure(runs)?))).collect();
        let top = values.iter().map(|(_, (value, _))| *value).max()?;
        let build_bar = |(index, (value, is_failed)): (usize, (u64, bool))| Bar {
            x: index as i64,
            height: (value.saturating_mul(100) / top.max(1)).max(2),
            is_failed,
            label: format!(
                "{}: {}{}",
                self.format_start(index),
                format_value(value),
                if is_failed { " (failed)" } else { "" }
            ),
        };
        Some(Trend {
            title,
            note,
            width: self.runs.len() as i64,
            bars: values.into_iter().map(build_bar).collect(),
            top: format_value(top),
            start: self.format_start(0),
            end: self.format_start(self.runs.len() - 1),
        })
    }
}

/// The rows of the runs that did not fail, or else those of the failed ones.
fn sum_rows(runs: &[&RunSummary]) -> Option<(u64, bool)> {
    [false, true].into_iter().find_map(|is_failed| {
        let matching = runs.iter().filter(|run| (run.completion.outcome == Outcome::Failed) == is_failed);
        Some((matching.filter_map(|run| run.rows).reduce(u64::saturating_add)?, is_failed))
    })
}

/// The lag that `status` showed just before a delivery, which includes retries and holds.
fn find_max_lag(runs: &[&RunSummary]) -> Option<(u64, bool)> {
    let delivered = runs.iter().filter(|run| run.completion.outcome == Outcome::Succeeded);
    let lags = delivered.map(|run| DurationSeconds::between(run.created, run.completion.at).0.max(0).cast_unsigned());
    Some((lags.max()?, false))
}

impl Trend {
    /// The charts of row counts and of lag. `summaries` are in order of time.
    pub fn build_trends(summaries: &[RunSummary]) -> Vec<Self> {
        let find_buckets = |(seconds, name)| Some((Buckets::from_summaries(summaries, seconds)?, name));
        let Some((buckets, name)) = INTERVALS.into_iter().find_map(find_buckets) else { return Vec::new() };
        let rows = buckets.build_trend(["Rows".into(), format!("per {name}")], sum_rows, format_count);
        let lag = buckets.build_trend(
            ["Lag".into(), format!("from start to delivery, longest per {name}")],
            find_max_lag,
            |seconds| format_duration(DurationSeconds(seconds.cast_signed())),
        );
        rows.into_iter().chain(lag).collect()
    }
}
