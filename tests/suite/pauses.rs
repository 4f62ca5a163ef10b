//! `pause` and `resume` with each trigger. Markers are in `markers.rs`.

use lakegate_core::duration::DurationSeconds;
use lakegate_poll::PollOutcome;
use lakegate_state::run::NextAction;
use lakegate_tests::{Mirror, StateError};
use serde_json::{Value, json};

use crate::{capture_stream::TABLE, trigger_support::*, *};

const EVENT_TRIGGER: &str = "event: { pattern: { source: [shop] }, params: { day: '{{ event.detail.day }}' } }";

fn build_event(day: u8) -> Option<Value> {
    Some(json!({"id": format!("e{day}"), "time": format!("2020-01-{day:02}T12:00:00Z"), "detail": {"day": day}}))
}

#[tokio::test]
async fn ticks_of_a_pause_start_in_order_whatever_catch_up_says() {
    let env = TestDeployment::new(&format_pipelines("schedule: { cron: 0 6 * * *, catch_up: 0 }")).await;
    let dispatch_at = async |time: &str| {
        env.set_clock(time);
        invoke_dispatch(&env, None).await.unwrap().len()
    };
    dispatch_at("2020-01-01T12:00:00Z").await;
    pause_pipeline(&env).await;
    for time in ["2020-01-02T06:00:05Z", "2020-01-02T06:00:20Z", "2020-01-07T12:00:00Z"] {
        assert_eq!(dispatch_at(time).await, 0);
    }
    env.run_timer().await.unwrap();
    assert_eq!(list_started_periods(&env).await, [""; 0]);

    // No invocation has seen the ticks of days 8 and 9.
    env.set_clock("2020-01-09T12:00:00Z");
    assert_eq!(resume_pipeline(&env).await.unwrap(), 4);
    assert_eq!(resume_pipeline(&env).await.unwrap(), 0);
    dispatch_at("2020-01-10T06:00:05Z").await;
    env.run_all().await;
    assert_eq!(list_started_periods(&env).await, format_dates(2..=10));
    assert_eq!((env.load_state().await.queue, env.list_keys("pipelines/p/queue/").await), (None, Vec::new()));
    assert!(env.tenant.list_messages().await.iter().all(|message| !message.contains("missed")));
}

#[tokio::test]
async fn events_wait_outside_the_state_and_start_once_with_the_deployed_defaults() {
    let format_file =
        |limit| format_pipelines(EVENT_TRIGGER).replace("trigger:", &format!("params: {{ limit: {limit} }}, trigger:"));
    let env = TestDeployment::new(&format_file(1)).await;
    invoke_dispatch(&env, build_event(1)).await.unwrap();
    pause_pipeline(&env).await;
    env.run_all().await;
    assert_succeeded(&list_started_runs(&env).await[0]);
    invoke_dispatch(&env, build_event(7)).await.unwrap();
    let state = env.load_state().await;
    let deliveries = [3, 1, 2, 6, 3, 5, 4, 7].map(|day| invoke_dispatch(&env, build_event(day)));
    assert!(futures::future::try_join_all(deliveries).await.unwrap().concat().is_empty());
    assert_eq!((env.load_state().await, env.list_keys("pipelines/p/queue/").await.len()), (state, 6));

    env.deploy_pipelines(&format_file(2));
    futures::try_join!(resume_pipeline(&env), resume_pipeline(&env), env.run_timer()).unwrap();
    env.run_timer().await.unwrap();
    assert_eq!(env.list_running_executions().len(), 4);
    env.run_all().await;
    assert_eq!(list_started_periods(&env).await, format_dates(1..=7));
    assert_eq!(json!(list_started_runs(&env).await[6].params), json!({"limit": 2, "day": 7}));
}

#[tokio::test]
async fn killed_invocations_neither_lose_nor_repeat_an_event() {
    let env = TestDeployment::new(&format_pipelines(EVENT_TRIGGER)).await;
    pause_pipeline(&env).await;
    for day in 1..=3 {
        assert!(repeat_with_kills(&env, async || invoke_dispatch(&env, build_event(day)).await).await > 3);
    }
    assert!(repeat_with_kills(&env, async || resume_pipeline(&env).await).await > 3);
    env.run_all().await;
    env.run_timer().await.unwrap();
    assert_eq!(list_started_periods(&env).await, format_dates(1..=3));
    assert_eq!(env.load_state().await.queue, None);
}

#[tokio::test]
async fn upstream_successes_wait_and_a_manual_run_does_not() {
    let env = TestDeployment::new(&format_pipelines("after: a")).await;
    pause_pipeline(&env).await;
    for date in format_dates([2, 1, 2]) {
        env.run_pipeline("a", &date).await;
    }
    assert_succeeded(&env.run_pipeline("p", "2020-01-09").await);
    assert_eq!(resume_pipeline(&env).await.unwrap(), 3);
    assert_eq!(list_started_periods(&env).await, format_dates([9, 2, 1, 2]));
}

#[tokio::test]
async fn automatic_retry_waits_for_resume() {
    let env = TestDeployment::new(&format_pipelines("after: a")).await;
    let id = env.start_run("p", "2020-01-01").await;
    pause_pipeline(&env).await;
    let arn = env.list_running_executions().remove(0);
    let error = || StateError::from(Error::unavailable("the service is unavailable"));
    env.run_intercepted_execution(&arn, &|_| Some(Err(error()))).await;
    env.send_status_event(&arn).await.unwrap();
    env.advance_clock(DurationSeconds::from_hours(2));
    env.run_timer().await.unwrap();
    assert!(matches!(env.load_run(&id).await.get_next_action(), Some(NextAction::RetryAt(_))));

    resume_pipeline(&env).await.unwrap();
    env.run_timer().await.unwrap();
    env.run_all().await;
    assert_succeeded(&env.load_run(&id).await);
}

#[tokio::test]
async fn rows_wait_even_if_the_pause_precedes_the_first_poll_of_start_now() {
    let cluster = Cluster::start();
    let env = create_source(&cluster, "(id int primary key); insert into t values (1)", ", start: now", "").await;
    pause_pipeline(&env).await;
    env.poll_once().await.unwrap();
    cluster.run_sql("insert into t values (2)").await;
    env.lock_fake_aws().requests.clear();
    assert_eq!(env.poll_once().await.unwrap(), PollOutcome::Paused);
    assert_eq!(env.lock_fake_aws().requests.len(), 1);
    cluster.stop_server();
    assert_eq!(env.poll_once().await.unwrap(), PollOutcome::Paused);
    cluster.start_server();

    resume_pipeline(&env).await.unwrap();
    assert_eq!(env.deliver_next_ids().await, [2]);
}

#[tokio::test]
async fn changes_are_captured_during_a_pause() {
    let mirror = Mirror::start_delivered(17, TABLE, "").await;
    pause_pipeline(&mirror.env).await;
    mirror.run_sql("insert into t values (2, 2)").await;
    assert_eq!(mirror.env.poll_once().await.unwrap(), PollOutcome::Paused);
    assert_eq!(mirror.load_capture().await.count_pending_changes(), 1);

    resume_pipeline(&mirror.env).await.unwrap();
    assert_eq!(mirror.deliver_all().await.len(), 1);
    mirror.assert_equal().await;
}
