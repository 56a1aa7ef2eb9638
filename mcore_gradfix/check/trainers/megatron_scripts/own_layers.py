"""Which of a model's parameters are in layers of the user's own."""

import contextlib
import inspect
import os
from collections.abc import Sequence
from typing import Any

from ....harness.weights import parameters_by_global_name

_LIBRARIES = ("megatron.", "transformer_engine.", "modelopt.", "mcore_gradfix.", "mamba_ssm.")


def own_layers(chunks: Sequence[Any]) -> dict[str, str]:
    """For each parameter that a class of the user's own has built: that class, and where it is."""
    owners: dict[Any, str] = {}

    def visit(module: Any, owner: str) -> None:
        if not (kind := type(module)).__module__.startswith("torch."):
            owner = "" if kind.__module__.startswith(_LIBRARIES) else _whereabouts(kind)
        owners.update(dict.fromkeys(module.parameters(recurse=False), owner))
        for child in module.children():
            visit(child, owner)

    for chunk in chunks:
        visit(chunk, "")
    return {
        n: owners[each] for n, each in parameters_by_global_name(chunks).items() if owners[each]
    }


def _whereabouts(kind: type) -> str:
    with contextlib.suppress(OSError, TypeError):
        file, line = inspect.getfile(kind), inspect.getsourcelines(kind)[1]
        return f"{kind.__name__} ({os.path.basename(file)}:{line})"
    return kind.__name__
