"""The `lakegate` command of the package under test."""

import json
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stack import paths

TIMEOUT_SECONDS = 900


@dataclass(frozen=True)
class Cli:
    cwd: Path
    env: Mapping[str, str]
    # Put before every command, such as `-f FILE`.
    options: tuple[str, ...] = ()

    def __call__(self, *arguments: str | Path, expected_status: int | None = 0) -> subprocess.CompletedProcess[str]:
        """Runs a command to completion. Raises unless it exits with `expected_status`; None accepts any status."""
        process = self.start(*arguments)
        try:
            stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
        finally:
            process.kill()
        if expected_status is not None and process.returncode != expected_status:
            command = " ".join(map(str, arguments))
            raise RuntimeError(f"`lakegate {command}` exited with {process.returncode}:\n{stdout}{stderr}")
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def run_json(self, *arguments: str | Path, expected_status: int | None = 0) -> Any:
        result = self("--json", *arguments, expected_status=expected_status)
        if not result.stdout.strip():
            raise RuntimeError(f"`lakegate {' '.join(map(str, arguments))}` printed no JSON:\n{result.stderr}")
        return json.loads(result.stdout)

    def start(self, *arguments: str | Path) -> subprocess.Popen[str]:
        return subprocess.Popen(
            [paths.find_package() / "bin/lakegate", *self.options, *arguments],
            cwd=self.cwd,
            env={"NO_COLOR": "1", **self.env},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
