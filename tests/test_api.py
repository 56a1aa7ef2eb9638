"""The public functions and the command, in fresh interpreters where imports matter."""

import json
import sys
from pathlib import Path

import packaging
import pytest
import wrapt

import mcore_gradfix
from mcore_gradfix import cli
from tests.support import ROOT, run, run_python

FRAMEWORKS = {"torch", "numpy", "megatron", "mcore_bridge", "peft", "transformer_engine"}


@pytest.fixture(autouse=True)
def reverted():
    yield
    mcore_gradfix.revert()


def states(found):
    return {name: str(each.state) for name, each in found.items()}


def test_apply_and_status_import_no_framework_and_none_of_the_cpu_stack():
    code = "import sys, mcore_gradfix as g; g.apply(); g.apply(guard='warn', sync={'*': 'sum'}); "
    code += "g.guard_report(); g.revert(); print(*sys.modules)"
    done = run_python(code)
    imported = set(done.stdout.split())
    assert not imported & {*FRAMEWORKS, "mcore_gradfix.cpu", "mcore_gradfix.check"}
    assert not done.stderr


def test_with_no_framework_installed(tmp_path):
    for dependency in (packaging, wrapt):
        (tmp_path / dependency.__name__).symlink_to(Path(dependency.__file__).parent)
    code = "import mcore_gradfix as g; found = g.apply(strict=True).values(); "
    code += "print(*sorted({patch.state for patch in found}))"
    done = run(sys.executable, "-S", "-c", code, env={"PYTHONPATH": f"{ROOT}:{tmp_path}"})
    assert (done.stdout, done.stderr) == ("not_needed off\n", "")  # off: the opt-in ones


@pytest.mark.full  # each patch's contract does this too
def test_apply_before_the_real_frameworks_are_imported():
    code = """
import mcore_gradfix as g
from mcore_gradfix import cpu, harness
names = ("ple_tp_average", "lora_tp_sync", "lora_npu_widths", "average_in_collective")
found = g.apply(strict=True)
print(*(found[name].state for name in names))
cpu.preload(*harness.STACK)
print(*(g.status()[name].state for name in names))
"""
    assert run_python(code).stdout.splitlines() == [
        "waiting waiting waiting waiting",
        "active active not_needed active",
    ]


def test_everything_is_off_until_apply_and_after_revert():
    assert set(states(mcore_gradfix.status()).values()) == {"off"}
    assert mcore_gradfix.apply() == mcore_gradfix.status()
    assert states(mcore_gradfix.status())["average_in_collective"] == "active"
    mcore_gradfix.revert()
    assert set(states(mcore_gradfix.status()).values()) == {"off"}


def test_only_turns_the_rest_off():
    found = states(mcore_gradfix.apply(only="average_in_collective"))
    assert [name for name, state in found.items() if state != "off"] == ["average_in_collective"]


@pytest.mark.parametrize("argument", ["only", "skip", "enable"])
def test_an_unknown_name_is_an_error_that_lists_the_known_ones_and_changes_nothing(argument):
    with pytest.raises(ValueError, match=f"unknown patch 'ple' in {argument}") as raised:
        mcore_gradfix.apply(**{argument: ["lora_tp_sync", "ple"]})
    for name, state in states(mcore_gradfix.status()).items():
        assert name in str(raised.value)
        assert state == "off"


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"only": "lora_tp_sync", "skip": "lora_tp_sync"}, ValueError, "both asked for and"),
        ({"only": "lora_tp_sync", "average_in_collective": True}, ValueError, "which is off"),
        ({"average_in_collective": "false"}, TypeError, "True, False or None"),
        ({"strict": "0"}, TypeError, "True or False"),
        ({"skip": True}, TypeError, "a patch name or a list"),
        ({"guard": True}, ValueError, "'warn', 'raise' or 'off', not True"),
        ({"guard_every": 10}, ValueError, "needs the guard"),
        ({"guard": "warn", "guard_every": 0}, ValueError, "at least 1"),
        ({"guard": "warn", "guard_every": "10"}, TypeError, "a number of steps"),
        ({"sync": "*.weight"}, TypeError, "must be a dict"),
        ({"sync": {"": "sum"}}, TypeError, "a pattern of parameter names"),
        ({"sync": {"*": "mean"}}, ValueError, "one of sum, average, none, not 'mean'"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        mcore_gradfix.apply(**arguments)


def test_status_as_json():
    command = Path(sys.executable).with_name("mcore-gradfix")
    found = json.loads(run(command, "status", "--json").stdout)
    assert found.keys() == mcore_gradfix.status().keys()
    ple = found["ple_tp_average"]
    assert (ple["state"], ple["version"], ple["known_affected"]) == ("waiting", "1.6.5", True)


def test_status_as_text():
    text = run(sys.executable, "-m", "mcore_gradfix", "status").stdout
    assert "ple_tp_average: waiting" in text
    assert "mcore-bridge 1.6.5, known to be affected" in text


def test_no_command_is_a_usage_error(capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main([])
    assert "usage: mcore-gradfix" in capsys.readouterr().err
