"""No patch makes the host wait for the device in a step."""

import contextlib
import sys
from collections import Counter

import pytest
import torch

import mcore_gradfix
from mcore_gradfix.cpu import run_ranks
from mcore_gradfix.harness.batches import Batches
from mcore_gradfix.harness.language_model import language_model_job
from mcore_gradfix.harness.layout import Layout
from mcore_gradfix.harness.trainer import Trainer
from rigs import qsa
from rigs.bridge import shrunk_job
from rigs.tiny import tiny_config
from tests.patches.runs import one_rank

CP2 = Layout(cp=2)
HELPERS = ("mcore_bridge.utils", "megatron.core.ssm")
TO_THE_HOST = {
    "item",
    "tolist",
    "cpu",
    "numpy",
    "nonzero",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
}


def blocks(func, args, kwargs):
    """Whether this call would make the host wait on a GPU."""
    name = getattr(func, "__name__", "")
    if name == "tolist" and (args[0].dtype, args[0].dim()) == (torch.float64, 0):
        return False  # a Python number, which autograd keeps on the host
    keys = args[1] if name == "__getitem__" else ()
    slices = [k for k in (keys if isinstance(keys, tuple | list) else [keys]) if type(k) is slice]
    return (
        name in TO_THE_HOST
        or (name == "tensor" and "device" in (kwargs or ()))
        or any(torch.is_tensor(each.start) or torch.is_tensor(each.stop) for each in slices)
    )


@contextlib.contextmanager
def counting_syncs():
    """In our code, or in a helper that it called. The CPU device sees every call into torch."""
    found = Counter()

    def on_call(frame, event, _):
        if event == "call" and frame.f_code.co_name == "__torch_function__":
            given, caller = frame.f_locals, frame.f_back
            while caller.f_globals["__name__"].startswith(HELPERS):
                caller = caller.f_back
            module = caller.f_globals["__name__"]
            if module.startswith("mcore_gradfix.patches.") and blocks(
                given["func"], given["args"], given["kwargs"]
            ):
                found[module, given["func"].__name__] += 1

    sys.setprofile(on_call)
    try:
        yield found
    finally:
        sys.setprofile(None)


def syncs_in_the_second_step(job, patch):
    weights = one_rank(job).weights

    def work():
        mcore_gradfix.apply(strict=True)
        trainer = Trainer(job, CP2, weights)
        trainer.step()
        with counting_syncs() as syncs:
            trainer.step()
        return syncs, bool(mcore_gradfix.status()[patch].notes)

    return run_ranks(work, 2)


def test_bailing_adds_none():
    job = shrunk_job("bailing_hybrid", CP2, lora=True)
    assert syncs_in_the_second_step(job, "bailing_cp_attention") == [({}, True)] * 2


@pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])
def test_mtp_adds_none(packed):
    job = language_model_job(
        tiny_config("qwen3_vl"), batches=Batches(128, packed, CP2), mtp_num_layers=2
    )
    assert syncs_in_the_second_step(job, "mtp_cp_positions") == [({}, True)] * 2


def test_sparse_attention_adds_none():
    def work():
        mcore_gradfix.apply(strict=True)
        with counting_syncs() as syncs:
            qsa.output_and_grads(qsa.bridge_layer(qsa.OFF_THE_GRID), qsa.OFF_THE_GRID)
        return syncs, bool(mcore_gradfix.status()["qsa_packed_blocks"].notes)

    assert run_ranks(work, 1) == [({}, True)]
