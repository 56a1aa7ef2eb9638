"""Sum the gradient of Qwen3-VL's deepstack features over TP, as Megatron-Bridge builds that model.

Each rank adds those features to its own part of the sequence, and so gets only that part's
gradient. The vision tower takes the gradient of its output to be whole on each rank.
"""

import functools
import sys
from typing import Any

from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    arguments,
    call_with,
    faulty,
    overridden,
    require_as_measured,
)

from ._adapters import PACKAGE

_VL = "megatron.bridge.models.qwen_vl.modelling_qwen3_vl.model"
_OMNI = "megatron.bridge.models.qwen_omni.modeling_qwen3_omni.thinker_model"
_SPLIT, _FEATURES = "split_deepstack_embs", "deepstack_visual_embeds"
_MEASURED_VL = {
    "Qwen3VLModel.forward": (
        "5da913a11c-631c3b 881598673f-631c3b c43b94cdfc 78495cb453 7ac355351d 9c65aae072"
    ),
    _SPLIT: "28f04648d2 86faaacb1c",
}
_MEASURED_OMNI = {
    "Qwen3OmniThinkerModel.forward": "4680d04bba-6e8fce 89b70a623f-6e8fce",
}


def _examine() -> Examination:
    require_as_measured(_VL, _MEASURED_VL)
    if _OMNI in sys.modules:
        require_as_measured(_OMNI, _MEASURED_OMNI)
    return faulty("the deepstack features are cut by a plain slice")


def _forward(
    name: str, context: Context, wrapped: Any, model: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """The function that cuts them is not told the model's group."""
    module = sys.modules[name]
    if not model.config.sequence_parallel:
        return wrapped(model, *args, **kwargs)
    group = getattr(getattr(model, "pg_collection", None), "tp", None)
    split = functools.partial(_split, context, getattr(module, _SPLIT), group)
    with overridden(module, _SPLIT, split):
        return wrapped(model, *args, **kwargs)


def _split(context: Context, split: Any, group: Any, /, *args: Any, **kwargs: Any) -> Any:
    from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region

    features = arguments(split, *args, **kwargs)[_FEATURES]
    if not any(each.requires_grad for each in features or ()):
        return split(*args, **kwargs)
    context.note("summed the deepstack features' gradient over TP (was partial)", log=True)
    summed = [copy_to_tensor_model_parallel_region(each, group=group) for each in features]
    return call_with(split, {_FEATURES: summed}, *args, **kwargs)


PATCH = Patch(
    name="deepstack_split_sum",
    fault="The vision tower gets only one rank's part of the gradient of its deepstack features",
    trigger="Megatron-Bridge's Qwen3-VL and Qwen3-Omni with a trained or adapted tower, under "
    "sequence parallelism",
    symptom=Symptom(("replicas", "direction"), needs=("SP",), tensors=("*vision_model.*",)),
    harm=Harm.WRONG_GRADIENTS,
    upstream=(),
    package=PACKAGE,
    affected=Releases("0.3.1", "0.8.0"),
    examine=_examine,
    hooks=(
        Hook(_VL, "Qwen3VLModel.forward", functools.partial(_forward, _VL), takes=("input_ids",)),
        Hook(
            _OMNI,
            "Qwen3OmniThinkerModel.forward",
            functools.partial(_forward, _OMNI),
            optional=True,
            takes=("input_ids",),
        ),
    ),
)
