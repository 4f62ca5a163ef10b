"""A whole Postgres database in Iceberg, behind a gate, and the proof that both are equal."""

import hmac
import io
import re
import secrets
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from demo.console import print_heading, print_quote, print_table, print_text, verify_claim
from demo.context import DemoContext, load_seed_statements
from demo.progress import BatchWatcher, find_step, get_error_kind, get_outcome
from demo.shop_writer import ShopWriter
from stack import paths
from stack.deployment import Run
from stack.iceberg import run_reader
from stack.iceberg_catalogs import build_ministack_settings
from stack.postgres import Database

SERVICES = ("aws", "postgres", "standins")
COMPONENTS = (
    ("real", "Postgres with logical WAL, over verified TLS; its rows are made up"),
    ("real", "DuckDB, which reads the Iceberg tables"),
    ("emulator", "The Iceberg REST endpoint of the Glue Data Catalog (ministack)"),
    ("fake", "Slack"),
)
EXAMPLE = paths.EXAMPLES / "mirror.yaml"
BUCKET, NAMESPACE = "my-lake", "shop"
TABLES = ["customer", "order_item", "orders", "payment", "product"]
MASK_KEY = secrets.token_hex(32)
SALES_QUERY = """\
select category, count(distinct customer.id) as customers, count(distinct orders.id) as orders,
       count(distinct payment.id) as payments, sum(quantity * price) as sales
from customer
  join orders on orders.customer_id = customer.id
  join payment on payment.order_id = orders.id
  join order_item on order_item.order_id = orders.id
  join product on product.id = order_item.product_id
group by category
order by category"""


def run_demo(context: DemoContext) -> None:
    database = context.stack.postgres
    print_heading("The pipeline file")
    print_quote("examples/mirror.yaml", EXAMPLE.read_text())
    context.deployment.write_pipeline_file(EXAMPLE.read_text())

    print_heading("1. `doctor` prints the SQL that the database needs")
    _apply_doctor_fixes(context, database, _prepare_source(context, database))

    print_heading("2. The shop's application starts writing, and the file is deployed with the CDK")
    with ShopWriter(database) as writer:
        print_text("$ lakegate deploy")
        context.deployment.deploy()
        print_text("From here on the demo also invokes `poll` as the schedule would, to skip the one-minute waits")
        batches = BatchWatcher(context.deployment, "mirror")
        _show_snapshot(context, batches)

        print_heading("3. The next batch has what the application wrote meanwhile")
        _show_changes(batches)

        print_heading("4. A negative payment is inserted")
        payment_id = _show_held_batch(context, database, batches)

        print_heading("5. The payment is corrected in Postgres")
        _show_recovery(context, database, payment_id)

        print_heading("6. The nightly proof, while the application writes")
        _show_reconciliation(context, writer)

    print_heading(f"7. The application stops after {writer.commit_count:,} transactions, and the mirror catches up")
    while not batches.is_caught_up():
        verify_claim("The run succeeded", get_outcome(batches.watch_next_run()), "succeeded")
    _show_lake(context, database)

    print_heading("8. The state of the deployment")
    context.show_command("status")
    statuses = context.deployment.cli.run_json("status")
    verify_claim("Both pipelines are ok", [status["state"] for status in statuses], ["ok", "ok"])
    verify_claim("Slack got one alert of a failure", _count_failure_alerts(context), 1)


def _count_failure_alerts(context: DemoContext) -> int:
    return sum("QualityBreach" in message["text"] for message in context.tenant.list_messages())


def _prepare_source(context: DemoContext, database: Database) -> Database:
    """Returns `database` as Lakegate's role, which has no privilege yet."""
    database.execute("; ".join(load_seed_statements("shop")))
    database.execute("alter system set max_slot_wal_keep_size = '10GB'")
    database.execute("select pg_reload_conf()")
    role = database.create_role("lakegate")
    context.aws.put_secret("shop/postgres", role.secret)
    context.aws.put_secret("shop/mask-key", MASK_KEY)
    context.aws.create_bucket(BUCKET)
    return role


def _apply_doctor_fixes(context: DemoContext, database: Database, role: Database) -> None:
    print_text(f"The shop has {len(TABLES)} tables, and the role `{role.user}` can only log in")
    # The grants depend on the publication, which the first round creates.
    for _ in range(2):
        output = context.show_command("doctor", expected_status=1)
        statements = re.findall(r"(?m)^\s*((?:BEGIN|SET|ALTER|CREATE|GRANT|COMMIT)\b[^;]*;)", output)
        print_text("The demo runs that SQL as the administrator")
        database.execute("\n".join(statements))
    context.show_command("doctor")
    privileges = role.execute(
        "select has_column_privilege('customer', 'password_hash', 'select'), "
        "bool_or(has_table_privilege(relid, 'insert, update, delete, truncate')) from pg_stat_user_tables"
    )
    verify_claim("The role can neither read `password_hash` nor write to any table", privileges, [(False, False)])


def _show_snapshot(context: DemoContext, batches: BatchWatcher) -> None:
    run = batches.watch_next_run()
    verify_claim("The run succeeded", get_outcome(run), "succeeded")
    tables = [table["name"] for table in _list_changed_tables(run) if table["snapshot_rows"]]
    verify_claim("It loaded a snapshot of every table", sorted(tables), [f"public.{table}" for table in TABLES])
    files = _read_payment_files(context)
    months = [sorted({f"{paid_at:%Y-%m}" for paid_at in file["paid_at"].to_pylist()}) for file in files]
    rows = [(", ".join(file_months), f"{len(file):,}") for file_months, file in zip(months, files, strict=True)]
    print_table(["data file of shop.payment", "rows"], sorted(rows))
    verify_claim("The table is partitioned: each file has one month", {len(file_months) for file_months in months}, {1})


def _show_changes(batches: BatchWatcher) -> None:
    run = batches.watch_next_run()
    verify_claim("The run succeeded", get_outcome(run), "succeeded")
    tables, operations = _list_changed_tables(run), ("inserts", "updates", "deletes")
    rows = [[table["name"], *(table[operation] for operation in operations)] for table in tables]
    print_table(["table", *operations], rows)
    totals = [sum(table[operation] for table in tables) for operation in operations]
    verify_claim("It loaded inserts, updates and deletes", all(totals))


def _show_held_batch(context: DemoContext, database: Database, batches: BatchWatcher) -> int:
    """Returns the id of the negative payment."""
    [(payment_id,)] = _show_statement(
        database, "insert into payment (order_id, amount) values (1, -49.90) returning id"
    )
    # The schedule may have started a batch just before the insert.
    while get_outcome(run := batches.watch_next_run()) == "succeeded" and not _has_payment(context, payment_id):
        pass
    verify_claim("The gate failed the run", get_error_kind(run), "QualityBreach")
    verify_claim("`load` did not start", find_step(run, "load"), {})
    context.show_message("Slack", "mirror", "amount")
    verify_claim("The pipeline is held", context.deployment.cli.run_json("status")[0]["state"], "held")
    verify_claim("The lake lacks the payment", not _has_payment(context, payment_id))
    return int(payment_id)


def _show_recovery(context: DemoContext, database: Database, payment_id: int) -> None:
    _show_statement(database, f"update payment set amount = 49.90 where id = {payment_id}")
    context.show_command("retry", "mirror", "--from", "extract")
    amounts = _query_lake(context, f"select amount from payment where id = {payment_id}")
    verify_claim("The lake has the corrected payment", amounts, [{"amount": Decimal("49.90")}])
    files = _read_payment_files(context)
    lowest_amount = min(min(file["amount"].to_pylist()) for file in files)
    verify_claim(
        f"None of the {len(files)} data files of any version of the table has a negative amount", lowest_amount >= 0
    )


def _show_reconciliation(context: DemoContext, writer: ShopWriter) -> None:
    previous_count = writer.commit_count
    context.show_command("run", "verify")
    commit_count = writer.commit_count - previous_count
    comparisons = find_step(context.deployment.get_run("verify"), "reconcile")["comparisons"]
    verdicts = {table["target"]: table["equality"]["verdict"] for table in comparisons}
    verify_claim("Every table is equal", verdicts, {f"{NAMESPACE}.{table}": "equal" for table in TABLES})
    verify_claim(
        f"The application committed {commit_count} transactions meanwhile; rows in flight were set aside",
        commit_count > 0 and any(table["rows"]["set_aside"] for table in comparisons),
    )


def _show_lake(context: DemoContext, database: Database) -> None:
    print_quote("DuckDB, on the Iceberg tables:", SALES_QUERY)
    sales = _query_lake(context, SALES_QUERY)
    rows = [tuple(row.values()) for row in sales]
    print_table(list(sales[0]), rows)
    verify_claim("Postgres gives the same answer", rows, database.execute(SALES_QUERY))

    customers = _query_lake(context, "select * from customer order by id")
    print_table(list(customers[0]), [list(row.values()) for row in customers[:3]])
    expected = [
        {
            "id": customer_id,
            "email": hmac.new(MASK_KEY.encode(), email.encode(), "sha256").hexdigest(),
            "country": country,
        }
        for customer_id, email, country in database.execute("select id, email, country from customer order by id")
    ]
    verify_claim("Each email is the HMAC of the current one, and `password_hash` is absent", customers == expected)


def _show_statement(database: Database, statement: str) -> list[tuple[Any, ...]]:
    print_text(f"shop=# {statement};")
    return database.execute(statement)


def _query_lake(context: DemoContext, query: str) -> list[dict[str, Any]]:
    settings = build_ministack_settings(context.aws.url)
    return list(run_reader(context.stack, settings, "duckdb", NAMESPACE, f"--query={query}").to_pylist())


def _has_payment(context: DemoContext, payment_id: int) -> bool:
    return bool(_query_lake(context, f"select id from payment where id = {payment_id}"))


def _read_payment_files(context: DemoContext) -> list[pa.Table]:
    """Every data file in the table's directory, including those that only earlier snapshots use."""
    keys = context.aws.list_objects(BUCKET, f"warehouse/{NAMESPACE}/payment-")
    data_keys = [key for key in keys if key.endswith(".parquet") and not key.endswith("-deletes.parquet")]
    return [pq.read_table(io.BytesIO(context.aws.read_object(BUCKET, key))) for key in data_keys]


def _list_changed_tables(run: Run) -> list[dict[str, Any]]:
    return list(run["batch"]["changes"]["tables"])
