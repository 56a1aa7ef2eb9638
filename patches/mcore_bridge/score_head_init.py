"""Initialise a new classification or reward head, alike on every rank and layout.

ms-swift builds a model without initialising it, and a language model's checkpoint has no such
head. So it keeps whatever was in memory. The patch draws it from a normal distribution with the
config's `init_method_std`. A checkpoint that has a head overwrites that.

To see it, start `megatron sft --task_type seq_cls --num_labels 2` twice from a language model, and
print `output_layer.weight`.
"""

from typing import Any

from mcore_gradfix.patching import Context, Harm, Hook, Patch, Releases

from ._loading import loaded_tensors
from ._seeded import generator_for

_IS_DRAWN = "mcore_gradfix_drew_the_head"


def _init(context: Context, wrapped: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    import torch

    wrapped(model, *args, **kwargs)
    if model.config.task_type == "seq_cls" and model.post_process:
        weight = model.output_layer.weight
        drawn = torch.randn(weight.shape, generator=generator_for("score", weight), device="cpu")
        with torch.no_grad():
            weight.copy_(drawn * model.config.init_method_std)
        setattr(model.config, _IS_DRAWN, True)
        context.note("drew the head from the seed, in case the checkpoint has none", log=True)


def _fix_model(context: Context, model: Any) -> None:
    """For one that was built before `apply()`."""
    config = model.config
    if getattr(config, "task_type", None) != "seq_cls" or config.perform_initialization:
        return
    has_head = any(getattr(each, "post_process", False) for each in model.modules())
    if has_head and not hasattr(config, _IS_DRAWN):
        with loaded_tensors(config.bridge) as tensors:
            if tensors and not any(name.endswith(config.bridge.hf_score_key) for name in tensors):
                context.too_late("the new head was never initialised", before="the model is built")


PATCH = Patch(
    name="score_head_init",
    fault="A new head is never initialised, and differs between ranks",
    trigger="seq_cls and reward models that start from a language model",
    harm=Harm.ANOTHER_START,
    upstream=(),
    package="mcore-bridge",
    affected=Releases("1.6.3", "1.8.0"),
    idempotent=True,
    acts_on_sound_jobs=True,
    hooks=(Hook("mcore_bridge.model.gpt_model", "GPTModel.__init__", _init, takes=("config",)),),
    fix_model=_fix_model,
)
