"""Writes an Iceberg table's rows to standard output. It runs in the environment that has pyiceberg and DuckDB."""

import argparse
import json
import math
import sys
import sysconfig
from pathlib import Path

import pyarrow as pa

ACCESS_KEY = "test"
REGION = "us-east-1"


def read_with_pyiceberg(options: argparse.Namespace) -> pa.Table:
    from pyiceberg.catalog.rest import RestCatalog

    properties = {
        "uri": options.url,
        "warehouse": options.warehouse,
        "token": options.token,
        "s3.endpoint": options.s3_endpoint,
        "s3.access-key-id": ACCESS_KEY,
        "s3.secret-access-key": ACCESS_KEY,
        "s3.region": REGION,
    }
    table = RestCatalog("lake", **properties).load_table((*options.namespace.split("."), options.table))
    return table.scan(snapshot_id=options.snapshot_id).to_arrow()


def read_with_duckdb(options: argparse.Namespace) -> pa.Table:
    import duckdb

    database = duckdb.connect(config={"autoinstall_known_extensions": False, "autoload_known_extensions": False})
    for name in ("httpfs", "avro", "iceberg"):
        (file,) = Path(sysconfig.get_path("purelib")).glob(f"duckdb_extension_{name}/extensions/*/*.duckdb_extension")
        database.load_extension(str(file))
    database.execute("set TimeZone = 'UTC'")
    endpoint = _quote(options.s3_endpoint.removeprefix("http://"), "'")
    database.execute(
        f"create secret (type s3, key_id '{ACCESS_KEY}', secret '{ACCESS_KEY}', region '{REGION}', "
        f"endpoint {endpoint}, url_style 'path', use_ssl false)"
    )
    warehouse, url, token = (_quote(text, "'") for text in (options.warehouse, options.url, options.token))
    database.execute(
        f"attach {warehouse} as lake (type iceberg, endpoint {url}, token {token}, access_delegation_mode 'none')"
    )
    namespace = ".".join(_quote(name, '"') for name in ("lake", options.namespace))
    if options.query:
        database.execute(f"use {namespace}")
        return database.sql(options.query).to_arrow_table()
    table = f"{namespace}.{_quote(options.table, '"')}"
    version = "" if options.snapshot_id is None else f"at (version => {options.snapshot_id})"
    return database.sql(f"select {options.select} from {table} {version}").to_arrow_table()


def _quote(text: str, mark: str) -> str:
    return mark + text.replace(mark, mark * 2) + mark


def _convert_to_json(value: object) -> object:
    """Bytes become hexadecimal, and any other value without a JSON form becomes its `str`."""
    match value:
        case dict():
            return {key: _convert_to_json(item) for key, item in value.items()}
        case list() | tuple():
            return [_convert_to_json(item) for item in value]
        case bytes():
            return value.hex()
        case float() if not math.isfinite(value):
            return str(value)
        case None | int() | float():
            return value
    return str(value)


def main() -> None:
    readers = {"pyiceberg": read_with_pyiceberg, "duckdb": read_with_duckdb}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reader", choices=readers)
    parser.add_argument("namespace", help="dots separate its levels")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("table", nargs="?")
    source.add_argument("--query", help="for duckdb: a SELECT on the tables of the namespace")
    for option in ("--url", "--warehouse", "--token", "--s3-endpoint"):
        parser.add_argument(option, required=True)
    parser.add_argument("--snapshot-id", type=int)
    parser.add_argument("--select", default="*", help="DuckDB's select list")
    parser.add_argument(
        "--format", choices=("json", "arrow"), default="json", help="an array of objects, or IPC stream"
    )
    options = parser.parse_args()
    table = readers[options.reader](options)
    if options.format == "json":
        json.dump(_convert_to_json(table.to_pylist()), sys.stdout)
    else:
        with pa.ipc.new_stream(sys.stdout.buffer, table.schema) as stream:
            stream.write_table(table)


if __name__ == "__main__":
    main()
