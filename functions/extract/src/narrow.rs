//! Keeps out of a finished batch what the trigger's settings have excluded or masked since it was read.

use std::collections::HashMap;

use arrow_array::{RecordBatch, new_null_array};
use arrow_schema::Schema;
use lakegate_columnar::{RecordBatchSink, read_parquet};
use lakegate_config::{
    deployment::{EXTRACT, StepKind},
    file::{Format, Mask, NewRows},
};
use lakegate_core::{Error, Result};
use lakegate_postgres::{MaskKey, MaskingSink};
use lakegate_runtime::{PartWriter, StepContext, delivery, records};
use lakegate_state::{
    run::{Run, StepRecord},
    source::{BatchRange, Manifest, SourceColumn, SourceIdentity},
};

use crate::mask_key::load_verified_key;

/// Makes `extract` read the batch again if `config` omits some of its columns, or has other masks or another filter.
/// A batch that a step may have delivered cannot be replaced, so its columns are removed or masked in the work bucket.
pub async fn apply_current_settings(context: &StepContext<'_>, config: &NewRows) -> Result<()> {
    let run = context.get_run();
    let Some(BatchRange::Transactions(range)) =
        run.batch.as_ref().and_then(|batch| batch.range.as_ref()).filter(|_| run.attempt > 1)
    else {
        return Ok(());
    };
    let edits = ColumnEdits::new(config, &range.identity);
    let filter = lakegate_postgres::compute_filter_digest(config)?;
    let has_other_filter = range.identity.catalog.as_ref().is_some_and(|catalog| catalog.filter != filter);
    if !edits.hides_values() && !edits.has_weaker_mask && edits.unknown_name.is_none() && !has_other_filter {
        return Ok(());
    }
    if discard_undelivered_batch(context).await? {
        return Ok(());
    }
    if let Some(name) = edits.unknown_name {
        return Err(Error::invalid(format!(
            "`mask` names `{name}`, which was no column of {} when this batch was read",
            range.identity.table
        ))
        .with_fix("correct or remove it, deploy and retry; or `lakegate resync` reads the table again"));
    }
    if edits.hides_values() { project_batch(context, config, &run, &edits).await } else { Ok(()) }
}

/// Makes `extract` read the batch again, and deletes its files. Returns false if a step may have delivered it.
pub async fn discard_undelivered_batch(context: &StepContext<'_>) -> Result<bool> {
    let run = context.get_run();
    let state = records::load_state(context.aws, &run.id.pipeline).await?;
    let is_claimed = state.claim.as_ref().is_some_and(|claim| claim.id == run.id && claim.attempt == 1);
    if is_claimed && run.steps.iter().all(|record| !record.delivers) {
        let stale_files = lakegate_runtime::renaming::list_run_files(context.aws, &state, &run.id).await?;
        let forget_batch = |run: &mut Run| {
            // A concurrent invocation may have read the batch again already.
            let is_stale = run.find_step_by_id(EXTRACT).is_some_and(|record| record.attempt < run.attempt);
            if is_stale {
                run.discard_batch();
                run.begin_step(&context.step, context.invocation.now());
            }
            Ok(is_stale)
        };
        if context.update_run(forget_batch).await? {
            context
                .aws
                .objects()
                .delete_objects(stale_files.iter().map(|file| context.aws.store.format_url(&file.key)))
                .await?;
        }
        return Ok(true);
    }
    Ok(false)
}

/// How the trigger's settings differ from those that a batch was read with.
#[derive(Default)]
struct ColumnEdits<'a> {
    omitted: Vec<String>,
    hashed: Vec<String>,
    redacted: Vec<String>,
    has_weaker_mask: bool,
    /// A name under `mask` that matches no column. It may be a misspelling, or a column's new name.
    unknown_name: Option<&'a String>,
}

impl<'a> ColumnEdits<'a> {
    fn new(config: &'a NewRows, identity: &SourceIdentity) -> Self {
        let is_column = |name: &str| {
            let mut existing = identity.catalog.iter().flat_map(|catalog| &catalog.columns);
            existing.any(|column| column.name == name) || identity.columns.iter().any(|column| column.name == name)
        };
        let unknown_name = config.mask.keys().find(|name| !is_column(name) && !is_column(&name.to_lowercase()));
        let mut edits = Self { unknown_name, ..Self::default() };
        for SourceColumn { name, mask, .. } in &identity.columns {
            match (mask, config.find_mask(name, is_column)) {
                _ if !config.selects_column(name) => edits.omitted.push(name.clone()),
                (None, Some(Mask::Hash)) => edits.hashed.push(name.clone()),
                (None | Some(Mask::Hash), Some(Mask::Redact)) => edits.redacted.push(name.clone()),
                (old, new) => edits.has_weaker_mask |= new < *old,
            }
        }
        edits
    }

    fn hides_values(&self) -> bool {
        [&self.omitted, &self.hashed, &self.redacted].iter().any(|names| !names.is_empty())
    }

    fn apply_to_columns(&self, columns: &mut Vec<SourceColumn>) {
        columns.retain(|column| !self.omitted.contains(&column.name));
        for (names, mask) in [(&self.hashed, Mask::Hash), (&self.redacted, Mask::Redact)] {
            let masked = columns.iter_mut().filter(|column| names.contains(&column.name));
            masked.for_each(|column| column.mask = Some(mask));
        }
    }
}

/// Rewrites the batch, and the rows that a quarantine kept, with `edits` applied.
async fn project_batch(context: &StepContext<'_>, config: &NewRows, run: &Run, edits: &ColumnEdits<'_>) -> Result<()> {
    let mask_key = if edits.hashed.is_empty() { None } else { load_verified_key(context, config).await? };
    let holds_batch = |record: &&StepRecord| matches!(record.kind, StepKind::Extract | StepKind::Check);
    let mut projected_keys = HashMap::new();
    for key in run.steps.iter().filter(holds_batch).filter_map(|record| record.manifest.as_ref()) {
        let manifest = records::load_manifest(context.aws, key).await?;
        let projected = project_manifest(context, &manifest, edits, mask_key.as_ref()).await?;
        let projected_key = format!("{}manifest.json", context.generate_unique_prefix());
        context.aws.store.create_record(&projected_key, projected).await?;
        projected_keys.insert(key, projected_key);
    }
    // One write replaces the manifests and the masks, so that no value is hashed twice.
    context
        .update_run(|run| {
            for key in run.steps.iter_mut().flat_map(|record| &mut record.manifest) {
                if let Some(projected_key) = projected_keys.get(&*key) {
                    key.clone_from(projected_key);
                }
            }
            for BatchRange::Transactions(range) in run.batch.iter_mut().flat_map(|batch| &mut batch.range) {
                edits.apply_to_columns(&mut range.identity.columns);
            }
            let paths = run
                .steps
                .iter()
                .filter(|record| record.kind != StepKind::Query)
                .filter_map(|record| record.values.get("path"));
            let paths: Vec<String> = paths.map(ToString::to_string).collect();
            let masked = [edits.hashed.as_slice(), edits.redacted.as_slice()].concat();
            for (names, treatment) in [(&edits.omitted, "left out"), (&masked, "masked")] {
                if !names.is_empty() && !paths.is_empty() {
                    run.add_warning(format!(
                        "The files in {} were delivered with the columns {}, which are now {treatment}.",
                        paths.join(" and "),
                        names.join(", ")
                    ));
                }
            }
            Ok(())
        })
        .await
}

/// Each part keeps its index and the order of its rows, so a partly written directory stays consistent.
async fn project_manifest(
    context: &StepContext<'_>,
    manifest: &Manifest,
    edits: &ColumnEdits<'_>,
    mask_key: Option<&MaskKey>,
) -> Result<Manifest> {
    let mut projected = Manifest::default();
    for part in &manifest.parts {
        let file = delivery::download_part(context, part, Format::Parquet).await?;
        let schema = lakegate_columnar::read_schema(file.path())?;
        require_hashable_columns(&schema, &edits.hashed)?;
        let indices: Vec<usize> =
            (0..schema.fields().len()).filter(|index| !edits.omitted.contains(schema.field(*index).name())).collect();
        let schema = schema.project(&indices).map_err(Error::internal)?;
        let names: Vec<String> = schema.fields().iter().map(|field| field.name().clone()).collect();
        let mut writer = PartWriter::new(&context.aws.store, context.generate_unique_prefix());
        // Gives a part without rows its schema. It comes last, because the first batch decides the encodings.
        let empty = RecordBatch::new_empty(schema.into());
        for rows in read_parquet(file.path(), Some(&names))?.chain([Ok(empty)]) {
            let rows = redact_columns(rows?, &edits.redacted)?;
            match mask_key {
                Some(key) => MaskingSink::new(&mut writer, key, &edits.hashed).write(rows).await?,
                None if edits.hashed.is_empty() => writer.write(rows).await?,
                None => return Err(Error::internal("a `hash` mask has no key")),
            }
        }
        projected.append_parts(writer.finish().await?);
    }
    Ok(projected)
}

fn require_hashable_columns(schema: &Schema, names: &[String]) -> Result<()> {
    let mut hashed = schema.fields().iter().filter(|field| names.contains(field.name()));
    match hashed.find(|field| !MaskingSink::can_hash(field.data_type())) {
        Some(field) => Err(Error::invalid(format!(
            "`{}` cannot be hashed in this batch, which lacks its Postgres text and may be partly delivered",
            field.name()
        ))
        .with_fix("`lakegate resync` reads the table again with the mask; or use `redact` until this run has ended")),
        None => Ok(()),
    }
}

fn redact_columns(rows: RecordBatch, names: &[String]) -> Result<RecordBatch> {
    let (schema, mut columns, row_count) = rows.into_parts();
    for (field, column) in schema.fields().iter().zip(&mut columns).filter(|(field, _)| names.contains(field.name())) {
        *column = new_null_array(field.data_type(), row_count);
    }
    RecordBatch::try_new(schema, columns).map_err(Error::internal)
}
