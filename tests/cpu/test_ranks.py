import ctypes
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from mcore_gradfix.cpu import RankError, run_ranks
from tests.forked import forked


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def recorded(folder):
    return [int(file.name) for file in folder.iterdir()]


@pytest.fixture
def record(tmp_path):
    """Each rank notes its own process and a child's. All four must be gone after the test."""

    def record_processes():
        for pid in (os.getpid(), subprocess.Popen(["sleep", "300"]).pid):
            (tmp_path / str(pid)).touch()
        dist.barrier()

    yield record_processes
    assert len(recorded(tmp_path)) == 4
    assert eventually(lambda: not any(map(is_running, recorded(tmp_path))))


def test_results_come_in_rank_order_from_a_real_process_group(record):
    def work():
        record()
        total = torch.tensor(10.0 + dist.get_rank())
        dist.all_reduce(total)
        return dist.get_rank(), total.item()

    assert run_ranks(work, 2) == [(0, 21.0), (1, 21.0)]


def fail_on_rank_1(record, failure):
    def work():
        record()
        if dist.get_rank() == 1:
            failure()
        dist.barrier()

    with pytest.raises(RankError) as raised:
        run_ranks(work, 2)
    return raised.value


def test_the_rank_that_raised_is_blamed_and_not_the_peer_that_lost_it(record):
    def divide_by_zero():
        return 1 / 0

    error = fail_on_rank_1(record, divide_by_zero)
    assert (error.kind, error.rank) == ("raised", 1)
    assert (error.raised.type, error.raised.message) == ("ZeroDivisionError", "division by zero")
    assert isinstance(error.exception, ZeroDivisionError)
    frame, code = error.stacks[1][-1], divide_by_zero.__code__
    assert (frame.module, frame.function, frame.file) == (__name__, code.co_name, __file__)
    assert frame.line == code.co_firstlineno + 1
    assert str(error).startswith("rank 1 failed\nTraceback")
    assert "in divide_by_zero" in str(error) and "ZeroDivisionError" in str(error)


class NeedsTwo(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


@pytest.mark.parametrize(
    ("exception", "name"),
    [(ValueError(lambda: None), "ValueError"), (NeedsTwo(1, 2), f"{__name__}.NeedsTwo")],
    ids=["does not pickle", "does not unpickle"],
)
def test_an_exception_that_cannot_cross_is_still_described(exception, name):
    def work():
        raise exception

    with pytest.raises(RankError) as raised:
        run_ranks(work, 1)
    error = raised.value
    assert (error.raised.type, error.raised.message) == (name, str(exception))
    assert error.exception is None


def test_a_frame_tells_whether_it_only_forwarded_its_arguments():
    def changing(**kwargs):
        return int(**{**kwargs, "unknown": 1})

    def forwarding(*args, **kwargs):
        return changing(*args, **kwargs)

    with pytest.raises(RankError) as raised:
        run_ranks(forwarding, 1)
    found = [(frame.function, frame.forwards) for frame in raised.value.stacks[0][-2:]]
    assert found == [("forwarding", True), ("changing", False)]


def test_a_rank_that_segfaults(record):
    def read_address_zero():
        ctypes.string_at(0)

    error = fail_on_rank_1(record, read_address_zero)
    assert (error.kind, error.rank, error.raised) == ("died", 1, None)
    assert error.summary == "rank 1 died with signal SIGSEGV"
    assert "read_address_zero" in str(error)


def test_a_rank_that_exits_quietly_is_no_success(record):
    assert fail_on_rank_1(record, lambda: os._exit(0)).summary == "rank 1 died with exit code 0"


def test_a_hang_shows_where_each_rank_was(record):
    def never_arrive():
        time.sleep(300)

    def work():
        record()
        never_arrive() if dist.get_rank() == 1 else dist.barrier()

    with pytest.raises(RankError, match="hang, each waiting for another") as raised:
        run_ranks(work, 2, idle=2)
    error = raised.value
    assert (error.kind, error.rank) == ("hung", None)
    assert "barrier" in [frame.function for frame in error.stacks[0]]
    assert error.stacks[1][-1].function == "never_arrive"
    assert "in barrier" in str(error) and "in never_arrive" in str(error)


def test_a_rank_that_holds_the_gil_is_ended_at_the_timeout():
    with pytest.raises(RankError, match=r"did not finish within 0\.5 s") as raised:
        run_ranks(lambda: ctypes.PyDLL(None).sleep(300), 1, timeout=0.5)
    assert raised.value.kind == "hung"


def test_a_result_that_cannot_be_sent_is_an_error():
    with pytest.raises(RankError, match="pickle"):
        run_ranks(lambda: lambda: None, 1)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "kill -9"])
def test_ranks_do_not_outlive_their_parent(ending, tmp_path, monkeypatch):
    pids = tmp_path / "pids"
    pids.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))  # a killed parent leaves its folder

    def sleep():
        (pids / str(os.getpid())).touch()
        time.sleep(300)

    with forked(lambda: run_ranks(sleep, 2)) as parent:
        assert eventually(lambda: len(recorded(pids)) == 2)
        os.kill(parent.pid, ending)
        assert eventually(lambda: not parent.is_alive())
    assert eventually(lambda: not any(map(is_running, recorded(pids))))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"world_size": 0}, "at least 1"), ({"world_size": 1, "device": "tpu"}, "cpu, cuda, npu")],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        run_ranks(lambda: None, **arguments)


def test_an_interrupt_during_a_fork_is_not_swallowed():
    def interrupted():
        os.register_at_fork(after_in_parent=lambda: signal.raise_signal(signal.SIGINT))
        try:
            run_ranks(lambda: time.sleep(1), 2)
        except KeyboardInterrupt:
            return 130

    with forked(interrupted) as parent:
        parent.join(60)
        assert parent.exitcode == 130
