"""Cut the tokens of Gemma 4's per-layer inputs over CP, as the embedded input is cut.

To see it, give `mcore-gradfix check --unpatched --` a `megatron sft` command for Gemma 4 E2B with
`--context_parallel_size 2`.
"""

from typing import Any

from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    faulty,
    require_as_measured,
)

from ._gemma4 import MEASURED_FORWARD, MODEL, MODULE
from ._zigzag import places

_TOKENS = "llm_input_ids"


def _examine() -> Examination:
    require_as_measured(MODULE, MEASURED_FORWARD)
    return faulty("the model embeds all the tokens that it is given")


def _forward(context: Context, wrapped: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    extra, cp = kwargs.get("extra_block_kwargs") or {}, model.pg_collection.cp
    tokens = extra.get(_TOKENS)
    if cp.size() == 1 or tokens is None or not model.hidden_size_per_layer_input:
        return wrapped(model, *args, **kwargs)
    own = kwargs["position_ids"].shape[-1]
    if tokens.shape[-1] == own * cp.size():
        if getattr(model.config, "cp_partition_mode", "zigzag") == "contiguous":
            extra[_TOKENS] = tokens.chunk(cp.size(), -1)[cp.rank()]
        else:
            bounds = getattr(kwargs.get("packed_seq_params"), "cu_seqlens_q", None)
            extra[_TOKENS] = tokens[:, places(own, cp.size(), bounds, tokens.device)[cp.rank()]]
        context.note("cut the per-layer inputs over CP (was a crash)", log=True)
    return wrapped(model, *args, **kwargs)


PATCH = Patch(
    name="gemma4_cp_inputs",
    fault="Per-layer inputs are not cut over CP, and the job crashes",
    trigger="Gemma 4 with per-layer inputs, such as E2B and E4B, and CP > 1",
    harm=Harm.CRASH,
    upstream=(),
    package="mcore-bridge",
    affected=Releases("1.6.3", "1.8.0"),
    examine=_examine,
    hooks=(Hook(MODULE, f"{MODEL}.forward", _forward),),
)
