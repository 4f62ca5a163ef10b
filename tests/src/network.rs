//! Stands between a handler and AWS. S3 and Secrets Manager requests go on to the emulator; executions and events
//! are kept here, so that a test decides when each runs and ends. Any request can be made to fail.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, Mutex},
};

use aws_smithy_runtime_api::client::{
    http::{
        HttpClient, HttpConnector, HttpConnectorFuture, HttpConnectorSettings, SharedHttpClient, SharedHttpConnector,
    },
    orchestrator::{HttpRequest, HttpResponse},
    result::ConnectorError,
    runtime_components::RuntimeComponents,
};
use indexmap::IndexMap;
use lakegate_core::arn::Arn;
use serde_json::{Value, json};
use tokio::sync::Notify;

/// An error as Step Functions reports it.
#[derive(Clone, Debug)]
pub struct StateError {
    pub name: String,
    pub cause: String,
}

impl From<lakegate_core::Error> for StateError {
    fn from(error: lakegate_core::Error) -> Self {
        Self { name: error.kind.name(), cause: json!({"errorMessage": error.to_string()}).to_string() }
    }
}

#[derive(Clone, Debug)]
pub struct Execution {
    pub pipeline: String,
    pub name: String,
    pub input: Value,
    pub status: &'static str,
    pub error: Option<StateError>,
    /// The length of its history, which a Redrive continues.
    pub event_count: usize,
    pub redrives: u32,
    /// The state machine as it was when the execution started.
    pub definition: Arc<Value>,
    /// The name and the input of the state that a Redrive resumes at.
    pub failed_state: Option<(String, Value)>,
}

/// `load` sends this many times as many requests as other functions do, so its fault rate is divided by it.
const LOAD_REQUEST_FACTOR: u32 = 12;

/// Injects a fault into one request in `one_in`, and counts them.
#[derive(Debug)]
pub struct FaultInjector {
    pub random: fastrand::Rng,
    pub one_in: u32,
    /// The kill points to pass before one certain kill. There is one before each request and one after each write.
    pub kill_countdown: Option<u32>,
    /// The same for the side effects of `load`: after each write to S3, and before and after each one to the catalog.
    pub load_kill_countdown: Option<u32>,
    pub injected: BTreeMap<String, u32>,
}

impl FaultInjector {
    pub fn count_fault(&mut self, kind: &str) {
        *self.injected.entry(kind.into()).or_default() += 1;
    }

    pub fn count_all(&self) -> u32 {
        self.injected.values().sum()
    }

    /// Whether a fault of this kind happens now.
    pub fn should_inject_fault(&mut self, kind: &str, one_in: u32) -> bool {
        let strikes = self.one_in > 0 && self.random.u32(..one_in) == 0;
        if strikes {
            self.count_fault(kind);
        }
        strikes
    }

    /// Passes one kill point of the countdown that `is_load` selects, and returns whether that has run out.
    pub(crate) fn is_kill_due(&mut self, kind: &str, is_load: bool) -> bool {
        let countdown = if is_load { &mut self.load_kill_countdown } else { &mut self.kill_countdown };
        let is_due = *countdown == Some(0);
        *countdown = countdown.and_then(|count| count.checked_sub(1));
        if is_due {
            self.count_fault(kind);
        }
        is_due
    }
}

#[derive(Debug)]
pub struct FakeAws {
    /// The compiled state machines, by pipeline.
    pub machines: BTreeMap<String, Arc<Value>>,
    /// By ARN.
    pub executions: IndexMap<String, Execution>,
    pub events: Vec<Value>,
    /// The method and path of each S3 request.
    pub requests: Vec<String>,
    /// DescribeExecution is eventually consistent: each entry replaces fields of one response.
    pub stale_descriptions: VecDeque<Value>,
    pub faults: FaultInjector,
}

impl FakeAws {
    fn handle_request(&mut self, target: &str, region: &str, body: &Value) -> Option<(u16, Value)> {
        let text = |key: &str| body[key].as_str().unwrap_or_default();
        Some(match target.rsplit('.').next()? {
            "StartExecution" => {
                let arn =
                    format!("{}:{}", text("stateMachineArn").replace(":stateMachine:", ":execution:"), text("name"));
                let pipeline: String = text("stateMachineArn").rsplit("--").next()?.into();
                let input = serde_json::from_str(text("input")).ok()?;
                let new = Execution {
                    definition: self.machines[&pipeline].clone(),
                    pipeline,
                    name: text("name").into(),
                    input,
                    status: "RUNNING",
                    error: None,
                    event_count: 0,
                    redrives: 0,
                    failed_state: None,
                };
                match self.executions.entry(arn.clone()).or_insert(new).status {
                    "RUNNING" => (200, json!({"executionArn": arn, "startDate": 0})),
                    _ => (400, json!({"__type": "ExecutionAlreadyExists"})),
                }
            }
            "DescribeExecution" => match self.executions.get(text("executionArn")) {
                None => (400, json!({"__type": "ExecutionDoesNotExist"})),
                Some(execution) => {
                    let error = execution.error.as_ref();
                    let mut response = json!({
                        "executionArn": text("executionArn"), "stateMachineArn": "", "startDate": 0, "status": execution.status,
                        "input": execution.input.to_string(), "redriveCount": execution.redrives,
                        "error": error.map(|error| &error.name), "cause": error.map(|error| &error.cause),
                    });
                    if let Some(Value::Object(fields)) = self.stale_descriptions.pop_front() {
                        response.as_object_mut()?.extend(fields);
                    }
                    (200, response)
                }
            },
            "DescribeStateMachine" if self.machines.contains_key(text("stateMachineArn").rsplit("--").next()?) => (
                200,
                json!({"stateMachineArn": "", "name": "", "definition": "", "roleArn": "", "type": "STANDARD", "creationDate": 0, "status": "ACTIVE"}),
            ),
            "DescribeStateMachine" => (400, json!({"__type": "StateMachineDoesNotExist"})),
            "GetSecretValue" if Arn::parse(text("SecretId")).is_some_and(|arn| arn.region != region) => {
                (400, json!({"__type": "ResourceNotFoundException"}))
            }
            "PutEvents" => {
                self.events.push(serde_json::from_str(body["Entries"][0]["Detail"].as_str()?).ok()?);
                (200, json!({"FailedEntryCount": 0, "Entries": [{"EventId": "1"}]}))
            }
            _ => return None,
        })
    }
}

/// One invocation's network.
#[derive(Clone, Debug)]
pub struct Network {
    pub cloud: Arc<Mutex<FakeAws>>,
    pub real: SharedHttpClient,
    /// Notified when the invocation is to die at once.
    pub killed: Arc<Notify>,
    pub is_load: bool,
}

impl HttpClient for Network {
    fn http_connector(&self, settings: &HttpConnectorSettings, components: &RuntimeComponents) -> SharedHttpConnector {
        SharedHttpConnector::new(Wire { network: self.clone(), real: self.real.http_connector(settings, components) })
    }
}

#[derive(Clone, Debug)]
struct Wire {
    network: Network,
    real: SharedHttpConnector,
}

impl Wire {
    async fn forward_request(self, request: HttpRequest) -> Result<HttpResponse, ConnectorError> {
        let (cloud, is_load) = (&self.network.cloud, self.network.is_load);
        let strikes = |kind: &str| {
            let faults = &mut cloud.lock().unwrap().faults;
            faults.should_inject_fault(kind, faults.one_in.max(1) * if is_load { LOAD_REQUEST_FACTOR } else { 1 })
        };
        let should_kill = |kind: &str| {
            let is_due = cloud.lock().unwrap().faults.is_kill_due(kind, false);
            is_due || strikes(kind)
        };
        let die = async || {
            self.network.killed.notify_one();
            std::future::pending().await
        };
        let target = request.headers().get("x-amz-target").unwrap_or_default().to_owned();
        let writes = matches!(request.method(), "PUT" | "DELETE") || target.contains("Start") || target.contains("Put");
        let is_s3_write = target.is_empty() && !matches!(request.method(), "GET" | "HEAD");
        if should_kill("killed before a request") {
            return die().await;
        }
        let body = request.body().bytes().and_then(|body| serde_json::from_slice(body).ok()).unwrap_or_default();
        // The signature's scope is KEY/DATE/REGION/SERVICE.
        let region = request.headers().get("authorization").and_then(|header| header.split('/').nth(2));
        let answer = cloud.lock().unwrap().handle_request(&target, region.unwrap_or_default(), &body);
        let response = match answer {
            Some((status, body)) => HttpResponse::new(status.try_into().unwrap(), body.to_string().into()),
            None => {
                if target.is_empty() {
                    cloud.lock().unwrap().requests.push(format!("{} {}", request.method(), request.uri()));
                }
                self.real.call(request).await?
            }
        };
        if writes && should_kill("killed after a write") {
            return die().await;
        }
        if is_load && is_s3_write && cloud.lock().unwrap().faults.is_kill_due("load killed after a write", true) {
            return die().await;
        }
        if writes && strikes("response to a write lost") {
            return Err(ConnectorError::io(std::io::Error::from(std::io::ErrorKind::ConnectionReset).into()));
        }
        Ok(response)
    }
}

impl HttpConnector for Wire {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        HttpConnectorFuture::new(self.clone().forward_request(request))
    }
}
