"""What the users' pages show. `python -m tests.released_interface` pins it for a release."""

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
from mcore_gradfix import check, cli, cpu, harness

PINNED = Path(__file__).with_suffix(".json")
ROOT = Path(__file__).parents[1]
MODULES = [f"mcore_gradfix{part}" for part in ("", ".check", ".cpu", ".diff", ".fsdp2")]
_FOR_CONTRIBUTORS = ("development.md", "benchmarks.md")


@functools.cache
def shown():
    """Every word that the users' pages set as code, and the first cell of each table row."""
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    text = "".join(page.read_text() for page in pages if page.name not in _FOR_CONTRIBUTORS)
    code = " ".join(re.findall(r"```.*?```|`.*?`", text, re.DOTALL))
    return {*re.findall(r"\w+", code), *re.findall(r"^\| (.*?) \|", text, re.MULTILINE)}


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
    for path in MODULES:
        module = importlib.import_module(path)
        for name in getattr(module, "__all__", ["reduce_sum"]):
            value, key = getattr(module, name), f"{path}.{name}"
            # Users get the other classes from us, and build none.
            is_called = value is check.Layout or not isinstance(value, type)
            found[key] = parameters(value) if is_called else None
            if isinstance(value, type):
                found |= {f"{key}.{member}": shape for member, shape in members(value)}
    return found


def members(cls):
    if dataclasses.is_dataclass(cls):
        yield from ((field.name, None) for field in dataclasses.fields(cls))
    ours = [each for each in reversed(cls.__mro__) if each.__module__.startswith("mcore_gradfix")]
    for name, value in (item for each in ours for item in vars(each).items()):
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
    return sorted(word for word in shown() if word.startswith("MCORE_GRADFIX"))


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
    config = ROOT / "examples" / "qwen3_5.json"
    return check.check_model(config, check.Layout(2, sp=True))


def report_fields():
    report = json.loads(example_report().to_json())
    return {"schema_version": report["schema_version"], "fields": sorted(set(json_fields(report)))}


if __name__ == "__main__":
    cpu.preload(*harness.STACK)
    pinned = {
        "names": {
            name: shape
            for name, shape in names().items()
            if shown() & {name.split(".")[-1], str(shape)}
        },
        "flags": flags(),  # `--help` shows each
        "variables": variables(),
        "patches": sorted(mcore_gradfix.status()),
        "check --json": report_fields(),
    }
    PINNED.write_text(json.dumps(pinned, indent=1) + "\n")
