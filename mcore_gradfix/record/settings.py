"""The settings of a model that make two sound runs differ, found by their usual names."""

import re
from collections.abc import Iterator
from typing import Any

from torch import nn

_RANDOM = re.compile("drop|jitter")
_NUMBERED = re.compile(r"(\.(\d+|default))+$")


def randomness(model: nn.Module) -> Iterator[str]:
    """Megatron's layers and fused attention keep a rate, and no module, for their dropout."""
    for name, module in model.named_modules():
        if name.endswith("embedding.embedding_dropout"):  # Megatron's has its hidden_dropout
            continue
        rates = {key: value for key, value in vars(module).items() if _RANDOM.search(key)}
        if isinstance(module, nn.modules.dropout._DropoutNd):
            rates = {_NUMBERED.sub("", name).rpartition(".")[2] or "dropout": module.p}
        for key, rate in rates.items() if module.training else ():
            if type(rate) is float and 0 < rate < 1:
                yield f"{key}={rate}"


def draws_in_vain(model: nn.Module) -> bool:
    """OPT and BART draw a number for each layer, even if they drop none. Transformer Engine's
    fused attention takes a random state at any rate of dropout."""
    fields = map(vars, model.modules())
    return any(each.get("layerdrop") == 0 or "fp8_meta" in each for each in fields)


def balancing(model: nn.Module) -> Iterator[str]:
    """Those that balance or cap the experts' load over each micro-batch."""
    for module in model.modules():
        if type(module).__name__ == "TopKGate":
            yield "DeepSpeed's MoE gate"
        config = getattr(vars(module).get("config"), "__dict__", {})
        if not config.get("num_moe_experts"):
            continue
        kinds, weights = (
            _as_list(config.get(f"moe_{name}"))
            for name in ("router_load_balancing_type", "aux_loss_coeff")
        )
        for kind, weight in zip(kinds, weights, strict=False):
            if kind == "sinkhorn":
                yield "moe_router_load_balancing_type=sinkhorn"
            elif kind in ("aux_loss", "global_aux_loss") and weight:
                yield f"moe_aux_loss_coeff={weight}"
        if capacity := config.get("moe_expert_capacity_factor"):
            yield f"moe_expert_capacity_factor={capacity}"


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
