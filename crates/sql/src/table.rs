//! Table names: `catalog.schema.table`, each part bare or quoted.

use super::{Dialect, PLACEHOLDER, SqlWriter};
use lakegate_core::{Error, Result, template::Template};

impl SqlWriter<'_> {
    /// The name with each part quoted. A value becomes part of one identifier, whatever it holds.
    pub fn render_table(&self, template: &Template) -> Result<String> {
        // An `item` comes from the pipeline file, so one that is the whole name may be qualified.
        if template.list_names()? == ["item"] && self.insert_placeholders(template)?.0.trim() == PLACEHOLDER.to_string()
        {
            return self.dialect.quote_table(&template.render(self.values)?);
        }
        let (text, values) = self.insert_placeholders(template)?;
        let mut values = values.iter().map(ToString::to_string);
        let mut parts = Vec::new();
        for part in self.dialect.split_name(&text).ok_or_else(|| build_name_error(&template.0))? {
            let name: String = part
                .chars()
                .map(|c| if c == PLACEHOLDER { values.next().unwrap_or_default() } else { c.into() })
                .collect();
            if self.dialect.get_features().quoted_paths && part.contains(PLACEHOLDER) && name.contains('.') {
                return Err(Error::invalid(format!("a value makes `{name}` a path, not one part of a table's name")));
            }
            // Spark substitutes variables inside quoted names, which have no escape for it.
            if self.dialect == Dialect::Databricks && name.contains("${") {
                return Err(Error::invalid(format!("Databricks would read `${{` in the name `{name}` as a variable")));
            }
            parts.push(self.dialect.quote_identifier(&name));
        }
        Ok(parts.join("."))
    }
}

impl Dialect {
    /// A fixed name with each part quoted.
    pub fn quote_table(self, name: &str) -> Result<String> {
        let parts = self.split_name(name).ok_or_else(|| build_name_error(name))?;
        Ok(parts.iter().map(|part| self.quote_identifier(part)).collect::<Vec<_>>().join("."))
    }

    /// The last part of the quoted `table`, by which SQL can qualify its columns.
    pub fn get_table_name(self, table: &str) -> Option<String> {
        let name = self.split_name(table)?.pop()?;
        if self.get_features().quoted_paths { name.rsplit('.').next().map(String::from) } else { Some(name) }
    }

    /// The unquoted parts of `name`, or `None` if it is not a table's name.
    pub fn split_name(self, name: &str) -> Option<Vec<String>> {
        let mut parts = vec![String::new()];
        let mut quote = None;
        let mut chars = name.trim().chars().peekable();
        while let Some(c) = chars.next() {
            let part = parts.last_mut()?;
            match (quote, c) {
                (Some(delimiter), _) if c == delimiter && chars.next_if_eq(&delimiter).is_none() => quote = None,
                (Some(_), _) => part.push(c),
                (None, '"' | '`') => quote = Some(c),
                (None, '.') => parts.push(String::new()),
                (None, _) if c.is_whitespace() || "();,'".contains(c) => return None,
                (None, _) if self.get_features().lowercase_names => part.push(c.to_ascii_lowercase()),
                (None, _) => part.push(c),
            }
        }
        (quote.is_none() && parts.len() <= 3 && parts.iter().all(|part| !part.is_empty())).then_some(parts)
    }
}

fn build_name_error(name: &str) -> Error {
    Error::invalid(format!("`{name}` is not a table's name"))
        .with_fix("write table, schema.table or catalog.schema.table, with double quotes around a part that has spaces")
}

#[cfg(test)]
mod tests {
    use super::*;
    use lakegate_core::value::{Value, Values};

    fn render_table(dialect: Dialect, template: &str) -> Result<String> {
        let values = Values::from(["item", "params.x"].map(|name| (name.into(), Value::from_text("a.b"))));
        SqlWriter::new(dialect, &values).render_table(&template.into())
    }

    #[test]
    fn only_postgres_folds_unquoted_parts() {
        assert_eq!(Dialect::Postgres.quote_table(r#"Sales."My.Table""#).unwrap(), r#""sales"."My.Table""#);
        assert_eq!(Dialect::Databricks.quote_table(r#"Sales."a""b""#).unwrap(), r#"`Sales`.`a"b`"#);
    }

    #[test]
    fn malformed_name_is_rejected() {
        for name in ["", "a..b", "a.b.c.d", "a b", "a;", "f(x)", "\"a"] {
            assert!(Dialect::Trino.quote_table(name).is_err(), "{name}");
        }
    }

    #[test]
    fn value_stays_inside_one_identifier() {
        assert_eq!(render_table(Dialect::Trino, "s.t_{{ params.x }}").unwrap(), r#""s"."t_a.b""#);
        assert_eq!(render_table(Dialect::Trino, "{{ params.x }}").unwrap(), r#""a.b""#);
    }

    #[test]
    fn item_that_is_the_whole_name_may_be_qualified() {
        assert_eq!(render_table(Dialect::Trino, "{{ item }}").unwrap(), r#""a"."b""#);
        assert_eq!(render_table(Dialect::Trino, "s.{{ item }}").unwrap(), r#""s"."a.b""#);
    }

    #[test]
    fn bigquery_rejects_a_dot_from_a_value() {
        assert!(render_table(Dialect::BigQuery, "d.{{ params.x }}").unwrap_err().message.contains("a path"));
        assert_eq!(render_table(Dialect::BigQuery, "`my-project.d.t`").unwrap(), "`my-project.d.t`");
    }
}
