//! Finds the date and time values of a statement that the engine would convert in its session's time zone.

use lakegate_core::{Result, template::Template, value::Value};

use crate::{
    SqlWriter, TimeType,
    lexer::{self, TokenKind},
};

/// Keywords that a table's name can follow.
const TABLE_KEYWORDS: [&str; 7] = ["from", "into", "join", "overwrite", "table", "update", "using"];

/// A date or time value that is compared with a column.
pub struct TimeComparison {
    pub column: String,
    /// The name of the value in the template.
    pub value_name: String,
    /// Whether the value is an instant, and not a date or the text of a local time.
    pub is_instant: bool,
}

impl TimeComparison {
    /// Whether the result depends on the session's time zone if the column has the type `column_type`.
    pub fn depends_on_zone(&self, column_type: TimeType) -> bool {
        self.is_instant != (column_type == TimeType::Instant)
    }
}

impl SqlWriter<'_> {
    /// Each comparison in `template` of a column with a date or time value, also a formatted one.
    pub fn find_time_comparisons(&self, template: &Template) -> Result<Vec<TimeComparison>> {
        let mut comparisons = Vec::new();
        for (column, slot) in self.find_comparisons(template)? {
            let is_instant = match slot.resolve_value(self.values)? {
                Value::Time(_) => true,
                Value::Date(_) => false,
                Value::Scalar(_) if matches!(self.values.get(slot.name), Some(Value::Scalar(_))) => continue,
                formatted => match formatted.to_string() {
                    text if text.parse::<jiff::Timestamp>().is_err() && text.parse::<jiff::civil::Date>().is_ok() => {
                        false
                    }
                    _ => continue,
                },
            };
            comparisons.push(TimeComparison { column, value_name: slot.name.into(), is_instant });
        }
        Ok(comparisons)
    }

    /// The quoted paths in `template` that may name a table, each once. Some are aliases or columns instead.
    pub fn list_table_candidates(&self, template: &Template) -> Result<Vec<String>> {
        let (text, _) = self.insert_placeholders(template)?;
        let mut tokens = lexer::tokenize_sql(self.dialect, &text)?;
        tokens.retain(|token| !token.is_blank());
        let (mut paths, mut enclosing, mut is_in_from) = (Vec::new(), Vec::new(), false);
        for (index, token) in tokens.iter().enumerate() {
            match token.text {
                "(" => enclosing.push(std::mem::take(&mut is_in_from)),
                ")" => is_in_from = enclosing.pop().unwrap_or_default(),
                _ if token.is_any_keyword(&["from"]) => is_in_from = true,
                _ if token.is_any_keyword(&["select", "where", "group", "order"]) => is_in_from = false,
                _ => {}
            }
            if !(token.is_any_keyword(&TABLE_KEYWORDS) || (is_in_from && token.text == ",")) {
                continue;
            }
            let mut parts = Vec::new();
            for pair in tokens[index + 1..].chunks(2) {
                let is_keyword = pair[0].kind == TokenKind::Word && pair[0].is_any_keyword(&TABLE_KEYWORDS);
                parts
                    .extend(pair[0].to_name().filter(|_| !is_keyword).map(|name| self.dialect.quote_identifier(&name)));
                if pair.get(1).is_none_or(|separator| separator.text != ".") {
                    break;
                }
            }
            let path = parts.join(".");
            if !path.is_empty() && !path.contains(crate::PLACEHOLDER) && !paths.contains(&path) {
                paths.push(path);
            }
        }
        Ok(paths)
    }
}

#[cfg(test)]
mod tests {
    use lakegate_core::value::Values;

    use super::*;
    use crate::Dialect;

    #[test]
    fn tables_are_found_in_every_clause() {
        let sql = "insert overwrite table a.b select x, y from c, (select 1, z from d) e, `f g` join c order by x, y";
        let paths = SqlWriter::new(Dialect::Databricks, &Values::new()).list_table_candidates(&sql.into()).unwrap();
        assert_eq!(paths, ["`a`.`b`", "`c`", "`d`", "`f g`"]);
    }

    #[test]
    fn only_dates_and_times_are_listed() {
        let values = Values::from([
            ("start".into(), Value::Time("2027-01-31T00:00Z[UTC]".parse().unwrap())),
            ("text".into(), Value::from_text("2027-01-31")),
        ]);
        let sql =
            "a = {{ start }} and b = {{ start | format('%F') }} and c = {{ start | format('%Y') }} and d = {{ text }}";
        let comparisons = SqlWriter::new(Dialect::Databricks, &values).find_time_comparisons(&sql.into()).unwrap();
        let summary: Vec<_> = comparisons.iter().map(|found| (found.column.as_str(), found.is_instant)).collect();
        assert_eq!(summary, [("a", true), ("b", false)]);
    }
}
