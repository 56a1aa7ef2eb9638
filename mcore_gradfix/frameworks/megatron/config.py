"""What a `TransformerConfig` says about how a model is spread over ranks."""

from typing import Any


def uses_gtp(config: Any) -> bool:
    sizes = ("gtp_weight_remat_size", "expert_gtp_weight_remat_size")
    return any(getattr(config, size, 1) > 1 for size in sizes)
