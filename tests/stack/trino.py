"""A real single-node Trino behind TLS, with password and JWT log-ins and Iceberg and Hive catalogs."""

import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import bcrypt
import jwt

from stack import paths, web
from stack.credentials import Credentials, generate_rsa_key, run_openssl
from stack.environment import ACCESS_KEY, REGION
from stack.processes import HOST, Server, find_free_port

USER = "lakegate"
# Loading every plugin would triple the time to start.
PLUGINS = ("hive", "iceberg", "memory", "tpch", "password-authenticators")
# What docs/reading.md requires of a Hive catalog.
ARCHIVE_PROPERTIES = {
    "hive.recursive-directories": "true",
    "hive.timestamp-precision": "MICROSECONDS",
    "hive.parquet.time-zone": "UTC",
}
JVM_OPTIONS = ("-Xmx2G", "-XX:+UseG1GC", "-XX:TieredStopAtLevel=1", "-Djdk.attach.allowAttachSelf=true")


@dataclass(frozen=True)
class Trino:
    url: str
    user: str
    password: str
    jwt: str
    ca_file: Path

    @property
    def secret(self) -> dict[str, str]:
        return {"url": self.url, "user": self.user, "password": self.password, "ca": self.ca_file.read_text()}

    def execute(self, statement: str) -> list[list[Any]]:
        # Without this capability, Trino rounds timestamps to milliseconds.
        headers = {"X-Trino-Client-Capabilities": "PARAMETRIC_DATETIME"}
        options = {"auth": (self.user, self.password), "verify": str(self.ca_file), "headers": headers}
        page = web.request_json("POST", f"{self.url}/v1/statement", data=statement.encode(), **options)
        rows: list[list[Any]] = []
        while True:
            if "error" in page:
                raise RuntimeError(f"Trino: {page['error']['message']}")
            rows += page.get("data", [])
            if "nextUri" not in page:
                return rows
            page = web.request_json("GET", page["nextUri"], **options)


def start_server(server: Server, credentials: Credentials, rest_catalogs: Iterable[Mapping[str, str]]) -> Trino:
    """`rest_catalogs` are the values of the stack's `iceberg` setting."""
    etc, plugins, warehouse = (server.directory / name for name in ("etc", "plugin", "warehouse"))
    for directory in (etc / "catalog", plugins, warehouse):
        directory.mkdir(parents=True)
    for plugin in PLUGINS:
        (plugins / plugin).symlink_to(paths.TRINO / "plugin" / plugin)

    internal_port, port = find_free_port(), find_free_port()
    password, token = _create_logins(etc)
    (etc / "tls.pem").write_text(credentials.server_key.read_text() + credentials.server_cert.read_text())
    (etc / "jvm.config").write_text("\n".join([*JVM_OPTIONS, f"-Djava.io.tmpdir={server.directory / 'tmp'}"]))
    files: dict[str, Mapping[str, object]] = {
        "node": {"node.environment": "test", "node.id": "only", "node.bind-ip": HOST, "node.internal-address": HOST},
        "config": {
            "discovery.uri": f"http://{HOST}:{internal_port}",
            "http-server.http.port": internal_port,
            "http-server.https.enabled": "true",
            "http-server.https.port": port,
            "http-server.https.keystore.path": etc / "tls.pem",
            "http-server.authentication.type": "PASSWORD,JWT",
            "http-server.authentication.jwt.key-file": etc / "jwt.pem",
            "internal-communication.shared-secret": secrets.token_hex(32),
            "plugin.dir": plugins,
        },
        "password-authenticator": {"password-authenticator.name": "file", "file.password-file": etc / "passwords"},
        "catalog/hive": {
            "connector.name": "hive",
            "hive.metastore": "file",
            "hive.metastore.catalog.dir": (server.directory / "metastore").as_uri(),
            **ARCHIVE_PROPERTIES,
        },
        "catalog/iceberg": {
            "connector.name": "iceberg",
            "iceberg.catalog.type": "TESTING_FILE_METASTORE",
            "hive.metastore.catalog.dir": warehouse.as_uri(),
        },
        "catalog/memory": {"connector.name": "memory"},
        "catalog/tpch": {"connector.name": "tpch"},
        **{f"catalog/{catalog['trino_catalog']}": _build_rest_properties(catalog) for catalog in rest_catalogs},
    }
    for name, properties in files.items():
        (etc / f"{name}.properties").write_text("".join(f"{key}={value}\n" for key, value in properties.items()))

    server.start(
        [paths.TRINO / "bin/launcher", "run", "--etc-dir", etc, "--data-dir", server.directory / "data"],
        ready=lambda: "SERVER STARTED" in server.log.read_text(),
    )
    return Trino(f"https://{HOST}:{port}", USER, password, token, credentials.ca)


def _build_rest_properties(catalog: Mapping[str, str]) -> dict[str, str]:
    return {
        "connector.name": "iceberg",
        "iceberg.catalog.type": "rest",
        "iceberg.rest-catalog.uri": catalog["url"],
        "iceberg.rest-catalog.warehouse": catalog["warehouse"],
        "iceberg.rest-catalog.security": "OAUTH2",
        "iceberg.rest-catalog.oauth2.token": catalog["token"],
        "iceberg.expire_snapshots.min-retention": "0s",
        "iceberg.remove_orphan_files.min-retention": "0s",
        "fs.hadoop.enabled": "false",
        "fs.native-s3.enabled": "true",
        "s3.endpoint": catalog["s3_endpoint"],
        "s3.region": REGION,
        "s3.path-style-access": "true",
        "s3.aws-access-key": ACCESS_KEY,
        "s3.aws-secret-key": ACCESS_KEY,
    }


def _create_logins(etc: Path) -> tuple[str, str]:
    """Returns a password and a JWT that the server will accept."""
    password, signing_key = secrets.token_hex(12), generate_rsa_key()
    # Trino accepts bcrypt only with the 2y prefix; the hash is the same.
    hashed = bcrypt.hashpw(password.encode(), bcrypt.gensalt(8)).decode().replace("$2b$", "$2y$", 1)
    (etc / "passwords").write_text(f"{USER}:{hashed}\n")
    (etc / "jwt.pem").write_text(run_openssl("pkey", "-pubout", stdin=signing_key))
    return password, jwt.encode({"sub": USER}, signing_key, algorithm="RS256")
