"""Plan the check of a model that the user's own function builds."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from megatron.core.utils import get_attr_wrapped_model, unwrap_model
from torch import Tensor

from ....harness.batches import Batch, Batches
from ....harness.layout import Layout
from ....harness.trainer import Job
from ....harness.weights import chunks_of
from ...errors import CheckError
from ...options import settings
from ...results import Description, Wording
from .options import RunOptions
from .step import OwnStep


@contextlib.contextmanager
def plan(
    build: Callable[[Layout], Any],
    forward: Callable[[Any, Batch], Tensor] | None,
    vocab_size: int,
    packed: bool,
    layout: Layout,
    options: RunOptions,
    *_: object,
) -> Iterator[OwnStep]:
    batches = Batches(vocab_size, packed, layout)

    def build_as_told(layout: Layout) -> list[Any]:
        chunks = chunks_of(build(layout))
        _require_layout(chunks[0].config, layout)
        return chunks

    def token_losses(model: Any, number: int) -> Tensor:
        batch = batches.on_this_rank(number)
        output = (forward or _call_like_gpt)(model, batch)
        is_last = layout.pp == 1 or get_attr_wrapped_model(model, "post_process")
        return output[batch.loss_mask] if is_last else output

    job = Job(build_as_told, token_losses, batches.count, batch_shape=batches.shape)
    about = Description(
        model=getattr(build, "__qualname__", type(build).__name__),
        model_type=None,
        layout=layout,
        settings={"packed": packed, **settings(options)},
        wording=Wording("packed" if packed else "padded"),
    )
    yield OwnStep(job, about, options)


def _require_layout(config: Any, layout: Layout) -> None:
    """A builder that ignores an axis would pass without having been checked on it."""
    for name, wanted in layout.config.items():
        if (found := getattr(config, name)) != wanted:
            raise CheckError(
                f"the builder was given {layout} but its config has {name}={found}; "
                "pass **layout.config to the TransformerConfig"
            )


def _call_like_gpt(model: Any, batch: Batch) -> Tensor:
    accepted = inspect.signature(unwrap_model(model).forward).parameters
    more: dict[str, Any] = {"loss_mask": batch.loss_mask.float()} if "loss_mask" in accepted else {}
    if batch.packed_seq_params is not None:
        more["packed_seq_params"] = batch.packed_seq_params
    output: Tensor = model(batch.input_ids, batch.position_ids, None, labels=batch.labels, **more)
    return output
