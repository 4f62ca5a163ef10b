"""Builds table metadata from updates, by the rules of Java's `TableMetadata.Builder`."""

import copy
import itertools
import time
import uuid

from ..web import Json
from . import schemas
from .errors import build_error, require

LAST_ADDED = -1
NO_SNAPSHOT = -1
FIRST_PARTITION_FIELD_ID = 1000
MAX_FORMAT_VERSION = 3
MAX_CLOCK_SKEW_MS = 60_000
DEFAULT_PREVIOUS_VERSIONS = "100"
RESERVED_PROPERTIES = {
    "format-version",
    "uuid",
    "snapshot-count",
    "current-snapshot-id",
    "current-snapshot-summary",
    "current-snapshot-timestamp-ms",
    "current-schema",
    "default-partition-spec",
    "default-sort-order",
}
# For each versioned list of the metadata: the key of an item's id, and the key of the current item's id.
ID_KEYS = {
    "schemas": ("schema-id", "current-schema-id"),
    "partition-specs": ("spec-id", "default-spec-id"),
    "sort-orders": ("order-id", "default-sort-order-id"),
}


def build_empty_metadata(format_version: int) -> Json:
    require(1 <= format_version <= MAX_FORMAT_VERSION, f"Unsupported format version: v{format_version}")
    return {
        "format-version": format_version,
        "table-uuid": str(uuid.uuid4()),
        "location": None,
        "last-sequence-number": 0,
        "last-updated-ms": 0,
        "last-column-id": 0,
        "current-schema-id": None,
        "schemas": [],
        "default-spec-id": None,
        "partition-specs": [],
        "last-partition-id": FIRST_PARTITION_FIELD_ID - 1,
        "default-sort-order-id": None,
        "sort-orders": [],
        "properties": {},
        "current-snapshot-id": NO_SNAPSHOT,
        "refs": {},
        "snapshots": [],
        "statistics": [],
        "partition-statistics": [],
        "snapshot-log": [],
        "metadata-log": [],
    }


def build_initial_metadata(request: Json, location: str) -> Json:
    """The metadata for a create request. Field, schema, spec and order ids are all reassigned."""
    properties = {"write.parquet.compression-codec": "zstd"} | request.get("properties", {})
    version = properties.pop("format-version", "2")
    require(version.isdecimal(), f"Invalid format-version: {version}")
    base = build_empty_metadata(int(version))
    schemas.validate_schema(request["schema"], int(version))
    schema, new_ids = schemas.assign_fresh_ids(request["schema"])

    def remap_fields(key: str) -> list[Json]:
        fields = request.get(key, {}).get("fields", [])
        schemas.validate_transforms(fields, request["schema"])
        return [field | {"source-id": new_ids.get(field["source-id"], 0), "field-id": None} for field in fields]

    sort_fields = [
        {key: value for key, value in field.items() if key != "field-id"} for field in remap_fields("write-order")
    ]
    updates: list[Json] = [
        {"action": "add-schema", "schema": schema},
        {"action": "set-current-schema", "schema-id": LAST_ADDED},
        {"action": "add-spec", "spec": {"fields": remap_fields("partition-spec")}},
        {"action": "set-default-spec", "spec-id": LAST_ADDED},
        {"action": "add-sort-order", "sort-order": {"fields": sort_fields}},
        {"action": "set-default-sort-order", "sort-order-id": LAST_ADDED},
        {"action": "set-location", "location": location},
        {"action": "set-properties", "updates": properties},
    ]
    return apply_updates(base, None, updates)


def apply_updates(base: Json, base_location: str | None, updates: list[Json]) -> Json:
    """Returns the next metadata, or `base` itself if nothing changes. `base_location` is None for a new table."""
    builder = _Builder(base, is_new_table=base_location is None)
    for update in updates:
        builder.apply_update(update)
    return base if base_location and builder.metadata == base else builder.build_metadata(base_location)


class _Builder:
    def __init__(self, base: Json, is_new_table: bool) -> None:
        self.base = base
        self.is_new_table = is_new_table
        # Items are never mutated, so a commit does not copy each snapshot.
        self.metadata = {key: copy.copy(value) for key, value in base.items()}
        self.last_added_ids: dict[str, int | None] = {}
        self.added_snapshot_ids: set[int] = set()
        self.updated_ms = time.time_ns() // 1_000_000

    def apply_update(self, update: Json) -> None:
        metadata = self.metadata
        match update["action"]:
            case "assign-uuid":
                require(self.is_new_table or update["uuid"] == metadata["table-uuid"], "Cannot reassign the uuid")
                metadata["table-uuid"] = update["uuid"]
            case "upgrade-format-version":
                old, new = metadata["format-version"], update["format-version"]
                require(old <= new <= MAX_FORMAT_VERSION, f"Cannot change a v{old} table to v{new}")
                metadata["format-version"] = new
            case "add-schema":
                self._add_schema(update["schema"], update.get("last-column-id"))
            case "set-current-schema":
                self._set_current("schemas", update["schema-id"])
            case "remove-schemas":
                self._remove_items("schemas", update["schema-ids"])
            case "add-spec":
                self._add_spec(update["spec"]["fields"])
            case "set-default-spec":
                self._set_current("partition-specs", update["spec-id"])
            case "remove-partition-specs":
                self._remove_items("partition-specs", update["spec-ids"])
            case "add-sort-order":
                fields = update["sort-order"]["fields"]
                schemas.validate_transforms(fields, self._get_current("schemas"))
                # Id 0 is reserved for the unsorted order.
                next_id = max(1, self._get_next_id("sort-orders")) if fields else 0
                self._add_item("sort-orders", {"fields": fields}, next_id)
            case "set-default-sort-order":
                self._set_current("sort-orders", update["sort-order-id"])
            case "add-snapshot":
                self._add_snapshot(update["snapshot"])
            case "set-snapshot-ref":
                self._set_ref(update["ref-name"], {k: v for k, v in update.items() if k not in ("action", "ref-name")})
            case "remove-snapshots":
                self._remove_snapshots(set(update["snapshot-ids"]))
            case "remove-snapshot-ref":
                metadata["refs"].pop(update["ref-name"], None)
            case "set-location":
                metadata["location"] = update["location"].rstrip("/")
            case "set-properties":
                reserved = sorted(RESERVED_PROPERTIES & update["updates"].keys())
                require(not reserved, f"Table properties should not contain reserved properties, but got {reserved}")
                metadata["properties"] |= update["updates"]
            case "remove-properties":
                for key in update["removals"]:
                    metadata["properties"].pop(key, None)
            case "set-statistics" | "set-partition-statistics" as action:
                key = action.removeprefix("set-")
                self._remove_by_snapshot(key, {update[key]["snapshot-id"]})
                metadata[key].append(update[key])
            case "remove-statistics" | "remove-partition-statistics" as action:
                self._remove_by_snapshot(action.removeprefix("remove-"), {update["snapshot-id"]})
            case action:
                raise NotImplementedError(action)

    def build_metadata(self, base_location: str | None) -> Json:
        metadata, schema = self.metadata, self._get_current("schemas")
        require(metadata["location"], "The table has no location")
        partition_fields = self._get_current("partition-specs")["fields"]
        schemas.validate_transforms(partition_fields + self._get_current("sort-orders")["fields"], schema)
        metadata["last-updated-ms"] = self.updated_ms
        metadata["current-snapshot-id"] = metadata["refs"].get("main", {}).get("snapshot-id", NO_SNAPSHOT)
        self._prune_snapshot_log()
        if base_location:
            limit = metadata["properties"].get("write.metadata.previous-versions-max", DEFAULT_PREVIOUS_VERSIONS)
            require(limit.isdecimal(), f"Invalid write.metadata.previous-versions-max: {limit}")
            entry = {"timestamp-ms": self.base["last-updated-ms"], "metadata-file": base_location}
            metadata["metadata-log"] = [*metadata["metadata-log"], entry][-max(1, int(limit)) :]
        for log in ("snapshot-log", "metadata-log"):
            timestamps = [*(entry["timestamp-ms"] for entry in metadata[log]), self.updated_ms]
            require(
                all(later - earlier >= -MAX_CLOCK_SKEW_MS for earlier, later in itertools.pairwise(timestamps)),
                f"Invalid update timestamp {self.updated_ms}: over a minute before an entry of {log}",
            )
        if metadata["format-version"] == 1:
            return metadata | {"schema": schema, "partition-spec": partition_fields}
        if metadata["format-version"] >= 3:
            metadata.setdefault("next-row-id", 0)
        return {key: value for key, value in metadata.items() if key not in ("schema", "partition-spec")}

    def _find_item(self, kind: str, item_id: int | None) -> Json | None:
        return next((item for item in self.metadata[kind] if item[ID_KEYS[kind][0]] == item_id), None)

    def _get_current(self, kind: str) -> Json:
        current_key = ID_KEYS[kind][1]
        if item := self._find_item(kind, self.metadata[current_key]):
            return item
        raise build_error(400, f"The table has no {current_key}")

    def _get_next_id(self, kind: str) -> int:
        return int(max((item[ID_KEYS[kind][0]] for item in self.metadata[kind]), default=-1)) + 1

    def _add_item(self, kind: str, content: Json, new_id: int) -> bool:
        """Adds `content` as `new_id`, whatever id the client sent. Returns False if an equal item exists."""
        id_key = ID_KEYS[kind][0]
        for item in self.metadata[kind]:
            if item == content | {id_key: item[id_key]}:
                # As in Java, -1 then refers to nothing, unless this commit added the item.
                self.last_added_ids[kind] = None if item in self.base[kind] else item[id_key]
                return False
        self.metadata[kind].append({id_key: new_id} | content)
        self.last_added_ids[kind] = new_id
        return True

    def _set_current(self, kind: str, requested_id: int) -> None:
        id_key, current_key = ID_KEYS[kind]
        item_id = self.last_added_ids.get(kind) if requested_id == LAST_ADDED else requested_id
        require(item_id is not None, f"Cannot set last added {id_key}: none has been added")
        require(self._find_item(kind, item_id), f"Cannot set {current_key} to unknown id: {item_id}")
        self.metadata[current_key] = item_id

    def _remove_items(self, kind: str, item_ids: list[int]) -> None:
        id_key, current_key = ID_KEYS[kind]
        require(self.metadata[current_key] not in item_ids, f"Cannot remove the {current_key}")
        self.metadata[kind] = [item for item in self.metadata[kind] if item[id_key] not in item_ids]

    def _add_schema(self, schema: Json, last_column_id: int | None) -> None:
        schemas.validate_schema(schema, self.metadata["format-version"])
        previous_id = self.metadata["last-column-id"]
        minimum_id = max([previous_id, *schemas.index_columns(schema)])
        last_column_id = minimum_id if last_column_id is None else last_column_id
        require(last_column_id >= minimum_id, f"Invalid last column ID: {last_column_id} < {minimum_id}")
        content = {"type": "struct", "fields": schema["fields"]}
        if identifier_ids := schema.get("identifier-field-ids"):
            content["identifier-field-ids"] = sorted(identifier_ids)
        if self._add_item("schemas", content, self._get_next_id("schemas")) and not self.is_new_table:
            schemas.validate_evolution(self._get_current("schemas"), schema, self.base["last-column-id"])
        self.metadata["last-column-id"] = last_column_id

    def _add_spec(self, fields: list[Json]) -> None:
        # Java numbers fields without an id from 1000, whatever ids earlier specs use.
        default_ids = itertools.count(FIRST_PARTITION_FIELD_ID)
        fields = [field | {"field-id": field.get("field-id") or next(default_ids)} for field in fields]
        schemas.validate_partition_fields(fields, self._get_current("schemas"))
        for spec, new in itertools.product(self.metadata["partition-specs"], fields):
            for old in spec["fields"]:
                is_equivalent = old["source-id"] == new["source-id"] and (
                    old["transform"] == new["transform"] or "void" in (old["transform"], new["transform"])
                )
                require(
                    old["field-id"] != new["field-id"] or is_equivalent, f"Conflicting partition fields: {old}, {new}"
                )
        self._add_item("partition-specs", {"fields": fields}, self._get_next_id("partition-specs"))
        self.metadata["last-partition-id"] = max([self.metadata["last-partition-id"], *(f["field-id"] for f in fields)])

    def _has_snapshot(self, snapshot_id: int) -> bool:
        return any(snapshot["snapshot-id"] == snapshot_id for snapshot in self.metadata["snapshots"])

    def _add_snapshot(self, snapshot: Json) -> None:
        metadata, snapshot_id = self.metadata, snapshot["snapshot-id"]
        require(not self._has_snapshot(snapshot_id), f"Snapshot already exists for id: {snapshot_id}")
        operation = snapshot["summary"].get("operation")
        require(operation in ("append", "replace", "overwrite", "delete"), f"Invalid operation: {operation}")
        schema_id = snapshot.get("schema-id")
        require(schema_id is None or self._find_item("schemas", schema_id), f"Unknown schema-id: {schema_id}")
        if metadata["format-version"] >= 2:
            require("sequence-number" in snapshot, "The snapshot has no sequence-number")
            number, last = snapshot["sequence-number"], metadata["last-sequence-number"]
            # Java exempts a snapshot without a parent, and so lets last-sequence-number decrease.
            if number <= last:
                raise build_error(
                    409, f"Cannot add snapshot with sequence number {number} older than last sequence number {last}"
                )
            metadata["last-sequence-number"] = number
        if metadata["format-version"] >= 3:
            require(
                {"first-row-id", "added-rows"} <= snapshot.keys(), "A v3 snapshot needs first-row-id and added-rows"
            )
            if snapshot["first-row-id"] < metadata.setdefault("next-row-id", 0):
                raise build_error(409, "Cannot add a snapshot, first-row-id is behind table next-row-id")
            metadata["next-row-id"] += snapshot["added-rows"]
        metadata["snapshots"].append(snapshot)
        self.added_snapshot_ids.add(snapshot_id)
        self.updated_ms = snapshot["timestamp-ms"]

    def _set_ref(self, name: str, ref: Json) -> None:
        snapshot_id = ref["snapshot-id"]
        require(self._has_snapshot(snapshot_id), f"Cannot set {name} to unknown snapshot: {snapshot_id}")
        if ref["type"] == "tag":
            require(name != "main", "main must be a branch")
            require(not ref.keys() & {"max-snapshot-age-ms", "min-snapshots-to-keep"}, "Tags do not retain snapshots")
        if name == "main" and self.metadata["refs"].get(name) != ref:
            self.metadata["snapshot-log"].append({"timestamp-ms": self.updated_ms, "snapshot-id": snapshot_id})
        self.metadata["refs"][name] = ref

    def _remove_by_snapshot(self, key: str, snapshot_ids: set[int]) -> None:
        self.metadata[key] = [item for item in self.metadata[key] if item["snapshot-id"] not in snapshot_ids]

    def _remove_snapshots(self, snapshot_ids: set[int]) -> None:
        """As in Java, a ref to a removed snapshot is silently removed too, even `main`."""
        for key in ("snapshots", "statistics", "partition-statistics"):
            self._remove_by_snapshot(key, snapshot_ids)
        refs = self.metadata["refs"]
        self.metadata["refs"] = {name: ref for name, ref in refs.items() if ref["snapshot-id"] not in snapshot_ids}

    def _prune_snapshot_log(self) -> None:
        """Drops this commit's intermediate snapshots, and every entry up to the last one of a removed snapshot."""
        existing_ids = {snapshot["snapshot-id"] for snapshot in self.metadata["snapshots"]}
        intermediate_ids = self.added_snapshot_ids - {self.metadata["current-snapshot-id"]}
        log: list[Json] = []
        for entry in self.metadata["snapshot-log"]:
            if entry["snapshot-id"] not in existing_ids:
                log.clear()
            elif entry["snapshot-id"] not in intermediate_ids:
                log.append(entry)
        self.metadata["snapshot-log"] = log
