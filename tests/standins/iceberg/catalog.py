"""The endpoints for configuration, namespaces and tables."""

import re
import secrets
from collections.abc import Callable
from urllib.parse import unquote_plus

from ..routing import Routes
from ..tenant import Tenant
from ..web import Json, Request, Response, json_response
from . import bodies
from .auth import API_ROOT, check_bearer_token, identify_by_path
from .errors import build_error, require
from .metadata import apply_updates, build_empty_metadata, build_initial_metadata
from .requirements import check_requirement
from .warehouse import Namespace, Table, Warehouse

# Makes the prefix differ from the warehouse's name, so that a client must read it from the configuration.
PREFIX_MARKER = "prefix-"
NAMESPACE_SEPARATOR = "\x1f"
PAGE_SIZE = 2
NAMESPACE = "namespaces/{namespace}"
TABLE = "namespaces/{namespace}/tables/{table}"

type Endpoint = Callable[..., Response]

routes = Routes(identify_by_path)
_endpoints: list[str] = []


def _get_warehouse(tenant: Tenant, name: str) -> Warehouse:
    if name not in tenant.iceberg_warehouses:
        raise build_error(404, f"Warehouse does not exist: {name}", "NoSuchWarehouseException")
    return tenant.iceberg_warehouses[name]


def _add_endpoint(methods: str, template: str) -> Callable[[Endpoint], Endpoint]:
    """The endpoint takes the warehouse, the request, and the template's namespace and table. It runs under a lock."""
    pattern = rf"{API_ROOT}/{PREFIX_MARKER}([\w-]+)/" + re.sub(r"\{\w+\}", "([^/]+)", template)
    _endpoints.extend(f"{method} /v1/{{prefix}}/{template}" for method in methods.split())

    def register(endpoint: Endpoint) -> Endpoint:
        @routes.add_route(methods, pattern)
        def handle_request(tenant: Tenant, request: Request, warehouse_name: str, *_: str) -> Response:
            check_bearer_token(tenant, request)
            # Java encodes and decodes path segments as form values, where `+` is a space.
            names = [unquote_plus(segment) for segment in request.path.split("/")[6:9:2]]
            arguments = [tuple(names[0].split(NAMESPACE_SEPARATOR)), *names[1:]] if names else []
            warehouse = _get_warehouse(tenant, warehouse_name)
            with warehouse.lock:
                return endpoint(warehouse, request, *arguments)

        return endpoint

    return register


def _build_page(request: Request, key: str, items: list[Json] | list[Namespace]) -> Response:
    """Paginates only if the request has a `pageToken`, even an empty one."""
    if not re.search(r"(^|&)pageToken(=|&|$)", request.raw_query):
        return json_response({key: items, "next-page-token": None})
    start = int(request.query.get("pageToken", 0))
    end = start + PAGE_SIZE
    return json_response({key: items[start:end], "next-page-token": str(end) if end < len(items) else None})


def _describe_table(table: Table) -> Json:
    return {"metadata-location": table.metadata_location, "metadata": table.metadata}


@routes.add_route("GET", f"{API_ROOT}/config")
def get_config(tenant: Tenant, request: Request) -> Response:
    check_bearer_token(tenant, request)
    if not (name := request.query.get("warehouse")):
        raise build_error(400, "Please specify a warehouse")
    _get_warehouse(tenant, name)
    return json_response({"defaults": {}, "overrides": {"prefix": PREFIX_MARKER + name}, "endpoints": _endpoints})


@_add_endpoint("GET", "namespaces")
def list_namespaces(warehouse: Warehouse, request: Request) -> Response:
    parent = tuple(request.query["parent"].split(NAMESPACE_SEPARATOR)) if "parent" in request.query else ()
    if parent:
        warehouse.get_namespace_properties(parent)
    return _build_page(request, "namespaces", [child for child in warehouse.namespaces if child[:-1] == parent])


@_add_endpoint("POST", "namespaces")
def create_namespace(warehouse: Warehouse, request: Request) -> Response:
    body = bodies.CreateNamespace.parse_request(request)
    namespace = tuple(body["namespace"])
    if namespace in warehouse.namespaces:
        raise build_error(409, f"Namespace already exists: {'.'.join(namespace)}", "AlreadyExistsException")
    if parent := namespace[:-1]:
        warehouse.get_namespace_properties(parent)
    # Trino creates tables only in a namespace that has a location.
    properties = {"location": "/".join((warehouse.location.rstrip("/"), *namespace))} | body.get("properties", {})
    warehouse.check_location(properties["location"])
    warehouse.namespaces[namespace] = properties
    return json_response({"namespace": namespace, "properties": properties})


@_add_endpoint("GET HEAD", NAMESPACE)
def load_namespace(warehouse: Warehouse, request: Request, namespace: Namespace) -> Response:
    body = {"namespace": namespace, "properties": warehouse.get_namespace_properties(namespace)}
    return Response(204) if request.method == "HEAD" else json_response(body)


@_add_endpoint("DELETE", NAMESPACE)
def drop_namespace(warehouse: Warehouse, request: Request, namespace: Namespace) -> Response:
    warehouse.get_namespace_properties(namespace)
    if namespace in [parent for parent, _ in warehouse.tables] + [child[:-1] for child in warehouse.namespaces]:
        raise build_error(409, f"Namespace {'.'.join(namespace)} is not empty", "NamespaceNotEmptyException")
    del warehouse.namespaces[namespace]
    return Response(204)


@_add_endpoint("GET", f"{NAMESPACE}/tables")
def list_tables(warehouse: Warehouse, request: Request, namespace: Namespace) -> Response:
    warehouse.get_namespace_properties(namespace)
    identifiers: list[Json] = [
        {"namespace": namespace, "name": name} for parent, name in warehouse.tables if parent == namespace
    ]
    return _build_page(request, "identifiers", identifiers)


@_add_endpoint("POST", f"{NAMESPACE}/tables")
def create_table(warehouse: Warehouse, request: Request, namespace: Namespace) -> Response:
    body = bodies.CreateTable.parse_request(request)
    name, parent_location = body["name"], warehouse.get_namespace_properties(namespace)["location"].rstrip("/")
    if (namespace, name) in warehouse.tables:
        raise build_error(409, f"Table already exists: {'.'.join((*namespace, name))}", "AlreadyExistsException")
    # The suffix fails a client that computes the location instead of reading it.
    directory = f"{re.sub(r'\W', '_', name)}-{secrets.token_hex(4)}"
    metadata = build_initial_metadata(body, body.get("location", f"{parent_location}/{directory}"))
    if body["stage-create"]:
        warehouse.check_location(metadata["location"])
        return json_response({"metadata": metadata, "config": {}})
    return json_response(_describe_table(warehouse.save_table(namespace, name, metadata)) | {"config": {}})


@_add_endpoint("GET HEAD", TABLE)
def load_table(warehouse: Warehouse, request: Request, namespace: Namespace, name: str) -> Response:
    table = warehouse.get_table(namespace, name)
    if request.method == "HEAD":
        return Response(204)
    mode, metadata = request.query.get("snapshots", "all"), table.metadata
    require(mode in ("all", "refs"), f"Invalid snapshots mode: {mode}")
    if mode == "refs":
        referenced_ids = {ref["snapshot-id"] for ref in metadata["refs"].values()}
        metadata = metadata | {
            key: [item for item in metadata[key] if item["snapshot-id"] in referenced_ids]
            for key in ("snapshots", "statistics", "partition-statistics")
        }
    return json_response(_describe_table(table) | {"metadata": metadata, "config": {}})


@_add_endpoint("POST", TABLE)
def commit_table(warehouse: Warehouse, request: Request, namespace: Namespace, name: str) -> Response:
    body = bodies.CommitTable.parse_request(request)
    identifier = {"namespace": list(namespace), "name": name}
    require(body.get("identifier", identifier) == identifier, "The identifier differs from the path")
    requirements, updates = body["requirements"], body["updates"]
    if {"type": "assert-create"} in requirements and (namespace, name) not in warehouse.tables:
        require(len(requirements) == 1, "Invalid create requirements: assert-create must be the only one")
        warehouse.get_namespace_properties(namespace)
        version = next((update["format-version"] for update in updates if "format-version" in update), 2)
        metadata = apply_updates(build_empty_metadata(version), None, updates)
        return json_response(_describe_table(warehouse.save_table(namespace, name, metadata)))
    table = warehouse.get_table(namespace, name)
    for requirement in requirements:
        check_requirement(requirement, table.metadata)
    metadata = apply_updates(table.metadata, table.metadata_location, updates)
    if metadata is not table.metadata:
        table = warehouse.save_table(namespace, name, metadata)
    return json_response(_describe_table(table))


@_add_endpoint("DELETE", TABLE)
def drop_table(warehouse: Warehouse, request: Request, namespace: Namespace, name: str) -> Response:
    table = warehouse.get_table(namespace, name)
    del warehouse.tables[namespace, name]
    if request.query.get("purgeRequested", "").lower() == "true":
        warehouse.purge_files(table)
    return Response(204)


@_add_endpoint("POST", f"{TABLE}/metrics")
def discard_metrics(warehouse: Warehouse, request: Request, namespace: Namespace, name: str) -> Response:
    return Response(204)
