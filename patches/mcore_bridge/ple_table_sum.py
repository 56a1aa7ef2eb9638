"""Sum the gradient of what PLE looks up in its n-gram table over TP.

Every TP rank looks up all the tokens, in its own shard of the table. With sequence parallelism it
then uses only its own tokens, so its shard gets only their gradient. By default the table is kept
on the host and is not trained, and then nothing is wrong.

To see it, run `mcore-gradfix check --unpatched --tp 2 --sp` on Qwen4-Exp's config.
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
    faulty,
    fixed,
)

from ._ple import LAYER, MODULE, runs_on_the_whole_sequence


def _examine() -> Examination:
    if runs_on_the_whole_sequence():
        return fixed("this release computes on the whole sequence")
    return faulty("each rank uses only its own tokens of what it looks up")


def _forward(context: Context, wrapped: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region

    def with_a_sum(_: Any, __: Any, looked_up: Any) -> Any:
        if layer.sp_size == 1 or not looked_up.requires_grad:
            return looked_up
        context.note("summed the n-gram table's gradient over TP (was partial)", log=True)
        return copy_to_tensor_model_parallel_region(looked_up, layer.pg_collection.tp)

    with layer.ple_embedding.register_forward_hook(with_a_sum):
        return wrapped(layer, *args, **kwargs)


PATCH = Patch(
    name="ple_table_sum",
    fault="PLE's n-gram table gets the gradient of one TP rank's tokens alone",
    trigger="Full fine-tuning of Qwen4-Exp with sequence parallelism and "
    "NGRAM_EMBEDDING_CPU_OFFLOAD=0",
    symptom=Symptom(("direction",), needs=("SP",), tensors=("*.ngram_embedding.*",)),
    harm=Harm.WRONG_GRADIENTS,
    upstream=(),
    package="mcore-bridge",
    affected=Releases("1.8.0", "1.8.0"),
    examine=_examine,
    hooks=(Hook(MODULE, f"{LAYER}.forward", _forward),),
)
