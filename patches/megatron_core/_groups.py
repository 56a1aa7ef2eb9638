"""The process groups that DDP will reduce over, and whether they fit the model.

Everything is read locally. A collective here would be a new way to hang.
"""

import os
from dataclasses import dataclass
from typing import Any

from mcore_gradfix.patching import Context

# By group name. Megatron sets NCCL's variable only while it creates the group.
_uses_sharp: dict[str, bool] = {}


def on_create_group(_: Context, wrapped: Any, *args: Any, **kwargs: Any) -> Any:
    group = wrapped(*args, **kwargs)
    if hasattr(group, "group_name"):  # ranks outside the group get a placeholder
        _uses_sharp[group.group_name] = os.environ.get("NCCL_COLLNET_ENABLE") == "1"
    return group


def uses_sharp(group: Any) -> bool | None:
    """`None` for a group that Megatron did not create after `apply()`."""
    return _uses_sharp.get(group.group_name)


def backends(group: Any) -> dict[str, str]:
    """The group's backend for each type of device."""
    import torch

    pairs = (
        entry.partition(":") for entry in torch.distributed.get_backend_config(group).split(",")
    )
    return {device: backend for device, _, backend in pairs}


@dataclass(frozen=True)
class Groups:
    """Named as in Megatron's `ProcessGroupCollection`. `None` is a group that was not given."""

    dp: Any
    dp_cp: Any
    expt_dp: Any
    intra_dp_cp: Any = None
    intra_expt_dp: Any = None
    inter_dist_opt: Any = None
    tp: Any = None
    cp: Any = None
    ep: Any = None
    expt_tp: Any = None

    @classmethod
    def for_ddp(cls, config: Any, ddp_config: Any, pg_collection: Any) -> "Groups":
        from megatron.core.process_groups_config import ProcessGroupCollection

        if pg_collection is None:
            found = ProcessGroupCollection.setup_process_groups_for_ddp(None, config, ddp_config)
            given = {name: found.get(f"{name}_group") for name in cls.__annotations__}
        else:
            # Megatron's own look-up would create groups here, a second time.
            given = {name: getattr(pg_collection, name, None) for name in cls.__annotations__}
        if given["dp_cp"] is None and config.context_parallel_size == 1:
            given["dp_cp"] = given["dp"]
        if ddp_config.num_distributed_optimizer_instances == 1:
            given.update(intra_dp_cp=None, intra_expt_dp=None, inter_dist_opt=None)
        return cls(**given)

    @classmethod
    def of(cls, ddp: Any) -> "Groups":
        return cls(**{name: getattr(ddp, f"{name}_group", None) for name in cls.__annotations__})

    @property
    def expt_dp_size(self) -> int:
        return 1 if self.expt_dp is None else int(self.expt_dp.size())

    def reducing(self, experts: bool) -> list[Any]:
        """The groups that gradients go through."""
        groups = [self.intra_dp_cp or self.dp_cp, self.inter_dist_opt]
        if experts:
            groups.append(self.intra_expt_dp or self.expt_dp)
        return [group for group in groups if group is not None]
