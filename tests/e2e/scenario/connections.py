"""The connections that a declared pipeline can name, as `$db` and so on. Each case gets its own."""

import json
from collections.abc import Callable
from typing import Any

from stack.environment import ACCOUNT, REGION
from standins.client import Tenant

from .shared_deployment import SharedDeployment

GOOGLE_REGION = "europe-west1"

ConnectionDefinition = tuple[dict[str, Any], object | None]
"""A connection's keys in the file, and the value of its secret."""


def format_topic_arn(name: str) -> str:
    return f"arn:aws:sns:{REGION}:{ACCOUNT}:{name}"


def _build_endpoints(shared_deployment: SharedDeployment) -> dict[str, str]:
    return dict.fromkeys(["bigquery", "dataproc", "sts"], shared_deployment.fakes_url) | {
        "storage": shared_deployment.stack.get_url("gcs")
    }


def _define_google(shared_deployment: SharedDeployment, tenant: Tenant) -> ConnectionDefinition:
    key = json.loads(shared_deployment.stack.credentials.gcp_key.read_text())
    return {"type": "gcp", "project": tenant.name, "region": GOOGLE_REGION}, key | {
        "token_uri": f"{shared_deployment.fakes_url}/oauth2/shared/token",
        "endpoints": _build_endpoints(shared_deployment),
    }


def _define_keyless_google(shared_deployment: SharedDeployment, tenant: Tenant) -> ConnectionDefinition:
    provider = tenant.addresses["sts"]["audience"].removeprefix("//iam.googleapis.com/")
    return _define_google(shared_deployment, tenant)[0] | {
        "identity_provider": provider,
        "endpoints": _build_endpoints(shared_deployment),
    }, None


def _define_paging_google(shared_deployment: SharedDeployment, tenant: Tenant) -> ConnectionDefinition:
    """Cloud Storage is the fake server, because the emulator returns every listing on one page."""
    keys, _ = _define_keyless_google(shared_deployment, tenant)
    return keys | {"endpoints": keys["endpoints"] | {"storage": shared_deployment.fakes_url}}, None


LAKEHOUSE = {"type": "databricks", "warehouse": "/sql/1.0/warehouses/abc123"}
CONNECTIONS: dict[str, Callable[[SharedDeployment, Tenant], ConnectionDefinition]] = {
    "db": lambda shared_deployment, _: ({"type": "postgres"}, shared_deployment.database.secret),
    "trino": lambda shared_deployment, _: ({"type": "trino"}, shared_deployment.stack.trino.secret),
    "lakehouse": lambda _, tenant: (LAKEHOUSE, tenant.addresses["databricks"]),
    "oauth_lakehouse": lambda _, tenant: (LAKEHOUSE, tenant.addresses["databricks_oauth"]),
    "google": _define_google,
    "keyless_google": _define_keyless_google,
    "paging_google": _define_paging_google,
    "slack": lambda _, tenant: ({"type": "slack"}, tenant.addresses["slack"]),
    "discord": lambda _, tenant: ({"type": "discord"}, tenant.addresses["discord"]),
    "email": lambda _, tenant: ({"type": "sns", "topic": format_topic_arn(tenant.name)}, None),
}
