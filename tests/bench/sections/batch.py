"""A small batch through the example's `orders` pipeline, and the cold start of every function."""

import json
from collections import defaultdict
from statistics import median

import yaml

from bench import measure
from bench.context import Bench
from bench.harness import FunctionHarness, Json, build_console_execution
from bench.measure import MB, Usage
from bench.report import USAGE, format_seconds, format_usage_cells
from stack import environment, paths
from stack.aws import Aws
from stack.cli import Cli
from stack.deployment import Deployment, generate_unique_name
from stack.postgres import Database
from standins.client import Tenant

ROWS = 1000
LAKE = "my-data-lake-bucket"
TOTALS = {
    "match": "order_totals",
    "columns": [["customer", "STRING"], ["orders", "BIGINT"], ["quantity", "BIGINT"]],
    "rows": [[f"customer-{number}", 10, 50] for number in range(100)],
}


def run_section(bench: Bench) -> None:
    # The example's table has the name of a cached one, so it gets a database of its own.
    bench.cluster.database.execute("drop database if exists shop with (force)")
    database = bench.cluster.database.create_database("shop")
    database.execute((paths.EXAMPLES / "seed/postgres.sql").read_text())
    tenant = bench.create_tenant(jobs=[{"id": 1, "name": "Aggregate orders"}], results=[TOTALS])
    secrets = {
        "shop/postgres": database.secret,
        "shop/databricks": tenant.addresses["databricks"],
        "shop/slack": tenant.addresses["slack"],
        "shop/gcp": bench.stack.build_gcp_secret(),
    }
    bench.aws_proxy.secrets |= secrets
    bench.minio.create_bucket(LAKE)
    file = _load_example(tenant)
    harness = FunctionHarness(bench, file["connections"], file["pipelines"])
    init_seconds: dict[str, list[float]] = defaultdict(list)
    usages = measure.measure_medians(bench.runs, lambda: _run_round(bench, harness, database, init_seconds))

    handlers = ["poll", *harness.list_tasks("orders"), "settle", "Total"]
    bench.report.print_table(
        f"A batch of {ROWS:,} rows through `orders`",
        ["Handler", "Cold: wall s", "CPU s", "Peak MB", "Warm: wall s", "CPU s", "Peak MB"],
        [
            [name, *format_usage_cells(usages[f"cold {name}"]), *format_usage_cells(usages[f"warm {name}"])]
            for name in handlers
        ],
        "Wall time includes the response times of MinIO and of the fakes for Databricks and the rest of AWS.",
    )
    bench.report.print_table(
        "Cold starts",
        ["Function", "Zip MB", "Ready s", f"First work: {USAGE[0].lower()}", *USAGE[1:], "Default memory MB"],
        [
            _format_cold_start(harness, name, median(times), usages[f"first {name}"])
            for name, times in init_seconds.items()
        ],
        "Both times count from the start of the process. Lambda adds its own time to fetch the zip and make a sandbox.",
    )
    bench.report.check_max("Batch: seconds in handlers, cold", usages["cold Total"].wall, 1)
    bench.report.check_max("Batch: seconds in handlers, warm", usages["warm Total"].wall, 1)
    bench.report.check_max(
        "Batch: state transitions, on the emulator", _count_transitions(bench, file, secrets, database), 25
    )


def _load_example(tenant: Tenant) -> Json:
    """`orders`, and the job of `daily_rollup` to give `dispatch` and `dataproc` some work."""
    file: Json = yaml.safe_load((paths.EXAMPLES / "lakegate.yaml").read_text())
    orders, rollup = file["pipelines"]["orders"], file["pipelines"]["daily_rollup"]
    # The benchmark invokes `poll` itself.
    orders["enabled"] = False
    job = [step for step in rollup["steps"] if "dataproc_batch" in step]
    file["pipelines"] = {"orders": orders, "rollup": {"trigger": rollup["trigger"], "steps": job}}
    file["connections"] = {name: file["connections"][name] for name in ("shop_db", "lakehouse", "slack", "google")}
    file["connections"]["google"]["project"] = tenant.name
    return file


def _run_round(
    bench: Bench, harness: FunctionHarness, database: Database, init_seconds: dict[str, list[float]]
) -> dict[str, Usage]:
    functions = {"poll": "poll"} | {
        step: harness.get_task_function(task) for step, task in harness.list_tasks("orders").items()
    }
    with harness.cold_start_scope():
        cold, warm = _run_batch(bench, harness, database), _run_batch(bench, harness, database)
        first: dict[str, Usage] = {}
        for step, function in (functions | {"settle": "settle"}).items():
            first.setdefault(function, cold[step])
        (job,) = harness.list_tasks("rollup").values()
        first["dispatch"] = harness.get_function("dispatch").invoke({})[1]
        first["dataproc"] = harness.run_task(job, build_console_execution())
        for function in first:
            init_seconds[function].append(harness.get_function(function).init_seconds or 0)
    kinds = {"cold": cold, "warm": warm, "first": first}
    return {f"{kind} {name}": usage for kind, usages in kinds.items() for name, usage in usages.items()}


def _run_batch(bench: Bench, harness: FunctionHarness, database: Database) -> dict[str, Usage]:
    _insert_rows(database)
    usages = {"poll": harness.invoke_poll("orders", expected_result="started")}
    execution, arn = harness.get_polled_execution(), bench.aws_proxy.executions[-1]["executionArn"]
    usages |= {step: harness.run_task(task, execution) for step, task in harness.list_tasks("orders").items()}
    usages["settle"] = harness.get_function("settle").invoke({"detail": {"executionArn": arn}})[1]
    stored = bench.minio.client.get_object(Bucket=harness.bucket, Key=f"runs/orders/{execution['input']['run']}.json")
    _verify_run(bench, json.load(stored["Body"])["data"])
    return usages | {"Total": measure.sum_usages(usages.values())}


def _verify_run(bench: Bench, run: Json) -> None:
    actual = (run["ending"]["outcome"], run["steps"][0]["values"]["rows"])
    bench.report.verify_equal("The batch's outcome and rows", actual, ("succeeded", ROWS))


def _insert_rows(database: Database) -> None:
    database.execute(f"""
        insert into staging_data (customer, product, quantity, ordered_at)
        select 'customer-' || n % 100, 'product-' || n % 37, n % 9, now() from generate_series(1, {ROWS}) n""")


def _format_cold_start(harness: FunctionHarness, function: str, init: float, first: Usage) -> list[str]:
    size, memory = harness.get_zip_path(function).stat().st_size / MB, harness.plan["functions"][function]["memory_mb"]
    return [f"`{function}`", f"{size:.1f}", format_seconds(init), *format_usage_cells(first), str(memory)]


def _count_transitions(bench: Bench, file: Json, secrets: Json, database: Database) -> int:
    """Counts the deployed state machine's transitions. AWS bills each state entered, plus the start and the end."""
    measure.log_progress("Deploying to the AWS emulator, to count state transitions")
    bench.stack.start(["aws"])
    aws = Aws(bench.stack.get_url("aws"))
    for name, value in secrets.items():
        aws.put_secret(name, value)
    aws.create_bucket(LAKE)
    deployment = Deployment(
        aws, Cli(bench.create_directory(), environment.build_aws_env(aws.url)), generate_unique_name()
    )
    deployment.deploy(yaml.safe_dump(file, sort_keys=False))
    database.execute("truncate staging_data")
    _insert_rows(database)
    deployment.invoke_poll("orders")
    run = deployment.wait_until_settled(deployment.wait_for_run("orders"))
    _verify_run(bench, run)
    history = aws.stepfunctions.get_execution_history(executionArn=deployment.get_execution_arn(run), maxResults=1000)
    bench.stack.stop(["aws"])
    return 2 + sum("stateEnteredEventDetails" in event for event in history["events"])
