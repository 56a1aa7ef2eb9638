"""The flags and exit codes of `mcore-gradfix selftest`."""

import argparse
import sys

from ..compare.output import printable
from ..harness.accelerator import DEVICES
from ..harness.cleanup import leaving_nothing
from ..harness.progress import progress_line
from ..patching.variables import split_names

_EXIT_CODES = {"passed": 0, "failed": 1, "not_judged": 2}
_INTERRUPTED = 130


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exits with 0 if every case is right, 1 if one is wrong, and 2 if one did not run."
    )
    parser.add_argument("patches", nargs="*", metavar="PATCH", help="run only its cases")
    parser.add_argument(
        "--device", choices=DEVICES, help="default: the accelerators, or the CPU if there are none"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--verbose", action="store_true", help="show the frameworks' logs")
    parser.set_defaults(action=_run)


def _run(arguments: argparse.Namespace) -> int:
    # Only now, since reading the catalogue would slow every other command.
    from . import machine, plan, report

    try:
        with leaving_nothing(), progress_line(arguments.verbose, in_a_log=True) as progress:
            cases = plan.cases_for(split_names(",".join(arguments.patches)))
            if not cases:
                raise ValueError("no case applies: no package that they need is installed")
            from . import workers  # it needs torch

            found = machine.find(arguments.device)
            progress(f"{len(cases)} cases, {found}")
            done = {}
            for result in workers.results(cases, found, arguments.verbose):
                done[result.case] = result
                progress(f"{len(done)} of {len(cases)}, {result.case.name}")
    except KeyboardInterrupt:
        print("mcore-gradfix: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except Exception as error:  # Python's own exit code, 1, would say that a case is wrong
        message = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
        if arguments.json:
            print(report.document("not_judged", error=message))
        print(f"mcore-gradfix: {printable(message)}", file=sys.stderr)
        return _EXIT_CODES["not_judged"]
    whole = report.SelftestReport(found, plan.versions(cases), [done[case] for case in cases])
    print(whole.to_json() if arguments.json else whole)
    return _EXIT_CODES[whole.verdict]
