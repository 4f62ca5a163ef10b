//! Plans `duplicates` and `orphans`, which compare a row's key with those of other rows.

use lakegate_config::file::{DuplicateCount, Duplicates, NullKeys, Orphans};
use lakegate_core::{Error, Result};
use lakegate_sql::Sql;

use super::{CheckPlan, MeasureSource};
use crate::{Column, join_key, require_column, table_alias::ALIAS};

/// The number of rows that have a repeated key.
const ROW_COUNT: &str = "lakegate_row_count";

impl CheckPlan<'_> {
    /// A query without `LIMIT` for the keys that violate the rule at `rule_index`: for `duplicates`, each repeated key
    /// with its row count, and for `orphans`, the key of each orphan row. `None` for any other rule.
    pub fn render_failing_keys(&self, rule_index: usize) -> Option<Sql> {
        Some(self.writer.build_sql(self.failing_keys.get(&rule_index)?.clone()))
    }

    /// `rule_filter` is the rule's own `where`.
    pub(super) fn plan_duplicates(
        &mut self,
        rule: &Duplicates,
        columns: &[Column],
        rule_filter: Option<&str>,
    ) -> Result<MeasureSource> {
        let names = self.quote_columns(&rule.columns, columns)?;
        let is_counted = match rule.nulls {
            NullKeys::Ignore => render_has_key(&names, rule_filter),
            NullKeys::Equal => rule_filter.unwrap_or("true").into(),
        };
        let (list, rows) = (names.join(", "), self.render_rows_where(&is_counted));
        let groups = format!("count(*) AS {ROW_COUNT} FROM {rows} GROUP BY {list} HAVING count(*) > 1");
        self.failing_keys.insert(self.measures.len(), format!("SELECT {list}, {groups} ORDER BY {ROW_COUNT} DESC"));
        let aggregate = match (rule.count, rule.nulls) {
            (DuplicateCount::Surplus, NullKeys::Ignore) => {
                let total = self.add_count(&is_counted);
                let key = if names.len() == 1 { list } else { self.syntax.render_composite_key(&list) };
                let distinct = self.add_aggregate(format!("count(DISTINCT CASE WHEN {is_counted} THEN {key} END)"));
                return Ok(MeasureSource::Difference(total, distinct));
            }
            (DuplicateCount::Surplus, NullKeys::Equal) => format!("coalesce(sum({ROW_COUNT} - 1), 0)"),
            (DuplicateCount::Keys, _) => "count(*)".into(),
            (DuplicateCount::Rows, _) => format!("coalesce(sum({ROW_COUNT}), 0)"),
        };
        let query = format!("SELECT {aggregate} AS m0 FROM (SELECT {groups}) AS lakegate_keys");
        Ok(MeasureSource::Count(self.add_extra_query(query)))
    }

    /// `rule_filter` is the rule's own `where`.
    pub(super) fn plan_orphans(
        &mut self,
        rule: &Orphans,
        columns: &[Column],
        rule_filter: Option<&str>,
    ) -> Result<MeasureSource> {
        let (rule_index, mut referenced_keys, mut equalities) = (self.measures.len(), Vec::new(), Vec::new());
        let first_alias = format!("lakegate_key_{rule_index}");
        for (index, name) in rule.key_columns().iter().enumerate() {
            let own = require_column(columns, name)?;
            let referenced =
                self.referenced_columns.next().ok_or_else(|| Error::internal("its reference is not loaded"))?;
            let [own_key, referenced_key] =
                join_key::render_join_keys(self.scope.dialect, self.syntax, own, &referenced)?;
            let alias = if index == 0 { first_alias.clone() } else { format!("{first_alias}_{index}") };
            referenced_keys.push(format!("{referenced_key} AS {alias}"));
            equalities.push(format!("{own_key} = {alias}"));
        }
        // Distinct keys, so that the join adds no rows to the other measures.
        let join = format!(
            " LEFT JOIN (SELECT DISTINCT {} FROM {} AS {ALIAS}) AS {first_alias}_rows ON {}",
            referenced_keys.join(", "),
            self.writer.render_table(&rule.references.table)?,
            equalities.join(" AND ")
        );
        let names = self.quote_columns(rule.key_columns(), columns)?;
        let is_orphan = format!("{} AND {first_alias} IS NULL", render_has_key(&names, rule_filter));
        let (table, filter) = (self.render_table(), self.render_where(&is_orphan));
        self.failing_keys.insert(rule_index, format!("SELECT {} FROM {table}{join} {filter}", names.join(", ")));
        self.joins += &join;
        Ok(MeasureSource::Count(self.add_count(&is_orphan)))
    }

    fn quote_columns(&self, names: &[String], columns: &[Column]) -> Result<Vec<String>> {
        names.iter().map(|name| Ok(self.scope.dialect.quote_identifier(&require_column(columns, name)?.name))).collect()
    }
}

/// The condition for a row that satisfies `rule_filter` and has no NULL in the columns `quoted_names`.
fn render_has_key(quoted_names: &[String], rule_filter: Option<&str>) -> String {
    let tests = quoted_names.iter().map(|name| format!("{name} IS NOT NULL"));
    rule_filter.map(String::from).into_iter().chain(tests).collect::<Vec<_>>().join(" AND ")
}
