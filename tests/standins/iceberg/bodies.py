"""The request bodies of the REST specification. Unlike Java, the fake rejects unknown fields and coerces no value."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError

from ..web import Json, Request
from .errors import build_error

Int = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Long = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Positive = Annotated[int, Field(gt=0, lt=2**63)]
Name = Annotated[str, Field(min_length=1)]
Uuid = Annotated[str, Field(pattern=r"^(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$")]
type FieldType = str | StructType | ListType | MapType


class Body(BaseModel):
    model_config = ConfigDict(
        strict=True, extra="forbid", defer_build=True, alias_generator=lambda name: name.replace("_", "-")
    )

    @classmethod
    def parse_request(cls, request: Request) -> Json:
        """Returns the validated body without its null fields."""
        if request.headers.get_content_type() != "application/json":
            raise build_error(415, "Content-Type must be application/json")
        try:
            return cls.model_validate_json(request.body).model_dump(by_alias=True, exclude_none=True)
        except ValidationError as error:
            problems = [f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors()]
            raise build_error(400, f"Malformed request: {'; '.join(problems)}") from error


class StructField(Body):
    id: Int
    name: Name
    type: FieldType
    required: bool
    doc: str | None = None
    initial_default: JsonValue = None
    write_default: JsonValue = None


class StructType(Body):
    type: Literal["struct"]
    fields: list[StructField]


class ListType(Body):
    type: Literal["list"]
    element_id: Int
    element: FieldType
    element_required: bool


class MapType(Body):
    type: Literal["map"]
    key_id: Int
    key: FieldType
    value_id: Int
    value: FieldType
    value_required: bool


class Schema(StructType):
    schema_id: Int | None = None
    identifier_field_ids: list[Int] | None = None


class PartitionField(Body):
    field_id: Int | None = None
    source_id: Int
    name: Name
    transform: str


class PartitionSpec(Body):
    spec_id: Int | None = None
    fields: list[PartitionField]


class SortField(Body):
    source_id: Int
    transform: str
    direction: Literal["asc", "desc"]
    null_order: Literal["nulls-first", "nulls-last"]


class SortOrder(Body):
    order_id: Int
    fields: list[SortField]


class Snapshot(Body):
    snapshot_id: Long
    parent_snapshot_id: Long | None = None
    sequence_number: Long | None = None
    timestamp_ms: Long
    manifest_list: Name
    first_row_id: Long | None = None
    added_rows: Long | None = None
    summary: dict[str, str]
    schema_id: Int | None = None


class BlobMetadata(Body):
    type: str
    snapshot_id: Long
    sequence_number: Long
    fields: list[Int]
    properties: dict[str, str] | None = None


class PartitionStatisticsFile(Body):
    snapshot_id: Long
    statistics_path: Name
    file_size_in_bytes: Long


class StatisticsFile(PartitionStatisticsFile):
    file_footer_size_in_bytes: Long
    blob_metadata: list[BlobMetadata]


class AssignUuid(Body):
    action: Literal["assign-uuid"]
    uuid: Uuid


class UpgradeFormatVersion(Body):
    action: Literal["upgrade-format-version"]
    format_version: Int


class AddSchema(Body):
    action: Literal["add-schema"]
    new_schema: Schema = Field(alias="schema")
    last_column_id: Int | None = None


class SetCurrentSchema(Body):
    action: Literal["set-current-schema"]
    schema_id: Int


class RemoveSchemas(Body):
    action: Literal["remove-schemas"]
    schema_ids: list[Int]


class AddSpec(Body):
    action: Literal["add-spec"]
    spec: PartitionSpec


class SetDefaultSpec(Body):
    action: Literal["set-default-spec"]
    spec_id: Int


class RemovePartitionSpecs(Body):
    action: Literal["remove-partition-specs"]
    spec_ids: list[Int]


class AddSortOrder(Body):
    action: Literal["add-sort-order"]
    sort_order: SortOrder


class SetDefaultSortOrder(Body):
    action: Literal["set-default-sort-order"]
    sort_order_id: Int


class AddSnapshot(Body):
    action: Literal["add-snapshot"]
    snapshot: Snapshot


class SetSnapshotRef(Body):
    action: Literal["set-snapshot-ref"]
    ref_name: Name
    type: Literal["tag", "branch"]
    snapshot_id: Long
    max_ref_age_ms: Positive | None = None
    max_snapshot_age_ms: Positive | None = None
    min_snapshots_to_keep: Positive | None = None


class RemoveSnapshots(Body):
    action: Literal["remove-snapshots"]
    snapshot_ids: list[Long]


class RemoveSnapshotRef(Body):
    action: Literal["remove-snapshot-ref"]
    ref_name: Name


class SetLocation(Body):
    action: Literal["set-location"]
    location: Name


class SetProperties(Body):
    action: Literal["set-properties"]
    updates: dict[str, str]


class RemoveProperties(Body):
    action: Literal["remove-properties"]
    removals: list[str]


class SetStatistics(Body):
    action: Literal["set-statistics"]
    snapshot_id: Long | None = None
    statistics: StatisticsFile


class SetPartitionStatistics(Body):
    action: Literal["set-partition-statistics"]
    partition_statistics: PartitionStatisticsFile


class RemoveStatistics(Body):
    action: Literal["remove-statistics", "remove-partition-statistics"]
    snapshot_id: Long


class AssertCreate(Body):
    type: Literal["assert-create"]


class AssertTableUuid(Body):
    type: Literal["assert-table-uuid"]
    uuid: Uuid


class AssertRefSnapshotId(Body):
    type: Literal["assert-ref-snapshot-id"]
    ref: Name
    snapshot_id: Long | None


class AssertLastAssignedFieldId(Body):
    type: Literal["assert-last-assigned-field-id"]
    last_assigned_field_id: Int


class AssertCurrentSchemaId(Body):
    type: Literal["assert-current-schema-id"]
    current_schema_id: Int


class AssertLastAssignedPartitionId(Body):
    type: Literal["assert-last-assigned-partition-id"]
    last_assigned_partition_id: Int


class AssertDefaultSpecId(Body):
    type: Literal["assert-default-spec-id"]
    default_spec_id: Int


class AssertDefaultSortOrderId(Body):
    type: Literal["assert-default-sort-order-id"]
    default_sort_order_id: Int


Update = Annotated[
    AssignUuid
    | UpgradeFormatVersion
    | AddSchema
    | SetCurrentSchema
    | RemoveSchemas
    | AddSpec
    | SetDefaultSpec
    | RemovePartitionSpecs
    | AddSortOrder
    | SetDefaultSortOrder
    | AddSnapshot
    | SetSnapshotRef
    | RemoveSnapshots
    | RemoveSnapshotRef
    | SetLocation
    | SetProperties
    | RemoveProperties
    | SetStatistics
    | SetPartitionStatistics
    | RemoveStatistics,
    Field(discriminator="action"),
]
Requirement = Annotated[
    AssertCreate
    | AssertTableUuid
    | AssertRefSnapshotId
    | AssertLastAssignedFieldId
    | AssertCurrentSchemaId
    | AssertLastAssignedPartitionId
    | AssertDefaultSpecId
    | AssertDefaultSortOrderId,
    Field(discriminator="type"),
]


class TableIdentifier(Body):
    namespace: list[Name]
    name: Name


class CommitTable(Body):
    identifier: TableIdentifier | None = None
    requirements: list[Requirement]
    updates: list[Update]


class CreateTable(Body):
    name: Name
    location: Name | None = None
    table_schema: Schema = Field(alias="schema")
    partition_spec: PartitionSpec | None = None
    write_order: SortOrder | None = None
    stage_create: bool = False
    properties: dict[str, str] | None = None


class CreateNamespace(Body):
    namespace: Annotated[list[Name], Field(min_length=1)]
    properties: dict[str, str] | None = None
