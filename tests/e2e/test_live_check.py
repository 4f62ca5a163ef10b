"""`lakegate check` on live tables, with no deployment and no AWS credentials."""

import json
import signal
from collections.abc import Callable
from dataclasses import dataclass, replace
from xml.etree import ElementTree

import pytest

from stack import environment, web
from stack.cli import Cli
from stack.deployment import generate_unique_name
from stack.waiting import wait_until

RULES = """
- row_count: { min: 1 }
- range: { column: amount, from: 0, description: Refunds have their own table }
- nulls: { column: note, severity: warn }
- duplicates: { columns: [id] }
"""
ROWS = """
select 1 as id, 5 as amount, 'a' as note, date '2027-01-30' as sold_on
union all select 2, -77, 'private', date '2027-01-31'
union all select 2, 3, cast(null as {text}), date '2027-01-31'
"""


@dataclass
class Engine:
    settings: dict
    secret: object
    table: str
    # SQL that makes a check run until it is cancelled, and probes of that query.
    slow_condition: str
    is_running: Callable[[], bool]
    is_cancelled: Callable[[], bool]


@pytest.fixture
def local_cli(tmp_path, aws):
    """Has no AWS credentials, and no endpoint but the emulator's."""
    (tmp_path / "rules.yaml").write_text(RULES)
    return Cli(tmp_path, environment.build_base_env() | {"AWS_ENDPOINT_URL": aws.url})


def add_secret(cli, secret, variable="LAKEGATE_SECRET_DB"):
    return replace(cli, env={**cli.env, variable: secret if isinstance(secret, str) else json.dumps(secret)})


def write_pipeline_file(cli, settings, rest=""):
    connections = json.dumps({"db": {"secret": "absent", **settings}})
    (cli.cwd / "lakegate.yaml").write_text(f"version: 1\nname: shop\nconnections: {connections}\n{rest}")


def create_postgres(database):
    database.execute(f"create table sales as {ROWS.format(text='text')}")
    query = "select 1 from pg_stat_activity where wait_event = 'PgSleep' and datname = current_database()"
    return Engine(
        {"type": "postgres"},
        database.secret,
        "sales",
        "pg_sleep(600) is not null",
        lambda: bool(database.execute(query)),
        lambda: not database.execute(query),
    )


def create_trino(stack):
    schema = generate_unique_name()
    stack.trino.execute(f"create schema iceberg.{schema}")
    stack.trino.execute(f"create table iceberg.{schema}.sales as {ROWS.format(text='varchar')}")
    series = "unnest(sequence(1, 10000))"
    query = f"select state, error_code from system.runtime.queries where query like '%{schema}%unn' || 'est(%'"
    return Engine(
        {"type": "trino"},
        stack.trino.secret,
        f"iceberg.{schema}.sales",
        f"id < (select max(a * b % c) from {series} x(a), {series} y(b), {series} z(c))",
        lambda: ["RUNNING", None] in stack.trino.execute(query),
        lambda: ["FAILED", "USER_CANCELED"] in stack.trino.execute(query),
    )


def create_databricks(tenant):
    tenant.update_settings(spark=True, results=[{"match": "424242", "plan": {"until_told": True}}])
    statement = {"statement": f"create table sales as {ROWS.format(text='string')}", "warehouse_id": "abc123"}
    options = {"wait_timeout": "50s", "format": "ARROW_STREAM", "disposition": "EXTERNAL_LINKS"}
    address = tenant.addresses["databricks"]
    headers = {"Authorization": f"Bearer {address['token']}"}
    web.request_json("POST", f"{address['host']}/api/2.0/sql/statements", statement | options, headers=headers)
    return Engine(
        {"type": "databricks", "warehouse": "abc123"},
        tenant.addresses["databricks"],
        "sales",
        "id < 424242",
        lambda: any("424242" in json.dumps(statement) for statement in tenant.list_statements()),
        lambda: bool(tenant.list_requests("/cancel")),
    )


@pytest.fixture(params=["postgres", "trino", "databricks", "bigquery"])
def engine(request, stack, tenant):
    match request.param:
        case "postgres":
            return create_postgres(request.getfixturevalue("database"))
        case "trino":
            return create_trino(stack)
        case "databricks":
            return create_databricks(tenant)
        case _:
            return create_bigquery(stack, tenant)


def create_bigquery(stack, tenant):
    dataset, project, fakes = generate_unique_name(), stack.settings["gcp_project"], stack.get_url("standins")
    table, url = f"{dataset}.sales", f"{stack.get_url('bigquery')}/bigquery/v2/projects/{project}/queries"
    for query in [f"create schema {dataset}", f"create table {table} as {ROWS.format(text='string')}"]:
        web.request_json("POST", url, {"query": query, "useLegacySql": False})
    slow = [{"match": "424242", "plan": {"until_told": True}}]
    tenant.update_settings(bigquery={"upstream": stack.get_url("bigquery"), "project": project, "slow": slow})
    addresses = {"token_uri": f"{fakes}/oauth2/shared/token", "endpoints": {"bigquery": fakes}}
    return Engine(
        {"type": "gcp", "project": tenant.name},
        json.loads(stack.credentials.gcp_key.read_text()) | addresses,
        table,
        "id < 424242",
        lambda: any("424242" in json.dumps(request) for request in tenant.list_requests()),
        lambda: bool(tenant.list_requests("/cancel")),
    )


def test_a_table_passes_fails_and_is_interrupted_on_every_engine(local_cli, engine):
    cli = add_secret(local_cli, engine.secret)
    write_pipeline_file(cli, engine.settings)
    command = ["check", "--connection", "db", "--table", engine.table, "--rules", "rules.yaml", "--where"]

    assert cli.run_json(*command, "sold_on = {{ date }}", "--date", "2027-01-30")["verdict"] == "pass"
    report = cli.run_json(*command, "sold_on = {{ date }}", "--date", "2027-01-31", "--samples", expected_status=1)

    assert [(rule["verdict"], rule["value"]) for rule in report["rules"]] == [
        ("pass", 2),
        ("fail", 1),
        ("warn", 1),
        ("fail", 1),
    ]
    _, negative, _, repeated = report["rules"]
    assert negative["samples"] == [{"amount": -77}] and list(repeated["samples"][0].values()) == [2, 2]
    assert "2027-01-31" in negative["sql"] and "@p" not in negative["sql"]

    process = cli.start(*command, engine.slow_condition)
    wait_until(engine.is_running, "the query runs")
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=60) == ("", "error: interrupted\n") and process.returncode == 2
    wait_until(engine.is_cancelled, "the query is cancelled")


@pytest.fixture
def postgres_cli(local_cli, database):
    create_postgres(database)
    return add_secret(local_cli, database.secret)


CHECK = ["check", "--connection", "db", "--table", "sales", "--rules", "rules.yaml"]


def test_text_needs_no_pipeline_file_and_its_sql_lists_the_failing_rows(postgres_cli, database):
    lines = [line.strip() for line in postgres_cli(*CHECK, expected_status=1).stdout.splitlines()]

    assert "-77" in lines
    results = [database.execute(line) for line in lines if line.startswith("SELECT")]
    assert [[row[:2] for row in rows] for rows in results] == [[(2, -77)], [(2, 3)], [(2, 2)]]


@pytest.mark.parametrize("options", [["--format", "junit"], ["--format", "markdown"], ["--json"], ["--no-samples"]])
def test_reports_have_row_values_only_on_request(postgres_cli, options):
    result = postgres_cli(*CHECK, *options, expected_status=1)

    assert "range(amount)" in result.stdout and "Refunds have their own table" in result.stdout
    assert "-77" not in result.stdout + result.stderr
    if options != ["--no-samples"]:
        result = postgres_cli(*CHECK, *options, "--samples", expected_status=1)
        assert "-77" in result.stdout and "-77" not in result.stderr


def test_junit_reports_breaches_and_errors(postgres_cli):
    breached = ElementTree.fromstring(postgres_cli(*CHECK, "--format", "junit", expected_status=1).stdout)
    broken = postgres_cli(*CHECK, "--format", "junit", "--where", "absent < 1", expected_status=2)

    failed_names = [case.get("name") for case in breached.findall(".//failure/..")]
    assert (breached.get("tests"), failed_names) == ("4", ["range(amount)", "duplicates(id)"])
    assert "absent" in ElementTree.fromstring(broken.stdout).find(".//error").get("message")


def test_a_failed_query_names_its_rule_unless_the_filter_is_the_cause(postgres_cli):
    (postgres_cli.cwd / "rules.yaml").write_text(
        f"{RULES}- failed_rows: {{ name: cast, condition: note::int > 0 }}\n{RULES}"
    )

    assert "error: rule cast: " in postgres_cli(*CHECK, expected_status=2).stderr
    assert "rule" not in postgres_cli(*CHECK, "--where", "note::int > 0", expected_status=2).stderr


def test_the_variable_precedes_secrets_manager(cli, local_cli, database, create_secret):
    create_postgres(database)
    write_pipeline_file(cli, {"type": "postgres", "secret": create_secret(database.secret)})

    assert cli.run_json(*CHECK, expected_status=1)["rows"] == 3
    assert "LAKEGATE_SECRET_DB" in add_secret(cli, "{")(*CHECK, expected_status=2).stderr
    assert "set LAKEGATE_SECRET_DB" in local_cli(*CHECK, expected_status=2).stderr


PIPELINE = """
pipelines:
  gate:
    trigger: { schedule: { cron: "0 6 * * *", covers: previous_day } }
    params: { lowest: 0 }
    steps:
      - execute: { connection: db, sql: delete from sales }
      - id: arrived
        ready: { connection: db, table: sales, rules: [row_count: { min: 9 }] }
      - id: amounts
        check:
          connection: db
          table: sales
          where: sold_on = {{ date }}
          samples: "off"
          rules: [range: { column: amount, from: "{{ params.lowest }}" }, row_count: { usual: { within: 5% } }]
      - id: each
        for_each: { items: [sales, absent], check: { connection: db, table: "{{ item }}", rules: [row_count] } }
      - id: totals
        query: { connection: db, sql: select 1 as one, save: { to: "s3://lake/totals/" } }
"""


def test_a_pipeline_runs_only_its_table_checks(postgres_cli, database):
    write_pipeline_file(postgres_cli, {"type": "postgres"}, PIPELINE)
    command = ["check", "--pipeline", "gate", "--date", "2027-01-31"]

    report = postgres_cli.run_json(*command, "--samples", expected_status=2)

    verdicts = {check["step"]: check["verdict"] for check in report["checks"]}
    assert verdicts == {"amounts": "fail", "each[sales]": "pass", "each[absent]": "error"}
    assert "-77" not in json.dumps(report)
    assert postgres_cli.run_json(*command, "--step", "amounts", "--param", "lowest=-99")["verdict"] == "warn"
    assert postgres_cli.run_json(*command, "--step", "arrived", expected_status=1)["verdict"] == "fail"
    assert "amounts" in postgres_cli(*command, "--step", "totals", expected_status=2).stderr
    assert database.execute("select count(*) from sales") == [(3,)]


def test_doctor_checks_tables_without_aws_and_names_what_it_skips(postgres_cli):
    write_pipeline_file(postgres_cli, {"type": "postgres"}, PIPELINE)

    states = {entry["subject"]: entry["state"] for entry in postgres_cli.run_json("doctor", expected_status=1)}

    expected = {
        "AWS": "advice",
        "connection db": "ok",
        "gate: amounts": "ok",
        "gate: each": "problem",
        "gate: totals": "advice",
    }
    assert {subject: states[subject] for subject in expected} == expected
