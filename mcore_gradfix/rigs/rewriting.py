"""Change an installed function for the rest of the process, so do it in a rank."""

import inspect
import re
import sys
import textwrap
from collections.abc import Mapping
from typing import Any

from ..patching import defined


def rewritten(function: Any, edits: Mapping[str, str]) -> Any:
    """Each key of `edits` occurs once. Further lines of its value are indented as its line is."""
    function = inspect.unwrap(function)
    source = textwrap.dedent(inspect.getsource(function))
    for old, new in edits.items():
        assert source.count(old) == 1, f"{old!r} occurs {source.count(old)} times"
        (indent,) = re.findall(rf"^( *).*{re.escape(old)}", source, re.M)
        source = source.replace(old, new.replace("\n", f"\n{indent}"))
    made: dict[str, Any] = {}
    exec(source, function.__globals__, made)
    return made[function.__name__]


def replace(module: str, attribute: str, value: Any) -> None:
    *path, name = attribute.split(".")
    owner = sys.modules[module]
    for part in path:
        owner = getattr(owner, part)
    is_static = isinstance(inspect.getattr_static(owner, name, None), staticmethod | classmethod)
    setattr(owner, name, staticmethod(value) if is_static else value)


def edit(module: str, attribute: str, edits: Mapping[str, str]) -> None:
    replace(module, attribute, rewritten(defined(module, attribute), edits))
