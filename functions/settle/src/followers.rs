//! Starts the pipelines whose `after` names a pipeline that has succeeded.

use lakegate_aws::Aws;
use lakegate_config::{
    deployment::{Deployment, Pipeline},
    file::{After, Trigger},
    period::Period,
};
use lakegate_core::Result;
use lakegate_runtime::{Invocation, journal, queue, records, renaming};
use lakegate_state::{
    keys,
    run::{Outcome, Run, RunSummary},
    triggers::{JoinRecord, RunRequest},
};

/// How much of a member's journal is searched for a success from before the follower was deployed or enabled.
const MAX_JOURNAL_PAGES: usize = 4;

/// Requests the runs that follow the success of `run`. Repeating it requests the same runs.
pub async fn start_followers(invocation: &Invocation<'_>, deployment: &Deployment, run: &Run) -> Result<()> {
    let aws = invocation.aws;
    let time = run.completion.as_ref().map_or(run.created, |completion| completion.at);
    for follower in deployment.pipelines.values().filter(|pipeline| pipeline.enabled) {
        let Some(Trigger::After(after)) = &follower.trigger else { continue };
        if !after.list_members().contains(&run.id.pipeline) {
            continue;
        }
        let period = match after {
            After::Each(_) => Some(run.period.clone()),
            After::All(members) => record_success(aws, follower, members, run).await?,
        };
        let Some(period) = period else { continue };
        let id = records::resolve_run_id(aws, follower.name(), time, &format!("{} {}", run.id, run.attempt)).await?;
        let request = RunRequest { id, time, cause: format!("after {}", run.id), period, params: Default::default() };
        let state = records::load_state(aws, follower.name()).await?;
        queue::submit_runs(invocation, follower, &state, vec![request]).await?;
    }
    Ok(())
}

/// Records the success of `run`. If it is the one that completes `members`, returns the first member's period.
async fn record_success(aws: &Aws, follower: &Pipeline, members: &[String], run: &Run) -> Result<Option<Period>> {
    let key = keys::format_join_key(follower.name(), &run.period);
    let mut stored = aws.store.read_versioned::<JoinRecord>(&key).await?;
    let former = match stored.value {
        Some(_) => None,
        None => renaming::find_former_record(aws, follower, |name| keys::format_join_key(name, &run.period)).await?,
    };
    let mut successes = vec![(run.id.pipeline.clone(), run.period.clone())];
    for member in members.iter().filter(|member| **member != run.id.pipeline) {
        if stored.value.as_ref().is_none_or(|record| !record.successes.contains_key(member)) {
            successes.extend(find_success(aws, member, &run.period).await?.map(|period| (member.clone(), period)));
        }
    }
    let attempt = (run.id.clone(), run.attempt);
    let add_successes = |slot: &mut Option<JoinRecord>| {
        let record = slot.get_or_insert_with(|| former.clone().unwrap_or_default());
        for (member, period) in successes.clone() {
            record.successes.entry(member).or_insert(period);
        }
        let is_complete = members.iter().all(|member| record.successes.contains_key(member));
        let is_last = is_complete && *record.completed_by.get_or_insert_with(|| attempt.clone()) == attempt;
        Ok(is_last.then(|| record.successes[&members[0]].clone()))
    };
    aws.store.update_from(&key, &mut stored, add_successes).await
}

async fn find_success(aws: &Aws, member: &str, period: &Period) -> Result<Option<Period>> {
    let is_match = |summary: &RunSummary| {
        summary.completion.outcome == Outcome::Succeeded
            && (summary.period.start, summary.period.end) == (period.start, period.end)
    };
    let is_enough = |summaries: &[RunSummary]| {
        summaries.iter().any(|summary| is_match(summary) || summary.completion.at < period.start)
    };
    let summaries = journal::read_summaries(aws, member, MAX_JOURNAL_PAGES, is_enough).await?;
    Ok(summaries.into_iter().find(is_match).map(|summary| summary.period))
}
