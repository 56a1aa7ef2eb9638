"""The ways into a check from Python."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..harness.layout import Layout
from . import host
from .inputs.command_line import words_of
from .report import Report
from .trainers import order_for, order_for_a_command, own_step
from .trainers.deepspeed.options import DeepSpeedOptions


def check_model(model: str | os.PathLike[str], layout: Layout, **options: Any) -> Report:
    """Compare a shrunk copy of an architecture on `layout` with one rank.

    Args:
        model: A Hugging Face Hub id, a folder or a `config.json`.
        options: The fields of `ModelOptions`.

    Raises:
        CheckError: The model could not be judged.
    """
    return host.call(own_step.of_a_model(os.fspath(model), layout, options))


def check_command(command: str | Sequence[str], **options: Any) -> Report:
    """Run a training command's own trainer on a shrunk copy of its job, against one rank.

    Args:
        command: Its words, or one string of them. Or the path of a run's `args.json`.
        options: The fields of `CommandOptions`.

    Raises:
        CheckError: The command could not be judged.
    """
    with order_for_a_command(words_of(command), options) as order:
        return host.call(order)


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
    return host.call(own_step.of_a_builder(build, forward, vocab_size, packed, layout, options))


def check_deepspeed(
    config: str | os.PathLike[str],
    model: str | os.PathLike[str] | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    **options: Any,
) -> Report:
    """Compare the steps that the installed DeepSpeed applies under `config` with plain torch's.

    Args:
        config: The path of a DeepSpeed config, or of accelerate's.
        model: A Hugging Face Hub id, a folder or a `config.json`, to train a shrunk copy of.
        overrides: Values by dotted name, as `--set` gives them.
        options: The other fields of `DeepSpeedOptions`.

    Raises:
        CheckError: The config could not be judged.
    """
    DeepSpeedOptions(**options)  # an unknown keyword is a TypeError, as in any function
    given = {"deepspeed": os.fspath(config), "model": model and os.fspath(model), "set": overrides}
    return host.call(order_for(None, given | options))
