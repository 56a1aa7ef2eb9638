"""Give Gemma 4's shared keys and values a packed batch's shape after a pipeline stage.

They arrive with a batch dimension, which attention on a packed batch refuses.

To see it, give `mcore-gradfix check --unpatched --` a `megatron sft` command for Gemma 4 E2B with
`--pipeline_model_parallel_size 2`.
"""

from typing import Any

from mcore_gradfix.patching import Context, Harm, Hook, Patch, Releases

from ._gemma4 import ATTENTION, MODULE, SHARED


def _attend(context: Context, wrapped: Any, attention: Any, *args: Any, **kwargs: Any) -> Any:
    shared, kind = kwargs.get(SHARED) or {}, attention.layer_type
    is_packed = getattr(kwargs.get("packed_seq_params"), "qkv_format", None) == "thd"
    if is_packed and attention.is_kv_shared_layer and kind in shared and shared[kind][0].dim() == 4:
        context.note("packed the keys and values from an earlier stage (was a crash)", log=True)
        kwargs[SHARED] = {kind: tuple(each.squeeze(1) for each in shared[kind])}
    return wrapped(attention, *args, **kwargs)


PATCH = Patch(
    name="gemma4_pp_packed",
    fault="Keys and values from an earlier stage have the wrong shape, and the job crashes",
    trigger="Gemma 4 with shared keys and values, PP > 1 and padding_free, which is the default",
    harm=Harm.CRASH,
    upstream=(),
    package="mcore-bridge",
    affected=Releases("1.6.3", "1.8.0"),
    idempotent=True,
    hooks=(Hook(MODULE, ATTENTION, _attend, takes=("hidden_states",)),),
)
