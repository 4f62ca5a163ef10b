//! Step Functions executions.

use std::{cell::OnceCell, time::Duration};

use aws_sdk_sfn::{
    Client,
    types::{ExecutionStatus, StateMachineStatus},
};
use aws_types::SdkConfig;
use lakegate_core::{Error, ErrorKind, Result, arn::Arn};
use lakegate_state::run::Run;

use crate::error::convert_sdk_error;

const REREAD_DELAYS_MILLIS: [u64; 5] = [100, 200, 400, 800, 1600];

/// The Step Functions client for one deployment's state machines.
pub struct Executions {
    config: SdkConfig,
    client: OnceCell<Client>,
    machines: String,
}

/// The status of an execution.
pub enum ExecutionState {
    Missing,
    Running,
    Ended(EndedExecution),
}

/// An execution that is no longer running.
pub struct EndedExecution {
    /// `None` if it succeeded.
    pub error: Option<Error>,
    pub execution: lakegate_state::task::Execution,
}

impl Executions {
    /// The id of the deployment's account.
    pub fn get_account(&self) -> Option<&str> {
        lakegate_core::arn::Arn::parse(&self.machines).map(|arn| arn.account)
    }

    pub(crate) fn new(config: &SdkConfig, machines: String) -> Self {
        Self { config: config.clone(), client: OnceCell::new(), machines }
    }

    fn client(&self) -> &Client {
        self.client.get_or_init(|| Client::new(&self.config))
    }

    /// The ARN of the pipeline's execution `name`.
    pub fn format_arn(&self, pipeline: &str, name: &str) -> String {
        format!("{}{pipeline}:{name}", self.machines.replacen(":stateMachine:", ":execution:", 1))
    }

    /// The pipeline and the execution's name, if the ARN is of this deployment.
    pub fn parse_arn<'a>(&self, arn: &'a str) -> Option<(&'a str, &'a str)> {
        arn.strip_prefix(self.format_arn("", "").trim_end_matches(':'))?.split_once(':')
    }

    /// The console page of the execution that owns `run`, or its ARN in a partition without a public console.
    pub fn format_console_url(&self, run: &Run) -> String {
        self.format_url(&run.id.pipeline, &run.owner)
    }

    /// Like [`Self::format_console_url`], for the pipeline's execution `name`.
    pub fn format_url(&self, pipeline: &str, name: &str) -> String {
        format_execution_url(&self.format_arn(pipeline, name))
    }

    /// Starts the execution that owns `run`. Starting it twice starts it once.
    pub async fn start_execution(&self, run: &Run) -> Result<()> {
        let input = serde_json::json!({"run": run.id.id}).to_string();
        let machine = format!("{}{}", self.machines, run.id.pipeline);
        match self.client().start_execution().state_machine_arn(&machine).name(&run.owner).input(input).send().await {
            Err(error) if !error.as_service_error().is_some_and(|error| error.is_execution_already_exists()) => {
                let error = convert_sdk_error(&format!("start {machine}"), &error);
                Err(if error.kind == ErrorKind::NotFound { error.with_fix("run `lakegate deploy`") } else { error })
            }
            _ => Ok(()),
        }
    }

    /// Whether the pipeline's state machine exists and is not being deleted.
    pub async fn has_state_machine(&self, pipeline: &str) -> Result<bool> {
        Ok(self.get_machine_creation_time(pipeline).await?.is_some())
    }

    /// When the pipeline's state machine was created, unless it is missing or being deleted.
    pub async fn get_machine_creation_time(&self, pipeline: &str) -> Result<Option<jiff::Timestamp>> {
        let machine = format!("{}{pipeline}", self.machines);
        match self.client().describe_state_machine().state_machine_arn(&machine).send().await {
            Ok(response) => Ok((response.status != Some(StateMachineStatus::Deleting))
                .then(|| jiff::Timestamp::from_second(response.creation_date.secs()).unwrap_or_default())),
            Err(error) if error.as_service_error().is_some_and(|error| error.is_state_machine_does_not_exist()) => {
                Ok(None)
            }
            Err(error) => Err(convert_sdk_error(&format!("describe {machine}"), &error)),
        }
    }

    /// Stops the execution that owns `run`, if it is running.
    pub async fn stop_execution(&self, run: &Run) -> Result<()> {
        if matches!(self.get_status(&run.id.pipeline, &run.owner).await?, ExecutionState::Running) {
            let request = self.client().stop_execution().execution_arn(self.format_arn(&run.id.pipeline, &run.owner));
            request.send().await.map_err(|error| convert_sdk_error(&format!("stop {}", run.id), &error))?;
        }
        Ok(())
    }

    /// The status of the pipeline's execution `name`.
    pub async fn get_status(&self, pipeline: &str, name: &str) -> Result<ExecutionState> {
        self.get_consistent_status(pipeline, name, None).await
    }

    /// DescribeExecution is eventually consistent, so this repeats it while the response is incomplete or predates the
    /// status event that ended redrive number `ended_redrive`. Fails with a transient error if it stays so.
    pub async fn get_consistent_status(
        &self,
        pipeline: &str,
        name: &str,
        ended_redrive: Option<u32>,
    ) -> Result<ExecutionState> {
        let mut delays = REREAD_DELAYS_MILLIS.into_iter();
        loop {
            if let Some(state) = self.describe_execution(pipeline, name, ended_redrive).await? {
                return Ok(state);
            }
            let delay = delays.next().ok_or_else(|| {
                Error::unavailable(format!("Step Functions does not yet report how the execution {name} ended"))
            })?;
            tokio::time::sleep(Duration::from_millis(delay)).await;
        }
    }

    /// `None` if the response is stale.
    async fn describe_execution(
        &self,
        pipeline: &str,
        name: &str,
        ended_redrive: Option<u32>,
    ) -> Result<Option<ExecutionState>> {
        let response =
            match self.client().describe_execution().execution_arn(self.format_arn(pipeline, name)).send().await {
                Ok(response) => response,
                Err(error) if error.as_service_error().is_some_and(|error| error.is_execution_does_not_exist()) => {
                    return Ok(ended_redrive.is_none().then_some(ExecutionState::Missing));
                }
                Err(error) => return Err(convert_sdk_error(&format!("describe the execution {name}"), &error)),
            };
        let redrives = response.redrive_count.unwrap_or_default().unsigned_abs();
        let error = match response.status {
            _ if Some(redrives) < ended_redrive => return Ok(None),
            ExecutionStatus::Succeeded => None,
            ExecutionStatus::Failed => match response.error().filter(|name| !name.is_empty()) {
                Some(error_name) => Some(parse_task_error(error_name, response.cause().unwrap_or_default())),
                None => return Ok(None),
            },
            ExecutionStatus::TimedOut => Some(ErrorKind::TimedOut.with_message("the execution timed out")),
            ExecutionStatus::Aborted => Some(ErrorKind::Aborted.with_message("someone stopped the execution")),
            _ => return Ok((Some(redrives) > ended_redrive).then_some(ExecutionState::Running)),
        };
        let execution = lakegate_state::task::Execution {
            name: name.into(),
            started: jiff::Timestamp::from_second(response.start_date.secs()).unwrap_or_default(),
            redrives,
            input: response.input().and_then(|input| serde_json::from_str(input).ok()).unwrap_or_default(),
        };
        Ok(Some(ExecutionState::Ended(EndedExecution { error, execution })))
    }
}

fn format_execution_url(arn: &str) -> String {
    let Some(Arn { partition, region, .. }) = Arn::parse(arn) else { return arn.into() };
    let domain = match partition {
        "aws" => "aws.amazon.com",
        "aws-us-gov" => "amazonaws-us-gov.com",
        "aws-cn" => "amazonaws.cn",
        "aws-eusc" => "amazonaws-eusc.eu",
        _ => return arn.into(),
    };
    format!("https://{region}.console.{domain}/states/home?region={region}#/v2/executions/details/{arn}")
}

/// The error that a failed execution reports: one of our tasks', or the platform's.
fn parse_task_error(name: &str, cause: &str) -> Error {
    let detail: serde_json::Value = serde_json::from_str(cause).unwrap_or_default();
    let text = detail["errorMessage"].as_str().unwrap_or(cause);
    match (ErrorKind::from_name(name), text.rsplit_once("\nFix: ")) {
        (Some(kind), Some((message, fix))) => kind.with_message(message).with_fix(fix),
        (Some(kind), None) => kind.with_message(text),
        (None, _) if name == "Runtime.OutOfMemory" => Error::internal(format!("{name}: {text}"))
            .with_fix("give the function more under `memory:`, deploy, and retry"),
        // The next attempt has an empty history, and reattaches to the jobs that are running.
        (None, _) if name == "States.Runtime" && text.contains("maximum number of history events") => {
            Error::unavailable(format!("{name}: {text}"))
        }
        (None, _) if ["Lambda.", "Sandbox.", "Runtime."].iter().any(|source| name.starts_with(source)) => {
            Error::unavailable(format!("{name}: {text}"))
        }
        (None, _) => Error::internal(format!("{name}: {text}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_error_survives_step_functions() {
        let error = ErrorKind::QualityBreach.with_message("first\nsecond").with_fix("load the data");
        let cause = serde_json::json!({"errorMessage": error.to_string()}).to_string();
        assert_eq!(parse_task_error(&error.kind.name(), &cause), error);
    }

    #[test]
    fn platform_errors_are_transient_except_for_memory() {
        let names = ["Lambda.ServiceException", "Sandbox.Timedout", "Runtime.OutOfMemory", "States.Runtime"];
        assert_eq!(names.map(|name| parse_task_error(name, "cause").kind.is_transient()), [true, true, false, false]);
    }

    #[test]
    fn console_url_is_in_the_partition_of_the_execution() {
        for (partition, expected_prefix) in [
            ("aws", "https://r.console.aws.amazon.com/"),
            ("aws-us-gov", "https://r.console.amazonaws-us-gov.com/"),
            ("aws-cn", "https://r.console.amazonaws.cn/"),
            ("aws-iso", "arn:aws-iso:"),
        ] {
            let url = format_execution_url(&format!("arn:{partition}:states:r:1:execution:machine:name"));
            assert!(url.starts_with(expected_prefix), "{url}");
        }
    }
}
