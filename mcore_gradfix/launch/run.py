"""`mcore-gradfix run`: become a command, with the variables set."""

import argparse
import os
import signal
import site
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import apply
from ..patching.options import GUARD_MODES
from .variables import ARGUMENTS, NAME_LISTS, ON_CPU, SWITCH, read_arguments, variable_for

_NOT_EXECUTABLE, _NOT_FOUND = 126, 127  # as a shell has it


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
    return become(command, apply_options(arguments), on_cpu=arguments.cpu)


def become(
    command: Sequence[str], options: Mapping[str, str], patched: bool = True, on_cpu: bool = False
) -> int:
    """Replacing this process keeps the command's signals and exit code. Returns only on failure.

    Raises:
        ValueError: An option is wrong, or the variables would have no effect.
    """
    environment = {**os.environ, SWITCH: str(int(patched))}
    environment.update({variable_for(name): value for name, value in options.items()})
    if on_cpu:
        environment[ON_CPU] = "1"
    apply(**read_arguments(environment))  # to fail once, and not in every rank
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    if not any(Path(folder, "mcore_gradfix.pth").exists() for folder in folders):
        raise ValueError(
            "mcore_gradfix.pth is not in site-packages, so the command would run unpatched; "
            "install mcore-gradfix with a plain `pip install`, not --editable or --target"
        )
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        print(f"mcore-gradfix: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
