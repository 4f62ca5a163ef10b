"""`load` into Iceberg with each function capped at 256 MB. LAKEGATE_SOAK_SCALE multiplies the input sizes."""

import time
from collections.abc import Callable
from pathlib import Path

import pytest

from soak.archiving import PIPELINE, ROW_HASH, assert_succeeded, wait_for_settled_run
from soak.test_changes import COLUMNS, SCALE, deliver_batches, enforce_memory_limits, format_insert, get_row_count
from stack import Stack
from stack.aws import Aws
from stack.deployment import Deployment
from stack.iceberg import RestCatalog
from stack.postgres import Database

ROW_COUNT = round(20_000_000 * SCALE)
UPDATE_ONE_IN = 200
FUNCTIONS = ("poll", "extract", "load", "settle")


@pytest.fixture
def catalog(stack: Stack, aws: Aws, bucket: str) -> RestCatalog:
    """The fake, with a warehouse on the test's own AWS emulator."""
    catalog = RestCatalog(stack)
    catalog.tenant.create_warehouse(bucket, location=f"s3://{bucket}/", s3_endpoint=aws.url)
    catalog.settings |= {"warehouse": bucket, "s3_endpoint": aws.url}
    catalog.aws = aws
    aws.put_secret(catalog.secret_name, catalog.secret)
    return catalog


def assert_target_equal(catalog: RestCatalog, database: Database) -> None:
    checksums = catalog.read_with_duckdb("events", select=f"count(*), sum(('0x' || {ROW_HASH})::bigint)::varchar")
    (expected,) = database.execute(f"select count(*), sum(('x' || {ROW_HASH})::bit(60)::bigint)::text from events")
    assert tuple(column[0].as_py() for column in checksums.columns) == expected


@pytest.mark.parametrize("partition_fields", [[], ["month(day)"]], ids=["unpartitioned", "by_month"])
def test_a_snapshot_of_20_million_rows_and_scattered_updates_are_loaded(
    private_database: Database,
    deploy: Callable[..., Deployment],
    create_secret: Callable[[object], str],
    catalog: RestCatalog,
    tmp_path: Path,
    partition_fields: list[str],
) -> None:
    database = private_database
    # It is filled before the slot exists. Each slice of its snapshot has rows of all 12 months.
    database.execute(f"create table filled {COLUMNS}; {format_insert('filled', 1, ROW_COUNT)}; analyze filled")
    database.execute(f"create table events {COLUMNS}; create publication lakegate for table events")
    partition_by = f"partition_by: {{events: {partition_fields}}}" if partition_fields else ""
    deployment = deploy(f"""
version: 1
name: soak
memory: {dict.fromkeys(FUNCTIONS, 256)}
connections:
  db: {{type: postgres, secret: {create_secret(database.secret)}}}
  lake: {catalog.connection}
pipelines:
  {PIPELINE}:
    trigger: {{changes: {{connection: db, publication: lakegate, every: 24h}}}}
    steps:
      - load:
          connection: lake
          into: "{catalog.namespace}.{{{{ table.name }}}}"
          {partition_by}
""")
    # A rate schedule fires once when it is created, which is before the memory limits. So that poll gets no rows.
    assert_succeeded(wait_for_settled_run(deployment, deployment.wait_for_run(PIPELINE)))
    database.execute(
        "drop table events; alter table filled rename to events; alter publication lakegate add table events"
    )

    def deliver_and_compare(description: str) -> list[int]:
        started = time.monotonic()
        row_counts = list(map(get_row_count, deliver_batches(deployment)))
        seconds, metadata = time.monotonic() - started, catalog.load_metadata("events")
        file_count = metadata["snapshots"][-1]["summary"]["total-data-files"]
        print(f"{description}: batches of {row_counts} rows in {seconds:.0f} s, which leave {file_count} data files")
        assert len(metadata["partition-specs"][-1]["fields"]) == len(partition_fields)
        assert_target_equal(catalog, database)
        return row_counts

    with enforce_memory_limits(deployment, FUNCTIONS, tmp_path):
        assert max(deliver_and_compare("Snapshot")) >= ROW_COUNT
        # Some rows move to another month.
        database.execute(f"update events set customer = customer + 1, day = day + 3 where id % {UPDATE_ONE_IN} = 0")
        assert deliver_and_compare("Updates") == [ROW_COUNT // UPDATE_ONE_IN]
