"""Sum the gradient of Qwen3-VL's deepstack features over TP.

Each rank adds those features to its own part of the sequence, and so gets only that part's
gradient. The vision tower's other gradient is whole on each rank, and the two are then averaged.

To see it, give `mcore-gradfix check --unpatched --` a `megatron sft` command for Qwen3-VL, with
`--freeze_vit false`, TP=2 and sequence parallelism.
"""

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
    faulty,
    require_as_measured,
)

_MODULE, _METHOD = "mcore_bridge.model.mm_gpts.qwen3_vl", "Qwen3VL_Vit._get_inputs_embeds"


def _examine() -> Examination:
    require_as_measured(_MODULE, {_METHOD: "c7711e8534 e90ae836c4"})
    return faulty("the deepstack features are cut by a plain slice")


def _embeds(context: Context, wrapped: Any, tower: Any, *args: Any, **kwargs: Any) -> Any:
    from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region

    given, config = arguments(wrapped, tower, *args, **kwargs), tower.config
    has_pixels = any(
        given["inputs"].get(k) is not None for k in ("pixel_values", "pixel_values_videos")
    )
    if not (has_pixels and config.sequence_parallel and config.tensor_model_parallel_size > 1):
        return wrapped(tower, *args, **kwargs)

    def with_a_sum(_: Any, __: Any, output: Any) -> None:
        features = output.deepstack_features if hasattr(output, "pooler_output") else output[1]
        for layer, feature in enumerate(features or ()):
            if feature.requires_grad:
                context.note("summed the deepstack features' gradient over TP (was /TP)", log=True)
                features[layer] = copy_to_tensor_model_parallel_region(feature)

    with given["visual"].register_forward_hook(with_a_sum):
        return wrapped(tower, *args, **kwargs)


PATCH = Patch(
    name="deepstack_tp_sum",
    fault="The gradient that reaches the vision tower through deepstack features is divided by TP",
    trigger="Qwen3-VL and Qwen3-Omni with a trained tower or aligner, under sequence parallelism",
    symptom=Symptom(("factor", "direction"), needs=("SP",), tensors=("*visual.*",)),
    harm=Harm.FACTOR_ON_SOME,
    upstream=(),
    package="mcore-bridge",
    affected=Releases("1.6.3", "1.8.0"),
    examine=_examine,
    hooks=(Hook(_MODULE, _METHOD, _embeds, takes=("inputs", "visual")),),
)
