//! The Trino dialect.

use sqlparser::dialect::AnsiDialect;

use super::{ConditionSyntax, Features, LexicalRules, SqlDialect, quote_by_doubling};

pub(super) struct Trino;

impl SqlDialect for Trino {
    fn get_features(&self) -> Features {
        Features {
            lowercase_names: false,
            quoted_paths: false,
            multiple_statements: false,
            utc_coercion: true,
            unbounded_decimals: false,
            integer_division: true,
            row_shadows_column: false,
            file_tables: false,
        }
    }

    fn get_lexical_rules(&self) -> LexicalRules {
        LexicalRules { nested_comments: false, ..LexicalRules::from_dialect(&AnsiDialect {}) }
    }

    fn quote_identifier(&self, name: &str) -> String {
        quote_by_doubling(name, "\"")
    }

    fn quote_string(&self, text: &str) -> String {
        quote_by_doubling(text, "'")
    }

    fn render_timestamp(&self, utc: &str) -> String {
        format!("TIMESTAMP '{utc} UTC'")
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

impl ConditionSyntax for Trino {
    fn render_composite_key(&self, columns: &str) -> String {
        format!("ROW({columns})")
    }

    fn render_session_zone(&self) -> Option<&'static str> {
        None
    }

    fn render_is_null(&self, column: &str) -> String {
        format!("{column} IS NULL")
    }

    fn render_not_nan(&self, column: &str, is_float: bool) -> Option<String> {
        is_float.then(|| format!("NOT is_nan({column})"))
    }

    fn render_regex_match(&self, text: &str, pattern: &str) -> String {
        format!("regexp_like({text}, {pattern})")
    }

    fn render_as_text(&self, column: &str, type_name: &str) -> String {
        match type_name {
            "json" | "array" | "map" | "row" => format!("json_format(CAST({column} AS json))"),
            _ => format!("CAST({column} AS varchar)"),
        }
    }

    fn render_as_number(&self, text: &str, _is_numeric: &str) -> String {
        format!("TRY_CAST({text} AS DOUBLE)")
    }

    fn render_as_integer(&self, text: &str) -> String {
        format!("TRY_CAST({text} AS integer)")
    }

    fn render_decimal(&self, digits: &str) -> String {
        format!("DECIMAL '{digits}'")
    }

    fn render_as_timestamp(&self, column: &str, _is_naive: bool) -> String {
        column.into()
    }

    fn render_binary_collation(&self, text: &str) -> String {
        text.into()
    }
}
