"""Under ZeRO with fp16 autocast, take the `GradScaler`'s scale off the norm before clipping.

Gradients are clipped while they carry that scale, and unscaled afterwards. So nearly every step is
clipped, and has the norm of the threshold over the scale.
"""

import math
from typing import Any

from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    arguments,
    call_with,
    faulty,
    fixed,
    target,
    unknown,
)
from mcore_gradfix.patching.examination import Answer
from mcore_gradfix.patching.trial import Blank, Inert, trial_of

from ._engine import NEWEST, ZERO, ZERO3, ZERO3_MODULE, ZERO_MODULE, Off
from ._trials import flattening, on_alike_ranks, weight_of

_UNSCALED = "_gradfix_unscaled_norm"
_BESIDE_THE_CLIPPING = (
    *("timers", "check_overflow", "_update_scale", "_loco_err_buf_update", "_pre_step"),
    *("_post_step", "_partition_all_parameters", "_prepare_sub_group", "_release_sub_group"),
    *("_reassign_or_swap_out_partitioned_parameters", "_update_model_bit16_weights"),
    *("_lazy_init_hp_params_optimizer_state", "_wait_for_offload_copies", "_commit_muon_momentum"),
    *("_apply_muon_to_accumulated_grads", "_muon_update_lacks_loss_scale", "zero_grad"),
    *("_assert_same_partition_group", "_autoep_expert_parallel_group"),
)


class _Scaler:
    """Stands in for a `GradScaler` whose scale is 8, and notes the gradient that it steps with."""

    def __init__(self, master: Any) -> None:
        self._master, self._scale = master, master.new_full((), 8)
        self._is_unscaled = False
        self.applied: float | None = None

    def get_scale(self) -> float:
        return float(self._scale)

    def _get_scale_async(self) -> Any:
        return self._scale

    def unscale_(self, _: Any) -> None:
        if not self._is_unscaled:
            self._master.grad /= self._scale
        self._is_unscaled = True

    def step(self, optimizer: Any) -> None:
        self.unscale_(optimizer)
        self.applied = float(self._master.grad)

    def update(self) -> None:
        pass


def _step_of(module: str, name: str) -> Examination:
    """Tried on a gradient of 3, which carries the scale and is within the threshold of 6."""
    with on_alike_ranks(f"{name}.step", all_gather_dp_groups=Inert()) as trial:
        weight, master = weight_of(), weight_of(grad=3 * 8)
        scaler = _Scaler(master)
        optimizer = trial.instance(
            target(module, name),
            **flattening(),
            **dict.fromkeys(_BESIDE_THE_CLIPPING, Off()),
            **{each: [[weight]] for each in ("bit16_groups", "fp16_groups", "params_in_partition")},
            single_partition_of_fp32_groups=[master],
            fp32_partitioned_groups_flat=[master],
            **dict.fromkeys(("model_parallel_rank", "n_caching_allocator_flushes"), 0),
            torch_autocast_gradscaler=scaler,
            loss_scale=1.0,
            clip_grad=6.0,
            compute_grad_norm=True,
            optimizer=Blank(param_groups=[{"params": [master]}], step=Inert()),
            averaged_gradients={0: [master.grad.clone()]},
            all_grad_tensors={},
            parallel_partitioned_bit16_groups=[[weight]],
            params_not_in_partition=[[]],
            real_dp_process_group=[2],
            partition_size=[1],
            sub_group_to_group_id=[0],
        )
        optimizer.step()
    if scaler.applied is None:
        return fixed("this release has no GradScaler in ZeRO's update")
    if math.isclose(scaler.applied, 3, rel_tol=1e-3):
        return fixed("this release clips by the norm without the GradScaler's scale")
    if math.isclose(scaler.applied, 6 / 8, rel_tol=1e-3):
        return faulty(f"{name} clips gradients that carry the scale")
    return unknown(f"{name}.step clips in a way that we do not know")


@trial_of(ZERO_MODULE, f"{ZERO}.step")
def _below_stage_3(_: Any) -> Examination:
    return _step_of(ZERO_MODULE, ZERO)


@trial_of(ZERO3_MODULE, f"{ZERO3}.step")
def _at_stage_3(_: Any) -> Examination:
    return _step_of(ZERO3_MODULE, ZERO3)


def _examine() -> Examination:
    """One optimizer may be fixed without the other, so each hook asks for its own."""
    found = {each.answer: each for each in (_below_stage_3(), _at_stage_3())}
    return found.get(Answer.UNKNOWN) or found.get(Answer.FAULTY) or found[Answer.FIXED]


def _clip(context: Context, wrapped: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    own = _at_stage_3() if isinstance(optimizer, target(ZERO3_MODULE, ZERO3)) else _below_stage_3()
    if own.answer is not Answer.FAULTY:
        return wrapped(optimizer, *args, **kwargs)
    scaler = vars(optimizer).get("torch_autocast_gradscaler")
    if scaler is None or not optimizer.clip_grad > 0 or not _is_still_scaled(optimizer, scaler):
        return wrapped(optimizer, *args, **kwargs)
    norm = arguments(wrapped, optimizer, *args, **kwargs)["total_norm"]
    # Upstream passes one norm for all groups, but the scaler updates its scale after each group.
    if optimizer._global_grad_norm is not vars(optimizer).get(_UNSCALED):
        # Under offload the norm is on the host, where upstream has waited for it.
        unscaled = norm / scaler._get_scale_async().to(norm.device).reshape(())
        optimizer._global_grad_norm = vars(optimizer)[_UNSCALED] = unscaled.where(norm >= 0, norm)
    context.note("fp16 autocast clips by the norm without its loss scale", log=True)
    changes = {"total_norm": optimizer._global_grad_norm}
    return call_with(wrapped, changes, optimizer, *args, **kwargs)


def _is_still_scaled(optimizer: Any, scaler: Any) -> bool:
    """Neither upstream's own loss scale nor `unscale_` has accounted for it."""
    state = scaler._per_optimizer_states.get(id(optimizer.optimizer))
    is_unscaled = state is not None and state["stage"].name == "UNSCALED"
    return optimizer.loss_scale == 1 and scaler._scale is not None and not is_unscaled


PATCH = Patch(
    name="autocast_clip_norm",
    fault="Gradients are clipped while they carry the loss scale, so the step all but vanishes",
    trigger="torch_autocast in fp16 with ZeRO and clipping",
    symptom=Symptom(("norm",), needs=("ZeRO-1|ZeRO-2|ZeRO-3",)),
    harm=Harm.WRONG_NORM,
    upstream=(),
    package="deepspeed",
    affected=Releases("0.17.2", NEWEST),
    examine=_examine,
    hooks=tuple(
        Hook(module, f"{name}.unscale_and_clip_grads", _clip, takes=("total_norm",))
        for module, name in ((ZERO_MODULE, ZERO), (ZERO3_MODULE, ZERO3))
    ),
)
