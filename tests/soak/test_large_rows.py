"""Multi-megabyte rows pass through `extract` at 256 MB, and a row above the limit is rejected with its key."""

import hashlib
import random
from collections.abc import Callable, Iterable
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from soak.archiving import assert_succeeded, build_pipeline_file, download_archived_files, poll_and_wait
from soak.memory_cap import MB, enforce_memory_limit
from stack.deployment import Deployment
from stack.postgres import Database

TINY_ROWS = 100_000


@pytest.fixture
def deployment(
    private_database: Database, deploy: Callable[..., Deployment], create_secret: Callable[[object], str], bucket: str
) -> Deployment:
    """The tiny rows come first, so that any estimate of a row's size is far too low."""
    private_database.execute(f"""
        create table events (id bigint primary key, payload bytea not null);
        alter table events alter payload set storage external;
        insert into events select n, n::text::bytea from generate_series(1, {TINY_ROWS}) n;
        analyze events;
        alter table events set (autovacuum_enabled = false)""")
    return deploy(build_pipeline_file(create_secret(private_database.secret), bucket))


def add_incompressible_rows(database: Database, sizes: Iterable[int]) -> None:
    generator = random.Random(1)
    with database.connect() as connection:
        for key, size in enumerate(sizes, TINY_ROWS + 1):
            payload = b"".join(generator.randbytes(MB) for _ in range(size))
            connection.execute("insert into events values (%s, %b)", [key, payload])


def test_200_rows_of_5_mb_arrive_after_tiny_ones(
    deployment: Deployment, private_database: Database, bucket: str, tmp_path: Path
) -> None:
    add_incompressible_rows(private_database, [5] * 200)

    with enforce_memory_limit(deployment, "extract", tmp_path):
        assert_succeeded(poll_and_wait(deployment))

    archived = [
        (row["id"], hashlib.md5(row["payload"]).hexdigest())
        for file in download_archived_files(deployment, bucket, tmp_path)
        for row in pq.read_table(file).to_pylist()
    ]
    assert len(archived) == TINY_ROWS + 200
    assert sorted(archived) == private_database.execute("select id, md5(payload) from events order by id")


@pytest.mark.parametrize("size_mb", [40, 300])
def test_a_row_above_the_limit_is_rejected_by_table_and_key(
    deployment: Deployment, private_database: Database, bucket: str, tmp_path: Path, size_mb: int
) -> None:
    add_incompressible_rows(private_database, [1, size_mb, 1])

    with enforce_memory_limit(deployment, "extract", tmp_path):
        run = poll_and_wait(deployment)

    assert run
    ending = run["ending"]
    assert (ending["outcome"], ending["sequel"]) == ("failed", "held")
    assert ending["error"]["kind"] == "ValueOutOfRange"
    for part in ("events", f"id = {TINY_ROWS + 2}", "32 MB"):
        assert part in ending["error"]["message"]
    assert deployment.aws.list_objects(bucket) == {}
