"""What the tests of the CDK app, the construct and the Terraform module share."""

import json
import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from stack import environment, paths
from stack.aws import Aws
from stack.chat import wait_for_message
from stack.cli import TIMEOUT_SECONDS, Cli
from stack.deployment import Deployment
from stack.waiting import wait_until
from standins.client import Tenant

# Syntax of Terraform, CloudFormation, the CDK, JSONata and the plan itself.
TEMPLATE_SYNTAX = "${aws_region.x} %{ if true } ${AWS::Region} ${Token[TOKEN.1]} {% $states.input %} @@account@@"
TEMPLATE_SYNTAX_TAG = "@@region@@ and/or =x"

NOTIFY_PIPELINE = """
version: 1
name: replaced
tags: { team: "TAG" }
connections:
  slack: { type: slack, secret: SECRET }
pipelines:
  announce:
    trigger:
      event:
        pattern: { source: [SOURCE], detail: { note: ["TEMPLATE_SYNTAX"] } }
    steps:
      - notify: { to: [slack], text: "TEMPLATE_SYNTAX from SOURCE" }
"""


def build_notify_pipeline(deployment: Deployment, tenant: Tenant) -> str:
    """Returns a pipeline file that sends a message on an event, with TEMPLATE_SYNTAX in the pattern and the text."""
    secret = deployment.aws.put_secret(f"{deployment.name}/slack", tenant.addresses["slack"])
    text = NOTIFY_PIPELINE.replace("SECRET", secret).replace("SOURCE", deployment.name)
    return text.replace("TAG", TEMPLATE_SYNTAX_TAG).replace("TEMPLATE_SYNTAX", TEMPLATE_SYNTAX)


def format_alarm_pipeline(*topics: str, pipeline_count: int = 1) -> str:
    """Returns a file of `event` pipelines whose alerts and alarms go to `topics`."""
    connections = {f"topic_{index}": {"type": "sns", "topic": topic} for index, topic in enumerate(topics)}
    pipeline = {
        "matrix": {"index": list(range(pipeline_count))},
        "trigger": {"event": {"pattern": {"source": ["shop"]}}},
        "steps": [{"notify": {"to": "topic_0", "text": "hi"}}],
    }
    return f"""
version: 1
name: replaced
connections: {json.dumps(connections)}
alert: {{ to: {json.dumps(list(connections))} }}
pipelines: {{ "on_event_{{{{ matrix.index }}}}": {json.dumps(pipeline)} }}
"""


def assert_event_notifies(deployment: Deployment, tenant: Tenant) -> None:
    """Exercises the rule, `dispatch`, the state machine and `settle`, and asserts that TEMPLATE_SYNTAX is intact."""
    event = {"Source": deployment.name, "DetailType": "Test", "Detail": json.dumps({"note": TEMPLATE_SYNTAX})}
    deployment.aws.create_client("events").put_events(Entries=[event])
    run = deployment.wait_until_settled(deployment.wait_for_run("announce"))
    assert run["ending"]["outcome"] == "succeeded", run
    assert f"{TEMPLATE_SYNTAX} from {deployment.name}" in wait_for_message(tenant, f"from {deployment.name}")
    tags = deployment.aws.stepfunctions.list_tags_for_resource(resourceArn=deployment.get_machine_arn("announce"))[
        "tags"
    ]
    assert {"key": "team", "value": TEMPLATE_SYNTAX_TAG} in tags


def get_infra_directory(tool: str) -> Path:
    """The package's `cdk` or `terraform` directory."""
    return (paths.find_package() / "share/lakegate" / tool).resolve()


def synthesize_plan(cli: Cli) -> Path:
    cli("synth", "--out", "plan")
    return cli.cwd / "plan"


def read_json(path: Path) -> Any:
    return json.loads(path.read_text())


def load_example(name: str, directory: Path) -> str:
    """An example's text, once the SQL files that it may name are in `directory`."""
    shutil.copytree(paths.EXAMPLES / "sql", directory / "sql")
    return (paths.EXAMPLES / name).read_text()


def run_tool(command: Sequence[str | Path], cwd: Path, env: Mapping[str, str], expected_status: int = 0) -> str:
    """Runs `command`. Returns its stdout, or its stderr if `expected_status` is nonzero."""
    result = subprocess.run(
        command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    assert result.returncode == expected_status, (
        f"{command} exited with {result.returncode}:\n{result.stdout}{result.stderr}"
    )
    return result.stderr if expected_status else result.stdout


def add_ca_to_functions(aws: Aws, ca_file: Path) -> None:
    """Sets SSL_CERT_FILE on every function, because functions do not inherit it from the emulator."""
    client = aws.create_client("lambda")
    for function in client.list_functions()["Functions"]:
        variables = function["Environment"]["Variables"] | {"SSL_CERT_FILE": str(ca_file)}
        client.update_function_configuration(
            FunctionName=function["FunctionName"], Environment={"Variables": variables}
        )


def poll_until_started(deployment: Deployment, pipeline: str, run_count: int) -> None:
    """Invokes `poll` until run number `run_count` of `pipeline` has started."""

    def has_started() -> bool:
        try:
            response = deployment.invoke_poll(pipeline)
        except RuntimeError as error:
            # The emulator ends a function's workers when its configuration changes, as it does just before run 1.
            if run_count == 1 and "Runtime.ExitError" in str(error):
                return False
            raise
        assert response["result"] != "fault", response
        return len(deployment.list_runs(pipeline)) >= run_count

    wait_until(has_started, f"run {run_count} to start", interval=1)


# The provider reads a bucket's tags from <account>.<endpoint's host>, so it runs with a private hosts file.
WITH_PRIVATE_HOSTS_FILE = (
    "unshare",
    "--map-root-user",
    "--mount",
    "sh",
    "-c",
    'mount --bind hosts /etc/hosts && exec "$@"',
    "-",
)


ICEBERG_PIPELINE = """
version: 1
name: replaced
vpc: { subnets: [subnet-0a1b2c3d], security_groups: [sg-0a1b2c3d] }
connections:
  db: { type: postgres, secret: shop/db }
  lake: { type: iceberg, catalog: glue, location: "s3://lake/warehouse/" }
  bucket: { type: iceberg, catalog: s3tables, warehouse: "arn:aws:s3tables:us-east-1:123456789012:bucket/lake" }
  polaris: { type: iceberg, catalog: rest, url: "https://catalog.example.com", secret: shop/catalog }
pipelines:
  mirror:
    trigger:
      changes: { connection: db, publication: lakegate }
    steps:
      - load: { connection: lake, into: "shop.{{ table.name }}" }
      - load: { connection: bucket, into: "shop.{{ table.name }}" }
      - load: { connection: polaris, into: "shop.{{ table.name }}" }
"""


class Tofu:
    """A root module that calls Lakegate's on the plan in `directory/plan`."""

    def __init__(self, directory: Path, endpoint: str, **provider_settings: bool) -> None:
        self.directory = directory
        self.env = environment.build_aws_env(endpoint) | {
            "TF_CLI_CONFIG_FILE": str(directory / "tofurc"),
            "AWS_ENDPOINT_URL_S3_CONTROL": endpoint.replace("127.0.0.1", "localhost"),
        }
        root = {
            "provider": {"aws": {"s3_use_path_style": True, "skip_metadata_api_check": True} | provider_settings},
            "module": {
                "lakegate": {
                    "source": os.path.relpath(get_infra_directory("terraform"), directory),
                    "plan_directory": "plan",
                }
            },
        }
        (directory / "main.tf.json").write_text(json.dumps(root))
        (directory / "hosts").write_text(f"127.0.0.1 localhost {environment.ACCOUNT}.localhost\n")
        self._mirror_provider()
        self("init")

    def __call__(self, command: str, *options: str, expected_status: int = 0) -> str:
        return self.run_arguments(command, "-no-color", "-input=false", *options, expected_status=expected_status)

    def run_arguments(self, *arguments: str, expected_status: int = 0) -> str:
        tofu = [*WITH_PRIVATE_HOSTS_FILE, str(paths.TOFU / "bin/tofu"), *arguments]
        return run_tool(tofu, self.directory, self.env, expected_status)

    def _mirror_provider(self) -> None:
        """The provider is installed under Terraform's registry address, so this mirrors it under OpenTofu's."""
        installed = next(paths.TOFU.glob("plugins/*/hashicorp/aws/*/*"))
        link = self.directory / "mirror/registry.opentofu.org" / Path(*installed.parts[-4:])
        link.parent.mkdir(parents=True)
        link.symlink_to(installed)
        mirror = f'filesystem_mirror {{ path = "{self.directory / "mirror"}" }}'
        (self.directory / "tofurc").write_text(f"provider_installation {{\n  {mirror}\n}}\n")
