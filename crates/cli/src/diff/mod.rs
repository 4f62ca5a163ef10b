//! `diff`: what a deploy would change, and what that does to data.

pub mod edits;
mod effects;
#[cfg(test)]
mod tests;

use std::collections::HashSet;

use futures::{StreamExt, TryStreamExt};
use lakegate_config::deployment::{Deployment, Pipeline};
use lakegate_core::{ErrorKind, Result, error::Cause};
use lakegate_runtime::{records, renaming};
use lakegate_state::pipeline::PipelineState;
use serde::Serialize;

use self::{
    edits::Edit,
    effects::{Effect, EffectKind, Transition},
};
use crate::{
    client::DeploymentClient,
    output::{ExitStatus, Output},
};

/// The difference between a deployment and the file.
#[derive(Serialize)]
pub struct DeploymentDiff {
    deployment: String,
    is_deployed: bool,
    /// Whether any pipeline has an effect.
    pub affects_data: bool,
    settings: Vec<Edit>,
    /// Only those that change.
    pipelines: Vec<PipelineDiff>,
}

#[derive(Serialize)]
struct PipelineDiff {
    pipeline: String,
    change: ChangeKind,
    renamed_from: Option<String>,
    edits: Vec<Edit>,
    effects: Vec<Effect>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum ChangeKind {
    Added,
    Removed,
    Renamed,
    Changed,
}

/// `lakegate diff`.
pub async fn print_diff(client: &DeploymentClient, output: Output) -> Result<ExitStatus> {
    let diff = DeploymentDiff::load(client).await?;
    output.print_result(&diff, || diff.format_text());
    Ok(ExitStatus::Success)
}

impl DeploymentDiff {
    /// Compares the file's definition, which `client` has, with the deployed one and the stored states.
    pub async fn load(client: &DeploymentClient) -> Result<Self> {
        let (local, deployed) = (&client.deployment, client.load_deployed().await?);
        let deployed = deployed.as_ref();
        let reads = futures::stream::iter(local.pipelines.values()).map(|new| compare_pipeline(client, deployed, new));
        let mut pipelines: Vec<PipelineDiff> = reads.buffered(16).try_collect().await?;
        let former_names: HashSet<String> = pipelines.iter().filter_map(|diff| diff.renamed_from.clone()).collect();
        let is_removed =
            |old: &&Pipeline| !local.pipelines.contains_key(old.name()) && !former_names.contains(old.name());
        for old in deployed.iter().flat_map(|deployed| deployed.pipelines.values()).filter(is_removed) {
            let (_, state) =
                load_effective_state(client, deployed.unwrap_or(local), old).await.or_else(ignore_refusal)?;
            let transition =
                Transition { old: deployed.zip(Some(old)), new: None, local, state: &state, claimed: None };
            let effects = transition.list_effects();
            // An added pipeline with the same source is probably this one, renamed without `renamed_from`.
            for diff in pipelines.iter_mut().filter(|diff| diff.change == ChangeKind::Added && !effects.is_empty()) {
                let new = &local.pipelines[&diff.pipeline];
                if diff.effects.is_empty() && get_source_name(new) == get_source_name(old) {
                    diff.effects.extend(effects::describe_first_read(new));
                }
            }
            let (pipeline, change) = (old.name().into(), ChangeKind::Removed);
            pipelines.push(PipelineDiff { pipeline, change, renamed_from: None, edits: Vec::new(), effects });
        }
        pipelines
            .retain(|diff| diff.change != ChangeKind::Changed || !diff.edits.is_empty() || !diff.effects.is_empty());
        Ok(Self {
            deployment: local.name.clone(),
            is_deployed: deployed.is_some(),
            affects_data: pipelines.iter().any(|diff| !diff.effects.is_empty()),
            settings: deployed.map(|deployed| edits::list_setting_edits(deployed, local)).unwrap_or_default(),
            pipelines,
        })
    }

    /// The text that `diff` and `deploy` print.
    pub fn format_text(&self) -> String {
        let mut lines =
            Vec::from_iter((!self.is_deployed).then(|| format!("`{}` is not deployed yet.", self.deployment)));
        lines.extend(self.settings.iter().map(ToString::to_string));
        for diff in &self.pipelines {
            let name = &diff.pipeline;
            lines.push(match diff.change {
                ChangeKind::Added => format!("+ pipeline {name}"),
                ChangeKind::Removed => format!("- pipeline {name}"),
                ChangeKind::Changed => format!("~ pipeline {name}"),
                ChangeKind::Renamed => {
                    let former_name = diff.renamed_from.as_deref().unwrap_or_default();
                    format!("~ pipeline {name}: continues {former_name}, with its checkpoint and history")
                }
            });
            lines.extend(diff.edits.iter().map(|edit| format!("    {edit}")));
            lines.extend(
                diff.effects.iter().map(|effect| format!("    ! {}: {}", effect.kind.get_label(), effect.message)),
            );
        }
        let summary = match (lines.is_empty(), self.affects_data) {
            (true, _) => return format!("The file equals the deployment `{}`.", self.deployment),
            (false, true) => "The lines with `!` affect data.",
            (false, false) => "No checkpoint, batch or slot is affected.",
        };
        format!("{}\n\n{summary}", lines.join("\n"))
    }
}

async fn compare_pipeline(
    client: &DeploymentClient,
    deployed: Option<&Deployment>,
    new: &Pipeline,
) -> Result<PipelineDiff> {
    let (local, mut effects) = (&client.deployment, Vec::new());
    let (former_name, state) = match load_effective_state(client, local, new).await {
        Err(error) if error.kind == ErrorKind::InvalidInput => {
            let fix = error.fix.map(|fix| format!("; {fix}")).unwrap_or_default();
            effects.push(EffectKind::Hold.with_message(format!("it cannot start: {}{fix}", error.message)));
            Default::default()
        }
        result => result?,
    };
    let find_deployed = |name: &str| deployed?.pipelines.get(name);
    let renamed = former_name.as_deref().and_then(find_deployed);
    let old = renamed.or(find_deployed(new.name()));
    let claimed = match &state.claim {
        Some(claim) => records::find_run(&client.aws, &claim.id).await?,
        None => None,
    };
    let transition =
        Transition { old: deployed.zip(old), new: Some(new), local, state: &state, claimed: claimed.as_ref() };
    effects.extend(transition.list_effects());
    // The key was deployed and is now removed, and `settle` has not begun the rename.
    if let Some(from) = old.and_then(|old| state.find_rename_source(old)).filter(|_| former_name.is_none())
        && !state.has_source_position()
        && renaming::inspect_state(&client.aws, from).await?.is_some_and(|(state, _)| state.has_source_position())
    {
        let message = format!("it has not yet taken over from `{from}`, so keep `renamed_from: {from}` for now");
        effects.push(EffectKind::LostCheckpoint.with_message(message));
    }
    let change = match old {
        _ if renamed.is_some() || (old.is_none() && former_name.is_some() && state.has_source_position()) => {
            ChangeKind::Renamed
        }
        Some(_) => ChangeKind::Changed,
        None => ChangeKind::Added,
    };
    Ok(PipelineDiff {
        pipeline: new.name().into(),
        change,
        renamed_from: former_name.filter(|_| change == ChangeKind::Renamed),
        edits: old.map(|old| edits::list_pipeline_edits(old, new)).unwrap_or_default(),
        effects,
    })
}

/// The state that `pipeline` continues from, and the name that has it if a rename is due.
/// Fails with `InvalidInput` where `settle` would refuse that rename.
async fn load_effective_state(
    client: &DeploymentClient,
    deployment: &Deployment,
    pipeline: &Pipeline,
) -> Result<(Option<String>, PipelineState)> {
    let own = match records::load_state(&client.aws, pipeline.name()).await {
        Err(error) if error.cause == Some(Cause::MissingBucket) => return Ok(Default::default()),
        own => own?,
    };
    let Some(from) = own.find_rename_source(pipeline) else { return Ok((None, own)) };
    let (source, mut state) = renaming::resolve_source(&client.aws, deployment, from, pipeline.name(), &own).await?;
    // An earlier rename may be unfinished too.
    while let Some(earlier) = state.pending_rename.take().filter(|_| !state.has_source_position()) {
        state = renaming::inspect_state(&client.aws, &earlier.from).await?.unwrap_or_default().0;
    }
    Ok((Some(source), if own.has_source_position() { own } else { state }))
}

/// A pipeline that could not start has nothing to lose by its removal.
fn ignore_refusal<T: Default>(error: lakegate_core::Error) -> Result<T> {
    if error.kind == ErrorKind::InvalidInput { Ok(T::default()) } else { Err(error) }
}

fn get_source_name(pipeline: &Pipeline) -> Option<&String> {
    pipeline.new_rows().map(|source| &source.table).or(pipeline.changes().map(|source| &source.publication))
}
