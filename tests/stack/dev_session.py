"""A running `lakegate dev`, which has an AWS emulator of its own."""

import re
from collections.abc import Mapping
from pathlib import Path

from stack import environment, paths
from stack.aws import Aws
from stack.cli import Cli
from stack.deployment import Deployment
from stack.processes import Server
from stack.waiting import wait_until


def build_dev_env(variables: Mapping[str, str]) -> dict[str, str]:
    """The environment of `lakegate dev`. It uses the emulator that `./dev` has installed, in the same version."""
    settings = {"LAKEGATE_CACHE": str(paths.CACHE), "LAKEGATE_EMULATOR": str(paths.PYTHON_BIN / "ministack")}
    return environment.build_base_env() | settings | dict(variables)


class DevSession:
    def __init__(self, server: Server, directory: Path, variables: Mapping[str, str], *options: str) -> None:
        """Starts `lakegate dev` in `directory` as `server`, and returns once the file is deployed."""
        self.server = server
        command = [str(paths.find_package() / "bin/lakegate"), "dev", *options]
        server.start(command, lambda: "Ctrl-C stops it" in self.read_output(), build_dev_env(variables), directory)
        [endpoint] = re.findall(r"at (http://[\d.:]+)\. Ctrl-C", self.read_output())
        [session_directory] = re.findall(r"Its log is (.+)/emulator/emulator\.log", self.read_output())
        self.directory = Path(session_directory)
        self.aws = Aws(endpoint)
        # As in another terminal, which has no secret.
        self.cli = Cli(directory, build_dev_env({"LAKEGATE_ENV": "@dev"}))
        self.deployment = Deployment(self.aws, self.cli, self.directory.name)

    def read_output(self) -> str:
        return self.server.log.read_text()

    def list_alerts(self) -> list[str]:
        return re.findall(r"(?m)^Alert to .+:\n((?:    .*\n)+)", self.read_output())

    def wait_for_alert(self, *substrings: str) -> str:
        """Returns the first alert that contains all `substrings`."""

        def find_alert() -> str | None:
            return next((text for text in self.list_alerts() if all(part in text for part in substrings)), None)

        return wait_until(find_alert, f"an alert with {substrings} in {self.server.log}", timeout=120)

    def wait_for_output(self, pattern: str, count: int = 1) -> None:
        """Waits until the regular expression `pattern` has matched `count` times."""
        try:
            wait_until(lambda: len(re.findall(pattern, self.read_output())) >= count, pattern, timeout=180)
        except TimeoutError as error:
            raise TimeoutError(f"{error}:\n{self.server.read_log_tail()}") from None
