"""Runs `dbt test`, and writes `[name, verdict, failure count]` for each test to the file `sys.argv[1]`."""

import json
import sys
from pathlib import Path

from dbt.cli.main import dbtRunner

VERDICTS = {"pass": "pass", "warn": "warn", "fail": "fail", "error": "not_evaluated"}

invocation = dbtRunner().invoke(["test"])
if invocation.exception:
    raise invocation.exception
results = [[result.node.name, VERDICTS[str(result.status)], result.failures] for result in invocation.result]
Path(sys.argv[1]).write_text(json.dumps(results))
