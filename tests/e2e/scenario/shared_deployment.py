"""What all cases share: the servers, the deployment's names and the CLI."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from stack import environment
from stack.aws import Aws
from stack.cli import Cli
from stack.deployment import Deployment
from stack.environment import ACCOUNT, REGION
from stack.postgres import Database
from stack.stack import Stack
from standins.client import Tenant

NAME = "e2e"
PREFIX = f"lakegate-{NAME}"
WORK_BUCKET = f"{PREFIX}-{ACCOUNT}-{REGION}"
LAKE = "lake"
# A substring of every credential, so that tests can detect a leak of any of them.
SECRET_MARKER = "m4rk3d"


@dataclass
class SharedDeployment:
    stack: Stack
    aws: Aws
    admin: Database
    """The database as its superuser."""
    database: Database
    """The same, as the role that pipelines use."""
    fakes_url: str
    slack: Tenant
    """The default alert channel."""
    directory: Path

    def write_file(self, name: str, connections: dict[str, Any], pipelines: dict[str, Any]) -> Deployment:
        """A pipeline file for the one deployment, in the directory `name`."""
        directory = self.directory / name
        directory.mkdir()
        deployment = Deployment(self.aws, Cli(directory, environment.build_aws_env(self.aws.url)), NAME)
        content = {
            "version": 1,
            "name": NAME,
            "connections": {"slack": {"type": "slack", "secret": "slack"}} | connections,
            "alert": {"to": ["slack"]},
            "pipelines": pipelines,
        }
        deployment.file.write_text(yaml.safe_dump(content, sort_keys=False))
        return deployment

    def read_logs(self) -> list[str]:
        functions = self.aws.create_client("lambda").list_functions()["Functions"]
        names = [function["FunctionName"] for function in functions if function["FunctionName"].startswith(PREFIX)]
        return [line for name in names for event in self.aws.read_logs(name) for line in event.splitlines()]

    def get_execution_history(self, execution_arn: str) -> list[dict[str, Any]]:
        pages = self.aws.stepfunctions.get_paginator("get_execution_history").paginate(executionArn=execution_arn)
        return [event for page in pages for event in page["events"]]
