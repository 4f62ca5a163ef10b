//! Binds the trigger's `tables` to a table's columns, and finds its key.

use lakegate_config::file::{Changes, Mask, TableSettings, is_same_name, is_same_table};
use lakegate_core::{Error, Result, error::Cause, truncate_text};
use lakegate_state::capture::{CapturedTable, ColumnDefinition, ColumnPolicy, METADATA_COLUMNS, TableName, Treatment};

use super::catalog::{CatalogHeap, CatalogTable};

/// The entries of `tables` that apply to one table. The most private of them wins.
pub struct TablePolicy<'a>(Vec<&'a TableSettings>);

/// Whether the `entry` under the name `written` applies to `table`. Of its ancestors and partitions, only private ones do.
pub fn is_entry_of(written: &str, entry: &TableSettings, table: &CapturedTable) -> bool {
    let is_among = |names: &[TableName]| names.iter().any(|(schema, name)| is_same_table(written, schema, name));
    is_same_table(written, &table.definition.schema, &table.definition.name)
        || is_among(&table.former_names)
        || (entry.has_private_columns() && (is_among(&table.ancestor_names) || is_among(&table.partition_names)))
}

fn names_column(written: &str, column: &ColumnDefinition, policy: &ColumnPolicy) -> bool {
    policy.former_names.iter().chain([&column.identity.name]).any(|name| is_same_name(written, name))
}

impl<'a> TablePolicy<'a> {
    /// The entries of `settings` for `table`.
    pub fn find(settings: &'a Changes, table: &CapturedTable) -> Self {
        Self(
            settings
                .tables
                .iter()
                .filter(|(written, entry)| is_entry_of(written, entry, table))
                .map(|(_, entry)| entry)
                .collect(),
        )
    }

    /// Whether some values of the table must not be stored.
    pub fn is_private(&self) -> bool {
        self.0.iter().any(|entry| entry.has_private_columns())
    }

    /// Whether a new column called `name` needs `accept`. One that `columns` or `mask` names is approved by that.
    pub fn holds_new_column(&self, name: &str) -> bool {
        self.0.iter().any(|entry| {
            let mut named = entry.columns.iter().flatten().chain(entry.mask.keys());
            entry.holds_new_columns() && !named.any(|written| is_same_name(written, name))
        })
    }

    /// What becomes of the values of `column`.
    pub fn resolve_treatment(&self, column: &ColumnDefinition, policy: &ColumnPolicy) -> Treatment {
        let is_listed = |names: &[String]| names.iter().any(|written| names_column(written, column, policy));
        let list_treatments = |entry: &&'a TableSettings| {
            let is_excluded =
                is_listed(&entry.exclude) || entry.columns.as_deref().is_some_and(|names| !is_listed(names));
            let masks = entry.mask.iter().filter(|(written, _)| names_column(written, column, policy));
            let masks = masks.map(|(_, mask)| match mask {
                Mask::Hash => Treatment::Hash,
                Mask::Redact => Treatment::Redact,
            });
            masks
                .chain(is_excluded.then_some(Treatment::Exclude))
                .chain(is_listed(&entry.as_text).then_some(Treatment::Text))
        };
        self.0.iter().flat_map(list_treatments).max().unwrap_or_default()
    }

    /// Fails if a setting names no column, since the column that it meant would leak.
    pub fn require_known_columns(&self, table: &CapturedTable, catalog: &CatalogTable) -> Result<()> {
        let is_known = |written: &&String| {
            table.list_columns().any(|(column, policy)| names_column(written, column, policy))
                || table
                    .dropped_columns
                    .iter()
                    .chain(&catalog.generated_columns)
                    .any(|name| is_same_name(written, name))
        };
        let mut names = self.0.iter().flat_map(|entry| {
            entry.columns.iter().flatten().chain(&entry.exclude).chain(entry.mask.keys()).chain(&entry.as_text)
        });
        let Some(unknown) = names.find(|written| !is_known(written)) else { return Ok(()) };
        let known: Vec<&str> = table.definition.columns.iter().map(|column| column.identity.name.as_str()).collect();
        Err(Error::invalid(format!("`tables` names the column `{unknown}`, which {} does not have", table.definition))
            .with_fix(format!("use one of {}", truncate_text(&known.join(", "), 400))))
    }

    /// The columns that identify a row in every change, in the table's order. Empty if changes send whole rows and no
    /// columns are known to be unique.
    pub fn resolve_key(&self, table: &CapturedTable, catalog: &CatalogTable) -> Result<Vec<String>> {
        let name = &table.definition;
        let is_index_of = |columns: &[String], written: &[String]| {
            let is_written = |(column, policy): (&ColumnDefinition, _)| {
                columns.contains(&column.identity.name) && written.iter().any(|key| names_column(key, column, policy))
            };
            columns.len() == written.len()
                && table.list_columns().filter(|column| is_written(*column)).count() == written.len()
        };
        let configured = self.0.iter().find_map(|entry| entry.key.as_deref()).map(|written| {
            let index = catalog.indexes.iter().find(|index| is_index_of(&index.columns, written));
            index.map(|index| &index.columns[..]).ok_or_else(|| {
                Error::invalid(format!("the `key` of {name} is not the columns of a unique index")).with_fix(
                    "create a unique index on them that is neither deferrable nor partial, and make them NOT NULL",
                )
            })
        });
        let primary = catalog.indexes.iter().find(|index| index.is_primary).map(|index| &index.columns[..]);
        let sent = catalog.heaps.iter().find_map(CatalogHeap::find_identity_columns);
        let key = configured.transpose()?.or(sent).or(primary).unwrap_or_default();
        let is_unique = catalog.indexes.iter().any(|index| index.columns == key);
        let lacks_key = |heap: &CatalogHeap| heap.find_identity_columns().is_some_and(|sent| !is_unique || sent != key);
        if catalog.heaps.iter().any(lacks_key) {
            let message = format!("the changes of {name} do not all identify a row by one unique key");
            return Err(build_identity_error(message, table));
        }
        if let Some(column) = key.iter().find(|column| catalog.generated_columns.contains(column)) {
            return Err(Error::invalid(format!("the key of {name} has the generated column `{column}`, which is not published"))
                .with_fix("on Postgres 18, set `publish_generated_columns = stored` on the publication; otherwise choose another `key` under REPLICA IDENTITY FULL"));
        }
        Ok(name
            .columns
            .iter()
            .map(|column| &column.identity.name)
            .filter(|column| key.contains(column))
            .cloned()
            .collect())
    }
}

/// The fix has no SQL, since only `doctor` tests whether that would make the application's writes fail.
fn build_identity_error(message: String, table: &CapturedTable) -> Error {
    Error::invalid(message)
        .with_fix(
            "the table or its partitions need REPLICA IDENTITY FULL; `lakegate doctor` prints the SQL, if that is safe",
        )
        .with_cause(Cause::NeedsFullIdentity(table.definition.oid))
}

/// Fails if the settings hide the key that changes are applied by, or that TOAST values are read again by.
pub fn require_usable_key(table: &CapturedTable, catalog: &CatalogTable) -> Result<()> {
    let (key, others): (Vec<_>, Vec<_>) =
        table.list_columns().partition(|(column, _)| table.key.contains(&column.identity.name));
    let may_read_again = catalog.heaps.iter().any(|heap| heap.identity != 'f' && heap.definition.toast_oid != 0)
        && others.iter().any(|(column, policy)| {
            policy.treatment < Treatment::Redact && catalog.toastable_columns.contains(&column.identity.name)
        });
    for (column, policy) in key {
        let subject = format!("`{}` is in the key of {}", column.identity.name, table.definition);
        match policy.treatment {
            Treatment::Redact | Treatment::Exclude => {
                return Err(Error::invalid(format!("{subject}, so it cannot be left out or redacted"))
                    .with_fix("deliver it, or mask it with `hash`"));
            }
            Treatment::Hash if may_read_again => {
                let message =
                    format!("{subject}, and with `hash` an unchanged TOAST value could not be read again by that key");
                return Err(build_identity_error(message, table));
            }
            Treatment::Value | Treatment::Text | Treatment::Hash => {}
        }
    }
    Ok(())
}

/// Fails if the stream and a snapshot of the table would differ, or if its rows do not fit a batch.
pub fn require_whole_table(table: &CapturedTable, catalog: &CatalogTable) -> Result<()> {
    let name = &table.definition;
    if catalog.is_filtered {
        return Err(Error::invalid(format!("the publication has a row filter or a column list for {name}"))
            .with_fix("publish the whole table, and choose its columns with `columns` or `exclude`"));
    }
    if let Some(heap) = catalog.heaps.iter().find(|heap| !heap.is_logged) {
        return Err(Error::invalid(format!(
            "the partition {} of {name} is unlogged or foreign, so it sends no changes",
            heap.name
        ))
        .with_fix("make it a logged table, or detach it"));
    }
    let mut delivered =
        table.list_columns().filter(|(_, policy)| policy.is_delivered()).map(|(column, _)| &column.identity.name);
    match delivered.find(|column| METADATA_COLUMNS.contains(&column.as_str())) {
        Some(column) => {
            Err(Error::invalid(format!("{name} has a column `{column}`, which batches need for their own"))
                .with_fix("list it under `exclude`"))
        }
        None => Ok(()),
    }
}
