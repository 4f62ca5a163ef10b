//! The field metadata that keeps a column's source type, in record batches and in Parquet files.

use arrow_schema::{DataType, Field};
use lakegate_config::file::ColumnType;
use lakegate_core::{format_variant, to_json};
use lakegate_state::column::{Column, Locale, TextType};

/// The [`ColumnType`] of a column that travels as text because no Parquet type holds it exactly.
const TYPE_KEY: &str = "lakegate:type";
const ENGINE_KEY: &str = "lakegate:source";
const SOURCE_TYPE_KEY: &str = "lakegate:source_type";
const TEXT_TYPE_KEY: &str = "lakegate:text_type";
const LOCALE_KEY: &str = "lakegate:locale";
const DATABASE_LOCALE_KEY: &str = "lakegate:database_locale";

/// A text column whose values have the type `logical_type`.
pub fn build_text_field(name: &str, logical_type: ColumnType) -> Field {
    let mut field = Field::new(name, DataType::Utf8, true);
    if logical_type != ColumnType::Text {
        field.metadata_mut().insert(TYPE_KEY.to_owned(), to_json(&logical_type));
    }
    field
}

/// Records that `field` has the type `source_type` in `engine`, such as `postgres`, and what its text holds.
pub fn add_source_type(mut field: Field, engine: &str, source_type: &str, text_type: TextType) -> Field {
    let metadata = field.metadata_mut();
    metadata.insert(ENGINE_KEY.to_owned(), engine.to_owned());
    metadata.insert(SOURCE_TYPE_KEY.to_owned(), source_type.to_owned());
    if text_type != TextType::Plain {
        metadata.insert(TEXT_TYPE_KEY.to_owned(), format_variant(&text_type));
    }
    field
}

/// Records the `locale` of the collation of `field`, and the default one of its database.
pub fn add_locales(field: &mut Field, locale: Locale, database_locale: Locale) {
    field.metadata_mut().insert(LOCALE_KEY.to_owned(), format_variant(&locale));
    field.metadata_mut().insert(DATABASE_LOCALE_KEY.to_owned(), format_variant(&database_locale));
}

/// The logical type of `field`: from its metadata, or else from its Arrow type.
pub fn get_column_type(field: &Field) -> ColumnType {
    let declared = field.metadata().get(TYPE_KEY).and_then(|name| serde_json::from_str(name).ok());
    declared.unwrap_or_else(|| convert_data_type(field.data_type()))
}

fn convert_data_type(data_type: &DataType) -> ColumnType {
    match data_type {
        DataType::Dictionary(_, values) => convert_data_type(values),
        integer if integer.is_integer() => ColumnType::Integer,
        float if float.is_floating() => ColumnType::Float,
        number if number.is_numeric() => ColumnType::Decimal,
        DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View => ColumnType::Text,
        DataType::Boolean => ColumnType::Boolean,
        DataType::Date32 | DataType::Date64 => ColumnType::Date,
        DataType::Timestamp(..) => ColumnType::Timestamp,
        DataType::Binary | DataType::LargeBinary | DataType::BinaryView => ColumnType::Binary,
        DataType::List(_) | DataType::LargeList(_) => ColumnType::Array,
        _ => ColumnType::Any,
    }
}

/// `field` as rules see it.
pub fn describe_column(field: &Field) -> Column {
    let (metadata, kind) = (field.metadata(), get_column_type(field));
    // A later release can add a text type, about which this one knows nothing.
    let parse_text_type = |name: &String| serde_json::from_value(name.as_str().into()).unwrap_or(TextType::Opaque);
    let parse_locale = |key| serde_json::from_value(metadata.get(key)?.as_str().into()).ok();
    let arrow_type = (kind == ColumnType::Any && !field.data_type().is_string()).then(|| field.data_type().to_string());
    Column {
        is_single: *field.data_type() == DataType::Float32,
        is_naive: matches!(field.data_type(), DataType::Timestamp(_, None))
            // Trino's timestamps finer than microseconds travel as text.
            || (kind == ColumnType::Timestamp
                && field.data_type().is_string()
                && metadata.get(SOURCE_TYPE_KEY).is_some_and(|name| !name.ends_with("time zone"))),
        text_type: metadata.get(TEXT_TYPE_KEY).map(parse_text_type).unwrap_or_default(),
        source_type: metadata.get(SOURCE_TYPE_KEY).cloned().or(arrow_type),
        is_postgres: metadata.get(ENGINE_KEY).is_some_and(|engine| engine == "postgres"),
        locale: parse_locale(LOCALE_KEY).unwrap_or_default(),
        database_locale: parse_locale(DATABASE_LOCALE_KEY).unwrap_or_default(),
        ..Column::new(field.name(), kind)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_field_keeps_its_logical_type() {
        assert_eq!(get_column_type(&build_text_field("a", ColumnType::Decimal)), ColumnType::Decimal);
        assert!(build_text_field("a", ColumnType::Text).metadata().is_empty());
    }

    #[test]
    fn source_type_is_read_back() {
        let field = add_source_type(build_text_field("a", ColumnType::Text), "postgres", "bpchar(4)", TextType::Padded);
        let column = describe_column(&field);
        assert_eq!(
            (column.format_type().as_str(), column.text_type, column.is_postgres),
            ("bpchar(4)", TextType::Padded, true)
        );
    }

    #[test]
    fn dictionary_has_the_type_of_its_values() {
        let field = Field::new_dictionary("a", DataType::Int8, DataType::Int64, true);
        assert_eq!(get_column_type(&field), ColumnType::Integer);
    }
}
