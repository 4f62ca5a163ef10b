//! The real handlers under eight writers and a stream of injected faults. Afterwards every row is accounted for.
//!
//! The seed fixes what the writers do and the sequence of dice; how they interleave is up to the machine.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, HashMap, HashSet},
    time::Duration,
};

use fastrand::Rng;
use futures::future::join_all;
use lakegate_poll::PollOutcome;
use lakegate_runtime::{journal, records};
use lakegate_state::run::{NextAction, Outcome};
use lakegate_tests::{Cluster, TestDeployment};
use serde_json::json;
use tokio::time::sleep;

use crate::*;

const WRITERS: u64 = 8;
const STEPS: &str = "
    steps:
      - parallel:
          - archive: { to: LAKE/ }
          - { id: landing, land: { connection: lakehouse, to: /Volumes/main/raw/landing/, format: jsonl } }
      - databricks_job: { connection: lakehouse, job_id: 1, parameters: { run: '{{ run.id }}' } }
      - check: { of: batch, rules: [nulls: { column: version }] }
";

/// Makes the handlers' own SQL follow a sequence, as `id > last` does, in place of the transaction horizon.
const ID_AFTER_LAST: &str = "
    create schema naive; create sequence naive.ids;
    create function naive.pg_current_xact_id() returns xid8 language sql as $$ select nextval('naive.ids')::text::xid8 $$;
    create function naive.pg_snapshot_xmin(pg_snapshot) returns xid8 language sql stable
      as $$ select (coalesce(max(lakegate_xid::text::bigint), 0) + 1)::text::xid8 from public.t $$;
    create function naive.pg_snapshot_xmax(pg_snapshot) returns xid8 language sql stable as $$ select naive.pg_snapshot_xmin($1) $$;
    alter database postgres set search_path = public, naive, pg_catalog";

#[derive(Debug, Default, PartialEq)]
struct InvariantViolations {
    lost: usize,
    doubled: usize,
    never_committed: usize,
    jobs_started_twice: usize,
}

struct Trial {
    cluster: Cluster,
    env: TestDeployment,
    /// Every row version of a transaction that committed.
    committed: RefCell<HashSet<i64>>,
    is_over: Cell<bool>,
}

impl Trial {
    /// Each writer has its own rows, so they contend for ids and commits and never deadlock.
    async fn run_writer(&self, seed: u64, writer: u64) {
        let (db, mut random) = (self.cluster.connect().await, Rng::with_seed(seed * WRITERS + writer));
        let (mut next, mut own) = ((writer as i64) << 32, Vec::new());
        while !self.is_over.get() {
            let (mut versions, mut inserted) = (Vec::new(), Vec::new());
            db.run_sql("begin").await;
            for _ in 0..random.usize(1..4) {
                next += 1;
                let updated = random.choice(&own).filter(|_| random.u8(..3) == 0);
                let change = updated.map_or(format!("insert into t values ({next}, {next})"), |id| {
                    format!("update t set version = {next} where id = {id}")
                });
                let (sql, stands) = match random.u8(..8) {
                    0 => (format!("savepoint s; {change}; rollback to s"), false),
                    1 | 2 => (format!("savepoint s; {change}; release s"), true),
                    _ => (change, true),
                };
                db.run_sql(&sql).await;
                versions.extend(stands.then_some(next));
                inserted.extend((stands && updated.is_none()).then_some(next));
                sleep(Duration::from_millis(if random.u8(..30) == 0 { 600 } else { random.u64(..60) })).await;
            }
            if random.u8(..10) == 0 {
                db.run_sql("rollback").await;
            } else {
                db.run_sql("commit").await;
                self.committed.borrow_mut().extend(versions);
                own.extend(inserted);
            }
        }
    }

    async fn cut_connections(&self) {
        let db = self.cluster.connect().await;
        while !self.is_over.get() {
            self.env.sleep_randomly(600).await;
            for _ in db
                .run_sql("select pg_terminate_backend(pid) from pg_stat_activity where application_name = 'lakegate'")
                .await
            {
                self.env.lock_fake_aws().faults.count_fault("Postgres connection cut");
            }
        }
    }

    /// Errors are expected here: the audit is what judges.
    async fn run_round(&self) {
        let env = &self.env;
        for (path, kind) in
            [("run-now", "response to run-now lost"), ("/fs/files", "response to a volume request lost")]
        {
            if env.should_inject_fault(kind, 4) {
                env.tenant.post_control("faults", json!({"path": path, "action": "lose_reply"})).await;
            }
        }
        env.run_faulty_round().await;
    }

    async fn find_violations(&self) -> InvariantViolations {
        let (env, mut delivered) = (&self.env, HashMap::<i64, usize>::new());
        let jobs = env.tenant.list_records("runs").await;
        let mut violations = InvariantViolations::default();
        let mut directories = Vec::new();
        for summary in journal::read_summaries(&env.aws, "p", usize::MAX, |_| false).await.unwrap() {
            let run = env.load_run(&summary.id).await;
            let codes: Vec<_> =
                jobs.iter().filter(|job| job["parameters"]["run"] == run.id.id).map(|job| &job["code"]).collect();
            violations.jobs_started_twice +=
                codes.iter().rev().skip(1).filter(|code| ***code != "RUN_EXECUTION_ERROR").count();
            let rows =
                match run.completion.as_ref().map(|completion| (completion.outcome, completion.next_action)).unwrap() {
                    (Outcome::Skipped, _) => Vec::new(),
                    (_, NextAction::Abandoned) => {
                        env.read_rows(
                            records::load_step_manifest(&env.aws, &run, "extract")
                                .await
                                .unwrap()
                                .parts
                                .into_iter()
                                .map(|part| part.key),
                        )
                        .await
                    }
                    _ => {
                        assert_eq!(codes.last().and_then(|code| code.as_str()), Some("SUCCESS"), "{}", run.id);
                        let landed = env
                            .tenant
                            .read_file(&format!(
                                "{}part-00000.jsonl",
                                run.find_step_by_id("landing").unwrap().values["path"]
                            ))
                            .await;
                        let landed: Vec<lakegate_tests::Row> =
                            serde_json::Deserializer::from_slice(&landed).into_iter().map(Result::unwrap).collect();
                        let archived = env.read_archived_rows(&run).await;
                        assert!(
                            archived.starts_with(&landed) && !landed.is_empty(),
                            "{} landed other rows than it archived",
                            run.id
                        );
                        archived
                    }
                };
            rows.iter().for_each(|row| *delivered.entry(row["version"].as_i64().unwrap()).or_default() += 1);
            directories.push(run.format_directory("dt"));
        }
        assert!(
            env.list_keys("lake/").await.iter().all(|key| directories.iter().any(|directory| key.contains(directory))),
            "a file belongs to no run"
        );
        let current = self.cluster.run_sql("select version from t").await;
        violations.lost = current.iter().filter(|version| !delivered.contains_key(&version.parse().unwrap())).count();
        violations.doubled = delivered.values().filter(|times| **times > 1).count();
        violations.never_committed =
            delivered.keys().filter(|version| !self.committed.borrow().contains(version)).count();
        println!(
            "{} runs, {} jobs, {} rows, {} row versions delivered: {violations:?}",
            directories.len(),
            jobs.len(),
            current.len(),
            delivered.len()
        );
        violations
    }
}

async fn run_trial(seed: u64, mode: &str, setup: &str, faults: u32) -> (InvariantViolations, BTreeMap<String, u32>) {
    let cluster = Cluster::start();
    let env = create_source(
        &cluster,
        "(id bigint primary key, version bigint, padding text default repeat('x', 1000))",
        mode,
        "",
    )
    .await;
    // Enough that the first load, and with xmin every batch, is read in slices.
    cluster.run_sql(&format!("insert into t select -id, -id from generate_series(1, 1500) id; {setup}")).await;
    env.deploy_pipelines(&format!(
        "{}{STEPS}",
        format_archive_pipeline(&format!("{mode}, slice_mb: 1, exclude: [padding]"), "")
            .split("\n    steps")
            .next()
            .unwrap()
    ));
    let mut random = Rng::with_seed(seed);
    let plan = |job: u32| json!({"looks": random.u8(..2), "code": if job % 3 == 1 { "RUN_EXECUTION_ERROR" } else { "SUCCESS" }});
    let jobs = |plans: Vec<_>| json!({"jobs": [{"id": 1, "name": "job", "plans": plans, "max_concurrent_runs": 10}]});
    env.tenant.update_settings(jobs((0..1000).map(plan).collect())).await;
    env.lock_fake_aws().faults.random = random;
    env.lock_fake_aws().faults.one_in = 20;

    let trial = Trial { cluster, env, committed: RefCell::new((-1500..0).collect()), is_over: Cell::new(false) };
    let pipeline = async {
        while trial.env.lock_fake_aws().faults.count_all() < faults
            || !trial.env.lock_fake_aws().faults.injected.contains_key("Redrive raced")
        {
            trial.run_round().await;
        }
        trial.is_over.set(true);
    };
    tokio::join!(
        pipeline,
        trial.cut_connections(),
        join_all((0..WRITERS).map(|writer| trial.run_writer(seed, writer)))
    );

    let env = &trial.env;
    env.lock_fake_aws().faults.one_in = 0;
    env.tenant.clear_faults().await;
    env.tenant.update_settings(jobs(vec![json!({})])).await;
    let mut rounds = 0..20;
    while env.poll_once().await.unwrap() != PollOutcome::Idle {
        assert!(rounds.next().is_some(), "the pipeline is wedged: {:?}", env.load_state().await);
        trial.run_round().await;
    }
    env.run_faulty_executions().await;
    env.run_timer().await.unwrap();
    let injected = env.lock_fake_aws().faults.injected.clone();
    println!("seed {seed}{mode}: {} faults, {injected:?}", injected.values().sum::<u32>());
    (trial.find_violations().await, injected)
}

#[tokio::test]
async fn no_row_is_lost_or_doubled_and_no_job_starts_twice() {
    let (seeds, faults) = if std::env::var_os("LAKEGATE_SOAK").is_some() { (1..=2, 600) } else { (1..=1, 100) };
    for seed in seeds {
        for mode in MODES {
            let (violations, injected) = Box::pin(run_trial(seed, mode, "", faults)).await;
            assert_eq!(violations, InvariantViolations::default(), "seed {seed}{mode}");
            assert!(
                injected.len() >= 6 && injected.contains_key("Redrive raced"),
                "too few kinds of fault struck: {injected:?}"
            );
        }
    }
}

#[tokio::test]
async fn the_audit_reports_loss_when_the_horizon_is_swapped_for_id_after_last() {
    let (violations, _) = Box::pin(run_trial(1, COLUMN, ID_AFTER_LAST, 60)).await;
    assert!(violations.lost > 0, "{violations:?}");
}
