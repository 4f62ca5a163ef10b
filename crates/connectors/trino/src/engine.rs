//! Trino's JSON pages as Arrow.

use std::borrow::Cow;

use arrow_schema::{DataType, Field};
use async_trait::async_trait;
use futures::future::LocalBoxFuture;
use jiff::{
    civil::DateTime,
    tz::{AmbiguousOffset, TimeZone},
};
use lakegate_columnar::{RecordBatchSink, TextBatchBuilder, add_source_type, build_text_field, build_timestamp_type};
use lakegate_config::file::ColumnType;
use lakegate_connector::engine::{SyncEngine, TableDescription, TextType, WriteControl};
use lakegate_connector::http::Idempotency;
use lakegate_core::{Error, ErrorKind, Result};
use lakegate_sql::Sql;

use crate::{Column, Trino};
use tokio::time::Instant;

#[async_trait(?Send)]
impl SyncEngine for Trino {
    async fn run_query(
        &self,
        sql: &Sql,
        deadline: Instant,
        interrupt: LocalBoxFuture<'_, ()>,
        sink: &mut dyn RecordBatchSink,
    ) -> Result<()> {
        let mut collected: Option<TextBatchBuilder> = None;
        let append_page = async |columns: &[Column], page: crate::Rows| {
            let rows = match &mut collected {
                Some(rows) => rows,
                none => none.insert(TextBatchBuilder::new(
                    columns.iter().map(|column| build_field(&column.name, &column.type_name)).collect(),
                )?),
            };
            let zoned: Vec<bool> = columns
                .iter()
                .map(|column| column.type_name.starts_with("timestamp") && column.type_name.ends_with("time zone"))
                .collect();
            for row in page {
                for (index, cell) in row.iter().enumerate() {
                    let text = cell.as_ref().map(|raw| unquote_json(raw.get())).transpose()?;
                    let text = match text {
                        Some(text) if zoned.get(index) == Some(&true) => {
                            Some(format_instant(&text, &columns[index].name)?.into())
                        }
                        other => other,
                    };
                    rows.push_cell(index, text.as_deref());
                }
                if rows.is_full() {
                    sink.write(rows.take_batch()?).await?;
                }
            }
            Ok(())
        };
        let interrupt = async { drop(tokio::time::timeout_at(deadline, interrupt).await) };
        self.run_statement(&sql.text, Idempotency::Idempotent, interrupt, append_page).await?;
        match collected {
            Some(mut rows) => sink.write(rows.take_batch()?).await,
            None => Ok(()),
        }
    }

    fn defers_commit(&self, _: &Sql) -> Result<bool> {
        Ok(false)
    }

    async fn run_write(&self, sql: &Sql, control: WriteControl<'_>) -> Result<()> {
        let interrupt = async { drop(tokio::time::timeout_at(control.deadline, control.stopped).await) };
        self.run_statement(&sql.text, Idempotency::NonIdempotent, interrupt, async |_, _| Ok(())).await
    }

    async fn describe_table(&self, _: &str, _: Instant) -> Result<TableDescription> {
        Ok(TableDescription::Statement(build_field))
    }

    async fn load_primary_key(&self, _: &str, _: Instant) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
}

fn build_field(name: &str, type_text: &str) -> Field {
    let field = choose_representation(name, type_text);
    let text_type = match type_text.split(['(', ' ']).next().unwrap_or_default() {
        _ if lakegate_columnar::get_column_type(&field) != ColumnType::Text => TextType::Plain,
        // A column of bare NULLs has the type `unknown`.
        "varchar" | "unknown" => TextType::Plain,
        "char" => TextType::Padded,
        "uuid" => TextType::Uuid,
        "json" => TextType::Json,
        "time" if !type_text.ends_with("with time zone") => TextType::Canonical,
        "interval" | "INTERVAL" | "ipaddress" => TextType::Canonical,
        _ => TextType::Opaque,
    };
    add_source_type(field, "trino", &type_text.to_lowercase(), text_type)
}

fn choose_representation(name: &str, type_text: &str) -> Field {
    let data_type = match type_text.split(['(', ' ']).next().unwrap_or_default() {
        "boolean" => DataType::Boolean,
        "tinyint" | "smallint" => DataType::Int16,
        "integer" => DataType::Int32,
        "bigint" => DataType::Int64,
        "real" => DataType::Float32,
        "double" => DataType::Float64,
        "decimal" => match lakegate_columnar::parse_decimal_type(type_text) {
            Some(decimal) => decimal,
            None => return build_text_field(name, ColumnType::Decimal),
        },
        "date" => DataType::Date32,
        "varbinary" => DataType::Binary,
        "timestamp" => {
            let digits = type_text.split(['(', ')']).nth(1).and_then(|digits| digits.parse::<u8>().ok());
            if digits > Some(6) {
                return build_text_field(name, ColumnType::Timestamp);
            }
            build_timestamp_type(type_text.ends_with("with time zone"))
        }
        "array" => return build_text_field(name, ColumnType::Array),
        "map" | "row" => return build_text_field(name, ColumnType::Any),
        _ => DataType::Utf8,
    };
    Field::new(name, data_type, true)
}

/// A string's content, or any other JSON as it was written.
fn unquote_json(json: &str) -> Result<Cow<'_, str>> {
    match json.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(text) if text.contains('\\') => {
            serde_json::from_str::<String>(json).map(Cow::Owned).map_err(Error::internal)
        }
        text => Ok(text.unwrap_or(json).into()),
    }
}

/// `2027-01-31 15:00:00.000 Europe/Paris` in ISO 8601.
fn format_instant(text: &str, column: &str) -> Result<String> {
    let build_ambiguity_error = || {
        ErrorKind::ValueOutOfRange
            .with_message(format!("column `{column}` has a time that its zone's name leaves unclear"))
            .with_fix("select it AT TIME ZONE 'UTC'")
    };
    let (local, zone) = text.rsplit_once(' ').ok_or_else(build_ambiguity_error)?;
    if zone == "UTC" || zone.starts_with(['+', '-']) {
        return Ok(format!("{}{}", local.replacen(' ', "T", 1), zone.replace("UTC", "Z")));
    }
    let (Ok(zone), Ok(local)) = (TimeZone::get(zone), local.parse::<DateTime>()) else {
        return Err(build_ambiguity_error());
    };
    let AmbiguousOffset::Unambiguous { offset } = zone.to_ambiguous_timestamp(local).offset() else {
        return Err(build_ambiguity_error());
    };
    // jiff's `Timestamp` ends on 9999-12-30, and its `DateTime` cannot hold a UTC time in the year 10000.
    Ok(match local.checked_sub(jiff::SignedDuration::from_secs(offset.seconds().into())) {
        Ok(utc) => format!("{utc}Z"),
        Err(_) => format!("{local}{offset}"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn convert_type(type_name: &str) -> Field {
        choose_representation("a", type_name)
    }

    #[test]
    fn types_map_to_arrow() {
        for (name, expected) in [
            ("tinyint", DataType::Int16),
            ("decimal(12, 2)", DataType::Decimal128(12, 2)),
            ("timestamp(3)", build_timestamp_type(false)),
            ("timestamp(6) with time zone", build_timestamp_type(true)),
            ("time(3) with time zone", DataType::Utf8),
        ] {
            assert_eq!(*convert_type(name).data_type(), expected, "{name}");
        }
    }

    #[test]
    fn nanosecond_timestamps_and_arrays_stay_text() {
        assert_eq!(convert_type("timestamp(9)"), build_text_field("a", ColumnType::Timestamp));
        assert_eq!(convert_type("array(integer)"), build_text_field("a", ColumnType::Array));
    }

    #[test]
    fn strings_are_unescaped_and_other_json_is_unchanged() {
        assert_eq!(unquote_json(r#""a\"\n""#).unwrap(), "a\"\n");
        assert_eq!(unquote_json("1.10").unwrap(), "1.10");
        assert_eq!(unquote_json(r#"["a"]"#).unwrap(), r#"["a"]"#);
    }

    #[test]
    fn zoned_timestamp_becomes_iso_8601() {
        let convert = |zone: &str| format_instant(&format!("2027-01-31 15:00:00.000 {zone}"), "a").unwrap();
        assert_eq!(convert("UTC"), "2027-01-31T15:00:00.000Z");
        assert_eq!(convert("-03:30"), "2027-01-31T15:00:00.000-03:30");
        assert_eq!(convert("Europe/Paris"), "2027-01-31T14:00:00Z");
    }

    #[test]
    fn last_day_of_year_9999_is_converted_in_any_zone() {
        let convert = |zone: &str| format_instant(&format!("9999-12-31 23:59:59.999999 {zone}"), "a").unwrap();
        assert_eq!(convert("Europe/Paris"), "9999-12-31T22:59:59.999999Z");
        assert_eq!(convert("America/New_York"), "9999-12-31T23:59:59.999999-05");
    }

    #[test]
    fn ambiguous_local_time_is_an_error() {
        assert_eq!(
            format_instant("2026-10-25 02:30:00.000 Europe/Paris", "a").unwrap_err().kind,
            ErrorKind::ValueOutOfRange
        );
    }
}
