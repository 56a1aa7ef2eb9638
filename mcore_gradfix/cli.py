"""The `mcore-gradfix` command."""

import argparse
import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path

from . import GradfixError, PatchStatus, State, __version__, apply
from .launch.run import become
from .launch.variables import FLAGS, NAME_LISTS, read_arguments


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.action(arguments))
    except (ValueError, GradfixError) as error:
        parser.exit(2, f"mcore-gradfix: {error}\n")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mcore-gradfix", description="Fixes for silent gradient faults in parallel training."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="{status,run,plugin-path}")

    summary = "show what apply() finds in this environment, without importing a framework"
    status = commands.add_parser("status", help=summary, description=summary)
    status.add_argument("--json", action="store_true", help="print JSON, keyed by patch name")
    status.set_defaults(action=_status)

    summary = "run a command with the patches on in every Python process that it starts"
    run = commands.add_parser("run", help=summary, description=summary)
    for name in NAME_LISTS:
        help_text = f"patch names for apply({name}=...), with commas between"
        run.add_argument(f"--{name}", action="append", metavar="NAMES", help=help_text)
    run.add_argument("--strict", action="store_const", const=["1"], help="raise, do not warn")
    run.add_argument("--average-in-collective", nargs=1, choices=("true", "false"))
    run.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND")
    run.set_defaults(action=_run)

    summary = "print the path of the file for ms-swift's --external_plugins"
    commands.add_parser("plugin-path", help=summary).set_defaults(action=_plugin_path)
    return parser


def _status(arguments: argparse.Namespace) -> int:
    found = apply(**read_arguments(os.environ))
    if arguments.json:
        as_dicts = {name: dataclasses.asdict(each) for name, each in found.items()}
        print(json.dumps(as_dicts, indent=2))
    else:
        print("\n\n".join(map(_describe, found.values())))
    return 0


def _run(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command or not command[0]:
        raise ValueError("run needs a command, as in: mcore-gradfix run -- torchrun train.py")
    given = {name: getattr(arguments, name) for name in (*NAME_LISTS, *FLAGS)}
    return become(command, {name: ",".join(values) for name, values in given.items() if values})


def _plugin_path(_: argparse.Namespace) -> int:
    print(Path(__file__).resolve().parent / "launch" / "ms_swift" / "mcore_gradfix_plugin.py")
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
