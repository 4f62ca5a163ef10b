"""Runs a Soda 3 scan, and writes `[name, verdict, value]` for each check to the file `sys.argv[1]`."""

import json
import os
import sys
from pathlib import Path

from soda.scan import Scan

VERDICTS = {"pass": "pass", "warn": "warn", "fail": "fail", None: "not_evaluated"}

data_source = {
    "type": "postgres",
    "host": os.environ["PGHOST"],
    "port": os.environ["PGPORT"],
    "username": os.environ["PGUSER"],
    "password": os.environ["PGPASSWORD"],
    "database": os.environ["PGDATABASE"],
    "schema": "public",
}
scan = Scan()
scan.set_data_source_name("warehouse")
scan.add_configuration_yaml_str(json.dumps({"data_source warehouse": data_source}))
scan.add_sodacl_yaml_file("checks.yml")
scan.assert_no_error_logs()
scan.execute()
results = [
    [check["name"], VERDICTS[check["outcome"]], check["diagnostics"].get("value")]
    for check in scan.get_scan_results()["checks"]
]
# After a failed query, Soda 3 omits some checks and evaluates others on a value of 0.
if not results or "Query execution error" in (scan.get_error_logs_text() or ""):
    sys.exit(scan.get_logs_text())
Path(sys.argv[1]).write_text(json.dumps(results))
