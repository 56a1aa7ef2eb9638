"""`mcore-gradfix diff`."""

import argparse
import sys

from ..compare.errors import CannotJudge
from ..compare.output import printable
from ..record.file import DTYPES
from .api import diff
from .report import document

MATCHES, DIFFERS, NOT_JUDGED = 0, 1, 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exits with 0 if they match, 1 if they differ, and 2 if they cannot be compared."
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
    parser.set_defaults(action=_run)


def _run(arguments: argparse.Namespace) -> int:
    options = {"dtype": arguments.dtype, "trust_samples": arguments.trust_samples}
    try:
        report = diff(arguments.a, arguments.b, **options)
        print(report.to_json() if arguments.json else report)
        return MATCHES if report.ok else DIFFERS
    except CannotJudge as error:
        message = str(error)
    except Exception as error:  # Python's own exit code, 1, would say that the runs differ
        message = f"the comparison itself failed: {error!r}"
    if arguments.json:
        print(document("not_judged", error=message))
    print(f"mcore-gradfix: {printable(message)}", file=sys.stderr)
    return NOT_JUDGED
