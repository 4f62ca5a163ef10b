"""`rules import`: the imported rules give the verdicts that the real tools gave, as recorded in `tests/imports`."""

import json
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from imports.cases import TOOLS, VARIANTS, seed_tables
from stack import environment
from stack.cli import Cli
from stack.postgres import Database

# From best to worst. No tool gives the last two.
VERDICTS = ("pass", "warn", "fail", "no_data", "error")
RULE_NAME = re.compile(r"(?P<check_name>\w+)( \(.+\))?")


@pytest.fixture(scope="module")
def rules_files(tmp_path_factory: pytest.TempPathFactory) -> dict[str, Path]:
    """The output of `rules import` by tool name. Only the width of a type is not translated."""
    directory = tmp_path_factory.mktemp("imported")
    cli = Cli(directory, environment.build_base_env())
    files = {name: directory / f"{name}.yaml" for name in TOOLS}
    for name, tool in TOOLS.items():
        result = cli("rules", "import", tool.source_file, *tool.import_options, expected_status=None)
        omissions = [line for line in result.stderr.splitlines() if " translated: " in line]
        assert len(omissions) == result.returncode == (0 if name == "dbt" else 1), result.stderr
        assert all("partly translated" in line and "any width or variant" in line for line in omissions), result.stderr
        files[name].write_text(result.stdout)
    return files


def group_rules_by_check(rule_results: list[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    """A rule has the name of its check, with an optional suffix in parentheses."""
    groups = defaultdict(list)
    for rule in rule_results:
        match = RULE_NAME.fullmatch(rule["name"])
        groups[match["check_name"] if match else rule["name"]].append(rule)
    return groups


def find_disagreements(checks: dict[str, Any], variant: str, rule_results: list[dict[str, Any]]) -> list[str]:
    groups = group_rules_by_check(rule_results)
    disagreements = [f"{name}: the rule matches no check" for name in sorted(groups.keys() - checks.keys())]
    for name, results in checks.items():
        expected_verdict, expected_value = results[variant]
        if name not in groups:
            disagreements.append(f"{name}: the check has no rule")
            continue
        rules = groups[name]
        # `--allow-empty` passes an aggregate or a freshness of no rows, which some of the tools fail or omit.
        if variant == "empty" and expected_verdict != "pass" and all(rule["measure"] != "row_count" for rule in rules):
            continue
        verdict = max((rule["verdict"] for rule in rules), key=VERDICTS.index)
        if verdict != expected_verdict:
            measured = [(rule["measure"], rule["value"], rule["bounds"]) for rule in rules]
            disagreements.append(f"{name}: expected {expected_verdict} ({expected_value}), got {verdict} {measured}")
    return disagreements


@pytest.mark.parametrize("variant", VARIANTS)
def test_imported_rules_agree_with_the_tools(
    variant: str, database: Database, cli: Cli, rules_files: dict[str, Path]
) -> None:
    seed_tables(database, variant, validity_seconds=30)
    cli = replace(cli, env={**cli.env, "LAKEGATE_SECRET_DB": json.dumps(database.secret)})
    options = ["--connection", "db", "--table", "orders", *(["--allow-empty"] if variant == "empty" else [])]
    disagreements = []
    for name, tool in TOOLS.items():
        result = cli("--json", "check", *options, "--rules", rules_files[name], expected_status=None)
        assert result.returncode in (0, 1), f"{name}: {result.stdout}{result.stderr}"
        rule_results = json.loads(result.stdout)["rules"]
        checks = tool.load_record()["checks"]
        disagreements += [f"{name} {text}" for text in find_disagreements(checks, variant, rule_results)]
    assert not disagreements, "\n".join(disagreements)


@pytest.mark.parametrize("tool_name", TOOLS)
def test_the_record_matches_its_inputs(tool_name: str) -> None:
    tool = TOOLS[tool_name]
    assert tool.load_record()["digest"] == tool.compute_digest(), f"run `./dev record-imports {tool_name}`"


@pytest.mark.parametrize("tool_name", TOOLS)
def test_every_check_both_passes_and_is_breached(tool_name: str) -> None:
    checks = TOOLS[tool_name].load_record()["checks"]
    assert checks
    for name, results in checks.items():
        assert results.keys() == VARIANTS.keys(), name
        verdicts = {verdict for variant, (verdict, _) in results.items() if variant != "empty"}
        assert {"pass"} < verdicts <= {"pass", "warn", "fail"}, name


def test_a_file_with_a_byte_order_mark_is_imported_and_checks_a_csv_file(cli: Cli, tmp_path: Path) -> None:
    source, rules, data = tmp_path / "checks.yml", tmp_path / "rules.yaml", tmp_path / "orders.csv"
    lines = [
        "\ufeffchecks for orders:",
        "  - invalid_count(code) = 0:",
        "      valid values: [NO, \"it's {{ a }}\", 'a\\b']",
        "  - anomaly detection for row_count",
        "checks for items: [row_count > 0]",
    ]
    source.write_bytes("\r\n".join(lines).encode())
    assert "one of orders, items" in cli("rules", "import", source, expected_status=2).stderr

    result = cli("rules", "import", source, "--table", "orders", expected_status=1)
    assert f"{source}:4: not translated: anomaly detection for row_count" in result.stderr
    assert "# line 4: not translated: anomaly detection for row_count" in result.stdout
    rules.write_text(result.stdout)
    data.write_text("code\nNO\nit's {{ a }}\na\\b\nother\n")
    report = json.loads(cli("--json", "check", data, "--rules", rules, expected_status=1).stdout)
    assert [(rule["name"], rule["value"]) for rule in report["rules"]] == [("invalid_count(code) = 0", 1)]
