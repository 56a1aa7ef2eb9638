"""Say on standard error how far a command has come."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator

_CLEAR_LINE = "\r\033[K"


@contextlib.contextmanager
def progress_line(verbose: bool, in_a_log: bool) -> Iterator[Callable[[str], None]]:
    """On a terminal it is one line. Anywhere else it is a line each time, or nothing."""
    on_terminal = os.isatty(2) and not verbose
    if not on_terminal and not in_a_log:
        yield lambda _: None
        return
    before, after = (_CLEAR_LINE, "") if on_terminal else ("", "\n")
    start = time.monotonic()
    # A descriptor of its own, because standard error is silenced while ranks run.
    with os.fdopen(os.dup(2), "w") as terminal:

        def show(text: str) -> None:
            seconds = time.monotonic() - start
            print(f"{before}[{seconds:3.0f} s] {text} ...", end=after, file=terminal, flush=True)

        try:
            yield show
        finally:
            with contextlib.suppress(OSError):  # the terminal may have hung up
                terminal.write(before)
                terminal.flush()
