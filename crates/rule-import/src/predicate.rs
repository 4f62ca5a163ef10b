//! Conditions on one row, as a built-in rule where there is one and otherwise as SQL.

use lakegate_config::rules_text::RuleLine;
use lakegate_core::{Error, Result};
use lakegate_sql::{Dialect, lexer::tokenize_sql, render_number};
use regex::regex;

use crate::{
    scalar::Scalar,
    threshold::{Interval, Limit},
};

/// A column, or a SQL expression in its position.
#[derive(Clone, Debug)]
pub struct Column {
    /// `None` for an expression.
    pub name: Option<String>,
    pub sql: String,
}

impl Column {
    /// A column that the tool quotes.
    pub fn from_name(name: &str, dialect: Dialect) -> Self {
        Self { name: Some(name.into()), sql: dialect.quote_identifier(name) }
    }

    /// Text that the tool inserts into its SQL unchanged.
    pub fn from_sql(sql: &str, dialect: Dialect) -> Self {
        let sql = sql.trim();
        let name = match tokenize_sql(dialect, sql).as_deref() {
            Ok([token]) if !sql.starts_with(|c: char| c.is_ascii_digit()) => token.to_name(),
            _ => None,
        };
        Self { sql: if name.is_some() { sql.into() } else { parenthesize(sql) }, name }
    }

    /// The result of the SQL `function` on this column.
    pub fn apply_function(&self, function: &str) -> Self {
        Self { name: None, sql: format!("{function}({})", self.sql) }
    }

    /// Fails for an expression.
    pub fn require_name(&self) -> Result<&str> {
        self.name.as_deref().ok_or_else(|| {
            Error::invalid(format!("`{}` is an expression, and this rule needs a column", self.sql))
                .with_fix("check a view that has it as a column")
        })
    }
}

/// A value to compare a column with.
#[derive(Clone, Debug)]
pub enum Operand {
    Literal(Scalar),
    Sql(String),
}

impl Operand {
    /// Renders it for a comparison.
    pub fn render_sql(&self, dialect: Dialect) -> String {
        match self {
            Self::Literal(Scalar::Null) => "NULL".into(),
            Self::Literal(Scalar::Boolean(value)) => value.to_string(),
            Self::Literal(Scalar::Number(digits)) => render_number(digits),
            Self::Literal(Scalar::Text(text)) => dialect.quote_string(text),
            Self::Sql(sql) => parenthesize(sql),
        }
    }

    /// Renders it as the end of a range. Trino does not coerce a string to a date or a timestamp.
    fn render_limit(&self, dialect: Dialect) -> String {
        match self {
            Self::Literal(Scalar::Text(text)) if dialect == Dialect::Trino && is_iso_date(text) => {
                format!("TIMESTAMP {}", dialect.quote_string(&text.replacen('T', " ", 1)))
            }
            _ => self.render_sql(dialect),
        }
    }

    /// The text of a literal in a built-in rule.
    fn to_rule_text(&self) -> Option<String> {
        match self {
            Self::Literal(Scalar::Boolean(value)) => Some(value.to_string()),
            Self::Literal(Scalar::Number(text) | Scalar::Text(text)) => Some(text.clone()),
            Self::Literal(Scalar::Null) | Self::Sql(_) => None,
        }
    }
}

/// Converts `values` to literals, without any null.
pub fn list_literals(values: Vec<Scalar>) -> Vec<Operand> {
    values.into_iter().filter(|value| *value != Scalar::Null).map(Operand::Literal).collect()
}

fn is_iso_date(text: &str) -> bool {
    regex!("^[0-9]{4}-[0-9]{2}-[0-9]{2}($|[T ][0-9]{2}:)").is_match(text)
}

/// A condition in SQL's three-valued logic. A row for which it is NULL is not counted.
#[derive(Clone, Debug)]
pub enum Predicate {
    IsNull(Column),
    In(Column, Vec<Operand>),
    Within(Column, Interval<Operand>),
    /// The engine's own regular expression finds a match.
    Matches(Column, String),
    /// The same for a regular expression whose classes are ASCII.
    MatchesAscii(Column, String),
    Sql(String),
    Not(Box<Self>),
    Any(Vec<Self>),
    All(Vec<Self>),
}

impl Predicate {
    /// The length of `column` is in `interval`.
    pub fn has_length(column: &Column, interval: Interval<Operand>) -> Self {
        Self::Within(column.apply_function("length"), interval)
    }

    /// `column` matches the `LIKE` pattern.
    pub fn is_like(column: &Column, pattern: &str, dialect: Dialect) -> Self {
        Self::Sql(format!("{} LIKE {}", column.sql, dialect.quote_string(pattern)))
    }

    /// One condition for each of `columns`, true where it is NULL.
    pub fn list_null_tests(columns: &[Column]) -> Vec<Self> {
        columns.iter().cloned().map(Self::IsNull).collect()
    }

    /// The negation, moved inward so that the operands can become built-in rules.
    pub fn negate(self) -> Self {
        match self {
            Self::Not(inner) => *inner,
            Self::All(operands) => Self::Any(operands.into_iter().map(Self::negate).collect()),
            Self::Any(operands) => Self::All(operands.into_iter().map(Self::negate).collect()),
            other => Self::Not(Box::new(other)),
        }
    }

    /// The conditions whose disjunction this is.
    pub fn list_alternatives(&self) -> Vec<&Self> {
        match self {
            Self::Any(operands) => operands.iter().flat_map(Self::list_alternatives).collect(),
            Self::All(operands) if operands.len() == 1 => operands[0].list_alternatives(),
            other => vec![other],
        }
    }

    /// The built-in rule that counts the same rows, if there is one.
    pub fn to_builtin_rule(&self) -> Option<RuleLine> {
        let start_rule =
            |measure, column: &Column| Some(RuleLine::new(measure).with_setting("column", column.name.clone()?));
        let negated = match self.list_alternatives().as_slice() {
            [Self::IsNull(column)] => return start_rule("nulls", column),
            [Self::Not(negated)] => negated,
            _ => return None,
        };
        match negated.as_ref() {
            Self::In(column, values) => {
                let values: Vec<String> = values.iter().map(Operand::to_rule_text).collect::<Option<_>>()?;
                Some(start_rule("allowed", column)?.with_setting("values", values))
            }
            Self::Within(column, interval) => {
                let mut rule = start_rule("range", column)?;
                for (key, end) in [("from", &interval.lower), ("to", &interval.upper)] {
                    let Some(end) = end else { continue };
                    // `range` orders other text by its bytes, and SQL by the column's collation.
                    let is_text = matches!(&end.value, Operand::Literal(Scalar::Text(text)) if !is_iso_date(text));
                    rule = rule.with_setting(key, end.value.to_rule_text().filter(|_| end.is_inclusive && !is_text)?);
                }
                Some(rule)
            }
            // An engine's classes of letters can include `é`, and those of `pattern` do not.
            Self::Matches(_, regex) if regex!(r"\\[wW]|\[:(alpha|alnum|upper|lower|word):\]").is_match(regex) => None,
            Self::Matches(column, regex) | Self::MatchesAscii(column, regex) => {
                Some(start_rule("pattern", column)?.with_setting("regex", regex.as_str()))
            }
            Self::IsNull(_) | Self::Sql(_) | Self::Not(_) | Self::Any(_) | Self::All(_) => None,
        }
    }

    /// Renders it as a SQL condition.
    pub fn render_sql(&self, dialect: Dialect) -> String {
        let render_list =
            |values: &[Operand]| values.iter().map(|value| value.render_sql(dialect)).collect::<Vec<_>>().join(", ");
        match self {
            Self::IsNull(column) => format!("{} IS NULL", column.sql),
            Self::In(column, values) => format!("{} IN ({})", column.sql, render_list(values)),
            Self::Within(column, Interval { lower, upper }) => {
                let compare = |end: &Limit<Operand>, operator| {
                    let equals = if end.is_inclusive { "=" } else { "" };
                    format!("{} {operator}{equals} {}", column.sql, end.value.render_limit(dialect))
                };
                let ends = [lower.as_ref().map(|end| compare(end, ">")), upper.as_ref().map(|end| compare(end, "<"))];
                ends.into_iter().flatten().collect::<Vec<_>>().join(" AND ")
            }
            Self::Matches(column, regex) | Self::MatchesAscii(column, regex) => {
                let pattern = dialect.quote_string(regex);
                match dialect.get_condition_syntax() {
                    Some(syntax) => syntax.render_regex_match(&column.sql, &pattern),
                    None => format!("{} ~ {pattern}", column.sql),
                }
            }
            Self::Sql(sql) => sql.clone(),
            Self::Not(inner) => match inner.as_ref() {
                Self::IsNull(column) => format!("{} IS NOT NULL", column.sql),
                Self::In(column, values) => format!("{} NOT IN ({})", column.sql, render_list(values)),
                other => format!("NOT {}", parenthesize(&other.render_sql(dialect))),
            },
            Self::Any(operands) => join_operands(operands, " OR ", dialect),
            Self::All(operands) => join_operands(operands, " AND ", dialect),
        }
    }
}

fn join_operands(operands: &[Predicate], operator: &str, dialect: Dialect) -> String {
    let render_operand = |operand: &Predicate| {
        let is_compound =
            matches!(operand, Predicate::Sql(_) | Predicate::Any(_) | Predicate::All(_) | Predicate::Within(..));
        let sql = operand.render_sql(dialect);
        if is_compound && operands.len() > 1 { parenthesize(&sql) } else { sql }
    };
    operands.iter().map(render_operand).collect::<Vec<_>>().join(operator)
}

/// Encloses `sql` in parentheses. A line comment at its end must not include the closing one.
pub fn parenthesize(sql: &str) -> String {
    let may_end_in_comment = sql.lines().last().is_some_and(|line| line.contains("--") || line.contains('#'));
    format!("({sql}{})", if may_end_in_comment { "\n" } else { "" })
}
