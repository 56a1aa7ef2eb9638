"""Load and export the dense MLP layers of Nemotron-H, which are `-` in its pattern.

mcore-bridge converts only the other kinds of layer. So these start from whatever was in memory, and
are missing from the exported model.

To see it, run `mcore-gradfix check --against transformers --unpatched` on Nemotron-H-8B's config.
"""

from typing import Any

from mcore_gradfix.patching import Context, Harm, Hook, Patch, Releases, arguments

from ._loading import loaded_before

_NORM = "mlp.linear_fc1.layer_norm_weight"


def _convert(context: Context, wrapped: Any, bridge: Any, *args: Any, **kwargs: Any) -> Any:
    given, tensors = arguments(wrapped, bridge, *args, **kwargs), wrapped(bridge, *args, **kwargs)
    layer, number, is_loading = given["mg_layer"], given["layer_idx"], given["to_mcore"]
    if bridge._get_layer_type(number) == "mlp":  # converting twice does no harm
        prefix = f"{bridge.hf_mlp_prefix}."
        tensors.update(
            bridge._set_mlp_state(layer and layer.mlp, tensors, prefix, number, is_loading)
        )
        bridge._set_state_dict(layer, _NORM, tensors, bridge.hf_input_layernorm_key, is_loading)
        context.note("converted the dense MLP layers (were left out)", log=True)
    return tensors


def _catch_up(context: Context) -> None:
    for _, tensors in loaded_before("nemotron_h"):
        if any(name.endswith(".mixer.up_proj.weight") for name in tensors):
            context.too_late("the dense MLP layers were not loaded", before="the model is loaded")


PATCH = Patch(
    name="nemotron_dense_mlp",
    fault="The weights of dense MLP layers are neither loaded nor exported, on any layout",
    trigger="Nemotron-H with dense MLP layers",
    harm=Harm.WRONG_GRADIENTS,
    upstream=(),
    package="mcore-bridge",
    affected=Releases("1.6.3", "1.8.0"),
    idempotent=True,
    found_by_feature=True,
    hooks=(
        Hook(
            "mcore_bridge.model.gpts.nemotron_h",
            "NemotronHBridge._set_layer_mlp",
            _convert,
            takes=("mg_layer", "layer_idx", "to_mcore"),
        ),
    ),
    catch_up=_catch_up,
)
