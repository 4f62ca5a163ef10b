//! The values of a measure that pass.

use bigdecimal::{BigDecimal, RoundingMode};
use lakegate_core::{Error, Result};

/// One end of an interval.
#[derive(Clone, Debug, PartialEq)]
pub struct Limit<T> {
    pub value: T,
    pub is_inclusive: bool,
}

/// An interval whose ends are optional.
#[derive(Clone, Debug, PartialEq)]
pub struct Interval<T = BigDecimal> {
    pub lower: Option<Limit<T>>,
    pub upper: Option<Limit<T>>,
}

impl<T> Interval<T> {
    /// Creates an interval from each end's value and whether it is inclusive.
    pub fn new(lower: Option<T>, has_lower: bool, upper: Option<T>, has_upper: bool) -> Self {
        Self {
            lower: lower.map(|value| Limit { value, is_inclusive: has_lower }),
            upper: upper.map(|value| Limit { value, is_inclusive: has_upper }),
        }
    }

    /// Creates an interval that includes its ends.
    pub fn inclusive(lower: Option<T>, upper: Option<T>) -> Self {
        Self::new(lower, true, upper, true)
    }

    /// Its ends, lower first.
    pub fn list_limits(&self) -> impl Iterator<Item = &Limit<T>> {
        self.lower.iter().chain(&self.upper)
    }

    /// Fails if it has no end.
    pub fn require_limit(self) -> Result<Self> {
        if self.lower.is_none() && self.upper.is_none() {
            return Err(Error::invalid("it has neither a lower nor an upper bound"));
        }
        Ok(self)
    }

    /// Converts the value of each end.
    pub fn try_map<U>(&self, convert: impl Fn(&T) -> Result<U>) -> Result<Interval<U>> {
        let convert_limit = |limit: &Option<Limit<T>>| {
            limit
                .as_ref()
                .map(|end| Ok(Limit { value: convert(&end.value)?, is_inclusive: end.is_inclusive }))
                .transpose()
        };
        convert_limit(&self.lower).and_then(|lower| Ok(Interval { lower, upper: convert_limit(&self.upper)? }))
    }
}

impl Interval {
    fn contains(&self, value: &BigDecimal) -> bool {
        self.lower.iter().all(|end| end.value < *value || (end.is_inclusive && end.value == *value))
            && self.upper.iter().all(|end| end.value > *value || (end.is_inclusive && end.value == *value))
    }

    /// The inclusive interval with the same multiples of 10^-`scale`.
    fn round_inward(&self, scale: i64) -> Self {
        let step = BigDecimal::new(1.into(), scale);
        let round = |end: &Limit<BigDecimal>, mode, step: BigDecimal| {
            let rounded = end.value.with_scale_round(scale, mode);
            if rounded == end.value && !end.is_inclusive { rounded + step } else { rounded }
        };
        Self::inclusive(
            self.lower.as_ref().map(|end| round(end, RoundingMode::Ceiling, step.clone())),
            self.upper.as_ref().map(|end| round(end, RoundingMode::Floor, -&step)),
        )
    }

    /// The numbers that Python's `round(number, 2)` maps into this interval.
    fn invert_rounding(&self) -> Self {
        let half_step = BigDecimal::new(5.into(), 3);
        let widen = |end: Limit<BigDecimal>, offset: &BigDecimal| {
            let value = &end.value + offset;
            // A tie is decided by the nearest double, in Rust's formatting as in Python.
            let rounded = format!("{:.2}", value.to_plain_string().parse::<f64>().unwrap_or(f64::NAN));
            Limit { is_inclusive: rounded.parse::<BigDecimal>().is_ok_and(|rounded| rounded == end.value), value }
        };
        let Self { lower, upper } = self.round_inward(2);
        Self { lower: lower.map(|end| widen(end, &-&half_step)), upper: upper.map(|end| widen(end, &half_step)) }
    }
}

/// What a threshold's numbers stand for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unit {
    /// The measure itself: rows, seconds or any number.
    Absolute,
    /// A percentage of the rows that the filters leave.
    Percent,
    /// That percentage, rounded to two decimals.
    RoundedPercent,
}

/// A set of numbers: an interval, or its complement.
#[derive(Clone, Debug, PartialEq)]
pub struct Threshold {
    pub interval: Interval,
    pub is_complement: bool,
}

impl From<Interval> for Threshold {
    fn from(interval: Interval) -> Self {
        Self { interval, is_complement: false }
    }
}

impl Threshold {
    /// Only zero.
    pub fn zero() -> Self {
        Self::equal_to(0)
    }

    /// Only `value`.
    pub fn equal_to(value: impl Into<BigDecimal>) -> Self {
        let value = value.into();
        Interval::inclusive(Some(value.clone()), Some(value)).into()
    }

    /// `value` and below.
    pub fn at_most(value: impl Into<BigDecimal>) -> Self {
        Interval::inclusive(None, Some(value.into())).into()
    }

    /// `value` and above.
    pub fn at_least(value: impl Into<BigDecimal>) -> Self {
        Interval::inclusive(Some(value.into()), None).into()
    }

    /// The numbers `x` for which `x OPERATOR value` holds.
    pub fn from_comparison(operator: &str, value: BigDecimal) -> Result<Self> {
        Ok(match operator {
            "=" | "==" => Self::equal_to(value),
            "!=" | "<>" => Self::equal_to(value).negate(),
            "<=" => Self::at_most(value),
            ">=" => Self::at_least(value),
            "<" => Self::at_least(value).negate(),
            ">" => Self::at_most(value).negate(),
            _ => return Err(Error::invalid(format!("`{operator}` is not a comparison"))),
        })
    }

    /// The complement.
    pub fn negate(self) -> Self {
        Self { is_complement: !self.is_complement, ..self }.simplify_complement()
    }

    /// Whether `value` is in the set.
    pub fn contains(&self, value: impl Into<BigDecimal>) -> bool {
        self.interval.contains(&value.into()) != self.is_complement
    }

    /// The intersection of at most one lower and one upper bound, or `None` if there are no `thresholds`.
    pub fn intersect_all(thresholds: impl IntoIterator<Item = Self>) -> Result<Option<Self>> {
        let mut thresholds = thresholds.into_iter();
        thresholds.next().map(|first| thresholds.try_fold(first, Self::intersect)).transpose()
    }

    fn intersect(self, other: Self) -> Result<Self> {
        let (first, second) = (self.interval, other.interval);
        let has_conflict =
            (first.lower.is_some() && second.lower.is_some()) || (first.upper.is_some() && second.upper.is_some());
        if has_conflict || self.is_complement || other.is_complement {
            return Err(Error::invalid("its thresholds do not form one range").with_fix("split it into several checks"));
        }
        Ok(Interval { lower: first.lower.or(second.lower), upper: first.upper.or(second.upper) }.into())
    }

    /// For a warning of a closed range, removes the passing values above it if those fail `fail` anyway.
    pub fn exclude_failing(mut self, fail: &Self) -> Self {
        if let (Some(own), Some(failing)) = (&self.interval.upper, &fail.interval.upper)
            && self.is_complement
            && !fail.is_complement
            && (own.value > failing.value
                || (own.value == failing.value && (own.is_inclusive || !failing.is_inclusive)))
        {
            self.interval.upper = None;
        }
        self.simplify_complement()
    }

    /// The same set for a count of rows or its exact percentage, without the ends that no such value can pass.
    pub fn normalize_for_rows(&self, unit: Unit) -> Result<Self> {
        let Interval { lower, upper } = match unit {
            Unit::Absolute => self.interval.round_inward(0),
            Unit::Percent => self.interval.clone(),
            Unit::RoundedPercent => self.interval.invert_rounding(),
        };
        let lower = lower.filter(|end| !Interval { lower: Some(end.clone()), upper: None }.contains(&0.into()));
        let is_redundant = |end: &Limit<_>| Interval { lower: None, upper: Some(end.clone()) }.contains(&100.into());
        let upper = upper.filter(|end| unit == Unit::Absolute || !is_redundant(end));
        let normalized = Self { interval: Interval { lower, upper }, ..*self }.simplify_complement();
        let Interval { lower, upper } = &normalized.interval;
        if normalized.is_complement && lower.is_none() || upper.as_ref().is_some_and(|end| end.value < 0) {
            return Err(Error::invalid("no number of rows could pass its threshold"));
        }
        // Taking the complement has made an end exclusive again.
        let needs_rounding = unit == Unit::Absolute && self.is_complement && !normalized.is_complement;
        if needs_rounding { normalized.normalize_for_rows(unit) } else { Ok(normalized) }
    }

    /// The complement of an interval with one end is an interval.
    fn simplify_complement(self) -> Self {
        let Interval { lower, upper } = &self.interval;
        if !self.is_complement || lower.is_some() == upper.is_some() {
            return self;
        }
        let flip = |end: &Limit<BigDecimal>| Limit { value: end.value.clone(), is_inclusive: !end.is_inclusive };
        Interval { lower: upper.as_ref().map(flip), upper: lower.as_ref().map(flip) }.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OPERATORS: [&str; 6] = ["=", "!=", "<", "<=", ">", ">="];

    #[test]
    fn normalized_count_threshold_has_the_same_counts() {
        for (operator, value) in OPERATORS.iter().flat_map(|op| ["-1", "0", "0.5", "1", "2.5", "3"].map(|v| (op, v))) {
            let threshold = Threshold::from_comparison(operator, value.parse().unwrap()).unwrap();
            let normalized = threshold.normalize_for_rows(Unit::Absolute);
            for count in 0..6 {
                let passes = normalized.as_ref().is_ok_and(|normalized| normalized.contains(count));
                assert_eq!(passes, threshold.contains(count), "{count} {operator} {value}");
            }
        }
    }

    #[test]
    fn rounded_percentage_has_the_verdict_of_rounding_first() {
        for (operator, value) in OPERATORS.iter().flat_map(|op| ["0", "0.01", "0.015", "0.12"].map(|v| (op, v))) {
            let threshold = Threshold::from_comparison(operator, value.parse().unwrap()).unwrap();
            let normalized = threshold.normalize_for_rows(Unit::RoundedPercent);
            for count in 0..140 {
                let rounded: BigDecimal = format!("{:.2}", f64::from(count * 100) / 100_000.0).parse().unwrap();
                let exact = BigDecimal::new(count.into(), 3);
                let passes = normalized.as_ref().is_ok_and(|normalized| normalized.contains(exact));
                assert_eq!(passes, threshold.contains(rounded), "{count} of 100,000 {operator} {value}");
            }
        }
    }
}
