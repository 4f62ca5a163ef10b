//! The Databricks SQL dialect.

use sqlparser::dialect::DatabricksDialect;

use super::{ConditionSyntax, Features, LexicalRules, SqlDialect, quote_by_doubling, quote_with_backslashes};

pub(super) struct Databricks;

impl SqlDialect for Databricks {
    fn get_features(&self) -> Features {
        Features {
            lowercase_names: false,
            quoted_paths: false,
            multiple_statements: false,
            utc_coercion: false,
            unbounded_decimals: false,
            integer_division: false,
            row_shadows_column: false,
            file_tables: false,
        }
    }

    fn get_lexical_rules(&self) -> LexicalRules {
        LexicalRules {
            backslash_escapes: true,
            escape_prefix: Some("r"),
            nested_comments: true,
            ..LexicalRules::from_dialect(&DatabricksDialect {})
        }
    }

    fn quote_identifier(&self, name: &str) -> String {
        quote_by_doubling(name, "`")
    }

    fn quote_string(&self, text: &str) -> String {
        quote_with_backslashes(text)
    }

    fn render_timestamp(&self, utc: &str) -> String {
        format!("TIMESTAMP '{utc}+00:00'")
    }

    fn render_local_timestamp(&self, local: &str) -> String {
        format!("TIMESTAMP_NTZ '{local}'")
    }

    fn render_parameter(&self, _index: usize) -> Option<String> {
        None
    }

    fn get_condition_syntax(&self) -> Option<&dyn ConditionSyntax> {
        Some(self)
    }
}

impl ConditionSyntax for Databricks {
    fn render_composite_key(&self, columns: &str) -> String {
        format!("struct({columns})")
    }

    fn render_session_zone(&self) -> Option<&'static str> {
        // The Statement Execution API cannot set it.
        Some("current_timezone()")
    }

    fn render_is_null(&self, column: &str) -> String {
        format!("{column} IS NULL")
    }

    fn render_not_nan(&self, column: &str, is_float: bool) -> Option<String> {
        is_float.then(|| format!("NOT isnan({column})"))
    }

    fn render_regex_match(&self, text: &str, pattern: &str) -> String {
        format!("regexp_like({text}, {pattern})")
    }

    fn render_as_text(&self, column: &str, _type_name: &str) -> String {
        format!("CAST({column} AS STRING)")
    }

    fn render_as_number(&self, text: &str, _is_numeric: &str) -> String {
        format!("TRY_CAST({text} AS DOUBLE)")
    }

    fn render_as_integer(&self, text: &str) -> String {
        format!("TRY_CAST({text} AS INT)")
    }

    fn render_decimal(&self, digits: &str) -> String {
        crate::render_number(&format!("{digits}BD"))
    }

    fn render_as_timestamp(&self, column: &str, is_naive: bool) -> String {
        if !is_naive {
            return column.into();
        }
        // A cast would use the session's zone, which the Statement Execution API cannot set.
        let fields = ["YEAR", "MONTH", "DAY", "HOUR", "MINUTE", "SECOND"];
        format!("make_timestamp({}, 'UTC')", fields.map(|field| format!("extract({field} FROM {column})")).join(", "))
    }

    fn render_binary_collation(&self, text: &str) -> String {
        format!("{text} COLLATE UTF8_BINARY")
    }
}
