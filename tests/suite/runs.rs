//! Ownership, holds and settling, with events lost and functions killed at chosen moments.

use lakegate_core::{ErrorKind, duration::DurationSeconds};
use lakegate_poll::PollOutcome;
use lakegate_runtime::{effects, records, recovery};
use lakegate_state::{
    run::{NextAction, Outcome},
    transition::RunEvent,
};
use lakegate_tests::{Cluster, TestDeployment};
use serde_json::json;

use crate::*;

const JOB: &str = ", databricks_job: { connection: lakehouse, job_id: 1 }";

async fn with_job(cluster: &Cluster, codes: &[&str]) -> TestDeployment {
    let env = create_source(cluster, "(id int primary key)", "", JOB).await;
    let plans: Vec<_> = codes.iter().map(|code| json!({"code": code})).collect();
    env.tenant.update_settings(json!({"jobs": [{"id": 1, "name": "job", "plans": plans}]})).await;
    cluster.run_sql("insert into t values (1)").await;
    env
}

#[tokio::test]
async fn polls_at_the_same_moment_make_one_batch() {
    let cluster = Cluster::start();
    let env = with_job(&cluster, &["SUCCESS"]).await;
    let polls = futures::future::join_all((0..4).map(|_| env.poll_once())).await;
    assert_eq!(polls.iter().filter(|polled| matches!(polled, Ok(PollOutcome::Started(_)))).count(), 1);
    assert_eq!(env.list_running_executions().len(), 1);
}

#[tokio::test]
async fn the_timer_makes_up_for_a_lost_start_and_a_lost_status_event() {
    let cluster = Cluster::start();
    let env = with_job(&cluster, &["SUCCESS"]).await;
    env.poll_once().await.unwrap();
    // As if the poll had died right after its claim.
    env.lock_fake_aws().executions.clear();
    for key in [env.list_keys("runs/").await, env.list_keys("open/").await].concat() {
        env.aws.objects().delete_object(&env.aws.store.format_url(&key)).await.unwrap();
    }
    env.run_timer().await.unwrap();
    let arn = env.list_running_executions().remove(0);
    env.run_execution(&arn).await;
    assert_eq!(env.poll_once().await.unwrap(), PollOutcome::Busy);

    env.run_timer().await.unwrap();
    env.send_status_event(&arn).await.unwrap();
    assert_eq!(env.poll_once().await.unwrap(), PollOutcome::Idle);
    assert_eq!(env.list_keys("open/").await, [""; 0]);
    assert_eq!(env.lock_fake_aws().events.len(), 1);
}

#[tokio::test]
async fn a_redrive_resumes_at_the_failed_step_and_releases_the_hold() {
    let cluster = Cluster::start();
    let env = with_job(&cluster, &["RUN_EXECUTION_ERROR", "SUCCESS"]).await;
    let held = env.poll_and_run().await.unwrap();
    assert_eq!((held.get_next_action(), env.poll_once().await.unwrap()), (Some(NextAction::Held), PollOutcome::Busy));
    let late_task = env.invoke_step(&env.format_execution_arn(&held), "databricks_job", None).await.unwrap_err();
    assert_eq!(late_task.kind, ErrorKind::Superseded);

    env.redrive_execution(&env.format_execution_arn(&held));
    env.run_all().await;
    assert_succeeded(&env.load_run(&held.id).await);
    assert_eq!((env.tenant.list_records("runs").await.len(), env.poll_once().await.unwrap()), (2, PollOutcome::Idle));
}

#[tokio::test]
async fn skip_alerts_once_if_it_is_repeated_or_dies_after_its_first_write() {
    let cluster = Cluster::start();
    for is_killed in [false, true] {
        let env = with_job(&cluster, &["RUN_EXECUTION_ERROR"]).await;
        let held = env.poll_and_run().await.unwrap();
        if is_killed {
            records::mark_open(&env.aws, &held.id, held.attempt).await.unwrap();
            effects::store_event(&env.start_invocation(), &held.id, RunEvent::SkipRequested).await.unwrap();
        } else {
            let (first, second) = futures::join!(env.skip_run(&held.id), env.skip_run(&held.id));
            first.and(second).unwrap();
        }
        for _ in 0..2 {
            env.run_timer().await.unwrap();
            let messages = env.tenant.list_messages().await;
            assert_eq!(messages.len(), 2, "{messages:?}");
            assert_contains(&messages[1], &["skipped a failed run", "JobFailed", "1 row", &held.id.id]);
            env.skip_run(&held.id).await.unwrap();
        }
        assert_eq!(records::list_open_runs(&env.aws).await.unwrap(), []);
    }
}

#[tokio::test]
async fn a_late_redrive_is_superseded_by_retry_and_by_skip() {
    let cluster = Cluster::start();
    for skips in [false, true] {
        let env = with_job(&cluster, &["RUN_EXECUTION_ERROR", "SUCCESS"]).await;
        let held = env.poll_and_run().await.unwrap();
        let released = if skips {
            recovery::skip_run(&env.start_invocation(), &env.deployment(), &held.id).await.unwrap().0
        } else {
            env.retry_run(&held, None).await
        };
        env.redrive_execution(&env.format_execution_arn(&held));
        env.run_all().await;
        assert_eq!(
            env.lock_fake_aws().executions[&env.format_execution_arn(&held)].error.as_ref().unwrap().name,
            ErrorKind::Superseded.name()
        );
        assert_eq!(env.load_run(&held.id).await, released);
        assert_eq!(env.tenant.list_records("runs").await.len(), if skips { 1 } else { 2 });
    }
}

#[tokio::test]
async fn a_passing_fault_is_retried_by_itself_and_alerts_once() {
    let cluster = Cluster::start();
    let env = with_job(&cluster, &["SUCCESS"]).await;
    env.tenant.post_control("faults", json!({"path": "run-now", "times": -1, "headers": {"Retry-After": "60"}})).await;
    let run = env.poll_and_run().await.unwrap();
    for outage_is_over in [false, true] {
        assert!(matches!(env.load_run(&run.id).await.get_next_action(), Some(NextAction::RetryAt(_))));
        if outage_is_over {
            env.tenant.clear_faults().await;
        }
        env.advance_clock(DurationSeconds::from_minutes(5));
        env.run_timer().await.unwrap();
        env.run_all().await;
    }
    assert_succeeded(&env.load_run(&run.id).await);
    assert_eq!(env.tenant.list_messages().await.len(), 2);
    assert_eq!(
        env.lock_fake_aws().events.iter().map(|event| event["outcome"].clone()).collect::<Vec<_>>(),
        [Outcome::Succeeded.to_string()]
    );
}

#[tokio::test]
async fn a_retry_on_a_changed_file_does_the_new_steps_and_not_the_done_ones() {
    let cluster = Cluster::start();
    let env = with_job(&cluster, &["SUCCESS"]).await;
    let second_job = JOB.replace("job_id: 1", "job_id: 2");
    env.deploy_pipelines(&format_archive_pipeline("", &format!("{JOB}{second_job}")));
    let held = env.poll_and_run().await.unwrap();
    assert_eq!(get_failure(&held).kind, ErrorKind::NotFound);

    // The new archive takes the old one's default id.
    env.deploy_pipelines(&format_archive_pipeline("", JOB).replace("steps: [", "steps: [archive: { to: LAKE/new/ }, "));
    assert_succeeded(&env.retry_run(&held, None).await);
    assert_eq!((env.list_keys("lake/new/").await.len(), env.tenant.list_records("runs").await.len()), (2, 1));
}

#[tokio::test]
async fn retry_from_extract_replaces_only_a_batch_that_went_nowhere() {
    let cluster = Cluster::start();
    let env = with_job(&cluster, &["RUN_EXECUTION_ERROR"]).await;
    env.deploy_pipelines(
        &format_archive_pipeline("", JOB)
            .replace("steps: [", "steps: [check: { of: batch, rules: [range: { column: id, from: 2 }] }, "),
    );
    let breached = env.poll_and_run().await.unwrap();
    assert_eq!(get_failure(&breached).kind, ErrorKind::QualityBreach);

    cluster.run_sql("update t set id = 5").await;
    let archived = env.retry_run(&breached, Some("extract")).await;
    assert_eq!(env.read_archived_rows(&archived).await[0]["id"], 5);
    assert_contains(
        env.try_retry(&archived.id, Some("extract")).await.unwrap_err(),
        &["may have been delivered", "archive"],
    );
}

#[tokio::test]
async fn clean_up_keeps_unfinished_and_given_up_batches_and_removes_the_rest() {
    let cluster = Cluster::start();
    let env = with_job(&cluster, &["SUCCESS", "RUN_EXECUTION_ERROR"]).await;
    let mut runs = Vec::new();
    for id in 2..=4 {
        cluster.run_sql(&format!("insert into t values ({id})")).await;
        let run = env.poll_and_run().await.unwrap();
        let abandoned =
            format!("{}extract/dead/part-00000.parquet", lakegate_state::keys::format_files_prefix(&run.id));
        env.aws.objects().put_object(&env.aws.store.format_url(&abandoned), "half".into()).await.unwrap();
        if id == 3 {
            env.skip_run(&run.id).await.unwrap();
        }
        runs.push(run);
    }
    let counts = async || {
        futures::future::join_all(
            runs.iter().map(async |run| env.list_keys(&lakegate_state::keys::format_files_prefix(&run.id)).await.len()),
        )
        .await
    };
    env.run_timer().await.unwrap();
    assert_eq!(counts().await, [3, 3, 3]);
    env.advance_clock(DurationSeconds::from_days(8));
    env.run_timer().await.unwrap();
    assert_eq!(counts().await, [0, 2, 3]);
}
