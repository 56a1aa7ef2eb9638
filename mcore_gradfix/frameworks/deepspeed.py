"""DeepSpeed: its engine, that engine's groups, and where each ZeRO stage keeps gradients."""

from collections.abc import Iterator
from typing import Any

from ..patching import Context, Hook, Patch
from ..patching.declaration import service
from ..patching.framework import (
    Axis,
    Framework,
    GradientPart,
    Lifecycle,
    LocalParameter,
    Outcome,
    Updates,
)
from .pytorch import without_wrappers

_MODULE, _ENGINE = "deepspeed.runtime.engine", "DeepSpeedEngine"
_UPDATE = f"{_ENGINE}._take_model_step"  # the pipeline engine calls this, and never `step`


def _lifecycle(stages: Lifecycle) -> Patch:
    def on_init(_: Context, wrapped: Any, engine: Any, *args: Any, **kwargs: Any) -> None:
        stages.before_building()
        wrapped(engine, *args, **kwargs)
        stages.when_ready(engine)

    def on_update(_: Context, wrapped: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
        stages.in_step([engine])
        return wrapped(engine, *args, **kwargs)

    hooks = Hook(_MODULE, f"{_ENGINE}.__init__", on_init), Hook(_MODULE, _UPDATE, on_update)
    return service("all patches", "deepspeed", hooks=hooks)


def _groups(engine: Any) -> dict[str, Any]:
    """An engine spans the job, whatever else the user's `mpu` splits it into."""
    import torch.distributed as dist

    return {"dp": vars(engine).get("seq_data_parallel_group"), "world": dist.group.WORLD}


def _reduced_gradients(engine: Any) -> Iterator[GradientPart]:
    """Without a collective. Under fp16 they still carry the loss scale."""
    if hasattr(engine.optimizer, "fp32_groups_gradients"):  # the bf16 optimizer keeps them whole
        optimizer = engine.optimizer
        for group in zip(optimizer.bf16_groups, optimizer.fp32_groups_gradients, strict=True):
            yield from (GradientPart(p, 0, grad.view(-1)) for p, grad in zip(*group, strict=True))
        return
    for parameter in engine.module.parameters():
        if not parameter.requires_grad:
            continue
        if hasattr(parameter, "ds_id"):  # ZeRO-3 pads the last ranks' parts
            values = engine.optimizer.get_local_fp32_grad_for_param(parameter).reshape(-1)
            start = parameter.ds_process_group.rank() * len(values)
            yield GradientPart(parameter, start, values[: max(0, parameter.ds_numel - start)])
        elif hasattr(parameter, "_hp_mapping"):  # ZeRO-1 and ZeRO-2
            if (fragment := parameter._hp_mapping) is not None:
                kept = "offload_gradient_dict" if fragment.use_offload else "gradient_dict"
                of_group = getattr(fragment, kept)[fragment.param_group_index]
                values = of_group[parameter._index_in_param_group].reshape(-1)
                yield GradientPart(parameter, fragment.lp_fragment_address.start, values)
        elif parameter.grad is not None:
            yield GradientPart(parameter, 0, parameter.grad.to_dense().reshape(-1))


def _local_parameters(engine: Any, _: list[Any]) -> Iterator[LocalParameter]:
    scale = getattr(engine.optimizer, "loss_scale", 1.0)
    if scaler := getattr(engine, "torch_autocast_z0_gradscaler", None):
        scale = scaler.get_scale()
    unread = {
        parameter: without_wrappers(name) for name, parameter in engine.module.named_parameters()
    }
    for parameter, start, values in _reduced_gradients(engine):
        first = 0 if hasattr(parameter, "ds_id") else start  # of ZeRO-3's shard
        yield LocalParameter(unread.pop(parameter), _weights(parameter), True, values, first, scale)
    for parameter, name in unread.items():
        if not hasattr(parameter, "_hp_mapping"):  # or its gradient is all on other ranks
            yield LocalParameter(name, _weights(parameter), parameter.requires_grad)


def _weights(parameter: Any) -> Any:
    if not hasattr(parameter, "ds_id"):
        return parameter
    start = parameter.ds_process_group.rank() * parameter.ds_tensor.ds_numel
    return parameter.ds_tensor[: max(0, parameter.ds_numel - start)]


def _outcome(engine: Any, _: Any) -> Outcome:
    norm = engine.get_global_grad_norm()
    if norm and type(engine.optimizer).__name__ == "FP16_UnfusedOptimizer":
        norm = norm / engine.optimizer.loss_scale  # the others have taken it off
    return Outcome(engine.was_step_applied(), norm)


def _axes(engine: Any) -> dict[str, Axis]:
    """`seq_data_parallel_group` is the replicas, with Ulysses' ranks next to each other."""
    group, sp = engine.seq_data_parallel_group, engine.sequence_parallel_size
    replica, place = divmod(group.rank(), sp)
    return {"SP": Axis(sp, place), "DP": Axis(group.size() // sp, replica)}


def _modes(engine: Any, _: list[Any]) -> Iterator[str]:
    yield f"ZeRO-{int(engine.zero_optimization_stage())}"
    if engine.gradient_predivide_factor() != 1:
        yield "predivided"


FRAMEWORK = Framework(
    name="deepspeed",
    model=(_MODULE, _ENGINE),
    lifecycle=_lifecycle,
    end_of_step=(_MODULE, _UPDATE),
    groups=_groups,
    gradients=_reduced_gradients,
    packages=("deepspeed",),
    updates=Updates(
        methods=((_MODULE, _UPDATE),),
        parameters=_local_parameters,
        outcome=_outcome,
        axes=_axes,
        modes=_modes,
    ),
)
