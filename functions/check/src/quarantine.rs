//! Splits the batch into kept and quarantined rows. polars only flags the rows; Arrow copies them unchanged.

use std::sync::Arc;

use arrow_array::{ArrayRef, BooleanArray, RecordBatch, StringArray};
use arrow_buffer::BooleanBuffer;
use arrow_schema::{DataType, Field, Schema};
use arrow_select::filter::filter_record_batch;
use lakegate_columnar::{RecordBatchSink, read_parquet};
use lakegate_config::{
    bound::{Bound, Unit},
    file::{Check, Quarantine, Rule, Severity},
};
use lakegate_core::{Error, ErrorKind, Result};
use lakegate_file_check::FileCheck;
use lakegate_quality::evaluate_quarantine;
use lakegate_runtime::{PartWriter, StepContext, StepResult, delivery, gate, records};
use lakegate_state::{
    report::CheckReport,
    source::{Manifest, Part},
};
use tempfile::TempPath;

const BROKEN_RULES: &str = "lakegate_broken_rules";

/// Rule names, each with one bit per row: whether the row is set aside for that rule.
pub type RuleFlags = Vec<(String, BooleanBuffer)>;

/// The two outputs of a quarantine.
pub struct Split {
    pub kept: Manifest,
    pub rejected: Manifest,
    /// The rejected rows that violate a rule. In a batch of changes, the others are their earlier versions.
    pub violating_count: u64,
    /// The rows of the batch before the split.
    pub batch_rows: u64,
}

/// Flags the rows of each quarantine rule whose index passes `has_violations`.
pub fn flag_rows(
    check: &Check,
    file_check: &FileCheck<'_>,
    has_violations: impl Fn(usize) -> bool,
) -> Result<RuleFlags> {
    let is_broken =
        |rule: &usize| check.rules[*rule].settings().severity == Severity::Quarantine && has_violations(*rule);
    let (rules, names) =
        ((0..check.rules.len()).filter(is_broken).collect::<Vec<_>>(), Rule::generate_names(&check.rules));
    let flags = if rules.is_empty() { Vec::new() } else { file_check.flag_rows(&rules)? };
    Ok(rules.iter().map(|rule| names[*rule].clone()).zip(flags).collect())
}

/// Returns the parts without the flagged rows, and a manifest of those rows. `files` are the local copies of `parts`.
pub async fn split_parts(
    context: &StepContext<'_>,
    parts: &[Part],
    files: &[TempPath],
    rule_flags: &RuleFlags,
) -> Result<(Vec<Part>, Manifest)> {
    let (store, mut kept, mut rejected) = (&context.aws.store, Vec::new(), Manifest::default());
    let names: Vec<&str> = rule_flags.iter().map(|(name, _)| name.as_str()).collect();
    let mut part_offset = 0;
    for (part, file) in parts.iter().zip(files) {
        let flags: Vec<_> = rule_flags.iter().map(|(_, flags)| flags.slice(part_offset, part.rows as usize)).collect();
        part_offset += part.rows as usize;
        if flags.iter().all(|flags| flags.count_set_bits() == 0) {
            kept.push(part.clone());
            continue;
        }
        let create_writer =
            || PartWriter::new(store, context.generate_unique_prefix()).with_table_index(part.table_index);
        let (mut kept_writer, mut rejected_writer) = (create_writer(), create_writer());
        let mut first_row = 0;
        for rows in read_parquet(file, None)? {
            let rows = rows?;
            let broken = |row: usize| {
                names
                    .iter()
                    .zip(&flags)
                    .filter(|(_, flags)| flags.value(row))
                    .map(|(name, _)| *name)
                    .collect::<Vec<_>>()
                    .join("; ")
            };
            let broken: Vec<String> = (first_row..first_row + rows.num_rows()).map(broken).collect();
            first_row += rows.num_rows();
            kept_writer.write(filter_rows(&rows, broken.iter().map(String::is_empty))?).await?;
            rejected_writer
                .write(filter_rows(
                    &add_broken_rules_column(&rows, &broken)?,
                    broken.iter().map(|names| !names.is_empty()),
                )?)
                .await?;
        }
        kept.extend(kept_writer.finish().await?.parts);
        rejected.append_parts(rejected_writer.finish().await?);
    }
    Ok((kept, rejected))
}

/// Adds the quarantine's own bound to `report`. If that holds, delivers the rejected rows and stores the kept batch.
pub async fn deliver_split(
    context: &StepContext<'_>,
    quarantine: &Quarantine,
    subject: &str,
    Split { kept, rejected, violating_count, batch_rows }: Split,
    mut report: CheckReport,
) -> Result<StepResult> {
    if kept.row_count() + rejected.row_count() != batch_rows {
        return Err(Error::internal(format!(
            "{} rows kept and {} set aside are not the batch's {batch_rows}",
            kept.row_count(),
            rejected.row_count(),
        )));
    }
    let rule_result = evaluate_quarantine(
        violating_count,
        report.rows,
        &Bound::parse(&quarantine.max.render(&context.values)?, Unit::Rows)?,
    );
    report.verdict = report.verdict.max(rule_result.verdict);
    report.rules.push(rule_result);
    let result = gate::build_check_result(subject, report)
        .with_value("kept", kept.row_count())
        .with_value("quarantined", violating_count);
    if result.breach.is_some() {
        return Ok(result);
    }
    if let Some(key) = context.get_step_record().manifest {
        return confirm_split(context, result, &key, kept.row_count()).await;
    }
    let key = format!("{}manifest.json", context.generate_unique_prefix());
    context.aws.store.create_record(&key, kept).await?;
    if rejected.parts.is_empty() {
        delivery::remove_superseded_outputs(context, &[]).await?;
        return Ok(StepResult { manifest: Some(key), ..result });
    }
    context.update_step_record(|record| record.delivers = true).await?;
    let directory = delivery::write_directory(context, &rejected).await?;
    Ok(StepResult { manifest: Some(key), ..result }.with_value("path", directory))
}

/// The rows that an earlier attempt kept may have been delivered, so the check passes only if it keeps as many.
async fn confirm_split(context: &StepContext<'_>, result: StepResult, key: &str, kept_rows: u64) -> Result<StepResult> {
    let earlier_rows = records::load_manifest(context.aws, key).await?.row_count();
    let breach = (earlier_rows != kept_rows).then(|| {
        ErrorKind::QualityBreach
            .with_message(format!("the quarantine now keeps {kept_rows} rows, but a later step has begun to deliver the {earlier_rows} that it kept before"))
            .with_fix("undo the change to the rules or to the data that they refer to")
    });
    let result = context
        .get_step_record()
        .outputs
        .into_iter()
        .fold(result, |result, output| result.with_value("path", output.directory));
    Ok(StepResult { breach, ..result })
}

fn filter_rows(rows: &RecordBatch, mask: impl Iterator<Item = bool>) -> Result<RecordBatch> {
    filter_record_batch(rows, &BooleanArray::from(mask.collect::<Vec<_>>())).map_err(Error::internal)
}

fn add_broken_rules_column(rows: &RecordBatch, broken: &[String]) -> Result<RecordBatch> {
    let fields: Vec<_> = rows
        .schema_ref()
        .fields()
        .iter()
        .cloned()
        .chain([Arc::new(Field::new(BROKEN_RULES, DataType::Utf8, true))])
        .collect();
    lakegate_columnar::require_distinct_names(fields.iter().map(|field| field.name().as_str()))?;
    let columns = rows.columns().iter().cloned().chain([Arc::new(StringArray::from_iter_values(broken)) as ArrayRef]);
    RecordBatch::try_new(Arc::new(Schema::new(fields)), columns.collect()).map_err(Error::internal)
}
