//! Manifest lists: the manifests of one snapshot.

use apache_avro::types::Value;
use lakegate_core::Result;

use super::{avro::*, partition_type::build_summaries};
use crate::metadata::Snapshot;

/// The stems of the names of the counts, in the order of [`super::Status`].
const STATUS_NAMES: [&str; 3] = ["existing", "added", "deleted"];

/// One entry of a manifest list.
#[derive(Clone, Debug)]
pub struct ManifestFile {
    pub path: String,
    pub byte_count: i64,
    pub spec_id: i32,
    pub has_deletes: bool,
    pub sequence_number: i64,
    pub min_sequence_number: i64,
    pub snapshot_id: i64,
    /// For each status, the number of files and of their rows.
    pub counts: [(i32, i64); 3],
    /// The optional array with the range of each partition field.
    pub partitions: Value,
}

pub fn decode_manifest_list(path: &str, bytes: &[u8]) -> Result<Vec<ManifestFile>> {
    decode_file(path, bytes, |mut record| {
        let mut take_counts = |status: &str| {
            // Iceberg's Java library wrote the second name until release 1.4.
            let names = [format!("{status}_files_count"), format!("{status}_data_files_count")];
            let file_count = names.iter().find_map(|name| record.take_integer(name))?;
            Some((file_count as i32, record.take_integer(&format!("{status}_rows_count"))?))
        };
        let [existing, added, deleted] = STATUS_NAMES.map(&mut take_counts);
        let partitions = record.take_items("partitions").map(Record::from_value).map(|mut summary| {
            let contains_nan = Some(summary.take_value("contains_nan")).filter(|value| *value != Value::Null);
            build_record([
                ("contains_null", summary.take_value("contains_null")),
                ("contains_nan", build_optional(contains_nan)),
                ("lower_bound", build_optional(summary.take_bytes("lower_bound"))),
                ("upper_bound", build_optional(summary.take_bytes("upper_bound"))),
            ])
        });
        Some(ManifestFile {
            path: record.take_text("manifest_path")?,
            byte_count: record.take_integer("manifest_length")?,
            spec_id: record.take_integer("partition_spec_id")? as i32,
            // A table that was upgraded from version 1 can lack these three.
            has_deletes: record.take_integer("content") == Some(1),
            sequence_number: record.take_integer("sequence_number").unwrap_or(0),
            min_sequence_number: record.take_integer("min_sequence_number").unwrap_or(0),
            snapshot_id: record.take_integer("added_snapshot_id")?,
            counts: [existing?, added?, deleted?],
            partitions: build_summaries(partitions),
        })
    })
}

pub fn encode_manifest_list(snapshot: &Snapshot, manifests: &[ManifestFile]) -> Result<Vec<u8>> {
    let summary = vec![
        define_field(509, "contains_null", "boolean"),
        define_optional(518, "contains_nan", "boolean"),
        define_optional(510, "lower_bound", "bytes"),
        define_optional(511, "upper_bound", "bytes"),
    ];
    let fields = vec![
        define_field(500, "manifest_path", "string"),
        define_field(501, "manifest_length", "long"),
        define_field(502, "partition_spec_id", "int"),
        define_field(517, "content", "int"),
        define_field(515, "sequence_number", "long"),
        define_field(516, "min_sequence_number", "long"),
        define_field(503, "added_snapshot_id", "long"),
        define_field(504, "added_files_count", "int"),
        define_field(505, "existing_files_count", "int"),
        define_field(506, "deleted_files_count", "int"),
        define_field(512, "added_rows_count", "long"),
        define_field(513, "existing_rows_count", "long"),
        define_field(514, "deleted_rows_count", "long"),
        define_array(507, "partitions", define_record("r508", summary)),
    ];
    let metadata = vec![
        ("format-version", "2".into()),
        ("snapshot-id", snapshot.snapshot_id.to_string()),
        ("parent-snapshot-id", lakegate_core::to_json(&snapshot.parent_snapshot_id)),
        ("sequence-number", snapshot.sequence_number.to_string()),
    ];
    let encode_manifest = |manifest: &ManifestFile| {
        let [existing, added, deleted] = manifest.counts;
        build_record([
            ("manifest_path", manifest.path.as_str().into()),
            ("manifest_length", manifest.byte_count.into()),
            ("partition_spec_id", manifest.spec_id.into()),
            ("content", i32::from(manifest.has_deletes).into()),
            ("sequence_number", manifest.sequence_number.into()),
            ("min_sequence_number", manifest.min_sequence_number.into()),
            ("added_snapshot_id", manifest.snapshot_id.into()),
            ("added_files_count", added.0.into()),
            ("existing_files_count", existing.0.into()),
            ("deleted_files_count", deleted.0.into()),
            ("added_rows_count", added.1.into()),
            ("existing_rows_count", existing.1.into()),
            ("deleted_rows_count", deleted.1.into()),
            ("partitions", manifest.partitions.clone()),
        ])
    };
    encode_file(&define_record("manifest_file", fields), metadata, manifests.iter().map(encode_manifest))
}
