"""Give a check a process that has the CPU stack, without installing it in the caller's.

Installing is for good, and has to come before the frameworks are imported. So unless the caller
has done it, the check runs in a new interpreter: this module is its main program.
"""

import dataclasses
import importlib
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

from .. import cpu
from ..harness import accelerator
from ..harness.cleanup import end_with_the_parent, scratch_folder
from ..harness.output import silence
from .errors import CheckError, first_line
from .report import Report
from .trainer_spec import Order


def call(order: Order, progress: Callable[[str], None] | None = None) -> Report:
    """Whoever follows the `progress` gives up this process to the check."""
    order.options.validate()
    fits_here = order.preload is cpu.preload and cpu.is_installed() and not order.directory
    with mock.patch.dict(os.environ, order.at_import) if order.at_import else nullcontext():
        if progress is None and not (fits_here and order.options.device == "cpu"):
            return _call_elsewhere(order)
        return _call_here(order, progress or (lambda _: None))


def load_stack(order: Order, *more: str) -> None:
    os.chdir(order.directory or os.curdir)
    sys.path[:0] = order.path
    try:
        with silence(not order.options.verbose):
            if order.options.device == "cpu":
                order.preload(*order.stack, *more)
            else:
                accelerator.use(order.options.device, (*order.stack, *more))
    except Exception as error:  # a broken framework can raise anything
        message = f"cannot load the training stack: {first_line(error)}"
        raise CheckError(message, traceback.format_exc()) from error


def _call_here(order: Order, progress: Callable[[str], None]) -> Report:
    progress("importing the training stack")
    load_stack(order, order.planner)
    from .experiment import Experiment  # it imports torch

    planner = importlib.import_module(order.planner)
    with (
        silence(not order.options.verbose),
        tempfile.TemporaryDirectory(prefix="mcore-gradfix-") as folder,
        planner.plan(*order.arguments, order.options, Path(folder), progress) as plan,
    ):
        return Experiment(plan, order.options, progress).report()


def _call_elsewhere(order: Order) -> Report:
    try:
        arguments = pickle.dumps(order.arguments)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise _cannot_travel(error) from error
    with scratch_folder() as folder:
        exchange = Path(folder, "exchange")
        bare = pickle.dumps(dataclasses.replace(order, arguments=()))
        exchange.write_bytes(pickle.dumps((sys.path, bare, arguments)))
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
    sys.path[:], bare, pickled = pickle.loads(exchange.read_bytes())
    outcome: Report | CheckError
    try:
        load_stack(order := pickle.loads(bare))
        try:
            arguments = pickle.loads(pickled)  # imports the builder's module
        except Exception as error:
            raise _cannot_travel(error) from error
        outcome = _call_here(dataclasses.replace(order, arguments=arguments), lambda _: None)
    except CheckError as error:
        outcome = error
    exchange.write_bytes(pickle.dumps(outcome))


def _cannot_travel(error: Exception) -> CheckError:
    return CheckError(
        f"a new interpreter cannot import the builder ({first_line(error)}). Define it at the top "
        "level of a module, or call mcore_gradfix.cpu.install() before importing Megatron"
    )
