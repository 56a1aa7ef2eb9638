"""What went wrong on a rank, as data that can cross to the process that started it."""

import contextlib
import dis
import inspect
import pickle
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Literal


@dataclass(frozen=True)
class Frame:
    module: str
    function: str
    file: str
    line: int
    forwards: bool
    """It is in a call that ends in its own `**kwargs`, as a wrapper is."""


Stack = tuple[Frame, ...]
"""The outermost call comes first."""


@dataclass(frozen=True)
class Raised:
    """An exception. Its class may not pickle, or may be one that only the rank has imported."""

    type: str
    """As a traceback names it: with its module, unless it is built in."""
    message: str
    pickled: bytes | None

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


class RankError(RuntimeError):
    """A rank raised, died or hung. `str()` gives the summary and then the tracebacks."""

    def __init__(
        self,
        summary: str,
        details: str = "",
        *,
        kind: Literal["raised", "died", "hung"] = "raised",
        rank: int | None = None,
        raised: Raised | None = None,
        stacks: Mapping[int, Stack] | None = None,
    ) -> None:
        super().__init__(f"{summary}\n{details}" if details else summary)
        self.summary, self.kind, self.raised = summary, kind, raised
        self.rank = rank
        """The first to raise or die. A hang has none."""
        self.stacks = stacks or {}
        """By rank: where it raised, or where each that could still answer was stuck."""

    @property
    def exception(self) -> BaseException | None:
        """What the rank raised, if that pickles. Asking for it imports its class."""
        with contextlib.suppress(Exception):  # unpickling runs the class's own code
            if self.raised and self.raised.pickled:
                found: BaseException = pickle.loads(self.raised.pickled)
                return found
        return None


def error_of(rank: int, error: BaseException) -> RankError:
    """Call it on the rank."""
    pickled = None
    with contextlib.suppress(Exception):
        pickled = pickle.dumps(error)
    described, cls = traceback.TracebackException.from_exception(error), type(error)
    name = f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")
    message = "\n".join((str(described), *map(str, getattr(error, "__notes__", ()))))
    frames, entry = [], error.__traceback__
    while entry:
        frames.append(_frame(entry.tb_frame, entry.tb_lineno, entry.tb_lasti))
        entry = entry.tb_next
    return RankError(
        f"rank {rank} failed",
        "".join(described.format()),
        rank=rank,
        raised=Raised(name, message, pickled),
        stacks={rank: tuple(frames)},
    )


def stack_at(innermost: FrameType) -> Stack:
    frames = traceback.walk_stack(innermost)
    return tuple(_frame(frame, line, frame.f_lasti) for frame, line in frames)[::-1]


def _frame(frame: FrameType, line: int, offset: int) -> Frame:
    code, module = frame.f_code, str(frame.f_globals.get("__name__"))
    return Frame(module, code.co_name, code.co_filename, line, _forwards(code, offset))


def _forwards(code: CodeType, offset: int) -> bool:
    if (kwargs := inspect.getargs(code).varkw) is None:
        return False
    last = [each for each in dis.get_instructions(code) if each.offset <= offset][-3:]
    is_call = [each.opname for each in last[1:]] == ["DICT_MERGE", "CALL_FUNCTION_EX"]
    return is_call and last[0].argval == kwargs
