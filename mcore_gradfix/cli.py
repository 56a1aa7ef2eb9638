"""The `mcore-gradfix` command."""

import argparse
import dataclasses
import json
import os
import signal
import site
import sys
from collections.abc import Sequence
from pathlib import Path

from . import GradfixError, PatchStatus, State, __version__, apply
from .check import cli as check_command
from .check import flags
from .diff import command as diff_command
from .launch import record, run
from .patching.variables import asks_for_patches, forget_variables, read_arguments, set_variables
from .selftest import command as selftest_command


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else [*argv]
    parser = _parser(argv)
    # argparse would hand the options that follow OUT to the command.
    end = argv.index("--") if argv[:1] in (["record"], ["check"]) and "--" in argv else len(argv)
    command = argv[end + 1 :] if end < len(argv) else None
    if argv[:1] == ["check"] and command and len(command) == 1 and _is_a_model(command[0]):
        end, command = len(argv), None
    arguments = parser.parse_args(argv[:end], argparse.Namespace(after_dashes=command))
    try:
        code = int(arguments.action(arguments))
        sys.stdout.flush()
        return code
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it again
        return 128 + signal.SIGPIPE
    except (ValueError, GradfixError) as error:
        parser.exit(2, f"mcore-gradfix: {error}\n")


def _is_a_model(word: str) -> bool:
    """`--` also ends the options before MODEL, as in any command."""
    if os.path.isdir(word):
        return os.path.exists(os.path.join(word, "config.json"))
    return len(word.split()) == 1 and os.path.basename(word) not in ("args.json", "megatron")


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mcore-gradfix", description="Fixes for silent gradient faults in parallel training."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(
        required=True, metavar="{status,check,selftest,run,record,diff,plugin-path}"
    )

    summary = "show what apply() finds in this environment, without importing a framework"
    status = commands.add_parser("status", help=summary, description=summary)
    status.add_argument("--json", action="store_true", help="print JSON, keyed by patch name")
    status.set_defaults(action=_status)

    summary = "compare the gradients of a training command or a model with one rank's"
    check = commands.add_parser(
        "check",
        help=summary,
        description=summary,
        epilog="Exits with 0 if the gradients match, 1 if not, and 2 if they could not be judged.",
        allow_abbrev=False,
    )
    flags.add_arguments(check)
    check.set_defaults(action=lambda arguments: check_command.run(arguments, argv))

    summary = "run each patch's cases off and on, on this machine's accelerators or its CPU"
    selftest = commands.add_parser("selftest", help=summary, description=summary)
    selftest_command.add_arguments(selftest)

    summary = "run a command with the patches on in every Python process that it starts"
    run.add_arguments(commands.add_parser("run", help=summary, description=summary))

    summary = "run a command, and write fingerprints of its gradients to a folder"
    record.add_arguments(commands.add_parser("record", help=summary, description=summary))

    summary = "compare the gradients of two recordings"
    diff_command.add_arguments(commands.add_parser("diff", help=summary, description=summary))

    summary = "print the path of the file for ms-swift's --external_plugins"
    commands.add_parser("plugin-path", help=summary).set_defaults(action=_plugin_path)
    return parser


def _status(arguments: argparse.Namespace) -> int:
    arguments_of_apply, about_the_switch = read_arguments(os.environ), _about_the_switch()
    forget_variables()
    found = apply(**arguments_of_apply)
    if about_the_switch:
        print(f"mcore-gradfix: {about_the_switch}", file=sys.stderr)
    if arguments.json:
        as_dicts = {name: dataclasses.asdict(each) for name, each in found.items()}
        print(json.dumps(as_dicts, indent=2))
    else:
        print("\n\n".join(map(_describe, found.values())))
        print("\nFor the faults by trainer and release, see docs/faults.md in the repository.")
    return 0


def _about_the_switch() -> str | None:
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    if not any(Path(folder, "mcore_gradfix.pth").exists() for folder in folders):
        return (
            "MCORE_GRADFIX=1 does nothing in this environment, whose site-packages lacks "
            "mcore_gradfix.pth, as after `pip install --editable` or `--target`. Start your "
            "command with `mcore-gradfix run --`, or call apply()"
        )
    if set_variables() and not asks_for_patches():
        return "with these variables the patches stay off, unless the script calls apply()"
    return None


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
