//! What every format is translated to: tables with checks, each a list of assertions.

use bigdecimal::BigDecimal;
use indexmap::IndexMap;
use lakegate_config::{file::ColumnType, node::Node};
use lakegate_core::{Error, Result};
use lakegate_sql::Dialect;

use crate::{
    predicate::{Column, Operand, Predicate},
    scalar::{Scalar, format_node},
    threshold::{Interval, Limit, Threshold, Unit},
};

/// The checks of one file.
pub struct Source {
    /// The format's name in messages.
    pub format: &'static str,
    /// What the reader of every import from this format must know, as lines of text.
    pub note: &'static str,
    pub tables: IndexMap<String, Vec<Check>>,
    /// Checks that belong to no known table, and so are reported for each.
    pub file_checks: Vec<Check>,
}

impl Source {
    /// Creates a source without tables.
    pub fn new(format: &'static str) -> Self {
        Self { format, note: "", tables: IndexMap::new(), file_checks: Vec::new() }
    }

    /// Adds `checks` to `table`, which is created if it is new.
    pub fn add_checks(&mut self, table: &str, checks: impl IntoIterator<Item = Check>) {
        self.tables.entry(table.into()).or_default().extend(checks);
    }
}

/// One check of the source file.
pub struct Check {
    /// Its own name, or else its kind and column.
    pub name: String,
    pub description: Option<String>,
    pub line: usize,
    /// Its YAML, on one line.
    pub source_text: String,
    pub translation: Result<Translation>,
}

impl Check {
    /// Creates the check that is written at `node`.
    pub fn new(node: &Node, name: impl Into<String>, translation: Result<Translation>) -> Self {
        Self {
            name: name.into(),
            description: None,
            line: node.position.line,
            source_text: format_node(node),
            translation,
        }
    }

    /// Sets the description, unless it is blank or repeats the name.
    pub fn with_description(mut self, description: Option<&str>) -> Self {
        self.description =
            description.map(str::trim).filter(|text| !text.is_empty() && *text != self.name).map(Into::into);
        self
    }
}

/// The name of a check without one of its own, such as `not_null(id)`.
pub fn format_check_name(kind: &str, column: Option<&str>) -> String {
    column.map_or_else(|| kind.into(), |column| format!("{kind}({column})"))
}

/// The meaning of one check, which passes if all its assertions do.
#[derive(Default)]
pub struct Translation {
    pub assertions: Vec<Assertion>,
    /// The parts of the check that the assertions do not cover.
    pub omissions: Vec<Error>,
    /// Comments for the reader of the rules file.
    pub notes: Vec<String>,
}

impl Translation {
    /// A check that tests nothing in the source tool either, as `note` explains.
    pub fn from_note(note: impl Into<String>) -> Self {
        Self::default().with_note(note)
    }

    /// Requires `columns` to be a unique key without NULLs.
    pub fn from_primary_key(columns: Vec<Column>) -> Self {
        let nulls = Measure::Rows(Predicate::Any(Predicate::list_null_tests(&columns)));
        Vec::from([nulls, Measure::from_key(columns, DuplicateCount::Surplus)].map(Assertion::expect_zero)).into()
    }

    /// Adds a comment.
    pub fn with_note(mut self, note: impl Into<String>) -> Self {
        self.notes.push(note.into());
        self
    }

    /// Restricts every assertion to the rows that meet the SQL condition `filter`.
    pub fn with_filter(mut self, filter: Option<String>) -> Self {
        for assertion in &mut self.assertions {
            assertion.filters.extend(filter.clone().map(Predicate::Sql));
        }
        self
    }

    /// If `is_warning`, turns every failure into a warning.
    pub fn with_warning(mut self, is_warning: bool) -> Self {
        for assertion in self.assertions.iter_mut().filter(|assertion| is_warning && assertion.fail.is_some()) {
            assertion.warn = assertion.fail.take();
        }
        self
    }
}

impl From<Assertion> for Translation {
    fn from(assertion: Assertion) -> Self {
        vec![assertion].into()
    }
}

impl From<Vec<Assertion>> for Translation {
    fn from(assertions: Vec<Assertion>) -> Self {
        Self { assertions, ..Self::default() }
    }
}

impl From<Measure> for Translation {
    fn from(measure: Measure) -> Self {
        Assertion::expect_zero(measure).into()
    }
}

/// A measure with the values that pass at each severity.
#[derive(Clone)]
pub struct Assertion {
    pub measure: Measure,
    /// They narrow both the measure and the denominator of a percentage.
    pub filters: Vec<Predicate>,
    pub unit: Unit,
    /// A value outside this set fails.
    pub fail: Option<Threshold>,
    /// A value outside this set warns.
    pub warn: Option<Threshold>,
}

impl Assertion {
    /// Fails unless `measure` is in `passing`.
    pub fn new(measure: Measure, passing: impl Into<Threshold>) -> Self {
        Self { measure, filters: Vec::new(), unit: Unit::Absolute, fail: Some(passing.into()), warn: None }
    }

    /// Fails unless `measure` is zero.
    pub fn expect_zero(measure: Measure) -> Self {
        Self::new(measure, Threshold::zero())
    }

    /// Fails unless the SQL `aggregate` is in `interval`, whose ends may be dates or SQL.
    pub fn from_aggregate(aggregate: String, interval: Interval<Operand>, dialect: Dialect) -> Self {
        match convert_to_numbers(&interval) {
            Ok(numbers) => Self::new(Measure::Aggregate(aggregate), numbers),
            Err(_) => {
                let is_outside = Predicate::Within(Column { name: None, sql: aggregate }, interval).negate();
                Self::new(Measure::Aggregate(render_indicator(&is_outside, dialect)), Threshold::at_most(0))
            }
        }
    }

    /// Fails unless the fraction of rows in which `column` is not NULL is in `fractions`.
    pub fn from_non_null_fraction(column: Column, fractions: Interval) -> Self {
        let invert =
            |end: Limit<BigDecimal>| Limit { value: (BigDecimal::from(1) - end.value) * BigDecimal::from(100), ..end };
        let percentages = Interval { lower: fractions.upper.map(invert), upper: fractions.lower.map(invert) };
        Self::new(Measure::Rows(Predicate::IsNull(column)), percentages).with_unit(Unit::Percent)
    }

    /// Sets the unit of both thresholds.
    pub fn with_unit(self, unit: Unit) -> Self {
        Self { unit, ..self }
    }

    /// Adds `filter`, if there is one.
    pub fn with_filter(mut self, filter: Option<Predicate>) -> Self {
        self.filters.extend(filter);
        self
    }
}

/// Fails unless both ends of `interval` are numbers.
pub fn convert_to_numbers(interval: &Interval<Operand>) -> Result<Interval> {
    interval.try_map(|operand| match operand {
        Operand::Literal(scalar @ (Scalar::Number(_) | Scalar::Text(_))) => scalar.to_decimal(),
        Operand::Literal(_) | Operand::Sql(_) => Err(Error::invalid("its bound is not a number")),
    })
}

/// SQL that is 1 if `condition` is true, and otherwise 0.
pub fn render_indicator(condition: &Predicate, dialect: Dialect) -> String {
    format!("CASE WHEN {} THEN 1 ELSE 0 END", condition.render_sql(dialect))
}

/// What an assertion measures.
#[derive(Clone)]
pub enum Measure {
    RowCount,
    /// The rows for which the condition is true.
    Rows(Predicate),
    /// The distinct non-NULL values of the column in those rows.
    DistinctValues(Column, Predicate),
    Duplicates {
        columns: Vec<Column>,
        count: DuplicateCount,
        nulls_are_equal: bool,
    },
    /// The rows whose key has no NULL and is not in `table`.
    Orphans {
        columns: Vec<Column>,
        table: String,
        referenced: Vec<Column>,
    },
    /// The age of the newest value, in seconds.
    Freshness {
        column: Column,
        is_end_of_day: bool,
    },
    /// The columns that are missing or of another type.
    Schema(IndexMap<String, ColumnType>),
    /// A SQL aggregate.
    Aggregate(String),
}

impl Measure {
    /// The duplicates of `columns`, without the keys that have a NULL.
    pub fn from_key(columns: Vec<Column>, count: DuplicateCount) -> Self {
        Self::Duplicates { columns, count, nulls_are_equal: false }
    }
}

/// What a tool counts as duplicates.
#[derive(Clone, Copy, PartialEq)]
pub enum DuplicateCount {
    /// The rows after the first of each key.
    Surplus,
    /// The keys that are repeated.
    Keys,
    /// Every row of those keys.
    Rows,
}

/// The SQL for the statistic `name` of `column`, or `None` if `name` is unknown or the dialect lacks it.
pub fn render_statistic(name: &str, column: &Column, dialect: Dialect) -> Option<String> {
    let sql = &column.sql;
    Some(match name {
        "min" | "max" | "sum" | "avg" | "stddev" | "stddev_pop" | "stddev_samp" | "variance" | "var_pop"
        | "var_samp" => format!("{name}({sql})"),
        "mean" => format!("avg({sql})"),
        "stdev" => format!("stddev({sql})"),
        "min_length" | "max_length" | "avg_length" => format!("{}(length({sql}))", &name[..3]),
        "unique_value_count" => format!("count(DISTINCT {sql})"),
        "proportion_of_unique_values" => format!("count(DISTINCT {sql}) * 1e0 / nullif(count({sql}), 0)"),
        "median" if matches!(dialect, Dialect::Postgres | Dialect::Databricks) => {
            format!("percentile_cont(0.5) WITHIN GROUP (ORDER BY {sql})")
        }
        _ => return None,
    })
}

/// The seconds in `count` of `unit`. A month and a year have no fixed length.
pub fn convert_to_seconds(count: &BigDecimal, unit: &str) -> Result<BigDecimal> {
    let seconds = match unit.to_lowercase().as_str() {
        "s" | "second" | "seconds" => 1,
        "minute" | "minutes" | "min" => 60,
        "h" | "hr" | "hour" | "hours" => 3600,
        "d" | "day" | "days" => 86_400,
        "w" | "week" | "weeks" => 604_800,
        _ => {
            return Err(Error::invalid(format!("the unit `{unit}` is not a known, fixed length of time"))
                .with_fix("write a `freshness` rule with `max` in days, hours or minutes"));
        }
    };
    Ok(count * BigDecimal::from(seconds))
}

/// The error for a kind of check that has no translation.
pub fn build_unknown_check_error(kind: &str) -> Error {
    Error::invalid(format!("`{kind}` has no equivalent"))
        .with_fix("write a condition on one row as `failed_rows`, or an aggregate as `metric`")
}
