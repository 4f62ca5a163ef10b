"""What the demos share: the stack, the fakes, and one deployment of an example file."""

import json
import re
import shlex
import textwrap
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import yaml

from demo.console import print_heading, print_quote, print_text, verify_claim
from demo.progress import RunWatcher
from stack import Stack, environment, paths
from stack.aws import Aws
from stack.chat import wait_for_message
from stack.cli import Cli
from stack.credentials import GCP_PROJECT
from stack.deployment import Deployment, Run
from stack.dev_session import DevSession
from stack.waiting import wait_until
from standins.client import Tenant

EXAMPLE = paths.EXAMPLES / "lakegate.yaml"


class DemoContext:
    """A demo whose stack has `aws` calls `deploy`. Any other calls `start_dev`, which brings its own emulator."""

    session: DevSession

    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        self.directory = stack.directory / "shop"
        self.directory.mkdir()
        if "aws" in stack.settings:
            self.aws = Aws(stack.get_url("aws"))
            self.tenant = Tenant(stack.get_url("standins"), GCP_PROJECT)
            self.deployment = Deployment(self.aws, Cli(self.directory, environment.build_aws_env(self.aws.url)), "shop")
            for channel in ("slack", "discord"):
                self.aws.put_secret(f"shop/{channel}", self.tenant.addresses[channel])

    def start_dev(self, file: dict[str, Any], secrets: Mapping[str, object], *changes: str) -> None:
        """Runs `file` with `secrets` by connection, and prints `changes`, its differences from the example."""
        print_heading("Starting the pipeline on this machine: lakegate dev --yes")
        _print_changes(changes)
        (self.directory / "lakegate.yaml").write_text(yaml.safe_dump(file, sort_keys=False))
        variables = {f"LAKEGATE_SECRET_{name.upper()}": json.dumps(secret) for name, secret in secrets.items()}
        self.session = DevSession(self.stack.get_server("dev"), self.directory, variables, "--yes")
        self.aws, self.deployment = self.session.aws, self.session.deployment

    def show_alert(self, *substrings: str) -> None:
        print_quote("`lakegate dev` printed the alert:", textwrap.dedent(self.session.wait_for_alert(*substrings)))

    def deploy(self, file: dict[str, Any], *changes: str) -> None:
        """Deploys `file`, and prints `changes`, its differences from the example."""
        print_heading("Deploying with the CDK: lakegate deploy")
        _print_changes(changes)
        self.deployment.deploy(yaml.safe_dump(file, sort_keys=False))

    def run_pipeline(
        self, pipeline: str, date: str, exit_status: int, while_running: Callable[[RunWatcher], None] | None = None
    ) -> Run:
        """Starts a run with `lakegate run`, and prints its progress until it ends."""
        print_text(f"$ lakegate run {pipeline} --date {date}")
        previous_runs = {run["run"] for run in self.deployment.list_runs(pipeline)}
        command = self.deployment.cli.start("run", pipeline, "--date", date)

        def find_started_run() -> str | None:
            has_exited = command.poll() is not None
            new_runs = {run["run"] for run in self.deployment.list_runs(pipeline)} - previous_runs
            if has_exited and not new_runs:
                raise RuntimeError(f"no run was started: {command.communicate()[1]}")
            return new_runs.pop() if new_runs else None

        try:
            watcher = RunWatcher(self.deployment, wait_until(find_started_run, "the run to start"))
            if while_running:
                while_running(watcher)
            run = watcher.watch_to_completion()
            command.communicate(timeout=300)
        finally:
            command.kill()
        verify_claim(f"The command exited with {exit_status}", command.returncode, exit_status)
        return run

    def show_command(self, *arguments: str, expected_status: int = 0) -> str:
        """Runs a `lakegate` command, and prints and returns its output."""
        result = self.deployment.cli(*arguments, expected_status=expected_status)
        print_quote(f"$ lakegate {shlex.join(arguments)}", result.stdout)
        return result.stdout

    def show_message(self, channel: str, *substrings: str) -> None:
        print_quote(f"{channel} received:", wait_for_message(self.tenant, *substrings))

    def write_shell_settings(self) -> str:
        """Returns the command that points a shell's `lakegate` at this deployment."""
        prefixes = ("AWS_", "CDK_", "LAKEGATE_")
        settings = {name: value for name, value in self.deployment.cli.env.items() if name.startswith(prefixes)}
        lines = [
            "unset AWS_PROFILE AWS_SESSION_TOKEN",
            *(f"export {name}={shlex.quote(value)}" for name, value in settings.items()),
            f'export PATH={shlex.quote(str(paths.find_package() / "bin"))}:"$PATH"',
            f"cd {shlex.quote(str(self.directory))}",
        ]
        script = self.directory / "env.sh"
        script.write_text("\n".join(lines) + "\n")
        return f"source {script}"


def _print_changes(changes: Iterable[str]) -> None:
    print_text("The pipeline is that of examples/lakegate.yaml, except:")
    for change in changes:
        print_text(f"- {change}")


def load_example(pipeline: str, *connections: str) -> dict[str, Any]:
    """The example file with just this pipeline and these connections."""
    file: dict[str, Any] = yaml.safe_load(EXAMPLE.read_text())
    file["connections"] = {name: file["connections"][name] for name in connections}
    file["pipelines"] = {pipeline: file["pipelines"][pipeline]}
    return file


def load_seed_statements(engine: str) -> list[str]:
    """The statements of a file in examples/seed."""
    text = re.sub(r"(?m)^--.*$", "", (paths.EXAMPLES / f"seed/{engine}.sql").read_text())
    return [statement.strip() for statement in text.split(";") if statement.strip()]
