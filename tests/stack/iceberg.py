"""One test's namespace in an Iceberg catalog of the stack, and three independent readers of its tables."""

import subprocess
from abc import ABC, abstractmethod
from typing import Any, ClassVar
from urllib.parse import quote

import pyarrow as pa

from stack import environment, paths, web
from stack.aws import Aws
from stack.deployment import generate_unique_name
from stack.stack import Stack
from standins.client import Tenant


def run_reader(stack: Stack, settings: dict[str, str], *arguments: str) -> pa.Table:
    """Runs iceberg_reader.py with `arguments` on the catalog that `settings` describes."""
    options = [f"--{key.replace('_', '-')}={settings[key]}" for key in ("url", "warehouse", "token", "s3_endpoint")]
    result = subprocess.run(
        [paths.ICEBERG_PYTHON, "-P", paths.ICEBERG_READER, *arguments, "--format=arrow", *options],
        env=environment.build_aws_env(settings["s3_endpoint"]) | {"HOME": str(stack.directory)},
        capture_output=True,
    )
    if result.returncode != 0:
        raise RuntimeError(f"`{' '.join(arguments)}` failed:\n{result.stderr.decode()}")
    return pa.ipc.open_stream(result.stdout).read_all()


class Catalog(ABC):
    """`namespace` is a fresh name, which does not exist until the code under test or `create_namespace` creates it."""

    kind: ClassVar[str]

    def __init__(self, stack: Stack) -> None:
        self.settings = stack.get_iceberg_catalog(self.kind)
        self.namespace = generate_unique_name("ns")
        self.aws = Aws(stack.get_url("aws"))
        self._stack = stack

    @property
    @abstractmethod
    def connection(self) -> dict[str, str]:
        """The connection in a pipeline file."""

    def request_json(self, method: str, path: str, body: object = None) -> Any:
        """Calls the REST API. `path` follows the prefix, such as `namespaces`."""
        root, headers = f"{self.settings['url']}/v1", {"Authorization": f"Bearer {self.settings['token']}"}
        config = web.request_json(
            "GET", f"{root}/config?warehouse={quote(self.settings['warehouse'])}", headers=headers
        )
        prefix = (config["defaults"] | config["overrides"])["prefix"]
        return web.request_json(method, f"{root}/{prefix}/{path}", body, headers=headers)

    def create_namespace(self) -> None:
        self.request_json("POST", "namespaces", {"namespace": [self.namespace]})

    def get_table_path(self, table: str) -> str:
        return f"namespaces/{self.namespace}/tables/{quote(table, safe='')}"

    def load_metadata(self, table: str) -> dict[str, Any]:
        return dict(self.request_json("GET", self.get_table_path(table))["metadata"])

    def list_files(self, table: str) -> dict[str, int]:
        """The size of each object under the table's location, by key."""
        bucket, _, prefix = self.load_metadata(table)["location"].removeprefix("s3://").partition("/")
        return self.aws.list_objects(bucket, f"{prefix}/")

    def get_trino_name(self, table: str) -> str:
        names = (self.settings["trino_catalog"], self.namespace, table)
        return ".".join('"' + name.replace('"', '""') + '"' for name in names)

    def read_with_trino(self, table: str, snapshot_id: int | None = None) -> list[list[Any]]:
        """Returns the rows in no order, with values as in Trino's JSON protocol."""
        version = "" if snapshot_id is None else f"for version as of {snapshot_id}"
        return self._stack.trino.execute(f"select * from {self.get_trino_name(table)} {version}")

    def read_with_pyiceberg(self, table: str, snapshot_id: int | None = None) -> pa.Table:
        return self._run_reader("pyiceberg", table, snapshot_id)

    def read_with_duckdb(self, table: str, snapshot_id: int | None = None, select: str = "*") -> pa.Table:
        return self._run_reader("duckdb", table, snapshot_id, f"--select={select}")

    def _run_reader(self, reader: str, table: str, snapshot_id: int | None, *extra_options: str) -> pa.Table:
        options = [] if snapshot_id is None else [f"--snapshot-id={snapshot_id}"]
        return run_reader(self._stack, self.settings, reader, self.namespace, table, *options, *extra_options)


class RestCatalog(Catalog):
    """The strict fake. `tenant` has the credentials, faults and request log of `connection`; readers use another."""

    kind = "rest"

    def __init__(self, stack: Stack, use_oauth: bool = True) -> None:
        super().__init__(stack)
        self.tenant = Tenant(stack.get_url("standins"))
        keys = ("client_id", "client_secret") if use_oauth else ("token",)
        self.secret = {key: self.tenant.addresses["iceberg"][key] for key in keys}
        self.secret_name = self.aws.put_secret(generate_unique_name("catalog"), self.secret)

    @property
    def connection(self) -> dict[str, str]:
        url, warehouse = self.tenant.addresses["iceberg"]["url"], self.settings["warehouse"]
        return {"type": "iceberg", "catalog": "rest", "url": url, "warehouse": warehouse, "secret": self.secret_name}


class GlueCatalog(Catalog):
    kind = "glue"

    @property
    def connection(self) -> dict[str, str]:
        return {"type": "iceberg", "catalog": "glue", "location": self.settings["location"]}


class S3TablesCatalog(Catalog):
    kind = "s3tables"

    @property
    def connection(self) -> dict[str, str]:
        return {"type": "iceberg", "catalog": "s3tables", "warehouse": self.settings["warehouse"]}
