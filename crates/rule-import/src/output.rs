//! Validates the translated rules, and prints them with a comment for everything else.

use std::path::Path;

use lakegate_config::{
    Document, MAX_RULES,
    rules_text::{RuleLine, render_comment},
};
use lakegate_core::{Error, Result};
use lakegate_sql::{
    Dialect,
    division::{NumberType, preserve_fractions},
};

use crate::{
    lower::lower_assertions,
    model::{Check, Translation},
};

const EMPTY_SCOPE_NOTE: &str = "An empty table fails with NoData, and a rule whose `where` matches no row warns. \
    To pass both, as row\nchecks do in other tools, use --allow-empty or `allow_empty: true`.";

/// The result of an import.
#[derive(Debug)]
pub struct Import {
    /// The rules file.
    pub text: String,
    /// The number of rules in it.
    pub rule_count: usize,
    /// What it has only as a comment.
    pub omissions: Vec<Omission>,
}

/// A check, or a part of one, that was not translated.
#[derive(Debug)]
pub struct Omission {
    /// The name of the check.
    pub name: String,
    /// Its line in the source file.
    pub line: usize,
    /// Whether the rest of the check was translated.
    pub is_partial: bool,
    /// The reason, and what to write instead.
    pub error: Error,
}

impl std::fmt::Display for Omission {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let status = if self.is_partial { "partly translated" } else { "not translated" };
        write!(f, "{status}: {}: {}", self.name, self.error)
    }
}

/// Prints `checks`, after the lines of `header` as a comment.
pub fn render_import(header: &str, checks: &[Check], dialect: Dialect) -> Result<Import> {
    let header = render_comment(&format!("{header}{EMPTY_SCOPE_NOTE}"));
    let mut import = Import { text: header + "\n", rule_count: 0, omissions: Vec::new() };
    for check in checks {
        let translation = check.translation.as_ref().map_err(Clone::clone);
        let result = translation.and_then(|translation| import.add_rules(check, translation, dialect));
        let is_partial = result.is_ok();
        let errors = result.map_or_else(|error| vec![error], <[Error]>::to_vec);
        for error in &errors {
            let omission = Omission { name: check.name.clone(), line: check.line, is_partial, error: error.clone() };
            import.text += &render_comment(&format!("line {}: {omission}", check.line));
            import.omissions.push(omission);
        }
        if !errors.is_empty() {
            import.text += &render_comment(&format!("  {}", check.source_text));
        }
    }
    if import.rule_count > 0 {
        parse_rules(import.text.clone(), dialect)?;
    }
    Ok(import)
}

impl Import {
    /// Adds all rules of `check`, or none if one is invalid. Returns the parts that they do not cover.
    fn add_rules<'a>(&mut self, check: &Check, translation: &'a Translation, dialect: Dialect) -> Result<&'a [Error]> {
        let rules = lower_assertions(check, &translation.assertions, dialect)?;
        if let ([], [error, ..]) = (rules.as_slice(), translation.omissions.as_slice()) {
            return Err(error.clone());
        }
        if self.rule_count + rules.len() > MAX_RULES {
            let lines: Vec<String> = rules.iter().map(ToString::to_string).collect();
            return Err(Error::invalid(format!("a rules file has at most {MAX_RULES} rules"))
                .with_fix(format!("put it in a second file:\n{}", lines.join("\n"))));
        }
        rules.iter().try_for_each(|rule| validate_rule(rule, dialect))?;
        for note in &translation.notes {
            self.text += &render_comment(&format!("{}: {note}", check.name));
        }
        for rule in &rules {
            if let Some(note) = describe_integer_division(rule, dialect) {
                self.text += &render_comment(&note);
            }
            if let (Dialect::Postgres, Err(error)) = (dialect, validate_rule(rule, Dialect::Polars)) {
                self.text += &render_comment(&format!("Runs on a table, but not on files: {}", error.message));
            }
            self.text += &format!("{rule}  # line {}\n", check.line);
        }
        self.rule_count += rules.len();
        Ok(&translation.omissions)
    }
}

/// A comment for a `metric` that `lakegate check` rejects if its columns are integers, which the source does not say.
fn describe_integer_division(rule: &RuleLine, dialect: Dialect) -> Option<String> {
    let sql = rule.settings.get("sql")?.as_str()?;
    let error = preserve_fractions(dialect, sql.into(), &|_| Some(NumberType::NarrowInteger)).err()?;
    Some(format!("If its columns are integers, `check` rejects the next rule, and with it this file:\n{error}"))
}

fn parse_rules(text: String, dialect: Dialect) -> Result<()> {
    Document::parse(Path::new("rules"), text)?.parse_table_rules(dialect).map(drop)
}

/// Reads `rule` back as `lakegate check` would. The error has no position, which would be one in generated text.
fn validate_rule(rule: &RuleLine, dialect: Dialect) -> Result<()> {
    parse_rules(rule.to_string(), dialect).map_err(|error| {
        let text = error.to_string();
        let cause =
            text.lines().next().and_then(|line| line.split_once(": ")).map_or(text.as_str(), |(_, cause)| cause);
        let fix = text.lines().find_map(|line| line.strip_prefix("Fix: ")).unwrap_or("correct it");
        Error::invalid(format!("its rule is not valid: {cause}")).with_fix(format!("{fix}\n{rule}"))
    })
}

#[cfg(test)]
mod tests {
    use crate::test_support::*;

    #[test]
    fn omitted_check_is_kept_as_a_comment_with_its_line() {
        let import = import_text(
            "checks for t:\n  - row_count > 0\n  - anomaly detection for row_count:\n      name: \"a\\n- b\"",
        );
        let expected =
            "\n- row_count: { min: 1, name: \"row_count > 0\" }  # line 2\n# line 3: not translated: a\n# - b: ";
        assert!(import.text.contains(expected), "{}", import.text);
        assert!(import.text.ends_with("#   { anomaly detection for row_count: { name: \"a\\n- b\" } }\n"));
        assert!(import.text.contains("--allow-empty"));
    }

    #[test]
    fn rule_that_validation_rejects_becomes_a_comment() {
        let text = "checks for t:\n  - row_count > 0\n  - invalid_count(a) = 0: { valid regex: '(?=a)' }";
        let import = try_import(text, None, BigQuery).unwrap();
        assert_eq!(list_rules(&import), ["row_count: { min: 1 }"]);
        assert!(import.omissions[0].error.message.ends_with("not supported on BigQuery"), "{:?}", import.omissions);
        assert!(import.text.contains("\n# - pattern: { column: a"));
        assert!(import_text(text).text.contains("# Runs on a table, but not on files"));
    }

    #[test]
    fn rules_past_the_limit_become_comments() {
        let checks: String = (0..202).map(|index| format!("\n  - missing_count(c{index}) = 0")).collect();
        let import = import_text(&format!("checks for t:{checks}"));
        assert_eq!((import.rule_count, import.omissions.len()), (200, 2));
    }

    #[test]
    fn quotient_that_depends_on_a_column_type_has_a_comment() {
        for (sql, dialect, expected) in [
            ("sum(a)/count(*)", Postgres, true),
            ("sum(a)*1.0/count(*)", Postgres, false),
            ("sum(a)/count(*)", BigQuery, false),
        ] {
            let text = format!("checks for t:\n- m > 0:\n    m expression: {sql}");
            let import = try_import(&text, None, dialect).unwrap();
            assert_eq!((import.rule_count, import.text.contains("`div(a, b)`")), (1, expected), "{}", import.text);
        }
    }
}
