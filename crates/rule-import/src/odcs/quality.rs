//! The `quality` rules of an ODCS contract.

use std::path::Path;

use lakegate_config::{Document, node::Node};
use lakegate_core::{Error, Result};
use regex::regex;

use super::{Object, find_physical_name};
use crate::{
    fields::{Fields, build_value_error, get_items, get_text},
    gx,
    model::{Assertion, Check, DuplicateCount, Measure, Translation, build_unknown_check_error, format_check_name},
    predicate::{Column, Predicate, list_literals},
    query::translate_metric_query,
    scalar::{Scalar, Syntax},
    soda,
    threshold::{Interval, Threshold, Unit},
};

const DESCRIPTIVE_KEYS: [&str; 11] = [
    "id",
    "name",
    "description",
    "dimension",
    "method",
    "businessImpact",
    "customProperties",
    "tags",
    "authoritativeDefinitions",
    "scheduler",
    "schedule",
];
const COMPARISONS: [(&str, &str); 6] = [
    ("mustBe", "="),
    ("mustNotBe", "!="),
    ("mustBeGreaterThan", ">"),
    ("mustBeGreaterOrEqualTo", ">="),
    ("mustBeLessThan", "<"),
    ("mustBeLessOrEqualTo", "<="),
];
/// The thresholds in the contracts of Soda 3, which the standard's examples embed.
const SODA_COMPARISONS: [(&str, &str); 6] = [
    ("must_be", "="),
    ("must_not_be", "!="),
    ("must_be_greater_than", ">"),
    ("must_be_greater_than_or_equal_to", ">="),
    ("must_be_less_than", "<"),
    ("must_be_less_than_or_equal_to", "<="),
];

impl Object<'_> {
    /// Reads a rule of `column`, or else of the object.
    pub(super) fn read_quality_rule(&self, node: &Node, column: Option<&str>) -> Check {
        let find_text = |keys: &[&str]| keys.iter().find_map(|key| get_text(node, key));
        let default_name =
            format_check_name(find_text(&["metric", "rule", "engine", "type"]).unwrap_or("quality"), column);
        let name = find_text(&["name", "id"]).map_or(default_name, String::from);
        let column = column.map(|name| Column::from_name(name, self.dialect));
        Check::new(node, name, self.translate_quality_rule(node, column))
            .with_description(get_text(node, "description"))
    }

    fn translate_quality_rule(&self, node: &Node, column: Option<Column>) -> Result<Translation> {
        let mut fields = Fields::from_node(node, Syntax::Plain)?;
        fields.ignore_keys(&DESCRIPTIVE_KEYS);
        let is_warning = match fields.take_text("severity")?.map(|text| text.to_lowercase()).as_deref() {
            None | Some("error" | "critical") => false,
            Some("warning" | "warn" | "info") => true,
            Some(severity) => {
                return Err(build_value_error("severity", severity).with_fix("use error, warning or info"));
            }
        };
        let translation = match fields.take_text("type")?.as_deref().unwrap_or("library") {
            "library" => self.translate_library_rule(&mut fields, column)?,
            "sql" => self.translate_sql_rule(&mut fields, column)?,
            "custom" => self.translate_custom_rule(&mut fields, column)?,
            "text" => return Err(Error::invalid("it is prose").with_fix("write it as `failed_rows` or `metric`")),
            other => return Err(build_value_error("type", other)),
        };
        fields.reject_unread()?;
        Ok(translation.with_warning(is_warning))
    }

    fn translate_library_rule(&self, fields: &mut Fields, column: Option<Column>) -> Result<Translation> {
        fields.flatten_key("arguments")?;
        let metric = fields.take_text("metric")?.or(fields.take_text("rule")?);
        let metric = metric.ok_or_else(|| Error::invalid("`metric` is missing"))?;
        let column = column.ok_or_else(|| Error::invalid(format!("`{metric}` needs a property")));
        let measure = match metric.as_str() {
            "rowCount" => Measure::RowCount,
            "nullValues" | "nullCheck" => Measure::Rows(Predicate::IsNull(column?)),
            "missingValues" => {
                let (column, values) = (column?, fields.take_list("missingValues")?.unwrap_or(vec![Scalar::Null]));
                let is_null = values.contains(&Scalar::Null).then(|| Predicate::IsNull(column.clone()));
                let is_listed = Some(list_literals(values)).filter(|values| !values.is_empty());
                Measure::Rows(Predicate::Any(
                    is_null.into_iter().chain(is_listed.map(|all| Predicate::In(column, all))).collect(),
                ))
            }
            "invalidValues" | "validValues" => {
                let column = column?;
                let is_listed =
                    fields.take_list("validValues")?.map(|all| Predicate::In(column.clone(), list_literals(all)));
                let matches =
                    fields.take_scalar("pattern")?.map(|regex| Predicate::MatchesAscii(column, regex.to_string()));
                let conditions: Vec<Predicate> = is_listed.into_iter().chain(matches).collect();
                if conditions.is_empty() {
                    return Err(Error::invalid("`validValues` or `pattern` is missing"));
                }
                Measure::Rows(Predicate::All(conditions).negate())
            }
            "duplicateValues" | "duplicateCount" => {
                Measure::from_key(self.take_key(fields, "properties", column.ok())?, DuplicateCount::Keys)
            }
            _ => return Err(build_unknown_check_error(&metric)),
        };
        let unit = match fields.take_text("unit")?.as_deref() {
            None | Some("rows") => Unit::Absolute,
            Some("percent") if metric != "rowCount" => Unit::Percent,
            Some(unit) => return Err(build_value_error("unit", unit)),
        };
        // These two rules of version 3.0 have no operator.
        let default = ["nullCheck", "validValues"].contains(&metric.as_str()).then(Threshold::zero);
        Ok(Assertion::new(measure, take_threshold(fields, default)?).with_unit(unit).into())
    }

    fn translate_sql_rule(&self, fields: &mut Fields, column: Option<Column>) -> Result<Translation> {
        let table = self.dialect.quote_table(self.table)?;
        let query = fields.require_text("query")?;
        let mut sql = regex!(r"\$?\{(object|table|model)\}").replace_all(&query, regex::NoExpand(&table)).into_owned();
        if let Some(column) = column {
            sql =
                regex!(r"\$?\{(property|column|field)\}").replace_all(&sql, regex::NoExpand(&column.sql)).into_owned();
        }
        // The query computes its own unit.
        fields.ignore_keys(&["unit"]);
        let (measure, filter) = translate_metric_query(&sql, self.table, self.dialect)?;
        Ok(Assertion::new(measure, take_threshold(fields, None)?).with_filter(filter).into())
    }

    fn translate_custom_rule(&self, fields: &mut Fields, column: Option<Column>) -> Result<Translation> {
        let engine = fields.require_text("engine")?;
        let node = fields.take_node("implementation").ok_or_else(|| Error::invalid("`implementation` is missing"))?;
        let read_node = || -> Result<Node> {
            let Some(text) = node.text() else { return Ok(node.clone()) };
            Ok(Document::parse(Path::new("implementation"), text.into())?.root().clone())
        };
        match engine.to_lowercase().replace(['_', '-', ' '], "").as_str() {
            "greatexpectations" => gx::translate_expectation(&read_node()?, None, self.dialect),
            "soda" => {
                let node = read_node()?;
                let mut check = Fields::from_node(&node, Syntax::Soda)?;
                check.ignore_keys(&["name"]);
                let metric = check.require_text("type")?;
                let columns =
                    if metric == "row_count" { Vec::new() } else { self.take_key(&mut check, "columns", column)? };
                let assertion = soda::translate_metric(&metric, &columns, &mut check, self.table, self.dialect)?;
                let fail = Threshold::intersect_all(check.take_comparisons(&SODA_COMPARISONS, "")?)?;
                check.reject_unread()?;
                Ok(Assertion { fail: Some(fail.ok_or_else(build_threshold_error)?), ..assertion }.into())
            }
            _ => Err(build_unknown_check_error(&engine)),
        }
    }

    /// The columns of the properties under `key`, or else `column`.
    fn take_key(&self, fields: &mut Fields, key: &str, column: Option<Column>) -> Result<Vec<Column>> {
        if let Some(column) = column.filter(|_| !fields.has_key(key)) {
            return Ok(vec![column]);
        }
        let properties = get_items(self.node, "properties");
        let names = fields.require_texts(key)?;
        Ok(names.iter().map(|name| Column::from_name(find_physical_name(properties, name).0, self.dialect)).collect())
    }
}

fn take_threshold(fields: &mut Fields, default: Option<Threshold>) -> Result<Threshold> {
    let mut thresholds = fields.take_comparisons(&COMPARISONS, "")?;
    for (key, is_complement) in [("mustBeBetween", false), ("mustNotBeBetween", true)] {
        let Some(ends) = fields.take_list(key)? else { continue };
        let [lower, upper] = ends.as_slice() else { return Err(Error::invalid(format!("`{key}` needs two numbers"))) };
        // The standard defines it as `mustBeGreaterThan` and `mustBeLessThan`.
        let interval = Interval::new(Some(lower.to_decimal()?), false, Some(upper.to_decimal()?), false);
        thresholds.push(Threshold { interval, is_complement });
    }
    Threshold::intersect_all(thresholds)?.or(default).ok_or_else(build_threshold_error)
}

fn build_threshold_error() -> Error {
    Error::invalid("it has no threshold")
}

#[cfg(test)]
mod tests {
    use crate::test_support::*;

    #[test]
    fn quality_rules() {
        let cases = r#"
metric: nullValues, mustBeLessThan: 1, unit: percent, severity: warning
  nulls: { column: c, below: 1%, severity: warn }
metric: missingValues, arguments: { missingValues: ["", n/a] }, mustBe: 0
  failed_rows: { condition: "\"c\" IN ('', 'n/a')" }
metric: invalidValues, arguments: { validValues: ["", null, NO] }, mustBeBetween: [0, 5]
  allowed: { column: c, values: ["", "NO"], min: 1, max: 4 }
rule: duplicateCount, mustBeLessOrEqualTo: 2
  duplicates: { columns: [c], count: keys, max: 2 }
type: sql, query: "SELECT COUNT(*) FROM ${object} WHERE {property} < 0", mustBe: 0
  failed_rows: { condition: '"c" < 0' }
type: sql, query: "select avg({property}) from t", mustBeGreaterThan: 1, mustBeLessOrEqualTo: 2
  metric: { sql: 'avg("c")', above: 1, max: 2 }
type: custom, engine: soda, implementation: "type: duplicate_count\ncolumns: [a, b]\nmust_be_less_than: 3"
  duplicates: { columns: [a, b], count: keys, max: 2 }
type: custom, engine: greatExpectations, implementation: { type: expect_table_row_count_to_be_between, kwargs: { minValue: 5 } }
  row_count: { min: 5 }
type: text, description: Verified.
  ! it is prose
metric: nullValues
  ! no threshold
metric: nullValues, mustBe: 0, severity: medium
  ! `severity: medium`"#;
        let cases = cases.lines().fold(String::new(), |text, line| {
            let schema =
                if line.is_empty() || line.starts_with(' ') { "" } else { "  schema: { columns: { c: any } }\n" };
            format!("{text}{line}\n{schema}")
        });
        let contract = "{ kind: DataContract, apiVersion: v3.1.0, schema: [{ name: t, properties: [{ name: c, quality: [{ CHECK }] }] }] }";
        assert_cases(contract, Postgres, &cases);
    }
}
