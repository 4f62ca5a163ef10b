//! Reads the operation and the key of each row of a change log.

use std::path::Path;

use arrow_array::{Array, ArrayRef, cast::AsArray, downcast_primitive_array};
use arrow_buffer::ToByteSlice;
use arrow_schema::DataType;
use lakegate_core::{Error, Result};
use lakegate_state::capture::{ManifestTable, OPERATION_COLUMN, Operation};
use sha2::{Digest, Sha256};

use crate::read_parquet;

/// The first 128 bits of the SHA-256 of a row's key. It is stored, so its definition must not change.
pub type KeyHash = [u8; 16];

/// One row of a change log.
pub struct Change<'a> {
    /// Its index among the rows of all parts.
    pub index: usize,
    pub operation: Operation,
    key_columns: &'a [(&'a String, &'a ArrayRef)],
    row: usize,
}

impl Change<'_> {
    /// See [`hash_key`].
    pub fn hash_key(&self) -> Result<KeyHash> {
        hash_key(self.key_columns, self.row)
    }
}

/// Hashes the key of `row`. NULL adds nothing, so a row without a key keeps its hash when its table gains a column.
pub fn hash_key(key_columns: &[(&String, &ArrayRef)], row: usize) -> Result<KeyHash> {
    let mut hasher = Sha256::new();
    for (name, column) in key_columns.iter().filter(|(_, column)| column.is_valid(row)) {
        hash_bytes(&mut hasher, name.as_bytes());
        hash_value(&mut hasher, column, row)?;
    }
    let digest = hasher.finalize();
    Ok(std::array::from_fn(|index| digest[index]))
}

fn hash_bytes(hasher: &mut Sha256, bytes: &[u8]) {
    hasher.update((bytes.len() as u32).to_le_bytes());
    hasher.update(bytes);
}

fn hash_value(hasher: &mut Sha256, array: &dyn Array, row: usize) -> Result<()> {
    downcast_primitive_array!(
        array => hasher.update(array.value(row).to_byte_slice()),
        DataType::Boolean => hasher.update([u8::from(array.as_boolean().value(row))]),
        DataType::Utf8 => hash_bytes(hasher, array.as_string::<i32>().value(row).as_bytes()),
        DataType::Binary => hash_bytes(hasher, array.as_binary::<i32>().value(row)),
        DataType::List(_) => {
            let items = array.as_list::<i32>().value(row);
            hasher.update((items.len() as u32).to_le_bytes());
            for item in 0..items.len() {
                hasher.update([u8::from(items.is_valid(item))]);
                if items.is_valid(item) {
                    hash_value(hasher, &items, item)?;
                }
            }
        }
        other => return Err(Error::internal(format!("a key cannot have the type {other}"))),
    );
    Ok(())
}

/// Calls `visit` with each row of `parts`, which are the change log of `table` in order.
pub fn visit_changes(
    parts: &[impl AsRef<Path>],
    table: &ManifestTable,
    visit: impl FnMut(&Change) -> Result<()>,
) -> Result<()> {
    visit_columns(parts, table.get_identifying_columns(), visit)
}

/// Like [`visit_changes`], with `key_names` as the key.
pub(super) fn visit_columns(
    parts: &[impl AsRef<Path>],
    key_names: &[String],
    mut visit: impl FnMut(&Change) -> Result<()>,
) -> Result<()> {
    let (names, mut index) = ([key_names, &[OPERATION_COLUMN.into()]].concat(), 0);
    let build_error = || Error::internal(format!("a part has no valid `{OPERATION_COLUMN}`"));
    for part in parts {
        for rows in read_parquet(part.as_ref(), Some(&names))? {
            let rows = rows?;
            let key_columns: Vec<_> =
                key_names.iter().filter_map(|name| Some((name, rows.column_by_name(name)?))).collect();
            let operations = rows.column_by_name(OPERATION_COLUMN).and_then(|column| column.as_string_opt::<i32>());
            for (row, name) in operations.ok_or_else(build_error)?.iter().enumerate() {
                let operation = name.and_then(Operation::from_name).ok_or_else(build_error)?;
                visit(&Change { index, operation, key_columns: &key_columns, row })?;
                index += 1;
            }
        }
    }
    Ok(())
}
