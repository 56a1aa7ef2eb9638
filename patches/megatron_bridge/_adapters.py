"""Finding Megatron-Bridge's adapters, by structure. Each has a `linear_in` and a `linear_out`."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

from mcore_gradfix.patching import Context, Hook, require_as_measured

PACKAGE, PEFT = "megatron-bridge", "megatron.bridge.peft"
UTILS, WRAPPER_MODULE = f"{PEFT}.utils", f"{PEFT}.adapter_wrapper"
ISSUES = "https://github.com/NVIDIA-NeMo/Megatron-Bridge/issues"
PULLS = "https://github.com/NVIDIA-NeMo/Megatron-Bridge/pull"

BUILDING = {
    "ParallelLinearAdapter.__init__": "21c488a538 5ada9a701f f2ddb81432 e73ae2d30a 4f5a1852eb",
    "SharedOuterGroupedExpertAdapter.__init__": "absent 0664b9a690 3ca1555dac",
}
_RUNNING = {
    "ParallelLinearAdapter.forward": "e7fc1c4934 9146d4cffc 0c899c2bfc 1ffdf030bb 0c717ef669",
}
LAYERS = f"{PEFT}.lora_layers"
_CALLING = {
    "LoRALinear.forward": "282fa33853 d10d46f968 4900c4a766",
    "LoRATopKRouter.forward": "482e0fe299 371afadf7f",
}


def require_measured_adapters() -> None:
    """How they are built and run, and how LoRA's layers call them, if it has been imported."""
    require_as_measured(UTILS, BUILDING | _RUNNING)
    if LAYERS in sys.modules:
        require_as_measured(LAYERS, _CALLING)


def adapted(root: Any) -> Iterator[tuple[Any, Any]]:
    """Each adapter with its base layer, which comes first. One layer may have several."""
    for module in root.modules():
        if "to_wrap" in module._modules:
            beside = (m for name, m in module.named_children() if name != "to_wrap")
            for adapter in (each for child in beside for each in child.modules()):
                if "linear_in" in adapter._modules:
                    yield module.to_wrap, adapter
        elif "linear_in" in module._modules and "weight" in module._parameters:
            yield module, module  # before 0.8, a plain linear's adapter holds the base weight too


def on_wrapping(mend: Callable[[Context, Any], None]) -> Hook:
    """As an adapter joins its layer, since a model that only infers is never given to a patch."""

    def hook(context: Context, wrapped: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
        wrapped(wrapper, *args, **kwargs)
        try:
            mend(context, wrapper)
        except (AttributeError, LookupError, TypeError) as error:
            context.give_up(f"not applied to an adapter of an unknown shape: {error!r}")

    return Hook(WRAPPER_MODULE, "AdapterWrapper.__init__", hook, takes=("to_wrap", "adapter"))


def factors(adapter: Any) -> list[Any]:
    return [adapter.linear_in.weight, adapter.linear_out.weight]


def has_sharded_factors(adapter: Any) -> bool:
    """Whether both are Megatron's own parallel linears."""
    return hasattr(adapter, "input_is_parallel") and hasattr(adapter.linear_out, "gather_output")


def is_on_replicated_base(adapter: Any) -> bool:
    """Sharded factors then take the whole input and give the whole output."""
    if has_sharded_factors(adapter):
        return bool(adapter.linear_out.gather_output and not adapter.input_is_parallel)
    return not getattr(adapter, "is_expert", False)


def leaves_its_sum_to_the_caller(base: Any) -> bool:
    """As an expert does under expert TP, and a shared expert that overlaps with the others."""
    is_explicit: bool = getattr(base, "explicit_expert_comm", False)
    return is_explicit or getattr(base, "parallel_mode", "") is None


def among_zeros(group: Any, columns: Any) -> Any:
    """This rank's columns as a partial sum of all the ranks' columns."""
    from torch.nn.functional import pad

    width = columns.shape[-1]
    return pad(columns, (group.rank() * width, (group.size() - 1 - group.rank()) * width))


def is_first_time(adapter: Any, mark: str) -> bool:
    """For what must not be added twice. The mark is on the adapter, for any copy of us to see."""
    marks = vars(adapter).setdefault("mcore_gradfix_marks", set())
    is_new = mark not in marks
    marks.add(mark)
    return is_new


def shared_by_experts(root: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Each factor that serves all the experts of a layer: its adapter, itself and the EP group."""
    from megatron.core import parallel_state

    for base, adapter in adapted(root):
        if getattr(adapter, "is_expert", False) and hasattr(base, "num_gemms"):
            group = getattr(adapter, "ep_group", None)
            group = group or parallel_state.get_expert_model_parallel_group()
            for factor in (adapter.linear_in, adapter.linear_out):
                if factor.weight.dim() == 2:
                    yield adapter, factor, group
