"""`ready` waits for data, and distinguishes missing data from errors."""

import pytest
from scenario import Case, declare_pipeline
from scenario.case import wait_until
from scenario.records import get_outcome, get_step
from scenario.shared_deployment import LAKE

from stack import web

pytest_plugins = "scenario.fixtures"

DATE = "2025-03-01"
ROLLUP = """
    steps:
      - ready:
          connection: $google
          table: ${case}_data.events
          where: event_date = {{ date }}
          rules: [row_count: {min: 1}]
          wait: %s
      - dataproc_batch: {connection: $google, pyspark: "gs://jobs/rollup.py", args: ["{{ steps.ready.rows }}"]}
"""


def create_events(case: Case) -> None:
    case.proxy_bigquery()
    case.query_bigquery("create schema ${case}_data")
    case.query_bigquery("create table ${case}_data.events as select date '2025-02-28' as event_date")


def land_events(case: Case) -> None:
    case.query_bigquery(f"insert into {case.name}_data.events (event_date) values (date '{DATE}'), (date '{DATE}')")


def wait_for_first_poll(case: Case) -> None:
    wait_until(lambda: "ready: wait" in case.list_entered_states(), "the first poll")


@declare_pipeline(ROLLUP % "1h")
def test_late_data_is_waited_for(case: Case) -> None:
    create_events(case)
    case.start_from_console({"date": DATE})
    wait_for_first_poll(case)
    assert case.tenant.list_batches() == []

    land_events(case)

    assert get_outcome(case.wait_until_settled()) == "succeeded"
    assert [started["batch"]["pysparkBatch"]["args"] for started in case.tenant.list_batches()] == [["2"]]


@declare_pipeline(ROLLUP % "1s", after="{trigger: {after: $case}, steps: [notify: {to: [$slack], text: Next.}]}")
def test_a_day_without_data_is_skipped_and_can_be_run_again(case: Case) -> None:
    create_events(case)
    case.start_from_console({"date": DATE})

    assert get_outcome(case.wait_until_settled()) == "skipped"
    assert case.tenant.list_batches() == [] and case.list_executions("_after") == []
    (alert,) = case.list_alerts()
    assert "skipped" in alert and DATE in alert

    land_events(case)
    assert get_outcome(case.run_pipeline("--date", DATE)) == "succeeded"
    assert len(case.tenant.list_batches()) == 1
    assert get_outcome(case.wait_until_settled("_after")) == "succeeded"


@declare_pipeline(ROLLUP % "1h")
def test_a_denied_or_broken_query_is_a_failure(case: Case) -> None:
    case.proxy_bigquery()
    error = {"code": 403, "message": "Access Denied: Table events", "errors": [{"reason": "accessDenied"}]}
    case.tenant.add_fault(path="/bigquery/", status=403, body={"error": error}, times=-1)
    assert get_outcome(case.run_pipeline(expected_status=1)) == "AccessDenied"
    assert "Access Denied: Table events" in case.list_alerts()[0]

    case.tenant.clear_faults()
    assert get_outcome(case.retry_run(expected_status=1)) in ("NotFound", "QueryFailed")
    assert case.tenant.list_batches() == []


@declare_pipeline(
    "steps: [ready: {connection: $db, table: $case, rules: [row_count: {min: 3}], wait: 1s, otherwise: fail}]"
)
def test_otherwise_fail_fails_with_the_last_measures(case: Case) -> None:
    case.create_orders(1)

    assert get_outcome(case.run_pipeline(expected_status=1)) == "NotReady"
    (alert,) = case.list_alerts()
    assert "row_count: 1; min 3" in alert


@pytest.mark.parametrize("store", ["marker: $lake", "connection: $google, marker: gs://$case"], ids=["s3", "gs"])
@declare_pipeline("steps: [ready: {$store/drop/_SUCCESS, wait: 1h}]")
def test_a_marker_is_waited_for(case: Case, store: str) -> None:
    gcs = case.shared_deployment.stack.get_url("gcs")
    web.request_json("POST", f"{gcs}/storage/v1/b?project=any", {"name": case.name})
    case.start_from_console({"date": DATE})
    wait_for_first_poll(case)

    if "gs://" in store:
        upload = f"{gcs}/upload/storage/v1/b/{case.name}/o?uploadType=media&name=drop%2F_SUCCESS"
        web.request_json("POST", upload, data=b"done", headers={"Content-Type": "text/plain"})
    else:
        case.aws.s3.put_object(Bucket=LAKE, Key=f"{case.name}/drop/_SUCCESS", Body=b"")

    assert get_outcome(case.wait_until_settled()) == "succeeded"


STABLE = "steps: [ready: {connection: $db, table: $case, rules: [row_count: {min: 1}], %s}]"


@declare_pipeline(STABLE % "stable_for: 2s, wait: 1h", slow=STABLE % "stable_for: 1h, wait: 2h")
def test_stable_for_waits_although_the_rules_pass(case: Case) -> None:
    case.create_orders(1, 2)
    slow_execution_arn = case.start_from_console({}, "_slow")

    run = case.run_pipeline()

    assert (get_outcome(run), get_step(run, "ready")["values"]["rows"]) == ("succeeded", 2)
    assert case.describe_latest_execution("_slow")["status"] == "RUNNING"
    case.aws.stepfunctions.stop_execution(executionArn=slow_execution_arn)
