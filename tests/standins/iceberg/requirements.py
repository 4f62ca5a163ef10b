"""Checks a commit's requirements against the table's current metadata."""

from ..web import Json
from .errors import build_error

# The field of each requirement, and the field of the metadata that must equal it.
COMPARED_FIELDS = {
    "assert-table-uuid": ("uuid", "table-uuid"),
    "assert-last-assigned-field-id": ("last-assigned-field-id", "last-column-id"),
    "assert-current-schema-id": ("current-schema-id", "current-schema-id"),
    "assert-last-assigned-partition-id": ("last-assigned-partition-id", "last-partition-id"),
    "assert-default-spec-id": ("default-spec-id", "default-spec-id"),
    "assert-default-sort-order-id": ("default-sort-order-id", "default-sort-order-id"),
}


def check_requirement(requirement: Json, metadata: Json) -> None:
    """Rejects the request with a 409 unless an existing table's `metadata` meets `requirement`."""
    match requirement["type"]:
        case "assert-create":
            raise build_error(409, "Requirement failed: table already exists")
        case "assert-ref-snapshot-id":
            subject, expected = f"ref {requirement['ref']}", requirement.get("snapshot-id")
            actual = metadata["refs"].get(requirement["ref"], {}).get("snapshot-id")
        case requirement_type:
            key, subject = COMPARED_FIELDS[requirement_type]
            expected, actual = requirement[key], metadata[subject]
    if str(expected).lower() != str(actual).lower():
        raise build_error(409, f"Requirement failed: {subject} has changed: expected {expected} != {actual}")
