"""Give a micro-batch of `GKDTrainer` its share of the step.

From TRL 1.7 the loss is divided by all ranks' tokens, and never multiplied back for the average
over the ranks. Before, it is a micro-batch's mean, which nothing divides by the accumulation steps.

That mean also leaves out each answer's tokens up to where the micro-batch's longest prompt
ends. On those releases a job that generates answers keeps that, and its micro-batches weigh the
same, since their tokens are not known when the step begins.
"""

from typing import Any

from mcore_gradfix.frameworks.transformers.items import COUNTING, IGNORED, items_of
from mcore_gradfix.frameworks.transformers.trainer import (
    data_ranks,
    is_divided_later,
    micro_batches,
)
from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Patch,
    Releases,
    Symptom,
    arguments,
    call_with,
    defined,
    faulty,
    fixed,
    is_as_measured,
    unknown,
)
from mcore_gradfix.patching.layers import definition

from ._moved import SFT, hooks_on, module_of

_LOSS, _COUNT = "GKDTrainer.compute_loss", "num_items_in_batch"
_MEANS = ("d226017c64", "392254ceef", "27d12d9152", "ac258d448e", "60d5077c89")
_COUNTED = ("abcd0408ff", "661bfbde41", "2b37052abc")
_DIVERGENCES = (
    *("ca314bd047-3044b0", "994c281929-3044b0", "4544f22255-3044b0"),
    *("4a5cea0bf0-3044b0", "c89cc34411-3044b0", "07a0c99ae7-3044b0"),
)


def _examine() -> Examination:
    if (module := module_of("gkd", _LOSS)) is None:
        return fixed("GKDTrainer is not imported")
    is_known = is_as_measured(module, "GKDTrainer.generalized_jsd_loss", *_DIVERGENCES)
    if is_known and is_as_measured(module, _LOSS, *_MEANS, *_COUNTED):
        return faulty("the loss is not weighted by its share of the step")
    return unknown("GKDTrainer's loss is not the code in which the fault was measured")


def _with_whole_answers(inputs: Any) -> Any:
    """The loss reads only the width of the prompts."""
    first_label = int((inputs["labels"] != IGNORED).any(0).int().argmax())
    return {**inputs, "prompts": inputs["prompts"][:, : max(first_label, 1)]}


def _weight(module: str, trainer: Any, inputs: Any, count: Any) -> Any:
    undivided = 1 if is_divided_later(trainer, count) else micro_batches(trainer)
    if count is not None and is_as_measured(module, _LOSS, *_COUNTED):
        ranks = data_ranks(trainer) if trainer.args.average_tokens_across_devices else 1
        return ranks * micro_batches(trainer) // undivided
    items = None if _generates(trainer) else items_of(trainer)
    return (items.share_of_next_tokens(inputs) if items else 1) / undivided


def _generates(trainer: Any) -> bool:
    return bool(trainer.lmbda or trainer.seq_kd)


def _on_loss(context: Context, wrapped: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not trainer.model.training:
        return wrapped(trainer, *args, **kwargs)
    module = str(module_of("gkd", _LOSS))
    if definition(type(trainer).compute_loss, "compute_loss") is not defined(module, _LOSS):
        context.give_up(f"{type(trainer).__name__} has its own compute_loss, which is left alone")
        return wrapped(trainer, *args, **kwargs)
    given = arguments(wrapped, trainer, *args, **kwargs)
    inputs = given["inputs"]
    if not _generates(trainer) and is_as_measured(module, _LOSS, *_MEANS):
        inputs = _with_whole_answers(inputs)
    result = call_with(wrapped, {"inputs": inputs}, trainer, *args, **kwargs)
    weight = _weight(module, trainer, inputs, given.get(_COUNT))
    if isinstance(weight, int | float) and weight == 1:
        return result
    what = "weighted by each micro-batch's share of the step"
    context.changed_in(trainer, what, trainer.model.parameters())
    return (result[0] * weight, result[1]) if given.get("return_outputs") else result * weight


PATCH = Patch(
    name="gkd_loss_weight",
    fault="GKD's gradient is divided by the ranks, or multiplied by the accumulation steps",
    trigger="TRL's GKDTrainer: on several ranks from 1.7, and with gradient accumulation before",
    symptom=Symptom(("factor", "direction")),
    harm=Harm.FACTOR_ON_ALL,
    upstream=("https://github.com/huggingface/trl/issues/4719",),
    package="trl",
    affected=Releases("0.20.0", "1.21.0"),
    modules=(SFT,),
    examine=_examine,
    hooks=(COUNTING, *hooks_on("gkd", _LOSS, _on_loss, "inputs", _COUNT)),
)
