"""New rows reach S3 and Databricks: each once, with its values."""

import re
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from decimal import Decimal

import pytest
from scenario import Case, declare_pipeline
from scenario.records import drop_markers, get_outcome, get_step, parse_rows, read_rows, read_sorted_column

pytest_plugins = "scenario.fixtures"

ARCHIVE = "steps: [archive: {to: $lake/raw/}]"


@declare_pipeline(ARCHIVE, new_rows=True)
def test_a_row_that_commits_late_arrives_once(case: Case) -> None:
    case.create_orders(1)
    case.poll_and_wait()

    with case.shared_deployment.admin.connect(autocommit=False) as slow:
        slow.execute(f"insert into {case.name} (quantity) values (2)")
        case.add_orders(3)
        case.invoke_function("poll")
        case.wait_until_settled()
    case.poll_and_wait()

    assert read_sorted_column(case.read_lake_files(), "quantity") == [1, 2, 3]
    assert case.is_poll_idle()


@declare_pipeline(ARCHIVE, new_rows=True)
def test_concurrent_polls_create_one_batch(case: Case) -> None:
    case.create_orders(1, 2, 3)

    with ThreadPoolExecutor() as pool:
        list(pool.map(case.invoke_function, ["poll"] * 4))

    assert get_outcome(case.wait_until_settled()) == "succeeded"
    assert len(case.list_executions()) == 1
    assert read_sorted_column(case.read_lake_files(), "quantity") == [1, 2, 3]


@declare_pipeline(ARCHIVE, new_rows=True)
def test_a_lost_status_event_does_not_block_the_pipeline(case: Case) -> None:
    case.create_orders(1)
    events = case.aws.create_client("events")
    (rule,) = [rule["Name"] for rule in events.list_rules()["Rules"] if "aws.states" in rule.get("EventPattern", "")]
    events.disable_rule(Name=rule)
    try:
        case.invoke_function("poll")
        case.wait_for_execution_end()
        case.invoke_function("settle", {})
        assert get_outcome(case.wait_until_settled()) == "succeeded"
    finally:
        events.enable_rule(Name=rule)

    case.add_orders(2)
    case.poll_and_wait()
    assert read_sorted_column(case.read_lake_files(), "quantity") == [1, 2]


@declare_pipeline(ARCHIVE, new_rows=True)
def test_an_idle_poll_starts_nothing(case: Case) -> None:
    case.create_orders()

    assert all(case.is_poll_idle() for _ in range(10))
    assert case.lakegate.run_json("runs", case.name) == []
    assert case.list_alerts() == []


@pytest.mark.parametrize("format", ["parquet", "jsonl", "csv"])
@declare_pipeline(
    """
    steps:
      - parallel:
          - archive: {to: $lake/raw/, format: $format}
          - land: {connection: $lakehouse, to: /Volumes/main/raw/landing/new orders/, format: $format}
          - land: {connection: $lakehouse, to: "dbfs:/landing/", format: $format}
    """,
    new_rows=True,
)
def test_archived_and_landed_files_equal_the_source(case: Case, format: str) -> None:
    # The digests keep even the Parquet above one DBFS block.
    case.execute_sql("""
        create table $case (id int primary key, note text, price numeric(22, 2), day date, digest text);
        insert into $case
        select n, case when n % 7 > 0 then E'"é", 日本\\n' || n end, 12345678901234567890.01 + n, date '2025-01-01' + n,
            encode(sha512(n::text::bytea), 'hex')
        from generate_series(1, 20000) n""")
    source = case.execute_sql("select * from $case order by id")

    run = case.poll_and_wait()

    assert get_outcome(run) == "succeeded"
    prefix = f"dt={run['period']['date']}/{run['id']['id']}/"
    archived, landed = drop_markers(case.read_lake_files()), drop_markers(case.tenant.read_files())
    assert list(archived) == [f"raw/{prefix}part-00000.{format}"]
    assert list(landed) == [
        f"/Volumes/main/raw/landing/new orders/{prefix}part-00000.{format}",
        f"dbfs:/landing/{prefix}part-00000.{format}",
    ]
    assert len(case.tenant.list_requests("add-block")) > 1
    for name, content in (archived | landed).items():
        delivered = [
            (
                int(row["id"]),
                row["note"] or None,
                Decimal(row["price"]),
                date.fromisoformat(str(row["day"])),
                row["digest"],
            )
            for row in parse_rows(name, content)
        ]
        assert sorted(delivered) == source, name


@declare_pipeline('steps: [land: {connection: $lakehouse, to: "dbfs:/landing/", format: jsonl}]', new_rows=True)
def test_a_lost_response_from_dbfs_appends_no_block_twice(case: Case) -> None:
    case.create_orders(1, 2, 3)
    case.tenant.add_fault(path="add-block", action="lose_reply")

    assert get_outcome(case.poll_and_wait()) == "succeeded"
    assert read_sorted_column(case.tenant.read_files(), "quantity") == [1, 2, 3]


@declare_pipeline(
    """
    enabled: false
    trigger:
      new_rows: {connection: $db, table: $case, slice_mb: 1}
    steps:
      - archive: {to: $lake/raw/}
    """
)
def test_a_large_first_load_is_read_in_slices(case: Case) -> None:
    case.execute_sql("""
        create table $case (id int primary key, padding text);
        insert into $case select n, repeat(md5(n::text), 4) from generate_series(1, 30000) n""")

    assert get_outcome(case.poll_and_wait()) == "succeeded"
    assert "extract: slices" in case.list_entered_states()
    assert len(drop_markers(case.read_lake_files())) > 1
    assert read_sorted_column(case.read_lake_files(), "id") == list(range(1, 30001))
    assert case.is_poll_idle()


@declare_pipeline(
    """
    steps:
      - id: sift
        check:
          of: batch
          quarantine: {to: $lake/rejected/, max: 50%}
          rules:
            - range: {name: never negative, column: quantity, from: 0, severity: quarantine}
      - archive: {to: $lake/raw/}
      - databricks_job: {connection: $lakehouse, job_id: 1, parameters: {rows: "{{ batch.rows }}"}}
      - delete_rows: {}
    """,
    new_rows=True,
)
def test_quarantine_and_delete_rows_account_for_every_row(case: Case) -> None:
    case.create_orders(1, -2, 3, 4)
    case.script_job({"until_told": True})
    case.invoke_function("poll")
    (job,) = case.wait_for_started_jobs()

    case.add_orders(5)
    case.execute_sql("update $case set quantity = 40 where quantity = 4")
    case.tenant.finish_operations()
    run = case.wait_until_settled()

    assert get_outcome(run) == "succeeded"
    assert job["parameters"] == {"rows": "3"}
    assert get_step(run, "sift")["values"]["quarantined"] == 1
    assert read_sorted_column(case.read_lake_files("raw"), "quantity") == [1, 3, 4]
    (rejected,) = read_rows(case.read_lake_files("rejected"))
    assert rejected["quantity"] == -2 and "never negative" in rejected["lakegate_broken_rules"]
    assert case.execute_sql("select quantity from $case order by 1") == [(5,), (40,)]


@declare_pipeline(
    """
    steps:
      - check:
          of: batch
          quarantine: {to: $lake/rejected/, max: 1}
          rules: [range: {column: quantity, from: 0, severity: quarantine}]
      - archive: {to: $lake/raw/}
      - delete_rows: {}
    """,
    new_rows=True,
)
def test_too_many_quarantined_rows_fail_the_run_and_delete_nothing(case: Case) -> None:
    case.create_orders(1, -2, -3)

    run = case.poll_and_wait()

    assert (get_outcome(run), run["ending"]["sequel"]) == ("QualityBreach", "held")
    assert case.read_lake_files("raw") == {}
    assert case.execute_sql("select count(*) from $case") == [(3,)]


@declare_pipeline(
    """
    steps:
      - parallel:
          - archive: {to: $lake/raw/, format: jsonl}
          - id: landing
            land: {connection: $lakehouse, to: /Volumes/main/raw/landing/orders/}
      - databricks_job: {connection: $lakehouse, job: Aggregate, parameters: {input: "{{ steps.landing.path }}"}}
      - id: totals
        query:
          connection: $lakehouse
          sql: select * from main.analytics.order_totals
          save: {to: $lake/reports/, format: csv}
      - check:
          of: totals
          rules:
            - nulls: {severity: warn}
            - range: {column: quantity, from: 0}
    """,
    new_rows=True,
)
def test_the_orders_pipeline_takes_at_most_25_transitions(case: Case) -> None:
    case.create_orders(1, 2)
    case.script_job({"looks": 2})
    case.tenant.update_settings(results=[{"columns": [["quantity", "BIGINT"]], "rows": [[3]], "plan": {"looks": 1}}])

    run = case.poll_and_wait()

    assert get_outcome(run) == "succeeded"
    entered = case.list_entered_states()
    assert len(entered) <= 25
    assert {"extract", "archive", "landing", "databricks_job", "totals", "check"} <= set(entered)
    ((landed, _),), (job,) = drop_markers(case.tenant.read_files()).items(), case.tenant.list_runs()
    assert re.fullmatch(rf"{re.escape(job['parameters']['input'])}/?part-00000\.parquet", landed)
    assert read_sorted_column(case.read_lake_files("reports"), "quantity") == ["3"]
    assert case.list_alerts() == []
