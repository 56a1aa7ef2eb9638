"""mcore-bridge's LoRA layers, and the first factors that `lora_seed` draws for them."""

import re
import sys
from collections.abc import Iterator
from typing import Any

from mcore_gradfix.frameworks.megatron.names import globally_named

from ._seeded import generator_for

MODULE = "mcore_bridge.tuners.lora"
PEFT, INJECT = "peft.tuners.tuners_utils", "BaseTuner.inject_adapter"


def layers_of(model: Any, adapter: str) -> list[Any]:
    kind = sys.modules[MODULE].LoraParallelLinear
    return [each for each in model.modules() if isinstance(each, kind) and adapter in each.lora_A]


def draws(model: Any, adapter: str, is_gaussian: bool) -> Iterator[tuple[Any, Any]]:
    """Each first factor, with this rank's part of its draw from PEFT's own distributions."""
    import torch
    from megatron.core import parallel_state

    rows = (layer for layer in layers_of(model, adapter) if layer.is_parallel_a)
    cut = {each: layer.tp_size for layer in rows for each in layer.lora_A[adapter].parameters()}
    is_first_factor = re.compile(rf"\.lora_A\.{re.escape(adapter)}\.weight\d*$").search
    for name, weight in globally_named([model]):
        if not is_first_factor(name) or weight.dim() != 2:
            continue
        shards = cut.get(weight, 1)
        whole = torch.empty(
            len(weight), weight.shape[1] * shards, dtype=torch.float32, device="cpu"
        )
        generator, bound = generator_for(name, weight), whole.shape[1] ** -0.5
        if is_gaussian:
            whole.normal_(std=1 / len(whole), generator=generator)
        else:
            whole.uniform_(-bound, bound, generator=generator)
        yield (
            weight,
            whole.chunk(shards, 1)[parallel_state.get_tensor_model_parallel_rank() % shards],
        )
