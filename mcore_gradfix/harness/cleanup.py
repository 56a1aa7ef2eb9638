"""Leave no file and no process behind, however a command ends."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator

_SET_PARENT_DEATH_SIGNAL = 1  # Linux's PR_SET_PDEATHSIG
_ENDINGS = (signal.SIGTERM, signal.SIGHUP)
# It waits for the end of its input, which comes when we and our ranks have gone, even if killed.
_SWEEPER = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1], ignore_errors=True)"


def end_with_the_parent() -> None:
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


@contextlib.contextmanager
def scratch_folder() -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="mcore-gradfix-", ignore_cleanup_errors=True) as folder:
        sweeper = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _SWEEPER, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            yield folder
        finally:
            sweeper.kill()
            sweeper.communicate()


@contextlib.contextmanager
def leaving_nothing() -> Iterator[None]:
    """For a process that is the command's own: what the libraries put in `TMPDIR` goes too."""
    with contextlib.ExitStack() as stack:
        for number in _ENDINGS:  # they then unwind like Ctrl-C, unless `nohup` has them ignored
            if (before := signal.getsignal(number)) is not signal.SIG_IGN:
                signal.signal(number, signal.default_int_handler)
                stack.callback(signal.signal, number, before)
        folder = stack.enter_context(scratch_folder())
        stack.callback(_set_temporary_folder, os.environ.get("TMPDIR"))
        _set_temporary_folder(folder)
        yield


def _set_temporary_folder(folder: str | None) -> None:
    tempfile.tempdir = None  # it looks at the variable again
    if folder is None:
        del os.environ["TMPDIR"]
    else:
        os.environ["TMPDIR"] = folder
