"""The text as micro-batches."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mcore_gradfix.harness.batches import Batches

from .text import LENGTH, SEQUENCES, VOCABULARY


@dataclass(frozen=True, kw_only=True)
class TextBatches(Batches):
    """Micro-batch `number` is the same on every layout. No window comes twice in an epoch."""

    windows: Tensor
    seed: int = 0
    vocab_size: int = VOCABULARY

    @property
    def count(self) -> int:
        return 1

    @property
    def shape(self) -> tuple[int, int]:
        return SEQUENCES, LENGTH

    @property
    def in_an_epoch(self) -> int:
        return len(self.windows) // SEQUENCES

    def whole(self, number: int) -> tuple[Tensor, Tensor, list[int]]:
        epoch, place = divmod(number, self.in_an_epoch)
        generator = torch.Generator().manual_seed(1000 * self.seed + epoch)
        order = torch.randperm(len(self.windows), generator=generator)
        rows = self.windows[order[place * SEQUENCES : (place + 1) * SEQUENCES]]
        return rows[:, :-1].contiguous(), rows[:, 1:].contiguous(), [0, LENGTH]
