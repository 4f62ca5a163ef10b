//! What a check needs from the run, wherever its data is.

use lakegate_config::file::{Check, Rule};
use lakegate_core::{Result, compute_digest};
use lakegate_quality::{History, RuleEvaluator, Scope};
use lakegate_sql::Dialect;
use lakegate_state::{keys, report::CheckReport};

use crate::{StepContext, StepResult, journal, records};

/// 100 pages hold over two years of hourly runs.
const HISTORY_PAGES: usize = 100;
/// Each sample is another scan.
const SAMPLED_RULES: usize = 5;
/// The maximum size of one rule's sample.
pub const SAMPLE_BYTES: usize = 1 << 20;

/// Earlier runs, if any rule compares with them.
pub async fn load_history(context: &StepContext<'_>, rules: &[Rule]) -> Result<Option<History>> {
    if rules.iter().all(|rule| rule.settings().usual.is_none()) {
        return Ok(None);
    }
    let header = &context.definition.pipeline;
    let (zone, since) = (header.calendar.get_zone()?, records::load_state(context.aws, &header.name).await?.usual_from);
    let history = |summaries: &[_]| History::new(summaries, &context.entered, &context.step.id, zone.clone(), since);
    let summaries = journal::read_summaries(context.aws, &header.name, HISTORY_PAGES, |summaries| {
        history(summaries).suffices_for(rules)
    })
    .await?;
    Ok(Some(history(&summaries)))
}

/// The rows of `table` that `check` applies to.
pub fn build_scope<'a>(
    context: &'a StepContext<'_>,
    check: &'a Check,
    dialect: Dialect,
    table: String,
) -> Result<Scope<'a>> {
    let (zone, now) = (context.definition.pipeline.calendar.get_zone()?, context.invocation.now());
    Ok(Scope { dialect, table, filter: check.filter.as_ref(), rules: &check.rules, values: &context.values, zone, now })
}

/// The evaluator for the step's rules.
pub fn build_evaluator<'a>(
    context: &StepContext<'_>,
    allow_empty: bool,
    history: Option<&'a History>,
) -> RuleEvaluator<'a> {
    RuleEvaluator { at: context.entered.period.tick.unwrap_or(context.invocation.now()), allow_empty, history }
}

/// The indices of the rules that are breached with a value above zero, and so may have failing rows.
pub fn find_breached_rules(report: &CheckReport) -> Vec<usize> {
    let is_breached = |index: &usize| {
        let rule_result = &report.rules[*index];
        rule_result.verdict != lakegate_state::report::Verdict::Pass
            && !rule_result.awaits_history
            && rule_result.as_f64() > Some(0.0)
    };
    (0..report.rules.len()).filter(is_breached).collect()
}

/// The row rules whose bad rows are worth keeping a sample of.
pub fn find_sampled_rules(rules: &[Rule], report: &CheckReport) -> Vec<usize> {
    find_breached_rules(report).into_iter().filter(|index| rules[*index].is_row_rule()).take(SAMPLED_RULES).collect()
}

/// Stores whole JSON lines, up to a size, and returns where. A sample that cannot be had changes no verdict.
pub async fn store_sample(context: &StepContext<'_>, rule: usize, lines: Result<Vec<u8>>) -> Option<String> {
    let name = format!(
        "{}samples/{}-{rule}.jsonl",
        keys::format_files_prefix(&context.entered.id),
        &compute_digest(&[&context.step.fingerprint])[..12]
    );
    let url = context.aws.store.format_url(&name);
    let stored = async {
        let mut lines = lines?;
        let matching = &lines[..lines.len().min(SAMPLE_BYTES)];
        lines.truncate(matching.iter().rposition(|byte| *byte == b'\n').map_or(matching.len(), |end| end + 1));
        context.aws.objects().put_object(&url, lines.into()).await
    };
    stored
        .await
        .inspect_err(|error| tracing::warn!(cause = error.message, "no sample of the bad rows was kept"))
        .ok()
        .map(|()| url.to_string())
}

/// The step's result: a breach if `report` is blocking.
pub fn build_check_result(subject: &str, report: CheckReport) -> StepResult {
    let done = StepResult::default().with_value("rows", report.rows).with_value("verdict", report.verdict.to_string());
    StepResult { breach: report.to_breach_error(subject), report: Some(report), ..done }
}
