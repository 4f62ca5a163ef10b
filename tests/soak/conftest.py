"""The fixtures of the end-to-end tests, on an AWS emulator that each test has to itself."""

from collections.abc import Iterator

import pytest

from e2e.conftest import bucket, create_secret, deploy, private_database, stack
from stack import Stack, emulators
from stack.aws import Aws

__all__ = ["bucket", "create_secret", "deploy", "private_database", "stack"]


@pytest.fixture
def aws(stack: Stack) -> Iterator[Aws]:
    """The emulator keeps S3 in memory, and these tests store gigabytes."""
    with stack.allocate_private_server("aws") as server:
        yield Aws(emulators.start_ministack(server))
