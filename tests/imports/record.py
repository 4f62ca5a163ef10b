"""`./dev record-imports`: runs the real tools on every variant, and rewrites each tool's `verdicts.json`."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from imports.cases import TOOLS, VARIANTS, Tool, seed_tables
from stack import environment, paths, start_temporary_stack
from stack.postgres import Database
from stack.processes import HOST
from stack.stack import exit_cleanly_on_signals

# The dataset of the Soda 4 contract names this database.
DATABASE_NAME = "shop"
TOOL_TIMEOUT_SECONDS = 120
TELEMETRY_OFF = {
    "DO_NOT_TRACK": "1",
    "SODA_CORE_TELEMETRY_ENABLED": "false",
    "GX_ANALYTICS_ENABLED": "false",
}


def build_tool_env(database: Database, home_directory: Path) -> dict[str, str]:
    # Soda 3 reads its telemetry setting only from this file.
    soda_config = home_directory / ".soda/config.yml"
    soda_config.parent.mkdir()
    soda_config.write_text("send_anonymous_usage_stats: false\n")
    return {
        **environment.build_base_env(),
        **TELEMETRY_OFF,
        "HOME": str(home_directory),
        "TZ": "UTC",
        "PGHOST": HOST,
        "PGPORT": str(database.port),
        "PGUSER": database.user,
        "PGPASSWORD": database.password,
        "PGDATABASE": database.name,
    }


def install_dbt_packages(project_directory: Path, packages_directory: Path | None) -> str:
    """Fills the project's `dbt_packages`, and returns a description of their origin."""
    if packages_directory:
        shutil.copytree(packages_directory, project_directory / "dbt_packages")
        return (packages_directory / "ORIGIN").read_text().strip()
    subprocess.run([paths.TOOLS / "dbt/bin/dbt", "deps"], cwd=project_directory, check=True)
    return "dbt deps, with the versions in packages.yml"


def read_versions(tool: Tool) -> dict[str, str]:
    script = "import importlib.metadata, sys; print(*map(importlib.metadata.version, sys.argv[1:]))"
    output = subprocess.check_output([paths.TOOLS / tool.name / "bin/python", "-c", script, *tool.packages], text=True)
    return dict(zip(tool.packages, output.split(), strict=True))


def run_tool(tool: Tool, directory: Path, env: dict[str, str]) -> list[tuple[str, str, Any]]:
    """Returns the name, verdict and measured value of each check, as the tool's `run.py` writes them."""
    output_file = directory / "results.json"
    output_file.unlink(missing_ok=True)
    result = subprocess.run(
        [paths.TOOLS / tool.name / "bin/python", "run.py", output_file],
        cwd=directory,
        env=env,
        capture_output=True,
        text=True,
        timeout=TOOL_TIMEOUT_SECONDS,
    )
    if result.returncode != 0:
        raise RuntimeError(f"{tool.name} exited with {result.returncode}:\n{result.stdout}{result.stderr}")
    results = [(name, verdict, value) for name, verdict, value in json.loads(output_file.read_text())]
    if len({name for name, _, _ in results}) != len(results):
        raise ValueError(f"the check names in {tool.source_file} are not unique")
    return results


def record_tool(tool: Tool, database: Database, dbt_packages: Path | None) -> None:
    digest = tool.compute_digest()
    versions = read_versions(tool) | {"postgres": database.execute("show server_version")[0][0]}
    # Soda 3 omits a check whose aggregate is NULL from its results.
    checks: dict[str, dict[str, Any]] = defaultdict(lambda: dict.fromkeys(VARIANTS, ("not_evaluated", None)))
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = shutil.copytree(tool.directory, Path(temporary_directory) / "project")
        env = build_tool_env(database, Path(temporary_directory))
        if tool.name == "dbt":
            versions["dbt packages"] = install_dbt_packages(directory, dbt_packages)
        for variant in VARIANTS:
            print(f"Running {tool.name} on {variant}", file=sys.stderr)
            seed_tables(database, variant, validity_seconds=TOOL_TIMEOUT_SECONDS)
            for name, verdict, value in run_tool(tool, directory, env):
                checks[name][variant] = [verdict, value]
    # One line per check keeps diffs readable.
    lines = ",\n".join(f"    {json.dumps(name)}: {json.dumps(results)}" for name, results in sorted(checks.items()))
    tool.record_file.write_text(
        f'{{\n  "versions": {json.dumps(versions)},\n  "digest": "{digest}",\n  "checks": {{\n{lines}\n  }}\n}}\n'
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev record-imports")
    parser.add_argument("tools", nargs="*", choices=TOOLS, help="default: all")
    parser.add_argument(
        "--dbt-packages",
        type=Path,
        metavar="DIRECTORY",
        help="installed dbt packages to use instead of `dbt deps`, with a file ORIGIN that states their versions",
    )
    arguments = parser.parse_args()
    if arguments.dbt_packages and not (arguments.dbt_packages / "ORIGIN").is_file():
        parser.error(f"{arguments.dbt_packages}/ORIGIN is missing: state the packages' source and versions in it")
    exit_cleanly_on_signals()
    with start_temporary_stack(["postgres"]) as stack:
        database = stack.postgres.create_database(DATABASE_NAME)
        for name in arguments.tools or TOOLS:
            record_tool(TOOLS[name], database, arguments.dbt_packages)


if __name__ == "__main__":
    main()
