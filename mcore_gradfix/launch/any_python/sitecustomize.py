"""Start the patches in a Python that lacks our `.pth` file, or keep it from training unpatched.

Any Python that the command starts runs this, so it uses only what every Python 3 has.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_FRAMEWORKS = ("torch", "megatron", "deepspeed")


def _refuse(why: BaseException) -> None:
    sys.stderr.write(
        "[mcore_gradfix] %s would run unpatched: %s. Install mcore-gradfix in its environment\n"  # noqa: UP031
        % (sys.executable, why)
    )
    sys.stderr.flush()
    os._exit(2)


class _RefuseToTrain:
    """A launcher or a helper, such as conda, may well live in another environment."""

    def __init__(self, why: BaseException) -> None:
        self._why = why

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in _FRAMEWORKS:
            _refuse(self._why)


def _start() -> None:
    try:
        importlib.import_module("mcore_gradfix.launch.startup")
    except SystemExit:
        os._exit(2)
    except Exception as error:
        sys.meta_path.insert(0, _RefuseToTrain(error))


def _run_the_one_that_this_hides() -> None:
    folders = [folder for folder in sys.path if not _is_like_ours(folder)]
    spec = importlib.machinery.PathFinder.find_spec(__name__, folders)
    if spec and spec.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _is_like_ours(folder: str) -> bool:
    """One `run` may start another, from a second install."""
    return os.path.abspath(folder).split(os.sep)[-3:] == _HERE.split(os.sep)[-3:]


if __name__ == "sitecustomize":
    _start()
    _run_the_one_that_this_hides()
