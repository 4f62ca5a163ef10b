//! Durations, written as `90s`, `2m`, `1h30m` or `7d`.

use std::{borrow::Cow, fmt, str::FromStr};

use jiff::{SignedDuration, SpanRelativeTo};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use crate::Error;

/// Whole seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct DurationSeconds(pub i64);

impl DurationSeconds {
    /// `count` minutes.
    pub const fn from_minutes(count: i64) -> Self {
        Self(count * 60)
    }

    /// `count` hours.
    pub const fn from_hours(count: i64) -> Self {
        Self(count * 3600)
    }

    /// `count` days of 24 hours.
    pub const fn from_days(count: i64) -> Self {
        Self(count * 86_400)
    }

    /// The time from `earlier` to `later`, truncated to whole seconds.
    pub fn between(earlier: jiff::Timestamp, later: jiff::Timestamp) -> Self {
        Self(later.duration_since(earlier).as_secs())
    }

    /// Converts it for arithmetic on timestamps.
    pub fn to_signed_duration(self) -> SignedDuration {
        SignedDuration::from_secs(self.0)
    }
}

impl FromStr for DurationSeconds {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let span = text.trim().parse::<jiff::Span>().and_then(|s| s.to_duration(SpanRelativeTo::days_are_24_hours()));
        match span {
            Ok(span) if (0..=Self::from_days(36_500).0).contains(&span.as_secs()) => Ok(Self(span.as_secs())),
            _ => Err(Error::invalid(format!("`{text}` is not a length of time"))
                .with_fix("write a number and a unit, such as 90s, 2m, 1h30m or 7d")),
        }
    }
}

impl fmt::Display for DurationSeconds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 <= 0 {
            return write!(f, "{}s", self.0);
        }
        let mut rest = self.0;
        for (unit, size) in [('d', 86_400), ('h', 3600), ('m', 60), ('s', 1)] {
            if rest >= size {
                write!(f, "{}{unit}", rest / size)?;
                rest %= size;
            }
        }
        Ok(())
    }
}

impl TryFrom<String> for DurationSeconds {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<DurationSeconds> for String {
    fn from(span: DurationSeconds) -> Self {
        span.to_string()
    }
}

impl JsonSchema for DurationSeconds {
    fn schema_name() -> Cow<'static, str> {
        "Duration".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "description": "A length of time, such as `90s`, `2m`, `1h30m` or `7d`."})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_each_unit_and_their_combinations() {
        for (text, seconds) in [("90s", 90), ("2m", 120), ("1h30m", 5400), (" 7d ", 604_800), ("0s", 0)] {
            assert_eq!(text.parse::<DurationSeconds>().unwrap(), DurationSeconds(seconds), "{text}");
        }
    }

    #[test]
    fn rejects_unitless_negative_calendar_and_oversized_durations() {
        for text in ["", "90", "-5m", "1mo", "36501d", "soon"] {
            assert!(text.parse::<DurationSeconds>().is_err(), "{text}");
        }
    }

    #[test]
    fn displays_largest_units_first_and_omits_zero_units() {
        let texts = [0, 90, 3600, 86_401].map(|seconds| DurationSeconds(seconds).to_string());
        assert_eq!(texts, ["0s", "1m30s", "1h", "1d1s"]);
    }

    #[test]
    fn serializes_as_text() {
        assert_eq!(crate::to_json(&DurationSeconds::from_hours(36)), "\"1d12h\"");
        assert_eq!(serde_json::from_str::<DurationSeconds>("\"1d12h\"").unwrap(), DurationSeconds(129_600));
    }
}
