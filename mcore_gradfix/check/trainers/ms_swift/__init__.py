"""A `megatron` command, run by ms-swift's own trainer on a shrunk copy of the job."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ....harness import STACK
from ....patching.introspection import installed_version
from ...errors import CheckError
from ...inputs.swift_command import swift_command_in
from ...options import CommandOptions, declared
from ...trainer_spec import Order, TrainerSpec, refuse_others
from ..own_step.from_args import needs_the_trainer

_RL_TRAINERS = ("dpo", "kto", "grpo", "gkd", "reward")
_READ_AT_IMPORT = ("USE_MCORE_GDN",)


def _read(words: Sequence[str] | None, given: Mapping[str, Any]) -> Order | None:
    command, flags = swift_command_in(words, given)
    if command is None or command.program != "megatron":
        return None
    is_installed = installed_version("ms-swift") is not None
    if words is None and command.saved:  # our own step is quicker, and takes flags over the run's
        is_as_saved = flags.keys() <= {each.name for each in SPEC.flags}
        if not (is_installed and is_as_saved and needs_the_trainer(command.saved.values)):
            return None
    refuse_others(flags, SPEC.flags, "cannot go with a command, whose own flags describe the job")
    options = CommandOptions(**flags)
    if not is_installed:
        raise CheckError("checking a command runs its trainer, and ms-swift is not installed")
    variables = command.variables
    new = {n: v for n, v in variables.items() if n in _READ_AT_IMPORT and v != os.environ.get(n)}
    if new and "mcore_bridge.model" in sys.modules:
        raise CheckError(
            f"mcore-bridge is imported already, so set {', '.join(new)} before Python starts"
        )
    trainers = (f"swift.megatron.trainers.{name}_trainer" for name in _RL_TRAINERS)
    stack = (*STACK, *(trainers if command.pipeline == "rlhf" else ()))
    return Order(f"{__name__}.plan", (command,), options, stack, variables=variables, at_import=new)


SPEC: TrainerSpec = TrainerSpec(
    "a megatron command", ["-- megatron {sft,pt,rlhf} ..."], declared(CommandOptions), _read
)
