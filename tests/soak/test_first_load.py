"""A first load of 20 million rows, or LAKEGATE_SOAK_ROWS, while the table is being written to."""

import itertools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import duckdb

from soak.archiving import (
    ROW_HASH,
    assert_succeeded,
    build_pipeline_file,
    count_slices,
    download_archived_files,
    poll_and_wait,
)
from stack.deployment import Deployment
from stack.postgres import Database

FULL_SIZE = 20_000_000
ROWS = int(os.environ.get("LAKEGATE_SOAK_ROWS", FULL_SIZE))
DEFAULT_SLICE_MB = 256

INSERT = """
    insert into events (customer, note, amount, day)
    select n % 200000, case when n % 11 > 0 then left(md5(n::text), 12) end,
        n % 99991 / 100.0, '2026-01-01'::date + n % 365
    from generate_series(1, {rows}) n"""


@contextmanager
def write_concurrently(database: Database) -> Iterator[None]:
    """Transactions overlap, so that lower ids commit after higher ones, and some roll back."""
    done = threading.Event()

    def insert_rows() -> None:
        with database.connect(autocommit=False) as slow, database.connect() as fast:
            for iteration in itertools.takewhile(lambda _: not done.is_set(), itertools.count(1)):
                slow.execute(INSERT.format(rows=10))
                fast.execute(INSERT.format(rows=10))
                done.wait(0.05)
                (slow.commit if iteration % 5 else slow.rollback)()

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(insert_rows)
        try:
            yield
        finally:
            done.set()
        writer.result()


def test_a_first_load_under_a_writer_delivers_each_row_once(
    private_database: Database,
    deploy: Callable[..., Deployment],
    create_secret: Callable[[object], str],
    bucket: str,
    tmp_path: Path,
) -> None:
    database = private_database
    database.execute("""
        create table events (
            id bigint generated always as identity, customer int, note text, amount numeric(12, 2), day date
        )""")
    database.execute(INSERT.format(rows=ROWS))
    database.execute("alter table events add primary key (id); analyze events")
    # A smaller table gets smaller slices, so that there are still several.
    slicing = {"slice_mb": max(1, DEFAULT_SLICE_MB * ROWS // FULL_SIZE)} if ROWS < FULL_SIZE else {}
    deployment = deploy(build_pipeline_file(create_secret(database.secret), bucket, **slicing))

    with write_concurrently(database):
        first_load = assert_succeeded(poll_and_wait(deployment))
        assert_succeeded(poll_and_wait(deployment))
    while run := poll_and_wait(deployment):
        assert_succeeded(run)

    assert count_slices(deployment, first_load) >= 3
    assert first_load["steps"][0]["values"]["rows"] >= ROWS
    (source,) = database.execute(f"select count(*), sum(('x' || {ROW_HASH})::bit(60)::bigint) from events")
    assert source[0] > first_load["steps"][0]["values"]["rows"], "nothing was written during the first load"
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as reader:
        parts = [
            reader.execute(f"select count(*), coalesce(sum(('0x' || {ROW_HASH})::bigint), 0) from '{file}'").fetchone()
            for file in download_archived_files(deployment, bucket, tmp_path)
        ]
    assert tuple(map(sum, zip(*parts, strict=True))) == source
