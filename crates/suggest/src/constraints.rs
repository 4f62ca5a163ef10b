//! Declared constraints, and the rules that test them.

use lakegate_config::rules_text::RuleLine;
use lakegate_quality::Column;
use lakegate_sql::{
    Dialect,
    lexer::{TokenKind, tokenize_sql},
};
use serde::Deserialize;
use serde_json::json;

use crate::MAX_CATEGORIES;

/// The words that may precede a parenthesis in a CHECK: operators, types, and functions that are immutable and total.
const SAFE_CALLS: &str = "abs all and any btrim cardinality case char_length character coalesce else greatest \
    jsonb_typeof least length lower not nullif num_nonnulls num_nulls numeric octet_length or then trim upper varying when";

/// A constraint in an engine's catalog.
#[derive(Debug, Deserialize)]
pub struct Constraint {
    /// Its name, or that of the enum type.
    pub name: String,
    pub columns: Vec<String>,
    #[serde(flatten)]
    pub kind: ConstraintKind,
}

/// What a [`Constraint`] requires.
#[derive(Debug, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum ConstraintKind {
    NotNull,
    PrimaryKey,
    Unique,
    /// A unique index with a predicate or an expression.
    PartialUnique,
    ForeignKey {
        /// The quoted name of the referenced table.
        table: String,
        referenced_columns: Vec<String>,
        /// Whether the role may read the referenced columns, and `orphans` can compare their types.
        is_comparable: bool,
    },
    Enum {
        labels: Vec<String>,
    },
    /// A CHECK of Postgres.
    Check {
        expression: String,
        is_validated: bool,
        /// Whether it uses only built-in functions and operators.
        is_builtin: bool,
    },
}

impl Constraint {
    /// Its kind and name, for a comment.
    pub(crate) fn format_label(&self) -> String {
        let kind = match self.kind {
            ConstraintKind::NotNull => return "NOT NULL".into(),
            ConstraintKind::PrimaryKey => "primary key",
            ConstraintKind::Unique | ConstraintKind::PartialUnique => "unique key",
            ConstraintKind::ForeignKey { .. } => "foreign key",
            ConstraintKind::Enum { .. } => "enum",
            ConstraintKind::Check { .. } => "CHECK",
        };
        format!("{kind} `{}`", self.name)
    }

    /// The rule that counts its violations, or why there is none.
    pub(crate) fn build_rule(&self) -> Result<RuleLine, &'static str> {
        let first_column = self.columns.first().cloned();
        Ok(match &self.kind {
            ConstraintKind::NotNull => RuleLine::new("nulls").with_setting("column", first_column),
            ConstraintKind::PrimaryKey | ConstraintKind::Unique => {
                RuleLine::new("duplicates").with_setting("columns", self.columns.clone())
            }
            ConstraintKind::PartialUnique => return Err("it has a predicate or an expression"),
            ConstraintKind::ForeignKey { is_comparable: false, .. } => {
                return Err("the referenced columns are not readable, or have other types");
            }
            ConstraintKind::ForeignKey { table, referenced_columns, .. } => match referenced_columns.as_slice() {
                [column] => RuleLine::new("orphans")
                    .with_setting("column", first_column)
                    .with_setting("references", json!({"table": table, "column": column})),
                columns => RuleLine::new("orphans")
                    .with_setting("columns", self.columns.clone())
                    .with_setting("references", json!({"table": table, "columns": columns})),
            },
            ConstraintKind::Enum { labels } if !(1..=MAX_CATEGORIES).contains(&labels.len()) => {
                return Err("it has no small set of labels");
            }
            ConstraintKind::Enum { labels } => {
                RuleLine::new("allowed").with_setting("column", first_column).with_setting("values", labels.clone())
            }
            ConstraintKind::Check { expression, is_validated, is_builtin } => {
                if !is_builtin || !is_safe_check(expression, *is_validated) {
                    return Err("its result could change with time, or it could raise an error");
                }
                // A CHECK accepts NULL, and so does `failed_rows`.
                RuleLine::new("failed_rows")
                    .with_setting("name", self.name.as_str())
                    .with_setting("condition", format!("NOT ({expression})"))
            }
        })
    }

    /// Whether it declares a key of the table.
    pub(crate) fn is_unique(&self) -> bool {
        matches!(self.kind, ConstraintKind::PrimaryKey | ConstraintKind::Unique)
    }

    /// Whether `column` is in this unique or foreign key, which then decides whether its values may repeat.
    pub(crate) fn is_key_of(&self, column: &Column) -> bool {
        (self.is_unique() || matches!(self.kind, ConstraintKind::PartialUnique | ConstraintKind::ForeignKey { .. }))
            && self.columns.contains(&column.name)
    }

    /// Whether it lists the values of `column`, which may be more than the data has.
    pub(crate) fn lists_values_of(&self, column: &Column) -> bool {
        let is_list = matches!(self.kind, ConstraintKind::Enum { .. } | ConstraintKind::ForeignKey { .. });
        (is_list && self.columns.contains(&column.name)) || self.is_check_of(column, " = ")
    }

    /// Whether it is a CHECK on `column` alone that has `operator`.
    pub(crate) fn is_check_of(&self, column: &Column, operator: &str) -> bool {
        matches!(&self.kind, ConstraintKind::Check { expression, .. } if expression.contains(operator))
            && self.columns == [column.name.as_str()]
    }
}

/// Whether `expression`, as Postgres prints it, depends only on its row and raises no error on the existing rows.
fn is_safe_check(expression: &str, is_validated: bool) -> bool {
    let Ok(mut tokens) = tokenize_sql(Dialect::Postgres, expression) else { return false };
    tokens.retain(|token| !token.is_blank());
    tokens.iter().enumerate().all(|(index, token)| {
        let text = token.text.to_lowercase();
        let is_call = tokens.get(index + 1).is_some_and(|next| next.text == "(") && token.to_name().is_some();
        let is_session_value = token.kind == TokenKind::Word
            && (["current_", "localtime", "session_user", "system_user"].iter().any(|prefix| token.text.starts_with(&prefix.to_uppercase()))
                || token.text == "USER");
        // Postgres has not evaluated a NOT VALID constraint on older rows. A cast of a literal or to text cannot fail.
        let is_fallible_cast = text == ")"
            && matches!(&tokens[index + 1..], [first, second, target, ..] if first.text == ":" && second.text == ":" && !["text", "numeric", "double"].contains(&target.text));
        let can_fail = is_fallible_cast || text == "/" || text == "%";
        !is_session_value && (!is_call || SAFE_CALLS.split(' ').any(|name| name == text)) && (is_validated || !can_fail)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn check_is_safe_only_if_it_depends_on_its_row_alone() {
        for expression in ["(a >= (0)::numeric)", "((a)::text = ANY (ARRAY['now()'::text]))", "(length(current_a) > 0)"]
        {
            assert!(is_safe_check(expression, false), "{expression}");
        }
        for expression in ["(a < now())", "(a < CURRENT_DATE)", "(a = USER)", "(\"f\"(a))", "(random() > a)"] {
            assert!(!is_safe_check(expression, true), "{expression}");
        }
    }

    #[test]
    fn fallible_check_is_safe_only_once_validated() {
        for expression in ["((a / b) > 0)", "((a)::integer > 0)"] {
            assert!(is_safe_check(expression, true) && !is_safe_check(expression, false), "{expression}");
        }
    }
}
