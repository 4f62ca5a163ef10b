"""Validates the suite, and writes `[name, verdict, value]` for each expectation to the file `sys.argv[1]`."""

import json
import sys
from pathlib import Path
from typing import Any

import great_expectations as gx

VERDICTS_BY_SEVERITY = {"critical": "fail", "warning": "warn", "info": "warn"}


def get_verdict(result: dict[str, Any]) -> str:
    # GX reports an expectation whose metric raised an exception as unsuccessful, with an empty result.
    if any(isinstance(info, dict) and info["raised_exception"] for info in result["exception_info"].values()):
        return "not_evaluated"
    return "pass" if result["success"] else VERDICTS_BY_SEVERITY[result["expectation_config"]["severity"]]


context = gx.get_context(mode="ephemeral")
# libpq reads the connection's settings from the PG* variables.
source = context.data_sources.add_sql("warehouse", connection_string="postgresql+psycopg2://")
batch = source.add_table_asset("orders", table_name="orders").add_batch_definition_whole_table("all").get_batch()
suite = gx.ExpectationSuite(**json.loads(Path("suite.json").read_text()))
results = [
    [
        result["expectation_config"]["meta"]["name"],
        get_verdict(result),
        result["result"].get("unexpected_count", result["result"].get("observed_value")),
    ]
    for result in batch.validate(suite).to_json_dict()["results"]
]
Path(sys.argv[1]).write_text(json.dumps(results))
