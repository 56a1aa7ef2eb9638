"""`apply(record=...)`: the recording of this process, which outlasts later calls of `apply()`."""

import os
from pathlib import Path

from ..patching import Patch, PatchStatus
from ..patching.engine import Engine
from .recorder import Recorder


class Session:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._recorder: Recorder | None = None

    def start(self, folder: object, steps: object) -> None:
        if folder is None:
            if steps is not None:
                raise ValueError("record_steps needs record, the folder to write to")
            return
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
            raise TypeError(f"record must be the path of a folder, not {folder!r}")
        steps = 1 if steps is None else steps
        if not isinstance(steps, int) or isinstance(steps, bool):
            raise TypeError(f"record_steps must be a number of steps, not {steps!r}")
        if steps < 1:
            raise ValueError(f"record_steps must be at least 1, not {steps}")

        path, present = Path(folder).expanduser().absolute(), self._recorder
        if present and present.folder == path:
            return  # a launcher's plugin calls `apply()` again
        if present and present.is_on:
            present.context.warn(f"not recording to {path}, while recording to {present.folder}")
            return
        self._recorder = Recorder(path, steps, self._engine.frameworks, self._survey)

    def _survey(self) -> list[tuple[Patch, PatchStatus]]:
        return [(self._engine.patches[name], each) for name, each in self._engine.status().items()]
