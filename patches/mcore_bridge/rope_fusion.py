"""Turn `apply_rope_fusion` off for a model that the fused kernel would rotate wrongly.

Megatron does not tell that kernel about MLA's pairs of channels. On a packed batch the kernel
counts positions itself, and so ignores multimodal ones. There megatron-core 0.16 does not tell it
about interleaved channels either. Any other job keeps the fused kernel. megatron-core 0.21 has
none of these faults.

To see it, run `megatron sft` for one step on Qwen2.5-VL or DeepSeek-V2-Lite, with
`--apply_rope_fusion true` and with `false`, and compare `grad_norm`.
"""

import contextlib
from typing import Any

from mcore_gradfix.patching import (
    Context,
    Harm,
    Hook,
    Patch,
    Releases,
    Unsupported,
    arguments,
    parameter_names,
    target,
)
from mcore_gradfix.patching.trial import Blank, Trial, trial_of

_ROPE = "megatron.core.models.common.embeddings.rope_utils"
_PACKED_KERNEL = "fused_apply_rotary_pos_emb_thd"


def _forward(context: Context, wrapped: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if model.config.apply_rope_fusion:
        packing = arguments(wrapped, model, *args, **kwargs).get("packed_seq_params")
        if what := _beyond_the_kernel(model.config, getattr(packing, "qkv_format", None) == "thd"):
            context.note(f"turned apply_rope_fusion off, which is wrong for {what}", log=True)
            for config in (vars(module).get("config") for module in model.modules()):
                if getattr(config, "apply_rope_fusion", False):  # some layers have a copy
                    vars(config).update(apply_rope_fusion=False)
    return wrapped(model, *args, **kwargs)


def _beyond_the_kernel(config: Any, is_packed: bool) -> str | None:
    if config.multi_latent_attention:
        return "MLA"
    if is_packed and config.position_embedding_type == "mrope" and not _keeps_positions():
        return "multimodal positions in a packed batch"
    if is_packed and config.rotary_interleaved:
        kernel = target(_ROPE, _PACKED_KERNEL)
        if kernel is None or "interleaved" not in parameter_names(kernel):
            return "interleaved channels in a packed batch"
    return None


@trial_of(_ROPE, "apply_rotary_pos_emb")
def _keeps_positions(rotate: Any) -> bool:
    """Whether a table with a row for each token stays away from the kernel that counts."""
    import torch

    kernels = {
        _PACKED_KERNEL: lambda t, *_, **__: 0 * t,
        "fused_apply_rotary_pos_emb": lambda t, *_, **__: t,
    }
    tokens, config = torch.ones(4, 1, 2, device="cpu"), Blank(apply_rope_fusion=True)
    with contextlib.suppress(Unsupported), Trial("apply_rotary_pos_emb", **kernels) as trial:
        group = Blank(size=lambda: 1, rank=lambda: 0)
        packing = {"cu_seqlens": torch.tensor([0, 2, 4]), "max_seqlen": 2, "cp_group": group}
        return bool(trial.copy(rotate)(tokens, tokens[:, None], config, **packing).all())
    return False


PATCH = Patch(
    name="rope_fusion",
    fault="The fused kernel rotates other channels, or by other positions, on any layout",
    trigger="apply_rope_fusion, which is off by default, with MLA, or on packed batches with "
    "multimodal or interleaved rope",
    harm=Harm.WRONG_GRADIENTS,
    upstream=(),
    package="mcore-bridge",
    affected=Releases("1.6.3", "1.6.5"),
    idempotent=True,
    hooks=(
        Hook(
            "mcore_bridge.model.gpt_model",
            "GPTModel.forward",
            _forward,
            takes=("packed_seq_params",),
        ),
    ),
)
