"""Real text that every Python has: its library's source, and its language reference."""

import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor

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
