//! The masks of a `new_rows` trigger: which column has which, and how they differ from those of earlier rows.

use lakegate_config::file::Mask;
use lakegate_core::{Error, ErrorKind, Result, format_variant};
use lakegate_state::{
    masks::MaskState,
    pipeline::PipelineState,
    source::{ChangeSubject, SourceChange, SourceColumn, TransactionRange},
};

use crate::{SourceTable, quote_identifier};

impl SourceTable<'_> {
    /// The mask that the trigger gives the column `name`.
    pub(crate) fn find_mask(&self, name: &str) -> Option<Mask> {
        self.config.find_mask(name, |written| self.catalog.find_column(written).is_some())
    }

    /// A misspelt name is an error, or the column that it meant would leak.
    pub(crate) fn verify_mask_settings(&self) -> Result<()> {
        self.config.mask.keys().try_for_each(|name| self.resolve_column(name, "mask").map(drop))?;
        match self.resolve_key()?.iter().find(|name| self.find_mask(name) == Some(Mask::Redact)) {
            Some(name) => Err(Error::invalid(format!(
                "`{name}` is in the key of {}, so with `redact` its rows could not be identified",
                self.table()
            ))
            .with_fix("use `hash`, or set `key` to other columns")),
            None => Ok(()),
        }
    }

    /// `delete_rows` finds rows by the key values in the batch.
    pub(crate) fn require_unmasked_key(&self) -> Result<()> {
        match self.resolve_key()?.iter().find(|name| self.find_mask(name).is_some()) {
            Some(name) => {
                Err(Error::invalid(format!("cannot delete from {}: its key column `{name}` is masked", self.table()))
                    .with_fix("set `key` to unmasked columns, or remove `delete_rows`"))
            }
            None => Ok(()),
        }
    }

    /// The item of a select list for the column `name`. A hashed column is selected as its type's output text.
    pub(crate) fn render_column(&self, name: &str) -> String {
        let quoted = quote_identifier(name);
        match self.find_mask(name) {
            None => quoted,
            Some(Mask::Hash) => {
                format!("CASE WHEN num_nulls({quoted}) = 0 THEN format('%s', {quoted}) END AS {quoted}")
            }
            // Unlike a cast of NULL, this passes a domain's NOT NULL. It needs no privilege on the column.
            Some(Mask::Redact) => format!("(NULL::{}).{quoted} AS {quoted}", self.table()),
        }
    }

    /// Fails if a masked column would be delivered under another name with a weaker mask or none.
    /// Only an edit of the trigger resolves this; `accept` and `resync` do not.
    pub(crate) fn require_no_bypassed_mask(&self, masks: &MaskState) -> Result<()> {
        let catalog = &self.catalog;
        if masks.relation != Some((catalog.server.system.clone(), catalog.database.clone(), catalog.oid)) {
            return Ok(());
        }
        for bound in &masks.columns {
            let mut columns = catalog.columns.iter().map(|column| &column.identity);
            if let Some(column) = columns.find(|column| Some(column.number) == bound.number)
                && column.name != bound.name
                && let Some(mask) = bound.mask.max(self.find_mask(&bound.name))
                && self.config.selects_column(&column.name)
                && self.find_mask(&column.name) < Some(mask)
            {
                return Err(Error::invalid(format!(
                    "the masked column `{}` of {} was renamed to `{}`, which would bypass its mask",
                    bound.name,
                    self.table(),
                    column.name
                ))
                .with_fix(format!(
                    "write `{}: {}` under `mask`, or leave the column out, and deploy",
                    column.name,
                    format_variant(&mask)
                )));
            }
        }
        Ok(())
    }

    /// The masks of `columns` that differ from those in `masks`. Before any delivery, only a weaker mask counts.
    pub(crate) fn detect_mask_edit(
        &self,
        state: &PipelineState,
        masks: &MaskState,
        columns: &[SourceColumn],
    ) -> Option<SourceChange> {
        let has_delivered = state.checkpoint.is_some() && state.claims > u64::from(state.claim.is_some());
        let edits = columns.iter().filter_map(|column| {
            let previous = masks.columns.iter().find(|bound| bound.name == column.name)?.mask;
            (has_delivered || column.mask < previous).then_some((column.name.as_str(), previous))
        });
        self.build_mask_change(edits)
    }

    /// The masks that differ from those that `range` was planned or read with.
    pub(crate) fn detect_mask_edit_since(&self, range: &TransactionRange) -> Option<SourceChange> {
        let columns = range.identity.columns.iter().filter(|column| self.config.selects_column(&column.name));
        self.build_mask_change(columns.map(|column| (column.name.as_str(), column.mask)))
    }

    fn build_mask_change<'c>(&self, previous: impl Iterator<Item = (&'c str, Option<Mask>)>) -> Option<SourceChange> {
        let describe_mask = |mask: Option<Mask>| match mask {
            None => "unmasked",
            Some(Mask::Hash) => "hashed",
            Some(Mask::Redact) => "redacted",
        };
        let (subjects, descriptions): (Vec<_>, Vec<_>) = previous
            .map(|(name, old)| (name, old, self.find_mask(name)))
            .filter(|(_, old, new)| old != new)
            .map(|(name, old, new)| {
                let text = format!("`{name}` was {} and would now be {}", describe_mask(old), describe_mask(new));
                (ChangeSubject::Mask(name.into(), new), text)
            })
            .unzip();
        (!subjects.is_empty()).then(|| SourceChange {
            subjects,
            error: ErrorKind::SchemaChanged.with_message(format!(
                "`mask` was edited for {}: {}. Delivered files keep their values. If that is a mistake, restore `mask` and deploy",
                self.table(),
                descriptions.join("; ")
            )),
            horizon: None,
        })
    }
}

/// The change that stops a pipeline if the secret `secret_name`, whose key has `key_id`, no longer has the earlier key.
pub fn detect_key_change(state: &PipelineState, secret_name: &str, key_id: &str) -> Option<SourceChange> {
    let known_id = state.masks.as_ref()?.key_id.as_ref()?;
    (known_id != key_id).then(|| SourceChange {
        subjects: vec![ChangeSubject::MaskKey(key_id.into())],
        error: ErrorKind::SourceChanged.with_message(format!(
            "the mask key in the secret `{secret_name}` changed, so new hashes would not match those of earlier rows. Restoring the earlier key also resolves this"
        )),
        horizon: None,
    })
}
