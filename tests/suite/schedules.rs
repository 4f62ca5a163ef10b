//! The dispatch of scheduled runs.

use lakegate_dispatch::Event;
use lakegate_state::run::{Run, RunId};
use lakegate_tests::TestDeployment;
use serde_json::json;

use crate::*;

fn format_scheduled_pipeline(schedule: &str, keys: &str) -> String {
    format!(
        "pipelines:\n  p:\n    trigger: {{ schedule: {{ {schedule} }} }}\n    {keys}\n    steps: [databricks_job: {{ connection: lakehouse, job_id: 1, parameters: {{ day: '{{{{ date }}}}' }} }}]\n"
    )
}

/// Invokes `dispatch` at `time`, as the pipeline's own schedule or as the timer, and returns the runs that are new.
async fn dispatch_at(env: &TestDeployment, time: &str, is_pipeline_schedule: bool) -> Vec<Run> {
    env.set_clock(time);
    let before = env.lock_fake_aws().executions.len();
    let event = Event { pipeline: is_pipeline_schedule.then(|| "p".into()), event: None };
    env.invoke_handler(async |invocation, deployment| {
        lakegate_dispatch::handle_event(invocation, deployment, event).await
    })
    .await
    .unwrap();
    let ids: Vec<_> = env
        .lock_fake_aws()
        .executions
        .values()
        .skip(before)
        .map(|execution| RunId { pipeline: "p".into(), id: execution.name.clone() })
        .collect();
    futures::future::join_all(ids.iter().map(|id| env.load_run(id))).await
}

async fn list_dispatched_days(env: &TestDeployment, time: &str, is_pipeline_schedule: bool) -> Vec<i8> {
    dispatch_at(env, time, is_pipeline_schedule).await.iter().map(|run| run.period.date.day()).collect()
}

#[tokio::test]
async fn tick_starts_one_run_despite_duplicate_invocations() {
    let env = TestDeployment::new(&format_scheduled_pipeline("cron: 0 6 * * *", "")).await;
    assert_eq!(list_dispatched_days(&env, "2027-01-01T06:00:05Z", false).await, [0; 0]);
    assert_eq!(list_dispatched_days(&env, "2027-01-01T06:00:20Z", true).await, [1]);
    assert_eq!(list_dispatched_days(&env, "2027-01-01T06:00:40Z", true).await, [0; 0]);
    assert_eq!(list_dispatched_days(&env, "2027-01-02T05:59:59Z", false).await, [0; 0]);
    assert_eq!(list_dispatched_days(&env, "2027-01-02T06:04:00Z", false).await, [2]);
    assert_eq!(list_dispatched_days(&env, "2027-01-02T06:05:00Z", true).await, [0; 0]);
}

#[tokio::test]
async fn catch_up_runs_missed_ticks_except_those_while_disabled() {
    let schedule = "cron: 0 6 * * *, catch_up: 2";
    let env = TestDeployment::new(&format_scheduled_pipeline(schedule, "")).await;
    list_dispatched_days(&env, "2027-01-01T12:00:00Z", false).await;
    assert_eq!(list_dispatched_days(&env, "2027-01-06T06:00:10Z", true).await, [4, 5, 6]);
    env.run_timer().await.unwrap();
    assert_contains(&env.tenant.list_messages().await[0], &["backfill p --from 2027-01-02 --to 2027-01-03"]);

    env.deploy_pipelines(&format_scheduled_pipeline(schedule, "enabled: false"));
    assert_eq!(list_dispatched_days(&env, "2027-01-07T06:02:00Z", false).await, [0; 0]);
    env.deploy_pipelines(&format_scheduled_pipeline(schedule, ""));
    assert_eq!(list_dispatched_days(&env, "2027-01-09T12:00:00Z", false).await, [0; 0]);
    assert_eq!(list_dispatched_days(&env, "2027-01-10T06:00:10Z", true).await, [10]);
}

#[tokio::test]
async fn previous_day_follows_the_tick_and_its_zone_on_a_later_retry() {
    let env = TestDeployment::new(&format_scheduled_pipeline(
        "cron: 0 19 * * *, timezone: America/Los_Angeles, covers: previous_day",
        "",
    ))
    .await;
    env.tenant
        .update_settings(json!({"jobs": [{"id": 1, "name": "job", "plans": [{"code": "RUN_EXECUTION_ERROR"}, {}]}]}))
        .await;
    let run = dispatch_at(&env, "2025-03-02T03:00:30Z", true).await.remove(0);
    env.run_all().await;
    env.set_clock("2025-03-03T09:00:00Z");
    assert_succeeded(&env.retry_run(&run, None).await);
    let sent: Vec<_> =
        env.tenant.list_records("runs").await.iter().map(|job| job["parameters"]["day"].clone()).collect();
    assert_eq!(sent, ["2025-02-28", "2025-02-28"]);
}
