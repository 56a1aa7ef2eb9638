"""Count all of a micro-batch's tokens under CP, where verl rounds each rank's share down.

Under per-token loss, which CP turns on, Megatron divides the gradients by the sum of those shares.
That sum lacks up to CP - 1 tokens of each micro-batch. The patch has the first ranks count them.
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
    fixed,
    target,
    unknown,
)
from mcore_gradfix.patching.trial import Blank, Inert, Trial, trial_of

_MODULE, _CLASS = "verl.workers.engine.megatron.transformer_impl", "MegatronEngineWithLMHead"
_METHOD = f"{_CLASS}.postprocess_micro_batch_func"


@trial_of(_MODULE, _METHOD)
def _examine(postprocess: Any) -> Examination:
    first, second = (_on_three_tokens(postprocess, rank) for rank in range(2))
    if len(first) == 1:
        return fixed("this release gives Megatron no token count")
    if first == second == [3, 1]:
        return faulty("two CP ranks count two of three tokens")
    if first[0] == second[0] == first[1] + second[1]:
        return fixed("this release divides by the tokens that it has multiplied by")
    return unknown(f"{_METHOD} counts tokens in a way that we do not know")


def _on_three_tokens(postprocess: Any, rank: int) -> list[float]:
    """What one of two CP ranks makes of a mean loss of 1, and its count if it gives one."""
    import torch

    ranks = Blank(
        get_context_parallel_group=lambda: Blank(size=lambda: 2, rank=lambda: rank),
        get_context_parallel_world_size=lambda: 2,
        get_context_parallel_rank=lambda: rank,
    )
    tensordicts = Blank(get_non_tensor_data=lambda data, key, default: data.get(key, default))
    with Trial(_METHOD, mpu=ranks, tu=tensordicts) as trial:
        engine = trial.instance(
            target(_MODULE, _CLASS),
            tf_config=Blank(calculate_per_token_loss=True),
            engine_config=Blank(context_parallel_size=2, use_remove_padding=True),
            prepare_model_outputs=lambda *_: {},
            get_data_parallel_group=Inert(),
        )
        data = {"input_ids": torch.ones(1, 3), "num_micro_batch": 1, "routed_num_tokens": 3}
        *numbers, _ = trial.copy(postprocess)(
            engine, {}, data, False, lambda **_: (torch.ones(()), {})
        )
        return [*map(float, numbers)]


def _postprocess(context: Context, wrapped: Any, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    result, config = wrapped(engine, *args, **kwargs), engine.engine_config
    is_static = not getattr(config, "dynamic_context_parallel", False)  # verl counts that exactly
    if len(result) != 3 or config.context_parallel_size == 1 or not is_static:
        return result
    from megatron.core import parallel_state

    loss, rounded, output = result
    tokens = engine._routed_num_tokens(arguments(wrapped, engine, *args, **kwargs)["data"])
    group = parallel_state.get_context_parallel_group()
    context.note("counted every token of a micro-batch over CP (was rounded down)", log=True)
    return loss, ((tokens + group.size() - 1 - group.rank()) // group.size()).to(rounded), output


PATCH = Patch(
    name="verl_cp_token_count",
    fault="Each CP rank's token count is rounded down, so all gradients are a little too large",
    trigger="verl's Megatron engine with CP > 1",
    symptom=Symptom(("factor",), needs=("CP", "per-token loss")),
    harm=Harm.FACTOR_ON_ALL,
    upstream=(),
    package="verl",
    affected=Releases("0.9.0", "0.9.1"),
    examine=_examine,
    hooks=(Hook(_MODULE, _METHOD, _postprocess, takes=("output", "data")),),
)
