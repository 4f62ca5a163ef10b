use std::sync::Arc;

use arrow_array::{ArrayRef, Int64Array, ListArray, RecordBatch, StringArray, types::Int32Type};
use lakegate_state::capture::OPERATION_COLUMN;
use tempfile::{NamedTempFile, TempPath};

use super::*;
use crate::ParquetEncoder;

/// The operation, and the columns `id` and `note`.
type Row = (Operation, Option<i64>, Option<&'static str>);

fn build_table(key: &[&str], columns: &[&str]) -> ManifestTable {
    let to_names = |names: &[&str]| names.iter().map(ToString::to_string).collect();
    ManifestTable { key: to_names(key), columns: to_names(columns), ..ManifestTable::default() }
}

fn write_part(operations: impl Iterator<Item = Operation>, mut columns: Vec<(&str, ArrayRef)>) -> TempPath {
    columns.push((OPERATION_COLUMN, Arc::new(StringArray::from_iter_values(operations.map(Operation::name)))));
    let (rows, file) = (RecordBatch::try_from_iter(columns).unwrap(), NamedTempFile::new().unwrap());
    let mut encoder = ParquetEncoder::new(file.reopen().unwrap(), &rows).unwrap();
    encoder.write(&rows).unwrap();
    encoder.finish().unwrap();
    file.into_temp_path()
}

fn write_rows(rows: &[Row]) -> TempPath {
    let ids = Arc::new(Int64Array::from_iter(rows.iter().map(|row| row.1)));
    let notes = Arc::new(StringArray::from_iter(rows.iter().map(|row| row.2)));
    write_part(rows.iter().map(|row| row.0), vec![("id", ids), ("note", notes)])
}

fn generate_log(random: &mut fastrand::Rng, has_key: bool) -> Vec<Row> {
    use Operation::*;
    let mut log = Vec::new();
    for _ in 0..random.usize(1..40) {
        let note = random.choice([None, Some(""), Some("a")]).unwrap();
        let id = Some(random.i64(0..6)).filter(|id| has_key || *id > 0);
        match random.u8(0..40) {
            0 => log.push((Truncate, None, None)),
            1..=3 => {
                // A snapshot of the table or of a partition. A key that it has twice changes later.
                let is_whole = random.bool();
                log.extend(is_whole.then_some((Truncate, None, None)));
                let first_id = if is_whole { 0 } else { 100 * log.len() as i64 + 100 };
                log.extend((first_id..first_id + random.i64(0..30)).map(|id| (Snapshot, Some(id), note)));
                if has_key && random.bool() {
                    log.extend([Snapshot, Update].map(|operation| (operation, Some(first_id), note)));
                }
            }
            4..=15 => log.push((Delete, id, note.filter(|_| !has_key))),
            16..=25 if has_key => log.push((Update, id, note)),
            _ => log.push((Insert, id, note)),
        }
    }
    log
}

/// Replays `log`, and returns the indices of the remaining rows and deletes.
fn replay_log(log: &[Row], has_key: bool) -> [Vec<usize>; 2] {
    let mut remaining: Vec<usize> = Vec::new();
    for (index, (operation, id, note)) in log.iter().enumerate() {
        let equal_row =
            remaining.iter().position(|old| log[*old].0.has_row() && (log[*old].1, log[*old].2) == (*id, *note));
        match (operation, equal_row) {
            (Operation::Truncate, _) => remaining.clear(),
            (Operation::Delete, Some(position)) if !has_key => drop(remaining.remove(position)),
            _ => {
                remaining.retain(|old| !has_key || log[*old].1 != *id);
                remaining.push(index);
            }
        }
    }
    let (rows, deletes) = remaining.into_iter().partition(|index| log[*index].0.has_row());
    [rows, deletes]
}

#[test]
fn a_fold_equals_a_replay_of_the_log() {
    for seed in 0..300 {
        let (mut random, has_key) = (fastrand::Rng::with_seed(seed), seed % 2 == 0);
        let log = generate_log(&mut random, has_key);
        let parts: Vec<TempPath> = log.chunks(random.usize(10..60)).map(write_rows).collect();
        let table = build_table(if has_key { &["id"] } else { &[] }, &["id", "note"]);
        for bucket_keys in [3, 15, BUCKET_KEYS] {
            let fold = fold_in_buckets(&parts, &table, bucket_keys).unwrap();
            let actual = [&fold.rows, &fold.deletes].map(|bits| bits.set_indices().collect::<Vec<_>>());
            assert_eq!(actual, replay_log(&log, has_key), "seed {seed}, {bucket_keys} keys: {log:?}");
            assert_eq!(fold.truncate_index, log.iter().rposition(|row| row.0 == Operation::Truncate));
            assert_eq!(fold.rows.len(), log.len());
        }
    }
}

#[test]
fn a_plain_snapshot_is_folded_without_reading_its_key() {
    let part = write_part([Operation::Truncate, Operation::Snapshot, Operation::Snapshot].into_iter(), Vec::new());
    let fold = fold_changes(&[part], &build_table(&["missing"], &["missing"])).unwrap();
    assert_eq!(fold.rows.iter().collect::<Vec<_>>(), [false, true, true]);
}

fn hash_rows(columns: Vec<(&str, ArrayRef)>) -> Vec<KeyHash> {
    let table = build_table(&[], &columns.iter().map(|(name, _)| *name).collect::<Vec<_>>());
    let (part, mut hashes) =
        (write_part(std::iter::repeat_n(Operation::Insert, columns[0].1.len()), columns), Vec::new());
    visit_changes(&[part], &table, |change| change.hash_key().map(|hash| hashes.push(hash))).unwrap();
    hashes
}

#[test]
fn different_rows_have_different_hashes() {
    let first = StringArray::from(vec![Some("ab"), Some("a"), Some("ab"), None, Some(""), None]);
    let second = StringArray::from(vec![Some(""), Some("b"), None, Some("ab"), None, None]);
    let lists = [
        None,
        Some(vec![]),
        Some(vec![None]),
        Some(vec![Some(0)]),
        Some(vec![Some(0), None]),
        Some(vec![None, Some(0)]),
    ];
    let lists = ListArray::from_iter_primitive::<Int32Type, _, _>(lists);
    for hashes in
        [hash_rows(vec![("a", Arc::new(first)), ("b", Arc::new(second))]), hash_rows(vec![("a", Arc::new(lists))])]
    {
        assert_eq!(hashes.iter().collect::<HashSet<_>>().len(), 6);
    }
}

#[test]
fn a_hash_is_stable_and_ignores_a_null_column() {
    let (id, note) = (Int64Array::from(vec![7]), StringArray::from(vec![Some("x")]));
    let hashes =
        hash_rows(vec![("id", Arc::new(id)), ("new", Arc::new(Int64Array::new_null(1))), ("note", Arc::new(note))]);
    assert_eq!(u128::from_be_bytes(hashes[0]), 0xbf735454067916ca7aee5b504cf97d7e);
}
