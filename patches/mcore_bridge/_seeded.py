"""Random numbers that depend on the job's seed and a weight's name, and not on the layout."""

import zlib
from typing import Any

_FOR_EACH_STAGE = 1009  # what mcore-bridge's `set_random_seed` adds to the seed


def generator_for(name: str, weight: Any) -> Any:
    """The seed is that of the weight's device, which upstream also needs equal over TP."""
    import torch
    from megatron.core import parallel_state

    device = torch if weight.device.type == "cpu" else getattr(torch, weight.device.type)
    stage = parallel_state.get_pipeline_model_parallel_rank()
    seed = device.initial_seed() - _FOR_EACH_STAGE * stage
    return torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
