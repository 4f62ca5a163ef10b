"""The table specification's rules for schemas, their evolution, and transforms."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..web import Json
from .errors import require

DECIMAL = re.compile(r"decimal\(\s*(\d+)\s*,\s*(\d+)\s*\)")
MAX_DECIMAL_PRECISION = 38
V2_PRIMITIVE = re.compile(
    r"boolean|int|long|float|double|date|time|timestamp|timestamptz|string|uuid|binary|fixed\[\d+\]"
)
V3_PRIMITIVE = re.compile(r"timestamp_ns|timestamptz_ns|unknown|variant")
TIMESTAMPS = r"timestamp(tz)?(_ns)?"
# The pattern of each transform, and the pattern of the source types that it accepts.
TRANSFORMS = {
    r"identity|void": r".*",
    r"bucket\[[1-9]\d*\]": rf"int|long|decimal.*|date|time|{TIMESTAMPS}|string|uuid|fixed.*|binary",
    r"truncate\[[1-9]\d*\]": r"int|long|decimal.*|string|binary",
    r"year|month|day": rf"date|{TIMESTAMPS}",
    r"hour": TIMESTAMPS,
}


@dataclass(frozen=True)
class Column:
    """A struct's field, a list's element, or a map's key or value."""

    id: int
    name: str
    type: str
    """A primitive type, or `struct`, `list` or `map`."""
    required: bool
    parent: Column | None
    has_default: bool = False

    @property
    def is_primitive(self) -> bool:
        return self.type not in ("struct", "list", "map")

    def list_ancestors(self) -> list[Column]:
        return [self.parent, *self.parent.list_ancestors()] if self.parent else []


def _walk_columns(nested_type: Json, parent: Column | None = None) -> Iterator[Column]:
    members = nested_type.get("fields", []) + [
        {"id": nested_type[f"{role}-id"], "name": role, "type": nested_type[role]}
        | {"required": nested_type.get(f"{role}-required", True)}
        for role in ("element", "key", "value")
        if role in nested_type
    ]
    for member in members:
        is_nested = isinstance(member["type"], dict)
        column = Column(
            member["id"],
            f"{parent.name}.{member['name']}" if parent else member["name"],
            member["type"]["type"] if is_nested else member["type"].replace(" ", ""),
            member["required"],
            parent,
            "initial-default" in member,
        )
        require(is_nested or column.is_primitive, f"Cannot parse type string to primitive: {column.type}")
        yield column
        if is_nested:
            yield from _walk_columns(member["type"], column)


def index_columns(schema: Json) -> dict[int, Column]:
    return {column.id: column for column in _walk_columns(schema)}


def validate_schema(schema: Json, format_version: int) -> None:
    columns: dict[int, Column] = {}
    names: set[str] = set()
    for column in _walk_columns(schema):
        require(column.id not in columns, f"Invalid schema: multiple fields for id {column.id}")
        require(column.name not in names, f"Invalid schema: multiple fields for name {column.name}")
        columns[column.id] = column
        names.add(column.name)
        require(format_version >= 3 or not column.has_default, f"Invalid initial default for {column.name}: needs v3")
        if decimal := DECIMAL.fullmatch(column.type):
            require(int(decimal[1]) <= MAX_DECIMAL_PRECISION, f"Invalid precision for {column.name}: {column.type}")
        elif column.is_primitive:
            require(
                V2_PRIMITIVE.fullmatch(column.type) or (format_version >= 3 and V3_PRIMITIVE.fullmatch(column.type)),
                f"Invalid type for {column.name}: {column.type} is not supported in v{format_version}",
            )
    for field_id in schema.get("identifier-field-ids", []):
        require(field_id in columns, f"Cannot add fieldId {field_id} as an identifier field: field does not exist")
        column = columns[field_id]
        require(
            column.required
            and column.is_primitive
            and column.type not in ("float", "double")
            and all(parent.required and parent.type == "struct" for parent in column.list_ancestors()),
            f"Cannot add field {column.name} as an identifier field: it must be a required primitive, and not a float",
        )


def validate_evolution(old_schema: Json, new_schema: Json, last_column_id: int) -> None:
    """Java checks this in the client, so a real catalog may accept a schema that makes the table unreadable."""
    old_columns = index_columns(old_schema)
    for new in index_columns(new_schema).values():
        if old := old_columns.get(new.id):
            require(
                _is_promotion_allowed(old.type, new.type),
                f"Cannot change column type: {new.name}: {old.type} -> {new.type}",
            )
            require(
                old.required or not new.required, f"Cannot change column nullability: {new.name}: optional -> required"
            )
            require((old.parent and old.parent.id) == (new.parent and new.parent.id), f"Cannot move column {new.name}")
        else:
            require(new.id > last_column_id, f"Cannot reuse field id {new.id} for {new.name}")
            has_new_parent = new.parent is not None and new.parent.id not in old_columns
            require(
                not new.required or new.has_default or has_new_parent,
                f"Incompatible change: cannot add required column without a default value: {new.name}",
            )


def _is_promotion_allowed(old_type: str, new_type: str) -> bool:
    if (old := DECIMAL.fullmatch(old_type)) and (new := DECIMAL.fullmatch(new_type)):
        return old[2] == new[2] and int(old[1]) <= int(new[1])
    return old_type == new_type or (old_type, new_type) in (("int", "long"), ("float", "double"))


def validate_transforms(fields: list[Json], schema: Json) -> None:
    """`fields` are those of a partition spec or a sort order."""
    columns = index_columns(schema)
    for field in fields:
        transform, source = field["transform"], columns.get(field["source-id"])
        if source is None:
            require(transform == "void", f"Cannot find source column {field['source-id']} for transform {transform}")
            continue
        require(
            source.is_primitive
            and all(parent.type == "struct" for parent in source.list_ancestors())
            and any(
                re.fullmatch(name, transform) and re.fullmatch(types, source.type) for name, types in TRANSFORMS.items()
            ),
            f"Invalid source type {source.type} for transform: {transform}",
        )


def validate_partition_fields(fields: list[Json], schema: Json) -> None:
    validate_transforms(fields, schema)
    for key in ("name", "field-id"):
        require(len({field[key] for field in fields}) == len(fields), f"Cannot use a partition {key} more than once")
    ids_by_name = {column.name: column.id for column in _walk_columns(schema)}
    for field in fields:
        if field["name"] in ids_by_name:
            require(
                field["transform"] in ("identity", "void") and ids_by_name[field["name"]] == field["source-id"],
                f"Cannot create partition from name that exists in schema: {field['name']}",
            )
    time_sources = [field["source-id"] for field in fields if field["transform"] in ("year", "month", "day", "hour")]
    require(
        len(set(time_sources)) == len(time_sources), "Cannot add redundant partition: two time transforms of a column"
    )


def assign_fresh_ids(schema: Json) -> tuple[Json, dict[int, int]]:
    """Numbers fields from 1, a struct's own before their children. Returns the schema and the new id of each old id."""
    counter = itertools.count(1)
    new_ids: dict[int, int] = {}

    def renumber_type(field_type: Any) -> Any:
        if isinstance(field_type, str):
            return field_type
        if "fields" in field_type:
            fields = field_type["fields"]
            new_ids.update({field["id"]: next(counter) for field in fields})
            return field_type | {
                "fields": [
                    field | {"id": new_ids[field["id"]], "type": renumber_type(field["type"])} for field in fields
                ]
            }
        roles = [role for role in ("element", "key", "value") if role in field_type]
        new_ids.update({field_type[f"{role}-id"]: next(counter) for role in roles})
        ids = {f"{role}-id": new_ids[field_type[f"{role}-id"]] for role in roles}
        return field_type | ids | {role: renumber_type(field_type[role]) for role in roles}

    fresh_schema = renumber_type(schema)
    if identifier_ids := schema.get("identifier-field-ids"):
        fresh_schema["identifier-field-ids"] = [new_ids[field_id] for field_id in identifier_ids]
    return fresh_schema, new_ids
