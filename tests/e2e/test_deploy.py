"""`lakegate deploy`, on the AWS emulator."""

from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from e2e.deploy_support import (
    assert_event_notifies,
    build_notify_pipeline,
    format_alarm_pipeline,
    get_infra_directory,
    load_example,
    read_json,
    run_tool,
    synthesize_plan,
)
from stack import environment
from stack.aws import Aws
from stack.chat import wait_for_message
from stack.cli import Cli
from stack.deployment import Deployment, generate_unique_name
from stack.postgres import Database
from stack.waiting import wait_until
from standins.client import Tenant

ORDERS = """
version: 1
name: replaced
connections:
  db: { type: postgres, secret: DB }
  lakehouse: { type: databricks, secret: LAKEHOUSE }
  slack: { type: slack, secret: SLACK }
pipelines:
  orders:
    enabled: false  # The test invokes `poll` itself.
    trigger:
      new_rows: { connection: db, table: orders }
    steps:
      - databricks_job: { connection: lakehouse, job_id: 1 }
      - archive: { to: "s3://BUCKET/orders/", format: csv }
"""


@pytest.fixture
def create_deployment(aws: Aws, tmp_path: Path) -> Iterator[Callable[[str], Deployment]]:
    """Returns a factory for named deployments that are not deployed yet."""
    deployments: list[Deployment] = []

    def create_deployment(name: str) -> Deployment:
        (tmp_path / name).mkdir()
        deployments.append(Deployment(aws, Cli(tmp_path / name, environment.build_aws_env(aws.url)), name))
        return deployments[-1]

    yield create_deployment
    for deployment in deployments:
        deployment.destroy()


def list_deployed_functions(deployment: Deployment) -> set[str]:
    listing = deployment.aws.create_client("cloudformation").list_stack_resources(StackName=deployment.prefix)
    resources = [item for item in listing["StackResourceSummaries"] if item["ResourceType"] == "AWS::Lambda::Function"]
    return {item["PhysicalResourceId"].removeprefix(f"{deployment.prefix}-") for item in resources}


def test_the_reference_file_deploys_every_resource(deploy: Callable[..., Deployment], aws: Aws, tmp_path: Path) -> None:
    deployment = deploy(load_example("reference.yaml", tmp_path), env="dev")
    directory = synthesize_plan(deployment.cli)
    plan = read_json(directory / "plan.json")

    assert list_deployed_functions(deployment) == {
        "poll",
        "dispatch",
        "settle",
        "extract",
        "archive",
        "load",
        "check",
        "databricks",
        "query",
    }
    assert set(plan["machines"]) == {"raw_orders", "raw_refunds", "customers", "clicks_gate", "rollup", "on_upload"}
    for pipeline, machine in plan["machines"].items():
        deployed = aws.stepfunctions.describe_state_machine(stateMachineArn=deployment.get_machine_arn(pipeline))
        assert deployed["definition"] == (directory / machine["definition"]).read_text().replace("${partition}", "aws")
    schedules = aws.create_client("scheduler").list_schedules(GroupName=deployment.prefix)["Schedules"]
    assert {schedule["Name"] for schedule in schedules} == set(plan["schedules"])
    groups = aws.create_client("logs").describe_log_groups(logGroupNamePrefix=f"/aws/lambda/{deployment.prefix}-")
    assert [group["retentionInDays"] for group in groups["logGroups"]] == [30] * 9
    aws.create_client("cloudwatch").get_dashboard(DashboardName=f"{deployment.prefix}-{environment.REGION}")


def test_two_deployments_share_an_account_and_a_bucket_outlives_its_stack(
    create_deployment: Callable[[str], Deployment], aws: Aws, tenant: Tenant
) -> None:
    # One name is a prefix of the other, to detect resources that are matched by prefix alone.
    first = create_deployment(generate_unique_name())
    second = create_deployment(f"{first.name}-2")
    for deployment in (first, second):
        deployment.deploy(build_notify_pipeline(deployment, tenant))
    assert list_deployed_functions(first) == {"dispatch", "settle"}
    assert_event_notifies(first, tenant)
    assert second.list_runs() == []

    first.destroy()
    deleted = aws.create_client("cloudformation").get_waiter("stack_delete_complete")
    deleted.wait(StackName=first.prefix, WaiterConfig={"Delay": 1, "MaxAttempts": 300})
    assert aws.list_objects(first.bucket, "runs/")
    assert_event_notifies(second, tenant)


def test_changing_a_pipeline_during_a_run_loses_nothing(
    deploy: Callable[..., Deployment],
    create_secret: Callable[[object], str],
    private_database: Database,
    bucket: str,
    aws: Aws,
    tenant: Tenant,
) -> None:
    tenant.update_settings(jobs=[{"id": 1, "name": "Slow once", "plans": [{"until_told": True}, {}]}])
    private_database.execute("create table orders (id int primary key); insert into orders values (1), (2)")
    text = ORDERS.replace("DB", create_secret(private_database.secret)).replace("BUCKET", bucket)
    text = text.replace("LAKEHOUSE", create_secret(tenant.addresses["databricks"]))
    text = text.replace("SLACK", create_secret(tenant.addresses["slack"]))
    deployment = deploy(text)
    deployment.invoke_poll("orders")
    first = deployment.wait_for_run("orders")
    wait_until(tenant.list_runs, "the job to start")

    private_database.execute("insert into orders values (3)")
    deployment.deploy(text + '      - notify: { to: [slack], text: "New step saw {{ batch.rows }} row" }\n')
    assert deployment.get_run(first)["ending"] is None
    tenant.finish_operations()
    assert deployment.wait_until_settled(first)["ending"]["outcome"] == "succeeded"

    wait_until(
        lambda: (deployment.invoke_poll("orders"), len(deployment.list_runs("orders")) == 2)[1],
        "the second run",
        interval=1,
    )
    second = deployment.wait_until_settled(deployment.wait_for_run("orders", 2))
    assert second["ending"]["outcome"] == "succeeded"
    wait_for_message(tenant, "New step saw 1 row")
    files = [aws.read_object(bucket, key).decode() for key in aws.list_objects(bucket) if key.endswith(".csv")]
    assert sorted(line for file in files for line in file.splitlines()[1:]) == ["1", "2", "3"]
    assert len(tenant.list_runs()) == 2


def test_the_wrong_account_is_rejected(cli: Cli, aws: Aws, tmp_path: Path) -> None:
    deployment = Deployment(aws, cli, generate_unique_name(), "prod")
    deployment.write_pipeline_file(
        load_example("reference.yaml", tmp_path).replace("region: eu-west-1", f"region: {environment.REGION}")
    )
    error_outputs = [
        deployment.cli("deploy", expected_status=2).stderr,
        run_tool(
            ["node", get_infra_directory("cdk") / "dist/bin/deploy.js", synthesize_plan(deployment.cli)],
            tmp_path,
            cli.env,
            expected_status=2,
        ),
    ]
    for error_output in error_outputs:
        assert "123456789012" in error_output
        assert environment.ACCOUNT in error_output
    stacks = aws.create_client("cloudformation").list_stacks()["StackSummaries"]
    assert deployment.prefix not in {stack["StackName"] for stack in stacks}


def test_alarm_topics_that_get_no_alarms_are_reported(cli: Cli, aws: Aws) -> None:
    deployment = Deployment(aws, cli, generate_unique_name())
    attributes = {"KmsMasterKeyId": "alias/aws/sns"}
    encrypted_topic = aws.create_client("sns").create_topic(Name=deployment.name, Attributes=attributes)["TopicArn"]
    deployment.write_pipeline_file(format_alarm_pipeline("arn:aws:sns:eu-west-3:123456789012:ops", encrypted_topic))

    error_output = deployment.cli("deploy", expected_status=2).stderr

    assert "eu-west-3:123456789012:ops gets alerts but no alarms" in error_output
    assert f"{encrypted_topic} is encrypted with alias/aws/sns" in error_output
    assert "is encrypted with alias/aws/sns" in deployment.cli("doctor", expected_status=1).stdout
