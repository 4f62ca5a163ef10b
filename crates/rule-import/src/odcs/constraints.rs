//! What an ODCS property requires of its values, outside `quality`.

use lakegate_config::node::Node;
use lakegate_core::{Error, Result};

use super::{Object, resolve_reference};
use crate::{
    fields::{Fields, build_value_error, get_items, is_true, list_entries, list_items},
    model::{Check, DuplicateCount, Measure, Translation, format_check_name},
    predicate::{Column, Operand, Predicate, list_literals},
    scalar::{Scalar, Syntax},
    threshold::Interval,
};

impl Object<'_> {
    /// One check for each constraint of the property `node`, whose column is `name`.
    pub(super) fn read_constraints(&self, node: &Node, name: &str) -> Vec<Check> {
        let (column, mut checks) = (Column::from_name(name, self.dialect), Vec::new());
        let mut add_check =
            |key, value, result| checks.push(Check::new(value, format_check_name(key, Some(name)), result));
        for (key, value) in list_entries(node) {
            let is_set = || Fields::from_node(node, Syntax::Plain)?.take_flag(key, false);
            let measure =
                match key {
                    "required" | "unique" | "primaryKey" if is_set() == Ok(false) => continue,
                    // The primary key has its own rules.
                    "required" | "primaryKey" if is_true(node, "primaryKey", Syntax::Plain) => continue,
                    "required" | "primaryKey" => is_set().map(|_| Measure::Rows(Predicate::IsNull(column.clone()))),
                    "unique" => is_set().map(|_| Measure::from_key(vec![column.clone()], DuplicateCount::Surplus)),
                    "enum" => translate_enumeration(value, &column),
                    "properties" | "items" | "map" => Err(Error::invalid("no rule tests nested values")
                        .with_fix("use `failed_rows` with the engine's SQL")),
                    _ => continue,
                };
            add_check(key, value, measure.map(Into::into));
        }
        let options = node.get_or_self("logicalTypeOptions");
        for (key, value) in node.get("logicalTypeOptions").into_iter().flat_map(list_entries) {
            if let Some(result) = translate_option(options, key, value, &column).transpose() {
                add_check(key, value, result.map(|is_good| Measure::Rows(is_good.negate()).into()));
            }
        }
        checks.extend(get_items(node, "relationships").iter().map(|node| self.read_relationship(node, Some(name))));
        checks
    }

    /// Reads a foreign key of `column`, or else of the object.
    pub(super) fn read_relationship(&self, node: &Node, column: Option<&str>) -> Check {
        Check::new(node, format_check_name("relationship", column), self.translate_relationship(node, column))
    }

    fn translate_relationship(&self, node: &Node, column: Option<&str>) -> Result<Translation> {
        let mut fields = Fields::from_node(node, Syntax::Plain)?;
        fields.ignore_keys(&["id", "description", "customProperties"]);
        if let Some(kind) = fields.take_text("type")?.filter(|kind| kind != "foreignKey") {
            return Err(build_value_error("type", &kind));
        }
        let mut take_key = |key| -> Result<(Vec<String>, Vec<String>)> {
            let references = fields.take_node(key).map_or(&[][..], list_items).iter();
            references.map(|node| resolve_reference(self.root, node.text().unwrap_or_default())).collect()
        };
        let (own_tables, own) = column.map_or_else(|| take_key("from"), |name| Ok((Vec::new(), vec![name.into()])))?;
        let (mut tables, referenced) = take_key("to")?;
        tables.dedup();
        fields.reject_unread()?;
        let [table] = tables.as_slice() else { return Err(Error::invalid("`to` does not name one table")) };
        if own.len() != referenced.len() || own_tables.iter().any(|table| table != self.table) {
            return Err(Error::invalid("`from` is not a key of this table with as many columns as `to`"));
        }
        let [columns, referenced] =
            [own, referenced].map(|names| names.iter().map(|name| Column::from_name(name, self.dialect)).collect());
        Ok(Measure::Orphans { columns, table: table.clone(), referenced }.into())
    }
}

fn translate_enumeration(node: &Node, column: &Column) -> Result<Measure> {
    let values = list_items(node).iter().map(|item| Scalar::from_node(item.get_or_self("value"), Syntax::Plain));
    Ok(Measure::Rows(Predicate::In(column.clone(), list_literals(values.collect::<Result<_>>()?)).negate()))
}

/// The condition for a good value, or `None` if the option `key` only modifies another.
fn translate_option(options: &Node, key: &str, node: &Node, column: &Column) -> Result<Option<Predicate>> {
    let value = Scalar::from_node(node, Syntax::Plain);
    let operand = value.clone().map(|value| Some(Operand::Literal(value)));
    let is_within = |interval| Predicate::Within(column.clone(), interval);
    // In version 3.0, `exclusiveMinimum` and `exclusiveMaximum` are flags.
    let is_inclusive = |flag| key != flag && !is_true(options, flag, Syntax::Plain);
    Ok(Some(match key {
        "exclusiveMinimum" | "exclusiveMaximum" if matches!(value, Ok(Scalar::Boolean(_))) => return Ok(None),
        "minimum" | "exclusiveMinimum" => {
            is_within(Interval::new(operand?, is_inclusive("exclusiveMinimum"), None, true))
        }
        "maximum" | "exclusiveMaximum" => {
            is_within(Interval::new(None, true, operand?, is_inclusive("exclusiveMaximum")))
        }
        "minLength" => Predicate::has_length(column, Interval::inclusive(operand?, None)),
        "maxLength" => Predicate::has_length(column, Interval::inclusive(None, operand?)),
        "pattern" => Predicate::MatchesAscii(column.clone(), value?.to_string()),
        "multipleOf" => Predicate::Sql(format!("mod({}, {}) = 0", column.sql, value?.to_decimal()?.to_plain_string())),
        "format" => {
            return Err(build_value_error(key, &value?.to_string()).with_fix("for text, write a `pattern` rule"));
        }
        _ => return Err(Error::invalid(format!("`{key}` has no equivalent"))),
    }))
}

#[cfg(test)]
mod tests {
    use crate::test_support::*;

    #[test]
    fn property_constraints_become_rules() {
        let cases = r#"
required: true, unique: true, primaryKey: false
  schema: { columns: { c: any } }
  nulls: { column: c }
  duplicates: { columns: [c] }
logicalTypeOptions: { minimum: 0, exclusiveMinimum: true, maximum: 5, pattern: '\w', format: uuid }
  schema: { columns: { c: any } }
  failed_rows: { condition: 'NOT ("c" > 0)' }
  range: { column: c, to: 5 }
  pattern: { column: c, regex: '\w' }
  ! `format: uuid` has no equivalent
enum: [{ value: a }], relationships: [{ to: u.id }, { to: "other.yaml#u.id" }]
  schema: { columns: { c: any } }
  allowed: { column: c, values: [a] }
  orphans: { column: c, references: { table: u, column: id } }
  ! does not name a column of this contract
required: "yes", items: { required: true }
  schema: { columns: { c: any } }
  ! is the string "yes"
  ! nested values"#;
        let contract =
            "{ kind: DataContract, apiVersion: v3.0.2, schema: [{ name: t, properties: [{ name: c, CHECK }] }] }";
        assert_cases(contract, Postgres, cases);
    }
}
