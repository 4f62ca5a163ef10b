"""The pytest plugin that deploys the declared pipelines."""

import secrets
from collections.abc import Iterator
from dataclasses import replace

import pytest

from stack import emulators
from stack.aws import Aws
from stack.stack import Stack
from standins.client import Tenant

from .case import Case
from .declaration import Declaration
from .shared_deployment import LAKE, SECRET_MARKER, SharedDeployment


@pytest.fixture(scope="session")
def shared_deployment(stack: Stack, tmp_path_factory: pytest.TempPathFactory) -> Iterator[SharedDeployment]:
    """Uses private servers: any open transaction in a cluster delays rows, and tests search all of AWS for leaks."""
    with (
        stack.start_private_postgres() as admin,
        stack.allocate_private_server("aws") as aws_server,
        stack.allocate_private_server("standins") as fakes_server,
    ):
        aws, fakes_url = Aws(emulators.start_ministack(aws_server)), emulators.start_fakes(fakes_server)
        database = replace(admin, user="lakegate", password=f"password-{SECRET_MARKER}")
        admin.execute(f"create role lakegate login password '{database.password}'")
        admin.execute("grant pg_read_all_data, pg_write_all_data to lakegate")
        # An automatic ANALYZE is a writing transaction too.
        admin.execute("alter system set autovacuum = off")
        admin.execute("select pg_reload_conf()")
        slack = Tenant(fakes_url, webhook_key=f"webhook-{SECRET_MARKER}")
        aws.put_secret("slack", slack.addresses["slack"])
        aws.create_bucket(LAKE)
        yield SharedDeployment(stack, aws, admin, database, fakes_url, slack, tmp_path_factory.mktemp("scenarios"))


@pytest.fixture(scope="session")
def deployed_cases(shared_deployment: SharedDeployment, request: pytest.FixtureRequest) -> dict[str, Case]:
    # Trino, BigQuery and Cloud Storage outlive a session, so names must differ between sessions.
    session = secrets.token_hex(2)
    declared = {item.nodeid: declaration for item in request.session.items if (declaration := Declaration(item))}
    cases = {
        test: Case(shared_deployment, f"c{session}n{n:02}", declaration)
        for n, (test, declaration) in enumerate(declared.items())
    }
    connections = {name: keys for case in cases.values() for name, keys in case.connections.items()}
    pipelines = {name: keys for case in cases.values() for name, keys in case.pipelines.items()}
    shared_deployment.write_file("all", connections, pipelines).deploy()
    return cases


@pytest.fixture
def case(deployed_cases: dict[str, Case], request: pytest.FixtureRequest) -> Case:
    return deployed_cases[request.node.nodeid]
