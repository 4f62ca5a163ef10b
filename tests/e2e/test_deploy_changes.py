"""A `changes` pipeline, deployed with the CDK and with Terraform on the AWS emulator, against a real Postgres."""

import io
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from e2e.deploy_support import Tofu, add_ca_to_functions, poll_until_started, synthesize_plan
from stack import Stack, environment
from stack.aws import Aws
from stack.cli import Cli
from stack.deployment import Deployment, generate_unique_name
from stack.postgres import Database
from stack.waiting import wait_until

HEAD = """
version: 1
name: replaced
connections:
  db: { type: postgres, secret: shop/db }
  slack: { type: slack, secret: shop/slack }
pipelines:
"""
MIRROR = """
  mirror:
    trigger:
      changes:
        connection: db
        publication: lakegate
        every: 24h  # The test invokes `poll` itself.
        mask_secret: shop/mask-key
        tables: { public.customer: { mask: { email: hash } } }
    steps:
      - archive: { to: "s3://lake/{{ table.name }}/" }
"""
OTHER = "  other: { steps: [notify: { to: slack, text: hi }] }\n"
SETUP_SQL = """
create table customer (id int primary key, email text);
create table payment (id int primary key, amount int);
insert into customer values (1, 'ada@example.com'), (2, 'bob@example.com');
insert into payment values (1, 10);
create publication lakegate for table customer, payment
"""


def create_source(aws: Aws, database: Database) -> None:
    database.execute(SETUP_SQL)
    aws.put_secret("shop/db", database.secret)
    aws.put_secret("shop/mask-key", "key")
    aws.create_bucket("lake")


def get_status(deployment: Deployment) -> Any:
    return deployment.cli.run_json("status")[0]


def deliver_batch(deployment: Deployment, run_count: int) -> None:
    """Polls until run number `run_count` has started, and waits for it to release its batch."""

    def is_settled() -> bool:
        # The schedule fires when it is created, so the first run can end before the rule for its status event exists.
        deployment.invoke_settle()
        return not deployment.aws.list_objects(deployment.bucket, "open/")

    poll_until_started(deployment, "mirror", run_count)
    wait_until(is_settled, f"run {run_count} to be settled", interval=1)
    ending = deployment.get_run("mirror")["ending"]
    assert ending["outcome"] == "succeeded", ending
    assert get_status(deployment)["state"] == "ok"


def read_rows(aws: Aws, table: str) -> list[dict[str, Any]]:
    keys = [key for key in aws.list_objects("lake", f"{table}/") if key.endswith(".parquet")]
    return [row for key in keys for row in pq.read_table(io.BytesIO(aws.read_object("lake", key))).to_pylist()]


def count_operations(aws: Aws, table: str) -> Counter[str]:
    return Counter(row["_lakegate_operation"] for row in read_rows(aws, table))


def list_slots(database: Database) -> list[str]:
    return [name for (name,) in database.execute("select slot_name from pg_replication_slots")]


def deliver_snapshot_and_changes(deployment: Deployment, database: Database) -> None:
    aws = deployment.aws
    deliver_batch(deployment, 1)
    database.execute(
        "update customer set email = 'eve@example.com' where id = 1; "
        "insert into payment values (2, 20), (3, 30); delete from payment where id = 1"
    )
    deliver_batch(deployment, 2)
    assert count_operations(aws, "customer") == {"truncate": 1, "snapshot": 2, "update": 1}
    assert count_operations(aws, "payment") == {"truncate": 1, "snapshot": 1, "insert": 2, "delete": 1}
    assert {len(row["email"]) for row in read_rows(aws, "customer") if row["email"]} == {64}
    alarms = aws.create_client("cloudwatch").describe_alarms(AlarmNames=[f"{deployment.prefix}--mirror retains WAL"])
    assert [alarm["Threshold"] for alarm in alarms["MetricAlarms"]] == [10 << 30]


def test_the_cdk_deploys_a_mirror_within_its_roles_and_removal_drops_the_slot(
    iam_deployment: Deployment, stack: Stack, private_database: Database
) -> None:
    deployment, aws, cli = iam_deployment, iam_deployment.aws, iam_deployment.cli
    create_source(aws, private_database)
    deployment.deploy(HEAD + MIRROR)
    add_ca_to_functions(aws, stack.credentials.ca)

    deliver_snapshot_and_changes(deployment, private_database)
    capture = get_status(deployment)["capture"]
    assert ([capture["slot"]], capture["undelivered_changes"]) == (list_slots(private_database), 0)
    shown = cli("show", "mirror").stdout
    assert "public.customer" in shown and "public.payment" in shown
    deployment.invoke_settle()
    assert not aws.list_objects(deployment.bucket, "changes/")

    assert "public.payment" in cli("resync", "mirror", "--table", "refund", expected_status=2).stderr
    assert cli.run_json("resync", "mirror", "--table", "payment")["tables"] == ["public.payment"]
    assert get_status(deployment)["state"] == "snapshot"
    assert all(text in cli("status").stdout for text in ("Snapshot: public.payment", "Retained WAL: "))
    private_database.execute("alter publication lakegate drop table customer")
    deliver_batch(deployment, 3)
    assert [count_operations(aws, table)["snapshot"] for table in ("customer", "payment")] == [2, 3]
    assert get_status(deployment)["capture"]["detached_tables"] == ["public.customer"]

    deployment.write_pipeline_file(HEAD + OTHER)
    assert "abandoned slot" in cli("deploy", expected_status=2).stderr
    cli("deploy", "--yes")
    add_ca_to_functions(aws, stack.credentials.ca)
    deployment.invoke_settle()
    wait_until(lambda: not cli("status").stderr, "poll to record the dropped slot", interval=1)
    assert list_slots(private_database) == []

    deployment.write_pipeline_file(HEAD + MIRROR)
    assert "until `lakegate resync mirror`" in cli("diff").stdout


def test_a_mirror_that_terraform_deploys_is_operated_destroyed_and_deployed_again(
    private_aws: Aws, private_database: Database, tmp_path: Path
) -> None:
    create_source(private_aws, private_database)
    cli = Cli(tmp_path, environment.build_aws_env(private_aws.url))
    deployment = Deployment(private_aws, cli, generate_unique_name())
    deployment.write_pipeline_file(HEAD + MIRROR)
    synthesize_plan(cli)

    tofu = Tofu(tmp_path, private_aws.url)
    tofu("apply", "-auto-approve")
    deliver_snapshot_and_changes(deployment, private_database)

    assert "equals the deployment" in cli("diff").stdout
    deployment.write_pipeline_file(HEAD + MIRROR.replace("email: hash", "email: redact"))
    diff = cli("diff").stdout
    assert "~ trigger.changes.tables.public.customer.mask.email: hash -> redact" in diff and "! new snapshot" in diff

    deployment.file.unlink()
    named_cli = replace(cli, options=("--deployment", deployment.name))
    assert [(status["pipeline"], status["state"]) for status in named_cli.run_json("status")] == [("mirror", "ok")]
    result = named_cli.run_json("destroy", "--yes")
    assert (result["removed"], result["dropped_slots"], list_slots(private_database)) == (False, ["mirror"], [])
    deployment.invoke_settle()
    deployment.invoke_poll("mirror")
    assert list_slots(private_database) == []

    # A new state machine is what marks a later deployment.
    private_aws.stepfunctions.delete_state_machine(stateMachineArn=deployment.get_machine_arn("mirror"))
    tofu("apply", "-auto-approve")
    deployment.invoke_settle()
    assert b"paused_at" not in private_aws.read_object(deployment.bucket, "pipelines/mirror/state.json")
    (status,) = named_cli.run_json("status")
    assert (status["state"], "lakegate resync mirror" in status["release"]) == ("held", True)

    # The removal is only planned, since the provider takes minutes to confirm its deletions.
    forget, remove = (command.split()[1:] for command in result["command"].split(" && "))
    tofu.run_arguments(*forget)
    planned = tofu("plan", f"-{remove[0]}", *remove[1:])
    assert 'resource "aws_lambda_function"' in planned and 'resource "aws_s3_bucket"' not in planned
