"""The roles that the plan grants, on an emulator that enforces them. Its IAM is not AWS's own."""

import pytest

from e2e.deploy_support import add_ca_to_functions
from stack import Stack
from stack.chat import wait_for_message
from stack.deployment import Deployment
from stack.postgres import Database
from stack.waiting import wait_until
from standins.client import Tenant

# Every function, and every kind of access to S3.
PIPELINES = """
version: 1
name: replaced
connections:
  db: { type: postgres, secret: shop/db }
  lakehouse: { type: databricks, secret: shop/lakehouse, warehouse: abc123 }
  google: { type: gcp, secret: shop/google, project: PROJECT, region: europe-west1 }
  slack: { type: slack, secret: shop/slack }
alert: { to: [slack] }
pipelines:
  orders:
    enabled: false  # The test invokes `poll` itself.
    trigger:
      new_rows: { connection: db, table: orders }
    steps:
      - check:
          of: batch
          quarantine: { to: "s3://lake/rejected/", max: 50% }
          rules:
            - range: { column: quantity, from: 0, severity: quarantine }
      - parallel:
          - archive: { to: "s3://lake/raw/" }
          - land: { connection: lakehouse, to: /Volumes/main/raw/landing/orders/ }
      - databricks_job: { connection: lakehouse, job_id: 1 }
      - id: totals
        query:
          connection: lakehouse
          sql: select total from totals
          save: { to: "s3://lake/reports/", format: csv }
      - check: { of: totals, rules: [{ row_count: { min: 1 } }] }
      - delete_rows: {}
  rollup:
    trigger: { after: orders }
    steps:
      - ready: { marker: "s3://lake/flags/_SUCCESS", wait: 1m, otherwise: fail }
      - dataproc_batch: { connection: google, pyspark: "gs://jobs/rollup.py" }
      - notify: { to: [slack], text: Rolled up }
  yearly:
    trigger:
      schedule: { cron: "0 0 1 1 *" }
    steps:
      - notify: { to: [slack], text: A new year }
  on_event:
    trigger:
      event: { pattern: { source: [shop] } }
    steps:
      - notify: { to: [slack], text: Received }
"""


def test_every_function_works_within_its_role(
    iam_deployment: Deployment, stack: Stack, private_database: Database, tenant: Tenant
) -> None:
    aws = iam_deployment.aws
    totals = {"match": "from totals", "columns": [["total", "BIGINT"]], "rows": [[12]]}
    tenant.update_settings(jobs=[{"id": 1, "name": "Aggregate"}], results=[totals])
    private_database.execute(
        "create table orders (id int primary key, quantity int); insert into orders values (1, 5), (2, 7), (3, -1)"
    )
    aws.put_secret("shop/db", private_database.secret)
    aws.put_secret("shop/lakehouse", tenant.addresses["databricks"])
    aws.put_secret("shop/google", stack.build_gcp_secret())
    aws.put_secret("shop/slack", tenant.addresses["slack"])
    aws.s3.put_object(Bucket=aws.create_bucket("lake"), Key="flags/_SUCCESS", Body=b"")
    iam_deployment.deploy(PIPELINES.replace("PROJECT", tenant.name))
    add_ca_to_functions(aws, stack.credentials.ca)

    iam_deployment.invoke_poll("orders")
    aws.create_client("events").put_events(Entries=[{"Source": "shop", "DetailType": "Test", "Detail": "{}"}])
    for pipeline in ("orders", "rollup", "on_event"):
        run = iam_deployment.wait_until_settled(iam_deployment.wait_for_run(pipeline))
        assert run["ending"]["outcome"] == "succeeded", run["ending"]
    wait_for_message(tenant, "Rolled up")
    assert {key.split("/")[0] for key in aws.list_objects("lake")} == {"flags", "raw", "rejected", "reports"}
    iam_deployment.invoke_dispatch()
    iam_deployment.invoke_settle()
    wait_until(lambda: not aws.list_objects(iam_deployment.bucket, "open/"), "settle to close every attempt")

    # Negative control: without its role policy the same call is denied, which proves that IAM is enforced.
    role = aws.create_client("lambda").get_function_configuration(
        FunctionName=iam_deployment.get_function_name("settle")
    )["Role"]
    aws.create_client("iam").delete_role_policy(RoleName=role.rsplit("/", 1)[1], PolicyName="lakegate")
    with pytest.raises(RuntimeError, match=r"(?i)denied"):
        iam_deployment.invoke_settle()
