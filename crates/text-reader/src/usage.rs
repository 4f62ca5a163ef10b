//! Determines how the rules use each column. A column that no rule refers to is not read.

use std::collections::HashMap;

use lakegate_config::file::{Allowed, FailedRows, Freshness, Metric, Pattern, Range, Rule};
use lakegate_core::template::Template;
use sqlparser::{
    dialect::GenericDialect,
    keywords::Keyword,
    tokenizer::{Token, Tokenizer},
};

use crate::cell_format::{FLOAT, TIMESTAMP};

/// How the rules use one column.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ColumnUsage {
    /// Whether any rule refers to it.
    pub is_read: bool,
    /// Whether a rule compares or adds its values, so that their format must be unambiguous.
    pub is_operand: bool,
    /// Whether a rule's SQL names it, so that a type error may have to say why it is text.
    pub is_in_sql: bool,
    /// Whether SQL compares it directly with another column. Two text columns would raise no type error.
    pub is_compared_with_column: bool,
    /// Whether a pattern tests it or SQL converts it to text, which must see `+1.50` and not the number.
    pub is_matched: bool,
    /// The type flag that its rule requires, used if the column has no values.
    pub type_if_empty: u16,
}

/// How the rules use all columns.
#[derive(Default)]
pub struct RuleUsage {
    /// By lower-case name.
    columns: HashMap<String, ColumnUsage>,
    reads_all: bool,
    /// Whether a message about a value may quote it.
    pub quotes_values: bool,
}

impl RuleUsage {
    /// Collects the columns that `rules` name in their settings and in their SQL.
    pub fn new(rules: &[Rule]) -> Self {
        let mut usage = Self::default();
        rules.iter().for_each(|rule| usage.add_rule(rule));
        usage
    }

    /// The usage of the column `name`, in any case.
    pub fn get_column_usage(&self, name: &str) -> ColumnUsage {
        let unnamed = ColumnUsage { is_read: self.reads_all, ..ColumnUsage::default() };
        self.columns.get(&name.to_lowercase()).copied().unwrap_or(unnamed)
    }

    fn add_rule(&mut self, rule: &Rule) {
        let filter = rule.settings().filter;
        if let Some(filter) = filter {
            self.add_sql(filter, 0);
        }
        let (names, is_operand) = match rule {
            Rule::RowCount(_) => return,
            Rule::FailedRows(FailedRows { condition, .. }) => return self.add_sql(condition, 0),
            Rule::Metric(Metric { sql, .. }) => return self.add_sql(sql, FLOAT),
            Rule::Nulls(rule) => {
                self.reads_all |= rule.column.is_none();
                (rule.column.iter().collect(), false)
            }
            Rule::Duplicates(rule) => (rule.columns.iter().collect(), false),
            Rule::Orphans(rule) => (rule.key_columns().iter().chain(rule.references.key_columns()).collect(), false),
            Rule::Allowed(Allowed { column, .. }) | Rule::Pattern(Pattern { column, .. }) => (vec![column], false),
            Rule::Range(Range { column, .. }) | Rule::Freshness(Freshness { column, .. }) => (vec![column], true),
            Rule::Schema(rule) => (rule.columns.keys().collect(), true),
        };
        for name in names {
            let column = self.add_column(name, is_operand || filter.is_some());
            column.is_matched |= matches!(rule, Rule::Pattern(_));
            if matches!(rule, Rule::Freshness(_)) {
                column.type_if_empty = TIMESTAMP;
            }
        }
    }

    fn add_sql(&mut self, sql: &Template, type_if_empty: u16) {
        let Ok(mut tokens) = Tokenizer::new(&GenericDialect, &sql.0).tokenize() else {
            // The syntax error is reported when the SQL runs.
            self.reads_all = true;
            return;
        };
        tokens.retain(|token| !matches!(token, Token::Whitespace(_)));
        let converts_to_text = tokens.iter().any(|token| match token {
            Token::Word(word) => {
                ["text", "varchar", "string", "concat", "concat_ws"].contains(&word.value.to_lowercase().as_str())
            }
            token => *token == Token::StringConcat,
        });
        for (index, token) in tokens.iter().enumerate() {
            let Token::Word(word) = token else { continue };
            let column = self.add_column(&word.value, true);
            column.is_in_sql = true;
            column.is_matched |= converts_to_text;
            column.is_compared_with_column |= is_name_comparison(&tokens, index)
                || index.checked_sub(2).is_some_and(|left| is_name_comparison(&tokens, left));
            if column.type_if_empty == 0 {
                column.type_if_empty = type_if_empty;
            }
        }
    }

    fn add_column(&mut self, name: &str, is_operand: bool) -> &mut ColumnUsage {
        let column = self.columns.entry(name.to_lowercase()).or_default();
        column.is_read = true;
        column.is_operand |= is_operand;
        column
    }
}

/// Whether the tokens from `index` are `a < b` with any comparison operator, where both operands are bare names.
fn is_name_comparison(tokens: &[Token], index: usize) -> bool {
    use Token::*;
    let is_boundary = |token: Option<&Token>| match token {
        Some(Word(word)) => word.keyword != Keyword::COLLATE,
        Some(LParen | DoubleColon | StringConcat | SingleQuotedString(_)) => false,
        _ => true,
    };
    matches!(tokens[index..], [Word(_), Eq | Neq | Lt | LtEq | Gt | GtEq, Word(_), ..])
        && !matches!(tokens[..index].last(), Some(DoubleColon | StringConcat))
        && is_boundary(tokens.get(index + 3))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get_usage(rule: &str, name: &str) -> ColumnUsage {
        RuleUsage::new(&[serde_json::from_str(rule).unwrap()]).get_column_usage(name)
    }

    fn get_condition_usage(condition: &str, name: &str) -> ColumnUsage {
        get_usage(&serde_json::json!({"failed_rows": {"condition": condition}}).to_string(), name)
    }

    #[test]
    fn only_identifiers_refer_to_columns() {
        let condition = r#"PRICE > 0 and "say ""hi""" = 'note' -- total"#;
        for (name, expected) in
            [("Price", true), ("say \"hi\"", true), ("rice", false), ("note", false), ("total", false)]
        {
            assert_eq!(get_condition_usage(condition, name).is_read, expected, "{name}");
        }
    }

    #[test]
    fn keys_and_type_names_of_a_rule_are_not_columns() {
        for name in ["date", "schema", "severity"] {
            assert_eq!(
                get_usage(r#"{"schema": {"columns": {"day": "date"}}}"#, name),
                ColumnUsage::default(),
                "{name}"
            );
        }
    }

    #[test]
    fn nulls_without_a_column_reads_everything() {
        assert!(get_usage(r#"{"nulls": {}}"#, "x").is_read);
    }

    #[test]
    fn comparison_of_columns_is_recognized_whatever_else_the_condition_holds() {
        for condition in ["n > m", "(m <> \"n\") and status = 'paid'", "n = m or cast(x as int) is null"] {
            assert!(get_condition_usage(condition, "n").is_compared_with_column, "{condition}");
        }
        for condition in ["n::int > m", "n > m::text", "n = '1'", "n = lower(m)", "n < m collate \"C\"", "x || m = n"] {
            assert!(!get_condition_usage(condition, "n").is_compared_with_column, "{condition}");
        }
    }

    #[test]
    fn orphans_reads_the_key_of_both_files() {
        let rule = r#"{"orphans": {"column": "buyer", "references": {"table": "b.csv", "column": "id"}}}"#;
        assert_eq!(["buyer", "id", "b"].map(|name| get_usage(rule, name).is_read), [true, true, false]);
    }
}
