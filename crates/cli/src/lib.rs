//! Checks local files. Only the CLI links the reader for users' CSV and JSON Lines.

use indexmap::IndexMap;
use jiff::{Timestamp, tz::TimeZone};
use lakegate_columnar::{DataFile, TextTable};
use lakegate_config::file::Rule;
use lakegate_core::{Result, value::Values};
use lakegate_file_check::{FileCheck, Table};
use lakegate_quality::{Measurements, RuleEvaluator, Scope};
use lakegate_sql::Dialect;
use lakegate_state::report::CheckReport;
use lakegate_text_reader::{NO_COLUMNS, RuleUsage, read_as_parquet};

/// Files as one table.
pub struct OpenTable {
    pub table: Table,
    /// Dropping it deletes the temporary files that `table` reads.
    pub converted: TextTable,
}

/// Opens Parquet, CSV or JSON Lines `files`, with the columns that `rules` read. Only if `quotes_values` can a
/// message have a value of theirs.
pub fn open_files(files: &[DataFile], rules: &[Rule], quotes_values: bool) -> Result<OpenTable> {
    let mut usage = RuleUsage::new(rules);
    usage.quotes_values = quotes_values;
    let converted = read_as_parquet(files, &usage)?;
    Ok(OpenTable { table: Table::from_text(&converted, &|name| usage.get_column_usage(name).is_read)?, converted })
}

/// Every row of some files, with `rules`.
pub fn build_file_scope<'a>(rules: &'a [Rule], values: &'a Values, now: Timestamp) -> Scope<'a> {
    Scope { dialect: Dialect::Polars, table: String::new(), filter: None, rules, values, zone: TimeZone::UTC, now }
}

/// Measures and evaluates the rules of `scope` on `table`.
pub fn evaluate_table(
    scope: &Scope,
    table: &Table,
    references: &IndexMap<&str, Table>,
    evaluator: &RuleEvaluator,
) -> Result<CheckReport> {
    if table.columns().iter().any(|column| column.name == NO_COLUMNS) {
        return evaluator.build_report(scope, &Measurements::without_data(scope.rules));
    }
    evaluator.build_report(scope, &FileCheck::new(scope, table, references)?.measure_rules()?)
}

/// Where the table `name` of an `orphans` rule is: beside `source`, or else as it is written.
pub fn locate_reference(source: &str, name: &str) -> String {
    let beside = std::path::Path::new(source).with_file_name(name);
    if !name.contains("://") && beside.exists() { beside.display().to_string() } else { name.into() }
}

/// Checks `files`. A rule's reference is one local file.
pub fn check_files(files: &[DataFile], rules: &[Rule], evaluator: &RuleEvaluator) -> Result<CheckReport> {
    let (opened, mut references, mut converted) = (open_files(files, rules, true)?, IndexMap::new(), Vec::new());
    for name in lakegate_file_check::find_references(rules) {
        let path = locate_reference(files.first().map_or("", |file| &file.name), name);
        let reference = open_files(&[DataFile::from(std::path::Path::new(&path))], rules, true)?;
        references.insert(name, reference.table);
        converted.push(reference.converted);
    }
    evaluate_table(&build_file_scope(rules, &Values::new(), evaluator.at), &opened.table, &references, evaluator)
}
