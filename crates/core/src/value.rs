//! The values that templates name.

use std::{collections::BTreeMap, fmt};

use jiff::{ZonedDateTime, civil::Date};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// Text, a number or a boolean.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected text, a number or a boolean")]
pub enum Scalar {
    Bool(bool),
    Integer(i64),
    Number(f64),
    Text(String),
}

impl Scalar {
    /// Reads `given` as the same kind of value as `self`, so that an override cannot change a parameter's type.
    pub fn coerce_override(&self, given: &Self) -> Result<Self> {
        let text = given.to_string();
        let number = || text.trim().parse().ok().filter(|n: &f64| n.is_finite()).map(Self::Number);
        let (value, expected) = match self {
            Self::Text(_) => return Ok(Self::Text(text)),
            Self::Bool(_) => (text.trim().to_lowercase().parse().ok().map(Self::Bool), "true or false"),
            Self::Integer(_) | Self::Number(_) => {
                (text.trim().parse().ok().map(Self::Integer).or_else(number), "a number")
            }
        };
        value.ok_or_else(|| Error::invalid(format!("`{text}` is not {expected}, as the default ({self}) is")))
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(value) => value.fmt(f),
            Self::Integer(value) => value.fmt(f),
            Self::Number(value) => value.fmt(f),
            Self::Text(value) => value.fmt(f),
        }
    }
}

impl From<u64> for Scalar {
    fn from(count: u64) -> Self {
        Self::Integer(i64::try_from(count).unwrap_or(i64::MAX))
    }
}

impl From<String> for Scalar {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

/// A template value.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Scalar(Scalar),
    Date(Date),
    /// An instant, in the pipeline's time zone.
    Time(ZonedDateTime),
}

impl Value {
    /// Creates a text value.
    pub fn from_text(text: impl Into<String>) -> Self {
        Self::Scalar(Scalar::Text(text.into()))
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Scalar(value) => value.fmt(f),
            Self::Date(date) => date.fmt(f),
            Self::Time(time) => time.timestamp().display_with_offset(time.offset()).fmt(f),
        }
    }
}

/// Values by their dotted names, such as `steps.landing.path`.
pub type Values = BTreeMap<String, Value>;

#[cfg(test)]
mod tests {
    use super::*;

    fn coerce_text(default: Scalar, text: &str) -> Option<Scalar> {
        default.coerce_override(&text.to_owned().into()).ok()
    }

    #[test]
    fn numeric_override_must_be_a_finite_number() {
        assert_eq!(coerce_text(Scalar::Integer(1), " 7 "), Some(Scalar::Integer(7)));
        assert_eq!(coerce_text(Scalar::Integer(1), "2.5"), Some(Scalar::Number(2.5)));
        for text in ["NaN", "inf", "1 or true"] {
            assert_eq!(coerce_text(Scalar::Integer(1), text), None, "{text}");
        }
    }

    #[test]
    fn boolean_override_must_be_true_or_false() {
        assert_eq!(coerce_text(Scalar::Bool(false), "TRUE"), Some(Scalar::Bool(true)));
        assert_eq!(coerce_text(Scalar::Bool(false), "yes"), None);
    }

    #[test]
    fn text_override_stays_text() {
        assert_eq!(Scalar::Text("a".into()).coerce_override(&Scalar::Integer(7)).unwrap(), Scalar::Text("7".into()));
    }

    #[test]
    fn time_displays_with_the_offset_of_its_zone() {
        let time = Value::Time("2027-07-01T00:00+02:00[Europe/Paris]".parse().unwrap());
        assert_eq!(time.to_string(), "2027-07-01T00:00:00+02:00");
    }
}
