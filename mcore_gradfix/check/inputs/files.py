"""Read a file of settings, of a bounded size."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import CheckError, first_line

MAX_BYTES = 10_000_000
MAX_VALUES = 10_000
_YAML = (".yaml", ".yml")


def is_settings(name: str) -> bool:
    return name.lower().endswith((".json", *_YAML))


def read_settings(
    path: Path, max_bytes: int = MAX_BYTES, loads: Callable[[bytes], Any] = json.loads
) -> dict[str, Any]:
    """YAML if the name says so, and otherwise JSON. Both libraries heed a byte-order mark."""
    shown = repr(str(path))
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except (OSError, ValueError) as error:
        raise CheckError(f"cannot read {shown}: {getattr(error, 'strerror', error)}") from error
    refuse_if_large(shown, len(content), max_bytes)
    if path.suffix.lower() in _YAML:
        return _parse_yaml(content, shown)
    return parse_json(content, shown, loads)


def refuse_if_large(shown: str, size: int, max_bytes: int = MAX_BYTES) -> None:
    if size > max_bytes:
        raise CheckError(f"{shown} is over {max_bytes // 10**6} MB, which no config is")


def parse_json(content: bytes, shown: str, loads: Callable[[bytes], Any]) -> dict[str, Any]:
    try:
        found = loads(content)
    except (ValueError, IndexError, RecursionError, OverflowError) as error:
        raise CheckError(f"{shown} is not valid JSON: {first_line(error)}") from error
    if not isinstance(found, dict):
        raise CheckError(f"{shown} must hold a JSON object, not {type(found).__name__}")
    return found


def _parse_yaml(content: bytes, shown: str) -> dict[str, Any]:
    import yaml  # ms-swift and accelerate require it

    try:
        found = yaml.safe_load(content)
        has_aliases = any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(content))
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = f"{error.problem} on line {mark.line + 1}" if mark else first_line(error)  # type: ignore[union-attr]
        raise CheckError(f"{shown} is not valid YAML: {cause}") from error
    if not isinstance(found, dict):
        raise CheckError(f"{shown} must map the trainer's flags to values")
    pending: list[Any] = [found] * has_aliases  # they let a small file stand for billions of values
    for _ in range(MAX_VALUES):
        if not pending:
            return found
        if isinstance(value := pending.pop(), dict | list):
            pending += value.values() if isinstance(value, dict) else value
    raise CheckError(f"{shown} has over {MAX_VALUES} values")
