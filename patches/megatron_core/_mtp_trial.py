"""Try the code that attaches the MTP loss, on one of two CP ranks.

That is `process_mtp_loss`, or the `_postprocess` of megatron-core 0.16, mcore-bridge or verl.
"""

import contextlib
import functools
import inspect
import sys
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

from mcore_gradfix.patching import (
    Examination,
    Unsupported,
    faulty,
    fixed,
    overridden,
    target,
    unknown,
)
from mcore_gradfix.patching.trial import Blank, Trial

from ._mtp import MODULE, SCALER

# This rank has 3 tokens, of which 2 are left after the shift. The other has 4 of each.
_OTHERS = 4
_BY_ITS_OWN = (1 / 2, 3 / 2)
_BY_ALL = (2 / 6, 7 / 6)


class _Attached(Exception):
    """Ends the trial, with the weight of a token. It has none if another function attaches it."""


def finding_for_caller() -> Examination:
    """Of the function that is attaching a loss now, past our wrappers and other people's."""
    frame: FrameType = sys._getframe()
    while frame.f_back and _passes_on(frame):
        frame = frame.f_back
    return finding_for(frame.f_code, frame.f_globals.get("__name__"))


def _passes_on(frame: FrameType) -> bool:
    is_ours = str(frame.f_globals.get("__name__")).startswith("mcore_gradfix.patch")
    return is_ours or bool(frame.f_code.co_flags & inspect.CO_VARARGS)


@functools.cache
def finding_for(code: CodeType, module: str) -> Examination:
    name = f"{module}.{code.co_name}"
    try:
        mean, per_token = (_weight(code, module, each) for each in (False, True))
    except Unsupported as error:
        return unknown(str(error))
    if mean is None or per_token is None:
        return fixed(f"{name} leaves the loss to megatron-core")
    for (of_a_mean, of_a_sum), finding in (
        (_BY_ITS_OWN, faulty(f"{name} divides by its own rank's tokens")),
        (_BY_ALL, fixed(f"{name} counts the tokens of all CP ranks")),
    ):
        # Under per-token loss, 0.16 uses no count at all.
        if abs(mean - of_a_mean) < 1e-6 and (per_token == 1 or abs(per_token - of_a_sum) < 1e-6):
            return finding
    return unknown(f"{name} weights the MTP loss in a way that we do not know")


def _weight(code: CodeType, module: str, per_token: bool) -> float | None:
    import torch

    def attach(_: Any, loss: Any) -> None:
        raise _Attached(float(loss.flatten()[0]))

    def hand_on(*_: Any, **__: Any) -> None:
        raise _Attached(None)

    def roll(tensor: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        rolled = torch.nn.functional.pad(tensor[..., 1:], (0, 1))
        return rolled, rolled.sum()

    stand_ins = {SCALER: Blank(apply=attach), "roll_tensor": roll}
    collectives = {"all_reduce": lambda tensor, *_, **__: tensor.add_(_OTHERS)}
    with contextlib.ExitStack() as stack:
        trial = stack.enter_context(
            Trial(code.co_name, collectives, process_mtp_loss=hand_on, **stand_ins)
        )
        for name, stand_in in stand_ins.items():  # one of verl's copies imports them as it runs
            stack.enter_context(overridden(sys.modules[MODULE], name, stand_in))
        cells = tuple(CellType(None) for _ in code.co_freevars)
        function = FunctionType(code, vars(sys.modules[module]), closure=cells)
        given = _one_sequence(per_token)
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        try:
            trial.copy(function)(**{name: given.get(name) for name in names})
        except _Attached as attached:
            weight: float | None = attached.args[0]
            return weight
    raise Unsupported(f"{code.co_name} attaches no MTP loss")


def _one_sequence(per_token: bool) -> dict[str, Any]:
    """What the copies read, as arguments and as attributes of their model. Each loss is 1."""
    import torch

    defaults = target("megatron.core.transformer", "TransformerConfig").__dataclass_fields__
    plain = {n: f.default for n, f in defaults.items() if isinstance(f.default, int | float | str)}
    settings = {
        "calculate_per_token_loss": per_token,
        "context_parallel_size": 2,
        "mtp_loss_scaling_factor": 1.0,
        "mtp_num_layers": 1,
        "mtp_unroll_steps": 1,
        "task_type": "causal_lm",
    }
    group, hidden = Blank(size=lambda: 2, rank=lambda: 0), torch.ones(6, 1, 1)
    output_layer = torch.nn.Module()
    output_layer.forward = lambda states, **_: (states, None)
    given = {
        "config": Blank(**plain | settings),
        "cp_group": group,
        "pg_collection": Blank(cp=group),
        "hidden_states": hidden,
        "labels": torch.ones(1, 3, dtype=torch.long),
        "post_process": True,
        "mtp_process": True,
        "mtp": lambda **_: hidden,
        "output_layer": output_layer,
        "_forward_output_layer": lambda states, **_: states,
        "compute_language_model_loss": lambda labels, _: torch.ones(labels.shape),
    }
    return {**given, "self": Blank(**given)}
