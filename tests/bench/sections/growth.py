"""Whether the memory of `lakegate export` grows with the rows."""

import pyarrow.parquet as pq

from bench.context import LAKEGATE, Bench
from bench.exporters import Exporters
from bench.report import USAGE, format_usage_cells

# The largest ratio between two measurements that counts as no growth.
MAX_GROWTH_RATIO = 1.1


def run_section(bench: Bench) -> None:
    ((rows,),) = bench.cluster.database.execute(f"select count(*) from {bench.ensure_table('staging_data')}")
    lines, peaks = [], {}
    for view, count in {"staging_tenth": rows // 10, "staging_data": rows, "staging_tenfold": rows * 10}.items():
        exporters = Exporters(bench, view)
        usage = exporters.run_exporter(LAKEGATE)
        written = sum(pq.read_metadata(file).num_rows for file in exporters.list_output_files(LAKEGATE))
        lines.append(
            [f"{count:,}", *format_usage_cells(usage), bench.report.verify_equal(f"Rows of {view}", written, count)]
        )
        peaks[view] = usage.peak_mb
    bench.report.print_table(
        "Export at growing sizes",
        ["Rows", *USAGE, "Row count"],
        lines,
        "One run each. The smallest and the largest are views of staging_data.",
    )
    bench.report.check_max(
        "Export: memory at ten times the rows", peaks["staging_tenfold"] / peaks["staging_data"], MAX_GROWTH_RATIO
    )
