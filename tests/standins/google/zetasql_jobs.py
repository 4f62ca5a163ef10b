"""BigQuery's query jobs and `tables.get`, on ZetaSQL. The writes are `CREATE TABLE` and `CREATE VIEW … AS query`."""

import base64
import datetime
import decimal
import functools
import re
import urllib.parse
from dataclasses import dataclass, field
from typing import Any

from zetasql.core.exceptions import ServerError
from zetasql.wasi._pb2.zetasql.public.type_pb2 import TypeKind

from ..tenant import Tenant
from ..web import Json, Request, Response, json_response
from .auth import build_error
from .zetasql_engine import Table, evaluate_query, find_scanned_columns

DATASET = "analytics"
# ZetaSQL's service takes rows only for tables outside a dataset. A table's implicit alias stays the same.
DATASET_PREFIX = re.compile(rf"`?\b{DATASET}`?\.")
TYPE_NAMES = {"INT64": "INTEGER", "DOUBLE": "FLOAT", "BOOL": "BOOLEAN", "STRUCT": "RECORD"}


@dataclass
class Job:
    result: Table | None = None
    error: Json | None = None


@dataclass
class Project:
    tables: dict[str, Table] = field(default_factory=dict)
    # The result that each view had when it was created, whose schema `tables.get` keeps reporting.
    views: dict[str, Table] = field(default_factory=dict)
    jobs: dict[str, Job] = field(default_factory=dict)

    def resolve_wildcards(self, text: str) -> dict[str, Table]:
        """The tables, and for each `prefix*` in `text` the newest table that it matches."""
        prefixes = re.findall(r"(\w+)\*", text)
        matches = (
            (prefix, table) for prefix in prefixes for name, table in self.tables.items() if name.startswith(prefix)
        )
        return self.tables | {f"{prefix}*": table for prefix, table in matches}


@functools.cache
def _get_project(name: str) -> Project:
    return Project()


def handle_request(tenant: Tenant, request: Request, resource: str) -> Response:
    project = _get_project(tenant.name)
    match request.method, urllib.parse.unquote(resource).split("/"):
        case "POST", ["jobs"]:
            body = request.parse_json()
            job_id = body["jobReference"]["jobId"]
            project.jobs[job_id] = _run_job(project, body["configuration"]["query"], tenant.settings.tagged_columns)
            return json_response({"jobReference": {"jobId": job_id, "location": "EU"}})
        case "GET", ["jobs", job_id]:
            return json_response({"status": {"state": "DONE", "errorResult": project.jobs[job_id].error}})
        case "GET", ["queries", job_id]:
            job = project.jobs[job_id]
            if job.error:
                raise build_error("INVALID_ARGUMENT", job.error["message"])
            return json_response({"jobComplete": True} | (_format_result(job.result) if job.result else {}))
        case "GET", ["datasets", dataset, "tables", name] if dataset == DATASET and name in project.views:
            return json_response({"type": "VIEW", "schema": _format_schema(project.views[name])})
        case "GET", ["datasets", dataset, "tables", name] if dataset == DATASET:
            if table := project.resolve_wildcards(name).get(name):
                return json_response({"type": "TABLE", "schema": _format_schema(table)})
    raise build_error("NOT_FOUND", f"Not found: {resource}")


def _run_job(project: Project, query: Json, tagged_columns: list[str]) -> Job:
    sql = DATASET_PREFIX.sub("", query["query"])
    tables = project.resolve_wildcards(sql)
    try:
        parameters = {parameter["name"]: _parse_parameter(parameter) for parameter in query.get("queryParameters", [])}
        if creation := re.fullmatch(r"CREATE (TABLE|VIEW) (\w+) AS (.*)", sql, re.IGNORECASE | re.DOTALL):
            kind, name, select = creation.groups()
            project.tables[name] = evaluate_query(select, tables, parameters)
            if kind.upper() == "VIEW":
                project.views[name] = project.tables[name]
            return Job()
        if tagged_columns and (denied := find_scanned_columns(sql, tables, parameters) & set(tagged_columns)):
            message = f"Access Denied: User does not have permission to access policy tag on column {min(denied)}."
            return Job(error={"reason": "accessDenied", "message": message})
        return Job(result=evaluate_query(sql, tables, parameters))
    except ServerError as error:
        return Job(error={"reason": "invalidQuery", "message": error.message})


def _parse_parameter(parameter: Json) -> Table:
    return _cast_text(parameter["parameterValue"].get("value", ""), parameter["parameterType"]["type"])


@functools.cache
def _cast_text(text: str, type_name: str) -> Table:
    return evaluate_query(f"SELECT CAST(CAST(FROM_HEX('{text.encode().hex()}') AS STRING) AS {type_name})", {}, {})


def _format_schema(table: Table) -> Json:
    return {"fields": [_format_field(column.name, column.type) for column in table.columns]}


def _format_field(name: str, column_type: Any) -> Json:
    kind = TypeKind.Name(column_type.type_kind).removeprefix("TYPE_")
    if kind == "ARRAY":
        return _format_field(name, column_type.array_type.element_type) | {"mode": "REPEATED"}
    fields = [_format_field(member.field_name, member.field_type) for member in column_type.struct_type.field]
    return {"name": name, "type": TYPE_NAMES.get(kind, kind), "mode": "NULLABLE", "fields": fields}


def _format_result(table: Table) -> Json:
    rows = [{"f": [{"v": _format_cell(cell)} for cell in row.cell]} for row in table.content.table_data.row]
    return {"schema": _format_schema(table), "rows": rows, "totalRows": str(len(rows))}


def _format_cell(cell: Any) -> object:
    kind = cell.WhichOneof("value")
    if kind is None:
        return None
    value = getattr(cell, kind)
    match kind.removesuffix("_value"):
        case "string" | "json" | "int64":
            return str(value)
        case "bool":
            return str(value).lower()
        case "double":
            return str(value).replace("nan", "NaN").replace("inf", "Infinity")
        case "bytes":
            return base64.b64encode(value).decode()
        case "numeric" | "bignumeric":
            units = int.from_bytes(value, "little", signed=True)
            number = decimal.Decimal(f"{units}e-{9 if kind == 'numeric_value' else 38}")
            return f"{number:f}".rstrip("0").removesuffix(".")
        case "date":
            return str(datetime.date(1970, 1, 1) + datetime.timedelta(days=value))
        case "timestamp":
            return str(value.seconds * 1_000_000 + value.nanos // 1000)
        case "time":
            return _unpack_time(value >> 30, value % (1 << 30)).isoformat()
        case "datetime":
            bits = value.bit_field_datetime_seconds
            day = datetime.date(bits >> 26, bits >> 22 & 15, bits >> 17 & 31)
            return f"{day}T{_unpack_time(bits, value.nanos)}"
        case "array":
            return [{"v": _format_cell(element)} for element in value.element]
        case "struct":
            return {"f": [{"v": _format_cell(member)} for member in value.field]}
    raise NotImplementedError(f"the fake cannot format {kind}")


def _unpack_time(bits: int, nanoseconds: int) -> datetime.time:
    return datetime.time(bits >> 12 & 31, bits >> 6 & 63, bits & 63, nanoseconds // 1000)
