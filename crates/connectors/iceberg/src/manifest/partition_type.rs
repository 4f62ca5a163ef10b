//! The Avro form of the partition values of one spec.

use apache_avro::types::Value;
use lakegate_core::{Error, Result};
use serde_json::{Value as Json, json};

use super::avro::{Record, build_optional, build_record, convert_integer, define_optional, define_record};
use crate::{
    datum::Datum,
    partition::{Partition, PartitionField, PartitionSpec, get_result_type},
    schema::{Primitive, Schema},
};

/// A spec with the type of each of its fields.
pub struct PartitionType<'a> {
    pub spec: &'a PartitionSpec,
    /// The newest one that has every source column of the spec.
    pub schema: &'a Schema,
    types: Vec<Primitive>,
}

impl<'a> PartitionType<'a> {
    /// `schemas` are those of the table, newest first.
    pub fn resolve(spec: &'a PartitionSpec, mut schemas: impl Iterator<Item = &'a Schema>) -> Result<Self> {
        let resolve_in = |schema: &'a Schema| {
            let find_type = |field: &PartitionField| {
                let source = schema.fields.iter().find(|column| column.id == field.source_id)?.kind.as_primitive()?;
                if field.transform == "void" { Some(source) } else { get_result_type(field.parse_transform()?, source) }
            };
            Some(Self { spec, schema, types: spec.fields.iter().map(find_type).collect::<Option<_>>()? })
        };
        schemas.find_map(resolve_in).ok_or_else(|| {
            Error::invalid(format!(
                "the partition spec {} has a type or transform that Lakegate does not handle",
                spec.spec_id
            ))
            .with_fix("load into another table")
        })
    }

    pub fn define_record(&self) -> Json {
        let define = |(field, kind): (&PartitionField, &Primitive)| {
            define_optional(field.field_id, &format_avro_name(&field.name), define_type(*kind, field.field_id))
        };
        define_record("r102", self.spec.fields.iter().zip(&self.types).map(define).collect())
    }

    pub fn encode_partition(&self, partition: &Partition) -> Value {
        let fields = self.spec.fields.iter().zip(&self.types).zip(partition).map(|((field, kind), datum)| {
            (format_avro_name(&field.name), build_optional(datum.as_ref().map(|datum| encode_datum(datum, *kind))))
        });
        Value::Record(fields.collect())
    }

    /// The range of each field among `partitions`, as a manifest list has it.
    pub fn summarize<'p>(&self, partitions: impl Iterator<Item = &'p Partition> + Clone) -> Value {
        build_summaries(self.types.iter().enumerate().map(|(index, kind)| {
            let values = || partitions.clone().map(|partition| partition[index].as_ref());
            let encode_bound = |datum: Option<&Datum>| build_optional(datum.map(|datum| datum.to_bound(*kind)));
            build_record([
                ("contains_null", values().any(|value| value.is_none()).into()),
                ("contains_nan", build_optional(Some(false))),
                ("lower_bound", encode_bound(values().flatten().min())),
                ("upper_bound", encode_bound(values().flatten().max())),
            ])
        }))
    }
}

/// The `partitions` of a manifest. Trino cannot list a manifest that has null in place of an empty array.
pub fn build_summaries(summaries: impl Iterator<Item = Value>) -> Value {
    build_optional(Some(Value::Array(summaries.collect())))
}

/// A value of a type that [`PartitionType::resolve`] rejects is decoded as NULL, and so is never written again.
pub fn decode_partition(value: Value) -> Partition {
    let decode_datum = |value| match value {
        Value::Boolean(value) => Some(Datum::Integer(value.into())),
        Value::String(text) => Some(Datum::Bytes(text.into())),
        Value::Bytes(bytes) => Some(Datum::Bytes(bytes)),
        Value::Decimal(decimal) => Datum::from_big_endian(&Vec::try_from(decimal).ok()?),
        other => convert_integer(&other).map(|number| Datum::Integer(number.into())),
    };
    Record::from_value(value).into_values().map(decode_datum).collect()
}

fn encode_datum(datum: &Datum, kind: Primitive) -> Value {
    match (datum, kind) {
        // Avro encodes text as it encodes bytes.
        (Datum::Bytes(bytes), Primitive::String) => String::from_utf8_lossy(bytes).into_owned().into(),
        (Datum::Bytes(bytes), _) => Value::Bytes(bytes.clone()),
        (Datum::Integer(value), Primitive::Boolean) => Value::Boolean(*value != 0),
        (Datum::Integer(value), Primitive::Decimal(precision, _)) => {
            let size = count_decimal_bytes(precision);
            Value::Fixed(size, value.to_be_bytes()[16 - size..].into())
        }
        (Datum::Integer(value), Primitive::Int | Primitive::Date) => Value::Int(*value as i32),
        (Datum::Integer(value), _) => Value::Long(*value as i64),
    }
}

fn define_type(kind: Primitive, field_id: i32) -> Json {
    use Primitive::*;
    match kind {
        Boolean | Int | Long | Float | Double | String => kind.to_string().into(),
        Binary => "bytes".into(),
        Date => json!({"type": "int", "logicalType": "date"}),
        Timestamp | Timestamptz => {
            json!({"type": "long", "logicalType": "timestamp-micros", "adjust-to-utc": kind == Timestamptz})
        }
        Decimal(precision, scale) => json!({
            "type": "fixed", "name": format!("decimal_{field_id}"), "size": count_decimal_bytes(precision),
            "logicalType": "decimal", "precision": precision, "scale": scale,
        }),
    }
}

fn count_decimal_bytes(precision: u8) -> usize {
    (10_u128.pow(precision.into()).ilog2() as usize + 1) / 8 + 1
}

/// Escapes the characters that an Avro name cannot have, as Iceberg's other writers do.
fn format_avro_name(name: &str) -> String {
    let escape = |(index, character): (usize, char)| match character {
        '0'..='9' if index == 0 => format!("_{character}"),
        'a'..='z' | 'A'..='Z' | '0'..='9' | '_' => character.into(),
        _ => format!("_x{:X}", u32::from(character)),
    };
    name.chars().enumerate().map(escape).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_decimal_has_the_fewest_bytes_that_hold_its_precision() {
        assert_eq!([1, 2, 3, 9, 10, 18, 19, 38].map(count_decimal_bytes), [1, 1, 2, 4, 5, 8, 9, 16]);
    }
}
