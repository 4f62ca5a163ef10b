"""A deployment on the AWS emulator: deploys a pipeline file, invokes its functions and reads its runs."""

import fcntl
import re
import secrets
from dataclasses import replace
from typing import Any

from stack.aws import Aws
from stack.cli import Cli
from stack.environment import ACCOUNT, REGION
from stack.paths import CACHE
from stack.waiting import wait_until

# As `lakegate show --json` prints it.
type Run = dict[str, Any]


def generate_unique_name(prefix: str = "t") -> str:
    """Returns a random name that is valid for a deployment, a bucket, a secret, a database or a role."""
    return f"{prefix}{secrets.token_hex(4)}"


class Deployment:
    def __init__(self, aws: Aws, cli: Cli, name: str, environment: str | None = None) -> None:
        """The pipeline file is `lakegate.yaml` in the CLI's working directory."""
        self.aws = aws
        self.cli = replace(cli, options=("--env", environment)) if environment else cli
        self.name = name
        self.file = cli.cwd / "lakegate.yaml"
        self.prefix = f"lakegate-{name}-{environment}" if environment else f"lakegate-{name}"
        self.bucket = f"{self.prefix}-{ACCOUNT}-{REGION}"

    def write_pipeline_file(self, text: str) -> None:
        """Writes `text` as the pipeline file, with its `name` replaced by this deployment's."""
        self.file.write_text(re.sub(r"(?m)^name:.*$", f"name: {self.name}", text, count=1))

    def deploy(self, text: str | None = None) -> None:
        """Deploys `text`, or else the file as it is. Call it again to update."""
        if text is not None:
            self.write_pipeline_file(text)
        # The first deployment bootstraps the CDK, which must not run concurrently.
        with (CACHE / "bootstrap.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if self._is_bootstrapped():
                fcntl.flock(lock, fcntl.LOCK_UN)
            self.cli("deploy")

    def destroy(self) -> None:
        """Stops its schedules and functions. The work bucket stays."""
        self.aws.create_client("cloudformation").delete_stack(StackName=self.prefix)

    def get_function_name(self, function: str) -> str:
        return f"{self.prefix}-{function}"

    def get_machine_arn(self, pipeline: str) -> str:
        return f"arn:aws:states:{REGION}:{ACCOUNT}:stateMachine:{self.prefix}--{pipeline}"

    def invoke_poll(self, pipeline: str) -> Any:
        return self.aws.invoke_function(self.get_function_name("poll"), {"pipeline": pipeline})

    def invoke_dispatch(self, pipeline: str | None = None) -> Any:
        """Sends the event of the schedule of `pipeline`, or the timer's event if `pipeline` is None."""
        return self.aws.invoke_function(self.get_function_name("dispatch"), {"pipeline": pipeline} if pipeline else {})

    def invoke_settle(self) -> Any:
        """Sends the timer's event."""
        return self.aws.invoke_function(self.get_function_name("settle"), {})

    def list_runs(self, pipeline: str | None = None) -> list[dict[str, Any]]:
        """Newest first."""
        return list(self.cli.run_json("runs", *([pipeline] if pipeline else [])))

    def get_run(self, run: str) -> Run:
        """`run` is `pipeline/id`, or a pipeline's name for its current or latest run."""
        return dict(self.cli.run_json("show", run, expected_status=None))

    def wait_for_run(self, pipeline: str, count: int = 1) -> str:
        """Waits until the pipeline has had `count` runs, and returns the newest."""

        def find_newest_run() -> str | None:
            runs = self.list_runs(pipeline)
            return runs[0]["run"] if len(runs) >= count else None

        return wait_until(find_newest_run, f"run {count} of {pipeline} to start", interval=1)

    def wait_until_settled(self, run: str) -> Run:
        def get_settled_run() -> Run | None:
            record = self.get_run(run)
            return record if record["ending"] else None

        return wait_until(get_settled_run, f"{run} to settle", timeout=600, interval=1)

    def list_executions(self, pipeline: str) -> list[dict[str, Any]]:
        return list(
            self.aws.stepfunctions.list_executions(stateMachineArn=self.get_machine_arn(pipeline))["executions"]
        )

    def get_execution_arn(self, run: Run) -> str:
        """Returns the ARN of the execution that owns `run`."""
        return f"{self.get_machine_arn(run['id']['pipeline']).replace(':stateMachine:', ':execution:')}:{run['owner']}"

    def describe_execution(self, run: Run) -> dict[str, Any]:
        return dict(self.aws.stepfunctions.describe_execution(executionArn=self.get_execution_arn(run)))

    def _is_bootstrapped(self) -> bool:
        return bool(
            self.aws.create_client("ssm").get_parameters(Names=["/cdk-bootstrap/hnb659fds/version"])["Parameters"]
        )
