//! Checks a list of rules.

use lakegate_core::{Result, template::Template, value::Values};
use lakegate_sql::{Dialect, SqlWriter, division::preserve_fractions, file_sql::parse_file_sql, regex::convert_regex};

use super::Diagnostics;

use crate::{
    bound::{Bound, BoundKind, Unit},
    file::{Orphans, Rule, Severity},
    limits::MAX_RULES,
    node::Node,
};

/// The properties of the step or command that evaluates the rules.
pub(super) struct RuleContext<'a> {
    pub dialect: Dialect,
    /// Sample values for every name that is known there.
    pub values: &'a Values,
    pub can_quarantine: bool,
    pub has_history: bool,
}

pub(super) fn validate_rules(diagnostics: &mut Diagnostics, rules: &[Rule], node: &Node, context: &RuleContext) {
    let fix = "add one, such as `- row_count: { min: 1 }`";
    diagnostics.require_that(!rules.is_empty(), node, "there are no rules, so this would check nothing", fix);
    let fix = "split it; each of a rule's `columns` counts as one rule";
    diagnostics.require_that(rules.len() <= MAX_RULES, node, format!("a check has at most {MAX_RULES} rules"), fix);
    for (index, rule) in rules.iter().enumerate().take(MAX_RULES) {
        let node = node.get_item(index).get_or_self(rule.measure());
        validate_measure(diagnostics, rule, node, context);
        validate_bounds(diagnostics, rule, node, context);
    }
}

/// Renders the expression `template`. SQL on files is parsed too, since no engine can be asked before a run.
pub(super) fn validate_expression(writer: &mut SqlWriter, template: &Template) -> Result<String> {
    let sql = writer.render_expression(template)?;
    if writer.dialect == Dialect::Polars {
        parse_file_sql(&sql)?;
    }
    Ok(sql)
}

fn validate_measure(diagnostics: &mut Diagnostics, rule: &Rule, node: &Node, context: &RuleContext) {
    let mut writer = SqlWriter::new(context.dialect, context.values);
    let settings = rule.settings();
    if let Some(filter) = settings.filter {
        diagnostics.record_result(node.get_or_self("where"), validate_expression(&mut writer, filter));
    }
    match rule {
        Rule::Duplicates(rule) => {
            diagnostics.require_that(!rule.columns.is_empty(), node, "`columns` is empty", "name the key's columns")
        }
        Rule::Range(rule) => {
            diagnostics.require_that(
                rule.from.is_some() || rule.to.is_some(),
                node,
                "a range needs `from` or `to`",
                "add one; `min`, `max`, `above` and `below` bound the number of bad rows",
            );
            for end in rule.from.iter().chain(&rule.to) {
                diagnostics.record_result(node, end.render(context.values));
            }
            let number = |end: &Option<Template>| end.as_ref()?.0.parse::<f64>().ok();
            let is_reversed = number(&rule.from).zip(number(&rule.to)).is_some_and(|(from, to)| from > to);
            diagnostics.require_that(!is_reversed, node, "`from` is above `to`, so no value could pass", "swap them");
        }
        Rule::Allowed(rule) => {
            diagnostics.require_that(!rule.values.is_empty(), node, "`values` is empty", "list the good values");
            for value in &rule.values {
                diagnostics.record_result(node.get_or_self("values"), value.render(context.values));
            }
        }
        Rule::Pattern(rule) => {
            let node = node.get_or_self("regex");
            let converted = diagnostics.record_result(node, convert_regex(context.dialect, &rule.regex));
            // Files have this library's size limit.
            let is_too_large =
                context.dialect == Dialect::Polars && converted.is_some_and(|text| regex::Regex::new(&text).is_err());
            diagnostics.require_that(
                !is_too_large,
                node,
                "`regex` is too large to compile",
                "lower its repetition counts",
            );
        }
        Rule::FailedRows(rule) => drop(
            diagnostics.record_result(node.get_or_self("condition"), validate_expression(&mut writer, &rule.condition)),
        ),
        Rule::Metric(rule) => {
            let sql = validate_expression(&mut writer, &rule.sql);
            let result = sql.and_then(|sql| preserve_fractions(context.dialect, sql, &|_| None));
            diagnostics.record_result(node.get_or_self("sql"), result);
        }
        Rule::Orphans(rule) => {
            validate_orphan_keys(diagnostics, rule, node);
            if !context.dialect.get_features().file_tables {
                diagnostics.record_result(node.get_or_self("references"), writer.render_table(&rule.references.table));
            }
        }
        Rule::Schema(rule) => {
            diagnostics.require_that(!rule.columns.is_empty(), node, "`columns` is empty", "name the required columns");
            diagnostics.require_that(
                settings.filter.is_none(),
                node.get_or_self("where"),
                "a schema does not depend on rows",
                "remove `where`",
            );
        }
        Rule::Freshness(rule) => {
            let is_known = rule.timezone.as_ref().is_none_or(|name| jiff::tz::TimeZone::get(name).is_ok());
            let (node, fix) = (node.get_or_self("timezone"), "use an IANA name, such as Asia/Tokyo or UTC");
            diagnostics.require_that(is_known, node, "this is not a time zone", fix);
        }
        Rule::RowCount(_) | Rule::Nulls(_) => {}
    }
    if settings.severity == Severity::Quarantine {
        let mut require = |holds, message: &str, fix: &str| {
            diagnostics.require_that(holds, node.get_or_self("severity"), message, fix)
        };
        require(
            context.can_quarantine,
            "these rows have nowhere to go",
            "use it in a check with `of: batch` and `quarantine:`",
        );
        require(rule.is_row_rule(), "this rule cannot tell a bad row from the row alone", "use `fail` or `warn`");
        require(!settings.has_bound(), "a quarantine sets every bad row aside", "bound them with `quarantine.max`");
    }
}

fn validate_orphan_keys(diagnostics: &mut Diagnostics, rule: &Orphans, node: &Node) {
    let (references, references_node) = (&rule.references, node.get_or_self("references"));
    let mut require_one = |column: &Option<String>, columns: &[String], node| {
        let is_valid = column.is_some() == columns.is_empty();
        diagnostics.require_that(
            is_valid,
            node,
            "a key needs either `column` or `columns`",
            "give exactly one of them",
        );
        is_valid
    };
    if require_one(&rule.column, &rule.columns, node)
        & require_one(&references.column, &references.columns, references_node)
    {
        let (own_count, referenced_count) = (rule.key_columns().len(), references.key_columns().len());
        diagnostics.require_that(
            own_count == referenced_count,
            references_node,
            format!("the key has {own_count} columns, and `references` has {referenced_count}"),
            "list as many columns on both sides, in the same order",
        );
    }
}

fn reject_unsatisfiable_bounds(diagnostics: &mut Diagnostics, bounds: &[(BoundKind, Bound)], unit: Unit, node: &Node) {
    for (upper_kind, upper) in bounds.iter().filter(|(kind, _)| !kind.is_lower()) {
        diagnostics.require_that(
            unit != Unit::Rows || upper_kind.accepts(upper.compare_value(0.0, 1)),
            node.get_or_self(upper_kind.key()),
            "no count is below 0, so nothing could pass",
            "write `max: 0`",
        );
        for (lower_kind, lower) in bounds.iter().filter(|(kind, _)| kind.is_lower()) {
            let (lower_key, upper_key) = (lower_kind.key(), upper_kind.key());
            let node = node.get_or_self(lower_key);
            if (*lower_kind, *upper_kind) == (BoundKind::Min, BoundKind::Max) {
                let message = "`min` is above `max`, so nothing could pass";
                diagnostics.require_that(!lower.is_above(upper), node, message, "swap them");
            } else {
                diagnostics.require_that(
                    !lower.is_above(upper) && !lower.has_same_amount(upper),
                    node,
                    format!("no value is within `{lower_key}` and `{upper_key}`, so nothing could pass"),
                    format!("make `{lower_key}` less than `{upper_key}`"),
                );
            }
        }
    }
}

fn validate_bounds(diagnostics: &mut Diagnostics, rule: &Rule, node: &Node, context: &RuleContext) {
    let settings = rule.settings();
    let mut read = |key: &str, template: Option<&Template>, unit| {
        let text = diagnostics.record_result(node.get_or_self(key), template?.render(context.values))?;
        let is_known = template?.list_names().ok()?.iter().all(|name| name.starts_with("params."))
            && text != super::steps::UNKNOWN;
        is_known.then(|| diagnostics.record_result(node.get_or_self(key), Bound::parse(&text, unit)))?
    };
    let unit = Unit::from_rule(rule);
    let bounds: Vec<(BoundKind, Bound)> = settings
        .list_bounds()
        .filter_map(|(kind, template)| Some((kind, read(kind.key(), Some(template), unit)?)))
        .collect();
    read("usual", settings.usual.map(|usual| &usual.within), unit.to_distance_unit());
    reject_unsatisfiable_bounds(diagnostics, &bounds, unit, node);
    let is_bounded = settings.has_bound();
    let needs_bound = matches!(rule, Rule::Freshness(_) | Rule::Metric(_));
    let fix = "add `min`, `max` or `usual`";
    diagnostics.require_that(is_bounded || !needs_bound, node, "without a bound this rule could never fail", fix);
    if let Some(usual) = settings.usual {
        diagnostics.require_that(
            context.has_history,
            node.get_or_self("usual"),
            "a file has no earlier runs to compare with",
            "use `min` and `max`",
        );
        diagnostics.require_that(
            (1..=100).contains(&usual.run_count()),
            node.get_or_self("usual"),
            "`of_last` is out of range",
            "use 1 to 100",
        );
    }
}

#[cfg(test)]
mod tests {
    use crate::test_support::*;

    #[test]
    fn metric_must_not_divide_counts_on_postgres() {
        let compile =
            |sql: &str| compile_pipeline(&format_check(&format!("rules: [metric: {{ sql: {sql}, max: 1 }}]")));
        assert!(compile("count(a) * 1.0 / count(*)").is_ok());
        assert_contains(compile("count(a) / count(*)").unwrap_err(), &["divides integers", "a * 1.0 / b"]);
    }

    #[test]
    fn regex_must_suit_the_engine_of_the_check() {
        let compile = |regex: &str| {
            compile_pipeline(&format_check(&format!("rules: [pattern: {{ column: a, regex: '{regex}' }}]")))
        };
        assert!(compile("(?=a)").is_ok());
        assert_contains(compile(".{1,300}").unwrap_err(), &["a repetition count of 300", "Postgres"]);
    }
}
