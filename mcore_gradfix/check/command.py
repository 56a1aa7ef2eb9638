"""`mcore-gradfix check`."""

import argparse
import contextlib
import dataclasses
import os
import shlex
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence

from ..compare.output import printable
from .api import run_model_check
from .errors import CheckError, first_line
from .flags import interpret
from .report import document

MATCHES, DIFFERS, NOT_JUDGED, INTERRUPTED = 0, 1, 2, 130
_CLEAR_LINE = "\r\033[K"


def run(arguments: argparse.Namespace, argv: Sequence[str]) -> int:
    try:
        with _ending_cleanly(), _progress_line(not arguments.verbose) as progress:
            report = run_model_check(*interpret(arguments), progress)
    except KeyboardInterrupt:
        print("mcore-gradfix: interrupted", file=sys.stderr)
        return INTERRUPTED
    except CheckError as error:
        return _not_judged(error, arguments)
    except Exception as error:  # Python's own exit code, 1, would say that the gradients differ
        message = f"the check itself failed: {type(error).__name__}: {first_line(error)}"
        return _not_judged(CheckError(message, traceback.format_exc()), arguments)
    report = dataclasses.replace(report, command=shlex.join(["mcore-gradfix", *argv]))
    print(report.to_json() if arguments.json else report)
    return MATCHES if report.ok else DIFFERS


def _not_judged(error: CheckError, arguments: argparse.Namespace) -> int:
    if arguments.json:
        print(document("not_judged", error=error.message, details=error.details))
    if error.details and arguments.verbose:
        print(*map(printable, error.details.splitlines()), sep="\n", file=sys.stderr)
    hint = " [--verbose shows more]" if error.details and not arguments.verbose else ""
    print(f"mcore-gradfix: {printable(error.message)}{hint}", file=sys.stderr)
    return NOT_JUDGED


@contextlib.contextmanager
def _ending_cleanly() -> Iterator[None]:
    """Have SIGTERM unwind like Ctrl-C, which removes the temporary files."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@contextlib.contextmanager
def _progress_line(wanted: bool) -> Iterator[Callable[[str], None]]:
    if not (wanted and os.isatty(2)):
        yield lambda _: None
        return
    start = time.monotonic()
    # A descriptor of its own, because standard error is silenced while ranks run.
    with os.fdopen(os.dup(2), "w") as terminal:

        def show(text: str) -> None:
            seconds = time.monotonic() - start
            print(f"{_CLEAR_LINE}[{seconds:3.0f} s] {text} ...", end="", file=terminal, flush=True)

        try:
            yield show
        finally:
            terminal.write(_CLEAR_LINE)
