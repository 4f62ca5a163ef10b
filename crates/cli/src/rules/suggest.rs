//! `rules suggest`: profiles a table or files, and prints rules that pass on them.

use std::path::Path;

use indexmap::IndexMap;
use jiff::Timestamp;
use lakegate_columnar::text::format_strings;
use lakegate_config::{Document, file::Rule, rules_text::RuleLine};
use lakegate_connector::engine::{SqlEngine, TableDescription};
use lakegate_core::{Error, Result, value::Values};
use lakegate_quality::{CheckPlan, Column, RuleEvaluator};
use lakegate_sql::{Dialect, Sql};
use lakegate_state::report::CheckReport;
use lakegate_suggest::{
    ColumnSample, Constraint, ConstraintKind, MAX_CATEGORIES, MAX_VALUE_CHARS, Profile, ProfilePlan, Subject,
    ValueCounts, catalog, queries,
};
use serde_json::json;

use super::SuggestArguments;
use crate::{
    arguments::GlobalOptions,
    check::{dataset::Dataset, live::LiveTable},
    output::{ExitStatus, Output},
};

/// Runs `lakegate rules suggest`.
pub async fn suggest_rules(project: &GlobalOptions, arguments: SuggestArguments, output: Output) -> Result<ExitStatus> {
    let text = match arguments.data.first() {
        Some(source) => profile_files(source, &Dataset::resolve(&arguments.data).await?).await?,
        None => profile_table(&LiveTable::open(project, &arguments.table).await?).await?,
    };
    output.print_result(&json!({"rules_file": text}), || text.clone());
    Ok(ExitStatus::Success)
}

/// Makes the three passes over `subject` with the given functions, and returns the rules file.
async fn profile_subject(
    subject: &Subject,
    dialect: Dialect,
    read_sample: impl AsyncFnOnce(&[&Column], usize) -> Result<Vec<ColumnSample>>,
    evaluate_rules: impl AsyncFnOnce(&[Rule]) -> Result<CheckReport>,
    count_values: impl AsyncFnOnce(&[&Column]) -> Result<Vec<ValueCounts>>,
) -> Result<String> {
    let (sampled, row_limit) = subject.plan_sample();
    let sample = if sampled.is_empty() { Vec::new() } else { read_sample(&sampled, row_limit).await? };
    let plan = ProfilePlan::new(subject, sample);

    // One by one, because there can be more candidates than a rules file may have.
    let (lines, row_count_line) = (plan.list_rules(), RuleLine::new("row_count"));
    let rules = lines.into_iter().chain([&row_count_line]).map(|line| parse_rules(&line.to_string(), dialect));
    let report = evaluate_rules(&rules.collect::<Result<Vec<_>>>()?.concat()).await?;
    let violation_counts = report.rules.iter().map(|result| match result.as_f64() {
        Some(count) => Ok(count as u64),
        None if report.rows == 0 => Ok(0),
        None => Err(Error::internal(format!("rule {} has no measure", result.name))),
    });

    let categories = plan.list_category_columns();
    let value_counts = if categories.is_empty() { Vec::new() } else { count_values(&categories).await? };
    let profile =
        Profile { row_count: report.rows, violation_counts: violation_counts.collect::<Result<_>>()?, value_counts };
    let text = plan.render_rules(&profile);
    parse_rules(&text, dialect)?;
    Ok(text)
}

fn parse_rules(text: &str, dialect: Dialect) -> Result<Vec<Rule>> {
    let document = Document::parse(Path::new("the suggested rules"), text.into())?;
    if dialect == Dialect::Polars { document.parse_rules() } else { document.parse_table_rules(dialect) }
}

async fn profile_files(source: &str, dataset: &Dataset) -> Result<String> {
    // The text of a panic in polars can quote a value. It comes back as an error without that text.
    std::panic::set_hook(Box::new(|_| {}));
    // This rule reads every column, and computes with none.
    let opened = lakegate::open_files(&dataset.files, &parse_rules("- nulls", Dialect::Polars)?, false)?;
    let (table, converted) = (&opened.table, &opened.converted);
    let subject = Subject {
        name: Path::new(source).file_prefix().unwrap_or_default().to_string_lossy().into(),
        columns: table
            .columns()
            .iter()
            .filter(|column| column.name != lakegate_text_reader::NO_COLUMNS)
            .cloned()
            .collect(),
        has_inferred_types: converted.has_inferred_types,
        opaque_columns: [table.unsupported_columns(), &converted.ambiguous].concat(),
        constraints: Vec::new(),
    };
    let evaluator = RuleEvaluator { at: Timestamp::now(), allow_empty: false, history: None };
    profile_subject(
        &subject,
        Dialect::Polars,
        async |columns, row_limit| table.read_first_rows(columns, row_limit, MAX_VALUE_CHARS),
        async |rules| {
            let values = Values::new();
            let scope = lakegate::build_file_scope(rules, &values, evaluator.at);
            lakegate::evaluate_table(&scope, table, &IndexMap::new(), &evaluator)
        },
        async |columns| table.count_values(columns, MAX_CATEGORIES, MAX_VALUE_CHARS),
    )
    .await
}

async fn profile_table(table: &LiveTable) -> Result<String> {
    let dialect = table.dialect();
    let subject = Subject {
        name: dialect.get_table_name(&table.table).unwrap_or_default(),
        columns: table.load_columns().await?,
        constraints: load_constraints(table).await?,
        ..Subject::default()
    };
    // Its queries select the same rows as those of a check.
    let rules = parse_rules("- row_count", dialect)?;
    let scope = table.build_scope(&rules);
    let plan = CheckPlan::new(&scope, &subject.columns, Vec::new())?;
    profile_subject(
        &subject,
        dialect,
        async |columns, row_limit| {
            let mut sample = read_columns(table, &queries::render_sample_query(&plan, columns, row_limit)).await?;
            sample.resize(columns.len(), Vec::new());
            Ok(sample)
        },
        async |rules| table.evaluate_rules(rules).await,
        async |columns| {
            let query = queries::render_value_count_query(&plan, dialect, columns)?;
            queries::parse_value_counts(&read_columns(table, &query).await?, columns.len())
        },
    )
    .await
}

async fn load_constraints(table: &LiveTable) -> Result<Vec<Constraint>> {
    if let Some(query) = catalog::render_constraint_query(table.dialect(), &table.table) {
        return catalog::parse_constraints(&read_columns(table, &query).await?);
    }
    let SqlEngine::Asynchronous(_, engine) = &table.runner.engine else { return Ok(Vec::new()) };
    let TableDescription::Fields(fields) = engine.describe_table(&table.table).await? else { return Ok(Vec::new()) };
    let required = fields.iter().filter(|field| !field.is_nullable()).map(|field| vec![field.name().clone()]);
    Ok(required.map(|columns| Constraint { name: String::new(), columns, kind: ConstraintKind::NotNull }).collect())
}

/// The result of `sql` as text, column by column. A result without rows may have no columns.
async fn read_columns(table: &LiveTable, sql: &Sql) -> Result<Vec<ColumnSample>> {
    let mut columns: Vec<ColumnSample> = Vec::new();
    for batch in table.run_query(sql).await?.0 {
        columns.resize(batch.num_columns(), Vec::new());
        for (cells, array) in columns.iter_mut().zip(batch.columns()) {
            cells.extend(format_strings(array)?);
        }
    }
    Ok(columns)
}
