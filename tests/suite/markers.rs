//! The `new_object` trigger on S3. `tests/e2e/test_triggers.py` also runs it on Cloud Storage.

use futures::{StreamExt, TryStreamExt};
use jiff::civil::date;
use lakegate_core::duration::DurationSeconds;

use crate::{trigger_support::*, *};

const DAILY_PATH: &str = "dt={{ date }}/_SUCCESS";

fn format_marker_pipelines(path: &str) -> String {
    format_pipelines(&format!("new_object: {{ pattern: \"LAKE/{path}\" }}"))
}

async fn put_objects(env: &TestDeployment, paths: impl IntoIterator<Item = impl ToString>) {
    let urls = paths.into_iter().map(|path| env.aws.store.format_url(&format!("lake/{}", path.to_string())));
    let writes =
        futures::stream::iter(urls).map(async |url| env.aws.objects().put_object(&url, Default::default()).await);
    writes.buffer_unordered(8).try_collect::<()>().await.unwrap();
}

async fn put_markers(env: &TestDeployment, days: impl IntoIterator<Item = u8>) {
    put_objects(env, format_dates(days).iter().map(|date| format!("dt={date}/_SUCCESS"))).await;
}

/// Polls, and returns the number of runs started and of S3 requests.
async fn poll_markers(env: &TestDeployment) -> (usize, usize) {
    env.lock_fake_aws().requests.clear();
    let run_count = invoke_dispatch(env, None).await.unwrap().len();
    (run_count, env.lock_fake_aws().requests.len())
}

#[tokio::test]
async fn only_new_markers_start_runs_and_a_late_date_is_new() {
    let env = TestDeployment::new(&format_marker_pipelines(DAILY_PATH)).await;
    put_markers(&env, [2, 3]).await;
    put_objects(&env, ["dt=2020-01-04/part-0", "dt=latest/_SUCCESS", "dt=2020-02-30/_SUCCESS"]).await;
    assert_eq!((poll_markers(&env).await.0, poll_markers(&env).await.0), (0, 0));
    put_markers(&env, [4]).await;
    assert_eq!(poll_markers(&env).await.0, 1);
    env.advance_clock(DurationSeconds::from_days(400));
    put_markers(&env, [1, 3, 4]).await;
    assert_eq!(poll_markers(&env).await.0, 1);
    assert_eq!(list_started_periods(&env).await, format_dates([4, 1]));
    // Two reads of the state, and one listing.
    assert_eq!(poll_markers(&env).await, (0, 3));
    assert_eq!(env.load_state().await.markers.unwrap().seen.len(), 1);

    put_objects(&env, ["2020-01-09.ok"]).await;
    env.deploy_pipelines(&format_marker_pipelines("{{ date }}.ok"));
    assert_eq!(poll_markers(&env).await.0, 0);
    put_objects(&env, ["2020-01-01.ok"]).await;
    assert_eq!(poll_markers(&env).await.0, 1);
}

#[tokio::test]
async fn markers_of_a_pause_start_by_date_four_at_a_time() {
    let env = TestDeployment::new(&format_marker_pipelines(DAILY_PATH)).await;
    pause_pipeline(&env).await;
    poll_markers(&env).await;
    for days in [4..=6, 1..=3] {
        put_markers(&env, days).await;
        futures::try_join!(invoke_dispatch(&env, None), invoke_dispatch(&env, None)).unwrap();
    }
    assert_eq!(list_started_periods(&env).await, [""; 0]);
    assert_eq!(resume_pipeline(&env).await.unwrap(), 4);
    env.run_all().await;
    assert_eq!(list_started_periods(&env).await, format_dates(1..=6));
}

#[tokio::test]
async fn killed_and_concurrent_polls_start_each_marker_once() {
    let env = TestDeployment::new(&format_marker_pipelines(DAILY_PATH)).await;
    poll_markers(&env).await;
    let rewrite_and_poll = async || {
        put_markers(&env, [1, 2]).await;
        invoke_dispatch(&env, None).await
    };
    assert!(repeat_with_kills(&env, rewrite_and_poll).await > 10);
    env.run_timer().await.unwrap();
    put_markers(&env, [3, 4]).await;
    futures::try_join!(invoke_dispatch(&env, None), invoke_dispatch(&env, None), env.run_timer()).unwrap();
    env.run_all().await;
    let mut periods = list_started_periods(&env).await;
    periods.sort();
    assert_eq!(periods, format_dates(1..=4));
}

#[tokio::test]
async fn old_directories_without_markers_are_examined_over_several_polls() {
    let env = TestDeployment::new(&format_marker_pipelines(DAILY_PATH)).await;
    let days = date(2020, 1, 2).series(jiff::Span::new().days(1)).take(130);
    put_objects(&env, days.map(|day| format!("dt={day}/part-0"))).await;
    put_markers(&env, [2]).await;
    env.advance_clock(DurationSeconds(2));
    assert_eq!((poll_markers(&env).await.0, poll_markers(&env).await.0), (0, 0));

    let today = env.now().to_zoned_datetime(jiff::tz::TimeZone::UTC).date().to_string();
    put_markers(&env, [1]).await;
    let (run_count, request_count) = poll_markers(&env).await;
    assert!(run_count == 0 && request_count <= 105, "{run_count} runs, {request_count} requests");
    put_objects(&env, [format!("dt={today}/_SUCCESS")]).await;
    poll_markers(&env).await;
    assert_eq!(list_started_periods(&env).await, ["2020-01-01", &today]);
}

#[tokio::test]
async fn nested_hours_are_local_and_complete_days_are_not_listed() {
    let file = format_marker_pipelines("{{ date | format('%Y/%m/%d') }}/{{ period.start | format('%H') }}/ok");
    let env = TestDeployment::new(&format!("timezone: Asia/Tokyo\n{file}")).await;
    put_objects(&env, (0..24).map(|hour| format!("2020/01/01/{hour:02}/ok"))).await;
    poll_markers(&env).await;
    put_objects(&env, ["2020/01/02/03/ok"]).await;
    poll_markers(&env).await;
    assert_eq!(list_started_periods(&env).await, ["2020-01-01T18:00Z"]);
    // Two reads of the state, and listings of the root, the year, the month and the incomplete day.
    assert_eq!(poll_markers(&env).await, (0, 6));
}

#[tokio::test]
async fn missing_bucket_is_a_fault_and_loses_no_marker() {
    let bucket = format!("drop-{:x}", fastrand::u64(..));
    let trigger = format!("new_object: {{ pattern: 's3://{bucket}/{{{{ date }}}}' }}");
    let env = TestDeployment::new(&format_pipelines(&trigger)).await;
    env.advance_clock(DurationSeconds(-5));
    assert_contains(invoke_dispatch(&env, None).await.unwrap_err(), &[&bucket]);
    assert!(env.load_state().await.fault.is_some());

    let other = TestDeployment::with_name(bucket, &format_pipelines("after: a")).await;
    other.aws.objects().put_object(&other.aws.store.format_url("2020-01-01"), Default::default()).await.unwrap();
    assert_eq!((poll_markers(&env).await.0, env.load_state().await.fault), (1, None));
}
