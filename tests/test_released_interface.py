"""What was released keeps working: things may be added, and nothing taken away or changed."""

import json
import sys
from pathlib import Path

import pytest

import mcore_gradfix
from mcore_gradfix.patching.variables import read_arguments
from tests import released_interface as interface
from tests.support import run

RELEASED = json.loads(interface.PINNED.read_text())
VARIABLES = {
    "ONLY": "lora_tp_sync",
    "SKIP": "lora_tp_sync",
    "ENABLE": "lora_tp_sync",
    "STRICT": "1",
    "AVERAGE_IN_COLLECTIVE": "0",
    "GUARD": "warn",
    "GUARD_EVERY": "10",
    "SYNC": "*.weight=sum",
    "RECORD": "folder",
    "RECORD_FROM": "5",
    "RECORD_NOISE": "1",
    "RECORD_STEPS": "2",
}


def accepts_the_calls_of(now, released):
    if not isinstance(released, list):
        return released is None or now == released

    def positional(parameters):
        return parameters[: next((n for n, p in enumerate(parameters) if p.startswith("*")), None)]

    added = set(now) - set(released)
    return (
        set(released) <= set(now)
        and positional(now)[: len(positional(released))] == positional(released)
        and all("=" in each or each.startswith("*") for each in added)
    )


@pytest.mark.parametrize(
    ("now", "accepts"),
    [
        (["a", "b=1", "c=2"], True),
        (["a", "c=2", "b=1"], False),
        (["a", "b=2"], False),
        (["a", "b=1", "*", "c"], False),
        (["a", "*", "b=1"], False),
    ],
)
def test_only_an_optional_parameter_at_the_end_is_no_break(now, accepts):
    assert accepts_the_calls_of(now, ["a", "b=1"]) == accepts


def test_names_and_signatures():
    now = interface.names()
    broken = [
        name
        for name, shape in RELEASED["names"].items()
        if name not in now or not accepts_the_calls_of(now[name], shape)
    ]
    assert broken == []


def test_flags():
    assert set(RELEASED["flags"]) <= set(interface.flags())


def test_variables():
    assert {
        "MCORE_GRADFIX",
        "MCORE_GRADFIX_CPU",
        *(f"MCORE_GRADFIX_{name}" for name in VARIABLES),
    } == {*RELEASED["variables"]}
    for name, value in VARIABLES.items():
        assert name.lower() in read_arguments({f"MCORE_GRADFIX_{name}": value})


def test_patch_names():
    assert set(RELEASED["patches"]) <= mcore_gradfix.status().keys()


def test_json_of_status():
    found = json.loads(run(sys.executable, "-m", "mcore_gradfix", "status", "--json").stdout)
    prefix = "mcore_gradfix.PatchStatus."
    fields = {name.removeprefix(prefix) for name in RELEASED["names"] if name.startswith(prefix)}
    assert fields and fields <= found["lora_tp_sync"].keys()


def test_json_of_check():
    now, released = interface.report_fields(), RELEASED["check --json"]
    assert now["schema_version"] == released["schema_version"]
    assert set(released["fields"]) <= set(now["fields"])


def test_the_path_of_the_plugin_that_ms_swift_stores():
    path = Path(run(sys.executable, "-m", "mcore_gradfix", "plugin-path").stdout.strip())
    assert path.is_file()
    assert path.parts[-4:] == ("mcore_gradfix", "launch", "ms_swift", "mcore_gradfix_plugin.py")
