//! Reads a SodaCL file: its sections, and the checks that are not metrics.

use std::collections::HashSet;

use lakegate_config::node::Node;
use lakegate_core::{Error, Result};
use lakegate_sql::Dialect;
use regex::regex;

use super::{
    metric_check::{apply_thresholds, translate_metric},
    table_names::merge_tables,
    validity::VALIDITY_KEYS,
};
use crate::{
    fields::{Fields, get_items, get_text, list_entries, list_items, split_check},
    keys::{find_similar_key, report_unknown_keys, suggest_key},
    model::{Assertion, Check, Measure, Source, Translation, build_unknown_check_error},
    predicate::{Column, Predicate},
    query::{is_same_table, translate_row_query},
    scalar::{Scalar, Syntax},
    schema::translate_columns,
};

const REPORTING_KEYS: [&str; 6] =
    ["name", "identity", "attributes", "samples_limit", "samples_columns", "collect_failed_rows"];

/// Whether `root` has a section of checks.
pub fn is_sodacl(root: &Node) -> bool {
    list_entries(root).any(|(header, _)| {
        header.starts_with("checks for ")
            || header.starts_with("for each ")
            || parse_misspelled_header(header).is_some()
    })
}

/// The table in a header such as `check for t`.
fn parse_misspelled_header(header: &str) -> Option<&str> {
    let (index, _) = header.match_indices(' ').nth(1)?;
    find_similar_key(&header[..index], ["checks for"]).map(|_| header[index..].trim())
}

/// An omission for each key of a `configurations for` section that is not `SETTING for COLUMN`.
fn report_configuration_keys(section: &Node) -> Vec<Check> {
    let known: Vec<String> = VALIDITY_KEYS.split(' ').map(|key| key.replace('_', " ")).collect();
    let report_entry = |(key, value): (&str, &Node)| {
        let setting = key.split_once(" for ").map(|(setting, _)| setting.replace('_', " "));
        if key.starts_with("x-") || setting.as_ref().is_some_and(|setting| known.contains(setting)) {
            return None;
        }
        let fix = setting.and_then(|setting| suggest_key(&setting, known.iter().map(String::as_str)));
        let error = Error::invalid(format!("`{key}` is not a column configuration"))
            .with_fix(fix.unwrap_or("write it as in `valid values for COLUMN`".into()));
        Some(Check::new(value, key, Err(error)))
    };
    list_entries(section).filter_map(report_entry).collect()
}

/// Reads every table of the file. `selected` is a further table if a wildcard of `for each dataset` matches it.
pub fn read_sodacl(root: &Node, selected: Option<&str>, dialect: Dialect) -> Source {
    let mut source = Source::new("SodaCL");
    let headers = list_entries(root).filter_map(|(header, _)| parse_header(header, "checks for "));
    let known: Vec<&str> = headers.map(|(table, _)| table).chain(selected).collect();
    for (header, body) in list_entries(root) {
        let mut add_checks = |table: &str, partition, checks: &[Node]| {
            let section = Section { root, table, partition, dialect };
            // A list item with only `attributes` labels the section's checks.
            let checks = checks.iter().filter(|node| node.get("attributes").is_none() || node.entries().len() > 1);
            source.add_checks(table, checks.map(|node| section.read_check(node)));
        };
        if let Some((table, partition)) = parse_header(header, "checks for ") {
            add_checks(table, partition, list_items(body));
        } else if header.starts_with("for each dataset ") || header.starts_with("for each table ") {
            for (index, table) in list_datasets(body, &known).into_iter().enumerate() {
                // Translating every check for every table would take quadratic time. The others are only listed.
                let is_candidate = selected.map_or(index == 0, |selected| is_same_table(table, selected));
                add_checks(table, None, if is_candidate { get_items(body, "checks") } else { &[] });
            }
            source.file_checks.extend(report_unknown_keys(body, "a `for each` section", "datasets tables checks name"));
        } else if header.starts_with("filter ") {
            source.file_checks.extend(report_unknown_keys(body, "a filter", "where"));
        } else if header.starts_with("configurations for ") {
            source.file_checks.extend(report_configuration_keys(body));
        } else if let Some(table) = parse_misspelled_header(header) {
            let error = Error::invalid(format!("`{header}` is not a section of SodaCL"))
                .with_fix(format!("did you mean `checks for {table}`?"));
            source.file_checks.push(Check::new(body, header, Err(error)));
            source.add_checks(parse_header(table, "").map_or(table, |(name, _)| name), []);
        } else if header != "variables" && !header.starts_with("x-") {
            source.file_checks.push(Check::new(body, header, Err(build_unknown_check_error(header))));
        }
    }
    merge_tables(&mut source, selected, dialect);
    source
}

/// The table and the filter's name in `PREFIX table [filter]`.
fn parse_header<'a>(header: &'a str, prefix: &str) -> Option<(&'a str, Option<&'a str>)> {
    let rest = header.strip_prefix(prefix)?.trim();
    Some(match rest.strip_suffix(']').and_then(|rest| rest.rsplit_once('[')) {
        Some((table, partition)) => (table.trim(), Some(partition.trim())),
        None => (rest, None),
    })
}

/// The tables of a `for each` section: those that it names, and those of `known` that a wildcard matches.
fn list_datasets<'a>(section: &'a Node, known: &[&'a str]) -> Vec<&'a str> {
    let items = ["datasets", "tables"].into_iter().flat_map(|key| get_items(section, key)).filter_map(Node::text);
    let (excluded, included): (Vec<&str>, Vec<&str>) = items.partition(|item| item.starts_with("exclude "));
    let included: Vec<&str> = included.iter().map(|item| item.trim_start_matches("include ").trim()).collect();
    let is_match = |pattern: &str, table: &str| {
        let pattern = regex::escape(pattern.trim()).replace('%', ".*").replace(r"\*", ".*");
        regex::Regex::new(&format!("(?i)^{pattern}$")).is_ok_and(|pattern| pattern.is_match(table))
    };
    let mut tables: Vec<&str> = included.iter().copied().filter(|item| !item.contains(['%', '*'])).collect();
    tables.extend(known.iter().filter(|table| included.iter().any(|pattern| is_match(pattern, table))));
    // Soda ignores case here, and the checks must join those of the table's own section.
    for table in &mut tables {
        *table = known.iter().find(|name| name.eq_ignore_ascii_case(table)).unwrap_or(table);
    }
    let mut previous = HashSet::new();
    tables.retain(|table| previous.insert(table.to_lowercase()));
    tables.retain(|table| !excluded.iter().any(|pattern| is_match(&pattern["exclude ".len()..], table)));
    tables
}

/// The context of the checks under one header.
struct Section<'a> {
    root: &'a Node,
    table: &'a str,
    /// The name of the dataset filter.
    partition: Option<&'a str>,
    dialect: Dialect,
}

impl<'a> Section<'a> {
    fn read_check(&self, node: &'a Node) -> Check {
        let (line, settings) = match split_check(node) {
            Ok(parts) => parts,
            Err(error) => return Check::new(node, "check", Err(error)),
        };
        let name = settings.and_then(|settings| get_text(settings, "name")).unwrap_or(line);
        Check::new(node, name, self.translate_check(node, settings))
    }

    fn translate_check(&self, node: &Node, settings: Option<&'a Node>) -> Result<Translation> {
        let line = Scalar::from_node(node.entries().first().map_or(node, |(key, _)| key), Syntax::Soda)?.to_string();
        let mut fields =
            settings.map_or(Ok(Fields::new(Syntax::Soda)), |node| Fields::from_node(node, Syntax::Soda))?;
        fields.rename_keys(|key| key.replace(' ', "_"));
        fields.ignore_keys(&REPORTING_KEYS);
        let mut filter = self.find_partition_filter()?;
        let reference = regex!(r"^values in\s*\(?(.+?)\)?\s+must exist in\s+([^\s(]+)\s*\(?(.+?)\)?$");
        let metric = regex!(r"^(\w+)\s*(?:\(([^)]*)\))?\s*((?:[<>=!]|between\b|not between\b).*)?$");
        // Soda runs a user's query as it is.
        if settings.is_some_and(|node| {
            node.list_keys().iter().any(|key| key.ends_with(" query") && key != "failed rows query")
        }) {
            filter = None;
        }
        let translation = if line == "schema" {
            translate_schema(&mut fields)?
        } else if line == "failed rows" {
            self.translate_failed_rows(&mut fields)?
        } else if let Some(parts) = reference.captures(&line) {
            translate_reference(self.parse_columns(&parts[1]), &parts[2], self.parse_columns(&parts[3]))?
        } else if let Some(parts) = metric.captures(&line) {
            let columns = parts.get(2).map_or(Vec::new(), |list| self.parse_columns(list.as_str()));
            let own_filter = fields.take_text("filter")?;
            fields.ignore_keys(&["failed_rows_query"]);
            if !["duplicate_count", "duplicate_percent", "freshness"].contains(&&parts[1]) {
                columns.first().inspect(|column| self.add_column_defaults(&mut fields, column));
            }
            let assertion = translate_metric(&parts[1], &columns, &mut fields, self.table, self.dialect)?;
            apply_thresholds(assertion, parts.get(3).map_or("", |text| text.as_str()), &mut fields)?
                .with_filter(own_filter)
        } else if line.starts_with("change ") || line.starts_with("anomaly ") {
            return Err(Error::invalid("it compares with Soda Cloud's history")
                .with_fix("in a pipeline, bound the measure with `usual: { within: 30% }`"));
        } else {
            return Err(build_unknown_check_error(&line));
        };
        fields.reject_unread()?;
        Ok(translation.with_filter(filter))
    }

    fn parse_columns(&self, list: &str) -> Vec<Column> {
        list.split(',').map(|sql| Column::from_sql(sql, self.dialect)).collect()
    }

    /// The bodies of the sections `PREFIX table [partition]` for this table.
    fn find_sections(&self, prefix: &str, partition: Option<&str>) -> Vec<&'a Node> {
        let is_own = |header| parse_header(header, prefix).is_some_and(|found| found == (self.table, partition));
        list_entries(self.root).filter(|(header, _)| is_own(header)).map(|(_, body)| body).collect()
    }

    fn find_partition_filter(&self) -> Result<Option<String>> {
        let Some(name) = self.partition else { return Ok(None) };
        let section = self.find_sections("filter ", self.partition).pop();
        let section = section.ok_or_else(|| Error::invalid(format!("the filter `{name}` is not in this file")))?;
        Fields::from_node(section, Syntax::Soda)?.require_text("where").map(Some)
    }

    /// Adds each `KEY for COLUMN` of the section `configurations for TABLE`.
    fn add_column_defaults(&self, fields: &mut Fields<'a>, column: &Column) {
        for (key, value) in self.find_sections("configurations for ", None).into_iter().flat_map(list_entries) {
            if let Some((key, name)) = key.split_once(" for ")
                && name.trim().eq_ignore_ascii_case(&column.sql)
            {
                fields.add_default(&key.replace(' ', "_"), value);
            }
        }
    }

    fn translate_failed_rows(&self, fields: &mut Fields) -> Result<Translation> {
        let measure = match fields.take_text("fail_query")? {
            Some(sql) => translate_row_query(&sql, self.table, self.dialect)?,
            None => Measure::Rows(Predicate::Sql(fields.require_text("fail_condition")?)),
        };
        let inline = if fields.has_key("fail") || fields.has_key("warn") { "" } else { "= 0" };
        apply_thresholds(Assertion::expect_zero(measure), inline, fields)
    }
}

fn translate_reference(columns: Vec<Column>, table: &str, referenced: Vec<Column>) -> Result<Translation> {
    if columns.len() != referenced.len() {
        return Err(Error::invalid("its two keys have different numbers of columns"));
    }
    // Soda skips a key only if all its columns are NULL.
    let null_tests = Predicate::list_null_tests(&columns);
    let is_partial = Predicate::All(vec![Predicate::Any(null_tests.clone()), Predicate::All(null_tests).negate()]);
    let partial_keys = (columns.len() > 1).then_some(Measure::Rows(is_partial));
    let measures = [Measure::Orphans { columns, table: table.into(), referenced }].into_iter().chain(partial_keys);
    Ok(measures.map(Assertion::expect_zero).collect::<Vec<_>>().into())
}

fn translate_schema(fields: &mut Fields) -> Result<Translation> {
    let mut result = Translation::default();
    for level in ["fail", "warn"] {
        let mut conditions = fields.take_fields(level)?;
        let required = conditions.take_list("when required column missing")?.unwrap_or_default();
        let mut columns: Vec<_> = required.iter().map(|name| (name.to_string(), None)).collect();
        for (name, node) in conditions.take_node("when wrong column type").into_iter().flat_map(list_entries) {
            columns.push((name.into(), Some(Scalar::from_node(node, Syntax::Soda)?.to_string())));
        }
        if !columns.is_empty() {
            let translation = translate_columns(columns).with_warning(level == "warn");
            result.assertions.extend(translation.assertions);
            result.omissions.extend(translation.omissions);
        }
        result.omissions.extend(conditions.list_unread());
    }
    if result.assertions.is_empty() && result.omissions.is_empty() {
        return Err(Error::invalid("it has no condition under `fail` or `warn`"));
    }
    Ok(result)
}

#[cfg(test)]
mod tests {
    use crate::test_support::*;

    #[test]
    fn checks_that_are_not_metrics() {
        let cases = r#"
values in (a, b) must exist in u (x, z)
  orphans: { columns: [a, b], references: { table: u, columns: [x, z] } }
  failed_rows: { condition: "(a IS NULL OR b IS NULL) AND (a IS NOT NULL OR b IS NOT NULL)" }
values in a must exist in s.u id
  orphans: { column: a, references: { table: s.u, column: id } }
failed rows: { fail condition: a > b, warn: when > 2 }
  failed_rows: { condition: "a > b", max: 2, severity: warn }
failed rows: { fail query: select * from t where a }
  failed_rows: { condition: a }
failed rows: { fail query: select * from t join u using (id) }
  ! not a plain `SELECT
schema: { warn: { when required column missing: [a, b], when wrong column type: { b: date } } }
  schema: { columns: { a: any, b: date }, severity: warn }
schema: { fail: { when wrong column type: { a: bigint }, when forbidden column present: [x] } }
  schema: { columns: { a: integer } }
  ! any width or variant of these types: a bigint
  ! `when forbidden column present` has no equivalent
change for row_count < 50
  ! usual
row_count same as u
  ! has no equivalent"#;
        assert_cases("checks for t:\n  - CHECK", Postgres, cases);
    }

    #[test]
    fn sections_apply_to_the_checks_of_their_table() {
        let text = "
filter t [daily]: { where: a or b }
configurations for t: { valid min for c: 1, valid max for c: 5 }
checks for t [daily]:
  - invalid_count(c) = 0: { valid max: 9, filter: d }
for each dataset T:
  datasets: [include t%, exclude tmp]
  checks: [row_count > 0]
automated monitoring: { datasets: [t] }";
        let import = try_import(text, Some("t"), Postgres).unwrap();
        assert_eq!(
            list_rules(&import),
            ["range: { column: c, from: 1, to: 9, where: \"(d) AND (a or b)\" }", "row_count: { min: 1 }"]
        );
        assert_eq!(import.omissions[0].name, "automated monitoring");
        assert_eq!(list_rules(&try_import(text, None, Postgres).unwrap()).len(), 2);
        assert!(try_import(text, Some("tmp"), Postgres).is_err());
    }
}
