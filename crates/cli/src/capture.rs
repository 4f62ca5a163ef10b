//! What `status` says about slots, snapshots and undelivered changes.

use std::collections::BTreeMap;

use futures::{StreamExt, TryStreamExt};
use indicatif::HumanBytes;
use lakegate_config::deployment::EXTRACT;
use lakegate_core::{Error, Result};
use lakegate_runtime::{abandoned, records};
use lakegate_state::{
    capture::{CaptureState, CapturedTable},
    progress::StepProgress,
    run::Run,
};
use serde::Serialize;

use crate::client::DeploymentClient;

const MAX_LISTED_TABLES: usize = 10;

/// The capture of a `changes` pipeline, as the last poll stored it.
#[derive(Default, Serialize)]
pub struct CaptureStatus {
    /// `None` until the slot exists.
    pub slot: Option<String>,
    retained_wal_bytes: u64,
    undelivered_changes: u64,
    /// The tables whose snapshot is requested or being delivered.
    pub snapshot_tables: Vec<String>,
    /// By table, why its snapshot is needed.
    snapshot_reasons: BTreeMap<String, String>,
    snapshot_slices: Option<SliceProgress>,
    detached_tables: Vec<String>,
    /// By table, the keys whose last version is in quarantine.
    quarantined_keys: BTreeMap<String, u64>,
}

#[derive(Serialize)]
struct SliceProgress {
    finished: usize,
    total: usize,
}

impl CaptureStatus {
    /// `claimed` is the run of the batch in flight.
    pub async fn load(
        client: &DeploymentClient,
        capture: Option<&CaptureState>,
        claimed: Option<&Run>,
    ) -> Result<Self> {
        let Some(capture) = capture else { return Ok(Self::default()) };
        let format_name = |table: &CapturedTable| table.definition.to_string();
        Ok(Self {
            slot: capture.slot.clone().filter(|_| capture.checkpoint.is_some()),
            retained_wal_bytes: capture.retained_wal_bytes,
            undelivered_changes: capture.count_pending_changes(),
            snapshot_tables: capture.list_snapshot_tables().map(format_name).collect(),
            snapshot_reasons: capture
                .list_snapshot_tables()
                .filter_map(|table| Some((format_name(table), table.get_snapshot_reason()?.into())))
                .collect(),
            snapshot_slices: load_slice_progress(client, claimed).await?,
            detached_tables: capture.tables.iter().filter(|table| table.is_detached).map(format_name).collect(),
            quarantined_keys: capture
                .count_quarantined_keys()
                .map(|(table, count)| (format_name(table), count))
                .collect(),
        })
    }

    /// Its lines under the table of `status`.
    pub fn format_lines(&self) -> Vec<String> {
        let mut lines = vec![match &self.slot {
            Some(slot) => format!("Retained WAL: {}, by the slot {slot}", HumanBytes(self.retained_wal_bytes)),
            None => "There is no replication slot yet, so no changes are captured.".into(),
        }];
        lines.push(format!("Undelivered changes: {}", self.undelivered_changes));
        if !self.snapshot_tables.is_empty() {
            let slices = self.snapshot_slices.as_ref();
            let progress = slices.map(|slices| format!(" ({} of {} slices read)", slices.finished, slices.total));
            lines.push(format!("Snapshot{}: {}", progress.unwrap_or_default(), format_tables(&self.snapshot_tables)));
            let reasons = self.snapshot_reasons.iter().map(|(table, reason)| (table.as_str(), reason.as_str()));
            lines.extend(format_snapshot_reasons(reasons).into_iter().map(|line| format!("  {line}")));
        }
        if !self.detached_tables.is_empty() {
            lines.push(format!("Detached, and no longer updated: {}", format_tables(&self.detached_tables)));
        }
        if !self.quarantined_keys.is_empty() {
            let counts: Vec<_> =
                self.quarantined_keys.iter().map(|(table, count)| format!("{count} in {table}")).collect();
            lines.push(format!("Quarantined keys: {}", format_tables(&counts)));
        }
        lines
    }
}

/// A line for each distinct reason. `reasons` has pairs of a table and the reason of its snapshot.
pub fn format_snapshot_reasons<'a>(reasons: impl Iterator<Item = (&'a str, &'a str)>) -> Vec<String> {
    let mut tables_by_reason: BTreeMap<&str, Vec<String>> = BTreeMap::new();
    reasons.for_each(|(table, reason)| tables_by_reason.entry(reason).or_default().push(table.into()));
    let format_line = |(reason, tables): (&str, Vec<String>)| {
        format!("{}: {reason}", format_tables(&tables)).replace(char::is_control, "\u{fffd}")
    };
    tables_by_reason.into_iter().map(format_line).collect()
}

fn format_tables(names: &[String]) -> String {
    match names.split_at_checked(MAX_LISTED_TABLES).filter(|(_, omitted)| !omitted.is_empty()) {
        Some((listed, omitted)) => format!("{} and {} more", listed.join(", "), omitted.len()),
        None => names.join(", "),
    }
}

/// Counts the stored results of the slices of a running `extract`.
async fn load_slice_progress(client: &DeploymentClient, claimed: Option<&Run>) -> Result<Option<SliceProgress>> {
    let Some(run) = claimed else { return Ok(None) };
    let step = run.find_step_by_id(EXTRACT).filter(|step| !step.has_succeeded());
    let Some(StepProgress::Snapshot(progress)) = step.map(|step| &step.progress) else { return Ok(None) };
    let results =
        client.aws.objects().list_objects(&client.aws.store.format_url(&progress.directory), usize::MAX).await?;
    Ok(Some(SliceProgress { finished: results.len(), total: progress.slice_count }))
}

/// A warning for each slot whose pipeline no longer has a `changes` trigger.
pub async fn list_abandoned_slots(client: &DeploymentClient) -> Result<Vec<Error>> {
    let (aws, deployment) = (&client.aws, &client.deployment);
    let mut names = abandoned::list_removed_pipelines(aws, deployment).await?;
    names.extend(deployment.pipelines.keys().filter(|name| !deployment.captures_changes(name)).cloned());
    let reads = futures::stream::iter(names).map(async |name| -> Result<_> {
        Ok(abandoned::describe_slot(aws, deployment, &name, &records::load_state(aws, &name).await?))
    });
    Ok(reads.buffered(16).try_collect::<Vec<_>>().await?.into_iter().flatten().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn snapshots_with_one_reason_share_a_line() {
        let reasons = [("s.a", "its key changed"), ("s.b", "`x\ny` is new"), ("s.c", "its key changed")];
        let status = CaptureStatus {
            snapshot_tables: reasons.map(|(table, _)| table.into()).into(),
            snapshot_reasons: reasons.map(|(table, reason)| (table.into(), reason.into())).into(),
            ..CaptureStatus::default()
        };
        let expected = ["Snapshot: s.a, s.b, s.c", "  s.b: `x\u{fffd}y` is new", "  s.a, s.c: its key changed"];
        assert_eq!(status.format_lines()[2..], expected);
    }

    #[test]
    fn quarantined_keys_are_counted_by_table() {
        let quarantined_keys = [("public.a".into(), 2), ("public.b".into(), 1)].into();
        let lines = CaptureStatus { quarantined_keys, ..CaptureStatus::default() }.format_lines();
        assert_eq!(lines.last().unwrap(), "Quarantined keys: 2 in public.a, 1 in public.b");
    }
}
