//! A column as rules see it: by the type that it has in its source, however it is stored.

use lakegate_config::file::ColumnType;
use serde::{Deserialize, Serialize};

use crate::is_default;

/// A column that rules can refer to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    pub kind: ColumnType,
    /// A 32-bit float, with which a bound must be compared at that precision.
    pub is_single: bool,
    /// A timestamp without a zone.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_naive: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub text_type: TextType,
    /// The engine's own name for the type, if it is known.
    #[serde(default, skip_serializing_if = "is_default")]
    pub source_type: Option<String>,
    /// Whether its source is Postgres.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_postgres: bool,
    /// The locale of its collation.
    #[serde(skip)]
    pub locale: Locale,
    /// The default locale of its database, which `citext` and literals use.
    #[serde(skip)]
    pub database_locale: Locale,
    /// The column that holds these numbers or times in the format of the text file.
    #[serde(skip)]
    pub as_written: Option<String>,
}

/// What a column that travels as text holds, and so how its values compare.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TextType {
    #[default]
    Plain,
    /// `char(n)`, whose trailing spaces do not count.
    Padded,
    /// `citext`.
    CaseInsensitive,
    Uuid,
    /// The label of an enum. The text does not show its order.
    Label,
    Json,
    /// A time of day as Postgres prints it.
    Time,
    /// An interval as Postgres prints it.
    Interval,
    /// Another type, in which equal values have equal text.
    Canonical,
    /// Another type.
    Opaque,
}

/// How a Postgres collation maps letter case. Later variants differ more from Unicode's default mapping.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Locale {
    /// Not recorded.
    #[default]
    Unknown,
    /// Unicode's full mapping, as in ICU.
    Full,
    /// Unicode's one-to-one mapping, as in libc.
    Simple,
    /// `C` or `POSIX`, in which only ASCII has letters.
    Ascii,
    /// Turkish or Azeri, in which `I` pairs with `ı`, and `İ` with `i`.
    Turkic,
}

impl Column {
    /// A column about which only `kind` is known.
    pub fn new(name: &str, kind: ColumnType) -> Self {
        Self {
            name: name.into(),
            kind,
            is_single: false,
            is_naive: false,
            text_type: TextType::Plain,
            source_type: None,
            is_postgres: false,
            locale: Locale::Unknown,
            database_locale: Locale::Unknown,
            as_written: None,
        }
    }

    /// The name of its type, for messages.
    pub fn format_type(&self) -> String {
        let kind =
            if self.kind == ColumnType::Any { "other".into() } else { lakegate_core::format_variant(&self.kind) };
        self.source_type.clone().unwrap_or(kind)
    }
}
