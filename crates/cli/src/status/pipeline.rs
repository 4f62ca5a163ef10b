//! The state of one pipeline.

use jiff::Timestamp;
use lakegate_config::deployment::{Pipeline, StepKind};
use lakegate_core::{Error, Result, duration::DurationSeconds, truncate_text};
use lakegate_runtime::{journal, records};
use lakegate_state::{
    capture::CaptureState,
    keys,
    reconcile::TableProof,
    report::Verdict,
    run::{NextAction, Outcome, Run, RunCompletion},
};
use serde::Serialize;

use super::gaps::{Gap, is_delivery, list_gaps};
use crate::{
    capture::CaptureStatus,
    client::DeploymentClient,
    inspect::{RunRow, merge_runs},
    output::format_age,
    proofs::{format_proof_lines, list_current_proofs},
};

/// Up to 2,000 runs are searched for gaps.
const JOURNAL_PAGES: usize = 8;
/// A transient error that lasts this long needs attention.
const MAX_RETRYING: DurationSeconds = DurationSeconds::from_minutes(15);
const SHOWN_GAPS: usize = 10;

/// What `status` and the report say of a pipeline.
#[derive(Default, Serialize)]
pub struct PipelineStatus {
    pub pipeline: String,
    /// ok, running, snapshot, retrying, failed, held, differs, unproven, skipped, gaps, paused, renaming, off, new or
    /// not deployed.
    pub state: &'static str,
    pub(super) needs_attention: bool,
    pub last_run: Option<RunRow>,
    /// When a batch was last delivered, or a run without one last succeeded.
    pub last_delivery: Option<Timestamp>,
    pub lag_seconds: i64,
    /// The `--max-lag` that the lag exceeds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) exceeded_max_lag: Option<DurationSeconds>,
    pub(super) held: bool,
    pub paused_since: Option<Timestamp>,
    pub why: Option<Error>,
    pub release: Option<String>,
    pub unresolved: Vec<Gap>,
    /// How to resolve those.
    #[serde(skip)]
    pub(super) gap_advice: String,
    /// Whether the pipeline file has it otherwise than the deployment.
    pub differs_from_file: bool,
    /// Of a `changes` pipeline.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capture: Option<CaptureStatus>,
    /// What `reconcile` has shown of the tables that it loads.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub reconciled: Vec<TableProof>,
    /// Connections that the last alert did not reach, and why.
    #[serde(rename = "unheard")]
    pub delivery_errors: std::collections::BTreeMap<String, Error>,
}

impl PipelineStatus {
    /// Whether it will stay wrong unless someone acts, whether or not it is paused.
    pub fn needs_attention(&self) -> bool {
        self.needs_attention
    }

    /// The explanations of its state, each of one or more lines.
    pub fn list_details(&self) -> Vec<String> {
        let paused = self.paused_since.map(|since| format!("Paused {}.", format_age(since)));
        let why = self.why.iter().map(|error| truncate_text(&error.message, 600)).chain(self.release.clone());
        let delivery_errors =
            self.delivery_errors.iter().map(|(to, error)| format!("The last message to {to} did not arrive: {error}"));
        let capture = self.capture.iter().flat_map(CaptureStatus::format_lines);
        let proofs = format_proof_lines(&self.reconciled);
        paused
            .into_iter()
            .chain(why)
            .chain(self.describe_gaps())
            .chain(capture)
            .chain(proofs)
            .chain(delivery_errors)
            .collect()
    }

    /// The latest gaps, and how to resolve them.
    pub fn describe_gaps(&self) -> Option<String> {
        let (omitted, shown) = self.unresolved.split_at(self.unresolved.len().saturating_sub(SHOWN_GAPS));
        let earlier = (!omitted.is_empty()).then(|| format!("{} earlier", omitted.len()));
        let shown = shown.iter().map(|gap| format!("{} ({})", gap.date.as_ref().unwrap_or(&gap.run), gap.outcome));
        let list = earlier.into_iter().chain(shown).collect::<Vec<_>>().join(", ");
        (!list.is_empty()).then(|| format!("Unresolved: {list}\n{}", self.gap_advice))
    }
}

fn format_gap_advice(client: &DeploymentClient, pipeline: &Pipeline, gaps: &[Gap]) -> String {
    let (name, deployment) = (pipeline.name(), &client.deployment);
    let get_day = |gap: Option<&Gap>| Some(gap?.date.as_ref()?.get(.."2027-01-31".len())?.to_owned());
    let command = match (get_day(gaps.first()).zip(get_day(gaps.last())), gaps.last()) {
        _ if pipeline.metadata.has_batches => format!("resync {name}"),
        // The label of an hour is in UTC, and so may be of another day.
        (Some((first, last)), _)
            if pipeline.metadata.calendar.cron.is_some()
                && !pipeline.metadata.calendar.covers.is_hourly()
                && first != last =>
        {
            format!("backfill {name} --from {first} --to {last}")
        }
        (_, Some(Gap { outcome: "skipped", date: Some(date), .. })) => format!("run {name} --date {date}"),
        (_, gap) => format!("retry {}", gap.map_or("", |gap| &gap.run)),
    };
    let [repair, accept] = [command, format!("accept {name} --gaps")].map(|command| deployment.format_command(command));
    format!("Repair with `{repair}`, or leave them with `{accept}`.")
}

/// The status of `pipeline`. `open` has the deployment's open runs.
pub async fn load_status(client: &DeploymentClient, pipeline: &Pipeline, open: &[Run]) -> Result<PipelineStatus> {
    let (aws, name) = (&client.aws, pipeline.name());
    let read_summaries = journal::read_summaries(aws, name, JOURNAL_PAGES, |summaries| {
        pipeline.metadata.has_batches && summaries.iter().any(is_delivery)
    });
    let (state, summaries) = futures::try_join!(records::load_state(aws, name), read_summaries)?;
    let last_delivery = summaries.iter().find(|summary| is_delivery(summary)).map(|summary| summary.completion.at);
    let unresolved = list_gaps(pipeline, &state, &summaries);
    let mut rows = merge_runs(name, open, summaries, 1);
    let claimed = match &state.claim {
        Some(claim) => {
            Some(aws.store.get_record::<Run>(&keys::format_run_key(&claim.id)).await?.unwrap_or(claim.clone()))
        }
        None => None,
    };
    let last_run = claimed.as_ref().map(RunRow::from_run).or(rows.pop());
    let completion = last_run.as_ref().and_then(|row| row.completion.as_ref());
    let is_unresolved = unresolved.iter().any(|gap| last_run.as_ref().is_some_and(|row| row.run == gap.run));
    let is_accepted = |completion: &&RunCompletion| {
        completion.next_action == NextAction::Finished && Some(completion.at) <= state.gaps_accepted_at
    };
    let failure = completion
        .filter(|completion| !is_accepted(completion))
        .filter(|completion| completion.outcome == Outcome::Failed && completion.next_action != NextAction::Abandoned);
    let (stop, capture) = match pipeline.changes() {
        Some(_) => (
            state.capture.as_ref().and_then(CaptureState::find_hold),
            Some(CaptureStatus::load(client, state.capture.as_ref(), claimed.as_ref()).await?),
        ),
        None => (state.source_changes.first().map(|change| change.error.clone()), None),
    };
    let stop = stop.map(|error| client.deployment.add_resolution(name, error));
    let fault = stop.or(state.fault.as_ref().map(|fault| fault.error.clone()));
    let reconciled = list_current_proofs(pipeline, &state);
    let run_id = last_run.as_ref().and_then(|row| lakegate_state::run::RunId::parse(&row.run));
    let has_warned = last_run.as_ref().is_some_and(|row| row.verdict == Some(Verdict::Warn));
    let has_reconcile = pipeline.list_leaves().iter().any(|step| step.action.kind() == StepKind::Reconcile);
    let has_unproven_table = match run_id.as_ref().filter(|_| has_warned && has_reconcile) {
        Some(id) => records::load_run(aws, id).await?.has_unproven_table(),
        None => false,
    };
    let word = match (&fault, failure.map(|completion| completion.next_action), completion) {
        (Some(error), ..) if error.kind.is_transient() => "retrying",
        (Some(_), ..) => "held",
        _ if state.find_rename_source(pipeline).is_some() => "renaming",
        (_, Some(NextAction::Held), _) if claimed.is_some() => "held",
        (_, Some(NextAction::RetryAt(_)), _) => "retrying",
        (_, Some(_), _) => "failed",
        _ if pipeline.enabled && capture.as_ref().is_some_and(|capture| !capture.snapshot_tables.is_empty()) => {
            "snapshot"
        }
        _ if pipeline.enabled && state.has_unfilled_targets(pipeline) => "snapshot",
        _ if reconciled.iter().any(|proof| proof.difference.is_some()) => "differs",
        (_, _, Some(completion)) if completion.outcome == Outcome::Skipped && is_unresolved => "skipped",
        (_, _, None) if last_run.is_some() => "running",
        _ if !unresolved.is_empty() => "gaps",
        _ if !pipeline.enabled => "off",
        _ if capture.as_ref().is_some_and(|capture| capture.slot.is_none()) => "new",
        (_, _, None) => "new",
        _ if has_unproven_table => "unproven",
        _ => "ok",
    };
    let (why, release) = match (&fault, failure.zip(run_id)) {
        (Some(error), _) => (Some(error.clone()), error.fix.clone().map(|fix| format!("Fix: {fix}"))),
        (None, Some((completion, id))) => {
            (completion.error.clone(), Some(lakegate_state::advice::format_advice(&client.deployment, &id, completion)))
        }
        (None, None) => (None, None),
    };
    let lag = state.compute_lag(Timestamp::now());
    // A run that is going does not hide what earlier ones left.
    let needs_attention = matches!(word, "held" | "failed" | "differs" | "unproven")
        || (word == "retrying" && lag >= MAX_RETRYING)
        || reconciled.iter().any(|proof| proof.difference.is_some())
        || !unresolved.is_empty()
        || !state.delivery_errors.is_empty();
    Ok(PipelineStatus {
        pipeline: name.into(),
        state: if state.paused_at.is_some() { "paused" } else { word },
        needs_attention,
        last_run,
        last_delivery,
        lag_seconds: lag.0,
        exceeded_max_lag: None,
        held: word == "held",
        paused_since: state.paused_at,
        why,
        release,
        gap_advice: format_gap_advice(client, pipeline, &unresolved),
        unresolved,
        differs_from_file: client.differences.iter().any(|difference| difference.pipeline.as_deref() == Some(name)),
        capture,
        reconciled,
        delivery_errors: state.delivery_errors,
    })
}
