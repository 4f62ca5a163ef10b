//! Maps other tools' column types to the type families of the `schema` rule.

use indexmap::IndexMap;
use lakegate_config::file::ColumnType;
use lakegate_core::Error;

use crate::model::{Measure, Translation};

/// The family of the SQL, pandas or Spark type `name`, such as `varchar(20)`.
pub fn find_type_family(name: &str) -> Option<ColumnType> {
    let name = name.to_lowercase();
    if name.ends_with("[]") {
        return Some(ColumnType::Array);
    }
    let base = name.split(['(', '[', '<']).next().unwrap_or_default().trim();
    Some(match base.strip_suffix("type").unwrap_or(base) {
        "int" | "integer" | "bigint" | "smallint" | "tinyint" | "int2" | "int4" | "int8" | "int16" | "int32"
        | "int64" | "long" | "short" | "serial" | "bigserial" | "smallserial" => ColumnType::Integer,
        "decimal" | "numeric" | "bignumeric" => ColumnType::Decimal,
        "float" | "float4" | "float8" | "float32" | "float64" | "real" | "double" | "double precision"
        | "double_precision" => ColumnType::Float,
        "text" | "varchar" | "nvarchar" | "char" | "bpchar" | "character" | "character varying" | "string" | "str"
        | "uuid" => ColumnType::Text,
        "bool" | "boolean" => ColumnType::Boolean,
        "date" => ColumnType::Date,
        "timestamp"
        | "timestamptz"
        | "timestamp with time zone"
        | "timestamp without time zone"
        | "timestamp_ntz"
        | "datetime"
        | "datetime64" => ColumnType::Timestamp,
        "bytea" | "binary" | "varbinary" | "bytes" => ColumnType::Binary,
        "array" => ColumnType::Array,
        _ => return None,
    })
}

/// Requires each of `columns`, with its type if it has one. What a type family cannot tell apart is an omission.
pub fn translate_columns(columns: impl IntoIterator<Item = (String, Option<String>)>) -> Translation {
    let (mut families, mut widened, mut unknown) = (IndexMap::new(), Vec::new(), Vec::new());
    for (name, type_name) in columns {
        let family = type_name.as_deref().and_then(find_type_family);
        match (family, type_name) {
            (Some(ColumnType::Boolean | ColumnType::Date), _) | (_, None) => {}
            (Some(_), Some(type_name)) => widened.push(format!("{name} {type_name}")),
            (None, Some(type_name)) => unknown.push(format!("{name} {type_name}")),
        }
        let entry = families.entry(name).or_insert(ColumnType::Any);
        *entry = family.unwrap_or(*entry);
    }
    let mut translation = Translation::from(Measure::Schema(families));
    if !widened.is_empty() {
        let message = format!("`schema` accepts any width or variant of these types: {}", widened.join(", "));
        translation.omissions.push(Error::invalid(message));
    }
    translation.omissions.extend(build_unknown_types_error(&unknown));
    translation
}

/// The omission for `columns` whose types have no family, if there are any.
pub fn build_unknown_types_error(columns: &[String]) -> Option<Error> {
    let message = format!("`schema` lacks these types, and only requires the columns: {}", columns.join(", "));
    (!columns.is_empty()).then(|| Error::invalid(message))
}

/// Requires each of `names`, with any type. `is_exact` is for a check that also forbids other columns or orders.
pub fn translate_column_names(names: Vec<String>, is_exact: bool) -> Translation {
    let mut translation = translate_columns(names.into_iter().map(|name| (name, None)));
    translation.omissions.extend(is_exact.then(build_extra_columns_error));
    translation
}

/// The omission for a check that forbids extra or reordered columns.
pub fn build_extra_columns_error() -> Error {
    Error::invalid("`schema` accepts extra columns, and any order of columns")
}
