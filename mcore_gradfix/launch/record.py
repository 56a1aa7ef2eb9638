"""`mcore-gradfix record`: run a command with the variables for a recording set."""

import argparse
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..patching.variables import variable_for
from ..record.file import NOISE_FLOOR, rank_files
from .run import add_apply_options, apply_options, cannot_run, environment_for

_PASSED_ON = signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s OUT [--unpatched] [--noise-floor] [--steps N] [options] -- COMMAND"
    parser.epilog = "Exits as the command does, or with 2 if it succeeded and nothing was recorded."
    parser.add_argument("out", metavar="OUT", help="the folder to write to")
    parser.add_argument("without_dashes", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--unpatched", action="store_true", help="leave the patches off")
    parser.add_argument(
        "--noise-floor",
        action="store_true",
        help="measure the rounding, with one more run that ends after the recorded steps",
    )
    parser.add_argument(
        "--steps", type=int, default=1, metavar="N", help="record N steps (default: 1)"
    )
    parser.add_argument(
        "--from-step", type=int, default=1, metavar="N", help="start at the trainer's step N"
    )
    add_apply_options(parser)
    parser.set_defaults(action=_record)


def _record(arguments: argparse.Namespace) -> int:
    command, options = arguments.after_dashes, apply_options(arguments)
    if arguments.without_dashes or not command or not command[0] or not arguments.out.strip():
        raise ValueError(
            "record needs a folder and a command, as in: "
            "mcore-gradfix record OUT -- torchrun train.py"
        )
    for flag, count in (("--steps", arguments.steps), ("--from-step", arguments.from_step)):
        if count < 1:
            raise ValueError(f"{flag} must be at least 1, not {count}")
    if arguments.unpatched and options:
        raise ValueError(f"--unpatched cannot go with --{next(iter(options)).replace('_', '-')}")
    folder = Path(arguments.out).expanduser().absolute()
    # The disturbed run comes first, so that the real one has the last word on what both save.
    folders = [folder / NOISE_FLOOR] * arguments.noise_floor
    if not (folders and folder.is_dir() and rank_files(folder)):  # else only the floor is added
        folders.append(folder)
    for each in reversed(folders):
        _prepare(each)
    options |= {"record": str(folder), "record_steps": str(arguments.steps)}
    options["record_from"] = str(arguments.from_step)
    environment = environment_for(command, options, not arguments.unpatched, arguments.cpu)
    for each in folders:
        is_disturbed = {variable_for("record_noise"): str(int(each != folder))}
        if code := _wait_for(command, environment | is_disturbed):
            return code
        if not rank_files(each):
            step = "a step" if arguments.from_step == 1 else f"step {arguments.from_step}"
            raise ValueError(
                f"the command ended, and recorded nothing in {str(each)!r}: no optimizer took "
                f"{step} in a Python on this machine that had our variables"
            )
    return 0


def _wait_for(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """It gets the signals that we get, and we end by the one that ends it."""
    try:
        process = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        return cannot_run(command, error)

    def pass_on(number: int, _: object) -> None:
        if number != signal.SIGINT or not _is_in_the_foreground():  # Ctrl-C reaches both
            process.send_signal(number)

    for number in _PASSED_ON:
        signal.signal(number, pass_on)
    if (code := process.wait()) < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    return code


def _is_in_the_foreground() -> bool:
    try:
        with open("/dev/tty", "rb") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _prepare(folder: Path) -> None:
    """To fail before the job starts. Its nodes may share the folder: none writes before a step."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(f"cannot make the folder {str(folder)!r}: {error.strerror}") from error
    if rank_files(folder):
        raise ValueError(f"{str(folder)!r} already holds a recording; name another folder")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise ValueError(f"cannot write to the folder {str(folder)!r}")
