"""Do what the variables ask for, in a process whose script does not call `apply()`."""

import atexit
import functools
import os
import sys
from types import ModuleType

from .. import State, apply, status
from ..frameworks import discover
from ..patching import variables
from ..patching.context import logger, own_rank
from ..patching.variables import SWITCH, variable_for


def apply_or_exit(if_unset: bool) -> None:
    """Exits on any error: `site` and verl swallow exceptions, and the job would run unpatched."""
    try:
        variables.is_on_cpu()  # to refuse a mistyped value
        if variables.asks_for_patches() or (if_unset and variables.switch() is None):
            apply(**variables.read_arguments(os.environ))
        elif os.environ.get(variable_for("record"), "").strip():
            variables.read_arguments(os.environ)
            apply(only=(), enable=(), sync={}, guard="off")
    except Exception as error:
        print(f"[mcore_gradfix] cannot apply the {SWITCH} variables: {error}", file=sys.stderr)
        sys.stderr.flush()
        raise SystemExit(2) from error


def follow_the_job() -> None:
    """Have the variables reach other hosts, and tell of those that nothing has heeded."""
    from wrapt import register_post_import_hook

    for module, name in filter(None, (each.exported_variables for each in discover())):
        register_post_import_hook(functools.partial(_export_variables, name), module)
    atexit.register(_tell_if_unheeded)


def _export_variables(name: str, launcher: ModuleType) -> None:
    vars(launcher).get(name, []).append(SWITCH)


def _tell_if_unheeded() -> None:
    modules = (module for each in discover() for module in each.packages.values())
    is_a_rank = "RANK" in os.environ and any(module in sys.modules for module in modules)
    unheeded = [name for name in variables.set_variables() if name != variables.ON_CPU]
    if not is_a_rank or not unheeded or own_rank() or SWITCH in unheeded:
        return
    if all(each.why == "not applied" and each.state is State.OFF for each in status().values()):
        logger.warning(
            "WARNING: %s had no effect, and the job ran unpatched: set %s=1, or call apply()",
            ", ".join(unheeded),
            SWITCH,
        )
