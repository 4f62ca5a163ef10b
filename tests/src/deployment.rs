//! One deployment, with a clock that the test moves.

use std::{
    cell::{Cell, RefCell},
    path::Path,
    rc::Rc,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use aws_credential_types::{Credentials, provider::SharedCredentialsProvider};
use aws_smithy_runtime_api::client::http::SharedHttpClient;
use aws_smithy_types::retry::RetryConfig;
use aws_types::region::Region;
use jiff::{SignedDuration, Timestamp};
use lakegate_aws::{Aws, SdkConfig};
use lakegate_config::{deployment::Deployment, file::Format};
use lakegate_core::{Error, Result, duration::DurationSeconds, location::ObjectUrl};
use lakegate_databricks::DatabricksDestinations;
use lakegate_poll::PollOutcome;
use lakegate_postgres::replication::ChangeLimits;
use lakegate_runtime::{
    Invocation,
    outputs::Removal,
    records,
    recovery::{self, Retried},
};
use lakegate_state::{
    pipeline::PipelineState,
    resume::RetryOptions,
    run::{Run, RunId},
};
use serde_json::{Map, Value, json};
use tokio::sync::Notify;

use crate::{
    FaultInjector, Tenant, get_stack_setting,
    network::{FakeAws, Network},
};

pub type Row = Map<String, Value>;

const CONNECTIONS: &str = "
connections:
  db: { type: postgres, secret: NAME/db }
  replica: { type: postgres, secret: NAME/replica }
  lakehouse: { type: databricks, secret: NAME/lakehouse, warehouse: abc123 }
  trino: { type: trino, secret: NAME/trino }
  google: { type: gcp, secret: NAME/google, project: PROJECT, region: europe-west1 }
  slack: { type: slack, secret: NAME/slack }
  discord: { type: discord, secret: NAME/discord }
  lake: { type: iceberg, catalog: rest, url: 'CATALOG_URL', warehouse: shared, secret: NAME/lake }
  glue: { type: iceberg, catalog: glue, location: 'GLUE_LOCATION' }
  table_bucket: { type: iceberg, catalog: s3tables, warehouse: 'TABLE_BUCKET' }
alert: { to: [slack] }
";

pub struct TestDeployment {
    pub name: String,
    pub tenant: Tenant,
    /// For the test's own use: nothing is injected here, or counted.
    pub aws: Aws,
    pub config: SdkConfig,
    /// What `poll` and `extract` are invoked with.
    pub change_limits: Cell<ChangeLimits>,
    deployment: RefCell<Option<Rc<Deployment>>>,
    /// Snapshots carry the real time, so with the test's clock `load` expires all of them early.
    pub has_real_load_clock: Cell<bool>,
    pub(crate) cloud: Arc<Mutex<FakeAws>>,
    /// The `url` of the connection `lake`.
    pub(crate) catalog_url: RefCell<String>,
    /// Kills every running invocation of `load`.
    pub(crate) load_killed: Arc<Notify>,
    pub(crate) ahead: Cell<SignedDuration>,
}

impl TestDeployment {
    /// `pipelines` is the rest of the file. In it, `LAKE` stands for a directory in S3, and `NAMESPACE` for one in a catalog.
    pub async fn new(pipelines: &str) -> Self {
        Self::with_name(format!("t{:x}", fastrand::u64(..) >> 16), pipelines).await
    }

    pub async fn with_name(name: String, pipelines: &str) -> Self {
        let config = lakegate_aws::sdk_defaults()
            .region(Region::new("us-east-1"))
            .endpoint_url(get_stack_setting("/aws"))
            .credentials_provider(SharedCredentialsProvider::new(Credentials::new("test", "test", None, None, "test")))
            .retry_config(RetryConfig::standard().with_max_attempts(4).with_initial_backoff(Duration::from_millis(5)))
            .build();
        aws_sdk_s3::Client::new(&config).create_bucket().bucket(&name).send().await.unwrap();
        let faults = FaultInjector {
            random: fastrand::Rng::with_seed(0),
            one_in: 0,
            kill_countdown: None,
            load_kill_countdown: None,
            injected: Default::default(),
        };
        let cloud = Arc::new(Mutex::new(FakeAws {
            machines: Default::default(),
            executions: Default::default(),
            events: Vec::new(),
            requests: Vec::new(),
            stale_descriptions: Default::default(),
            faults,
        }));
        let (aws, tenant) = (Self::build_clients(&config, &name), Tenant::new().await);
        let env = Self {
            name,
            catalog_url: RefCell::new(tenant.addresses["iceberg"]["url"].as_str().unwrap().into()),
            load_killed: Arc::default(),
            has_real_load_clock: Cell::new(false),
            tenant,
            aws,
            config,
            change_limits: Cell::default(),
            deployment: RefCell::default(),
            cloud,
            ahead: Cell::default(),
        };
        env.deploy_pipelines(pipelines);
        env.put_secrets().await;
        env
    }

    fn build_clients(config: &SdkConfig, name: &str) -> Aws {
        Aws::new(config, name.into(), format!("arn:aws:states:us-east-1:000000000000:stateMachine:lakegate-{name}--"))
    }

    pub fn deploy_pipelines(&self, pipelines: &str) {
        let connections = CONNECTIONS
            .replace("NAME", &self.name)
            .replace("PROJECT", self.tenant.get_address("project"))
            .replace("CATALOG_URL", &self.catalog_url.borrow())
            .replace("GLUE_LOCATION", get_stack_setting("/iceberg/glue/location"))
            .replace("TABLE_BUCKET", get_stack_setting("/iceberg/s3tables/warehouse"));
        let text = format!(
            "version: 1\nname: {}{connections}{}",
            self.name,
            pipelines.replace("LAKE", &format!("s3://{}/lake", self.name)).replace("NAMESPACE", &self.name)
        );
        let deployment = lakegate_config::Document::parse(Path::new("test.yaml"), text)
            .and_then(|source| source.compile_deployment(None));
        let deployment = deployment.unwrap_or_else(|error| panic!("{error}"));
        let compile = |(name, pipeline): (&String, _)| {
            (name.clone(), Arc::new(lakegate_statemachine::compile_machine(&deployment, pipeline)))
        };
        self.lock_fake_aws().machines = deployment.pipelines.iter().map(compile).collect();
        self.deployment.replace(Some(Rc::new(deployment)));
    }

    async fn put_secrets(&self) {
        let tenant = &self.tenant;
        tenant.update_settings(json!({"bigquery": {"upstream": get_stack_setting("/bigquery"), "project": get_stack_setting("/gcp_project")}})).await;
        let mut key: Value =
            serde_json::from_slice(&std::fs::read(get_stack_setting("/gcp_key_file")).unwrap()).unwrap();
        key["token_uri"] = format!("{}/oauth2/shared/token", tenant.get_address("url")).into();
        key["endpoints"] = json!({"bigquery": tenant.get_address("url"), "dataproc": tenant.get_address("url"), "storage": get_stack_setting("/gcs")});
        let ca = std::fs::read_to_string(get_stack_setting("/ca_file")).unwrap();
        let trino = json!({"url": get_stack_setting("/trino/url"), "user": get_stack_setting("/trino/user"), "password": get_stack_setting("/trino/password"), "ca": ca});
        let catalog = &tenant.addresses["iceberg"];
        let lake = json!({"client_id": catalog["client_id"], "client_secret": catalog["client_secret"]});
        for (name, value) in
            [("google", key), ("trino", trino), ("lake", lake), ("lakehouse", tenant.addresses["databricks"].clone())]
        {
            self.put_secret(name, &value.to_string()).await;
        }
        for name in ["slack", "discord"] {
            self.put_secret(name, tenant.get_address(name)).await;
        }
    }

    pub async fn put_secret(&self, connection: &str, value: &str) {
        let (client, name) = (aws_sdk_secretsmanager::Client::new(&self.config), format!("{}/{connection}", self.name));
        if client.create_secret().name(&name).secret_string(value).send().await.is_err() {
            client.put_secret_value().secret_id(&name).secret_string(value).send().await.unwrap();
        }
    }

    pub fn deployment(&self) -> Rc<Deployment> {
        self.deployment.borrow().clone().unwrap()
    }

    pub fn lock_fake_aws(&self) -> MutexGuard<'_, FakeAws> {
        self.cloud.lock().unwrap()
    }

    pub fn now(&self) -> Timestamp {
        Timestamp::now() + self.ahead.get()
    }

    pub fn advance_clock(&self, span: DurationSeconds) {
        self.ahead.set(self.ahead.get() + span.to_signed_duration());
    }

    pub fn set_clock(&self, time: &str) {
        self.ahead.set(time.parse::<Timestamp>().unwrap().duration_since(Timestamp::now()));
    }

    /// Runs `handler` as a fresh function would, unless a fault kills it first.
    pub async fn invoke_handler<T>(
        &self,
        handler: impl AsyncFnOnce(&Invocation, &Deployment) -> Result<T>,
    ) -> Result<T> {
        self.invoke_with_faults(false, handler).await
    }

    /// Like [`Self::invoke_handler`]. With `is_load`, it has the clock and the faults of `load`.
    pub(crate) async fn invoke_with_faults<T>(
        &self,
        is_load: bool,
        handler: impl AsyncFnOnce(&Invocation, &Deployment) -> Result<T>,
    ) -> Result<T> {
        let network = Network {
            cloud: self.cloud.clone(),
            real: self.config.http_client().unwrap(),
            killed: Arc::default(),
            is_load,
        };
        let killed = network.killed.clone();
        let aws = Self::build_clients(
            &self.config.to_builder().http_client(SharedHttpClient::new(network)).build(),
            &self.name,
        );
        let now = if is_load && self.has_real_load_clock.get() { Timestamp::now() } else { self.now() };
        let (invocation, deployment) = (Invocation::new(&aws, now, Duration::from_secs(240)), self.deployment());
        tokio::select! {
            biased;
            () = self.load_killed.notified(), if is_load => Err(Error::unavailable("the function was killed")),
            result = Box::pin(handler(&invocation, &deployment)) => result,
            () = killed.notified() => Err(Error::unavailable("the function was killed")),
        }
    }

    pub async fn poll_once(&self) -> Result<PollOutcome> {
        self.poll_pipeline("p").await
    }

    pub async fn poll_pipeline(&self, name: &str) -> Result<PollOutcome> {
        self.invoke_handler(async |invocation, deployment| {
            let event = lakegate_poll::Event { pipeline: name.into() };
            lakegate_poll::handle_event_with_limits(invocation, deployment, event, self.change_limits.get()).await
        })
        .await
    }

    pub async fn run_timer(&self) -> Result<()> {
        self.invoke_handler(async |invocation, deployment| {
            lakegate_settle::handle_event(invocation, deployment, json!({})).await.map(drop)
        })
        .await
    }

    /// Polls the pipeline `p`, and takes any run that this starts to its end.
    pub async fn poll_and_run(&self) -> Option<Run> {
        let started = match self.poll_once().await.unwrap() {
            PollOutcome::Started(id) => Some(RunId::parse(&id).unwrap()),
            PollOutcome::Fault(error) => panic!("{error}"),
            _ => None,
        };
        self.run_all().await;
        Some(self.load_run(&started?).await)
    }

    /// The error that stops the next poll.
    pub async fn expect_poll_fault(&self) -> Error {
        match self.poll_once().await.unwrap() {
            PollOutcome::Fault(error) => error,
            other => panic!("the poll was {other:?}"),
        }
    }

    /// Records and starts a run for a date.
    pub async fn start_run(&self, pipeline: &str, date: &str) -> RunId {
        self.invoke_handler(async |invocation, deployment| {
            let (metadata, now) = (&deployment.get_pipeline(pipeline)?.metadata, invocation.now());
            let run = Run::new(
                invocation.aws.generate_run_id(pipeline, now, &now.to_string()),
                "test".into(),
                metadata.calendar.parse_period(date, now)?,
                metadata.params.clone(),
                now,
            );
            Ok(records::launch_run(invocation.aws, run).await?.id)
        })
        .await
        .unwrap()
    }

    pub async fn run_pipeline(&self, pipeline: &str, date: &str) -> Run {
        let id = self.start_run(pipeline, date).await;
        self.run_all().await;
        self.load_run(&id).await
    }

    pub async fn try_retry(&self, id: &RunId, from: Option<&str>) -> Result<Retried> {
        self.retry_with(id, &RetryOptions { from: from.map(Into::into), ..Default::default() }).await
    }

    pub async fn retry_with(&self, id: &RunId, options: &RetryOptions) -> Result<Retried> {
        self.invoke_handler(async |invocation, deployment| {
            let destinations = DatabricksDestinations(&invocation.aws.secrets);
            recovery::retry_run(
                &invocation.with_destinations(&destinations),
                deployment.get_pipeline(&id.pipeline)?,
                id,
                options,
            )
            .await
        })
        .await
    }

    pub async fn retry_run(&self, run: &Run, from: Option<&str>) -> Run {
        self.try_retry(&run.id, from).await.unwrap();
        self.run_all().await;
        self.load_run(&run.id).await
    }

    pub async fn accept_change(&self) {
        self.invoke_handler(async |invocation, deployment| {
            recovery::accept_change(invocation, deployment.get_pipeline("p")?).await
        })
        .await
        .unwrap();
        self.run_all().await;
    }

    /// An invocation that no fault is injected into.
    pub fn start_invocation(&self) -> Invocation<'_> {
        Invocation::new(&self.aws, self.now(), Duration::from_secs(240))
    }

    pub async fn resync_pipeline(&self) -> Removal {
        let (deployment, destinations) = (self.deployment(), DatabricksDestinations(&self.aws.secrets));
        recovery::resync_pipeline(
            &self.start_invocation().with_destinations(&destinations),
            &deployment,
            deployment.get_pipeline("p").unwrap(),
        )
        .await
        .unwrap()
        .1
    }

    pub async fn skip_run(&self, id: &RunId) -> Result<Removal> {
        self.invoke_handler(async |invocation, deployment| {
            let destinations = DatabricksDestinations(&invocation.aws.secrets);
            Ok(recovery::skip_run(&invocation.with_destinations(&destinations), deployment, id).await?.1)
        })
        .await
    }

    pub async fn load_run(&self, id: &RunId) -> Run {
        records::load_run(&self.aws, id).await.unwrap()
    }

    pub async fn load_state(&self) -> PipelineState {
        records::load_state(&self.aws, "p").await.unwrap()
    }

    pub async fn list_keys(&self, prefix: &str) -> Vec<String> {
        self.aws
            .objects()
            .list_objects(&self.aws.store.format_url(prefix), usize::MAX)
            .await
            .unwrap()
            .into_iter()
            .map(|object| object.key)
            .collect()
    }

    /// The rows of the Parquet objects among `keys`.
    pub async fn read_rows(&self, keys: impl IntoIterator<Item = String>) -> Vec<Row> {
        let mut lines = Vec::new();
        for key in keys.into_iter().filter(|key| key.ends_with(".parquet")) {
            let file = self.aws.objects().download_object(&self.aws.store.format_url(&key)).await.unwrap();
            lakegate_columnar::text::convert_parquet(file.path(), Format::Jsonl, &mut lines).unwrap();
        }
        serde_json::Deserializer::from_slice(&lines).into_iter().map(Result::unwrap).collect()
    }

    /// The rows that a run archived as Parquet.
    pub async fn read_archived_rows(&self, run: &Run) -> Vec<Row> {
        let path = run
            .find_step_by_id("archive")
            .and_then(|step| step.values.get("path"))
            .unwrap_or_else(|| panic!("nothing was archived: {:?}", run.completion));
        self.read_rows(self.list_keys(&ObjectUrl::parse_s3(&path.to_string()).unwrap().key).await).await
    }

    /// The ids, sorted, of the rows that the next poll delivers.
    pub async fn deliver_next_ids(&self) -> Vec<i64> {
        let Some(run) = self.poll_and_run().await else { return Vec::new() };
        let mut ids: Vec<i64> =
            self.read_archived_rows(&run).await.iter().map(|row| row["id"].as_i64().unwrap()).collect();
        ids.sort_unstable();
        ids
    }
}
