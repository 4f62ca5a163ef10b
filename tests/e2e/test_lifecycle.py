"""`diff`, the confirmation of `deploy`, `renamed_from` and `destroy`, on an emulator that enforces IAM."""

from typing import Any

from e2e.deploy_support import add_ca_to_functions, poll_until_started
from e2e.test_deploy_changes import create_source, list_slots, read_rows
from stack import Stack
from stack.deployment import Deployment
from stack.postgres import Database
from stack.waiting import wait_until
from standins.client import Tenant

PIPELINES = """
version: 1
name: replaced
connections:
  db: { type: postgres, secret: shop/db }
  lakehouse: { type: databricks, secret: shop/lakehouse }
pipelines:
  rows:
    trigger: { new_rows: { connection: db, table: payment, every: 24h } }
    steps: [archive: { to: s3://lake/rows/ }]
  mirror:
    trigger: { changes: { connection: db, publication: lakegate, every: 24h } }
    steps: [archive: { to: "s3://lake/{{ table.name }}/" }]
  job:
    steps: [databricks_job: { connection: lakehouse, job_id: 1 }]
"""


def format_renamed(has_key: bool) -> str:
    text = PIPELINES
    for name in ("rows", "mirror"):
        text = text.replace(f"  {name}:\n", f"  new_{name}:\n" + (f"    renamed_from: {name}\n" if has_key else ""))
    return text


def deliver_batches(deployment: Deployment, pipelines: list[str], run_count: int) -> None:
    def is_settled() -> bool:
        deployment.invoke_settle()
        return not deployment.aws.list_objects(deployment.bucket, "open/")

    for pipeline in pipelines:
        poll_until_started(deployment, pipeline, run_count)
    wait_until(is_settled, "the runs to be settled", interval=1)


def summarize_diff(diff: Any) -> dict[str, tuple[str, list[str]]]:
    return {
        entry["pipeline"]: (entry["change"], [effect["kind"] for effect in entry["effects"]])
        for entry in diff["pipelines"]
    }


def test_a_deployment_is_compared_renamed_and_destroyed(
    iam_deployment: Deployment, stack: Stack, private_database: Database, tenant: Tenant
) -> None:
    deployment, aws, cli = iam_deployment, iam_deployment.aws, iam_deployment.cli
    create_source(aws, private_database)
    aws.put_secret("shop/db", private_database.create_role("reader").secret)
    private_database.execute("alter role reader superuser")
    aws.put_secret("shop/lakehouse", tenant.addresses["databricks"])
    tenant.update_settings(jobs=[{"id": 1, "name": "Endless", "plans": [{"until_told": True}]}])
    deployment.write_pipeline_file(PIPELINES)
    assert summarize_diff(cli.run_json("diff")) == dict.fromkeys(("rows", "mirror", "job"), ("added", []))
    deployment.deploy()
    add_ca_to_functions(aws, stack.credentials.ca)
    deliver_batches(deployment, ["rows", "mirror"], 1)
    assert "equals the deployment" in cli("diff").stdout
    slots, first_run = list_slots(private_database), deployment.list_runs("rows")[0]["run"]

    deployment.write_pipeline_file(PIPELINES.replace("table: payment, every: 24h", "table: payment, every: 12h"))
    assert "~ trigger.new_rows.every: 1d -> 12h\n\nNo checkpoint" in cli("diff").stdout

    deployment.write_pipeline_file(format_renamed(has_key=False))
    assert summarize_diff(cli.run_json("diff")) == {
        "new_rows": ("added", ["new_snapshot"]),
        "new_mirror": ("added", ["new_snapshot"]),
        "rows": ("removed", ["lost_checkpoint"]),
        "mirror": ("removed", ["lost_checkpoint", "abandoned_slot"]),
    }
    refusal = cli("deploy", expected_status=2).stderr
    assert all(text in refusal for text in ("renamed_from: rows", slots[0], "--yes"))

    private_database.execute("insert into payment values (2, 20)")
    deployment.deploy(format_renamed(has_key=True))
    add_ca_to_functions(aws, stack.credentials.ca)
    deployment.invoke_settle()
    deliver_batches(deployment, ["new_rows", "new_mirror"], 2)
    for directory in ("rows", "payment"):
        assert sorted(row["id"] for row in read_rows(aws, directory) if row["id"]) == [1, 2]
    assert list_slots(private_database) == slots
    assert deployment.get_run(first_run)["ending"]["outcome"] == "succeeded"

    cli("run", "job", "--no-wait")
    wait_until(tenant.list_runs, "the job to start")
    deployment.write_pipeline_file(format_renamed(has_key=False))
    assert not cli.run_json("diff")["affects_data"]
    refusal = cli("destroy", expected_status=2).stderr
    assert all(text in refusal for text in ("cancel job/", "slot of `new_mirror`", "are kept", "--yes"))

    private_database.execute("alter role reader nosuperuser")
    failure = cli("destroy", "--yes", expected_status=2).stderr
    assert f"starts_with(slot_name, '{slots[0][:-8]}')" in failure
    assert [run["cancel_requested"] for run in tenant.list_runs()] == [True]
    assert deployment.invoke_poll("new_rows")["result"] == "paused"

    private_database.execute("alter role reader superuser")
    result = cli.run_json("destroy", "--yes")
    assert (result["removed"], result["dropped_slots"], list_slots(private_database)) == (True, ["new_mirror"], [])
    assert not aws.create_client("lambda").list_functions()["Functions"]
    assert len(read_rows(aws, "rows")) == 2
    assert b"paused_at" not in aws.read_object(deployment.bucket, "pipelines/new_rows/state.json")
    assert "is not deployed" in cli("destroy").stdout
    assert summarize_diff(cli.run_json("diff"))["new_mirror"] == ("added", ["hold"])
