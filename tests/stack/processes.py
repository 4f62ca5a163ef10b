"""Servers as child processes. Each has a PID file, so that a later command can stop exactly that process."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from stack import environment, paths
from stack.waiting import wait_until

HOST = "127.0.0.1"
PID_FILE = "server.pid"
GRACE_SECONDS = 5

# Below the ephemeral port range, where an outgoing connection could take the port before a server binds it.
PORTS = range(20_000, 32_000)
_allocated_ports: set[int] = set()


def find_free_port() -> int:
    while True:
        port = random.choice(PORTS)
        if port in _allocated_ports:
            continue
        _allocated_ports.add(port)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind((HOST, port))
            return port


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


@dataclass(frozen=True)
class Server:
    """One server, identified by the directory that holds its data, log and PID file."""

    directory: Path

    @property
    def log(self) -> Path:
        return self.directory / "server.log"

    def start(
        self,
        command: Sequence[str | Path | int],
        ready: Callable[[], bool],
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        stop_signal: signal.Signals = signal.SIGTERM,
    ) -> None:
        temporary_directory = self.directory / "tmp"
        temporary_directory.mkdir(parents=True, exist_ok=True)
        with self.log.open("w") as log:
            process = subprocess.Popen(
                [str(argument) for argument in command],
                cwd=cwd or self.directory,
                env={
                    **environment.build_base_env(),
                    "HOME": str(self.directory),
                    "TMPDIR": str(temporary_directory),
                    **(env or {}),
                },
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        paths.write_atomically(
            self.directory / PID_FILE, f"{process.pid} {_read_start_time(process.pid) or 0} {stop_signal.value}"
        )

        def is_ready() -> bool:
            if process.poll() is not None:
                raise RuntimeError(f"{self.directory.name} exited with {process.returncode}:\n{self.read_log_tail()}")
            return ready()

        try:
            wait_until(is_ready, f"{self.directory.name} to start", timeout=600)
        except TimeoutError as error:
            raise TimeoutError(f"{error}:\n{self.read_log_tail()}") from None

    def read_log_tail(self) -> str:
        return self.log.read_text(errors="replace")[-3000:]

    def is_running(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            pid, start_time, _ = self._read_pid_file()
            return _read_start_time(pid) == start_time
        return False

    def stop(self) -> None:
        """Stops the server and whatever it started, such as warm Lambda processes."""
        if self.is_running():
            pid, _, stop_signal = self._read_pid_file()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, stop_signal)
                deadline = time.monotonic() + GRACE_SECONDS
                while self.is_running() and time.monotonic() < deadline:
                    time.sleep(0.05)
                os.killpg(pid, signal.SIGKILL)
            (self.directory / PID_FILE).unlink(missing_ok=True)

    def _read_pid_file(self) -> tuple[int, int, int]:
        pid, start_time, stop_signal = map(int, (self.directory / PID_FILE).read_text().split())
        return pid, start_time, stop_signal


def _read_start_time(pid: int) -> int | None:
    """Returns the start time of a live process, which distinguishes it from a later process that reuses `pid`."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    state, start_time = fields[0], fields[19]
    return None if state == "Z" else int(start_time)
