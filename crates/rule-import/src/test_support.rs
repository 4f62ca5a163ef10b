//! Helpers for the unit tests.

use std::path::Path;

use lakegate_config::Document;
use lakegate_core::Result;
pub use lakegate_sql::Dialect::{self, *};

use crate::Import;

/// Imports the file `text`.
pub fn try_import(text: &str, table: Option<&str>, dialect: Dialect) -> Result<Import> {
    crate::import_rules(&Document::parse(Path::new("source.yml"), text.into())?, table, dialect)
}

/// Imports the only table of `text` for Postgres.
pub fn import_text(text: &str) -> Import {
    try_import(text, None, Postgres).unwrap()
}

/// The rules of `import`, without their names and descriptions.
pub fn list_rules(import: &Import) -> Vec<String> {
    let rules = import.text.lines().filter_map(|line| line.strip_prefix("- ")?.rsplit_once(", name: "));
    rules.map(|(rule, _)| format!("{rule} }}")).collect()
}

/// The names of the rules of `import`.
pub fn list_names(import: &Import) -> Vec<String> {
    let document = Document::parse(Path::new("rules"), import.text.clone()).unwrap();
    let get_name =
        |rule: &lakegate_config::node::Node| rule.entries()[0].1.get_or_self("name").text().map(String::from);
    document.root().items().iter().filter_map(get_name).collect()
}

/// Imports `template` with each case's source in place of `CHECK`, and compares the outcome.
///
/// `cases` has one source per unindented line. Each indented line below it is an expected rule, or after `!` a part of
/// an expected omission.
pub fn assert_cases(template: &str, dialect: Dialect, cases: &str) {
    let mut mismatches = String::new();
    let lines: Vec<&str> = cases.lines().filter(|line| !line.trim().is_empty()).collect();
    for case in lines.chunk_by(|_, next| next.starts_with(' ')) {
        let import = try_import(&template.replace("CHECK", case[0]), None, dialect);
        let import = import.unwrap_or_else(|error| panic!("{}: {error}", case[0]));
        let (omissions, rules): (Vec<&str>, Vec<&str>) =
            case[1..].iter().map(|line| line.trim()).partition(|line| line.starts_with('!'));
        let has_omissions = omissions.len() == import.omissions.len()
            && omissions.iter().zip(&import.omissions).all(|(part, actual)| actual.to_string().contains(&part[2..]));
        if list_rules(&import) != rules || !has_omissions {
            mismatches += &format!("{}\n{}\n", case.join("\n"), import.text.split_once("\n\n").unwrap().1);
        }
    }
    assert!(mismatches.is_empty(), "{mismatches}");
}
