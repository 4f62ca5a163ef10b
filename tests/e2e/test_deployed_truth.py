"""Commands answer from what is deployed, and operators can poll and read logs."""

import json
import re
from dataclasses import replace

from scenario import Case, declare_pipeline
from scenario.records import format_run_id

pytest_plugins = "scenario.fixtures"

GATE = """
version: 1
name: shop
connections:
  db: { type: postgres, secret: SECRET }
pipelines:
  gate:
    params: { max_nulls: 1 }
    steps:
      - check:
          connection: db
          table: sales
          where: sold_on = {{ date }}
          rules: [nulls: { column: amount, max: "{{ params.max_nulls }}" }]
"""


def list_states(cli, *arguments, expected_status=0):
    statuses = cli.run_json("status", *arguments, expected_status=expected_status)
    return {status["pipeline"]: status["state"] for status in statuses}


def test_commands_read_the_deployment_and_say_when_the_file_differs(deploy, database, create_secret, tmp_path):
    database.execute("create table sales as select date '2027-01-03' as sold_on, null::int as amount")
    text = GATE.replace("SECRET", create_secret(database.secret))
    deployment = deploy(text)
    cli, run = deployment.cli, ["run", "gate", "--date", "2027-01-03"]
    assert cli("status", "--check").stderr == ""
    assert "cannot be a bound" in cli(*run, "--param", "max_nulls=0.05", expected_status=2).stderr

    edited = text.replace("params: { max_nulls: 1 }", "enabled: false\n    params: { max_nulls: 0 }")
    deployment.write_pipeline_file(f"{edited}  extra: {{ steps: [query: {{ connection: db, sql: select 1 }}] }}")
    for command in (run, ["backfill", "gate", "--from", "2027-01-03", "--to", "2027-01-03"]):
        error = cli(*command, expected_status=2).stderr
        assert "differs from the deployment in `gate`, `extra`" in error and "--deployed" in error
    assert deployment.list_runs() == []
    assert list_states(cli) == {"gate": "new", "extra": "not deployed"}

    # Two dates have no rows, and a later success must not hide them.
    cli("backfill", "gate", "--from", "2027-01-01", "--to", "2027-01-02", "--deployed", expected_status=1)
    cli(*run, "--deployed")
    deployment.file.write_text(deployment.file.read_text() + "\n  broken: { steps: 7 }")
    status = cli("status", "--check", expected_status=1)
    assert "the pipeline file is invalid" in status.stderr
    assert re.search(r"(?m)^gate +gaps .* 2 unresolved$", status.stdout)
    assert "Unresolved: 2027-01-01 (failed), 2027-01-02 (failed)" in status.stdout

    (tmp_path / "empty").mkdir()
    without_file = replace(cli, cwd=tmp_path / "empty", options=("--deployment", deployment.name))
    assert "--deployment" in replace(without_file, options=())("status", expected_status=2).stderr
    database.execute("insert into sales values ('2027-01-01', 1)")
    (first,) = [row["run"] for row in without_file.run_json("runs") if row["date"] == "2027-01-01"]
    without_file("retry", first)
    assert "succeeded" in without_file("show", first).stdout
    assert without_file.run_json("show", "gate")["period"]["date"] == without_file.run_json("runs")[0]["date"]
    (gate,) = without_file.run_json("status")
    assert [gap["date"] for gap in gate["unresolved"]] == ["2027-01-02"] and gate["last_delivery"]
    without_file("accept", "gate", "--gaps")
    assert list_states(without_file, "--check") == {"gate": "ok"}
    without_file("report")

    deployment.write_pipeline_file(text)
    deployment.destroy()
    assert list_states(cli) == list_states(cli, "--check", expected_status=1) == {"gate": "not deployed"}
    assert "not deployed" in without_file("status", "--check", expected_status=1).stdout
    assert "is not deployed" in cli(*run, expected_status=2).stderr
    assert len(deployment.list_runs()) == 3


@declare_pipeline(
    """
    steps:
      - check: {of: batch, rules: [range: {column: quantity, from: 0}]}
      - archive: {to: $lake/raw/}
    """,
    new_rows=True,
)
def test_poll_follows_a_run_and_logs_print_its_lines(case: Case) -> None:
    case.create_orders(1, 2)

    run = case.lakegate.run_json("poll", case.name)

    assert run["ending"]["outcome"] == "succeeded" and len(case.read_lake_files("raw/")) == 2
    case.wait_until_settled()
    assert "nothing new" in case.lakegate("poll", case.name).stdout
    case.add_orders(-1)
    case.lakegate("poll", case.name, "--no-wait")
    followed = case.lakegate("logs", case.name, "--follow").stdout
    assert re.search(r"warn +check +check +step failed kind=\"QualityBreach\"(.|\n)*run ended", followed)
    assert case.lakegate.run_json("status", "--check", "--max-lag", "1s", expected_status=1)[0]["exceeded_max_lag"]
    assert "is held" in case.lakegate("poll", case.name, expected_status=1).stdout

    lines = [json.loads(line) for line in case.lakegate("--json", "logs", format_run_id(run)).stdout.splitlines()]
    assert list(dict.fromkeys((line["function"], line["step"]) for line in lines)) == [
        ("poll", None),
        ("extract", "extract"),
        ("check", "check"),
        ("archive", "archive"),
        ("settle", None),
    ]

    # A batch that was given up is missing from the lake until a first load delivers its rows.
    case.lakegate("skip", case.name)
    case.add_orders(3)
    case.lakegate("poll", case.name)
    case.wait_until_settled()
    assert list_states(case.lakegate, "--check", expected_status=1) == {case.name: "gaps"}
    case.execute_sql("delete from $case where quantity < 0")
    case.lakegate("resync", case.name)
    case.lakegate("poll", case.name)
    assert case.lakegate.run_json("status", "--check")[0]["unresolved"] == []
