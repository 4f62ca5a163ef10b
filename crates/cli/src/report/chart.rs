//! A measure over time, against its bounds.

use std::cmp::Reverse;

use indexmap::IndexMap;
use lakegate_state::{
    report::Verdict,
    run::{MeasurePoint, RunSummary},
};
use serde::Serialize;

const WIDTH: f64 = 400.0;
const HEIGHT: f64 = 110.0;
const MARGIN: f64 = 8.0;
/// More runs than this are drawn as the extremes and the worst verdict of each stretch.
const STRETCHES: usize = 130;
/// A `for_each` can have thousands of rules.
const MAX_CHARTS: usize = 48;

/// One rule's values over time.
#[derive(Serialize)]
pub struct Chart {
    title: String,
    description: Option<String>,
    latest: String,
    line: String,
    bounds: Vec<String>,
    dots: Vec<Dot>,
    /// The axes' ends: top, bottom, left and right.
    ends: [String; 4],
}

#[derive(Serialize)]
struct Dot {
    x: f64,
    y: f64,
    verdict: Verdict,
    label: String,
}

/// The descriptions of rules, by step id and rule name.
pub type Descriptions = IndexMap<(String, String), String>;

type Sample<'a> = (&'a RunSummary, &'a MeasurePoint, f64);

impl Chart {
    /// A chart for each rule in `summaries`, worst latest verdict first, and the number of rules past [`MAX_CHARTS`].
    pub fn build_charts(summaries: &[RunSummary], descriptions: &Descriptions) -> (Vec<Self>, usize) {
        let mut series: IndexMap<(&str, &str), Vec<Sample>> = IndexMap::new();
        for summary in summaries {
            for point in &summary.measures {
                series
                    .entry((&point.step, &point.name))
                    .or_default()
                    .extend(point.value.map(|value| (summary, point, value)));
            }
        }
        series.retain(|_, samples| !samples.is_empty());
        series.sort_by_key(|_, samples| Reverse(samples.last().map(|sample| sample.1.verdict)));
        let omitted_count = series.len().saturating_sub(MAX_CHARTS);
        let charts = series
            .into_iter()
            .take(MAX_CHARTS)
            .filter_map(|((step, name), samples)| {
                let description = descriptions.get(&(step.to_owned(), name.to_owned())).cloned();
                Self::from_points(format!("{step}: {name}"), description, &downsample_points(&samples))
            })
            .collect();
        (charts, omitted_count)
    }

    fn from_points(title: String, description: Option<String>, samples: &[Sample]) -> Option<Self> {
        let (first, last) = (samples.first()?, samples.last()?);
        let levels = || samples.iter().flat_map(|(_, point, value)| [Some(*value), point.low, point.high]).flatten();
        let (bottom, top) = (levels().reduce(f64::min)?, levels().reduce(f64::max)?);
        let (bottom, top) = if top > bottom { (bottom, top) } else { (bottom, bottom + 1.0) };
        let seconds = |sample: &Sample| sample.0.get_sort_time().duration_since(first.0.get_sort_time()).as_secs_f64();
        let x = |sample: &Sample| {
            if seconds(last) > 0.0 { round_to_tenths(seconds(sample) / seconds(last) * WIDTH) } else { WIDTH / 2.0 }
        };
        let y = |level: f64| round_to_tenths((top - level) / (top - bottom) * (HEIGHT - 2.0 * MARGIN) + MARGIN);
        let path = |level: &dyn Fn(&Sample) -> Option<f64>| {
            let points = samples.iter().filter_map(|sample| Some(format!("{},{}", x(sample), y(level(sample)?))));
            points.collect::<Vec<_>>().join(" ")
        };
        // One run gives a bound no length, so it is drawn across.
        let bound = |level: fn(&MeasurePoint) -> Option<f64>| match samples {
            [only] => level(only.1).map(|level| format!("0,{0} {WIDTH},{0}", y(level))).unwrap_or_default(),
            _ => path(&|sample| level(sample.1)),
        };
        let dot = |sample: &Sample| Dot {
            x: x(sample),
            y: y(sample.2),
            verdict: sample.1.verdict,
            label: format!(
                "{}: {} ({}{})",
                sample.0.period.format_label(),
                format_number(sample.2),
                sample.1.verdict,
                format_not_judged(sample.1)
            ),
        };
        let limits = [("must be at least", last.1.low), ("must be at most", last.1.high)]
            .into_iter()
            .filter_map(|(name, level)| Some(format!(", {name} {}", format_number(level?))));
        Some(Self {
            title,
            description,
            latest: format!(
                "latest {}{}{}",
                format_number(last.2),
                limits.collect::<String>(),
                format_not_judged(last.1)
            ),
            line: path(&|sample| Some(sample.2)),
            bounds: vec![bound(|point| point.low), bound(|point| point.high)],
            dots: samples
                .iter()
                .filter(|sample| samples.len() <= 60 || sample.1.verdict != Verdict::Pass)
                .map(dot)
                .collect(),
            ends: [
                format_number(top),
                format_number(bottom),
                first.0.period.date.to_string(),
                last.0.period.date.to_string(),
            ],
        })
    }
}

fn format_not_judged(point: &MeasurePoint) -> String {
    point.not_judged.as_ref().map(|reason| format!("; not judged: {reason}")).unwrap_or_default()
}

fn downsample_points<'a>(samples: &[Sample<'a>]) -> Vec<Sample<'a>> {
    let mut kept = Vec::new();
    for stretch in samples.chunks(samples.len().div_ceil(STRETCHES).max(1)) {
        let indices = || 0..stretch.len();
        let by_value = |a: &usize, b: &usize| stretch[*a].2.total_cmp(&stretch[*b].2);
        let telling = [
            indices().min_by(by_value),
            indices().max_by(by_value),
            indices().max_by_key(|index| stretch[*index].1.verdict),
            indices().last(),
        ];
        kept.extend(indices().filter(|index| telling.contains(&Some(*index))).map(|index| stretch[index]));
    }
    kept
}

fn round_to_tenths(number: f64) -> f64 {
    (number * 10.0).round() / 10.0
}

fn format_number(number: f64) -> String {
    match number.abs() {
        size if size >= 1e9 || (size > 0.0 && size < 0.001) => format!("{number:.3e}"),
        size if size >= 1000.0 => format!("{number:.0}"),
        _ => ((number * 1000.0).round() / 1000.0).to_string(),
    }
}
