//! Groups entries on disk by the hash of their key, so that the keys of one bucket fit in memory.

use std::{
    fs::File,
    io::{BufReader, BufWriter, Read, Seek, Write},
};

use lakegate_core::Result;

use crate::hash::RowHash;

/// Each is an open file, and a function has 1,024 descriptors.
const MAX_BUCKETS: usize = 400;

/// The entries of some keys, in the order in which they were added. Each takes 24 bytes of disk.
pub struct Bucket {
    writer: BufWriter<File>,
    entry_count: usize,
}

/// `count` empty buckets, within the limit.
pub fn create_buckets(count: usize) -> Result<Vec<Bucket>> {
    let create = |_| Ok(Bucket { writer: BufWriter::new(tempfile::tempfile()?), entry_count: 0 });
    (0..count.clamp(1, MAX_BUCKETS)).map(create).collect()
}

/// Appends `value` to the bucket of `key`.
pub fn add_entry(buckets: &mut [Bucket], key: &RowHash, value: u64) -> Result<()> {
    let bucket = &mut buckets[u128::from_le_bytes(*key) as usize % buckets.len()];
    bucket.entry_count += 1;
    bucket.writer.write_all(key)?;
    Ok(bucket.writer.write_all(&value.to_le_bytes())?)
}

impl Bucket {
    /// Calls `visit` with the key and the value of each entry.
    pub fn visit_entries(&mut self, mut visit: impl FnMut(RowHash, u64)) -> Result<()> {
        self.writer.rewind()?;
        let mut reader = BufReader::new(self.writer.get_ref());
        for _ in 0..self.entry_count {
            let (mut key, mut value) = (RowHash::default(), [0; 8]);
            reader.read_exact(&mut key)?;
            reader.read_exact(&mut value)?;
            visit(key, u64::from_le_bytes(value));
        }
        Ok(())
    }
}
