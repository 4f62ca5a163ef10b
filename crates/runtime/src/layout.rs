//! Decides the directory and the file of each part of a manifest.

use std::collections::HashMap;

use indexmap::IndexMap;
use lakegate_config::deployment::{FileTarget, TABLE_NAME, TABLE_SCHEMA, add_table_values};
use lakegate_core::{Error, Result, location::escape_path_segment, value::Values};
use lakegate_state::{run::Run, source::Manifest};

use crate::outputs::resolve_directory;

/// Where the parts of a manifest go.
#[derive(Debug, Default)]
pub(crate) struct Layout {
    /// Each directory with its number of files.
    pub directories: IndexMap<String, usize>,
    /// For each part, the index of its directory and its index among the files there.
    pub positions: Vec<(usize, usize)>,
}

impl Layout {
    /// One directory, or for a batch of changes one for each table that has parts.
    pub fn new(run: &Run, target: &FileTarget, values: &Values, manifest: &Manifest) -> Result<Self> {
        let mut layout = Self::default();
        if manifest.tables.is_empty() {
            target.require_no_shadowed_column(&manifest.columns)?;
            layout.directories.insert(resolve_directory(run, target, values)?, manifest.parts.len());
            layout.positions.extend((0..manifest.parts.len()).map(|index| (0, index)));
            return Ok(layout);
        }
        // Unchanged tables count too, or their files would mix with those of another batch.
        let (mut owners, mut directories) = (HashMap::new(), Vec::new());
        for table in &manifest.tables {
            let values =
                add_table_values(values, &escape_path_segment(&table.schema), &escape_path_segment(&table.name));
            let directory = directories.push_mut(resolve_directory(run, target, &values)?);
            // A dropped table shares its directory with the one that took its name.
            if let Some(other) = owners.insert(directory.clone(), table).filter(|other| !other.has_name_of(table)) {
                return Err(Error::invalid(format!(
                    "the tables {other} and {table} have one directory under {}",
                    target.to
                ))
                .with_fix(format!(
                    "write `{{{{ {TABLE_SCHEMA} }}}}/{{{{ {TABLE_NAME} }}}}` in `to`, deploy, and run `lakegate retry`"
                )));
            }
        }
        for part in &manifest.parts {
            let table = &manifest.tables[part.table_index];
            target.require_no_shadowed_column(&table.columns).map_err(|error| error.with_context(table))?;
            let entry = layout.directories.entry(directories[part.table_index].clone());
            let directory_index = entry.index();
            let file_count = entry.or_default();
            layout.positions.push((directory_index, *file_count));
            *file_count += 1;
        }
        Ok(layout)
    }
}

/// A glob that matches the directories of all tables in `run`, with `*` for their schemas and names.
pub(crate) fn format_directory_glob(run: &Run, target: &FileTarget, values: &Values) -> Result<String> {
    resolve_directory(run, target, &add_table_values(values, "*", "*"))
}
