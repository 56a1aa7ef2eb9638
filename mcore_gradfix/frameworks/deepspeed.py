"""DeepSpeed: its engine, that engine's groups, and where each ZeRO stage keeps gradients."""

import bisect
import itertools
import re
import sys
from collections.abc import Iterator
from typing import Any

from ..patching import Context, Hook, Patch
from ..patching.context import own_rank
from ..patching.declaration import service
from ..patching.framework import (
    Axis,
    DataParallel,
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
_UNFUSED = "FP16_UnfusedOptimizer"
_EXPERT = re.compile(r"(.*\bdeepspeed_experts)\.(\d+)")


def _lifecycle(stages: Lifecycle) -> Patch:
    def on_init(context: Context, wrapped: Any, engine: Any, *args: Any, **kwargs: Any) -> None:
        stages.before_building()
        wrapped(engine, *args, **kwargs)
        stages.when_ready(engine)
        for mode in _inexact_modes(engine):
            what = (
                f"with {mode}, the updates are not those of one rank, with or without the patches"
            )
            context.warn(what, log=own_rank() == 0, may_raise=False)

    def on_update(_: Context, wrapped: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
        stages.in_step([engine])
        return wrapped(engine, *args, **kwargs)

    def on_forward(_: Context, wrapped: Any, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
        if sys.modules["torch"].is_grad_enabled() and not engine.pipeline_parallelism:
            stages.before_forward(engine, lambda: _groups(engine).values())
        return wrapped(engine, *args, **kwargs)

    methods = {"__init__": on_init, "forward": on_forward, "_take_model_step": on_update}
    hooks = tuple(Hook(_MODULE, f"{_ENGINE}.{method}", hook) for method, hook in methods.items())
    return service("all patches", "deepspeed", hooks=hooks)


def _inexact_modes(engine: Any) -> list[str]:
    """By design, these delay a part of each update, or round what the ranks send each other."""
    own = vars(engine)
    zero = getattr(own.get("_config"), "zero_config", None)
    quantised = ("zero_quantized_weights", "zero_quantized_gradients")
    modes = {
        "ZenFlow": own.get("zenflow"),
        "ZeRO++'s quantisation": any(getattr(zero, name, False) for name in quantised),
        "a 1-bit optimizer": hasattr(own.get("basic_optimizer"), "comm_backend_name"),
    }
    return [mode for mode, is_on in modes.items() if is_on]


def _synchronize() -> None:
    from deepspeed.accelerator import get_accelerator

    get_accelerator().synchronize()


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
    partitioned = {each for group in _flat_groups(engine.optimizer) for each in group}
    if partitioned:
        yield from _partitioned_gradients(engine.optimizer)
    for parameter in engine.module.parameters():
        if not parameter.requires_grad or parameter in partitioned:
            continue
        if hasattr(parameter, "ds_id"):  # ZeRO-3 pads the last ranks' parts
            values = engine.optimizer.get_local_fp32_grad_for_param(parameter).reshape(-1)
            start = parameter.ds_process_group.rank() * len(values)
            yield GradientPart(parameter, start, values[: max(0, parameter.ds_numel - start)])
        elif parameter.grad is not None:
            yield GradientPart(parameter, 0, parameter.grad.to_dense().reshape(-1))


def _flat_groups(optimizer: Any) -> list[list[Any]]:
    """Of ZeRO-1 and ZeRO-2, which flatten each group of parameters and cut it over the ranks."""
    return [*optimizer.bit16_groups] if "params_in_partition" in vars(optimizer) else []


def fragments(optimizer: Any, group: int) -> Iterator[tuple[Any, int, range]]:
    """Each parameter in this rank's partition of a group, its first element there, and where.

    Not from `_hp_mapping`, which is of another order under `round_robin_gradients`.
    """
    rank = optimizer.real_dp_process_group[group].rank()
    starts = optimizer.grad_start_offset[group][rank]
    places = optimizer.grad_partition_insertion_offset[group][rank]
    for parameter in optimizer.params_in_partition[group]:
        start, place = (int(each[optimizer.get_param_id(parameter)]) for each in (starts, places))
        end = min(place + parameter.numel() - start, int(optimizer.partition_size[group]))
        yield parameter, start, range(place, end)


def _partitioned_gradients(optimizer: Any) -> Iterator[GradientPart]:
    for group, masters in enumerate(optimizer.single_partition_of_fp32_groups):
        held = masters.grad if optimizer.cpu_offload else optimizer.averaged_gradients[group]
        pieces = held if isinstance(held, list) else [held]  # end to end, they are the partition
        bounds = [0, *itertools.accumulate(piece.numel() for piece in pieces)]
        for parameter, start, at in fragments(optimizer, group):
            if at:
                number = bisect.bisect_right(bounds, at.start) - 1
                values = pieces[number].reshape(-1).narrow(0, at.start - bounds[number], len(at))
                yield GradientPart(parameter, start, values)


def loss_scale(engine: Any) -> float:
    owners = {"torch_autocast_z0_gradscaler": engine, "torch_autocast_gradscaler": engine.optimizer}
    for name, owner in owners.items():
        if scaler := vars(owner).get(name):
            return float(scaler.get_scale())
    return float(getattr(engine.optimizer, "loss_scale", None) or 1.0)


def clipping_norm(engine: Any, scale: float) -> float | None:
    if (norm := engine.get_global_grad_norm()) is None:
        return None
    return float(norm) / (scale if type(engine.optimizer).__name__ == _UNFUSED else 1)


def clips_unwrapped(engine: Any) -> bool:
    """Whether the engine itself clips each parameter's `grad`, in place."""
    return engine.optimizer is engine.basic_optimizer and engine.gradient_clipping() > 0


def keeps_gradients_whole(engine: Any) -> bool:
    """Some releases build no ZeRO optimizer for ZeRO-1 in bf16, so the stage does not tell."""
    return "averaged_gradients" not in vars(engine.optimizer)


def expert_group(parameter: Any) -> str:
    """Its name. That of a parameter which is no expert's is empty."""
    return "" if getattr(parameter, "allreduce", True) else getattr(parameter, "group_name", "")


def replicas(engine: Any, expert_group: str) -> Any:
    """The group over which such a parameter's gradient is reduced."""
    if expert_group:
        return engine.expert_data_parallel_group[expert_group]
    return engine.seq_data_parallel_group


def is_shard(parameter: Any) -> bool:
    """Over TP."""
    return any(
        getattr(parameter, tag, False) for tag in ("model_parallel", "tensor_model_parallel")
    )


def autotp_group(engine: Any) -> Any:
    is_on = hasattr(type(engine), "autotp_size") and engine.autotp_size() > 1
    return engine.mpu.get_tensor_model_parallel_group() if is_on else None


def share_of_the_norm(engine: Any, parameter: Any) -> float:
    from deepspeed.runtime.utils import bwc_tensor_model_parallel_rank

    experts = expert_group(parameter)
    is_own = experts or is_shard(parameter) or bwc_tensor_model_parallel_rank(engine.mpu) == 0
    if not is_own or getattr(parameter, "ds_pipe_replicated", False):
        return 0.0
    return 1 / int(replicas(engine, experts).size()) if keeps_gradients_whole(engine) else 1.0


def is_muon(basic_optimizer: Any) -> bool:
    """By its name, as ZeRO decides."""
    return "muon" in type(basic_optimizer).__name__.lower()


def changed_after_backward(engine: Any) -> set[Any]:
    tied = engine.module.get_tied_weights_and_groups() if engine.pipeline_parallelism else ()
    by_muon = (each for each in engine.module.parameters() if getattr(each, "use_muon", False))
    return {*(weight for weight, _ in tied), *(by_muon if is_muon(engine.basic_optimizer) else ())}


def coarsest_spacing(engine: Any) -> float:
    import torch

    dtypes = [engine.get_data_types()[0], engine.communication_data_type]
    if hasattr(type(engine), "torch_autocast_enabled") and engine.torch_autocast_enabled():
        dtypes.append(torch.bfloat16)
    return max(torch.finfo(dtype).eps for dtype in dtypes)


def why_unreadable(engine: Any) -> str | None:
    """Why its gradients before an update are not the reduced ones of that step, in memory."""
    own, kind = vars(engine), type(engine.optimizer).__name__
    optimizer = getattr(engine.optimizer, "__dict__", {})
    is_one_bit = hasattr(own.get("basic_optimizer"), "comm_backend_name")
    has_own_way = own.get("zenflow") or kind.startswith(("SuperOffload", "MiCS", "Reflow"))
    mends_later = own.get("_replicated_kv_reducers") or optimizer.get("autoep_folding_tp_group")
    reasons = {
        "it has no optimizer": own.get("basic_optimizer") is None,
        "its optimizer is swapped to NVMe": optimizer.get("swap_optimizer"),
        "its gradients are quantised": optimizer.get("all2all_process_group") or is_one_bit,
        "ZenFlow, SuperOffload, Reflow or MiCS has its gradients": has_own_way,
        "DeepCompile has its gradients": own.get("_deepcompile_active"),
        "it reduces replicated heads or folded experts by itself": mends_later,
    }
    return next((why for why, holds in reasons.items() if holds), None)


def _local_parameters(engine: Any, _: list[Any]) -> Iterator[LocalParameter]:
    unread = dict(_globally_named(engine))
    if why := why_unreadable(engine):
        trained = (name for parameter, name in unread.items() if parameter.requires_grad)
        yield from (LocalParameter(name, None, why_unreadable=why) for name in trained)
        return
    scale, masters = loss_scale(engine), dict(_masters(engine))

    def held(parameter: Any) -> LocalParameter:
        is_cut = hasattr(parameter, "ds_id") or is_shard(parameter)
        name, weights = unread.pop(parameter), _weights(parameter)
        return LocalParameter(name, weights, parameter.requires_grad, is_shard=is_cut)

    for parameter, start, values in _reduced_gradients(engine):
        first = 0 if hasattr(parameter, "ds_id") else start  # of ZeRO-3's shard
        master = masters.get(parameter)
        yield held(parameter)._replace(gradient=values, start=first, scale=scale, master=master)
    # The others' gradients are all on other ranks.
    yield from map(held, [each for each in unread if not hasattr(each, "_hp_mapping")])


def _globally_named(engine: Any) -> Iterator[tuple[Any, str]]:
    """Each rank numbers its experts from 0, and all of them start as copies of one."""
    for name, parameter in engine.module.named_parameters():
        if (group := expert_group(parameter)) and (found := _EXPERT.match(name)):
            on_each_rank = len(engine.module.get_submodule(found[1]))
            number = engine.expert_parallel_group[group].rank() * on_each_rank + int(found[2])
            name = f"{found[1]}.{number}{name[found.end() :]}"
        yield parameter, without_wrappers(name)


def _masters(engine: Any) -> Iterator[tuple[Any, Any]]:
    """The optimizer's fp32 copy of the weights whose gradient this rank has."""
    optimizer = engine.optimizer
    for group in range(len(_flat_groups(optimizer))):
        partition = optimizer.single_partition_of_fp32_groups[group].detach()
        yield from ((p, partition[at.start : at.stop]) for p, _, at in fragments(optimizer, group))
    if type(optimizer).__name__ == _UNFUSED:
        for pairs in map(zip, optimizer.fp16_groups, optimizer.fp32_groups):
            yield from pairs
    for parameter in engine.module.parameters():
        if hasattr(parameter, "ds_id") and parameter.requires_grad:
            yield parameter, optimizer.get_local_fp32_param(parameter)


def _weights(parameter: Any) -> Any:
    if not hasattr(parameter, "ds_id"):
        return parameter
    start = parameter.ds_process_group.rank() * parameter.ds_tensor.ds_numel
    return parameter.ds_tensor[: max(0, parameter.ds_numel - start)]


def _outcome(engine: Any, _: Any) -> Outcome:
    norm = engine.get_global_grad_norm()
    if norm and type(engine.optimizer).__name__ == _UNFUSED:
        norm = norm / engine.optimizer.loss_scale  # the others have taken it off
    return Outcome(engine.was_step_applied(), norm, engine.gradient_clipping())


def _axes(engine: Any) -> dict[str, Axis]:
    """`seq_data_parallel_group` is the replicas, with Ulysses' ranks next to each other."""
    group, sp = engine.seq_data_parallel_group, engine.sequence_parallel_size
    replica, place = divmod(group.rank(), sp)
    return {"SP": Axis(sp, place), "DP": Axis(group.size() // sp, replica)}


def _modes(engine: Any, _: list[Any]) -> Iterator[str]:
    yield f"ZeRO-{int(engine.zero_optimization_stage())}"
    if engine.gradient_predivide_factor() != 1:
        yield "predivided"
    if engine.gradient_accumulation_steps() > 1:
        yield "accumulating"
    if vars(engine.optimizer).get("cpu_offload"):
        yield "offloaded"


FRAMEWORK = Framework(
    name="deepspeed",
    model=(_MODULE, _ENGINE),
    lifecycle=_lifecycle,
    end_of_step=(_MODULE, _UPDATE),
    groups=_groups,
    gradients=_reduced_gradients,
    packages={"deepspeed": "deepspeed"},
    updates=Updates(
        methods=((_MODULE, _UPDATE),),
        parameters=_local_parameters,
        outcome=_outcome,
        axes=_axes,
        modes=_modes,
        steps_taken=lambda engine: engine.global_steps,
    ),
    synchronize=_synchronize,
    data_parallel=DataParallel(
        passes=((_MODULE, f"{_ENGINE}.forward"), (_MODULE, f"{_ENGINE}.backward")),
        update=(_MODULE, _UPDATE),
        parameters=lambda engine: engine.module.named_parameters(),
        device=lambda engine: engine.device,
        replicas=replicas,
        share_of_the_norm=share_of_the_norm,
        coarsest_spacing=coarsest_spacing,
        clipping_threshold=lambda engine: engine.gradient_clipping(),
        clipping_norm=clipping_norm,
        optimizer_after_clipping=lambda e: e.optimizer if clips_unwrapped(e) else None,
        loss_scale=loss_scale,
        keeps_gradients_whole=keeps_gradients_whole,
        changed_after_backward=changed_after_backward,
        stage=lambda engine: engine.stage_id if engine.pipeline_parallelism else None,
        tp_group=autotp_group,  # AutoTP reduces no replicated parameter after the backward pass
        why_unreadable=why_unreadable,
        expert_group=expert_group,
        is_shard=is_shard,
        size_if_partitioned=lambda parameter: getattr(parameter, "ds_numel", None),
        remedy="turn on DeepSpeed's patches, if any is off. mcore-gradfix check --deepspeed shows "
        "whether the release is at fault; if not, look for code that changes gradients before "
        "the step",
    ),
    exported_variables=("deepspeed.launcher.runner", "EXPORT_ENVS"),
)
