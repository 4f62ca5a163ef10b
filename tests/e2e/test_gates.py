"""Checks determine a run's outcome, and report the measured values."""

import json
from urllib.parse import urlsplit

from scenario import Case, declare_pipeline
from scenario.case import Json, wait_until
from scenario.records import get_outcome, get_step, parse_rows

pytest_plugins = "scenario.fixtures"

CHECKED_QUERY = """
    steps:
      - archive: {to: $lake/raw/}
      - id: totals
        query: {connection: $lakehouse, sql: select * from totals}
      - check:
          of: totals
          rules:
            - nulls: {column: quantity, severity: warn}
            - range: {column: quantity, from: 0}
"""


def script_totals(case: Case, *quantities: int | None) -> None:
    case.tenant.update_settings(
        results=[{"columns": [["quantity", "BIGINT"]], "rows": [[quantity] for quantity in quantities]}]
    )


def collect_verdicts(run: Json) -> dict[str, str]:
    return {record["id"]: record["report"]["verdict"] for record in run["steps"] if record["report"]}


@declare_pipeline(CHECKED_QUERY, new_rows=True)
def test_a_warning_lets_the_run_succeed_and_sends_one_message(case: Case) -> None:
    case.create_orders(1)
    script_totals(case, 1, None, 3, 4)

    run = case.poll_and_wait()

    assert (get_outcome(run), collect_verdicts(run)) == ("succeeded", {"check": "warn"})
    (alert,) = case.list_alerts()
    assert "nulls(quantity): 1 of 4 rows (25%); max 0" in alert
    assert case.describe_latest_execution()["executionArn"] in alert


@declare_pipeline(CHECKED_QUERY, new_rows=True)
def test_a_breach_after_delivery_fails_the_run_but_holds_nothing(case: Case) -> None:
    case.create_orders(1)
    script_totals(case, 1, -2, -3, 4)

    run = case.poll_and_wait()

    measured = "range(quantity): 2 of 4 rows (50%) below 0; max 0"
    execution = case.describe_latest_execution()
    assert (get_outcome(run), execution["status"], execution["error"]) == ("QualityBreach", "FAILED", "QualityBreach")
    assert measured in execution["cause"]
    case.invoke_function("settle", {})
    (alert,) = case.list_alerts()
    assert measured in alert and execution["executionArn"] in alert

    case.add_orders(2)
    assert get_step(case.poll_and_wait(), "extract")["values"]["rows"] == 1
    assert len(case.list_alerts()) == 1, "a breach that repeats is announced once"


@declare_pipeline(CHECKED_QUERY, new_rows=True)
def test_retrying_a_check_runs_its_query_again(case: Case) -> None:
    case.create_orders(1)
    script_totals(case, -1)
    assert get_outcome(case.poll_and_wait()) == "QualityBreach"
    script_totals(case, 1)

    assert get_outcome(case.retry_run()) == "succeeded"
    assert len(case.tenant.list_statements()) == 2


@declare_pipeline(
    """
    trigger:
      schedule: {cron: 0 6 29 2 *, covers: previous_day}
    params: {min_rows: 3}
    steps:
      - check:
          connection: $trino
          table: iceberg.$case.events
          where: event_date = {{ date }}
          rules:
            - row_count: {min: "{{ params.min_rows }}"}
            - nulls: {column: customer_id, max: 25%}
    """
)
def test_run_exits_by_the_verdict_of_a_trino_gate(case: Case) -> None:
    trino = case.shared_deployment.stack.trino
    trino.execute(f"create schema iceberg.{case.name}")
    trino.execute(f"""
        create table iceberg.{case.name}.events with (partitioning = array['event_date']) as
        select date(day) as event_date, customer_id
        from (values ('2025-03-01', 1), ('2025-03-01', 2), ('2025-03-01', 3), ('2025-03-01', null),
            ('2025-03-02', 1), ('2025-03-02', 2)) as given (day, customer_id)""")

    assert get_outcome(case.run_pipeline("--date", "2025-03-01")) == "succeeded"
    breached = case.capture_cli_output("run", case.name, "--date", "2025-03-02", expected_status=1)
    assert "row_count: 2; min 3" in breached
    assert get_outcome(case.run_pipeline("--date", "2025-03-02", "--param", "min_rows=2")) == "succeeded"
    assert get_outcome(case.run_pipeline("--date", "2025-03-03", expected_status=1)) == "NoData"

    for invalid_arguments in (
        ["--date", "03/01/2025"],
        ["--param", "min_row=2"],
        ["--param", "min_rows=many"],
        ["--param", "x"],
    ):
        assert case.lakegate("run", case.name, *invalid_arguments, expected_status=2).stderr
    assert len(case.list_executions()) == 4


@declare_pipeline(
    """
    steps:
      - id: tables
        for_each:
          items: [clicks, views, sales]
          check: {connection: $db, table: "${case}_{{ item }}", rules: [row_count: {min: 2}]}
    """
)
def test_for_each_reports_every_item_and_retries_only_the_failed_ones(case: Case) -> None:
    case.execute_sql(
        "create table ${case}_clicks as select 1 as id; create table ${case}_views as select generate_series(1, 2)"
    )

    failed = case.run_pipeline(expected_status=1)

    assert collect_verdicts(failed) == {"tables[clicks]": "fail", "tables[views]": "pass"}
    (alert,) = case.list_alerts()
    assert "clicks" in alert and "row_count: 1; min 2" in alert and "sales" in alert

    case.execute_sql("insert into ${case}_clicks values (2); create table ${case}_sales as table ${case}_views")
    retried = case.retry_run()
    assert collect_verdicts(retried) == {f"tables[{item}]": "pass" for item in ("clicks", "views", "sales")}
    assert get_step(retried, "tables[views]") == get_step(failed, "tables[views]")


@declare_pipeline(
    """
    steps:
      - parallel:
          - id: in_place
            check: {connection: $db, table: $case, rules: [pattern: {column: email, regex: "@", severity: warn}]}
          - id: customers
            query: {connection: $db, sql: select * from $case}
      - id: on_file
        check: {of: customers, rules: [pattern: {column: email, regex: "@"}]}
    """
)
def test_bad_rows_are_sampled_to_the_bucket_and_appear_nowhere_else(case: Case) -> None:
    case.execute_sql(
        "create table $case as select n as id, 'private-value-' || n as email from generate_series(1, 5000) n"
    )

    cli_output = case.capture_cli_output("run", case.name, expected_status=1)
    run = case.wait_until_settled()

    for check in ("in_place", "on_file"):
        url = urlsplit(get_step(run, check)["report"]["rules"][0]["sample"])
        sample = parse_rows(url.path, case.aws.read_object(url.netloc, url.path[1:]))
        assert 0 < len(sample) <= 1000 and sample[0]["email"].startswith("private-value-")
    history = case.shared_deployment.get_execution_history(case.describe_latest_execution()["executionArn"])
    assert case.list_alerts()
    assert "private-value" not in str(
        [cli_output, run, history, case.list_alerts(), case.shared_deployment.read_logs()]
    )


@declare_pipeline(
    "steps: [check: {connection: $db, table: $case, rules: [row_count: {min: 1}, nulls: {column: quantity}]}]"
)
def test_passing_measures_are_logged_as_embedded_metrics(case: Case) -> None:
    case.create_orders(1, 2, 3)
    run = case.run_pipeline()

    def read_case_log_lines() -> list[Json]:
        return [
            json.loads(line)
            for line in case.shared_deployment.read_logs()
            if line.startswith("{") and case.name in line
        ]

    def collect_metrics() -> dict[str, float]:
        metrics = {}
        for line in (line for line in read_case_log_lines() if "_aws" in line):
            (directive,) = line["_aws"]["CloudWatchMetrics"]
            assert directive["Namespace"] == "Lakegate" and set(directive["Dimensions"][0]) <= line.keys()
            metrics[line.get("Rule", "")] = line[directive["Metrics"][0]["Name"]]
        return metrics

    wait_until(
        lambda: {"check: row_count": 3, "check: nulls(quantity)": 0}.items() <= collect_metrics().items(), "the metrics"
    )
    context = {"pipeline": case.name, "run": run["id"]["id"], "step": "check"}
    assert any(context.items() <= line.get("span", line).items() for line in read_case_log_lines())
