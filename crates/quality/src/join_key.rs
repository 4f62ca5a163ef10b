//! Brings the two keys of an `orphans` rule to one type.
//!
//! If the engine converted them, two distinct keys could equal one row's key, and the join would repeat that row.

use lakegate_config::file::ColumnType;
use lakegate_core::{Error, Result};
use lakegate_sql::{ConditionSyntax, Dialect};

use crate::{Column, TextType, condition};

/// What decides whether two keys match.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KeyComparison {
    /// The equality of their type.
    Value,
    /// The bytes of the text that their engine prints.
    Text,
}

/// The expressions for `own` and `referenced`.
pub fn render_join_keys(
    dialect: Dialect,
    syntax: &dyn ConditionSyntax,
    own: &Column,
    referenced: &Column,
) -> Result<[String; 2]> {
    let comparison = choose_key_comparison(own, referenced)?;
    Ok([own, referenced].map(|column| match comparison {
        KeyComparison::Text => syntax.render_binary_collation(&condition::render_text(dialect, syntax, column)),
        KeyComparison::Value if column.kind == ColumnType::Timestamp => {
            condition::render_subject(dialect, syntax, column)
        }
        KeyComparison::Value => dialect.quote_identifier(&column.name),
    }))
}

/// How `own` is compared with `referenced`, on a table and on its files. Fails if no comparison is exact.
pub fn choose_key_comparison(own: &Column, referenced: &Column) -> Result<KeyComparison> {
    use ColumnType::*;
    let is_same_type = own.text_type == referenced.text_type
        && match own.text_type {
            // Their collations and lengths can differ.
            TextType::Plain | TextType::Padded => false,
            _ => own.source_type == referenced.source_type,
        };
    Ok(match (own.kind, referenced.kind) {
        (Text, Text) if is_same_type => KeyComparison::Value,
        (Text, Text | Integer | Decimal | Boolean | Date) | (Integer | Decimal | Boolean | Date, Text) => {
            KeyComparison::Text
        }
        (Integer, Decimal) | (Decimal, Integer) => KeyComparison::Value,
        (kind, other) if kind == other => KeyComparison::Value,
        _ => {
            return Err(Error::invalid(format!(
                "`{}` has the type {}, and the referenced `{}` has the type {}",
                own.name,
                own.format_type(),
                referenced.name,
                referenced.format_type()
            ))
            .with_fix("give both keys one type in a view, or use `failed_rows` with a cast"));
        }
    })
}
