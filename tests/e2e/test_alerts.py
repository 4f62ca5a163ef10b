"""Messages reach Slack, Discord and email, and their delivery never affects a run's outcome."""

from scenario import Case, declare_pipeline
from scenario.case import wait_until
from scenario.inbox import Inbox
from scenario.records import get_outcome

pytest_plugins = "scenario.fixtures"

GATE = "steps: [check: {connection: $db, table: $case, rules: [range: {column: quantity, from: 0}]}]"


@declare_pipeline(
    """
    params: {text: ""}
    steps:
      - notify: {to: [$slack, $discord], text: "{{ params.text }}"}
    """
)
def test_notify_escapes_mentions_and_truncates_for_each_channel(case: Case) -> None:
    case.run_pipeline("--param", "text=<!channel> @everyone & " + "long " * 2000)

    slack, discord = sorted(case.tenant.list_messages(), key=lambda message: message["service"], reverse=True)
    assert slack["text"].startswith("&lt;!channel&gt; @everyone &amp; long")
    assert "@everyone & long" in discord["text"]
    assert discord["body"]["allowed_mentions"] == {"parse": []}


@declare_pipeline(f"alert: {{to: [$email]}}\n{GATE}")
def test_an_alert_is_delivered_as_email(case: Case) -> None:
    inbox = Inbox(case.aws, case.name)
    inbox.subscribe_to_new_topic()
    case.create_orders(1, -2)

    case.run_pipeline(expected_status=1)

    (email,) = wait_until(inbox.receive_messages, "the email")
    assert case.name in email["Subject"]
    assert "range(quantity): 1 of 2 rows (50%) below 0; max 0" in email["Message"]
    assert case.describe_latest_execution()["executionArn"] in email["Message"]


@declare_pipeline(f"alert: {{to: [$slack, $discord]}}\n{GATE}")
def test_a_repeated_failure_alerts_once_and_recovers_once_despite_rate_limits(case: Case) -> None:
    case.create_orders(-1)
    for service in ("slack", "discord"):
        case.tenant.add_fault(path=f"/{service}/", action="rate_limit", seconds=0.2)

    for _ in range(3):
        case.run_pipeline(expected_status=1)
    case.execute_sql("update $case set quantity = 1")
    case.run_pipeline()
    case.run_pipeline()

    for service in ("slack", "discord"):
        failed, recovered = (
            message["text"] for message in case.tenant.list_messages() if message["service"] == service
        )
        assert "failed" in failed and "recovered" in recovered


@declare_pipeline(
    """
    alert: {to: [$slack, $discord], when: [failed, succeeded]}
    steps:
      - notify: {to: [$slack], text: Starting.}
      - check: {connection: $db, table: $case, rules: [range: {column: quantity, from: 0}]}
    """
)
def test_a_failing_webhook_affects_neither_the_verdict_nor_other_channels(case: Case) -> None:
    case.create_orders(1)
    case.tenant.add_fault(path="/slack/", status=410, body="channel_is_archived", times=-1)

    assert get_outcome(case.run_pipeline()) == "succeeded"
    case.add_orders(-1)
    assert get_outcome(case.run_pipeline(expected_status=1)) == "QualityBreach"

    succeeded, failed = (message["text"] for message in case.tenant.list_messages())
    assert "succeeded" in succeeded and "failed" in failed


@declare_pipeline(f"alert: {{to: [$slack]}}\n{GATE}")
def test_an_alert_is_delivered_after_a_channel_outage(case: Case) -> None:
    case.create_orders(-1)
    case.tenant.add_fault(path="/slack/", status=503, times=-1)
    case.lakegate("run", case.name, expected_status=1)
    wait_until(lambda: len(case.tenant.list_requests("/slack/")) > 1, "repeated attempts")

    case.tenant.clear_faults()

    def settle_and_list_messages() -> list[dict[str, str]]:
        case.invoke_function("settle", {})
        return case.tenant.list_messages()

    (alert,) = wait_until(settle_and_list_messages, "the alert")
    assert "range(quantity)" in alert["text"]
