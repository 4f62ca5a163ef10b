//! Reads a Soda 4 data contract.

use lakegate_config::node::Node;
use lakegate_core::{Error, Result};
use lakegate_sql::Dialect;

use super::validity::{VALIDITY_KEYS, Validity, is_validity_key};
use crate::{
    fields::{Fields, build_value_error, get_items, get_text, is_true, list_entries, require_text, split_check},
    keys::{report_unknown_keys, suggest_key},
    model::{
        Assertion, Check, DuplicateCount, Measure, Source, Translation, build_unknown_check_error, convert_to_seconds,
        format_check_name, render_statistic,
    },
    predicate::{Column, Predicate},
    query::{translate_metric_query, translate_row_query},
    scalar::Syntax,
    schema::{build_extra_columns_error, translate_columns},
    threshold::{Threshold, Unit},
};

const CONTRACT_KEYS: [&str; 8] =
    ["dataset", "columns", "checks", "filter", "variables", "check_attributes", "description", "owner"];
/// The keys of a column that cannot change the verdict of its own checks.
const COLUMN_KEYS: [&str; 8] = ["attributes", "tags", "meta", "name", "checks", "data_type", "optional", "description"];
/// The keys of a column that only the schema check reads.
const TYPE_DETAIL_KEYS: [&str; 4] =
    ["character_maximum_length", "numeric_precision", "numeric_scale", "datetime_precision"];
/// The comparisons, without `must_be_`.
const COMPARISONS: [(&str, &str); 4] =
    [("greater_than", ">"), ("greater_than_or_equal", ">="), ("less_than", "<"), ("less_than_or_equal", "<=")];

/// Whether `root` names a dataset and has columns or checks.
pub fn is_contract(root: &Node) -> bool {
    get_text(root, "dataset").is_some() && (root.get("columns").is_some() || root.get("checks").is_some())
}

/// Reads the contract's one table.
pub fn read_contract(root: &Node, dialect: Dialect) -> Result<Source> {
    let contract = Contract { root, table: format_table(require_text(root, "dataset")?, dialect), dialect };
    let mut source = Source::new("a Soda contract");
    source.add_checks(&contract.table, get_items(root, "checks").iter().map(|node| contract.read_check(node, None)));
    let column_keys = [&COLUMN_KEYS[..], &TYPE_DETAIL_KEYS, &[VALIDITY_KEYS, "column_expression"]].concat().join(" ");
    for column in get_items(root, "columns") {
        // Otherwise each of the column's checks reports the key, which could change its verdict.
        if get_items(column, "checks").is_empty() {
            source.add_checks(&contract.table, report_unknown_keys(column, "a Soda column", &column_keys));
        }
        let checks = get_items(column, "checks").iter().map(|node| contract.read_check(node, Some(column)));
        source.add_checks(&contract.table, checks);
    }
    for (key, node) in list_entries(root).filter(|(key, _)| !CONTRACT_KEYS.contains(key) && !key.starts_with("x-")) {
        let error = suggest_key(key, CONTRACT_KEYS).into_iter().fold(build_unknown_check_error(key), Error::with_fix);
        source.file_checks.push(Check::new(node, key, Err(error)));
    }
    Ok(source)
}

/// The table that `data_source/database/schema/table` names. Soda quotes each part.
fn format_table(dataset: &str, dialect: Dialect) -> String {
    let parts: Vec<&str> = dataset.split('/').skip(usize::from(dataset.contains('/'))).collect();
    let part_count = if dialect == Dialect::Postgres { 2 } else { 3 };
    let quote_part = |part: &&str| match part.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '_')) {
        true => (*part).to_owned(),
        false => format!("\"{}\"", part.replace('"', "\"\"")),
    };
    parts[parts.len().saturating_sub(part_count)..].iter().map(quote_part).collect::<Vec<_>>().join(".")
}

struct Contract<'a> {
    root: &'a Node,
    table: String,
    dialect: Dialect,
}

impl<'a> Contract<'a> {
    fn read_check(&self, node: &'a Node, column: Option<&'a Node>) -> Check {
        let (kind, settings) = match split_check(node) {
            Ok(parts) => parts,
            Err(error) => return Check::new(node, "check", Err(error)),
        };
        let default_name = format_check_name(kind, column.and_then(|column| get_text(column, "name")));
        let name = settings.and_then(|settings| get_text(settings, "name")).map_or(default_name, String::from);
        Check::new(node, name, self.translate_check(kind, settings, column))
    }

    fn translate_check(&self, kind: &str, settings: Option<&'a Node>, column: Option<&'a Node>) -> Result<Translation> {
        let mut fields =
            settings.map_or(Ok(Fields::new(Syntax::Soda)), |node| Fields::from_node(node, Syntax::Soda))?;
        fields.ignore_keys(&["name", "qualifier", "attributes", "store_failed_rows"]);
        for (key, value) in column.into_iter().flat_map(list_entries) {
            let is_unused = match kind {
                "missing" | "duplicate" => is_validity_key(key) && !key.starts_with("missing"),
                "failed_rows" | "metric" => is_validity_key(key) || key == "column_expression",
                _ => false,
            };
            let is_unused =
                is_unused && (key == "column_expression" || VALIDITY_KEYS.split(' ').any(|name| name == key));
            if !is_unused && !key.starts_with("x-") && !COLUMN_KEYS.contains(&key) && !TYPE_DETAIL_KEYS.contains(&key) {
                fields.add_default(key, value);
            }
        }
        let mut threshold = fields.take_fields("threshold")?;
        let is_warning = match threshold.take_text("level")?.as_deref() {
            None | Some("fail") => false,
            Some("warn") => true,
            Some(level) => return Err(build_value_error("level", level)),
        };
        let mut filters =
            [Fields::from_node(self.root, Syntax::Soda)?.take_text("filter")?, fields.take_text("filter")?];
        let translation = if kind == "schema" {
            self.translate_schema(&mut fields)?
        } else {
            // Soda runs a user's query as it is.
            if fields.has_key("query") {
                filters = [None, None];
            }
            let name = fields.take_text("column")?.or(column.and_then(|node| get_text(node, "name")).map(Into::into));
            let column = match fields.take_text("column_expression")? {
                Some(sql) => Some(Column::from_sql(&sql, self.dialect)),
                None => name.map(|name| Column::from_name(&name, self.dialect)),
            };
            let column = column.ok_or_else(|| Error::invalid("it has no column"));
            apply_threshold(self.translate_measure(kind, column, &mut fields)?, kind, &mut threshold)?.into()
        };
        fields.reject_unread()?;
        threshold.reject_unread()?;
        Ok(filters.into_iter().fold(translation.with_warning(is_warning), Translation::with_filter))
    }

    fn translate_measure(&self, kind: &str, column: Result<Column>, fields: &mut Fields) -> Result<Assertion> {
        let dialect = self.dialect;
        let measure = match kind {
            "row_count" => Measure::RowCount,
            "freshness" => Measure::Freshness { column: column?, is_end_of_day: false },
            "missing" => Measure::Rows(Validity::from_fields(fields, &column?, false)?.build_missing_condition()),
            "invalid" if fields.has_key("valid_reference_data") => {
                let mut reference = fields.take_fields("valid_reference_data")?;
                let table = format_table(&reference.require_text("dataset")?, dialect);
                let referenced = vec![Column::from_name(&reference.require_text("column")?, dialect)];
                reference.reject_unread()?;
                Measure::Orphans { columns: vec![column?], table, referenced }
            }
            "invalid" => Measure::Rows(Validity::from_fields(fields, &column?, false)?.build_invalid_condition()?),
            "duplicate" if fields.has_key("columns") => {
                let columns =
                    fields.require_texts("columns")?.iter().map(|name| Column::from_name(name, dialect)).collect();
                Measure::Duplicates { columns, count: DuplicateCount::Surplus, nulls_are_equal: true }
            }
            "duplicate" => Measure::from_key(vec![column?], DuplicateCount::Surplus),
            "aggregate" => {
                let (column, function) = (column?, fields.require_text("function")?);
                // Unlike Soda 3, it includes the invalid values.
                if Validity::from_fields(fields, &column, false)?.has_missing_values() {
                    return Err(Error::invalid("its column has missing values other than NULL")
                        .with_fix("write a `metric` whose `where` leaves them out"));
                }
                let sql = render_statistic(&function.to_lowercase(), &column, dialect);
                Measure::Aggregate(sql.ok_or_else(|| build_value_error("function", &function))?)
            }
            "metric" if let Some(sql) = fields.take_text("query")? => {
                let (measure, filter) = translate_metric_query(&sql, &self.table, dialect)?;
                return Ok(Assertion::expect_zero(measure).with_filter(filter));
            }
            "metric" => Measure::Aggregate(fields.require_text("expression")?),
            "failed_rows" => match fields.take_text("query")? {
                Some(sql) => translate_row_query(&sql, &self.table, dialect)?,
                None => Measure::Rows(Predicate::Sql(fields.require_text("expression")?)),
            },
            _ => return Err(build_unknown_check_error(kind)),
        };
        Ok(Assertion::expect_zero(measure))
    }

    fn translate_schema(&self, fields: &mut Fields) -> Result<Translation> {
        let (mut columns, mut omissions) = (Vec::new(), Vec::new());
        for node in get_items(self.root, "columns") {
            let (name, type_name) = (require_text(node, "name")?, get_text(node, "data_type"));
            let detail = TYPE_DETAIL_KEYS.iter().find(|key| node.get(key).is_some());
            omissions.extend(detail.map(|key| Error::invalid(format!("`{key}` of `{name}` has no equivalent"))));
            if !is_true(node, "optional", Syntax::Soda) {
                columns.push((name.to_owned(), type_name.map(String::from)));
            } else if type_name.is_some() {
                omissions
                    .push(Error::invalid(format!("`schema` cannot test the type of the optional column `{name}`")));
            }
        }
        let allows_extra = fields.take_flag("allow_extra_columns", false)?;
        let allows_reordering = fields.take_flag("allow_other_column_order", false)?;
        omissions.extend((!allows_extra || !allows_reordering).then(build_extra_columns_error));
        let mut translation = translate_columns(columns);
        translation.omissions.extend(omissions);
        Ok(translation)
    }
}

fn apply_threshold(mut assertion: Assertion, kind: &str, fields: &mut Fields) -> Result<Assertion> {
    let mut passing = match (take_threshold(fields)?, kind) {
        (Some(passing), _) => passing,
        (None, "row_count") => Threshold::at_least(1),
        (None, "missing" | "invalid" | "duplicate" | "failed_rows") => Threshold::zero(),
        (None, _) => return Err(Error::invalid("it has no threshold")),
    };
    if kind == "freshness" {
        let unit = fields.require_text("unit")?;
        passing.interval = passing.interval.try_map(|count| convert_to_seconds(count, &unit))?;
    }
    match (fields.take_text("metric")?.as_deref(), kind) {
        (None | Some("count"), _) => {}
        (Some("percent"), "missing" | "invalid" | "duplicate" | "failed_rows") => assertion.unit = Unit::Percent,
        (Some(metric), _) => return Err(build_value_error("metric", metric)),
    }
    // The duplicates of one column are a percentage of its non-NULL values.
    if let (Measure::Duplicates { columns, nulls_are_equal: false, .. }, Unit::Percent) =
        (&assertion.measure, assertion.unit)
    {
        assertion.filters.push(Predicate::Any(Predicate::list_null_tests(columns)).negate());
    }
    Ok(Assertion { fail: Some(passing), ..assertion })
}

fn take_threshold(fields: &mut Fields) -> Result<Option<Threshold>> {
    let mut thresholds = fields.take_comparisons(&[("must_be", "="), ("must_not_be", "!=")], "")?;
    thresholds.extend(fields.take_comparisons(&COMPARISONS, "must_be_")?);
    for key in ["must_be_between", "must_be_not_between"] {
        let mut range = fields.take_fields(key)?;
        let ends = range.take_comparisons(&COMPARISONS, "")?.into_iter();
        range.reject_unread()?;
        // The ends of `must_be_not_between` are those of the passing values on either side.
        thresholds.extend(match key {
            "must_be_between" => Threshold::intersect_all(ends)?,
            _ => Threshold::intersect_all(ends.map(Threshold::negate))?.map(Threshold::negate),
        });
    }
    Threshold::intersect_all(thresholds)
}

#[cfg(test)]
mod tests {
    use crate::test_support::*;

    #[test]
    fn column_checks() {
        let cases = r#"
missing:
  nulls: { column: c }
invalid: { threshold: { metric: percent, must_be_less_than: 5, level: warn } }
  range: { column: c, from: 0, below: 5%, severity: warn }
invalid: { valid_min: 2, invalid_format: { name: x, regex: ^a } }
  range: { column: c, from: 2 }
  failed_rows: { condition: "\"c\" ~ '^a'" }
duplicate: { threshold: { metric: percent, must_be_less_than_or_equal: 4 } }
  duplicates: { columns: [c], where: '"c" IS NOT NULL', max: 4% }
aggregate: { function: avg, threshold: { must_be_between: { greater_than: 1, less_than_or_equal: 2 } } }
  metric: { sql: 'avg("c")', above: 1, max: 2 }
invalid: { valid_reference_data: { dataset: a/b/c/d, column: id } }
  ! `valid_min` has no equivalent
missing: { threshold: { must_be: 0, additional: { level: warn } } }
  ! `additional` has no equivalent"#;
        assert_cases("dataset: s/db/public/t\ncolumns: [{ name: c, valid_min: 0, checks: [CHECK ] }]", Postgres, cases);
    }

    #[test]
    fn dataset_checks() {
        let cases = r#"
row_count:
  row_count: { where: x, min: 1 }
row_count: { threshold: { must_be_not_between: { less_than: 5, greater_than_or_equal: 8 } } }
  metric: { sql: "CASE WHEN count(*) >= 5 AND count(*) <= 7 THEN 1 ELSE 0 END", where: x, max: 0 }
duplicate: { columns: [a, b], filter: z }
  duplicates: { columns: [a, b], nulls: equal, where: "(x) AND (z)" }
freshness: { column: a, threshold: { unit: hour, must_be_less_than: 1.5 } }
  freshness: { column: a, where: x, below: "1h30m" }
invalid: { column: a, valid_reference_data: { dataset: s/db/public/Users, column: id } }
  orphans: { column: a, references: { table: 'public."Users"', column: id }, where: x }
schema:
  schema: { columns: { c: boolean } }
  ! accepts extra columns
schema: { allow_extra_columns: true, allow_other_column_order: true }
  schema: { columns: { c: boolean } }
group_by: { query: select 1 }
  ! `group_by` has no equivalent"#;
        let contract = "dataset: s/db/public/t\nfilter: x\nchecks: [CHECK ]\n\
            columns: [{ name: c, data_type: boolean }, { name: d, optional: true }]";
        assert_cases(contract, Postgres, cases);
    }
}
