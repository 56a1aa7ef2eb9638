import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from mcore_gradfix.cpu import RankError, run_ranks
from tests.support import ROOT, run_python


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
    return str(raised.value)


def test_the_rank_that_raised_is_blamed_and_not_the_peer_that_lost_it(record):
    def divide_by_zero():
        return 1 / 0

    message = fail_on_rank_1(record, divide_by_zero)
    assert message.startswith("rank 1 failed")
    assert "in divide_by_zero" in message
    assert "ZeroDivisionError" in message


def test_a_rank_that_segfaults(record):
    def read_address_zero():
        ctypes.string_at(0)

    message = fail_on_rank_1(record, read_address_zero)
    assert message.startswith("rank 1 died with signal SIGSEGV")
    assert "read_address_zero" in message


def test_a_rank_that_exits_quietly_is_no_success(record):
    assert fail_on_rank_1(record, lambda: os._exit(0)).startswith("rank 1 died with exit code 0")


def test_a_hang_shows_where_each_rank_was(record):
    def never_arrive():
        time.sleep(300)

    def work():
        record()
        never_arrive() if dist.get_rank() == 1 else dist.barrier()

    with pytest.raises(RankError, match="did not finish within 5 s") as raised:
        run_ranks(work, 2, timeout=5)
    rank_0, rank_1 = str(raised.value).split("rank 1 was at")
    assert "in barrier" in rank_0
    assert "in never_arrive" in rank_1


def test_a_result_that_cannot_be_sent_is_an_error():
    with pytest.raises(RankError, match="pickle"):
        run_ranks(lambda: lambda: None, 1)


SLEEPERS = """
import os, pathlib, sys, time
from mcore_gradfix.cpu import run_ranks
run_ranks(lambda: (pathlib.Path(sys.argv[1], str(os.getpid())).touch(), time.sleep(300)), 2)
"""


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "kill -9"])
def test_ranks_do_not_outlive_their_parent(ending, tmp_path):
    pids = tmp_path / "pids"
    pids.mkdir()
    with subprocess.Popen(
        [sys.executable, "-c", SLEEPERS, pids],
        cwd=ROOT,
        env={**os.environ, "TMPDIR": str(tmp_path)},
        stderr=subprocess.DEVNULL,
        # A shell starts its background jobs with Ctrl-C ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as parent:
        started = eventually(lambda: len(recorded(pids)) == 2)
        parent.send_signal(ending)
    assert started
    assert eventually(lambda: not any(map(is_running, recorded(pids))))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"world_size": 0}, "at least 1"), ({"world_size": 1, "device": "tpu"}, "cpu, cuda, npu")],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        run_ranks(lambda: None, **arguments)


def test_an_interrupt_during_a_fork_is_not_swallowed():
    code = """
import os, signal, time
from mcore_gradfix.cpu import run_ranks

signal.signal(signal.SIGINT, signal.default_int_handler)
os.register_at_fork(after_in_parent=lambda: signal.raise_signal(signal.SIGINT))
try:
    run_ranks(lambda: time.sleep(1), 2)
except KeyboardInterrupt:
    print("interrupted")
"""
    assert run_python(code).stdout == "interrupted\n"
