"""Have an adapter on a replicated layer follow that layer's policy for reducing over TP.

Under sequence parallelism, each rank sends its own tokens through a router or one of MLA's down
projections. Megatron-Bridge shards the adapter of such a layer, and joins the shards' outputs as if
all ranks had the same tokens. So each token gets parts of other tokens' outputs. Here such an
adapter gathers the sequence first, and returns this rank's part of it.

Factors that are replicas themselves take the base weight's tags, by the rule of `lora_tp_sync`.

For each adapted layer and micro-batch, the patch adds an all-gather and a reduce-scatter of the
input, and an all-gather of the output's gradient.
"""

from typing import Any

from mcore_gradfix.frameworks.megatron.adapters import Needs, on_replicated_base, retag
from mcore_gradfix.frameworks.megatron.sync import Sync, has_policy, set_sync, sync_of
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
)

from ._adapters import (
    ISSUES,
    LAYERS,
    PACKAGE,
    adapted,
    factors,
    has_sharded_factors,
    is_first_time,
    is_on_replicated_base,
    on_wrapping,
    require_measured_adapters,
)


def _examine() -> Examination:
    require_measured_adapters()
    return faulty("an adapter does not ask which tokens its replicated base sees")


def _route_sharded_factors(context: Context, root: Any) -> None:
    for base, adapter in adapted(root):
        if not (has_sharded_factors(adapter) and is_on_replicated_base(adapter)):
            continue
        if not adapter.config.sequence_parallel or adapter.linear_in.tp_group.size() == 1:
            continue
        needs = dict(on_replicated_base(base.weight, factors(adapter), sequence_parallel=True))
        if is_first_time(adapter, "routed"):
            if not needs or not adapter.disable_sequence_parallel_comm:
                context.give_up(f"cannot tell which tokens the adapter of a {_kind(base)} sees")
                return
            adapter.register_forward_hook(_keep_own_tokens)
            context.changed("on replicated layers given the tokens of their base (were mixed)", 2)
            adapter.follows_its_base = True
        if needs and getattr(adapter, "follows_its_base", False):
            _route(adapter, on_own_tokens=Sync.SUM in needs.values())


def _kind(layer: Any) -> str:
    return type(layer).__name__


def _route(adapter: Any, on_own_tokens: bool) -> None:
    """The gather sums the input's gradient over the ranks. Without it, the factor must."""
    adapter.disable_sequence_parallel_comm = not on_own_tokens
    adapter.linear_in.disable_grad_reduce = on_own_tokens
    adapter.linear_in.allreduce_dgrad = not on_own_tokens


def _keep_own_tokens(adapter: Any, inputs: tuple[Any, ...], output: Any) -> Any:
    from megatron.core.tensor_parallel import scatter_to_sequence_parallel_region

    if len(output) == len(inputs[0]):
        return output
    return scatter_to_sequence_parallel_region(output, group=adapter.linear_in.tp_group)


def _needs(model: Any, sequence_parallel: bool) -> Needs:
    for base, adapter in adapted(model):
        if is_on_replicated_base(adapter) and not has_sharded_factors(adapter):
            replicas = factors(adapter) if adapter is base else adapter.parameters()
            yield from on_replicated_base(base.weight, replicas, sequence_parallel)


def _fix_model(context: Context, model: Any) -> None:
    """Other patches may have changed a base weight's policy since its adapter was built."""
    from megatron.core.utils import get_model_config

    config = get_model_config(model)
    _route_sharded_factors(context, model)
    retag(context, _needs(model, config.sequence_parallel), config)


def _on_plain_linear(_: Context, wrapped: Any, adapter: Any, /, *args: Any, **kwargs: Any) -> None:
    """Before 0.8 it copies the base weight, and leaves the tags behind."""
    wrapped(adapter, *args, **kwargs)
    original = arguments(wrapped, adapter, *args, **kwargs)["orig_linear"].weight
    if "weight" in adapter._parameters and has_policy(original):
        set_sync(adapter.weight, sync_of(original, sequence_parallel=True))


PATCH = Patch(
    name="adapter_tp_sync",
    fault="An adapter on a replicated layer mixes the tokens of different ranks",
    trigger="Megatron-Bridge's LoRA on a router, or before 0.8 on MLA's down projections, with "
    "TP > 1 and sequence parallelism",
    symptom=Symptom(("direction",), needs=("SP",), tensors=("*.adapter.*",)),
    harm=Harm.WRONG_GRADIENTS,
    upstream=(f"{ISSUES}/5900",),
    package=PACKAGE,
    affected=Releases("0.3.1", "0.8.0"),
    examine=_examine,
    hooks=(
        on_wrapping(_route_sharded_factors),
        Hook(
            LAYERS,
            "LinearAdapter.__init__",
            _on_plain_linear,
            optional=True,
            takes=("orig_linear",),
        ),
    ),
    fix_model=_fix_model,
    after=("dsa_indexer",),
)
