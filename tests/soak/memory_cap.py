"""Enforces a deployed function's memory setting, which the emulator ignores."""

import contextlib
import io
import re
import shlex
import threading
import zipfile
from collections.abc import Iterator
from pathlib import Path

from e2e.deploy_support import read_json, synthesize_plan
from stack.deployment import Deployment

MB = 1 << 20


@contextlib.contextmanager
def enforce_memory_limit(deployment: Deployment, function: str, directory: Path) -> Iterator[None]:
    """Fails unless each process of the function ran under the cap, and its peak resident size stayed below it."""
    client, name = deployment.aws.create_client("lambda"), deployment.get_function_name(function)
    limit = client.get_function_configuration(FunctionName=name)["MemorySize"] * MB
    pid_file = directory / f"{function}.pids"
    pid_file.touch()
    plan = synthesize_plan(deployment.cli)
    deployed_zip = plan / read_json(plan / "plan.json")["functions"][function]["zip"]
    client.update_function_code(FunctionName=name, ZipFile=_build_limited_zip(deployed_zip, limit, pid_file))

    peaks: dict[str, int] = {}
    done = threading.Event()

    def monitor_peaks() -> None:
        # The kernel keeps the peak, but only while the process lives.
        while not done.wait(0.05):
            _record_peaks(pid_file, limit, peaks)

    watcher = threading.Thread(target=monitor_peaks)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
    alive = _record_peaks(pid_file, limit, peaks)
    started = set(pid_file.read_text().split())
    assert started, f"{function} never ran under the cap"
    # A retry could otherwise hide a process that was terminated by an allocation failure.
    assert alive == started, f"processes of {function} died: {sorted(started - alive)}"
    print(f"Peak of {function}: {max(peaks.values()) / MB:.0f} MB, over {len(peaks)} process(es)")
    assert max(peaks.values()) < limit


def _build_limited_zip(deployed_zip: Path, limit: int, pid_file: Path) -> bytes:
    """A script that runs the packaged binary with its heap and stacks limited. A cgroup would need privileges."""
    with zipfile.ZipFile(deployed_zip) as packaged:
        other_files = {name: packaged.read(name) for name in packaged.namelist() if name != "bootstrap"}
        binary = Path(packaged.extract("bootstrap", pid_file.with_suffix("")))
    binary.chmod(0o755)
    script = f"""#!/bin/sh
echo $$ >>{shlex.quote(str(pid_file))}
exec prlimit --data={limit} {shlex.quote(str(binary))}
"""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in {"bootstrap": script, **other_files}.items():
            archive.writestr(name, data)
    return content.getvalue()


def _record_peaks(pid_file: Path, limit: int, peaks: dict[str, int]) -> set[str]:
    """Returns the processes that are alive and under the cap."""
    alive = set()
    for pid in pid_file.read_text().split():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            peak = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
            if peak and re.search(rf"Max data size\s+{limit}\s", Path(f"/proc/{pid}/limits").read_text()):
                peaks[pid] = int(peak[1]) * 1024
                alive.add(pid)
    return alive
