//! The PostgreSQL dialect.

use sqlparser::dialect::PostgreSqlDialect;

use super::{ConditionSyntax, Features, LexicalRules, SqlDialect, quote_by_doubling};

pub(super) struct Postgres;

impl SqlDialect for Postgres {
    fn get_features(&self) -> Features {
        Features {
            lowercase_names: true,
            quoted_paths: false,
            multiple_statements: true,
            utc_coercion: true,
            unbounded_decimals: true,
            integer_division: true,
            row_shadows_column: false,
            file_tables: false,
        }
    }

    fn get_lexical_rules(&self) -> LexicalRules {
        LexicalRules {
            dollar_quoted_strings: true,
            escape_prefix: Some("e"),
            ..LexicalRules::from_dialect(&PostgreSqlDialect {})
        }
    }

    fn quote_identifier(&self, name: &str) -> String {
        quote_by_doubling(name, "\"")
    }

    fn quote_string(&self, text: &str) -> String {
        let quoted = quote_by_doubling(text, "'");
        // An `E` string does not depend on `standard_conforming_strings`.
        if text.contains('\\') { format!("E{}", quoted.replace('\\', "\\\\")) } else { quoted }
    }

    fn render_timestamp(&self, utc: &str) -> String {
        format!("TIMESTAMPTZ '{utc}+00'")
    }

    fn render_local_timestamp(&self, local: &str) -> String {
        format!("TIMESTAMP '{local}'")
    }

    fn render_parameter(&self, _index: usize) -> Option<String> {
        None
    }

    fn get_condition_syntax(&self) -> Option<&dyn ConditionSyntax> {
        Some(self)
    }
}

impl ConditionSyntax for Postgres {
    fn render_composite_key(&self, columns: &str) -> String {
        format!("ROW({columns})")
    }

    fn render_session_zone(&self) -> Option<&'static str> {
        None
    }

    fn render_is_null(&self, column: &str) -> String {
        // IS NULL is also true of a record whose fields are all NULL.
        format!("num_nulls({column}) = 1")
    }

    fn render_not_nan(&self, column: &str, _is_float: bool) -> Option<String> {
        // A `numeric` can be NaN too.
        Some(format!("{column} <> 'NaN'"))
    }

    fn render_regex_match(&self, text: &str, pattern: &str) -> String {
        format!("{text} ~ {pattern}")
    }

    fn render_as_text(&self, column: &str, _type_name: &str) -> String {
        // The text family includes enums and UUIDs, which need the cast.
        format!("CAST({column} AS varchar)")
    }

    fn render_as_number(&self, text: &str, is_numeric: &str) -> String {
        format!("CASE WHEN {is_numeric} THEN CAST({text} AS numeric) END")
    }

    fn render_as_integer(&self, text: &str) -> String {
        format!("CAST(nullif({text}, '') AS integer)")
    }

    fn render_decimal(&self, digits: &str) -> String {
        crate::render_number(digits)
    }

    fn render_as_timestamp(&self, column: &str, _is_naive: bool) -> String {
        column.into()
    }

    fn render_binary_collation(&self, text: &str) -> String {
        format!("{text} COLLATE \"C\"")
    }
}
