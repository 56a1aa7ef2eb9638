"""Read the weight of each token in an attached MTP loss, from the autograd graph that it ends.

The formula sits inside long functions, in megatron-core and in copies such as mcore-bridge's, with
no call to wrap. All of them mask the tokens' losses and then multiply or divide by single numbers.
"""

from dataclasses import dataclass
from typing import Any

MODULE, SCALER = "megatron.core.transformer.multi_token_prediction", "MTPLossAutoScaler"


@dataclass
class Formula:
    """`mask * losses * constant`, times `ratio` or over `count` if there is one."""

    losses: Any = None
    """Their autograd node."""
    mask: Any = None
    constant: float = 1.0
    ratio: Any = None
    count: Any = None


def formula_of(node: Any) -> Formula | None:
    """`None` if the graph has any other shape."""
    found = Formula()
    while node is not None and node.name() in ("MulBackward0", "DivBackward0"):
        (left, _), (right, _) = node.next_functions
        divides = node.name() == "DivBackward0"
        if right is not None and (left is not None or divides):
            return None
        operand, node = (node._saved_other, left) if right is None else (node._saved_self, right)
        if (number := _python_number(operand)) is not None:
            found.constant *= number ** (-1 if divides else 1)
        elif operand.dim():
            found.mask, found.losses = operand, node
            return None if divides else found
        elif found.ratio is not None or found.count is not None:
            return None
        elif divides:
            found.count = operand
        else:
            found.ratio = operand
    return None


def _python_number(operand: Any) -> float | None:
    """Autograd keeps one as it is, or as a float64 tensor on the host."""
    import torch

    if not isinstance(operand, torch.Tensor):
        return float(operand)
    if (operand.dtype, operand.dim(), operand.is_cpu) != (torch.float64, 0, True):
        return None
    number: Any = operand.tolist()  # `item` fails on such a tensor under a dispatch mode
    return float(number)


def summed_over(group: Any, *counts: Any) -> Any:
    import torch

    totals = torch.stack([count.detach().float() for count in counts])
    if group is not None and group.size() > 1:
        torch.distributed.all_reduce(totals, group=group)
    return totals
