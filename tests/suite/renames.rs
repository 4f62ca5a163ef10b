//! `renamed_from`: no row is lost or repeated, whatever the pipeline is doing when its name changes.

use lakegate_core::duration::DurationSeconds;
use lakegate_poll::PollOutcome;
use lakegate_runtime::{journal, records};
use lakegate_state::{keys, run::Outcome};
use lakegate_tests::{Mirror, format_mirror_pipeline};

use crate::assert_contains;

const SETUP_SQL: &str =
    "create table t (id int primary key); insert into t values (1); create publication lake for table t";
const NEW_ROWS: &str = "pipelines:\n  p:\n    trigger: { new_rows: { connection: db, table: t } }\n    \
                        steps: [archive: { to: LAKE/rows/ }]\n";

/// `pipelines` with its pipeline `p` under `name`.
fn format_renamed(pipelines: &str, name: &str, former_name: Option<&str>) -> String {
    let key = former_name.map(|former_name| format!("    renamed_from: {former_name}\n")).unwrap_or_default();
    pipelines.replace("\n  p:\n", &format!("\n  {name}:\n{key}"))
}

async fn deliver_rows(mirror: &Mirror, name: &str) {
    for _ in 0..20 {
        match mirror.env.poll_pipeline(name).await.unwrap() {
            PollOutcome::Idle => return,
            PollOutcome::Fault(error) => panic!("{error}"),
            _ => mirror.env.run_all().await,
        }
    }
    panic!("`{name}` did not become idle");
}

/// Every delivered id under `prefix`, with repeats.
async fn list_ids(mirror: &Mirror, prefix: &str) -> Vec<i64> {
    let rows = mirror.env.read_rows(mirror.env.list_keys(prefix).await).await;
    let mut ids: Vec<i64> = rows.iter().filter_map(|row| row.get("id")?.as_i64()).collect();
    ids.sort_unstable();
    ids
}

/// A `new_rows` pipeline named `a` that has delivered the row 1.
async fn start_new_rows() -> Mirror {
    let mirror = Mirror::start(17, SETUP_SQL, &format_renamed(NEW_ROWS, "a", None)).await;
    deliver_rows(&mirror, "a").await;
    mirror
}

#[tokio::test]
async fn a_run_in_flight_resumes_under_the_new_name_and_the_old_functions_are_fenced() {
    let mirror = start_new_rows().await;
    let env = &mirror.env;
    mirror.run_sql("insert into t values (2)").await;
    assert!(matches!(env.poll_pipeline("a").await.unwrap(), PollOutcome::Started(_)));
    let (old_deployment, arn) = (env.deployment(), env.list_running_executions().remove(0));
    env.invoke_step(&arn, "extract", None).await.unwrap();
    let (function, late_task) = env.build_step_task(&arn, "archive", None);
    env.lock_fake_aws().executions.clear();

    mirror.deploy_pipelines(&format_renamed(NEW_ROWS, "p", Some("a")));
    mirror.run_sql("insert into t values (3)").await;
    assert_eq!(env.poll_once().await.unwrap(), PollOutcome::Waiting);
    env.run_timer().await.unwrap();

    assert_contains(env.invoke_function(function, late_task).await.unwrap_err(), &["no longer owns"]);
    let old_poll = env.invoke_handler(async |invocation, _| {
        lakegate_poll::handle_event(invocation, &old_deployment, lakegate_poll::Event { pipeline: "a".into() }).await
    });
    assert_contains(old_poll.await.unwrap_err(), &["was renamed to `p`"]);
    deliver_rows(&mirror, "p").await;
    assert_eq!(list_ids(&mirror, "lake/rows/").await, [1, 2, 3]);

    let summaries = journal::read_summaries(&env.aws, "p", usize::MAX, |_| false).await.unwrap();
    assert_eq!(summaries.len(), 3);
    for summary in summaries {
        let run = env.load_run(&summary.id).await;
        assert_eq!((run.id.pipeline.as_str(), run.get_completion().unwrap().outcome), ("p", Outcome::Succeeded));
    }
    env.advance_clock(DurationSeconds::from_days(8));
    env.run_timer().await.unwrap();
    assert_eq!([env.list_keys(keys::FILES).await, env.list_keys(keys::OPEN).await], [[""; 0]; 2]);
}

#[tokio::test]
async fn a_held_batch_and_a_pause_outlast_the_rename_and_keep_files() {
    let gated = |min: u32| {
        NEW_ROWS.replace("[archive", &format!("[check: {{ of: batch, rules: [row_count: {{ min: {min} }}] }}, archive"))
    };
    let mirror = Mirror::start(17, SETUP_SQL, &format_renamed(&gated(5), "a", None)).await;
    let env = &mirror.env;
    env.poll_pipeline("a").await.unwrap();
    env.run_all().await;
    records::update_state(&env.aws, "a", |state| Ok(state.paused_at.replace(env.now()))).await.unwrap();

    mirror.deploy_pipelines(&format_renamed(&gated(1), "p", Some("a")));
    for _ in 0..3 {
        env.run_timer().await.unwrap();
        env.advance_clock(DurationSeconds::from_days(8));
    }
    let state = env.load_state().await;
    assert!(state.paused_at.is_some());
    let run = env.retry_run(&state.claim.unwrap(), None).await;
    assert_eq!(run.get_completion().unwrap().outcome, Outcome::Succeeded);
    assert_eq!(env.load_state().await.claim, None);
    assert_eq!(list_ids(&mirror, "lake/rows/").await, [1]);
}

#[tokio::test]
async fn changes_keep_their_slot_and_segments_through_two_renames_and_the_removal_of_the_key() {
    let pipelines = format_mirror_pipeline("", "");
    let mirror = Mirror::start(17, SETUP_SQL, &format_renamed(&pipelines, "a", None)).await;
    let env = &mirror.env;
    deliver_rows(&mirror, "a").await;
    let slots = mirror.run_sql("select slot_name from pg_replication_slots").await;
    mirror.deploy_pipelines(&(format_renamed(&pipelines, "a", None) + "    enabled: false"));
    mirror.run_sql("insert into t values (2)").await;
    env.poll_pipeline("a").await.unwrap();

    // The second rename leaves the key as it is.
    for name in ["b", "p"] {
        mirror.deploy_pipelines(&format_renamed(&pipelines, name, Some("a")));
        env.run_timer().await.unwrap();
    }
    mirror.deploy_pipelines(&pipelines);
    mirror.run_sql("insert into t values (3)").await;
    env.advance_clock(DurationSeconds::from_days(8));
    env.lock_fake_aws().events.clear();
    env.run_timer().await.unwrap();
    assert_eq!(env.lock_fake_aws().events.len(), 0);
    mirror.deliver_all().await;
    env.run_timer().await.unwrap();
    assert_eq!(list_ids(&mirror, "lake/changes/").await, [1, 2, 3]);
    assert_eq!(mirror.run_sql("select slot_name from pg_replication_slots").await, slots);
    assert_eq!(env.list_keys(keys::CHANGES).await, [""; 0]);

    // Its removal drops the slot that has the first name's prefix.
    mirror.deploy_pipelines("pipelines: { q: { steps: [notify: { to: slack, text: hi }] } }");
    env.run_timer().await.unwrap();
    env.invoke_handler(async |invocation, deployment| {
        lakegate_poll::drop_abandoned_slot(invocation, deployment, "p").await
    })
    .await
    .unwrap();
    assert_eq!(mirror.run_sql("select slot_name from pg_replication_slots").await, [""; 0]);
}

#[tokio::test]
async fn a_crash_during_the_rename_is_recovered() {
    let mirror = start_new_rows().await;
    let (env, mut name, mut expected_ids) = (&mirror.env, "a".to_owned(), vec![1]);
    // Each round lengthens the chain of former names, so the crash moves on by several requests.
    for countdown in (1..).step_by(4) {
        let id = expected_ids.len() as i64 + 1;
        mirror.run_sql(&format!("insert into t values ({id})")).await;
        expected_ids.push(id);
        env.poll_pipeline(&name).await.unwrap();
        env.lock_fake_aws().executions.clear();
        let former_name = std::mem::replace(&mut name, format!("n{countdown}"));
        mirror.deploy_pipelines(&format_renamed(NEW_ROWS, &name, Some(&former_name)));
        env.lock_fake_aws().faults.kill_countdown = Some(countdown);
        env.run_timer().await.unwrap_err();
        env.lock_fake_aws().faults.kill_countdown = None;

        let state = records::load_state(&env.aws, &name).await.unwrap();
        if state.pending_rename.is_some() {
            mirror.deploy_pipelines(&format_renamed(NEW_ROWS, &name, None));
            assert_eq!(env.poll_pipeline(&name).await.unwrap(), PollOutcome::Waiting);
        }
        env.run_timer().await.unwrap();
        deliver_rows(&mirror, &name).await;
        if !state.former_names.is_empty() {
            break;
        }
    }
    assert_eq!(list_ids(&mirror, "lake/rows/").await, expected_ids);
}

#[tokio::test]
async fn a_misspelled_former_name_or_a_second_checkpoint_stops_the_pipeline() {
    let mirror = start_new_rows().await;
    let env = &mirror.env;
    let expect_stop = async |former_name: &str, expected: &str| {
        mirror.deploy_pipelines(&format_renamed(NEW_ROWS, "p", Some(former_name)));
        env.run_timer().await.unwrap();
        assert_eq!(env.poll_once().await.unwrap(), PollOutcome::Waiting);
        assert_contains(env.load_state().await.fault.unwrap().error, &[expected]);
    };
    expect_stop("typo", "write `renamed_from: a`").await;
    assert_contains(mirror.read_alerts().await, &["p cannot start runs"]);

    mirror.deploy_pipelines(NEW_ROWS);
    deliver_rows(&mirror, "p").await;
    expect_stop("a", "has its own checkpoint").await;
}

#[tokio::test]
async fn a_load_target_stays_with_the_renamed_pipeline() {
    let pipelines = NEW_ROWS.replace("[archive", "[load: { connection: lake, into: NAMESPACE.t }, archive");
    let mirror = Mirror::start(17, SETUP_SQL, &format_renamed(&pipelines, "a", None)).await;
    deliver_rows(&mirror, "a").await;
    mirror.run_sql("insert into t values (2)").await;
    mirror.env.poll_pipeline("a").await.unwrap();
    mirror.env.lock_fake_aws().executions.clear();
    let id = records::load_state(&mirror.env.aws, "a").await.unwrap().claim.unwrap().id.id;

    mirror.deploy_pipelines(&format_renamed(&pipelines, "p", Some("a")));
    mirror.env.run_timer().await.unwrap();
    deliver_rows(&mirror, "p").await;
    let run = mirror.env.load_run(&lakegate_state::run::RunId { pipeline: "p".into(), id }).await;
    assert_eq!(run.find_step_by_id("load").unwrap().values["rows"].to_string(), "1");
    assert_eq!(list_ids(&mirror, "lake/rows/").await, [1, 2]);
}

#[tokio::test]
async fn events_of_a_pause_wait_through_the_rename_and_then_run_once() {
    let pipelines = "pipelines:\n  p:\n    trigger: { event: { pattern: { source: [shop] } } }\n    steps: [notify: { to: slack, text: hi }]\n";
    let env = lakegate_tests::TestDeployment::new(&format_renamed(pipelines, "a", None)).await;
    let send_event = async |name: &str, id: &str| {
        let event = Some(serde_json::json!({"id": id, "time": "2027-01-15T06:00:00Z"}));
        let event = lakegate_dispatch::Event { pipeline: Some(name.into()), event };
        env.invoke_handler(async |invocation, deployment| {
            lakegate_dispatch::handle_event(invocation, deployment, event).await
        })
        .await
        .unwrap()
    };
    records::update_state(&env.aws, "a", |state| Ok(state.pause_trigger(env.now()))).await.unwrap();
    send_event("a", "before").await;
    env.deploy_pipelines(&format_renamed(pipelines, "p", Some("a")));
    send_event("p", "during").await;
    env.run_timer().await.unwrap();
    assert_eq!(env.list_running_executions(), [""; 0]);

    records::update_state(&env.aws, "p", |state| Ok(state.resume_trigger(env.now()))).await.unwrap();
    env.run_timer().await.unwrap();
    env.run_all().await;
    assert_eq!(env.tenant.list_messages().await.len(), 2);
}

#[tokio::test]
async fn a_tick_that_ran_under_the_former_name_does_not_run_again() {
    let pipelines = "pipelines:\n  p:\n    trigger: { schedule: { cron: '0 6 * * *' } }\n    steps: [notify: { to: slack, text: hi }]\n";
    let env = lakegate_tests::TestDeployment::new(&format_renamed(pipelines, "a", None)).await;
    let dispatch_tick = async |name: &str| {
        let event = lakegate_dispatch::Event { pipeline: Some(name.into()), ..Default::default() };
        env.invoke_handler(async |invocation, deployment| {
            lakegate_dispatch::handle_event(invocation, deployment, event).await
        })
        .await
        .unwrap();
        env.run_all().await;
    };
    env.set_clock("2031-01-15T06:00:05Z");
    dispatch_tick("a").await;
    env.deploy_pipelines(&format_renamed(pipelines, "p", Some("a")));
    dispatch_tick("p").await;
    env.run_timer().await.unwrap();
    dispatch_tick("p").await;
    assert_eq!(env.tenant.list_messages().await.len(), 1);
    env.set_clock("2031-01-16T06:00:05Z");
    dispatch_tick("p").await;
    assert_eq!(env.tenant.list_messages().await.len(), 2);
}
