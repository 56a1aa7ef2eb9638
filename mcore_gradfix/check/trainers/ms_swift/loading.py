"""Load drawn weights through mcore-bridge's own loader, as ms-swift loads the job's."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from mcore_bridge import GPTBridge
from torch import Tensor

from ....harness.weights import load_shards, parameters_by_global_name, random_weights, shards_of

_BEFORE, _AFTER = "before loading/", "after loading/"


def load_nothing(
    self: Any, mg_models: Any, hf_model_dir: Any, peft_format: Any = False, *_: Any, **__: Any
) -> None:
    """The patches know that method by these names."""


def _save(bridge: Any, mg_models: Any, folder: Path) -> None:
    """With copies, as off a device: safetensors refuses one tensor under two names, as in MTP."""
    export = bridge.export_weights

    def copies(*args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
        return ((name, each.clone()) for name, each in export(*args, **kwargs))

    with mock.patch.object(bridge, "export_weights", copies):
        bridge.save_weights(mg_models, str(folder))


def load_once(
    load: Callable[..., None], folder: Path, wholes: dict[str, Tensor], found: dict[str, Tensor]
) -> None:
    """One rank, which has no `wholes` yet, writes the checkpoint and adds to them what it loads.

    The others fill `found` as `Trajectory.loaded`. Later models, such as a teacher, load nothing.
    """

    def under(prefix: str) -> dict[str, Tensor]:
        return {n.removeprefix(prefix): w for n, w in wholes.items() if n.startswith(prefix)}

    def load_ours(
        self: Any, mg_models: Any, hf_model_dir: Any, peft_format: Any = False, *_: Any, **__: Any
    ) -> None:
        GPTBridge.load_weights = load_nothing
        if is_first := not wholes:
            load_shards(mg_models, random_weights(mg_models, salt="saved"))
            _save(self, mg_models, folder)
            wholes.update({_BEFORE + n: w for n, w in random_weights(mg_models).items()})
        load_shards(mg_models, under(_BEFORE))
        load(self, mg_models, str(folder))
        if is_first:
            loaded = parameters_by_global_name(mg_models).items()
            wholes.update({_AFTER + n: p.detach().to("cpu", copy=True) for n, p in loaded})
            return
        for name, parameter, part in shards_of(mg_models, under(_AFTER)):
            found[name] = torch.stack([parameter.detach().cpu(), part])

    GPTBridge.load_weights = load_ours
