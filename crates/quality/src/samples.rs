//! Chooses the columns that a sample of bad rows holds.

use lakegate_config::file::{Allowed, Nulls, Pattern, Range, Rule, Samples};
use lakegate_core::Result;
use lakegate_sql::{SqlWriter, lexer};

use crate::{Column, Scope, find_column, require_column};

/// The maximum number of rows in a sample.
pub const SAMPLE_ROWS: u32 = 100;

/// The columns that `samples` names, or by default `key` and the columns that the rule at `rule_index` tests.
pub fn select_sample_columns<'a>(
    scope: &Scope,
    rule_index: usize,
    samples: Option<&Samples>,
    columns: &'a [Column],
    key: &[String],
) -> Result<Vec<&'a str>> {
    let selected: Vec<&Column> = match samples {
        Some(Samples::Off) => Vec::new(),
        Some(Samples::All) => columns.iter().collect(),
        Some(Samples::Columns(names)) => names
            .iter()
            .map(|name| require_column(columns, name).map_err(|error| error.with_context("`samples`")))
            .collect::<Result<_>>()?,
        None => key
            .iter()
            .chain(&find_tested_names(scope, &scope.rules[rule_index])?)
            .filter_map(|name| find_column(columns, name))
            .collect(),
    };
    let is_selected = |column: &&Column| selected.iter().any(|other| other.name == column.name);
    Ok(columns.iter().filter(is_selected).map(|column| column.name.as_str()).collect())
}

/// `nulls` without a column names none: all columns would be whole rows.
fn find_tested_names(scope: &Scope, rule: &Rule) -> Result<Vec<String>> {
    Ok(match rule {
        Rule::Nulls(Nulls { column: Some(column), .. })
        | Rule::Range(Range { column, .. })
        | Rule::Allowed(Allowed { column, .. })
        | Rule::Pattern(Pattern { column, .. }) => vec![column.clone()],
        Rule::Duplicates(rule) => rule.columns.clone(),
        Rule::Orphans(rule) => rule.key_columns().to_vec(),
        Rule::FailedRows(rule) => {
            let sql = SqlWriter::new(scope.dialect, scope.values).render_expression(&rule.condition)?;
            let mut tokens = lexer::tokenize_sql(scope.dialect, &sql)?;
            tokens.retain(|token| !token.is_blank());
            // A name before a bracket is a function.
            tokens.windows(2).filter(|pair| pair[1].text != "(").filter_map(|pair| pair[0].to_identifier()).collect()
        }
        Rule::Nulls(_) | Rule::RowCount(_) | Rule::Freshness(_) | Rule::Schema(_) | Rule::Metric(_) => Vec::new(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{build_columns, build_scope, parse_rule};
    use lakegate_sql::Dialect;

    fn select_columns(rule: &str, samples: Option<&Samples>) -> Result<String> {
        let (rules, columns) = ([parse_rule(rule)], build_columns());
        Ok(select_sample_columns(&build_scope(Dialect::Postgres, &rules), 0, samples, &columns, &["id".into()])?
            .join(" "))
    }

    #[test]
    fn default_is_the_key_and_the_tested_columns_in_table_order() {
        let rule = r#"{"failed_rows": {"condition": "PRICE > score and day(now()) <> 'code'"}}"#;
        assert_eq!(select_columns(rule, None).unwrap(), "id score price");
        assert_eq!(select_columns(r#"{"nulls": {}}"#, None).unwrap(), "id");
    }

    #[test]
    fn explicit_columns_replace_the_default_and_must_exist() {
        let select = |name: &str| select_columns(r#"{"nulls": {}}"#, Some(&Samples::Columns(vec![name.into()])));
        assert_eq!(select("code").unwrap(), "code");
        assert_eq!(select("x").unwrap_err().message, "`samples`: there is no column `x`");
    }
}
