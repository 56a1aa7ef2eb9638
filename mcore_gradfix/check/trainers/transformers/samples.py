"""Cut a trainer's data down to one step's samples, so that every run has the same."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset, SequentialSampler
from transformers import Trainer

from ....compare.errors import CannotJudge
from ...scripts.running import seed_all
from .job import Survey, Task

_CANDIDATES = 32


class _Rows(Dataset[Any]):
    def __init__(self, rows: list[Any], taken: list[int]) -> None:
        self._rows, self._taken = rows, taken

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, number: int) -> Any:
        row = self._rows[number]
        self._taken.append(number)
        return dict(row) if type(row) is dict else row  # a collator may change it


def _size(row: Any) -> int:
    if isinstance(row, Mapping):
        return sum(map(_size, row.values()))
    if isinstance(row, list | tuple) and row and not isinstance(row[0], int):
        return sum(map(_size, row))
    return len(row) if isinstance(row, list | str) else getattr(row, "numel", lambda: 1)()


def _chosen(rows: list[Any], count: int) -> list[Any]:
    """Short ones, of as many sizes as there are. The shorter half comes first."""
    by_size = sorted(rows, key=_size)
    firsts = [next(alike) for _, alike in itertools.groupby(by_size, _size)]
    if len(firsts) > count:  # spread over the shorter ones, so that micro-batches differ
        stride = min(2, len(firsts) // count)
        firsts = firsts[::stride]
    others = [row for row in by_size if not any(row is each for each in firsts)]
    return sorted(itertools.islice(itertools.cycle([*firsts, *others]), count), key=_size)


def _needs_arrow(trainer: Any) -> bool:
    """sentence-transformers' samplers read columns."""
    return hasattr(trainer, "get_batch_sampler")


def keep_one_step(trainer: Any, survey: Survey, task: Task) -> None:
    data = trainer.train_dataset
    if data is None:
        raise CannotJudge("the trainer has no train_dataset, so its runs cannot share samples")
    is_arrow = type(data).__module__.startswith("datasets.")
    if is_arrow and isinstance(data, Mapping):
        raise CannotJudge("train_dataset is several data sets. Check with one of them")
    has_own_loader = type(trainer).get_train_dataloader is not Trainer.get_train_dataloader
    if is_arrow and trainer.args.remove_unused_columns and not has_own_loader:
        data = trainer._remove_unused_columns(data, description="Training")
    seed_all(0)
    if isinstance(data, IterableDataset) or not hasattr(data, "__len__"):
        rows = [*itertools.islice(data, _CANDIDATES)]
    else:
        rows = [data[number] for number in range(min(len(data), _CANDIDATES))]
    if not rows:
        raise CannotJudge("train_dataset is empty")
    copies = getattr(trainer.args, "num_generations", None) or 1
    chosen = _chosen(rows, survey.samples // copies)
    if task.leg:  # so that every rank uses the same weights
        chosen = chosen[:1] * len(chosen)
    cut = _Rows([chosen[number] for number in task.order] or chosen, survey.order)
    vars(cut).update(column_names=getattr(data, "column_names", None))
    if is_arrow and has_own_loader and hasattr(data, "select") and _needs_arrow(trainer):
        cut = data.select([next(n for n, row in enumerate(rows) if row is e) for e in chosen])
    trainer.train_dataset = cut
    if copies == 1:
        trainer._get_train_sampler = lambda *_: SequentialSampler(cut)
    if is_arrow and not has_own_loader:  # its columns are those that the collator gets
        trainer._get_collator_with_removed_columns = lambda collator, **_: collator
    trainer.data_collator = _Seeded(trainer.data_collator)


class _Seeded:
    """A collator that draws numbers then gives a micro-batch the same ones on any rank."""

    def __init__(self, collator: Any) -> None:
        self._collator = collator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._collator, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.random.fork_rng([]):
            seed_all(0)
            return self._collator(*args, **kwargs)
