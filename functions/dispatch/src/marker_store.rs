//! The bucket that a `new_object` trigger watches.

use jiff::Timestamp;
use lakegate_aws::{Aws, ObjectStore};
use lakegate_config::{
    deployment::Deployment,
    file::{Connection, NewObject},
    marker::{MarkerPattern, PatternMatch},
};
use lakegate_core::{Error, Result, location::ObjectUrl};
use lakegate_google::Google;

enum Client<'a> {
    S3(&'a ObjectStore),
    Google(Box<Google>),
}

/// A pattern, with a client for its bucket.
pub struct MarkerStore<'a> {
    pub pattern: MarkerPattern,
    client: Client<'a>,
}

impl<'a> MarkerStore<'a> {
    /// Parses the pattern of `trigger`, and opens its connection.
    pub async fn open(aws: &'a Aws, deployment: &Deployment, trigger: &NewObject) -> Result<Self> {
        let client = match trigger.connection.as_ref().map(|name| deployment.connections.get(name)) {
            None => Client::S3(aws.objects()),
            Some(Some(Connection::Gcp(gcp))) => Client::Google(Box::new(Google::open(&aws.secrets, gcp).await?)),
            Some(_) => return Err(Error::internal("the connection of `new_object` is not of type gcp")),
        };
        Ok(Self { pattern: MarkerPattern::parse(&trigger.pattern)?, client })
    }

    /// The URL of the marker or prefix `matched`.
    pub fn format_url(&self, matched: &PatternMatch) -> ObjectUrl {
        ObjectUrl { key: matched.key.clone(), ..self.pattern.bucket.clone() }
    }

    /// The entries one level below `parent` that match the pattern, oldest first.
    pub async fn list_matches(&self, parent: &PatternMatch) -> Result<Vec<PatternMatch>> {
        let (prefix, mut matches) = (self.format_url(parent), Vec::new());
        let add_entry = |entry: &str| matches.extend(self.pattern.match_entry(parent, entry));
        match &self.client {
            Client::S3(objects) => objects.visit_entries(&prefix, add_entry).await?,
            Client::Google(google) => google.visit_entries(&prefix, add_entry).await?,
        }
        matches.sort_by_cached_key(PatternMatch::compute_range);
        Ok(matches)
    }

    /// When `marker` was written, or `None` if it does not exist.
    pub async fn get_write_time(&self, marker: &PatternMatch) -> Result<Option<Timestamp>> {
        let url = self.format_url(marker);
        match &self.client {
            Client::S3(objects) => Ok(objects.head_object(&url).await?.map(|object| object.modified)),
            Client::Google(google) => google.get_creation_time(&url).await,
        }
    }
}
