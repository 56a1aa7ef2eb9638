"""The one flash-linear-attention kernel that gated delta net needs on Megatron's torch path.

It is handed to its users directly. A module named `fla` would be picked up by transformers
too, which has to stay an independent reference.
"""

from types import ModuleType

import torch
from wrapt import register_post_import_hook

_USERS = (
    "megatron.core.ssm.gated_delta_net",
    "megatron.core.ssm.gated_delta_net.common",  # a package since 0.19
    "mcore_bridge.model.modules.gated_delta_net",
)


def l2norm(x: torch.Tensor, eps: float = 1e-6, dim: int = -1) -> torch.Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * torch.rsqrt(wide.square().sum(dim, keepdim=True) + eps)).to(x.dtype)


def install() -> None:
    for name in _USERS:
        register_post_import_hook(_supply_l2norm, name)


def _supply_l2norm(module: ModuleType) -> None:
    vars(module).update(HAVE_FLA=True, l2norm=l2norm)
