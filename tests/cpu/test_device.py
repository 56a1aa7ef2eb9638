import pytest
import torch
from megatron.core import tensor_parallel

from mcore_gradfix.cpu import run_ranks
from mcore_gradfix.harness.layout import Layout
from tests.support import run_python

QUESTIONS = "(torch.cuda.is_available(), torch.ones(1).is_cuda, torch.ones(1).type())"


def test_requests_for_cuda_memory_get_cpu_memory():
    tensors = [
        torch.ones(1, device="cuda"),
        torch.ones(1, device=torch.cuda.current_device(), pin_memory=True),
        torch.ones(1).to(torch.device("cuda:0")),
        torch.ones(1).cuda(),
        torch.nn.Linear(1, 1).to(0).weight,
    ]
    assert {tensor.device.type for tensor in tensors} == {"cpu"}


@pytest.mark.parametrize(
    ("module", "answers"),
    [
        ("megatron.core.any", (True, True, "torch.cuda.FloatTensor")),
        ("transformers.any", (False, False, "torch.FloatTensor")),
    ],
)
def test_only_the_gpu_only_frameworks_are_told_of_a_gpu(module, answers):
    assert eval(QUESTIONS, {"__name__": module, "torch": torch}) == answers


def test_megatrons_random_streams_differ_between_ranks_only_where_they_should():
    def work():
        Layout(tp=2).initialize()
        with tensor_parallel.get_cuda_rng_tracker().fork():
            for_shards = torch.rand(4, device="cuda").tolist()
        return for_shards, torch.rand(4, device="cuda").tolist()

    (shard_0, replica_0), (shard_1, replica_1) = run_ranks(work, 2)
    assert shard_0 != shard_1
    assert replica_0 == replica_1


def error_from_install(setup):
    code = f"import sys; {setup}\nfrom mcore_gradfix import cpu\n"
    return run_python(code + "try: cpu.install()\nexcept Exception as error: print(error)").stdout


def test_installing_after_a_framework_is_refused():
    error = error_from_install("sys.modules['megatron.core'] = sys")
    assert "must be installed before megatron.core is imported" in error


def test_a_missing_dependency_names_the_extra():
    assert "needs 'torch'" in (error := error_from_install("sys.modules['torch'] = None"))
    assert "`cpu` extra" in error
