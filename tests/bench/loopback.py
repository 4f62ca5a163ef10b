"""A small HTTP server on a thread of the harness."""

import contextlib
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from stack.processes import HOST


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    # Names are in lower case.
    headers: Mapping[str, str]
    body: bytes


@dataclass(frozen=True)
class Response:
    status: int
    body: bytes = b""
    headers: Mapping[str, str] = field(default_factory=dict)


class LoopbackServer:
    def __init__(self, handle_request: Callable[[Request], Response]) -> None:
        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            # Nagle's algorithm would add 40 ms to a small response.
            disable_nagle_algorithm = True

            def handle(self) -> None:
                # Functions are killed with their connections open.
                with contextlib.suppress(ConnectionError):
                    super().handle()

            def serve_request(self) -> None:
                headers = {name.lower(): value for name, value in self.headers.items()}
                body = self.rfile.read(int(headers.get("content-length", 0)))
                response = handle_request(Request(self.command, self.path, headers, body))
                self.send_response_only(response.status)
                for name, value in {"content-length": str(len(response.body)), **response.headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(response.body)

            do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve_request

        self._server = ThreadingHTTPServer((HOST, 0), Handler)
        self.address = f"{HOST}:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
