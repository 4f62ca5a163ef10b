"""`lakegate check` reads a directory, a glob or an S3 prefix as one table."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

RULES = """
- row_count
- duplicates: { columns: [id] }
- nulls: { column: price }
- range: { column: price, from: 0 }
- failed_rows: { condition: "dt = date '2027-01-31'" }
"""
# The later files have their columns in another order, a wider `id`, and a new column.
TABLES = {
    "dt=2027-01-30/a/part-0": pa.table({"id": pa.array([1, 2], pa.int32()), "note": ["x", "y"]}),
    "dt=2027-01-31/b/part-0": pa.table({"note": ["z"], "price": [1.5], "id": [2**40]}),
    "dt=2027-01-31/b/part-1": pa.table({"note": ["v", "w"], "price": [3.0, -2.0], "id": [2, 4]}),
}
EXPECTED_VALUES = [5, 1, 2, 1, 3]


def encode_table(table, extension):
    if extension == "parquet":
        pq.write_table(table, buffer := io.BytesIO())
        return buffer.getvalue()
    if extension == "jsonl":
        return "".join(f"{json.dumps(row)}\n" for row in table.to_pylist()).encode()
    lines = [table.column_names, *(row.values() for row in table.to_pylist())]
    return "".join(",".join(map(str, line)) + "\n" for line in lines).encode()


def build_archive(extension):
    files = {f"orders/{name}.{extension}": encode_table(table, extension) for name, table in TABLES.items()}
    return files | {"orders/dt=2027-01-30/a/_SUCCESS": b"", "orders/.crc": b"\0", "orders_old/x.csv": b"id\n1\n"}


def write_files(cli, files):
    for name, content in (files | {"rules.yaml": RULES.encode()}).items():
        (cli.cwd / name).parent.mkdir(parents=True, exist_ok=True)
        (cli.cwd / name).write_bytes(content)


def check_sources(cli, *arguments):
    return cli.run_json("check", "--rules", "rules.yaml", "--samples", *arguments, expected_status=1)["rules"]


@pytest.mark.parametrize("extension", ["parquet", "csv", "jsonl"])
def test_every_way_to_name_an_archive_gives_the_same_measures(cli, aws, bucket, extension):
    write_files(cli, files := build_archive(extension))
    for key, content in files.items():
        aws.s3.put_object(Bucket=bucket, Key=key, Body=content)

    for sources in [
        ["orders"],
        ["./orders/", "orders/dt=2027-01-31"],
        [f"orders/**/*.{extension}"],
        ["orders/dt=*"],
        [f"s3://{bucket}/orders"],
        [f"s3://{bucket}/orders/*/*/part-*"],
    ]:
        rules = check_sources(cli, *sources)
        assert [rule["value"] for rule in rules] == EXPECTED_VALUES, sources
        assert [sample["id"] for sample in rules[1]["samples"]] == [2, 2]
        (sample,) = rules[3]["samples"]
        assert sample["(file)"].endswith(f"b/part-1.{extension}") and (sample["(row)"], sample["price"]) == (2, -2)

    filtered = check_sources(cli, "orders", "--where", "dt = {{ date }} and note <> 'v'", "--date", "2027-01-31")
    assert [rule["value"] for rule in filtered] == [2, 0, 0, 1, 2]


@pytest.mark.parametrize("extension", ["parquet", "csv"])
def test_many_small_files_keep_their_rows_and_partitions(cli, extension):
    tables = {
        day: pa.table({"id": [day, day + 50], "price": [1.5, -1.0 if day == 28 else 2.0]}) for day in range(1, 32)
    }
    files = {f"orders/dt=2027-01-{day:02}/{copy}.{extension}": table for day, table in tables.items() for copy in "ab"}
    write_files(cli, {name: encode_table(table, extension) for name, table in files.items()})

    rules = check_sources(cli, "orders")

    assert [rule["value"] for rule in rules] == [124, 62, 0, 2, 4]
    assert rules[3]["samples"][0] == {"(file)": f"orders/dt=2027-01-28/a.{extension}", "(row)": 2, "price": -1}


def test_orphans_refer_to_a_directory_beside_the_data(cli):
    write_files(cli, {f"lake/{name}": content for name, content in build_archive("parquet").items()})
    (cli.cwd / "lake/sales.csv").write_text("order_id,note\n4,a\n,b\n7,c\n")
    (cli.cwd / "rules.yaml").write_text("- orphans: { column: order_id, references: { table: orders, column: id } }")

    (rule,) = check_sources(cli, "lake/sales.csv")

    assert (rule["value"], rule["samples"]) == (1, [{"(row)": 3, "order_id": 7}])


@pytest.mark.parametrize(
    ("extension", "name", "content", "expected"),
    [
        ("parquet", "x.csv", b"id\n1\n", "different extensions"),
        ("parquet", "x.parquet", encode_table(pa.table({"id": ["1"]}), "parquet"), "`id` has the type"),
        ("parquet", "x.parquet", encode_table(pa.table({"id": [1]}), "parquet")[:-9], "orders/x.parquet"),
        ("parquet", "_delta_log/0.json", b"{}", "deleted rows"),
        ("csv", "x.csv", b"id,price\n1,2\n3\n", "orders/x.csv: line 3"),
        ("csv", "x.csv", b"id,price\n1,2\n3,$5\n", "line 3 of orders/x.csv"),
        ("csv", "x.csv", b"id,PRICE\n1,-2\n", "differ only in case"),
        ("jsonl", "x.jsonl", b'{"id": 1, "PRICE": -2}\n', "differ only in case"),
        ("parquet", "x.parquet", encode_table(pa.table({"id": [1], "PRICE": [-2.0]}), "parquet"), "only in case"),
        ("csv", "x.csv", b"8,-2\n9,-3\n", "no column in common"),
    ],
    ids=[
        "mixed",
        "retyped",
        "truncated",
        "delta",
        "short_row",
        "ambiguous",
        "csv_case",
        "jsonl_case",
        "parquet_case",
        "no_header",
    ],
)
def test_a_file_that_does_not_fit_is_named(cli, extension, name, content, expected):
    write_files(cli, build_archive(extension) | {f"orders/{name}": content})

    assert expected in cli("check", "orders", "--rules", "rules.yaml", expected_status=2).stderr


def test_a_source_without_files_is_an_error_even_if_empty_is_allowed(cli, bucket):
    write_files(cli, {"empty/_SUCCESS": b""})

    for source in ["empty", "absent/*.csv", f"s3://{bucket}/absent/"]:
        result = cli("check", source, "--rules", "rules.yaml", "--allow-empty", expected_status=2)
        assert "has no data files" in result.stderr


@pytest.mark.parametrize("extension", ["parquet", "csv", "jsonl"])
def test_a_column_that_a_file_lacks_is_noted_and_breaches_schema(cli, extension):
    write_files(cli, build_archive(extension))
    (cli.cwd / "rules.yaml").write_text("- schema: { columns: { id: integer, price: float } }")

    report = cli.run_json("check", "orders", "--rules", "rules.yaml", expected_status=1)

    (note,) = report["notes"]
    assert report["rules"][0]["value"] == 1 and "`price` is NULL in 1 of 3 files" in note


@pytest.mark.parametrize("rule", ["range: { column: v, from: 0 }", "failed_rows: { condition: v > 3 }"])
def test_an_error_quotes_a_value_only_with_samples(cli, rule):
    write_files(cli, {"x.csv": b"v\n1\n2\n$98765\n"})
    (cli.cwd / "rules.yaml").write_text(f"- {rule}")
    command = ["check", "x.csv", "--rules", "rules.yaml", "--format", "markdown"]

    withheld = cli(*command, expected_status=2)

    assert "line 4" in withheld.stdout and "98765" not in withheld.stdout + withheld.stderr
    assert "98765" in cli(*command, "--samples", expected_status=2).stdout
