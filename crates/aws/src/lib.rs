//! AWS as Lakegate uses it: records in the work bucket, files, secrets, executions and events.

mod config;
mod destination;
mod error;
mod executions;
mod functions;
mod objects;
mod secrets;
mod signing;
mod stacks;
mod store;
mod topics;
mod upload;

use aws_sdk_eventbridge::types::PutEventsRequestEntry;
pub use aws_types::SdkConfig;
pub use config::{build_offline_config, http_client, lambda_config, sdk_defaults};
pub use destination::S3Destination;
pub use error::convert_sdk_error;
pub use executions::{EndedExecution, ExecutionState, Executions};
pub use functions::Functions;
use lakegate_core::{Error, Result};
use lakegate_state::run::RunId;
pub use objects::{ObjectMetadata, ObjectStore, StorageAccess};
pub use secrets::SecretStore;
pub use signing::SignedEndpoint;
pub use stacks::{Stack, Stacks};
pub use store::{RecordStore, Retirement, Versioned};
pub use upload::Upload;

/// The AWS clients of one deployment.
pub struct Aws {
    config: SdkConfig,
    pub store: RecordStore,
    pub secrets: SecretStore,
    pub executions: Executions,
}

impl Aws {
    /// `machines` is the ARN of a pipeline's state machine, less the pipeline's name.
    pub fn new(config: &SdkConfig, bucket: String, machines: String) -> Self {
        Self {
            store: RecordStore::new(ObjectStore::new(config), bucket),
            secrets: SecretStore::new(config),
            executions: Executions::new(config, machines),
            config: config.clone(),
        }
    }

    /// A run id that no other deployment gives: the work bucket's name has the account and the region in it.
    pub fn generate_run_id(&self, pipeline: &str, time: jiff::Timestamp, origin: &str) -> RunId {
        RunId::new(&self.store.bucket, pipeline, time, origin)
    }

    /// Starts the names of the pipeline's replication slots, and of no other's in any deployment, account or region.
    pub fn format_slot_prefix(&self, pipeline: &str) -> String {
        format!("lakegate_{}_", &lakegate_core::compute_digest(&[&self.store.bucket, pipeline])[..12])
    }

    /// The settings of the clients.
    pub fn config(&self) -> &SdkConfig {
        &self.config
    }

    /// The S3 client.
    pub fn objects(&self) -> &ObjectStore {
        &self.store.objects
    }

    /// Publishes an event on the default EventBridge bus.
    pub async fn put_event(&self, detail_type: &str, detail: &serde_json::Value) -> Result<()> {
        let entry =
            PutEventsRequestEntry::builder().source("lakegate").detail_type(detail_type).detail(detail.to_string());
        let request = aws_sdk_eventbridge::Client::new(&self.config).put_events().entries(entry.build());
        let response = request.send().await.map_err(|error| convert_sdk_error("publish an event", &error))?;
        // A rejected entry comes back inside a 200.
        match response.entries().iter().find_map(|entry| entry.error_code()) {
            Some(code) => Err(Error::unavailable(format!("EventBridge rejected an event: {code}"))),
            None => Ok(()),
        }
    }
}
