"""A warehouse's namespaces and tables, and their metadata files in the S3 emulator."""

import json
import threading
import uuid
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..web import Json
from .errors import build_error, require

type Namespace = tuple[str, ...]

GLUE_MAX_METADATA_BYTES = 20_000_000


@dataclass(frozen=True)
class Table:
    metadata: Json
    metadata_location: str
    version: int


@dataclass
class Warehouse:
    location: str
    s3_endpoint: str
    max_metadata_bytes: int = GLUE_MAX_METADATA_BYTES
    lock: threading.Lock = field(default_factory=threading.Lock, init=False)
    namespaces: dict[Namespace, dict[str, str]] = field(default_factory=dict, init=False)
    """The properties of each namespace."""
    tables: dict[tuple[Namespace, str], Table] = field(default_factory=dict, init=False)

    @cached_property
    def s3(self) -> Any:
        # Importing boto3 at the top would slow the start of every fake.
        from stack.aws import Aws

        return Aws(self.s3_endpoint).s3

    def get_namespace_properties(self, namespace: Namespace) -> dict[str, str]:
        if namespace not in self.namespaces:
            raise build_error(404, f"Namespace does not exist: {'.'.join(namespace)}", "NoSuchNamespaceException")
        return self.namespaces[namespace]

    def get_table(self, namespace: Namespace, name: str) -> Table:
        if (namespace, name) not in self.tables:
            raise build_error(404, f"Table does not exist: {'.'.join((*namespace, name))}", "NoSuchTableException")
        return self.tables[namespace, name]

    def check_location(self, location: str) -> None:
        if not location.startswith(f"{self.location.rstrip('/')}/"):
            raise build_error(403, f"Location {location} is outside the warehouse location {self.location}")

    def save_table(self, namespace: Namespace, name: str, metadata: Json) -> Table:
        """Writes `metadata` to a new file and makes it the table's current version."""
        self.check_location(metadata["location"])
        content = json.dumps(metadata, separators=(",", ":")).encode()
        require(
            len(content) <= self.max_metadata_bytes,
            f"Table metadata of {len(content)} bytes exceeds the limit of {self.max_metadata_bytes} bytes",
        )
        previous = self.tables.get((namespace, name))
        version = previous.version + 1 if previous else 0
        location = f"{metadata['location']}/metadata/{version:05}-{uuid.uuid4()}.metadata.json"
        self.s3.put_object(**_split_location(location), Body=content)
        table = self.tables[namespace, name] = Table(metadata, location, version)
        if previous and metadata["properties"].get("write.metadata.delete-after-commit.enabled", "").lower() == "true":
            logged_files = {previous.metadata_location, *_list_logged_files(previous.metadata)}
            for expired_file in logged_files - _list_logged_files(metadata):
                self.s3.delete_object(**_split_location(expired_file))
        return table

    def purge_files(self, table: Table) -> None:
        """Deletes every object under the table's location."""
        target = _split_location(f"{table.metadata['location']}/")
        for page in self.s3.get_paginator("list_objects_v2").paginate(Bucket=target["Bucket"], Prefix=target["Key"]):
            for item in page.get("Contents", []):
                self.s3.delete_object(Bucket=target["Bucket"], Key=item["Key"])


def _list_logged_files(metadata: Json) -> set[str]:
    return {entry["metadata-file"] for entry in metadata["metadata-log"]}


def _split_location(location: str) -> dict[str, str]:
    bucket, _, key = location.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}
