"""Whole models on batches as ms-swift collates them: with images, or packed and padded."""

import itertools
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor
from torch.nn import functional

from ..harness.batches import IGNORED, own_columns
from ..harness.layout import Layout
from ..harness.trainer import Job
from .bridge import build_model
from .steps import drawn
from .tiny import tiny_config

_IMAGE, _LENGTH = 3, 16
_SAMPLES = ((5, 10), (7, 2, 4))


def _tokens(number: int, length: int) -> Tensor:
    return torch.randint(4, 60, (length,), generator=torch.Generator().manual_seed(number))


def image_job(layers: int = 2) -> Job:
    """The image's four tokens lie on both halves of the sequence."""
    config = tiny_config("qwen3_vl", image_token_id=_IMAGE)
    config.text_config.num_hidden_layers = layers
    vision = config.vision_config
    vision.update(
        {"deepstack_visual_indexes": [0], "out_hidden_size": config.text_config.hidden_size}
    )
    side = 2 * vision.spatial_merge_size
    pixels = drawn(side**2, 3 * vision.temporal_patch_size * vision.patch_size**2)

    def build(layout: Layout) -> Any:
        return build_model(config, layout, language_model_only=False, vit_attn_impl="sdpa")

    def token_losses(model: Any, number: int) -> Any:
        tokens = _tokens(number, _LENGTH).index_fill(0, torch.arange(6, 10), _IMAGE)[None]
        image = {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, side, side]])}
        positions = torch.arange(_LENGTH).expand(3, 1, -1)
        return model(tokens, positions, None, labels=tokens.roll(-1, 1), **image).flatten()

    return Job(build, token_losses)


def padded_job(layers: int = 2) -> Job:
    """Each sample is padded for CP, and then the batch for SP, with sequences of its own."""

    def build(layout: Layout) -> Any:
        config = tiny_config("qwen3_moe", num_hidden_layers=layers)
        return build_model(config, layout, moe_aux_loss_coeff=0.1)

    def token_losses(model: Any, number: int) -> Any:
        cp, real = parallel_state.get_context_parallel_world_size(), _SAMPLES[number]
        unit = 2 * cp if cp > 1 else 1
        lengths = [n + -n % unit for n in real]
        lengths += [unit] * (
            -sum(lengths) // unit % parallel_state.get_tensor_model_parallel_world_size()
        )
        samples = itertools.zip_longest(lengths, real, fillvalue=0)
        labels = torch.cat(
            [functional.pad(_tokens(n, n), (0, size - n), value=IGNORED) for size, n in samples]
        )
        positions, own = torch.cat([torch.arange(n) for n in lengths]), own_columns(lengths)
        starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
        packing = PackedSeqParams(
            "thd", starts, starts, max_seqlen_q=max(lengths), max_seqlen_kv=max(lengths)
        )
        packing.seq_lens = torch.tensor(real)
        labels = labels[None, own]
        inputs = (labels.clamp(min=1) - 1, positions[None, own], None)
        return model(*inputs, labels=labels, packed_seq_params=packing)[labels != IGNORED]

    return Job(build, token_losses)
