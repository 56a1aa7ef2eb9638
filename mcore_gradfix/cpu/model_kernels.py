"""Hand the kernels of linear attention, sparse attention and Mamba to the modules that use them.

A module named `fla` would be picked up by transformers too, which has to stay an independent
reference.
"""

import functools
import sys
from types import ModuleType

from wrapt import register_post_import_hook

from .kernels import hadamard, linear_attention, mamba, sparse_attention, storage

_GATED_DELTA_NET = {
    "HAVE_FLA": True,
    "l2norm": linear_attention.l2norm,
    "causal_conv1d": linear_attention.causal_conv1d,
    "chunk_gated_delta_rule": linear_attention.chunk_gated_delta_rule,
}
_SHARING: dict[str, object] = {"_get_share_storage": lambda: storage.share_storage}
_WITH_A_FALLBACK = (
    "row_copy",
    "bias_swiglu",
    "moe_residual_add",
    "qkv_qknorm_rope",
    "embedding_wgrad",
)
_NAMES_BY_USER: dict[str, dict[str, object]] = {
    "megatron.core.ssm.gated_delta_net": _GATED_DELTA_NET,
    "megatron.core.ssm.gated_delta_net.common": _GATED_DELTA_NET,  # a package since 0.19
    "megatron.core.transformer.experimental_attention_variant.dsa": {
        "rotate_activation": hadamard.rotate_activation
    },
    "megatron.core.tensor_parallel.random": _SHARING,
    "megatron.core.activation_policy.recompute.checkpointing": _SHARING,  # since 0.21
    # These then compute the same with torch.
    **{f"megatron.core.fusions.fused_{name}": {"HAVE_TRITON": False} for name in _WITH_A_FALLBACK},
    "megatron.core.ssm.mamba_mixer": dict.fromkeys(
        ("is_causal_conv1d_min_version", "is_mamba_min_version"), lambda *_: True
    ),
    "mcore_bridge.model.modules.gated_delta_net": _GATED_DELTA_NET,
    "mcore_bridge.model.gpts.bailing_hybrid": {
        "fused_recurrent_simple_gla": linear_attention.fused_recurrent_simple_gla
    },
    "mcore_bridge.model.modules.kernels.qsa_block_sparse_attn": {
        "qsa_block_sparse_attention_triton": sparse_attention.qsa_block_sparse_attention_triton,
        "qsa_block_sparse_attention": sparse_attention.qsa_block_sparse_attention,
    },
}


def install() -> None:
    # Megatron derives a class from one of these as it is imported. Their package stays hidden.
    for name in ("layernorm_gated", "ssd_combined"):
        sys.modules[f"mamba_ssm.ops.triton.{name}"] = mamba
    for user, names in _NAMES_BY_USER.items():
        register_post_import_hook(functools.partial(_supply, names), user)


def _supply(names: dict[str, object], module: ModuleType) -> None:
    vars(module).update(names)
