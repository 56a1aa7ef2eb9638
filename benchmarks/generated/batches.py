"""Drawn samples, and a micro-batch of them as ms-swift collates it for this rank."""

import itertools
import random
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor
from torch.nn import functional

from mcore_gradfix.harness.batches import IGNORED, own_columns

IMAGE, IMAGE_TOKENS = 3, 4
_WORDS = range(4, 60)


@dataclass(frozen=True)
class Sample:
    tokens: list[int]
    labels: list[int]
    """Already shifted."""


def drawn_samples(dice: random.Random, has_images: bool) -> list[Sample]:
    """One word repeated goes to the same few experts, and leaves the others without a token."""
    kind = dice.choices(("usual", "no target", "late targets", "one word"), (5, 2, 2, 2))[0]
    words = [dice.choice(_WORDS)] if kind == "one word" else _WORDS
    samples = []
    for _ in range(dice.randint(1, 3)):
        text = dice.choices(words, k=dice.choice((2, 3, 4, 4, 7, 8, 8, 13)))
        image = [IMAGE] * IMAGE_TOKENS * (has_images and dice.random() < 0.3)
        tokens = [text[0], *image, *text[1:]]
        prompt = len(image) + dice.randrange(len(text) - 1)
        prompt = {"no target": len(tokens), "late targets": len(tokens) - 2}.get(kind, prompt)
        labels = [IGNORED if n < prompt else token for n, token in enumerate(tokens[1:])]
        samples.append(Sample(tokens, [*labels, IGNORED]))
    return samples


def collated(samples: list[Sample], is_packed: bool, has_sp: bool) -> dict[str, Any]:
    """The model's inputs. `input_ids` is whole, and `own` has this CP rank's columns of it."""
    cp = parallel_state.get_context_parallel_world_size()
    whole = cp * (parallel_state.get_tensor_model_parallel_world_size() if has_sp else 1)
    unit, real = 2 * cp if cp > 1 else 1, [len(each.tokens) for each in samples]
    sizes = [length + -length % unit for length in real]
    if not is_packed:
        sizes = [max(sizes) + -max(sizes) % whole] * len(sizes)
    while is_packed and sum(sizes) % whole:
        sizes.append(unit)

    def joined(rows: list[list[int]], padding: int) -> Tensor:
        padded = [
            functional.pad(torch.tensor(row, dtype=torch.long), (0, size - len(row)), value=padding)
            for size, row in zip(sizes, itertools.chain(rows, itertools.repeat([])), strict=False)
        ]
        return torch.cat(padded)[None] if is_packed else torch.stack(padded)

    own = own_columns(sizes if is_packed else sizes[:1])
    return {
        "own": own,
        "input_ids": joined([each.tokens for each in samples], 0),
        "labels": joined([each.labels for each in samples], IGNORED)[:, own],
        "position_ids": joined([[*range(size)] for size in sizes], 0)[:, own],
        "attention_mask": None if is_packed else _mask(real, sizes[0]),
        "packed_seq_params": _packing(real, sizes) if is_packed else None,
    }


def _mask(real: list[int], size: int) -> Tensor:
    keys = torch.arange(size)
    return (keys > keys[:, None]) | (keys >= torch.tensor(real).view(-1, 1, 1, 1))


def _packing(real: list[int], sizes: list[int]) -> Any:
    starts = torch.tensor([0, *itertools.accumulate(sizes)], dtype=torch.int32)
    longest = {"max_seqlen_q": max(sizes), "max_seqlen_kv": max(sizes)}
    packing = PackedSeqParams("thd", starts, starts, **longest)
    vars(packing).update(
        total_tokens=sum(sizes), seq_lens=torch.tensor(real), num_samples=len(real)
    )
    return packing
