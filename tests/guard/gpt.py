"""megatron-core's own GPT model on any layout, pipelines included."""

import dataclasses
import functools

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.utils import get_attr_wrapped_model

from mcore_gradfix.cpu import run_ranks
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.trainer import Job, Trainer
from mcore_gradfix.rigs.gpt import LENGTH, VOCABULARY, gpt_config, te_layer

BF16_WITH_DROPOUT = {"bf16": True, "hidden_dropout": 0.1, "attention_dropout": 0.1}


def token_losses(model, number):
    text = torch.randint(
        VOCABULARY, (2, LENGTH + 1), generator=torch.Generator().manual_seed(number)
    )
    labels = text[:, 1:].contiguous() if get_attr_wrapped_model(model, "post_process") else None
    output = model(
        text[:, :-1].contiguous(), torch.arange(LENGTH).expand(2, -1), None, labels=labels
    )
    return output if labels is None else output.flatten()


def job_of(fields, then=lambda chunks: None):
    dtype = torch.bfloat16 if fields.get("bf16") else torch.float32

    def build(layout):
        config = gpt_config(
            layout,
            **{"num_layers": 2, "add_bias_linear": True, "qk_layernorm": True, **fields},
            params_dtype=dtype,
            pipeline_dtype=dtype,
        )
        sizes = (config, te_layer(config), VOCABULARY, LENGTH)
        chunks = [
            GPTModel(*sizes, share_embeddings_and_output_weights=True, **stage)
            for stage in layout.stages()
        ]
        then(chunks)
        return chunks

    return Job(build, token_losses, micro_batches=4, batch_shape=(2, LENGTH))


@functools.cache
def _weights(fields):
    return run_ranks(lambda: Trainer(job_of(dict(fields)), Layout(), None).weights, 1)[0]


def builder(layout, job_options=(), **fields):
    """Call it outside the ranks. It returns what builds a trainer in them, given `then(chunks)`."""
    weights = _weights(tuple(fields.items()))

    def build(then=lambda chunks: None):
        return Trainer(
            dataclasses.replace(job_of(fields, then), **dict(job_options)), layout, weights
        )

    return build
