"""Real text that every Python has: its library's source, and its language reference."""

import sysconfig
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor

from mcore_gradfix.harness.batches import Batches

VOCABULARY = 128  # one token for each ASCII character
SEQUENCES, LENGTH = 8, 64
_HELD_OUT_ONE_IN = 10


def _windows(text: str) -> Tensor:
    tokens = torch.tensor(list(" ".join(text.split()).encode("ascii", "ignore")))
    return tokens.unfold(0, LENGTH + 1, LENGTH)


def source_code() -> Tensor:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-c]*.py"))
    return _windows("".join(file.read_text("utf-8") for file in files))


def prose() -> tuple[Tensor, Tensor]:
    """To train on, and held out. Topics quote each other, so each paragraph is taken once."""
    paragraphs = list(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    held_out = paragraphs[::_HELD_OUT_ONE_IN]
    del paragraphs[::_HELD_OUT_ONE_IN]
    return _windows(" ".join(paragraphs)), _windows(" ".join(held_out))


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
