"""`mcore-gradfix run`: become a command, with the variables set."""

import os
import signal
import site
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from .. import apply
from .variables import SWITCH, read_arguments, variable_for

_NOT_EXECUTABLE, _NOT_FOUND = 126, 127  # as a shell has it


def become(command: Sequence[str], options: Mapping[str, str]) -> int:
    """Replacing this process keeps the command's signals and exit code. Returns only on failure.

    Raises:
        ValueError: An option is wrong, or the variables would have no effect.
    """
    environment = {**os.environ, SWITCH: "1"}
    environment.update({variable_for(name): value for name, value in options.items()})
    apply(**read_arguments(environment))  # to fail once, and not in every rank
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    if not any(Path(folder, "mcore_gradfix.pth").exists() for folder in folders):
        raise ValueError(
            "mcore_gradfix.pth is not in site-packages, so the command would run unpatched; "
            "install mcore-gradfix with a plain `pip install`, not --editable or --target"
        )
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        print(f"mcore-gradfix: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
