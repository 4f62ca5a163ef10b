//! Errors, durations, templates, values, secrets and locations. Nothing here does I/O.

pub mod arn;
pub mod command;
pub mod duration;
pub mod error;
pub mod location;
pub mod redact;
pub mod secret;
pub mod template;
pub mod value;

pub use error::{Error, ErrorKind, Result};

use sha2::{Digest, Sha256};

/// A stable 32-digit hex digest, for names that every retry must agree on.
pub fn compute_digest(parts: &[&str]) -> String {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update(part.as_bytes());
        hasher.update([0]);
    }
    hasher.finalize()[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Shortens `text` to at most `limit` characters, ending with an ellipsis.
pub fn truncate_text(text: &str, limit: usize) -> String {
    if text.chars().nth(limit).is_none() {
        return text.to_owned();
    }
    text.chars().take(limit - 1).chain(['…']).collect()
}

/// Formats `count` as `1 row` or `N rows`.
pub fn format_row_count(count: u64) -> String {
    if count == 1 { "1 row".into() } else { format!("{count} rows") }
}

/// An enum's variant as files and records name it.
pub fn format_variant<T: serde::Serialize>(variant: &T) -> String {
    to_json(variant).trim_matches('"').into()
}

/// Serialises one of our own types, which have no way to fail.
pub fn to_json<T: serde::Serialize>(value: &T) -> String {
    serde_json::to_string(value).expect("model types serialise")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn digest_is_truncated_sha256_of_nul_terminated_parts() {
        assert_eq!(compute_digest(&[]), "e3b0c44298fc1c149afbf4c8996fb924");
        assert_eq!(compute_digest(&[""]), "6e340b9cffb37a989ca544e6bb780a2c");
        assert_ne!(compute_digest(&["ab", "c"]), compute_digest(&["a", "bc"]));
    }

    #[test]
    fn truncation_counts_characters_including_the_ellipsis() {
        assert_eq!(truncate_text("ééé", 3), "ééé");
        assert_eq!(truncate_text("éééé", 3), "éé…");
    }
}
