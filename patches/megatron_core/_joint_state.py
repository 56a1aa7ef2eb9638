"""Load optimizer state that holds the experts with the dense parameters, into a job that has an
optimizer for each.

Without `expert_dp_group` such a job has no optimizer for its experts. That of the dense parameters
holds them on every TP rank, and the copies drift. A checkpoint has the first copy's weights, so
every replica takes the first copy's moments and fp32 weights too.
"""

import copy
import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from mcore_gradfix.patching import overridden

from ._param_groups import KIND, saved_as

_BY_BUCKET, _BY_TENSOR = "dp_reshardable", (None, "fully_reshardable", "fully_sharded_model_space")
_KIND_OF_ANY_PARAMETER = [key for key in KIND if key != "is_expert_parallel"]
_ALIGNMENT = 64  # of a parameter in a bucket of the distributed optimizer
_CHAINED = re.compile(r"^chained_\d+\.")

Load = Callable[[dict[Any, Any]], dict[Any, Any]]
"""Reads what is asked for from the checkpoint. All ranks call it together."""


class CannotConvert(Exception):
    """Every rank raises it, unless the checkpoint is of another model."""


def count_of(state: Any) -> int:
    """Of the optimizers in a saved state. Several are numbered."""
    is_numbered = isinstance(state, list) or (isinstance(state, dict) and 0 in state)
    return len(state) if is_numbered else 1


def has_experts_apart(chain: Any) -> bool:
    members = chain.chained_optimizers
    last = vars(members[-1]).get("optimizer") if len(members) > 1 else None  # a chain has none
    groups = getattr(last, "param_groups", ())
    return bool(groups) and all(group.get("is_expert_parallel") for group in groups)


def _is_stub(optimizer: Any) -> bool:
    return bool(getattr(optimizer, "is_stub_optimizer", False))


def let_a_stub_be_saved(chain: Any) -> None:
    """Where only experts train, the dense optimizer is left with nothing, and would raise."""
    if not has_experts_apart(chain) or not _is_stub(stub := chain.chained_optimizers[0]):
        return
    synchronize = chain._synchronize_steps

    def among_the_others() -> Any:
        with overridden(chain, "chained_optimizers", chain.chained_optimizers[1:]):
            return synchronize()

    chain._synchronize_steps = among_the_others
    stub.state_dict = stub.sharded_state_dict = lambda *_, **__: {"is_stub": True}
    stub.load_state_dict = lambda _: None


def _members(state: Any, count: int) -> list[Any]:
    return [state[number] for number in range(count)] if count > 1 else [state]


def _with_the_saved_settings(own: Any, saved: list[Any]) -> None:
    """Rates, step counts and the loss scale. `own` is one optimizer's state, and is changed."""
    if "is_stub" in own:
        return
    inner = own.get("optimizer", own)
    theirs = [each.get("optimizer", each) for each in saved]
    groups = [group for each in theirs for group in each["param_groups"]]
    steps = [group["step"] for group in groups if "step" in group]
    found = saved_as(inner["param_groups"], groups, _KIND_OF_ANY_PARAMETER)
    for group, match in zip(inner["param_groups"], found, strict=True):
        if match is None:
            raise CannotConvert("it lacks one of this job's parameter groups")
        kept = {key: group[key] for key in ("params", "is_expert_parallel") if key in group}
        group.update({key: value for key, value in match.items() if key != "params"} | kept)
        if steps:
            group["step"] = copy.deepcopy(max(steps))
    if (step := theirs[0].get("state", {}).get("common_step")) is not None:
        inner["state"]["common_step"] = step
    if "grad_scaler" in saved[0]:
        own["grad_scaler"] = saved[0]["grad_scaler"]


def from_distributed_checkpoint(chain: Any, request: Any, common: Any, load: Load) -> Any:
    """`request` is the chain's sharded state dict, and `common` the saved one's unsharded part."""
    from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace
    from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedBase

    count = len(chain.chained_optimizers) - 1
    saved = _members(common, count)
    if (form := saved[0].get("param_state_sharding_type")) == _BY_BUCKET:
        request, saved = _by_bucket(chain, request, load)
    elif form not in _BY_TENSOR:
        raise CannotConvert(f"its format is {form}")
    wanted: dict[int, Any] = {}

    def ask_for(leaf: Any) -> Any:
        if not isinstance(leaf, ShardedBase):
            return leaf
        if form != _BY_BUCKET and _CHAINED.match(leaf.key):
            if count > 1:
                raise CannotConvert("it has several optimizers, in a format before Megatron 0.14")
            leaf = dataclasses.replace(leaf, key=_CHAINED.sub("", leaf.key))
        wanted[id(leaf)] = leaf
        return leaf

    def answered(leaf: Any) -> Any:
        if isinstance(leaf, LocalNonpersistentObject):
            return leaf.unwrap()
        return loaded[id(leaf)] if isinstance(leaf, ShardedBase) else leaf

    request = dict_list_map_outplace(ask_for, request)
    loaded = load(wanted)
    state = dict_list_map_outplace(answered, request)
    for own in state.values():
        _with_the_saved_settings(own, saved)
    return state


class _Place(NamedTuple):
    """Of a parameter, in the saved buckets."""

    key: str
    bucket_size: int
    start: int


def _by_bucket(chain: Any, request: Any, load: Load) -> tuple[Any, list[Any]]:
    """The request for where each of this rank's shards was, and the saved settings."""
    from megatron.core.dist_checkpointing.mapping import ShardedObject

    *dense, experts = chain.chained_optimizers
    config = experts.model_chunks[0].config
    tp, etp = config.tensor_model_parallel_size, config.expert_tensor_parallel_size
    if tp % etp:
        raise CannotConvert("with ETP above TP, it has mixed the shards of each expert")
    own = experts.model_chunks[0].pp_group.rank() * tp + experts.model_chunks[0].tp_group.rank()
    first_replica = own - own % tp + own % etp

    def prefix(number: int, rank: int) -> str:
        chained = f"chained_{number}." * (len(dense) > 1)
        return f"{chained}optimizer.distributed.dp_group_idx_{rank}"

    names = ["optimizer", "per_bucket_numel_unpadded", *["grad_scaler"] * bool(experts.grad_scaler)]
    asked = {
        number: {
            name: ShardedObject(f"{prefix(number, own)}.{name}", None, (1,), (0,)) for name in names
        }
        for number in range(len(dense))
    }
    found = load(asked)
    saved = [found[number] for number in range(len(dense))]
    places: dict[Any, _Place] = {}
    for number, optimizer in enumerate(dense):
        sizes = saved[number]["per_bucket_numel_unpadded"]
        for parameter, place in _saved_places(chain, optimizer.model_chunks, sizes):
            rank = own if getattr(parameter, "allreduce", True) else first_replica
            places[parameter] = place._replace(key=f"{prefix(number, rank)}.{place.key}")
    members = ((n, each) for n, each in enumerate(chain.chained_optimizers) if not _is_stub(each))
    return request | {n: _request_from(places, each, request[n]) for n, each in members}, saved


def _saved_places(chain: Any, chunks: list[Any], sizes: list[Any]) -> Iterator[tuple[Any, _Place]]:
    """DDP has a buffer for each chunk and pair of dtypes, which it fills last parameter first."""
    dtypes = {
        parameter: (buffer.param_dtype, buffer.grad_dtype)
        for optimizer in chain.chained_optimizers
        for buffer in getattr(optimizer, "buffers", None) or ()
        for parameter in buffer.param_index_map
    }
    buffers: dict[tuple[int, Any], list[Any]] = {}
    for number, chunk in enumerate(chunks):
        for parameter in filter(dtypes.__contains__, chunk.parameters()):
            buffers.setdefault((number, dtypes[parameter]), []).append(parameter)
    mismatch = CannotConvert("its buckets do not hold this model's parameters")
    if len(buffers) != len(sizes):
        raise mismatch
    for index, ((_, dtype), parameters) in enumerate(buffers.items()):
        for bucket, size in enumerate(sizes[index].get(dtype, ())):
            end = 0
            while (
                parameters and (start := end + -end % _ALIGNMENT) + parameters[-1].numel() <= size
            ):
                end = start + parameters[-1].numel()
                key = f"gbuf_idx_{index}.dtype_{dtype}.bucket_idx_{bucket}"
                yield parameters.pop(), _Place(key, size, start)
            if not 0 <= size - end < _ALIGNMENT:
                raise mismatch
        if parameters:
            raise mismatch


def _request_from(places: dict[Any, _Place], optimizer: Any, request: Any) -> Any:
    from megatron.core.dist_checkpointing.mapping import ShardedTensor

    def moved(tensors: dict[str, Any], place: _Place, start: int) -> dict[str, Any]:
        return {
            name: dataclasses.replace(
                each,
                key=f"{place.key}.{name}",
                global_shape=(place.bucket_size,),
                global_offset=(place.start + start,),
            )
            if isinstance(each, ShardedTensor)
            else each
            for name, each in tensors.items()
        }

    state: dict[Any, Any] = {}
    for index, by_dtype in enumerate(optimizer.gbuf_ranges):
        for dtype, buckets in by_dtype.items():
            state[index] = {dtype: []}
            for ranges, parts in zip(buckets, request["param_state"][index][dtype], strict=True):
                shards = (part for part in parts if not part["padding"].unwrap())
                pairs = zip(ranges["param_map"].items(), shards, strict=True)
                state[index][dtype].append(
                    [moved(part, places[p], at["param"].start) for (p, at), part in pairs]
                )
    return {**optimizer.state_dict(), "param_state": state, "param_state_sharding_type": _BY_BUCKET}


def from_state_dict(chain: Any, chunks: list[Any], saved: Any) -> list[Any]:
    """Of one rank's own file, as a job without the distributed optimizer may write it."""
    members = chain.chained_optimizers
    theirs = saved.get("optimizer", saved)
    if len(members) > 2 or "state" not in theirs:
        raise CannotConvert("it is not in Megatron's distributed format")
    order = [p for chunk in chunks for p in chunk.parameters()]
    held: dict[int, list[Any]] = {}
    for optimizer in (each for each in members if not _is_stub(each)):
        own = optimizer.optimizer.param_groups
        matches = saved_as(own, theirs["param_groups"], _KIND_OF_ANY_PARAMETER)
        for group, match in zip(own, matches, strict=True):
            held.setdefault(id(match), []).extend(group["params"])
    masters = saved.get("fp32_from_fp16_params") or [()] * len(theirs["param_groups"])
    states: dict[Any, Any] = {}
    weights: dict[Any, Any] = {}
    for group, saved_masters in zip(theirs["param_groups"], masters, strict=True):
        own = {*held.get(id(group), ())}
        stepped = [each for each in (getattr(p, "main_param", p) for p in order) if each in own]
        if len(stepped) != len(group["params"]):
            raise CannotConvert("its groups do not hold this model's parameters")
        states |= {p: theirs["state"].get(n) for p, n in zip(stepped, group["params"], strict=True)}
        copies = {getattr(p, "main_param", None) for p in order}
        weights |= dict(zip((p for p in stepped if p in copies), saved_masters, strict=False))

    converted = [each.state_dict() for each in members]
    for optimizer, own in zip(members, converted, strict=True):
        if _is_stub(optimizer):
            continue
        stepped = [p for group in optimizer.optimizer.param_groups for p in group["params"]]
        own.get("optimizer", own)["state"] = {
            number: states[p] for number, p in enumerate(stepped) if states[p] is not None
        }
        if "fp32_from_fp16_params" in own:
            groups = optimizer.fp32_from_float16_groups
            own["fp32_from_fp16_params"] = [[weights[p] for p in group] for group in groups]
        _with_the_saved_settings(own, [saved])
    return converted


def take_the_first_replica(chain: Any, chunks: list[Any]) -> None:
    """Where each rank has loaded a file of its own."""
    import torch
    import torch.distributed as dist

    experts = chain.chained_optimizers[-1]
    for chunk in chunks:
        group = chunk.expt_dp_group
        for parameter in (p for p in chunk.parameters() if not getattr(p, "allreduce", True)):
            stepped = getattr(parameter, "main_param", parameter)
            moments = experts.optimizer.state.get(stepped, {})
            for each in (parameter, stepped, *(moments[name] for name in sorted(moments))):
                if isinstance(each, torch.Tensor) and each.shape == parameter.shape:
                    dist.broadcast(each.data, dist.get_global_rank(group, 0), group)
