"""`average_in_collective` on classic DDP, where either value gives the mean if it runs at all."""

import copy
import os
import sys
import weakref
from typing import Any

from mcore_gradfix.frameworks.megatron.config import uses_gtp
from mcore_gradfix.patching import Context, call_with, is_as_measured, target

from . import _flag
from ._fit import misfits
from ._groups import Groups, backends, uses_sharp

MODULE, CLASS = "megatron.core.distributed.distributed_data_parallel", "DistributedDataParallel"
ARGUMENTS = ("config", "ddp_config", "module")
_POSITIONAL = (*ARGUMENTS, "disable_bucketing", "pg_collection")
_GLOO_HAS_AVG_SINCE = "2.8"
_NVLS_SINCE = (9, 0)  # Hopper
_WITH_A_TOLERANCE = (
    "b0a7a42446-a087c0"  # 0.21. False is right on any code, so unknown code gets that
)

_seen: weakref.WeakSet[Any] = weakref.WeakSet()
_chosen_for: weakref.WeakSet[Any] = weakref.WeakSet()


def on_init(context: Context, wrapped: Any, ddp: Any, *args: Any, **kwargs: Any) -> None:
    _seen.add(ddp)
    given = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
    if not all(name in given for name in ARGUMENTS):
        wrapped(ddp, *args, **kwargs)  # raises the usual TypeError
        return
    config, ddp_config, module = (given[name] for name in ARGUMENTS)
    groups = Groups.for_ddp(config, ddp_config, given.get("pg_collection"))
    if groups.dp_cp is None:
        wrapped(ddp, *args, **kwargs)  # Megatron names the missing group
        return
    if found := misfits(config, ddp_config, module, groups):
        raise ValueError(f"{CLASS} would compute wrong gradients: {'; '.join(found)}")

    compares_exactly = not is_as_measured(MODULE, f"{CLASS}.__init__", _WITH_A_TOLERANCE)
    why_true_fails = _why_true_fails(config, ddp_config, groups, compares_exactly)
    requested = _flag.requested(context, ddp_config)
    if requested is None:
        reason = why_true_fails or _why_true_is_a_risk(config, ddp_config, module, groups)
        if reason:
            context.note(f"left the flag False, because {reason}")
        value = reason is None
    else:
        value = _flag.honour(context, requested, why_true_fails)

    ddp_config = _flag.with_flag(context, ddp_config, value, module)
    call_with(wrapped, {"ddp_config": ddp_config}, ddp, *args, **kwargs)

    if value and requested is None:
        _chosen_for.add(ddp)
    if _reduce_scatter_only_sums():
        _take_back_our_choices(context)


def _reduce_scatter_only_sums() -> bool:
    """One model's fp32 accumulation replaces the reduce-scatter of the whole process."""
    buffers = sys.modules["megatron.core.distributed.param_and_grad_buffer"]
    function = getattr(buffers, "dist_reduce_scatter_func", None)
    return "fp32_accumulation" in getattr(function, "__name__", "")


def _why_true_fails(config: Any, ddp_config: Any, groups: Groups, exact: bool) -> str | None:
    """Asks the configs and not the parameters: the optimizer needs one answer for all chunks."""
    if config.calculate_per_token_loss:
        return "per-token loss needs a sum, which is divided once by the global token count"
    if ddp_config.use_distributed_optimizer and (
        ddp_config.reduce_scatter_with_fp32_accumulation or _reduce_scatter_only_sums()
    ):
        return "the fp32-accumulating reduce-scatter can only sum"
    if uses_gtp(config):
        return "GTP reduces over a group without its own ranks"
    dense, expert = groups.dp_cp.size(), groups.expt_dp_size
    one_instance = ddp_config.num_distributed_optimizer_instances == 1
    if exact and one_instance and expert / dense / expert != 1 / dense:
        return (
            f"Megatron before 0.21 compares scale factors exactly, which fails for {dense} "
            f"data-parallel and {expert} expert-data-parallel ranks"
        )
    return None


def _why_true_is_a_risk(config: Any, ddp_config: Any, module: Any, groups: Groups) -> str | None:
    """Reasons not to choose True for the user, though they may choose it themselves."""
    import torch

    dtypes = {config.params_dtype, *(p.dtype for p in module.parameters() if p.requires_grad)}
    if not ddp_config.grad_reduce_in_fp32 and (config.fp16 or torch.float16 in dtypes):
        return "an fp16 buffer can overflow if it is not scaled before the sum"
    in_bf16 = not ddp_config.grad_reduce_in_fp32 and (config.bf16 or torch.bfloat16 in dtypes)
    if ddp_config.reduce_scatter_with_fp32_accumulation:
        return "fp32-accumulating reduce-scatter is on"
    if ddp_config.nccl_ub:
        return "NCCL user buffers are on"
    for group in groups.reducing(experts=bool(config.num_moe_experts)):
        served = backends(group)
        # The buffers are on the accelerator, if there is one.
        backend = served.get("npu") or served.get("cuda") or next(iter(served.values()))
        if reason := why_group_is_a_risk(backend, group.size(), uses_sharp(group)):
            return reason
        if in_bf16 and group.size().bit_count() > 1:
            return _rounding_in_bf16(group.size())
    return None


def why_group_is_a_risk(backend: str, size: int, sharp: bool | None) -> str | None:
    import torch

    if sharp:
        return "SHARP is on"
    if backend == "gloo":
        has_avg = torch.__version__ >= _GLOO_HAS_AVG_SINCE  # compares as a version
        return None if has_avg else f"gloo cannot average in torch {torch.__version__}"
    if backend != "nccl":
        return f"the backend is {backend}, not gloo or NCCL"
    if size == 1:
        return "torch itself avoids NCCL's average on a group of one rank"
    if sharp is None:
        return "the process groups were not made by Megatron after apply(), so SHARP may be on"
    if _may_use_nvls():
        return "NCCL can sum in the NVLink switch (NVLS) on this GPU, but cannot average there"
    return None


def _may_use_nvls() -> bool:
    """NCCL does not tell whether the machine has the switch, so any GPU that can use one counts."""
    import torch

    if torch.version.hip or os.environ.get("NCCL_NVLS_ENABLE") == "0":
        return False
    return torch.cuda.get_device_capability() >= _NVLS_SINCE


def _rounding_in_bf16(ranks: int) -> str:
    """NCCL averages by multiplying with 1/ranks in the buffer's dtype."""
    import torch

    error = abs(torch.tensor(1 / ranks, dtype=torch.bfloat16, device="cpu").item() * ranks - 1)
    return f"in a bf16 buffer NCCL's average rounds 1/{ranks}, which is then {error:.3%} off"


def _take_back_our_choices(context: Context) -> None:
    """Models that we set to True must not crash on a reduce-scatter that a later one brought."""
    for ddp in [each for each in _chosen_for if each.ddp_config.use_distributed_optimizer]:
        _chosen_for.discard(ddp)
        summing = copy.copy(ddp.ddp_config)
        setattr(summing, _flag.NAME, False)
        buffers = [*ddp.buffers, *ddp.expert_parallel_buffers]
        for holder in (ddp, *buffers, *ddp.bucket_groups, *ddp.expert_parallel_bucket_groups):
            holder.ddp_config = summing
        for buffer in buffers:
            for holder in (buffer, *buffer.buckets):
                holder.gradient_scaling_factor = 1 / ddp.dp_cp_group.size()
        context.note("set the flag back to False: another model uses fp32 accumulation", log=True)


def look_at_if_late(context: Context, model: Any) -> None:
    """A DDP that was built without us has its buffers scaled, so it can only be judged."""
    if not isinstance(model, target(MODULE, CLASS)) or model in _seen:
        return
    if "dp_cp_group" not in vars(model):
        return  # still being built, by a constructor that displaced ours
    _seen.add(model)
    problems = misfits(model.config, model.ddp_config, model.module, Groups.of(model))
    flag = getattr(model.ddp_config, _flag.NAME)
    if problems:
        context.stop(f"{CLASS} computes wrong gradients: {'; '.join(problems)}")
    elif context.options.average_in_collective not in (None, flag):
        _flag.warn_that_it_stays(context, "DDP", flag)
    else:
        context.note(
            f"apply() came too late to choose the flag of a DDP model; it stays {flag}, "
            "which gives the same gradient",
            log=True,
        )
