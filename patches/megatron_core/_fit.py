"""Find process groups and devices with which DDP would silently compute wrong gradients."""

from collections.abc import Iterator
from typing import Any

from mcore_gradfix.frameworks.megatron.config import uses_gtp

from ._groups import Groups, backends


def misfits(config: Any, ddp_config: Any, module: Any, groups: Groups) -> list[str]:
    """Each thing that does not fit, with its remedy."""
    if outside := [name for name, group in vars(groups).items() if isinstance(group, int)]:
        return [f"this rank is not in the {name} group that it was given" for name in outside]
    trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
    found = [*_devices(ddp_config, trained, groups), *_dense(config, trained, groups)]
    experts = [name for name, p in trained.items() if not getattr(p, "allreduce", True)]
    if experts and not uses_gtp(config):  # GTP takes ranks out of both data-parallel groups
        found += _experts(config, experts[0], groups)
    return found


def _ranks(group: Any) -> set[int]:
    import torch

    return set(torch.distributed.get_process_group_ranks(group))


def _global_group(getter: str) -> Any:
    from megatron.core import parallel_state

    return getattr(parallel_state, getter)(check_initialized=False)


def _devices(ddp_config: Any, trained: dict[str, Any], groups: Groups) -> Iterator[str]:
    examples = {parameter.device.type: name for name, parameter in reversed(trained.items())}
    if "meta" in examples:
        yield f"{examples['meta']} is on the meta device: materialise it before wrapping the model"
    if ddp_config.use_distributed_optimizer:
        return  # it moves the parameters into its own buffer
    served = backends(groups.dp_cp)
    # Other accelerators' backends do not always say which devices they serve.
    for device in sorted(examples.keys() & {"cpu", "cuda"} - served.keys()):
        yield (
            f"{examples[device]} is on {device}, but the dp_cp group serves only "
            f"{', '.join(served)}: move the model first"
        )


def _dense(config: Any, trained: dict[str, Any], groups: Groups) -> Iterator[str]:
    dp_cp = _ranks(groups.dp_cp)
    if groups.dp is not None and (absent := _ranks(groups.dp) - dp_cp):
        yield f"the dp_cp group {sorted(dp_cp)} lacks the data-parallel ranks {sorted(absent)}"

    cp_size = config.context_parallel_size
    cp = groups.cp or _global_group("get_context_parallel_group")
    known = cp is not None and cp.size() == cp_size
    if len(dp_cp) % cp_size or (known and not _ranks(cp) <= dp_cp):
        yield (
            f"the dp_cp group {sorted(dp_cp)} does not span the {cp_size} context-parallel ranks, "
            "which each hold a part of the gradient: pass the group that covers both DP and CP"
        )

    sharded = any(getattr(p, "tensor_model_parallel", False) for p in trained.values())
    if sharded and config.tensor_model_parallel_size > 1 and groups.tp is not None:
        shared = dp_cp & _ranks(groups.tp)
        if len(shared) > 1:
            yield f"ranks {sorted(shared)} are in both dp_cp and tp, so shards would be mixed"

    if groups.intra_dp_cp is not None and groups.inter_dist_opt is not None:
        covered = groups.intra_dp_cp.size() * groups.inter_dist_opt.size()
        if covered != len(dp_cp):
            yield f"intra_dp_cp and inter_dist_opt cover {covered} ranks; dp_cp has {len(dp_cp)}"


def _experts(config: Any, example: str, groups: Groups) -> Iterator[str]:
    """Dense and expert layers split the same ranks: TP x DP x CP = ETP x EP x expert-DP."""
    tp = _size(groups.tp, config.tensor_model_parallel_size)
    ep = _size(groups.ep, config.expert_model_parallel_size)
    expt_tp = groups.expt_tp or _global_group("get_expert_tensor_parallel_group")
    etp = _size(expt_tp, config.expert_tensor_parallel_size or tp)
    replicas = tp * groups.dp_cp.size() / (etp * ep)
    if groups.expt_dp_size != replicas:
        given = "there is no expt_dp group"
        if groups.expt_dp is not None:
            given = f"the expt_dp group has {groups.expt_dp_size}"
        yield (
            f"{example} is an expert parameter with replicas on {replicas:g} ranks, but {given}: "
            "pass the expert-data-parallel group as expt_dp"
        )
    elif groups.expt_dp is not None and groups.ep is not None:
        shared = _ranks(groups.expt_dp) & _ranks(groups.ep)
        if len(shared) > 1:
            yield f"ranks {sorted(shared)} are in both expt_dp and ep, so experts would be mixed"


def _size(group: Any, default: int) -> int:
    return default if group is None else int(group.size())
