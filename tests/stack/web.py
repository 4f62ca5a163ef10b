"""JSON over HTTP, for the servers of the stack."""

import json
from typing import Any

import requests


def request_json(method: str, url: str, body: object = None, **options: Any) -> Any:
    """Returns the parsed response body, or None if it is empty."""
    return json.loads(request_bytes(method, url, body, **options) or "null")


def request_bytes(method: str, url: str, body: object = None, **options: Any) -> bytes:
    """Returns the response body. On an error status, raises RuntimeError with the status and body."""
    with requests.Session() as session:
        session.trust_env = False  # No proxy and no .netrc.
        response = session.request(method, url, json=body, timeout=300, **options)
    if not response.ok:
        raise RuntimeError(f"{method} {url} returned {response.status_code}: {response.text}")
    return response.content
