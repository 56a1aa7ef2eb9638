"""What a team would write: its own model, here with a parameter that can be synced wrongly."""

import dataclasses

import torch

from mcore_gradfix.check import Layout

VOCABULARY = 64


def gpt(layout, **fields):
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.transformer import TransformerConfig

    dtype = torch.bfloat16 if fields.get("bf16") else torch.float32
    defaults = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "calculate_per_token_loss": True}
    config = TransformerConfig(
        num_layers=4 if "stages" in fields else 1,
        hidden_size=32,
        num_attention_heads=4,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        **layout.config,
        **{name: value for name, value in (defaults | fields).items() if name != "stages"},
    )
    spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec()
    options = {"share_embeddings_and_output_weights": True, "position_embedding_type": "rope"}
    return [GPTModel(config, spec, VOCABULARY, 64, **options, **s) for s in layout.stages()]


def with_faults(plant, **fields):
    """`plant(decoder)` is called on any layout but one rank."""

    def build(layout):
        chunks = gpt(layout, **fields)
        if layout != Layout():
            plant(chunks[-1].decoder)
        return chunks

    return build


def with_norm(change, **fields):
    return with_faults(lambda decoder: change(decoder.final_layernorm.weight), **fields)


def without_sp(layout):
    return gpt(dataclasses.replace(layout, sp=False))


def with_an_adapter_on_a_gated_mlp(layout):
    """As Megatron-Bridge's LoRA has it: the first factor's rows are the rank, cut over TP."""
    from megatron.core.tensor_parallel import ColumnParallelLinear

    chunks = gpt(layout, gated_linear_unit=True, add_bias_linear=False)
    base, config = chunks[0].decoder.layers[0].mlp.linear_fc1, chunks[0].config
    options = {"config": config, "init_method": config.init_method, "bias": False}
    base.adapter = adapter = torch.nn.Module()
    adapter.linear_in = ColumnParallelLinear(32, 8, gather_output=True, **options)
    adapter.linear_out = ColumnParallelLinear(8, 2 * config.ffn_hidden_size, **options)

    def add(_, inputs, output):
        return output[0] + adapter.linear_out(adapter.linear_in(inputs[0])[0])[0], output[1]

    base.register_forward_hook(add)
    return chunks
