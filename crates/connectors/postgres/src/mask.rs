//! The `hash` mask.

use hmac::{Hmac, KeyInit, Mac};
use lakegate_aws::SecretStore;
use lakegate_core::{ErrorKind, Result};
use sha2::Sha256;

/// The key of `hash` masks.
#[derive(Clone)]
pub struct MaskKey(Hmac<Sha256>);

impl MaskKey {
    /// A key of the bytes of `text`.
    pub fn new(text: &str) -> Self {
        Self(Hmac::new_from_slice(text.as_bytes()).expect("HMAC takes a key of any length"))
    }

    /// Reads the secret `name`, if there is one. A cached value could hide a change of the key.
    pub async fn load(secrets: &SecretStore, name: Option<&str>) -> Result<Option<Self>> {
        let Some(name) = name else { return Ok(None) };
        let fix = "store a random text in that secret, such as the output of `openssl rand -hex 32`";
        let text = secrets
            .fetch_text(name)
            .await
            .map_err(|error| if error.kind == ErrorKind::BadSecret { error.with_fix(fix) } else { error })?;
        if text.trim().is_empty() {
            return Err(ErrorKind::BadSecret
                .with_message(format!("the secret `{name}` has no text to use as the key of `hash` masks"))
                .with_fix(fix));
        }
        Ok(Some(Self::new(&text)))
    }

    /// The HMAC-SHA-256 of `text`, in lower-case hexadecimal.
    pub fn hash_value(&self, text: &[u8]) -> [u8; 64] {
        let digest = self.0.clone().chain_update(text).finalize().into_bytes();
        std::array::from_fn(|index| b"0123456789abcdef"[usize::from(digest[index / 2] >> (4 - index % 2 * 4) & 15)])
    }

    /// Identifies the key without revealing it.
    pub fn compute_id(&self) -> String {
        String::from_utf8_lossy(&self.hash_value(b"lakegate mask key")[..16]).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hash_is_that_of_rfc_4231() {
        assert_eq!(
            &MaskKey::new("Jefe").hash_value(b"what do ya want for nothing?"),
            b"5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843"
        );
    }
}
