//! A square a day, coloured by its worst run.

use jiff::ToSpan;
use lakegate_core::format_variant;
use lakegate_state::run::RunSummary;
use serde::Serialize;

use super::Mark;

const PITCH: usize = 17;
/// The minimum size of a calendar, for pipelines with little history.
const FEWEST_WEEKS: i64 = 12;

/// The report's grid of days.
#[derive(Serialize)]
pub struct Calendar {
    width: usize,
    days: Vec<Day>,
    months: Vec<(usize, String)>,
}

#[derive(Serialize)]
struct Day {
    x: usize,
    y: usize,
    mark: Option<Mark>,
    label: String,
}

impl Calendar {
    /// `summaries` are in order of time.
    pub fn from_summaries(summaries: &[RunSummary]) -> Option<Self> {
        let last = summaries.last()?.period.date;
        let first = summaries.first()?.period.date.min(last - FEWEST_WEEKS.weeks());
        let monday = first - i64::from(first.weekday().to_monday_zero_offset()).days();
        let mut calendar = Self { width: 0, days: Vec::new(), months: Vec::new() };
        for (index, date) in monday.series(1.day()).take_while(|date| *date <= last).enumerate() {
            let runs = &summaries[summaries.partition_point(|run| run.period.date < date)
                ..summaries.partition_point(|run| run.period.date <= date)];
            let count = |mark: Mark| {
                let count = runs.iter().filter(|run| Mark::from_summary(run) == mark).count();
                (count > 0).then(|| format!("{count} {}", format_variant(&mark)))
            };
            let counts: Vec<String> =
                [Mark::Failed, Mark::Skipped, Mark::Warned, Mark::Passed].into_iter().filter_map(count).collect();
            let label = format!("{date}: {}", if counts.is_empty() { "no run".into() } else { counts.join(", ") });
            let x = index / 7 * PITCH;
            if date.day() == 1 {
                calendar.months.push((x, date.strftime(if date.month() == 1 { "%b %Y" } else { "%b" }).to_string()));
            }
            calendar.days.push(Day { x, y: index % 7 * PITCH, mark: runs.iter().map(Mark::from_summary).max(), label });
            calendar.width = x + PITCH;
        }
        Some(calendar)
    }
}
