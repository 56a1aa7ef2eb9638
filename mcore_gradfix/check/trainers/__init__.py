"""The trainers that a check can run. A new one is a module or folder here, and a row."""

import contextlib
import dataclasses
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...harness.cleanup import scratch_folder
from ..disclosure import shown_command
from ..errors import CheckError
from ..inputs.shell_script import command_of, runs_a_shell
from ..trainer_spec import Order
from . import deepspeed, megatron_scripts, ms_swift, own_step, transformers

TRAINERS = [
    deepspeed.SPEC,
    ms_swift.SPEC,
    megatron_scripts.SPEC,
    transformers.SPEC,
    own_step.SPEC,
]
"""The first that knows an input gets it."""


@contextlib.contextmanager
def order_for_a_command(command: Sequence[str], flags: Mapping[str, Any]) -> Iterator[Order]:
    """It may be a shell script, whose files last as long as this context."""
    if not runs_a_shell(command):
        yield order_for(command, flags)
        return
    with scratch_folder() as scratch:
        found, here = command_of(command, Path(scratch)), os.getcwd()
        os.chdir(found.directory)
        try:
            order = order_for(found.words, flags)
        finally:
            os.chdir(here)
        yield dataclasses.replace(order, directory=found.directory)


def order_for(command: Sequence[str] | None, flags: Mapping[str, Any]) -> Order:
    if command is not None and not command:
        raise CheckError("check needs a command after --, as in: megatron sft --model MODEL ...")
    for trainer in TRAINERS:
        if order := trainer.read(command, flags):
            return order
    known = (way[3:] for trainer in TRAINERS for way in trainer.usage if way.startswith("-- "))
    raise CheckError(
        f"check takes {', '.join(known)}, a shell script or a run's args.json, and "
        f"{shlex.join(shown_command(command or ())[:4])!r:.80} is none of them. To compare two "
        "runs of any script without a GPU, use `mcore-gradfix record --cpu` and `diff`"
    )
