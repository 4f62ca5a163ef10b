//! Seeded sequences of DDL, restores, redeploys and operator commands on two pipelines that share a prefix, while
//! requests to AWS fail at random.
//!
//! The invariant: whenever a pipeline is idle and reports no fault, each current row version is in the lake once.
//! `resync` starts the count again, and `skip` and `accept` waive the rows that they concern.

use std::collections::{BTreeMap, HashMap, HashSet};

use fastrand::Rng;
use lakegate_connector::source::BatchSource;
use lakegate_core::duration::DurationSeconds;
use lakegate_poll::PollOutcome;
use lakegate_postgres::{Session, SourceTable};
use lakegate_runtime::{records, recovery};
use lakegate_state::source::{BatchRange, SourceCursor};
use lakegate_state::{
    keys,
    pipeline::PipelineState,
    run::{NextAction, Run},
    source::SourceIdentity,
};
use lakegate_tests::{Cluster, TestDeployment};
use serde_json::json;

use crate::*;

const PIPELINES: [(&str, &str); 2] = [("p", "t"), ("q", "u")];
const TABLE: &str = "(id bigint, version bigint, price bigint default 12, mood mood default 'm0', code varchar(5)) partition by list ((id % 2 = 0)); \
                     create table t_even partition of t for values in (true); create table t_odd partition of t for values in (false)";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    SafeDdl,
    ReplaceColumn,
    RewriteValues,
    RenameLabel,
    ToggleTrigger,
    ReplaceTable,
    DetachDuringRead,
    Restore,
    WidenFilter,
    EditFinishedSteps,
}

const EVENTS: [Event; 10] = [
    Event::SafeDdl,
    Event::ReplaceColumn,
    Event::RewriteValues,
    Event::RenameLabel,
    Event::ToggleTrigger,
    Event::ReplaceTable,
    Event::DetachDuringRead,
    Event::Restore,
    Event::WidenFilter,
    Event::EditFinishedSteps,
];

/// A guard is turned off by editing the stored records so that it has nothing to find.
#[derive(Clone, Copy)]
enum DisabledGuard {
    None,
    /// Copies a part of the source's current identity into the checkpoint.
    Identity(fn(&mut SourceIdentity, &SourceIdentity)),
    PermanentErrors,
    UniqueIds,
    KeptWrites,
}

struct Trial {
    cluster: Cluster,
    env: TestDeployment,
    random: Rng,
    mode: &'static str,
    disabled: DisabledGuard,
    last_version: i64,
    label_number: u32,
    /// `where` leaves out the ids that are multiples of this.
    filter_modulus: i64,
    is_edited: bool,
    has_failing_step: bool,
    /// Row versions that `skip` or `accept` waived, and by pipeline the files from before its last `resync`.
    waived: HashSet<i64>,
    ignored_keys: HashMap<&'static str, Vec<String>>,
    counts: BTreeMap<String, u32>,
    violations: Vec<String>,
}

impl Trial {
    async fn start(seed: u64, mode: &'static str, disabled: DisabledGuard) -> Self {
        let cluster = Cluster::start();
        cluster
            .run_sql(
                "create type mood as enum ('m0'); create table u (id bigint, version bigint, price bigint, mood text)",
            )
            .await;
        let env = create_source(&cluster, TABLE, mode, "").await;
        env.tenant.update_settings(json!({"jobs": [{"id": 1, "name": "job", "max_concurrent_runs": 10}]})).await;
        env.lock_fake_aws().faults.random = Rng::with_seed(seed);
        env.set_clock("2027-01-01T00:00:00Z");
        let mut trial = Self {
            cluster,
            env,
            random: Rng::with_seed(seed),
            mode,
            disabled,
            last_version: 0,
            label_number: 0,
            filter_modulus: 3,
            is_edited: false,
            has_failing_step: false,
            waived: HashSet::new(),
            ignored_keys: HashMap::new(),
            counts: BTreeMap::new(),
            violations: Vec::new(),
        };
        trial.deploy_pipelines();
        trial.write_rows().await;
        trial.run_until_idle().await;
        trial
    }

    fn deploy_pipelines(&self) {
        let (to, job) = if self.is_edited { ("LAKE/moved/", "job: job") } else { ("LAKE/", "job_id: 1") };
        let last_step = if self.has_failing_step { "table missing" } else { "select" };
        let steps = format!(
            ", databricks_job: {{ connection: lakehouse, {job}, parameters: {{ run: '{{{{ run.id }}}}' }} }}, {{ id: last, execute: {{ connection: db, sql: {last_step} }} }}"
        );
        let first =
            format_archive_pipeline(&format!("{}, where: id % {} <> 0", self.mode, self.filter_modulus), &steps)
                .replace("LAKE/", to);
        self.env.deploy_pipelines(
            &(first
                + &format_archive_pipeline("", "").replace("pipelines:\n  p:", "  q:").replace("table: t", "table: u")),
        );
    }

    fn count_event(&mut self, name: impl std::fmt::Debug) {
        *self.counts.entry(format!("{name:?}")).or_default() += 1;
    }

    /// The ids in `u` are negative, which tells the two pipelines' rows apart in the lake.
    async fn write_rows(&mut self) {
        let (first, updated_id) = (self.last_version + 1, self.random.i64(0..=self.last_version));
        self.last_version += 8;
        let sql = format!(
            "insert into t (id, version) select n, n from generate_series({first}, {first} + 5) n; \
             update t set version = {first} + 6 where id = {updated_id}; insert into u values (-{first}, {first} + 7)"
        );
        self.cluster.run_sql(&sql).await;
    }

    async fn apply_event(&mut self, event: Event) {
        self.count_event(event);
        self.write_rows().await;
        match event {
            Event::SafeDdl => {
                let number = self.last_version;
                self.cluster
                    .run_sql(&format!(
                        "alter table t alter code type varchar({}); alter type mood add value 'new{number}'",
                        number + 5
                    ))
                    .await;
                self.cluster.run_sql("vacuum full t").await;
            }
            Event::ReplaceColumn => drop(
                self.cluster
                    .run_sql(&format!(
                        "alter table t drop price; alter table t add price bigint default {}",
                        self.last_version
                    ))
                    .await,
            ),
            Event::RewriteValues => {
                drop(self.cluster.run_sql("alter table t alter price type bigint using price + 1").await)
            }
            Event::RenameLabel => {
                self.label_number += 1;
                let label = self.cluster.run_sql("select enum_first(null::mood)").await.remove(0);
                self.cluster
                    .run_sql(&format!("alter type mood rename value '{label}' to 'm{}'", self.label_number))
                    .await;
            }
            Event::ToggleTrigger if self.mode == COLUMN => {
                self.cluster.run_sql("alter table t disable trigger user").await;
                self.write_rows().await;
                self.cluster.run_sql("alter table t enable always trigger stamp_lakegate_xid").await;
            }
            Event::ToggleTrigger => {}
            Event::ReplaceTable => {
                let table = TABLE.replace("default 'm0'", "default enum_first(null::mood)");
                let copy = format!(
                    "create temp table copy as select id, version, price, mood from t; drop table t; create table t {table}; insert into t table copy"
                );
                self.cluster.run_sql(&copy).await;
                if self.mode == COLUMN {
                    self.cluster.run_sql(&lakegate_postgres::render_tracking_ddl("t", "lakegate_xid")).await;
                }
            }
            Event::DetachDuringRead => {
                self.poll_pipelines().await;
                self.cluster.run_sql("alter table t detach partition t_even").await;
                self.finish_executions().await;
                self.cluster.run_sql("alter table t attach partition t_even for values in (true)").await;
                if self.mode == COLUMN {
                    self.cluster.run_sql("alter table t enable always trigger stamp_lakegate_xid").await;
                }
            }
            Event::Restore => self.restore_snapshot().await,
            Event::WidenFilter => {
                self.filter_modulus += 1;
                self.deploy_pipelines();
            }
            Event::EditFinishedSteps => {
                self.has_failing_step = true;
                self.deploy_pipelines();
                self.poll_pipelines().await;
                self.finish_executions().await;
                (self.has_failing_step, self.is_edited) = (false, !self.is_edited);
                self.deploy_pipelines();
            }
        }
    }

    /// One poll of each pipeline succeeds before transaction ids catch up: without that a restore leaves no trace.
    async fn restore_snapshot(&mut self) {
        let snapshot = self.cluster.take_snapshot();
        self.cluster.consume_transaction_ids(30).await;
        self.write_rows().await;
        self.poll_pipelines().await;
        self.finish_executions().await;
        self.cluster.restore_snapshot(&snapshot);
        self.write_rows().await;
        for (name, _) in PIPELINES {
            while self.env.poll_pipeline(name).await.is_err() {}
        }
        self.cluster.consume_transaction_ids(60).await;
    }

    /// Polls both pipelines in the same second.
    async fn poll_pipelines(&self) -> Vec<Option<PollOutcome>> {
        self.env.advance_clock(DurationSeconds::from_minutes(70));
        let (second, mut results) = (self.env.now().strftime("%FT%TZ").to_string(), Vec::new());
        for (name, _) in PIPELINES {
            self.disable_guard(name).await;
            self.env.set_clock(&second);
            results.push(self.env.poll_pipeline(name).await.ok());
        }
        if let (DisabledGuard::UniqueIds, [Some(PollOutcome::Started(first)), Some(PollOutcome::Started(_))]) =
            (self.disabled, &results[..])
        {
            let rename = |state: &mut PipelineState| {
                let claim = state.claim.as_mut().unwrap();
                (claim.id.id, claim.owner) = (first[2..].into(), first[2..].into());
                Ok(claim.clone())
            };
            let claim = records::update_state(&self.env.aws, "q", rename).await.unwrap();
            self.env.lock_fake_aws().executions.pop();
            self.env
                .aws
                .objects()
                .delete_objects(
                    self.env.list_keys("open/q/").await.iter().map(|key| self.env.aws.store.format_url(key)),
                )
                .await
                .unwrap();
            self.env
                .invoke_handler(async |invocation, _| records::launch_run(invocation.aws, claim).await)
                .await
                .unwrap();
        }
        results
    }

    async fn disable_guard(&self, name: &str) {
        let (aws, deployment) = (&self.env.aws, self.env.deployment());
        let current = match self.disabled {
            DisabledGuard::Identity(_) => {
                let lakegate_config::file::Connection::Postgres(connection) = &deployment.connections["db"] else {
                    unreachable!()
                };
                let session = Session::open(
                    &aws.secrets,
                    connection,
                    tokio::time::Instant::now() + std::time::Duration::from_secs(60),
                )
                .await
                .unwrap();
                let source =
                    SourceTable::open(&session, deployment.pipelines[name].new_rows().unwrap(), true).await.unwrap();
                let BatchRange::Transactions(range) =
                    source.poll_changes(&PipelineState::default(), 1).await.unwrap().unwrap().range;
                Some(range.identity)
            }
            _ => None,
        };
        lakegate_postgres::close_dropped_sessions().await;
        let edit = |state: &mut PipelineState| {
            let known =
                state.checkpoint.as_mut().and_then(|SourceCursor::Transactions(cursor)| cursor.identity.as_mut());
            match (self.disabled, known.zip(current.as_ref())) {
                (DisabledGuard::Identity(copy_part), Some((known, current))) => copy_part(known, current),
                (DisabledGuard::PermanentErrors, _) => state.source_changes.clear(),
                _ => {}
            }
            Ok(())
        };
        records::update_state(aws, name, edit).await.unwrap();
    }

    /// Errors are expected here: the audit is what judges.
    async fn finish_executions(&self) {
        let _ = self.env.run_timer().await;
        for arn in self.env.list_running_executions() {
            self.env.run_execution(&arn).await;
            let _ = self.env.send_status_event(&arn).await;
        }
    }

    /// Runs both pipelines and their operator until both are idle, and audits each whenever it is.
    async fn run_until_idle(&mut self) {
        for _ in 0..60 {
            let results = self.poll_pipelines().await;
            self.finish_executions().await;
            for ((name, table), result) in PIPELINES.into_iter().zip(&results) {
                if *result == Some(PollOutcome::Idle) {
                    self.audit_rows(name, table).await
                } else {
                    self.run_operator(name, table).await
                }
            }
            if results.iter().all(|result| *result == Some(PollOutcome::Idle)) {
                return self.audit_jobs().await;
            }
        }
        panic!("the pipelines never became idle: {:?}", self.env.load_state().await);
    }

    async fn run_operator(&mut self, name: &'static str, table: &str) {
        let (aws, deployment) = (&self.env.aws, self.env.deployment());
        let (state, pipeline) = (records::load_state(aws, name).await.unwrap(), &deployment.pipelines[name]);
        let claimed: Option<Run> = match &state.claim {
            Some(claim) => aws.store.get_record(&keys::format_run_key(&claim.id)).await.unwrap(),
            None => None,
        };
        let held = claimed.filter(|run| run.get_next_action() == Some(NextAction::Held));
        let is_stopped = !state.source_changes.is_empty() && (held.is_some() || state.claim.is_none());
        let command = match (is_stopped, held, self.random.u8(..3)) {
            (true, _, 0) => {
                recovery::resync_pipeline(&self.env.start_invocation(), &deployment, pipeline).await.unwrap();
                self.ignored_keys.insert(name, self.env.list_keys("lake/").await);
                "resync"
            }
            (true, ..) => {
                self.waived.extend(
                    self.cluster
                        .run_sql(&format!("select version from {table}"))
                        .await
                        .iter()
                        .map(|version| version.parse::<i64>().unwrap()),
                );
                let _ = self
                    .env
                    .invoke_handler(async |invocation, _| recovery::accept_change(invocation, pipeline).await)
                    .await;
                "accept"
            }
            (false, Some(run), 0)
                if run.is_step_completed(&pipeline.steps[0]) && !matches!(self.disabled, DisabledGuard::KeptWrites) =>
            {
                let parts = records::load_step_manifest(aws, &run, "extract").await.unwrap().parts;
                self.waived.extend(
                    self.env
                        .read_rows(parts.into_iter().map(|part| part.key))
                        .await
                        .iter()
                        .map(|row| row["version"].as_i64().unwrap()),
                );
                let _ = self.env.skip_run(&run.id).await;
                "skip"
            }
            (false, Some(run), _) => {
                if matches!(self.disabled, DisabledGuard::KeptWrites) {
                    let is_current = |fingerprint: &String| {
                        pipeline.list_leaves().iter().any(|step| step.fingerprint == *fingerprint)
                    };
                    records::update_run(aws, &run.id, |run| {
                        Ok(run.steps.extract_if(.., |record| !is_current(&record.fingerprint)).count())
                    })
                    .await
                    .unwrap();
                }
                // The last step only selects, so sending it again after an unknown outcome is safe.
                let _ = self.env.try_retry(&run.id, run.find_unresolved_ids().first().copied()).await;
                "retry"
            }
            (false, None, _) => return,
        };
        self.count_event(command);
    }

    async fn audit_rows(&mut self, name: &str, table: &str) {
        let mut keys = self.env.list_keys("lake/").await;
        keys.retain(|key| self.ignored_keys.get(name).is_none_or(|ignored| !ignored.contains(key)));
        let rows = self.env.read_rows(keys).await;
        let delivered: Vec<_> = rows.iter().map(|row| json!([row["version"], row["price"], row["mood"]])).collect();
        let filter = if name == "p" { format!("id % {} <> 0", self.filter_modulus) } else { "true".into() };
        for text in self
            .cluster
            .run_sql(&format!("select json_build_array(version, price, mood) from {table} where {filter}"))
            .await
        {
            let row: serde_json::Value = serde_json::from_str(&text).unwrap();
            let count = delivered.iter().filter(|other| **other == row).count();
            if count != 1 && !self.waived.contains(&row[0].as_i64().unwrap()) {
                self.violations.push(format!("{row} of {table} is in the lake {count} times"));
            }
        }
    }

    async fn audit_jobs(&mut self) {
        let mut run_ids = HashSet::new();
        for job in self.env.tenant.list_records("runs").await {
            if !run_ids.insert(job["parameters"]["run"].to_string()) {
                self.violations.push(format!("the job of {} ran twice", job["parameters"]["run"]));
            }
        }
    }
}

#[tokio::test]
async fn no_sequence_of_events_loses_or_repeats_a_row_silently() {
    let (seeds, round_count) = if std::env::var_os("LAKEGATE_SOAK").is_some() { (1..=6, 3) } else { (1..=1, 1) };
    for (seed, mode) in seeds.flat_map(|seed| MODES.map(|mode| (seed, mode))) {
        let mut trial = Box::pin(Trial::start(seed, mode, DisabledGuard::None)).await;
        trial.env.lock_fake_aws().faults.one_in = 60;
        let mut events = EVENTS.repeat(round_count);
        trial.random.shuffle(&mut events);
        for event in events {
            Box::pin(trial.apply_event(event)).await;
            // Sometimes the next event comes before anyone has reacted to this one.
            if trial.random.u8(..4) > 0 {
                Box::pin(trial.run_until_idle()).await;
            }
        }
        Box::pin(trial.run_until_idle()).await;
        println!(
            "seed {seed}{mode}: {:?}, {} injected faults",
            trial.counts,
            trial.env.lock_fake_aws().faults.count_all()
        );
        assert_eq!(trial.violations, [""; 0], "seed {seed}{mode}");
    }
}

#[tokio::test]
async fn the_audit_fails_when_any_one_guard_is_turned_off() {
    fn get_catalog(identity: &mut SourceIdentity) -> &mut lakegate_state::source::CatalogIdentity {
        identity.catalog.as_mut().unwrap()
    }
    let identity = DisabledGuard::Identity;
    for (event, mode, disabled) in [
        (
            Event::ReplaceColumn,
            "",
            identity(|known, current| get_catalog(known).columns = get_catalog(&mut current.clone()).columns.clone()),
        ),
        (
            Event::RewriteValues,
            COLUMN,
            identity(|known, current| {
                known.storage.iter_mut().zip(&current.storage).for_each(|(old, new)| old.file_node = new.file_node)
            }),
        ),
        (Event::RenameLabel, "", identity(|known, _| get_catalog(known).enum_labels.clear())),
        (
            Event::ToggleTrigger,
            COLUMN,
            identity(|known, _| known.storage.iter_mut().for_each(|heap| heap.triggers.clear())),
        ),
        (
            Event::ReplaceTable,
            "",
            identity(|known, current| get_catalog(known).relation_oid = get_catalog(&mut current.clone()).relation_oid),
        ),
        (
            Event::WidenFilter,
            "",
            identity(|known, current| get_catalog(known).filter = get_catalog(&mut current.clone()).filter.clone()),
        ),
        (Event::Restore, "", DisabledGuard::PermanentErrors),
        (Event::SafeDdl, "", DisabledGuard::UniqueIds),
        (Event::EditFinishedSteps, "", DisabledGuard::KeptWrites),
    ] {
        let mut trial = Box::pin(Trial::start(1, mode, disabled)).await;
        Box::pin(trial.apply_event(event)).await;
        Box::pin(trial.run_until_idle()).await;
        assert!(!trial.violations.is_empty(), "{event:?} went unnoticed by the audit: {:?}", trial.counts);
    }
}
