//! Compares the targets of a pipeline that has had faults with its source and its archive.

use std::collections::HashSet;

use lakegate_config::file::LoadMode;
use lakegate_core::{Result, format_variant};
use lakegate_state::capture::{BATCH_COLUMN, SEQUENCE_COLUMN};

use crate::{
    Lake, Mirror, Row,
    mirror::{describe_difference, select_values},
    replay_changes,
};

/// The pipeline `p`, which archives, and then has a `load` for each of `modes`, with the id `MODE` and the targets `TABLE_MODE`.
pub fn format_audited_pipeline(trigger_keys: &str, modes: &[LoadMode], keep_snapshots: &str) -> String {
    let format_step = |mode: String| {
        format!(
            ", {{ id: {mode}, load: {{ connection: lake, into: 'NAMESPACE.{{{{ table.name }}}}_{mode}', mode: {mode}, \
             keep_snapshots: {keep_snapshots} }} }}"
        )
    };
    let steps: String = modes.iter().map(format_variant).map(format_step).collect();
    crate::format_mirror_pipeline(trigger_keys, "").replace("}]\n", &format!("}}{steps}]\n"))
}

fn get_position(row: &Row) -> [i64; 2] {
    [BATCH_COLUMN, SEQUENCE_COLUMN].map(|column| row[column].as_i64().unwrap())
}

impl Lake<'_> {
    /// Reads every file of every snapshot that `table` retains.
    async fn read_all_snapshots(&self, table: &str) -> Result<()> {
        let catalog = self.open_catalog().await;
        let (metadata, mut files) = (self.load_metadata(table).await, HashSet::new());
        let table = catalog.load_table(&self.build_name(table)).await?.unwrap();
        for snapshot in metadata["snapshots"].as_array().unwrap() {
            files.extend(table.list_data_files(snapshot["snapshot-id"].as_i64()).await?);
        }
        for file in &files {
            let mut reader = table.read_rows(file, &table.list_columns()).await?;
            while reader.next_batch().await?.is_some() {}
        }
        Ok(())
    }
}

impl Mirror {
    /// What is wrong with the targets of [`format_audited_pipeline`], once the pipeline is idle.
    pub async fn audit_targets(&self, modes: &[LoadMode]) -> Vec<String> {
        let (lake, mut violations) = (self.env.lake(), Vec::new());
        for table in self.load_capture().await.list_published_tables() {
            for mode in modes {
                let name = &table.definition.name;
                let target = format!("{name}_{}", format_variant(mode));
                if let Err(error) = lake.read_all_snapshots(&target).await {
                    violations.push(format!("a retained snapshot of {target} cannot be read: {error}"));
                    continue;
                }
                let rows = lake.read_rows(&target).await;
                violations.extend(match mode {
                    LoadMode::Merge => self.compare_rows(name, rows, "merged target", &[]).await,
                    LoadMode::Append => self.audit_appended_changes(name, &table.key, rows).await,
                });
            }
        }
        violations
    }

    /// Each batch in `changes` must have the archive's changes once, and their replay must give the source's `table`.
    async fn audit_appended_changes(&self, table: &str, key: &[String], mut changes: Vec<Row>) -> Option<String> {
        changes.sort_by_key(get_position);
        let positions: Vec<[i64; 2]> = changes.iter().map(get_position).collect();
        // A batch can be skipped after `archive`.
        let batches: HashSet<i64> = positions.iter().map(|[batch, _]| *batch).collect();
        let mut archived: Vec<[i64; 2]> = self.read_changes(table).await.iter().map(get_position).collect();
        archived.retain(|[batch, _]| batches.contains(batch));
        if positions != archived {
            return Some(format!(
                "{table} has {} archived changes and {} appended ones",
                archived.len(),
                positions.len()
            ));
        }
        let (columns, rows) = self.export_rows(table).await;
        let mut expected: Vec<String> = rows.iter().map(|row| select_values(row, &columns)).collect();
        expected.sort();
        let actual = replay_changes(&changes, key, &columns);
        (actual != expected)
            .then(|| format!("{table} has {}", describe_difference(&expected, &actual, "appended target")))
    }
}
