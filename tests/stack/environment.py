"""Environments built from an allowlist, so that no process inherits a developer's cloud credentials or proxies."""

import os

from stack import paths

ACCOUNT = "000000000000"
REGION = "us-east-1"
ACCESS_KEY = "test"

INHERITED = ("HOME", "JAVA_HOME", "TMPDIR", "LAKEGATE_CACHE")


def build_base_env() -> dict[str, str]:
    """For a process that needs no cloud."""
    return {
        **{name: os.environ[name] for name in INHERITED if name in os.environ},
        "PATH": f"{paths.PYTHON_BIN}{os.pathsep}{os.environ['PATH']}",
        "LANG": "C.UTF-8",
        "PYTHONUNBUFFERED": "1",
        "SPARK_LOCAL_IP": "127.0.0.1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_GCE_CHECK": "true",
        "CDK_DISABLE_CLI_TELEMETRY": "true",
        "CHECKPOINT_DISABLE": "1",
    }


def build_aws_settings(endpoint: str) -> dict[str, str]:
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": ACCESS_KEY,
        "AWS_REGION": REGION,
        "AWS_DEFAULT_REGION": REGION,
    }


def build_aws_env(endpoint: str) -> dict[str, str]:
    """For a process whose only AWS is the emulator at `endpoint`."""
    return build_base_env() | build_aws_settings(endpoint)
