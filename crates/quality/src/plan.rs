//! The queries that measure a list of rules. There is one, unless an engine cannot express a rule inside it.

mod keys;

use std::collections::HashMap;

use lakegate_config::file::{ColumnType, Rule};
use lakegate_core::{Error, Result, template::Template};
use lakegate_sql::{
    ConditionSyntax, Sql, SqlWriter, TimeType,
    division::{NumberType, preserve_fractions},
};

use crate::{
    Column, Freshness, Measured, Measurement, Measurements, SAMPLE_ROWS, Scope, condition, find_schema_violations,
    metric, require_column, session_zone,
    table_alias::{self, ALIAS},
    violation::Violation,
};

/// The one row of an aggregate query, as text.
pub type Row = Vec<Option<String>>;

/// The index of a query, and the index of a column in its row.
#[derive(Clone, Copy)]
struct Slot(usize, usize);

enum MeasureSource {
    Count(Slot),
    Number(Slot),
    /// A row count minus a count of distinct keys.
    Difference(Slot, Slot),
    /// The newest value, and the count of values in the future.
    Newest(Slot, Slot, Freshness),
    /// One description per missing or mistyped column.
    SchemaViolations(Vec<String>),
}

struct Measure {
    value: MeasureSource,
    /// The count of the rows that the rule examines.
    row_count: Slot,
    violation: Option<String>,
}

/// The queries for a [`Scope`] on a SQL engine, and the position of each measure in their results.
pub struct CheckPlan<'a> {
    scope: &'a Scope<'a>,
    syntax: &'a dyn ConditionSyntax,
    measures: Vec<Measure>,
    writer: SqlWriter<'a>,
    /// The table's name, if a column has it too, so that the table needs an alias.
    shadowing_name: Option<String>,
    /// The referenced columns of the `orphans` rules that are not planned yet.
    referenced_columns: std::vec::IntoIter<Column>,
    /// The session's time zone, and the first SQL whose result depends on it.
    session_zone: Option<(Slot, String)>,
    filter: Option<String>,
    aggregates: Vec<String>,
    joins: String,
    extra_queries: Vec<String>,
    /// The text of [`Self::render_failing_keys`], by rule index.
    failing_keys: HashMap<usize, String>,
}

const TOTAL: Slot = Slot(0, 0);

impl<'a> CheckPlan<'a> {
    /// Plans the rules of `scope` for a table with `columns`. `referenced_columns` has the column for each of
    /// [`Scope::list_references`].
    pub fn new(scope: &'a Scope<'a>, columns: &[Column], referenced_columns: Vec<Column>) -> Result<Self> {
        scope.validate_columns(columns)?;
        let mut writer = SqlWriter::new(scope.dialect, scope.values);
        writer.time_columns =
            columns.iter().filter_map(|column| Some((column.name.to_lowercase(), get_time_type(column)?))).collect();
        let mut plan = Self {
            scope,
            syntax: scope.dialect.get_condition_syntax().ok_or_else(|| Error::internal("files have no queries"))?,
            measures: Vec::new(),
            shadowing_name: table_alias::get_shadowing_name(scope)
                .filter(|name| crate::find_column(columns, name).is_some()),
            referenced_columns: referenced_columns.into_iter(),
            session_zone: None,
            filter: None,
            writer,
            aggregates: vec!["count(*)".into()],
            joins: String::new(),
            extra_queries: Vec::new(),
            failing_keys: HashMap::new(),
        };
        plan.filter = scope.filter.map(|filter| plan.render_expression(filter, columns)).transpose()?;
        for (rule, name) in scope.rules.iter().zip(Rule::generate_names(scope.rules)) {
            let measure =
                plan.plan_measure(rule, columns).map_err(|error| error.with_context(format!("rule {name}")))?;
            plan.measures.push(measure);
        }
        Ok(plan)
    }

    /// Reads the measurements from `rows`, which has the one row of each query.
    pub fn read_measurements(&self, rows: &[Row]) -> Result<Measurements> {
        let get_text = |Slot(query, column): Slot| {
            let cell = rows.get(query).and_then(|row| row.get(column));
            cell.map(Option::as_deref).ok_or_else(|| Error::internal("the engine's answer lacks a measure"))
        };
        let get_count = |slot: Slot| {
            let count = get_text(slot)?.and_then(|text| text.parse::<u64>().ok());
            count.ok_or_else(|| Error::internal("the engine gave a count that is no whole number"))
        };
        if let Some((slot, sql)) = &self.session_zone {
            session_zone::require_utc(get_text(*slot)?.unwrap_or_default(), sql)?;
        }
        let read_measure = |measure: &Measure| {
            let value = match &measure.value {
                MeasureSource::Count(slot) => Measured::Count(get_count(*slot)?),
                MeasureSource::Number(slot) => Measured::Number(get_text(*slot)?.map(String::from)),
                MeasureSource::Difference(all, distinct) => {
                    Measured::Count(get_count(*all)?.saturating_sub(get_count(*distinct)?))
                }
                MeasureSource::Newest(newest, future, freshness) => {
                    freshness.read_newest(get_text(*newest)?, get_count(*future)?)?
                }
                MeasureSource::SchemaViolations(violations) => Measured::Schema(violations.clone()),
            };
            Ok(Measurement { value, row_count: get_count(measure.row_count)? })
        };
        let rules = self.measures.iter().zip(Rule::generate_names(self.scope.rules)).map(|(measure, name)| {
            read_measure(measure).map_err(|error: Error| error.with_context(format!("rule {name}")))
        });
        Ok(Measurements { row_count: get_count(TOTAL)?, rules: rules.collect::<Result<_>>()? })
    }

    /// The main aggregate query, followed by any extra queries.
    pub fn list_queries(&self) -> Vec<Sql> {
        let list: Vec<String> =
            self.aggregates.iter().enumerate().map(|(index, sql)| format!("{sql} AS m{index}")).collect();
        let filter = self.filter.as_ref().map(|filter| format!(" WHERE {filter}")).unwrap_or_default();
        let main = format!("SELECT {} FROM {}{}{filter}", list.join(", "), self.render_table(), self.joins);
        std::iter::once(main)
            .chain(self.extra_queries.iter().cloned())
            .map(|text| self.writer.build_sql(text))
            .collect()
    }

    /// A query for `columns` of some rows that violate the rule at index `rule`, if it is a row rule.
    pub fn render_sample(&self, rule: usize, columns: &[&str]) -> Option<Sql> {
        let condition = self.measures[rule].violation.as_ref().filter(|_| !columns.is_empty())?;
        let list: Vec<String> = columns.iter().map(|name| self.scope.dialect.quote_identifier(name)).collect();
        Some(self.writer.build_sql(format!(
            "SELECT {} FROM {} LIMIT {SAMPLE_ROWS}",
            list.join(", "),
            self.render_rows_where(condition)
        )))
    }

    /// A query for all rows that violate the rule at index `rule`, if it is a row rule.
    pub fn render_failing_rows(&self, rule: usize) -> Option<Sql> {
        let condition = self.measures[rule].violation.as_ref()?;
        Some(self.writer.build_sql(format!("SELECT * FROM {}", self.render_rows_where(condition))))
    }

    fn render_rows_where(&self, condition: &str) -> String {
        format!("{} {}", self.render_table(), self.render_where(condition))
    }

    /// The clause for the rows in scope that satisfy `condition`.
    fn render_where(&self, condition: &str) -> String {
        let filter = self.filter.as_ref().map(|filter| format!("{filter} AND ")).unwrap_or_default();
        format!("WHERE {filter}{condition}")
    }

    /// A query for the select list `list` on every row in scope.
    pub fn render_projection(&self, list: &str) -> Sql {
        self.writer.build_sql(format!("SELECT {list} FROM {}", self.render_rows_where("true")))
    }

    /// The text of `column` as built-in rules see it, with a collation that compares bytes.
    pub fn render_column_text(&self, column: &Column) -> String {
        self.syntax.render_binary_collation(&condition::render_text(self.scope.dialect, self.syntax, column))
    }

    fn render_table(&self) -> String {
        let table = &self.scope.table;
        if self.shadowing_name.is_some() { format!("{table} AS {ALIAS}") } else { table.clone() }
    }

    /// Renders the user's `template` for a query on [`Self::render_table`].
    fn render_expression(&mut self, template: &Template, columns: &[Column]) -> Result<String> {
        let sql = self.writer.render_expression(template)?;
        if let Some(zone) = self.syntax.render_session_zone().filter(|_| self.session_zone.is_none())
            && session_zone::depends_on_session_zone(self.scope.dialect, &sql, columns)?
        {
            self.session_zone = Some((self.add_aggregate(zone.into()), template.to_string()));
        }
        match &self.shadowing_name {
            Some(name) => table_alias::replace_qualifiers(self.scope.dialect, &sql, name, columns),
            None => Ok(sql),
        }
    }

    fn add_aggregate(&mut self, sql: String) -> Slot {
        let index = self.aggregates.iter().position(|other| *other == sql).unwrap_or(self.aggregates.len());
        if index == self.aggregates.len() {
            self.aggregates.push(sql);
        }
        Slot(0, index)
    }

    fn add_count(&mut self, condition: &str) -> Slot {
        self.add_aggregate(format!("count(CASE WHEN {condition} THEN 1 END)"))
    }

    fn add_extra_query(&mut self, query: String) -> Slot {
        self.extra_queries.push(query);
        Slot(self.extra_queries.len(), 0)
    }

    fn plan_measure(&mut self, rule: &Rule, columns: &[Column]) -> Result<Measure> {
        let rule_filter = rule.settings().filter.map(|filter| self.render_expression(filter, columns)).transpose()?;
        let apply_filter = |condition: &str| {
            rule_filter.as_ref().map_or(condition.into(), |rule_filter| format!("{rule_filter} AND {condition}"))
        };
        let row_count = rule_filter.as_ref().map_or(TOTAL, |rule_filter| self.add_count(rule_filter));
        let violation = self.plan_violation(rule, columns)?.map(|condition| apply_filter(&condition));
        let value = match rule {
            Rule::Nulls(_) | Rule::Range(_) | Rule::Allowed(_) | Rule::Pattern(_) | Rule::FailedRows(_) => {
                let condition = violation.as_ref().ok_or_else(|| Error::internal("a row rule has no condition"))?;
                MeasureSource::Count(self.add_count(condition))
            }
            Rule::Duplicates(rule) => self.plan_duplicates(rule, columns, rule_filter.as_deref())?,
            Rule::Orphans(rule) => self.plan_orphans(rule, columns, rule_filter.as_deref())?,
            Rule::Schema(rule) => MeasureSource::SchemaViolations(find_schema_violations(rule, columns)),
            Rule::Freshness(rule) => {
                let freshness = Freshness::new(rule, columns, self.scope)?;
                let column = require_column(columns, &rule.column)?;
                let subject = condition::render_subject(self.scope.dialect, self.syntax, column);
                let cutoff = self.writer.render_value(&freshness.cutoff);
                let is_past = apply_filter(&format!("{subject} <= {cutoff}"));
                let newest = self.add_aggregate(format!("max(CASE WHEN {is_past} THEN {subject} END)"));
                MeasureSource::Newest(
                    newest,
                    self.add_count(&apply_filter(&format!("{subject} > {cutoff}"))),
                    freshness,
                )
            }
            Rule::Metric(rule) => {
                let sql = self.render_expression(&rule.sql, columns)?;
                let get_type = |name: &str| get_number_type(crate::find_column(columns, name)?);
                let sql = preserve_fractions(self.scope.dialect, sql, &get_type)?;
                MeasureSource::Number(self.plan_narrowed(sql, rule_filter.as_deref())?)
            }
            Rule::RowCount(_) => MeasureSource::Count(row_count),
        };
        Ok(Measure { value, row_count, violation })
    }

    /// The condition for a row that violates `rule`, or `None` if it is not a row rule.
    fn plan_violation(&mut self, rule: &Rule, columns: &[Column]) -> Result<Option<String>> {
        if let Rule::FailedRows(rule) = rule {
            return self.render_expression(&rule.condition, columns).map(Some);
        }
        let violation = Violation::from_rule(rule, columns, self.scope.values).map_err(|error| {
            let Rule::Pattern(rule) = rule else { return error };
            let Some(column) = crate::find_column(columns, &rule.column) else { return error };
            let text = condition::render_text(self.scope.dialect, self.syntax, column);
            error.with_fix(format!(
                "use `failed_rows` with the condition NOT {}",
                self.syntax.render_regex_match(&text, "'…'")
            ))
        })?;
        violation.map(|violation| condition::render_violation(&mut self.writer, self.syntax, &violation)).transpose()
    }

    fn plan_narrowed(&mut self, sql: String, rule_filter: Option<&str>) -> Result<Slot> {
        let Some(rule_filter) = rule_filter else { return Ok(self.add_aggregate(sql)) };
        Ok(match metric::narrow_aggregates(self.scope.dialect, &sql, rule_filter)? {
            Some(sql) => self.add_aggregate(sql),
            None => self.add_extra_query(format!("SELECT {sql} AS m0 FROM {}", self.render_rows_where(rule_filter))),
        })
    }
}

fn get_number_type(column: &Column) -> Option<NumberType> {
    let is_narrow = matches!(column.source_type.as_deref(), Some("int2" | "int4"));
    match column.kind {
        ColumnType::Integer if is_narrow => Some(NumberType::NarrowInteger),
        ColumnType::Integer => Some(NumberType::WideInteger),
        ColumnType::Decimal => Some(NumberType::Decimal),
        ColumnType::Float => Some(NumberType::Fractional),
        _ => None,
    }
}

/// The type of `column`, if it is a date or a timestamp.
pub fn get_time_type(column: &Column) -> Option<TimeType> {
    match column.kind {
        ColumnType::Date => Some(TimeType::Date),
        ColumnType::Timestamp if column.is_naive => Some(TimeType::Local),
        ColumnType::Timestamp => Some(TimeType::Instant),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use lakegate_sql::Dialect::{self, *};

    use super::*;
    use crate::fixtures::{build_columns, build_scope, parse_rule};

    /// The queries, without identifier quotes.
    fn plan_queries(dialect: Dialect, rules: &[&str]) -> Result<Vec<String>> {
        let rules: Vec<Rule> = rules.iter().copied().map(parse_rule).collect();
        let referenced = vec![Column::new("k", ColumnType::Integer)];
        let queries = CheckPlan::new(&build_scope(dialect, &rules), &build_columns(), referenced)?.list_queries();
        Ok(queries.iter().map(|sql| sql.text.replace(['"', '`'], "")).collect())
    }

    #[test]
    fn equal_aggregates_are_computed_once() {
        let nulls = r#"{"nulls": {"column": "id"}}"#;
        assert_eq!(
            plan_queries(Trino, &[r#"{"row_count": {}}"#, nulls, nulls]).unwrap(),
            ["SELECT count(*) AS m0, count(CASE WHEN id IS NULL THEN 1 END) AS m1 FROM t"]
        );
    }

    #[test]
    fn rule_filter_restricts_the_count_and_its_denominator() {
        assert_eq!(
            plan_queries(Trino, &[r#"{"failed_rows": {"condition": "a or b", "where": "c"}}"#]).unwrap(),
            [
                "SELECT count(*) AS m0, count(CASE WHEN (c) THEN 1 END) AS m1, count(CASE WHEN (c) AND (a or b) THEN 1 END) AS m2 FROM t"
            ]
        );
    }

    #[test]
    fn check_filter_applies_to_every_query() {
        let (rules, filter) = ([parse_rule(r#"{"failed_rows": {"condition": "a"}}"#)], Template::from("b or c"));
        let scope = Scope { filter: Some(&filter), ..build_scope(Trino, &rules) };
        let plan = CheckPlan::new(&scope, &[], Vec::new()).unwrap();
        assert_eq!(scope.render_probe(None, &[]).text, "SELECT * FROM t WHERE (b or c) LIMIT 0");
        assert!(plan.list_queries()[0].text.ends_with(" FROM t WHERE (b or c)"));
        assert_eq!(
            plan.render_sample(0, &["id"]).unwrap().text,
            r#"SELECT "id" FROM t WHERE (b or c) AND (a) LIMIT 100"#
        );
    }

    #[test]
    fn composite_key_uses_the_constructor_of_the_dialect() {
        for (dialect, key) in [
            (Postgres, "ROW(id, code)"),
            (Trino, "ROW(id, code)"),
            (Databricks, "struct(id, code)"),
            (BigQuery, "TO_JSON_STRING(STRUCT(id, code))"),
        ] {
            let queries = plan_queries(dialect, &[r#"{"duplicates": {"columns": ["id", "code"]}}"#]).unwrap();
            let expected = format!("count(DISTINCT CASE WHEN id IS NOT NULL AND code IS NOT NULL THEN {key} END)");
            assert!(queries[0].contains(&expected), "{queries:?}");
        }
    }

    #[test]
    fn orphans_join_distinct_keys_in_the_main_query() {
        let rule = r#"{"orphans": {"column": "id", "references": {"table": "s.u", "column": "k"}}}"#;
        assert_eq!(
            plan_queries(Postgres, &[rule]).unwrap(),
            [
                "SELECT count(*) AS m0, count(CASE WHEN id IS NOT NULL AND lakegate_key_0 IS NULL THEN 1 END) AS m1 FROM t \
          LEFT JOIN (SELECT DISTINCT k AS lakegate_key_0 FROM s.u AS lakegate_row) AS lakegate_key_0_rows ON id = lakegate_key_0"
            ]
        );
    }

    #[test]
    fn orphans_reject_keys_that_would_be_rounded() {
        let rule = r#"{"orphans": {"column": "score", "references": {"table": "u", "column": "k"}}}"#;
        let message = plan_queries(Postgres, &[rule]).unwrap_err().message;
        assert!(message.ends_with("`score` has the type float, and the referenced `k` has the type integer"));
    }

    #[test]
    fn rejected_pattern_names_the_cast() {
        let error = plan_queries(Databricks, &[r#"{"pattern": {"column": "seen", "regex": "a"}}"#]).unwrap_err();
        assert!(error.fix.unwrap().ends_with("NOT regexp_like(CAST(`seen` AS STRING), '…')"));
    }

    #[test]
    fn filtered_metric_with_an_unknown_aggregate_takes_an_extra_query() {
        let queries = plan_queries(Postgres, &[r#"{"metric": {"sql": "bit_or(id)", "where": "c"}}"#]).unwrap();
        assert_eq!(queries[1..], ["SELECT (bit_or(id)) AS m0 FROM t WHERE (c)"]);
    }

    #[test]
    fn planning_error_names_the_rule() {
        let error = plan_queries(Postgres, &[r#"{"freshness": {"column": "code"}}"#]).unwrap_err();
        assert_eq!(error.message, "rule freshness(code): `code` has the type text, for which this rule is not defined");
        assert!(plan_queries(Postgres, &[]).unwrap_err().message.contains("no rules"));
    }
}
