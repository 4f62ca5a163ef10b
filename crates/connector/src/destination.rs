//! The interface of a destination of batches.

use async_trait::async_trait;
use lakegate_config::file::Connection;
use lakegate_core::{Result, location::ObjectUrl};
use tempfile::NamedTempFile;

/// The empty file that marks a directory as complete.
pub const SUCCESS_MARKER: &str = "_SUCCESS";

/// One run's directory in a destination. Every method is idempotent.
#[async_trait(?Send)]
pub trait BatchDestination {
    /// Stores `part` as the file `name`, and verifies its size.
    async fn write_part(&self, name: &str, part: &dyn PartContent) -> Result<()>;

    /// Marks the written parts as complete, by writing [`SUCCESS_MARKER`].
    async fn commit_batch(&self) -> Result<()>;

    /// Deletes the file `name`. Succeeds if it is missing.
    async fn delete_file(&self, name: &str) -> Result<()>;

    /// Whether the file `name` exists.
    async fn has_file(&self, name: &str) -> Result<bool>;
}

/// One part of a batch, in the destination's format.
#[async_trait(?Send)]
pub trait PartContent {
    /// The S3 object that already has these bytes, and its size.
    fn find_stored_object(&self) -> Option<(ObjectUrl, u64)>;

    /// The bytes on local disk.
    async fn download_file(&self) -> Result<NamedTempFile>;
}

/// Opens the destinations that need a connection. An entry point supplies it, so that the runtime links no vendor.
#[async_trait(?Send)]
pub trait DestinationFactory {
    /// The destination at `directory` of `connection`.
    async fn open_destination(&self, connection: &Connection, directory: &str) -> Result<Box<dyn BatchDestination>>;
}
