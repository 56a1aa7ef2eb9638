"""The flags of `mcore-gradfix check`, from the trainers' declarations."""

import argparse
import os
from collections.abc import Mapping
from typing import Any

from ..launch.run import add_patch_names
from ..patching.variables import NAME_LISTS, read_arguments, split_names
from .errors import CheckError
from .options import PATCH_ARGUMENTS, BaseOptions, Option, declared
from .trainers import TRAINERS

_EVERY_CHECK = "every check"
_TRUTH = {"true": True, "1": True, "false": False, "0": False}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    ways = (way for trainer in TRAINERS for way in trainer.usage)
    parser.usage = "\n       ".join(f"%(prog)s [--unpatched] [--json] {way}" for way in ways)
    parser.add_argument(
        "model", nargs="?", metavar="MODEL", help="a Hugging Face Hub id, a folder or a config.json"
    )
    groups = {title: parser.add_argument_group(title) for title, _ in _flags().values()}
    for title, flag in _flags().values():
        _add(groups[title], flag)
    add_patch_names(groups[_EVERY_CHECK])
    groups[_EVERY_CHECK].add_argument("--json", action="store_true", help="print JSON")


def given_in(arguments: argparse.Namespace) -> dict[str, Any]:
    """By the names and with the values of Python's keywords."""
    values = {name: value for name, value in vars(arguments).items() if value is not None}
    given = {n: flag.parse(values[n]) for n, (_, flag) in _flags().items() if n in values}
    return given | ({"model": values["model"]} if "model" in values else {})


def chosen_patches(arguments: argparse.Namespace, variables: Mapping[str, str]) -> dict[str, Any]:
    """Our flags hold over the command's variables, and those over the shell's."""
    try:
        found = read_arguments({**os.environ, **variables})
    except ValueError as error:
        raise CheckError(str(error)) from error
    lists = {n: split_names(",".join(v)) for n in NAME_LISTS if (v := getattr(arguments, n))}
    return {name: value for name, value in found.items() if name in PATCH_ARGUMENTS} | lists


def _flags() -> dict[str, tuple[str, Option]]:
    """Each with the title that the help lists it under. That is its last trainer's."""
    flags = {flag.name: (trainer.title, flag) for trainer in TRAINERS for flag in trainer.flags}
    return flags | {flag.name: (_EVERY_CHECK, flag) for flag in declared(BaseOptions)}


def _add(group: Any, flag: Option) -> None:
    """Megatron writes dashes, and ms-swift underscores. The help would be unreadable with both."""
    default = "" if flag.default_in_words == "unset" else f" (default: {flag.default_in_words})"
    shown = {"dest": flag.name, "default": None, "help": (flag.help + default).replace("%", "%%")}
    hidden = {**shown, "help": argparse.SUPPRESS}
    dashed = [*dict.fromkeys(f"--{name.replace('_', '-')}" for name in (flag.name, flag.key))]
    if flag.flag:
        group.add_argument(dashed[0], **shown, **flag.flag)
        if others := {*dashed, f"--{flag.name}", f"--{flag.key}"} - {dashed[0]}:
            group.add_argument(*sorted(others), **hidden, **flag.flag)
        return
    group.add_argument(*dashed, **shown, action=argparse.BooleanOptionalAction)
    if "_" in flag.key:  # as in ms-swift's `--sequence_parallel true`
        group.add_argument(f"--{flag.key}", **hidden, type=_truth, nargs="?", const=True)


def _truth(word: str) -> bool:
    if word.lower() not in _TRUTH:
        raise argparse.ArgumentTypeError(f"must be true or false, not {word!r}")
    return _TRUTH[word.lower()]
