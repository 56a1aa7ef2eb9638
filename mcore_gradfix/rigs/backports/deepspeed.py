"""Fixes for the cases on DeepSpeed."""

import sys
from typing import Any

from ...patching import target
from ..rewriting import edit, replace

_ENGINE = "deepspeed.runtime.engine"
_ZERO3_STEP = "deepspeed.runtime.zero.stage3", "DeepSpeedZeroOptimizer_Stage3.step"


def direct_backward_divides_the_loss() -> None:
    """`engine.scale(loss)` divides by the accumulation steps, and no hook on an output does."""
    steps = "self.gradient_accumulation_steps()"
    edit(_ENGINE, "DeepSpeedEngine._backward_prologue_per_tensor", {f" / {steps}": ""})
    edit(_ENGINE, "DeepSpeedEngine.scale", {"return scaled_loss": f"return scaled_loss / {steps}"})


def every_stage_in_the_norm() -> None:
    import deepspeed.runtime.engine as engine
    import deepspeed.runtime.utils as utils

    edits = {"mpu.get_model_parallel_rank()": "bwc_tensor_model_parallel_rank(mpu)"}
    edit(utils.__name__, "clip_grad_norm_", edits)
    engine.clip_grad_norm_ = utils.clip_grad_norm_


def sparse_not_predivided() -> None:
    edits = {"self.gradient_predivide_factor()": "1.0"}
    edit("deepspeed.runtime.engine", "DeepSpeedEngine.sparse_allreduce", edits)


def parameters_over_the_engines_group() -> None:
    module = "deepspeed.runtime.zero.parameter_offload"
    _lend(module, "deepspeed.utils", "groups")
    edits = {"mpu.get_data_parallel_group()": "groups._get_sequence_data_parallel_group()"}
    edit(module, "DeepSpeedZeRoOffload._convert_to_zero_parameters", edits)


def leftovers_averaged_in_place() -> None:
    """They get an all-reduce of their own, and pass through no bucket."""
    leftovers = """self.reduce_ipg_grads()
for param in (each for group in self.bit16_groups for each in group):
    if not self.params_already_reduced[self.get_param_id(param)] and param.grad is not None:
        dist.all_reduce(param.grad.div_(dist.get_world_size(self.dp_process_group)),
                        group=self.dp_process_group)"""
    _edit_zero("independent_gradient_partition_epilogue", {"self.reduce_ipg_grads()": leftovers})


def ranks_agree_on_what_was_used() -> None:
    agree = """trained = [each for group in self.bit16_groups for each in group]
users = trained[0].new_tensor([each.grad is not None for each in trained])
dist.all_reduce(users, group=self.dp_process_group)
for param, count in zip(trained, users):
    if count and param.grad is None:
        param.grad = torch.zeros_like(param)
if not self.overlap_comm:"""
    _edit_zero("reduce_gradients", {"if not self.overlap_comm:": agree})


def reduced_sum_copied_back() -> None:
    copy_back = """if self.use_grad_accum_attribute:
    for grad, (_, param, _) in zip(self.grads_in_ipg_bucket, self.params_in_ipg_bucket):
        param.grad_accum.copy_(grad)
self.grads_in_ipg_bucket = []"""
    _edit_zero("reduce_ipg_grads", {"self.grads_in_ipg_bucket = []": copy_back})


def gradients_follow_the_scale() -> None:
    """The scale rises as early as before, and the gradients follow it."""
    follow = """self._update_scale(self.overflow)
for grad in (each for grads in self.averaged_gradients.values() for each in grads):
    grad.mul_(self.loss_scale / prev_scale)"""
    _edit_zero("step", {"self._update_scale(self.overflow)": follow})


def experts_in_the_half_norms() -> None:
    module = "deepspeed.runtime.fp16.unfused_optimizer"
    norm = "get_global_norm(norm_list=norm_groups)"
    with_experts = f"""{norm}
experts = {{}}
for param in (each for group in self.fp16_groups for each in group):
    if not getattr(param, "allreduce", True):
        experts.setdefault(param.group_name, []).append(param.grad)
self._global_grad_norm = get_norm_with_moe_layers(self._global_grad_norm, self.mpu, experts)"""
    _lend(module, "deepspeed.runtime.utils", "get_norm_with_moe_layers")
    edit(module, "FP16_UnfusedOptimizer.step", {norm: with_experts})
    held = "expert_grads_for_norm[param_group['name']].append("
    edits = {f"{held}self.fp32_groups_flat[i])": f"{held}grads_groups_flat[i])"}
    edit("deepspeed.runtime.fp16.fused_optimizer", "FP16_Optimizer.step", edits)


def bf16_norm_of_every_gradient() -> None:
    edits = {"not self.fp32_groups_has_gradients[i][j]": "False"}
    edit("deepspeed.runtime.bf16_optimizer", "BF16_Optimizer.get_grads_for_norm", edits)


def norm_without_the_scalers_scale() -> None:
    """In ZeRO-1 and ZeRO-2 alone, so the patch stays in place for ZeRO-3."""
    unscaled = "self.scaled_global_norm() / self.torch_autocast_gradscaler.get_scale()"
    _edit_zero("step", {"self.scaled_global_norm()": unscaled})


def experts_divided_in_autograd() -> None:
    """By EP as each gradient arrives, so that their reduction is a plain mean."""
    size = "dist.get_world_size(groups._get_data_parallel_group())"
    edit(_ENGINE, "DeepSpeedEngine._reduce_expert_gradients", {size: "None"})
    line = "self.basic_optimizer = basic_optimizer"
    hooks = f"""{line}
for param in filter(is_moe_param, self.module.parameters()):
    ep = self.expert_parallel_group[param.group_name].size()
    param.register_hook(lambda grad, ep=ep: grad / ep)"""
    edit(_ENGINE, "DeepSpeedEngine._configure_optimizer", {line: hooks})


def scattered_experts_in_their_groups() -> None:
    dense = """experts = [param for _, param, _ in self.params_in_ipg_bucket if is_moe_param(param)]
for param in experts:
    dist.all_reduce(param.grad.div_(dist.get_world_size(self.dp_process_group)),
                    group=self.expert_dp_process_group[param.group_name])
grads = [grad for grad in grads if all(grad is not param.grad for param in experts)]
split_buckets = split_half_float_double(grads) if grads else []"""
    _edit_zero(
        "buffered_reduce_fallback", {"split_buckets = split_half_float_double(grads)": dense}
    )


def head_norms_summed_by_the_model() -> None:
    """A hook on each norm's weight, with no mark that says so."""
    mesh = "self.mpu._init_tp_mesh_device(tensor_model_parallel_size=self.autotp_size())"
    hooks = f"""{mesh}
def summed(grad):
    dist.all_reduce(grad := grad.clone(), group=self.mpu.get_tensor_model_parallel_group())
    return grad
for name, param in model.named_parameters():
    if name.endswith(("q_norm.weight", "k_norm.weight")):
        param.register_hook(summed)"""
    edit(_ENGINE, "DeepSpeedEngine._configure_tensor_parallel_states", {mesh: hooks})


def _edit_zero(method: str, edits: dict[str, str]) -> None:
    edit("deepspeed.runtime.zero.stage_1_and_2", f"DeepSpeedZeroOptimizer.{method}", edits)


def _lend(module: str, owner: str, name: str) -> None:
    """As an import at the top of `module` would."""
    replace(module, name, target(owner, name))


def muon_given_the_clipped_gradient() -> None:
    """In ZeRO-3's own step, which then only takes the loss scale off."""
    first = """true_norm = combine_grad_norm_groups(self._get_norm_groups())
for grad in (each for group in self.averaged_gradients.values() for each in group):
    grad.mul_(self.loss_scale / self._combined_grad_scale(true_norm))
self._apply_muon_to_accumulated_grads()"""
    clip = "self.unscale_and_clip_grads(sub_group_id, "
    edit(*_ZERO3_STEP, {"self._apply_muon_to_accumulated_grads()": first, clip: f"{clip}0 * "})


def muon_on_unscaled_gradients() -> None:
    edits = {"update = muon_update(g,": "update = muon_update(g / self.loss_scale,"}
    edit(_ZERO3_STEP[0], "DeepSpeedZeroOptimizer_Stage3._muon_update_sub_group", edits)


def muon_on_gathered_shards() -> None:
    """ZeRO-1 and ZeRO-2 gather, in the caller of Muon's update."""

    def on_the_whole(weight: Any, grad: Any, momentum: Any, *args: Any, **kwargs: Any) -> Any:
        import torch
        from deepspeed.runtime.zero.muon.original_muon import muon_update

        dim, wholes = weight.ds_autotp_universal_checkpoint_meta["partition_dim"], []
        for part in (grad, momentum):
            parts = [torch.empty_like(part) for _ in range(torch.distributed.get_world_size())]
            torch.distributed.all_gather(parts, part)
            wholes.append(torch.cat(parts, dim))
        update, rank = muon_update(*wholes, *args, **kwargs), torch.distributed.get_rank()
        momentum.copy_(wholes[1].chunk(len(parts), dim)[rank])
        return update.chunk(len(parts), dim)[rank].contiguous()

    vars(sys.modules["deepspeed.runtime.zero.stage_1_and_2"]).update(on_the_whole=on_the_whole)
    edits = {"muon_update(grad_accum,": "on_the_whole(tensor, grad_accum,"}
    _edit_zero("_get_flat_partition_unpadded", edits)


def state_is_not_allocated_ahead() -> None:
    method = "FP16_UnfusedOptimizer.initialize_optimizer_states"
    edit("deepspeed.runtime.fp16.unfused_optimizer", method, {"self.optimizer.step()": "pass"})
