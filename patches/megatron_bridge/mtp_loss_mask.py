"""Give the model the loss mask, so that multi-token prediction learns only from the targets.

Megatron-Bridge's `gpt_step` masks the main loss after the forward pass. The MTP loss is taken
inside it, and without a mask counts prompts and padding too.
"""

from typing import Any

from mcore_gradfix.patching import (
    Context,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    arguments,
    call_with,
    overridden,
    target,
)

_MODULE, _OWN_READER = "megatron.bridge.training.gpt_step", "_get_batch_fn"
_MASK_IN_A_BATCH = 2


def _forward_step(context: Context, wrapped: Any, *args: Any, **kwargs: Any) -> Any:
    from megatron.core.utils import get_model_config

    given = arguments(wrapped, *args, **kwargs)
    if not getattr(get_model_config(model := given["model"]), "mtp_num_layers", None):
        return wrapped(*args, **kwargs)
    read, masks = given.get(_OWN_READER) or target(_MODULE, "get_batch"), [None]

    def read_and_keep(*args: Any, **kwargs: Any) -> Any:
        masks.append((batch := read(*args, **kwargs))[_MASK_IN_A_BATCH])
        return batch

    def with_the_mask(_: Any, args: Any, inputs: dict[str, Any]) -> Any:
        if masks[-1] is None or inputs.get("loss_mask") is not None:
            return None
        context.note("the MTP loss is masked as the main loss is", log=True)
        return args, {**inputs, "loss_mask": masks[-1]}

    own_reader = {_OWN_READER: read_and_keep} if given.get(_OWN_READER) else {}
    with (
        overridden(target(_MODULE, ""), "get_batch", read_and_keep),
        model.register_forward_pre_hook(with_the_mask, with_kwargs=True),
    ):
        return call_with(wrapped, own_reader, *args, **kwargs)


PATCH = Patch(
    name="mtp_loss_mask",
    fault="The MTP loss counts prompts and padding",
    trigger="Megatron-Bridge's `gpt_step` with multi-token prediction and a loss mask",
    symptom=Symptom(("direction",), needs=("MTP",)),
    harm=Harm.WRONG_GRADIENTS,
    upstream=("https://github.com/NVIDIA-NeMo/Megatron-Bridge/issues/6103",),
    package="megatron-bridge",
    affected=Releases("0.3.1", "0.6.2"),
    idempotent=True,
    hooks=(Hook(_MODULE, "_forward_step_common", _forward_step, takes=("data_iterator", "model")),),
)
