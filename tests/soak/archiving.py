"""A deployed pipeline that archives the table `events` as Parquet."""

import json
from collections.abc import Iterator
from pathlib import Path

from stack.deployment import Deployment, Run
from stack.waiting import wait_until

PIPELINE = "events"
TIMEOUT_SECONDS = 3600
# 60 bits of each row's MD5. Their sum changes if a row is lost, doubled or altered.
ROW_HASH = "left(md5(concat_ws('|', id, customer, note, amount, day)), 15)"


def build_pipeline_file(secret: str, bucket: str, **trigger: object) -> str:
    new_rows = {"connection": "db", "table": "events", **trigger}
    return f"""
version: 1
name: soak
memory: {{extract: 256}}
connections:
  db: {{type: postgres, secret: {secret}}}
pipelines:
  {PIPELINE}:
    enabled: false  # The test invokes `poll` itself.
    trigger: {{new_rows: {json.dumps(new_rows)}}}
    steps:
      - archive: {{to: "s3://{bucket}/", format: parquet}}
"""


def poll_and_wait(deployment: Deployment) -> Run | None:
    """Polls, and follows the run until it is settled. None if the table has no new rows."""

    def poll_table() -> dict[str, str] | None:
        response = deployment.invoke_poll(PIPELINE)
        return None if response["result"] in ("waiting", "busy") else response

    response = wait_until(poll_table, "a poll to see the table")
    if response["result"] == "idle":
        return None
    assert response["result"] == "started", response
    return wait_for_settled_run(deployment, response["detail"])


def wait_for_settled_run(deployment: Deployment, run_id: str) -> Run:
    def get_settled_run() -> Run | None:
        run = deployment.get_run(run_id)
        return run if run["ending"] and run["ending"]["settled"] else None

    return wait_until(get_settled_run, "the run to settle", TIMEOUT_SECONDS, interval=1)


def assert_succeeded(run: Run | None) -> Run:
    assert run, "the poll found no rows"
    assert run["ending"]["outcome"] == "succeeded", run["ending"]
    return run


def count_slices(deployment: Deployment, run: Run) -> int:
    """Counts the slice manifests of `run` in the work bucket."""
    keys = deployment.aws.list_objects(deployment.bucket, f"files/{PIPELINE}/{run['id']['id']}/extract/")
    return sum(Path(key).match("slice-*.json") for key in keys)


def download_archived_files(deployment: Deployment, bucket: str, directory: Path) -> Iterator[Path]:
    """Downloads the files one at a time, each overwriting the previous one."""
    file = directory / "part.parquet"
    for key in filter(lambda key: key.endswith(".parquet"), deployment.aws.list_objects(bucket)):
        file.write_bytes(deployment.aws.read_object(bucket, key))
        yield file
    file.unlink(missing_ok=True)
