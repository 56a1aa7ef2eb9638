"""`mcore-gradfix check`."""

import argparse
import dataclasses
import os
import shlex
import sys
import traceback
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from ..compare.output import EXIT_CODES, printable
from ..harness.cleanup import leaving_nothing
from ..harness.progress import progress_line
from ..patching.variables import variable_for
from . import host
from .disclosure import shown_command, shown_options, without_withheld
from .errors import CheckError, first_line
from .flags import chosen_patches, given_in
from .inputs.command_line import words_of
from .options import PATCH_ARGUMENTS
from .report import document
from .trainer_spec import Order
from .trainers import order_for, order_for_a_command

INTERRUPTED = 130
_OF_A_JOB = ("NPROC_PER_NODE", "NNODES", "USE_HF")


def run(arguments: argparse.Namespace, argv: Sequence[str]) -> int:
    takes_long = arguments.after_dashes is not None or arguments.device not in (None, "cpu")
    try:
        with (
            leaving_nothing(),
            progress_line(arguments.verbose, takes_long) as progress,
            _order(arguments) as order,
        ):
            patches = chosen_patches(arguments, order.variables)
            options = dataclasses.replace(order.options, patches=patches)
            report = host.call(dataclasses.replace(order, options=options), progress)
    except KeyboardInterrupt:
        print("mcore-gradfix: interrupted", file=sys.stderr)
        return INTERRUPTED
    except CheckError as error:
        return _not_judged(error, arguments)
    except Exception as error:  # Python's own exit code, 1, would say that the gradients differ
        message = f"the check itself failed: {type(error).__name__}: {first_line(error)}"
        return _not_judged(CheckError(message, traceback.format_exc()), arguments)
    report = dataclasses.replace(report, command=_to_repeat(argv, _command_of(arguments)))
    print(report.to_json() if arguments.json else report)
    return EXIT_CODES[report.verdict]


def _order(arguments: argparse.Namespace) -> AbstractContextManager[Order]:
    if arguments.after_dashes is None:
        return nullcontext(order_for(None, given_in(arguments)))
    return order_for_a_command(words_of(arguments.after_dashes), given_in(arguments))


def _command_of(arguments: argparse.Namespace) -> list[str]:
    try:
        return words_of(arguments.after_dashes or ())
    except CheckError:
        return []


def _to_repeat(argv: Sequence[str], command: Sequence[str]) -> str:
    """With the variables that decide what is checked."""
    names = [*map(variable_for, PATCH_ARGUMENTS), *(_OF_A_JOB if command else ())]
    variables = [f"{n}={shlex.quote(os.environ[n])}" for n in names if os.environ.get(n)]
    ours = shown_options(argv[: argv.index("--") + 1] if command else argv)
    return " ".join([*variables, shlex.join(["mcore-gradfix", *ours, *shown_command(command)])])


def _not_judged(error: CheckError, arguments: argparse.Namespace) -> int:
    command = _command_of(arguments)
    error = CheckError(*(without_withheld(each, command) for each in error.args))
    if arguments.json:
        print(document("not_judged", error=error.message, details=error.details))
    if error.details and arguments.verbose:
        print(*map(printable, error.details.splitlines()), sep="\n", file=sys.stderr)
    hint = " [--verbose shows more]" if error.details and not arguments.verbose else ""
    print(f"mcore-gradfix: {printable(error.message)}{hint}", file=sys.stderr)
    return EXIT_CODES["not_judged"]
