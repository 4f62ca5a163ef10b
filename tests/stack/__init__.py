"""The servers that tests and demos run against, and helpers that deploy and run Lakegate on them."""

from stack.stack import SERVICES, Stack, start_temporary_stack

__all__ = ["SERVICES", "Stack", "start_temporary_stack"]
