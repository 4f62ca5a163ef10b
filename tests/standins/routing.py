"""Maps a request to its tenant and its handler."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import unquote

from .tenant import Tenant, Tenants
from .web import Request, Response

Handler = Callable[..., Response]
"""Takes the tenant, the request and the path's groups. It runs under the tenant's lock."""

TenantResolver = Callable[[Tenants, Request], Tenant]
"""Returns the request's tenant. Raises RequestRejectedError for an unknown caller."""


@dataclass
class Route:
    method: str
    path: re.Pattern[str]
    resolve_tenant: TenantResolver
    handler: Handler


class Routes:
    def __init__(self, resolve_tenant: TenantResolver) -> None:
        self._resolve_tenant = resolve_tenant
        self._routes: list[Route] = []

    def add_route(
        self, methods: str, path: str, resolve_tenant: TenantResolver | None = None
    ) -> Callable[[Handler], Handler]:
        def register(handler: Handler) -> Handler:
            for method in methods.split():
                self._routes.append(Route(method, re.compile(path), resolve_tenant or self._resolve_tenant, handler))
            return handler

        return register

    def match_request(self, request: Request) -> tuple[Route, list[str]] | None:
        for route in self._routes:
            if route.method == request.method and (path_match := route.path.fullmatch(request.path)):
                return route, [unquote(group) for group in path_match.groups()]
        return None
