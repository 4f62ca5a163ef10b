"""Less common inputs and outputs: unusual tables, TLS, text formats, landing, and large query results."""

from pathlib import Path

from bench import exporters, measure
from bench.context import Bench
from bench.harness import FunctionHarness, Json, build_console_execution, build_new_rows_trigger
from bench.measure import MB, Usage
from bench.report import USAGE, format_usage_cells
from standins.client import Tenant

SHAPES = {
    "300 columns": ("wide", False),
    "Long text": ("long_text", False),
    "Arrays and numerics": ("arrays", False),
    "staging_data over TLS": ("staging_data", True),
}
TITLES = {
    "parquet": "`archive` as Parquet",
    "jsonl": "`archive` as JSON Lines",
    "csv": "`archive` as CSV",
    "volume": "`land` on a volume",
    "dbfs": "`land` on DBFS",
    "postgres": "`query` on Postgres, saved",
    "databricks": "`query` on Databricks, saved",
}
LANDINGS = {"volume": "/Volumes/main/raw/landing/", "dbfs": "dbfs:/landing/"}
CONNECTIONS = {
    "db": {"type": "postgres", "secret": "db"},
    "lakehouse": {"type": "databricks", "secret": "lakehouse", "warehouse": "abc123"},
}
# The fake is given its result as JSON, which limits the size.
WAREHOUSE_COLUMNS = {"id": "BIGINT", "customer_id": "INT", "product": "STRING", "unit_price": "DECIMAL(12,2)"}
WAREHOUSE_ROWS = 500_000


def run_section(bench: Bench) -> None:
    _measure_exports(bench)
    _measure_steps(bench)


def _measure_exports(bench: Bench) -> None:
    lines = []
    for shape, (table, tls) in SHAPES.items():
        results = exporters.compare_exporters(bench, bench.ensure_table(table), ["duckdb"], tls)
        rows = f"{bench.digests.digest_table(table)[0]:,}"
        lines += [[shape, rows, exporters.TITLES[name], *result.format_cells()] for name, result in results.items()]
    bench.report.print_table("Export of other shapes", ["Table", "Rows", "", *USAGE, "File MB", "Content"], lines)


def _measure_steps(bench: Bench) -> None:
    bench.ensure_table("staging_data")
    tenant, lake = bench.create_tenant(results=[_build_warehouse_result(bench)]), bench.minio.create_bucket()
    bench.aws_proxy.secrets |= {"db": bench.cluster.get_url(), "lakehouse": tenant.addresses["databricks"]}
    harness = FunctionHarness(bench, CONNECTIONS, _build_pipelines(lake))
    usages = measure.measure_medians(bench.runs, lambda: _run_round(bench, harness, lake))
    lines = []
    for step, title in TITLES.items():
        directory, table = (
            bench.create_directory("delivered"),
            "warehouse_result" if step == "databricks" else "staging_data",
        )
        landing = LANDINGS.get(step)
        files = (
            _save_landed_files(tenant, landing, directory)
            if landing
            else bench.minio.download_objects(lake, f"{step}/", directory)
        )
        size, rows = sum(file.stat().st_size for file in files) / MB, bench.digests.digest_table(table)[0]
        lines.append(
            [
                title,
                f"{rows:,}",
                *format_usage_cells(usages[step]),
                f"{size:.1f}",
                bench.verify_files(title, files, table),
            ]
        )
    bench.report.print_table(
        "Steps on many rows",
        ["Step", "Rows", *USAGE, "Files MB", "Content"],
        lines,
        "Each from a cold start. S3 is MinIO. Databricks is a fake, and the wall time includes its work.",
    )


def _build_pipelines(lake: str) -> Json:
    archives = [{"id": k, "archive": {"to": f"s3://{lake}/{k}/", "format": k}} for k in ("parquet", "jsonl", "csv")]
    landings = [{"id": step, "land": {"connection": "lakehouse", "to": to}} for step, to in LANDINGS.items()]
    queries = [
        {"id": step, "query": {"connection": on, "sql": "select * from staging_data", "save": {"to": to}}}
        for step, on in (("postgres", "db"), ("databricks", "lakehouse"))
        for to in [f"s3://{lake}/{step}/"]
    ]
    return {
        "copy": {"trigger": build_new_rows_trigger("staging_data"), "steps": archives + landings},
        "ask": {"steps": queries},
    }


def _run_round(bench: Bench, harness: FunctionHarness, lake: str) -> dict[str, Usage]:
    harness.reset_state()
    bench.minio.empty_bucket(lake)
    with harness.cold_start_scope():
        harness.invoke_poll("copy", expected_result="started")
    usages = {}
    for pipeline, execution in (("copy", harness.get_polled_execution()), ("ask", build_console_execution())):
        for step, task in harness.list_tasks(pipeline).items():
            with harness.cold_start_scope():
                usages[step] = harness.run_task(task, execution)
            measure.log_progress(f"{step}: {usages[step].wall:.3f} s")
    return usages


def _build_warehouse_result(bench: Bench) -> Json:
    database = bench.cluster.database
    rows = f"select {', '.join(WAREHOUSE_COLUMNS)} from staging_data where id <= {bench.scale_count(WAREHOUSE_ROWS)}"
    database.execute(f"create or replace view warehouse_result as {rows}")
    values = database.execute("select id, customer_id, product, unit_price::text from warehouse_result")
    return {"columns": list(WAREHOUSE_COLUMNS.items()), "rows": values, "chunk_rows": 100_000}


def _save_landed_files(tenant: Tenant, destination: str, directory: Path) -> list[Path]:
    """The files of the latest batch."""
    landed = {Path(path): content for path, content in tenant.read_files().items() if path.startswith(destination)}
    latest = max(path.parent for path in landed)
    for path, content in landed.items():
        if path.parent == latest and path.name != "_SUCCESS":
            (directory / path.name).write_bytes(content)
    return sorted(directory.iterdir())
