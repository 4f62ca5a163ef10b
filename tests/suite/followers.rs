//! `after: [a, b]`.

use crate::{trigger_support::*, *};

const TRIGGER: &str = "after: [a, b]";

/// Takes a new run to the end of its execution, and returns the execution's ARN.
async fn run_without_settling(env: &TestDeployment, pipeline: &str, date: &str) -> String {
    let arn = env.format_execution_arn(&env.load_run(&env.start_run(pipeline, date).await).await);
    env.run_execution(&arn).await;
    arn
}

#[tokio::test]
async fn starts_once_for_each_period_in_either_order() {
    let env = TestDeployment::new(&format_pipelines(TRIGGER)).await;
    for (pipeline, day, expected_count) in
        [("a", 1, 0), ("a", 1, 0), ("b", 2, 0), ("a", 2, 1), ("b", 1, 2), ("a", 1, 2), ("b", 1, 2)]
    {
        env.run_pipeline(pipeline, &format_dates([day])[0]).await;
        assert_eq!(list_started_runs(&env).await.len(), expected_count, "{pipeline} {day}");
    }
    assert_eq!(list_started_periods(&env).await, format_dates([2, 1]));
}

#[tokio::test]
async fn simultaneous_and_duplicate_status_events_start_one_run() {
    let env = TestDeployment::new(&format_pipelines(TRIGGER)).await;
    for date in format_dates(1..=3) {
        let arns = [run_without_settling(&env, "a", &date).await, run_without_settling(&env, "b", &date).await];
        futures::future::try_join_all([0, 1, 0, 1].map(|index| env.send_status_event(&arns[index]))).await.unwrap();
    }
    env.run_timer().await.unwrap();
    assert_eq!(list_started_periods(&env).await, format_dates(1..=3));
}

#[tokio::test]
async fn killed_settlement_starts_one_run() {
    let env = TestDeployment::new(&format_pipelines(TRIGGER)).await;
    env.run_pipeline("a", "2020-01-01").await;
    let arn = run_without_settling(&env, "b", "2020-01-01").await;
    assert!(repeat_with_kills(&env, async || env.send_status_event(&arn).await).await > 10);
    assert_eq!(list_started_periods(&env).await, format_dates([1]));
}

#[tokio::test]
async fn success_before_the_deploy_and_success_of_a_retry_both_count() {
    let env = TestDeployment::new(&format_pipelines("schedule: { cron: 0 6 * * * }")).await;
    env.run_pipeline("a", "2020-01-01").await;
    env.deploy_pipelines(&format_pipelines(TRIGGER));
    let id = env.start_run("b", "2020-01-01").await;
    env.abort_execution(&env.list_running_executions()[0]).await;
    env.run_pipeline("a", "2020-01-02").await;
    assert_eq!(list_started_periods(&env).await, [""; 0]);

    assert_succeeded(&env.retry_run(&env.load_run(&id).await, None).await);
    assert_eq!(list_started_periods(&env).await, format_dates([1]));
}
