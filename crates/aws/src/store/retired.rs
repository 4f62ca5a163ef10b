//! Records that have moved to another key. No release reads or changes one as an ordinary record.

use lakegate_core::{Error, Result, to_json};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{ATTEMPTS, RecordBackend, RecordStore};

/// A release that knows no retirement rejects this format.
const RETIRED_FORMAT: u32 = 3;

/// Why a record is final.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Retirement {
    /// Names what has replaced the record.
    pub successor: String,
    /// What reading or changing the record fails with.
    pub error: Error,
}

#[derive(Serialize, Deserialize)]
struct RetirableEnvelope<T> {
    format: u32,
    retirement: Option<Retirement>,
    data: T,
}

fn parse_envelope<T: DeserializeOwned>(key: &str, body: &[u8]) -> Result<RetirableEnvelope<T>> {
    serde_json::from_slice(body).map_err(|error| Error::internal(format!("{key} is not a Lakegate record: {error}")))
}

impl<B: RecordBackend> RecordStore<B> {
    /// The record at `key`, retired or not, with its retirement.
    pub async fn inspect_record<T: DeserializeOwned>(&self, key: &str) -> Result<Option<(T, Option<Retirement>)>> {
        let stored = self.objects.get_with_etag(&self.format_url(key)).await?;
        let envelope = stored.map(|(body, _)| parse_envelope(key, &body)).transpose()?;
        Ok(envelope.map(|envelope| (envelope.data, envelope.retirement)))
    }

    /// Makes the record at `key` final, or an empty one if there is none. Returns it with its first retirement.
    pub async fn retire_record<T: DeserializeOwned>(
        &self,
        key: &str,
        retirement: &Retirement,
    ) -> Result<(T, Retirement)> {
        let url = self.format_url(key);
        for _ in 0..ATTEMPTS {
            let (data, etag) = match self.objects.get_with_etag(&url).await? {
                Some((body, etag)) => match parse_envelope::<T>(key, &body)? {
                    RetirableEnvelope { retirement: Some(first), data, .. } => return Ok((data, first)),
                    RetirableEnvelope { .. } => (parse_envelope::<Value>(key, &body)?.data, etag),
                },
                None => (Value::Object(Default::default()), None),
            };
            let envelope = RetirableEnvelope { format: RETIRED_FORMAT, retirement: Some(retirement.clone()), data };
            // The next read shows whether this write took effect.
            self.objects.put_conditionally(&url, to_json(&envelope), etag.as_deref()).await?;
        }
        Err(Error::unavailable(format!("too many writers are changing {url}")))
    }
}
