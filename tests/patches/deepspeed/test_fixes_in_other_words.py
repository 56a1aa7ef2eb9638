"""A fix that upstream puts beside the function that a patch wraps must not be made twice."""

import dataclasses

import pytest

from mcore_gradfix import apply
from mcore_gradfix.rigs import accumulation
from mcore_gradfix.rigs.backports import deepspeed as backports
from mcore_gradfix.rigs.catalogue import first_case
from mcore_gradfix.rigs.rewriting import edit
from tests.patches.rows import is_right, with_the_fix

ENGINE, ZERO = "deepspeed.runtime.engine", "deepspeed.runtime.zero.stage_1_and_2"


def add_before(method, line, code):
    edit(ENGINE, f"DeepSpeedEngine.{method}", {line: f"{code}\n{line}"})


def experts_restored_as_a_pass_begins():
    restore = """for param in filter(is_moe_param, self.module.parameters()):
    if param.grad is not None:
        replicas = groups._get_expert_data_parallel_group(param.group_name)
        param.grad.mul_(self.dp_world_size / dist.get_world_size(replicas))"""
    add_before("_backward_prologue", "if self.is_deepcompile_active():", restore)


def each_expert_divided_by_all_ranks():
    divisor = "dist.get_world_size(group={}) / float"
    edits = {divisor.format("process_group"): divisor.format("self.dp_process_group")}
    edit(ZERO, "DeepSpeedZeroOptimizer.average_tensor", edits)


def sparse_predivided_by_the_caller():
    call = "sparse_list.append(self.sparse_allreduce(sparse, dp_group, dp_world_size))"
    add_before("sparse_allreduce_bucket", call, "sparse.values /= self.gradient_predivide_factor()")


def loss_scale_at_the_outputs():
    line = "if grad is not None and self._scale_wrt_gas:"
    add_before("_backward_prologue_per_tensor", line, "grad = grad * self.optimizer.cur_scale")


def norm_unscaled_where_it_is_used():
    line = "combined_scale = self.loss_scale"
    edits = {line: f"{line}\ntotal_norm = total_norm / self.torch_autocast_gradscaler.get_scale()"}
    edit(ZERO, "DeepSpeedZeroOptimizer.unscale_and_clip_grads", edits)


def head_norms_summed_by_a_mark_of_their_own():
    mark = """for name, param in model.named_parameters():
    param.on_heads = name.endswith(("q_norm.weight", "k_norm.weight"))"""
    add_before("_configure_tensor_parallel_states", "self.mpu = groups", mark)
    summed = """for param in self.module.parameters():
    if getattr(param, "on_heads", False) and self.is_gradient_accumulation_boundary():
        dist.all_reduce(param.grad, group=self.mpu.get_tensor_model_parallel_group())"""
    add_before("allreduce_gradients", "if self.zero_optimization_partition_gradients():", summed)


def on(release, patch, fix, state, *marks):
    marks = (pytest.mark.stack(f"deepspeed-{release}"), *marks)
    return pytest.param(patch, fix, state, id=fix.__name__, marks=marks)


FULL = pytest.mark.full


@pytest.mark.parametrize(
    ("patch", "fix", "state"),
    [
        on("0.18.5", "moe_second_reduction", experts_restored_as_a_pass_begins, "not_needed"),
        on("0.14.2", "moe_zero_scale", each_expert_divided_by_all_ranks, "not_needed", FULL),
        on("0.14.2", "sparse_predivide", sparse_predivided_by_the_caller, "not_needed", FULL),
        on("0.18.5", "zero0_loss_scale", loss_scale_at_the_outputs, "not_needed", FULL),
        on("0.17.6", "autocast_clip_norm", norm_unscaled_where_it_is_used, "active", FULL),
        on("0.17.6", "autotp_head_norms", head_norms_summed_by_a_mark_of_their_own, "active", FULL),
    ],
)
def test_the_patch_changes_no_bit(patch, fix, state):
    changes = {"backport": fix, "fixed_on": None, "state_with_the_fix": state}
    case = dataclasses.replace(first_case(patch), **changes)
    before, after = with_the_fix(case, False), with_the_fix(case, True)
    assert is_right(before)
    assert after.is_identical_to(before, norm=True)


@pytest.mark.full
@pytest.mark.stack("deepspeed-0.17.6")
def test_zero_3_is_still_mended_where_only_zero_2_unscales_its_norm():
    def patching():
        backports.norm_without_the_scalers_scale()
        apply()

    run = accumulation.run(None, patching, "zero3 autocast")
    assert run.status["autocast_clip_norm"].notes
    assert is_right(run)
