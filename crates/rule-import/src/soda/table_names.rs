//! Joins the SodaCL sections that spell one table's name in different ways.

use std::collections::HashSet;

use indexmap::IndexMap;
use lakegate_core::Error;
use lakegate_sql::Dialect;

use crate::{
    model::{Check, Source},
    query::is_same_table,
};

/// Merges the tables whose names `dialect` resolves alike. The checks of one that may be `selected` become omissions.
pub fn merge_tables(source: &mut Source, selected: Option<&str>, dialect: Dialect) {
    let mut groups: IndexMap<String, (String, Vec<Check>)> = IndexMap::new();
    for (name, checks) in std::mem::take(&mut source.tables) {
        let (_, merged) = groups.entry(normalize_name(&name, dialect)).or_insert((name, Vec::new()));
        merged.extend(remove_repeated_checks(checks, merged));
    }
    if let Some(selected) = selected
        && let Some((_, mut own)) = groups.shift_remove(&normalize_name(selected, dialect))
    {
        let mut uncertain = Vec::new();
        for (_, (name, checks)) in groups.extract_if(.., |_, (name, _)| is_same_table(name, selected)) {
            let error = Error::invalid(format!("it is a check for `{name}`, which may be the table `{selected}`"))
                .with_fix(format!("if it is, use one name in both sections; otherwise import it with --table {name}"));
            uncertain.extend(checks.into_iter().map(|check| Check { translation: Err(error.clone()), ..check }));
        }
        own.extend(remove_repeated_checks(uncertain, &own));
        source.add_checks(selected, own);
    }
    source.tables.extend(groups.into_values());
}

/// `checks` without those in `existing`. A wildcard of `for each` repeats a check for each spelling of a table.
fn remove_repeated_checks(mut checks: Vec<Check>, existing: &[Check]) -> Vec<Check> {
    let existing: HashSet<_> = existing.iter().map(|check| (check.line, &check.source_text)).collect();
    checks.retain(|check| !existing.contains(&(check.line, &check.source_text)));
    checks
}

/// `name` without quotes, and in lower case wherever `dialect` ignores case.
fn normalize_name(name: &str, dialect: Dialect) -> String {
    let normalize_segment = |(index, segment): (usize, &str)| match (dialect, index % 2 == 1) {
        (Dialect::BigQuery, _) => segment.to_owned(),
        // A quoted period is part of the identifier.
        (Dialect::Postgres | Dialect::Polars, true) => segment.replace('.', "\"."),
        (_, true) => segment.to_lowercase().replace('.', "\"."),
        (_, false) => segment.to_lowercase(),
    };
    name.split(['"', '`']).enumerate().map(normalize_segment).collect()
}

#[cfg(test)]
mod tests {
    use crate::test_support::*;

    const SECTIONS: &str = "checks for t: [row_count > 0]\nchecks for T: [row_count > 1]\n\
        checks for public.t: [row_count > 2]\nchecks for \"t\": [row_count > 3]\nchecks for u: [row_count > 4]";

    #[test]
    fn equal_names_are_merged_and_similar_names_are_omissions() {
        for (table, dialect, expected) in
            [("t", Postgres, (3, 1)), ("T", Trino, (3, 1)), ("public.t", Postgres, (1, 3)), ("t", BigQuery, (2, 2))]
        {
            let import = try_import(SECTIONS, Some(table), dialect).unwrap();
            assert_eq!((import.rule_count, import.omissions.len()), expected, "{}", import.text);
        }
    }
}
