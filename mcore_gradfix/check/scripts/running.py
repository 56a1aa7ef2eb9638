"""Run the user's script on this rank, as its launcher would."""

import argparse
import os
import random
import runpy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn import functional

from ...compare.errors import CannotJudge
from ...cpu.device import tell_the_script_too
from ...harness import accelerator
from ..errors import CheckError
from ..inputs.launchers import Launch
from .isolation import isolate

NO_TRAINER = (
    "the script {}, and reaches no trainer that check knows: transformers' Trainer, Megatron-LM's "
    "pretrain or Megatron-Bridge's. To compare two runs of any script without a GPU, use "
    "`mcore-gradfix record --cpu` and `diff`"
)
_OF_OUR_RANKS = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"),
    *("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TORCHDYNAMO_DISABLE"),
)


class Finished(BaseException):
    """With what the run found. No `except Exception` of the script's catches it."""


def set_variables(variables: Mapping[str, str]) -> None:
    """The command's, but for those that place our ranks."""
    os.environ.update({name: v for name, v in variables.items() if name not in _OF_OUR_RANKS})
    os.environ["LOCAL_WORLD_SIZE"] = str(dist.get_world_size())


def join_as_launched(variables: Mapping[str, str]) -> None:
    """Our process group is there already."""
    set_variables(variables)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", TORCHELASTIC_RUN_ID="check")
    for namespace in (dist, dist.distributed_c10d):
        vars(namespace)["init_process_group"] = lambda *args, **kwargs: None


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def remove_dropout() -> None:
    for name in ("dropout", "dropout1d", "dropout2d", "dropout3d"):
        setattr(functional, name, lambda input, *_, **__: input)


def run_until_finished(launch: Launch, run: Path, cache: Path) -> Any:
    """`run` is a folder that this run's ranks share. A hook has to raise `Finished`."""

    def refuse(parser: Any, message: str) -> None:
        raise CheckError(f"the script refuses its flags: {message}")

    argparse.ArgumentParser.error = refuse  # type: ignore[method-assign, assignment]
    tell_the_script_too()
    lift = isolate(run, cache, compiles=accelerator.in_use() != "cpu")
    own_rank = f"--local_rank={dist.get_rank()}"
    sys.argv = [own_rank if word == "--local_rank={rank}" else word for word in launch.arguments]
    sys.path[:0] = launch.path
    try:
        if launch.program == "script":
            runpy.run_path(sys.argv[0], run_name="__main__")
        else:
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    except Finished as finished:
        return finished.args[0]
    except SystemExit as ending:
        if ending.code:
            why = f"exit code {ending.code}" if isinstance(ending.code, int) else ending.code
            raise CheckError(f"the script ended with {why}, before it trained") from None
    finally:
        lift()
    raise CannotJudge(NO_TRAINER.format("ends without a training step"))
