"""Postgres and PgBouncer do not run as root, and CI often runs as root."""

import os
import shlex
from pathlib import Path

# In a user namespace they run as an unprivileged user, but can still read tools under root's home directory.
AS_UNPRIVILEGED_USER = "unshare --map-user=65534 --map-group=65534"


def wrap_program(path: Path, wrappers: Path) -> Path:
    """Returns `path`, or for root a script in `wrappers` that runs it as an unprivileged user."""
    if os.geteuid() != 0:
        return path
    wrappers.mkdir(parents=True, exist_ok=True)
    wrapper = wrappers / path.name
    wrapper.write_text(f'#!/bin/sh\nexec {AS_UNPRIVILEGED_USER} {shlex.quote(str(path))} "$@"\n')
    wrapper.chmod(0o755)
    return wrapper


def wrap_postgres_programs(directory: Path, wrappers: Path) -> Path:
    """Wraps each Postgres program in `directory`, and returns the directory to run them from."""
    programs = [
        path for pattern in ("initdb", "postgres", "psql", "pg_*", "pgbench") for path in directory.glob(pattern)
    ]
    runnable = [wrap_program(path, wrappers) for path in programs]
    return runnable[0].parent if runnable else directory
