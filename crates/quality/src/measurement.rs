//! What an engine measured, before it is compared with any bound.

use jiff::Timestamp;
use lakegate_config::file::{ColumnType, Rule, Schema};
use lakegate_core::{Error, Result, format_variant};
use serde::{Deserialize, Serialize};

use crate::{Column, find_column};

/// The measurements of a check, one per rule.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Measurements {
    /// Rows in the check's scope.
    pub row_count: u64,
    pub rules: Vec<Measurement>,
}

/// The measurement of one rule.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Measurement {
    pub value: Measured,
    /// The rows that the rule examined: those that also meet its own `where`.
    pub row_count: u64,
}

/// The value of a measure.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Measured {
    Count(u64),
    /// The text of a `metric`, unless it is NULL.
    Number(Option<String>),
    /// The newest value that does not lie in the future, and the number of those that do.
    Newest {
        time: Option<Timestamp>,
        future_count: u64,
    },
    /// One description per missing or mistyped column.
    Schema(Vec<String>),
}

impl Measurements {
    /// The measurements of these rows together with those of `other`. Every rule must be additive.
    pub fn merge_with(self, other: &Self, rules: &[Rule]) -> Result<Self> {
        let merge = |((own, other), rule): ((Measurement, &Measurement), &Rule)| {
            let value = match (own.value, &other.value) {
                (Measured::Count(count), Measured::Count(other)) if rule.is_additive() => {
                    Measured::Count(count + other)
                }
                (Measured::Newest { time, future_count }, Measured::Newest { time: other, future_count: count }) => {
                    Measured::Newest { time: time.max(*other), future_count: future_count + count }
                }
                (schema @ Measured::Schema(_), Measured::Schema(_)) => schema,
                _ => return Err(Error::internal(format!("`{}` cannot be measured in parts", rule.measure()))),
            };
            Ok(Measurement { value, row_count: own.row_count + other.row_count })
        };
        let merged = self.rules.into_iter().zip(&other.rules).zip(rules).map(merge);
        Ok(Self { row_count: self.row_count + other.row_count, rules: merged.collect::<Result<_>>()? })
    }

    /// The measurements of a file that has neither rows nor columns.
    pub fn without_data(rules: &[Rule]) -> Self {
        let measure = |rule: &Rule| match rule {
            Rule::Schema(rule) => Measured::Schema(find_schema_violations(rule, &[])),
            Rule::Freshness(_) | Rule::Metric(_) => Measured::Number(None),
            Rule::RowCount(_) | Rule::Nulls(_) | Rule::Duplicates(_) | Rule::Range(_) => Measured::Count(0),
            Rule::Allowed(_) | Rule::Pattern(_) | Rule::FailedRows(_) | Rule::Orphans(_) => Measured::Count(0),
        };
        Self {
            row_count: 0,
            rules: rules.iter().map(|rule| Measurement { value: measure(rule), row_count: 0 }).collect(),
        }
    }
}

/// One description for each column of `rule` that is missing from `columns` or has another type.
pub fn find_schema_violations(rule: &Schema, columns: &[Column]) -> Vec<String> {
    let describe_violation = |(name, expected): (&String, &ColumnType)| match find_column(columns, name) {
        None => Some(format!("`{name}` is missing")),
        Some(column) if *expected == ColumnType::Any || column.kind == *expected => None,
        Some(column) => {
            let actual =
                if column.kind == ColumnType::Any { "of another type".into() } else { format_variant(&column.kind) };
            Some(format!("`{name}` is {actual}, not {}", format_variant(expected)))
        }
    };
    rule.columns.iter().filter_map(describe_violation).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::parse_rule;

    fn build_measurements(row_count: u64, value: Measured) -> Measurements {
        Measurements { row_count, rules: vec![Measurement { value, row_count }] }
    }

    #[test]
    fn merged_freshness_has_the_newest_time_of_any_part() {
        let rules = [parse_rule(r#"{"freshness": {"column": "at", "max": "1d"}}"#)];
        let build_part = |row_count, second: Option<i64>| {
            let time = second.map(|second| Timestamp::from_second(second).unwrap());
            build_measurements(row_count, Measured::Newest { time, future_count: row_count })
        };
        let merged = [Some(9), None, Some(4)]
            .into_iter()
            .try_fold(build_part(1, Some(5)), |merged, second| merged.merge_with(&build_part(1, second), &rules));
        assert!(merged.unwrap() == build_part(4, Some(9)));
    }

    #[test]
    fn counts_of_duplicates_cannot_be_merged() {
        let part = build_measurements(2, Measured::Count(1));
        assert!(part.clone().merge_with(&part, &[parse_rule(r#"{"duplicates": {"columns": ["id"]}}"#)]).is_err());
    }
}
