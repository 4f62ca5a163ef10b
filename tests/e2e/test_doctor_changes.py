"""`doctor` on a `changes` pipeline that is not deployed yet."""

from pathlib import Path

from stack import environment
from stack.aws import Aws
from stack.cli import Cli
from stack.deployment import Deployment, generate_unique_name
from stack.postgres import Database

PIPELINE_FILE = """
version: 1
name: replaced
connections:
  db: { type: postgres, secret: PREFIX/db }
pipelines:
  mirror:
    trigger:
      changes:
        connection: db
        publication: lakegate
        mask_secret: PREFIX/mask-key
        tables: { customer: { mask: { email: hash } } }
    steps:
      - check: { of: batch, table: customer, rules: [row_count] }
"""


def test_doctor_passes_once_its_fixes_are_applied(aws: Aws, private_database: Database, tmp_path: Path) -> None:
    name, cli = generate_unique_name(), Cli(tmp_path, environment.build_aws_env(aws.url))
    Deployment(aws, cli, name).write_pipeline_file(PIPELINE_FILE.replace("PREFIX", name))
    aws.put_secret(f"{name}/db", private_database.secret)
    private_database.execute("create table customer (email text); insert into customer values ('a')")

    output = cli("doctor", expected_status=1).stdout
    assert "2 problem(s)" in output and "openssl rand" in output
    private_database.execute(output[output.index("BEGIN;") : output.index("COMMIT;")] + "COMMIT")
    aws.put_secret(f"{name}/mask-key", "key")

    (advice,) = [result for result in cli.run_json("doctor") if result["state"] != "ok"]
    assert (advice["subject"], advice["state"]) == ("mirror: extract", "advice")
    assert "max_slot_wal_keep_size" in advice["error"]["message"]
    assert private_database.execute("update customer set email = 'b' returning email") == [("b",)]

    file = tmp_path / "lakegate.yaml"
    file.write_text(file.read_text().replace("row_count", "{nulls: {column: emial}}"))
    assert "rule nulls(emial): there is no column `emial`" in cli("doctor", expected_status=1).stdout
