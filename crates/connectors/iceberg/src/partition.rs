//! Partition specs, and the transforms that give a row its partition.

use jiff::{ToSpan, civil};
use lakegate_config::file::Transform;
use serde::{Deserialize, Serialize};

use crate::{datum::Datum, schema::Primitive};

const HOUR_MICROSECONDS: i128 = 3_600_000_000;
/// The Gregorian calendar repeats after 400 years.
const CYCLE_DAYS: i128 = 146_097;

/// One value for each field of a spec.
pub type Partition = Vec<Option<Datum>>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct PartitionSpec {
    #[serde(default)]
    pub spec_id: i32,
    pub fields: Vec<PartitionField>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct PartitionField {
    pub source_id: i32,
    pub field_id: i32,
    pub name: String,
    pub transform: String,
}

impl PartitionField {
    /// `None` for `void` and for a transform of a later specification.
    pub fn parse_transform(&self) -> Option<Transform> {
        use Transform::*;
        let number = self.transform.trim_matches(|character: char| !character.is_ascii_digit()).parse().unwrap_or(1);
        let transforms = [Identity, Year, Month, Day, Hour, Bucket(number), Truncate(number)];
        transforms.into_iter().find(|transform| number > 0 && transform.to_string() == self.transform)
    }
}

/// The type of `transform` of a column of the type `source`, or `None` if it does not apply to that type.
pub fn get_result_type(transform: Transform, source: Primitive) -> Option<Primitive> {
    use {Primitive::*, Transform::*};
    match (transform, source) {
        (_, Float | Double) | (Bucket(_), Boolean) => None,
        (Identity, _) | (Truncate(_), Int | Long | Decimal(..) | String | Binary) => Some(source),
        (Year | Month, Date | Timestamp | Timestamptz) | (Hour, Timestamp | Timestamptz) | (Bucket(_), _) => Some(Int),
        (Day, Date | Timestamp | Timestamptz) => Some(Date),
        (Year | Month | Day | Hour | Truncate(_), _) => None,
    }
}

/// Applies `transform` to `value` of the type `source`. `None` if the result's type cannot hold it.
pub fn apply_transform(transform: Transform, source: Primitive, value: Datum) -> Option<Datum> {
    let get_days =
        |value: i128| if source == Primitive::Date { value } else { value.div_euclid(24 * HOUR_MICROSECONDS) };
    let result = match (transform, value) {
        (Transform::Identity, value) => return Some(value),
        (Transform::Bucket(count), value) => {
            let hashed_type = if matches!(source, Primitive::Decimal(..)) { source } else { Primitive::Long };
            ((murmur3::murmur3_32_of_slice(&value.to_bound(hashed_type), 0) & 0x7fff_ffff) % count).into()
        }
        (Transform::Truncate(width), Datum::Bytes(mut bytes)) => {
            let mut starts =
                (0..bytes.len()).filter(|index| source == Primitive::Binary || bytes[*index] & 0xc0 != 0x80);
            let length = starts.nth(width as usize).unwrap_or(bytes.len());
            bytes.truncate(length);
            return Some(Datum::Bytes(bytes));
        }
        (Transform::Truncate(width), Datum::Integer(value)) => value - value.rem_euclid(width.into()),
        (Transform::Year, Datum::Integer(value)) => count_months(get_days(value)).div_euclid(12),
        (Transform::Month, Datum::Integer(value)) => count_months(get_days(value)),
        (Transform::Day, Datum::Integer(value)) => get_days(value),
        (Transform::Hour, Datum::Integer(value)) => value.div_euclid(HOUR_MICROSECONDS),
        (Transform::Year | Transform::Month | Transform::Day | Transform::Hour, Datum::Bytes(_)) => return None,
    };
    let is_in_range = match get_result_type(transform, source)? {
        Primitive::Long => i64::try_from(result).is_ok(),
        Primitive::Decimal(precision, _) => result.abs() < 10_i128.pow(precision.into()),
        _ => i32::try_from(result).is_ok(),
    };
    is_in_range.then_some(Datum::Integer(result))
}

/// The months from January 1970 to the day `days` after its start.
fn count_months(days: i128) -> i128 {
    let date = civil::date(1970, 1, 1) + (days.rem_euclid(CYCLE_DAYS) as i32).days();
    (days.div_euclid(CYCLE_DAYS) * 400 + i128::from(date.year() - 1970)) * 12 + i128::from(date.month() - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn transform_integer(transform: Transform, source: Primitive, value: i128) -> Option<i128> {
        apply_transform(transform, source, Datum::Integer(value)).map(|result| match result {
            Datum::Integer(result) => result,
            Datum::Bytes(_) => unreachable!(),
        })
    }

    #[test]
    fn buckets_match_the_hashes_in_the_specification() {
        let count = i32::MAX.unsigned_abs();
        for (source, value, hash) in [
            (Primitive::Int, Datum::Integer(34), 2_017_239_379),
            (Primitive::Decimal(4, 2), Datum::Integer(1420), -500_754_589),
            (Primitive::Date, Datum::Integer(17_486), -653_330_422),
            (Primitive::Timestamp, Datum::Integer(1_510_871_468_000_000), -2_047_944_441),
            (Primitive::String, Datum::Bytes("iceberg".into()), 1_210_000_089),
            (Primitive::Binary, Datum::Bytes(vec![0, 1, 2, 3]), -188_683_207),
        ] {
            assert_eq!(
                apply_transform(Transform::Bucket(count), source, value),
                Some(Datum::Integer((hash & i32::MAX).into()))
            );
        }
    }

    #[test]
    fn times_before_1970_round_down() {
        let transforms = [Transform::Year, Transform::Month, Transform::Day, Transform::Hour];
        assert_eq!(transforms.map(|transform| transform_integer(transform, Primitive::Timestamp, -1)), [Some(-1); 4]);
        assert_eq!(transform_integer(Transform::Month, Primitive::Date, 17_486), Some(574));
        assert_eq!(transform_integer(Transform::Year, Primitive::Date, 30 * CYCLE_DAYS), Some(12_000));
    }

    #[test]
    fn truncation_counts_characters_and_rounds_down() {
        let truncated = apply_transform(Transform::Truncate(2), Primitive::String, Datum::Bytes("éàü".into()));
        assert_eq!(truncated, Some(Datum::Bytes("éà".into())));
        assert_eq!(transform_integer(Transform::Truncate(10), Primitive::Int, -1), Some(-10));
    }

    #[test]
    fn a_result_outside_its_type_is_rejected() {
        assert_eq!(transform_integer(Transform::Hour, Primitive::Timestamp, i64::MAX.into()), None);
        assert_eq!(transform_integer(Transform::Truncate(10), Primitive::Int, i32::MIN.into()), None);
    }
}
