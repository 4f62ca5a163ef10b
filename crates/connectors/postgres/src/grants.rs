//! The column privileges that a source needs. A hint never asks for a column that the pipeline leaves out.

use lakegate_config::file::{Mask, Track};
use lakegate_core::{Error, ErrorKind, Result};

use crate::{SourceTable, quote_identifier};

impl SourceTable<'_> {
    /// The system columns that only some batches need, and that the role may not read.
    fn list_denied_system_columns(&self) -> Vec<&'static str> {
        let catalog = &self.catalog;
        let has_children = catalog.kind == 'p' || catalog.heaps.len() > 1;
        let names = ["ctid"].into_iter().chain(has_children.then_some("tableoid"));
        names.filter(|name| self.is_tracked && !catalog.can_select(name)).collect()
    }

    fn format_grant(&self, columns: &[&str]) -> String {
        let columns: Vec<String> = columns.iter().map(|name| quote_identifier(name)).collect();
        format!("GRANT SELECT ({}) ON {} TO {}", columns.join(", "), self.table(), self.catalog.role)
    }

    /// The `GRANT` for the columns that are needed and denied, if there are any.
    pub(crate) fn format_grant_fix(&self) -> Result<Option<String>> {
        let (catalog, config) = (&self.catalog, self.config);
        let has_no_grant = catalog.columns.iter().all(|column| !catalog.can_select(&column.identity.name));
        let has_redacted_column = config.mask.values().any(|mask| *mask == Mask::Redact);
        if has_no_grant && config.columns.is_none() && config.exclude.is_empty() && !has_redacted_column {
            return Ok(Some(format!("GRANT SELECT ON {} TO {}", self.table(), catalog.role)));
        }
        let mut denied = self.find_relevant_columns()?;
        let tracking_column = match &config.track {
            Track::Xmin => "xmin",
            Track::Column(name) => name,
        };
        if self.is_tracked && !denied.contains(&tracking_column) {
            denied.push(tracking_column);
        }
        denied.retain(|name| !catalog.can_select(name));
        let has_delivered_column =
            self.list_delivered_columns()?.iter().any(|column| denied.contains(&column.name.as_str()));
        let alternative = if has_delivered_column { "; or leave columns out with `columns` or `exclude`" } else { "" };
        denied.extend(self.list_denied_system_columns());
        Ok((!denied.is_empty()).then(|| self.format_grant(&denied) + alternative))
    }

    /// The grants whose absence would fail a later batch.
    pub(crate) fn find_grant_advice(&self) -> Option<Error> {
        let denied = self.list_denied_system_columns();
        (!denied.is_empty()).then(|| {
            let message = format!(
                "the role may not read {} of {}, which a batch larger than `slice_mb` or a change of the partitions needs",
                denied.join(" and "),
                self.table()
            );
            ErrorKind::AccessDenied.with_message(message).with_fix(self.format_grant(&denied))
        })
    }
}
