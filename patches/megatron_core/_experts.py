"""Finding the routed experts of a model, by structure."""

from collections.abc import Iterator
from typing import Any


def moe_layers(model: Any) -> Iterator[Any]:
    for module in model.modules():
        if hasattr(module, "token_dispatcher") and "experts" in module._modules:
            yield module


def is_split_unlike_dense_layers(config: Any) -> bool:
    """If so, an expert's replicas are not on the dense data-parallel ranks."""
    return bool(
        config.expert_model_parallel_size > 1
        or config.expert_tensor_parallel_size != config.tensor_model_parallel_size
    )
