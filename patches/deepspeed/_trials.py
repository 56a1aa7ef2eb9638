"""Trials of whole reductions and updates, so that a fix shows whichever function it is put in.

Here a process group is the number of its ranks.
"""

import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from mcore_gradfix.patching import defined, parameter_names, target
from mcore_gradfix.patching.trial import Blank, Inert, Trial

from ._engine import ENGINE, ENGINE_MODULE, ZERO, ZERO_MODULE, Off, engine_in
from ._zero import Boundary

RANKS, EXPERT_REPLICAS = 4, 2
EXPERT: dict[str, Any] = {"allreduce": False, "group_name": "experts"}
"""A weight's tags."""
_SPLIT = "split_half_float_double_sparse"


def weight_of(dtype: Any = None, grad: float | None = None, **tags: Any) -> Any:
    import torch

    weight = torch.zeros(1, dtype=dtype or torch.float32, requires_grad=True)
    weight.grad = None if grad is None else torch.full_like(weight, grad)
    vars(weight).update(tags)
    return weight


def on_alike_ranks(subject: str, **stand_ins: Any) -> Trial:
    """An all-reduce multiplies by the size of its group."""
    return _on_ranks(subject, lambda tensor, group: tensor.mul_(group or 1), **stand_ins)


def _on_ranks(subject: str, add_up: Callable[[Any, Any], Any], **stand_ins: Any) -> Trial:
    import torch

    collectives = {
        "all_reduce": lambda tensor, op=None, group=None: add_up(tensor, group),
        "get_world_size": lambda group=None: group or RANKS,
        "get_rank": lambda group=None: 0,
    }
    accelerator = Inert()
    vars(accelerator).update(
        dict.fromkeys(("device_name", "current_device_name", "current_device"), lambda: "cpu"),
        memory_stats=dict,
        FloatTensor=lambda values: torch.tensor(values, dtype=torch.float32),
    )
    groups = Blank(
        _get_data_parallel_group=lambda: RANKS,
        _get_sequence_data_parallel_group=lambda: RANKS,
        _get_expert_data_parallel_group=lambda _: EXPERT_REPLICAS,
        _get_expert_parallel_group=lambda _: RANKS // EXPERT_REPLICAS,
        get_tensor_model_parallel_group=lambda: 2,
    )
    defaults = {
        **dict.fromkeys(("see_memory_usage", "compiled_autograd", "print_rank_0"), Inert()),
        "get_accelerator": lambda: accelerator,
        "groups": groups,
        "pg_utils": Blank(is_parallel=bool),
        "graph_cache": {"": None},  # upstream would keep our buffers for the job's own norms
        "split_half_float_double": lambda tensors: [tensors],
        _SPLIT: _each_in_a_bucket,
    }
    return Trial(subject, collectives, **defaults | stand_ins)


def _each_in_a_bucket(grads: list[Any]) -> Any:
    """Before 0.13, upstream sorts by type names that no CPU tensor has, and returns one list."""
    sparse = [(target(ENGINE_MODULE, "SparseTensor").type(), [g]) for g in grads if g.is_sparse]
    dense = [(grad.dtype, [grad]) for grad in grads if not grad.is_sparse]
    accelerator = Blank(device_name=str, supported_dtypes=list)
    with Trial(_SPLIT, get_accelerator=lambda: accelerator) as trial:
        is_one_list = trial.copy(defined(ENGINE_MODULE, _SPLIT))([]) == []
    return sparse + dense if is_one_list else (sparse, dense)


def flattening() -> dict[str, Any]:
    from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

    return {"flatten": _flatten_dense_tensors, "unflatten": _unflatten_dense_tensors}


def reducing_engine(trial: Trial, named: dict[str, Any], **attributes: Any) -> Any:
    """It has no ZeRO, and is always at the accumulation boundary."""
    import torch

    defaults = {
        **flattening(),
        **dict.fromkeys(("sparse_tensor_module_names", "_autoep_dw_stagings"), ()),
        "_autotp_frozen_replicated_params": (),
        "module": Blank(parameters=named.values, named_parameters=named.items),
        "optimizer": SimpleNamespace(),
        "zero_optimization_stage": lambda: 0,
        "gradient_accumulation_steps": lambda: 1,
        "_is_gradient_accumulation_boundary": True,
        "communication_data_type": torch.float32,
        "gradient_average": True,
        "postscale_gradients": lambda: True,
        "gradient_predivide_factor": lambda: 1.0,
        "sequence_parallel_size": 1,
        "data_parallel_group": RANKS,
        "dp_world_size": RANKS,
        "expert_data_parallel_group": {"experts": EXPERT_REPLICAS},
    }
    return engine_in(trial, **defaults | attributes)


def gradient_after_backward(engine: Any, weight: Any) -> float:
    """This pass gives the weight 1 on each rank, through an output of the engine."""
    loss = weight.sum()
    prologue = target(ENGINE_MODULE, f"{ENGINE}._backward_prologue")
    if prologue and parameter_names(prologue) == ["self"]:  # from 0.18.3, a hook there calls it
        loss.register_hook(lambda _: engine._backward_prologue())
    engine.backward(loss)
    return float(weight.grad)


def expert_after_two_passes() -> tuple[float, float]:
    """Its gradient after each, without ZeRO."""
    with on_alike_ranks("the reduction of experts") as trial:
        expert = weight_of(**EXPERT)
        engine = reducing_engine(trial, {"expert": expert}, has_moe_layers=True)
        return gradient_after_backward(engine, expert), gradient_after_backward(engine, expert)


class ZeroPair:
    """ZeRO-1 on the first of two ranks, whose partition is the first of two weights.

    The other rank mirrors this one, with three times its gradients.
    """

    def __init__(self) -> None:
        self.reduced_over: list[Any] = []
        self.optimizer: Any = None

    def add_up(self, bucket: Any, group: Any) -> None:
        if bucket.numel():
            self.reduced_over.append(group)
        bucket.add_(3 * bucket.flip(0))

    def reduce(self, grad: float) -> float:
        """Each weight gains `grad`, with no hook. Returns what the update would use."""
        import torch

        optimizer = self.optimizer
        name = "grad_accum" if optimizer.use_grad_accum_attribute else "grad"
        for weight in optimizer.bit16_groups[0]:
            new = torch.full((1,), grad, dtype=torch.float32)
            setattr(weight, name, new if (held := getattr(weight, name)) is None else new + held)
        optimizer.ipg_buffer = [torch.zeros(2, dtype=optimizer.dtype) for _ in range(2)]
        if bucket := target(ZERO_MODULE, "IPGBucket"):
            optimizer.ipg_buckets = {optimizer.dtype: bucket(buffer=optimizer.ipg_buffer)}
        optimizer.reduce_gradients()
        return float(optimizer.averaged_gradients[0][0].detach())


@contextlib.contextmanager
def zero_pair(
    dtype: Any = None, has_experts: bool = False, **attributes: Any
) -> Iterator[ZeroPair]:
    """As experts, the two weights have a group of two among `RANKS`."""
    import torch

    pair, dtype = ZeroPair(), dtype or torch.float32
    with _on_ranks(f"{ZERO}'s reduction", pair.add_up) as trial:
        tags: dict[str, Any] = {"grad_accum": None, **(EXPERT if has_experts else {})}
        weights = [weight_of(dtype, param_idx_in_group=place, **tags) for place in range(2)]
        switches = ("contiguous_gradients", "reduce_scatter", "use_multi_rank_bucket_allreduce")
        defaults = {
            **flattening(),
            **dict.fromkeys((*switches, "gradient_average"), True),
            **dict.fromkeys(("dtype", "communication_data_type"), dtype),
            **dict.fromkeys(("ipg_index", "elements_in_ipg_bucket", "micro_step_id"), 0),
            **dict.fromkeys(("report_ipg_memory_usage", "_clear_previous_reduced_grads"), Off()),
            **{name: [] for name in ("grads_in_ipg_bucket", "params_in_ipg_bucket")},
            **{name: {} for name in ("averaged_gradients", "all_grad_tensors")},
            "extra_large_param_to_reduce": {} if target(ZERO_MODULE, "IPGBucket") else None,
            "get_param_comm_dtype": lambda _: dtype,
            "gradient_accumulation_dtype": torch.float32,
            "is_gradient_accumulation_boundary": Boundary(True),
            "cpu_offload": False,
            "reduction_stream": Inert(),
            "reduce_bucket_size": 2,
            "sequence_parallel_size": 1,
            "dp_process_group": RANKS if has_experts else 2,
            "real_dp_process_group": [2],
            "expert_dp_process_group": {"experts": EXPERT_REPLICAS},
            "has_moe_layers": has_experts,
            "optimizer": Blank(param_groups=[{"params": weights[:1]}], state={weights[0]: {}}),
            "bit16_groups": [weights],
            "round_robin_bit16_padding": [[0, 0]],
            "params_in_partition": [weights[:1]],
            "params_already_reduced": [False, False],
            "is_param_in_current_partition": [True, False],
            "get_param_id": lambda weight: weight.param_idx_in_group,
            "param_to_partition_ids": [[[0], [1]]],
            "grad_start_offset": [[{0: 0}, {1: 0}]],
            "grad_partition_insertion_offset": [[{0: 0}, {1: 0}]],
            "first_offset": [0],
            "partition_size": [1],
        }
        pair.optimizer = trial.instance(target(ZERO_MODULE, ZERO), **defaults | attributes)
        yield pair


def update_without_zero(
    module: str, wrapper: str, scale: float = 1.0, **attributes: Any
) -> float | None:
    """The gradient that an fp16 wrapper's `step` updates a weight with, or `None` if it does not.

    That weight has 3. An expert has 8 ** 0.5 on each of two ranks, so the whole norm is 5.
    """
    applied = []
    with on_alike_ranks(f"{wrapper}.step") as trial:
        weights = weight_of(grad=3), weight_of(grad=8**0.5, **EXPERT)
        masters = [weight_of(), weight_of()]
        groups = [{"params": masters[:1]}, {"params": masters[1:], "moe": True, "name": "experts"}]
        scaling = {"cur_scale": scale, "use_grad_scaling": attributes.get("use_grad_scaling")}
        defaults = {
            **scaling,
            "loss_scale_config": Blank(**scaling),
            **dict.fromkeys(("timers", "_update_scale"), Inert()),
            "overflow_checker": Blank(check=lambda: False, has_overflow=lambda _: False),
            "optimizer": Blank(
                param_groups=groups, step=lambda: applied.append(float(masters[0].grad))
            ),
            "fp16_groups": [[each] for each in weights],
            "fp32_groups": [[each] for each in masters],
            "fp32_groups_flat": masters,
            "flatten_grad_norm_mask_list": [],
            "has_moe_layers": True,
            "norm_type": 2,
            "clip_grad": 0.0,
        }
        trial.instance(target(module, wrapper), **defaults | attributes).step()
    return applied[0] if applied else None
