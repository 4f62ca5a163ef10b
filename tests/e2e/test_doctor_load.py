"""`doctor` on `load` steps that are not deployed yet, against the emulator's Glue catalog."""

import json
from pathlib import Path

from stack import Stack, environment
from stack.aws import Aws
from stack.cli import Cli
from stack.deployment import Deployment, generate_unique_name
from stack.iceberg import GlueCatalog
from stack.postgres import Database

PIPELINE_FILE = """
version: 1
name: replaced
connections:
  db: { type: postgres, secret: NAMESPACE/db }
  lake: CONNECTION
pipelines:
  mirror:
    trigger:
      changes: { connection: db, publication: lakegate }
    steps:
      - load:
          connection: lake
          into: "NAMESPACE.{{ table.name }}"
          partition_by: { orders: [bucket(id, 4), day(PAID_AT)], PARTITIONED: [id] }
  polled:
    trigger:
      new_rows: { connection: db, table: clicks }
    steps:
      - load: { connection: lake, into: POLLED }
"""

SOURCE_SQL = """
create table orders (id int primary key, paid_at date);
create table keyless (id int); alter table keyless replica identity full;
create table cased (id int primary key, "Id" int);
create table foreign_owner (id int primary key);
create table foreign_stream (id int primary key);
create table clicks (id int);
create publication lakegate for table orders, keyless, cased, foreign_owner, foreign_stream;
create schema eu; create table eu.cased (id int primary key); alter publication lakegate add table eu.cased
"""


def create_target(catalog: GlueCatalog, name: str, properties: dict[str, str]) -> None:
    schema = {"type": "struct", "fields": [{"id": 1, "name": "id", "required": False, "type": "int"}]}
    location = f"{catalog.settings['location'].rstrip('/')}/{catalog.namespace}/{name}"
    body = {"name": name, "schema": schema, "location": location, "properties": properties}
    catalog.request_json("POST", f"namespaces/{catalog.namespace}/tables", body)


def test_doctor_reports_each_table_that_load_would_reject(
    stack: Stack, aws: Aws, private_database: Database, tmp_path: Path
) -> None:
    catalog, cli = GlueCatalog(stack), Cli(tmp_path, environment.build_aws_env(aws.url))
    deployment, namespace = Deployment(aws, cli, generate_unique_name()), catalog.namespace
    aws.put_secret(f"{namespace}/db", private_database.secret)
    private_database.execute(SOURCE_SQL)
    catalog.create_namespace()
    create_target(catalog, "foreign_owner", {})
    mark = {"lakegate.stream-id": "other", "lakegate.source-oid": "1", "lakegate.mode": "merge"}
    create_target(catalog, "foreign_stream", mark)

    def list_problems(expected_status: int, **values: str) -> list[str]:
        text = PIPELINE_FILE
        for name, value in (values | {"CONNECTION": json.dumps(catalog.connection), "NAMESPACE": namespace}).items():
            text = text.replace(name, value)
        deployment.write_pipeline_file(text)
        results = json.loads(cli("--json", "doctor", expected_status=expected_status).stdout)
        assert {"connection lake", "mirror: load", "polled: load"} <= {result["subject"] for result in results}
        return [f"{item['subject']}: {item['error']['message']}" for item in results if item["state"] == "problem"]

    problems = list_problems(1, PAID_AT="paid", PARTITIONED="refunds", POLLED="NAMESPACE.orders")
    expected_parts = [
        "mirror: load: `partition_by` names the table `refunds`",
        "public.orders: `partition_by` names the column `paid`",
        "public.keyless: the table has no key",
        "public.cased: the columns `id` and `Id` differ only in case",
        f"its target {namespace}.cased is also that of",
        f"{namespace}.foreign_owner exists, and Lakegate did not create it",
        f"{namespace}.foreign_stream has the stream id other",
        "polled: load: public.clicks: the table has no key",
        f"public.clicks: its target {namespace}.orders is also that of public.orders in `mirror: load`",
    ]
    assert [part for part in expected_parts if not any(part in problem for problem in problems)] == []
    assert len(problems) == len(expected_parts), problems

    private_database.execute(
        "alter publication lakegate set table orders, eu.cased; alter table clicks add primary key (id)"
    )
    assert list_problems(0, PAID_AT="paid_at", PARTITIONED="cased", POLLED="NAMESPACE.clicks") == []
