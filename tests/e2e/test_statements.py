"""`query` and `execute` on warehouses whose statements outlive an invocation."""

import json
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
from scenario import Case, declare_pipeline
from scenario.case import wait_until
from scenario.records import get_outcome, get_step, read_rows, read_sorted_column

pytest_plugins = "scenario.fixtures"

SAVED_QUERY = "steps: [query: {connection: $lakehouse, sql: select * from totals, save: {to: $lake/saved/}}]"


@declare_pipeline(SAVED_QUERY)
def test_a_query_saves_every_chunk_with_its_types(case: Case) -> None:
    columns = [["id", "BIGINT"], ["total", "DECIMAL(20,2)"], ["day", "DATE"], ["at", "TIMESTAMP"], ["note", "STRING"]]
    source_rows = [[n, "123456789012345678.91", "2025-03-01", "2025-03-01T10:00:00.000001Z", None] for n in range(25)]
    case.tenant.update_settings(results=[{"columns": columns, "rows": source_rows, "chunk_rows": 10}])
    case.tenant.add_fault(path="/result-links/", after=1, action="drop")

    run = case.run_pipeline()

    assert get_step(run, "query")["values"]["rows"] == 25
    typed = {
        "total": Decimal("123456789012345678.91"),
        "day": date(2025, 3, 1),
        "at": datetime(2025, 3, 1, 10, 0, 0, 1, UTC),
        "note": None,
    }
    assert read_rows(case.read_lake_files()) == [{"id": n} | typed for n in range(25)]


@declare_pipeline(SAVED_QUERY)
def test_a_truncated_result_fails_and_saves_nothing(case: Case) -> None:
    case.tenant.update_settings(results=[{"columns": [["id", "INT"]], "rows": [[1]], "truncated": True}])

    assert get_outcome(case.run_pipeline(expected_status=1)) == "QueryFailed"
    assert case.read_lake_files() == {}


@pytest.mark.parametrize("engine", ["$lakehouse", "$google"], ids=["databricks", "bigquery"])
@declare_pipeline("steps: [query: {connection: $engine, sql: select 42 as answer, save: {to: $lake/saved/}}]")
def test_a_slow_statement_waits_in_the_state_machine(case: Case, engine: str) -> None:
    slow = {"match": "42", "plan": {"until_told": True}}
    case.tenant.update_settings(results=[slow | {"columns": [["answer", "INT"]], "rows": [[42]]}])
    case.proxy_bigquery(slow)
    case.start_from_console({})

    wait_until(lambda: "query: wait" in case.list_entered_states(), "the Wait state")
    case.tenant.finish_operations()

    assert get_outcome(case.wait_until_settled()) == "succeeded"
    assert read_sorted_column(case.read_lake_files(), "answer") == [42]
    assert len([request for request in case.tenant.list_requests() if request["method"] == "POST"]) == 1


@declare_pipeline(
    """
    steps:
      - execute: {connection: $lakehouse, sql: insert into totals values (1)}
      - notify: {to: [$slack], text: Loaded.}
    """
)
def test_a_databricks_write_whose_response_is_lost_is_not_sent_again(case: Case) -> None:
    case.tenant.update_settings(results=[{"match": "insert"}])
    case.tenant.add_fault(method="POST", path="/sql/statements", action="lose_reply")

    assert get_outcome(case.run_pipeline(expected_status=1)) == "OutcomeUnknown"
    (alert,) = case.list_alerts()
    assert "--from" in alert
    case.lakegate("retry", case.name, expected_status=None)
    assert get_outcome(case.wait_until_settled()) == "OutcomeUnknown"

    assert get_outcome(case.retry_run("--from", "notify")) == "succeeded"
    assert len(case.tenant.list_statements()) == 1


@declare_pipeline(
    "steps: [execute: {connection: $google, sql: 'insert into ${case}_data.loads (day) values ({{ date }})'}]"
)
def test_a_bigquery_write_whose_response_is_lost_takes_effect_once(case: Case) -> None:
    case.query_bigquery("create schema ${case}_data")
    case.query_bigquery("create table ${case}_data.loads (day date)")
    case.proxy_bigquery()
    case.tenant.add_fault(method="POST", body_contains="insert into", action="lose_reply")

    assert get_outcome(case.run_pipeline("--date", "2025-03-01")) == "succeeded"
    assert case.query_bigquery("select day from ${case}_data.loads") == [["2025-03-01"]]


@declare_pipeline(SAVED_QUERY)
def test_a_huge_error_message_stays_a_few_kilobytes(case: Case) -> None:
    case.tenant.update_settings(
        results=[{"plan": {"code": "FAILED", "message": "[UNRESOLVED_COLUMN] " + "é<" * 500_000}}]
    )

    run = case.run_pipeline(expected_status=1)

    assert get_outcome(run) == "QueryFailed"
    cause, (alert,) = json.loads(case.describe_latest_execution()["cause"])["errorMessage"], case.list_alerts()
    assert "UNRESOLVED_COLUMN" in cause and len(cause.encode()) < 10_000
    assert "UNRESOLVED_COLUMN" in alert and "lakegate retry" in alert and len(alert) <= 4000
    assert len(str(run).encode()) < 40_000
