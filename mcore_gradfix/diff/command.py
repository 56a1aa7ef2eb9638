"""`mcore-gradfix diff`."""

import argparse
import sys

from ..compare.errors import CannotJudge
from ..compare.output import EXIT_CODES, printable
from ..record.file import DTYPES
from .api import diff
from .report import document


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exits with 0 if they match, 1 if they differ, and 2 if not all could be judged."
    )
    parser.add_argument("a", metavar="A", help="the folder of the reference run")
    parser.add_argument("b", metavar="B", help="the folder of the other run")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--dtype", choices=DTYPES, help="allow this dtype's rounding (default: the coarsest seen)"
    )
    parser.add_argument(
        "--trust-samples", action="store_true", help="compare even if the samples seem to differ"
    )
    parser.add_argument("--steps", type=int, metavar="N", help="compare only the first N recorded")
    parser.set_defaults(action=_run)


def _run(arguments: argparse.Namespace) -> int:
    options = {name: getattr(arguments, name) for name in ("dtype", "trust_samples", "steps")}
    if arguments.steps is not None and arguments.steps < 1:
        raise ValueError(f"--steps must be at least 1, not {arguments.steps}")
    try:
        report = diff(arguments.a, arguments.b, **options)
        print(report.to_json() if arguments.json else report)
        return EXIT_CODES[report.verdict]
    except CannotJudge as error:
        message = str(error)
    except Exception as error:  # Python's own exit code, 1, would say that the runs differ
        message = f"the comparison itself failed: {error!r}"
    if arguments.json:
        print(document("not_judged", error=message))
    print(f"mcore-gradfix: {printable(message)}", file=sys.stderr)
    return EXIT_CODES["not_judged"]
