"""Load drawn weights through mcore-bridge's own loader, as ms-swift loads the job's."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from mcore_bridge import GPTBridge
from torch import Tensor

from ....harness.weights import load_shards, parameters_by_global_name, random_weights, shards_of

_BEFORE, _AFTER = "before loading/", "after loading/"


def load_nothing(
    self: Any, mg_models: Any, hf_model_dir: Any, peft_format: Any = False, *_: Any, **__: Any
) -> None:
    """The patches know that method by these names."""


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
            self.save_weights(mg_models, str(folder))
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
