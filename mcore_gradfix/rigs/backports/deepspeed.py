"""Fixes for the cases on DeepSpeed."""

from ..rewriting import edit

_ENGINE = "deepspeed.runtime.engine"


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
