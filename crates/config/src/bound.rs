//! A rule's `min`, `max`, `above` or `below`: a count, a percentage, a number or a duration.

use std::{cmp::Ordering, fmt};

use lakegate_core::{Error, Result, duration::DurationSeconds};

use crate::file::Rule;

/// Percentages are whole multiples of 10^-9 percent, so that the comparison with a bound is exact.
const PERCENTAGE_DIGITS: usize = 9;
const HUNDRED_PERCENT: u128 = 100 * 10_u128.pow(PERCENTAGE_DIGITS as u32);

/// The unit of a bound, which decides the formats that it accepts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unit {
    Rows,
    Number,
    Time,
    /// The distance from the baseline: a percentage of it, or a number.
    Distance,
    /// The same for an age.
    TimeDistance,
}

impl Unit {
    /// The unit of `rule`'s fixed bounds.
    pub fn from_rule(rule: &Rule) -> Self {
        match rule {
            Rule::Freshness(_) => Self::Time,
            Rule::Metric(_) | Rule::Schema(_) => Self::Number,
            Rule::RowCount(_) | Rule::Nulls(_) | Rule::Duplicates(_) | Rule::Range(_) => Self::Rows,
            Rule::Allowed(_) | Rule::Pattern(_) | Rule::FailedRows(_) | Rule::Orphans(_) => Self::Rows,
        }
    }

    /// The unit of `usual.within` for a rule with this unit.
    #[must_use]
    pub fn to_distance_unit(self) -> Self {
        if self == Self::Time { Self::TimeDistance } else { Self::Distance }
    }
}

/// Which values a fixed bound accepts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BoundKind {
    Min,
    Above,
    Max,
    Below,
}

impl BoundKind {
    /// Its key in a rule.
    pub fn key(self) -> &'static str {
        match self {
            Self::Min => "min",
            Self::Above => "above",
            Self::Max => "max",
            Self::Below => "below",
        }
    }

    /// Whether it rejects the values that are too low.
    pub fn is_lower(self) -> bool {
        matches!(self, Self::Min | Self::Above)
    }

    /// Whether a value passes, given its `ordering` relative to the bound.
    pub fn accepts(self, ordering: Ordering) -> bool {
        match self {
            Self::Min => ordering.is_ge(),
            Self::Above => ordering.is_gt(),
            Self::Max => ordering.is_le(),
            Self::Below => ordering.is_lt(),
        }
    }
}

/// A parsed bound. It displays as it was written.
#[derive(Clone, Debug, PartialEq)]
pub struct Bound {
    text: String,
    amount: Amount,
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Amount {
    Absolute(f64),
    Percentage(u128),
}

impl Bound {
    /// Parses `text` in one of the formats that `unit` accepts.
    pub fn parse(text: &str, unit: Unit) -> Result<Self> {
        let text = text.trim();
        let number = || text.replace('_', "").parse::<f64>().ok().filter(|number| number.is_finite());
        let percentage = || parse_percentage(text).map(Amount::Percentage);
        let time = || text.parse::<DurationSeconds>().ok().map(|span| Amount::Absolute(span.0 as f64));
        let (amount, expected) = match unit {
            Unit::Rows => (
                // `0.05` for 5% would otherwise mean no rows at all.
                number()
                    .filter(|count| *count >= 0.0 && count.fract() == 0.0)
                    .map(Amount::Absolute)
                    .or_else(|| percentage().filter(|percentage| *percentage <= Amount::Percentage(HUNDRED_PERCENT))),
                "a whole number of rows, or a share such as 5% or 0.1%",
            ),
            Unit::Number => (number().map(Amount::Absolute), "a number, such as 1000 or 2.5"),
            Unit::Time => (time(), "a length of time, such as 30m or 2h"),
            Unit::Distance => (
                number().filter(|n| *n >= 0.0).map(Amount::Absolute).or_else(percentage),
                "a share such as 30%, or a number",
            ),
            Unit::TimeDistance => (time().or_else(percentage), "a share such as 30%, or a length of time"),
        };
        let amount = amount.ok_or_else(|| {
            Error::invalid(format!("`{text}` cannot be a bound here")).with_fix(format!("write {expected}"))
        })?;
        Ok(Self { text: text.into(), amount })
    }

    /// How `value`, measured among `total` rows, compares with the bound.
    pub fn compare_value(&self, value: f64, total: u64) -> Ordering {
        match self.amount {
            Amount::Absolute(bound) => value.partial_cmp(&bound).unwrap_or(Ordering::Greater),
            // With no rows the percentage is zero, which must fail a minimum.
            Amount::Percentage(percentage) => {
                (value as u128 * HUNDRED_PERCENT).cmp(&(percentage * u128::from(total.max(1))))
            }
        }
    }

    /// The bound in the measure's own unit.
    pub fn resolve_against(&self, total: f64) -> f64 {
        match self.amount {
            Amount::Absolute(bound) => bound,
            Amount::Percentage(percentage) => total * percentage as f64 / HUNDRED_PERCENT as f64,
        }
    }

    /// Whether it has the same amount as `other`, in any notation.
    pub fn has_same_amount(&self, other: &Self) -> bool {
        self.amount == other.amount
    }

    /// Whether it exceeds `other`. A percentage and an absolute amount are unordered.
    pub fn is_above(&self, other: &Self) -> bool {
        std::mem::discriminant(&self.amount) == std::mem::discriminant(&other.amount) && self.amount > other.amount
    }
}

fn parse_percentage(text: &str) -> Option<u128> {
    let digits = text.strip_suffix('%')?.trim();
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let fits = whole.len() <= 6 && fraction.len() <= PERCENTAGE_DIGITS && digits.contains(|c: char| c.is_ascii_digit());
    format!("{whole}{fraction:0<PERCENTAGE_DIGITS$}").parse().ok().filter(|_| fits)
}

impl fmt::Display for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_rows(text: &str) -> Bound {
        Bound::parse(text, Unit::Rows).unwrap()
    }

    #[test]
    fn row_bound_is_a_whole_count_or_at_most_100_percent() {
        assert_eq!(parse_rows("1_000").resolve_against(5.0), 1000.0);
        assert_eq!(parse_rows("2.5%").resolve_against(200.0), 5.0);
        for text in ["0.05", "-1", "100.1%", "%", "-5%", "NaN", "0.0000000001%"] {
            assert!(Bound::parse(text, Unit::Rows).is_err(), "{text}");
        }
    }

    #[test]
    fn percentage_comparison_is_exact() {
        // In floating point, 0.07 * 100.0 is above 7.0.
        let orderings = [6.0, 7.0, 8.0].map(|count| parse_rows("7%").compare_value(count, 100));
        assert_eq!(orderings, [Ordering::Less, Ordering::Equal, Ordering::Greater]);
    }

    #[test]
    fn empty_scope_is_below_a_positive_percentage() {
        assert_eq!(parse_rows("1%").compare_value(0.0, 0), Ordering::Less);
    }

    #[test]
    fn nan_is_above_every_bound() {
        assert_eq!(Bound::parse("-2.5", Unit::Number).unwrap().compare_value(f64::NAN, 1), Ordering::Greater);
    }

    #[test]
    fn time_bound_is_in_seconds() {
        assert_eq!(Bound::parse("2h", Unit::Time).unwrap().resolve_against(0.0), 7200.0);
        assert!(Bound::parse("7200", Unit::Time).is_err());
    }

    #[test]
    fn count_and_percentage_are_unordered() {
        assert!(parse_rows("5%").is_above(&parse_rows("1%")));
        assert!(!parse_rows("5%").is_above(&parse_rows("1")) && !parse_rows("5").is_above(&parse_rows("1%")));
    }
}
