"""The tools and the table variants, shared by the recorder and by `tests/e2e/test_rule_import.py`."""

import hashlib
import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stack.postgres import Database

DIRECTORY = Path(__file__).parent
# The files of `seed/` that build each variant, in order.
VARIANTS = {
    "good": ("good",),
    "nulls": ("good", "nulls"),
    "partial_nulls": ("good", "partial_nulls"),
    "mismatches": ("good", "mismatches"),
    "endpoints": ("good", "endpoints"),
    "inside": ("good", "nulls", "inside"),
    "outside": ("good", "nulls", "inside", "outside"),
    "bad": ("good", "bad"),
    "rare_null": ("good", "rare_null"),
    "empty": ("good", "empty"),
}
SECONDS_PER_DAY = 86_400


@dataclass(frozen=True)
class Tool:
    name: str
    source_path: str
    # The PyPI packages whose versions are recorded.
    packages: tuple[str, ...]
    import_options: tuple[str, ...] = ()

    @property
    def directory(self) -> Path:
        return DIRECTORY / self.name

    @property
    def source_file(self) -> Path:
        return self.directory / self.source_path

    @property
    def record_file(self) -> Path:
        return self.directory / "verdicts.json"

    def load_record(self) -> dict[str, Any]:
        record: dict[str, Any] = json.loads(self.record_file.read_text())
        return record

    def compute_digest(self) -> str:
        """Returns the SHA-256 of the source file, the pinned requirements and the SQL of every variant."""
        inputs = [
            self.source_file.read_text(),
            (self.directory / "requirements.txt").read_text(),
            {variant: read_seed_sql(variant) for variant in VARIANTS},
        ]
        return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()


TOOLS = {
    tool.name: tool
    for tool in (
        Tool("dbt", "models/schema.yml", ("dbt-core", "dbt-postgres"), ("--table", "orders")),
        Tool("soda3", "checks.yml", ("soda-core",)),
        Tool("soda4", "contract.yml", ("soda-core",)),
        Tool("gx", "suite.json", ("great-expectations",)),
    )
}


def read_seed_sql(variant: str) -> str:
    return "".join((DIRECTORY / f"seed/{name}.sql").read_text() for name in VARIANTS[variant])


def seed_tables(database: Database, variant: str, validity_seconds: int) -> None:
    """Replaces the tables with those of `variant`, whose verdicts then hold for at least `validity_seconds`.

    Dates are relative to `current_date`, so this sleeps past midnight UTC if that is within `validity_seconds`.
    """
    seconds_to_midnight = SECONDS_PER_DAY - time.time() % SECONDS_PER_DAY
    if seconds_to_midnight < validity_seconds:
        time.sleep(seconds_to_midnight + 1)
    database.execute(read_seed_sql(variant))
