"""The path for GPUs and NPUs, as far as stand-ins can take it."""

import functools
import json
import multiprocessing
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.correctness.saved import every_pair
from mcore_gradfix import cpu, harness
from mcore_gradfix.harness import accelerator
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.runs import run_patched
from mcore_gradfix.rigs import runner
from mcore_gradfix.rigs.catalogue import first_case
from mcore_gradfix.selftest.trial import tried
from tests import two_devices
from tests.check.inputs import config_file
from tests.forked import mcore_gradfix_command
from tests.support import run_python

from .support import selftest, verdicts

TOLERANCE = accelerator.tolerance("cuda")


def test_it_takes_the_accelerators_and_the_cpu_for_what_needs_more(monkeypatch):
    used = accelerator._used
    two_devices.emulate(monkeypatch.setattr, count=2)
    monkeypatch.setattr(accelerator, "_used", used)  # each worker chooses for itself
    report = selftest("expert_dp_group", "average_in_collective")
    assert set(verdicts(report).values()) == {"fixed"}
    assert [(each["device"], each["tolerance"]) for each in report["cases"]] == [
        ("cuda", TOLERANCE),
        ("cpu", 1e-4),
    ]
    assert report["hardware"]["names"] == ["emulated"] * 2


A_DRIVER = """
import os, sys, torch
from mcore_gradfix.harness import accelerator

def start(*_):
    os.environ.setdefault("STARTED_IN", str(os.getpid()))
    if os.environ["STARTED_IN"] != str(os.getpid()):
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
    return 1

for name in ("is_available", "device_count", "get_device_name", "get_device_capability"):
    setattr(torch.cuda, name, start)
torch.cuda.init, torch.ones = start, lambda *_, **__: torch.tensor(start())
accelerator.run_ranks = lambda *_, spawns, **__: print(spawns) or []
accelerator.use("cuda", ["framework"])
accelerator.launch(print, 1)
print(sys.modules["framework"].kept(), torch.cuda.get_device_capability is start)
"""


@pytest.mark.full
@pytest.mark.parametrize(("call", "spawns"), [("get_device_capability", False), ("init", True)])
def test_ranks_are_forked_unless_an_import_has_started_the_driver(call, spawns, tmp_path):
    source = f"import torch\nkept = torch.cuda.get_device_capability\ntorch.cuda.{call}()"
    (tmp_path / "framework.py").write_text(source)
    assert run_python(A_DRIVER, cwd=tmp_path).stdout.split() == [str(spawns), "1", "True"]


def test_mindspeed_is_given_the_layout_once_the_groups_are_set_up():
    def initialize():
        given = []
        sys.modules["mindspeed.megatron_adaptor"] = SimpleNamespace(repatch=given.append)
        accelerator._used.device = "npu"
        Layout(cp=2).initialize()
        return given

    (given,), _ = cpu.run_ranks(initialize, 2)
    assert (given["context_parallel_size"], given["use_flash_attn"]) == (2, True)


@pytest.mark.parametrize(
    ("work", "error"),
    [
        (lambda: torch.ones(2) + torch.ones(2, device="cuda"), "on the same device"),
        (lambda: torch.distributed.all_reduce(torch.ones(2)), "No backend type"),
    ],
    ids=["an operator", "a collective"],
)
def test_the_stand_in_refuses_a_tensor_that_was_left_on_the_host(work, error, monkeypatch):
    two_devices.emulate(monkeypatch.setattr)
    with pytest.raises(cpu.RankError, match=error):
        run_patched(work, 1, None)


@pytest.mark.full
def test_check_on_a_device(tmp_path, monkeypatch):
    two_devices.emulate(monkeypatch.setattr, count=2)
    check = ("check", config_file(tmp_path, "qwen3"), "--device", "cuda", "--json")
    report = json.loads(mcore_gradfix_command(*check, "--tp", 2, "--sp"))
    assert report["settings"]["device"] == "cuda"
    assert report["loss"]["patched"]["tolerance"] == TOLERANCE
    assert not any("NCCL" in each for each in report["left_out"])
    assert "4 ranks need a device each" in mcore_gradfix_command(*check, "--tp", 4, exit_code=2)


@pytest.mark.parametrize(
    ("more", "error"),
    [([], "torch sees no such device"), (["--against", "transformers"], "cannot go with --device")],
)
def test_check_refuses(more, error, tmp_path):
    check = ("check", config_file(tmp_path), "--tp", 2, "--device", "cuda", "--json", *more)
    assert error in mcore_gradfix_command(*check, exit_code=2)


def _in_a_new_interpreter(work):
    cpu.preload(*harness.MEGATRON)
    accelerator.names = lambda _: ["emulated"] * 2
    return work()


@pytest.mark.full  # each rank imports the stack
def test_a_case_travels_to_new_interpreters(monkeypatch):
    def spawned(work, world_size, timeout, device, spawns):
        return cpu.run_ranks(functools.partial(_in_a_new_interpreter, work), world_size)

    two_devices.emulate(monkeypatch.setattr)
    spawning = multiprocessing.get_context("spawn")
    monkeypatch.setattr(multiprocessing, "get_context", lambda _: spawning)
    monkeypatch.setattr(accelerator, "run_ranks", spawned)
    assert tried(first_case("expert_dp_group"), TOLERANCE).verdict == "fixed"


class Tf32(TorchDispatchMode):
    """Each factor of a matrix product keeps 10 bits of its mantissa."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func._opname in ("mm", "bmm", "addmm", "baddbmm") and args[-1].dtype is torch.float32:
            bits = (each.contiguous().view(torch.int32) for each in args[-2:])
            args = (*args[:-2], *((each + 2**12 & -(2**13)).view(torch.float32) for each in bits))
        return func(*args, **kwargs or {})


def round_to_tf32(set_attribute):
    def run_ranks(work, *args, **kwargs):
        def rounding():
            with Tf32():
                return work()

        return cpu.run_ranks(rounding, *args, **kwargs)

    set_attribute(accelerator, "run_ranks", run_ranks)
    set_attribute(
        runner, "_job_and_reference", functools.cache(runner._job_and_reference.__wrapped__)
    )


@pytest.mark.parametrize(
    "patch", ["moe_aux_loss_tokens", pytest.param("lora_tp_sync", marks=pytest.mark.full)]
)
def test_the_tolerance_has_room_for_tf32(patch, monkeypatch):
    round_to_tf32(monkeypatch.setattr)
    result = tried(first_case(patch), TOLERANCE)
    assert result.verdict == "fixed"
    assert result.on.error > accelerator.tolerance("cpu")


def test_no_measured_fault_would_hide_in_the_tolerance():
    faulty = (pair.off.figures for pair in every_pair() if pair.has_fault)
    parts = ("gradient", "norm", "loss")
    errors = [[float(f[p]["error"]) for p in parts if p in f] for f in faulty if "crash" not in f]
    assert errors
    assert not [each for each in errors if all(error < 2 * TOLERANCE for error in each)]
