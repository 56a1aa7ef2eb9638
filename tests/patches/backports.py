"""Releases that do not exist yet, made by editing the installed function's source."""

import inspect
import re
import sys
import textwrap

from mcore_gradfix.patching import defined


def rewritten(function, edits):
    """Each key of `edits` occurs once. Further lines of its value are indented as its line is."""
    function = inspect.unwrap(function)
    source = textwrap.dedent(inspect.getsource(function))
    for old, new in edits.items():
        assert source.count(old) == 1, f"{old!r} occurs {source.count(old)} times"
        indent = re.search(rf"^( *).*{re.escape(old)}", source, re.M)[1]
        source = source.replace(old, new.replace("\n", f"\n{indent}"))
    exec(source, function.__globals__, made := {})
    return made[function.__name__]


def replace(module, attribute, value):
    """For the rest of the process, so call it in a rank."""
    *path, name = attribute.split(".")
    owner = sys.modules[module]
    for part in path:
        owner = getattr(owner, part)
    is_static = isinstance(inspect.getattr_static(owner, name, None), staticmethod | classmethod)
    setattr(owner, name, staticmethod(value) if is_static else value)


def edit(module, attribute, edits):
    replace(module, attribute, rewritten(defined(module, attribute), edits))
