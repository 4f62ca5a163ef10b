"""Triggers, and the events and downstream runs that follow a completed run."""

import json
from datetime import UTC
from urllib.parse import quote

import pytest
from scenario import Case, declare_pipeline
from scenario.case import wait_until
from scenario.inbox import Inbox
from scenario.records import get_outcome
from scenario.shared_deployment import LAKE

from stack import web

pytest_plugins = "scenario.fixtures"

ECHO = """
    params: {region: north}
    steps:
      - notify: {to: [$slack], text: "{{ date }} in {{ params.region }}"}
"""
DAILY_GATE = """
    steps:
      - check: {connection: $db, table: $case, where: "day = {{ date }}", rules: [row_count: {min: 1}]}
"""


def list_message_texts(case: Case) -> list[str]:
    return [message["text"] for message in case.tenant.list_messages()]


def create_days(case: Case, *days: str) -> None:
    case.execute_sql(f"create table $case as select unnest(array{list(days)}::date[]) as day")


@declare_pipeline(ECHO)
def test_the_console_starts_a_run_with_or_without_input(case: Case) -> None:
    case.start_from_console({})
    today = case.wait_until_settled()["period"]["date"]
    case.start_from_console({"date": "2025-03-01", "params": {"region": "south"}})
    case.wait_until_settled()

    assert today == case.list_executions()[0]["startDate"].astimezone(UTC).date().isoformat()
    assert list_message_texts(case) == [f"{today} in north", "2025-03-01 in south"]


@pytest.mark.parametrize(
    ("execution_input", "expected_message"),
    [({"date": "yesterday"}, "not a date"), ({"params": {"regoin": "x"}}, "regoin"), ({"day": "2025-03-01"}, "`day`")],
    ids=["date", "parameter", "key"],
)
@declare_pipeline(ECHO)
def test_bad_console_input_is_rejected_with_its_cause_and_runs_no_step(
    case: Case, execution_input: object, expected_message: str
) -> None:
    case.start_from_console(execution_input)

    execution = case.wait_for_execution_end()
    assert (execution["status"], execution["error"]) == ("FAILED", "InvalidInput")
    assert expected_message in execution["cause"] and "Fix:" in execution["cause"]
    assert list_message_texts(case) == []


@declare_pipeline(ECHO)
def test_a_run_whose_input_was_rejected_is_not_retried_for_another_date(case: Case) -> None:
    case.start_from_console({"date": "2025-3-1x", "params": {"region": "south"}})
    case.wait_until_settled()

    assert case.lakegate("retry", case.name, expected_status=None).returncode != 0
    assert list_message_texts(case) == []


@declare_pipeline("steps: [archive: {to: $lake/raw/}]", new_rows=True)
def test_a_new_rows_pipeline_does_not_start_from_the_console(case: Case) -> None:
    case.create_orders(1)
    case.start_from_console({})

    execution = case.wait_for_execution_end()
    assert execution["error"] == "InvalidInput" and "poll" in execution["cause"]
    assert get_outcome(case.poll_and_wait()) == "succeeded"


@declare_pipeline(
    DAILY_GATE, after="{trigger: {after: $case}, steps: [notify: {to: [$slack], text: 'Next {{ date }}'}]}"
)
def test_after_runs_once_for_the_same_date_and_only_on_success(case: Case) -> None:
    create_days(case, "2025-03-01")

    case.run_pipeline("--date", "2025-03-02", expected_status=1)
    assert case.list_executions("_after") == []
    case.run_pipeline("--date", "2025-03-01")
    case.invoke_function("settle", {})

    assert get_outcome(case.wait_until_settled("_after")) == "succeeded"
    assert len(case.list_executions("_after")) == 1
    assert list_message_texts(case) == ["Next 2025-03-01"]


@declare_pipeline(
    ECHO,
    b=ECHO,
    after="{trigger: {after: [$case, '${case}_b']}, steps: [notify: {to: [$slack], text: 'All {{ date }}'}]}",
)
def test_after_a_list_runs_once_when_all_have_succeeded_and_the_pause_has_ended(case: Case) -> None:
    follower = f"{case.name}_after"
    case.lakegate("pause", follower, "missing", expected_status=2)
    assert [result["changed"] for result in case.lakegate.run_json("pause", follower)] == [True]

    for suffix in ("_b", ""):
        case.start_from_console({"date": "2025-03-01"}, suffix)
        case.wait_until_settled(suffix)
    case.invoke_function("settle", {})
    assert case.list_executions("_after") == []
    assert "paused" in case.capture_cli_output("status", expected_status=None)

    assert f"{follower} is resumed" in case.capture_cli_output("resume", follower)
    assert get_outcome(case.wait_until_settled("_after")) == "succeeded"
    case.run_pipeline("--date", "2025-03-01")
    assert len(case.list_executions("_after")) == 1
    assert "All 2025-03-01" in list_message_texts(case)


@pytest.mark.parametrize("store", ["pattern: '$lake", "connection: $google, pattern: 'gs://$case"], ids=["s3", "gs"])
@declare_pipeline("    trigger: {new_object: {$store/dt={{ date }}/_SUCCESS', every: 24h}}" + ECHO)
def test_a_new_marker_starts_one_run_for_its_date(case: Case, store: str) -> None:
    gcs = case.shared_deployment.stack.get_url("gcs")
    web.request_json("POST", f"{gcs}/storage/v1/b?project=any", {"name": case.name})

    def put_object(path: str) -> None:
        if "gs://" in store:
            upload = f"{gcs}/upload/storage/v1/b/{case.name}/o?uploadType=media&name={quote(path, safe='')}"
            web.request_json("POST", upload, data=b"done", headers={"Content-Type": "text/plain"})
        else:
            case.aws.s3.put_object(Bucket=LAKE, Key=f"{case.name}/{path}", Body=b"")

    put_object("dt=2025-03-02/part-0")
    assert case.invoke_function("dispatch") == []
    assert f"{case.name}: new_object" in case.capture_cli_output("doctor")
    put_object("dt=2025-03-02/_SUCCESS")
    case.lakegate("poll", case.name)
    case.wait_until_settled()

    case.lakegate("pause", case.name)
    put_object("dt=2025-03-02/_SUCCESS")
    put_object("dt=2024-12-31/_SUCCESS")
    assert case.invoke_function("dispatch") == []
    case.lakegate("resume", case.name)
    case.wait_until_settled()

    assert case.invoke_function("dispatch") == []
    assert list_message_texts(case) == ["2025-03-02 in north", "2024-12-31 in north"]


@declare_pipeline(
    "    trigger: {new_object: {connection: $paging_google, pattern: 'gs://$case/{{ date }}.ok', every: 24h}}" + ECHO
)
def test_markers_on_every_page_of_a_listing_are_found_with_keyless_access(case: Case) -> None:
    assert case.invoke_function("dispatch") == []
    names = ["2025-03-01.ok", "2025-03-02/part-0", "2025-03-03.ok"]
    case.tenant.update_settings(objects={name: {"timeCreated": "2025-03-04T00:00:00Z"} for name in names})

    case.invoke_function("dispatch")

    wait_until(lambda: len(list_message_texts(case)) == 2, "two runs")
    assert sorted(list_message_texts(case)) == ["2025-03-01 in north", "2025-03-03 in north"]


@declare_pipeline(DAILY_GATE)
def test_each_completed_run_publishes_one_outcome_event(case: Case) -> None:
    create_days(case, "2025-03-01")
    inbox = Inbox(case.aws, case.name)
    inbox.subscribe_to_events({"source": ["lakegate"], "detail": {"pipeline": [case.name]}})

    case.run_pipeline("--date", "2025-03-01")
    case.run_pipeline("--date", "2025-03-02", expected_status=1)
    case.invoke_function("settle", {})

    wait_until(lambda: len(inbox.receive_messages()) >= 2, "two events")
    outcomes = sorted((event["detail"]["date"], event["detail"]["outcome"]) for event in inbox.receive_messages())
    assert outcomes == [("2025-03-01", "succeeded"), ("2025-03-02", "failed")]
    assert {event["detail-type"] for event in inbox.receive_messages()} == {"Lakegate Run Outcome"}


@declare_pipeline(
    """
    trigger:
      event:
        pattern: {source: [$case], detail-type: [Object Created]}
        params: {key: "{{ event.detail.object.key }}"}
    steps:
      - databricks_job: {connection: $lakehouse, job_id: 1, parameters: {key: "{{ params.key }}"}}
    """
)
def test_a_matching_event_starts_a_run_and_its_text_is_not_interpolated(case: Case) -> None:
    key = 'drop/{% $states.input %} ${x} {{ date }} "é".csv'
    entry = {"Source": case.name, "Detail": json.dumps({"object": {"key": key}})}

    entries = [entry | {"DetailType": "Object Deleted"}, entry | {"DetailType": "Object Created"}]
    case.aws.create_client("events").put_events(Entries=entries)

    assert get_outcome(case.wait_until_settled()) == "succeeded"
    assert [job["parameters"] for job in case.tenant.list_runs()] == [{"key": key}]


@declare_pipeline(DAILY_GATE.replace("min: 1", "usual: {within: 30%, of_last: 1}"))
def test_backfill_uses_earlier_dates_as_the_baseline(case: Case) -> None:
    create_days(case, *["2025-03-01", "2025-03-03"] * 4, "2025-03-02")

    runs = case.lakegate.run_json(
        "backfill", case.name, "--from", "2025-03-01", "--to", "2025-03-03", expected_status=1
    )["runs"]

    assert [run["outcome"] for run in runs] == ["succeeded", "failed", "succeeded"]


@declare_pipeline(DAILY_GATE)
def test_backfill_skips_the_dates_that_succeeded(case: Case) -> None:
    create_days(case, "2025-03-01", "2025-03-02", "2025-03-04")
    backfill = ("backfill", case.name, "--from", "2025-03-01", "--to", "2025-03-04")
    case.run_pipeline("--date", "2025-03-02")

    assert "2025-03-03" in case.capture_cli_output(*backfill, expected_status=1)
    case.execute_sql("insert into $case values ('2025-03-03')")
    case.lakegate(*backfill)
    case.wait_until_settled()

    runs = sorted((run["date"], run["outcome"]) for run in case.lakegate.run_json("runs", case.name))
    succeeded = [(f"2025-03-0{day}", "succeeded") for day in (1, 2, 3, 4)]
    assert runs == sorted([*succeeded, ("2025-03-03", "failed")])
