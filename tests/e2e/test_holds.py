"""The errors that hold a pipeline, their alerts, and the recovery from each."""

from dataclasses import replace

from scenario import Case, declare_pipeline
from scenario.case import Json, wait_until
from scenario.records import format_run_id, get_outcome, read_rows, read_sorted_column
from scenario.shared_deployment import WORK_BUCKET

pytest_plugins = "scenario.fixtures"

ARCHIVE = "steps: [archive: {to: $lake/raw/}]"
ARCHIVE_THEN_JOB = """
    steps:
      - archive: {to: $lake/raw/}
      - id: aggregate
        databricks_job: {connection: $lakehouse, job_id: 1}
      - notify: {to: [slack], text: $case is aggregated}
"""
CHECK_THEN_ARCHIVE = """
    steps:
      - check: {of: batch, rules: [range: {column: quantity, from: 0}]}
      - archive: {to: $lake/raw/}
"""


def poll_and_get_fault_alert(case: Case) -> str:
    """Polls three times, and returns the one message that this sends."""
    checkpoint, previous_alert_count = case.read_checkpoint(), len(case.list_alerts())
    for _ in range(3):
        case.invoke_function("poll")
        # A fault of `poll` is announced by the timer.
        case.invoke_function("settle", {})
        if case.list_executions():
            case.wait_until_settled()
    wait_until(lambda: case.list_alerts()[previous_alert_count:], "the alert")
    assert case.read_checkpoint() == checkpoint
    (alert,) = case.list_alerts()[previous_alert_count:]
    return alert


def is_held(run: Json) -> bool:
    return bool(run["ending"]["sequel"] == "held")


@declare_pipeline(CHECK_THEN_ARCHIVE, new_rows=True)
def test_skip_abandons_a_batch_but_keeps_its_files(case: Case) -> None:
    case.create_orders(1, -2)
    held = case.poll_and_wait()
    case.add_orders(3)
    assert is_held(held) and case.is_poll_idle()
    assert f"lakegate skip {format_run_id(held)}" in case.list_alerts()[0]

    cli_output = case.capture_cli_output("skip", format_run_id(held))

    assert "archive" in cli_output and "2 rows" in cli_output
    _, alert = case.list_alerts()
    assert "skipped a failed run" in alert and "2 rows" in alert and f"lakegate resync {case.name}" in alert
    assert any(key.endswith(".parquet") for key in case.aws.list_objects(WORK_BUCKET, f"files/{format_run_id(held)}/"))
    assert get_outcome(case.poll_and_wait()) == "succeeded"
    assert read_sorted_column(case.read_lake_files(), "quantity") == [3]
    assert "given up" in case.lakegate("retry", format_run_id(held), expected_status=2).stderr


@declare_pipeline(CHECK_THEN_ARCHIVE, new_rows=True)
def test_retry_from_extract_replaces_a_batch_once_the_source_is_fixed(case: Case) -> None:
    case.create_orders(1, -2)
    assert is_held(case.poll_and_wait())
    case.execute_sql("update $case set quantity = 2 where quantity = -2")

    assert get_outcome(case.retry_run(expected_status=1)) == "QualityBreach"
    assert get_outcome(case.retry_run("--from", "extract")) == "succeeded"
    assert read_sorted_column(case.read_lake_files(), "quantity") == [1, 2]
    assert case.is_poll_idle()


@declare_pipeline(ARCHIVE_THEN_JOB, new_rows=True)
def test_retry_from_a_step_reruns_that_step_but_no_earlier_step(case: Case) -> None:
    case.create_orders(1)
    first = case.poll_and_wait()
    checkpoint = case.read_checkpoint()

    assert "--from" in case.lakegate("retry", case.name, expected_status=2).stderr
    assert "aggregate" in case.lakegate("retry", case.name, "--from", "agregate", expected_status=2).stderr
    assert "delivered" in case.lakegate("retry", case.name, "--from", "extract", expected_status=2).stderr
    again = case.retry_run("--from", "aggregate")

    assert (get_outcome(again), again["id"]) == ("succeeded", first["id"])
    assert again["steps"][:2] == first["steps"][:2]
    assert len(case.tenant.list_runs()) == 2
    assert case.read_checkpoint() == checkpoint


@declare_pipeline(ARCHIVE, new_rows=True)
def test_a_missing_secret_sends_one_alert_and_one_recovery_message(case: Case) -> None:
    case.create_orders(1)
    case.aws.create_client("secretsmanager").delete_secret(SecretId=f"{case.name}/db", ForceDeleteWithoutRecovery=True)

    alert = poll_and_get_fault_alert(case)
    assert f"`{case.name}/db` does not exist" in alert and "create-secret" in alert

    case.put_secret("db", case.shared_deployment.database.secret)
    assert get_outcome(case.poll_and_wait()) == "succeeded"
    (recovery,) = case.list_alerts()[1:]
    assert "recovered" in recovery


@declare_pipeline(ARCHIVE, new_rows=True)
def test_a_missing_table_is_named(case: Case) -> None:
    case.create_orders(1)
    case.poll_and_wait()
    case.add_orders(2)
    case.execute_sql("alter table $case rename to ${case}_away")

    alert = poll_and_get_fault_alert(case)
    assert "does not exist" in alert and "Fix:" in alert

    case.execute_sql("alter table ${case}_away rename to $case")
    case.poll_and_wait()
    assert read_sorted_column(case.read_lake_files(), "quantity") == [1, 2]


@declare_pipeline(ARCHIVE, new_rows=True)
def test_a_missing_privilege_is_named_with_its_grant(case: Case) -> None:
    case.create_orders(1)
    case.put_secret("db", case.shared_deployment.admin.create_role(case.name).secret)

    alert = poll_and_get_fault_alert(case)
    assert "grant select" in alert.lower()

    case.execute_sql("grant select on $case to $case")
    assert get_outcome(case.poll_and_wait()) == "succeeded"


@declare_pipeline(ARCHIVE, new_rows=True)
def test_a_rejected_password_names_the_secret(case: Case) -> None:
    case.create_orders(1)
    case.put_secret("db", replace(case.shared_deployment.database, password="outdated").secret)

    alert = poll_and_get_fault_alert(case)
    assert "password" in alert and f"{case.name}/db" in alert


@declare_pipeline("steps: [land: {connection: $lakehouse, to: /Volumes/main/raw/landing/}]", new_rows=True)
def test_a_rejected_token_holds_the_batch_until_the_secret_is_fixed(case: Case) -> None:
    case.create_orders(1)
    case.tenant.update_settings(token=f"rotated-{case.name}")

    alert = poll_and_get_fault_alert(case)
    assert "Invalid access token" in alert and f"{case.name}/lakehouse" in alert and "lakegate retry" in alert

    case.put_secret("lakehouse", case.tenant.addresses["databricks"])
    assert get_outcome(case.retry_run()) == "succeeded"
    assert read_sorted_column(case.tenant.read_files(), "quantity") == [1]


@declare_pipeline(ARCHIVE, new_rows=True)
def test_an_added_column_is_delivered_and_resync_backfills_it(case: Case) -> None:
    case.create_orders(1)
    case.poll_and_wait()
    case.execute_sql("alter table $case add color text default 'red'")
    case.add_orders(2)

    assert get_outcome(case.poll_and_wait()) == "succeeded"
    (alert,) = case.list_alerts()
    assert "color" in alert and "resync" in alert
    delivered = case.read_lake_files()

    case.lakegate("resync", case.name)
    assert get_outcome(case.poll_and_wait()) == "succeeded"
    again = read_rows({key: content for key, content in case.read_lake_files().items() if key not in delivered})
    assert sorted((row["quantity"], row["color"]) for row in again) == [(1, "red"), (2, "red")]


@declare_pipeline(ARCHIVE, new_rows=True)
def test_a_dropped_column_holds_the_pipeline_until_accept(case: Case) -> None:
    case.create_orders(1)
    case.poll_and_wait()
    case.execute_sql("alter table $case drop quantity; insert into $case default values")

    alert = poll_and_get_fault_alert(case)
    assert "quantity" in alert and f"lakegate accept {case.name}" in alert
    assert f"lakegate accept {case.name}" in case.lakegate("status").stdout
    assert read_sorted_column(case.read_lake_files(), "id") == [1]

    case.lakegate("accept", case.name)
    case.wait_until_settled()
    case.invoke_function("poll")
    assert get_outcome(case.wait_until_settled()) == "succeeded"
    assert read_sorted_column(case.read_lake_files(), "id") == [1, 2]
