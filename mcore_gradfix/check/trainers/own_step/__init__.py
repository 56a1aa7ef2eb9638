"""A Megatron model under our own training step. A backend builds it, or the user's function."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ....harness import MEGATRON, MEGATRON_BRIDGE, STACK
from ....harness.layout import Layout
from ....patching.introspection import installed_version
from ...errors import CheckError
from ...inputs.layout import validate
from ...inputs.model import base_model_of, read_config
from ...options import declared
from ...trainer_spec import Order, TrainerSpec, refuse_others
from .flags import FLAGS, interpret
from .options import ModelOptions, RunOptions

STACKS = {"mcore-bridge": STACK, "megatron-bridge": MEGATRON_BRIDGE}
"""By the distribution's name. Where both are installed, the first is the default."""


def chosen_backend(asked: str | None) -> str:
    installed = [name for name in STACKS if installed_version(name)]
    if asked is None:
        return (installed or [*STACKS])[0]
    if asked not in STACKS:
        raise CheckError(f"backend must be {' or '.join(STACKS)}, not {asked!r}")
    if asked not in installed:
        raise CheckError(f"the backend {asked} is not installed")
    return asked


def of_a_model(model: str, layout: Layout, given: Mapping[str, Any]) -> Order:
    options = ModelOptions(**given)
    if options.against not in (None, "transformers"):
        raise CheckError(f"against must be 'transformers', not {options.against!r}")
    if options.against and options.device != "cpu":
        raise CheckError("--against compares in fp32 on the CPU, so it cannot go with --device")
    _validate(layout, has_other_reference=bool(options.against))
    backend, model = chosen_backend(options.backend), base_model_of(model)
    options = dataclasses.replace(options, backend=backend)
    arguments = (model, read_config(model), layout)
    return Order(f"{__name__}.plan", arguments, options, STACKS[backend])


def of_a_builder(
    build: Any, forward: Any, vocab_size: int, packed: bool, layout: Layout, given: dict[str, Any]
) -> Order:
    _validate(layout, has_other_reference=False)
    if type(vocab_size) is not int or vocab_size < 4:
        raise CheckError(f"vocab_size must be a whole number from 4 up, not {vocab_size!r}")
    arguments = (build, forward, vocab_size, packed, layout)
    return Order(f"{__name__}.builder", arguments, RunOptions(**given), MEGATRON)


def _validate(layout: Layout, has_other_reference: bool) -> None:
    validate(layout)
    if layout.world_size == 1 and not has_other_reference:
        raise CheckError("the layout has one rank, so there is nothing to compare: raise an axis")


def _read(command: Sequence[str] | None, flags: Mapping[str, Any]) -> Order | None:
    if command is not None:
        return None
    refuse_others(flags, SPEC.flags, "cannot go with a Megatron model", "model")
    return of_a_model(*interpret(flags))


SPEC: TrainerSpec = TrainerSpec(
    title="a Megatron model, whose sizes default to 1, and DP to the least that fits the experts",
    usage=["MODEL [--tp N] [--sp] [--ep N] [--pp N] [--cp N] [--lora [TARGETS]] ..."],
    flags=[*FLAGS, *declared(ModelOptions)],
    read=_read,
)
