"""Sum the gradient of image features over CP, where each CP rank encodes some of the images.

The features are gathered, and each rank uses those in its own part of the sequence. Upstream
returns to an image's encoder only the gradient that arose on the same rank.
"""

from typing import Any

from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    Unsupported,
    faulty,
    fixed,
    is_as_measured,
    target,
)
from mcore_gradfix.patching.trial import Blank, Trial, trial_of

from ._adapters import PACKAGE, PULLS

_MODULE = "megatron.bridge.models.qwen_vl.modelling_qwen3_vl.utils"
_GATHER = "AllGatherVisionEmbeddings"


def _examine() -> Examination:
    if target(_MODULE, _GATHER) is None and is_as_measured(
        _MODULE, "split_deepstack_embs", "28f04648d2"
    ):
        return fixed("this release refuses CP for this model")
    if _is_summed():
        return fixed("this release sums the gradient over CP")
    return faulty("an image's encoder gets the gradient of its own rank alone")


@trial_of(_MODULE, f"{_GATHER}.backward")
def _is_summed(backward: Any) -> bool:
    """Each of two ranks has encoded one token, and has a gradient of 1 for both."""
    import torch

    with Trial(_GATHER, {"all_reduce": lambda tensor, **_: tensor.mul_(2)}) as trial:
        saved = Blank(cp_rank=0, saved_tensors=(torch.tensor([1]), torch.tensor([1])))
        returned = trial.copy(backward)(saved, torch.ones(2))[0].tolist()
    if returned not in ([1], [2]):
        raise Unsupported(f"{_GATHER} returns a gradient that we do not know")
    return bool(returned == [2])


def _gather(context: Context, wrapped: Any, own: Any, lengths: Any, cp_group: Any) -> Any:
    import torch
    from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region

    if not torch.is_grad_enabled():
        return wrapped(own, lengths, cp_group)
    if not own.requires_grad:  # a rank without an image has to join the sum too
        own = own.detach().requires_grad_()
    context.note("summed the image features' gradient over CP (was partial)", log=True)
    return copy_to_tensor_model_parallel_region(wrapped(own, lengths, cp_group), group=cp_group)


PATCH = Patch(
    name="vision_cp_sum",
    fault="The vision tower loses the gradient of image tokens that lie on other CP ranks",
    trigger="Megatron-Bridge's Qwen3-VL and Qwen3.5 with CP > 1 and vision_dp_when_cp",
    symptom=Symptom(("direction",), needs=("CP",), tensors=("*vision_model.*",)),
    harm=Harm.WRONG_GRADIENTS,
    upstream=(f"{PULLS}/4784",),
    package=PACKAGE,
    affected=Releases("0.4.0", "0.5.1"),
    examine=_examine,
    hooks=(Hook(_MODULE, f"{_GATHER}.apply", _gather, releases=Releases("0.4", "999")),),
)
