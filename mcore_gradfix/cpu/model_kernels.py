"""Hand the kernels of linear and sparse attention to the modules that use them.

A module named `fla` would be picked up by transformers too, which has to stay an independent
reference.
"""

from types import ModuleType

from wrapt import register_post_import_hook

from .kernels import hadamard, linear_attention, sparse_attention

_USERS = (
    "megatron.core.ssm.gated_delta_net",
    "megatron.core.ssm.gated_delta_net.common",  # a package since 0.19
    "mcore_bridge.model.modules.gated_delta_net",
)


def install() -> None:
    for name in _USERS:
        register_post_import_hook(_supply_gated_delta_rule, name)
    register_post_import_hook(_supply_simple_gla, "mcore_bridge.model.gpts.bailing_hybrid")
    register_post_import_hook(
        _supply_sparse_attention, "mcore_bridge.model.modules.kernels.qsa_block_sparse_attn"
    )
    register_post_import_hook(
        _supply_hadamard, "megatron.core.transformer.experimental_attention_variant.dsa"
    )


def _supply_gated_delta_rule(module: ModuleType) -> None:
    vars(module).update(
        HAVE_FLA=True,
        l2norm=linear_attention.l2norm,
        causal_conv1d=linear_attention.causal_conv1d,
        chunk_gated_delta_rule=linear_attention.chunk_gated_delta_rule,
    )


def _supply_hadamard(module: ModuleType) -> None:
    vars(module).update(rotate_activation=hadamard.rotate_activation)


def _supply_simple_gla(module: ModuleType) -> None:
    vars(module).update(fused_recurrent_simple_gla=linear_attention.fused_recurrent_simple_gla)


def _supply_sparse_attention(module: ModuleType) -> None:
    kernel = sparse_attention.qsa_block_sparse_attention_triton
    vars(module).update(qsa_block_sparse_attention_triton=kernel)
