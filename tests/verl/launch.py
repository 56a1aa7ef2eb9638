"""Two ways to start verl's SFT trainer: cold under torchrun, or forked after one import of it."""

import functools
import multiprocessing
import os
import re
import signal
import subprocess
import sys
from unittest import mock

from mcore_gradfix import cpu, harness
from mcore_gradfix.cpu import cuda_requests, device
from mcore_gradfix.harness.runs import run_patched
from tests.forked import write_output_to
from tests.ms_swift.launch import free_port

_TIMEOUT = 400
TRAINER = "verl.trainer.sft_trainer"


@functools.cache
def import_verl():
    """As `run --cpu` does."""
    device.tell_the_script_too()
    cuda_requests.install()
    cpu.preload(*harness.MEGATRON_BRIDGE, TRAINER, "megatron.bridge.training.checkpointing")


def fork(overrides, log, ranks, patches, **limits):
    import hydra
    import ray
    import torch.distributed as dist
    from verl.trainer.sft_trainer import SFTTrainer

    def work():
        write_output_to(log, log)
        place = {"RANK": dist.get_rank(), "LOCAL_RANK": dist.get_rank(), "MASTER_PORT": 0}
        place |= {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1"}
        os.environ.update({name: str(value) for name, value in place.items()})
        forking = multiprocessing.get_context("fork")  # to save without a new interpreter
        mock.patch("torch.multiprocessing.get_context", return_value=forking).start()
        with hydra.initialize_config_module("verl.trainer.config", version_base=None):
            SFTTrainer(hydra.compose("sft_trainer_engine", overrides)).fit()
        assert not ray.is_initialized()

    run_patched(work, ranks, patches, **{"timeout": _TIMEOUT, **limits})


def torchrun(prefix, overrides, log, ranks):
    """With `prefix` in front. torchrun ends its workers when told to stop."""
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    launch = [sys.executable, "-m", "torch.distributed.run", "--master_addr=127.0.0.1"]
    launch += [f"--master_port={free_port()}", f"--nproc_per_node={ranks}"]
    command = [*prefix, *launch, "-m", TRAINER, *overrides, f"hydra.run.dir={log.parent}"]
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=environment, stdout=output, stderr=output) as process,
    ):
        try:
            code = process.wait(_TIMEOUT)
        finally:
            process.send_signal(signal.SIGTERM)
    assert not code, log.read_text()


def logged(log):
    """Each step's loss and gradient norm."""
    return [*map(float, re.findall(r"train/(?:loss|grad_norm):([\d.e+-]+)", log.read_text()))]
