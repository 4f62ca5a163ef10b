"""Console output and verification for the demos."""

import os
import sys
import textwrap
from collections.abc import Iterable, Sequence

BOLD, RED, GREEN, YELLOW = "1", "31", "32", "33"


class VerificationError(Exception):
    """An actual value differs from the one that the demo expects."""


def colorize(text: str, style: str) -> str:
    return f"\x1b[{style}m{text}\x1b[0m" if sys.stdout.isatty() and not os.environ.get("NO_COLOR") else text


def print_heading(text: str) -> None:
    print(f"\n{colorize(text, BOLD)}", flush=True)


def print_text(text: str) -> None:
    print(textwrap.indent(text.rstrip(), "  "), flush=True)


def print_quote(title: str, text: str) -> None:
    print_text(title)
    print_text(textwrap.indent(text, "  │ ", lambda _: True))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print_text("  " + "  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)))


def verify_claim(claim: str, actual: object, expected: object = True) -> None:
    """Prints `claim` if `actual` equals `expected`, and raises VerificationError otherwise."""
    if actual != expected:
        raise VerificationError(f"Verification failed: {claim}\n  expected: {expected}\n  actual:   {actual}")
    print_text(f"{colorize('✓', GREEN)} {claim}")
