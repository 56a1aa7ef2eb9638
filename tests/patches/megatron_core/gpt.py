"""Jobs on megatron-core's own GPT model, with no mcore-bridge in the process."""

import torch
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import TransformerConfig

from mcore_gradfix.check.step import Job

VOCABULARY, LENGTH = 64, 16
MOE = {"num_moe_experts": 4, "moe_ffn_hidden_size": 16, "moe_token_dispatcher_type": "alltoall"}


def gpt_config(layout, **fields):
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
    return TransformerConfig(**{**defaults, **layout.config, **fields})


def te_layer(config):
    return gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
        config.num_moe_experts, config.moe_grouped_gemm
    )


def native_mlp(config):
    layer = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec()
    layer.submodules.mlp = gpt_layer_specs.get_gpt_layer_local_spec().submodules.mlp
    return layer


def token_losses(model, number):
    generator = torch.Generator().manual_seed(number)
    text = torch.randint(VOCABULARY, (2, LENGTH + 1), generator=generator)
    positions = torch.arange(LENGTH).expand(2, -1)
    losses = model(text[:, :-1].contiguous(), positions, None, labels=text[:, 1:].contiguous())
    return losses[torch.rand(losses.shape, generator=generator) < 0.7]


def gpt_job(spec=te_layer, then=lambda model: model, distributed_optimizer=False, **fields):
    def build(layout):
        config = gpt_config(layout, **fields)
        return then(
            GPTModel(config, spec(config), VOCABULARY, LENGTH, position_embedding_type="rope")
        )

    return Job(build, token_losses, distributed_optimizer=distributed_optimizer)
