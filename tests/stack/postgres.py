"""A real Postgres cluster that accepts only TLS connections with SCRAM."""

import secrets
import signal
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, urlsplit

import psycopg
from psycopg import sql

from stack import environment
from stack.credentials import Credentials
from stack.processes import HOST, Server, find_free_port

DEFAULT_VERSION = "17"
SUPERUSER = "postgres"


@dataclass(frozen=True)
class Database:
    """One database, as one role."""

    port: int
    name: str
    user: str
    password: str
    ca_file: Path

    @classmethod
    def from_url(cls, url: str, ca_file: Path) -> Self:
        parts = urlsplit(url)
        return cls(parts.port or 5432, parts.path.lstrip("/"), parts.username or "", parts.password or "", ca_file)

    @property
    def url(self) -> str:
        return f"postgres://{quote(self.user)}:{quote(self.password, safe='')}@{HOST}:{self.port}/{quote(self.name)}"

    @property
    def secret(self) -> dict[str, str | int]:
        """The credentials in the format of an RDS secret, with the test CA."""
        return {
            "engine": "postgres",
            "host": HOST,
            "port": self.port,
            "dbname": self.name,
            "username": self.user,
            "password": self.password,
            "ca": self.ca_file.read_text(),
        }

    def connect(self, autocommit: bool = True) -> psycopg.Connection[tuple[Any, ...]]:
        return psycopg.connect(self.url, autocommit=autocommit, sslmode="verify-full", sslrootcert=str(self.ca_file))

    def execute(self, statements: str | sql.Composed) -> list[tuple[Any, ...]]:
        """Commits the statements, and returns the rows of the first, if it has any."""
        with self.connect() as connection:
            cursor = connection.execute(statements)
            return cursor.fetchall() if cursor.description else []

    def create_database(self, name: str) -> Self:
        self.execute(sql.SQL("create database {}").format(sql.Identifier(name)))
        return replace(self, name=name)

    def create_role(self, name: str) -> Self:
        """This database as a new role, which can log in and has no other privilege."""
        password = secrets.token_hex(12)
        self.execute(sql.SQL("create role {} login password {}").format(sql.Identifier(name), sql.Literal(password)))
        return replace(self, user=name, password=password)


def start_cluster(server: Server, programs: Path, credentials: Credentials) -> Database:
    database = Database(find_free_port(), "postgres", SUPERUSER, secrets.token_hex(12), credentials.ca)
    data, password_file = server.directory / "data", server.directory / "password"
    server.directory.mkdir(parents=True, exist_ok=True)
    password_file.write_text(database.password)
    options = ["--no-sync", "--encoding=UTF8", "--locale=C", "--auth=scram-sha-256", f"--pwfile={password_file}"]
    subprocess.run(
        [programs / "initdb", f"--username={SUPERUSER}", *options, data],
        env=environment.build_base_env(),
        stdout=subprocess.DEVNULL,
        check=True,
    )
    (data / "pg_hba.conf").write_text(f"hostssl all,replication all {HOST}/32 scram-sha-256\n")
    settings = {
        "listen_addresses": HOST,
        "port": database.port,
        "unix_socket_directories": "",
        "ssl": "on",
        "ssl_cert_file": credentials.server_cert,
        "ssl_key_file": credentials.server_key,
        "password_encryption": "scram-sha-256",
        "max_connections": 200,
        "timezone": "UTC",
        "wal_level": "logical",
        "fsync": "off",
    }
    server.start(
        [programs / "postgres", "-D", data, *(f"--{name}={value}" for name, value in settings.items())],
        ready=lambda: "ready to accept connections" in server.log.read_text(),
        # SIGTERM would wait for every client to disconnect.
        stop_signal=signal.SIGQUIT,
    )
    return database
