//! What `settle` and `poll` do with segments after delivery, and with the slot of a removed `changes` pipeline.

use lakegate_core::{ErrorKind, duration::DurationSeconds};
use lakegate_poll::PollOutcome;
use lakegate_runtime::abandoned;
use lakegate_state::keys;
use lakegate_tests::{Mirror, TestDeployment, format_mirror_pipeline};

use crate::assert_contains;

const SETUP_SQL: &str =
    "create table t (id int primary key); insert into t values (1); create publication lake for table t";

fn format_manual_pipeline(name: &str) -> String {
    format!("pipelines: {{ {name}: {{ steps: [notify: {{ to: slack, text: hi }}] }} }}")
}

/// A mirror that has delivered its snapshot, and then captured one insert while it was disabled.
async fn start_with_undelivered_segment() -> Mirror {
    let mirror = Mirror::start_delivered(17, SETUP_SQL, "").await;
    mirror.env.deploy_pipelines(&(format_mirror_pipeline("", "") + "    enabled: false"));
    mirror.cluster.run_sql("insert into t values (2)").await;
    mirror.env.poll_once().await.unwrap();
    assert_eq!(mirror.env.list_keys(keys::CHANGES).await.len(), 1);
    mirror
}

async fn count_slots(mirror: &Mirror) -> usize {
    mirror.run_sql("select slot_name from pg_replication_slots").await.len()
}

async fn request_drop(env: &TestDeployment) -> PollOutcome {
    env.invoke_handler(async |invocation, deployment| {
        lakegate_poll::drop_abandoned_slot(invocation, deployment, "p").await
    })
    .await
    .unwrap()
}

/// Runs the timer, and then `poll` if the timer asked for it, as the rule does.
async fn run_timer_and_rule(env: &TestDeployment) -> Option<PollOutcome> {
    env.lock_fake_aws().events.clear();
    env.run_timer().await.unwrap();
    let expected = serde_json::json!({"deployment": env.name, "pipeline": "p"});
    let is_requested = env.lock_fake_aws().events.contains(&expected);
    if is_requested { Some(request_drop(env).await) } else { None }
}

#[tokio::test]
async fn only_delivered_segments_and_uploads_that_cannot_be_committed_are_deleted() {
    let mirror = start_with_undelivered_segment().await;
    let env = &mirror.env;
    let segment = env.load_state().await.capture.unwrap().segments.remove(0);
    let [lost, uncommitted] = [0, 1].map(|offset| keys::format_segment_key("p", segment.number + offset, 0));
    for key in [&lost, &uncommitted] {
        env.aws.objects().put_object(&env.aws.store.format_url(key), Default::default()).await.unwrap();
    }
    env.advance_clock(DurationSeconds::from_days(30));
    assert_eq!(run_timer_and_rule(env).await, None);
    assert_eq!(env.list_keys(keys::CHANGES).await, [segment.key, uncommitted.clone()]);

    env.deploy_pipelines(&format_mirror_pipeline("", ""));
    mirror.deliver_all().await;
    env.run_timer().await.unwrap();
    assert_eq!(env.list_keys(keys::CHANGES).await, [uncommitted]);
    mirror.assert_equal().await;
}

#[tokio::test]
async fn removing_the_pipeline_or_its_trigger_drops_the_slot_and_a_return_needs_resync() {
    for remaining_name in ["q", "p"] {
        let mirror = start_with_undelivered_segment().await;
        let env = &mirror.env;
        env.deploy_pipelines(&format_manual_pipeline(remaining_name));
        assert_eq!(run_timer_and_rule(env).await, Some(PollOutcome::Idle));
        assert_eq!(count_slots(&mirror).await, 0);
        for (days, segment_count) in [(6, 1), (2, 0)] {
            env.advance_clock(DurationSeconds::from_days(days));
            assert_eq!(run_timer_and_rule(env).await, None);
            assert_eq!(env.list_keys(keys::CHANGES).await.len(), segment_count);
        }
        assert_eq!(env.tenant.list_messages().await, [""; 0]);

        env.deploy_pipelines(&format_mirror_pipeline("", ""));
        assert_eq!(env.expect_poll_fault().await.kind, ErrorKind::SourceChanged);
        assert_eq!(count_slots(&mirror).await, 0);
        env.resync_pipeline().await;
        mirror.deliver_all().await;
        mirror.assert_equal().await;
        env.run_timer().await.unwrap();
        assert_eq!(env.load_state().await.abandoned_capture, None);
    }
}

#[tokio::test]
async fn a_slot_is_dropped_without_any_files_and_after_resync_forgot_its_name() {
    let mirror = Mirror::start_delivered(17, SETUP_SQL, "").await;
    let env = &mirror.env;
    env.advance_clock(DurationSeconds::from_days(8));
    env.run_timer().await.unwrap();
    assert_eq!(env.list_keys(keys::FILES).await, [""; 0]);
    mirror.run_sql("drop publication lake").await;
    env.expect_poll_fault().await;
    env.resync_pipeline().await;
    assert_eq!((mirror.load_capture().await.slot, count_slots(&mirror).await), (None, 1));
    env.deploy_pipelines(&format_manual_pipeline("q"));
    run_timer_and_rule(env).await;
    assert_eq!(count_slots(&mirror).await, 0);
}

#[tokio::test]
async fn a_request_from_an_outdated_settle_drops_nothing() {
    let mirror = start_with_undelivered_segment().await;
    mirror.env.deploy_pipelines(&format_manual_pipeline("p"));
    mirror.env.run_timer().await.unwrap();
    mirror.env.deploy_pipelines(&format_mirror_pipeline("", ""));
    request_drop(&mirror.env).await;
    mirror.deliver_all().await;
    mirror.assert_equal().await;
}

#[tokio::test]
async fn a_slot_that_cannot_be_dropped_alerts_daily_with_sql_that_drops_it() {
    for has_connection in [true, false] {
        let mirror = start_with_undelivered_segment().await;
        let env = &mirror.env;
        env.deploy_pipelines(&format_manual_pipeline("q"));
        let cause = if has_connection {
            env.put_secret("db", &mirror.cluster.url_as("nobody")).await;
            "could not drop it"
        } else {
            lakegate_runtime::records::update_state(&env.aws, "p", |state| {
                state.capture.as_mut().unwrap().connection.secret = "gone".into();
                Ok(())
            })
            .await
            .unwrap();
            "no connection has the secret"
        };
        for (minutes, alert_count) in [(0, 0), (15, 1), (60, 1), (1440, 2)] {
            env.advance_clock(DurationSeconds::from_minutes(minutes));
            assert_eq!(matches!(run_timer_and_rule(env).await, Some(PollOutcome::Fault(_))), has_connection);
            assert_eq!(env.tenant.list_messages().await.len(), alert_count);
        }
        let message = env.tenant.list_messages().await.remove(1);
        assert_contains(
            &message,
            &["p has left a replication slot", cause, "pg_drop_replication_slot", "--slot-dropped"],
        );

        let warning = abandoned::describe_slot(&env.aws, &env.deployment(), "p", &env.load_state().await).unwrap();
        mirror.cluster.run_sql(warning.fix.unwrap().split('`').nth(1).unwrap()).await;
        assert_eq!(count_slots(&mirror).await, 0);
        abandoned::record_dropped_slot(&env.aws, &env.deployment(), "p").await.unwrap();
        env.advance_clock(DurationSeconds::from_days(2));
        assert_eq!(run_timer_and_rule(env).await, None);
        assert_eq!(env.tenant.list_messages().await.len(), 2);
    }
}
