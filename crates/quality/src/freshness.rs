//! Which values a `freshness` rule looks at, and which instants they stand for.

use jiff::{SignedDuration, civil::DateTime, tz::TimeZone};
use lakegate_config::file::{self, ColumnType};
use lakegate_core::{Error, Result, value::Value};

use crate::{Column, Measured, Scope, parse_utc, require_column, violation::build_type_error};

/// How far a source's clock may be ahead. A later value says nothing about when data last arrived.
const CLOCK_TOLERANCE: SignedDuration = SignedDuration::from_mins(5);

/// A `freshness` rule, resolved against its column.
pub struct Freshness {
    /// The latest value that counts. For a column without a zone it is local time, labelled as UTC.
    pub cutoff: Value,
    /// The zone that the column's values are read in.
    zone: TimeZone,
    /// Whether the values are dates that stand for the following midnight.
    is_end_of_day: bool,
}

impl Freshness {
    /// Fails if the column has another type, or if its zone is not known.
    pub fn new(rule: &file::Freshness, columns: &[Column], scope: &Scope) -> Result<Self> {
        let column = require_column(columns, &rule.column)?;
        let is_utc = [1, 7].iter().all(|month| {
            scope
                .zone
                .to_zoned_datetime(DateTime::constant(2027, *month, 1, 0, 0, 0, 0))
                .is_ok_and(|time| time.offset().is_zero())
        });
        let zone = match (column.kind, &rule.timezone) {
            (ColumnType::Timestamp, _) if !column.is_naive => TimeZone::UTC,
            (ColumnType::Date | ColumnType::Timestamp, Some(name)) => TimeZone::get(name).map_err(Error::invalid)?,
            (ColumnType::Timestamp, None) if !is_utc => {
                let zone = scope.zone.iana_name().unwrap_or("the column's zone");
                return Err(Error::invalid(format!(
                    "`{}` has no time zone, and the pipeline is not in UTC",
                    column.name
                ))
                .with_fix(format!("add `timezone: {zone}` or `timezone: UTC` to the rule")));
            }
            (ColumnType::Date | ColumnType::Timestamp, None) => scope.zone.clone(),
            _ => return Err(build_type_error(column, "name a date or timestamp column")),
        };
        // Whole seconds, which every engine's literals hold.
        let latest =
            jiff::Timestamp::from_second((scope.now + CLOCK_TOLERANCE).as_second()).map_err(Error::internal)?;
        let local = zone.to_datetime(latest);
        let cutoff = match column.kind {
            ColumnType::Date => Value::Date(local.date()),
            _ => Value::Time(TimeZone::UTC.to_zoned_datetime(local).map_err(Error::internal)?),
        };
        Ok(Self { cutoff, zone, is_end_of_day: rule.end_of_day && column.kind == ColumnType::Date })
    }

    /// Reads the text of the `newest` value up to the cutoff. `future_count` values lie after it.
    pub fn read_newest(&self, newest: Option<&str>, future_count: u64) -> Result<Measured> {
        let parse = |text| {
            let local = parse_utc(text)
                .ok()
                .and_then(|local| if self.is_end_of_day { local.tomorrow().ok() } else { Some(local) });
            local.and_then(|local| self.zone.to_timestamp(local).ok()).ok_or_else(|| {
                Error::invalid("the newest value is before the year 1").with_fix("leave it out with `where`")
            })
        };
        Ok(Measured::Newest { time: newest.map(parse).transpose()?, future_count })
    }
}

#[cfg(test)]
mod tests {
    use lakegate_sql::Dialect;

    use super::*;
    use crate::fixtures::build_scope;

    fn resolve_rule(column: &Column, timezone: Option<&str>, pipeline_zone: &str) -> Result<Freshness> {
        let rule = serde_json::from_value(serde_json::json!({"column": "c", "timezone": timezone})).unwrap();
        let scope = Scope { zone: TimeZone::get(pipeline_zone).unwrap(), ..build_scope(Dialect::Trino, &[]) };
        Freshness::new(&rule, std::slice::from_ref(column), &scope)
    }

    fn read_time(freshness: &Freshness, text: &str) -> String {
        let Measured::Newest { time, .. } = freshness.read_newest(Some(text), 0).unwrap() else { unreachable!() };
        time.unwrap().to_string()
    }

    #[test]
    fn timestamp_without_a_zone_needs_one_outside_utc() {
        let column = Column { is_naive: true, ..Column::new("c", ColumnType::Timestamp) };
        for zone in ["Asia/Tokyo", "Europe/London"] {
            assert!(resolve_rule(&column, None, zone).err().unwrap().fix.unwrap().contains(zone));
        }
        assert_eq!(read_time(&resolve_rule(&column, None, "UTC").unwrap(), "1970-01-01 09:00"), "1970-01-01T09:00:00Z");
        let freshness = resolve_rule(&column, Some("Asia/Tokyo"), "UTC").unwrap();
        assert_eq!(read_time(&freshness, "1970-01-01 09:00"), "1970-01-01T00:00:00Z");
        assert!(freshness.cutoff.to_string().starts_with("1970-01-01T09:05:00"));
    }

    #[test]
    fn end_of_day_moves_only_dates() {
        let rule = serde_json::from_value(serde_json::json!({"column": "c", "end_of_day": true})).unwrap();
        for (kind, expected) in
            [(ColumnType::Date, "1970-01-01T00:00:00Z"), (ColumnType::Timestamp, "1969-12-31T00:00:00Z")]
        {
            let freshness =
                Freshness::new(&rule, &[Column::new("c", kind)], &build_scope(Dialect::Trino, &[])).unwrap();
            assert_eq!(read_time(&freshness, "1969-12-31"), expected);
        }
    }

    #[test]
    fn date_begins_at_midnight_in_the_zone_of_the_pipeline() {
        let freshness = resolve_rule(&Column::new("c", ColumnType::Date), None, "America/Lima").unwrap();
        assert_eq!(freshness.cutoff.to_string(), "1969-12-31");
        assert_eq!(read_time(&freshness, "1969-12-31"), "1969-12-31T05:00:00Z");
    }
}
