"""The flags of `mcore-gradfix check`, and what they ask for."""

import argparse
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..harness.layout import Layout
from ..launch.run import add_patch_names
from ..patching.variables import NAME_LISTS, RECORDING, read_arguments, split_names
from .api import has_ms_swift
from .configs.source import read_json
from .configs.swift_args import (
    AXES,
    EDGE_STAGES,
    SwiftArgs,
    is_saved_run,
    needs_the_trainer,
    read_swift_args,
    saved_run_file,
)
from .declaration import declared
from .deepspeed.options import DRIVERS, DeepSpeedOptions
from .errors import CheckError
from .layout import MAX_RANKS
from .ms_swift.command_line import Command, read_command
from .options import CommandOptions, Options

_TRUTH = {"true": True, "1": True, "false": False, "0": False}
_OF_DEEPSPEED = ("driver", "unused_parameters")


def _spellings(*names: str) -> list[str]:
    """Megatron writes dashes, and ms-swift underscores."""
    return [*dict.fromkeys(f"--{n}" for name in names for n in (name.replace("_", "-"), name))]


def _add(parser: Any, shown: str, *names: str, **options: Any) -> None:
    """Only the first spelling appears in the help, which would otherwise be unreadable."""
    first, *others = _spellings(shown, *names)
    parser.add_argument(first, **options)
    if others:
        parser.add_argument(*others, **{**options, "help": argparse.SUPPRESS})


def _add_switch(parser: Any, name: str, alias: str, help: str) -> None:
    flags = dict.fromkeys(f"--{each.replace('_', '-')}" for each in (name, alias))
    parser.add_argument(*flags, dest=name, action=argparse.BooleanOptionalAction, help=help)
    if "_" in alias:  # as in ms-swift's `--sequence_parallel true`
        hidden: dict[str, Any] = {"nargs": "?", "const": True, "help": argparse.SUPPRESS}
        parser.add_argument(f"--{alias}", dest=name, type=_truth, **hidden)


def _truth(word: str) -> bool:
    if word.lower() not in _TRUTH:
        raise argparse.ArgumentTypeError(f"must be true or false, not {word!r}")
    return _TRUTH[word.lower()]


def _assignment(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"must be FIELD=VALUE, not {text!r}")
    try:
        word = {"True": "true", "False": "false", "None": "null"}.get(value, value)
        return name.replace("-", "_"), json.loads(word)
    except ValueError:
        return name.replace("-", "_"), value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", metavar="MODEL", help="a Hugging Face Hub id, a folder or a config.json"
    )
    layout = parser.add_argument_group(
        "layout", "Sizes default to 1, and DP to the least that fits the experts."
    )
    for axis, name in AXES.items():
        _add(layout, axis, name, dest=axis, type=int, metavar="N", help=f"or {_spellings(name)[0]}")
    for name in EDGE_STAGES:
        _add(layout, name, dest=name, type=int, metavar="N", help="for an uneven pipeline")
    _add_switch(layout, "sp", "sequence_parallel", "sequence parallelism")

    job, check = parser.add_argument_group("job"), parser.add_argument_group("check")
    for each in declared(Options):
        group = job if each.is_setting else check
        help = f"{each.help} (default: {each.default_in_words})".replace("%", "%%")
        if each.flag:
            _add(group, each.name, each.key, dest=each.name, default=None, help=help, **each.flag)
        else:
            _add_switch(group, each.name, each.key, help)
    job.add_argument(
        "--set",
        action="append",
        default=[],
        type=_assignment,
        metavar="FIELD=VALUE",
        help="set any field of the Megatron or DeepSpeed config",
    )
    _add(job, "from_args", metavar="FILE", help="start from an args.json that ms-swift saved")
    deepspeed = parser.add_argument_group(
        "DeepSpeed", "MODEL is optional. --set and --ep apply too."
    )
    deepspeed.add_argument("--deepspeed", metavar="FILE", help="its config, or accelerate's")
    deepspeed.add_argument(
        "--driver", choices=DRIVERS, help="what drives the engine (default: as the config suggests)"
    )
    _add(
        deepspeed,
        "unused_parameters",
        action="store_true",
        default=None,
        help="some parameters take part in only some micro-batches",
    )
    add_patch_names(check)
    check.add_argument("--json", action="store_true", help="print JSON")


def _given(arguments: argparse.Namespace) -> dict[str, Any]:
    """An `args.json` in MODEL's place counts as `--from-args`."""
    flags = {name: value for name, value in vars(arguments).items() if value is not None}
    if "from_args" not in flags and _is_a_run(flags.get("model", "")):
        flags["from_args"] = flags.pop("model")
    return flags


def _is_a_run(name: str) -> bool:
    """A folder with a config is a model, whatever else it holds."""
    path = saved_run_file(name)
    is_model = path != Path(name).expanduser() and (path.parent / "config.json").exists()
    if not name or is_model or not os.path.isfile(path):
        return False
    content = read_json(path)
    is_of_megatron = AXES["tp"] in content
    if (
        is_saved_run(content)
        and not is_of_megatron
        and (path.parent / "adapter_config.json").exists()
    ):
        return False
    return is_saved_run(content) or (is_of_megatron and path.name == "args.json")


def interpret_deepspeed(
    arguments: argparse.Namespace,
) -> tuple[str | Command, str | None, DeepSpeedOptions] | None:
    """`None` if the check is not of DeepSpeed."""
    flags = {name: value for name, value in vars(arguments).items() if value is not None}
    given, variables = flags.get("deepspeed"), dict[str, str]()
    if "after_dashes" in flags:
        if given is not None:
            raise CheckError(
                "--deepspeed cannot go with a command: put it among the command's flags"
            )
        if (command := read_command(flags["after_dashes"])).program == "swift":
            given, variables = command, {**command.variables}
    if given is None:
        if stray := [name for name in _OF_DEEPSPEED if name in flags]:
            raise CheckError(f"{_flag(stray[0])} needs --deepspeed")
        return None
    own = {each.name for each in declared(DeepSpeedOptions)} | {*_OF_DEEPSPEED, "ep"}
    of_megatron = {"sp", "from_args", *AXES, *EDGE_STAGES, *(e.name for e in declared(Options))}
    if unfit := sorted(of_megatron & flags.keys() - own):
        raise CheckError(
            f"{_flag(unfit[0])} is for Megatron. The DeepSpeed config describes the job, and "
            "--set changes it, as in --set bf16.enabled=false"
        )
    options = {name: flags[name] for name in own & flags.keys()}
    options |= {"config": dict(flags["set"]), "patches": _patches(flags, variables)}
    return given, flags.get("model"), DeepSpeedOptions(**options)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def interpret_command(arguments: argparse.Namespace) -> tuple[Command, CommandOptions] | None:
    """`None` if the check is of a model, under our own step."""
    flags = _given(arguments)
    own = {each.name: each for each in declared(CommandOptions)}
    about_the_job = {"model", "sp", *AXES, *EDGE_STAGES, *(each.name for each in declared(Options))}
    unfit = sorted(about_the_job & flags.keys() - own.keys()) + ["set"] * bool(flags["set"])
    if (words := flags.get("after_dashes")) is not None:
        if unfit := unfit + ["from_args"] * ("from_args" in flags):
            name = "MODEL" if unfit[0] == "model" else _flag(unfit[0])
            raise CheckError(f"{name} cannot go with a command, whose own flags describe the job")
    elif "from_args" not in flags or unfit or not has_ms_swift():
        return None
    elif needs_the_trainer(read_json(path := saved_run_file(flags["from_args"]))):
        words = [str(path.parent if path.name == "args.json" else path)]
    else:
        return None
    command = read_command(words)
    options = {name: each.parse(flags[name]) for name, each in own.items() if name in flags}
    return command, CommandOptions(**options, patches=_patches(flags, command.variables))


def interpret(arguments: argparse.Namespace) -> tuple[str, Layout, Options]:
    """Flags hold over `--from-args`, and that over the defaults."""
    flags = _given(arguments)
    saved = SwiftArgs(None, {}, {})
    if "from_args" in flags:
        saved = read_swift_args(flags["from_args"], declared(Options))
    model = flags.get("model", saved.model)
    if model is None:
        hint = f"; --lora took {flags['lora']!r} for its targets" if "lora" in flags else ""
        raise CheckError(f"check needs a MODEL{hint}")

    given = (each for each in declared(Options) if each.name in flags)
    options = saved.options | {each.name: each.parse(flags[each.name]) for each in given}
    options["config"] = options.get("config", {}) | dict(flags["set"])
    if edges := tuple(flags[name] for name in EDGE_STAGES if name in flags):
        options["edge_stages"] = edges
    elif "pp" in flags:
        options["edge_stages"] = None if options.get("edge_stages", ()) != () else ()
    options["patches"] = _patches(flags, {})

    layout = _layout(saved.layout, flags)
    if "dp" not in flags and (real := saved.layout.get("dp", 1)) > layout.dp:
        options["left_out"] = [*options["left_out"], f"DP={real}, which ran as DP={layout.dp}"]
    return model, layout, Options(**options)


def _patches(flags: dict[str, Any], variables: Mapping[str, str]) -> dict[str, Any]:
    try:
        found = read_arguments({**os.environ, **variables})
    except ValueError as error:
        raise CheckError(str(error)) from error
    for about_reporting in ("strict", "guard", "guard_every", *RECORDING):
        found.pop(about_reporting, None)
    return found | {n: split_names(",".join(flags[n])) for n in NAME_LISTS if n in flags}


def _layout(saved: dict[str, Any], flags: dict[str, Any]) -> Layout:
    sizes = saved | {name: flags[name] for name in (*AXES, "sp") if name in flags}
    if "sp" not in flags and sizes.get("tp", 1) == 1:
        sizes["sp"] = False
    if "vpp" not in flags and sizes.get("pp", 1) == 1:
        sizes["vpp"] = 1
    asked = Layout(**sizes)
    if "dp" in flags or min(asked.axes.values()) < 1:
        return asked
    for_experts = asked.ep * asked.etp
    least = for_experts // math.gcd(for_experts, asked.tp * asked.cp)
    # Two replicas run the same code as any number, if there is room for them.
    has_room = 2 * asked.tp * asked.cp * asked.pp <= MAX_RANKS
    return Layout(**{**sizes, "dp": max(least, min(asked.dp, 2 if has_room else 1))})
