"""Jobs on megatron-core's own GPT model, with no mcore-bridge in the process."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.extensions.transformer_engine import TEColumnParallelLinear
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.models.gpt import experimental_attention_variant_module_specs as variants
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from torch import Tensor

from ..harness.batches import Batches
from ..harness.layout import Layout
from ..harness.trainer import Job

VOCABULARY, LENGTH = 64, 16
MOE: dict[str, Any] = {
    "num_moe_experts": 4,
    "moe_ffn_hidden_size": 16,
    "moe_token_dispatcher_type": "alltoall",
}
RECOMPUTED: dict[str, Any] = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}


def gpt_config(layout: Layout, config_class: Any = TransformerConfig, **fields: Any) -> Any:
    defaults = {
        "num_layers": 1,
        "hidden_size": 32,
        "num_attention_heads": 4,
        "add_bias_linear": False,
        "gated_linear_unit": True,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "calculate_per_token_loss": True,
    }
    return config_class(**{**defaults, **layout.config, **fields})


def te_layer(config: Any) -> Any:
    return gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
        config.num_moe_experts, config.moe_grouped_gemm
    )


def native_mlp(config: Any) -> Any:
    layer = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec()
    layer.submodules.mlp = gpt_layer_specs.get_gpt_layer_local_spec().submodules.mlp
    return layer


def token_losses(model: Any, number: int) -> Tensor:
    generator = torch.Generator().manual_seed(number)
    text = torch.randint(VOCABULARY, (2, LENGTH + 1), generator=generator)
    positions = torch.arange(LENGTH).expand(2, -1)
    losses: Tensor = model(
        text[:, :-1].contiguous(), positions, None, labels=text[:, 1:].contiguous()
    )
    return losses[torch.rand(losses.shape, generator=generator) < 0.7]


def gpt_job(
    spec: Callable[[Any], Any] = te_layer,
    then: Callable[[Any], Any] = lambda model: model,
    distributed_optimizer: bool = False,
    gathers_logits: bool = False,
    is_tied: bool = False,
    **fields: Any,
) -> Job:
    def build(layout: Layout) -> Any:
        config = gpt_config(layout, **fields)
        is_gathered = gathers_logits and layout.tp > 1  # in fp32, one rank would crash
        return then(
            GPTModel(
                config,
                spec(config),
                VOCABULARY,
                LENGTH,
                position_embedding_type="rope",
                share_embeddings_and_output_weights=is_tied,
                parallel_output=not is_gathered,
            )
        )

    return Job(build, token_losses, distributed_optimizer=distributed_optimizer)


def training(part: str) -> Callable[[Any], Any]:
    """A `then` that trains only the parameters with `part` in their name."""

    def freeze_the_rest(model: Any) -> Any:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(part in name)
        return model

    return freeze_the_rest


def with_peft_lora(model: Any) -> Any:
    """A `then` that gives a native MLP two adapters of PEFT's own."""
    import peft  # slow, and most jobs do without

    def lora(rank: int) -> Any:
        targets = ["linear_fc1", "linear_fc2"]
        return peft.LoraConfig(r=rank, target_modules=targets, megatron_config=model.config)

    adapted = peft.get_peft_model(model, lora(4))
    adapted.add_adapter("second", lora(2))
    adapted.base_model.set_adapter(["default", "second"])
    return adapted


def moe_job(**fields: Any) -> Job:
    return gpt_job(moe_grouped_gemm=True, **MOE, **fields)


def frozen_embedding_job(**recomputed: Any) -> Job:
    """One rank recomputes nothing, since it would have the fault too."""

    def freeze(model: Any) -> Any:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(".mlp.linear_fc2" in name or "output_layer" in name)
        return model

    def build(layout: Layout) -> Any:
        fields = (recomputed or RECOMPUTED) if layout.world_size > 1 else {}
        return gpt_job(then=freeze, **fields).build(layout)

    return Job(build, token_losses)


def sinks_alone_job() -> Job:
    return gpt_job(then=training("softmax_offset"), softmax_type="learnable")


def peft_lora_job() -> Job:
    return gpt_job(native_mlp, with_peft_lora)


def gated_delta_net_job() -> Job:
    fields: dict[str, Any] = (
        {"gdn_kernel_backend": "torch"} if hasattr(TransformerConfig, "gdn_kernel_backend") else {}
    )
    return gpt_job(
        variants.get_transformer_block_with_experimental_attention_variant_spec,
        experimental_attention_variant="gated_delta_net",
        linear_attention_freq=[1],
        linear_conv_kernel_dim=2,
        linear_key_head_dim=8,
        linear_value_head_dim=8,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        normalization="RMSNorm",
        activation_func=torch.nn.functional.silu,
        deterministic_mode=True,
        **fields,
    )


def mla_job(num_layers: int = 2, splits_down_projection: bool = False) -> Job:
    def layer(_: Any) -> Any:
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
            multi_latent_attention=True
        )
        if splits_down_projection:
            spec.submodules.self_attention.submodules.linear_kv_down_proj = TEColumnParallelLinear
        return spec

    return gpt_job(
        layer,
        config_class=MLATransformerConfig,
        num_layers=num_layers,
        q_lora_rank=16,
        kv_lora_rank=16,
        qk_head_dim=8,
        qk_pos_emb_head_dim=8,
        v_head_dim=8,
        gated_linear_unit=False,
    )


def all_to_all_job(**fields: Any) -> Job:
    """For CP up to 4, of the one kind that has attention sinks."""
    batches = Batches(VOCABULARY, layout=Layout(cp=4))

    def this_ranks_losses(model: Any, number: int) -> Tensor:
        batch = batches.on_this_rank(number)
        losses: Tensor = model(batch.input_ids, batch.position_ids, None, labels=batch.labels)
        return losses[batch.loss_mask]

    return Job(gpt_job(cp_comm_type="a2a", **fields).build, this_ranks_losses)
