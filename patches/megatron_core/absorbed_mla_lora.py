"""Let an adapter on `linear_kv_up_proj` take part in absorbed latent attention.

That attention reads the layer's weight and never calls the layer, so the adapter changes nothing
and gets no gradient. The patch adds the adapter's product to the weight. The layer has no input of
its own there, so this one adapter goes without dropout.

To see it, run `megatron sft --tuner_type lora` on DeepSeek-V3.2 or GLM-5, and look at the saved
`kv_b_proj.lora_B`: it is still zero.
"""

from types import SimpleNamespace
from typing import Any

from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    Unsupported,
    faulty,
    fixed,
    overridden,
    target,
)
from mcore_gradfix.patching.trial import Blank, Trial, trial_of

_MODULE = "megatron.core.transformer.experimental_attention_variant.absorbed_mla"
_METHOD = "AbsorbedMLASelfAttention._get_kv_up_weights"


def _examine() -> Examination:
    layers = target(_MODULE, "AbsorbedMLASelfAttentionSubmodules")
    if layers and not hasattr(layers, "linear_kv_up_proj"):
        return fixed("this release has no combined linear_kv_up_proj in absorbed attention")
    return _reads_only_the_weight()


@trial_of(_MODULE, _METHOD)
def _reads_only_the_weight(weights_of: Any) -> Examination:
    """A fix would have to look at more of the layer than its weight, and this one has no more."""
    import torch

    with Trial(_METHOD) as trial:
        attention = Blank(
            config=Blank(qk_head_dim=1, v_head_dim=1, kv_lora_rank=1),
            num_attention_heads_per_partition=1,
            linear_kv_up_proj=_OnlyAWeight(torch.ones(2, 1)),
        )
        trial.copy(weights_of)(attention)
    return faulty("it reads nothing of the layer but its weight")


class _OnlyAWeight:
    def __init__(self, weight: Any) -> None:
        self.weight = weight

    def __getattr__(self, name: str) -> None:
        raise Unsupported(f"{_METHOD} is not known to ignore adapters: it reads {name}")


def _weights(context: Context, wrapped: Any, attention: Any) -> Any:
    layer = attention.linear_kv_up_proj
    if not hasattr(layer, "lora_A") or layer.disable_adapters or layer.merged:
        return wrapped(attention)
    from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region

    weight = layer.weight
    for name in (name for name in layer.active_adapters if name in layer.lora_A):
        down, up = _weight_of(layer.lora_A[name]), _weight_of(layer.lora_B[name])
        if not attention.config.sequence_parallel:  # which sums this gradient itself
            down = copy_to_tensor_model_parallel_region(down, attention.pg_collection.tp)
        weight = weight + (layer.scaling[name] * (up @ down)).to(weight.dtype)
        if layer.lora_bias[name]:
            context.stop("lora_bias has no effect on linear_kv_up_proj. Turn it off")
        context.changed_in(layer, "of adapters added to the weight (had no effect)", (down, up))
    with overridden(attention, "linear_kv_up_proj", SimpleNamespace(weight=weight)):
        return wrapped(attention)


def _weight_of(linear: Any) -> Any:
    """Through a call, since that is where `overlap_param_gather` waits for the weight."""
    with overridden(linear, "forward", lambda: linear.weight):
        return linear()


PATCH = Patch(
    name="absorbed_mla_lora",
    fault="An adapter on linear_kv_up_proj has no effect and gets no gradient, on any layout",
    trigger="LoRA on DeepSeek-V3.2 or GLM-5",
    harm=Harm.ANOTHER_START,
    upstream=(),
    package="megatron-core",
    affected=Releases("0.19.2", "0.21.0"),
    examine=_examine,
    hooks=(Hook(_MODULE, _METHOD, _weights, releases=Releases("0.19", "999")),),
)
