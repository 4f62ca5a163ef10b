"""Accessors for run records, and parsers for the files that runs deliver."""

import csv
import io
import json
from decimal import Decimal
from typing import Any

import pyarrow.parquet

from .case import Json


def get_outcome(run: Json) -> str:
    """`succeeded`, `skipped`, or the name of the error that failed the run."""
    ending = run["ending"]
    return str(ending["error"]["kind"] if ending["outcome"] == "failed" else ending["outcome"])


def get_step(run: Json, step_id: str) -> Json:
    return dict(next(record for record in reversed(run["steps"]) if record["id"] == step_id))


def format_run_id(run: Json) -> str:
    return f"{run['id']['pipeline']}/{run['id']['id']}"


def drop_markers(files: dict[str, bytes]) -> dict[str, bytes]:
    """Asserts that every directory has a `_SUCCESS` marker, and returns the data files."""
    parts = {name: content for name, content in files.items() if not name.endswith("/_SUCCESS")}
    assert {f"{name.rpartition('/')[0]}/_SUCCESS" for name in parts} == files.keys() - parts.keys()
    return parts


def read_rows(files: dict[str, bytes]) -> list[dict[str, Any]]:
    return [row for name, content in drop_markers(files).items() for row in parse_rows(name, content)]


def read_sorted_column(files: dict[str, bytes], name: str) -> list[Any]:
    return sorted(row[name] for row in read_rows(files))


def parse_rows(name: str, content: bytes) -> list[dict[str, Any]]:
    match name.rpartition(".")[2]:
        case "parquet":
            return list(pyarrow.parquet.read_table(io.BytesIO(content)).to_pylist())
        case "jsonl":
            return [json.loads(line, parse_float=Decimal) for line in content.splitlines()]
        case "csv":
            return list(csv.DictReader(io.StringIO(content.decode(), newline="")))
    raise ValueError(f"{name} is in no known format")
