//! Reads a dbt properties file (`schema.yml`): its tables, and their tests, constraints and source freshness.

mod arguments;
mod constraints;
mod generic_tests;
mod keys;
mod severity;

use std::collections::HashMap;

use lakegate_config::node::Node;
use lakegate_core::{Error, Result};
use lakegate_sql::Dialect;
use regex::regex;

use self::{arguments::Arguments, severity::TestConfig};
use crate::{
    fields::{Fields, get_items, get_text, is_true, require_text, split_check},
    model::{Assertion, Check, Measure, Source, Translation, convert_to_seconds, format_check_name},
    predicate::Column,
    scalar::Syntax,
    threshold::Threshold,
};

const MODEL_KEYS: [&str; 3] = ["models", "seeds", "snapshots"];
const TEST_KEYS: [&str; 2] = ["tests", "data_tests"];
const PROJECT_NOTE: &str = "Unit tests, the SQL tests in tests/ and the thresholds in dbt_project.yml are not imported.\n\
    A table from ref() has no schema here: add one unless the connection's default is right.\n";

/// Whether `root` has a list of models, seeds, snapshots or sources.
pub fn is_properties_file(root: &Node) -> bool {
    MODEL_KEYS.iter().chain(&["sources"]).any(|key| root.get(key).is_some_and(|list| !list.items().is_empty()))
}

/// Reads every table of the file. A source's table is named `source.table`.
pub fn read_properties_file(root: &Node, dialect: Dialect) -> Result<Source> {
    let (mut tables, mut project) = (Vec::new(), Project { dialect, relations: HashMap::new() });
    for model in MODEL_KEYS.iter().flat_map(|key| get_items(root, key)) {
        let name = require_text(model, "name")?;
        project.relations.insert(name.into(), vec![get_setting(model, "alias").and_then(Node::text).unwrap_or(name)]);
        tables.push((name.to_owned(), model, None));
    }
    for source in get_items(root, "sources") {
        let source_name = require_text(source, "name")?;
        for table in get_items(source, "tables") {
            let table_name = require_text(table, "name")?;
            let database = get_text(source, "database").filter(|_| dialect != Dialect::Postgres);
            let schema = get_text(source, "schema").unwrap_or(source_name);
            let parts = database.into_iter().chain([schema, get_text(table, "identifier").unwrap_or(table_name)]);
            project.relations.insert(format!("{source_name}.{table_name}"), parts.collect());
            tables.push((format!("{source_name}.{table_name}"), table, Some(source)));
        }
    }
    let mut result = Source { note: PROJECT_NOTE, ..Source::new("dbt") };
    for (name, table, source) in tables {
        result.add_checks(&name, project.read_table(table));
        result.add_checks(&name, keys::report_table_keys(table, source.is_some()));
        result.add_checks(&name, source.and_then(|source| read_freshness(source, table, dialect)));
    }
    for test in TEST_KEYS.iter().flat_map(|key| get_items(root, key)) {
        let error = Error::invalid("a singular test's SQL is in another file").with_fix("write it as `failed_rows`");
        result.file_checks.push(Check::new(test, get_text(test, "name").unwrap_or("test"), Err(error)));
    }
    result.file_checks.extend(keys::report_file_keys(root));
    Ok(result)
}

/// A setting that may be written under `config` or beside it.
fn get_setting<'a>(node: &'a Node, key: &str) -> Option<&'a Node> {
    node.get("config").and_then(|config| config.get(key)).or(node.get(key))
}

/// What a test needs from the rest of the file.
struct Project<'a> {
    dialect: Dialect,
    /// The parts of each table's name in the database, by `model` or `source.table`.
    relations: HashMap<String, Vec<&'a str>>,
}

impl Project<'_> {
    fn read_table(&self, table: &Node) -> Vec<Check> {
        let list_tests = |node| TEST_KEYS.into_iter().flat_map(move |key| get_items(node, key));
        let mut checks = Vec::from_iter(constraints::read_contract(table));
        checks.extend(list_tests(table).map(|test| self.read_test(test, None)));
        checks
            .extend(get_items(table, "constraints").iter().map(|node| constraints::read_constraint(self, node, None)));
        for node in get_items(table, "columns") {
            let Some(name) = get_text(node, "name") else {
                checks.push(Check::new(node, "column", Err(Error::invalid("`name` is missing"))));
                continue;
            };
            let sql =
                if is_true(node, "quote", Syntax::Dbt) { self.dialect.quote_identifier(name) } else { name.into() };
            let column = Column::from_sql(&sql, self.dialect);
            checks.extend(list_tests(node).map(|test| self.read_test(test, Some(column.clone()))));
            let read_constraint = |node| constraints::read_constraint(self, node, Some(column.clone()));
            checks.extend(get_items(node, "constraints").iter().map(read_constraint));
        }
        if let Some(versions) = table.get("versions") {
            let error = Error::invalid("a version can change the columns and the tests")
                .with_fix("import one version, written as a model of its own");
            checks.push(Check::new(versions, "versions", Err(error)));
        }
        checks
    }

    fn read_test(&self, node: &Node, column: Option<Column>) -> Check {
        let (kind, settings) = match (get_text(node, "test_name"), split_check(node)) {
            (Some(kind), _) => (kind, node),
            (None, Ok((kind, settings))) => (kind, settings.unwrap_or(node)),
            (None, Err(error)) => return Check::new(node, "test", Err(error)),
        };
        let find_text = |key| get_text(settings, key).or_else(|| get_text(settings.get("arguments")?, key));
        let subject = column.as_ref().map(|column| column.sql.as_str()).or(find_text("column_name"));
        let name = find_text("name").map_or_else(|| format_check_name(kind, subject), String::from);
        let translate = || {
            let mut fields = Fields::new(Syntax::Dbt);
            if node.text().is_none() {
                fields.add_mapping(settings)?;
            }
            self.translate_test(kind, fields, column)
        };
        let description = find_text("description").filter(|text| !text.contains("{{"));
        Check::new(node, name, translate()).with_description(description)
    }

    fn translate_test(&self, kind: &str, mut fields: Fields, column: Option<Column>) -> Result<Translation> {
        // `config` is valid beside `arguments` and inside it.
        fields.flatten_key("config")?;
        fields.flatten_key("arguments")?;
        fields.flatten_key("config")?;
        fields.ignore_keys(&["test_name", "name", "description"]);
        if !fields.take_flag("enabled", true)? {
            return Ok(Translation::from_note("left out, since it has `enabled: false`"));
        }
        let config = TestConfig::from_fields(&mut fields)?;
        let own_column = fields.take_text("column_name")?.map(|sql| Column::from_sql(&sql, self.dialect));
        let mut arguments = Arguments { fields, column: column.or(own_column), dialect: self.dialect };
        let test = generic_tests::translate_test(self, kind, &mut arguments)?;
        arguments.fields.reject_unread()?;
        config.apply_to(test)
    }

    /// The table that `ref('model')` or `source('source', 'table')` stands for.
    fn resolve_relation(&self, call: Option<&Node>) -> Result<String> {
        let call = call.and_then(Node::text).unwrap_or_default().trim_matches(['{', '}', ' ', '\n']);
        let pattern = regex!(r#"^(ref|source)\s*\(\s*['"]([^'"]+)['"]\s*(?:,\s*['"]([^'"]+)['"]\s*)?\)$"#);
        let captures = pattern.captures(call);
        let groups: Vec<&str> =
            captures.iter().flat_map(|all| all.iter().skip(1).flatten()).map(|m| m.as_str()).collect();
        let name = match groups[..] {
            ["ref", model] | ["ref", _, model] => model.to_owned(),
            ["source", source, table] => format!("{source}.{table}"),
            _ => return Err(Error::invalid(format!("`to` is `{call}`; expected ref('model') or source('a', 'b')"))),
        };
        let name = self.relations.get(&name).map_or(name, |parts| parts.join("."));
        if name.contains("{{") {
            return Err(Error::invalid(format!("the table's name `{name}` has a template"))
                .with_fix("replace it with its value, and import again"));
        }
        Ok(name)
    }
}

/// A table's `freshness` overrides its source's key by key, and null disables it.
fn read_freshness(source: &Node, table: &Node, dialect: Dialect) -> Option<Check> {
    let levels: Vec<&Node> = [source, table].iter().filter_map(|node| get_setting(node, "freshness")).collect();
    let node = levels.last().filter(|node| !node.entries().is_empty())?;
    let translate = || {
        let mut fields = Fields::new(Syntax::Dbt);
        levels.iter().try_for_each(|level| fields.add_mapping(level))?;
        for key in ["loaded_at_field", "loaded_at_query"] {
            get_setting(table, key).or(get_setting(source, key)).inspect(|value| fields.add_default(key, value));
        }
        let mut read_threshold = |key| -> Result<Option<Threshold>> {
            let mut age = fields.take_fields(key)?;
            let (count, period) = (age.take_decimal("count")?, age.take_text("period")?);
            age.reject_unread()?;
            let Some(count) = count else { return Ok(None) };
            let period = period.ok_or_else(|| Error::invalid("`period` is missing"))?;
            Ok(Some(Threshold::at_most(convert_to_seconds(&count, &period)?)))
        };
        let (fail, warn) = (read_threshold("error_after")?, read_threshold("warn_after")?);
        if fail.is_none() && warn.is_none() {
            fields.ignore_keys(&["loaded_at_field", "loaded_at_query", "filter"]);
            fields.reject_unread()?;
            return Ok(Translation::from_note("left out, since it has no `warn_after` or `error_after`"));
        }
        let column = Column::from_sql(&fields.require_text("loaded_at_field")?, dialect);
        let filter = fields.take_text("filter")?;
        fields.reject_unread()?;
        let assertion = Assertion::expect_zero(Measure::Freshness { column, is_end_of_day: false });
        Ok(Translation::from(Assertion { fail, warn, ..assertion }).with_filter(filter))
    };
    Some(Check::new(node, "freshness", translate()))
}

#[cfg(test)]
mod tests {
    use crate::test_support::*;

    #[test]
    fn old_and_new_syntax_give_the_same_rule() {
        let import = import_text(
            "
x: &shared { values: [a], config: { severity: warn } }
seeds:
  - name: t
    data_tests: [accepted_values: { column_name: c, arguments: { <<: *shared } }]
    columns:
      - name: c
        tests:
          - accepted_values: { values: [a], severity: WARN, tags: [x], name: own }
          - { test_name: accepted_values, name: other, arguments: { values: [a] }, config: { severity: warn } }",
        );
        assert_eq!(list_rules(&import), ["allowed: { column: c, values: [a], severity: warn }"; 3]);
        assert_eq!(list_names(&import), ["accepted_values(c)", "own", "other"]);
    }

    #[test]
    fn relations_resolve_through_aliases_and_sources() {
        let text = r#"
sources:
  - { name: shop, database: db, schema: raw, tables: [{ name: users, identifier: app_users }] }
  - { name: env, schema: "{{ env_var('S') }}", tables: [{ name: users }] }
models:
  - { name: items, config: { alias: dim_items } }
  - name: t
    columns:
      - name: Key
        quote: true
        tests:
          - relationships: { to: "source('shop', 'users')", field: id }
          - relationships: { to: '{{ ref("items") }}', field: id }
          - relationships: { to: "source('env', 'users')", field: id }"#;
        for (dialect, table) in [(Postgres, "raw.app_users"), (Trino, "db.raw.app_users")] {
            let import = try_import(text, Some("t"), dialect).unwrap();
            let format_rule =
                |table| format!("orphans: {{ column: Key, references: {{ table: {table}, column: id }} }}");
            assert_eq!(list_rules(&import), [table, "dim_items"].map(format_rule));
            assert!(import.omissions[0].error.message.contains("has a template"));
        }
    }

    #[test]
    fn source_freshness_is_inherited_by_key() {
        let source = "sources: [{ name: s, loaded_at_field: at, freshness: { warn_after: { count: 2, period: hour } }, \
            tables: [{ name: t, columns: [{ name: a, tests: [not_null] }], CHECK }] }]";
        let cases = "
description: inherits
  nulls: { column: a }
  freshness: { column: at, max: 2h, severity: warn }
config: { loaded_at_field: b, freshness: { error_after: { count: 1, period: day }, filter: x } }
  nulls: { column: a }
  freshness: { column: b, where: x, max: 1d }
  freshness: { column: b, where: x, max: 2h, severity: warn }
freshness: null
  nulls: { column: a }
loaded_at_field: cast(b as timestamp)
  nulls: { column: a }
  ! is an expression";
        assert_cases(source, Postgres, cases);
    }
}
