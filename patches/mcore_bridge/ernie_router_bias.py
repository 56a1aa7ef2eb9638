"""Load ERNIE 4.5's router bias, choose each token's experts with it, and export it again.

Megatron has a bias only for sigmoid routers, and ERNIE's is a softmax. So the job trains the model
with a bias of zero, and exports it without one. The bias is not trained, as in transformers.

Megatron's own checkpoints keep it beside their tensors, so they load without the patch too. One
that was written without the patch has no bias, and goes on as it was saved.

To see it, run `mcore-gradfix check --against transformers` on ERNIE-4.5-21B-A3B's config.
"""

import functools
import re
import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from mcore_gradfix.frameworks.megatron import checkpoints
from mcore_gradfix.patching import (
    Context,
    Harm,
    Hook,
    Patch,
    Releases,
    arguments,
    call_with,
    live_instances,
    overridden,
    target,
)

from . import _loading

_TYPE = "ernie4_5_moe"
_BIAS = re.compile(
    r"(?:model\.)?layers\.(\d+)\.mlp\.(?:gate\.)?moe_statics\.e_score_correction_bias"
)
_ROUTER, _CHOOSE = "megatron.core.transformer.moe.router", "topk_routing_with_score_function"
_MODEL = "mcore_bridge.model.gpt_model"
_OURS = "mcore_gradfix_router_biases"  # on a bridge: by layer, the name and the values
_models: weakref.WeakSet[Any] = weakref.WeakSet()


def _biases(bridge: Any) -> dict[int, tuple[str, list[float]]]:
    """Every rank has all the layers', so that no export or checkpoint needs a collective."""
    return getattr(bridge, _OURS, {})


def _read(context: Context, bridge: Any, tensors: Mapping[str, Any]) -> None:
    if bridge.config.moe_router_enable_expert_bias:
        return
    names = {int(found[1]): name for name in tensors if (found := _BIAS.fullmatch(name))}
    biases = {n: (name, tensors[name].load().flatten().tolist()) for n, name in names.items()}
    setattr(bridge, _OURS, biases)
    if any(any(values) for _, values in biases.values()):
        context.note("chose experts with the checkpoint's router bias (was dropped)", log=True)


def _convert(context: Context, wrapped: Any, bridge: Any, *args: Any, **kwargs: Any) -> Any:
    if bridge.model_type != _TYPE or bridge._peft_format:
        return wrapped(bridge, *args, **kwargs)
    given = arguments(wrapped, bridge, *args, **kwargs)
    if not given["to_mcore"]:
        return _with_the_biases(bridge, wrapped(bridge, *args, **kwargs))
    tensors, taken = given["hf_state_dict"], []

    def take(name: str) -> Any:
        taken.append(name)
        return tensors[name].load()

    def loading() -> Iterator[Any]:
        """A release that takes the bias itself is left to use it."""
        watched = {
            name: type(lazy)(loader=functools.partial(take, name))
            for name, lazy in tensors.items()
            if _BIAS.fullmatch(name)
        }
        changes = {"hf_state_dict": {**tensors, **watched}}
        yield from call_with(wrapped, changes, bridge, *args, **kwargs)
        if not taken:
            _read(context, bridge, tensors)

    return loading()


def _with_the_biases(bridge: Any, exported: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    import torch

    names = set()
    for name, tensor in exported:
        names.add(name)
        yield name, tensor
    device = bridge._target_device or torch.cuda.current_device()
    for name, values in _biases(bridge).values():
        if name not in names:
            yield name, torch.tensor([values], dtype=torch.float32, device=device)


def _route(_: Context, wrapped: Any, router: Any, /, *args: Any, **kwargs: Any) -> Any:
    biases = _biases(getattr(router.config, "bridge", None))
    has_its_own = getattr(router, "expert_bias", None) is not None
    if not biases or has_its_own or getattr(router, "is_mtp_layer", False):
        return wrapped(router, *args, **kwargs)
    values = biases.get(router.layer_number - 1, ("", []))[1]
    replay = getattr(getattr(router, "router_replay", None), "router_replay_action", None)
    if not any(values) or "REPLAY" in getattr(replay, "name", ""):
        return wrapped(router, *args, **kwargs)
    module = sys.modules[_ROUTER]
    choose = getattr(module, _CHOOSE)

    def among_the_chosen(logits: Any, topk: int, *args: Any, **kwargs: Any) -> Any:
        import torch

        scores = logits.detach().float().softmax(-1) + _on_device(tuple(values), logits.device)
        left_out = torch.ones_like(logits, dtype=torch.bool).scatter(1, scores.topk(topk)[1], False)
        # Upstream then takes the softmax over those, which is ERNIE's weight for each.
        return choose(
            logits.masked_fill(left_out, torch.finfo(logits.dtype).min / 2), topk, *args, **kwargs
        )

    with overridden(module, _CHOOSE, among_the_chosen):
        return wrapped(router, *args, **kwargs)


@functools.lru_cache(maxsize=1024)
def _on_device(values: tuple[float, ...], device: Any) -> Any:
    import torch

    return torch.tensor(values, dtype=torch.float32, device=device)


def _on_build(_: Context, wrapped: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    wrapped(model, *args, **kwargs)
    _follow(model)


def _follow(model: Any) -> None:
    if getattr(model.config, "hf_model_type", None) == _TYPE:
        _models.add(model)


def _owner_of(addresses: set[int]) -> Any:
    """The bridge of the model whose weights those are. A teacher may be an ERNIE too."""
    owners = (m for m in _models if any(p.data_ptr() in addresses for p in m.parameters()))
    return next((model.config.bridge for model in owners), None)


def _to_save(request: Any) -> Any:
    biases = _models and _biases(_owner_of(checkpoints.addresses_in(request)))
    return [[layer, *bias] for layer, bias in biases.items()] if biases else None


def _on_load(context: Context, asked: set[int], _: Any, saved: Any) -> None:
    if (bridge := _owner_of(asked)) is None:
        return
    if saved:
        setattr(bridge, _OURS, {layer: (name, values) for layer, name, values in saved})
    elif not _biases(bridge):
        context.note("this checkpoint has no router bias, so the job goes on without", log=True)


def _catch_up(context: Context) -> None:
    for model in live_instances(target(_MODEL, "GPTModel")):
        _follow(model)
    for bridge, tensors in _loading.loaded_before(_TYPE):
        _read(context, bridge, tensors)


PATCH = Patch(
    name="ernie_router_bias",
    fault="The router's e_score_correction_bias is neither loaded nor exported, on any layout",
    trigger="ERNIE 4.5 MoE",
    harm=Harm.ANOTHER_START,
    upstream=(),
    package="mcore-bridge",
    affected=Releases("1.6.3", "1.8.0"),
    idempotent=True,
    hooks=(
        Hook(_loading.MODULE, "GPTBridge._convert", _convert, takes=("hf_state_dict", "to_mcore")),
        Hook(_ROUTER, "TopKRouter.routing", _route, takes=("logits",)),
        Hook(_MODEL, "GPTModel.__init__", _on_build, takes=("config",)),
        *checkpoints.keeping(_to_save, _on_load),
    ),
    catch_up=_catch_up,
)
