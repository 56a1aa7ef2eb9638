"""Two ways to start ms-swift's trainer: cold under torchrun, or forked after one import of it."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

from mcore_gradfix.harness.runs import run_patched
from tests.forked import save_checkpoints_from_a_fork, write_output_to

_TIMEOUT = 400


def free_port():
    """Below those that the kernel hands out, one of which another suite's ranks could get first."""
    lowest = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    for port in random.sample(range(lowest // 2, lowest), 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free")


def torchrun(prefix, arguments, log, nodes):
    """One rank a node, with `prefix` in front. torchrun ends its workers when told to stop."""
    variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    environment = {**os.environ, **variables}
    launch = [sys.executable, "-m", "torch.distributed.run", "--master_addr=127.0.0.1"]
    launch += [f"--master_port={free_port()}", f"--nnodes={nodes}", "--nproc_per_node=1"]
    script = ("-m", "swift.cli._megatron.sft")
    with contextlib.ExitStack() as stack:
        output, started = stack.enter_context(log.open("w")), []
        for node in range(nodes):
            command = [*prefix, *launch, f"--node_rank={node}", *script, *arguments]
            process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
            started.append(stack.enter_context(process))
            stack.callback(process.send_signal, signal.SIGTERM)
        # The first node would wait five minutes for one that has failed.
        has_failed = any(process.wait(_TIMEOUT) for process in reversed(started))
    assert not has_failed, log.read_text()


def fork(arguments, log, ranks, patches):
    """The message with which each rank refused the job, or `None`."""
    from swift.megatron import megatron_sft_main

    def work():
        write_output_to(log, log)
        os.environ["LOCAL_WORLD_SIZE"] = str(ranks)
        mock.patch("swift.megatron.pipelines.train.sft.plot_images").start()  # slow
        save_checkpoints_from_a_fork()
        try:
            megatron_sft_main([*map(str, arguments)])
        except ValueError as error:
            return str(error)
        return None

    return run_patched(work, ranks, patches, timeout=_TIMEOUT)
