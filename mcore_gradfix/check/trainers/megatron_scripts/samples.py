"""Samples without the job's files: if possible, its own dataset on made-up documents."""

import copy
import random
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset
from megatron.core.datasets.utils import Split
from torch import Tensor
from torch.utils._pytree import tree_map

from ...errors import first_line
from ...scripts.running import seed_all
from ...shrink.megatron_widths import LENGTH, VOCABULARY
from .job import Assignment, Findings

_COUNT = 64
_ORDINARY_TOKENS = range(1, VOCABULARY - 2)
_PACKED_LENGTHS = ((8, 16), (16, 8), (8, 8, 8), (24,))
"""Each is a multiple of 2 x CP x TP, so that no layout pads it. They leave room for padding."""
_IGNORED = -100
_IDS = ("tokens", "labels", "text", "input_ids")


def datasets(
    provide: Callable[[], Any], task: Assignment, survey: Findings, masks: bool
) -> tuple[Any, ...]:
    """For training, validation and testing. Only the reference reads a sample from them."""
    if task.is_the_reference:
        BlendedMegatronDatasetBuilder.build = _on_made_up_documents(
            BlendedMegatronDatasetBuilder.build
        )
        seed_all(0)
        try:
            return provide()[0], None, None
        except Exception as error:  # whatever it needs is not here
            traceback.print_exc()  # for --verbose
            survey.made_up = f"{type(error).__name__}: {first_line(error)}"
    return made_up(masks, has_prompts=True), None, None


def made_up(masks: bool, has_prompts: bool = False) -> list[dict[str, Tensor]]:
    """As GPT's dataset gives them. With `masks` for attention."""
    samples = []
    for number in range(_COUNT):
        text, places = torch.tensor(_tokens(number, LENGTH + 1)), torch.arange(LENGTH)
        counted = places >= (3 + 7 * number % 19 if has_prompts else 0)
        samples.append(
            {"text": text, "tokens": text[:-1], "labels": text[1:], "position_ids": places}
            | {"loss_mask": counted.float()}
            | ({"attention_mask": (places > places[:, None])[None]} if masks else {})
        )
    return samples


def packed(samples: Sequence[dict[str, Tensor]]) -> list[dict[str, Tensor]]:
    """As Megatron-Bridge's fine-tuning packs them."""

    def pack(number: int, sample: dict[str, Tensor]) -> dict[str, Tensor]:
        lengths = torch.tensor([*(each := _PACKED_LENGTHS[number % 4]), LENGTH - sum(each)])
        ends = [0, *lengths.cumsum(0).tolist()]
        return sample | {
            "position_ids": torch.cat([torch.arange(length) for length in lengths.tolist()]),
            "cu_seqlens": torch.tensor([*ends, -1], dtype=torch.int32),
            "cu_seqlens_argmin": torch.tensor([len(ends)]),
            "max_seqlen": lengths.max()[None].int(),
        }

    return [pack(number, sample) for number, sample in enumerate(samples)]


def micro_batches(data: Iterator[Any], survey: Findings, weighs_by_tokens: bool) -> list[Any]:
    """Those of one step, as the reference takes them."""
    merged = survey.layout.dp if survey.merges_dp else 1
    batches = [next(data) for _ in range(survey.accumulation * survey.layout.dp // merged)]
    for batch in (each for each in batches if isinstance(each, dict)):
        batch.update({name: _shortened(value, survey.real_length) for name, value in batch.items()})
        for name in (name for name in _IDS if isinstance(batch.get(name), Tensor)):
            batch[name] = batch[name].where(batch[name] < 0, batch[name] % VOCABULARY)
        survey.is_packed = any(name.startswith("cu_seqlens") for name in batch)
        if merged > 1 and not weighs_by_tokens and (mask := batch.get("loss_mask")) is not None:
            batch["loss_mask"] = mask * (mask.cumsum(1) <= mask.sum(1).min())  # a mean of means
    survey.micro_batches = [_part(batch, n, merged) for batch in batches for n in range(merged)]
    return batches


def _part(batch: Any, number: int, parts: int) -> Any:
    def cut(value: Any) -> Any:
        return (
            value.chunk(parts)[number].cpu() if isinstance(value, Tensor) and value.dim() else value
        )

    return tree_map(cut, batch)


def _shortened(value: Any, real_length: int) -> Any:
    """A dataset of the user's own may have its samples cut already."""
    if isinstance(value, Tensor) and real_length > LENGTH:
        for dim, size in enumerate(value.shape):
            if dim and size - real_length in (0, 1):
                value = value.narrow(dim, 0, size - real_length + LENGTH).contiguous()
    return value


def _tokens(seed: int, length: int) -> list[int]:
    return random.Random(seed).choices(_ORDINARY_TOKENS, k=length)


def _on_made_up_documents(build: Callable[..., Any]) -> Callable[..., Any]:
    def build_from_ours(builder: Any) -> Any:
        kind, config = builder.cls, copy.copy(builder.config)
        source: Any
        if issubclass(kind, GPTDataset):
            source = _Documents(config.tokenizer.eod)
        elif "SFTDataset" in (each.__name__ for each in kind.__mro__):
            source, config.tokenizer = _conversations(), _chat_tokenizer(config.tokenizer)
        else:
            return build(builder)
        config.path_to_cache = tempfile.mkdtemp()
        numbers = np.arange(len(source), dtype=np.int32)
        return [kind(source, None, numbers, _COUNT, Split.train, config), None, None]

    return build_from_ours


class _Documents:
    """What `GPTDataset` asks of an `IndexedDataset`. Several fit in a sample."""

    def __init__(self, end: int) -> None:
        self._texts = [np.array([*_tokens(n, 2 + 7 * n % 23), end]) for n in range(4 * _COUNT)]
        self.sequence_lengths = np.array([*map(len, self._texts)], dtype=np.int32)

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, number: int) -> Any:
        return self._texts[number]

    def get(self, number: int, offset: int = 0, length: int | None = None) -> Any:
        return self._texts[number][offset:][:length]


def _conversations() -> list[list[dict[str, Any]]]:
    """A system message starts each one of a pack."""
    return [
        [
            {"role": "system", "content": (4 * n + i, each)}
            for i, each in enumerate(_PACKED_LENGTHS[n % 4])
        ]
        for n in range(_COUNT)
    ]


def _chat_tokenizer(null: Any) -> Any:
    def tokenize_conversation(conversation: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        seed, length = conversation[0]["content"]
        tokens = np.array([*_tokens(seed, length - 1), null.eod])
        return tokens, np.where(np.arange(length) > 5 * seed % (length - 2), tokens, _IGNORED)

    sizes = {"eod": null.eod, "pad": 0, "vocab_size": null.vocab_size, "unique_identifiers": {}}
    return SimpleNamespace(tokenize_conversation=tokenize_conversation, **sizes)
