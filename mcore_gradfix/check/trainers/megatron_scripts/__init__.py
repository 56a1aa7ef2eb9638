"""A script on Megatron-LM's `pretrain` or on Megatron-Bridge's, run as it is on a shrunk job."""

from collections.abc import Mapping, Sequence
from typing import Any

from ....harness import MEGATRON
from ...inputs.imports import first_imported, search_path
from ...inputs.launchers import launch_in
from ...options import ScriptOptions, declared
from ...trainer_spec import Order, TrainerSpec, refuse_others

_MEGATRON_LM = ("megatron_lm", "megatron.training.training")
_BRIDGE = ("megatron_bridge", "megatron.bridge.training.pretrain")
_BY_IMPORT = {
    "megatron.bridge.training": _BRIDGE,
    "megatron.bridge.recipes": _BRIDGE,
    "megatron.training": _MEGATRON_LM,
}
_FLAGS_OF_MEGATRON_LM = {"--micro-batch-size", "--max-position-embeddings"}
"""For a fork that is an installed package, and whose imports we therefore do not follow."""


def _read(words: Sequence[str] | None, given: Mapping[str, Any]) -> Order | None:
    if words is None or (launch := launch_in(words)) is None:
        return None
    if imported := first_imported(launch, [*_BY_IMPORT]):
        hooks, module = _BY_IMPORT[imported]
    elif {word.partition("=")[0] for word in launch.arguments} >= _FLAGS_OF_MEGATRON_LM:
        hooks, module = _MEGATRON_LM
    else:
        return None
    refuse_others(given, SPEC.flags, "cannot go with a command, whose own flags describe the job")
    return Order(
        f"{__name__}.plan",
        (launch, f"{__name__}.{hooks}"),
        ScriptOptions(**given),
        (*MEGATRON, module, "megatron.core.tokenizers.text"),
        variables=launch.variables,
        path=search_path(launch),
    )


SPEC: TrainerSpec = TrainerSpec(
    "a script of Megatron-LM or Megatron-Bridge",
    ["-- torchrun pretrain_gpt.py ...", "-- bash SCRIPT ..."],
    declared(ScriptOptions),
    _read,
)
