"""A Spark batch that starts only once its day's rows are in BigQuery."""

from datetime import date
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from demo.console import print_heading, print_table, print_text, verify_claim
from demo.context import DemoContext, load_example, load_seed_statements
from demo.progress import RunWatcher, find_step, get_error_kind, get_outcome
from stack import paths, web
from stack.credentials import GCP_PROJECT
from stack.deployment import Run

SERVICES = ("aws", "bigquery", "standins")
COMPONENTS = (
    ("real", "PySpark, on examples/jobs/daily_rollup.py; it reads a Parquet copy of the BigQuery table"),
    ("emulator", "BigQuery (local-bigquery)"),
    ("fake", "Dataproc, which checks requests against Google's schema and starts PySpark; Discord"),
)
LATE_DAY, INVALID_DAY, EMPTY_DAY = "2025-03-01", "2025-03-02", "2025-03-03"
EVENTS = "analytics.source_events"
ROWS_PER_DAY = 900
# Copied from the emulator for Spark, and written by Spark, in the deployment's directory.
SOURCE, TARGET = "source_events.parquet", "rollups"


def run_demo(context: DemoContext) -> None:
    file = _prepare_demo(context)
    schedule_is_off = "its 05:00 schedule is off, and `lakegate run` starts each day"
    context.deploy(file, schedule_is_off)
    _run_late_day(context)
    _run_invalid_day(context)

    file["pipelines"]["daily_rollup"]["steps"][0]["ready"]["wait"] = "10s"
    context.deploy(file, schedule_is_off, "it now waits 10 seconds for data, not 3 hours")
    _run_empty_day(context)


def _run_late_day(context: DemoContext) -> None:
    def load_late_rows(watcher: RunWatcher) -> None:
        run = watcher.watch_until(lambda run: _has_waited(context, run))
        verify_claim("There are no rows yet, so the run waits in the state machine", run["ending"], None)
        verify_claim("No batch has been submitted", context.tenant.list_batches(), [])
        print_text(f"Now {ROWS_PER_DAY} rows arrive")
        _load_events(context, LATE_DAY, null_amount_count=0)

    print_heading("1. The day's data is late")
    run = context.run_pipeline("daily_rollup", LATE_DAY, exit_status=0, while_running=load_late_rows)
    verify_claim(
        "One batch ran, and the run succeeded", (len(context.tenant.list_batches()), get_outcome(run)), (1, "succeeded")
    )
    context.show_message("Discord", "submitted", str(ROWS_PER_DAY))

    print_text("Spark's rollup:")
    written = pq.read_table(context.directory / TARGET / f"dt={LATE_DAY}", partitioning=None)
    rollup = sorted([str(value) for value in row.values()] for row in written.to_pylist())
    print_table(written.column_names, rollup)
    totals = f"select kind, count(*), count(distinct customer_id), sum(amount) from {EVENTS} group by kind"
    verify_claim("It equals what the BigQuery emulator computes", rollup, sorted(_query_bigquery(context, totals)))


def _run_invalid_day(context: DemoContext) -> None:
    print_heading("2. The next day has events without an amount, which the Spark job rejects")
    _load_events(context, INVALID_DAY, null_amount_count=3)
    run = context.run_pipeline("daily_rollup", INVALID_DAY, exit_status=1)
    verify_claim("The failed batch failed the run", get_error_kind(run), "JobFailed")
    verify_claim("The failure links to the job's page", "dataproc/batches/" in run["ending"]["error"]["message"])
    context.show_message("Discord", "failed", "JobFailed")


def _run_empty_day(context: DemoContext) -> None:
    print_heading("3. A day's data never comes")
    # A skipped run has not failed, but its gate did not pass, so the exit status is 1.
    run = context.run_pipeline("daily_rollup", EMPTY_DAY, exit_status=1)
    verify_claim("The run was skipped", get_outcome(run), "skipped")
    verify_claim(
        "It submitted no batch", (len(context.tenant.list_batches()), find_step(run, "dataproc_batch")), (2, {})
    )
    context.show_message("Discord", "skipped")


def _prepare_demo(context: DemoContext) -> dict[str, Any]:
    for statement in load_seed_statements("bigquery"):
        _query_bigquery(context, statement)
    context.aws.put_secret("shop/gcp", context.stack.build_gcp_secret())
    job = {"gs://my-bucket/jobs/daily_rollup.py": str(paths.EXAMPLES / "jobs/daily_rollup.py")}
    directories = {"ROLLUP_SOURCE": str(context.directory / SOURCE), "ROLLUP_TARGET": str(context.directory / TARGET)}
    context.tenant.update_settings(pyspark={"files": job, "env": directories})
    file = load_example("daily_rollup", "google", "discord")
    file["pipelines"]["daily_rollup"]["enabled"] = False
    return file


def _has_waited(context: DemoContext, run: Run) -> bool:
    if not find_step(run, "ready"):
        return False
    history = context.aws.stepfunctions.get_execution_history(executionArn=context.deployment.get_execution_arn(run))
    return any(event["type"] == "WaitStateEntered" for event in history["events"])


def _load_events(context: DemoContext, day: str, null_amount_count: int) -> None:
    """Adds a day's events to BigQuery, after writing Spark's copy, so that a batch never starts without it."""
    events = f"""
        select date '{day}' as event_date, mod(n, 211) as customer_id,
               case mod(n, 6) when 0 then 'refund' when 1 then 'upgrade' else 'sale' end as kind,
               if(n <= {null_amount_count}, null, 5 + mod(n, 40)) as amount
        from unnest(generate_array(1, {ROWS_PER_DAY})) as n"""
    rows = [
        {
            "event_date": date.fromisoformat(event_date),
            "customer_id": int(customer),
            "kind": kind,
            "amount": None if amount is None else int(amount),
        }
        for event_date, customer, kind, amount in _query_bigquery(context, f"select * from {EVENTS} union all {events}")
    ]
    pq.write_table(pa.Table.from_pylist(rows), context.directory / SOURCE)
    _query_bigquery(context, f"insert into {EVENTS} {events}")


def _query_bigquery(context: DemoContext, statement: str) -> list[list[Any]]:
    url = f"{context.stack.get_url('bigquery')}/bigquery/v2/projects/{GCP_PROJECT}/queries"
    response = web.request_json("POST", url, {"query": statement, "useLegacySql": False, "timeoutMs": 200_000})
    return [[cell["v"] for cell in row["f"]] for row in response.get("rows", [])]
