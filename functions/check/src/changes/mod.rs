//! Rules on one table of a batch of changes. They see the last version of each row, without the metadata columns.

mod key_set;
mod split;
mod window;

use indexmap::IndexMap;
use lakegate_config::file::{Check, Rule};
use lakegate_core::{Error, Result};
use lakegate_file_check::{FileCheck, Table};
use lakegate_quality::{Measured, Measurements, RuleEvaluator, Scope};
use lakegate_runtime::{StepContext, StepResult, gate};
use lakegate_sql::Dialect;
use lakegate_state::{
    capture::{METADATA_COLUMNS, ManifestTable},
    progress::PartProgress,
    report::{CheckReport, Verdict},
    source::Part,
};
use serde::{Deserialize, Serialize};

use self::{split::TableSplit, window::Window};
use crate::{
    inputs::{Inputs, format_gigabytes},
    quarantine,
    samples::Sampler,
};

/// A table that does not fit is read in windows of this fraction of the disk, so that one takes under half an invocation.
const WINDOWS_PER_DISK: u64 = 9;

/// The results of the windows that were read. It is stored after each but the final one.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Progress {
    /// The number of the table's first parts that are unread.
    unread_count: usize,
    /// See [`Window::store_later_changes`].
    later_changes: Vec<Part>,
    /// `None` while no window had a row.
    measurements: Option<Measurements>,
    /// The URL of each rule's sample.
    samples: Vec<Option<String>>,
    split: Option<TableSplit>,
}

/// What is the same for all windows.
struct TableCheck<'a> {
    context: &'a StepContext<'a>,
    check: &'a Check,
    scope: Scope<'a>,
    evaluator: RuleEvaluator<'a>,
    references: IndexMap<&'a str, Table>,
}

/// Runs `check` on the table of the batch that `written_name` names, with `disk_bytes` for downloads.
pub async fn check_table(
    context: &StepContext<'_>,
    check: &Check,
    written_name: &str,
    disk_bytes: u64,
) -> Result<StepResult> {
    let (store, batch) = (&context.aws.store, context.load_input_manifest("batch").await?);
    let table_index = batch.find_table_index(written_name)?;
    let table = &batch.tables[table_index];
    let parts: Vec<Part> = batch.parts.iter().filter(|part| part.table_index == table_index).cloned().collect();
    let mut progress = load_progress(context, check, table, parts.len()).await?;
    let mut report = None;
    if !parts.is_empty() {
        let reference_names = lakegate_file_check::find_references(&check.rules);
        let inputs = Inputs::download(context, reference_names.iter().copied(), disk_bytes).await?;
        let byte_count = inputs.count_bytes() + parts.iter().map(|part| part.bytes).sum::<u64>();
        let window_bytes = if byte_count <= disk_bytes {
            disk_bytes
        } else {
            require_additive_rules(&check.rules, table, byte_count)?;
            (disk_bytes / WINDOWS_PER_DISK).min(disk_bytes - inputs.count_bytes())
        };
        let history = gate::load_history(context, &check.rules).await?;
        let table_check = TableCheck {
            context,
            check,
            scope: gate::build_scope(context, check, Dialect::Polars, String::new())?,
            evaluator: gate::build_evaluator(context, check.allow_empty, history.as_ref()),
            references: inputs.open_tables(reference_names)?,
        };
        loop {
            let unread_parts = &parts[..progress.unread_count];
            let window = Window::load(context, table, unread_parts, &progress.later_changes, window_bytes).await?;
            report = table_check.add_window(&window, &mut progress).await?;
            if window.is_final {
                break;
            }
            progress.unread_count -= window.parts.len();
            progress.later_changes = window.store_later_changes(context).await?;
            let key = format!("{}progress.json", context.generate_unique_prefix());
            store.create_record(&key, progress).await?;
            context.update_progress(|stored: &mut PartProgress| stored.manifest_key = Some(key.clone())).await?;
            context.check_time_budget()?;
            progress = load_progress(context, check, table, parts.len()).await?;
        }
    }

    let has_rows = report.is_some();
    let report = report.unwrap_or(CheckReport { verdict: Verdict::Pass, rows: 0, rules: Vec::new() });
    let result = match check.quarantine.as_ref().zip(progress.split) {
        Some((quarantine, split)) if !report.verdict.is_blocking() => {
            split.finish(context, quarantine, &batch, table_index, report).await?
        }
        _ => gate::build_check_result(&format_subject(table), report),
    };
    if has_rows {
        return Ok(result);
    }
    // Without a report, the run adds nothing to the history of `usual` bounds.
    let note = format!("no rule ran, since the batch leaves no inserted, updated or snapshot row of {table}");
    Ok(StepResult { report: None, ..result }.with_value("note", note))
}

/// What was stored after the previous window, by this invocation or an earlier one, or else the state before the first.
async fn load_progress(
    context: &StepContext<'_>,
    check: &Check,
    table: &ManifestTable,
    part_count: usize,
) -> Result<Progress> {
    if let Some(key) = context.get_progress::<PartProgress>()?.manifest_key {
        return context.aws.store.get_record(&key).await?.ok_or_else(|| Error::internal(format!("{key} is missing")));
    }
    let split = if check.quarantine.is_some() { Some(TableSplit::start(context, table).await?) } else { None };
    Ok(Progress { unread_count: part_count, samples: vec![None; check.rules.len()], split, ..Progress::default() })
}

impl TableCheck<'_> {
    /// Measures and splits `window`. Returns the report on all windows so far, unless they have no rows.
    async fn add_window(&self, window: &Window<'_>, progress: &mut Progress) -> Result<Option<CheckReport>> {
        let Self { context, check, scope, .. } = self;
        let (remaining, mut flags) = (window.get_remaining_rows(), Vec::new());
        if remaining.count_set_bits() > 0 {
            let table = Table::open(window.get_part_files())?.restrict_to(remaining, &METADATA_COLUMNS);
            let file_check = FileCheck::new(scope, &table, &self.references)?;
            let sampler = Sampler::new(check, scope, &table, &window.table.key)?;
            let measured = file_check.measure_rules()?;
            let has_violations = |rule: usize| matches!(measured.rules[rule].value, Measured::Count(1..));
            progress.measurements = Some(match progress.measurements.take() {
                Some(earlier) => earlier.merge_with(&measured, &check.rules)?,
                None => measured.clone(),
            });
            if let Some(report) = self.build_report(progress)? {
                for rule in gate::find_sampled_rules(&check.rules, &report) {
                    if progress.samples[rule].is_none() && has_violations(rule) {
                        progress.samples[rule] = sampler.store_sample(context, &file_check, rule).await;
                    }
                }
                if context.is_overdue() {
                    return Err(context.build_timeout_error());
                }
                if window.is_final && report.verdict.is_blocking() {
                    return self.build_report(progress);
                }
            }
            flags = quarantine::flag_rows(check, &file_check, has_violations)?;
        }
        if let Some(split) = &mut progress.split {
            split.add_window(context, window, flags).await?;
        }
        self.build_report(progress)
    }

    fn build_report(&self, progress: &Progress) -> Result<Option<CheckReport>> {
        let Some(measurements) = &progress.measurements else { return Ok(None) };
        let mut report = self.evaluator.build_report(&self.scope, measurements)?;
        for rule in gate::find_sampled_rules(&self.check.rules, &report) {
            report.rules[rule].sample.clone_from(&progress.samples[rule]);
        }
        Ok(Some(report))
    }
}

fn format_subject(table: &ManifestTable) -> String {
    format!("the batch of {table}")
}

/// Fails if a rule needs all rows at once.
fn require_additive_rules(rules: &[Rule], table: &ManifestTable, byte_count: u64) -> Result<()> {
    let names = rules.iter().zip(Rule::generate_names(rules)).filter(|(rule, _)| !rule.is_additive());
    let names: Vec<String> = names.map(|(_, name)| name).collect();
    if names.is_empty() {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "the check of {table} reads {} of Parquet, and past 9 GB it measures part by part, which is impossible for `{}`",
        format_gigabytes(byte_count),
        names.join("` and `")
    ))
    .with_fix("move those rules to a check with `connection` and `table`, deploy, and run `lakegate retry`"))
}
