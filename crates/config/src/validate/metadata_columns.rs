//! Rejects a check of a batch of changes that reads a metadata column, since rules see only the table's own columns.

use lakegate_core::{template::Template, value::Values};
use lakegate_sql::{Dialect, SqlWriter, lexer::tokenize_sql};

use super::Diagnostics;
use crate::{
    file::{Check, METADATA_COLUMNS, Rule},
    node::Node,
};

/// `node` is that of `check`, and `values` has a sample of each template value.
pub(super) fn reject_metadata_columns(diagnostics: &mut Diagnostics, check: &Check, values: &Values, node: &Node) {
    // Another validation reports an expression that cannot be rendered.
    let list_identifiers = |expression: &Template| -> Vec<String> {
        let sql = SqlWriter::new(Dialect::Polars, values).render_expression(expression).unwrap_or_default();
        let tokens = tokenize_sql(Dialect::Polars, &sql).unwrap_or_default();
        tokens.iter().filter_map(|token| token.to_identifier()).collect()
    };
    let mut reject = |names: Vec<String>, node: &Node| {
        if let Some(name) = names.iter().find(|name| METADATA_COLUMNS.contains(&name.to_lowercase().as_str())) {
            let message = format!("a check of a batch of changes cannot read `{name}`");
            diagnostics.require_that(
                false,
                node,
                message,
                "use the table's own columns; rules see the last version of each row",
            );
        }
    };
    reject(check.filter.iter().flat_map(list_identifiers).collect(), node.get_or_self("where"));
    for (index, rule) in check.rules.iter().enumerate() {
        let mut names = match rule {
            Rule::RowCount(_) => Vec::new(),
            Rule::Nulls(rule) => rule.column.iter().cloned().collect(),
            Rule::Duplicates(rule) => rule.columns.clone(),
            Rule::Range(rule) => vec![rule.column.clone()],
            Rule::Allowed(rule) => vec![rule.column.clone()],
            Rule::Pattern(rule) => vec![rule.column.clone()],
            Rule::Freshness(rule) => vec![rule.column.clone()],
            Rule::Orphans(rule) => rule.key_columns().to_vec(),
            Rule::Schema(rule) => rule.columns.keys().cloned().collect(),
            Rule::FailedRows(rule) => list_identifiers(&rule.condition),
            Rule::Metric(rule) => list_identifiers(&rule.sql),
        };
        names.extend(rule.settings().filter.into_iter().flat_map(list_identifiers));
        reject(names, node.get_or_self("rules").get_item(index));
    }
}

#[cfg(test)]
mod tests {
    use crate::test_support::*;

    #[test]
    fn a_check_of_changes_cannot_read_a_metadata_column() {
        let compile =
            |keys| compile_pipeline(&format_changes_pipeline(&format!("[check: {{ of: batch, table: t, {keys} }}]")));
        for keys in [
            "rules: [range: { column: _lakegate_batch, from: 1 }]",
            "rules: [duplicates: { columns: [id, _lakegate_sequence] }]",
            "rules: [failed_rows: { condition: _LAKEGATE_BATCH < 0 }]",
            r#"rules: [nulls: { where: '"_lakegate_batch" > 1' }]"#,
            "where: _lakegate_operation = 'insert', rules: [nulls]",
        ] {
            assert_contains(compile(keys).unwrap_err(), &["cannot read `_lakegate_", "own columns"]);
        }
        compile("rules: [failed_rows: { condition: name = '_lakegate_batch' }]").unwrap();
        let steps = "[check: { of: batch, rules: [nulls: { column: _lakegate_batch }] }]";
        compile_pipeline(&format_batch_pipeline(steps)).unwrap();
    }
}
