"""`mcore-gradfix run`: become a command, with the variables set."""

import argparse
import itertools
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import apply
from ..patching.options import GUARD_MODES
from ..patching.variables import (
    ARGUMENTS,
    NAME_LISTS,
    ON_CPU,
    SWITCH,
    forget_variables,
    read_arguments,
    variable_for,
)

_NOT_EXECUTABLE, _NOT_FOUND = 126, 127  # as a shell has it
_ANY_PYTHON = Path(__file__).resolve().with_name("any_python")
_HAS_STARTED = "import sys; sys.exit('mcore_gradfix.launch.startup' not in sys.modules)"


def add_patch_names(parser: Any) -> None:
    for name in NAME_LISTS:
        help_text = f"patch names for apply({name}=...), with commas between"
        parser.add_argument(f"--{name}", action="append", metavar="NAMES", help=help_text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_apply_options(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND")
    parser.set_defaults(action=_run)


def add_apply_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cpu", action="store_true", help="let the CPU stand in for each GPU")
    add_patch_names(parser)
    parser.add_argument("--strict", action="store_const", const=["1"], help="raise, do not warn")
    parser.add_argument("--average-in-collective", nargs=1, choices=("true", "false"))
    parser.add_argument(
        "--guard",
        nargs=1,
        choices=(*GUARD_MODES, "off"),
        help="check how the job syncs its gradients, on its first steps",
    )
    parser.add_argument("--guard-every", nargs=1, metavar="N", help="and on every Nth step")
    parser.add_argument(
        "--sync",
        action="append",
        metavar="PATTERN=POLICY",
        help="reduce the parameters that match over TP by sum, average or none",
    )


def apply_options(arguments: argparse.Namespace) -> dict[str, str]:
    given = {name: getattr(arguments, name, None) for name in ARGUMENTS}
    return {name: ",".join(values) for name, values in given.items() if values}


def _run(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command or not command[0]:
        raise ValueError("run needs a command, as in: mcore-gradfix run -- torchrun train.py")
    environment = environment_for(command, apply_options(arguments), on_cpu=arguments.cpu)
    return become(command, environment)


def environment_for(
    command: Sequence[str], options: Mapping[str, str], patched: bool = True, on_cpu: bool = False
) -> dict[str, str]:
    """Raises `ValueError` if an option is wrong, or if the command would not heed them."""
    environment = {**os.environ, SWITCH: str(int(patched))}
    environment.update({variable_for(name): value for name, value in options.items()})
    if on_cpu:
        environment[ON_CPU] = "1"
    arguments = read_arguments(environment)
    forget_variables()
    apply(**arguments)  # to fail once, and not in every rank
    paths = [str(_ANY_PYTHON), environment.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if _is_python(command[0]):
        _require_our_start_up(command, environment)
    return environment


def _is_python(program: str) -> bool:
    return bool(
        re.fullmatch(r"python[\d.]*t?", os.path.basename(program)) and shutil.which(program)
    )


def _require_our_start_up(command: Sequence[str], environment: Mapping[str, str]) -> None:
    """With the options by which a Python skips parts of its start-up, such as `-S`."""
    given = "".join(itertools.takewhile(re.compile(r"-[bBdEiIOPqsSuv]+").fullmatch, command[1:]))
    options = [f"-{letter}" for letter in "EIsS" if letter in given]
    probe = [command[0], *options, "-c", _HAS_STARTED]
    done = subprocess.run(probe, env=environment, capture_output=True, check=False)
    if done.returncode:
        raise ValueError(
            f"{shlex.join([command[0], *options])} would run unpatched, since it does not load "
            "mcore-gradfix as it starts. Install the package in that Python's environment"
        )


def become(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Replacing this process keeps the command's signals and exit code. Returns only on failure."""
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        return cannot_run(command, error)


def cannot_run(command: Sequence[str], error: OSError) -> int:
    print(f"mcore-gradfix: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
    return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
