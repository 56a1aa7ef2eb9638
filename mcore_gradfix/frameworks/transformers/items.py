"""How much of a step a micro-batch is. A loss is a mean over items: labels, or else samples."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from ...patching import Context, Hook
from .trainer import MODULE, pretrained_model, splits_sequences

IGNORED = -100
LABELS, NEXT_TOKENS, SAMPLES = KINDS = range(3)
"""A next-token loss never predicts a row's first label."""


class StepItems:
    """One trainer's counts. They stay on the device, and take one small gather a step."""

    def __init__(self, trainer: Any) -> None:
        self.keys = [*dict.fromkeys(["labels", *(trainer.label_names or ())])]
        config = getattr(pretrained_model(trainer), "config", None)
        self._ignored = {IGNORED, getattr(config, "semantic_loss_ignore_index", IGNORED)}
        self._device = trainer.args.device
        self._is_wanted = False
        """Counting ends if no rank asks for a share in the first step."""
        self._steps, self._is_counting = 0, True
        self._batches: Sequence[Any] | None = None
        self._step = -1
        self._sums: Any = None

    def count(self, trainer: Any, batches: Sequence[Any]) -> None:
        import torch

        if not self._is_counting or batches is self._batches:
            return  # several patches ask
        self._batches, self._step = batches, trainer.state.global_step
        own = torch.zeros(len(self.keys) * len(KINDS) + 2, dtype=torch.int64, device=self._device)
        for batch in batches:
            own[:-2] += self.in_batch(batch).flatten()
        own[-2:-1].fill_(len(batches))
        own[-1:].fill_(self._is_wanted)
        if trainer.args.average_tokens_across_devices and trainer.accelerator.num_processes > 1:
            own = trainer.accelerator.gather(own[None]).sum(0)
        self._sums, self._steps = own, self._steps + 1
        if self._steps == 2 and not own[-1]:  # the one time that the host waits
            self._is_counting, self._batches, self._sums = False, None, None

    def are_known(self, trainer: Any) -> bool:
        """Not if a subclass fetches its batches without `Trainer`'s method."""
        return self._sums is not None and self._step == trainer.state.global_step

    def in_batch(self, batch: Any) -> Any:
        """For each key, the count of each kind."""
        import torch

        counts = torch.zeros(len(self.keys), len(KINDS), dtype=torch.int64, device=self._device)
        for row, key in enumerate(self.keys):
            if (labels := labels_in(batch, key)) is None:
                continue
            counted = labels != IGNORED
            for value in () if labels.is_floating_point() else self._ignored - {IGNORED}:
                counted &= labels != value
            shifted = labels_in(batch, "shift_labels") if key == "labels" else None
            following = counted[..., 1:] if shifted is None else shifted != IGNORED
            counts[row, LABELS] = counted.sum()
            counts[row, NEXT_TOKENS] = following.sum() * (labels.dim() > 1)
            counts[row, SAMPLES:].fill_(len(labels))
        return counts

    def shares(self, counts: Any) -> Any:
        """Each of a micro-batch's counts over that of the step's average micro-batch."""
        self._is_wanted = True
        return counts * self._sums[-2] / self._sums[:-2].view(counts.shape).clamp(min=1)

    def share_of_next_tokens(self, batch: Any) -> Any:
        return self.shares(self.in_batch(batch))[0, NEXT_TOKENS]


def labels_in(batch: Any, key: str) -> Any:
    import torch

    labels = batch.get(key) if isinstance(batch, Mapping) else None
    return labels if isinstance(labels, torch.Tensor) and labels.dim() and labels.numel() else None


_of_trainers: weakref.WeakKeyDictionary[Any, StepItems] = weakref.WeakKeyDictionary()


def items_of(trainer: Any) -> StepItems | None:
    """`None` if this step's were not counted."""
    items = _of_trainers.get(trainer)
    return items if items and items.are_known(trainer) else None


def splits_its_batch(trainer: Any) -> bool:
    args = trainer.args
    return bool(max(args.gradient_accumulation_steps, args.world_size, args.n_gpu) > 1)


def _on_batches(_: Context, wrapped: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    fetched = wrapped(trainer, *args, **kwargs)
    # In those two cases a forward pass has only a part of a micro-batch's labels.
    if splits_its_batch(trainer) and trainer.args.n_gpu < 2 and not splits_sequences(trainer):
        if trainer not in _of_trainers:
            _of_trainers[trainer] = StepItems(trainer)
        _of_trainers[trainer].count(trainer, fetched[0])
    return fetched


COUNTING = Hook(MODULE, "Trainer.get_batch_samples", _on_batches, takes=("epoch_iterator",))
"""For each patch that calls `items_of`."""
