//! Single values: partition values, and the bounds of columns.

use arrow_array::{Array, cast::AsArray, types::*};
use arrow_schema::DataType;
use parquet::file::statistics::Statistics;
use serde::{Deserialize, Serialize};

use crate::schema::Primitive;

/// A value of any type but a float. Two of one type compare as Iceberg orders that type.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Datum {
    /// A boolean, an integer, a date, a timestamp, or the unscaled value of a decimal.
    Integer(i128),
    /// Text or binary.
    Bytes(Vec<u8>),
}

impl Datum {
    /// `None` for NULL, a float or a list.
    pub fn from_array(array: &dyn Array, row: usize) -> Option<Self> {
        if array.is_null(row) {
            return None;
        }
        Some(Self::Integer(match array.data_type() {
            DataType::Boolean => array.as_boolean().value(row).into(),
            DataType::Int16 => array.as_primitive::<Int16Type>().value(row).into(),
            DataType::Int32 => array.as_primitive::<Int32Type>().value(row).into(),
            DataType::Int64 => array.as_primitive::<Int64Type>().value(row).into(),
            DataType::Decimal128(..) => array.as_primitive::<Decimal128Type>().value(row),
            DataType::Date32 => array.as_primitive::<Date32Type>().value(row).into(),
            DataType::Timestamp(..) => array.as_primitive_opt::<TimestampMicrosecondType>()?.value(row).into(),
            DataType::Utf8 => return Some(Self::Bytes(array.as_string::<i32>().value(row).into())),
            DataType::Binary => return Some(Self::Bytes(array.as_binary::<i32>().value(row).into())),
            _ => return None,
        }))
    }

    /// Decodes a bound of a manifest. It may have been written before `kind` was widened.
    pub fn from_bound(bytes: &[u8], kind: Primitive) -> Option<Self> {
        use Primitive::*;
        match kind {
            Boolean | Int | Long | Date | Timestamp | Timestamptz => {
                Self::from_big_endian(&bytes.iter().rev().copied().collect::<Vec<_>>())
            }
            Decimal(..) => Self::from_big_endian(bytes),
            String | Binary => Some(Self::Bytes(bytes.into())),
            Float | Double => None,
        }
    }

    /// Decodes two's complement of at most 16 bytes.
    pub fn from_big_endian(bytes: &[u8]) -> Option<Self> {
        let mut extended = [if *bytes.first()? >= 0x80 { 0xff } else { 0 }; 16];
        extended[16_usize.checked_sub(bytes.len())?..].copy_from_slice(bytes);
        Some(Self::Integer(i128::from_be_bytes(extended)))
    }

    /// The lower and the upper bound of a Parquet column of the type `kind`, if they can be trusted.
    pub fn from_statistics(statistics: &Statistics, kind: Primitive) -> Option<(Self, Self)> {
        fn convert_pair<T: Copy + Into<i128>>(min: Option<&T>, max: Option<&T>) -> Option<(Datum, Datum)> {
            Some((Datum::Integer((*min?).into()), Datum::Integer((*max?).into())))
        }
        match statistics {
            Statistics::Boolean(values) => convert_pair(values.min_opt(), values.max_opt()),
            Statistics::Int32(values) => convert_pair(values.min_opt(), values.max_opt()),
            Statistics::Int64(values) => convert_pair(values.min_opt(), values.max_opt()),
            // Old writers compared bytes as signed.
            Statistics::ByteArray(_) | Statistics::FixedLenByteArray(_) if !statistics.is_min_max_deprecated() => {
                Self::from_bound(statistics.min_bytes_opt()?, kind)
                    .zip(Self::from_bound(statistics.max_bytes_opt()?, kind))
            }
            _ => None,
        }
    }

    /// Iceberg's binary form of a value of the type `kind`.
    pub fn to_bound(&self, kind: Primitive) -> Vec<u8> {
        match (self, kind) {
            (Self::Bytes(bytes), _) => bytes.clone(),
            (Self::Integer(value), Primitive::Boolean) => value.to_le_bytes()[..1].into(),
            (Self::Integer(value), Primitive::Int | Primitive::Date) => value.to_le_bytes()[..4].into(),
            (Self::Integer(value), Primitive::Decimal(..)) => {
                let sign_bit_count = if *value < 0 { value.leading_ones() } else { value.leading_zeros() };
                value.to_be_bytes()[(sign_bit_count as usize - 1) / 8..].into()
            }
            (Self::Integer(value), _) => value.to_le_bytes()[..8].into(),
        }
    }

    /// A number that does not decrease as the value increases.
    pub fn to_rank(&self) -> u128 {
        match self {
            Self::Integer(value) => value.cast_unsigned() ^ (1 << 127),
            Self::Bytes(bytes) => {
                u128::from_be_bytes(std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0)))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_decimal_bound_has_the_fewest_bytes_that_keep_its_sign() {
        let kind = Primitive::Decimal(38, 0);
        for (value, expected) in
            [(0, &[0][..]), (127, &[0x7f]), (128, &[0, 0x80]), (-128, &[0x80]), (-129, &[0xff, 0x7f])]
        {
            assert_eq!(Datum::Integer(value).to_bound(kind), expected);
            assert_eq!(Datum::from_bound(expected, kind), Some(Datum::Integer(value)));
        }
    }

    #[test]
    fn the_bound_of_an_int_is_read_after_its_column_became_a_long() {
        let bound = Datum::Integer(-5).to_bound(Primitive::Int);
        assert_eq!(Datum::from_bound(&bound, Primitive::Long), Some(Datum::Integer(-5)));
    }

    #[test]
    fn ranks_keep_the_order_of_values() {
        assert!([i128::MIN, -1, 0, 1, i128::MAX].map(|value| Datum::Integer(value).to_rank()).is_sorted());
        let texts = ["", "a", "aaaaaaaaaaaaaaaaa", "aaaaaaaaaaaaaaaab", "b", "é"];
        assert!(texts.map(|text| Datum::Bytes(text.into()).to_rank()).is_sorted());
    }
}
