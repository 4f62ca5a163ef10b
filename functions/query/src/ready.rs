//! Waits for data. Only absent or failing data means "not yet": any error fails the step.

use lakegate_config::{
    deployment::ReadySubject,
    file::{Connection, Covers, Otherwise, Ready},
};
use lakegate_core::{
    ErrorKind, Result, duration::DurationSeconds, location::ObjectUrl, template::Template, value::Value,
};
use lakegate_google::Google;
use lakegate_runtime::{StepContext, StepOutcome, StepResult};
use lakegate_state::progress::{CheckProgress, StepProgress};
use lakegate_state::report::CheckReport;

use crate::check;

/// Each poll may be a billed query.
const MIN_POLL_INTERVAL: DurationSeconds = DurationSeconds(15);
const MAX_POLL_INTERVAL: DurationSeconds = DurationSeconds::from_minutes(10);

/// Runs one poll of a `ready` step.
pub async fn wait_until_ready(
    context: &StepContext<'_>,
    ready: &Ready,
    subject: ReadySubject<'_>,
) -> Result<StepResult, StepOutcome> {
    let (report, mut unmet_condition) = match subject {
        ReadySubject::Marker(marker) => (None, describe_missing_marker(context, ready, marker).await?),
        ReadySubject::Table(table) => {
            let report = check::evaluate_check(context, &ready.to_check(), table, false).await?;
            let unmet_condition =
                report.to_breach_error(&table.name.render(&context.values)?).map(|breach| breach.message);
            (Some(report), unmet_condition)
        }
    };
    let now = context.invocation.now();
    let before = context.get_progress::<CheckProgress>()?.stable_count;
    let stable_count =
        report.as_ref().map(|report| before.filter(|(rows, _)| *rows == report.rows).unwrap_or((report.rows, now)));
    let mut pause = DurationSeconds(context.get_elapsed().0 / 4).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL);
    if let (None, Some(expected), Some((rows, since))) = (&unmet_condition, ready.stable_for, stable_count) {
        let left = DurationSeconds(expected.0 - DurationSeconds::between(since, now).0);
        pause = pause.min(left);
        unmet_condition =
            (left.0 > 0).then(|| format!("the count, now {rows}, has not stayed the same for {expected}"));
    }
    let Some(unmet_condition) = unmet_condition else { return Ok(build_ready_result(report)) };

    let wait = ready.wait.unwrap_or(DurationSeconds(0));
    if context.get_elapsed() < wait {
        context
            .update_step_record(|record| {
                // The next look runs its statements anew.
                record.operations.clear();
                (record.progress, record.report) =
                    (StepProgress::Check(CheckProgress { results: None, stable_count }), report.clone());
            })
            .await?;
        return Err(StepOutcome::Wait(pause.min(DurationSeconds(wait.0 - context.get_elapsed().0))));
    }
    let reason = format!("the data was not ready after {wait}: {unmet_condition}");
    Ok(match ready.otherwise {
        Otherwise::Skip => StepResult { skipped: Some(reason), ..build_ready_result(report) },
        Otherwise::Fail => {
            StepResult { breach: Some(ErrorKind::NotReady.with_message(reason)), ..build_ready_result(report) }
        }
    })
}

fn build_ready_result(report: Option<CheckReport>) -> StepResult {
    let result = report.iter().fold(StepResult::default(), |result, report| result.with_value("rows", report.rows));
    StepResult { report, ..result }
}

/// Why `marker` does not show that the data is ready, or `None` if it does.
async fn describe_missing_marker(
    context: &StepContext<'_>,
    ready: &Ready,
    marker: &Template,
) -> Result<Option<String>> {
    let name = marker.render(&context.values)?;
    let url = ObjectUrl::parse(&name, &["s3", "gs"])?;
    let written_at = match ready.connection.as_ref().map(|name| context.get_connection(name)).transpose()? {
        Some(Connection::Gcp(connection)) => {
            Google::open(&context.aws.secrets, connection).await?.get_creation_time(&url).await?
        }
        Some(other) => {
            return Err(lakegate_core::Error::internal(format!("a {} connection has no markers", other.kind())));
        }
        None => match context.aws.objects().head_object(&url).await? {
            Some(object) => Some(object.modified),
            // S3 gives the same response for a bucket that does not exist.
            None => context.aws.objects().require_bucket(&url.bucket).await.map(|()| None)?,
        },
    };
    // A past period's marker cannot have been written before that period was over.
    let period = &context.entered.period;
    let is_past = matches!(context.definition.pipeline.calendar.covers, Covers::PreviousDay | Covers::PreviousHour);
    let earliest = if is_past { period.end } else { period.start };
    // A parameter's default is the same for every period, so it does not make the name unique.
    let defaults = context.definition.pipeline.params.iter();
    let defaults = defaults.map(|(name, value)| (format!("params.{name}"), Value::Scalar(value.clone()))).collect();
    let is_fixed = marker.render(&defaults).is_ok_and(|default_name| default_name == name);
    Ok(match written_at {
        None => Some(format!("{url} does not exist")),
        // With one name for every period, it may be left from an earlier one.
        Some(time) if is_fixed && time < earliest => {
            Some(format!("{url} dates from {time}, and this run needs one from {earliest} or later"))
        }
        Some(_) => None,
    })
}
