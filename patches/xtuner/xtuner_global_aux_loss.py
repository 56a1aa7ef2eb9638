"""Use the global form of the balancing loss and the z-loss, whatever the config says.

In the local form each rank normalises by its own tokens, so the router's gradient depends on
the world size.
"""

import functools
from typing import Any

from mcore_gradfix.patching import Context, Harm, Hook, Patch, Releases, Symptom

_FLAGS = {
    "BalancingLossContext": "balancing_loss_global_average",
    "ZLossContext": "z_loss_global_average",
}


def _on_init(
    flag: str, context: Context, wrapped: Any, loss: Any, loss_cfg: Any, *args: Any, **kwargs: Any
) -> None:
    import torch.distributed as dist

    if not getattr(loss_cfg, flag, True) and dist.is_initialized() and dist.get_world_size() > 1:
        context.note(
            f"{flag}=False makes the router's gradient depend on the world size, so it is "
            "treated as True",
            log=True,
        )
        loss_cfg = loss_cfg.model_copy(update={flag: True})  # the model's config shares it
    wrapped(loss, loss_cfg, *args, **kwargs)


PATCH = Patch(
    name="xtuner_global_aux_loss",
    fault="The router's gradient from the balancing loss and z-loss depends on the world size",
    trigger="XTuner v1 MoE with balancing_loss_global_average or z_loss_global_average off",
    symptom=Symptom(("factor", "direction")),
    harm=Harm.REWEIGHTED_LOSS,
    upstream=("https://github.com/InternLM/xtuner/pull/1969",),
    package="xtuner",
    affected=Releases("0.2.0", "1.0.1"),
    found_by_feature=True,
    idempotent=True,
    hooks=tuple(
        Hook(
            "xtuner.v1.loss.moe_loss",
            f"{name}.__init__",
            functools.partial(_on_init, flag),
            takes=("loss_cfg",),
        )
        for name, flag in _FLAGS.items()
    ),
)
