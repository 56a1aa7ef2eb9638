"""Whether some engine's `backward` is running. Autograd's threads ask, and so do other engines."""

import contextlib
from collections.abc import Iterator

_calls: list[None] = []


@contextlib.contextmanager
def engine_backward() -> Iterator[None]:
    _calls.append(None)
    try:
        yield
    finally:
        _calls.pop()


def is_in_engine_backward() -> bool:
    return bool(_calls)
