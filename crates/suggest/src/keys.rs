//! Finds undeclared keys in a sample. Distinct values alone are no evidence: most wide columns have them in few rows.

use std::collections::{HashMap, HashSet};

use jiff::civil::Date;
use lakegate_config::file::ColumnType;
use lakegate_quality::{Column, TextType};

use crate::{ColumnSample, Subject, names::Words};

/// Each key takes a distinct count, whose memory grows with the rows.
const MAX_KEYS: usize = 3;
const MAX_KEY_COLUMNS: usize = 4;
/// The rows needed if the position or the density of a column supports its name.
const MIN_ROWS: usize = 100;
/// The rows needed otherwise.
const MIN_ROWS_WITHOUT_SUPPORT: usize = 1000;
/// With this many expected collisions, the probability of none is e^-10.
const MIN_EXPECTED_COLLISIONS: f64 = 10.0;

/// Columns that are unique in the sample, and why that is no coincidence.
pub struct Key {
    pub columns: Vec<String>,
    pub reason: &'static str,
}

/// The likely keys among the `sampled` columns of `subject`, other than those that its constraints name.
pub fn find_keys(subject: &Subject, sampled: &[(&Column, ColumnSample)]) -> Vec<Key> {
    let is_constrained = |column: &Column| subject.constraints.iter().any(|constraint| constraint.is_key_of(column));
    let first_name = subject.columns.first().map(|column| &column.name);
    let find_key = |(column, sample): &(&Column, ColumnSample)| {
        let (words, is_first) = (Words::new(&column.name), first_name == Some(&column.name));
        let is_identifier = words.is_identifier() || column.text_type == TextType::Uuid;
        let is_text = column.kind == ColumnType::Text;
        let reason = if is_constrained(column) || column.kind == ColumnType::Timestamp || !is_unique(&[sample]) {
            return None;
        } else if words.is_identifier_of(&subject.name) {
            "it is named as the id of a row"
        } else if sample.len() < MIN_ROWS {
            return None;
        } else if is_identifier && is_first {
            "it is an identifier, and the first column"
        } else if (is_identifier || is_first) && !is_text && is_dense(sample) {
            "random values as dense as these would repeat"
        } else if (is_identifier || is_first) && is_text && sample.len() >= MIN_ROWS_WITHOUT_SUPPORT {
            "it is an identifier or the first column"
        } else {
            return None;
        };
        Some(Key { columns: vec![column.name.clone()], reason })
    };
    let keys: Vec<Key> = sampled.iter().filter_map(find_key).take(MAX_KEYS).collect();
    if !keys.is_empty() || subject.constraints.iter().any(|constraint| constraint.is_unique()) {
        return keys;
    }
    find_composite_key(subject, sampled).into_iter().collect()
}

/// The shortest unique prefix of the columns, if independent columns with the same frequencies would collide.
fn find_composite_key(subject: &Subject, sampled: &[(&Column, ColumnSample)]) -> Option<Key> {
    let leading = sampled.iter().zip(&subject.columns).take(MAX_KEY_COLUMNS);
    let (names, samples): (Vec<String>, Vec<&ColumnSample>) = leading
        .take_while(|((column, _), expected)| column.name == expected.name && column.kind != ColumnType::Decimal)
        .map(|((column, sample), _)| (column.name.clone(), sample))
        .unzip();
    let length = (1..=samples.len()).find(|length| is_unique(&samples[..*length]))?;
    let pair_count = count_pairs(samples[0].len());
    let probability: f64 = samples[..length].iter().map(|sample| count_equal_pairs(sample) / pair_count).product();
    (samples[0].len() >= MIN_ROWS && pair_count * probability >= MIN_EXPECTED_COLLISIONS).then(|| Key {
        columns: names[..length].to_vec(),
        reason: "independent columns with these values would repeat",
    })
}

/// Whether there are rows, and each has a distinct key without NULL.
fn is_unique(samples: &[&ColumnSample]) -> bool {
    let (row_count, mut keys) = (samples[0].len(), HashSet::new());
    let get_key = |row: usize| samples.iter().map(|sample| sample[row].as_ref()).collect::<Option<Vec<_>>>();
    row_count > 0 && (0..row_count).all(|row| get_key(row).is_some_and(|key| keys.insert(key)))
}

/// Whether as many random integers or dates, from the range of `sample`, would collide.
fn is_dense(sample: &ColumnSample) -> bool {
    let parse_days = |text: &str| Some(text.parse::<Date>().ok()?.duration_since(Date::MIN).as_hours() as f64 / 24.0);
    let parse = |text: &String| text.parse::<i128>().ok().map(|number| number as f64).or_else(|| parse_days(text));
    let Some(numbers) = sample.iter().flatten().map(parse).collect::<Option<Vec<f64>>>() else { return false };
    let span = numbers.iter().copied().fold(f64::MIN, f64::max) - numbers.iter().copied().fold(f64::MAX, f64::min);
    count_pairs(numbers.len()) / (span + 1.0) >= MIN_EXPECTED_COLLISIONS
}

fn count_pairs(count: usize) -> f64 {
    (count * count.saturating_sub(1) / 2) as f64
}

fn count_equal_pairs(sample: &ColumnSample) -> f64 {
    let mut counts = HashMap::new();
    sample.iter().for_each(|value| *counts.entry(value).or_default() += 1);
    counts.into_values().map(count_pairs).sum()
}
