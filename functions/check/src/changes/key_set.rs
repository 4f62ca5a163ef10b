//! The hashes of a table's quarantined keys, in memory and in the work bucket.

use std::{
    collections::BTreeMap,
    io::{BufReader, Read},
};

use lakegate_columnar::fold::KeyHash;
use lakegate_core::Result;
use lakegate_runtime::StepContext;
use lakegate_state::capture::QuarantinedKeys;

/// A multiset, since a table without a key can have equal rows.
pub struct KeySet {
    counts: BTreeMap<KeyHash, u32>,
    /// Where it was loaded from.
    stored: QuarantinedKeys,
    is_changed: bool,
}

impl KeySet {
    /// Reads the object of `stored`.
    pub async fn load(context: &StepContext<'_>, stored: &QuarantinedKeys) -> Result<Self> {
        let mut counts = BTreeMap::new();
        if let Some(key) = &stored.object_key {
            let file = context.aws.objects().download_object(&context.aws.store.format_url(key)).await?;
            let (mut reader, mut hash) = (BufReader::new(file.reopen()?), KeyHash::default());
            for _ in 0..stored.count {
                reader.read_exact(&mut hash)?;
                *counts.entry(hash).or_default() += 1;
            }
        }
        Ok(Self { counts, stored: stored.clone(), is_changed: false })
    }

    /// Writes a new object if the set has changed, and returns the reference to its content.
    pub async fn store(self, context: &StepContext<'_>) -> Result<QuarantinedKeys> {
        if !self.is_changed {
            return Ok(self.stored);
        }
        let hashes = self.counts.into_iter().flat_map(|(hash, count)| std::iter::repeat_n(hash, count as usize));
        let bytes: Vec<u8> = hashes.flatten().collect();
        let count = (bytes.len() / size_of::<KeyHash>()) as u64;
        let object_key = (count > 0).then(|| format!("{}quarantined-keys", context.generate_unique_prefix()));
        if let Some(key) = &object_key {
            context.aws.objects().put_object(&context.aws.store.format_url(key), bytes.into()).await?;
        }
        Ok(QuarantinedKeys { count, object_key, ..self.stored })
    }

    /// Whether it has no hash.
    pub fn is_empty(&self) -> bool {
        self.counts.is_empty()
    }

    /// Whether it has `hash` at least once.
    pub fn contains(&self, hash: &KeyHash) -> bool {
        self.counts.contains_key(hash)
    }

    /// Adds `hash`: once more if `allows_duplicates`, and otherwise only if it is missing.
    pub fn insert(&mut self, hash: KeyHash, allows_duplicates: bool) {
        let count = self.counts.entry(hash).or_default();
        *count = if allows_duplicates { *count + 1 } else { 1 };
        self.is_changed = true;
    }

    /// Inserts each occurrence of each hash of `other`.
    pub fn insert_all(&mut self, other: Self, allows_duplicates: bool) {
        for (hash, count) in other.counts {
            (0..count).for_each(|_| self.insert(hash, allows_duplicates));
        }
    }

    /// Removes one occurrence of `hash`, if there is any.
    pub fn remove(&mut self, hash: &KeyHash) {
        match self.counts.get_mut(hash) {
            None => return,
            Some(1) => drop(self.counts.remove(hash)),
            Some(count) => *count -= 1,
        }
        self.is_changed = true;
    }
}
