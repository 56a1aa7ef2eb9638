"""Under AutoTP, orthogonalise each whole matrix, and not each rank's shard of it.

The ranks gather a matrix's gradient and momentum, and each keeps its part of the result. A fused
layer's rows come in another order than the checkpoint's, which Muon does not depend on. Weights
under `per_head_muon` need nothing, since a shard holds whole heads.

The job stops before 0.19.8, and if the shards are uneven or several ranks hold the same heads.
"""

from typing import Any

from mcore_gradfix.frameworks.deepspeed import autotp_group, is_shard
from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    arguments,
    call_with,
    defined,
    faulty,
    parameter_names,
    require_as_measured,
)

from ._engine import NEWEST, UPSTREAM
from ._muon import FIRST, KERNEL_MODULE, UPGRADE, matrices

_UPDATE, _HEADS = "muon_update", "muon_num_heads"
_AFFECTED = Releases(FIRST, NEWEST)
_MEASURED = (
    "0a0c3cc438 0a0c3cc438-2f4b7f 209ffe089d-2f4b7f 801e4af1e6-2f4b7f f26c04e506-2f4b7f "
    "e6c015c1ad-2f4b7f 1034ab1903-2f4b7f"
)


class _Shard(int):
    """In place of a weight's number of heads, which is all that its update is told of it.

    It is 1, the whole matrix, to code that does not know it.
    """

    shape: tuple[int, ...]
    dim: int
    group: Any


def _examine() -> Examination:
    require_as_measured(KERNEL_MODULE, {_UPDATE: _MEASURED})
    return faulty("Muon's update knows nothing of TP")


def _update(context: Context, wrapped: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(shard := kwargs.get("num_heads"), _Shard):
        return wrapped(*args, **kwargs)
    kwargs["num_heads"] = None
    given = arguments(wrapped, *args, **kwargs)
    if tuple(given["grad"].shape) != shard.shape:  # the caller has gathered it
        return wrapped(*args, **kwargs)
    wholes = {name: _gathered(given[name], shard) for name in ("grad", "momentum")}
    update, width = call_with(wrapped, wholes, *args, **kwargs), shard.shape[shard.dim]
    own = shard.dim, shard.group.rank() * width, width
    given["momentum"].copy_(wholes["momentum"].narrow(*own))
    return update.narrow(*own).contiguous()


def _gathered(part: Any, shard: _Shard) -> Any:
    import torch

    parts = part.new_empty((shard.group.size(), *part.shape))
    torch.distributed.all_gather([*parts], part.contiguous(), group=shard.group)
    return torch.cat([*parts], shard.dim)


def _fix_model(context: Context, engine: Any) -> None:
    if not (weights := matrices(engine)) or (group := autotp_group(engine)) is None:
        return
    split = [each for each in weights if is_shard(each) and getattr(each, _HEADS, None) is None]
    if not split:
        return
    shards = [_shard_of(each, group) for each in split]
    if "num_heads" not in parameter_names(defined(KERNEL_MODULE, _UPDATE)):
        context.stop(f"Muon orthogonalises each TP shard alone. {UPGRADE}, where we mend that")
    elif None in shards or vars(engine).get("_replicated_kv_reducers"):
        context.stop(
            "Muon orthogonalises each TP shard alone, and these shards are not equal parts of a "
            "matrix. Choose an autotp_size that divides the key-value heads and the widths"
        )
    else:
        masters = _masters(engine.optimizer)
        for weight, shard in zip(split, shards, strict=True):
            setattr(masters.get(weight, weight), _HEADS, shard)
        context.changed_in(engine, "orthogonalised as whole matrices over TP", split)


def _shard_of(weight: Any, group: Any) -> _Shard | None:
    """ZeRO gives the ranks of a TP group the same matrices only if their shards are alike."""
    layout = getattr(weight, "ds_autotp_universal_checkpoint_meta", None) or {}
    shard = _Shard(1)
    shard.shape, shard.group = tuple(getattr(weight, "ds_shape", weight.shape)), group
    shard.dim, whole = layout.get("partition_dim", -1), layout.get("original_shape") or ()
    if shard.dim not in (0, 1) or len(shard.shape) != 2 or len(whole) != 2:
        return None
    sizes = layout.get("partition_sizes") or ()
    is_even = len({*sizes}) <= 1 and shard.shape[shard.dim] * group.size() == whole[shard.dim]
    return shard if is_even else None


def _masters(optimizer: Any) -> dict[Any, Any]:
    """Without ZeRO, Muon updates fp32 copies of 16-bit weights."""
    groups = zip(
        *(vars(optimizer).get(n, ()) for n in ("fp16_groups", "fp32_groups")), strict=False
    )
    return {low: master for pair in groups for low, master in zip(*pair, strict=True)}


PATCH = Patch(
    name="muon_autotp",
    fault="Muon orthogonalises each TP shard alone, so the update is another one",
    trigger="Muon with AutoTP",
    harm=Harm.WRONG_UPDATE,
    upstream=(f"{UPSTREAM}/issues/8437",),
    package="deepspeed",
    affected=_AFFECTED,
    examine=_examine,
    hooks=tuple(
        Hook(module, _UPDATE, _update, takes=("grad", "momentum"), releases=releases)
        for module, releases in (
            (KERNEL_MODULE, _AFFECTED),
            ("deepspeed.runtime.zero.muon.muon_optimizer", Releases("0.19.7", NEWEST)),
        )
    ),
    fix_model=_fix_model,
)
