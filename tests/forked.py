"""Run a program's `main` in a fork of this process, which has imported the stack already."""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

from mcore_gradfix import cli
from tests.support import ROOT


def write_output_to(stdout, stderr):
    """For a forked process. Under pytest, `sys.stdout` is not descriptor 1."""
    for name, descriptor, path in (("stdout", 1, stdout), ("stderr", 2, stderr)):
        with open(path, "a") as file:
            os.dup2(file.fileno(), descriptor)
        setattr(sys, name, open(descriptor, "w", buffering=1, closefd=False))  # noqa: SIM115


@contextlib.contextmanager
def forked(main):
    """Yields the process. Its exit code is what `main` returns."""

    def as_on_a_terminal():
        # A shell that starts the tests in the background has them ignore Ctrl-C.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # and `nohup` a hang-up
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # it would wait for OpenMP threads that the fork has lost
        sys.exit(main())

    process = multiprocessing.get_context("fork").Process(target=as_on_a_terminal)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def run_forked(main, *, variables=(), exit_code=0, timeout=240):
    """What it printed. `main` returns its exit code."""

    def in_the_fork():
        write_output_to(stdout, stderr)
        os.chdir(ROOT)
        os.environ.update(variables)
        return main()

    with tempfile.TemporaryDirectory() as folder:
        stdout, stderr = Path(folder, "stdout"), Path(folder, "stderr")
        with forked(in_the_fork) as process:
            process.join(timeout)
        assert process.exitcode == exit_code, stdout.read_text() + stderr.read_text()
        return stdout.read_text()


def mcore_gradfix_command(*arguments, **options):
    return run_forked(lambda: cli.main([*map(str, arguments)]), **options)


def save_checkpoints_from_a_fork():
    """Megatron would start a new interpreter for that, which costs more than the training."""
    forking = multiprocessing.get_context("fork")
    mock.patch("torch.multiprocessing.get_context", return_value=forking).start()
