//! Manifests: the data files or the delete files of one partition spec.

mod avro;
mod list;
mod partition_type;

use apache_avro::types::Value;
use lakegate_core::{Result, to_json};
use serde::{Deserialize, Serialize};

use self::{avro::*, partition_type::decode_partition};
pub use self::{
    list::{ManifestFile, decode_manifest_list, encode_manifest_list},
    partition_type::PartitionType,
};
use crate::{metadata::Snapshot, partition::Partition};

/// What a snapshot did with the file of an entry.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Status {
    Existing = 0,
    Added = 1,
    Deleted = 2,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Content {
    #[default]
    Data = 0,
    PositionDeletes = 1,
    EqualityDeletes = 2,
}

/// A data file or a delete file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ContentFile {
    pub content: Content,
    pub path: String,
    pub format: String,
    pub spec_id: i32,
    pub partition: Partition,
    pub row_count: u64,
    pub byte_count: u64,
    pub metrics: Metrics,
    pub split_offsets: Vec<i64>,
    pub equality_ids: Vec<i32>,
    pub sort_order_id: Option<i32>,
    /// The one data file whose rows it deletes.
    pub referenced_path: Option<String>,
    /// The id of the snapshot that added it, its data sequence number and its file sequence number. `None` until then.
    pub provenance: Option<[i64; 3]>,
}

/// Statistics by column id.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Metrics {
    pub byte_counts: Vec<(i32, i64)>,
    pub value_counts: Vec<(i32, i64)>,
    pub null_counts: Vec<(i32, i64)>,
    pub nan_counts: Vec<(i32, i64)>,
    pub lower_bounds: Vec<(i32, Vec<u8>)>,
    pub upper_bounds: Vec<(i32, Vec<u8>)>,
}

impl ContentFile {
    /// The lower and the upper bound of the column `id`.
    pub fn find_bounds(&self, id: i32) -> Option<[&[u8]; 2]> {
        let [lower, upper] = [&self.metrics.lower_bounds, &self.metrics.upper_bounds]
            .map(|bounds| bounds.iter().find(|(column_id, _)| *column_id == id).map(|(_, bound)| bound.as_slice()));
        Some([lower?, upper?])
    }
}

/// The files that `manifest` lists as part of its snapshot.
pub fn decode_manifest(manifest: &ManifestFile, bytes: &[u8]) -> Result<Vec<ContentFile>> {
    let files = decode_file(&manifest.path, bytes, |mut entry| {
        if entry.take_integer("status")? == Status::Deleted as i64 {
            return Some(None);
        }
        let provenance = [
            entry.take_integer("snapshot_id").unwrap_or(manifest.snapshot_id),
            entry.take_integer("sequence_number").unwrap_or(manifest.sequence_number),
            entry.take_integer("file_sequence_number").unwrap_or(manifest.sequence_number),
        ];
        let mut file = Record::from_value(entry.take_value("data_file"));
        let contents = [Content::Data, Content::PositionDeletes, Content::EqualityDeletes];
        Some(Some(ContentFile {
            content: *contents.get(file.take_integer("content").unwrap_or(0) as usize)?,
            path: file.take_text("file_path")?,
            format: file.take_text("file_format")?,
            spec_id: manifest.spec_id,
            partition: decode_partition(file.take_value("partition")),
            row_count: file.take_integer("record_count")?.try_into().ok()?,
            byte_count: file.take_integer("file_size_in_bytes")?.try_into().ok()?,
            metrics: Metrics {
                byte_counts: file.take_map("column_sizes", Record::take_integer),
                value_counts: file.take_map("value_counts", Record::take_integer),
                null_counts: file.take_map("null_value_counts", Record::take_integer),
                nan_counts: file.take_map("nan_value_counts", Record::take_integer),
                lower_bounds: file.take_map("lower_bounds", Record::take_bytes),
                upper_bounds: file.take_map("upper_bounds", Record::take_bytes),
            },
            split_offsets: file.take_items("split_offsets").filter_map(|item| convert_integer(&item)).collect(),
            equality_ids: file
                .take_items("equality_ids")
                .filter_map(|item| Some(convert_integer(&item)? as i32))
                .collect(),
            sort_order_id: file.take_integer("sort_order_id").map(|id| id as i32),
            referenced_path: file.take_text("referenced_data_file"),
            provenance: Some(provenance),
        }))
    })?;
    Ok(files.into_iter().flatten().collect())
}

/// A manifest of `snapshot` at `path`, and its content. `entries` are all data files or all delete files.
pub fn encode_manifest(
    path: String,
    snapshot: &Snapshot,
    partition_type: &PartitionType<'_>,
    entries: &[(Status, &ContentFile)],
) -> Result<(ManifestFile, Vec<u8>)> {
    let has_deletes = entries.iter().any(|(_, file)| file.content != Content::Data);
    let metadata = vec![
        ("format-version", "2".into()),
        ("content", if has_deletes { "deletes" } else { "data" }.into()),
        ("schema", to_json(partition_type.schema)),
        ("schema-id", partition_type.schema.schema_id.to_string()),
        ("partition-spec", to_json(&partition_type.spec.fields)),
        ("partition-spec-id", partition_type.spec.spec_id.to_string()),
    ];
    let records = entries.iter().map(|(status, file)| encode_entry(*status, file, snapshot, partition_type));
    let bytes = encode_file(&define_entry(partition_type), metadata, records)?;
    let (mut counts, mut min_sequence_number) = ([(0, 0); 3], snapshot.sequence_number);
    for (status, file) in entries {
        let (file_count, row_count) = &mut counts[*status as usize];
        (*file_count, *row_count) = (*file_count + 1, *row_count + file.row_count.cast_signed());
        if let (Status::Existing, Some([_, sequence_number, _])) = (status, file.provenance) {
            min_sequence_number = min_sequence_number.min(sequence_number);
        }
    }
    let manifest = ManifestFile {
        path,
        byte_count: bytes.len() as i64,
        spec_id: partition_type.spec.spec_id,
        has_deletes,
        sequence_number: snapshot.sequence_number,
        min_sequence_number,
        snapshot_id: snapshot.snapshot_id,
        counts,
        partitions: partition_type.summarize(entries.iter().map(|(_, file)| &file.partition)),
    };
    Ok((manifest, bytes))
}

fn encode_entry(status: Status, file: &ContentFile, snapshot: &Snapshot, partition_type: &PartitionType<'_>) -> Value {
    let get_provenance = |index: usize| file.provenance.map(|numbers| numbers[index]);
    let snapshot_id = get_provenance(0).filter(|_| status == Status::Existing).unwrap_or(snapshot.snapshot_id);
    let data_file = build_record([
        ("content", (file.content as i32).into()),
        ("file_path", file.path.as_str().into()),
        ("file_format", file.format.as_str().into()),
        ("partition", partition_type.encode_partition(&file.partition)),
        ("record_count", file.row_count.cast_signed().into()),
        ("file_size_in_bytes", file.byte_count.cast_signed().into()),
        ("column_sizes", build_map(&file.metrics.byte_counts)),
        ("value_counts", build_map(&file.metrics.value_counts)),
        ("null_value_counts", build_map(&file.metrics.null_counts)),
        ("nan_value_counts", build_map(&file.metrics.nan_counts)),
        ("lower_bounds", build_map(&file.metrics.lower_bounds)),
        ("upper_bounds", build_map(&file.metrics.upper_bounds)),
        ("key_metadata", build_optional(None::<Value>)),
        ("split_offsets", build_array(file.split_offsets.iter().copied().map(Value::Long))),
        ("equality_ids", build_array(file.equality_ids.iter().copied().map(Value::Int))),
        ("sort_order_id", build_optional(file.sort_order_id)),
        ("referenced_data_file", build_optional(file.referenced_path.as_deref())),
    ]);
    build_record([
        ("status", (status as i32).into()),
        ("snapshot_id", build_optional(Some(snapshot_id))),
        ("sequence_number", build_optional(get_provenance(1))),
        ("file_sequence_number", build_optional(get_provenance(2))),
        ("data_file", data_file),
    ])
}

fn define_entry(partition_type: &PartitionType<'_>) -> serde_json::Value {
    let data_file = vec![
        define_field(134, "content", "int"),
        define_field(100, "file_path", "string"),
        define_field(101, "file_format", "string"),
        define_field(102, "partition", partition_type.define_record()),
        define_field(103, "record_count", "long"),
        define_field(104, "file_size_in_bytes", "long"),
        define_map(108, "column_sizes", 117, "long"),
        define_map(109, "value_counts", 119, "long"),
        define_map(110, "null_value_counts", 121, "long"),
        define_map(137, "nan_value_counts", 138, "long"),
        define_map(125, "lower_bounds", 126, "bytes"),
        define_map(128, "upper_bounds", 129, "bytes"),
        define_optional(131, "key_metadata", "bytes"),
        define_array(132, "split_offsets", "long"),
        define_array(135, "equality_ids", "int"),
        define_optional(140, "sort_order_id", "int"),
        define_optional(143, "referenced_data_file", "string"),
    ];
    let fields = vec![
        define_field(0, "status", "int"),
        define_optional(1, "snapshot_id", "long"),
        define_optional(3, "sequence_number", "long"),
        define_optional(4, "file_sequence_number", "long"),
        define_field(2, "data_file", define_record("r2", data_file)),
    ];
    define_record("manifest_entry", fields)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{
        datum::Datum,
        partition::{PartitionField, PartitionSpec},
        schema::{Column, Schema},
    };

    #[test]
    fn a_manifest_and_its_list_round_trip_with_every_partition_type() {
        let types = ["boolean", "int", "long", "decimal(9, 2)", "date", "timestamptz", "string", "binary", "int"];
        let columns = (1..).zip(types).map(|(id, kind)| Column::new(id, &format!("{id} é"), json!(kind).into()));
        let schema = Schema { fields: columns.collect(), ..Schema::default() };
        let build_field = |column: &Column| PartitionField {
            source_id: column.id,
            field_id: 999 + column.id,
            name: column.name.clone(),
            transform: "identity".into(),
        };
        let spec = PartitionSpec { spec_id: 0, fields: schema.fields.iter().map(build_field).collect() };
        let integers = [1, -2, 1 << 40, -129, -3, -1 << 50].map(|value| Some(Datum::Integer(value)));
        let others = [Some(Datum::Bytes("é".into())), Some(Datum::Bytes(vec![0xff])), None];
        let metrics = Metrics { null_counts: vec![(1, 0)], upper_bounds: vec![(2, vec![7])], ..Metrics::default() };
        let added =
            ContentFile { partition: [&integers[..], &others].concat(), row_count: 5, metrics, ..Default::default() };
        let existing = ContentFile { provenance: Some([70, 2, 3]), ..added.clone() };
        let snapshot = Snapshot { snapshot_id: 80, sequence_number: 9, ..Snapshot::default() };
        let entries = [(Status::Added, &added), (Status::Deleted, &existing), (Status::Existing, &existing)];
        let partition_type = PartitionType::resolve(&spec, [&schema].into_iter()).unwrap();
        let (written, bytes) = encode_manifest("m".into(), &snapshot, &partition_type, &entries).unwrap();

        let list = encode_manifest_list(&snapshot, std::slice::from_ref(&written)).unwrap();
        let read = decode_manifest_list("l", &list).unwrap().remove(0);
        assert_eq!((read.counts, read.min_sequence_number, &read.partitions), ([(1, 5); 3], 2, &written.partitions));
        assert_eq!(
            decode_manifest(&read, &bytes).unwrap(),
            [ContentFile { provenance: Some([80, 9, 9]), ..added }, existing]
        );
    }
}
