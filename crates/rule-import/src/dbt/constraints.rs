//! A dbt model's contract and constraints, as rules on its data.

use lakegate_config::node::Node;
use lakegate_core::{Error, Result};

use super::{Project, get_setting};
use crate::{
    fields::{Fields, get_items, get_text, is_true},
    model::{Check, DuplicateCount, Measure, Translation, build_unknown_check_error, format_check_name},
    predicate::{Column, Predicate},
    scalar::Syntax,
    schema::{build_extra_columns_error, translate_columns},
};

/// The check of the columns' names and types, if the model's contract is enforced.
pub fn read_contract(model: &Node) -> Option<Check> {
    let contract = get_setting(model, "contract").filter(|contract| is_true(contract, "enforced", Syntax::Dbt))?;
    let read_column = |node| Some((get_text(node, "name")?.into(), get_text(node, "data_type").map(String::from)));
    let mut translation = translate_columns(get_items(model, "columns").iter().filter_map(read_column));
    translation.omissions.push(build_extra_columns_error());
    Some(Check::new(contract, "contract", Ok(translation)))
}

/// Reads a constraint of `column`, or else of the model.
pub fn read_constraint(project: &Project, node: &Node, column: Option<Column>) -> Check {
    let kind = get_text(node, "type").unwrap_or("constraint");
    let default_name = format_check_name(kind, column.as_ref().map(|column| column.sql.as_str()));
    let name = get_text(node, "name").map_or(default_name, String::from);
    Check::new(node, name, translate_constraint(project, kind, node, column))
}

fn translate_constraint(project: &Project, kind: &str, node: &Node, column: Option<Column>) -> Result<Translation> {
    let mut fields = Fields::from_node(node, Syntax::Dbt)?;
    fields.ignore_keys(&["type", "name", "warn_unenforced", "warn_unsupported"]);
    let take_columns = |fields: &mut Fields, key| -> Result<Vec<Column>> {
        Ok(fields.require_texts(key)?.iter().map(|sql| Column::from_sql(sql, project.dialect)).collect())
    };
    let columns = column.map_or_else(|| take_columns(&mut fields, "columns"), |column| Ok(vec![column]));
    let translation = match kind {
        "not_null" => Measure::Rows(Predicate::Any(Predicate::list_null_tests(&columns?))).into(),
        "unique" => Measure::from_key(columns?, DuplicateCount::Surplus).into(),
        "primary_key" => Translation::from_primary_key(columns?),
        "check" => Measure::Rows(Predicate::Sql(fields.require_text("expression")?).negate()).into(),
        "foreign_key" => {
            let table = project.resolve_relation(fields.take_node("to"))?;
            let (columns, referenced) = (columns?, take_columns(&mut fields, "to_columns")?);
            if columns.len() != referenced.len() {
                return Err(Error::invalid("`to_columns` has another number of columns than the key"));
            }
            Measure::Orphans { columns, table, referenced }.into()
        }
        _ => return Err(build_unknown_check_error(kind)),
    };
    fields.reject_unread()?;
    Ok(translation)
}

#[cfg(test)]
mod tests {
    use crate::test_support::*;

    #[test]
    fn contract_and_constraints_become_rules() {
        let cases = r#"
constraints: [{ type: primary_key, columns: [a, b] }]
  nulls: { column: a }
  nulls: { column: b }
  duplicates: { columns: [a, b] }
columns: [{ name: a, constraints: [{ type: check, expression: a > 0 }, { type: custom }] }]
  failed_rows: { condition: "NOT (a > 0)" }
  ! `custom` has no equivalent
constraints: [{ type: foreign_key, columns: [a, b], to: ref('u'), to_columns: [x, z] }]
  orphans: { columns: [a, b], references: { table: u, columns: [x, z] } }
config: { contract: { enforced: true } }, columns: [{ name: a, data_type: date }]
  schema: { columns: { a: date } }
  ! accepts extra columns"#;
        assert_cases("models: [{ name: t, CHECK }]", Postgres, cases);
    }
}
