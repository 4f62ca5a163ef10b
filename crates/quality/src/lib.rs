//! Compiles rules to aggregate queries in the dialect of the data, and evaluates their results. Does no I/O.

mod condition;
mod day_bounds;
mod evaluator;
#[cfg(test)]
mod fixtures;
mod freshness;
mod history;
pub mod interval;
mod join_key;
mod measurement;
mod metric;
mod number_sql;
mod numeric;
mod plan;
mod samples;
mod scope;
mod session_zone;
mod table_alias;
pub mod violation;

pub use bigdecimal::RoundingMode;
pub use evaluator::{RuleEvaluator, evaluate_quarantine};
pub use freshness::Freshness;
pub use history::History;
use jiff::{civil::DateTime, tz::Offset};
pub use join_key::{KeyComparison, choose_key_comparison};
use lakegate_core::{Error, ErrorKind, Result};
pub use lakegate_state::column::{Column, Locale, TextType};
pub use measurement::{Measured, Measurement, Measurements, find_schema_violations};
pub use numeric::Numeric;
pub use plan::{CheckPlan, Row, get_time_type};
pub use samples::{SAMPLE_ROWS, select_sample_columns};
pub use scope::{Reference, Scope};
pub use session_zone::is_expected_zone;

/// The column of that name, or else the only one that differs from it by case alone.
pub fn find_column<'a>(columns: &'a [Column], name: &str) -> Option<&'a Column> {
    let mut candidates = columns.iter().filter(|column| column.name.to_lowercase() == name.to_lowercase());
    columns
        .iter()
        .find(|column| column.name == name)
        .or_else(|| candidates.next().filter(|_| candidates.next().is_none()))
}

/// Like [`find_column`], but fails with the available names.
pub fn require_column<'a>(columns: &'a [Column], name: &str) -> Result<&'a Column> {
    find_column(columns, name).ok_or_else(|| {
        let names: Vec<&str> = columns.iter().map(|column| column.name.as_str()).collect();
        ErrorKind::QueryFailed
            .with_message(format!("there is no column `{name}`"))
            .with_fix(format!("use one of {}", lakegate_core::truncate_text(&names.join(", "), 400)))
    })
}

/// The error for an aggregate query that did not return exactly one row.
pub fn build_row_count_error() -> Error {
    ErrorKind::QueryFailed
        .with_message("the rules' query did not give exactly one row")
        .with_fix("make each `metric` an aggregate, such as avg(price)")
}

/// Parses ISO 8601 to a UTC time. Text without an offset is UTC, and a date is its midnight.
pub fn parse_utc(text: &str) -> Result<DateTime> {
    let text = text.trim();
    text.parse().map(|time| Offset::UTC.to_datetime(time)).or_else(|_| text.parse()).map_err(|_| {
        Error::invalid(format!("`{text}` is not a date or time"))
            .with_fix("write it as 2027-01-31 or 2027-01-31T15:00:00Z")
    })
}

#[cfg(test)]
mod tests {
    use lakegate_config::file::ColumnType;

    use super::*;

    #[test]
    fn exact_name_wins_and_ambiguous_case_matches_nothing() {
        let columns = ["ab", "AB", "Cd"].map(|name| Column::new(name, ColumnType::Text));
        let find = |name| find_column(&columns, name).map(|column| column.name.as_str());
        assert_eq!([find("AB"), find("Ab"), find("cD")], [Some("AB"), None, Some("Cd")]);
        assert_eq!(require_column(&columns, "x").unwrap_err().fix.unwrap(), "use one of ab, AB, Cd");
    }

    #[test]
    fn times_are_parsed_to_utc() {
        for text in ["2027-01-31", " 2027-01-31 00:00:00", "2027-01-30T19:00:00-05:00"] {
            assert_eq!(parse_utc(text).unwrap().to_string(), "2027-01-31T00:00:00", "{text}");
        }
        assert!(parse_utc("31/01/2027").is_err());
    }
}
