"""Verifies the Soda 4 contract, and writes `[name, verdict, value]` for each check to the file `sys.argv[1]`."""

import json
import os
import sys
from pathlib import Path

from soda_core.contracts import verify_contract_locally

VERDICTS = {"PASSED": "pass", "WARN": "warn", "FAILED": "fail", "NOT_EVALUATED": "not_evaluated"}

connection = {
    "host": os.environ["PGHOST"],
    "port": int(os.environ["PGPORT"]),
    "user": os.environ["PGUSER"],
    "password": os.environ["PGPASSWORD"],
    "database": os.environ["PGDATABASE"],
}
Path("data_source.yml").write_text(json.dumps({"type": "postgres", "name": "warehouse", "connection": connection}))
session = verify_contract_locally(data_source_file_path="data_source.yml", contract_file_path="contract.yml")
results = [
    [result.check.name, VERDICTS[result.outcome.value], result.threshold_value]
    for contract in session.contract_verification_results
    for result in contract.check_results
]
if not results:
    sys.exit(session.get_errors_str())
Path(sys.argv[1]).write_text(json.dumps(results, default=float))
