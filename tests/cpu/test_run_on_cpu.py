"""`run --cpu` and `record --cpu`, on a script that was written for GPUs."""

import os
import sys
from pathlib import Path

import pytest

from mcore_gradfix.diff import diff
from stacks import BASE
from tests.support import run

COMMAND = (sys.executable, "-m", "mcore_gradfix")
SCRIPT = Path(__file__).with_name("gpu_script.py")
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
ENVIRONMENT = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}


def record(folder, ranks, *words):
    job = (*TORCHRUN, f"--nproc-per-node={ranks}", SCRIPT, *words)
    run(*COMMAND, "record", folder, "--cpu", "--", *job, env=ENVIRONMENT)
    return folder


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    return record(tmp_path_factory.mktemp("one"), 1)


@pytest.mark.parametrize(
    ("how", "matches"),
    [
        pytest.param("ddp", True, marks=[pytest.mark.stack(BASE), pytest.mark.full]),
        pytest.param("unsynced", False, marks=[pytest.mark.stack(BASE), pytest.mark.full]),
        pytest.param("fsdp", True, marks=[pytest.mark.stack(BASE), pytest.mark.full]),
        pytest.param(
            "deepspeed", True, marks=[pytest.mark.stack("deepspeed-0.20.4"), pytest.mark.full]
        ),
    ],
)
def test_two_ranks_against_one(how, matches, one, tmp_path):
    report = diff(one, record(tmp_path, 2, how))
    assert (report.ok, len(report.tensors)) == (matches, 4)


@pytest.mark.stack(BASE)
def test_one_rank_is_recorded(tmp_path):
    rank = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    rank |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    job = ("--cpu", "--", sys.executable, SCRIPT)
    assert (
        "1 step written" in run(*COMMAND, "record", tmp_path, *job, env=ENVIRONMENT | rank).stderr
    )


@pytest.mark.stack(BASE)
@pytest.mark.full  # `tests/ms_swift` does that too
def test_torch_is_imported_when_the_script_does_even_through_a_framework():
    code = """
import sys
assert "torch" not in sys.modules
import transformer_engine.pytorch as te, torch
print(te.Linear(4, 3)(torch.ones(2, 4).cuda()).shape)
"""
    assert "[2, 3]" in run(*COMMAND, "run", "--cpu", "--", sys.executable, "-c", code).stdout


@pytest.mark.stack(BASE)
def test_a_mistyped_variable_is_refused():
    done = run(sys.executable, "-c", "", env=os.environ | {"MCORE_GRADFIX_CPU": "x"}, exit_code=2)
    assert "MCORE_GRADFIX_CPU must be one of" in done.stderr
