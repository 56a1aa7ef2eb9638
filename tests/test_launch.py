"""The variable, `mcore-gradfix run` and the plugins, in real processes."""

import argparse
import inspect
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import mcore_gradfix
from mcore_gradfix.launch import run as run_command
from mcore_gradfix.patching.variables import read_arguments
from tests.support import run, run_python

COMMAND = Path(sys.executable).with_name("mcore-gradfix")
STATE = "import mcore_gradfix as g; print(g.status()['ple_tp_average'].state)"


def with_variables(**variables):
    return {**os.environ, **{f"MCORE_GRADFIX{name}": value for name, value in variables.items()}}


ON = {"": "1"}


def test_without_the_variable_nothing_is_imported():
    code = "import sys; print('mcore_gradfix' in sys.modules)"
    assert run_python(code, env=with_variables()).stdout == "False\n"


@pytest.mark.parametrize(
    ("variables", "state"),
    [
        (ON, "waiting"),
        ({"": " True "}, "waiting"),
        ({"": "0"}, "off"),
        ({**ON, "_SKIP": "lora_tp_sync, ple_tp_average"}, "off"),
        ({**ON, "_ONLY": ""}, "waiting"),
        ({"_GUARD": "raise"}, "waiting"),
        ({"": "0", "_GUARD": "raise"}, "off"),
        ({"_SKIP": "lora_tp_sync"}, "off"),
    ],
)
def test_the_variable_applies_at_start_up(variables, state):
    done = run_python(STATE, env=with_variables(**variables))
    assert (done.stdout, done.stderr) == (f"{state}\n", "")


OPTIONS = """
import mcore_gradfix
mcore_gradfix.apply({})
options = mcore_gradfix._engine._options
print(options.strict, options.guard, "lora_seed" in options.off)"""


def test_a_bare_apply_keeps_what_run_was_given():
    options = ("--strict", "--guard", "raise", "--skip", "lora_seed")
    done = run(COMMAND, "run", *options, "--", sys.executable, "-c", OPTIONS.format(""))
    assert (done.stdout, done.stderr) == ("True raise True\n", "")


def test_an_argument_wins_over_its_variable_and_the_user_is_told():
    variables = with_variables(_GUARD="raise", _SKIP="lora_seed")
    done = run_python(OPTIONS.format("guard='off'"), env=variables)
    assert done.stdout == "False None True\n"
    assert "MCORE_GRADFIX_GUARD does not hold" in done.stderr


def test_a_job_that_heeded_no_variable_is_told():
    code = "import sys; sys.modules['deepspeed'] = sys"
    done = run_python(code, env={**with_variables(_STRICT="1"), "RANK": "0"})
    assert "MCORE_GRADFIX_STRICT had no effect" in done.stderr


def test_record_fails_if_nothing_was_recorded(tmp_path):
    done = run(COMMAND, "record", tmp_path / "out", "--", sys.executable, "-c", "0", exit_code=2)
    assert "recorded" in done.stderr


def test_status_into_a_closed_pipe_is_quiet():
    with subprocess.Popen(
        [COMMAND, "status"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as each:
        each.stdout.close()
        assert each.stderr.read() == b""


def test_every_argument_has_a_variable():
    values = {"ONLY": "a,b", "SKIP": "c d", "ENABLE": "e", "STRICT": "yes"}
    values |= {"GUARD": "Raise", "GUARD_EVERY": " 500", "SYNC": "*.a=sum, *=none,*.a=Average"}
    values |= {"RECORD": "out", "RECORD_STEPS": "2", "RECORD_FROM": "7", "RECORD_NOISE": "on"}
    environment = {f"MCORE_GRADFIX_{name}": value for name, value in values.items()}
    found = read_arguments({**environment, "MCORE_GRADFIX_AVERAGE_IN_COLLECTIVE": "0"})
    assert found.keys() == inspect.signature(mcore_gradfix.apply).parameters.keys()
    assert list(found.pop("sync").items()) == [("*", "none"), ("*.a", "average")]
    assert found == {
        "only": ["a", "b"],
        "skip": ["c", "d"],
        "enable": ["e"],
        "strict": True,
        "average_in_collective": False,
        "guard": "raise",
        "guard_every": 500,
        "record": "out",
        "record_from": 7,
        "record_noise": True,
        "record_steps": 2,
    }


def test_one_variable_turns_the_guard_off():
    environment = {"MCORE_GRADFIX_GUARD": "off", "MCORE_GRADFIX_GUARD_EVERY": "5"}
    assert read_arguments(environment) == {"guard": None}


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"": "ture"}, "MCORE_GRADFIX must be one of"),
        ({**ON, "_STRCT": "1"}, "unknown variable 'MCORE_GRADFIX_STRCT'"),
        ({**ON, "_STRICT": "2"}, "MCORE_GRADFIX_STRICT must be one of"),
        ({**ON, "_SKIP": "ple"}, "unknown patch 'ple'"),
        ({**ON, "_GUARD": "1"}, "MCORE_GRADFIX_GUARD must be one of warn, raise, off"),
        ({**ON, "_GUARD": "warn", "_GUARD_EVERY": "1e3"}, "must be a number of steps"),
        ({**ON, "_SYNC": "*.weight"}, "MCORE_GRADFIX_SYNC must hold rules such as"),
    ],
)
def test_a_mistyped_variable_stops_the_process_with_one_line(variables, message):
    done = run_python("print('ran')", env=with_variables(**variables), exit_code=2)
    (line,) = done.stderr.splitlines()
    assert message in line
    assert not done.stdout


def test_a_sitecustomize_module_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('customized')")
    done = run_python(STATE, env={**with_variables(**ON), "PYTHONPATH": str(tmp_path)})
    assert done.stdout == "customized\nwaiting\n"


def test_run_reaches_spawned_children(tmp_path):
    (tmp_path / "spawn.py").write_text(
        "import multiprocessing as m\n"
        "if __name__ == '__main__':\n"
        f"    m.get_context('spawn').Process(target=exec, args=({STATE!r}, {{}})).start()"
    )
    assert run(COMMAND, "run", "--", sys.executable, tmp_path / "spawn.py").stdout == "waiting\n"


def test_run_keeps_the_arguments_and_the_exit_code():
    arguments = ["--strict", "--", "two words", "$HOME; *", ""]
    code = "import json, sys; print(json.dumps(sys.argv[1:])); sys.exit(7)"
    done = run(COMMAND, "run", "--", sys.executable, "-c", code, *arguments, exit_code=7)
    assert json.loads(done.stdout) == arguments


def test_run_passes_its_options_on():
    options = ("--skip", "ple_tp_average", "--skip=lora_tp_sync", "--average-in-collective=false")
    assert run(COMMAND, "run", *options, "--", sys.executable, "-c", STATE).stdout == "off\n"


def test_run_has_a_flag_for_the_guard_and_for_sync():
    run_command.add_arguments(parser := argparse.ArgumentParser())
    flags = "--guard raise --guard-every 50 --sync *.a=sum --sync b=none -- train --guard"
    arguments = parser.parse_args(flags.split())
    assert arguments.command == ["--", "train", "--guard"]
    expected = {"guard": "raise", "guard_every": "50", "sync": "*.a=sum,b=none"}
    assert run_command.apply_options(arguments) == expected


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGPIPE])
def test_run_keeps_signals(sent):
    command = [COMMAND, "run", "--", "sh", "-c", "echo ready; exec sleep 60"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(sent)
        assert process.wait(30) == -sent


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        ((), 2, "needs a command"),
        (("--skip", "ple", "--", "true"), 2, "unknown patch 'ple'"),
        (("--", "no-such-command"), 127, "cannot run 'no-such-command'"),
        (("--", "/"), 126, "cannot run '/'"),
    ],
)
def test_run_with_bad_input(arguments, exit_code, message):
    assert message in run(COMMAND, "run", *arguments, exit_code=exit_code).stderr


@pytest.mark.parametrize(("variables", "state"), [({}, "waiting"), ({"": "0"}, "off")])
def test_the_plugin_file_applies_unless_switched_off(variables, state):
    path = run(COMMAND, "plugin-path").stdout.strip()
    code = f"import runpy; runpy.run_path({path!r}); {STATE}"
    assert run_python(code, env=with_variables(**variables)).stdout == f"{state}\n"


@pytest.mark.parametrize(("value", "state"), [("1", "waiting"), ("", "off")])
def test_the_verl_entry_point_acts_only_with_the_variable(value, state):
    code = f"""
import os; os.environ["MCORE_GRADFIX"] = {value!r}  # too late for the .pth file
from importlib.metadata import entry_points
entry_points(group="verl.plugins")["mcore_gradfix"].load()
{STATE}"""
    assert run_python(code).stdout == f"{state}\n"
