"""`lakegate rules suggest` on each engine and file format: its rules pass on growth, and catch planted faults."""

import csv
import json
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import jwt
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from test_other_writers import SCALARS

from stack import Stack, web
from stack.cli import Cli
from stack.deployment import generate_unique_name
from stack.postgres import Database
from stack.waiting import wait_until
from standins.client import Tenant
from standins.google.oauth import AUDIENCE

ROW_COUNT = 600
STATUSES = ["NO", "it's {{ x }}", "paid"]
PRIVATE_TEXTS = ["example.com", "correcthorse", "2027-"]
EXPECTED_BREACHES = {"duplicates(id)", "nulls(email)", "allowed(status)", "range(amount)"}


def suggest_rules(cli: Cli, *source: str) -> str:
    text = cli("rules", "suggest", *source).stdout
    (cli.cwd / "rules.yaml").write_text(text)
    return text


def list_breaches(cli: Cli, *source: str) -> set[str]:
    report = cli.run_json("check", *source, "--rules", "rules.yaml", expected_status=None)
    assert "rules" in report, report
    return {rule["name"] for rule in report["rules"] if rule["verdict"] != "pass"}


def list_rules(text: str, measure: str) -> list[dict[str, Any]]:
    return [rule[measure] for rule in yaml.safe_load(text) if measure in rule]


def add_secret(cli: Cli, connection: dict[str, str], secret: object) -> Cli:
    """A CLI that knows the connection `db`."""
    pipelines = {"p": {"steps": [{"query": {"connection": "db", "sql": "select 1"}}]}}
    document = {"version": 1, "name": "shop", "connections": {"db": connection | {"secret": "db"}}}
    (cli.cwd / "lakegate.yaml").write_text(json.dumps(document | {"pipelines": pipelines}))
    return replace(cli, env={**cli.env, "LAKEGATE_SECRET_DB": json.dumps(secret)})


def generate_orders(row_count: int) -> list[dict[str, Any]]:
    return [
        {
            "id": n,
            "status": STATUSES[n % 3],
            "amount": n * 1.5,
            "email": f"u{n % 2}@example.com",
            "password": ["correcthorse", "batterystaple"][n % 2],
            "day": date(2027, 1, 1) + timedelta(n // 200),
            'a "b": {{ c }}': n % 2 == 0,
        }
        for n in range(1, row_count + 1)
    ]


def write_rows(path: Path, rows: list[dict[str, Any]]) -> None:
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist([row | {"tags": [{"a": 1}]} for row in rows]), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row | {"tags": [{"a": 1}]}, default=str) + "\n" for row in rows))
    else:
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, [*rows[0], "ambiguous"], restval="01/02/2027")
            writer.writeheader()
            writer.writerows(rows)


@pytest.mark.parametrize("name", ["orders.parquet", "orders.csv", "orders.jsonl"])
def test_file_rules_pass_on_growth_and_catch_faults(cli: Cli, name: str) -> None:
    write_rows(cli.cwd / name, generate_orders(ROW_COUNT))
    text = suggest_rules(cli, name)
    assert not [private for private in PRIVATE_TEXTS if private in text], text
    rows = generate_orders(2 * ROW_COUNT)
    write_rows(cli.cwd / name, rows)
    assert list_breaches(cli, name) == set()
    write_rows(cli.cwd / name, [*rows, rows[0] | {"status": "void", "amount": -1.5, "email": None}])
    assert list_breaches(cli, name) == EXPECTED_BREACHES


def test_values_after_the_sample_are_counted(cli: Cli) -> None:
    rows = [{"status": ["new", "paid"][n % 2], "kind": ["a", "b"][n % 2]} for n in range(12_000)]
    rows += [{"status": "void", "kind": f"{chr(99 + n % 20)}{chr(99 + n // 20)}"} for n in range(100)]
    write_rows(cli.cwd / "t.parquet", rows)
    text = suggest_rules(cli, "t.parquet")
    assert list_rules(text, "allowed") == [{"column": "status", "values": ["new", "paid", "void"]}]


@pytest.mark.parametrize("content", ["", "a,b\n"])
def test_empty_file_gets_rules_that_allow_it(cli: Cli, content: str) -> None:
    (cli.cwd / "t.csv").write_text(content)
    assert "--allow-empty" in suggest_rules(cli, "t.csv")
    cli("check", "t.csv", "--rules", "rules.yaml", "--allow-empty")


def open_engine(engine: str, cli: Cli, stack: Stack, tenant: Tenant) -> tuple[Cli, str, Callable[[str], object]]:
    """Returns a CLI with the connection `db`, the prefix of table names, and a function that runs a statement."""
    if engine == "postgres":
        database = stack.postgres.create_database(generate_unique_name("db"))
        return add_secret(cli, {"type": "postgres"}, database.secret), "", database.execute
    if engine == "trino":
        schema = f"memory.{generate_unique_name().replace('-', '_')}"
        stack.trino.execute(f"CREATE SCHEMA {schema}")
        return add_secret(cli, {"type": "trino"}, stack.trino.secret), f"{schema}.", stack.trino.execute
    tenant.update_settings(spark=True, zetasql=True)
    fakes_url = stack.get_url("standins")
    if engine == "databricks":
        secret = tenant.addresses["databricks"]

        def run_statement(statement: str) -> None:
            url, headers = f"{fakes_url}/api/2.0/sql/statements", {"Authorization": f"Bearer {secret['token']}"}
            body = {"warehouse_id": "abc123", "disposition": "EXTERNAL_LINKS", "format": "ARROW_STREAM"}
            web.request_json("POST", url, body | {"statement": statement, "wait_timeout": "50s"}, headers=headers)

        return add_secret(cli, {"type": "databricks", "warehouse": "abc123"}, secret), "", run_statement

    key = json.loads(stack.credentials.gcp_key.read_text()) | {
        "token_uri": f"{fakes_url}/oauth2/shared/token",
        "endpoints": dict.fromkeys(["bigquery", "dataproc", "sts", "storage"], fakes_url),
    }

    def run_job(statement: str) -> None:
        now = int(time.time())
        claims = {"iss": key["client_email"], "scope": "bigquery", "aud": AUDIENCE, "iat": now, "exp": now + 600}
        assertion = jwt.encode(claims, jwt.Key.load(key["private_key"], "RS256"), "RS256")
        form = {"grant_type": "urn:ietf:params:oauth:grant-type:jwt-bearer", "assertion": assertion}
        headers = {"Authorization": f"Bearer {web.request_json('POST', key['token_uri'], data=form)['access_token']}"}
        body = {"jobReference": {"jobId": "setup"}, "configuration": {"query": {"query": statement}}}
        web.request_json("POST", f"{fakes_url}/bigquery/v2/projects/{tenant.name}/jobs", body, headers=headers)

    return add_secret(cli, {"type": "gcp", "project": tenant.name}, key), "analytics.", run_job


def render_orders(engine: str, row_count: int) -> str:
    numbers, text_type = {
        "postgres": (f"generate_series(1, {row_count}) AS numbers(n)", "text"),
        "trino": (f"UNNEST(sequence(1, {row_count})) AS numbers(n)", "varchar"),
        "databricks": (f"(SELECT id + 1 AS n FROM range({row_count}))", "string"),
        "bigquery": (f"UNNEST(GENERATE_ARRAY(1, {row_count})) AS n", "string"),
    }[engine]
    status = "CASE mod(n, 3) WHEN 0 THEN 'NO' WHEN 1 THEN '{{ x }}' ELSE 'paid' END"
    return (
        f"SELECT n AS id, CAST({status} AS {text_type}) AS status, n * 1.5 AS amount, mod(n, 2) AS is_gift, "
        f"concat(CAST(mod(n, 2) AS {text_type}), '@example.com') AS email, DATE '2027-01-01' AS day, "
        f"CAST(NULL AS {text_type}) AS orders FROM {numbers}"
    )


@pytest.mark.parametrize("engine", ["postgres", "trino", "databricks", "bigquery"])
def test_table_rules_pass_on_growth_and_catch_faults(cli: Cli, stack: Stack, tenant: Tenant, engine: str) -> None:
    """Databricks is a fake on Spark, and BigQuery a fake on ZetaSQL."""
    cli, prefix, execute = open_engine(engine, cli, stack, tenant)
    grown = render_orders(engine, 2 * ROW_COUNT)
    faulty_row = "SELECT 1, 'void', -1.5, 0, NULL, DATE '2027-01-01', NULL"
    execute(f"CREATE TABLE {prefix}orders AS {grown} UNION ALL {faulty_row}")
    source = ["--connection", "db", "--table", f"{prefix}orders"]
    text = suggest_rules(
        cli, *source, "--where", f"amount > 0 and id <= {ROW_COUNT} and day = {{{{ date }}}}", "--date", "2027-01-01"
    )
    assert f"from {ROW_COUNT} rows" in text and not [private for private in PRIVATE_TEXTS if private in text], text
    assert {"column": "is_gift", "values": [0, 1]} in list_rules(text, "allowed")
    assert list_breaches(cli, *source, "--where", "amount > 0") == set()
    assert list_breaches(cli, *source) == EXPECTED_BREACHES


def test_empty_trino_table_gets_its_declared_not_null(cli: Cli, stack: Stack) -> None:
    schema = f"iceberg.{generate_unique_name().replace('-', '_')}"
    stack.trino.execute(f"CREATE SCHEMA {schema}")
    stack.trino.execute(f'CREATE TABLE {schema}.t ("a""b" bigint NOT NULL, c map(varchar, bigint), d uuid, e varchar)')
    cli = add_secret(cli, {"type": "trino"}, stack.trino.secret)
    text = suggest_rules(cli, "--connection", "db", "--table", f"{schema}.t")
    assert list_rules(text, "nulls") == [{"column": 'a"b'}]


CONSTRAINED_TABLES = """
    create type mood as enum ('sad', 'ok', 'unused');
    create function is_fine(int) returns bool language sql return true;
    create table "Stock Items" (shop int, sku text, primary key (shop, sku)) partition by list (shop);
    create table shop_1 partition of "Stock Items" for values in (1);
    create table people (id bigint primary key);
    create table lines (
        n int, part int, shop int, sku text, buyer int, mood mood not null, "Size" varchar(1), quantity int, doc json,
        code text, place point, primary key (n, part) include (sku),
        constraint stock foreign key (shop, sku) references "Stock Items",
        constraint sizes check ("Size" in ('S', 'M', 'L')),
        constraint custom check (is_fine(quantity)),
        constraint clock check (now() > '2000-01-01'));
    create unique index partial on lines (code) where n > 1;
    insert into "Stock Items" values (1, 'a');
    insert into lines select n, 1, 1, 'a', 7, 'ok', 'S', n - 2, '{}' from generate_series(1, 100) n;
    alter table lines add constraint buyers foreign key (buyer) references people not valid;
    alter table lines add constraint positive check (quantity > 0) not valid;
"""


def test_postgres_constraints_become_rules_or_comments(cli: Cli, database: Database) -> None:
    database.execute(CONSTRAINED_TABLES)
    cli, source = add_secret(cli, {"type": "postgres"}, database.secret), ["--connection", "db", "--table", "lines"]
    text = suggest_rules(cli, *source)
    assert list_rules(text, "duplicates") == [{"columns": ["n", "part"]}]
    assert list_rules(text, "allowed") == [{"column": "mood", "values": ["sad", "ok", "unused"]}]
    assert [rule["name"] for rule in list_rules(text, "failed_rows")] == ["sizes"]
    assert [rule["columns"] for rule in list_rules(text, "orphans")] == [["shop", "sku"]]
    for comment in [
        "foreign key `buyers` on `buyer` is violated by 100 of 100 rows",
        "CHECK `positive` on `quantity` is violated by 2 of 100 rows",
        "No rule for the CHECK `custom`",
        "No rule for the CHECK `clock`",
        "No rule for the unique key `partial`",
    ]:
        assert comment in text, text
    assert list_breaches(cli, *source) == set()
    database.execute("""
        alter table lines drop constraint stock, drop constraint sizes;
        update lines set sku = 'b', "Size" = 'X' where n = 50""")
    assert list_breaches(cli, *source) == {"orphans(shop, sku)", "sizes"}


def test_unreadable_referenced_table_is_a_comment(cli: Cli, database: Database) -> None:
    reader = database.create_role(generate_unique_name("reader"))
    database.execute(f'{CONSTRAINED_TABLES}; grant select on lines to "{reader.user}"')
    text = suggest_rules(add_secret(cli, {"type": "postgres"}, reader.secret), "--connection", "db", "--table", "lines")
    assert "No rule for the foreign key `stock`" in text


def test_widest_postgres_table_takes_three_scans(cli: Cli, database: Database) -> None:
    columns = ", ".join(f"(n % 2)::int2 AS c{index}_type" for index in range(1600))
    database.execute(f"create table wide as select {columns} from generate_series(1, 60) n")
    cli, source = add_secret(cli, {"type": "postgres"}, database.secret), ["--connection", "db", "--table", "wide"]
    assert "Only the first 500 of 1600 columns" in suggest_rules(cli, *source)

    def count_scans() -> int:
        return int(database.execute("select seq_scan from pg_stat_user_tables where relname = 'wide'")[0][0])

    wait_until(lambda: count_scans() >= 3, "the statistics of three scans")
    assert count_scans() == 3
    assert list_breaches(cli, *source) == set()


def test_every_postgres_type_gets_rules_that_pass(cli: Cli, database: Database) -> None:
    values = """'NaN'::float8, 'Infinity'::numeric, 1e40, 1::money, 1::oid, 'a'::"char", 'a'::name, 'a'::char(3),
        (array['Ab', 'aB', 'c'])[n % 3 + 1]::citext, gen_random_uuid(), 'infinity'::date, '-infinity'::timestamp, now(),
        '1:00'::time, '1:00'::timetz, '1 day'::interval, '{}'::json, '{}'::jsonb, '<a/>'::xml, 'a'::bytea, array[1],
        point(1, 2), '::1'::inet, int4range(1, 2), B'1', true, 1::positive, row(1, null)::pair, 'a'::tsvector"""
    database.execute(f"""
        create extension citext; create domain positive as int check (value > 0); create type pair as (a int, b int);
        create table t as select v.* from generate_series(1, 200) n,
            lateral (values ({values})) v""")
    cli, source = add_secret(cli, {"type": "postgres"}, database.secret), ["--connection", "db", "--table", "t"]
    assert len(list_rules(suggest_rules(cli, *source), "nulls")[0]["columns"]) == 29
    assert list_breaches(cli, *source) == set()


def test_every_parquet_type_gets_rules_that_pass(cli: Cli) -> None:
    arrays = [pa.array(values * 30, kind) for kind, values, _ in SCALARS]
    arrays += [pa.nulls(60), pa.array(["a", "b"] * 30).dictionary_encode(), pa.array([{"a": [1]}] * 60)]
    pq.write_table(pa.table(arrays, [f"c{index}_type" for index in range(len(arrays))]), cli.cwd / "t.parquet")
    assert len(list_rules(suggest_rules(cli, "t.parquet"), "nulls")[0]["columns"]) == len(arrays) - 1
    assert list_breaches(cli, "t.parquet") == set()


def test_wide_trino_table_fits_its_queries(cli: Cli, stack: Stack, tenant: Tenant) -> None:
    cli, prefix, execute = open_engine("trino", cli, stack, tenant)
    columns = ", ".join(f"n % 2 AS c{index}_type" for index in range(510))
    execute(f"CREATE TABLE {prefix}wide AS SELECT {columns} FROM UNNEST(sequence(1, 60)) AS numbers(n)")
    text = suggest_rules(cli, "--connection", "db", "--table", f"{prefix}wide")
    assert len(list_rules(text, "allowed")) == 100
