"""`load` and `reconcile`, deployed on the AWS emulator, against a real Postgres."""

import json
from pathlib import Path
from typing import Any

from e2e.deploy_support import Tofu, add_ca_to_functions, poll_until_started, synthesize_plan
from stack import Stack, environment
from stack.aws import Aws
from stack.cli import Cli
from stack.deployment import Deployment, Run, generate_unique_name
from stack.iceberg import run_reader
from stack.iceberg_catalogs import TABLE_BUCKET, TABLE_BUCKET_ARN, build_ministack_settings
from stack.postgres import Database
from stack.waiting import wait_until
from standins.client import Tenant

ALL_CATALOGS = """
version: 1
name: replaced
connections:
  db: { type: postgres, secret: shop/db }
  glue: { type: iceberg, catalog: glue, location: "s3://lake/glue/" }
  bucket: { type: iceberg, catalog: s3tables, warehouse: "TABLE_BUCKET_ARN" }
  rest: { type: iceberg, catalog: rest, url: "REST_URL", warehouse: NAME, secret: shop/rest, location: "s3://NAME/" }
pipelines:
  mirror:
    trigger:
      changes: { connection: db, publication: lakegate, every: 24h }  # The test invokes `poll` itself.
    steps:
      - { id: glue, load: { connection: glue, into: "in_glue.{{ table.name }}", max_deleted: 50% } }
      - { id: bucket, load: { connection: bucket, into: "in_bucket.{{ table.name }}" } }
      - { id: rest, load: { connection: rest, into: "in_rest.{{ table.name }}" } }
  verify: { steps: [reconcile: { pipeline: mirror }] }
"""
NEW_ROWS = """
version: 1
name: replaced
connections:
  db: { type: postgres, secret: shop/db }
  bucket: { type: iceberg, catalog: s3tables, warehouse: "TABLE_BUCKET_ARN" }
pipelines:
  mirror:
    enabled: false  # The test invokes `poll` itself.
    trigger:
      new_rows: { connection: db, table: payment }
    steps: [load: { connection: bucket, into: shop.payment }]
  verify: { steps: [reconcile: { pipeline: mirror, repair: true }] }
"""
OBJECT_ACTIONS = {"s3tables:GetTableData": "s3:GetObject", "s3tables:PutTableData": "s3:PutObject"}


def create_source(aws: Aws, database: Database) -> None:
    database.execute(
        "create table payment (id int primary key, amount int); "
        "insert into payment select id, id * 10 from generate_series(1, 4) id; "
        "create publication lakegate for table payment"
    )
    aws.put_secret("shop/db", database.secret)
    aws.create_client("s3tables").create_table_bucket(name=TABLE_BUCKET)


def translate_table_grants(deployment: Deployment, function: str) -> None:
    """Restates the S3 Tables grants of the role of `function` for the emulator, and adds no action that they lack.

    The emulator has no `s3tables:namespace` condition key, and authorizes a table's files as ordinary S3 objects.
    """
    iam, lambda_client = deployment.aws.create_client("iam"), deployment.aws.create_client("lambda")
    role = lambda_client.get_function_configuration(FunctionName=deployment.get_function_name(function))["Role"]
    policy_id = {"RoleName": role.rsplit("/", 1)[1], "PolicyName": "lakegate"}
    policy = iam.get_role_policy(**policy_id)["PolicyDocument"]
    (statement,) = [item for item in policy["Statement"] if "s3tables:namespace" in json.dumps(item)]
    assert "in_bucket" in json.dumps(statement.pop("Condition"))
    actions = [OBJECT_ACTIONS[action] for action in statement["Action"] if action in OBJECT_ACTIONS]
    policy["Statement"].append({"Effect": "Allow", "Action": actions, "Resource": f"arn:aws:s3:::{TABLE_BUCKET}/*"})
    iam.put_role_policy(**policy_id, PolicyDocument=json.dumps(policy))


def wait_for_settled_run(deployment: Deployment) -> Run:
    """Returns the latest run of `mirror` once `settle` has also updated the pipeline's state."""
    deployment.wait_until_settled("mirror")
    wait_until(lambda: not deployment.aws.list_objects(deployment.bucket, "open/"), "settle to close every attempt")
    return deployment.get_run("mirror")


def poll_and_wait(deployment: Deployment, run_count: int) -> Run:
    """Polls until run number `run_count` has started, and returns it once it is settled."""
    poll_until_started(deployment, "mirror", run_count)
    return wait_for_settled_run(deployment)


def reconcile_tables(deployment: Deployment) -> dict[str, Any]:
    """Runs `verify`, which must succeed. Returns the comparison of each target."""
    deployment.cli("run", "verify")
    (step,) = deployment.get_run("verify")["steps"]
    return {comparison["target"]: comparison for comparison in step["comparisons"]}


def test_every_catalog_is_loaded_and_reconciled_within_the_roles(
    iam_deployment: Deployment, stack: Stack, aws: Aws, private_database: Database, tenant: Tenant
) -> None:
    deployment, name, catalog = iam_deployment, iam_deployment.name, tenant.addresses["iceberg"]
    create_source(deployment.aws, private_database)
    deployment.aws.create_bucket("lake")
    deployment.aws.create_bucket(name)
    deployment.aws.put_secret("shop/rest", {key: catalog[key] for key in ("client_id", "client_secret")})
    # The fake does not trust the test CA, so its metadata files, which Lakegate never reads, go to the shared emulator.
    tenant.create_warehouse(name, location=f"s3://{aws.create_bucket(name)}/", s3_endpoint=aws.url)
    text = ALL_CATALOGS.replace("TABLE_BUCKET_ARN", TABLE_BUCKET_ARN).replace("REST_URL", catalog["url"])
    deployment.deploy(text.replace("NAME", name))
    for function in ("load", "reconcile"):
        translate_table_grants(deployment, function)
    add_ca_to_functions(deployment.aws, stack.credentials.ca)

    run = poll_and_wait(deployment, 1)
    assert run["ending"]["outcome"] == "succeeded", run["ending"]

    private_database.execute("delete from payment where id > 1; insert into payment values (5, 50)")
    assert poll_and_wait(deployment, 2)["ending"]["error"]["kind"] == "QualityBreach"
    status = deployment.cli("status").stdout
    assert "delete 3 of 4 rows of in_glue.payment" in status and "lakegate accept mirror" in status, status
    assert deployment.cli.run_json("accept", "mirror")["accepted"] == "deletions"
    run = wait_for_settled_run(deployment)
    assert run["ending"]["outcome"] == "succeeded", run["ending"]

    results = {
        target: (comparison["equality"]["verdict"], comparison["rows"]["matching"])
        for target, comparison in reconcile_tables(deployment).items()
    }
    assert results == {f"in_{kind}.payment": ("equal", 2) for kind in ("glue", "bucket", "rest")}


def test_terraform_deploys_a_load_into_s3_tables_and_its_repair(
    private_aws: Aws, stack: Stack, private_database: Database, tmp_path: Path
) -> None:
    create_source(private_aws, private_database)
    cli = Cli(tmp_path, environment.build_aws_env(private_aws.url))
    deployment = Deployment(private_aws, cli, generate_unique_name())
    deployment.write_pipeline_file(NEW_ROWS.replace("TABLE_BUCKET_ARN", TABLE_BUCKET_ARN))
    synthesize_plan(cli)
    Tofu(tmp_path, private_aws.url)("apply", "-auto-approve")

    run = poll_and_wait(deployment, 1)
    assert run["ending"]["outcome"] == "succeeded", run["ending"]
    private_database.execute("delete from payment where id = 2")
    assert reconcile_tables(deployment)["shop.payment"]["deleted_rows"] == 1

    settings = build_ministack_settings(private_aws.url, TABLE_BUCKET_ARN)
    rows = run_reader(stack, settings, "duckdb", "shop", "payment").sort_by("id").to_pylist()
    assert rows == [{"id": row_id, "amount": row_id * 10} for row_id in (1, 3, 4)]
