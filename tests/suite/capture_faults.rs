//! A `changes` pipeline that archives and loads, under writers, DDL, server restarts, compaction and injected faults.
//!
//! A trial is a series of epochs. After each the writers stop, the pipeline drains, and its outputs are audited.
//! The seed fixes the statements, the order of events and the injector's sequence, but not how they interleave.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, HashSet},
};

use fastrand::Rng;
use futures::future::join_all;
use lakegate_config::file::LoadMode;
use lakegate_core::format_variant;
use lakegate_poll::PollOutcome;
use lakegate_runtime::{records, recovery};
use lakegate_state::{capture::OPERATION_COLUMN, keys, resume::RetryOptions, run::RunId};
use lakegate_tests::{Mirror, Row, format_audited_pipeline};
use serde_json::json;

use crate::{
    capture_workload::{ADD_TALLIES_KEY_SQL, DDL_CASES, SETUP_SQL, TABLE_NAMES, Workload, build_body},
    *,
};

const WRITER_COUNT: usize = 4;
const FAULT_ONE_IN: u32 = 40;
const MAX_DRAIN_ROUNDS: usize = 20;
/// In real time: shorter than an epoch, and longer than most invocations and compactions.
const KEEP_SNAPSHOTS: &str = "4s";

#[derive(Clone, Copy, Debug)]
enum Event {
    Ddl(&'static str, &'static [&'static str]),
    ResyncTable,
    Crash,
    Restore,
}

/// A defect that the test simulates, to show that the audit detects it.
#[derive(Clone, Copy, PartialEq)]
enum Defect {
    /// A poll advances the slot, and is killed before its conditional write.
    EarlyAdvance,
    /// The same, and the next poll takes the slot's position as its checkpoint.
    UncheckedEarlyAdvance,
}

struct Trial {
    mirror: Mirror,
    /// Those of the `load` steps.
    modes: &'static [LoadMode],
    workload: Workload,
    random: RefCell<Rng>,
    defect: Option<Defect>,
    /// Only after a restore may the pipeline ask for `resync`.
    is_restored: Cell<bool>,
    /// The events, the operator's commands and the errors of failed runs.
    counts: RefCell<BTreeMap<String, u32>>,
    violations: RefCell<Vec<String>>,
}

fn is_soak() -> bool {
    std::env::var_os("LAKEGATE_SOAK").is_some()
}

fn has_operation(row: &Row, operations: &[&str]) -> bool {
    operations.contains(&row[OPERATION_COLUMN].as_str().unwrap())
}

impl Trial {
    async fn start(seed: u64, version: u32, modes: &'static [LoadMode]) -> Self {
        let key_sql = if modes.contains(&LoadMode::Merge) { ADD_TALLIES_KEY_SQL } else { "" };
        let pipeline = format_audited_pipeline(", slice_mb: 1", modes, KEEP_SNAPSHOTS);
        let mirror = Mirror::start_with_catalog_proxy(version, &format!("{SETUP_SQL}; {key_sql}"), &pipeline).await;
        mirror.env.has_real_load_clock.set(true);
        mirror.env.lock_fake_aws().faults.random = Rng::with_seed(seed);
        Self {
            workload: Workload::new(&mirror.cluster),
            mirror,
            modes,
            random: RefCell::new(Rng::with_seed(seed)),
            defect: None,
            is_restored: Cell::new(false),
            counts: RefCell::default(),
            violations: RefCell::default(),
        }
    }

    fn count_event(&self, name: &str) {
        *self.counts.borrow_mut().entry(name.into()).or_default() += 1;
    }

    fn add_violation(&self, description: String) {
        self.violations.borrow_mut().push(description);
    }

    /// Applies `events` while the writers and the pipeline run, and then audits. A `fault_one_in` of 0 injects none.
    async fn run_epoch(&self, events: &[Event], fault_one_in: u32) {
        let (env, has_pending_events) = (&self.mirror.env, Cell::new(true));
        env.lock_fake_aws().faults.one_in = fault_one_in;
        self.workload.is_stopped.set(false);
        let apply_events = async {
            for event in events {
                env.sleep_randomly(1500).await;
                self.apply_event(*event).await;
            }
            has_pending_events.set(false);
        };
        let run_pipeline = async {
            while has_pending_events.get() {
                self.run_round().await;
            }
            self.run_round().await;
            self.workload.is_stopped.set(true);
        };
        let writers = (0..WRITER_COUNT).map(|_| self.workload.run_writer(self.random.borrow_mut().fork()));
        tokio::join!(
            apply_events,
            run_pipeline,
            self.terminate_connections(),
            self.optimize_targets(),
            join_all(writers)
        );
        env.lock_fake_aws().faults.one_in = 0;
        // Flushes the asynchronous commits.
        self.mirror.run_sql("checkpoint").await;
        self.simulate_defect().await;
        self.drain_pipeline().await;
        self.audit_archive().await;
        for violation in self.mirror.audit_targets(self.modes).await {
            self.add_violation(violation);
        }
        self.is_restored.set(false);
    }

    async fn terminate_connections(&self) {
        let env = &self.mirror.env;
        while !self.workload.is_stopped.get() && env.lock_fake_aws().faults.one_in > 0 {
            env.sleep_randomly(2000).await;
            let sql = "select pg_terminate_backend(pid) from pg_stat_activity where application_name = 'lakegate'";
            for _ in 0..self.workload.connect().await.execute(sql, &[]).await.unwrap_or(0) {
                env.lock_fake_aws().faults.count_fault("Postgres connection cut");
            }
        }
    }

    /// A compaction fails if it conflicts with `load`, or if its table does not exist yet.
    async fn optimize_targets(&self) {
        while !self.workload.is_stopped.get() && !self.modes.is_empty() {
            self.mirror.env.sleep_randomly(2000).await;
            let target = {
                let mut random = self.random.borrow_mut();
                format!(
                    "{}_{}",
                    random.choice(TABLE_NAMES).unwrap(),
                    format_variant(random.choice(self.modes).unwrap())
                )
            };
            let result =
                self.mirror.env.lake().try_trino(&format!("alter table TABLES.{target} execute optimize")).await;
            self.count_event(if result.is_ok() { "optimize" } else { "optimize failed" });
        }
    }

    /// Runs the `load` steps of the latest batch, or of a random one, again.
    async fn replay_batch(&self) {
        let (env, Some(mode)) = (&self.mirror.env, self.modes.first()) else { return };
        let run_keys = env.list_keys(keys::RUNS).await;
        if run_keys.is_empty() || env.lock_fake_aws().faults.one_in == 0 {
            return;
        }
        let index = self.random.borrow_mut().usize(..run_keys.len() * 2);
        // Run ids sort by time.
        let key = &run_keys[index.min(run_keys.len() - 1)];
        let id = RunId::parse(key.trim_start_matches(keys::RUNS).trim_end_matches(".json")).unwrap();
        let run = env.load_run(&id).await;
        if run.completion.as_ref().is_none_or(|completion| completion.outcome != Outcome::Succeeded) {
            return;
        }
        let is_latest = records::is_latest_batch(&env.aws, &env.load_state().await, &run);
        let options = RetryOptions { from: Some(format_variant(mode)), force: true, ..Default::default() };
        if env.retry_with(&id, &options).await.is_ok() {
            let kind = if is_latest { "latest batch replayed" } else { "older batch replayed" };
            env.lock_fake_aws().faults.count_fault(kind);
            env.run_faulty_executions().await;
        }
    }

    async fn apply_event(&self, event: Event) {
        let Mirror { cluster, env } = &self.mirror;
        match event {
            Event::Ddl(name, transactions) => {
                self.workload.apply_ddl(transactions).await;
                return self.count_event(name);
            }
            Event::ResyncTable => {
                let deployment = env.deployment();
                recovery::resync_table(&env.start_invocation(), &deployment.pipelines["p"], "accounts").await.unwrap();
            }
            Event::Crash => {
                cluster.run_tool("pg_ctl", &["stop", "--wait", "--mode=immediate"]);
                cluster.start_server();
            }
            Event::Restore => {
                let snapshot = cluster.take_snapshot();
                env.sleep_randomly(3000).await;
                self.is_restored.set(true);
                cluster.restore_snapshot(&snapshot);
            }
        }
        self.count_event(&format!("{event:?}"));
    }

    async fn simulate_defect(&self) {
        let Some(defect) = self.defect else { return };
        let sql = "select (pg_replication_slot_advance(slot_name, pg_current_wal_flush_lsn())).end_lsn from pg_replication_slots";
        self.mirror.run_sql("insert into ledger values (0)").await;
        let position = self.mirror.run_sql(sql).await.remove(0);
        if defect == Defect::UncheckedEarlyAdvance {
            records::update_state(&self.mirror.env.aws, "p", |state| {
                let checkpoint = state.capture.as_mut().unwrap().checkpoint.as_mut().unwrap();
                checkpoint.position = serde_json::from_value(position.as_str().into()).unwrap();
                Ok(())
            })
            .await
            .unwrap();
        }
    }

    /// One round of the pipeline, and then the command that its state asks for, which can fail like any other.
    async fn run_round(&self) {
        let env = &self.mirror.env;
        if let Some(error) = env.run_faulty_round().await {
            self.count_event(&format!("run failed with {:?}", error.kind));
            if ![ErrorKind::Unavailable, ErrorKind::SchemaChanged, ErrorKind::SourceChanged].contains(&error.kind) {
                self.add_violation(format!("a run failed: {error}"));
            }
        }
        self.replay_batch().await;
        let Some(hold) = env.load_state().await.capture.and_then(|capture| capture.find_hold()) else { return };
        let is_stop = hold.kind != ErrorKind::SchemaChanged;
        if is_stop && !self.is_restored.get() {
            self.add_violation(format!("the pipeline stopped without a restore: {hold}"));
        }
        let result = env.invoke_handler(async |invocation, deployment| {
            let pipeline = &deployment.pipelines["p"];
            if is_stop {
                recovery::resync_pipeline(invocation, deployment, pipeline).await.map(drop)
            } else {
                recovery::accept_change(invocation, pipeline).await.map(drop)
            }
        });
        if result.await.is_ok() {
            self.count_event(if is_stop { "resync" } else { "accept" });
        }
    }

    async fn drain_pipeline(&self) {
        let env = &self.mirror.env;
        for _ in 0..MAX_DRAIN_ROUNDS {
            if env.poll_once().await.unwrap() == PollOutcome::Idle {
                return;
            }
            self.run_round().await;
        }
        panic!("not idle after {MAX_DRAIN_ROUNDS} rounds: {:?}, {:?}", self.violations, env.poll_once().await);
    }

    async fn audit_archive(&self) {
        for difference in self.mirror.find_differences(&[]).await {
            self.add_violation(difference);
        }
        // The replay shows only the last version of a key, so these check every change.
        for row in self.mirror.read_changes("documents").await {
            if !has_operation(&row, &["delete", "truncate"])
                && row["body"].as_str() != Some(&build_body(row["body_version"].as_i64().unwrap()))
            {
                self.add_violation(format!(
                    "a body is NULL, or that of another version: {:.400}",
                    json!(row).to_string()
                ));
            }
        }
        let mut inserted_ids = HashSet::new();
        for row in self.mirror.read_changes("ledger").await {
            if has_operation(&row, &["insert"]) && !inserted_ids.insert(row["id"].as_i64()) {
                self.add_violation(format!("the insert of {} into ledger was delivered twice", row["id"]));
            }
        }
    }
}

/// Runs a trial on each of `versions`, with `ddl_cases` and every other event, until enough faults were injected.
async fn run_trials(
    versions: &[u32],
    modes: &'static [LoadMode],
    ddl_cases: &[(&'static str, &'static [&'static str])],
) {
    let (events_per_epoch, min_fault_count) = if is_soak() { (3, 250) } else { (8, 30) };
    let first_seed = std::env::var("LAKEGATE_SEED").map_or(1, |seed| seed.parse().unwrap());
    for (seed, version) in (first_seed..).zip(versions) {
        let trial = Box::pin(Trial::start(seed, *version, modes)).await;
        let ddl_events = ddl_cases.iter().map(|(name, transactions)| Event::Ddl(name, transactions));
        let mut events: Vec<Event> = ddl_events.chain([Event::ResyncTable, Event::Crash, Event::Restore]).collect();
        Box::pin(trial.run_epoch(&[], FAULT_ONE_IN)).await;
        loop {
            trial.random.borrow_mut().shuffle(&mut events);
            for events in events.chunks(events_per_epoch) {
                Box::pin(trial.run_epoch(events, FAULT_ONE_IN)).await;
                assert_eq!(*trial.violations.borrow(), [""; 0], "seed {seed}, Postgres {version}, {events:?}");
            }
            if trial.mirror.env.lock_fake_aws().faults.count_all() >= min_fault_count {
                break;
            }
        }
        let injected = trial.mirror.env.lock_fake_aws().faults.injected.clone();
        println!(
            "seed {seed}, Postgres {version}, {modes:?}: {} transactions, {} faults, {injected:?}, {:?}",
            trial.workload.commit_count.get(),
            injected.values().sum::<u32>(),
            trial.counts.borrow()
        );
        assert!(injected.len() >= 5, "too few kinds of fault were injected: {injected:?}");
        // With no `load` to conflict with, a compaction must succeed.
        let lake = trial.mirror.env.lake();
        lake.run_trino("alter table TABLES.ledger_append execute optimize").await;
        assert_ne!(lake.load_metadata("ledger_append").await["snapshots"][0]["sequence-number"], 1, "nothing expired");
    }
}

#[tokio::test]
async fn the_targets_and_the_archive_equal_the_source_after_any_faults() {
    run_trials(if is_soak() { &[14, 18] } else { &[17] }, &[LoadMode::Merge, LoadMode::Append], &DDL_CASES).await;
}

/// The short run has only the DDL of the table without a key.
#[tokio::test]
async fn a_table_without_a_key_is_appended_once_after_any_faults() {
    let mut ddl_cases = DDL_CASES.to_vec();
    ddl_cases.retain(|(_, transactions)| is_soak() || transactions[0].contains("tallies"));
    run_trials(if is_soak() { &[15, 17] } else { &[17] }, &[LoadMode::Append], &ddl_cases).await;
}

#[tokio::test]
async fn the_audit_fails_when_the_slot_advances_before_the_commit() {
    for (defect, expected) in
        [(Defect::EarlyAdvance, "past the checkpoint"), (Defect::UncheckedEarlyAdvance, "public.ledger has")]
    {
        let mut trial = Box::pin(Trial::start(1, 17, &[])).await;
        trial.mirror.deliver_all().await;
        // The replay of a table without a key panics at the delete of a lost row.
        (trial.defect, trial.workload.has_keyless_writes) = (Some(defect), false);
        Box::pin(trial.run_epoch(&[], 0)).await;
        let violations = trial.violations.borrow().join("\n");
        println!("{}", lakegate_core::truncate_text(&violations, 300));
        assert_contains(violations, &[expected]);
    }
}

/// The short run ends with `poll`, which moves the checkpoint and the slot. The soak goes on through the execution.
#[tokio::test]
async fn a_kill_at_each_side_effect_loses_and_repeats_no_change() {
    let setup = "create table t (id bigint primary key); create publication lake for table t";
    let mirror = Mirror::start_delivered(17, setup, ", start: now").await;
    let (env, mut kill_count) = (&mirror.env, 0);
    loop {
        mirror.run_sql(&format!("insert into t values ({kill_count})")).await;
        env.lock_fake_aws().faults.kill_countdown = Some(kill_count);
        let _ = env.poll_once().await;
        if is_soak() {
            env.run_faulty_executions().await;
        }
        let is_past_last_point = env.lock_fake_aws().faults.kill_countdown.take().is_some();
        while env.poll_once().await.unwrap() != PollOutcome::Idle {
            assert_eq!(env.run_faulty_round().await, None, "after the kill at point {kill_count}");
        }
        if is_past_last_point {
            break;
        }
        kill_count += 1;
    }
    println!("{kill_count} kill points: {:?}", env.lock_fake_aws().faults.injected);
    let ids: Vec<u64> = mirror.read_changes("t").await.iter().map(|row| row["id"].as_u64().unwrap()).collect();
    assert_eq!(ids, Vec::from_iter(0..=u64::from(kill_count)));
    assert!(kill_count >= 8, "a poll has only {kill_count} kill points");
}
