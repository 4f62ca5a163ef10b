"""The Iceberg test infrastructure itself: the fake catalog's strictness, and the three readers on each catalog."""

import time
from typing import Any

import pytest
import requests

from stack import Stack, web
from stack.iceberg import Catalog, GlueCatalog, RestCatalog, S3TablesCatalog

Json = dict[str, Any]

ID = {"id": 1, "name": "id", "type": "long", "required": True}
NAME = {"id": 2, "name": "name", "type": "string", "required": False}


def create_table(catalog: Catalog, fields: list[Json], **options: object) -> Json:
    catalog.create_namespace()
    schema = {"type": "struct", "schema-id": 0, "fields": fields}
    body = {"name": "items", "schema": schema, "stage-create": False, **options}
    return catalog.request_json("POST", f"namespaces/{catalog.namespace}/tables", body)["metadata"]


def commit_updates(catalog: Catalog, updates: list[Json], *requirements: Json) -> Json:
    body = {"requirements": requirements, "updates": updates}
    return catalog.request_json("POST", catalog.get_table_path("items"), body)["metadata"]


def build_append(snapshot_id: int, sequence_number: int) -> list[Json]:
    snapshot = {
        "snapshot-id": snapshot_id,
        "sequence-number": sequence_number,
        "timestamp-ms": int(time.time() * 1000),
        "manifest-list": "s3://unread/list.avro",
        "summary": {"operation": "append"},
    }
    return [
        {"action": "add-snapshot", "snapshot": snapshot},
        {"action": "set-snapshot-ref", "ref-name": "main", "type": "branch", "snapshot-id": snapshot_id},
    ]


def build_schema_change(*fields: Json) -> list[Json]:
    return [
        {"action": "add-schema", "schema": {"type": "struct", "fields": fields}},
        {"action": "set-current-schema", "schema-id": -1},
    ]


def assert_all_readers_return(catalog: Catalog, expected: list[list[Any]], snapshot_id: int | None = None) -> None:
    assert sorted(catalog.read_with_trino("items", snapshot_id)) == expected
    for read_table in (catalog.read_with_pyiceberg, catalog.read_with_duckdb):
        assert sorted(list(row.values()) for row in read_table("items", snapshot_id).to_pylist()) == expected


@pytest.fixture
def catalog(stack: Stack) -> RestCatalog:
    return RestCatalog(stack)


@pytest.mark.parametrize("catalog_class", [RestCatalog, GlueCatalog, S3TablesCatalog])
def test_each_reader_applies_position_deletes(stack: Stack, catalog_class: type[Catalog]) -> None:
    catalog = catalog_class(stack)
    create_table(catalog, [ID, NAME])
    table = catalog.get_trino_name("items")
    stack.trino.execute(f"insert into {table} values (1, 'a'), (2, 'b'), (3, 'c')")
    stack.trino.execute(f"delete from {table} where name = 'b'")

    assert catalog.load_metadata("items")["snapshots"][-1]["summary"]["total-position-deletes"] == "1"
    assert_all_readers_return(catalog, [[1, "a"], [3, "c"]])


def test_trino_creates_optimizes_rolls_back_and_expires(stack: Stack, catalog: RestCatalog) -> None:
    catalog.create_namespace()
    table, execute = catalog.get_trino_name("items"), stack.trino.execute
    execute(f"create table {table} with (partitioning = array['bucket(id, 1)']) as select 1 id, 'a' name")
    first_id = catalog.load_metadata("items")["current-snapshot-id"]
    execute(f"insert into {table} values (2, 'b')")
    execute(f"alter table {table} execute optimize")
    assert catalog.load_metadata("items")["snapshots"][-1]["summary"]["operation"] == "replace"
    assert_all_readers_return(catalog, [[1, "a"]], first_id)

    execute(f"call iceberg_rest.system.rollback_to_snapshot('{catalog.namespace}', 'items', {first_id})")
    execute(f"alter table {table} execute expire_snapshots(retention_threshold => '0s')")
    assert [snapshot["snapshot-id"] for snapshot in catalog.load_metadata("items")["snapshots"]] == [first_id]
    assert catalog.read_with_trino("items") == [[1, "a"]]


def test_create_reassigns_ids(catalog: RestCatalog) -> None:
    tags = {"type": "list", "element-id": 7, "element": "string", "element-required": False}
    spec = {"spec-id": 4, "fields": [{"field-id": 1234, "source-id": 9, "name": "id", "transform": "identity"}]}
    metadata = create_table(catalog, [NAME | {"id": 5, "type": tags}, ID | {"id": 9}], **{"partition-spec": spec})

    assert metadata["schemas"][0]["fields"] == [NAME | {"id": 1, "type": tags | {"element-id": 3}}, ID | {"id": 2}]
    assert metadata["last-column-id"] == 3
    assert metadata["partition-specs"] == [
        {"spec-id": 0, "fields": [{"field-id": 1000, "source-id": 2, "name": "id", "transform": "identity"}]}
    ]


@pytest.mark.parametrize(
    ("updates", "requirements", "expected_error"),
    [
        ([], [{"type": "assert-ref-snapshot-id", "ref": "main", "snapshot-id": None}], "409.*CommitFailedException"),
        ([], [{"type": "assert-current-schema-id", "current-schema-id": 1}], "409.*current-schema-id"),
        ([], [{"type": "assert-create"}], "409.*already exists"),
        (build_append(11, 1), [], "409.*sequence number 1"),
        (build_append(10, 2), [], "400.*Snapshot already exists"),
        (build_append(11, 2)[1:], [], "400.*unknown snapshot"),
        (build_schema_change(ID | {"type": "int"}), [], "400.*long -> int"),
        (build_schema_change(ID, NAME | {"required": True}), [], "400.*optional -> required"),
        (build_schema_change(ID, ID | {"id": 3, "name": "other"}), [], "400.*cannot add required column"),
        (build_schema_change(ID, NAME | {"id": 3, "type": "decimal(39, 0)"}), [], "400.*Invalid precision"),
        (build_schema_change(ID, NAME), [], "400.*none has been added"),
        ([{"action": "remove-schemas", "schema-ids": [0]}], [], "400.*Cannot remove"),
        ([{"action": "remove-partition-specs", "spec-ids": [0]}], [], "400.*Cannot remove"),
        ([{"action": "set-properties", "updates": {}, "removals": []}], [], "400.*removals: Extra inputs"),
        ([{"action": "set-properties", "updates": {"count": 1}}], [], "400.*valid string"),
        ([{"action": "set-properties", "updates": {"format-version": "2"}}], [], "400.*reserved"),
        ([{"action": "set-location", "location": "s3://other/items"}], [], "403.*outside the warehouse"),
    ],
)
def test_an_invalid_commit_changes_nothing(
    catalog: RestCatalog, updates: list[Json], requirements: list[Json], expected_error: str
) -> None:
    create_table(catalog, [ID, NAME])
    before = commit_updates(catalog, build_append(10, 1))
    with pytest.raises(RuntimeError, match=expected_error):
        commit_updates(catalog, [{"action": "set-properties", "updates": {"a": "b"}}, *updates], *requirements)
    assert catalog.load_metadata("items") == before


def test_metadata_over_20_mb_is_rejected(catalog: RestCatalog) -> None:
    create_table(catalog, [ID])
    with pytest.raises(RuntimeError, match=r"400.*exceeds the limit"):
        commit_updates(catalog, [{"action": "set-properties", "updates": {"padding": "x" * 20_000_000}}])


def test_expiry_bounds_logs_and_metadata_files(catalog: RestCatalog) -> None:
    properties = {"write.metadata.previous-versions-max": "2", "write.metadata.delete-after-commit.enabled": "true"}
    create_table(catalog, [ID], properties=properties)
    for number in range(1, 6):
        commit_updates(catalog, build_append(number, number))
    tag = {"action": "set-snapshot-ref", "ref-name": "audit", "type": "tag", "snapshot-id": 1}
    metadata = commit_updates(catalog, [tag, {"action": "remove-snapshots", "snapshot-ids": [2, 3]}])

    assert [snapshot["snapshot-id"] for snapshot in metadata["snapshots"]] == [1, 4, 5]
    assert [entry["snapshot-id"] for entry in metadata["snapshot-log"]] == [4, 5]
    assert len(metadata["metadata-log"]) == 2
    assert len(catalog.list_files("items")) == 3
    referenced = catalog.request_json("GET", f"{catalog.get_table_path('items')}?snapshots=refs")["metadata"]
    assert [snapshot["snapshot-id"] for snapshot in referenced["snapshots"]] == [1, 5]


def test_namespaces_nest(catalog: RestCatalog) -> None:
    child = [catalog.namespace, "a b"]
    with pytest.raises(RuntimeError, match=r"404.*NoSuchNamespaceException"):
        catalog.request_json("POST", "namespaces", {"namespace": child})
    catalog.create_namespace()
    catalog.request_json("POST", "namespaces", {"namespace": child})

    assert catalog.request_json("GET", f"namespaces/{catalog.namespace}%1Fa%20b")["namespace"] == child
    assert catalog.request_json("GET", f"namespaces?parent={catalog.namespace}")["namespaces"] == [child]


def test_wrong_expired_and_revoked_credentials_are_rejected(catalog: RestCatalog) -> None:
    root = f"{catalog.connection['url']}/v1"

    def fetch_token(**overrides: str) -> str:
        form = {"grant_type": "client_credentials"} | catalog.secret | overrides
        return web.request_json("POST", f"{root}/oauth/tokens", data=form)["access_token"]

    def fetch_config(token: str) -> Json:
        return web.request_json("GET", f"{root}/config?warehouse=shared", headers={"Authorization": f"Bearer {token}"})

    with pytest.raises(RuntimeError, match=r"401.*invalid_client"):
        fetch_token(client_secret="wrong")
    token = fetch_token()
    assert fetch_config(token)["overrides"] == {"prefix": "prefix-shared"}
    catalog.tenant.revoke_tokens()
    catalog.tenant.update_settings(iceberg_token_seconds=0)
    for rejected_token in ("wrong", token, fetch_token()):
        with pytest.raises(RuntimeError, match=r"401.*NotAuthorizedException"):
            fetch_config(rejected_token)


@pytest.mark.parametrize(
    ("fault", "expected_error", "is_applied"),
    [
        ({"status": 503}, "503.*ServiceUnavailableException", False),
        ({"status": 409}, "409.*CommitFailedException", False),
        ({"action": "replace_reply", "status": 500}, "500.*CommitStateUnknownException", True),
        ({"action": "lose_reply"}, "Connection aborted", True),
    ],
)
def test_commit_faults(catalog: RestCatalog, fault: Json, expected_error: str, is_applied: bool) -> None:
    create_table(catalog, [ID])
    catalog.tenant.add_fault(method="POST", body_contains="add-snapshot", **fault)
    address = catalog.tenant.addresses["iceberg"]
    with pytest.raises((RuntimeError, requests.ConnectionError), match=expected_error):
        web.request_json(
            "POST",
            f"{address['url']}/v1/prefix-shared/{catalog.get_table_path('items')}",
            {"requirements": [], "updates": build_append(10, 1)},
            headers={"Authorization": f"Bearer {address['token']}"},
        )
    assert catalog.load_metadata("items")["current-snapshot-id"] == (10 if is_applied else -1)
