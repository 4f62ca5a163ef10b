//! BigQuery's pages of `{f: [{v}]}` rows as Arrow.

use std::borrow::Cow;

use arrow_schema::{DataType, Field};
use async_trait::async_trait;
use google_cloud_bigquery_v2::model::TableSchema;
use jiff::{SignedDuration, civil::DateTime};
use lakegate_columnar::{RecordBatchSink, TextBatchBuilder, add_source_type, build_text_field, build_timestamp_type};
use lakegate_config::file::ColumnType;
use lakegate_connector::engine::{AsyncEngine, TableDescription, TextType};
use lakegate_core::{Error, Result};
use serde::Deserialize;
use serde_json::Value;

use crate::BigQuery;

#[derive(Deserialize)]
struct Column {
    name: String,
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    mode: String,
    #[serde(default)]
    fields: Vec<Column>,
}

#[async_trait(?Send)]
impl AsyncEngine for BigQuery {
    async fn fetch_result(&self, id: &str, sink: &mut dyn RecordBatchSink) -> Result<()> {
        let mut page = self.fetch_page(id, "").await?;
        let Some(schema) = page.schema.take() else { return Ok(()) };
        let columns = parse_schema(schema)?;
        let (mut rows, mut count, expected_rows) =
            (TextBatchBuilder::new(columns.iter().map(build_field).collect())?, 0, page.total_rows);
        loop {
            for row in &page.rows {
                for (index, column) in columns.iter().enumerate() {
                    let cell = row.get("f").map_or(&Value::Null, |cells| &cells[index]["v"]);
                    rows.push_cell(index, format_cell(cell, column)?.as_deref());
                }
                if rows.is_full() {
                    sink.write(rows.take_batch()?).await?;
                }
            }
            count += page.rows.len() as u64;
            if page.page_token.is_empty() {
                break;
            }
            page = self.fetch_page(id, &page.page_token).await?;
        }
        lakegate_connector::engine::require_all_rows("BigQuery", count, expected_rows)?;
        sink.write(rows.take_batch()?).await
    }

    async fn describe_table(&self, table: &str) -> Result<TableDescription> {
        let table = self.fetch_table(table).await?.unwrap_or_default();
        Ok(match table.schema {
            // A view keeps the schema that it was created with, whatever its tables have now.
            Some(schema) if table.r#type == "VIEW" => {
                TableDescription::Probe(schema.fields.into_iter().map(|field| field.name).collect())
            }
            Some(schema) => TableDescription::Fields(parse_schema(schema)?.iter().map(build_declared_field).collect()),
            None => TableDescription::Probe(Vec::new()),
        })
    }
}

fn parse_schema(schema: TableSchema) -> Result<Vec<Column>> {
    serde_json::to_value(schema.fields).and_then(serde_json::from_value).map_err(Error::internal)
}

/// The field of a stored table's `column`, whose mode says whether it may be NULL.
fn build_declared_field(column: &Column) -> Field {
    build_field(column).with_nullable(column.mode != "REQUIRED")
}

fn build_field(column: &Column) -> Field {
    let field = choose_representation(column);
    let text_type = match column.kind.as_str() {
        _ if lakegate_columnar::get_column_type(&field) != ColumnType::Text => TextType::Plain,
        "STRING" => TextType::Plain,
        "JSON" => TextType::Json,
        "TIME" => TextType::Canonical,
        _ => TextType::Opaque,
    };
    let source_type = if column.mode == "REPEATED" { format!("ARRAY<{}>", column.kind) } else { column.kind.clone() };
    add_source_type(field, "bigquery", &source_type, text_type)
}

fn choose_representation(column: &Column) -> Field {
    let data_type = match column.kind.as_str() {
        _ if column.mode == "REPEATED" => return build_text_field(&column.name, ColumnType::Array),
        "RECORD" | "STRUCT" => return build_text_field(&column.name, ColumnType::Any),
        "BIGNUMERIC" => return build_text_field(&column.name, ColumnType::Decimal),
        "BOOLEAN" | "BOOL" => DataType::Boolean,
        "INTEGER" | "INT64" => DataType::Int64,
        "FLOAT" | "FLOAT64" => DataType::Float64,
        "NUMERIC" => DataType::Decimal128(38, 9),
        "DATE" => DataType::Date32,
        "TIMESTAMP" => build_timestamp_type(true),
        "DATETIME" => build_timestamp_type(false),
        "BYTES" => DataType::Binary,
        _ => DataType::Utf8,
    };
    Field::new(&column.name, data_type, true)
}

fn format_cell<'a>(cell: &'a Value, column: &Column) -> Result<Option<Cow<'a, str>>> {
    Ok(match cell {
        Value::Null => None,
        Value::String(micros) if column.kind == "TIMESTAMP" => {
            // jiff's `Timestamp` ends on 9999-12-30, a day before BigQuery's.
            const EPOCH: DateTime = DateTime::constant(1970, 1, 1, 0, 0, 0, 0);
            let time =
                micros.parse().ok().and_then(|micros| EPOCH.checked_add(SignedDuration::from_micros(micros)).ok());
            let time = time.ok_or_else(|| {
                Error::invalid(format!("column `{}` has a timestamp out of range", column.name))
                    .with_fix("cast it to STRING")
            })?;
            Some(format!("{time}Z").into())
        }
        Value::String(text) => Some(text.into()),
        nested => Some(convert_nested_cell(nested, column)?.to_string().into()),
    })
}

/// An array or a struct as plain JSON. Its scalars stay the strings that BigQuery sent.
fn convert_nested_cell(cell: &Value, column: &Column) -> Result<Value> {
    Ok(match cell {
        Value::Array(items) => {
            items.iter().map(|item| convert_nested_cell(&item["v"], column)).collect::<Result<_>>()?
        }
        Value::Object(_) => {
            let entry = |(index, field): (usize, &Column)| {
                Ok((field.name.clone(), convert_nested_cell(&cell["f"][index]["v"], field)?))
            };
            Value::Object(column.fields.iter().enumerate().map(entry).collect::<Result<_>>()?)
        }
        Value::String(_) => format_cell(cell, column)?.map(Cow::into_owned).into(),
        other => other.clone(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn parse_column(schema: Value) -> Column {
        serde_json::from_value(schema).unwrap()
    }

    #[test]
    fn only_a_required_column_is_not_nullable() {
        let convert = |mode| build_declared_field(&parse_column(json!({"name": "a", "type": "DATE", "mode": mode})));
        assert_eq!(["REQUIRED", "NULLABLE", ""].map(|mode| convert(mode).is_nullable()), [false, true, true]);
    }

    #[test]
    fn repeated_and_bignumeric_columns_are_text() {
        let convert =
            |kind, mode| choose_representation(&parse_column(json!({"name": "a", "type": kind, "mode": mode})));
        assert_eq!(convert("INTEGER", "REPEATED"), build_text_field("a", ColumnType::Array));
        assert_eq!(convert("BIGNUMERIC", ""), build_text_field("a", ColumnType::Decimal));
        assert_eq!(*convert("NUMERIC", "").data_type(), DataType::Decimal128(38, 9));
    }

    #[test]
    fn timestamp_is_read_as_microseconds() {
        let column = parse_column(json!({"name": "a", "type": "TIMESTAMP"}));
        assert_eq!(format_cell(&json!("-1"), &column).unwrap().unwrap(), "1969-12-31T23:59:59.999999Z");
        assert_eq!(format_cell(&json!("253402300799999999"), &column).unwrap().unwrap(), "9999-12-31T23:59:59.999999Z");
        assert_eq!(format_cell(&json!("-62135596800000000"), &column).unwrap().unwrap(), "0001-01-01T00:00:00Z");
        assert!(format_cell(&json!("1.5E9"), &column).is_err());
    }

    #[test]
    fn repeated_record_becomes_plain_json() {
        let fields = json!([{"name": "n", "type": "INTEGER"}, {"name": "s", "type": "STRING"}]);
        let column = parse_column(json!({"name": "a", "type": "RECORD", "mode": "REPEATED", "fields": fields}));
        let cell = json!([{"v": {"f": [{"v": "1"}, {"v": null}]}}]);
        assert_eq!(format_cell(&cell, &column).unwrap().unwrap(), r#"[{"n":"1","s":null}]"#);
    }
}
