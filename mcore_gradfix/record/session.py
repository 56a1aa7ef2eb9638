"""`apply(record=...)`: the recording of this process, which outlasts later calls of `apply()`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..patching import Patch, PatchStatus
from ..patching.engine import Engine

if TYPE_CHECKING:
    from .recorder import Recorder


class Session:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._recorder: Recorder | None = None

    def start(self, **given: Any) -> None:
        """Gets the arguments of `apply()` whose names start with "record"."""
        if (folder := given.pop("record", None)) is None:
            if given:
                raise ValueError(f"{next(iter(given))} needs record, the folder to write to")
            return
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
            raise TypeError(f"record must be the path of a folder, not {folder!r}")
        steps, first = (
            _count(name, given.get(name, 1)) for name in ("record_steps", "record_from")
        )
        if not isinstance(disturbs := given.get("record_noise", False), bool):
            raise TypeError(f"record_noise must be True or False, not {disturbs!r}")

        from .file import NOISE_FLOOR  # only now, since few jobs are recorded
        from .recorder import Recorder, Request

        path = Path(folder).expanduser().absolute() / (NOISE_FLOOR if disturbs else "")
        if present := self._recorder:
            if present.request.folder == path:
                return  # a launcher's plugin calls `apply()` again
            present.guarded(present.forgo_extra_steps)()
            if present.is_on:
                other = present.request.folder
                present.context.warn(f"not recording to {path}, while recording to {other}")
                return
        request = Request(path, steps, first, disturbs)
        self._recorder = recorder = Recorder(request, self._engine.frameworks, self._survey)
        from wrapt import register_post_import_hook

        register_post_import_hook(recorder.guarded(lambda _: _follow(recorder)), "torch")

    def _survey(self) -> list[tuple[Patch, PatchStatus]]:
        return [(self._engine.patches[name], each) for name, each in self._engine.status().items()]


def _follow(recorder: Recorder) -> None:
    from .optimizers import follow_the_job  # it imports torch

    follow_the_job(recorder)


def _count(name: str, value: object) -> int:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    return value
