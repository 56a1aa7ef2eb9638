"""What programs may rely on. `python -m tests.released_interface` pins it for a release."""

import argparse
import dataclasses
import enum
import functools
import importlib
import inspect
import json
import re
from pathlib import Path

import mcore_gradfix
from mcore_gradfix import check, cli, cpu

PINNED = Path(__file__).with_suffix(".json")
MODULES = {
    "mcore_gradfix": None,
    "mcore_gradfix.check": None,
    "mcore_gradfix.cpu": None,
    "mcore_gradfix.patching": None,
    "mcore_gradfix.fsdp2": ["reduce_sum"],
    "mcore_gradfix.sync": ["Sync", "set_sync", "sync_of"],
    "mcore_gradfix.check.layout": ["Layout"],
    "mcore_gradfix.check.language_model": ["language_model_job"],
    "mcore_gradfix.check.options": ["Options", "RunOptions"],
}
"""`None` stands for the module's `__all__`."""


def parameters(function):
    """Each as `name`, `name=default` or `*name`. Those after a `*` are passed by name."""
    found = []
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.KEYWORD_ONLY and not any(name.startswith("*") for name in found):
            found.append("*")
        found.append(str(each.replace(annotation=each.empty)))
    return found


def names():
    """A function's parameters, an enum member's value, or `None` for what only has to exist."""
    found = {}
    for path, listed in MODULES.items():
        module = importlib.import_module(path)
        for name in listed or module.__all__:
            value, key = getattr(module, name), f"{path}.{name}"
            is_plain = isinstance(value, enum.EnumMeta) or not callable(value)
            is_error = isinstance(value, type) and "__init__" not in vars(value)
            found[key] = None if is_plain or is_error else parameters(value)
            if isinstance(value, type):
                found |= {f"{key}.{member}": shape for member, shape in members(value)}
    return found


def members(cls):
    if dataclasses.is_dataclass(cls):
        yield from ((field.name, None) for field in dataclasses.fields(cls))
    for name, value in vars(cls).items():
        if isinstance(value, enum.Enum):
            yield name, value.value
        elif not name.startswith("_"):
            yield name, parameters(value) if inspect.isfunction(value) else None


def flags():
    parser = cli._parser([])
    (commands,) = (a for a in parser._actions if isinstance(a, argparse._SubParsersAction))
    return [
        f"{name} {flag}".strip()
        for name, each in {"": parser, **commands.choices}.items()
        for action in each._actions
        for flag in action.option_strings
    ]


def variables():
    from mcore_gradfix.launch import variables as module

    source = Path(module.__file__).parents[2] / "docs" / "launchers.md"
    return sorted(set(re.findall(r"MCORE_GRADFIX\w*", source.read_text())))


def json_fields(value, path=""):
    if isinstance(value, dict):
        for key, held in value.items():
            yield f"{path}.{key}"
            yield from (
                json_fields(held, f"{path}.{key}")
                if key not in ("versions", "options", "changes")
                else ()
            )
    elif isinstance(value, list):
        for held in value:
            yield from json_fields(held, f"{path}[]")


@functools.cache
def example_report():
    """It has a fault that a patch mends, so that every part has something in it."""
    config = Path(mcore_gradfix.__file__).parents[1] / "examples" / "qwen3_5.json"
    return check.check_model(config, check.Layout(2, sp=True))


def report_fields():
    report = json.loads(example_report().to_json())
    return {"schema_version": report["schema_version"], "fields": sorted(set(json_fields(report)))}


if __name__ == "__main__":
    cpu.preload(*check.STACK)
    pinned = {
        "names": names(),
        "flags": flags(),
        "variables": variables(),
        "patches": sorted(mcore_gradfix.status()),
        "check --json": report_fields(),
    }
    PINNED.write_text(json.dumps(pinned, indent=1) + "\n")
