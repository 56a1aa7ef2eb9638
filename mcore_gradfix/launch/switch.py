"""Do what the variables ask for, in a process whose script does not call `apply()`."""

import atexit
import os
import sys
from types import ModuleType

from .. import State, apply, status
from ..patching import variables
from ..patching.context import logger, own_rank
from ..patching.variables import SWITCH, variable_for

_FRAMEWORKS = ("megatron.core", "deepspeed")
_DEEPSPEEDS_LAUNCHER = "deepspeed.launcher.runner"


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

    register_post_import_hook(_export_variables, _DEEPSPEEDS_LAUNCHER)
    atexit.register(_tell_if_unheeded)


def _export_variables(runner: ModuleType) -> None:
    """`deepspeed --hostfile` sends only the variables that start with one of these."""
    vars(runner).get("EXPORT_ENVS", []).append(SWITCH)


def _tell_if_unheeded() -> None:
    is_a_rank = "RANK" in os.environ and any(name in sys.modules for name in _FRAMEWORKS)
    unheeded = [name for name in variables.set_variables() if name != variables.ON_CPU]
    if not is_a_rank or not unheeded or own_rank() or SWITCH in unheeded:
        return
    if all(each.why == "not applied" and each.state is State.OFF for each in status().values()):
        logger.warning(
            "WARNING: %s had no effect, and the job ran unpatched: set %s=1, or call apply()",
            ", ".join(unheeded),
            SWITCH,
        )
