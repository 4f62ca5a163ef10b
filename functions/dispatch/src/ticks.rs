//! Which ticks are due, going by a stored cursor and not by who woke the function.

use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use lakegate_config::{
    deployment::{Deployment, Pipeline},
    file::{AlertEvent, Schedule},
    schedule::Ticker,
};
use lakegate_core::{Result, duration::DurationSeconds};
use lakegate_runtime::{Invocation, queue, records};
use lakegate_state::{
    pipeline::{Message, ScheduleCursor},
    run::RunId,
    triggers::RunRequest,
};

/// A tick no older than this is late, not missed: the timer comes by every five minutes.
const ON_TIME: DurationSeconds = DurationSeconds::from_minutes(10);

/// Starts or queues the runs of the ticks that are due.
pub async fn start_due(
    invocation: &Invocation<'_>,
    deployment: &Deployment,
    pipeline: &Pipeline,
    schedule: &Schedule,
    is_own_schedule: bool,
) -> Result<Vec<RunId>> {
    let (aws, metadata, now) = (invocation.aws, &pipeline.metadata, invocation.now());
    if !pipeline.enabled {
        // Without a cursor, nothing from this time is made up later.
        return records::update_state(aws, &metadata.name, |state| Ok(state.cursor.take())).await.map(|_| Vec::new());
    }
    let ticker = Ticker::new(&schedule.cron, metadata.calendar.get_zone()?)?;
    let identity = format!("{} {}", schedule.cron, metadata.calendar.timezone);
    let state = records::load_state(aws, &metadata.name).await?;
    let cursor = state.cursor.as_ref().filter(|cursor| cursor.schedule == identity).map(|cursor| cursor.time);
    let is_on_time = |tick: &Timestamp| DurationSeconds::between(*tick, now) <= ON_TIME;

    let unseen = || ticker.list_ticks_until(now).take_while(|tick| cursor.is_some_and(|cursor| *tick > cursor));
    let (mut due, missed): (Vec<_>, Vec<_>) = unseen().partition(|tick| is_on_time(tick) || state.was_paused_at(*tick));
    let (caught_up, dropped) = missed.split_at(schedule.catch_up.unwrap_or(1).min(missed.len()));
    due.extend(caught_up);
    due.sort_unstable();
    let dropped = dropped.first().copied().zip(dropped.last().copied());
    // The schedule's own firing shows that its tick is real, even if the timer has only just set the cursor past it.
    if is_own_schedule && due.is_empty() {
        due.extend(ticker.list_ticks_until(now).next().filter(is_on_time));
    }

    let has_paused_ticks = due.iter().any(|tick| state.was_paused_at(*tick));
    let requests = futures::stream::iter(due).map(async |time| -> Result<RunRequest> {
        let id = records::resolve_run_id(aws, &metadata.name, time, "tick").await?;
        let period = metadata.calendar.find_tick_period(&ticker, time)?;
        Ok(RunRequest { id, time, cause: "schedule".into(), period, params: Default::default() })
    });
    let requests = requests.buffered(16).try_collect().await?;
    let started = if has_paused_ticks {
        queue::enqueue_runs(invocation, pipeline, requests).await?
    } else {
        queue::submit_runs(invocation, pipeline, &state, requests).await?
    };
    if cursor.is_some() && unseen().next().is_none() {
        return Ok(started);
    }
    let date_of = |tick| metadata.calendar.find_tick_period(&ticker, tick).map(|period| period.date);
    let dropped =
        dropped.map(|(last, first)| date_of(first).and_then(|first| Ok((first, date_of(last)?)))).transpose()?;
    records::update_state(aws, &metadata.name, |state| {
        if state.cursor.as_ref().is_none_or(|stored| stored.schedule != identity || stored.time < now) {
            state.cursor = Some(ScheduleCursor { schedule: identity.clone(), time: now });
        }
        if let Some((first, last)) = dropped.filter(|_| state.mark_announced(&format!("missed since {cursor:?}"))) {
            let message = Message {
                title: format!("{} missed more ticks than `catch_up` makes up", metadata.name),
                advice: format!(
                    "Run them with `{}`.",
                    deployment.format_command(format!("backfill {} --from {first} --to {last}", metadata.name))
                ),
                ..Message::default()
            };
            state.enqueue_pipeline_alert(metadata, AlertEvent::Skipped, message, now);
        }
        Ok(())
    })
    .await?;
    Ok(started)
}
