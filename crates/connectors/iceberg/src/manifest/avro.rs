//! Avro files as Iceberg uses them: every field has an id, and an optional one is a union with null.

use apache_avro::{Codec, DeflateSettings, Reader, Schema, Writer, types::Value};
use lakegate_core::{Error, Result};
use serde_json::{Value as Json, json};

/// A decoded record. Its fields are taken by name, so that those of any writer are read.
pub struct Record(Vec<(String, Value)>);

impl Record {
    pub fn from_value(value: Value) -> Self {
        Self(if let Value::Record(fields) = value { fields } else { Vec::new() })
    }

    /// `Null` if the field is missing.
    pub fn take_value(&mut self, name: &str) -> Value {
        let field = self.0.iter_mut().find(|(field_name, _)| field_name == name);
        field.map_or(Value::Null, |(_, value)| unwrap_union(std::mem::replace(value, Value::Null)))
    }

    pub fn take_integer(&mut self, name: &str) -> Option<i64> {
        convert_integer(&self.take_value(name))
    }

    pub fn take_text(&mut self, name: &str) -> Option<String> {
        if let Value::String(text) = self.take_value(name) { Some(text) } else { None }
    }

    pub fn take_bytes(&mut self, name: &str) -> Option<Vec<u8>> {
        if let Value::Bytes(bytes) = self.take_value(name) { Some(bytes) } else { None }
    }

    pub fn take_items(&mut self, name: &str) -> impl Iterator<Item = Value> + use<> {
        if let Value::Array(items) = self.take_value(name) { items } else { Vec::new() }.into_iter()
    }

    /// A map with integer keys, which Avro stores as an array of records.
    pub fn take_map<T>(&mut self, name: &str, take: fn(&mut Self, &str) -> Option<T>) -> Vec<(i32, T)> {
        let take_entry = |mut entry: Self| Some((entry.take_integer("key")? as i32, take(&mut entry, "value")?));
        self.take_items(name).map(Self::from_value).filter_map(take_entry).collect()
    }

    pub fn into_values(self) -> impl Iterator<Item = Value> {
        self.0.into_iter().map(|(_, value)| unwrap_union(value))
    }
}

fn unwrap_union(value: Value) -> Value {
    if let Value::Union(_, inner) = value { *inner } else { value }
}

pub fn convert_integer(value: &Value) -> Option<i64> {
    use Value::*;
    match value {
        Int(number) | Date(number) => Some((*number).into()),
        Long(number) | TimestampMicros(number) | LocalTimestampMicros(number) => Some(*number),
        _ => None,
    }
}

/// Decodes each record of the file at `path`. `convert` gives `None` for one that lacks a required field.
pub fn decode_file<T>(path: &str, bytes: &[u8], mut convert: impl FnMut(Record) -> Option<T>) -> Result<Vec<T>> {
    let build_error = |cause: &dyn std::fmt::Display| Error::invalid(format!("cannot read {path}: {cause}"));
    let decode_record = |value: apache_avro::AvroResult<Value>| {
        let record = Record::from_value(value.map_err(|error| build_error(&error))?);
        convert(record).ok_or_else(|| build_error(&"it lacks a field of Iceberg's format version 2"))
    };
    Reader::new(bytes).map_err(|error| build_error(&error))?.map(decode_record).collect()
}

/// A file of `records`, with `metadata` in its header.
pub fn encode_file(
    schema: &Json,
    metadata: Vec<(&str, String)>,
    records: impl Iterator<Item = Value>,
) -> Result<Vec<u8>> {
    let encode = || {
        let parsed = Schema::parse_str(&schema.to_string())?;
        // The library would leave Iceberg's `adjust-to-utc` out of the header's schema.
        let metadata = metadata.into_iter().chain([("avro.schema", schema.to_string())]);
        let metadata = metadata.map(|(key, value)| (key.to_owned(), Value::Bytes(value.into()))).collect();
        let builder = Writer::builder().schema(&parsed).writer(Vec::new()).user_metadata(metadata);
        let mut writer = builder.codec(Codec::Deflate(DeflateSettings::default())).build()?;
        for record in records {
            writer.unvalidated_append_value(record)?;
        }
        writer.into_inner()
    };
    encode().map_err(|error| Error::internal(format!("cannot write Avro: {error}")))
}

pub fn build_record<const N: usize>(fields: [(&str, Value); N]) -> Value {
    Value::Record(fields.map(|(name, value)| (name.to_owned(), value)).into())
}

pub fn build_optional(value: Option<impl Into<Value>>) -> Value {
    value.map_or(Value::Union(0, Value::Null.into()), |value| Value::Union(1, value.into().into()))
}

/// An optional array, which is null if it has no item.
pub fn build_array(items: impl Iterator<Item = Value>) -> Value {
    let items: Vec<Value> = items.collect();
    build_optional((!items.is_empty()).then_some(Value::Array(items)))
}

pub fn build_map<T: Clone + Into<Value>>(entries: &[(i32, T)]) -> Value {
    build_array(
        entries.iter().map(|(key, value)| build_record([("key", Value::Int(*key)), ("value", value.clone().into())])),
    )
}

pub fn define_field(id: i32, name: &str, kind: impl Into<Json>) -> Json {
    json!({"name": name, "type": kind.into(), "field-id": id})
}

pub fn define_optional(id: i32, name: &str, kind: impl Into<Json>) -> Json {
    json!({"name": name, "type": ["null", kind.into()], "default": null, "field-id": id})
}

pub fn define_record(name: &str, fields: Vec<Json>) -> Json {
    json!({"type": "record", "name": name, "fields": fields})
}

/// An optional array, whose element has the id after `id`.
pub fn define_array(id: i32, name: &str, element: impl Into<Json>) -> Json {
    define_optional(id, name, json!({"type": "array", "items": element.into(), "element-id": id + 1}))
}

/// An optional map, whose value has the id after `key_id`.
pub fn define_map(id: i32, name: &str, key_id: i32, value_type: &str) -> Json {
    let fields = vec![define_field(key_id, "key", "int"), define_field(key_id + 1, "value", value_type)];
    let entry = define_record(&format!("k{key_id}_v{}", key_id + 1), fields);
    define_optional(id, name, json!({"type": "array", "items": entry, "logicalType": "map"}))
}
