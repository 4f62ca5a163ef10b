//! Work that goes on in an outside service while no function is running: a job, a batch or a statement.

use async_trait::async_trait;
use lakegate_core::{Error, Result};

/// The service's reference to a job or a statement.
#[derive(Clone, Debug, PartialEq)]
pub struct OperationHandle {
    pub id: String,
    /// A page where people can see it.
    pub url: Option<String>,
}

/// What a service reports about an operation.
#[derive(Clone, Debug, PartialEq)]
pub enum OperationStatus {
    Running,
    /// The service's own success state, and no other.
    Succeeded,
    /// It has ended for good, without success.
    Failed(Error),
}

/// Follows and cancels the operations of a service.
#[async_trait(?Send)]
pub trait OperationService {
    /// Its status, and its page if that is now known.
    async fn poll_status(&self, id: &str) -> Result<(OperationStatus, Option<String>)>;

    /// Asks for it to be stopped. That takes effect later, or not at all if it ends first.
    async fn cancel_operation(&self, id: &str) -> Result<()>;
}

/// Submits operations of one type.
#[async_trait(?Send)]
pub trait OperationSubmitter<Request>: OperationService {
    /// Whether a second submission with one token starts nothing new.
    fn is_idempotent(&self) -> bool {
        true
    }

    async fn submit_operation(&self, request: &Request, token: &str) -> Result<OperationHandle>;
}
