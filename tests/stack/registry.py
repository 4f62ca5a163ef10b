"""Registry of stacks that outlive the command that started them. `./dev down` finds each by its symlink."""

from collections.abc import Iterator

from stack import paths
from stack.stack import Stack

LINK_DIRECTORY = paths.CACHE / "stacks"
# The one that `./dev up` manages.
UP_STACK_NAME = "up"


def register_stack(stack: Stack, name: str) -> None:
    LINK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    link = LINK_DIRECTORY / f"{name}.json"
    link.unlink(missing_ok=True)
    link.symlink_to(stack.file)


def find_stack(name: str) -> Stack | None:
    link = LINK_DIRECTORY / f"{name}.json"
    return Stack(link) if link.exists() else None


def unregister_all_stacks() -> Iterator[Stack]:
    for link in LINK_DIRECTORY.glob("*.json"):
        if link.exists():
            yield Stack(link)
        link.unlink()
