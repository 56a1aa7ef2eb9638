"""Whether a job's loss function returns a token count, as each pipeline stage comes to know it.

Only the last stage calls that function. The others ask it through torch's store, once, in their
first backward pass: a collective there would cross the pipeline's own sends.
"""

import weakref
from dataclasses import dataclass
from typing import Any

from mcore_gradfix.patching import Context
from mcore_gradfix.patching.store import Store, StoreError


@dataclass
class LossForm:
    last_stage: int | None
    """Its rank, if there is a pipeline."""
    has_count: bool | None = None

    def observe(self, context: Context, has_count: bool) -> None:
        """On the last stage."""
        before, self.has_count = self.has_count, has_count
        if before == has_count or self.last_stage is None:
            return
        if before is not None:
            context.stop(
                "the loss function returns a token count for only some batches, so earlier "
                "pipeline stages weight their auxiliary losses wrongly. Return one for all, or none"
            )
        try:
            Store().write(self._key, has_count)
        except StoreError as error:
            _warn(context, error)

    def is_without_count(self, context: Context) -> bool:
        """In a backward pass."""
        if self.has_count is None and self.last_stage is not None:
            import torch

            # Once the gradient has arrived, the answer was written. Not the whole device, whose
            # other streams may hold a transfer that waits for this pass.
            torch.cuda.current_stream().synchronize()
            self.has_count = True
            try:
                self.has_count = Store().read(self._key) is not False
            except StoreError as error:
                _warn(context, error)
        return self.has_count is False

    @property
    def _key(self) -> str:
        return f"loss_has_count/{self.last_stage}"


_forms: weakref.WeakKeyDictionary[Any, LossForm] = weakref.WeakKeyDictionary()


def form_of(model: Any, stages: Any) -> LossForm:
    """`stages` is the pipeline's group."""
    import torch.distributed as dist

    if model not in _forms:
        is_pipeline = stages is not None and stages.size() > 1
        _forms[model] = LossForm(dist.get_process_group_ranks(stages)[-1] if is_pipeline else None)
    return _forms[model]


def _warn(context: Context, error: StoreError) -> None:
    context.warn(
        f"earlier pipeline stages take it that the loss function returns a token count, "
        f"since {error}",
        may_raise=False,
    )
