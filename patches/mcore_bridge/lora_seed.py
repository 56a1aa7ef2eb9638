"""Draw a new adapter from the job's seed and each factor's name, so every layout gets the same.

Upstream draws each shard from a generator of its rank, and scales it by the shard's width. So a
row-parallel `lora_A` also starts the square root of TP too large. With the patch a seed gives
another adapter than it did without, on one rank too. An adapter that is loaded is not affected.

To see it, run `megatron sft --tuner_type lora` at TP=1 and at TP=2, and compare the first
`grad_norm`.
"""

import re
import sys
from typing import Any

from mcore_gradfix.frameworks.megatron.names import globally_named
from mcore_gradfix.patching import Context, Hook, Patch, Releases, arguments

from ._seeded import generator_for

_MODULE = "mcore_bridge.tuners.lora"


def _inject(context: Context, wrapped: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    result, given = wrapped(tuner, *args, **kwargs), arguments(wrapped, tuner, *args, **kwargs)
    model, adapter = given["model"], given["adapter_name"]
    how = getattr(tuner.peft_config[adapter], "init_lora_weights", None)
    parallel = sys.modules[_MODULE].LoraParallelLinear
    layers = [m for m in model.modules() if isinstance(m, parallel) and adapter in m.lora_A]
    if not layers or str(how).lower() not in ("true", "gaussian"):
        return result
    cut = {p: m.tp_size for m in layers if m.is_parallel_a for p in m.lora_A[adapter].parameters()}
    is_first_factor = re.compile(rf"\.lora_A\.{re.escape(adapter)}\.weight\d*$").search
    for name, weight in globally_named([model]):
        if is_first_factor(name) and weight.dim() == 2:
            _draw(name, weight, cut.get(weight, 1), is_gaussian=how is not True)
    context.note("drew the new adapter alike for every layout", log=True)
    return result


def _draw(name: str, weight: Any, shards: int, is_gaussian: bool) -> None:
    """From PEFT's own distributions."""
    import torch
    from megatron.core import parallel_state

    whole = torch.empty(
        weight.shape[0], weight.shape[1] * shards, dtype=torch.float32, device="cpu"
    )
    generator, bound = generator_for(name, weight), whole.shape[1] ** -0.5
    if is_gaussian:
        whole.normal_(std=1 / len(whole), generator=generator)
    else:
        whole.uniform_(-bound, bound, generator=generator)
    with torch.no_grad():
        weight.copy_(
            whole.chunk(shards, 1)[parallel_state.get_tensor_model_parallel_rank() % shards]
        )


PATCH = Patch(
    name="lora_seed",
    fault="A new lora_A depends on the layout, and in row-parallel layers so does its scale",
    trigger="LoRA that starts without a saved adapter",
    upstream=(),
    package="mcore-bridge",
    affected=Releases("1.6.3", "1.8.0"),
    acts_on_sound_jobs=True,
    modules=(_MODULE,),
    hooks=(
        Hook(
            "peft.tuners.tuners_utils",
            "BaseTuner.inject_adapter",
            _inject,
            takes=("model", "adapter_name"),
        ),
    ),
)
