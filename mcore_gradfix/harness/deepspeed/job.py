"""A small DeepSpeed job, as data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..layout import Layout

LR = 0.25
STEPS = 3
"""The second shows what the first left behind. The last is clipped, and so shows the norm."""
BOOST = 16
"""The last step's loss is this much larger, which takes it over the clipping threshold."""
TINY_QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.1,
}
"""For AutoTP, which splits only the layers that it knows."""


@dataclass(frozen=True, kw_only=True)
class EngineJob:
    config: Mapping[str, Any]
    """DeepSpeed's, without batch sizes, accumulation steps, a threshold or an optimizer."""
    driver: str = "loop"
    """A name in `drivers.DRIVERS`."""
    micro_batches: int = 4
    """Of each data-parallel rank, in one step."""
    layout: Layout = Layout(dp=2)  # noqa: RUF009  (it is frozen)
    traits: frozenset[str] = frozenset()
    """Of the linear model. `linear_model.py` explains them."""
    architecture: Mapping[str, Any] | None = None
    """A tiny transformers config, to train in place of the linear model."""
    fused: bool = False
    """The optimizer passes for FusedAdam, which gets another wrapper without ZeRO."""
    clips: bool = True
    last_window: int | None = None
    """The micro-batches of the last step, if the data ends early. Not every driver can do that."""
    takes_part: Callable[[str, "Place"], bool] | None = None
    """Whether the linear model's "target" counts, and each of its `OPTIONAL` weights is used."""

    def window(self, step: int) -> int:
        return (step == STEPS - 1 and self.last_window) or self.micro_batches

    @property
    def dtype(self) -> str:
        """By torch's name."""
        for section, name in (("fp16", "float16"), ("bf16", "bfloat16")):
            if (self.config.get(section) or {}).get("enabled"):
                return name
        return "float32"

    @property
    def stage(self) -> int:
        return int(self.config.get("zero_optimization", {}).get("stage") or 0)


@dataclass(frozen=True)
class Place:
    """Which micro-batch of a job."""

    step: int
    micro_batch: int
    replica: int

    @property
    def seed(self) -> int:
        return (self.step * 100 + self.micro_batch) * 100 + self.replica

    @property
    def weight(self) -> int:
        return BOOST if self.step == STEPS - 1 else 1
