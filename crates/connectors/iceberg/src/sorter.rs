//! Groups rows by partition on disk, so that only a few data files are open however many partitions there are.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{BufWriter, Cursor, Seek},
    ops::Range,
    os::unix::fs::FileExt,
};

use arrow_array::RecordBatch;
use arrow_ipc::{reader::StreamReader, writer::StreamWriter};
use lakegate_core::{Error, Result};

use crate::partition::Partition;

const BUFFER_BYTES: usize = 16 << 20;

/// The rows of each partition, in the order in which they were added.
#[derive(Default)]
pub struct PartitionSorter {
    buffer: Vec<RecordBatch>,
    buffer_bytes: usize,
    partitions: BTreeMap<Partition, PartitionRows>,
    spill: Option<File>,
    spilled_bytes: u64,
}

/// Where the rows of one partition are.
#[derive(Default)]
pub struct PartitionRows {
    /// Arrow streams in the spill file.
    spilled: Vec<Range<u64>>,
    /// Indices of a batch in the buffer, and of a row in it.
    buffered: Vec<(usize, usize)>,
}

impl PartitionSorter {
    /// Adds `batch`. `fill_partition` gives the partition of a row.
    pub fn add_rows(
        &mut self,
        batch: RecordBatch,
        fill_partition: impl Fn(usize, &mut Partition) -> Result<()>,
    ) -> Result<()> {
        let mut partition = Partition::new();
        for row in 0..batch.num_rows() {
            partition.clear();
            fill_partition(row, &mut partition)?;
            let rows = match self.partitions.get_mut(&partition) {
                Some(rows) => rows,
                None => self.partitions.entry(partition.clone()).or_default(),
            };
            rows.buffered.push((self.buffer.len(), row));
        }
        self.buffer_bytes += batch.get_array_memory_size() + batch.num_rows() * size_of::<(usize, usize)>();
        self.buffer.push(batch);
        if self.buffer_bytes >= BUFFER_BYTES { self.spill_buffer() } else { Ok(()) }
    }

    pub fn count_partitions(&self) -> usize {
        self.partitions.len()
    }

    pub fn count_spilled_bytes(&self) -> u64 {
        self.spilled_bytes
    }

    fn spill_buffer(&mut self) -> Result<()> {
        let mut file = match &self.spill {
            Some(file) => file,
            None => self.spill.insert(tempfile::tempfile()?),
        };
        for rows in self.partitions.values_mut().filter(|rows| !rows.buffered.is_empty()) {
            let batch = gather_rows(&self.buffer, &std::mem::take(&mut rows.buffered))?;
            let mut writer =
                StreamWriter::try_new(BufWriter::new(file), batch.schema_ref()).map_err(Error::internal)?;
            writer
                .write(&batch)
                .and_then(|()| writer.finish())
                .and_then(|()| writer.flush())
                .map_err(Error::internal)?;
            rows.spilled.push(self.spilled_bytes..file.stream_position()?);
            self.spilled_bytes = file.stream_position()?;
        }
        (self.buffer, self.buffer_bytes) = (Vec::new(), 0);
        Ok(())
    }

    /// Each partition with its rows.
    pub fn list_partitions(&self) -> impl Iterator<Item = (&Partition, impl Iterator<Item = Result<RecordBatch>>)> {
        self.partitions.iter().map(|(partition, rows)| {
            let buffered = Some(&rows.buffered).into_iter().filter(|indices| !indices.is_empty());
            let spilled = rows.spilled.iter().map(|range| self.read_spilled_rows(range));
            (partition, spilled.chain(buffered.map(|indices| gather_rows(&self.buffer, indices))))
        })
    }

    fn read_spilled_rows(&self, range: &Range<u64>) -> Result<RecordBatch> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.spill.iter().try_for_each(|file| file.read_exact_at(&mut bytes, range.start))?;
        let batch = StreamReader::try_new(Cursor::new(bytes), None).map_err(Error::internal)?.next();
        batch.ok_or_else(|| Error::internal("the spill file lacks a batch"))?.map_err(Error::internal)
    }
}

fn gather_rows(batches: &[RecordBatch], indices: &[(usize, usize)]) -> Result<RecordBatch> {
    arrow_select::interleave::interleave_record_batch(&batches.iter().collect::<Vec<_>>(), indices)
        .map_err(Error::internal)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow_array::{ArrayRef, Int64Array, cast::AsArray, types::Int64Type};

    use super::*;
    use crate::datum::Datum;

    #[test]
    fn rows_keep_their_order_within_a_partition_across_spills() {
        let mut sorter = PartitionSorter::default();
        for start in [0, 4, 8] {
            let batch = RecordBatch::try_from_iter([(
                "a",
                Arc::new(Int64Array::from_iter_values(start..start + 4)) as ArrayRef,
            )]);
            sorter.spill_buffer().unwrap();
            let fill_partition = |row: usize, partition: &mut Partition| {
                partition.push(Some(Datum::Integer(row as i128 % 2)));
                Ok(())
            };
            sorter.add_rows(batch.unwrap(), fill_partition).unwrap();
        }
        let list_values =
            |batch: Result<RecordBatch>| batch.unwrap().column(0).as_primitive::<Int64Type>().values().to_vec();
        let values: Vec<Vec<i64>> =
            sorter.list_partitions().map(|(_, batches)| batches.flat_map(list_values).collect()).collect();
        assert_eq!(values, [[0, 2, 4, 6, 8, 10], [1, 3, 5, 7, 9, 11]]);
    }
}
