//! The deployment in the user's AWS account. Its resources are found by name, so there is no state to keep locally.

use std::time::Duration;

use aws_config::{BehaviorVersion, Region};
use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use lakegate_aws::{Aws, Functions, SdkConfig};
use lakegate_config::deployment::{Deployment, Pipeline};
use lakegate_config::difference::Difference;
use lakegate_core::error::Cause;
use lakegate_core::{Error, ErrorKind, Result, error::format_error_chain};
use lakegate_runtime::{Invocation, records};
use lakegate_state::{
    keys,
    run::{Run, RunId},
};

use crate::{deployed::FileState, inspect::load_latest_runs};

/// A compiled deployment, with clients for the account that hosts it.
pub struct DeploymentClient {
    /// The deployed definition if `is_deployed`, and otherwise the file's.
    pub deployment: Deployment,
    pub is_deployed: bool,
    /// The file's definition, if [`Self::connect_deployed`] found a valid one, and how it differs from the deployed one.
    pub local: Option<Deployment>,
    pub differences: Vec<Difference>,
    pub file_state: FileState,
    pub aws: Aws,
    pub functions: Functions,
    pub region: String,
}

/// The caller's AWS settings, in `region` if that is given.
pub async fn load_aws_config(region: Option<String>) -> Result<SdkConfig> {
    let mut loader = aws_config::defaults(BehaviorVersion::latest()).http_client(lakegate_aws::http_client());
    if let Some(region) = region {
        loader = loader.region(Region::new(region));
    }
    let config = loader.load().await;
    if config.region().is_none() {
        let error = Error::invalid("no AWS region is set")
            .with_fix("set AWS_REGION or AWS_PROFILE, or give the environment a `region`");
        return Err(Error { cause: Some(Cause::MissingCredentials), ..error });
    }
    Ok(config)
}

impl DeploymentClient {
    /// A client for the resources that `aws` reaches in `region`.
    pub fn new(deployment: Deployment, aws: Aws, region: String) -> Self {
        let (functions, file_state) = (Functions::new(aws.config()), FileState::default());
        Self {
            deployment,
            is_deployed: false,
            local: None,
            differences: Vec::new(),
            file_state,
            aws,
            functions,
            region,
        }
    }

    /// A client that sends nothing to AWS.
    pub fn create_offline(deployment: Deployment) -> Self {
        let aws = Aws::new(&lakegate_aws::build_offline_config(), deployment.format_prefix(), String::new());
        Self::new(deployment, aws, String::new())
    }

    /// Resolves the caller's credentials, account and region.
    pub async fn connect(deployment: Deployment) -> Result<Self> {
        let config = load_aws_config(deployment.hosting.region.clone()).await?;
        let region = config.region().map(ToString::to_string).unwrap_or_default();
        let identity = aws_sdk_sts::Client::new(&config).get_caller_identity().send().await.map_err(|error| {
            ErrorKind::AccessDenied
                .with_message(format!(
                    "cannot sign in to AWS: {}",
                    lakegate_core::truncate_text(&format_error_chain(&error), 400)
                ))
                .with_fix("set AWS_PROFILE or the AWS_ACCESS_KEY_ID variables, or run `aws sso login`")
        })?;
        let account = identity.account().unwrap_or_default();
        if let Some(expected) = deployment.hosting.account.as_ref().filter(|expected| *expected != account) {
            return Err(Error::invalid(format!(
                "this environment belongs in account {expected}, and your credentials are for {account}"
            ))
            .with_fix("choose another AWS_PROFILE or --env"));
        }
        let partition = identity.arn().and_then(|arn| arn.split(':').nth(1)).unwrap_or("aws");
        let aws = Aws::new(
            &config,
            deployment.format_bucket_name(account, &region),
            deployment.format_machine_arn_prefix(partition, &region, account),
        );
        Ok(Self::new(deployment, aws, region))
    }

    /// Runs `command` with an invocation that can reach every destination.
    pub async fn invoke_command<T>(&self, command: impl AsyncFnOnce(&Invocation) -> Result<T>) -> Result<T> {
        let destinations = lakegate_databricks::DatabricksDestinations(&self.aws.secrets);
        let invocation = Invocation::new(&self.aws, Timestamp::now(), Duration::from_secs(300));
        command(&invocation.with_destinations(&destinations)).await.map_err(|error| self.explain_missing_bucket(error))
    }

    /// Runs that have a marker: going, unsettled, or waiting to be tried again. Newest first.
    pub async fn load_open_runs(&self) -> Result<Vec<Run>> {
        let markers = records::list_open_runs(&self.aws).await.map_err(|error| self.explain_missing_bucket(error))?;
        let mut ids: Vec<RunId> = markers.into_iter().map(|(id, ..)| id).collect();
        ids.dedup();
        let reads = futures::stream::iter(ids)
            .map(async |id| self.aws.store.get_record::<Run>(&keys::format_run_key(&id)).await);
        let mut runs: Vec<Run> = reads.buffered(16).try_collect::<Vec<_>>().await?.into_iter().flatten().collect();
        runs.sort_by_key(|run| std::cmp::Reverse(run.created));
        Ok(runs)
    }

    /// Says what a missing work bucket means.
    pub fn explain_missing_bucket(&self, error: Error) -> Error {
        if error.cause != Some(Cause::MissingBucket) {
            return error;
        }
        ErrorKind::NotFound
            .with_message(format!(
                "`{}` is not deployed in this account and region: there is no bucket {}",
                self.deployment.name, self.aws.store.bucket
            ))
            .with_fix(format!(
                "run `{}`, or check AWS_PROFILE and AWS_REGION",
                self.deployment.format_command("deploy")
            ))
    }

    /// `PIPELINE/ID`, or a pipeline's current or latest run.
    pub async fn resolve_run(&self, name: &str) -> Result<(&Pipeline, RunId)> {
        if let Some(mut id) = RunId::parse(name) {
            // Alerts from before a rename have the former name.
            while !self.deployment.pipelines.contains_key(&id.pipeline)
                && let Ok(Some((_, Some(successor)))) =
                    lakegate_runtime::renaming::inspect_state(&self.aws, &id.pipeline).await
            {
                id.pipeline = successor;
            }
            return Ok((self.deployment.get_pipeline(&id.pipeline)?, id));
        }
        let pipeline = self
            .deployment
            .get_pipeline(name)
            .map_err(|error| error.with_fix("write PIPELINE/ID as `lakegate runs` lists it, or a pipeline's name"))?;
        if let Some(claim) =
            records::load_state(&self.aws, name).await.map_err(|error| self.explain_missing_bucket(error))?.claim
        {
            return Ok((pipeline, claim.id));
        }
        // The run that `status` and `runs` show first.
        let latest = load_latest_runs(self, name, &self.load_open_runs().await?, 1).await?;
        let id = latest.first().and_then(|row| RunId::parse(&row.run));
        Ok((pipeline, id.ok_or_else(|| ErrorKind::NotFound.with_message(format!("`{name}` has no runs yet")))?))
    }
}
