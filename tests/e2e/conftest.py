"""Fixtures for black-box tests. They use the stack that LAKEGATE_STACK names and the package in LAKEGATE_BUILD."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from stack import Stack, emulators, environment, start_temporary_stack
from stack.aws import Aws
from stack.cli import Cli
from stack.deployment import Deployment, generate_unique_name
from stack.postgres import Database
from standins.client import Tenant


@pytest.fixture(scope="session")
def stack() -> Iterator[Stack]:
    if shared := Stack.from_environment():
        yield shared
    else:
        with start_temporary_stack() as private_stack:
            yield private_stack


@pytest.fixture(scope="session")
def aws(stack: Stack) -> Aws:
    return Aws(stack.get_url("aws"))


@pytest.fixture
def private_aws(stack: Stack) -> Iterator[Aws]:
    """Stopping an emulator is quicker than a destroy."""
    with stack.allocate_private_server("aws") as server:
        yield Aws(emulators.start_ministack(server))


@pytest.fixture
def iam_deployment(stack: Stack, tmp_path: Path) -> Iterator[Deployment]:
    """On a private emulator that enforces IAM. It uses TLS, because the buckets' TLS-only policies apply too."""
    keys = stack.credentials
    trust = {name: str(keys.ca) for name in ("SSL_CERT_FILE", "AWS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")}
    tls = {"USE_SSL": "1", "MINISTACK_SSL_CERT": str(keys.server_cert), "MINISTACK_SSL_KEY": str(keys.server_key)}
    # With TLS it would also take port 443 if it could.
    launcher = ["setpriv", "--bounding-set", "-net_bind_service"] if os.geteuid() == 0 else []
    with stack.allocate_private_server("aws") as server:
        url = emulators.start_ministack(server, {"AUTH": "true", **tls, **trust}, launcher)
        yield Deployment(
            Aws(url, keys.ca), Cli(tmp_path, environment.build_aws_env(url) | trust), generate_unique_name()
        )


@pytest.fixture
def cli(aws: Aws, tmp_path: Path) -> Cli:
    """`cli("validate")` runs in `tmp_path`, and knows no AWS but the emulator."""
    return Cli(tmp_path, environment.build_aws_env(aws.url))


@pytest.fixture
def bucket(aws: Aws) -> str:
    return aws.create_bucket(generate_unique_name("lake"))


@pytest.fixture
def create_secret(aws: Aws) -> Callable[[object], str]:
    """Stores text or JSON, and returns the new secret's name."""
    return lambda value: aws.put_secret(generate_unique_name("secret"), value)


@pytest.fixture
def database(stack: Stack) -> Database:
    """An empty database in the shared cluster, where other tests' transactions can make new rows wait."""
    return stack.postgres.create_database(generate_unique_name("db"))


@pytest.fixture
def private_database(stack: Stack) -> Iterator[Database]:
    """In a private cluster: for a test that leaves a transaction open, or that expects one poll to see a row."""
    with stack.start_private_postgres() as database:
        yield database


@pytest.fixture
def tenant(stack: Stack) -> Tenant:
    """This test's own Databricks, Dataproc, Slack and Discord fakes. `tenant.messages()` reads the webhooks."""
    return Tenant(stack.get_url("standins"))


@pytest.fixture
def deploy(aws: Aws, tmp_path: Path) -> Iterator[Callable[..., Deployment]]:
    """`deploy(text, env=None)` deploys a pipeline file from `tmp_path` under a unique name."""
    deployments: list[Deployment] = []

    def deploy(text: str, env: str | None = None) -> Deployment:
        # Each deployment needs a separate directory for its lakegate.yaml.
        directory = tmp_path / f"deployment-{len(deployments)}" if deployments else tmp_path
        directory.mkdir(exist_ok=True)
        deployment = Deployment(aws, Cli(directory, environment.build_aws_env(aws.url)), generate_unique_name(), env)
        deployments.append(deployment)
        deployment.deploy(text)
        return deployment

    yield deploy
    for deployment in deployments:
        deployment.destroy()
