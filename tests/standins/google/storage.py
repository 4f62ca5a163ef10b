"""Object metadata and listings in Cloud Storage. Each tenant has one bucket, of its own name."""

from ..routing import Routes
from ..tenant import Tenant, Tenants
from ..web import Request, RequestRejectedError, Response, json_response
from .auth import require_token


def _build_not_found(message: str) -> RequestRejectedError:
    """A missing bucket and a missing object differ only in `message`."""
    error = {"code": 404, "message": message, "errors": [{"message": message, "reason": "notFound"}]}
    return RequestRejectedError(json_response({"error": error}, 404))


def _identify_by_bucket(tenants: Tenants, request: Request) -> Tenant:
    require_token(tenants, request)
    if tenant := tenants.find_by_name(request.path.split("/")[4]):
        return tenant
    raise _build_not_found("The specified bucket does not exist.")


routes = Routes(_identify_by_bucket)


@routes.add_route("GET", "/storage/v1/b/[^/]+/o/([^/]+)")
def get_object(tenant: Tenant, request: Request, name: str) -> Response:
    if name not in tenant.settings.objects:
        raise _build_not_found(f"No such object: {tenant.name}/{name}")
    return json_response({"bucket": tenant.name, "name": name} | tenant.settings.objects[name])


@routes.add_route("GET", "/storage/v1/b/[^/]+/o")
def list_objects(tenant: Tenant, request: Request) -> Response:
    """Returns one entry on each page, since the service may return fewer than `maxResults`. Omits empty lists."""
    prefix, delimiter = request.query.get("prefix", ""), request.query["delimiter"]
    parts = [
        name.removeprefix(prefix).partition(delimiter) for name in tenant.settings.objects if name.startswith(prefix)
    ]
    entries = sorted({prefix + head + separator for head, separator, _ in parts})
    entries = [entry for entry in entries if entry > request.query.get("pageToken", "")]
    if not entries:
        return json_response({})
    page = {"prefixes": entries[:1]} if entries[0].endswith(delimiter) else {"items": [{"name": entries[0]}]}
    return json_response({**page, "nextPageToken": entries[0]})
