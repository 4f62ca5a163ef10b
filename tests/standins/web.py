"""Request and response types, independent of the transport."""

import json
from dataclasses import dataclass, field
from email.message import Message
from typing import Any
from urllib.parse import parse_qsl

Json = dict[str, Any]


@dataclass
class Response:
    status: int = 200
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)


class RequestRejectedError(Exception):
    """Ends a handler early with this response."""

    def __init__(self, response: Response) -> None:
        self.response = response


def json_response(value: object, status: int = 200) -> Response:
    return Response(status, json.dumps(value).encode(), {"Content-Type": "application/json"})


def text_response(text: str, status: int = 200) -> Response:
    return Response(status, text.encode(), {"Content-Type": "text/plain"})


@dataclass
class Request:
    method: str
    path: str
    raw_query: str
    headers: Message
    body: bytes
    origin: str

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self.raw_query))

    @property
    def form(self) -> dict[str, str]:
        return dict(parse_qsl(self.body.decode(errors="replace")))

    def get_credential(self, scheme: str) -> str | None:
        actual_scheme, _, value = self.headers.get("Authorization", "").partition(" ")
        return value if actual_scheme.lower() == scheme.lower() and value else None

    def try_parse_json(self) -> Json | None:
        try:
            value = json.loads(self.body)
        except ValueError:
            return None
        return value if isinstance(value, dict) else None

    def parse_json(self) -> Json:
        value = self.try_parse_json() if self.body else {}
        if value is None:
            raise RequestRejectedError(text_response("the body is not a JSON object", 400))
        return value
