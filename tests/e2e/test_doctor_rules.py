"""`doctor` on rules that run on files, on steps that it cannot try, and on a tracked view."""

from pathlib import Path

from stack import environment
from stack.aws import Aws
from stack.cli import Cli
from stack.deployment import generate_unique_name
from stack.postgres import Database

PIPELINE_FILE = """
version: 1
name: NAME
environments: { prod: {} }
connections:
  db: { type: postgres, secret: NAME/db }
pipelines:
  orders:
    trigger: { new_rows: { connection: db, table: orders, exclude: [card], metadata_columns: true } }
    steps:
      - { id: valid, check: { of: batch, rules: [{ range: { column: amount, from: 0 } }, { nulls: {} }] } }
      - { id: misspelt, check: { of: batch, rules: [nulls: { column: amuont }] } }
      - { id: excluded, check: { of: batch, rules: [failed_rows: { name: cards, condition: card is null }] } }
      - { id: mistyped, check: { of: batch, rules: [failed_rows: { name: cased, condition: "lower(amount) = 'a'" }] } }
      - { id: totals, query: { connection: db, sql: select sum(amount) as total from orders } }
      - { id: result, check: { of: totals, rules: [nulls: { column: amount }] } }
      - id: reference
        check: { of: batch, rules: [orphans: { column: id, references: { table: totals, column: id } }] }
      - id: run_value
        check: { of: batch, rules: [failed_rows: { condition: "id > {{ steps.totals.rows }}" }] }
      - { id: write, execute: { connection: db, sql: delete from orders } }
  recent:
    trigger: { new_rows: { connection: db, table: recent, track: { column: lakegate_xid } } }
    steps: [check: { of: batch, rules: [row_count] }]
  absent:
    trigger: { new_rows: { connection: db, table: absent } }
    steps: [check: { of: batch, rules: [row_count] }]
"""


def test_doctor_reports_each_rule_or_says_not_checked(aws: Aws, database: Database, tmp_path: Path) -> None:
    name, cli = generate_unique_name(), Cli(tmp_path, environment.build_aws_env(aws.url))
    (tmp_path / "lakegate.yaml").write_text(PIPELINE_FILE.replace("NAME", name))
    aws.put_secret(f"{name}/db", database.secret)
    database.execute("create table orders (id int primary key, amount int, card text)")
    database.execute("create table events (id int); create view recent as select id from events")

    def run_doctor() -> dict[str, dict]:
        return {result["subject"]: result for result in cli.run_json("doctor", "--env", "prod", expected_status=1)}

    results = run_doctor()

    assert results["orders: valid"]["state"] == "ok"
    for subject, state, expected in [
        ("orders: misspelt", "problem", "rule nulls(amuont): there is no column `amuont`"),
        ("orders: excluded", "problem", "rule cards: there is no column `card`"),
        ("orders: mistyped", "problem", "rule cased: "),
        ("orders: result", "problem", "there is no column `amount`"),
        ("orders: reference", "problem", "rule orphans(id): totals: there is no column `id`"),
        ("orders: run_value", "advice", "not checked: it depends on a value"),
        ("orders: write", "advice", "not checked"),
        ("absent: check", "advice", "not checked: the columns of `batch`"),
        ("recent: extract", "problem", "has no column `lakegate_xid`"),
    ]:
        assert results[subject]["state"] == state and expected in results[subject]["error"]["message"], results[subject]

    fix = results["recent: extract"]["error"]["fix"]
    assert "add `lakegate_xid` to the select list of the view" in fix
    database.execute(fix.split("running:\n")[1])
    database.execute("create or replace view recent as select id, lakegate_xid from events")
    assert run_doctor()["recent: extract"]["state"] == "ok"

    assert "`lakegate deploy --env prod`" in cli("runs", "--env", "prod", expected_status=2).stderr
