"""Count all of a micro-batch's tokens under CP, where verl rounds each rank's share down.

Under per-token loss, which CP turns on, Megatron divides the gradients by the sum of those shares.
That sum lacks up to CP - 1 tokens of each micro-batch. The patch has the first ranks count them.
"""

from typing import Any

from mcore_gradfix.patching import Context, Harm, Hook, Patch, Releases, Symptom, arguments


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
    hooks=(
        Hook(
            "verl.workers.engine.megatron.transformer_impl",
            "MegatronEngineWithLMHead.postprocess_micro_batch_func",
            _postprocess,
            takes=("output", "data"),
        ),
    ),
)
