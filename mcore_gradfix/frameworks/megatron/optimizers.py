"""Megatron's mixed-precision optimizers step copies of the parameters, and take the norm there."""

from collections.abc import Iterator
from typing import Any

from ...patching import live_instances, target

OPTIMIZER_MODULE = "megatron.core.optimizer.optimizer"
OPTIMIZERS = ("ChainedOptimizer", "MixedPrecisionOptimizer", "FP32Optimizer")
# Each optimizer's lists of model parameters, and of their copies.
_COPIES = (
    ("float16_groups", "fp32_from_float16_groups"),
    ("model_float16_groups", "shard_float16_groups"),
    ("model_float16_groups", "shard_fp32_from_float16_groups"),
    ("model_fp32_groups", "shard_fp32_groups"),
)


def parameters_and_copies(optimizer: Any) -> Iterator[tuple[Any, Any]]:
    """A copy may be `None`, and a parameter may have several."""
    for names in _COPIES:
        for parameters, copies in zip(*(getattr(optimizer, n, ()) for n in names), strict=False):
            yield from zip(parameters, copies, strict=False)


def copy_tag_to_optimizers(parameters: set[Any], tag: str) -> None:
    """An optimizer copies the tags as it is built, so one that exists has the old ones."""
    kind = target(OPTIMIZER_MODULE, "MixedPrecisionOptimizer")
    may_exist = kind and any(hasattr(parameter, "main_grad") for parameter in parameters)
    for optimizer in live_instances(kind) if may_exist else ():
        for parameter, copy in parameters_and_copies(optimizer):
            if parameter in parameters and copy is not None:
                setattr(copy, tag, getattr(parameter, tag))
