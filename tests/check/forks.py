"""A process of its own for a test, without the cost of a new interpreter."""

import contextlib
import multiprocessing
import signal
import sys


@contextlib.contextmanager
def forked(main):
    """Yields the process. Its exit code is what `main` returns."""

    def as_on_a_terminal():
        # A shell that starts the tests in the background has them ignore Ctrl-C.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.exit(main())

    process = multiprocessing.get_context("fork").Process(target=as_on_a_terminal)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()
