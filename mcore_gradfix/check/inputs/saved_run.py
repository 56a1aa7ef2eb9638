"""The `args.json` that ms-swift saves with a run."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import CheckError
from .files import read_settings
from .layout import AXES

FILE = "args.json"


@dataclass(frozen=True)
class SavedRun:
    path: Path
    values: Mapping[str, Any]
    """By the names of today's flags, and spelled as those take them."""

    @classmethod
    def read(cls, name: str | Path) -> "SavedRun":
        """From the file or its folder."""
        values = read_settings(path := _file(name))
        if backend := values.get("attention_backend"):  # such as "<AttnBackend.flash: 1>"
            values["attention_backend"] = str(backend).rpartition(".")[2].partition(":")[0]
        if values.get("recompute_granularity", "") is None:
            values["recompute_granularity"] = "none"
        # `train_type` was its name before ms-swift 4.
        values["tuner_type"] = values.get("tuner_type") or values.get("train_type")
        return cls(path, values)

    def get(self, key: str, *types: type) -> Any:
        value = self.values.get(key)
        is_fine = type(value) in types and (
            not isinstance(value, list) or all(isinstance(item, str) for item in value)
        )
        if value is not None and not is_fine:
            expected = " or ".join(t.__name__ for t in types)
            raise CheckError(f"{key} in {str(self.path)!r} must be {expected}, not {value!r:.60}")
        return value

    @property
    def is_of_megatron(self) -> bool:
        return AXES["tp"] in self.values

    @property
    def model(self) -> str | None:
        """It may have been on another machine, but a checkpoint has a copy of its config."""
        named = self.get("model", str)
        places = filter(None, (self.get("model_dir", str), named, str(self.path.parent)))
        here = (each for each in places if os.path.isfile(os.path.join(each, "config.json")))
        return next(here, named or None)


def is_saved_run(content: Mapping[str, Any]) -> bool:
    """Whether it is an `args.json`, not a model's config or one that a person wrote for a job."""
    return "swift_version" in content or (AXES["tp"] in content and "model_dir" in content)


def saved_run_among(flags: Mapping[str, Any]) -> tuple[SavedRun | None, dict[str, Any]]:
    """That of `--from-args`, or one in MODEL's place; and the other flags."""
    others = {**flags}
    if "from_args" in others:
        return SavedRun.read(others.pop("from_args")), others
    name = others.get("model")
    if not name or not os.path.isfile(_file(name)):
        return None, others
    if os.path.exists(os.path.expanduser(os.path.join(name, "config.json"))):
        return None, others  # a folder with a config is a model, whatever else it holds
    run = SavedRun.read(name)
    if run.is_of_megatron:
        is_a_run = is_saved_run(run.values) or run.path.name == FILE
    else:
        is_a_run = (
            is_saved_run(run.values) and not run.path.with_name("adapter_config.json").exists()
        )
    if is_a_run:
        del others["model"]
    return run if is_a_run else None, others


def _file(name: str | Path) -> Path:
    path = Path(os.path.expanduser(name))
    return path / FILE if os.path.isdir(path) else path
