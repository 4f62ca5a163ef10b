//! `rules import`: prints a rules file from another tool's checks.

use lakegate_config::Document;
use lakegate_core::{Error, Result};
use lakegate_sql::Dialect;
use serde_json::json;

use super::ImportArguments;
use crate::output::{ExitStatus, Output, print_stderr};

/// Prints the rules to stdout and the omissions to stderr. Succeeds only if there are rules and no omissions.
pub fn import_rules(arguments: &ImportArguments, output: Output) -> Result<ExitStatus> {
    let dialect = match arguments.dialect.as_str() {
        "postgres" => Dialect::Postgres,
        "trino" => Dialect::Trino,
        "bigquery" => Dialect::BigQuery,
        "databricks" => Dialect::Databricks,
        other => return Err(Error::invalid(format!("`{other}` is not a dialect"))),
    };
    let (document, path) = (Document::read(&arguments.source)?, arguments.source.display());
    let import = lakegate_rule_import::import_rules(&document, arguments.table.as_deref(), dialect)
        .map_err(|error| error.with_context(&path))?;
    let mut omissions = Vec::new();
    for omission in &import.omissions {
        print_stderr(format!("{path}:{}: {omission}", omission.line));
        omissions.push(json!({
            "name": omission.name,
            "line": omission.line,
            "partial": omission.is_partial,
            "reason": omission.error.message,
            "fix": omission.error.fix,
        }));
    }
    output.print_result(&json!({"text": import.text, "omissions": omissions}), || import.text.clone());
    print_stderr(format!("Rules: {}. Omissions, kept as comments: {}.", import.rule_count, omissions.len()));
    Ok(ExitStatus::from_success(import.rule_count > 0 && omissions.is_empty()))
}
