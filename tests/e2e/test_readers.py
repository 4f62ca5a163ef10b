"""Common readers get every Postgres type with its value, and the statements of docs/reading.md read an archive."""

import base64
import csv
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path
from typing import Any
from unittest.mock import ANY

import duckdb
import fastparquet
import pandas
import polars
import pyarrow.csv
import pyarrow.parquet
import pytest
from scenario import Case, declare_pipeline

from stack import Stack, environment, paths
from stack.aws import Aws
from stack.cli import Cli
from stack.deployment import generate_unique_name
from stack.spark import PYTHONS, Spark, start_spark
from stack.trino import ARCHIVE_PROPERTIES

pytest_plugins = "scenario.fixtures"

Rows = Sequence[Sequence[Any]]
Export = Callable[[str, str], Path]

UUID = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
# A Postgres value, the type that Spark gives it and the value that Spark reads.
TYPED: list[tuple[str, str, object]] = [
    ("true", "boolean", True),
    ("(-32768)::int2", "smallint", -32768),
    ("2147483647::int4", "int", 2147483647),
    ("9223372036854775807::int8", "bigint", 9223372036854775807),
    ("1.5::float4", "float", 1.5),
    ("'-Infinity'::float8", "double", float("-inf")),
    ("(-123456.78)::numeric(8, 2)", "decimal(8,2)", Decimal("-123456.78")),
    (f"{'9' * 28}.{'1' * 10}::numeric(38, 10)", "decimal(38,10)", Decimal(f"{'9' * 28}.{'1' * 10}")),
    ("'\\x00ff'::bytea", "binary", b"\x00\xff"),
    ("12345678901234.5::numeric(18, 1)", "decimal(18,1)", Decimal("12345678901234.5")),
    ("date '2025-03-01'", "date", date(2025, 3, 1)),
    ("date '0001-01-01'", "date", date(1, 1, 1)),
    ("date '9999-12-31'", "date", date(9999, 12, 31)),
    ("timestamp '1500-03-01 10:00:00'", "timestamp_ntz", datetime(1500, 3, 1, 10)),
    ("timestamptz '1500-03-01 10:00:00+00'", "timestamp", datetime(1500, 3, 1, 10, tzinfo=UTC)),
    ("timestamp '2025-03-01 10:00:00.000001'", "timestamp_ntz", datetime(2025, 3, 1, 10, 0, 0, 1)),
    ("timestamptz '2025-03-01 12:00:00.000001+02'", "timestamp", datetime(2025, 3, 1, 10, 0, 0, 1, UTC)),
    ("'{NULL,1}'::int4[]", "array<int>", [None, 1]),
    ("'{}'::text[]", "array<string>", []),
    ("'{1.25}'::numeric(5, 2)[]", "array<decimal(5,2)>", [Decimal("1.25")]),
    (f"array['{UUID}'::uuid]", "array<string>", [UUID]),
    ("'{happy}'::mood[]", "array<string>", ["happy"]),
    ("7::positive", "int", 7),
]
# Some reader has no exact type for each of these, so the file has their Postgres text.
TEXTUAL = {
    "text": 'é "日本"',
    "varchar(5)": "abc",
    "char(5)": "abc  ",
    "name": "abc",
    "numeric": "0.000000000000000000000000000001",
    "numeric(50, 0)": "1" + "0" * 45,
    "uuid": UUID,
    "json": '{"n":  1.10}',
    "jsonb": '{"n": 12345678901234567890.123456789}',
    "jsonpath": '$."a"',
    "xml": "<a/>",
    "mood": "happy",
    "pair": "(1,x)",
    "time": "23:59:59.999999",
    "timetz": "10:00:00+02",
    "interval": "-1 mons +2 days 00:00:00.000001",
    "money": "$1.25",
    "bit(3)": "101",
    "varbit": "1",
    "inet": "192.0.2.1",
    "cidr": "192.0.2.0/24",
    "macaddr": "08:00:2b:01:02:03",
    "macaddr8": "08:00:2b:01:02:03:04:05",
    "point": "(1,2)",
    "line": "{1,2,3}",
    "lseg": "[(0,0),(1,1)]",
    "box": "(1,1),(0,0)",
    "path": "[(0,0),(1,1)]",
    "polygon": "((0,0),(1,1),(1,0))",
    "circle": "<(0,0),1>",
    "tsvector": "'a' 'b'",
    "tsquery": "'a' & 'b'",
    "int4range": "[1,5)",
    "daterange": "[2025-01-01,2025-02-01)",
    "int4multirange": "{[1,3),[5,7)}",
    "pg_lsn": "16/B374D848",
}
CASES = TYPED + [(f"$text${text}$text$::{kind}", "string", text) for kind, text in TEXTUAL.items()]
EXPECTED = {literal: value for literal, _, value in CASES}
TRINO_TYPES = {"string": "varchar", "float": "real", "binary": "varbinary", "timestamp_ntz": "timestamp(6)"}

# More than a row group. `bucket` and `rank` begin with repeats, and then outgrow a dictionary page.
SERIES_ROWS = 140_000
SERIES = f"""
    select n as id, timestamp '2025-01-01' + n * interval '1.000001 s' as at, md5(n::text) as hash,
        md5(greatest(n, 5000)::text) as bucket, greatest(n, 5000) as rank, nullif(n % 7, 0) as small,
        case when n = 5 then 'NaN'::float8 else n % 3 end as ratio
    from generate_series(1::bigint, {SERIES_ROWS}) n"""


@pytest.fixture(scope="module")
def export(stack: Stack, aws: Aws, tmp_path_factory: pytest.TempPathFactory) -> Export:
    """`export(select, name)` exports the result of `select` to the file `name`, alone in its directory."""
    database = stack.postgres.create_database(generate_unique_name("db"))
    database.execute("""
        create type mood as enum ('happy');
        create type pair as (n int, label text);
        create domain positive as int check (value > 0)""")

    def export(select: str, name: str) -> Path:
        database.execute(f"drop table if exists source; create table source as {select}")
        cli = Cli(tmp_path_factory.mktemp("export"), environment.build_aws_env(aws.url))
        cli("export", f"{database.url}?sslrootcert={database.ca_file}", "source", name)
        return cli.cwd / name

    return export


@pytest.fixture(scope="module")
def every_type(export: Export) -> Path:
    """A row with the values of CASES, and a row of NULLs."""
    columns = ", ".join(f"{literal} as c{index}" for index, literal in enumerate(EXPECTED))
    return export(f"select {columns}; insert into source default values", "every_type.parquet")


@pytest.fixture(scope="module")
def series(export: Export) -> Path:
    return export(SERIES, "series.parquet")


@pytest.fixture(scope="module", params=PYTHONS)
def spark(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Spark]:
    with start_spark(request.param, tmp_path_factory.mktemp("spark")) as spark:
        yield spark


def drop_time_zone(value: object) -> object:
    return value.replace(tzinfo=None) if isinstance(value, datetime) else value


def assert_every_type(rows: Rows, convert_expected: Callable[[Any], object] = lambda value: value) -> None:
    values, nulls = rows
    expected = {literal: convert_expected(value) for literal, value in EXPECTED.items()}
    assert dict(zip(EXPECTED, values, strict=True)) == expected
    assert set(nulls) == {None}


def list_arrow_rows(table: pyarrow.Table) -> Rows:
    return [list(row.values()) for row in table.to_pylist()]


def query_duckdb(statement: str) -> pyarrow.Table:
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        return connection.execute("SET TimeZone = 'UTC'").execute(statement).to_arrow_table()


def test_pyarrow_reads_every_type(every_type: Path) -> None:
    assert_every_type(list_arrow_rows(pyarrow.parquet.read_table(every_type)))


def test_duckdb_reads_every_type(every_type: Path) -> None:
    assert_every_type(list_arrow_rows(query_duckdb(f"FROM '{every_type}'")))


def test_polars_reads_every_type(every_type: Path) -> None:
    assert_every_type(polars.read_parquet(every_type).rows())


def test_spark_reads_every_type(every_type: Path, spark: Spark) -> None:
    types, rows = spark.execute_typed(f"SELECT * FROM parquet.`{every_type}`")
    assert list(types.values()) == [spark_type for _, spark_type, _ in CASES]
    assert_every_type(rows, drop_time_zone)


def test_fastparquet_reads_every_type(every_type: Path) -> None:
    def convert_expected(value: object) -> object:
        match value:
            case Decimal():
                return pytest.approx(float(value))
            case list():
                return [convert_expected(item) for item in value]
            case datetime():
                return drop_time_zone(value)
            case date():
                # It converts a date to nanoseconds, which overflow.
                return pandas.Timestamp(value) if 1677 < value.year < 2262 else ANY
        return value

    with every_type.open("rb") as file:
        frame = fastparquet.ParquetFile(file).to_pandas()
    assert_every_type(frame.astype(object).where(frame.notna(), None).values.tolist(), convert_expected)


def test_trino_reads_every_type(every_type: Path, stack: Stack) -> None:
    def convert_type(spark_type: str) -> str:
        if item := re.fullmatch("array<(.*)>", spark_type):
            return f"array({convert_type(item[1])})"
        return "timestamp(6)" if spark_type == "timestamp" else TRINO_TYPES.get(spark_type, spark_type)

    def format_json_value(value: object) -> object:
        match value:
            case datetime():
                return value.replace(tzinfo=None).isoformat(" ", "microseconds")
            case date() | Decimal():
                return str(value)
            case bytes():
                return base64.b64encode(value).decode()
            case float() if math.isinf(value):
                return json.dumps(value)
            case list():
                return [format_json_value(item) for item in value]
        return value

    schema = f"hive.{generate_schema_name()}"
    columns = ", ".join(f"c{index} {convert_type(spark_type)}" for index, (_, spark_type, _) in enumerate(CASES))
    location = every_type.parent.as_uri()
    stack.trino.execute(f"CREATE SCHEMA {schema}")
    stack.trino.execute(
        f"CREATE TABLE {schema}.t ({columns}) WITH (external_location = '{location}', format = 'PARQUET')"
    )
    assert_every_type(stack.trino.execute(f"SELECT * FROM {schema}.t ORDER BY c0"), format_json_value)


def generate_schema_name() -> str:
    return generate_unique_name("lake").replace("-", "_")


def test_fastparquet_reads_many_pages_as_pyarrow_does(series: Path) -> None:
    expected = pyarrow.parquet.read_table(series).to_pandas()
    with series.open("rb") as file:
        frame = fastparquet.ParquetFile(file).to_pandas()
    assert (len(frame), frame["at"].iloc[-1]) == (SERIES_ROWS, datetime(2025, 1, 2, 14, 53, 20, 140_000))
    pandas.testing.assert_frame_equal(frame.astype(expected.dtypes), expected)


def test_files_have_only_plain_and_dictionary_encodings(every_type: Path, series: Path) -> None:
    encodings = query_duckdb(f"SELECT encodings FROM parquet_metadata(['{every_type}', '{series}'])")["encodings"]
    # RLE is the encoding of the definition and repetition levels.
    assert set(encodings.to_pylist()) == {"PLAIN, RLE", "PLAIN, RLE, RLE_DICTIONARY"}


def test_a_filter_finds_nan(series: Path, spark: Spark) -> None:
    assert spark.execute(f"SELECT id FROM parquet.`{series}` WHERE ratio > 100") == [(5,)]
    assert list_arrow_rows(query_duckdb(f"SELECT id FROM '{series}' WHERE ratio > 100")) == [[5]]
    assert polars.scan_parquet(series).filter(polars.col("ratio") > 100).select("id").collect().rows() == [(5,)]


def test_export_keeps_source_types(export: Export) -> None:
    file = export("select 1::numeric as amount, interval '1 day' as span, 'a'::varchar(5) as code", "a.parquet")
    source = {b"lakegate:source": b"postgres"}
    locales = {b"lakegate:locale": b"ascii", b"lakegate:database_locale": b"ascii"}
    assert [field.metadata for field in pyarrow.parquet.read_schema(file)] == [
        source | {b"lakegate:source_type": b"numeric", b"lakegate:type": b'"decimal"'},
        source | {b"lakegate:source_type": b"interval", b"lakegate:text_type": b"interval"},
        source | locales | {b"lakegate:source_type": b"varchar(5)"},
    ]


@pytest.mark.parametrize(
    ("name", "condition", "expected"),
    [
        ("film.csv", "true", 'id,title\n1,"a,b"\n'),
        ("FILM.CSV", "false", "id,title\n"),
        ("film.jsonl", "true", '{"id":1,"title":"a,b"}\n'),
    ],
)
def test_export_writes_the_format_of_the_extension(export: Export, name: str, condition: str, expected: str) -> None:
    assert export(f"select 1 as id, 'a,b' as title where {condition}", name).read_text() == expected


@pytest.mark.parametrize("name", ["film", "film.xlsx", "film.csv.gz"])
def test_export_rejects_an_unknown_extension(cli: Cli, stack: Stack, name: str) -> None:
    result = cli("export", stack.postgres.url, "film", name, expected_status=2)
    assert name in result.stderr and ".parquet, .csv or .jsonl" in result.stderr
    assert not list(cli.cwd.iterdir())


def test_every_row_of_a_one_column_csv_reads_back(export: Export, spark: Spark) -> None:
    file = export("select unnest(array[null, 'x', ' ', null]) as a", "a.csv")
    spark.execute(f"CREATE TEMPORARY VIEW one_column USING csv OPTIONS (path '{file}', header 'true')")
    row_counts = {
        "csv": len(list(csv.DictReader(file.read_text().splitlines()))),
        "pandas": len(pandas.read_csv(file)),
        "pyarrow": len(pyarrow.csv.read_csv(file)),
        "polars": len(polars.read_csv(file)),
        "duckdb": len(query_duckdb(f"FROM '{file}'")),
        "spark": len(spark.execute("SELECT * FROM one_column")),
    }
    assert row_counts == dict.fromkeys(row_counts, 4)


# docs/reading.md

ARCHIVE = "steps: [archive: {to: $lake/orders/}]"
PAGE = paths.REPOSITORY / "docs/reading.md"


def extract_code_block(heading: str, language: str) -> str:
    section = PAGE.read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    (block,) = re.findall(f"```{language}\n(.*?)```", section, re.DOTALL)
    return str(block)


def assert_statements_read_archive(case: Case, directory: Path, heading: str, execute: Callable[[str], Rows]) -> None:
    """Archives two runs of the page's table, and runs the SQL under `heading` on a copy in `directory`."""
    (create_table,) = re.findall("create table orders .*", PAGE.read_text())
    case.execute_sql(create_table.replace("orders", "$case"))
    for order_id in (1, 2):
        case.execute_sql(f"insert into $case values ({order_id}, 12.5, 'paid', '2027-01-31 12:00:00.000001+02')")
        case.poll_and_wait()
    files = case.read_lake_files()
    for key, content in files.items():
        (directory / key).parent.mkdir(parents=True, exist_ok=True)
        (directory / key).write_bytes(content)

    script = extract_code_block(heading, "sql").replace("s3://my-lake", directory.as_uri())
    *_, rows = [execute(statement) for statement in script.split(";") if statement.strip()]

    dates = sorted(key.split("/")[1].removeprefix("dt=") for key in files if key.endswith(".parquet"))
    assert sorted([str(drop_time_zone(value)) for value in row] for row in rows) == [
        [str(order_id), "12.50", "paid", "2027-01-31 10:00:00.000001", day]
        for order_id, day in zip((1, 2), dates, strict=True)
    ]


@declare_pipeline(ARCHIVE, new_rows=True)
def test_documented_statements_on_trino(case: Case, tmp_path: Path, stack: Stack) -> None:
    assert dict(line.split("=") for line in extract_code_block("Trino", "properties").split()) == ARCHIVE_PROPERTIES
    schema = generate_schema_name()

    def execute(statement: str) -> Rows:
        return stack.trino.execute(re.sub(r"(?<=[.'])lake\b", schema, statement))

    assert_statements_read_archive(case, tmp_path, "Trino", execute)


@declare_pipeline(ARCHIVE, new_rows=True)
def test_documented_statements_on_spark(case: Case, tmp_path: Path, spark: Spark) -> None:
    assert_statements_read_archive(case, tmp_path, "Spark", spark.execute)


@declare_pipeline(ARCHIVE, new_rows=True)
def test_documented_statements_on_duckdb(case: Case, tmp_path: Path) -> None:
    assert_statements_read_archive(case, tmp_path, "DuckDB", lambda sql: list_arrow_rows(query_duckdb(sql)))
