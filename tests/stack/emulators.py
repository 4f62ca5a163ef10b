"""Starts the emulators and fakes of cloud services. Each function returns its server's URL."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from stack import environment, paths
from stack.credentials import GCP_PROJECT
from stack.processes import HOST, Server, find_free_port, is_listening

# Multiplies the duration of Wait states. At zero, a `ready` step would poll in a busy loop.
WAIT_SCALE = 0.1


def start_ministack(server: Server, env: Mapping[str, str] | None = None, launcher: Sequence[str] = ()) -> str:
    """AWS. `env` overrides its settings, and `launcher` is a command to run it under."""
    port = find_free_port()
    url = f"{'https' if env and env.get('USE_SSL') else 'http'}://{HOST}:{port}"
    settings = {
        "BIND_HOST": HOST,
        "GATEWAY_PORT": str(port),
        "IOT_MTLS_ENABLED": "0",
        "SFTP_ENABLED": "0",
        "LAMBDA_EXECUTOR": "local",
        "DOCKER_HOST": _get_dummy_docker_host(server),
        "SFN_WAIT_SCALE": str(WAIT_SCALE),
        "S3_DATA_DIR": str(server.directory / "s3"),
        "STATE_DIR": str(server.directory / "state"),
    }
    # Of the AWS settings, functions inherit only AWS_ENDPOINT_URL. The emulator sets their region and credentials.
    full_env = {**environment.build_aws_settings(url), **settings, **(env or {})}
    server.start([*launcher, paths.PYTHON_BIN / "ministack"], lambda: is_listening(port), full_env)
    return url


def start_minilake(server: Server) -> str:
    """Databricks."""
    port, extensions = find_free_port(), server.directory / "extensions"
    extensions.mkdir(parents=True)
    settings = {
        "MINILAKE_DATA_DIR": str(server.directory / "data"),
        "MINILAKE_NOTEBOOK": "0",
        "MINILAKE_JOB_EXECUTOR": "subprocess",
        # Setting a directory, even an empty one, disables extension downloads.
        "MINILAKE_DUCKDB_EXTENSION_DIR": str(extensions),
        "DOCKER_HOST": _get_dummy_docker_host(server),
        # For the jobs that it runs.
        "DATABRICKS_HOST": f"http://{HOST}:{port}",
        "DATABRICKS_TOKEN": "test",
    }
    return _start_http_server(server, port, [paths.PYTHON_BIN / "minilake", "--host", HOST, "--port", port], settings)


def start_bigquery(server: Server) -> str:
    _provide_duckdb_extensions(home=server.directory)
    port = find_free_port()
    options: list[str | int] = [
        "--host",
        HOST,
        "--port",
        port,
        "--grpc-port",
        find_free_port(),
        "--project",
        GCP_PROJECT,
    ]
    return _start_http_server(
        server, port, [paths.BIGQUERY / "bin/local-bigquery", *options, "--data-dir", server.directory / "data"]
    )


def start_gcs(server: Server) -> str:
    port = find_free_port()
    program = paths.PYTHON_BIN / "gcp-storage-emulator"
    return _start_http_server(server, port, [program, "start", "--host", HOST, "--port", port, "--in-memory"])


def start_fakes(server: Server) -> str:
    """The strict fakes of `tests/standins`."""
    port = find_free_port()
    return _start_http_server(
        server, port, [paths.PYTHON, "-m", "standins", "--port", port], {"PYTHONPATH": str(paths.TESTS)}
    )


def _start_http_server(
    server: Server, port: int, command: Sequence[str | Path | int], env: Mapping[str, str] | None = None
) -> str:
    server.start(command, lambda: is_listening(port), env)
    return f"http://{HOST}:{port}"


def _get_dummy_docker_host(server: Server) -> str:
    return f"unix://{server.directory}/no-docker.sock"


def _provide_duckdb_extensions(home: Path) -> None:
    """Links the extension wheels into DuckDB's extension directory under `home`, so that it downloads none."""
    for extension in paths.BIGQUERY.glob("lib/*/site-packages/duckdb_extension_*/extensions/*/*.duckdb_extension"):
        for platform in ("linux_amd64", "linux_arm64"):
            directory = home / ".duckdb/extensions" / extension.parent.name / platform
            directory.mkdir(parents=True, exist_ok=True)
            (directory / extension.name).symlink_to(extension)
