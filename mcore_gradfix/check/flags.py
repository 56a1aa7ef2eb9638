"""The flags of `mcore-gradfix check`, and what they ask for."""

import argparse
import json
import math
import os
from typing import Any

from ..harness.layout import Layout
from ..launch.variables import NAME_LISTS, read_arguments
from .configs.swift_args import AXES, EDGE_STAGES, SwiftArgs, read_swift_args
from .errors import CheckError
from .layout import MAX_RANKS
from .options import AUXILIARY, Options

_TRUTH = {"true": True, "1": True, "false": False, "0": False}
_CONFIG = {
    # a field of the Megatron config: its type, and its default in a check
    "cp_comm_type": (str, "p2p"),
    "mtp_num_layers": (int, "none"),
    "recompute_granularity": (str, "selective"),
    **{name: (float, value) for name, value in AUXILIARY.items()},
}
_SWITCHES = {
    # option: Megatron's or ms-swift's name, and what it does
    "sp": ("sequence_parallel", "sequence parallelism"),
    "packed": ("padding_free", "packed batches; on by default"),
    "distributed_optimizer": ("use_distributed_optimizer", "on by default"),
    "overlap_grad_reduce": ("overlap_grad_reduce", "reduce buckets during the backward pass"),
    "bf16": ("bf16", "run in bf16, which sees less than fp32 does"),
}


def _spellings(*names: str) -> list[str]:
    """Megatron writes dashes, and ms-swift underscores."""
    return [*dict.fromkeys(f"--{n}" for name in names for n in (name.replace("_", "-"), name))]


def _add(parser: Any, shown: str, *names: str, **options: Any) -> None:
    """Only the first spelling appears in the help, which would otherwise be unreadable."""
    first, *others = _spellings(shown, *names)
    parser.add_argument(first, **options)
    if others:
        parser.add_argument(*others, **{**options, "help": argparse.SUPPRESS})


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

    job = parser.add_argument_group("job")
    for option, (name, help_text) in _SWITCHES.items():
        flags = dict.fromkeys(f"--{each.replace('_', '-')}" for each in (option, name))
        group = layout if option == "sp" else job
        group.add_argument(
            *flags, dest=option, action=argparse.BooleanOptionalAction, help=help_text
        )
        if "_" in name:  # as in ms-swift's `--sequence_parallel true`
            hidden: dict[str, Any] = {"nargs": "?", "const": True, "help": argparse.SUPPRESS}
            job.add_argument(f"--{name}", dest=option, type=_truth, **hidden)
    job.add_argument(
        "--lora",
        nargs="?",
        const="all-linear",
        metavar="TARGETS",
        help="LoRA on these modules, with commas between; all-linear by default",
    )
    for name, (kind, default) in _CONFIG.items():
        _add(job, name, dest=name, type=kind, metavar="VALUE", help=f"{default} by default")
    job.add_argument(
        "--set",
        action="append",
        default=[],
        type=_assignment,
        metavar="FIELD=VALUE",
        help="set any field of the Megatron config",
    )
    _add(job, "from_args", metavar="FILE", help="start from an args.json that ms-swift saved")
    _add(job, "trust_remote_code", action="store_true", help="run the model's own config class")

    verdict = parser.add_argument_group("verdict")
    verdict.add_argument("--unpatched", action="store_true", help="judge the unpatched run")
    verdict.add_argument(
        "--against", choices=["transformers"], help="also compare with its autograd"
    )
    for name in NAME_LISTS:
        help_text = f"patch names for apply({name}=...), with commas between"
        verdict.add_argument(f"--{name}", action="append", metavar="NAMES", help=help_text)
    verdict.add_argument("--json", action="store_true", help="print JSON")
    verdict.add_argument("--timeout", type=float, metavar="SECONDS", help="for each run")
    verdict.add_argument("--verbose", action="store_true", help="show logs and tracebacks")


def interpret(arguments: argparse.Namespace) -> tuple[str, Layout, Options]:
    """Flags hold over `--from-args`, and that over the defaults."""
    flags = {name: value for name, value in vars(arguments).items() if value is not None}
    has_file = "from_args" in flags
    saved = read_swift_args(flags["from_args"]) if has_file else SwiftArgs(None, {}, {})
    model = flags.get("model", saved.model)
    if model is None:
        hint = f"; --lora took {flags['lora']!r} for its targets" if "lora" in flags else ""
        raise CheckError(f"check needs a MODEL{hint}")

    direct = (*_SWITCHES.keys() - {"sp"}, "unpatched", "against", "timeout", "verbose")
    options = saved.options | {n: flags[n] for n in (*direct, "trust_remote_code") if n in flags}
    fields = {n: None if flags[n] == "none" else flags[n] for n in _CONFIG if n in flags}
    options["config"] = options.get("config", {}) | fields | dict(flags["set"])
    if "lora" in flags:
        if not (targets := _names([flags["lora"]])):
            raise CheckError("--lora was given no targets")
        options["lora"] = targets
    if edges := tuple(flags[name] for name in EDGE_STAGES if name in flags):
        options["edge_stages"] = edges
    elif "pp" in flags:
        options["edge_stages"] = None if options.get("edge_stages", ()) != () else ()
    options["patches"] = _patches(flags)

    layout = _layout(saved.layout, flags)
    if "dp" not in flags and (real := saved.layout.get("dp", 1)) > layout.dp:
        options["left_out"] = [*options["left_out"], f"DP={real}, which ran as DP={layout.dp}"]
    return model, layout, Options(**options)


def _names(given: list[str]) -> list[str]:
    return ",".join(given).replace(",", " ").split()


def _patches(flags: dict[str, Any]) -> dict[str, Any]:
    try:
        found = read_arguments(os.environ)
    except ValueError as error:
        raise CheckError(str(error)) from error
    for about_reporting in ("strict", "guard", "guard_every"):
        found.pop(about_reporting, None)
    return found | {name: _names(flags[name]) for name in NAME_LISTS if name in flags}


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
