//! Reports the keys that a format does not define, since checks under them would be lost.

use lakegate_config::node::Node;
use lakegate_core::Error;

use crate::model::Check;

/// An omission for each key of `node` that is not in `known`, a list separated by spaces, and is no `x-` extension.
///
/// `level` names `node` in the message, as in "a dbt column".
pub fn report_unknown_keys(node: &Node, level: &str, known: &str) -> Vec<Check> {
    report_keys(node, level, known, |key| !key.starts_with("x-") && !known.split(' ').any(|name| name == key))
}

/// An omission for each key of `node` that `is_unknown` accepts, with the most similar of `known` as its fix.
pub fn report_keys(node: &Node, level: &str, known: &str, is_unknown: impl Fn(&str) -> bool) -> Vec<Check> {
    let report_entry = |(key, value): &(Node, Node)| {
        let name = key.text().unwrap_or_default();
        is_unknown(name).then(|| {
            let error = Error::invalid(format!("`{name}` is not a key of {level}"));
            let error = error.with_fix(suggest_key(name, known.split(' ')).unwrap_or("correct or remove it".into()));
            Check { line: key.position.line, ..Check::new(value, name, Err(error)) }
        })
    };
    node.entries().iter().filter_map(report_entry).collect()
}

/// The one of `known` that `key` is a likely misspelling of.
pub fn find_similar_key<'a>(key: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let lowercase = key.to_lowercase();
    let max_distance = if key.len() < 8 { 1 } else { 2 };
    let candidates = known.into_iter().filter(|name| *name != key && name.len().abs_diff(key.len()) <= max_distance);
    let distances = candidates.map(|name| (strsim::osa_distance(&lowercase, &name.to_lowercase()), name));
    distances.min().filter(|(distance, _)| *distance <= max_distance).map(|(_, name)| name)
}

/// The fix for `key`, if one of `known` is similar.
pub fn suggest_key<'a>(key: &str, known: impl IntoIterator<Item = &'a str>) -> Option<String> {
    find_similar_key(key, known).map(|name| format!("did you mean `{name}`?"))
}

#[cfg(test)]
mod tests {
    use crate::test_support::*;

    const ODCS: &str = "apiVersion: v3.1.0\nkind: DataContract\n";

    #[test]
    fn misspelled_key_is_an_omission_at_every_level() {
        let freshness = |value| format!("sources: [{{name: s, tables: [{{name: t, freshness: {value}}}]}}]");
        for (text, expected) in [
            ("models: [{name: t, columns: [{name: a, test: [not_null]}]}]".into(), "tests"),
            ("models: [{name: t, colums: [{name: a}]}]".into(), "columns"),
            ("models: [{name: t}]\nsource: [{name: s}]".into(), "sources"),
            ("models: [{name: t, config: {contrat: {enforced: true}}}]".into(), "contract"),
            ("models: [{name: t, config: {contract: {enforce: true}}}]".into(), "enforced"),
            ("models: [{name: t, tests: [{unique: {column_name: a, wher: b}}]}]".into(), "where"),
            ("sources: [{name: s, tables: [{name: t}], table: [{name: u}]}]".into(), "tables"),
            (freshness("{eror_after: {count: 1}}"), "error_after"),
            (freshness("{error_after: {cont: 1}}"), "count"),
            ("dataset: d/t\ncolumns: [{name: a, check: [missing]}]".into(), "checks"),
            ("dataset: d/t\ncolumns: []\ncheck: [row_count]".into(), "checks"),
            ("check for t: [row_count > 0]".into(), "checks for t"),
            ("for each dataset T: {datasets: [t], check: [row_count > 0]}".into(), "checks"),
            ("checks for t: []\nfilter t [a]: {wher: b}".into(), "where"),
            ("checks for t: []\nconfigurations for t: {valid value for a: [b]}".into(), "valid values"),
            ("expectations: []\nexpectation: [{type: a}]".into(), "expectations"),
            (format!("{ODCS}schema: [{{name: t, properties: [{{name: a, requried: true}}]}}]"), "required"),
            (format!("{ODCS}schema: [{{name: t, qualty: [a]}}]"), "quality"),
            (format!("{ODCS}schema: [{{name: t}}]\nslaPropertes: [a]"), "slaProperties"),
        ] {
            let import = import_text(&text);
            assert_eq!(import.omissions.len(), 1, "{}", import.text);
            assert!(import.text.contains(&format!("did you mean `{expected}`?")), "{}", import.text);
        }
    }

    #[test]
    fn descriptive_keys_and_extensions_are_no_omission() {
        let text = "models: [{name: t, x-a: 1, config: {dist: a}, columns: [{name: a, tags: [b], tests: [unique]}]}]";
        assert!(import_text(text).omissions.is_empty());
    }

    #[test]
    fn quoted_boolean_is_reported_as_a_string() {
        let import = import_text(&format!("{ODCS}schema: [{{name: t, properties: [{{name: a, required: 'true'}}]}}]"));
        assert!(import.text.contains("`required` is the string \"true\""), "{}", import.text);
    }
}
