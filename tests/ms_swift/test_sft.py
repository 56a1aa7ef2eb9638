"""ms-swift's real Megatron SFT trainer under torchrun, switched on from outside its script."""

import contextlib
import functools
import json
import os
import random
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from mcore_gradfix.cpu import run_ranks
from tests.support import run, run_python

from .inputs import write_chats, write_model

# Beyond the job itself, these turn off what needs a GPU kernel or the network.
ARGUMENTS = """
    --model_type qwen3_moe --template qwen3 --micro_batch_size 2 --global_batch_size 4
    --train_iters 3 --save_steps 2 --logging_steps 1 --lr 1e-2 --add_version false
    --torch_dtype float32 --bf16 false --fp16 false --ddp_backend gloo --check_model false
    --padding_free false --attention_backend unfused --dataloader_num_workers 0
    --gradient_accumulation_fusion false --masked_softmax_fusion false --bias_dropout_fusion false
    --bias_activation_fusion false --cross_entropy_loss_fusion false --moe_permute_fusion false
"""
TUNERS = {
    "full": "--tuner_type full",
    "lora": "--tuner_type lora --target_modules all-linear --lora_dropout 0 --merge_lora false",
}
TP2 = "--tensor_model_parallel_size 2 --sequence_parallel true"


@dataclass
class Training:
    folder: Path
    output: str
    succeeded: bool

    @property
    def logged(self):
        """Each step's loss and gradient norm."""
        assert self.succeeded, self.output
        lines = map(json.loads, (self.folder / "logging.jsonl").read_text().splitlines())
        return [line[key] for line in lines if "grad_norm" in line for key in ("loss", "grad_norm")]


def free_port():
    """Below those that the kernel hands out, one of which another suite's ranks could get first."""
    lowest = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    for port in random.sample(range(lowest // 2, lowest), 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free")


def torchrun(nodes, ranks_each, arguments, environment, log):
    """Whether every node succeeded. torchrun ends its workers when it is told to stop."""
    launch = [sys.executable, "-m", "torch.distributed.run", "--master_addr=127.0.0.1"]
    launch += [
        f"--master_port={free_port()}",
        f"--nnodes={nodes}",
        f"--nproc_per_node={ranks_each}",
    ]
    script = Path(__file__).with_name("sft.py")
    with contextlib.ExitStack() as stack:
        output, started = stack.enter_context(log.open("w")), []
        for node in range(nodes):
            command = [*launch, f"--node_rank={node}", script, *arguments]
            process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
            started.append(stack.enter_context(process))
            stack.callback(process.send_signal, signal.SIGTERM)
        return not any([process.wait(400) for process in started])  # noqa: C419  (wait for all)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    run_ranks(lambda: write_model(folder / "model"), 1)
    write_chats(folder / "chats.jsonl")
    return folder


@pytest.fixture(scope="module")
def train(inputs, tmp_path_factory):
    @functools.cache
    def train(tuner, layout="", *more, variable="", nodes=1):
        folder = tmp_path_factory.mktemp("training")
        arguments = [
            *f"{ARGUMENTS} {TUNERS[tuner]} {layout}".split(),
            *more,
            "--output_dir",
            folder,
        ]
        arguments += ["--model", inputs / "model", "--dataset", inputs / "chats.jsonl"]
        environment = {
            **os.environ,
            "MCORE_GRADFIX": variable,
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            "MODELSCOPE_CACHE": str(inputs / "cache"),
            "OMP_NUM_THREADS": "1",
        }
        log = folder / "output.txt"
        succeeded = torchrun(nodes, 2 // nodes if layout else 1, arguments, environment, log)
        return Training(folder, log.read_text(), succeeded)

    return train


def test_full_fine_tuning_on_two_nodes_logs_what_one_rank_does(train):
    expected = train("full").logged
    assert len(expected) == 6
    assert train("full", TP2).logged != pytest.approx(expected, rel=1e-3)
    patched = train("full", TP2, variable="1", nodes=2)
    assert patched.logged == pytest.approx(expected, rel=1e-3)
    assert patched.output.count("[mcore_gradfix] expert_dp_group:") == 1


@pytest.fixture(scope="module")
def adapter(train):
    """A start that both layouts share: a new `lora_A` is drawn differently on each."""
    started = train("lora")
    assert started.succeeded, started.output
    return "--adapters", started.folder / "checkpoint-3"


def test_lora_logs_what_one_rank_does(train, adapter):
    expected = train("lora", "", *adapter).logged
    assert len(expected) == 6
    assert train("lora", TP2, *adapter).logged != pytest.approx(expected, rel=1e-3)
    assert train("lora", TP2, *adapter, variable="1").logged == pytest.approx(expected, rel=1e-3)


def test_an_adapter_trained_through_the_plugin_is_whole_and_loads_without_us(train, inputs):
    plugin = run(sys.executable, "-m", "mcore_gradfix", "plugin-path").stdout.strip()
    trained = train("lora", TP2, "--external_plugins", plugin)
    assert trained.succeeded, trained.output
    assert "[mcore_gradfix] expert_dp_group:" in trained.output
    saved = trained.folder / "checkpoint-3"
    weights = load_file(saved / "adapter_model.safetensors")
    factors = [weight for name, weight in weights.items() if "lora_B" in name]
    assert len(factors) == 2 * (4 + 4 * 3)
    assert all(factor.any() for factor in factors)

    code = f"""
import sys; sys.modules["mcore_gradfix"] = sys.modules["transformer_engine"] = None
import peft, transformers
base = transformers.AutoModelForCausalLM.from_pretrained({str(inputs / "model")!r})
model = peft.PeftModel.from_pretrained(base, {str(saved)!r})
factors = [p for name, p in model.named_parameters() if "lora_B" in name]
print(all(p.any() for p in factors), sum(p.square().sum().item() for p in factors))
"""
    all_non_zero, squares = run_python(code).stdout.split()[-2:]
    assert all_non_zero == "True"
    assert float(squares) == pytest.approx(sum(f.square().sum().item() for f in factors), rel=1e-4)


def test_resuming_an_unpatched_checkpoint_is_refused_with_a_way_out_that_works(train):
    before = train("full", TP2)
    resume = ("--finetune", "false", "--mcore_model", before.folder / "checkpoint-2")
    refused = train("full", TP2, *resume, variable="1")
    assert not refused.succeeded
    assert "pass --no_load_optim true" in refused.output

    loss, _ = train("full", TP2, *resume, "--no_load_optim", "true", variable="1").logged
    # The third step, on the saved weights. Only one replica of each drifted expert was saved.
    assert loss == pytest.approx(before.logged[4], rel=1e-2)
    assert loss != pytest.approx(before.logged[0], rel=1e-1)


def test_a_patched_checkpoint_resumes_whole(train):
    """In bf16: megatron-core 0.16.1's distributed optimizer cannot load fp32 parameters."""
    bf16 = ("--torch_dtype", "bfloat16", "--bf16", "true")
    before = train("full", TP2, *bf16, variable="1")
    resume = ("--finetune", "false", "--mcore_model", before.folder / "checkpoint-2")
    resumed = train("full", TP2, *bf16, *resume, variable="1")
    assert resumed.logged == pytest.approx(before.logged[4:], rel=1e-5)
    weights = (load_file(t.folder / "checkpoint-3/model.safetensors") for t in (before, resumed))
    torch.testing.assert_close(*weights)


@pytest.mark.parametrize("tuner", TUNERS)
def test_check_reads_the_arguments_of_a_run(tuner, train, adapter):
    job = train(tuner, TP2, *(adapter if tuner == "lora" else ()))
    command = (sys.executable, "-m", "mcore_gradfix", "check", "--from-args", job.folder)
    found = json.loads(run(*command, "--unpatched", "--json", exit_code=1).stdout)
    assert (found["layout"]["tp"], found["layout"]["sp"]) == (2, True)
    assert not found["settings"]["packed"] and bool(found["settings"]["lora"]) == (tuner == "lora")
    assert {fix["patch"] for row in found["gradients"] for fix in row["fixes"]} == {
        "expert_dp_group"
    }
    assert all(row["patched"]["diagnosis"] is None for row in found["gradients"])
