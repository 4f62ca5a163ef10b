"""Polling for a condition. Timeouts only turn a hang into an error; no test may assert on them."""

import time
from collections.abc import Callable


def wait_until[T](probe: Callable[[], T | None], description: str, timeout: float = 300, interval: float = 0.25) -> T:
    """Returns the first truthy result of `probe`. Raises TimeoutError after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"timed out after {timeout:.0f} s waiting for {description}")
        time.sleep(interval)
    return result
