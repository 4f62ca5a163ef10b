"""The inspection commands (`status`, `runs`, `show`, `doctor`) and the setup commands (`init`, `completions`)."""

import json
import pty
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from scenario import Case, declare_pipeline
from scenario.records import format_run_id

from stack import paths
from stack.cli import Cli

pytest_plugins = "scenario.fixtures"

ESCAPE = "\x1b["


@declare_pipeline(
    """
    steps:
      - archive: {to: $lake/raw/}
      - check: {of: batch, rules: [range: {column: quantity, from: 0}]}
      - databricks_job: {connection: $lakehouse, job_id: 1}
    """,
    new_rows=True,
)
def test_status_runs_and_show_report_outcomes_and_step_details(case: Case) -> None:
    case.create_orders(1, 2, 3)
    good = case.poll_and_wait()
    case.add_orders(4, -5)
    bad = case.poll_and_wait()

    status = case.lakegate("status").stdout
    assert re.search(rf"(?m)^{case.name} +held .* QualityBreach$", status)
    assert f"lakegate retry {format_run_id(bad)}" in status
    (as_json,) = case.lakegate.run_json("status")
    assert (as_json["held"], as_json["last_run"]["run"], as_json["why"]["kind"]) == (
        True,
        format_run_id(bad),
        "QualityBreach",
    )

    runs = case.lakegate.run_json("runs", case.name)
    listed = [(run["run"], run["outcome"], run["rows"], run["verdict"]) for run in runs]
    assert listed == [(format_run_id(bad), "failed", 2, "fail"), (format_run_id(good), "succeeded", 3, "pass")]
    assert all(run["id"]["id"] in case.lakegate("runs", case.name).stdout for run in (good, bad))

    show_output = case.lakegate("show", format_run_id(good)).stdout
    (job,) = case.tenant.list_runs()
    window = good["batch"]["window"]["to"]["horizon"]
    for fact in (str(window), f"s3://lake/{case.name}/raw/dt=", f"/runs/{job['id']}", "range(quantity)", "console.aws"):
        assert fact in show_output
    assert "1 of 2 rows (50%)" in case.lakegate("show", case.name).stdout
    assert "lakegate runs" in case.lakegate("show", f"{case.name}/nothing", expected_status=2).stderr


@declare_pipeline("steps: [notify: {to: [slack], text: Hello.}]")
def test_color_is_for_terminals_without_no_color(case: Case) -> None:
    case.run_pipeline()

    def run_in_terminal(no_color: str) -> str:
        leader, follower = pty.openpty()
        command = [str(paths.find_package() / "bin/lakegate"), "runs", case.name]
        env = {**case.lakegate.env, "TERM": "xterm", "NO_COLOR": no_color}
        with open(leader, "rb", buffering=0) as screen, open(follower, "wb") as terminal:
            subprocess.run(command, cwd=case.lakegate.cwd, env=env, stdout=terminal, check=True)
            return screen.read(65536).decode()

    assert ESCAPE in run_in_terminal(no_color="")
    assert ESCAPE not in run_in_terminal(no_color="1")
    assert ESCAPE not in replace(case.lakegate, env={**case.lakegate.env, "NO_COLOR": ""})("runs").stdout


@declare_pipeline(
    """
    alert: {to: [$slack]}
    steps:
      - archive: {to: $lake/raw/}
      - land: {connection: $lakehouse, to: /Volumes/main/raw/landing/}
      - databricks_job: {connection: $lakehouse, job: Aggregate, parameters: {input: a}}
      - delete_rows: {}
    """,
    new_rows=True,
)
def test_doctor_prints_a_fix_for_each_problem_and_changes_nothing(case: Case) -> None:
    case.create_orders(1)
    case.put_secret("db", case.shared_deployment.admin.create_role(case.name).secret)
    case.tenant.update_settings(jobs=[], volumes=[])
    case.put_secret("slack", "not a URL")

    diagnosis = case.capture_cli_output("doctor", expected_status=1)
    for fix in ("grant select", "create the volume", "no databricks job is named `aggregate`", "webhook's url"):
        assert fix in diagnosis.lower()

    case.execute_sql("grant select on $case to $case")
    assert "grant delete" in case.capture_cli_output("doctor", expected_status=1).lower()

    case.execute_sql("grant delete on $case to $case")
    case.tenant.update_settings(jobs=[{"id": 1, "name": "Aggregate"}], volumes=["main/raw/landing"])
    case.put_secret("slack", case.tenant.addresses["slack"])
    assert case.lakegate.run_json("doctor")

    case.tenant.update_settings(jobs=[{"id": 1, "name": "Aggregate", "tasks": [{"spark_python_task": {}}]}])
    assert "{{job.parameters.input}}" in case.capture_cli_output("doctor")

    assert {request["method"] for request in case.tenant.list_requests()} <= {"GET", "HEAD"}
    assert case.read_lake_files() == {} and case.list_executions() == []
    assert case.read_checkpoint() is None
    assert case.execute_sql("select quantity from $case") == [(1,)]


@declare_pipeline("steps: [check: {connection: $db, table: $case, rules: [failed_rows: {condition: amount < 0}]}]")
def test_doctor_validates_the_sql_of_each_rule(case: Case) -> None:
    case.create_orders(1)
    assert 'column "amount" does not exist' in case.capture_cli_output("doctor", expected_status=1)

    case.execute_sql("alter table $case add amount int")
    assert case.lakegate.run_json("doctor")


@pytest.mark.parametrize("template", ["archive", "orders", "events_gate", "daily_rollup", "mirror"])
def test_init_writes_a_valid_file_and_prints_commands_to_create_its_secrets(cli: Cli, template: str) -> None:
    result = cli("init", "--template", template)

    text = (cli.cwd / "lakegate.yaml").read_text()
    schema = re.search(r"# yaml-language-server: \$schema=(\S+)", text)
    assert schema and json.loads((cli.cwd / schema[1]).read_text()) == json.loads(cli("schema").stdout)
    for connection in yaml.safe_load(text)["connections"].values():
        if connection.get("catalog") != "glue":
            assert f"create-secret --name {connection['secret']}" in result.stdout + result.stderr
    cli("validate")


def test_init_overwrites_nothing(cli: Cli) -> None:
    file = cli.cwd / "lakegate.yaml"
    file.write_text("mine")

    assert "lakegate.yaml" in cli("init", expected_status=2).stderr
    assert file.read_text() == "mine"


def test_bash_completes_commands(cli: Cli, tmp_path: Path) -> None:
    (tmp_path / "completions").write_text(cli("completions", "bash").stdout)
    completion_script = (
        "COMP_WORDS=(lakegate back); COMP_CWORD=1; _lakegate lakegate back lakegate; echo ${COMPREPLY[@]}"
    )

    result = subprocess.run(
        ["bash", "-c", f"source ./completions; {completion_script}"], cwd=tmp_path, capture_output=True, text=True
    )

    assert result.stdout.split() == ["backfill"]
    assert all("backfill" in cli("completions", shell).stdout for shell in ("zsh", "fish"))
