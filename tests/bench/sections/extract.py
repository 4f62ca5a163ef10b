"""The `extract` function writing to S3, beside `lakegate export` writing to a file."""

from functools import partial

from bench import measure
from bench.context import LAKEGATE, Bench
from bench.exporters import Exporters
from bench.harness import FunctionHarness, build_new_rows_trigger
from bench.measure import Usage
from bench.report import USAGE, format_usage_cells

TABLES = ("staging_data", "lineitem")


def run_section(bench: Bench) -> None:
    bench.aws_proxy.secrets["db"] = bench.cluster.get_url()
    steps = [{"archive": {"to": "s3://unused/"}}]
    pipelines = {
        table: {"trigger": build_new_rows_trigger(bench.ensure_table(table)), "steps": steps} for table in TABLES
    }
    harness = FunctionHarness(bench, {"db": {"type": "postgres", "secret": "db"}}, pipelines)
    lines = []
    for table in TABLES:
        bench.digests.digest_table(table)
        exporters = Exporters(bench, table)
        contenders = {
            "export": partial(exporters.run_exporter, LAKEGATE),
            "extract": partial(_run_first_load, harness, table),
        }
        usages = measure.measure_interleaved(bench.runs, contenders)
        stored = bench.minio.download_objects(harness.bucket, "files/", bench.create_directory("parts"))
        files = {
            "export": exporters.list_output_files(LAKEGATE),
            "extract": [file for file in stored if file.suffix == ".parquet"],
        }
        for name, usage in usages.items():
            lines.append(
                [
                    table,
                    f"`{name}`",
                    *format_usage_cells(usage),
                    bench.verify_files(f"{name} of {table}", files[name], table),
                ]
            )
        bench.report.check_max(
            f"`extract` of {table}: CPU / `export`'s", usages["extract"].cpu / usages["export"].cpu, 1.25
        )
    bench.report.print_table(
        "The `extract` function",
        ["Table", "", *USAGE, "Content"],
        lines,
        "From a cold start, reading the slices one after another and writing to MinIO. Neither uses TLS.",
    )


def _run_first_load(harness: FunctionHarness, pipeline: str) -> Usage:
    harness.reset_state()
    return harness.run_extraction(pipeline)[1]
