"""The two sizes at which a step is measured."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .turns import Step


@dataclass(frozen=True)
class Size:
    layers: int
    tokens: int
    """Of a sequence."""
    widths: Mapping[str, Any]
    """What it changes in a tiny transformers config."""
    micro_batches: int = 2
    """Outside Megatron. They share the two sequences of a rank's step."""


TINY = Size(20, 16, {})
"""32 wide, so that a step is nearly all Python."""
REAL = Size(
    12,
    128,
    {
        "hidden_size": 1024,
        "intermediate_size": 2048,
        "moe_intermediate_size": 512,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "vocab_size": 2048,
    },
    micro_batches=1,
)
Jobs = Mapping[str, Callable[[Size], Step]]
