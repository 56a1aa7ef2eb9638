"""TRL 0.26 moved some trainers to `trl.experimental`, and left subclasses that only warn."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from mcore_gradfix.patching import Context, Hook, target

SFT = "trl.trainer.sft_trainer"


def _modules(folder: str) -> tuple[str, str]:
    return f"trl.experimental.{folder}.{folder}_trainer", f"trl.trainer.{folder}_trainer"


def module_of(folder: str, method: str) -> str | None:
    """The imported one that defines `method`. The old one imports the new."""
    return next((each for each in _modules(folder) if target(each, method)), None)


def hooks_on(folder: str, method: str, wrapper: Callable[..., Any], *takes: str) -> Iterator[Hook]:
    def where_defined(module: str, context: Context, wrapped: Any, /, *args: Any, **kw: Any) -> Any:
        is_own = module == module_of(folder, method)
        return wrapper(context, wrapped, *args, **kw) if is_own else wrapped(*args, **kw)

    for each in _modules(folder):
        yield Hook(each, method, functools.partial(where_defined, each), optional=True, takes=takes)
