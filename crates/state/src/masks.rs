//! The masks that a `new_rows` trigger has applied. They outlast `resync`, so that no rename frees a column of its mask.

use lakegate_config::file::Mask;
use serde::{Deserialize, Serialize};

use crate::{
    is_default,
    source::{ChangeSubject, SourceIdentity},
};

/// The columns of a source with their masks, as of the last verified range.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MaskState {
    /// The cluster, the database and the OID that the column numbers belong to. `None` in format 1.
    pub relation: Option<(String, String, u32)>,
    /// Every column that is or was delivered.
    pub columns: Vec<MaskBinding>,
    /// Identifies the key that `extract` has hashed with since the last first load.
    #[serde(default, skip_serializing_if = "is_default")]
    pub key_id: Option<String>,
}

/// One column and its mask.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MaskBinding {
    pub name: String,
    /// As in `pg_attribute`. `None` in format 1.
    pub number: Option<i16>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub mask: Option<Mask>,
}

impl MaskState {
    /// Binds the masks of `identity`. A column that is now left out keeps its last mask.
    pub fn bind_columns(&mut self, identity: &SourceIdentity) {
        let catalog = identity.catalog.as_ref();
        let relation = catalog.map(|known| (identity.system.clone(), identity.database.clone(), known.relation_oid));
        let previous = std::mem::take(&mut self.columns);
        let existing = catalog.map_or(&[][..], |catalog| &catalog.columns);
        for column in &identity.columns {
            let number = existing.iter().find(|other| other.name == column.name).map(|other| other.number);
            self.columns.push(MaskBinding { name: column.name.clone(), number, mask: column.mask });
        }
        for binding in previous.into_iter().filter(|_| self.relation == relation) {
            if self.columns.iter().all(|other| other.number != binding.number)
                && let Some(column) = existing.iter().find(|column| Some(column.number) == binding.number)
            {
                self.columns.push(MaskBinding { name: column.name.clone(), ..binding });
            }
        }
        self.relation = relation;
    }

    /// Adopts the mask or the key that `subject` reported.
    pub(crate) fn accept_subject(&mut self, subject: &ChangeSubject) {
        if let ChangeSubject::Mask(name, mask) = subject {
            self.columns.iter_mut().filter(|column| column.name == *name).for_each(|column| column.mask = *mask);
        }
        if let ChangeSubject::MaskKey(id) = subject {
            self.key_id = Some(id.clone());
        }
    }
}
