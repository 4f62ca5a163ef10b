"""A Postgres cluster whose data outlives the run. Unlike the tests' clusters, it also takes plain connections."""

import secrets
import signal
import subprocess
from pathlib import Path

from stack import Stack, environment
from stack.postgres import DEFAULT_VERSION, SUPERUSER, Database
from stack.processes import HOST, Server, find_free_port


class Cluster:
    def __init__(self, stack: Stack, directory: Path, has_logical_wal: bool = False) -> None:
        self.programs = Path(stack.settings["postgres_bin"][DEFAULT_VERSION])
        data, password = directory / "data", directory / "password"
        if not data.exists():
            self._initialize_data_directory(data, password)
        self.database = Database(find_free_port(), "postgres", SUPERUSER, password.read_text(), stack.credentials.ca)
        settings = {
            "listen_addresses": HOST,
            "port": self.database.port,
            "unix_socket_directories": "",
            "ssl": "on",
            "ssl_cert_file": stack.credentials.server_cert,
            "ssl_key_file": stack.credentials.server_key,
            "timezone": "UTC",
            "log_connections": "on",
            # Autovacuum would take CPU from a measurement, and its transactions delay new rows.
            "autovacuum": "off",
            # With `minimal`, loading a new table writes no WAL.
            "wal_level": "logical" if has_logical_wal else "minimal",
            "max_wal_senders": 10 if has_logical_wal else 0,
        }
        self._server: Server = stack.get_server("postgres-logical" if has_logical_wal else "postgres")
        self._server.start(
            [self.programs / "postgres", "-D", data, *(f"--{name}={value}" for name, value in settings.items())],
            ready=lambda: "ready to accept connections" in self._server.log.read_text(),
            stop_signal=signal.SIGINT,
        )

    @property
    def version(self) -> str:
        return str(self.database.execute("show server_version")[0][0])

    def get_url(self, tls: bool = False) -> str:
        mode = f"verify-full&sslrootcert={self.database.ca_file}" if tls else "disable"
        return f"{self.database.url.replace('postgres://', 'postgresql://')}?sslmode={mode}"

    def stop(self) -> None:
        self._server.stop()

    def count_connections(self) -> int:
        """Returns the number of connections that the server has received."""
        return self._server.log.read_text().count("connection received")

    def _initialize_data_directory(self, data: Path, password: Path) -> None:
        password.touch(mode=0o600)
        password.write_text(secrets.token_hex(12))
        options = ["--encoding=UTF8", "--locale=C", "--auth=scram-sha-256", f"--pwfile={password}"]
        subprocess.run(
            [self.programs / "initdb", f"--username={SUPERUSER}", *options, data],
            env=environment.build_base_env(),
            stdout=subprocess.DEVNULL,
            check=True,
        )
