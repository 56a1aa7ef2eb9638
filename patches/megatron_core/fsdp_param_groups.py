"""Keep the optimizer's parameter groups under `fully_shard`.

It replaces them with one group of all the model's parameters, with the optimizer's defaults. So a
group's own learning rate or weight decay is lost, and a parameter that was left out is trained.

The optimizer's saved state then has your groups. To load one that was saved with a single group
through `load_state_dict`, skip this patch.
"""

import copy
from typing import Any

from mcore_gradfix.patching import Context, Harm, Hook, Patch, Releases, arguments

from ._fully_shard import MODULES, sharded_optimizers


def _shard(context: Context, wrapped: Any, *args: Any, **kwargs: Any) -> Any:
    given = arguments(wrapped, *args, **kwargs)
    module, optimizer = given["module"], given["optimizer"]
    names = {parameter: name for name, parameter in module.named_parameters()}
    wanted = [
        (_settings(group), [names[each] for each in group["params"] if each in names])
        for group in optimizer.param_groups
    ]
    result = wrapped(*args, **kwargs)
    if len(optimizer.param_groups) != 1:
        return result
    (merged,), sharded = optimizer.param_groups, dict(module.named_parameters())
    left_out = {name for name, each in sharded.items() if each.requires_grad} - {*wanted[0][1]}
    if len(wanted) == 1 and not left_out and wanted[0][0].items() <= _settings(merged).items():
        return result
    optimizer.param_groups[:] = [
        {**copy.deepcopy(_settings(merged)), **settings, "params": [sharded[n] for n in members]}
        for settings, members in wanted
    ]
    kept = {each for group in optimizer.param_groups for each in group["params"]}
    for parameter in optimizer.state.keys() - kept:
        del optimizer.state[parameter]
    context.changed("kept in their groups of the optimizer", len(kept))
    return result


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _catch_up(context: Context) -> None:
    """Merged groups leave no trace, so a job that was hit cannot be told from one that was not."""
    if any(len(each.param_groups) == 1 for each in sharded_optimizers()):
        context.give_up(
            "apply() came too late: if the optimizer had several parameter groups, `fully_shard` "
            "has merged them. Call it before `fully_shard`"
        )


PATCH = Patch(
    name="fsdp_param_groups",
    fault="Every parameter gets the optimizer's default learning rate and weight decay",
    trigger="Megatron-FSDP's `fully_shard`, with an optimizer that has parameter groups",
    harm=Harm.WRONG_UPDATE,
    upstream=(),
    package="megatron-core",
    affected=Releases("0.16.0", "0.21.0"),
    idempotent=True,
    hooks=tuple(
        Hook(module, "fully_shard", _shard, takes=("module", "optimizer")) for module in MODULES
    ),
    catch_up=_catch_up,
)
