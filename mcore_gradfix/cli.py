"""The `mcore-gradfix` command."""

import argparse
import dataclasses
import json
from collections.abc import Sequence

from . import PatchStatus, State, __version__, apply


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="mcore-gradfix", description="Fixes for silent gradient faults in parallel training."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "show what apply() finds in this environment, without importing a framework"
    status = commands.add_parser("status", help=summary, description=summary)
    status.add_argument("--json", action="store_true", help="print JSON, keyed by patch name")
    arguments = parser.parse_args(argv)

    found = apply()
    if arguments.json:
        print(
            json.dumps({name: dataclasses.asdict(each) for name, each in found.items()}, indent=2)
        )
    else:
        print("\n\n".join(map(_describe, found.values())))
    return 0


def _describe(found: PatchStatus) -> str:
    why = "takes hold when a job imports the package" if found.state is State.WAITING else found.why
    rows = [("fault", found.fault), ("hits", found.trigger)]
    if found.version is not None:
        verdict = "known to be affected" if found.known_affected else "not a release that we know"
        rows.insert(0, ("installed", f"{found.package} {found.version}, {verdict}"))
    rows.append(("affected", f"{found.package}{found.affected}"))
    rows += [("upstream", link) for link in found.upstream]
    lines = (f"  {label:<10} {text}" for label, text in rows)
    return "\n".join((f"{found.name}: {found.state} ({why})", *lines))
