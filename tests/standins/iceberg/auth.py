"""OAuth client credentials and bearer tokens. The tenant is the second segment of the path."""

import base64
import secrets
import time

from ..routing import Routes
from ..tenant import Tenant, Tenants
from ..web import Request, Response, json_response
from .errors import build_error

API_ROOT = r"/iceberg/[\w-]+/v1"


def identify_by_path(tenants: Tenants, request: Request) -> Tenant:
    return tenants.get_or_create(request.path.split("/")[2])


def check_bearer_token(tenant: Tenant, request: Request) -> None:
    token = request.get_credential("Bearer") or ""
    if token != tenant.settings.token and tenant.iceberg_tokens.get(token, 0) <= time.monotonic():
        raise build_error(401, "Not authorized: the bearer token is missing, unknown or expired")


routes = Routes(identify_by_path)


@routes.add_route("POST", f"{API_ROOT}/oauth/tokens")
def issue_token(tenant: Tenant, request: Request) -> Response:
    form = request.form
    if request.headers.get_content_type() != "application/x-www-form-urlencoded":
        return json_response({"error": "invalid_request", "error_description": "The body must be a form"}, 400)
    if form.get("grant_type") != "client_credentials":
        return json_response({"error": "unsupported_grant_type", "error_description": "Use client_credentials"}, 400)
    basic = request.get_credential("Basic")
    credentials = base64.b64decode(basic).decode() if basic else f"{form.get('client_id')}:{form.get('client_secret')}"
    if credentials != f"{tenant.client_id}:{tenant.settings.client_secret}":
        return json_response({"error": "invalid_client", "error_description": "Client authentication failed"}, 401)
    token, lifetime = f"iceberg-{secrets.token_hex(8)}", tenant.settings.iceberg_token_seconds
    tenant.iceberg_tokens[token] = time.monotonic() + lifetime
    return json_response(
        {
            "access_token": token,
            "token_type": "bearer",
            "expires_in": lifetime,
            "issued_token_type": "urn:ietf:params:oauth:token-type:access_token",
        }
    )
