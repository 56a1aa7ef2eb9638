"""Run a function on fresh ranks, and end them all whatever happens.

Every case gets new processes because parallel state cannot be set up twice in one: old gloo
threads keep spinning, and mcore-bridge caches its groups.
"""

import contextlib
import faulthandler
import gc
import importlib
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from .rank_error import RankError as RankError
from .rank_error import error_of, stack_at

T = TypeVar("T")

BACKENDS = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}
_STACK_DUMP_SECONDS = 2.0


def run_ranks(
    work: Callable[[], T],
    world_size: int,
    *,
    timeout: float = 120.0,
    device: str = "cpu",
    idle: float | None = None,
    spawns: bool | None = None,
) -> list[T]:
    """Call `work()` on each rank of a new process group, and return the results in rank order.

    CPU ranks are forked, so they inherit the caller's imports and `work` may be a closure. An
    accelerator's runtime does not survive a fork: there ranks are spawned and `work` is pickled.
    `spawns` overrides that choice.

    Ranks that have all done nothing for `idle` seconds wait for each other, and count as hung.
    """
    if world_size < 1:
        raise ValueError(f"world_size must be at least 1, not {world_size}")
    if device not in BACKENDS:
        raise ValueError(f"device must be one of {', '.join(BACKENDS)}, not {device!r}")
    import torch.distributed  # noqa: F401  (once here, not once in each rank)

    spawns = device != "cpu" if spawns is None else spawns
    context: Any = multiprocessing.get_context("spawn" if spawns else "fork")
    with tempfile.TemporaryDirectory(prefix="mcore-gradfix-") as name:
        folder = Path(name)
        ranks: list[BaseProcess] = []
        try:
            with _interrupts_put_off():
                for rank in range(world_size):
                    arguments = (work, rank, world_size, device, folder, os.getpid())
                    ranks.append(context.Process(target=_rank_main, args=arguments))
                    ranks[-1].start()
            _wait_for(ranks, folder, timeout, idle)
        finally:
            _end(ranks)
        return [*_published(folder, range(world_size), "result").values()]


@contextlib.contextmanager
def _interrupts_put_off() -> Iterator[None]:
    """Python swallows one that is raised in a fork's callbacks, or loses track of the child."""
    is_main = threading.current_thread() is threading.main_thread()
    endings = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
    handlers = {number: signal.getsignal(number) for number in endings}
    in_python = {n: handler for n, handler in handlers.items() if is_main and callable(handler)}
    received: list[int] = []
    for number in in_python:
        signal.signal(number, lambda arrived, _: received.append(arrived))
    try:
        yield
    finally:
        for number, handler in in_python.items():
            signal.signal(number, handler)
        for arrived in received:
            signal.raise_signal(arrived)


def _file(folder: Path, rank: int, kind: str) -> Path:
    return folder / f"{rank}.{kind}"


def _published(folder: Path, ranks: Iterable[int], kind: str) -> dict[int, Any]:
    files = {rank: _file(folder, rank, kind) for rank in ranks}
    return {rank: pickle.loads(file.read_bytes()) for rank, file in files.items() if file.exists()}


def _wait_for(
    ranks: Sequence[BaseProcess], folder: Path, timeout: float, idle: float | None
) -> None:
    deadline = time.monotonic() + timeout
    work, idle_since = None, time.monotonic()
    while True:
        ended = [rank for rank, process in enumerate(ranks) if not process.is_alive()]
        failed = [r for r in ended if ranks[r].exitcode or not _file(folder, r, "result").exists()]
        if failed:
            raise _failure(ranks, failed, folder)
        if len(ended) == len(ranks):
            return
        if time.monotonic() > deadline:
            raise _hang(ranks, folder, f"did not finish within {timeout:g} s")
        if idle is not None:
            done = [
                _work_done(p.pid)
                for r, p in enumerate(ranks)
                if r not in ended and not _file(folder, r, "result").exists()
            ]
            if None in done or done != work:
                work, idle_since = done, time.monotonic()
            elif time.monotonic() - idle_since > idle:
                raise _hang(ranks, folder, "hang, each waiting for another")
        # Not open-ended: a process that a rank started would keep the rank's sentinel open.
        wait([p.sentinel for r, p in enumerate(ranks) if r not in ended], timeout=0.2)


def _work_done(pid: int | None) -> list[str] | None:
    """Clock ticks of a sleeping main thread. `None` if it is awake, or if this is not Linux."""
    try:
        fields = Path(f"/proc/{pid}/task/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return fields[11:13] if fields[0] == "S" else None


def _failure(ranks: Sequence[BaseProcess], failed: list[int], folder: Path) -> RankError:
    """Blame the first rank to fail: its peers then fail too, on the lost connection."""
    errors: dict[int, tuple[float, RankError]] = _published(folder, range(len(ranks)), "error")
    for rank in failed:
        if rank not in errors:
            code = ranks[rank].exitcode or 0
            how = f"signal {signal.Signals(-code).name}" if code < 0 else f"exit code {code}"
            summary = f"rank {rank} died with {how}"
            return RankError(summary, _dump(folder, rank), kind="died", rank=rank)
    return min(errors.values(), key=lambda timed: timed[0])[1]


def _hang(ranks: Sequence[BaseProcess], folder: Path, how: str) -> RankError:
    stuck = {rank: process for rank, process in enumerate(ranks) if process.is_alive()}
    (folder / "hung").touch()  # each rank answers with its stack, unless it holds the GIL
    deadline = time.monotonic() + _STACK_DUMP_SECONDS
    while time.monotonic() < deadline and any(
        process.is_alive() and not _file(folder, r, "stack").exists()
        for r, process in stuck.items()
    ):
        time.sleep(0.02)
    for process in stuck.values():
        process.terminate()  # the rank dumps all its threads, then ends
    for process in stuck.values():
        process.join(_STACK_DUMP_SECONDS)
    dumps = "\n".join(f"rank {rank} was at:\n{_dump(folder, rank)}" for rank in stuck)
    stacks = _published(folder, stuck, "stack")
    return RankError(f"the ranks {how}", dumps, kind="hung", stacks=stacks)


def _dump(folder: Path, rank: int) -> str:
    """faulthandler's, which is only for people to read."""
    dump = _file(folder, rank, "dump")
    return dump.read_text(errors="replace") if dump.exists() else ""


def _end(ranks: Sequence[BaseProcess]) -> None:
    started = [process for process in ranks if process.pid is not None]
    for process in started:
        assert process.pid is not None
        process.kill()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)  # whatever the rank started
    for process in started:
        process.join()


def _rank_main(
    work: Callable[[], Any], rank: int, world_size: int, device: str, folder: Path, parent: int
) -> NoReturn:
    exit_code = 1
    try:
        os.setsid()
        signal.signal(signal.SIGINT, signal.default_int_handler)  # the fork had put it off
        gc.freeze()  # a collection would walk, and so copy, the whole inherited heap
        _watch(parent, folder, rank)
        _dump_stack_on_death(_file(folder, rank, "dump"))
        _join_group(rank, world_size, device, folder)
        _publish(_file(folder, rank, "result"), work())
        _linger(folder, world_size)
        exit_code = 0
    except BaseException as error:
        _publish(_file(folder, rank, "error"), (time.monotonic(), error_of(rank, error)))
    finally:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(exit_code)  # a process group's destructor can block on its peers


def _publish(path: Path, value: Any) -> None:
    draft = path.with_name(f"{path.name}.draft")
    draft.write_bytes(pickle.dumps(value))
    draft.rename(path)


def _watch(parent: int, folder: Path, rank: int) -> None:
    """Say where this thread is, once asked. And die with the parent: killed, it cannot clean up."""
    working = threading.get_ident()

    def watch() -> None:
        while os.getppid() == parent:
            with contextlib.suppress(OSError):  # the folder may be gone
                if (folder / "hung").exists() and not _file(folder, rank, "stack").exists():
                    _publish(_file(folder, rank, "stack"), stack_at(sys._current_frames()[working]))
            time.sleep(0.2)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def _dump_stack_on_death(path: Path) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(descriptor)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    faulthandler.register(signal.SIGTERM, descriptor, chain=True)


def _join_group(rank: int, world_size: int, device: str, folder: Path) -> None:
    import torch

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        # With more ranks than cores, gloo's threads would keep preempting the work they wait for.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    torch.set_num_threads(1)
    if device == "npu":
        importlib.import_module("torch_npu")
    if device != "cpu":
        getattr(torch, device).set_device(rank)
    torch.distributed.init_process_group(
        BACKENDS[device], f"file://{folder}/rendezvous", rank=rank, world_size=world_size
    )


def _linger(folder: Path, world_size: int) -> None:
    """Leaving early would close connections that a slower peer is still reading from."""
    while not all(_file(folder, rank, "result").exists() for rank in range(world_size)):
        time.sleep(0.01)
