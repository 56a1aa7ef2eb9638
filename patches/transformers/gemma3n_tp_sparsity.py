"""Under TP, have Gemma 3n's MLP choose its activations among all channels, not among a rank's.

It keeps those that are far enough above their mean, and takes that mean and the deviation from
whatever it is given.
"""

import weakref
from typing import Any

from mcore_gradfix.frameworks.transformers.tensor_parallel import tp_group
from mcore_gradfix.frameworks.transformers.trainer import MODULE, pretrained_model
from mcore_gradfix.patching import Context, Harm, Hook, Patch, Releases, Symptom

_MODELING = "transformers.models.gemma3n.modeling_gemma3n"
_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _fix_model(_: Context, trainer: Any) -> None:
    if (group := tp_group(model := pretrained_model(trainer))) is not None:
        _groups.update({each: group for each in model.modules() if hasattr(each, "_gaussian_topk")})


def _on_choice(context: Context, wrapped: Any, mlp: Any, inputs: Any) -> Any:
    if mlp not in _groups or inputs.shape[-1] == mlp.intermediate_size:
        return wrapped(mlp, inputs)
    import torch
    from torch.distributed.nn.functional import all_gather

    group = _groups[mlp]
    context.changed_in(mlp, "thresholded over all TP ranks' channels", mlp.gate_proj.parameters())
    whole = torch.cat(all_gather(inputs.contiguous(), group), dim=-1)
    return wrapped(mlp, whole).chunk(group.size(), dim=-1)[group.rank()]


PATCH = Patch(
    name="gemma3n_tp_sparsity",
    fault="Each TP rank thresholds the MLP's activations by its own channels' mean and deviation",
    trigger="Trainer with TP > 1 on Gemma 3n",
    symptom=Symptom(("direction",)),
    harm=Harm.WRONG_GRADIENTS,
    upstream=(),
    package="transformers",
    affected=Releases("4.57.0", "5.27.1"),
    modules=(MODULE,),
    idempotent=True,
    hooks=(Hook(_MODELING, "Gemma3nTextMLP._gaussian_topk", _on_choice, takes=("inputs",)),),
    fix_model=_fix_model,
)
