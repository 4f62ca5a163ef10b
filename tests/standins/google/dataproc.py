"""Dataproc Serverless batches. Request bodies are validated against Google's published schema."""

import re
import uuid

from google.cloud import dataproc_v1
from google.protobuf.json_format import ParseError

from ..progress import Plan, Progress
from ..routing import Routes
from ..tenant import Batch, Tenant
from ..web import Json, Request, Response, json_response
from . import pyspark_job
from .auth import build_error, identify_by_project

BATCHES = "/v1/projects/[^/]+/locations/([^/]+)/batches"
MAX_LABELS = 32
TTL_SECONDS = range(10 * 60, 14 * 24 * 3600 + 1)

routes = Routes(identify_by_project)


def _require_argument(condition: object, message: str) -> None:
    if not condition:
        raise build_error("INVALID_ARGUMENT", message)


def _validate_batch(request: Request) -> Json:
    try:
        batch = dataproc_v1.Batch.from_json(request.body.decode())
    except ParseError as error:
        raise build_error("INVALID_ARGUMENT", f"Invalid JSON payload received. {error}") from error
    job, execution = batch.pyspark_batch, batch.environment_config.execution_config
    _require_argument(job.main_python_file_uri.endswith(".py"), "The main Python file must be a .py file.")
    _require_argument(not any(re.match("--conf($|=)", argument) for argument in job.args), "Set --conf as a property.")
    _require_argument("/" not in execution.staging_bucket, "The staging bucket must be a bare name.")
    _require_argument(
        "ttl" not in execution or int(execution.ttl.total_seconds()) in TTL_SECONDS, "ttl is 10 min to 14 days."
    )
    _require_argument(len(batch.labels) <= MAX_LABELS, f"A batch has at most {MAX_LABELS} labels.")
    for key, value in batch.labels.items():
        _require_argument(re.fullmatch("[a-z][a-z0-9_-]{0,62}", key), f"Invalid label key '{key}'.")
        _require_argument(re.fullmatch("[a-z0-9_-]{0,63}", value), f"Invalid label value '{value}'.")
    return request.parse_json()


@routes.add_route("POST", BATCHES)
def create_batch(tenant: Tenant, request: Request, region: str) -> Response:
    batch_id, request_id = request.query.get("batchId", str(uuid.uuid4())), request.query.get("requestId")
    _require_argument(re.fullmatch("[a-z0-9][a-z0-9-]{2,61}[a-z0-9]", batch_id), f"Invalid batch id '{batch_id}'.")
    _require_argument(re.fullmatch("[A-Za-z0-9_-]{0,40}", request_id or ""), f"Invalid request id '{request_id}'.")
    body = _validate_batch(request)
    for existing_id, existing in tenant.batches.items():
        if request_id and existing.request_id == request_id:
            return json_response(_describe_operation(tenant, region, existing_id))
    if batch_id in tenant.batches:
        raise build_error(
            "ALREADY_EXISTS", f"Already exists: Failed to create batch: {_format_batch_name(tenant, region, batch_id)}"
        )
    pyspark_settings = tenant.settings.pyspark
    plan = Plan(until_told=True) if pyspark_settings else tenant.settings.batch_plans.take_next()
    # Operations live under regions/, although batches live under locations/.
    operation = f"projects/{tenant.name}/regions/{region}/operations/{uuid.uuid4()}"
    batch = Batch(request_id, body, operation, Progress(plan, success="SUCCEEDED", cancelled="CANCELLED"))
    tenant.batches[batch_id] = batch
    if pyspark_settings:
        pyspark_job.start_job(tenant, batch, pyspark_settings)
    return json_response(_describe_operation(tenant, region, batch_id))


def _format_batch_name(tenant: Tenant, region: str, batch_id: str) -> str:
    return f"projects/{tenant.name}/locations/{region}/batches/{batch_id}"


def _describe_operation(tenant: Tenant, region: str, batch_id: str) -> Json:
    metadata = {
        "@type": "type.googleapis.com/google.cloud.dataproc.v1.BatchOperationMetadata",
        "batch": _format_batch_name(tenant, region, batch_id),
        "operationType": "BATCH",
    }
    return {"name": tenant.batches[batch_id].operation, "metadata": metadata}


def _describe_batch(tenant: Tenant, region: str, batch_id: str) -> Json:
    batch = tenant.batches[batch_id]
    progress = batch.progress
    active_state = "CANCELLING" if progress.cancel_requested else "PENDING" if progress.poll_count <= 1 else "RUNNING"
    state = {
        "name": _format_batch_name(tenant, region, batch_id),
        "operation": batch.operation,
        "state": progress.code or active_state,
    }
    return batch.body | state | ({"stateMessage": progress.message} if progress.message else {})


@routes.add_route("GET", f"{BATCHES}/([^/]+)")
def get_batch(tenant: Tenant, request: Request, region: str, batch_id: str) -> Response:
    if batch_id not in tenant.batches:
        raise build_error("NOT_FOUND", f"Not found: Batch {_format_batch_name(tenant, region, batch_id)}")
    tenant.batches[batch_id].progress.poll()
    return json_response(_describe_batch(tenant, region, batch_id))


@routes.add_route("GET", BATCHES)
def list_batches(tenant: Tenant, request: Request, region: str) -> Response:
    start = int(request.query.get("pageToken", 0))
    end = start + (int(request.query.get("pageSize", 0)) or 20)
    batches = [_describe_batch(tenant, region, batch_id) for batch_id in tenant.batches]
    page: Json = {"batches": batches[start:end]} if batches else {}
    return json_response(page | ({"nextPageToken": str(end)} if end < len(batches) else {}))


@routes.add_route("POST", "/v1/(projects/[^/]+/[^/]+/[^/]+/operations/[^/]+):cancel")
def cancel_operation(tenant: Tenant, request: Request, operation: str) -> Response:
    batch = next((batch for batch in tenant.batches.values() if batch.operation == operation), None)
    if batch is None:
        raise build_error("NOT_FOUND", f"Not found: Operation {operation}")
    batch.progress.cancel()
    if batch.stop:
        batch.stop()
    return json_response({})
