//! Everything that differs between SQL engines, with one module per dialect.

mod bigquery;
mod databricks;
mod files;
mod lexical;
mod postgres;
mod trino;

use std::ops::Deref;

use jiff::tz::TimeZone;
use lakegate_core::value::{Scalar, Value};
use serde::{Deserialize, Serialize};

pub use self::lexical::LexicalRules;

/// Identifies a dialect, and dereferences to its [`SqlDialect`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Dialect {
    Postgres,
    Trino,
    Databricks,
    BigQuery,
    /// SQL on files.
    Polars,
}

impl Deref for Dialect {
    type Target = dyn SqlDialect;

    fn deref(&self) -> &Self::Target {
        match self {
            Self::Postgres => &postgres::Postgres,
            Self::Trino => &trino::Trino,
            Self::Databricks => &databricks::Databricks,
            Self::BigQuery => &bigquery::BigQuery,
            Self::Polars => &files::Files,
        }
    }
}

/// The syntax of one engine. No method has a default, so a new dialect must implement each.
///
/// The arguments of the `render_*` methods are SQL that is already quoted.
pub trait SqlDialect {
    /// The optional syntax and capabilities that the engine has.
    fn get_features(&self) -> Features;
    /// The rules of the closest sqlparser dialect, corrected where the engine differs.
    fn get_lexical_rules(&self) -> LexicalRules;
    /// Quotes `name` as one identifier.
    fn quote_identifier(&self, name: &str) -> String;
    /// Quotes `text` as a string literal.
    fn quote_string(&self, text: &str) -> String;
    /// The literal for `utc`, which has the form `2027-01-31 15:00:00`.
    fn render_timestamp(&self, utc: &str) -> String;
    /// The literal for `local`, of the same form, in the type without a zone.
    fn render_local_timestamp(&self, local: &str) -> String;
    /// The marker of the bound parameter at `index`, or `None` if values are written as literals.
    fn render_parameter(&self, index: usize) -> Option<String>;
    /// The SQL for the built-in rules, or `None` if the caller evaluates them without SQL.
    fn get_condition_syntax(&self) -> Option<&dyn ConditionSyntax>;
}

/// The SQL that the built-in rules need. No method has a default.
pub trait ConditionSyntax {
    /// The comma-separated `columns` as one value for `count(DISTINCT …)`.
    fn render_composite_key(&self, columns: &str) -> String;
    /// The name of the session's time zone, or `None` if the session is always in UTC.
    fn render_session_zone(&self) -> Option<&'static str>;
    /// A condition that is true if `column` itself is NULL.
    fn render_is_null(&self, column: &str) -> String;
    /// A condition that is false if the float or decimal `column` is NaN, or `None` if its type has no NaN.
    fn render_not_nan(&self, column: &str, is_float: bool) -> Option<String>;
    /// A condition that is true if `pattern` matches anywhere in `text`.
    fn render_regex_match(&self, text: &str, pattern: &str) -> String;
    /// `column` as the string that a query's result has for it. `type_name` is its type, in lower case.
    fn render_as_text(&self, column: &str, type_name: &str) -> String;
    /// `text` as a number, without an error for the rows in which the condition `is_numeric` is false.
    /// It is a double unless the dialect has [`Features::unbounded_decimals`].
    fn render_as_number(&self, text: &str, is_numeric: &str) -> String;
    /// `text`, which is empty or a small integer, as an integer or NULL.
    fn render_as_integer(&self, text: &str) -> String;
    /// An exact literal for `digits`, which has no exponent.
    fn render_decimal(&self, digits: &str) -> String;
    /// A timestamp `column` as an instant. One without a zone, for which `is_naive` holds, is read in UTC.
    fn render_as_timestamp(&self, column: &str, is_naive: bool) -> String;
    /// `text` with a collation that compares bytes.
    fn render_binary_collation(&self, text: &str) -> String;
}

/// The optional syntax and capabilities of a dialect.
#[derive(Clone, Copy, Debug)]
pub struct Features {
    /// An unquoted table name must be folded to lower case before it is quoted.
    pub lowercase_names: bool,
    /// A dot separates the parts of a table name even inside quotes.
    pub quoted_paths: bool,
    /// One request may hold several statements.
    pub multiple_statements: bool,
    /// A date, or a timestamp without a zone, compares with an instant as a time in UTC.
    pub utc_coercion: bool,
    /// A decimal, and a number literal, can have any number of digits.
    pub unbounded_decimals: bool,
    /// `/` on two integers drops the fraction.
    pub integer_division: bool,
    /// A name that both a table and its column have means the table's row.
    pub row_shadows_column: bool,
    /// Tables are files that the caller registers, not names in a catalog.
    pub file_tables: bool,
}

impl Dialect {
    /// Renders `value` as a typed literal. A time is converted to UTC.
    pub fn render_literal(self, value: &Value) -> String {
        match value {
            Value::Scalar(Scalar::Text(text)) => self.quote_string(text),
            Value::Scalar(scalar) => crate::render_number(&scalar.to_string()),
            Value::Date(date) => format!("DATE '{date}'"),
            Value::Time(time) => {
                self.render_timestamp(&time.with_time_zone(TimeZone::UTC).strftime("%Y-%m-%d %H:%M:%S%.f").to_string())
            }
        }
    }
}

/// Encloses `text` in `quote`, and doubles each `quote` inside it.
fn quote_by_doubling(text: &str, quote: &str) -> String {
    format!("{quote}{}{quote}", text.replace(quote, &quote.repeat(2)))
}

/// Quotes `text` as a string literal with backslash escapes.
fn quote_with_backslashes(text: &str) -> String {
    let escaped = text.replace('\\', "\\\\").replace('\'', "\\'").replace('\n', "\\n").replace('\r', "\\r");
    // Spark substitutes `${…}` even inside literals.
    format!("'{}'", escaped.replace("${", "\\u0024{"))
}

#[cfg(test)]
mod tests {
    use super::{Dialect::*, *};

    #[test]
    fn identifier_escapes_the_quote_of_its_dialect() {
        for dialect in [Postgres, Trino, Polars] {
            assert_eq!(dialect.quote_identifier("a\"b`c"), "\"a\"\"b`c\"");
        }
        assert_eq!(Databricks.quote_identifier("a\"b`c"), "`a\"b``c`");
        assert_eq!(BigQuery.quote_identifier(r"a\b`c"), r"`a\\b\`c`");
    }

    #[test]
    fn postgres_string_has_the_escape_prefix_only_with_a_backslash() {
        assert_eq!(Postgres.quote_string("it's"), "'it''s'");
        assert_eq!(Postgres.quote_string(r"it's\"), r"E'it''s\\'");
    }

    #[test]
    fn standard_string_keeps_backslashes() {
        for dialect in [Trino, Polars] {
            assert_eq!(dialect.quote_string(r"it's\"), r"'it''s\'");
        }
    }

    #[test]
    fn backslash_string_escapes_line_breaks_and_spark_variables() {
        for dialect in [Databricks, BigQuery] {
            assert_eq!(dialect.quote_string("it's\\\r\n${x}"), r"'it\'s\\\r\n\u0024{x}'");
        }
    }

    #[test]
    fn time_literal_is_in_utc() {
        let instant: jiff::Timestamp = "2027-01-31T23:30:00.25Z".parse().unwrap();
        let time = Value::Time(instant.to_zoned_datetime(TimeZone::get("Europe/Berlin").unwrap()));
        for (dialect, expected) in [
            (Postgres, "TIMESTAMPTZ '2027-01-31 23:30:00.25+00'"),
            (Trino, "TIMESTAMP '2027-01-31 23:30:00.25 UTC'"),
            (Databricks, "TIMESTAMP '2027-01-31 23:30:00.25+00:00'"),
            (BigQuery, "TIMESTAMP '2027-01-31 23:30:00.25+00:00'"),
            (Polars, "TIMESTAMP '2027-01-31 23:30:00.25'"),
        ] {
            assert_eq!(dialect.render_literal(&time), expected);
        }
    }
}
