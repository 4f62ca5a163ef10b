//! An S3 prefix, as a destination.

use async_trait::async_trait;
use lakegate_connector::destination::{BatchDestination, PartContent, SUCCESS_MARKER};
use lakegate_core::{Result, location::ObjectUrl};

use crate::{ObjectStore, Upload};

/// The objects under one prefix.
pub struct S3Destination<'a> {
    pub objects: &'a ObjectStore,
    pub prefix: ObjectUrl,
}

#[async_trait(?Send)]
impl BatchDestination for S3Destination<'_> {
    async fn write_part(&self, name: &str, part: &dyn PartContent) -> Result<()> {
        let url = self.prefix.join(name);
        let byte_count = match part.find_stored_object() {
            Some((source, byte_count)) => self.objects.copy_object(&source, &url).await.map(|()| byte_count)?,
            None => Upload::new(self.objects, url.clone()).send_file(part.download_file().await?.reopen()?).await?,
        };
        self.objects.verify_size(&url, byte_count).await
    }

    async fn commit_batch(&self) -> Result<()> {
        self.objects.put_object(&self.prefix.join(SUCCESS_MARKER), Default::default()).await
    }

    async fn delete_file(&self, name: &str) -> Result<()> {
        self.objects.delete_object(&self.prefix.join(name)).await
    }

    async fn has_file(&self, name: &str) -> Result<bool> {
        Ok(self.objects.head_object(&self.prefix.join(name)).await?.is_some())
    }
}
