"""Give a check a process that has the CPU stack, without installing it in the caller's.

Installing is for good, and has to come before the frameworks are imported. So unless the caller
has done it, the check runs in a new interpreter: this module is its main program.
"""

import importlib
import os
import pickle
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .. import cpu
from ..cpu.deepspeed import hide_what_needs_a_gpu, preload_deepspeed
from ..harness import accelerator
from ..harness.output import silence
from .cleanup import end_with_the_parent, scratch_folder
from .errors import CheckError, first_line
from .options import BaseOptions
from .report import Report


def load_stack(modules: Sequence[str], verbose: bool, device: str = "cpu") -> None:
    try:
        with silence(not verbose):
            if device != "cpu":
                accelerator.use(device, modules)
            else:
                (_preload_for_deepspeed if _is_deepspeeds(modules) else cpu.preload)(*modules)
    except Exception as error:  # a broken framework can raise anything
        message = f"cannot load the training stack: {first_line(error)}"
        raise CheckError(message, traceback.format_exc()) from error


def _is_deepspeeds(stack: Sequence[str]) -> bool:
    """It has an accelerator of its own, and does without the CPU stack."""
    return stack[0] == "deepspeed"


def _preload_for_deepspeed(*modules: str) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    sys.dont_write_bytecode = True  # a training image is left as it was found
    hide_what_needs_a_gpu()
    preload_deepspeed()
    for module in modules:
        importlib.import_module(module)


def call(
    module: str,
    stack: Sequence[str],
    arguments: tuple[Any, ...],
    options: BaseOptions,
    progress: Callable[[str], None] | None = None,
) -> Report:
    """Call `module`'s `check`. Whoever follows its `progress` gives up this process to it."""
    verbose, device = options.verbose, options.device
    if progress is None and (_is_deepspeeds(stack) or device != "cpu" or not cpu.is_installed()):
        return _call_elsewhere(
            module, stack, arguments, BaseOptions(verbose=verbose, device=device)
        )
    show = progress or (lambda _: None)
    show("importing the training stack")
    name = f"{__package__}.{module}"
    load_stack((*stack, name), verbose, device)
    with silence(not verbose):
        report: Report = importlib.import_module(name).check(*arguments, show)
    return report


def _call_elsewhere(
    module: str, stack: Sequence[str], arguments: tuple[Any, ...], options: BaseOptions
) -> Report:
    try:
        pickled = pickle.dumps(arguments)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise _cannot_travel(error) from error
    with scratch_folder() as folder:
        exchange = Path(folder, "exchange")
        exchange.write_bytes(pickle.dumps((sys.path, module, stack, pickled, options)))
        command = [sys.executable, "-c", f"from {__name__} import serve; serve()", str(exchange)]
        # Interrupted, `run` kills the interpreter, and its ranks follow.
        code = subprocess.run(
            [*command, str(os.getpid())], env={**os.environ, "TMPDIR": folder}, check=False
        ).returncode
        if code:
            raise CheckError(f"the process that ran the check ended with code {code}")
        outcome: Report | CheckError = pickle.loads(exchange.read_bytes())
    if isinstance(outcome, CheckError):
        raise outcome
    return outcome


def serve() -> None:
    exchange = Path(sys.argv[1])
    end_with_the_parent()
    if os.getppid() != int(sys.argv[2]):  # it was killed before we asked
        return
    sys.path[:], module, stack, pickled, options = pickle.loads(exchange.read_bytes())
    outcome: Report | CheckError
    try:
        load_stack(stack, options.verbose, options.device)
        try:
            arguments = pickle.loads(pickled)  # imports the builder's module
        except Exception as error:
            raise _cannot_travel(error) from error
        outcome = call(module, stack, arguments, options, lambda _: None)
    except CheckError as error:
        outcome = error
    exchange.write_bytes(pickle.dumps(outcome))


def _cannot_travel(error: Exception) -> CheckError:
    return CheckError(
        f"a new interpreter cannot import the builder ({first_line(error)}). Define it at the top "
        "level of a module, or call mcore_gradfix.cpu.install() before importing Megatron"
    )
