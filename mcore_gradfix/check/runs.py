"""Keep a run quiet and within its limits, and turn a crash into one clear message."""

import contextlib
import importlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from ..compare.errors import CannotJudge
from ..cpu.rank_error import Frame, RankError, Stack
from ..harness.output import silence
from ..harness.runs import Patches, run_patched
from .errors import CheckError
from .options import BaseOptions

T = TypeVar("T")

_MAX_CAUSE = 400
_IDLE_SECONDS = 8.0
_LAZY_LIBRARIES = (
    *("transformers", "torch", "torchvision", "swift", "datasets", "pyarrow", "pandas"),
    *("accelerate", "peft", "trl", "llamafactory", "sentence_transformers", "deepspeed"),
    *("megatron", "transformer_engine", "emerging_optimizers"),
)


class RunCrashed(CheckError):
    ranks = 1


@contextlib.contextmanager
def explaining(title: str, ranks: int, options: BaseOptions) -> Iterator[dict[str, Any]]:
    """Yields the limits for the run."""
    try:
        with silence(not options.verbose):
            idle = _IDLE_SECONDS if ranks > 1 else None  # one rank may be downloading
            yield {"timeout": options.timeout, "idle": idle}
    except CannotJudge as refusal:
        raise CheckError(str(refusal)) from None
    except RankError as error:
        if isinstance(raised := error.exception, CheckError | CannotJudge):
            raise CheckError(_on_one_line(raised), str(error)) from None
        crash = RunCrashed(f"{title} failed: {cause_of(error)}", str(error))
        crash.ranks = ranks
        raise crash from None


def alone(title: str, work: Callable[[], T], options: BaseOptions, patches: Patches = None) -> T:
    """In a process of its own, which has a time limit, and whose threads no rank inherits."""
    with explaining(title, 1, options) as limits:
        return run_patched(work, 1, patches, **limits)[0]


def import_for_later_ranks(modules: Iterable[str]) -> None:
    """Once here, what the libraries import only when it is used, and so again in every run."""
    for name in modules:
        if name.partition(".")[0] in _LAZY_LIBRARIES and name not in sys.modules:
            with contextlib.suppress(Exception):  # a rank will then say why
                importlib.import_module(name)


def _on_one_line(text: object) -> str:
    return " ".join(str(text).split())


def cause_of(error: RankError) -> str:
    blamed = {rank: _to_blame(stack) for rank, stack in error.stacks.items()}
    if error.raised:
        (frame,) = blamed.values()
        place = "/".join(frame.file.split(os.sep)[-3:])
        return f"{_on_one_line(error.raised)[:_MAX_CAUSE]} ({place}:{frame.line})"
    places = ", ".join(f"rank {rank} in {frame.function}" for rank, frame in blamed.items())
    return f"{error.summary} ({places})" if places else error.summary


def _to_blame(stack: Stack) -> Frame:
    return next((frame for frame in reversed(stack) if not _passes_on(frame)), stack[0])


def _passes_on(frame: Frame) -> bool:
    """Whether it hands a call on as it came, so that the fault is its caller's."""
    package = frame.module.partition(".")[0]
    is_device = package == "torch" or frame.module == "mcore_gradfix.cpu.device"
    return is_device or (package == "mcore_gradfix" and frame.forwards)
