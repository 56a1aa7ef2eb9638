"""The three ways into a check. Input is refused here, before anything slow is imported."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

from ..harness import MEGATRON, STACK
from ..harness.accelerator import DEVICES
from ..harness.layout import Layout
from ..patches import discover
from ..patching.introspection import installed_version
from ..patching.options import parse_options
from . import backends, host
from .configs.source import base_model_of, read_config
from .configs.swift_args import is_saved_run
from .configs.validation import validate_file
from .errors import CheckError
from .layout import validate
from .ms_swift.at_import import set_for_the_import
from .ms_swift.command_line import Command, read_command
from .options import BaseOptions, CommandOptions, Options, RunOptions
from .report import Report

_RL_TRAINERS = ("dpo", "kto", "grpo", "gkd", "reward")
PATCH_ARGUMENTS = ("only", "skip", "enable", "average_in_collective", "sync")


def check_model(model: str | os.PathLike[str], layout: Layout, **options: Any) -> Report:
    """Compare a shrunk copy of an architecture on `layout` with one rank.

    Args:
        model: A Hugging Face Hub id, a folder or a `config.json`.
        options: The fields of `Options`.

    Raises:
        CheckError: The model could not be judged.
    """
    return run_model_check(os.fspath(model), layout, Options(**options))


def run_model_check(
    model: str, layout: Layout, options: Options, progress: Callable[[str], None] | None = None
) -> Report:
    if options.against not in (None, "transformers"):
        raise CheckError(f"against must be 'transformers', not {options.against!r}")
    if options.against and options.device != "cpu":
        raise CheckError("--against compares in fp32 on the CPU, so it cannot go with --device")
    _validate(layout, options, has_other_reference=bool(options.against))
    backend = backends.chosen(options.backend)
    model = base_model_of(model)
    file = read_config(model)
    if is_saved_run(file):
        raise CheckError(f"{model!r} is a run's args.json, not a model: give it to check_command")
    validate_file(file)
    arguments = (model, file, layout, dataclasses.replace(options, backend=backend))
    stack = backends.STACKS[backend]
    return host.call("bridge_check", stack, arguments, options, progress)


def check_command(command: str | Sequence[str], **options: Any) -> Report:
    """Run ms-swift's trainer on a shrunk copy of a `megatron` command, against one rank.

    Args:
        command: Its words, or one string of them. Or the path of a run's `args.json`.
        options: The fields of `CommandOptions`.

    Raises:
        CheckError: The command could not be judged.
    """
    if (found := read_command(command)).program == "swift":
        from .deepspeed.options import DeepSpeedOptions
        from .deepspeed_api import run_deepspeed_check  # it imports this module

        return run_deepspeed_check(found, None, DeepSpeedOptions(**options))
    return run_command_check(found, CommandOptions(**options))


def run_command_check(
    command: Command, options: CommandOptions, progress: Callable[[str], None] | None = None
) -> Report:
    _validate_options(options)
    if options.device != "cpu":
        raise CheckError(
            "a megatron command is checked in fp32, which the real attention kernels refuse. On a "
            "device, use `check MODEL --device ... --bf16`, or `record` and `diff` the command"
        )
    if not has_ms_swift():
        raise CheckError("checking a command runs its trainer, and ms-swift is not installed")
    trainers = (f"swift.megatron.trainers.{name}_trainer" for name in _RL_TRAINERS)
    stack = (*STACK, *(trainers if command.pipeline == "rlhf" else ()))
    with set_for_the_import(command.variables):
        return host.call("command_check", stack, (command, options), options, progress)


def has_ms_swift() -> bool:
    return installed_version("ms-swift") is not None


def check_builder(
    build: Callable[[Layout], Any],
    layout: Layout,
    *,
    vocab_size: int,
    forward: Callable[[Any, Any], Any] | None = None,
    packed: bool = False,
    **options: Any,
) -> Report:
    """Compare the user's own Megatron model on `layout` with one rank.

    Args:
        build: Given a layout, returns this rank's model, or a list of its virtual stages.
        vocab_size: Random tokens are drawn from below it.
        forward: Given the wrapped model and a `Batch`, returns the loss of each token, or before
            the last pipeline stage the model's output. By default it is called like `GPTModel`.
        options: The fields of `RunOptions`.

    Raises:
        CheckError: The model could not be judged.
    """
    parsed = RunOptions(**options)
    _validate(layout, parsed, has_other_reference=False)
    if type(vocab_size) is not int or vocab_size < 4:
        raise CheckError(f"vocab_size must be a whole number from 4 up, not {vocab_size!r}")
    arguments = (build, forward, vocab_size, packed, layout, parsed)
    return host.call("builder_check", MEGATRON, arguments, parsed)


def _validate(layout: Layout, options: RunOptions, has_other_reference: bool) -> None:
    validate(layout)
    if layout.world_size == 1 and not has_other_reference:
        raise CheckError("the layout has one rank, so there is nothing to compare: raise an axis")
    _validate_options(options)


def _validate_options(options: BaseOptions) -> None:
    if not 0 < options.timeout < float("inf"):
        raise CheckError(f"the timeout must be a number of seconds above 0, not {options.timeout}")
    if options.device not in DEVICES:
        raise CheckError(f"device must be one of {', '.join(DEVICES)}, not {options.device!r}")
    if unknown := sorted(options.patches.keys() - PATCH_ARGUMENTS):
        raise CheckError(f"patches takes {', '.join(PATCH_ARGUMENTS)}, not {', '.join(unknown)}")
    arguments: dict[str, Any] = {name: options.patches.get(name) for name in PATCH_ARGUMENTS}
    try:
        parse_options({patch.name: patch for patch in discover()}, strict=False, **arguments)
    except (ValueError, TypeError) as error:
        raise CheckError(str(error)) from error
