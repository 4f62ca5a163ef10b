"""What the construct synthesizes. Nothing here is deployed."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from e2e.deploy_support import (
    ICEBERG_PIPELINE,
    format_alarm_pipeline,
    get_infra_directory,
    load_example,
    read_json,
    run_tool,
    synthesize_plan,
)
from stack import environment, paths
from stack.cli import Cli

# It needs the development dependencies, which a package omits.
CHECK = paths.REPOSITORY / "infra/cdk/dist/bin/check.js"

USER_APP = """
const { App, Stack, CfnOutput, aws_sqs } = require("aws-cdk-lib");
const { Lakegate } = require("lakegate-cdk");

const app = new App({ outdir: "cdk.out" });
const stack = new Stack(app, "Data", JSON.parse(process.argv[2]));
new aws_sqs.Queue(stack, "Mine");
const pipelines = new Lakegate(stack, "Pipelines", { planDirectory: "plan" });
new CfnOutput(stack, "ArchiveRole", { value: pipelines.roles.archive.attrArn });
app.synth();
"""

MANY_TABLES = """
version: 1
name: the-longest-name-it-takes
connections:
  db: { type: postgres, secret: db }
pipelines:
  "a_long_name_for_{{ matrix.table }}":
    matrix: { table: TABLES }
    trigger:
      new_rows: { connection: db, table: "{{ matrix.table }}", every: 1m }
    steps:
      - check: { of: batch, rules: [{ nulls: { column: id } }] }
      - archive: { to: "s3://lake/raw/{{ matrix.table }}/" }
"""


def write_pipeline_file(directory: Path, text: str, env: str | None = None) -> Cli:
    (directory / "lakegate.yaml").write_text(text)
    return replace(Cli(directory, environment.build_base_env()), options=("--env", env) if env else ())


def lint_template(plan: Path) -> Any:
    """The plan's template, once asl-validator, cdk-nag and cfn-lint have passed it."""
    template = Path(run_tool(["node", CHECK, plan], plan, environment.build_base_env()).strip())
    region = read_json(plan / "plan.json")["region"] or environment.REGION
    run_tool(
        [paths.PYTHON_BIN / "cfn-lint", "--regions", region, "--template", template], plan, environment.build_base_env()
    )
    return read_json(template)


def list_properties(template: Any, kind: str) -> list[Any]:
    return [item["Properties"] for item in template["Resources"].values() if item["Type"] == f"AWS::{kind}"]


def test_the_example_passes_the_linters(tmp_path: Path) -> None:
    template = lint_template(synthesize_plan(write_pipeline_file(tmp_path, load_example("lakegate.yaml", tmp_path))))
    assert len(list_properties(template, "StepFunctions::StateMachine")) == 3
    assert "@@" not in json.dumps(template)


def test_production_is_tagged_and_only_postgres_clients_are_in_the_vpc(tmp_path: Path) -> None:
    template = lint_template(
        synthesize_plan(write_pipeline_file(tmp_path, load_example("reference.yaml", tmp_path), "prod"))
    )
    in_vpc = {item["FunctionName"] for item in list_properties(template, "Lambda::Function") if "VpcConfig" in item}
    assert in_vpc == {"lakegate-shop-prod-poll", "lakegate-shop-prod-extract"}
    for kind in (
        *("S3::Bucket", "SQS::Queue", "IAM::Role", "Logs::LogGroup", "Lambda::Function", "Events::Rule"),
        *("StepFunctions::StateMachine", "Scheduler::ScheduleGroup", "CloudWatch::Alarm"),
    ):
        assert all({"Key": "team", "Value": "data"} in item["Tags"] for item in list_properties(template, kind)), kind


def test_a_disabled_environment_enables_only_the_triggers_that_settle_runs(tmp_path: Path) -> None:
    template = lint_template(
        synthesize_plan(write_pipeline_file(tmp_path, load_example("reference.yaml", tmp_path), "dev"))
    )
    schedules = list_properties(template, "Scheduler::Schedule")
    assert {item["Name"] for item in schedules if item["State"] == "ENABLED"} == {"timer.dispatch", "timer.settle"}
    # Ended executions and abandoned replication slots are still handled.
    states = sorted(rule["State"] for rule in list_properties(template, "Events::Rule"))
    assert states == ["DISABLED", "ENABLED", "ENABLED"]


def test_the_role_of_load_passes_the_linters_for_every_catalog(tmp_path: Path) -> None:
    template = lint_template(synthesize_plan(write_pipeline_file(tmp_path, ICEBERG_PIPELINE)))
    roles = [json.dumps(role) for role in list_properties(template, "IAM::Role")]
    for text in ("table/shop/*", '"s3tables:namespace": ["shop"]', "lake/warehouse/shop/*", "shop/catalog-??????"):
        (role,) = [role for role in roles if text in role]
        assert "lakegate-replaced-load" in role
    functions = {item["FunctionName"]: item for item in list_properties(template, "Lambda::Function")}
    function = functions["lakegate-replaced-load"]
    assert (function["MemorySize"], function["EphemeralStorage"]["Size"], "VpcConfig" in function) == (512, 10240, True)


def test_fifty_tables_fit_one_stack(tmp_path: Path) -> None:
    tables = json.dumps([f"table_{number}" for number in range(50)])
    template = lint_template(synthesize_plan(write_pipeline_file(tmp_path, MANY_TABLES.replace("TABLES", tables))))
    assert len(list_properties(template, "StepFunctions::StateMachine")) == 50


@pytest.mark.parametrize(("partition", "region"), [("aws-us-gov", "us-gov-west-1"), ("aws-cn", "cn-north-1")])
def test_sixty_event_pipelines_use_the_stacks_partition_and_region(tmp_path: Path, partition: str, region: str) -> None:
    topics = [f"arn:{partition}:sns:{name}:123456789012:ops" for name in (region, region[:-1] + "2")]
    text = format_alarm_pipeline(*topics, pipeline_count=60) + f"environments: {{ prod: {{ region: {region} }} }}"
    plan = synthesize_plan(write_pipeline_file(tmp_path, text))
    template = read_json(Path(run_tool(["node", CHECK, plan], plan, environment.build_base_env()).strip()))

    assert "arn:aws:" not in json.dumps(template) + (plan / "machines/on_event_0.asl.json").read_text()
    for machine in list_properties(template, "StepFunctions::StateMachine"):
        assert machine["DefinitionSubstitutions"] == {"partition": partition}
    rule_pattern = f"arn:{partition}:events:{region}:123456789012:rule/lakegate-replaced-prod--*"
    assert [item["SourceArn"] for item in list_properties(template, "Lambda::Permission")] == [rule_pattern] * 2
    assert [alarm["AlarmActions"] for alarm in list_properties(template, "CloudWatch::Alarm")] == [topics[:1]] * 2


def test_validate_counts_the_measure_metrics(tmp_path: Path) -> None:
    tables = json.dumps([f"table_{number}" for number in range(120)])
    output = write_pipeline_file(tmp_path, MANY_TABLES.replace("TABLES", tables))("validate").stdout
    assert "100 Measure metric(s)" in output
    assert "20 more rule(s) exceed `max_measure_metrics`" in output


def test_the_check_rejects_a_broken_machine_and_a_plan_of_another_format(tmp_path: Path) -> None:
    plan = synthesize_plan(write_pipeline_file(tmp_path, load_example("lakegate.yaml", tmp_path)))
    machine = plan / "machines/orders.asl.json"
    machine.write_text(json.dumps(read_json(machine) | {"StartAt": "nowhere"}))
    assert "nowhere" in run_tool(["node", CHECK, plan], plan, environment.build_base_env(), expected_status=2)
    (plan / "plan.json").write_text(json.dumps(read_json(plan / "plan.json") | {"format": 1}))
    assert "has format 1" in run_tool(["node", CHECK, plan], plan, environment.build_base_env(), expected_status=2)


@pytest.fixture
def user_app(tmp_path: Path) -> Path:
    """A user's CDK app, with the plan of an environment that names its account and region."""
    synthesize_plan(write_pipeline_file(tmp_path, load_example("reference.yaml", tmp_path), "prod"))
    (tmp_path / "app.js").write_text(USER_APP)
    modules = tmp_path / "node_modules"
    modules.mkdir()
    (modules / "lakegate-cdk").symlink_to(get_infra_directory("cdk"))
    (modules / "aws-cdk-lib").symlink_to(get_infra_directory("cdk") / "node_modules/aws-cdk-lib")
    return tmp_path


def test_the_construct_synthesizes_in_a_stack_without_an_account(user_app: Path) -> None:
    run_tool(["node", "app.js", "{}"], user_app, environment.build_base_env())
    template = read_json(user_app / "cdk.out/Data.template.json")
    assert len(list_properties(template, "StepFunctions::StateMachine")) == 6
    assert "ArchiveRole" in template["Outputs"]
    assert "@@" not in json.dumps(template)
    assertions = [assertion["Assert"] for rule in template["Rules"].values() for assertion in rule["Assertions"]]
    assert {"Fn::Equals": [{"Ref": "AWS::AccountId"}, "123456789012"]} in assertions
    [(condition_name, condition)] = template["Conditions"].items()
    assert condition == {"Fn::Equals": [{"Ref": "AWS::Region"}, "eu-west-1"]}
    [alarm_action] = list_properties(template, "CloudWatch::Alarm")[0]["AlarmActions"]
    assert alarm_action["Fn::If"][::2] == [condition_name, {"Ref": "AWS::NoValue"}]
    user_queue = next(item for name, item in template["Resources"].items() if name.startswith("Mine"))
    assert "Tags" not in user_queue.get("Properties", {})


def test_the_construct_rejects_a_stack_in_another_region(user_app: Path) -> None:
    other_region_props = json.dumps({"env": {"account": "123456789012", "region": "us-west-2"}})
    error_output = run_tool(
        ["node", "app.js", other_region_props], user_app, environment.build_base_env(), expected_status=1
    )
    assert "belongs in region eu-west-1, not us-west-2" in error_output
