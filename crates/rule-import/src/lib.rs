//! Translates another tool's checks to a rules file. Nothing here does I/O.
//!
//! One module for each format reads its checks into the `model`, `lower` turns those into rules, and `output` validates
//! and prints them. A check whose meaning is not known exactly becomes an omission, never an approximate rule.

mod dbt;
mod fields;
mod gx;
mod keys;
mod lower;
mod model;
mod odcs;
mod output;
mod predicate;
mod query;
mod scalar;
mod schema;
mod soda;
#[cfg(test)]
mod test_support;
mod threshold;

use lakegate_config::Document;
use lakegate_core::{Error, Result};
use lakegate_sql::Dialect;

use crate::model::{Check, Source};
pub use crate::output::{Import, Omission};

/// Translates the checks of one table in `document`, whose format is detected from its content.
///
/// `table` may be `None` if the file has only one. `dialect` is that of the source's SQL and of any generated SQL.
pub fn import_rules(document: &Document, table: Option<&str>, dialect: Dialect) -> Result<Import> {
    let root = document.root();
    let source = if odcs::is_contract(root) {
        odcs::read_contract(root, dialect)?
    } else if gx::is_suite(root) {
        gx::read_suite(root, table, dialect)
    } else if soda::contract::is_contract(root) {
        soda::contract::read_contract(root, dialect)?
    } else if soda::sodacl::is_sodacl(root) {
        soda::sodacl::read_sodacl(root, table, dialect)
    } else if dbt::is_properties_file(root) {
        dbt::read_properties_file(root, dialect)?
    } else {
        return Err(Error::invalid("the file's format is not recognized").with_fix(
            "pass a dbt schema.yml, SodaCL checks, a Soda 4 contract, a Great Expectations suite or an ODCS 3 contract",
        ));
    };
    let (format, note) = (source.format, source.note);
    let (table, checks) = select_table(source, table)?;
    if checks.is_empty() {
        return Err(Error::invalid(format!("`{table}` has no checks")).with_fix("run `lakegate rules suggest` on it"));
    }
    output::render_import(&format!("Imported from {format}: {table}\n{note}"), &checks, dialect)
}

/// The name and the checks of the table that `expected` names, with or without its qualifiers.
fn select_table(mut source: Source, expected: Option<&str>) -> Result<(String, Vec<Check>)> {
    let names: Vec<&str> = source.tables.keys().map(String::as_str).collect();
    let candidates: Vec<&str> = match expected {
        None => names.clone(),
        Some(expected) if names.contains(&expected) => vec![expected],
        Some(expected) => names.iter().copied().filter(|name| query::is_same_table(name, expected)).collect(),
    };
    let list_names = |names: &[&str]| format!("pass --table with one of {}", names.join(", "));
    let name = match (candidates.as_slice(), expected) {
        ([name], _) => (*name).to_owned(),
        _ if names.is_empty() => {
            return Err(Error::invalid(format!("the file has the format of {}, but names no table", source.format))
                .with_fix("pass a file with checks, and --table if it selects its tables by a wildcard"));
        }
        ([], Some(expected)) => {
            return Err(Error::invalid(format!("the file has no table `{expected}`")).with_fix(list_names(&names)));
        }
        _ => return Err(Error::invalid("the file has several tables").with_fix(list_names(&candidates))),
    };
    let mut checks = source.tables.swap_remove(&name).unwrap_or_default();
    checks.append(&mut source.file_checks);
    Ok((name, checks))
}

#[cfg(test)]
mod tests {
    use crate::test_support::*;

    const TABLES: &str = "
models: [{name: orders, columns: [{name: a, tests: [not_null]}]}, {name: empty}]
sources:
  - {name: raw, tables: [{name: orders, columns: [{name: b, tests: [not_null]}]}, {name: items}]}
  - {name: old, tables: [{name: items}, {name: Users, columns: [{name: c, tests: [not_null]}]}]}";

    #[test]
    fn table_is_selected_by_exact_or_unqualified_name() {
        for (table, column) in [("orders", "a"), ("raw.orders", "b"), ("users", "c")] {
            let import = try_import(TABLES, Some(table), Postgres).unwrap();
            assert_eq!(list_rules(&import), [format!("nulls: {{ column: {column} }}")]);
        }
    }

    #[test]
    fn missing_or_ambiguous_table_lists_the_candidates() {
        let get_error = |table| try_import(TABLES, table, Postgres).unwrap_err().to_string();
        assert!(get_error(None).ends_with("one of orders, empty, raw.orders, raw.items, old.items, old.Users"));
        assert!(get_error(Some("items")).ends_with("one of raw.items, old.items"));
        assert!(get_error(Some("x")).starts_with("the file has no table `x`"));
        assert!(get_error(Some("empty")).starts_with("`empty` has no checks"));
    }

    #[test]
    fn unknown_format_is_an_error() {
        for text in ["", "- nulls", "a: 1", "text"] {
            assert!(try_import(text, None, Postgres).unwrap_err().message.contains("not recognized"), "{text}");
        }
    }
}
