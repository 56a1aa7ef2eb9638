"""Give each replicated LoRA factor the TP reduction that its base layer calls for.

mcore-bridge sums one factor whenever SP is on. On PLE and gated delta net, that multiplies a
complete gradient by TP. On MLA and hyper-connections, some releases leave a partial `lora_B`
unsummed, so its replicas drift apart. A replicated factor sees the same tokens as its base layer:

- On a replicated base, both factors are replicated and take the base weight's own policy.
- On a sharded base, one factor is replicated. Its gradient is partial if the base runs on
  sequence shards, and complete if it runs on the whole sequence.

The patch also covers `lora_bias`, and a copy for `modules_to_save` takes its original's policy. One
case is stopped: with `moe_shared_expert_overlap`, a `lora_bias` on the shared expert's
`linear_fc2` is added TP times. Turn one of those two settings off.
"""

import sys
from typing import Any

from mcore_gradfix.frameworks.megatron.adapters import (
    Needs,
    on_replicated_base,
    on_sharded_base,
    retag,
)
from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    faulty,
    require_as_measured,
)
from mcore_gradfix.patching.framework import revisit_models

from ._gated_delta_net import linears_on_whole_sequence

_MODULE = "mcore_bridge.tuners.lora"
_MEASURED = {
    "LoraParallelLinear.update_layer": (
        "d0cfbb6264-6282c6 7a12aa7d8d-6282c6 f316673b71-6282c6 b8ab4ee493-6282c6 "
        "bcfbc40073-6282c6 2e9948b992-6282c6 8cc24a47cf-6282c6 5f746bee90-6282c6"
    ),
    "LoraParallelLinear.forward": (
        "e8aa33d3fe-3f3887 f5bee4cdc0-3f3887 abfa1f02c6-3f3887 79f92d720d-3f3887 287d0fc337-3ab8b2"
    ),
}


def _examine() -> Examination:
    """Each model then shows which of its tags are wrong, if any."""
    require_as_measured(_MODULE, _MEASURED)
    return faulty("only their tags reduce the factors' gradients over TP")


def _fix_model(context: Context, model: Any) -> None:
    from megatron.core.utils import get_model_config

    config = get_model_config(model)
    retag(context, _needs(context, model, config.sequence_parallel), config)


def _needs(context: Context, model: Any, sequence_parallel: bool) -> Needs:
    """The sync that each replicated parameter added by PEFT should have."""
    from peft.tuners.lora import LoraLayer

    on_whole_sequence = linears_on_whole_sequence(context, model)
    for module in model.modules():
        if isinstance(module, LoraLayer):
            yield from _factor_needs(context, module, sequence_parallel, on_whole_sequence)
        elif "modules_to_save" in module._modules:
            originals = dict(module.original_module.named_parameters())
            for saved in module.modules_to_save.values():
                for name, parameter in saved.named_parameters():
                    original = originals.get(name)
                    yield from on_replicated_base(original, [parameter], sequence_parallel)


def _factor_needs(
    context: Context, layer: Any, sequence_parallel: bool, on_whole_sequence: set[Any]
) -> Needs:
    if getattr(layer, "is_expert", False):
        return  # experts are reduced over their own data-parallel group, never over TP
    base = layer.get_base_layer()
    if not _has_sharded_base(layer):
        factors = [p for name, p in layer.named_parameters() if name.startswith("lora_")]
        yield from on_replicated_base(getattr(base, "weight", None), factors, sequence_parallel)
        return

    for adapter in layer.lora_A:
        sharded, replicated = layer.lora_A[adapter], layer.lora_B[adapter]
        if not layer.is_parallel_a:
            sharded, replicated = replicated, sharded
        elif _bias_is_added_on_every_rank(layer, replicated):
            context.stop(
                "lora_bias on a shared expert's linear_fc2 is added TP times in the forward pass "
                "under moe_shared_expert_overlap. Turn one of the two off"
            )
        # The sharded factor repeats the base layer's collectives, so it tells how the base runs.
        on_shards = getattr(sharded, "sequence_parallel", sequence_parallel)
        partial = sequence_parallel and on_shards and layer not in on_whole_sequence
        yield from on_sharded_base(replicated.parameters(), partial)


def _has_sharded_base(layer: Any) -> bool:
    """Judged by class: `tensor_model_parallel` is set on duplicated weights too in 0.16."""
    lora, base = sys.modules[_MODULE], layer.get_base_layer()
    if not isinstance(layer, lora.LoraParallelLinear) or isinstance(base, lora.TopKRouter):
        return False
    # Overlapping a shared expert clears `parallel_mode` on these classes, but they stay sharded.
    if layer.is_parallel_a or isinstance(base, lora.TEColumnParallelLinear):
        return True
    return not (isinstance(base, lora.TELinear) and base.parallel_mode in (None, "duplicated"))


def _bias_is_added_on_every_rank(row_layer: Any, lora_b: Any) -> bool:
    reduced_by_caller = getattr(row_layer.get_base_layer(), "parallel_mode", "row") is None
    return reduced_by_caller and row_layer.tp_size > 1 and "bias" in dict(lora_b.named_parameters())


def _on_new_adapter(_: Context, wrapped: Any, *args: Any, **kwargs: Any) -> Any:
    revisit_models()  # it may be joining a model that is already training
    return wrapped(*args, **kwargs)


PATCH = Patch(
    name="lora_tp_sync",
    fault="Replicated LoRA factors get TP times their gradient, or only one rank's part of it",
    trigger="LoRA with TP > 1 and sequence parallelism, on PLE, gated delta net, MLA or "
    "hyper-connections",
    symptom=Symptom(("factor", "replicas"), needs=("SP",), tensors=("*.lora_[AB].*",)),
    harm={
        Harm.DRIFT: 'where it logs "was partial"',
        Harm.FACTOR_ON_SOME: 'where it logs "removed"',
    },
    upstream=("https://github.com/modelscope/mcore-bridge/issues/234",),
    package="mcore-bridge",
    affected=Releases("1.6.2", "1.6.5"),
    examine=_examine,
    hooks=(
        Hook(_MODULE, "LoraParallelLinear.update_layer", _on_new_adapter, takes=("adapter_name",)),
    ),
    fix_model=_fix_model,
    after=("dsa_indexer", "gdn_tp_average", "ple_tp_average"),
)
