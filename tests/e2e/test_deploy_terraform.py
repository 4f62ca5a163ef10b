"""The Terraform module, applied with OpenTofu on the AWS emulator."""

import re
from pathlib import Path

from e2e.deploy_support import (
    ICEBERG_PIPELINE,
    Tofu,
    assert_event_notifies,
    build_notify_pipeline,
    format_alarm_pipeline,
    load_example,
    synthesize_plan,
)
from stack import environment
from stack.aws import Aws
from stack.cli import Cli
from stack.deployment import Deployment, generate_unique_name
from standins.client import Tenant


def test_a_pipeline_runs_and_a_second_plan_is_empty(private_aws: Aws, tenant: Tenant, tmp_path: Path) -> None:
    deployment = Deployment(
        private_aws, Cli(tmp_path, environment.build_aws_env(private_aws.url)), generate_unique_name()
    )
    deployment.write_pipeline_file(build_notify_pipeline(deployment, tenant))
    synthesize_plan(deployment.cli)
    tofu = Tofu(tmp_path, private_aws.url)

    tofu("apply", "-auto-approve")
    assert_event_notifies(deployment, tenant)

    # Synthesized again, since the same file must give the same zips.
    synthesize_plan(deployment.cli)
    tofu("plan", "-detailed-exitcode")


def test_the_reference_is_planned_only_for_its_own_account_and_region(cli: Cli, aws: Aws, tmp_path: Path) -> None:
    deployment = Deployment(aws, cli, generate_unique_name(), "prod")
    deployment.write_pipeline_file(load_example("reference.yaml", tmp_path))
    synthesize_plan(deployment.cli)
    tofu = Tofu(tmp_path, aws.url)

    assert "belongs in region eu-west-1, not us-east-1" in " ".join(tofu("plan", expected_status=1).split())
    tofu.env["AWS_REGION"] = "eu-west-1"
    assert "belongs in account 123456789012, not 000000000000" in " ".join(tofu("plan", expected_status=1).split())
    # The emulator interprets a 12-digit access key as an account id.
    tofu.env["AWS_ACCESS_KEY_ID"] = "123456789012"
    planned = tofu("plan")
    assert planned.count("subnet-0a1b2c3d") == 2
    assert "@@" not in planned


def test_the_plan_grants_load_every_catalog(cli: Cli, aws: Aws, tmp_path: Path) -> None:
    deployment = Deployment(aws, cli, generate_unique_name())
    deployment.write_pipeline_file(ICEBERG_PIPELINE)
    synthesize_plan(deployment.cli)

    planned = Tofu(tmp_path, aws.url)("plan")
    assert f"arn:aws:glue:{environment.REGION}:{environment.ACCOUNT}:table/shop/*" in planned
    assert "s3tables:namespace" in planned
    assert "@@" not in planned


def test_the_plan_uses_the_providers_partition_and_region(cli: Cli, aws: Aws, tmp_path: Path) -> None:
    topics = [f"arn:aws-us-gov:sns:us-gov-{name}-1:123456789012:ops" for name in ("west", "east")]
    deployment = Deployment(aws, cli, generate_unique_name())
    deployment.write_pipeline_file(format_alarm_pipeline(*topics, pipeline_count=3))
    synthesize_plan(deployment.cli)
    # The emulator's caller ARN is always in `aws`. Without it, the provider takes the partition from the region.
    tofu = Tofu(tmp_path, aws.url, skip_credentials_validation=True, skip_requesting_account_id=True)
    tofu.env["AWS_REGION"] = "us-gov-west-1"

    planned = tofu("plan")

    assert "arn:aws-us-gov:states:::lambda:invoke" in planned
    assert "arn:aws:" not in planned
    assert planned.count('resource "aws_lambda_permission"') == 2
    assert re.findall(r'alarm_actions += \[\s+\+ "(\S+)",\s+\]', planned) == topics[:1] * 2
