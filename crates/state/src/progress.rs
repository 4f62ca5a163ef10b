//! What a step saves between two invocations of one attempt.

use crate::column::Column;
use jiff::Timestamp;
use lakegate_core::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::source::{Slice, SourceLayout};

/// The saved position of an unfinished step. It is stored without a tag, so each variant needs its own JSON shape.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "the progress of a step")]
pub enum StepProgress {
    /// Nothing is saved.
    #[default]
    Empty,
    /// `extract` is reading these slices.
    Slices(SlicePlan),
    /// `extract` is reading the snapshots of a `changes` trigger.
    Snapshot(SnapshotProgress),
    /// A step is working through the parts of a manifest.
    Parts(PartProgress),
    /// A check is waiting for a statement, or `ready` for data.
    Check(CheckProgress),
    /// The `submitted` alert was sent for the job with this token.
    SubmissionAnnounced(String),
    /// `for_each` has sent its failed items back to be checked again.
    ItemsRequeued(bool),
}

/// How a source splits a batch into slices that are read in parallel.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SlicePlan {
    /// Together they cover every row once.
    pub slices: Vec<Slice>,
    /// Only the source interprets it.
    #[serde(rename = "file_nodes")]
    pub layout: SourceLayout,
}

/// The slices of the snapshots in a batch of changes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SnapshotProgress {
    pub slice_count: usize,
    /// The prefix in the work bucket that has one object for each finished slice, and no other.
    pub directory: String,
}

/// How far a step has worked through the parts of a manifest.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PartProgress {
    /// The key of the manifest of a query's result, or of what a check has measured of a large table.
    #[serde(rename = "manifest", skip_serializing_if = "Option::is_none")]
    pub manifest_key: Option<String>,
    /// The number of finished parts.
    #[serde(rename = "delivered", skip_serializing_if = "Option::is_none")]
    pub finished_count: Option<usize>,
    /// The key of the last part whose rows `delete_rows` began to delete.
    #[serde(rename = "deleting", skip_serializing_if = "Option::is_none")]
    pub deleting_key: Option<String>,
    /// The number of deleted rows.
    #[serde(rename = "deleted", skip_serializing_if = "Option::is_none")]
    pub deleted_count: Option<u64>,
}

/// What a check on a table has read so far.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CheckProgress {
    /// The results of the statements that have finished.
    #[serde(rename = "known", skip_serializing_if = "Option::is_none")]
    pub results: Option<PartialResults>,
    /// The last row count that `ready` saw, and since when it has had that value.
    #[serde(rename = "steady", skip_serializing_if = "Option::is_none")]
    pub stable_count: Option<(u64, Timestamp)>,
}

/// Statement results, saved because a warehouse keeps one only briefly or until it is fetched.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PartialResults {
    /// The columns of the table.
    pub columns: Option<Vec<Column>>,
    /// The column that each `orphans` rule refers to.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub referenced_columns: Vec<Column>,
    /// The row of each aggregate query, as text.
    pub rows: Vec<Vec<Option<String>>>,
    /// The URL of each failed rule's sample.
    pub samples: Vec<Option<String>>,
}

/// The payload of one variant of [`StepProgress`].
pub trait ProgressPayload: Default + Sized {
    /// `None` if `progress` is another variant.
    fn from_progress(progress: &StepProgress) -> Option<Self>;
    /// Wraps the payload in its variant.
    fn into_progress(self) -> StepProgress;
}

macro_rules! implement_payload {
    ($($variant:ident($payload:ty)),*) => {$(
        impl ProgressPayload for $payload {
            fn from_progress(progress: &StepProgress) -> Option<Self> {
                if let StepProgress::$variant(payload) = progress { Some(payload.clone()) } else { None }
            }

            fn into_progress(self) -> StepProgress {
                StepProgress::$variant(self)
            }
        }
    )*};
}

implement_payload!(
    Slices(SlicePlan),
    Snapshot(SnapshotProgress),
    Parts(PartProgress),
    Check(CheckProgress),
    SubmissionAnnounced(String),
    ItemsRequeued(bool)
);

impl StepProgress {
    /// The payload, or its default if nothing is saved. Another variant is an error.
    pub fn get_payload<T: ProgressPayload>(&self) -> Result<T> {
        // `{}` has no field to tell its variant by.
        let empty_values = [Self::Empty, Self::Parts(PartProgress::default()), Self::Check(CheckProgress::default())];
        T::from_progress(self)
            .or_else(|| empty_values.contains(self).then(T::default))
            .ok_or_else(|| Error::internal("the step's record holds the progress of another kind of step"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn decode_progress(value: &Value) -> StepProgress {
        serde_json::from_value(value.clone()).unwrap()
    }

    #[test]
    fn every_format_1_shape_is_encoded_as_it_was_stored() {
        for stored in [
            json!(null),
            json!({"slices": ["true"], "file_nodes": [[1, 2]]}),
            json!({"delivered": 3}),
            json!({"delivered": 1, "deleting": "files/a", "deleted": 7}),
            json!({"manifest": "files/m.json", "delivered": 2}),
            json!({"known": {"columns": null, "rows": [["1", null]], "samples": [null]}}),
            json!({"steady": [5, "2027-01-01T00:00:00Z"]}),
            json!("token"),
            json!(true),
        ] {
            assert_eq!(json!(decode_progress(&stored)), stored);
        }
    }

    #[test]
    fn a_marker_wait_with_a_null_count_is_check_progress() {
        assert_eq!(decode_progress(&json!({"steady": null})).get_payload(), Ok(CheckProgress::default()));
    }

    #[test]
    fn an_empty_object_is_the_default_of_every_payload() {
        let progress = decode_progress(&json!(CheckProgress::default().into_progress()));
        assert_eq!(progress.get_payload(), Ok(CheckProgress::default()));
        assert_eq!(progress.get_payload(), Ok(PartProgress::default()));
    }

    #[test]
    fn an_unknown_shape_does_not_decode() {
        for stored in [json!({"delivered": "three"}), json!({"offset": 1}), json!(7), json!({"slices": []})] {
            assert!(serde_json::from_value::<StepProgress>(stored.clone()).is_err(), "{stored}");
        }
    }

    #[test]
    fn the_payload_of_another_variant_is_an_error() {
        assert!(decode_progress(&json!({"delivered": 3})).get_payload::<SlicePlan>().is_err());
    }
}
