"""`mcore-gradfix check`."""

import argparse
import contextlib
import dataclasses
import os
import shlex
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence

from ..compare.output import printable
from ..launch.variables import variable_for
from .api import PATCH_ARGUMENTS, run_command_check, run_model_check
from .cleanup import leaving_nothing
from .deepspeed_api import run_deepspeed_check
from .errors import CheckError, first_line
from .flags import interpret, interpret_command, interpret_deepspeed
from .ms_swift.command_line import without_secrets
from .report import document

MATCHES, DIFFERS, NOT_JUDGED, INTERRUPTED = 0, 1, 2, 130
_OF_A_JOB = ("NPROC_PER_NODE", "NNODES", "USE_HF")
_CLEAR_LINE = "\r\033[K"


def run(arguments: argparse.Namespace, argv: Sequence[str]) -> int:
    try:
        with leaving_nothing(), _progress_line(arguments) as progress:
            if deepspeed := interpret_deepspeed(arguments):
                report = run_deepspeed_check(*deepspeed, progress)
            elif command := interpret_command(arguments):
                report = run_command_check(*command, progress)
            else:
                report = run_model_check(*interpret(arguments), progress)
    except KeyboardInterrupt:
        print("mcore-gradfix: interrupted", file=sys.stderr)
        return INTERRUPTED
    except CheckError as error:
        return _not_judged(error, arguments)
    except Exception as error:  # Python's own exit code, 1, would say that the gradients differ
        message = f"the check itself failed: {type(error).__name__}: {first_line(error)}"
        return _not_judged(CheckError(message, traceback.format_exc()), arguments)
    report = dataclasses.replace(report, command=_to_repeat(argv))
    print(report.to_json() if arguments.json else report)
    return MATCHES if report.ok else DIFFERS


def _to_repeat(argv: Sequence[str]) -> str:
    """With the variables that decide what is checked."""
    names = [*map(variable_for, PATCH_ARGUMENTS), *(_OF_A_JOB if "--" in argv else ())]
    variables = [f"{n}={shlex.quote(os.environ[n])}" for n in names if os.environ.get(n)]
    return " ".join([*variables, shlex.join(["mcore-gradfix", *without_secrets(argv)])])


def _not_judged(error: CheckError, arguments: argparse.Namespace) -> int:
    if arguments.json:
        print(document("not_judged", error=error.message, details=error.details))
    if error.details and arguments.verbose:
        print(*map(printable, error.details.splitlines()), sep="\n", file=sys.stderr)
    hint = " [--verbose shows more]" if error.details and not arguments.verbose else ""
    print(f"mcore-gradfix: {printable(error.message)}{hint}", file=sys.stderr)
    return NOT_JUDGED


@contextlib.contextmanager
def _progress_line(arguments: argparse.Namespace) -> Iterator[Callable[[str], None]]:
    """On a terminal it is one line. A command's check takes longer, so a log gets lines too."""
    on_terminal = os.isatty(2) and not arguments.verbose
    if not on_terminal and arguments.after_dashes is None:
        yield lambda _: None
        return
    before, after = (_CLEAR_LINE, "") if on_terminal else ("", "\n")
    start = time.monotonic()
    # A descriptor of its own, because standard error is silenced while ranks run.
    with os.fdopen(os.dup(2), "w") as terminal:

        def show(text: str) -> None:
            seconds = time.monotonic() - start
            print(f"{before}[{seconds:3.0f} s] {text} ...", end=after, file=terminal, flush=True)

        try:
            yield show
        finally:
            with contextlib.suppress(OSError):  # the terminal may have hung up
                terminal.write(before)
                terminal.flush()
