//! Turns measured candidates into rules, each with its evidence. Evidence is counts, never a value.

use lakegate_config::{file::ColumnType, rules_text::RuleLine};
use lakegate_core::{format_row_count, format_variant};
use lakegate_quality::Column;
use serde_json::{Map, Value};

use crate::{
    ColumnSample, MAX_PROFILED_COLUMNS, Profile, ProfilePlan, ValueCounts, categories,
    names::Words,
    output::Suggestions,
    plan::{Candidate, MAX_CATEGORY_COLUMNS, Origin},
};

/// Fewer rows are no evidence that a column has no NULLs or no negative values.
const MIN_ROWS: u64 = 20;
/// A higher bound would pass almost any data.
const MAX_NULL_PERCENTAGE: u64 = 90;
/// A higher bound means that the column is signed.
const MAX_NEGATIVE_PERCENTAGE: u64 = 20;

impl ProfilePlan<'_> {
    /// The text of a rules file that the profiled rows pass.
    pub fn render_rules(&self, profile: &Profile) -> String {
        let mut suggestions = Suggestions::default();
        let column_count = self.subject.columns.len();
        suggestions.heading =
            format!("Suggested from {}. Review each rule before use.", format_row_count(profile.row_count));
        if profile.row_count == 0 {
            suggestions.add_note("There are no rows, so `check` passes only with --allow-empty.".into());
        } else if profile.row_count < MIN_ROWS {
            suggestions.add_note(format!(
                "Rules on NULLs and negative values need at least {MIN_ROWS} rows, and `allowed` needs more."
            ));
        }
        if column_count > MAX_PROFILED_COLUMNS {
            suggestions
                .add_note(format!("Only the first {MAX_PROFILED_COLUMNS} of {column_count} columns were profiled."));
        }
        self.omissions.iter().for_each(|omission| suggestions.add_note(omission.clone()));
        self.suggest_schema(&mut suggestions);
        let mut empty_columns = Vec::new();
        for (candidate, count) in self.candidates.iter().zip(&profile.violation_counts) {
            match candidate.origin {
                Origin::Nulls if *count == profile.row_count => {
                    empty_columns.push(&candidate.columns);
                    if profile.row_count >= MIN_ROWS {
                        suggestions.skip_column("nulls", &candidate.columns[0], "every value is NULL");
                    }
                }
                Origin::Negatives if empty_columns.contains(&&candidate.columns) => {}
                _ => decide_candidate(&mut suggestions, candidate, *count, profile.row_count),
            }
        }
        for ((column, sample), counts) in self.categories.iter().zip(&profile.value_counts) {
            decide_categories(&mut suggestions, column, sample, counts, profile.row_count);
        }
        self.report_unmeasured_columns(&mut suggestions, profile.row_count);
        suggestions.render_text()
    }

    /// Names the columns that were no candidate for a rule that their type admits.
    fn report_unmeasured_columns(&self, suggestions: &mut Suggestions, row_count: u64) {
        let subject = self.subject;
        for column in subject.list_profiled_columns() {
            let (name, words) = (&column.name, Words::new(&column.name));
            if subject.opaque_columns.contains(name) {
                suggestions.skip_column(
                    "schema",
                    name,
                    "the type is ambiguous or unsupported, so only `nulls` applies",
                );
                continue;
            }
            if row_count < MIN_ROWS {
                continue;
            }
            let is_number = matches!(column.kind, ColumnType::Integer | ColumnType::Decimal | ColumnType::Float);
            if is_number && (words.is_identifier() || words.is_signed()) {
                suggestions.skip_column("range", name, "the name suggests an id or a signed quantity");
            }
            let is_decided = self.categories.iter().any(|(candidate, _)| candidate.name == *name)
                || subject.constraints.iter().any(|constraint| constraint.lists_values_of(column));
            if !is_decided
                && (column.kind == ColumnType::Text || column.kind == ColumnType::Integer && words.is_category())
            {
                let reason = if words.is_private_or_open() {
                    "the name suggests private data or an open set of values"
                } else if self.categories.len() == MAX_CATEGORY_COLUMNS {
                    "the limit on candidate columns is reached, or the values are no small set of short labels"
                } else {
                    "the values are no small set of short labels"
                };
                suggestions.skip_column("allowed", name, reason);
            }
        }
    }

    fn suggest_schema(&self, suggestions: &mut Suggestions) {
        let subject = self.subject;
        let describe = |column: &Column| {
            // One more row can turn integers into floats, or digits into text.
            let is_stable = matches!(column.kind, ColumnType::Boolean | ColumnType::Date | ColumnType::Timestamp);
            let kind = if is_stable || !subject.has_inferred_types { column.kind } else { ColumnType::Any };
            (column.name.clone(), Value::from(format_variant(&kind)))
        };
        let columns = subject.columns.iter().filter(|column| !subject.opaque_columns.contains(&column.name));
        let columns: Map<String, Value> = columns.map(describe).collect();
        if columns.is_empty() {
            return suggestions.add_rule(
                "No column has a type to check. This records the row count.".into(),
                RuleLine::new("row_count"),
            );
        }
        let evidence = if subject.has_inferred_types {
            "The current columns. Text and numbers are `any`, because a text file declares no types."
        } else {
            "The current columns and their types."
        };
        suggestions.add_rule(evidence.into(), RuleLine::new("schema").with_setting("columns", columns));
    }
}

fn decide_candidate(suggestions: &mut Suggestions, candidate: &Candidate, count: u64, row_count: u64) {
    let (rule, rows) = (candidate.rule.clone(), format_row_count(row_count));
    let columns = format!("`{}`", candidate.columns.join("`, `"));
    let (violation, max_percentage, excess_reason) = match &candidate.origin {
        Origin::Declared(label) if count == 0 => {
            return suggestions.add_rule(format!("Declared: {label}. No violation in {rows}."), rule);
        }
        Origin::Declared(label) => {
            return suggestions
                .add_note(format!("The declared {label} on {columns} is violated by {count} of {rows}:\n{rule}"));
        }
        Origin::Key(reason) if count == 0 => {
            return suggestions.add_rule(format!("No duplicate in {rows}, and {reason}."), rule);
        }
        Origin::Key(_) => {
            return suggestions
                .add_note(format!("{columns} looks like a key, but {count} of {rows} repeat one:\n{rule}"));
        }
        Origin::Nulls => ("NULL", MAX_NULL_PERCENTAGE, "too many values are NULL for a useful bound"),
        Origin::Negatives => ("Negative or NaN", MAX_NEGATIVE_PERCENTAGE, "negative values are common"),
    };
    if row_count < MIN_ROWS {
        return;
    }
    let (evidence, percentage) = (format!("{violation} in {count} of {rows}."), compute_tolerance(count, row_count));
    if count == 0 {
        suggestions.add_rule(evidence, rule);
    } else if percentage <= max_percentage {
        let rule = rule.with_setting("max", format!("{percentage}%"));
        suggestions.add_rule(format!("{evidence} The bound is twice that rate, plus a margin."), rule);
    } else {
        suggestions.skip_column(rule.measure, &candidate.columns[0], excess_reason);
    }
}

/// The percentage to allow: twice the rate, five points for drift, and three standard errors.
fn compute_tolerance(count: u64, row_count: u64) -> u64 {
    let rate = count as f64 / row_count as f64;
    let standard_error = (rate * (1.0 - rate) / row_count as f64).sqrt();
    (100.0 * (2.0 * rate + 0.05 + 3.0 * standard_error)).ceil() as u64
}

fn decide_categories(
    suggestions: &mut Suggestions,
    column: &Column,
    sample: &ColumnSample,
    counts: &ValueCounts,
    row_count: u64,
) {
    match categories::find_objection(column, sample, counts, row_count) {
        Some(_) if row_count < MIN_ROWS => {}
        Some(objection) => suggestions.skip_column("allowed", &column.name, objection),
        None => {
            let mut values: Vec<&str> = counts.iter().map(|(value, _)| value.as_str()).collect();
            values.sort_by_key(|value| (value.parse::<i64>().ok(), *value));
            let rarest = format_row_count(counts.iter().map(|(_, count)| *count).min().unwrap_or_default());
            let evidence =
                format!("{} values in {}; the rarest is in {rarest}.", values.len(), format_row_count(row_count));
            let rule = RuleLine::new("allowed").with_setting("column", column.name.as_str());
            suggestions.add_rule(evidence, rule.with_setting("values", values));
        }
    }
}
