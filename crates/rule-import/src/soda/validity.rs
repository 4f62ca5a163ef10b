//! Soda's definitions of missing and invalid values.

use lakegate_core::{Error, Result};

use crate::{
    fields::{Fields, build_value_error},
    predicate::{Column, Operand, Predicate, list_literals},
    scalar::Scalar,
    threshold::Interval,
};

/// The settings of missing and invalid values, in either version of Soda.
pub const VALIDITY_KEYS: &str = "missing_values missing_format missing_regex valid_values valid_format valid_regex \
    valid_min valid_max valid_length valid_min_length valid_max_length valid_reference_data invalid_values \
    invalid_format invalid_regex";

/// The keys that [`Validity::from_fields`] reads, and that a column can set for all its checks.
pub fn is_validity_key(key: &str) -> bool {
    ["missing_", "valid_", "invalid_"].iter().any(|prefix| key.replace(' ', "_").starts_with(prefix))
}

/// The conditions that a check's settings give for one column.
pub struct Validity {
    column: Column,
    /// The values that are missing, other than NULL.
    missing: Vec<Predicate>,
    /// A value is invalid if one of these is true.
    invalid: Vec<Predicate>,
}

impl Validity {
    /// Reads the keys, whose words are separated by underscores.
    ///
    /// `has_sql_quotes` is for Soda 3, which does not escape the text that it quotes, so that `''` is one quote.
    pub fn from_fields(fields: &mut Fields, column: &Column, has_sql_quotes: bool) -> Result<Self> {
        let unescape = |value| match value {
            Scalar::Text(text) if has_sql_quotes => Scalar::Text(text.replace("''", "'")),
            other => other,
        };
        let mut take_conditions = |prefix: &str| -> Result<Vec<Predicate>> {
            let key = format!("{prefix}_values");
            let values = fields.take_list(&key)?.unwrap_or_default();
            if prefix != "missing" && values.contains(&Scalar::Null) {
                return Err(Error::invalid(format!("`{key}` has a null")).with_fix("remove it"));
            }
            let values = list_literals(values.into_iter().map(unescape).collect());
            let is_listed = (!values.is_empty()).then(|| Predicate::In(column.clone(), values));
            let regexes = take_regexes(fields, prefix)?.into_iter().map(|regex| unescape(regex).to_string());
            Ok(is_listed.into_iter().chain(regexes.map(|regex| Predicate::Matches(column.clone(), regex))).collect())
        };
        let (missing, mut valid) = (take_conditions("missing")?, take_conditions("valid")?);
        let invalid = take_conditions("invalid")?;
        let mut take_literal = |key| fields.take_scalar(key).map(|value| value.map(Operand::Literal));
        let range = Interval::inclusive(take_literal("valid_min")?, take_literal("valid_max")?);
        valid.extend(range.require_limit().ok().map(|range| Predicate::Within(column.clone(), range)));
        let lengths = Interval::inclusive(take_literal("valid_min_length")?, take_literal("valid_max_length")?);
        valid.extend(lengths.require_limit().ok().map(|lengths| Predicate::has_length(column, lengths)));
        let length = take_literal("valid_length")?;
        valid.extend(length.map(|length| Predicate::In(column.apply_function("length"), vec![length])));
        let invalid = valid.into_iter().map(Predicate::negate).chain(invalid).collect();
        Ok(Self { column: column.clone(), missing, invalid })
    }

    /// Whether values other than NULL are missing.
    pub fn has_missing_values(&self) -> bool {
        !self.missing.is_empty()
    }

    /// Whether any value is invalid.
    pub fn has_invalid_values(&self) -> bool {
        !self.invalid.is_empty()
    }

    /// True for a missing value.
    pub fn build_missing_condition(&self) -> Predicate {
        Predicate::Any([Predicate::IsNull(self.column.clone())].into_iter().chain(self.missing.clone()).collect())
    }

    /// True for an invalid value, which a missing value never is.
    pub fn build_invalid_condition(&self) -> Result<Predicate> {
        if self.invalid.is_empty() {
            return Err(Error::invalid("it does not say which values are valid"));
        }
        let present = self.missing.iter().cloned().map(Predicate::negate);
        Ok(Predicate::All(present.chain([Predicate::Any(self.invalid.clone())]).collect()))
    }

    /// True for a value that is neither missing nor invalid.
    pub fn build_valid_condition(&self) -> Predicate {
        Predicate::Any([self.build_missing_condition()].into_iter().chain(self.invalid.clone()).collect()).negate()
    }
}

/// Soda 3 has `PREFIX regex`, and Soda 4 has a `regex` under `PREFIX_format`.
fn take_regexes(fields: &mut Fields, prefix: &str) -> Result<Vec<Scalar>> {
    let key = format!("{prefix}_format");
    let mut regexes = Vec::from_iter(fields.take_scalar(&format!("{prefix}_regex"))?);
    if let Some(node) = fields.take_node(&key) {
        if let Some(name) = node.text() {
            return Err(build_value_error(&key, name).with_fix("write the format as a `pattern` rule"));
        }
        let mut format = Fields::from_node(node, crate::scalar::Syntax::Soda)?;
        format.ignore_keys(&["name"]);
        regexes.push(format.require_scalar("regex")?);
        format.reject_unread()?;
    }
    Ok(regexes)
}
