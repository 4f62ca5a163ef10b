//! Divides the reading of many tables into slices of similar size.

use serde::{Deserialize, Serialize};

use super::BlockRange;

/// The default of a trigger's `slice_mb`.
pub const DEFAULT_SLICE_MB: u64 = 256;
/// What a piece costs beside its rows, so that a slice of many small tables still fits an invocation.
const PIECE_OVERHEAD_BYTES: u64 = 256 << 10;

/// What one statement reads.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Piece {
    pub slice_index: usize,
    pub table_index: usize,
    pub blocks: BlockRange,
}

/// Splits large tables by position and groups small ones. `sizes` has the bytes and the blocks of each table.
pub fn split_tables(sizes: &[(u64, u64)], slice_bytes: u64, max_slices: u64) -> Vec<Piece> {
    let total_bytes: u64 = sizes.iter().map(|(bytes, _)| bytes + PIECE_OVERHEAD_BYTES).sum();
    // Any two neighbouring slices hold more than this together, which bounds their number.
    let slice_bytes = slice_bytes.max(total_bytes.div_ceil(max_slices / 2 - 1));
    let (mut pieces, mut slice_index, mut used_bytes) = (Vec::new(), 0, 0);
    for (table_index, (bytes, block_count)) in sizes.iter().enumerate() {
        let count = bytes.div_ceil(slice_bytes).min(*block_count).max(1);
        let piece_bytes = (bytes + PIECE_OVERHEAD_BYTES) / count;
        for number in 0..count {
            if used_bytes > 0 && used_bytes + piece_bytes > slice_bytes {
                (slice_index, used_bytes) = (slice_index + 1, 0);
            }
            used_bytes += piece_bytes;
            let end = (number + 1 < count).then(|| block_count * (number + 1) / count);
            pieces.push(Piece {
                slice_index,
                table_index,
                blocks: BlockRange { start: block_count * number / count, end },
            });
        }
    }
    pieces
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_tables_share_a_slice() {
        assert!(split_tables(&[(8192, 1); 500], 256 << 20, 1000).iter().all(|piece| piece.slice_index == 0));
    }

    #[test]
    fn pieces_cover_each_table_once_within_the_limit_of_slices() {
        let sizes = [(0, 0), (9 << 40, 1 << 30), (5 << 30, 1), (3 << 20, 2), (700 << 30, 90 << 20)];
        let pieces = split_tables(&sizes, 1 << 20, 1000);
        assert!(pieces[pieces.len() - 1].slice_index < 1000);
        let tables: Vec<_> = pieces.chunk_by(|a, b| a.table_index == b.table_index).collect();
        assert_eq!(tables.len(), sizes.len());
        for pieces in tables {
            assert_eq!((pieces[0].blocks.start, pieces[pieces.len() - 1].blocks.end), (0, None));
            assert!(
                pieces.windows(2).all(|pair| pair[0].blocks.end == Some(pair[1].blocks.start)
                    && pair[1].blocks.start > pair[0].blocks.start)
            );
        }
    }
}
