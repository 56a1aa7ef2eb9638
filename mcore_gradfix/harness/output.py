"""Keep what the frameworks print out of a report."""

import contextlib
import os
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def silence(errors_too: bool) -> Iterator[None]:
    """The frameworks print to standard output, where the report goes, and some do so from C."""
    _flush()
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        with open(os.devnull, "w") as nowhere:
            if errors_too:
                os.dup2(nowhere.fileno(), 2)
            os.dup2(2, 1)
            # Under pytest or in a notebook, these are not the descriptors.
            stream = nowhere if errors_too else sys.stderr
            with contextlib.redirect_stdout(stream), contextlib.redirect_stderr(stream):
                yield
    finally:
        _flush()
        for descriptor, copy in saved.items():
            os.dup2(copy, descriptor)
            os.close(copy)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
