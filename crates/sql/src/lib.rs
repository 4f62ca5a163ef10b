//! SQL text for five dialects. A value becomes a typed literal or a bound parameter, never spliced text.

mod comparison;
mod dialect;
pub mod division;
pub mod file_sql;
pub mod filter;
pub mod lexer;
pub mod parser;
pub mod regex;
mod statement_zone;
mod table;
mod time;

use std::collections::BTreeMap;

pub use self::dialect::{ConditionSyntax, Dialect, Features, LexicalRules, SqlDialect};
use self::lexer::{Token, TokenKind};
pub use self::statement_zone::TimeComparison;
pub use self::time::TimeType;
use lakegate_core::{
    Error, Result,
    template::{Piece, Template},
    value::{Value, Values},
};

/// Replaces a template value while the SQL is tokenized. YAML cannot hold this character unescaped.
const PLACEHOLDER: char = '\u{1}';

/// The types whose literal is the type's name and a string. A cast can differ: Trino's to DECIMAL drops the fraction.
const STRING_LITERAL_TYPES: [&str; 8] =
    ["bigdecimal", "bignumeric", "decimal", "interval", "json", "numeric", "time", "uuid"];

/// A statement, with the values of `@p0`, `@p1`, … where the dialect binds them.
#[derive(Clone, Debug, Default)]
pub struct Sql {
    pub text: String,
    pub parameters: Vec<Value>,
}

impl Sql {
    /// The parameters whose markers occur in `text` outside strings and comments, with their indices.
    pub fn find_used_parameters(&self, dialect: Dialect) -> Result<Vec<(usize, &Value)>> {
        let tokens = lexer::tokenize_sql(dialect, &self.text)?;
        let markers: Vec<String> = tokens
            .array_windows()
            .filter(|[sigil, _]| sigil.text == "@")
            .map(|[_, name]| format!("@{}", name.text))
            .collect();
        let is_used = |index: usize| dialect.render_parameter(index).is_some_and(|marker| markers.contains(&marker));
        Ok(self.parameters.iter().enumerate().filter(|(index, _)| is_used(*index)).collect())
    }

    /// The text with a literal in place of each marker, for people to run.
    pub fn inline_parameters(&self, dialect: Dialect) -> Result<String> {
        let mut text = String::new();
        for token in lexer::tokenize_sql(dialect, &self.text)? {
            let marker = text.ends_with('@').then(|| format!("@{}", token.text));
            match (0..self.parameters.len())
                .find(|index| marker.is_some() && dialect.render_parameter(*index) == marker)
            {
                Some(index) => text.replace_range(text.len() - 1.., &dialect.render_literal(&self.parameters[index])),
                None => text.push_str(token.text),
            }
        }
        Ok(text)
    }
}

/// Parenthesizes a negative number, which would start a comment after a minus sign.
pub fn render_number(digits: &str) -> String {
    if digits.starts_with('-') { format!("({digits})") } else { digits.into() }
}

/// Turns templates into parts of one statement, and collects the parameters that they bind.
pub struct SqlWriter<'a> {
    pub dialect: Dialect,
    pub values: &'a Values,
    /// The date and timestamp columns, by name in lower case. A value that is compared with one takes its type.
    pub time_columns: BTreeMap<String, TimeType>,
    parameters: Vec<Value>,
}

impl<'a> SqlWriter<'a> {
    /// Creates a writer that resolves template names in `values`.
    pub fn new(dialect: Dialect, values: &'a Values) -> Self {
        Self { dialect, values, time_columns: BTreeMap::new(), parameters: Vec::new() }
    }

    /// Renders `template` as a complete statement.
    pub fn render_statement(mut self, template: &Template) -> Result<Sql> {
        let text = self.render_fragment(template)?;
        Ok(self.build_sql(text))
    }

    /// Pairs `text` with the parameters bound so far.
    pub fn build_sql(&self, text: String) -> Sql {
        Sql { text, parameters: self.parameters.clone() }
    }

    /// Renders `template` as one parenthesized expression. Fails if it could alter the enclosing statement.
    pub fn render_expression(&mut self, template: &Template) -> Result<String> {
        let text = self.render_fragment(template)?;
        let mut depth = 0_i32;
        let balanced = lexer::tokenize_sql(self.dialect, &text)?.iter().all(|token| {
            depth += i32::from(token.text == "(") - i32::from(token.text == ")");
            depth >= 0 && token.text != ";"
        });
        if !balanced || depth != 0 || text.is_empty() {
            return Err(Error::invalid(format!("`{template}` is not one SQL expression"))
                .with_fix("check its brackets and semicolons"));
        }
        Ok(format!("({text})"))
    }

    /// Substitutes the values, and removes comments and trailing semicolons.
    fn render_fragment(&mut self, template: &Template) -> Result<String> {
        let (text, values) = self.insert_placeholders(template)?;
        let tokens = lexer::tokenize_sql(self.dialect, &text)?;
        let compared_types = self.find_compared_types(&tokens);
        let mut values = values.into_iter().zip(compared_types);
        let mut parts: Vec<String> = Vec::new();
        for Token { kind, text } in tokens {
            let token_values: Vec<_> = values.by_ref().take(text.matches(PLACEHOLDER).count()).collect();
            match (kind, token_values.as_slice()) {
                (TokenKind::Comment, _) if !text.starts_with("/*+") => parts.push(" ".into()),
                (_, []) => parts.push(text.into()),
                (TokenKind::Word, [(value, target)]) if text.len() == 1 => {
                    parts.push(self.render_value_as(value, *target))
                }
                (TokenKind::String, [(value, target)]) if text.len() == 3 => {
                    self.render_quoted_value(value, *target, &mut parts)?
                }
                _ => {
                    return Err(Error::invalid(format!("a value stands inside `{}`", text.replace(PLACEHOLDER, "{{ … }}")))
                        .with_fix("let the value stand alone and join it in SQL, as in concat('day-', {{ date | format('%Y%m%d') }})"));
                }
            }
        }
        Ok(parts.concat().trim().trim_end_matches(|c: char| c == ';' || c.is_whitespace()).to_owned())
    }

    /// `'{{ date }}'` means `{{ date }}`, and `DATE '{{ date }}'` a cast of it.
    fn render_quoted_value(&mut self, value: &Value, target: Option<TimeType>, parts: &mut Vec<String>) -> Result<()> {
        // A prefix such as `r`, `E` or `U&` changes how the literal's escapes are read.
        let is_prefix =
            |part: &String| ["r", "e", "b", "x", "n", "rb", "br", "&"].contains(&part.to_lowercase().as_str());
        if let Some(prefix) = parts.last().filter(|part| is_prefix(part)) {
            return Err(Error::invalid(format!("a value stands inside the prefixed literal {prefix}'{{{{ … }}}}'"))
                .with_fix("remove the prefix and the quotes: a value keeps its backslashes without them"));
        }
        // Without a separator, the literal would merge with a preceding word or literal.
        parts.extend(
            parts
                .last()
                .filter(|part| part.ends_with(|c: char| c.is_alphanumeric() || c == '\''))
                .map(|_| " ".to_owned()),
        );
        let previous = parts.iter().rposition(|part| !part.trim().is_empty()).unwrap_or_default();
        let type_name = parts.get(previous).map(|part| part.to_lowercase()).unwrap_or_default();
        if let Some(target) = TimeType::from_name(&type_name) {
            parts[previous] = format!("CAST({} AS {})", self.render_value_as(value, Some(target)), parts[previous]);
        } else if STRING_LITERAL_TYPES.contains(&type_name.as_str()) {
            parts.push(self.dialect.quote_string(&value.to_string()));
        } else {
            parts.push(self.render_value_as(value, target));
        }
        Ok(())
    }

    /// Binds `value` as a parameter if the dialect has them, and otherwise renders a literal.
    pub fn render_value(&mut self, value: &Value) -> String {
        // BigQuery matches an expression in SELECT with one in GROUP BY only if they have the same parameter.
        let index = self.parameters.iter().position(|other| other == value).unwrap_or(self.parameters.len());
        let Some(marker) = self.dialect.render_parameter(index) else {
            return self.dialect.render_literal(value);
        };
        if index == self.parameters.len() {
            self.parameters.push(value.clone());
        }
        marker
    }

    fn insert_placeholders(&self, template: &Template) -> Result<(String, Vec<Value>)> {
        let (mut text, mut values) = (String::new(), Vec::new());
        for piece in template.parse_pieces()? {
            match piece {
                Piece::Text(part) if part.contains(PLACEHOLDER) => {
                    return Err(Error::invalid("the SQL holds a control character"));
                }
                Piece::Text(part) => text.push_str(part),
                Piece::Slot(slot) => {
                    values.push(slot.resolve_value(self.values)?);
                    text.push(PLACEHOLDER);
                }
            }
        }
        Ok((text, values))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use lakegate_core::value::Scalar;

    fn render_statement(dialect: Dialect, sql: &str) -> Result<Sql> {
        let values = Values::from([
            ("date".into(), Value::Date("2027-01-31".parse().unwrap())),
            ("name".into(), Value::from_text("o'k")),
            ("n".into(), Value::Scalar(Scalar::Integer(-2))),
        ]);
        SqlWriter::new(dialect, &values).render_statement(&sql.into())
    }

    fn render_text(sql: &str) -> String {
        render_statement(Dialect::Postgres, sql).unwrap().text
    }

    #[test]
    fn values_become_typed_literals_with_or_without_quotes() {
        assert_eq!(
            render_text("select {{ name }}, '{{ name }}', '{{ date }}'"),
            "select 'o''k', 'o''k', DATE '2027-01-31'"
        );
    }

    #[test]
    fn negative_value_does_not_start_a_comment() {
        assert_eq!(render_text("select 1-{{ n }}"), "select 1-(-2)");
    }

    #[test]
    fn typed_literal_around_a_value_becomes_a_cast() {
        assert_eq!(render_text("select timestamp '{{ date }}'"), "select CAST(DATE '2027-01-31' AS timestamp)");
    }

    #[test]
    fn bigquery_binds_values_in_order_and_skips_those_in_comments() {
        let sql = render_statement(Dialect::BigQuery, "select {{ n }},/* {{ date }} */'{{ name }}'").unwrap();
        assert_eq!(sql.text, "select @p0, @p1");
        assert_eq!(sql.parameters, [Value::Scalar(Scalar::Integer(-2)), Value::from_text("o'k")]);
    }

    #[test]
    fn equal_values_share_a_parameter() {
        let sql = render_statement(Dialect::BigQuery, "select {{ n }}, {{ name }} group by {{ n }}").unwrap();
        assert_eq!((sql.text.as_str(), sql.parameters.len()), ("select @p0, @p1 group by @p0", 2));
    }

    #[test]
    fn value_after_the_name_of_another_type_is_a_string() {
        let sql = render_statement(Dialect::BigQuery, "select NUMERIC '{{ n }}', json'{{ name }}'").unwrap();
        assert_eq!(sql.text, r"select NUMERIC '-2', json 'o\'k'");
    }

    #[test]
    fn used_parameters_exclude_prefixes_and_string_contents() {
        let sql = Sql { text: "select @p10, '@p2', @p0".into(), parameters: vec![Value::from_text("a"); 11] };
        let used = sql.find_used_parameters(Dialect::BigQuery).unwrap();
        assert_eq!(used.iter().map(|(index, _)| *index).collect::<Vec<_>>(), [0, 10]);
    }

    #[test]
    fn comments_and_trailing_semicolons_are_removed_but_hints_are_kept() {
        assert_eq!(render_text("select /*+ hint */ 1; -- end"), "select /*+ hint */ 1");
    }

    #[test]
    fn value_inside_another_token_is_rejected() {
        for sql in ["select 'day-{{ date }}'", "select t_{{ n }}", "select \"{{ name }}\"", "select E'{{ name }}'"] {
            assert!(render_statement(Dialect::Postgres, sql).unwrap_err().message.contains("stands inside"), "{sql}");
        }
    }

    #[test]
    fn expression_cannot_leave_its_parentheses() {
        let render = |sql: &str| SqlWriter::new(Dialect::Trino, &Values::new()).render_expression(&sql.into());
        assert_eq!(render("a = ');' -- why").unwrap(), "(a = ');')");
        for sql in ["a) or (b", "(a", "a; b", "-- empty"] {
            assert!(render(sql).unwrap_err().message.contains("not one SQL expression"), "{sql}");
        }
    }
}
