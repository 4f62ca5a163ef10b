"""The decorator with which a test declares its pipelines."""

from collections.abc import Callable
from string import Template
from typing import Any

import pytest
import yaml

ATTRIBUTE = "lakegate_pipelines"
# The test invokes `poll` itself. An enabled rate() schedule would also fire as soon as it is deployed.
NEW_ROWS = "enabled: false\ntrigger: {new_rows: {connection: $db, table: $case}}\n"


def declare_pipeline[T](main: str, *, new_rows: bool = False, **others: str) -> Callable[[T], T]:
    """Declares the pipeline `$case`, and for each keyword another, `${case}_KEYWORD`.

    The YAML may use the test's parameters, `$case` (also the table's name), `$lake` (an S3 prefix) and the
    connections of `scenario.connections`.
    """

    def attach_pipelines(test: T) -> T:
        texts = {"": [NEW_ROWS, main] if new_rows else [main]} | {f"_{key}": [text] for key, text in others.items()}
        setattr(test, ATTRIBUTE, texts)
        return test

    return attach_pipelines


class Declaration:
    def __init__(self, item: pytest.Item) -> None:
        self._texts: dict[str, list[str]] = getattr(getattr(item, "function", None), ATTRIBUTE, {})
        self._parameters: dict[str, object] = item.callspec.params if hasattr(item, "callspec") else {}

    def __bool__(self) -> bool:
        return bool(self._texts)

    def list_placeholders(self) -> set[str]:
        return {
            name
            for texts in self._texts.values()
            for text in texts
            for name in self._substitute_parameters(text).get_identifiers()
        }

    def render_pipelines(self, values: dict[str, str]) -> dict[str, Any]:
        return {
            values["case"] + suffix: {
                key: value
                for text in texts
                for key, value in yaml.safe_load(self._substitute_parameters(text).substitute(values)).items()
            }
            for suffix, texts in self._texts.items()
        }

    def _substitute_parameters(self, text: str) -> Template:
        return Template(Template(text).safe_substitute(self._parameters))
