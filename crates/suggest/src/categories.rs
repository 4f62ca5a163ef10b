//! Decides whether a column is a small, closed set of categories. Only such a column's values are printed.

use std::collections::HashSet;

use lakegate_config::file::ColumnType;
use lakegate_quality::{Column, TextType};

use crate::{ColumnSample, ValueCounts, names::Words};

/// The maximum number of values in an `allowed` rule.
pub const MAX_CATEGORIES: usize = 30;
const MIN_VALUE_COUNT: u64 = 50;
const MIN_MEAN_ROWS_PER_CATEGORY: u64 = 10;
/// Values that occur once or twice predict values that have not occurred yet (Good-Turing).
const MIN_ROWS_PER_CATEGORY: u64 = 3;
/// A value is late if the rows before its first occurrence would have held this many of it, in a random order.
const LATE_EXPECTED_COUNT: f64 = 10.0;
const MAX_LABEL_CHARS: usize = 40;
const MAX_LABEL_WORDS: usize = 5;
const MAX_WORD_CHARS: usize = 20;
const MAX_LABEL_DIGITS: usize = 3;
const CALENDAR_WORDS: &str = "january february march april may june july august september october november december \
    monday tuesday wednesday thursday friday saturday sunday";

/// Whether the values of `column` are worth counting, given those in `sample`.
pub fn is_candidate(column: &Column, sample: &ColumnSample) -> bool {
    let words = Words::new(&column.name);
    let has_category_type = match column.kind {
        ColumnType::Text => column.text_type != TextType::Uuid,
        // Other integers with few values are counts, ids or periods.
        ColumnType::Integer => words.is_category(),
        _ => false,
    };
    let values: HashSet<&String> = sample.iter().flatten().collect();
    has_category_type
        && !words.is_private_or_open()
        && values.len() <= MAX_CATEGORIES
        && values.iter().all(|value| is_label(value))
}

/// Why `counts`, the values of `column` in all `row_count` rows, is no closed set of categories. It has no value.
pub fn find_objection(
    column: &Column,
    sample: &ColumnSample,
    counts: &ValueCounts,
    row_count: u64,
) -> Option<&'static str> {
    let value_count: u64 = counts.iter().map(|(_, count)| count).sum();
    let values: Vec<&str> = counts.iter().map(|(value, _)| value.as_str()).collect();
    let is_named_category = Words::new(&column.name).is_category();
    let is_late = |(value, count): &&(String, u64)| {
        let index = sample.iter().position(|cell| cell.as_ref() == Some(value)).unwrap_or(sample.len());
        index as f64 * *count as f64 / row_count as f64 > LATE_EXPECTED_COUNT
    };
    Some(if counts.is_empty() || counts.len() > MAX_CATEGORIES {
        "there is no small set of values"
    } else if counts.len() == 1 {
        "there is only one value"
    } else if !values.iter().all(|value| is_label(value)) || (!is_named_category && is_open_series(&values)) {
        "the values look like ids, periods or names"
    } else if value_count < MIN_VALUE_COUNT.max(MIN_MEAN_ROWS_PER_CATEGORY * counts.len() as u64) {
        "there are too few rows for the number of values"
    } else if counts.iter().any(|(_, count)| *count < MIN_ROWS_PER_CATEGORY) {
        "some values are so rare that others are likely to appear"
    } else if !is_named_category && counts.iter().filter(is_late).count() * 2 >= counts.len() {
        "new values keep appearing in later rows"
    } else {
        return None;
    })
}

/// Whether `value` is a few short words, and so no address, date, number, path or random token.
fn is_label(value: &str) -> bool {
    let words: Vec<&str> = value.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let is_word = |word: &&str| {
        let pairs = || word.chars().zip(word.chars().skip(1));
        word.chars().count() <= MAX_WORD_CHARS
            && pairs().filter(|(left, right)| left.is_lowercase() && right.is_uppercase()).count() <= 2
            && pairs().filter(|(left, right)| left.is_numeric() != right.is_numeric()).count() <= 2
    };
    value.chars().count() <= MAX_LABEL_CHARS
        && !value.contains(['@', '=', '\\'])
        && !value.contains("//")
        && value.chars().filter(|character| character.is_numeric()).count() <= MAX_LABEL_DIGITS
        && words.len() <= MAX_LABEL_WORDS
        && words.iter().all(is_word)
}

/// Whether `values` are members of a larger set: numbered items, months, weekdays, host names or full names.
fn is_open_series(values: &[&str]) -> bool {
    let are_most = |test: fn(&str) -> bool| values.iter().filter(|value| test(value)).count() * 3 > values.len() * 2;
    let stems: HashSet<String> = values.iter().map(|value| value.replace(char::is_numeric, "")).collect();
    stems.len() * 2 <= values.len()
        || are_most(|value| value.contains(char::is_numeric) && value.contains(char::is_lowercase))
        || are_most(|value| value.contains('.'))
        || are_most(is_calendar_word)
        || are_most(is_full_name)
}

fn is_calendar_word(value: &str) -> bool {
    let word = value.split(|c: char| !c.is_alphabetic()).find(|word| !word.is_empty()).unwrap_or_default();
    word.len() >= 3 && CALENDAR_WORDS.split(' ').any(|name| name.starts_with(&word.to_lowercase()))
}

fn is_full_name(value: &str) -> bool {
    let is_capitalized = |word: &&str| word.starts_with(char::is_uppercase) && word.contains(char::is_lowercase);
    value.split(' ').filter(is_capitalized).count() >= 2
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn label_is_a_few_short_words() {
        for value in ["paid", "Very Good", "VVS2", "IN_PROGRESS", "creditCard", "it's {{ x }}", "", "東京"] {
            assert!(is_label(value), "{value}");
        }
        for value in ["a@b.io", "2027-01", "10.0.0.1", "a3f9c", "sk_live_aBcDeFgH", "https://a", "c2VjcmV0==", "4111"] {
            assert!(!is_label(value), "{value}");
        }
    }

    #[test]
    fn numbered_items_periods_and_names_are_open_series() {
        for values in [["Q1", "Q2"], ["1", "2"], ["Jan", "Feb"], ["Ada King", "Al Turing"], ["hunter2", "letmein1"]] {
            assert!(is_open_series(&values), "{values:?}");
        }
        assert!(!is_open_series(&["I1", "IF", "SI1", "SI2", "VS1", "VS2", "VVS1", "VVS2"]));
        assert!(!is_open_series(&["Good", "Very Good", "Ideal"]));
    }
}
