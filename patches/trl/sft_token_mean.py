"""Make a step of `SFTTrainer` a mean over its tokens, whatever the model says of the token count.

From TRL 1.15 the trainer computes the loss itself, and divides by the count if it gets one. It gets
none if the model says that its own loss takes none, as most vision-language models do.
"""

from typing import Any

from mcore_gradfix.frameworks.transformers.items import COUNTING, items_of
from mcore_gradfix.frameworks.transformers.trainer import is_divided_later
from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    arguments,
    faulty,
    fixed,
    is_as_measured,
    target,
    unknown,
)

_MODULE, _LOSS, _COUNT = "trl.trainer.sft_trainer", "SFTTrainer.compute_loss", "num_items_in_batch"
_OWN = ("6e1224a047-949f57", "160b884b20-949f57", "a313c43262-949f57")
_TRAINERS = (
    *("48f8fc01cd", "8d79f121d9", "8b06b65bc5", "acaf079a40", "fc504abc67", "57b3dac7f2"),
    *("bbc7e411fd", "af162ed5cf", "9351063b13", "3f409ac675", "1b60bcdb3b-949f57"),
    *("8c16ead9ef-949f57", "e1aa1a5b37-949f57"),
)


def _examine() -> Examination:
    if is_as_measured(_MODULE, _LOSS, *_OWN):
        return faulty("without the count, the loss is a micro-batch's mean")
    if is_as_measured(_MODULE, _LOSS, *_TRAINERS):
        return fixed("this release leaves the loss to Trainer")
    return unknown(f"{_LOSS} is not the code in which the fault was measured")


def _on_loss(context: Context, wrapped: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    given, result = arguments(wrapped, trainer, *args, **kwargs), wrapped(trainer, *args, **kwargs)
    is_a_mean = given.get(_COUNT) is None and is_divided_later(trainer, None)
    # Label smoothing's mean is one that `trainer_loss_weight` sees.
    if not is_a_mean or trainer.label_smoother or not trainer.model.training:
        return result
    if given.get("return_outputs") or type(trainer).compute_loss is not target(_MODULE, _LOSS):
        return result  # a subclass has its own use for the mean
    if (items := items_of(trainer)) is None:
        return result
    what = "weighted by each micro-batch's share of the step's tokens"
    context.changed_in(trainer, what, trainer.model.parameters())
    return result * items.share_of_next_tokens(given["inputs"])


PATCH = Patch(
    name="sft_token_mean",
    fault="A step is a mean of micro-batches' means, so a short sample's tokens weigh more",
    trigger="TRL's SFTTrainer with gradient accumulation or several ranks, on a model that sets "
    "accepts_loss_kwargs = False, such as Qwen3-VL",
    symptom=Symptom(("direction",)),
    harm=Harm.REWEIGHTED_LOSS,
    upstream=(),
    package="trl",
    affected=Releases("1.15.0", "1.21.0"),
    examine=_examine,
    hooks=(COUNTING, Hook(_MODULE, _LOSS, _on_loss, takes=("inputs", _COUNT))),
)
