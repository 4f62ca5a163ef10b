//! The stored format of a segment: a header, and then LZ4 blocks that each hold records of one table.
//!
//! A block is its table's OID, its compressed length, and its bytes. It repeats the layout and the commit that its
//! first change needs, so a reader can take one table at a time. Integers are big-endian.

use std::{collections::BTreeMap, fs::File, os::unix::fs::FileExt, path::Path, rc::Rc};

use lakegate_core::{Error, Result};
use lakegate_state::capture::Commit;

use super::pgoutput::Reader;

const HEADER: &[u8; 8] = b"LGSEG\0\0\x01";
const BLOCK_BYTES: usize = 256 << 10;
/// Bounds the unfinished blocks of all tables together.
const BUFFER_BYTES: usize = 8 << 20;
/// The tag of a truncate, beside pgoutput's tags of the other changes.
pub const TRUNCATE_TAG: u8 = b'T';

/// For each position in a tuple, the number of its column, or 0 if its values are not stored.
pub type Layout = Rc<[i16]>;

/// One entry of a block.
#[derive(Debug, PartialEq)]
pub enum Record<'a> {
    /// Applies to the changes that follow.
    Layout(Vec<i16>),
    /// Applies to the changes that follow. `time` counts microseconds since 2000.
    Commit { transaction_id: u32, time: i64 },
    /// `index` orders the changes of all tables in the segment.
    Change { tag: u8, index: u32, tuples: &'a [u8] },
}

#[derive(Default)]
struct Block {
    bytes: Vec<u8>,
    layout: Option<Layout>,
    commit: Option<Commit>,
}

/// Encodes one segment, in bounded memory if its output is taken as it comes.
#[derive(Default)]
pub struct SegmentWriter {
    blocks: BTreeMap<u32, Block>,
    buffered_bytes: usize,
    output: Vec<u8>,
    /// The bytes of all finished blocks.
    pub byte_count: u64,
    pub change_count: u32,
}

impl SegmentWriter {
    /// Adds a change of the table `oid`. A truncate has no `layout`.
    pub fn add_change(&mut self, oid: u32, commit: Commit, layout: Option<&Layout>, tag: u8, tuples: &[u8]) {
        let block = self.blocks.entry(oid).or_default();
        let (previous_length, bytes) = (block.bytes.len(), &mut block.bytes);
        if let Some(layout) = layout.filter(|layout| block.layout.as_ref() != Some(*layout)) {
            bytes.push(b'L');
            bytes.extend((layout.len() as u16).to_be_bytes());
            bytes.extend(layout.iter().flat_map(|number| number.to_be_bytes()));
            block.layout = Some(layout.clone());
        }
        if block.commit.replace(commit) != Some(commit) {
            bytes.push(b'C');
            bytes.extend(commit.transaction_id.to_be_bytes());
            bytes.extend(commit.time.to_be_bytes());
        }
        bytes.push(tag);
        bytes.extend(self.change_count.to_be_bytes());
        bytes.extend((tuples.len() as u32).to_be_bytes());
        bytes.extend_from_slice(tuples);
        self.change_count += 1;
        self.buffered_bytes += bytes.len() - previous_length;
        if bytes.len() >= BLOCK_BYTES {
            self.finish_block(oid);
        } else if self.buffered_bytes >= BUFFER_BYTES {
            self.finish_blocks();
        }
    }

    fn finish_block(&mut self, oid: u32) {
        let Some(block) = self.blocks.remove(&oid) else { return };
        let (compressed, previous_length) = (lz4_flex::block::compress_prepend_size(&block.bytes), self.output.len());
        if self.byte_count == 0 {
            self.output.extend(HEADER);
        }
        self.output.extend(oid.to_be_bytes());
        self.output.extend((compressed.len() as u32).to_be_bytes());
        self.output.extend(compressed);
        self.buffered_bytes -= block.bytes.len();
        self.byte_count += (self.output.len() - previous_length) as u64;
    }

    /// Moves every change so far to the output.
    pub fn finish_blocks(&mut self) {
        while let Some(oid) = self.blocks.keys().next().copied() {
            self.finish_block(oid);
        }
    }

    /// The bytes that were finished since the last call.
    pub fn take_output(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.output)
    }
}

/// Where one block is in its segment.
#[derive(Clone, Copy)]
pub struct BlockLocation {
    pub oid: u32,
    offset: u64,
    length: u32,
}

fn build_damage_error() -> Error {
    Error::internal("a segment is damaged, or a later release wrote it")
        .with_fix("use the release that wrote it, or a later one")
}

/// The blocks of the segment at `path`, in order.
pub fn list_blocks(path: &Path) -> Result<Vec<BlockLocation>> {
    let file = File::open(path)?;
    let read_word = |offset| {
        let mut word = [0; 8];
        file.read_exact_at(&mut word, offset).map(|()| word).map_err(|_| build_damage_error())
    };
    if read_word(0)? != *HEADER {
        return Err(build_damage_error());
    }
    let (mut blocks, mut offset, end) = (Vec::new(), HEADER.len() as u64, file.metadata()?.len());
    while offset < end {
        let word = u64::from_be_bytes(read_word(offset)?);
        let block = BlockLocation { oid: (word >> 32) as u32, offset: offset + 8, length: word as u32 };
        offset = block.offset + u64::from(block.length);
        blocks.push(block);
    }
    if offset == end { Ok(blocks) } else { Err(build_damage_error()) }
}

/// The uncompressed bytes of one block.
pub fn read_block(path: &Path, location: BlockLocation) -> Result<Vec<u8>> {
    let mut compressed = vec![0; location.length as usize];
    File::open(path)?.read_exact_at(&mut compressed, location.offset)?;
    lz4_flex::block::decompress_size_prepended(&compressed).map_err(|_| build_damage_error())
}

/// The records of a block, up to the first error.
pub fn parse_records(block: &[u8]) -> impl Iterator<Item = Result<Record<'_>>> {
    let mut reader = Reader(block);
    std::iter::from_fn(move || {
        let record = reader.read_u8().map(|tag| read_record(tag, &mut reader))?;
        Some(record.ok_or_else(|| {
            reader.0 = &[];
            build_damage_error()
        }))
    })
}

fn read_record<'a>(tag: u8, reader: &mut Reader<'a>) -> Option<Record<'a>> {
    Some(match tag {
        b'L' => {
            let numbers = (0..reader.read_u16()?).map(|_| reader.read_array().map(i16::from_be_bytes));
            Record::Layout(numbers.collect::<Option<_>>()?)
        }
        b'C' => Record::Commit { transaction_id: reader.read_u32()?, time: i64::from_be_bytes(reader.read_array()?) },
        tag => Record::Change { tag, index: reader.read_u32()?, tuples: reader.read_counted()? },
    })
}

#[cfg(test)]
mod tests {
    use lakegate_state::capture::Lsn;

    use super::*;

    fn store_segment(bytes: &[u8]) -> tempfile::NamedTempFile {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        file
    }

    #[test]
    fn each_change_is_read_with_its_own_layout_and_commit() {
        let (mut random, mut writer) = (fastrand::Rng::with_seed(2), SegmentWriter::default());
        let (mut expected, mut bytes) = (Vec::new(), Vec::new());
        for index in 0..3000 {
            let (oid, layout) = (random.u32(..40), Layout::from([1, random.i16(..2).max(0)]));
            let commit = Commit { lsn: Lsn(0), transaction_id: index / 50, time: 5 };
            let tuples = vec![index as u8; random.usize(..8000)];
            writer.add_change(oid, commit, Some(&layout), b'I', &tuples);
            assert!(writer.buffered_bytes < BUFFER_BYTES);
            bytes.extend(writer.take_output());
            expected.push((index, oid, layout.to_vec(), commit.transaction_id, tuples));
        }
        writer.finish_blocks();
        bytes.extend(writer.take_output());
        assert_eq!(writer.byte_count, bytes.len() as u64);

        let (file, mut actual) = (store_segment(&bytes), Vec::new());
        for location in list_blocks(file.path()).unwrap() {
            let (mut layout, mut commit) = (None, None);
            for record in parse_records(&read_block(file.path(), location).unwrap()) {
                match record.unwrap() {
                    Record::Layout(numbers) => layout = Some(numbers),
                    Record::Commit { transaction_id, .. } => commit = Some(transaction_id),
                    Record::Change { index, tuples, .. } => {
                        actual.push((index, location.oid, layout.clone().unwrap(), commit.unwrap(), tuples.to_vec()))
                    }
                }
            }
        }
        actual.sort();
        assert!(actual == expected);
        assert!(list_blocks(store_segment(&bytes[..bytes.len() - 1]).path()).is_err());
    }

    #[test]
    fn a_stored_segment_keeps_its_meaning() {
        let file = store_segment(
            b"LGSEG\0\0\x01\0\0\0\x07\0\0\0\x25\x1f\0\0\0\xf0\x10L\0\x01\0\x02C\0\0\0\x03\0\0\0\0\0\0\0\x04I\0\0\0\x05\0\0\0\x04N\0\x01n",
        );
        let [location] = list_blocks(file.path()).unwrap()[..] else { panic!("expected one block") };
        assert_eq!(
            (location.oid, parse_records(&read_block(file.path(), location).unwrap()).flatten().collect()),
            (
                7,
                vec![
                    Record::Layout(vec![2]),
                    Record::Commit { transaction_id: 3, time: 4 },
                    Record::Change { tag: b'I', index: 5, tuples: b"N\0\x01n" }
                ]
            )
        );
    }
}
