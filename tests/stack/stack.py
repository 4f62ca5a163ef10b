"""A set of running servers, described by the `stack.json` in their directory."""

import json
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from stack import emulators, iceberg_catalogs, paths, postgres, trino, unprivileged
from stack.credentials import GCP_PROJECT, Credentials
from stack.postgres import DEFAULT_VERSION, Database
from stack.processes import Server
from stack.trino import Trino

SERVICES = ("aws", "postgres", "minilake", "trino", "bigquery", "gcs", "standins")
EMULATORS: dict[str, Callable[[Server], str]] = {
    "aws": emulators.start_ministack,
    "minilake": emulators.start_minilake,
    "bigquery": emulators.start_bigquery,
    "gcs": emulators.start_gcs,
    "standins": emulators.start_fakes,
}
# The servers of the Iceberg catalogs.
CATALOG_SERVICES = ("aws", "standins")
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# The exit status that shells give Ctrl-C.
INTERRUPTED = 130


class Stack:
    def __init__(self, file: Path) -> None:
        self.file = file.resolve()
        self.directory = self.file.parent
        self.credentials = Credentials(self.directory / "credentials")
        self.settings: dict[str, Any] = json.loads(self.file.read_text())

    @classmethod
    def create(cls) -> Self:
        """A stack in a new temporary directory, with keys and no servers yet."""
        directory = Path(tempfile.mkdtemp(prefix="lakegate-stack-"))
        credentials = Credentials(directory / "credentials")
        credentials.create()
        pgbouncer = paths.find_pgbouncer()
        settings = {
            "ca_file": credentials.ca,
            "server_cert_file": credentials.server_cert,
            "server_key_file": credentials.server_key,
            "gcp_project": GCP_PROJECT,
            "gcp_key_file": credentials.gcp_key,
            "python": paths.PYTHON,
            "iceberg_python": paths.ICEBERG_PYTHON,
            "pgbouncer": pgbouncer and unprivileged.wrap_program(pgbouncer, directory / "bin"),
            "postgres_bin": {
                version: unprivileged.wrap_postgres_programs(programs, directory / "bin" / version)
                for version, programs in paths.find_postgres_versions().items()
            },
        }
        (directory / "stack.json").write_text(json.dumps(settings, indent=2, default=str))
        return cls(directory / "stack.json")

    @classmethod
    def from_environment(cls) -> Self | None:
        file = os.environ.get("LAKEGATE_STACK")
        return cls(Path(file)) if file else None

    def get_url(self, service: str) -> str:
        """Returns the URL of `service`: aws, minilake, bigquery, gcs or standins."""
        return str(self._get_setting(service))

    @property
    def postgres(self) -> Database:
        """The shared cluster, as its superuser."""
        return Database.from_url(self._get_setting("postgres")["url"], self.credentials.ca)

    @property
    def trino(self) -> Trino:
        return Trino(**self._get_setting("trino"), ca_file=self.credentials.ca)

    def get_iceberg_catalog(self, kind: str) -> dict[str, str]:
        """Returns the settings of the catalog `kind`: rest, glue or s3tables."""
        for service in (*CATALOG_SERVICES, "trino"):
            self._get_setting(service)
        return dict(self.settings["iceberg"][kind])

    def build_gcp_secret(self, **endpoints: str) -> dict[str, Any]:
        """A service-account key whose every endpoint is local: the emulators', the fakes', or those given."""
        fakes_url = self.get_url("standins")
        local = {
            "bigquery": self.settings.get("bigquery", fakes_url),
            "storage": self.settings.get("gcs", fakes_url),
            "dataproc": fakes_url,
        }
        key: dict[str, Any] = json.loads(self.credentials.gcp_key.read_text())
        return key | {"token_uri": f"{fakes_url}/oauth2/shared/token", "endpoints": local | endpoints}

    def get_server(self, service: str) -> Server:
        return Server(self.directory / "servers" / service)

    def start(self, services: Iterable[str]) -> None:
        """Starts those of `services` that are not running."""
        missing_services = [service for service in services if not self.get_server(service).is_running()]
        if "trino" in missing_services:
            # Trino's configuration has the URLs of the Iceberg catalogs, so their servers start first.
            self._start_concurrently([service for service in missing_services if service in CATALOG_SERVICES])
            missing_services = [service for service in missing_services if service not in CATALOG_SERVICES]
            self.settings["iceberg"] = {}
            if all(service in self.settings for service in CATALOG_SERVICES):
                self.settings["iceberg"] = iceberg_catalogs.create_catalogs(*map(self.get_url, CATALOG_SERVICES))
        self._start_concurrently(missing_services)

    def _start_concurrently(self, missing_services: list[str]) -> None:
        pool = ThreadPoolExecutor(len(SERVICES))
        futures: dict[Future[object], str] = {}
        try:
            # A KeyboardInterrupt inside `submit` would leave a running future untracked.
            with defer_signals() as deferred_signals:
                futures = {pool.submit(self._start_service, service): service for service in missing_services}
            if deferred_signals:
                raise KeyboardInterrupt
            for start in as_completed(futures):
                self.settings[futures[start]] = start.result()
        except BaseException:
            # A pending start returns only when its server exits, and may not have spawned the server yet.
            with defer_signals():
                while not all(start.done() for start in futures):
                    self.stop(missing_services)
                self.stop(missing_services)
            raise
        finally:
            pool.shutdown()
        self._save_settings()

    def stop(self, services: Iterable[str]) -> None:
        for service in services:
            self.get_server(service).stop()
            self.settings.pop(service, None)
        self._save_settings()

    def remove(self) -> None:
        """Stops every server, private ones included, and deletes their data."""
        with defer_signals():
            for directory in self.directory.glob("servers/*"):
                Server(directory).stop()
            shutil.rmtree(self.directory, ignore_errors=True)

    @contextmanager
    def allocate_private_server(self, kind: str) -> Iterator[Server]:
        """Yields a server for one caller to start. It stops with the block, or at the latest with the stack."""
        (self.directory / "servers").mkdir(exist_ok=True)
        server = Server(Path(tempfile.mkdtemp(prefix=f"{kind}-", dir=self.directory / "servers")))
        try:
            yield server
        finally:
            server.stop()
            shutil.rmtree(server.directory, ignore_errors=True)

    @contextmanager
    def start_private_postgres(self, version: str = DEFAULT_VERSION) -> Iterator[Database]:
        """Yields a private cluster, because an open write transaction blocks the xmin horizon of the whole cluster."""
        with self.allocate_private_server("postgres") as server:
            yield self._start_postgres(server, version)

    def _start_service(self, service: str) -> object:
        server = self.get_server(service)
        shutil.rmtree(server.directory, ignore_errors=True)
        match service:
            case "postgres":
                return {"url": self._start_postgres(server, DEFAULT_VERSION).url}
            case "trino":
                started = trino.start_server(server, self.credentials, self.settings["iceberg"].values())
                return {"url": started.url, "user": started.user, "password": started.password, "jwt": started.jwt}
            case _:
                return EMULATORS[service](server)

    def _start_postgres(self, server: Server, version: str) -> Database:
        return postgres.start_cluster(server, Path(self.settings["postgres_bin"][version]), self.credentials)

    def _get_setting(self, service: str) -> Any:
        if service not in self.settings:
            raise LookupError(f"the stack in {self.directory} has no {service}: start it with `./dev up {service}`")
        return self.settings[service]

    def _save_settings(self) -> None:
        paths.write_atomically(self.file, json.dumps(self.settings, indent=2))


@contextmanager
def start_temporary_stack(services: Iterable[str] = SERVICES) -> Iterator[Stack]:
    """Starts a new stack, and removes it when the block exits."""
    stack = Stack.create()
    try:
        stack.start(services)
        yield stack
    finally:
        stack.remove()


def exit_cleanly_on_signals() -> None:
    """Makes each of STOP_SIGNALS raise KeyboardInterrupt, so that cleanup code runs."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Defers STOP_SIGNALS so that Ctrl-C cannot leak servers. Yields the list of signals received in the block."""
    deferred_signals: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {
        number: signal.signal(number, lambda number, _: deferred_signals.append(number))
        for number in STOP_SIGNALS
        if is_main
    }
    try:
        yield deferred_signals
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
