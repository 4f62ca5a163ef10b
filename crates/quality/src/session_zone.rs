//! Finds users' SQL whose result depends on the session's time zone, for an engine on which that cannot be set.

use jiff::{SignedDuration, Timestamp, tz::TimeZone};
use lakegate_config::file::ColumnType;
use lakegate_core::{Error, Result, truncate_text};
use lakegate_sql::{
    Dialect,
    lexer::{self, Token, TokenKind},
};

use crate::{Column, find_column};

const INSTANT_WORDS: [&str; 4] = ["timestamp", "timestamp_ltz", "now", "current_timestamp"];
const LOCAL_WORDS: [&str; 2] = ["date", "timestamp_ntz"];
const LOCAL_CLOCKS: [&str; 3] = ["current_date", "curdate", "localtimestamp"];
/// Words before a bracket that do not convert an instant.
const ZONE_FREE_CALLS: [&str; 17] = [
    "cast",
    "try_cast",
    "abs",
    "avg",
    "between",
    "coalesce",
    "count",
    "count_if",
    "greatest",
    "in",
    "least",
    "max",
    "min",
    "not",
    "sum",
    "unix_micros",
    "unix_seconds",
];
const UTC_NAMES: [&str; 7] = ["UTC", "Etc/UTC", "GMT", "Etc/GMT", "UT", "Z", "+00:00"];

/// Whether `sql`, on a table with `columns`, may convert between an instant and a local date, time or text.
pub fn depends_on_session_zone(dialect: Dialect, sql: &str, columns: &[Column]) -> Result<bool> {
    let mut tokens = lexer::tokenize_sql(dialect, sql)?;
    tokens.retain(|token| !token.is_blank());
    let has_keyword = |words: &[&str]| tokens.iter().any(|token| token.is_any_keyword(words));
    // The types of another table's columns are not known.
    if has_keyword(&LOCAL_CLOCKS)
        || (has_keyword(&["select"]) && (has_keyword(&INSTANT_WORDS) || has_keyword(&LOCAL_WORDS)))
    {
        return Ok(true);
    }
    let mut is_in_between = false;
    let ends_predicate = |token: &Token| match token.is_any_keyword(&["and"]) {
        true => !std::mem::take(&mut is_in_between),
        false => {
            is_in_between |= token.is_any_keyword(&["between"]);
            token.is_any_keyword(&["or", "when", "then", "where"])
        }
    };
    Ok(tokens.split(ends_predicate).any(|predicate| converts_instant(predicate, columns)))
}

fn converts_instant(tokens: &[Token], columns: &[Column]) -> bool {
    let find = |token: &Token| find_column(columns, &token.to_name()?);
    let is_instant = |token: &Token| {
        find(token).map_or(token.is_any_keyword(&INSTANT_WORDS), |column| {
            column.kind == ColumnType::Timestamp && !column.is_naive
        })
    };
    let is_local = |(index, token): (usize, &Token)| match (token.kind, find(token)) {
        // The amount and the unit of `INTERVAL '1' DAY`.
        _ if is_instant(token)
            || tokens[index.saturating_sub(2)..index].iter().any(|word| word.is_any_keyword(&["interval"])) =>
        {
            false
        }
        (TokenKind::String, _) => token.text.trim_matches(['\'', '"']).parse::<jiff::Timestamp>().is_err(),
        (TokenKind::Word, _) if tokens.get(index + 1).is_some_and(|next| next.text == "(") => {
            !token.is_any_keyword(&ZONE_FREE_CALLS)
        }
        (_, Some(column)) => matches!(column.kind, ColumnType::Date | ColumnType::Timestamp | ColumnType::Text),
        _ => token.is_any_keyword(&LOCAL_WORDS) || token.is_any_keyword(&["string"]),
    };
    let names_zone = tokens.iter().any(|token| token.is_any_keyword(&["convert_timezone"]));
    !names_zone && tokens.iter().any(is_instant) && tokens.iter().enumerate().any(is_local)
}

/// Whether the session's zone `name` is UTC, or has the offsets of `pipeline_zone` on each day of the year before `now`.
pub fn is_expected_zone(name: &str, pipeline_zone: &TimeZone, now: Timestamp) -> bool {
    let mut days = (0..366).map(|count| now - SignedDuration::from_hours(24 * count));
    UTC_NAMES.contains(&name)
        || TimeZone::get(name).is_ok_and(|zone| days.all(|day| zone.to_offset(day) == pipeline_zone.to_offset(day)))
}

/// Fails unless `zone`, in which the engine evaluated the zone-dependent `sql`, is UTC.
pub fn require_utc(zone: &str, sql: &str) -> Result<()> {
    if UTC_NAMES.contains(&zone) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "`{}` depends on the warehouse's time zone, which is {zone}, not UTC",
        truncate_text(sql, 80)
    ))
    .with_fix("name the zone, as in date(convert_timezone('UTC', created_at)), or set the warehouse's TIMEZONE to UTC"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::build_columns;

    fn is_dependent(sql: &str) -> bool {
        depends_on_session_zone(Dialect::Databricks, sql, &build_columns()).unwrap()
    }

    #[test]
    fn conversions_of_an_instant_depend_on_the_zone() {
        for sql in [
            "hour(seen) > 18",
            "cast(code as timestamp) > now()",
            "seen::date = DATE '2027-01-31'",
            "id > 0 and `SEEN` > day",
            "seen between now() and '2027-01-31 12:00:00'",
            "code < TIMESTAMP '2027-01-31 00:00:00+00:00'",
            "seen > DATE '2027-01-31' - 7",
            "day = current_date",
            "id in (select id from u where at > DATE '2027-01-31')",
        ] {
            assert!(is_dependent(sql), "{sql}");
        }
    }

    #[test]
    fn session_zone_is_expected_if_it_is_utc_or_equals_that_of_the_pipeline() {
        let (paris, now) = (TimeZone::get("Europe/Paris").unwrap(), "2027-01-31T00:00Z".parse().unwrap());
        let zones = ["Etc/UTC", "Europe/Berlin", "Africa/Lagos", "+01:00"];
        assert_eq!(zones.map(|name| is_expected_zone(name, &paris, now)), [true, true, false, false]);
    }

    #[test]
    fn comparisons_of_like_types_do_not() {
        for sql in [
            "seen >= TIMESTAMP '2027-01-31 00:00:00+00:00' and day = DATE '2027-01-31' and lower(code) = 'a'",
            "seen is null or seen > now() - interval '2' day",
            "seen < CAST(TIMESTAMP '2027-01-31 00:00:00+00:00' AS TIMESTAMP)",
            "sum(price) / count(seen)",
            "year(day) = 2027",
            "date(convert_timezone('UTC', seen)) = day",
        ] {
            assert!(!is_dependent(sql), "{sql}");
        }
    }
}
