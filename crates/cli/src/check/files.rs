//! `check` on files.

use indexmap::IndexMap;
use jiff::Timestamp;
use lakegate::{OpenTable, build_file_scope, evaluate_table, locate_reference, open_files};
use lakegate_config::file::Rule;
use lakegate_core::{Error, Result, template::Template};
use lakegate_file_check::{FileCheck, PartialColumn, ROW_INDEX, find_references};
use lakegate_quality::{RuleEvaluator, Scope, select_sample_columns};
use lakegate_runtime::gate::find_breached_rules;
use serde_json::{json, value::to_raw_value};

use super::{
    dataset::Dataset,
    live::build_date_values,
    result::{Evidence, Findings, SampleRow, parse_sample},
};
use crate::arguments::CheckArguments;

/// Evaluates `rules` on the files that `arguments` name.
pub async fn check_files(arguments: &CheckArguments, rules: &[Rule], reads_samples: bool) -> Result<Findings> {
    // A panic in polars comes back as an error, which says more than its backtrace.
    std::panic::set_hook(Box::new(|_| {}));
    let filter = arguments.table.filter.clone().map(Template);
    // The columns of the filter must be read too.
    let filter_rule = filter.iter().map(|filter| serde_json::from_value(json!({"row_count": {"where": filter}})));
    let used_rules = rules.iter().cloned().map(Ok).chain(filter_rule).collect::<Result<Vec<Rule>, _>>();
    let used_rules = used_rules.map_err(Error::internal)?;

    let dataset = Dataset::resolve(&arguments.data).await?;
    let OpenTable { table, converted: _converted } = open_files(&dataset.files, &used_rules, reads_samples)?;
    let (mut references, mut temporary) = (IndexMap::new(), Vec::new());
    for name in find_references(rules) {
        let add_context = |error| lakegate_file_check::add_reference_context(error, rules, name);
        let dataset = Dataset::resolve(&[locate_reference(&arguments.data[0], name)]).await.map_err(add_context)?;
        let opened = open_files(&dataset.files, rules, reads_samples).map_err(add_context)?;
        references.insert(name, opened.table);
        temporary.push((dataset, opened.converted));
    }
    let (_, values) = build_date_values(None, arguments.table.date.as_deref())?;
    let scope = Scope { filter: filter.as_ref(), ..build_file_scope(rules, &values, Timestamp::now()) };
    let evaluator = RuleEvaluator { at: scope.now, allow_empty: arguments.allow_empty, history: None };
    let mut findings = Findings::new(evaluate_table(&scope, &table, &references, &evaluator)?);
    for PartialColumn { name, file_count, first_file } in table.list_partial_columns() {
        let total = dataset.files.len();
        findings.notes.push(format!(
            "`{name}` is NULL in {file_count} of {total} files, which lack it; the first is {first_file}"
        ));
    }

    let mut sampled = find_breached_rules(&findings.report);
    sampled.retain(|index| {
        reads_samples
            && (rules[*index].is_row_rule() || matches!(rules[*index], Rule::Duplicates(_) | Rule::Orphans(_)))
    });
    if sampled.is_empty() {
        return Ok(findings);
    }
    let table = table.add_row_index();
    let check = FileCheck::new(&scope, &table, &references)?;
    for index in sampled {
        let mut columns = select_sample_columns(&scope, index, None, table.columns(), &[])?;
        columns.push(ROW_INDEX);
        let locate_row = |mut row: SampleRow| {
            let (name, number) = table.locate_row(row.shift_remove(ROW_INDEX)?.get().parse().ok()?);
            let file = (dataset.files.len() > 1).then(|| ("(file)", json!(name)));
            let position = file.into_iter().chain([("(row)", json!(number))]);
            Some(
                position.filter_map(|(key, value)| Some((key.into(), to_raw_value(&value).ok()?))).chain(row).collect(),
            )
        };
        let rows = parse_sample(check.sample_rows(index, &columns));
        findings.evidence[index] = Evidence { samples: rows.into_iter().filter_map(locate_row).collect(), sql: None };
    }
    Ok(findings)
}
