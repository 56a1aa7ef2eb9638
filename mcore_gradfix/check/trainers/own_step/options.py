"""What a check under our own step can be told. A new option is one field here."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ....patching.variables import split_names
from ...errors import CheckError
from ...options import UNSET, BaseOptions, CommandOptions, of_the_check, option
from ...results import UnjudgedSetting
from . import from_args


def _targets(text: str) -> list[str]:
    if not (targets := split_names(text)):
        raise CheckError("--lora was given no targets")
    return targets


def _of_the_config(kind: type, help: str, **more: Any) -> Any:
    def parse(value: Any) -> Any:
        if isinstance(value, str) and "," in value:
            return re.findall(r"[\w+]+", value)
        return None if value == "none" else value

    return option(UNSET, help, goes_to="config", type=kind, parse=parse, metavar="VALUE", **more)


def _loss_weight(loss: str, large: float, needs: str) -> Any:
    """`large` is such that a wrong weight on the loss is far above the tolerance."""
    help = f"The weight of {loss}, large so that its faults show. Pass 0 if your job lacks it"
    return _of_the_config(float, help, fallback=large, needs=needs, from_args=from_args.loss_weight)


@dataclass(frozen=True, kw_only=True)
class RunOptions(BaseOptions):
    """For any model under our own training step. The defaults are ms-swift's."""

    distributed_optimizer: bool = option(
        True, "Shard the optimizer's state", alias="use_distributed_optimizer", goes_to="job"
    )
    overlap_grad_reduce: bool = option(
        False, "Reduce buckets during the backward pass", goes_to="ddp"
    )


@dataclass(frozen=True, kw_only=True)
class ModelOptions(CommandOptions, RunOptions):
    """For a model that a backend builds."""

    lora: bool | str | Sequence[str] = option(
        False,
        "LoRA on these modules, with commas between, or on all-linear",
        from_args=from_args.lora_targets,
        parse=_targets,
        nargs="?",
        const="all-linear",
        metavar="TARGETS",
    )
    """`True` for all linear layers, a list of targets, or a regular expression."""
    modules_to_save: Sequence[str] = option(
        (),
        "With LoRA, train these modules in full too, with commas between",
        from_args=from_args.only_with_lora,
        parse=split_names,
        metavar="NAMES",
    )
    packed: bool = option(True, "Pack the sequences of a batch", alias="padding_free")
    cp_comm_type: str | Sequence[str] | None = _of_the_config(
        str, "How CP ranks exchange keys, or a list with one for each layer; p2p if unset"
    )
    mtp_num_layers: int | None = _of_the_config(int, "Layers of multi-token prediction")
    recompute_granularity: str | None = _of_the_config(
        str, "full, selective or none", fallback="selective"
    )
    moe_aux_loss_coeff: float = _loss_weight("the load-balancing loss", 0.1, "num_moe_experts")
    moe_z_loss_coeff: float | None = _loss_weight("the router's z-loss", 0.01, "num_moe_experts")
    dsa_indexer_loss_coeff: float = _loss_weight("the indexer's loss", 0.1, "dsa_indexer_topk")
    config: Mapping[str, Any] = field(default_factory=dict)
    """Fields of the Megatron config. They hold over the options above."""
    edge_stages: tuple[int, ...] | None = ()
    """The real model's layers on the outer pipeline stages, where those differ from the rest.
    `None` stands for any other uneven split."""
    against: str | None = of_the_check(
        None, "Also compare one rank with its autograd", choices=["transformers"]
    )
    backend: str | None = option(
        None,
        "What builds the model: mcore-bridge, or NVIDIA's megatron-bridge. If unset, the first of "
        "them that is installed",
        from_args=False,
        parse=lambda name: name.lower().replace("_", "-"),
        metavar="NAME",
    )
    left_out: Sequence[str] = ()
    """More lines for the report's list of what was not compared."""
    unjudged: Sequence[UnjudgedSetting] = ()
    """Settings of the job that do not run, and keep it from passing."""
