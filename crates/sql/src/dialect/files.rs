//! The dialect of checks on files, whose SQL is compiled to polars expressions.

use sqlparser::dialect::AnsiDialect;

use super::{ConditionSyntax, Features, LexicalRules, SqlDialect, quote_by_doubling};

pub(super) struct Files;

impl SqlDialect for Files {
    fn get_features(&self) -> Features {
        Features {
            lowercase_names: false,
            quoted_paths: false,
            multiple_statements: false,
            utc_coercion: true,
            unbounded_decimals: true,
            integer_division: false,
            row_shadows_column: false,
            file_tables: true,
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
        format!("TIMESTAMP '{utc}'")
    }

    fn render_local_timestamp(&self, local: &str) -> String {
        format!("TIMESTAMP '{local}'")
    }

    fn render_parameter(&self, _index: usize) -> Option<String> {
        None
    }

    fn get_condition_syntax(&self) -> Option<&dyn ConditionSyntax> {
        None
    }
}
