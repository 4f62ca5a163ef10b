//! The sizes that keep the segments of a batch on the disk of `extract`.

/// Limits in compressed bytes. The default is what the functions use.
#[derive(Clone, Copy, Debug)]
pub struct ChangeLimits {
    /// Of one transaction, which cannot be split. A segment has up to a quarter of this before its last transaction.
    pub transaction_bytes: u64,
    /// What a batch takes, unless its first segment is larger or it has a snapshot.
    pub batch_bytes: u64,
    /// Of a batch with a snapshot, which needs every change up to the snapshot's end.
    pub snapshot_batch_bytes: u64,
}

impl Default for ChangeLimits {
    fn default() -> Self {
        Self { transaction_bytes: 4 << 30, batch_bytes: 128 << 20, snapshot_batch_bytes: 9 << 30 }
    }
}

/// A limit of whole gigabytes or megabytes, for an error.
pub fn format_byte_limit(bytes: u64) -> String {
    if bytes >= 1 << 30 { format!("{} GB", bytes >> 30) } else { format!("{} MB", bytes >> 20) }
}
