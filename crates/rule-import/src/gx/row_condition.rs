//! The `row_condition` of an expectation: an object tree, or one comparison as a string.

use lakegate_config::node::Node;
use lakegate_core::{Error, Result};
use lakegate_sql::Dialect;
use regex::regex;

use crate::{
    fields::{Fields, build_value_error, list_items},
    predicate::{Column, Operand, Predicate},
    scalar::{Scalar, Syntax},
};

/// Reads `row_condition` and `condition_parser`.
pub fn take_row_condition(fields: &mut Fields, dialect: Dialect) -> Result<Option<Predicate>> {
    let parser = fields.take_text("condition_parser")?.unwrap_or_default();
    let Some(node) = fields.take_node("row_condition") else { return Ok(None) };
    match node.text().map(str::trim) {
        Some("") => Ok(None),
        Some(text) => parse_string(text, &parser, dialect).map(Some),
        None => parse_tree(node, dialect).map(Some),
    }
}

fn parse_tree(node: &Node, dialect: Dialect) -> Result<Predicate> {
    let mut fields = Fields::from_node(node, Syntax::Plain)?;
    let kind = fields.require_text("type")?;
    let take_column = |fields: &mut Fields, key| -> Result<Column> {
        Ok(Column::from_name(&fields.take_fields(key)?.require_text("name")?, dialect))
    };
    let condition = match kind.as_str() {
        "and" | "or" => {
            let nodes = fields.take_node("conditions").map_or(&[][..], list_items);
            let operands = nodes.iter().map(|node| parse_tree(node, dialect)).collect::<Result<_>>()?;
            if kind == "and" { Predicate::All(operands) } else { Predicate::Any(operands) }
        }
        "nullity" => {
            let is_null = Predicate::IsNull(take_column(&mut fields, "column")?);
            if fields.take_flag("is_null", true)? { is_null } else { is_null.negate() }
        }
        "comparison" => {
            let (column, operator) = (take_column(&mut fields, "column")?, fields.require_text("operator")?);
            if operator == "IN" || operator == "NOT_IN" {
                let values = fields.require_list("parameter")?.into_iter().map(Operand::Literal).collect();
                let is_listed = Predicate::In(column, values);
                if operator == "IN" { is_listed } else { is_listed.negate() }
            } else {
                build_comparison(&column, &operator, &Operand::Literal(fields.require_scalar("parameter")?), dialect)?
            }
        }
        "column_comparison" => {
            let (column, other) = (take_column(&mut fields, "column")?, take_column(&mut fields, "other_column")?);
            build_comparison(&column, &fields.require_text("operator")?, &Operand::Sql(other.sql), dialect)?
        }
        "pass_through" => parse_string(&fields.require_text("pass_through_filter")?, "", dialect)?,
        _ => return Err(build_value_error("row_condition", &kind)),
    };
    fields.reject_unread()?;
    Ok(condition)
}

/// Parses `col("a") == 1` or `col("a").notnull()`, and with a known `parser` the same with a bare name.
fn parse_string(text: &str, parser: &str, dialect: Dialect) -> Result<Predicate> {
    if parser == "spark" && dialect == Dialect::Databricks {
        return Ok(Predicate::Sql(text.into()));
    }
    let pattern = regex!(
        r#"(?x) ^(?: col\("(?<quoted>[^"]+)"\) | (?<bare>[A-Za-z_]\w*) ) \s* (?: \.not[nN]ull\(\) |
        (?<operator>[=!<>]=|[<>]) \s* (?: (?<number>[-+]?[0-9]+(?:\.[0-9]+)?) | "(?<text>[^"\\]*)" | '(?<text2>[^'\\]*)'
        | date\(["'](?<date>[0-9-]+)["']\) ) )$"#
    );
    let parts =
        pattern.captures(text).filter(|parts| parts.name("bare").is_none() || ["pandas", "spark"].contains(&parser));
    let parts = parts.ok_or_else(|| {
        Error::invalid(format!("its `row_condition` is not one comparison: `{text}`"))
            .with_fix("remove it, import again, and add it to the rule as SQL in `where`")
    })?;
    let find_group = |names: &[&str]| names.iter().find_map(|name| parts.name(name)).map(|group| group.as_str());
    let column = Column::from_name(find_group(&["quoted", "bare"]).unwrap_or_default(), dialect);
    let Some(operator) = find_group(&["operator"]) else { return Ok(Predicate::IsNull(column).negate()) };
    let value = match (find_group(&["number"]), find_group(&["date"])) {
        (Some(number), _) => Operand::Literal(Scalar::Number(number.into())),
        (None, Some(date)) => Operand::Sql(format!("DATE '{date}'")),
        (None, None) => Operand::Literal(Scalar::Text(find_group(&["text", "text2"]).unwrap_or_default().into())),
    };
    let comparison = build_comparison(&column, operator, &value, dialect)?;
    // In pandas, a missing value differs from everything.
    let is_null = (parser == "pandas" && operator == "!=").then_some(Predicate::IsNull(column));
    Ok(Predicate::Any([comparison].into_iter().chain(is_null).collect()))
}

fn build_comparison(column: &Column, operator: &str, value: &Operand, dialect: Dialect) -> Result<Predicate> {
    let operator = match operator {
        "==" => "=",
        "!=" | "<" | "<=" | ">" | ">=" => operator,
        _ => return Err(build_value_error("operator", operator)),
    };
    Ok(Predicate::Sql(format!("{} {operator} {}", column.sql, value.render_sql(dialect))))
}

#[cfg(test)]
mod tests {
    use crate::test_support::*;

    #[test]
    fn conditions_become_filters() {
        let cases = r#"
'col("a")==2', condition_parser: great_expectations__experimental__
  nulls: { column: c, where: '"a" = 2' }
'col("a").notNull()'
  nulls: { column: c, where: '"a" IS NOT NULL' }
'a != "x"', condition_parser: pandas
  nulls: { column: c, where: "(\"a\" != 'x') OR \"a\" IS NULL" }
'a > 1 & b > 1', condition_parser: pandas
  ! is not one comparison
{ type: or, conditions: [{ type: nullity, column: { name: a }, is_null: true }, { type: comparison, column: { name: a }, operator: NOT_IN, parameter: [1, 2] }] }
  nulls: { column: c, where: '"a" IS NULL OR "a" NOT IN (1, 2)' }"#;
        let suite = "expectations: [{ type: expect_column_values_to_not_be_null, kwargs: { column: c, row_condition: CHECK } }]";
        assert_cases(suite, Postgres, cases);
    }
}
