"""The demos verify their own results, so each must exit with 0, and must clean up however it exits."""

import contextlib
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest

from stack import environment, paths
from stack.processes import PID_FILE, Server
from stack.waiting import wait_until


@contextlib.contextmanager
def start_demo(*arguments: str) -> Iterator[subprocess.Popen[str]]:
    env = environment.build_base_env() | {"LAKEGATE_BUILD": str(paths.find_package())}
    command = [sys.executable, "-m", "demo", *arguments]
    with subprocess.Popen(
        command, cwd=paths.TESTS, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def read_stack_directory(process: subprocess.Popen[str]) -> Path:
    assert process.stdout
    for line in process.stdout:
        if found := re.search(r"Starting the servers in (.+)", line):
            return Path(found[1])
    raise AssertionError("the demo started no servers")


def list_processes_in(directory: Path) -> list[str]:
    """Servers, and the functions and jobs that they start, work in the stack's directory."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "cwd").readlink().is_relative_to(directory):
                found.append((process / "comm").read_text().strip())
    return found


def assert_cleaned_up(directory: Path) -> None:
    assert not directory.exists()
    wait_until(lambda: not list_processes_in(directory), f"the processes in {directory} to end", timeout=60)


@pytest.mark.parametrize(
    ("pipeline", "shown"),
    [
        ("orders", ["part-00000.jsonl", "part-00000.parquet", "printed the alert:", "It started nothing"]),
        (
            "mirror",
            [
                "GRANT SELECT",
                "Slack received:",
                "each file has one month",
                "Postgres gives the same",
                "last proven equal",
            ],
        ),
        ("events_gate", ["The verdict is pass", "printed the alert:", "ran for the first day only"]),
        ("daily_rollup", ["the run waits", "Spark's rollup", "JobFailed in dataproc_batch", "The run was skipped"]),
    ],
)
def test_the_demo_succeeds_and_cleans_up(pipeline: str, shown: list[str]) -> None:
    with start_demo(pipeline) as process:
        directory = read_stack_directory(process)
        assert process.stdout
        output = process.stdout.read()
        assert process.wait() == 0, output
    assert [text for text in shown if text not in output] == [], output
    assert_cleaned_up(directory)


def test_ctrl_c_stops_the_servers_even_while_they_start() -> None:
    with start_demo("orders", "--keep") as process:
        directory = read_stack_directory(process)
        server = Server(directory / "servers/minilake")
        wait_until((server.directory / PID_FILE).exists, "a server to be spawned", interval=0.01)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert_cleaned_up(directory)
