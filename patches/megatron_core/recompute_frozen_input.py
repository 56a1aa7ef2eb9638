"""Have recomputed layers get their gradients when nothing below them is trained.

Megatron recomputes a layer only if the layer's input needs a gradient. Behind a frozen embedding it
does not, so the layers, or their adapters, get none. The backward pass runs without an error if
anything after them is trained. The patch makes that input need a gradient.

Megatron-Bridge does this itself, but not if a weight outside the adapters is trained, nor for a
hybrid model before 0.6.
"""

import functools
from typing import Any

from mcore_gradfix.patching import (
    Context,
    Harm,
    Patch,
    Releases,
    Symptom,
    Unsupported,
    defined,
    parameter_names,
)

_MODULE = "megatron.core.transformer.transformer_block"
_EMBEDDING = "embedding.word_embeddings."
_BLOCKS = {"TransformerBlock", "HybridStack", "MambaStack"}
_IS_HOOKED, _INPUT = "_gradfix_input_needs_grad", "hidden_states"


def _probe() -> None:
    if parameter_names(defined(_MODULE, "TransformerBlock.forward"))[1:2] != [_INPUT]:
        raise Unsupported(f"TransformerBlock.forward does not take {_INPUT} first")


def _fix_model(context: Context, model: Any) -> None:
    if any(p.requires_grad for name, p in model.named_parameters() if _EMBEDDING in name):
        return
    blocks = (m for m in model.modules() if _BLOCKS & {kind.__name__ for kind in type(m).__mro__})
    for block in blocks:
        if (first := _first_to_recompute(block)) is not None and _IS_HOOKED not in vars(first):
            hook = functools.partial(_need_a_gradient, context)
            vars(first)[_IS_HOOKED] = first.register_forward_pre_hook(hook, with_kwargs=True).id


def _first_to_recompute(block: Any) -> Any:
    """Frozen layers below it stay out of the backward pass, unless whole layers are recomputed."""
    config = block.config
    trained = (each for each in block.layers if any(p.requires_grad for p in each.parameters()))
    if not (config.recompute_granularity and block.pre_process):
        return None
    if (first := next(trained, None)) is None:
        return None
    if config.recompute_granularity == "full":
        return block
    if not set(config.recompute_modules or ()) - {"core_attn"}:
        return None
    # Transformer Engine refuses to capture a layer that has a hook.
    return first if getattr(config, "cuda_graph_impl", "none") == "none" else block


def _need_a_gradient(context: Context, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    import torch

    given = args[0] if args else kwargs.get(_INPUT)
    if not (module.training and torch.is_grad_enabled() and torch.is_tensor(given)):
        return None
    if given.requires_grad or not given.is_floating_point():
        return None
    context.changed_in(module, "recomputed behind a frozen input", module.parameters())
    needy = given.detach().requires_grad_()
    return ((needy, *args[1:]), kwargs) if args else (args, {**kwargs, _INPUT: needy})


PATCH = Patch(
    name="recompute_frozen_input",
    fault="Recomputed layers get no gradient",
    trigger="Activation recomputation with a frozen embedding, as under LoRA with a trained head",
    symptom=Symptom(("direction", "factor"), needs=("recomputing",)),
    harm=Harm.WRONG_GRADIENTS,
    upstream=("https://github.com/NVIDIA-NeMo/Megatron-Bridge/issues/5586",),
    package="megatron-core",
    affected=Releases("0.16.0", "0.21.0"),
    idempotent=True,
    modules=(_MODULE,),
    probe=_probe,
    fix_model=_fix_model,
)
