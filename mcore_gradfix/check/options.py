"""What a check can be told, besides the model and the layout."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

AUXILIARY = {"moe_aux_loss_coeff": 0.1, "moe_z_loss_coeff": 0.01, "dsa_indexer_loss_coeff": 0.1}
"""Large enough that a wrong weight on any of these losses is far above the tolerance."""


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """For any model. The defaults are ms-swift's."""

    distributed_optimizer: bool = True
    overlap_grad_reduce: bool = False
    unpatched: bool = False
    """Give the verdict on the unpatched run."""
    patches: Mapping[str, Any] = field(default_factory=dict)
    """Arguments for `apply()` in the patched runs."""
    timeout: float = 120.0
    """Seconds for each run."""
    verbose: bool = False
    """Let the frameworks print."""


@dataclass(frozen=True, kw_only=True)
class Options(RunOptions):
    """For a model that mcore-bridge builds."""

    lora: bool | str | Sequence[str] = False
    """`True` for all linear layers, a list of targets, or a regular expression."""
    modules_to_save: Sequence[str] = ()
    packed: bool = True
    bf16: bool = False
    config: Mapping[str, Any] = field(default_factory=dict)
    """Fields of the Megatron config."""
    edge_stages: tuple[int, ...] | None = ()
    """The real model's layers on the outer pipeline stages, where those differ from the rest.
    `None` stands for any other uneven split."""
    against: str | None = None
    trust_remote_code: bool = False
    left_out: Sequence[str] = ()
    """More lines for the report's list of what was not compared."""
