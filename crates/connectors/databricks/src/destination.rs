//! A directory in a volume or in DBFS, as a destination.

use async_trait::async_trait;
use lakegate_aws::SecretStore;
use lakegate_config::file::Connection;
use lakegate_connector::destination::{BatchDestination, DestinationFactory, PartContent, SUCCESS_MARKER};
use lakegate_core::{Error, Result, location::WorkspacePath};

use crate::Workspace;

/// Opens directories in Databricks workspaces.
pub struct DatabricksDestinations<'a>(pub &'a SecretStore);

struct WorkspaceDirectory(Workspace, WorkspacePath);

#[async_trait(?Send)]
impl DestinationFactory for DatabricksDestinations<'_> {
    async fn open_destination(&self, connection: &Connection, directory: &str) -> Result<Box<dyn BatchDestination>> {
        let Connection::Databricks(connection) = connection else {
            return Err(Error::internal(format!("a {} connection holds no files", connection.kind())));
        };
        Ok(Box::new(WorkspaceDirectory(Workspace::open(self.0, connection).await?, WorkspacePath::parse(directory)?)))
    }
}

#[async_trait(?Send)]
impl BatchDestination for WorkspaceDirectory {
    async fn write_part(&self, name: &str, part: &dyn PartContent) -> Result<()> {
        self.0.upload_file(part.download_file().await?.path(), &self.1.join(name)).await
    }

    async fn commit_batch(&self) -> Result<()> {
        self.0.upload_file(tempfile::NamedTempFile::new()?.path(), &self.1.join(SUCCESS_MARKER)).await
    }

    async fn delete_file(&self, name: &str) -> Result<()> {
        self.0.delete_file(&self.1.join(name)).await
    }

    async fn has_file(&self, name: &str) -> Result<bool> {
        self.0.get_file_size(&self.1.join(name)).await.map(|_| true)
    }
}
