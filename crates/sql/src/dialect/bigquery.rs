//! The BigQuery dialect (GoogleSQL).

use sqlparser::dialect::BigQueryDialect;

use super::{ConditionSyntax, Features, LexicalRules, SqlDialect, quote_with_backslashes};

pub(super) struct BigQuery;

impl SqlDialect for BigQuery {
    fn get_features(&self) -> Features {
        Features {
            lowercase_names: false,
            quoted_paths: true,
            multiple_statements: true,
            utc_coercion: false,
            unbounded_decimals: false,
            integer_division: false,
            row_shadows_column: true,
            file_tables: false,
        }
    }

    fn get_lexical_rules(&self) -> LexicalRules {
        LexicalRules { name_escapes: true, ..LexicalRules::from_dialect(&BigQueryDialect {}) }
    }

    fn quote_identifier(&self, name: &str) -> String {
        format!("`{}`", name.replace('\\', "\\\\").replace('`', "\\`").replace('\n', "\\n").replace('\r', "\\r"))
    }

    fn quote_string(&self, text: &str) -> String {
        quote_with_backslashes(text)
    }

    fn render_timestamp(&self, utc: &str) -> String {
        format!("TIMESTAMP '{utc}+00:00'")
    }

    fn render_local_timestamp(&self, local: &str) -> String {
        format!("DATETIME '{local}'")
    }

    fn render_parameter(&self, index: usize) -> Option<String> {
        Some(format!("@p{index}"))
    }

    fn get_condition_syntax(&self) -> Option<&dyn ConditionSyntax> {
        Some(self)
    }
}

impl ConditionSyntax for BigQuery {
    fn render_composite_key(&self, columns: &str) -> String {
        format!("TO_JSON_STRING(STRUCT({columns}))")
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
        format!("REGEXP_CONTAINS({text}, {pattern})")
    }

    fn render_as_text(&self, column: &str, type_name: &str) -> String {
        match type_name {
            "json" | "record" | "struct" | "array" => format!("TO_JSON_STRING({column})"),
            "geography" => format!("ST_ASTEXT({column})"),
            // A cast can give three fractional digits, and a result has six or none.
            "time" => format!("REPLACE(FORMAT_TIME('%H:%M:%E6S', {column}), '.000000', '')"),
            _ => format!("CAST({column} AS STRING)"),
        }
    }

    fn render_as_number(&self, text: &str, _is_numeric: &str) -> String {
        format!("SAFE_CAST({text} AS FLOAT64)")
    }

    fn render_as_integer(&self, text: &str) -> String {
        format!("SAFE_CAST({text} AS INT64)")
    }

    fn render_decimal(&self, digits: &str) -> String {
        format!("BIGNUMERIC '{digits}'")
    }

    fn render_as_timestamp(&self, column: &str, _is_naive: bool) -> String {
        // A DATETIME does not compare with a TIMESTAMP.
        format!("CAST({column} AS TIMESTAMP)")
    }

    fn render_binary_collation(&self, text: &str) -> String {
        format!("COLLATE({text}, '')")
    }
}
