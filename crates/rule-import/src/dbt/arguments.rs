//! The arguments of a dbt test, which its macro inserts into SQL without escaping.

use lakegate_core::{Error, Result};
use lakegate_sql::Dialect;
use regex::regex;

use crate::{
    fields::Fields,
    predicate::{Column, Operand},
    scalar::{Scalar, parse_decimal},
    threshold::Interval,
};

/// The unread arguments of one test.
pub struct Arguments<'a> {
    pub fields: Fields<'a>,
    /// `None` for a test of the table.
    pub column: Option<Column>,
    pub dialect: Dialect,
}

impl Arguments<'_> {
    /// Fails for a test of the table.
    pub fn require_column(&self) -> Result<Column> {
        self.column.clone().ok_or_else(|| Error::invalid("`column_name` is missing"))
    }

    /// The column or expression under `key`.
    pub fn take_column(&mut self, key: &str) -> Result<Column> {
        Ok(Column::from_sql(&self.fields.require_text(key)?, self.dialect))
    }

    /// The columns under `key`, which are names if `quote_columns` is set.
    pub fn take_columns(&mut self, key: &str) -> Result<Vec<Column>> {
        let create = if self.fields.take_flag("quote_columns", false)? { Column::from_name } else { Column::from_sql };
        Ok(self.fields.require_texts(key)?.iter().map(|text| create(text, self.dialect)).collect())
    }

    /// The values under `key`, which the macro encloses in quotes unless `quote_key` is false.
    pub fn take_values(&mut self, key: &str, quote_key: &str) -> Result<Vec<Operand>> {
        let is_quoted = self.fields.take_flag(quote_key, true)?;
        let values = self.fields.require_list(key)?;
        let convert = |value: Scalar| match is_quoted {
            true => Ok(Operand::Literal(Scalar::Text(self.unescape_string(&value.to_string())?))),
            false => self.parse_operand(value),
        };
        values.into_iter().map(convert).collect()
    }

    /// `min_value` and `max_value`, which are SQL.
    pub fn take_interval(&mut self, is_inclusive: bool) -> Result<Interval<Operand>> {
        let (lower, upper) = (self.fields.take_scalar("min_value")?, self.fields.take_scalar("max_value")?);
        let interval = Interval::new(lower, is_inclusive, upper, is_inclusive).require_limit()?;
        interval.try_map(|value| self.parse_operand(value.clone()))
    }

    /// Like [`Self::take_interval`], with the `strictly` of dbt_expectations.
    pub fn take_strict_interval(&mut self) -> Result<Interval<Operand>> {
        let is_strict = self.fields.take_flag("strictly", false)?;
        self.take_interval(!is_strict)
    }

    /// The value of `'text'` in SQL. A single quote, which would break dbt's query, stays text.
    pub fn unescape_string(&self, text: &str) -> Result<String> {
        if !matches!(self.dialect, Dialect::BigQuery | Dialect::Databricks) {
            return Ok(text.replace("''", "'"));
        }
        let escape = regex!(r#"\\([\\'"])"#);
        if escape.replace_all(text, "").contains('\\') || text.contains("''") {
            return Err(Error::invalid(format!("the engine reads an escape sequence in `{text}`"))
                .with_fix("write the rule with the text that it stands for"));
        }
        Ok(escape.replace_all(text, "$1").into_owned())
    }

    /// Reads `value` as SQL, and recognizes the literals.
    fn parse_operand(&self, value: Scalar) -> Result<Operand> {
        let sql = match &value {
            Scalar::Null => return Err(Error::invalid("a value is null").with_fix("remove it")),
            Scalar::Boolean(_) | Scalar::Number(_) => return Ok(Operand::Literal(value)),
            Scalar::Text(sql) => sql.trim(),
        };
        Ok(match regex!("^'((?:[^']|'')*)'$").captures(sql) {
            Some(literal) => Operand::Literal(Scalar::Text(self.unescape_string(&literal[1])?)),
            None if parse_decimal(sql).is_ok() => Operand::Literal(Scalar::Number(sql.into())),
            None => Operand::Sql(sql.into()),
        })
    }
}
