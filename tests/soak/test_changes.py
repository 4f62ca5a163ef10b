"""A `changes` pipeline with each function capped at 256 MB. LAKEGATE_SOAK_SCALE multiplies the input sizes."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import duckdb
import pytest

from soak.archiving import PIPELINE, ROW_HASH, assert_succeeded, poll_and_wait, wait_for_settled_run
from soak.memory_cap import enforce_memory_limit
from stack.deployment import Deployment, Run
from stack.postgres import Database
from stack.waiting import wait_until

SCALE = float(os.environ.get("LAKEGATE_SOAK_SCALE", 1))
TRANSACTION_ROW_COUNT = round(5_000_000 * SCALE)
TABLE_COUNT = max(2, round(500 * SCALE))
# Each is followed by a switch to the next WAL file of 16 MB. Together they fill four windows of 256 MB at any scale.
BACKLOG_TRANSACTION_COUNT = 64
BACKLOG_ROWS_PER_TRANSACTION = round(10_000 * SCALE)
POLL_TIMEOUT_SECONDS = 900
FUNCTIONS = ("poll", "extract", "check", "archive")

LIST_SESSIONS = "select pid from pg_stat_activity where application_name = 'lakegate'"
COLUMNS = "(id bigint primary key, customer int, note text, amount numeric(12, 2), day date)"
SHORT_NOTE = "case when n % 11 > 0 then left(md5(n::text), 12) end"
# About 1 kB, of which 256 bytes do not compress, so that the backlog also exceeds the limit of one batch.
LONG_NOTE = "encode(sha512(int8send(n)) || sha512(int8send(-n)), 'hex') || repeat('x', 750)"


def format_insert(table: str, first_id: int, row_count: int, note: str = SHORT_NOTE) -> str:
    return f"""
        insert into {table} select n, n % 200000, {note}, n % 99991 / 100.0, '2026-01-01'::date + (n % 365)::int
        from generate_series({first_id}::bigint, {first_id + row_count - 1}) n"""


@pytest.fixture
def deployment(
    private_database: Database, deploy: Callable[..., Deployment], create_secret: Callable[[object], str], bucket: str
) -> Deployment:
    """A rate schedule fires once when it is created. That poll takes the snapshot of `events`."""
    private_database.execute(f"""
        create table events {COLUMNS}; {format_insert("events", -10, 10)};
        create publication lakegate for table events""")
    deployment = deploy(f"""
version: 1
name: soak
memory: {{poll: 256, extract: 256, check: 256, archive: 256}}
connections:
  db: {{type: postgres, secret: {create_secret(private_database.secret)}}}
pipelines:
  {PIPELINE}:
    trigger: {{changes: {{connection: db, publication: lakegate, every: 24h}}}}
    steps:
      - check:
          of: batch
          table: events
          rules: [nulls: {{column: customer}}, range: {{column: day, from: 2025-01-01}}]
      - archive: {{to: "s3://{bucket}/{{{{ table.name }}}}/"}}
""")
    assert_succeeded(wait_for_settled_run(deployment, deployment.wait_for_run(PIPELINE)))
    return deployment


@contextmanager
def enforce_memory_limits(deployment: Deployment, functions: tuple[str, ...], directory: Path) -> Iterator[None]:
    with ExitStack() as limits:
        for function in functions:
            limits.enter_context(enforce_memory_limit(deployment, function, directory))
        yield


def deliver_batches(deployment: Deployment) -> list[Run]:
    """Polls until the pipeline is idle, and returns the runs, which must succeed."""
    return [assert_succeeded(run) for run in iter(lambda: poll_and_wait(deployment), None)]


def get_row_count(run: Run) -> int:
    return int(run["steps"][0]["values"]["rows"])


def assert_archive_equal(
    deployment: Deployment, database: Database, bucket: str, tables: list[str], directory: Path
) -> None:
    """Replays the archive of `tables`, none of which was truncated, and compares it with the source."""
    objects = deployment.aws.list_objects(bucket)
    for key in filter(lambda key: key.endswith(".parquet"), objects):
        assert f"{Path(key).parent}/_SUCCESS" in objects
        (directory / key).parent.mkdir(parents=True, exist_ok=True)
        (directory / key).write_bytes(deployment.aws.read_object(bucket, key))
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as reader:
        actual = reader.execute(f"""
            select name, count(*), sum(hash) from (
                select split_part(filename[{len(str(directory)) + 2}:], '/', 1) as name,
                    ('0x' || {ROW_HASH})::bigint as hash
                from read_parquet('{directory}/**/*.parquet', filename = true, hive_partitioning = false)
                qualify _lakegate_operation not in ('delete', 'truncate') and 1 = row_number() over (
                    partition by name, id order by _lakegate_batch desc, _lakegate_sequence desc))
            group by name""").fetchall()
    queries = (
        f"select '{table}', count(*), sum(('x' || {ROW_HASH})::bit(60)::bigint) from {table}" for table in tables
    )
    assert sorted(actual) == sorted(database.execute(" union all ".join(queries)))


def test_one_transaction_of_5_million_rows_arrives_in_one_batch(
    deployment: Deployment, private_database: Database, bucket: str, tmp_path: Path
) -> None:
    with enforce_memory_limits(deployment, FUNCTIONS, tmp_path):
        private_database.execute(format_insert("events", 1, TRANSACTION_ROW_COUNT))
        runs = deliver_batches(deployment)

    assert list(map(get_row_count, runs)) == [TRANSACTION_ROW_COUNT]
    assert_archive_equal(deployment, private_database, bucket, ["events"], tmp_path / "archive")


def set_poll_timeout(deployment: Deployment, seconds: int) -> None:
    client = deployment.aws.create_client("lambda")
    client.update_function_configuration(FunctionName=deployment.get_function_name("poll"), Timeout=seconds)


def start_run_with_shortest_timeout(deployment: Deployment, database: Database) -> str:
    """Doubles the timeout of `poll` from 1 second until it starts a run. That timeout fits at most two windows."""
    for seconds in (2**exponent for exponent in range(10)):
        set_poll_timeout(deployment, seconds)
        try:
            response = deployment.invoke_poll(PIPELINE)
        except RuntimeError as error:
            assert "timed out" in str(error).lower()
            response = {"result": "killed"}
        print(f"A poll with a timeout of {seconds} s: {response}")
        if response["result"] == "started":
            return str(response["detail"])
        wait_until(lambda: not database.execute(LIST_SESSIONS), "the poll's session to end")
    raise AssertionError("no poll started a run")


def test_a_backlog_larger_than_one_invocation_arrives_over_several(
    deployment: Deployment, private_database: Database, bucket: str, tmp_path: Path
) -> None:
    with enforce_memory_limits(deployment, FUNCTIONS[1:], tmp_path):
        for index in range(BACKLOG_TRANSACTION_COUNT):
            first_id = 1 + index * BACKLOG_ROWS_PER_TRANSACTION
            insert = format_insert("events", first_id, BACKLOG_ROWS_PER_TRANSACTION, LONG_NOTE)
            private_database.execute(f"{insert}; update events set customer = {index} where id = -1")
            private_database.execute("select pg_switch_wal()")
        first_run = assert_succeeded(
            wait_for_settled_run(deployment, start_run_with_shortest_timeout(deployment, private_database))
        )
        # A timeout kills the process, which the cap would report.
        set_poll_timeout(deployment, POLL_TIMEOUT_SECONDS)
        with enforce_memory_limit(deployment, "poll", tmp_path):
            later_runs = deliver_batches(deployment)

    row_counts = list(map(get_row_count, [first_run, *later_runs]))
    print(f"Changes in each batch: {row_counts}")
    assert sum(row_counts) == BACKLOG_TRANSACTION_COUNT * (BACKLOG_ROWS_PER_TRANSACTION + 1)
    # Below full size, a poll can decode all four windows in the shortest timeout that Lambda has.
    assert later_runs or SCALE < 1, "the first poll captured the whole backlog"
    assert_archive_equal(deployment, private_database, bucket, ["events"], tmp_path / "archive")


def test_a_publication_of_500_tables_is_snapshotted_and_streamed(
    deployment: Deployment, private_database: Database, bucket: str, tmp_path: Path
) -> None:
    tables = ["events", *(f"events_{index}" for index in range(1, TABLE_COUNT))]
    with private_database.connect() as connection:
        for index, table in enumerate(tables[1:]):
            connection.execute(f"""
                create table {table} {COLUMNS}; {format_insert(table, index, 1000)};
                alter publication lakegate add table {table}""")
        with enforce_memory_limits(deployment, FUNCTIONS, tmp_path):
            snapshot_runs = deliver_batches(deployment)
            for index, table in enumerate(tables):
                connection.execute(f"""
                    {format_insert(table, 10_000 + index, 1000)};
                    update {table} set customer = customer + 1 where id % 5 = 0;
                    delete from {table} where id % 7 = 0""")
            stream_runs = deliver_batches(deployment)

    assert (len(snapshot_runs), len(stream_runs)) == (1, 1)
    assert_archive_equal(deployment, private_database, bucket, tables, tmp_path / "archive")
