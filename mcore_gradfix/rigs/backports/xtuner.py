"""Fixes for the cases on XTuner."""

from ..rewriting import edit


def autograd_averages_fp32_parameters() -> None:
    line = "ignored_params.add(dist_param)"
    averaged = (
        "def average(grad):",
        "    local = grad.to_local() / torch.distributed.get_world_size()",
        "    torch.distributed.all_reduce(local)",
        "    return DTensor.from_local(local, grad.device_mesh, dist_param.placements)",
        "dist_param.register_hook(average)",
    )
    edit("xtuner.v1.model.base", "BaseModel._fully_shard", {line: "\n".join((line, *averaged))})


def z_loss_has_no_local_form() -> None:
    edits = {"self.loss_cfg.z_loss_global_average and ": ""}
    edit("xtuner.v1.loss.moe_loss", "ZLossContext.accumulate", edits)
    edits = {"not first.loss_cfg.z_loss_global_average or ": ""}
    edit("xtuner.v1.model.moe.moe", "MoE._z_loss_dist_token_count", edits)
