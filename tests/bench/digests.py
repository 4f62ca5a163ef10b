"""Digests for comparing files with a table, independent of row order and of the writer's column types."""

from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import duckdb

from bench.cluster import Cluster

# The number of rows, and the sum of their hashes.
type Digest = tuple[int, int]


def find_extension(name: str) -> Path:
    files = metadata.files(f"duckdb-extension-{name}") or []
    return next(Path(file.locate()) for file in files if file.suffix == ".duckdb_extension")


class DigestCalculator:
    def __init__(self, cluster: Cluster) -> None:
        self._database = cluster.database
        self._table_digests: dict[str, Digest] = {}
        self.duckdb = duckdb.connect(config={"autoinstall_known_extensions": False})
        self.duckdb.load_extension(str(find_extension("postgres-scanner")))
        self.duckdb.execute("set TimeZone = 'UTC'; set enable_progress_bar = false")
        self.duckdb.execute(f"attach '{cluster.get_url()}' as source (type postgres, read_only)")

    def digest_table(self, table: str) -> Digest:
        if table not in self._table_digests:
            self._table_digests[table] = self.digest_relation(f"source.{table}", table)
        return self._table_digests[table]

    def digest_files(self, files: Sequence[Path], table: str) -> Digest:
        """Returns the digest of `files`, which share one format, after casting to the column types of `table`."""
        if not files:
            return 0, 0
        names, as_text = [str(file) for file in files], dict.fromkeys(self._get_column_types(table), "varchar")
        readers = {
            ".parquet": f"read_parquet({names}, hive_partitioning = false)",
            ".csv": f"read_csv({names}, header = true, all_varchar = true, hive_partitioning = false)",
            ".jsonl": f"read_json({names}, columns = {as_text}, hive_partitioning = false)",
        }
        return self.digest_relation(readers[files[0].suffix], table)

    def _get_column_types(self, table: str) -> dict[str, str]:
        self.duckdb.execute("call postgres_clear_cache()")
        return {name: kind for name, kind, *_ in self.duckdb.execute(f"describe source.{table}").fetchall()}

    def digest_relation(self, relation: str, table: str) -> Digest:
        """Returns the digest of `relation`, a DuckDB FROM item, after casting to the column types of `table`."""
        json_columns = self._database.execute(
            f"select attname from pg_attribute where attrelid = '{table}'::regclass and atttypid = 'jsonb'::regtype"
        )
        # Writers differ in the white space that they put into JSON.
        values = [
            f"json({name})" if (name,) in json_columns else f"{name}::{kind}"
            for name, kind in self._get_column_types(table).items()
        ]
        query = f"select count(*), coalesce(sum(hash({', '.join(values)})), 0) from {relation}"
        ((rows, hashes),) = self.duckdb.execute(query).fetchall()
        return rows, hashes
