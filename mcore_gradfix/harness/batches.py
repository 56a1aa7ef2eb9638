"""Seeded micro-batches whose masks and lengths are uneven, since even ones hide faults."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from .accelerator import on_device
from .layout import Layout

IGNORED = -100
SPECIAL_TOKENS = 2  # padding and end of text, which no batch holds
_PACKED_SEQUENCES, _PADDED_SEQUENCES = 3, 2


@dataclass(frozen=True)
class Batch:
    """This context-parallel rank's part of a micro-batch. Tensors are `[sequences, length]`."""

    input_ids: Tensor
    position_ids: Tensor
    labels: Tensor
    """Already shifted. A token that does not count has -100."""
    packed_seq_params: Any
    """`None` unless the batch is packed."""
    all_input_ids: Tensor
    """Before the cut over context-parallel ranks."""

    @property
    def loss_mask(self) -> Tensor:
        return self.labels != IGNORED


@dataclass(frozen=True)
class Batches:
    """The same data for one rank and for `layout`, which it divides by."""

    vocab_size: int
    packed: bool = False
    layout: Layout = Layout()  # noqa: RUF009  (frozen)
    length: int = 16
    """Of a sequence, unless the layout needs more."""

    @property
    def count(self) -> int:
        """Several for each replica. Virtual stages need a multiple of PP."""
        return self.layout.dp * max(2, self.layout.pp)

    @property
    def shape(self) -> tuple[int, int]:
        if self.packed:
            return 1, self._round_up(max(2 * self.length, 2 * _PACKED_SEQUENCES * self._grain))
        return _PADDED_SEQUENCES, self._round_up(self.length)

    @property
    def _grain(self) -> int:
        """A CP rank takes two chunks of every sequence. Otherwise any length will do."""
        return 2 * self.layout.cp if self.layout.cp > 1 else 1

    def _round_up(self, length: int) -> int:
        unit = 2 * self.layout.cp * self.layout.tp
        return math.ceil(length / unit) * unit

    def whole(self, number: int) -> tuple[Tensor, Tensor, list[int]]:
        """Tokens, labels, and where in a row each sequence starts and the last one ends."""
        generator = torch.Generator().manual_seed(number)
        rows, length = self.shape
        size = (rows, length + 1)
        text = torch.randint(SPECIAL_TOKENS, self.vocab_size, size, generator=generator)
        counted = torch.rand(rows, length, generator=generator) < 0.8
        counted[0, : 2 + number % 4] = False  # a prompt
        cuts = []
        if self.packed:
            places = torch.randperm(length // self._grain - 1, generator=generator) + 1
            cuts = sorted((places[: _PACKED_SEQUENCES - 1] * self._grain).tolist())
        labels = text[:, 1:].masked_fill(~counted, IGNORED)
        return text[:, :-1].contiguous(), labels, [0, *cuts, length]

    def on_this_rank(self, number: int) -> Batch:
        tokens, labels, bounds = self.whole(number)
        lengths = [end - start for start, end in itertools.pairwise(bounds)]
        positions = torch.cat([torch.arange(n) for n in lengths]).expand(len(tokens), -1)
        own = own_columns(lengths)
        packing = _packing(bounds, max(lengths)) if self.packed else None
        parts = tokens[:, own], positions[:, own], labels[:, own], packing, tokens
        return Batch(*on_device(parts))


def own_columns(lengths: list[int]) -> Tensor:
    """Of each sequence, a CP rank takes a chunk from the front and its mirror from the back."""
    group = parallel_state.get_context_parallel_group()
    columns = torch.arange(sum(lengths))
    if group.size() == 1:
        return columns
    chunked = (sequence.chunk(2 * group.size()) for sequence in columns.split(lengths))
    return torch.cat([c[i] for c in chunked for i in (group.rank(), -1 - group.rank())])


def _packing(bounds: list[int], longest: int) -> Any:
    starts = torch.tensor(bounds, dtype=torch.int32)
    packing = PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=starts,
        cu_seqlens_kv=starts,
        max_seqlen_q=longest,
        max_seqlen_kv=longest,
    )
    # What ms-swift adds, and mcore-bridge reads.
    vars(packing).update(
        total_tokens=bounds[-1], seq_lens=starts.diff().long(), num_samples=len(bounds) - 1
    )
    return packing
