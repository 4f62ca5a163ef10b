"""`lakegate dev`, from the package alone."""

import contextlib
import hmac
import json
import os
import pty
import signal
import subprocess
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import pytest

from stack import Stack, paths
from stack.cli import Cli
from stack.dev_session import DevSession, build_dev_env
from stack.postgres import Database
from stack.processes import PID_FILE, is_listening
from stack.waiting import wait_until
from standins.client import Tenant

type StartDev = Callable[..., DevSession]

ARCHIVE = "s3://my-data-lake-bucket/raw/orders/"
MIRROR_FILE = """
version: 1
name: shop
environments: { prod: { account: "123456789012", region: eu-west-1 } }
connections:
  db: { type: postgres, secret: "arn:aws:secretsmanager:eu-west-1:123456789012:secret:db-AbCdEf" }
  lake: { type: iceberg, catalog: s3tables, warehouse: "arn:aws:s3tables:eu-west-1:123456789012:bucket/lake" }
  trino: { type: trino, secret: shop/trino }
  email: { type: sns, topic: "arn:aws:sns:eu-west-1:123456789012:alerts" }
pipelines:
  mirror:
    renamed_from: replica
    trigger:
      changes:
        connection: db
        publication: everything
        every: 1h
        mask_secret: shop/mask-key
        tables: { public.customer: { mask: { email: hash } } }
    steps:
      - load: { connection: lake, into: "shop.{{ table.name }}" }
  verify:
    steps:
      - reconcile: { pipeline: mirror }
      - notify: { to: [email], text: the mirror is equal }
  marked:
    trigger: { new_object: { pattern: "s3://drop/{{ date }}/_SUCCESS", every: 1h } }
    steps:
      - notify: { to: [email], text: "a marker for {{ date }}" }
  gate:
    steps:
      - check: { connection: trino, table: a.b.c, rules: [row_count] }
"""


@pytest.fixture
def start_dev(stack: Stack, tmp_path: Path) -> Iterator[StartDev]:
    with contextlib.ExitStack() as servers:
        yield lambda variables, *options: DevSession(
            servers.enter_context(stack.allocate_private_server("dev")), tmp_path, variables, *options
        )


def send_signal(session: DevSession, number: signal.Signals) -> None:
    """Signals only `lakegate`, and waits until it and its children have ended."""
    os.kill(int((session.server.directory / PID_FILE).read_text().split()[0]), number)
    wait_until(lambda: not session.server.is_running(), "lakegate dev to exit")
    wait_until(lambda: not read_child_environments(session), "the emulator and the functions to end", timeout=60)
    assert not is_listening(urlsplit(session.aws.url).port or 0)


def read_child_environments(session: DevSession) -> list[bytes]:
    """The environment of each process that works in the session's directory."""
    environments = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "cwd").readlink().is_relative_to(session.directory):
                environments.append((process / "environ").read_bytes())
    return environments


def read_rows(session: DevSession, target: str) -> list[dict[str, Any]]:
    return sorted(map(json.loads, session.cli("dev", "rows", target).stdout.splitlines()), key=lambda row: row["id"])


def list_slots(database: Database) -> list[str]:
    return [name for (name,) in database.execute("select slot_name from pg_replication_slots order by 1")]


def test_init_and_dev_move_rows_from_postgres(
    start_dev: StartDev, private_database: Database, tenant: Tenant, tmp_path: Path
) -> None:
    database, cli = private_database, Cli(tmp_path, build_dev_env({}))
    database.execute("create table orders (id int primary key, note text); insert into orders values (1, 'a')")
    assert "set LAKEGATE_SECRET_DB and run `lakegate dev`" in cli("init").stdout
    assert "needs LAKEGATE_SECRET_DB" in cli("dev", expected_status=2).stderr
    assert "is not running" in cli("status", "--env", "@dev", expected_status=2).stderr

    variables = {
        "LAKEGATE_SECRET_DB": f"{database.url}?sslrootcert={os.path.relpath(database.ca_file, tmp_path)}",
        # None of these may be used or passed on.
        "LAKEGATE_SECRET_SLACK": tenant.addresses["slack"],
        "AWS_SECRET_ACCESS_KEY": "users-own-key",
        "AWS_PROFILE": "users-own-profile",
    }
    session = start_dev(variables)
    session.wait_for_output(r"orders/\S+ succeeded")
    assert read_rows(session, ARCHIVE) == [{"id": 1, "note": "a"}]
    environments = read_child_environments(session)
    assert len(environments) > 2
    assert not any(b"users-own" in text or database.password.encode() in text for text in environments)
    assert "already running" in Cli(tmp_path, build_dev_env(variables))("dev", expected_status=2).stderr

    database.execute("insert into orders values (2, null)")
    session.cli("poll", "orders")
    session.wait_for_alert("nulls")
    session.wait_for_output(r"done +orders/check .*verdict=warn")
    assert tenant.list_messages() == []
    assert [row["id"] for row in read_rows(session, ARCHIVE)] == [1, 2]
    assert [status["pipeline"] for status in session.cli.run_json("status")] == ["orders"]
    assert "archive" in session.cli("show", "orders").stdout
    assert "extract" in session.cli("logs", "orders").stdout
    (tmp_path / "rules.yaml").write_text("- row_count: { min: 2 }")
    assert "pass: 2 rows" in session.cli("check", ARCHIVE, "--rules", "rules.yaml").stdout
    assert "delivered nothing" in session.cli("dev", "rows", f"{ARCHIVE}other/", expected_status=2).stderr
    assert all("start it again" in session.cli(name, expected_status=2).stderr for name in ("deploy", "destroy"))
    assert session.cli("diff").returncode == 0
    file = tmp_path / "lakegate.yaml"
    file.write_text(file.read_text().replace("severity: warn", "column: id"))
    assert "differs from the deployment" in session.cli("status").stderr

    send_signal(session, signal.SIGINT)
    assert "Stopped." in session.read_output()
    assert not session.directory.exists()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["lakegate.schema.json", "lakegate.yaml", "rules.yaml"]


def decline_at_terminal(directory: Path, variables: dict[str, str]) -> str:
    controller, terminal = pty.openpty()
    try:
        os.write(controller, b"n\n")
        command = [paths.find_package() / "bin/lakegate", "dev"]
        result = subprocess.run(
            command, cwd=directory, env=build_dev_env(variables), stdin=terminal, stderr=terminal, timeout=120
        )
        assert result.returncode == 2
        output = b""
        while b"not confirmed" not in output:
            output += os.read(controller, 4096)
        return output.decode()
    finally:
        os.close(controller)
        os.close(terminal)


def test_slot_needs_consent_and_is_dropped_after_a_kill_and_at_exit(
    start_dev: StartDev, private_database: Database, tmp_path: Path
) -> None:
    database, other_slot = private_database, "lakegate_000000000000_1"
    database.execute("create table customer (id int primary key, email text); insert into customer values (1, 'a@b')")
    database.execute("create publication everything for all tables")
    database.execute(f"select pg_create_logical_replication_slot('{other_slot}', 'pgoutput')")
    (tmp_path / "lakegate.yaml").write_text(MIRROR_FILE)
    variables = {"LAKEGATE_SECRET_DB": json.dumps(database.secret), "LAKEGATE_MASK_KEY": "key"}

    refusal = Cli(tmp_path, build_dev_env(variables))("dev", expected_status=2).stderr
    assert "mirror/extract: creates a replication slot on `db`" in refusal and "--yes" in refusal
    assert "Not running: `gate` needs LAKEGATE_SECRET_TRINO" in refusal
    assert "Allow them? [y/N]" in decline_at_terminal(tmp_path, variables)
    assert list_slots(database) == [other_slot]

    killed = start_dev(variables, "--yes", "--pipeline", "mirror")
    killed_slots = wait_until(lambda: set(list_slots(database)) - {other_slot}, "the session's slot")
    send_signal(killed, signal.SIGKILL)
    assert set(list_slots(database)) == {other_slot, *killed_slots}
    assert database.password not in (killed.directory / "session.json").read_text()
    without_secret = Cli(tmp_path, build_dev_env({}))
    assert "pg_drop_replication_slot" in without_secret("dev", "--pipeline", "mirror", expected_status=2).stderr

    session = start_dev(variables, "--yes")
    session.wait_for_output(r"mirror/\S+ succeeded")
    assert not killed.directory.exists()
    assert len(list_slots(database)) == 2 and killed_slots.isdisjoint(list_slots(database))
    expected_hash = hmac.new(b"key", b"a@b", "sha256").hexdigest()
    assert read_rows(session, "shop.customer") == [{"id": 1, "email": expected_hash}]
    session.cli("run", "verify")
    session.wait_for_alert("the mirror is equal")
    today = datetime.now(UTC).date()
    session.aws.s3.put_object(Bucket="drop", Key=f"{today}/_SUCCESS", Body=b"")
    session.cli("poll", "marked")
    session.wait_for_alert(f"a marker for {today}")

    send_signal(session, signal.SIGTERM)
    assert list_slots(database) == [other_slot]
    assert not session.directory.exists()
