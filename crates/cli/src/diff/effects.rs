//! What a deploy does to the data of one pipeline, given its stored state.

use jiff::Timestamp;
use lakegate_config::{
    deployment::{Deployment, Pipeline},
    file::{NewRows, Start, Track, Trigger},
};
use lakegate_postgres::compute_filter_digest;
use lakegate_runtime::abandoned;
use lakegate_sql::Dialect;
use lakegate_state::{
    pipeline::PipelineState,
    resume::RetryOptions,
    run::{NextAction, Run},
    source::SourceCursor,
};
use serde::Serialize;
use serde_json::{Value, json};

use super::edits::list_edits;

/// The keys of a source that decide only when and in what pieces rows are read. `start` applies without a checkpoint.
const HARMLESS_KEYS: [&str; 5] = ["every", "min_rows", "max_wait", "slice_mb", "start"];

/// A kind of effect on data.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum EffectKind {
    LostCheckpoint,
    NewSnapshot,
    /// The pipeline stops until the operator acts.
    Hold,
    StrandedBatch,
    AbandonedSlot,
    /// An edit of the source that is not known to be harmless.
    SourceEdit,
}

/// One consequence that needs confirmation.
#[derive(Debug, Serialize)]
pub struct Effect {
    pub kind: EffectKind,
    pub message: String,
}

impl EffectKind {
    /// An effect of this kind.
    pub fn with_message(self, message: impl Into<String>) -> Effect {
        Effect { kind: self, message: message.into() }
    }

    /// The words that introduce an effect of this kind.
    pub fn get_label(self) -> &'static str {
        match self {
            Self::LostCheckpoint => "lost checkpoint",
            Self::NewSnapshot => "new snapshot",
            Self::Hold => "hold",
            Self::StrandedBatch => "stranded batch",
            Self::AbandonedSlot => "abandoned slot",
            Self::SourceEdit => "source edit",
        }
    }
}

/// A pipeline before and after a deploy.
pub struct Transition<'a> {
    pub old: Option<(&'a Deployment, &'a Pipeline)>,
    pub new: Option<&'a Pipeline>,
    pub local: &'a Deployment,
    pub state: &'a PipelineState,
    /// The record of the run that has the claim.
    pub claimed: Option<&'a Run>,
}

impl Transition<'_> {
    /// Every effect. A pipeline that has read nothing has none.
    pub fn list_effects(&self) -> Vec<Effect> {
        self.list_batch_effects().into_iter().chain(self.list_request_effects()).collect()
    }

    /// The effects on the markers that `new_object` has seen, and on queued runs.
    fn list_request_effects(&self) -> Vec<Effect> {
        let get_marker = |pipeline: &Pipeline| match &pipeline.trigger {
            Some(Trigger::NewObject(trigger)) => Some(trigger.pattern.0.clone()),
            _ => None,
        };
        let (old, mut effects) = (self.old.and_then(|(_, old)| get_marker(old)), Vec::new());
        if self.state.markers.is_some() && old.is_some() && old != self.new.and_then(get_marker) {
            let message =
                "its record of markers ends, and one that appears before the next trigger's first poll starts no run";
            effects.push(EffectKind::LostCheckpoint.with_message(message));
        }
        if self.state.queue.is_some() && self.old.is_some() && self.new.is_none_or(|new| new.metadata.has_batches) {
            effects.push(EffectKind::StrandedBatch.with_message("its queued runs will not start"));
        }
        effects
    }

    fn list_batch_effects(&self) -> Vec<Effect> {
        if !self.state.has_source_position() {
            return Vec::new();
        }
        let old = self.old.map(|(_, pipeline)| pipeline).filter(|pipeline| pipeline.metadata.has_batches);
        let get_kind = |pipeline: &Pipeline| (pipeline.new_rows().is_some(), pipeline.changes().is_some());
        match (old, self.new) {
            (Some(old), Some(new)) if get_kind(old) == get_kind(new) => {
                let mut effects = self.list_source_effects(old, new);
                effects.extend(self.list_target_effects(Some(old), new));
                effects.extend(self.find_unresumable_batch(old, new));
                effects
            }
            (old, new) => {
                let ended = old.into_iter().flat_map(|old| self.list_ending_effects(old));
                ended.chain(new.into_iter().flat_map(|new| self.list_starting_effects(new))).collect()
            }
        }
    }

    /// The trigger of `old` is removed, or replaced by one of another kind.
    fn list_ending_effects(&self, old: &Pipeline) -> Vec<Effect> {
        let mut effects = vec![EffectKind::LostCheckpoint.with_message(match self.new {
            Some(_) => "the new trigger cannot continue from the checkpoint".to_owned(),
            None => {
                format!("nothing continues from it. For a rename, give the new pipeline `renamed_from: {}`", old.name())
            }
        })];
        if let Some(claim) = &self.state.claim {
            let message = format!("the batch of {} is undelivered, and no trigger continues from it", claim.id);
            effects.push(EffectKind::StrandedBatch.with_message(message));
        }
        if let Some(capture) =
            self.state.capture.as_ref().filter(|capture| old.changes().is_some() && capture.may_have_slot())
        {
            let fate = if abandoned::can_connect(self.local, capture) {
                "is dropped within five minutes".into()
            } else {
                let secret = &capture.connection.secret;
                format!("retains WAL until you drop it, since no connection has the secret `{secret}` any more")
            };
            effects.push(EffectKind::AbandonedSlot.with_message(format!(
                "{} {fate}. Captured changes that will not be delivered: {}",
                capture.slot.as_deref().unwrap_or("the replication slot"),
                capture.count_pending_changes()
            )));
        }
        effects
    }

    /// The trigger of `new` is not deployed, and meets what an earlier trigger stored.
    fn list_starting_effects(&self, new: &Pipeline) -> Vec<Effect> {
        let mut effects = Vec::new();
        match (new.new_rows(), new.changes(), &self.state.checkpoint, &self.state.capture) {
            (Some(source), _, Some(SourceCursor::Transactions(cursor)), _) => {
                let stored =
                    cursor.identity.iter().flat_map(|identity| &identity.catalog).map(|catalog| &catalog.filter);
                if stored.into_iter().any(|filter| compute_filter_digest(source).ok().as_ref() != Some(filter)) {
                    effects.push(self.describe_stop(new, "`where` differs from that of the stored checkpoint"));
                }
            }
            (_, Some(_), _, Some(capture)) => effects.extend(capture.stop.iter().map(|stop| {
                let resync = self.local.format_command(format!("resync {}", new.name()));
                EffectKind::Hold.with_message(format!("{}, so it stops until `{resync}`", stop.message))
            })),
            _ => return Vec::from_iter(describe_first_read(new)),
        }
        effects.extend(self.list_target_effects(None, new));
        effects
    }

    fn describe_stop(&self, pipeline: &Pipeline, cause: &str) -> Effect {
        let [accept, resync] =
            ["accept", "resync"].map(|verb| self.local.format_command(format!("{verb} {}", pipeline.name())));
        EffectKind::Hold.with_message(format!("{cause}, so the pipeline stops until `{accept}` or `{resync}`"))
    }

    fn list_source_effects(&self, old: &Pipeline, new: &Pipeline) -> Vec<Effect> {
        let Some((deployed, _)) = self.old else { return Vec::new() };
        let mut keys: Vec<String> = list_edits(&describe_source(deployed, old), &describe_source(self.local, new))
            .into_iter()
            .map(|edit| edit.key)
            .map(|key| if key.starts_with("tables") { key } else { key.split('.').next().unwrap_or_default().into() })
            .filter(|key| !HARMLESS_KEYS.contains(&key.as_str()))
            .collect();
        keys.dedup();
        let describe_edit = |key: &String| {
            match (key.as_str(), old.new_rows().zip(new.new_rows())) {
            ("connection", _) => Some(EffectKind::SourceEdit.with_message(
                "the source's connection changes. If it reaches another database, the pipeline stops until `resync`",
            )),
            ("mask_secret", _) => Some(EffectKind::SourceEdit.with_message(
                "`mask_secret` changes. If its text differs, the pipeline stops until `accept` or `resync`",
            )),
            (key, Some((old_source, new_source))) => self.describe_new_rows_edit(new, key, old_source, new_source),
            (key, None) if key.starts_with("tables") && !key.ends_with(".new_columns") => {
                Some(EffectKind::NewSnapshot.with_message(format!(
                    "`{key}` changes. If other values are delivered, the table is read again and its undelivered changes are discarded"
                )))
            }
            (key, None) => Some(describe_unverified_edit(key)),
        }
        };
        keys.iter().filter_map(describe_edit).collect()
    }

    fn describe_new_rows_edit(&self, pipeline: &Pipeline, key: &str, old: &NewRows, new: &NewRows) -> Option<Effect> {
        let resync = self.local.format_command(format!("resync {}", pipeline.name()));
        match key {
            "table" if Dialect::Postgres.split_name(&old.table) == Dialect::Postgres.split_name(&new.table) => None,
            "table" => Some(EffectKind::LostCheckpoint.with_message(format!(
                "it belongs to {}. Unless {} is the same table, the pipeline stops until `{resync}` reads all of that",
                old.table, new.table
            ))),
            "track" if old.track == Track::Xmin => None,
            "track" => {
                Some(EffectKind::Hold.with_message(format!("`track` changes, so the pipeline stops until `{resync}`")))
            }
            "where" if compute_filter_digest(old).ok() == compute_filter_digest(new).ok() => None,
            "where" => Some(self.describe_stop(pipeline, "`where` selects other rows")),
            _ => Some(describe_unverified_edit(key)),
        }
    }

    /// Runs what the next poll does about `load` steps on a copy of the state.
    fn list_target_effects(&self, old: Option<&Pipeline>, new: &Pipeline) -> Vec<Effect> {
        let (mut state, now, mut effects) = (self.state.clone(), Timestamp::now(), Vec::new());
        let get_requests = |state: &PipelineState| {
            (state.stream.needs_snapshot, state.capture.as_ref().map(|capture| capture.next_request_id))
        };
        old.into_iter().for_each(|old| state.register_targets(old, now));
        let requests = get_requests(&state);
        state.register_targets(new, now);
        if get_requests(&state) != requests {
            let message = "a `load` step has a new target, so the source is read again, and every step gets those rows";
            effects.push(EffectKind::NewSnapshot.with_message(message));
        }
        let old_loads =
            old.filter(|_| !state.stream.last_batches.is_empty()).map(Pipeline::list_loads).unwrap_or_default();
        for (step, load) in new.list_loads().into_iter().filter(|(_, load)| !load.settings.take_over) {
            let same_tables = old_loads.iter().filter(|(_, old)| old.settings.into == load.settings.into);
            let old_modes: Vec<_> = same_tables.map(|(_, old)| (old.settings.mode, old.deletes_source_rows)).collect();
            if !old_modes.is_empty() && !old_modes.contains(&(load.settings.mode, load.deletes_source_rows)) {
                effects.push(EffectKind::Hold.with_message(format!(
                    "the tables of `{}` were loaded with another `mode` or `delete_rows`, so it can hold batches until it has `take_over`",
                    step.id
                )));
            }
        }
        effects
    }

    /// A held batch that `retry` can deliver today, and not to every step after the deploy.
    fn find_unresumable_batch(&self, old: &Pipeline, new: &Pipeline) -> Option<Effect> {
        let run = self.claimed.filter(|run| run.get_next_action() == Some(NextAction::Held))?;
        let count_undelivered = |pipeline| {
            let preview = run.clone().preview_retry(pipeline, &RetryOptions::default(), true, Timestamp::now());
            preview.map(|(run, _)| run.list_undelivered_steps(pipeline).len())
        };
        let problem = match (count_undelivered(old).ok()?, count_undelivered(new)) {
            (_, Err(error)) => format!("`retry` cannot resume it on the new steps: {}", error.message),
            (before, Ok(after)) if after < before => "a step that has not received it is removed".into(),
            (_, Ok(_)) => return None,
        };
        Some(EffectKind::StrandedBatch.with_message(format!("{} is held, and {problem}", run.id)))
    }
}

/// What `pipeline` does about rows that are in its source already, when it has no checkpoint.
pub fn describe_first_read(pipeline: &Pipeline) -> Option<Effect> {
    let start = pipeline.new_rows().map(|source| source.start).or(pipeline.changes().map(|source| source.start))?;
    Some(match start {
        Start::Beginning => {
            EffectKind::NewSnapshot.with_message("it has no checkpoint, so it delivers every row again")
        }
        Start::Now => EffectKind::LostCheckpoint
            .with_message("with `start: now`, rows written between the last batch and its first poll are lost"),
    })
}

fn describe_unverified_edit(key: &str) -> Effect {
    EffectKind::SourceEdit.with_message(format!(
        "`{key}` changes, so later batches can differ from earlier ones, or the pipeline can stop until `accept` or `resync`"
    ))
}

/// The settings of the trigger, with its connection's in place of the name.
fn describe_source(deployment: &Deployment, pipeline: &Pipeline) -> Value {
    let mut source = pipeline.new_rows().map_or_else(|| json!(pipeline.changes()), |source| json!(source));
    source["connection"] = json!(source["connection"].as_str().and_then(|name| deployment.connections.get(name)));
    source
}
