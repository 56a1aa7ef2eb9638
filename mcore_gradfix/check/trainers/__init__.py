"""The trainers that a check can run. A new one is a module or folder here, and a row."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from ..disclosure import shown_command
from ..errors import CheckError
from ..trainer_spec import Order
from . import deepspeed, ms_swift, own_step, transformers

TRAINERS = [
    deepspeed.SPEC,
    ms_swift.SPEC,
    transformers.SPEC,
    own_step.SPEC,
]
"""The first that knows an input gets it."""


def order_for(command: Sequence[str] | None, flags: Mapping[str, Any]) -> Order:
    if command is not None and not command:
        raise CheckError("check needs a command after --, as in: megatron sft --model MODEL ...")
    for trainer in TRAINERS:
        if order := trainer.read(command, flags):
            return order
    known = (way[3:] for trainer in TRAINERS for way in trainer.usage if way.startswith("-- "))
    raise CheckError(
        f"check takes {', '.join(known)} or a run's args.json, and "
        f"{shlex.join(shown_command(command or ())[:4])!r:.80} is none of them. To compare two "
        "runs of any script without a GPU, use `mcore-gradfix record --cpu` and `diff`"
    )
