//! The rows that a check applies to, and its rules.

use jiff::{Timestamp, tz::TimeZone};
use lakegate_config::file::{Allowed, ColumnType, Freshness, Nulls, Pattern, Range, Rule, Samples};
use lakegate_core::{Error, Result, template::Template, value::Values};
use lakegate_sql::{Dialect, Sql, SqlWriter, division::may_truncate_quotient, lexer::tokenize_sql};

use crate::{Column, day_bounds, require_column, table_alias};

/// The rows that rules apply to.
pub struct Scope<'a> {
    pub dialect: Dialect,
    /// The quoted table name. Files have none.
    pub table: String,
    pub filter: Option<&'a Template>,
    pub rules: &'a [Rule],
    pub values: &'a Values,
    /// The zone of the pipeline's calendar.
    pub zone: TimeZone,
    /// The current time.
    pub now: Timestamp,
}

/// A column that an `orphans` rule refers to.
pub struct Reference<'a> {
    /// The name of the rule.
    pub rule_name: String,
    /// The quoted table name.
    pub table: String,
    /// Like [`Scope::render_probe`], for that column.
    pub probe: Sql,
    column: &'a str,
}

impl Reference<'_> {
    /// The referenced column among the `columns` of its table.
    pub fn select_column(&self, columns: &[Column]) -> Result<Column> {
        require_column(columns, self.column).cloned().map_err(|error| error.with_context(&self.table))
    }
}

impl Scope<'_> {
    /// Fails if there are no rules, or if a filter does not fit the table's `columns`.
    pub fn validate_columns(&self, columns: &[Column]) -> Result<()> {
        if self.rules.is_empty() {
            return Err(Error::invalid("there are no rules, so nothing would be checked"));
        }
        day_bounds::reject_local_time_on_dates(self, columns)
    }

    /// The SQL that the user wrote: each `where`, `condition` and `sql`.
    pub(crate) fn list_expressions(&self) -> impl Iterator<Item = &Template> {
        let in_rules = self.rules.iter().flat_map(|rule| {
            let condition = if let Rule::FailedRows(rule) = rule { Some(&rule.condition) } else { None };
            let aggregate = if let Rule::Metric(rule) = rule { Some(&rule.sql) } else { None };
            [rule.settings().filter, condition, aggregate]
        });
        self.filter.into_iter().chain(in_rules.flatten())
    }

    /// Whether planning needs the table's columns.
    pub fn needs_columns(&self) -> bool {
        let is_mentioned =
            |name: String| self.list_expressions().any(|sql| sql.0.to_lowercase().contains(&name.to_lowercase()));
        !self.rules.iter().all(|rule| matches!(rule, Rule::RowCount(_) | Rule::FailedRows(_) | Rule::Metric(_)))
            || (self.dialect.get_condition_syntax().is_some_and(|syntax| syntax.render_session_zone().is_some())
                && self.list_expressions().next().is_some())
            || self
                .rules
                .iter()
                .any(|rule| matches!(rule, Rule::Metric(rule) if may_truncate_quotient(self.dialect, &rule.sql.0)))
            || day_bounds::has_time_comparison(self)
            || table_alias::get_shadowing_name(self).is_some_and(is_mentioned)
    }

    /// Each referenced column of each `orphans` rule, in order.
    pub fn list_references(&self) -> Result<Vec<Reference<'_>>> {
        let (writer, mut references) = (SqlWriter::new(self.dialect, self.values), Vec::new());
        for (rule, rule_name) in self.rules.iter().zip(Rule::generate_names(self.rules)) {
            let Rule::Orphans(rule) = rule else { continue };
            let table = writer
                .render_table(&rule.references.table)
                .map_err(|error| error.with_context(format!("rule {rule_name}")))?;
            for column in rule.references.key_columns() {
                let name = self.dialect.quote_identifier(column);
                let probe = writer.build_sql(format!("SELECT {name} FROM {table} AS {} LIMIT 0", table_alias::ALIAS));
                references.push(Reference { rule_name: rule_name.clone(), table: table.clone(), probe, column });
            }
        }
        Ok(references)
    }

    /// A query for the table's columns, for when the engine cannot describe it. It scans nothing.
    /// It selects only those of `known_names` that the rules or `samples` use, since a role may not read the others.
    pub fn render_probe(&self, samples: Option<&Samples>, known_names: &[String]) -> Sql {
        let mut writer = SqlWriter::new(self.dialect, self.values);
        // A table may require a partition filter even for no rows.
        let filter = self.filter.and_then(|filter| writer.render_expression(filter).ok()).unwrap_or("true".into());
        let Some(names) = self.find_used_names(samples, known_names) else {
            return writer.build_sql(format!("SELECT * FROM {} WHERE {filter} LIMIT 0", self.table));
        };
        let mut names: Vec<String> = names.iter().map(|name| self.dialect.quote_identifier(name)).collect();
        if names.is_empty() {
            names.push(format!("1 AS {}", table_alias::ALIAS));
        }
        // Without an alias, a column that has the table's name would be the whole row.
        let shadowing_name = table_alias::get_shadowing_name(self)
            .filter(|table| known_names.iter().any(|name| name.eq_ignore_ascii_case(table)));
        let source = match shadowing_name {
            Some(name) => {
                let columns: Vec<_> = known_names.iter().map(|name| Column::new(name, ColumnType::Any)).collect();
                let filter = table_alias::replace_qualifiers(self.dialect, &filter, &name, &columns).unwrap_or(filter);
                format!("{} AS {} WHERE {filter}", self.table, table_alias::ALIAS)
            }
            None => format!("{} WHERE {filter}", self.table),
        };
        writer.build_sql(format!("SELECT {} FROM {source} LIMIT 0", names.join(", ")))
    }

    /// Those of `known_names` that the rules or `samples` use. `None` if they need all columns, or an unknown one.
    fn find_used_names<'n>(&self, samples: Option<&Samples>, known_names: &'n [String]) -> Option<Vec<&'n String>> {
        let mut required = match samples {
            Some(Samples::All) => return None,
            Some(Samples::Columns(names)) => names.clone(),
            Some(Samples::Off) | None => Vec::new(),
        };
        for rule in self.rules {
            match rule {
                Rule::Schema(_) | Rule::Nulls(Nulls { column: None, .. }) => return None,
                Rule::Nulls(Nulls { column: Some(column), .. })
                | Rule::Range(Range { column, .. })
                | Rule::Allowed(Allowed { column, .. })
                | Rule::Pattern(Pattern { column, .. })
                | Rule::Freshness(Freshness { column, .. }) => required.push(column.clone()),
                Rule::Orphans(rule) => required.extend_from_slice(rule.key_columns()),
                Rule::Duplicates(rule) => required.extend(rule.columns.iter().cloned()),
                Rule::RowCount(_) | Rule::FailedRows(_) | Rule::Metric(_) => {}
            }
        }
        let find_known = |name: &String| known_names.iter().find(|known| known.to_lowercase() == name.to_lowercase());
        let mut used: Vec<&String> = required.iter().map(find_known).collect::<Option<_>>()?;
        for template in self.list_expressions() {
            let sql = SqlWriter::new(self.dialect, self.values).render_expression(template).ok()?;
            let tokens = tokenize_sql(self.dialect, &sql).ok()?;
            used.extend(tokens.iter().filter_map(|token| find_known(&token.to_name()?)));
        }
        (!known_names.is_empty()).then(|| known_names.iter().filter(|name| used.contains(name)).collect())
    }
}
